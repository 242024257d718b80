"""The `LogisticRegression` estimator."""

from typing import Any

from softlogit.api.unused_options import check_penalty_options
from softlogit.estimators.base import FitOutput, LinearClassifier
from softlogit.fitting.fit import fit_model
from softlogit.fitting.options import SolverSettings
from softlogit.fitting.preprocessing.result_builder import fit_single_class
from softlogit.fitting.preprocessing.standardized_penalty import with_standardized_penalty
from softlogit.inputs import options, sklearn_compat
from softlogit.inputs.coefficient_bounds import read_bounds, with_bounds
from softlogit.inputs.coefficients import read_warm_start


class LogisticRegression(LinearClassifier):
    """Multinomial logistic regression, with a ridge, lasso, group lasso or elastic net.

    It minimizes ``C * cross-entropy + sum_j f_j ((1 - r) |w_j|_2^2 / 2 + r |w_j|_1)``, as
    scikit-learn does, where w_j is ``coef_[:, j]``. It either certifies that the objective is
    within `tol` of the minimum, or warns.

    Parameters
    ----------
    C : float, default=1.0
        The inverse strength of the penalty. ``np.inf`` means no penalty.
    l1_ratio : float, default=0.0
        The value r above: 0 is a ridge, 1 is a lasso, and a value between is an elastic net.
    grouped : bool, default=False
        Whether to use |w_j|_2 instead of |w_j|_1, so that a feature is selected for all classes or
        for none. The levels of a categorical column then form one group.
    standardize : bool, default=False
        Whether to penalize the coefficients of columns scaled to weighted variance 1, as glmnet
        does. `coef_` is always in the units of X.
    penalty_factor : array-like of shape (n_features_in_,), dict or Series, optional
        The values f above, 1 by default. 0 leaves a feature unpenalized, and ``np.inf`` drops it.
        A dict or Series is keyed by the column names of X, and omitted columns have a factor of 1.
    lower_bounds, upper_bounds : float, array-like, dict or Series, optional
        Bounds on the coefficients, in the units of X: one number, a value for each feature or for
        each entry of `coef_`, or a dict keyed by column or coefficient name. ``-np.inf`` and
        ``np.inf`` mean no bound, and the intercept has none. They require ``grouped=False``.
    label_smoothing : float in [0, 1], default=0.0
        The targets T become ``(1 - label_smoothing) * T + label_smoothing / n_classes``.
    targets : {"auto", "probabilities", "counts"}, default="auto"
        How to interpret a matrix y. "auto" treats rows that sum to 1 within 1e-3 as probabilities,
        and integers as counts. It raises an error if y could be both or neither, or resembles IDs
        or several columns of labels.
    fit_intercept : bool, default=True
        Whether to fit an unpenalized intercept for each class.
    class_weight : dict or "balanced", optional
        A weight multiplier for each class. "balanced" equalizes the total class weights.
    solver : {"auto", "newton", "quasi-newton", "gd"}, default="auto"
        "auto" selects the solver by estimated cost. scikit-learn's solver names mean "auto".
    solver_options : dict, optional
        For "gd": `gradient_descent`'s `step`, `accelerate`, `precondition`, `basis`, `predict_rate`
        and `callback`. By default it is accelerated, and preconditioned up to 2048 features.
    tol : float, default=1e-6
        The tolerance on ``(F - F*) / min(F*, F0 - F*)``, where F is the objective, ``F*`` is its
        minimum and F0 is the minimum of the intercept-only model. Small problems are solved to near
        machine precision.
    max_iter : int, default=100000
        The maximum number of iterations.
    warm_start : bool, default=False
        Whether to start from `coef_` and `intercept_`, which may be fitted or assigned. Classes are
        matched by label, or by position if there is no `classes_`.
    n_threads : int, optional
        The number of threads. By default, it is OpenMP's thread count.
    random_state : optional
        Has no effect: every fit is deterministic.
    verbose : int, default=0
        If positive, show a progress bar.
    alpha : float, optional
        ``1 / C``, as scikit-learn 1.10 names it. 0 means no penalty.
    penalty : {"auto", "l2", "l1", "elasticnet", None}, default="auto"
        As in scikit-learn up to 1.9: "l2" is ``l1_ratio=0`` and "l1" is ``l1_ratio=1``.
        "auto" and "elasticnet" use `l1_ratio`. None is ``C=np.inf``.
    n_jobs : int, optional
        scikit-learn's name for `n_threads`, capped at the number of cores. -1 means all cores, and
        -2 means all but one.
    dual : bool, default=False
        Has no effect: the dual problem has the same optimum.
    intercept_scaling : float, default=1.0
        Has no effect: the intercept is never penalized.
    multi_class : {"auto", "multinomial", "ovr"}, default="auto"
        "multinomial" differs from "auto" only for two classes, where it penalizes the two rows
        (-w/2, w/2), as scikit-learn did. "ovr" raises an error for more than two classes.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The sorted labels, or the column names or indices of a matrix y.
    coef_, intercept_ : ndarray of shapes (n_classes, n_coefs) and (n_classes,)
        The coefficients and intercepts, in the units of X. A binary model has one row, for the log
        odds of the second class.
    coef_names_ : ndarray of shape (n_coefs,)
        The name of each column of `coef_`: a feature name, or a level name such as "area[rural]".
    coef_norms_ : ndarray of shape (n_features_in_,)
        The Euclidean norm of the coefficients of each column of X, over its classes and levels.
    levels_ : dict
        The levels of each text or categorical column of X, keyed by column name.
    existence_ : Existence or None
        Whether the estimate exists. It is None if all features are penalized, which guarantees it.
    n_features_in_, feature_names_in_ : int and ndarray of str
        The number of columns of X, and their names if those are strings.
    n_iter_ : ndarray of shape (1,)
        The number of iterations.
    requires_offset_ : bool
        Whether the model was fitted with an offset, in which case predictions require one.
    result_ : FitResult
        The status, objective, gap and history of the fit.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from softlogit import LogisticRegression
    >>> model = LogisticRegression().fit(*load_iris(return_X_y=True))
    >>> model.result_.status
    'converged'
    """

    def __init__(
        self,
        C: float = 1.0,
        *,
        l1_ratio: float = 0.0,
        grouped: bool = False,
        standardize: bool = False,
        penalty_factor: Any = None,
        lower_bounds: Any = None,
        upper_bounds: Any = None,
        label_smoothing: float = 0.0,
        targets: str = "auto",
        fit_intercept: bool = True,
        class_weight: Any = None,
        solver: str = SolverSettings.solver,
        solver_options: dict[str, Any] | None = None,
        tol: float = SolverSettings.tol,
        max_iter: int = SolverSettings.max_iter,
        warm_start: bool = False,
        n_threads: int | None = None,
        random_state: Any = None,
        verbose: int = 0,
        alpha: float | None = None,
        penalty: str | None = "auto",
        n_jobs: int | None = None,
        dual: bool = False,
        intercept_scaling: float = 1.0,
        multi_class: str = "auto",
    ) -> None:
        self.C = C
        self.l1_ratio = l1_ratio
        self.grouped = grouped
        self.standardize = standardize
        self.penalty_factor = penalty_factor
        self.lower_bounds = lower_bounds
        self.upper_bounds = upper_bounds
        self.label_smoothing = label_smoothing
        self.targets = targets
        self.fit_intercept = fit_intercept
        self.class_weight = class_weight
        self.solver = solver
        self.solver_options = solver_options
        self.tol = tol
        self.max_iter = max_iter
        self.warm_start = warm_start
        self.n_threads = n_threads
        self.random_state = random_state
        self.verbose = verbose
        self.alpha = alpha
        self.penalty = penalty
        self.n_jobs = n_jobs
        self.multi_class = multi_class
        self.dual = dual
        self.intercept_scaling = intercept_scaling

    def _fit(self, X: Any, y: Any, sample_weight: Any, offset: Any) -> FitOutput:
        C, l1_ratio = self._resolve_penalty()
        sklearn_compat.check_liblinear_options(self)
        data = self._read_data(X, y, sample_weight, offset, C=C, allow_dask=True)
        problem = sklearn_compat.make_penalized_problem(self, data, l1_ratio)
        bounds = read_bounds(X, data, self.lower_bounds, self.upper_bounds, self.penalty_factor)
        problem = with_bounds(problem, bounds)
        check_penalty_options([l1_ratio], self.grouped, self.penalty, C=C)
        if options.read_flag("standardize", self.standardize):
            problem = with_standardized_penalty(problem)
        is_smooth = problem.penalty.is_smooth
        settings = options.read_settings(
            sklearn_compat.read_solver(self.solver),
            self.tol,
            self.max_iter,
            self.verbose,
            is_smooth,
        )
        has_warm_start = options.read_flag("warm_start", self.warm_start) and hasattr(self, "coef_")
        initial_coef = read_warm_start(self, data) if has_warm_start else None
        n_features = problem.design.n_features
        descent_options = options.read_estimator_descent_options(
            settings.solver, self.solver_options, n_features
        )
        result = fit_single_class(problem) or fit_model(
            problem, settings, initial_coef, descent_options
        )
        return data, result, settings

    def _resolve_penalty(self) -> tuple[float, float]:
        return sklearn_compat.read_penalty(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Pickle format 1 lacks solver_options, formats up to 5 lack the bounds, and formats up to 3
        # lack the other keys of `defaults`.
        defaults = {
            "lower_bounds": None,
            "upper_bounds": None,
            "solver_options": None,
            "standardize": False,
            **sklearn_compat.ESTIMATOR_DEFAULTS,
        }
        super().__setstate__(defaults | state)
