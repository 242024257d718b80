"""The spectrum of the Hessian."""

from typing import Any

import numpy as np

from softlogit.analysis.spectrum import bounds, extreme_eigenvalues
from softlogit.analysis.spectrum import intervals as spectrum
from softlogit.analysis.spectrum.intervals import SpectralBounds, StepRange
from softlogit.analysis.spectrum.subspace import HessianSubspace
from softlogit.array_types import FloatArray
from softlogit.inputs import options
from softlogit.inputs.frames.categorical_detection import check_no_categoricals
from softlogit.inputs.spectrum_arguments import (
    apply_ridge_argument,
    read_hessian_arguments,
    read_interval,
    read_unlabeled_problem,
)
from softlogit.kernels.runtime.blas_threads import single_threaded_blas
from softlogit.kernels.runtime.resources import enforce_memory_limit
from softlogit.objective.class_bases import BASIS_NAMES, get_class_basis
from softlogit.objective.hessian import compute_bohning_matrix


@enforce_memory_limit
def spectral_bounds(
    X: Any,
    W: Any,
    sample_weight: Any = None,
    *,
    intercept: Any = None,
    ridge: Any = None,
    offset: Any = None,
    method: str = "auto",
    n_threads: int | None = None,
) -> SpectralBounds:
    """Return intervals for the Hessian's smallest and largest eigenvalue, without forming it.

    The eigenvalues are those on coefficients that sum to zero over the classes, excluding the
    directions in the null space of both X and the ridge.

    Parameters
    ----------
    X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
        The features.
    W : array-like of shape (n_classes, n_features), a fitted model or a FitResult
        The coefficients. A model or a result also supplies `intercept` and `ridge`.
    sample_weight : array-like of shape (n_samples,), optional
        The row weights. For a model fitted to counts, pass the total count of each row.
    intercept : array-like of shape (n_classes,), optional
        If given, the Hessian includes the intercept.
    ridge : float or array-like of shape (n_features,), optional
        Adds the Hessian of ``sum(ridge * W**2) / 2``.
    offset : array-like of shape (n_samples, n_classes), optional
        Added to the logits.
    method : {"auto", "gram", "rows"}, default="auto"
        "gram" computes n_classes + 2 Gram matrices. "rows" uses only the row norms, and gives much
        wider intervals. "auto" selects "gram" for up to 2500 features or rows.
    n_threads : int, optional
        The number of threads. The default is OpenMP's.

    Returns
    -------
    SpectralBounds
        The intervals, and the step and the rate that follow from them.
    """
    method = options.read_choice("method", method, ("auto", "gram", "rows"))
    problem, W_solver = read_hessian_arguments(
        X, W, sample_weight, intercept, ridge, offset, n_threads
    )
    with single_threaded_blas():
        return bounds.compute_spectral_bounds(problem, W_solver, method)


@enforce_memory_limit
def hessian_extremes(
    X: Any,
    W: Any,
    sample_weight: Any = None,
    *,
    intercept: Any = None,
    ridge: Any = None,
    offset: Any = None,
    basis: str = "orthonormal",
    method: str = "auto",
    n_threads: int | None = None,
) -> tuple[float, float]:
    """Return the extreme eigenvalues of the Hessian at `W`, which `spectral_bounds` bounds.

    Parameters
    ----------
    X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
        The features.
    W : array-like of shape (n_classes, n_features), a fitted model or a FitResult
        The coefficients. A model or a result also supplies `intercept` and `ridge`.
    sample_weight : array-like of shape (n_samples,), optional
        The row weights. For a model fitted to counts, pass the total count of each row.
    intercept : array-like of shape (n_classes,), optional
        If given, the Hessian includes the intercept.
    ridge : float or array-like of shape (n_features,), optional
        Adds the Hessian of ``sum(ridge * W**2) / 2``.
    offset : array-like of shape (n_samples, n_classes), optional
        Added to the logits.
    basis : {"orthonormal", "deviation"}, default="orthonormal"
        The coordinates of the Hessian; see `convert_coefficients`.
    method : {"auto", "dense", "iterative"}, default="auto"
        "dense" forms the Hessian, and gives 0 for an eigenvalue below the rounding error.
        "iterative" uses Lanczos and LOBPCG on the Hessian product, and raises an ArithmeticError
        if they do not converge. "auto" is "dense" up to 1500 unknowns.
    n_threads : int, optional
        The number of threads. The default is OpenMP's.

    Returns
    -------
    tuple of float
        The smallest and the largest eigenvalue.
    """
    method = options.read_choice("method", method, ("auto", "dense", "iterative"))
    basis = options.read_choice("basis", basis, BASIS_NAMES)
    problem, W_solver = read_hessian_arguments(
        X, W, sample_weight, intercept, ridge, offset, n_threads
    )
    with single_threaded_blas():
        class_basis = get_class_basis(basis, problem.n_outputs)
        return extreme_eigenvalues.compute_hessian_extremes(
            HessianSubspace(problem, W_solver), class_basis, method
        )


def steps_for_rate(rate: float, lambda_min: Any, lambda_max: Any) -> StepRange:
    """Return the gradient descent steps whose local contraction rate is at most `rate`.

    `lambda_min` and `lambda_max` are the extreme eigenvalues of the Hessian at the optimum. Each is
    a number, or an interval (low, high).

    Examples
    --------
    >>> from softlogit import steps_for_rate
    >>> steps_for_rate(0.5, 1.0, 2.0)
    StepRange(reachable=True, low=0.5, high=0.75)
    """
    min_interval = read_interval(lambda_min, "lambda_min")
    max_interval = read_interval(lambda_max, "lambda_max")
    if min_interval.low > max_interval.high:
        raise ValueError(
            "lambda_min must not be above lambda_max; "
            f"got lambda_min={lambda_min!r}, lambda_max={lambda_max!r}."
        )
    return spectrum.steps_for_rate(options.read_number("rate", rate, 1), min_interval, max_interval)


@enforce_memory_limit
def bohning_bound(
    X: Any,
    sample_weight: Any = None,
    *,
    fit_intercept: bool = False,
    ridge: Any = None,
    n_threads: int | None = None,
) -> FloatArray:
    """Return Böhning's matrix M = X'SX / 2 + diag(ridge), with any intercept last.

    At every W, and for any number of classes K, the Hessian is at most ``kron(I - 1 / K, M)`` on
    coefficients that sum to zero. S is diag(`sample_weight`). If `fit_intercept` is True, a column
    of ones is appended to X. `n_threads` is the maximum number of threads.
    """
    intercept = options.read_flag("fit_intercept", fit_intercept)
    check_no_categoricals(X)
    problem = read_unlabeled_problem(X, np.arange(2), sample_weight, None, intercept, n_threads)
    problem = apply_ridge_argument(problem, ridge)
    n_terms = problem.design.n_features + problem.intercept
    return np.array(compute_bohning_matrix(problem)[:n_terms, :n_terms])
