"""The functional interface to the regularization path."""

from copy import deepcopy
from dataclasses import replace
from typing import Any

from softlogit.api.fit_warnings import warn_about_statuses, warn_no_effect
from softlogit.api.unused_options import check_penalty_options
from softlogit.fitting.compact_array import CompactArray
from softlogit.fitting.compact_result import compress_penalties
from softlogit.fitting.options import SolverSettings
from softlogit.fitting.preprocessing.result_builder import get_penalty_fields
from softlogit.fitting.preprocessing.standardized_penalty import with_standardized_penalty
from softlogit.fitting.regularization_path import PathSolver, RegularizationPath
from softlogit.fitting.required_columns import find_required_columns
from softlogit.inputs import options
from softlogit.inputs.coefficient_bounds import read_path_bounds, with_bounds
from softlogit.inputs.problem_builder import read_axis_labels, read_data, with_l1_ratio
from softlogit.inputs.sklearn_compat import read_solver
from softlogit.kernels.runtime.resources import enforce_memory_limit

DEFAULT_EPS = 0.01


@enforce_memory_limit
def regularization_path(
    X: Any,
    y: Any,
    Cs: Any = 100,
    *,
    l1_ratio: float = 1.0,
    grouped: bool = False,
    standardize: bool = False,
    eps: float = DEFAULT_EPS,
    fit_intercept: bool = True,
    solver: str = "auto",
    tol: float = SolverSettings.tol,
    max_iter: int = SolverSettings.max_iter,
    verbose: int = 0,
    penalty_factor: Any = None,
    lower_bounds: Any = None,
    upper_bounds: Any = None,
    sample_weight: Any = None,
    offset: Any = None,
    targets: str = "auto",
    class_weight: Any = None,
    label_smoothing: float = 0.0,
    n_threads: int | None = None,
) -> RegularizationPath:
    """Fit `LogisticRegression` to the tolerance `tol` at each of `Cs`, given in any order.

    Parameters
    ----------
    X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
        The features.
    y : array-like of shape (n_samples,) or (n_samples, n_classes)
        Labels, or a matrix of probabilities or counts.
    Cs : int or array-like of shape (n_values,), default=100
        The values of C, or the number of log-spaced values to generate. A generated grid starts at
        the C at which the first coefficient becomes nonzero. For a ridge, it spans 1e-4 to 1e4.
    l1_ratio : float, default=1.0
        The lasso's fraction of the penalty: 0 is a ridge, and 1 a lasso.
    grouped : bool, default=False
        Use the group lasso, so that a feature is selected for all classes or for none.
    standardize : bool, default=False
        Apply the penalty as if each column had a weighted variance of 1. The coefficients are
        always in the units of X.
    eps : float, default=0.01
        The ratio of the smallest to the largest C of a generated grid, if `l1_ratio` is above 0.
    fit_intercept : bool, default=True
        Whether to fit an unpenalized intercept for each class.
    solver : {"auto", "newton", "quasi-newton"}, default="auto"
        "auto" selects the solver by estimated cost. scikit-learn's solver names mean "auto".
    tol : float, default=1e-6
        Each fit stops at this relative gap to its optimum.
    max_iter : int, default=100000
        The maximum number of iterations of each fit.
    verbose : int, default=0
        Show a progress bar if positive.
    penalty_factor : array-like of shape (n_features,), dict or Series, optional
        A multiplier of each feature's penalty: 0 leaves it unpenalized, and ``np.inf`` drops it.
        A dict or Series is keyed by the column names of X, and omitted columns have a factor of 1.
    lower_bounds, upper_bounds : float, array-like, dict or Series, optional
        Bounds on the coefficients, in the units of X: one number, a value for each feature or for
        each entry of `coef_`, or a dict keyed by column or coefficient name. ``-np.inf`` and
        ``np.inf`` mean no bound, and the intercept has none. They require ``grouped=False``.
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
    RegularizationPath
        The model at each C.
    """
    settings = options.read_settings(
        read_solver(solver), tol, max_iter, verbose, allow_descent=False
    )
    data = read_data(
        X,
        y,
        sample_weight,
        offset,
        targets=targets,
        class_weight=class_weight,
        label_smoothing=label_smoothing,
        C=1.0,
        penalty_factor=penalty_factor,
        fit_intercept=fit_intercept,
        n_threads=n_threads,
        allow_dask=True,
    )
    classes, problem, encoding = data
    Cs = options.read_Cs(Cs)
    eps = options.read_eps(eps)
    n_fits = Cs if isinstance(Cs, int) else len(Cs)
    problem = with_l1_ratio(problem, l1_ratio, grouped, encoding)
    bounds = read_path_bounds(X, data, lower_bounds, upper_bounds, penalty_factor)
    problem = with_bounds(problem, bounds)
    check_penalty_options([l1_ratio], grouped)
    if eps != DEFAULT_EPS and not (isinstance(Cs, int) and l1_ratio):
        warn_no_effect(f"eps={eps:g}", "unless Cs is an integer and l1_ratio > 0", "Remove eps.")
    if options.read_flag("standardize", standardize):
        problem = with_standardized_penalty(problem)
    columns = find_required_columns(problem)
    path_solver = PathSolver(
        problem if columns is None else problem.take_columns(columns), settings, n_fits
    )
    path = path_solver.fit_path(
        path_solver.fitter.make_default_Cs(Cs, eps) if isinstance(Cs, int) else Cs, classes
    )
    warn_about_statuses(path.statuses.tolist(), "on the path")
    parameters = {
        "l1_ratio": l1_ratio,
        "grouped": grouped,
        "standardize": standardize,
        "fit_intercept": fit_intercept,
        "solver": solver,
        "tol": tol,
        "max_iter": max_iter,
        "targets": targets,
        "label_smoothing": label_smoothing,
        "n_threads": n_threads,
    }
    mutable_parameters = {
        "penalty_factor": penalty_factor,
        "lower_bounds": lower_bounds,
        "upper_bounds": upper_bounds,
        "class_weight": class_weight,
    }
    parameters |= {
        name: deepcopy(value) for name, value in mutable_parameters.items() if value is not None
    }
    feature_names = read_axis_labels(X, classes, encoding).features
    column_names = feature_names if encoding is None else encoding.names
    has_string_names = column_names is not None and all(type(name) is str for name in column_names)
    penalty_fields = get_penalty_fields(problem)
    rows: Any = path.rows
    if columns is not None:
        penalty_fields |= compress_penalties(penalty_fields)
        rows = CompactArray.from_models(rows, columns, problem.design.n_features)
    estimator_state = {
        "parameters": parameters,
        "requires_offset": offset is not None,
        "encoding": None if encoding is None else encoding.to_state(),
        "feature_names": column_names if has_string_names else None,
        "penalty_fields": penalty_fields,
    }
    return replace(path, rows=rows, feature_names=feature_names, _estimator_state=estimator_state)
