"""The functional interface to gradient descent."""

import math
from collections.abc import Callable
from typing import Any

from softlogit.api.fit_warnings import warn_about_result
from softlogit.fitting.options import SolverSettings
from softlogit.fitting.result import FitResult, Iterate
from softlogit.fitting.smooth.gradient_descent import fit_gradient_descent
from softlogit.inputs import options
from softlogit.inputs.coefficients import read_initial_coef, zero_dropped_columns
from softlogit.inputs.problem_builder import label_result, read_data
from softlogit.kernels.runtime.resources import enforce_memory_limit


@enforce_memory_limit
def gradient_descent(
    X: Any,
    y: Any,
    *,
    step: float | str = "safe",
    accelerate: bool = False,
    precondition: bool = False,
    basis: str = "orthonormal",
    W0: Any = None,
    C: float = math.inf,
    penalty_factor: Any = None,
    fit_intercept: bool = False,
    label_smoothing: float = 0.0,
    sample_weight: Any = None,
    offset: Any = None,
    targets: str = "auto",
    tol: float = 1e-12,
    max_iter: int | None = None,
    callback: Callable[[Iterate], Any] | None = None,
    predict_rate: bool | None = None,
    n_threads: int | None = None,
    verbose: int = 0,
) -> FitResult:
    """Minimize the summed cross-entropy by gradient descent, in the units of X.

    Parameters
    ----------
    X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
        The features.
    y : array-like of shape (n_samples,) or (n_samples, n_classes)
        Labels, or a matrix of probabilities or counts.
    step : float or {"safe", "optimal", "backtracking"}, default="safe"
        The step size. "safe" is the reciprocal of the gradient's Lipschitz constant. "optimal" is
        computed from the spectrum at the optimum, which a faster solver finds first. That step is
        halved whenever it does not decrease the objective, and is replaced by "safe" if no optimum
        exists. A numeric step that causes divergence raises a ValueError.
    accelerate : bool, default=False
        Use Nesterov's momentum, restarted whenever the objective would increase.
    precondition : bool, default=False
        Multiply the gradient by the inverse of Böhning's bound. The safe step is then 1.
    basis : {"orthonormal", "deviation"}, default="orthonormal"
        The coordinates in which steps are taken; see `convert_coefficients`. With
        `precondition`, both give the same iterates.
    W0 : array-like of shape (n_classes, n_features + fit_intercept), optional
        The starting point, with any intercept last; 0 by default.
    C : float, default=np.inf
        The inverse of the ridge strength. By default there is no penalty.
    penalty_factor : array-like of shape (n_features,), optional
        A multiplier of each feature's penalty: 0 leaves it unpenalized, and ``np.inf`` drops it.
    fit_intercept : bool, default=False
        Whether to fit an unpenalized intercept for each class.
    label_smoothing : float in [0, 1], default=0.0
        The fraction of each target that is distributed uniformly over the classes.
    sample_weight : array-like of shape (n_samples,), optional
        A row of weight w counts as w rows.
    offset : array-like of shape (n_samples, n_classes), optional
        Added to the logits. For two classes it may be the log odds, of shape (n_samples,).
    targets : {"auto", "probabilities", "counts"}, default="auto"
        How to interpret a two-dimensional y.
    tol : float, default=1e-12
        The tolerance on the relative optimality gap. If it is 0, the iteration continues until
        rounding error stalls it or it reaches `max_iter`.
    max_iter : int, optional
        The maximum number of iterations. The default is 100000, or 1000 if the classes are
        separated.
    callback : callable, optional
        Receives an `Iterate` after each iteration, and stops the run by returning True.
    predict_rate : bool, optional
        Whether to compute the spectrum for `predicted_rate`; by default, only if it is cheap.
    n_threads : int, optional
        The number of threads. The default is OpenMP's.
    verbose : int, default=0
        Show a progress bar if positive.

    Returns
    -------
    FitResult
        The fit, including its `step`, `step_rule`, `predicted_rate` and `observed_rate`.
    """
    descent_options = options.read_descent_options(
        step, accelerate, precondition, basis, predict_rate, callback
    )
    iteration_limit = SolverSettings.max_iter if max_iter is None else max_iter
    settings = options.read_settings("gd", tol, iteration_limit, verbose)
    data = read_data(
        X,
        y,
        sample_weight,
        offset,
        targets=targets,
        label_smoothing=label_smoothing,
        C=C,
        penalty_factor=penalty_factor,
        fit_intercept=fit_intercept,
        n_threads=n_threads,
        allow_dask=True,
    )
    problem = data.problem
    initial_coef = None if W0 is None else read_initial_coef(W0, problem)
    if initial_coef is not None and penalty_factor is not None:
        initial_coef = zero_dropped_columns(initial_coef, problem)
    result = fit_gradient_descent(
        problem, descent_options, settings, initial_coef, has_max_iter=max_iter is not None
    )
    result = label_result(X, data, result)
    warning_suffix = ""
    if descent_options.step == "optimal" and result.step_rule == "safe":
        warning_suffix = " step='optimal' requires a known optimum, and fell back to 'safe'."
    warn_about_result(result, settings, warning_suffix)
    return result
