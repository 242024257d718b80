"""The functional interface to best-subset feature selection."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from softlogit.api.fit_warnings import warn_about_result, warn_about_statuses
from softlogit.fitting.best_subset.column_restriction import ColumnRestriction
from softlogit.fitting.best_subset.search import fit_best_subset
from softlogit.fitting.best_subset.size_selection import SizePath, fit_size_path
from softlogit.fitting.compact_result import pack_result
from softlogit.fitting.options import SolverSettings
from softlogit.fitting.result import FitResult, Iterate
from softlogit.inputs import options
from softlogit.inputs.coefficients import read_initial_coef
from softlogit.inputs.feature_groups import read_selection, read_sizes
from softlogit.inputs.problem_builder import label_result, read_data
from softlogit.kernels.runtime.resources import enforce_memory_limit


@enforce_memory_limit
def sqr(
    X: Any,
    y: Any,
    n_features: int,
    *,
    C: float = 1.0,
    W0: Any = None,
    callback: Callable[[Iterate], Any] | None = None,
    standardize: bool = False,
    keep: Any = None,
    feature_groups: Any = None,
    fit_intercept: bool = True,
    tol: float = SolverSettings.tol,
    max_iter: int = SolverSettings.max_iter,
    verbose: int = 0,
    sample_weight: Any = None,
    offset: Any = None,
    targets: str = "auto",
    class_weight: Any = None,
    label_smoothing: float = 0.0,
    n_threads: int | None = None,
) -> FitResult:
    """Select at most `n_features` features by the SQR iteration alone, without swaps.

    Parameters
    ----------
    X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
        The features.
    y : array-like of shape (n_samples,) or (n_samples, n_classes)
        Labels, or a matrix of probabilities or counts.
    n_features : int
        The number of features, or groups of features, to select.
    C : float, default=1.0
        The inverse of the ridge strength.
    W0 : array-like of shape (n_classes, n_features_in), or with the intercept last, optional
        The starting point, truncated to its `n_features` largest columns. The default is the
        intercept-only model.
    callback : callable, optional
        Receives an `Iterate` after each iteration, and stops the search by returning True.
    standardize : bool, default=False
        Apply the ridge as if each column had a weighted variance of 1.
    keep : array-like of int, str or bool, optional
        Features that are always selected and not counted: their indices or names, or a mask.
    feature_groups : array-like of shape (n_features_in,), optional
        A label for each column. Columns with equal labels are selected together and count as one.
    fit_intercept : bool, default=True
        Whether to fit an unpenalized intercept for each class.
    tol : float, default=1e-6
        The bound on the relative gap of the fit on the selected features.
    max_iter : int, default=100000
        The maximum number of iterations of a search.
    verbose : int, default=0
        Show a progress bar if positive.
    sample_weight : array-like of shape (n_samples,), optional
        A row of weight w counts as w rows.
    offset : array-like of shape (n_samples, n_classes), optional
        Added to the logits. For two classes it may be the log odds, of shape (n_samples,).
    targets : {"auto", "probabilities", "counts"}, default="auto"
        How to interpret a two-dimensional y.
    class_weight : dict or "balanced", optional
        A multiplier of the weight of each class; "balanced" gives all classes equal total weight.
    label_smoothing : float in [0, 1], default=0.0
        The fraction of each target that is distributed uniformly over the classes.
    n_threads : int, optional
        The number of threads. The default is OpenMP's.

    Returns
    -------
    FitResult
        The fit, including its `support`, the `tau` at which it is stationary, and its history.
    """
    subset_size = options.read_count("n_features", n_features)
    callback = options.read_callback(callback)
    settings = options.read_settings("auto", tol, max_iter, verbose)
    data = read_data(
        X,
        y,
        sample_weight,
        offset,
        targets=targets,
        class_weight=class_weight,
        label_smoothing=label_smoothing,
        C=C,
        fit_intercept=fit_intercept,
        n_threads=n_threads,
        allow_dask=True,
    )
    selection = read_selection(X, data, standardize, keep, feature_groups, False)
    initial_coef = None if W0 is None else read_initial_coef(W0, data.problem)
    # W0 and the arguments of the callback have all columns.
    max_size = subset_size if W0 is None and callback is None else None
    restriction = ColumnRestriction(data.problem, selection, max_size)
    result = fit_best_subset(
        restriction.problem, restriction.selection, subset_size, settings, initial_coef, callback
    )
    result = label_result(X, data, restriction.expand_result(result))
    warn_about_result(result, settings)
    return result


@enforce_memory_limit
def group_sparse_path(
    X: Any,
    y: Any,
    sizes: Any = 20,
    *,
    C: float = 1.0,
    standardize: bool = True,
    keep: Any = None,
    feature_groups: Any = None,
    exchange: bool = True,
    fit_intercept: bool = True,
    tol: float = SolverSettings.tol,
    max_iter: int = SolverSettings.max_iter,
    verbose: int = 0,
    sample_weight: Any = None,
    offset: Any = None,
    targets: str = "auto",
    class_weight: Any = None,
    label_smoothing: float = 0.0,
    n_threads: int | None = None,
) -> SizePath:
    """Fit `GroupSparseLogisticRegression` at increasing `sizes`, with warm starts.

    Parameters
    ----------
    X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
        The features.
    y : array-like of shape (n_samples,) or (n_samples, n_classes)
        Labels, or a matrix of probabilities or counts.
    sizes : int or array-like of shape (n_values,), default=20
        The numbers of features. An integer n means 1 to n.
    C : float, default=1.0
        The inverse of the ridge strength.
    standardize : bool, default=True
        Apply the ridge as if each column had a weighted variance of 1.
    keep : array-like of int, str or bool, optional
        Features that are always selected and not counted: their indices or names, or a mask.
    feature_groups : array-like of shape (n_features_in,), optional
        A label for each column. Columns with equal labels are selected together and count as one.
    exchange : bool, default=True
        After SQR, swap single features while that lowers the objective.
    fit_intercept : bool, default=True
        Whether to fit an unpenalized intercept for each class.
    tol : float, default=1e-6
        The bound on the relative gap of the fit on the selected features.
    max_iter : int, default=100000
        The maximum number of iterations of a search.
    verbose : int, default=0
        Show a progress bar if positive.
    sample_weight : array-like of shape (n_samples,), optional
        A row of weight w counts as w rows.
    offset : array-like of shape (n_samples, n_classes), optional
        Added to the logits. For two classes it may be the log odds, of shape (n_samples,).
    targets : {"auto", "probabilities", "counts"}, default="auto"
        How to interpret a two-dimensional y.
    class_weight : dict or "balanced", optional
        A multiplier of the weight of each class; "balanced" gives all classes equal total weight.
    label_smoothing : float in [0, 1], default=0.0
        The fraction of each target that is distributed uniformly over the classes.
    n_threads : int, optional
        The number of threads. The default is OpenMP's.

    Returns
    -------
    SizePath
        The model of each size.
    """
    settings = options.read_settings("auto", tol, max_iter, verbose)
    data = read_data(
        X,
        y,
        sample_weight,
        offset,
        targets=targets,
        class_weight=class_weight,
        label_smoothing=label_smoothing,
        C=C,
        fit_intercept=fit_intercept,
        n_threads=n_threads,
        allow_dask=True,
    )
    selection = read_selection(X, data, standardize, keep, feature_groups, exchange)
    sizes = read_sizes(sizes, selection)
    restriction = ColumnRestriction(data.problem, selection, int(sizes[-1]))
    path = fit_size_path(restriction.problem, restriction.selection, sizes, settings)
    warn_about_statuses([result.status for result in path.results], "on the path")
    results = (label_result(X, data, restriction.expand_result(fit)) for fit in path.results)
    if restriction.columns is not None:
        results = (pack_result(result, result.coef) for result in results)
    return replace(path, results=tuple(results))
