"""Best-subset logistic regression that also selects the number of features."""

from typing import Any

from softlogit.api.fit_warnings import (
    warn_about_folds,
    warn_about_grid_boundary,
    warn_about_result,
    warn_about_statuses,
    warn_no_effect,
)
from softlogit.estimators.group_sparse import SelectingClassifier
from softlogit.estimators.metadata_routing import RoutedMetadata, RoutingClassifier
from softlogit.fitting.best_subset.column_restriction import ColumnRestriction
from softlogit.fitting.best_subset.size_selection import select_size_by_criterion, select_size_by_cv
from softlogit.fitting.options import SolverSettings
from softlogit.inputs import options
from softlogit.inputs.cv.splitters import check_dask_cv, read_folds
from softlogit.inputs.data.observations import read_observations
from softlogit.inputs.data.weight_types import WEIGHT_TYPE_OPTIONS
from softlogit.inputs.feature_groups import read_sizes
from softlogit.inputs.frames.dataframes import is_dask


class GroupSparseLogisticRegressionCV(SelectingClassifier, RoutingClassifier):
    """`GroupSparseLogisticRegression`, with the number of features selected from the data.

    It may select 0 features. It is also a feature selector, with `transform`, `get_support` and
    `get_feature_names_out`.

    Parameters
    ----------
    sizes : int or array-like of shape (n_values,), default=20
        The numbers of features to evaluate. An int n means 0, 1, ..., n.
    cv : int, splitter or iterable of splits, optional
        The default is 5 folds, stratified on the most probable class. If `cv` is an int or None,
        the counts in each row of y are split among the folds. Standardization and the search use
        only the training rows of each fold.
    criterion : {"cv", "bic", "ebic"}, default="cv"
        Held-out log loss, or an information criterion on one path over all rows.
    weight_type : {"auto", "frequency", "sampling", "trials"}, default="auto"
        What `sample_weight` means to BIC and EBIC. "frequency" and "trials" count a weight of w as
        w observations. "sampling" counts each row once, and the scale of the weights has no effect.
        "auto" treats fractional weights as sampling weights, and raises an error for integers
        unless they are 0 and 1, or the numbers of trials of proportions in y.
    C : float, default=1.0
        The inverse strength of the ridge penalty.
    standardize : bool, default=True
        Whether to penalize the coefficients of columns scaled to weighted variance 1.
    keep : array-like of int, str or bool, optional
        The indices, names or mask of features that are always selected and are not counted.
    feature_groups : array-like of shape (n_features_in,), optional
        The group label of each column. A group is selected as a unit, and counts as one feature.
    exchange : bool, default=True
        Whether to swap single features after SQR, until no swap decreases the objective.
    label_smoothing : float in [0, 1], default=0.0
        The fraction of each target that is distributed uniformly over the classes.
    targets : {"auto", "probabilities", "counts"}, default="auto"
        How to interpret a matrix y.
    fit_intercept : bool, default=True
        Whether to fit an unpenalized intercept for each class.
    class_weight : dict or "balanced", optional
        A weight multiplier for each class. "balanced" equalizes the total class weights. It also
        weights the validation scores.
    tol : float, default=1e-6
        The tolerance on the relative optimality gap of the fit on the selected features.
    max_iter : int, default=100000
        The maximum number of iterations of each search.
    n_threads : int, optional
        The number of threads. By default, it is OpenMP's thread count.
    random_state : int, RandomState or Generator, optional
        The seed for shuffling the folds, if `cv` is an int or None.
    verbose : int, default=0
        If positive, show a progress bar.

    Attributes
    ----------
    n_features_ : int
        The size with the best mean score. Ties go to the smallest size.
    sizes_ : ndarray of shape (n_sizes,)
        The sizes that were evaluated.
    scores_ : ndarray of shape (n_folds, n_sizes)
        The negative mean held-out log loss, or one row with the negative criterion.
    selection_frequency_ : ndarray of shape (n_features_in_,)
        The fraction of folds that selected each feature at `n_features_`. With BIC or EBIC, it is
        the fraction of the positive sizes.
    support_ : bool ndarray of shape (n_features_in_,)
        The mask of the features selected on all rows.
    requires_offset_ : bool
        Whether the model was fitted with an offset, in which case predictions require one.
    result_ : FitResult
        The status, objective, gap and history of the selected model's fit to all rows.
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
    """

    def __init__(
        self,
        sizes: Any = 20,
        *,
        cv: Any = None,
        criterion: str = "cv",
        weight_type: str = "auto",
        C: float = 1.0,
        standardize: bool = True,
        keep: Any = None,
        feature_groups: Any = None,
        exchange: bool = True,
        label_smoothing: float = 0.0,
        targets: str = "auto",
        fit_intercept: bool = True,
        class_weight: Any = None,
        tol: float = SolverSettings.tol,
        max_iter: int = SolverSettings.max_iter,
        n_threads: int | None = None,
        random_state: Any = None,
        verbose: int = 0,
    ) -> None:
        self.sizes = sizes
        self.cv = cv
        self.criterion = criterion
        self.C = C
        self.standardize = standardize
        self.keep = keep
        self.feature_groups = feature_groups
        self.exchange = exchange
        self.label_smoothing = label_smoothing
        self.targets = targets
        self.fit_intercept = fit_intercept
        self.class_weight = class_weight
        self.tol = tol
        self.max_iter = max_iter
        self.n_threads = n_threads
        self.verbose = verbose
        self.random_state = random_state
        self.weight_type = weight_type

    def _select_and_fit(
        self, X: Any, y: Any, sample_weight: Any, offset: Any, routed_metadata: RoutedMetadata
    ) -> None:
        criterion = options.read_choice("criterion", self.criterion, ("cv", "bic", "ebic"))
        options.read_choice("weight_type", self.weight_type, WEIGHT_TYPE_OPTIONS)
        row_labels = {}
        if criterion == "cv" and is_dask(X):
            check_dask_cv(self.cv)
            row_labels["groups"] = routed_metadata["split"]["groups"]
        data, selection, settings = self._read_selection_inputs(
            X, y, sample_weight, offset, row_labels
        )
        sizes = read_sizes(self.sizes, selection, min_size=0)
        restriction = ColumnRestriction(data.problem, selection, int(sizes[-1]))
        problem, selection = restriction.problem, restriction.selection
        if criterion == "cv":
            folds = read_folds(self, problem, X, y, sample_weight, routed_metadata["split"])
            size_selection = select_size_by_cv(problem, selection, sizes, settings, folds)
            warn_about_folds(folds, data.classes)
        else:
            problem, observations = read_observations(self, problem, y, sample_weight)
            size_selection = select_size_by_criterion(
                problem, selection, sizes, settings, observations, extended=criterion == "ebic"
            )
            if routed_metadata["split"]["groups"] is not None:
                condition = f"with criterion={criterion!r}, which assumes independent rows"
                warn_no_effect("groups", condition, "Set criterion='cv' to cross-validate.")
        size_selection = restriction.expand_size_selection(size_selection)
        self._store_result(X, data, size_selection.result, offset is not None)
        self.n_features_ = size_selection.size
        self.sizes_ = sizes
        self.scores_ = size_selection.scores
        self.selection_frequency_ = self._to_input_features(size_selection.frequencies)
        warn_about_grid_boundary(size_selection.boundary, "sizes", "Extend the range of sizes.")
        warn_about_statuses(size_selection.unconverged_statuses, "in the size search")
        warn_about_result(self.result_, settings)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Pickle format 2 lacks random_state, and formats up to 4 lack weight_type.
        super().__setstate__({"random_state": None, "weight_type": "auto", **state})
