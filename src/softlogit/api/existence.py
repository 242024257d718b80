"""The public test of whether the unpenalized estimate exists."""

from typing import Any

from softlogit.fitting.existence_result import Existence, label_existence
from softlogit.fitting.preprocessing.existence_builder import determine_existence
from softlogit.inputs.problem_builder import read_axis_labels, read_data
from softlogit.kernels.runtime.resources import enforce_memory_limit


@enforce_memory_limit
def check_existence(
    X: Any,
    y: Any,
    sample_weight: Any = None,
    fit_intercept: bool = True,
    *,
    targets: str = "auto",
    n_threads: int | None = None,
) -> Existence:
    """Decide whether the cross-entropy has a minimum, or the classes are separated.

    Parameters
    ----------
    X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
        The features.
    y : array-like of shape (n_samples,) or (n_samples, n_classes)
        Labels, probabilities or counts. Only the pattern of zeros matters.
    sample_weight : array-like of shape (n_samples,), optional
        Rows of weight 0 are excluded. A class that then has no weight is separated by its
        intercept.
    fit_intercept : bool, default=True
        Whether to fit an unpenalized intercept for each class.
    targets : {"auto", "probabilities", "counts"}, default="auto"
        How to interpret a two-dimensional y.
    n_threads : int, optional
        The number of threads. The default is OpenMP's.

    Returns
    -------
    Existence
        The kind of separation and its evidence; "undecided" if size or rounding prevents a proof.

    Examples
    --------
    >>> from softlogit import check_existence
    >>> check_existence([[0], [1], [1], [2]], ["no", "no", "yes", "yes"]).kind
    'quasi-complete'
    """
    classes, problem, encoding = read_data(
        X, y, sample_weight, targets=targets, fit_intercept=fit_intercept, n_threads=n_threads
    )
    with problem.limit_blas_threads():
        return label_existence(determine_existence(problem), read_axis_labels(X, classes, encoding))
