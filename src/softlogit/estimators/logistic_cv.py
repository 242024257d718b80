"""Logistic regression with a penalty that is selected by cross-validation."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from sklearn.utils.metadata_routing import MethodMapping
from sklearn.utils.validation import check_is_fitted

from softlogit.api import unused_options
from softlogit.api.fit_warnings import (
    warn_about_folds,
    warn_about_grid_boundary,
    warn_about_result,
    warn_about_statuses,
    warn_no_effect,
)
from softlogit.api.metrics import compute_neg_log_loss, neg_log_loss_scorer
from softlogit.array_types import FloatArray
from softlogit.estimators.dask_prediction import count_label_pairs
from softlogit.estimators.dask_scoring import (
    ShardedFoldScorer,
    is_confusion_scorer,
    read_confusion_scorer,
    score_confusion_matrix,
)
from softlogit.estimators.metadata_routing import RoutedMetadata, RoutingClassifier
from softlogit.estimators.scoring import (
    FoldScorer,
    ScoredModel,
    accepts_sample_weight,
    bind_scorer_classes,
    check_scorer_metadata,
    convert_to_scorer_arguments,
    have_all_calls_failed,
    make_scored_model,
    read_scorer,
)
from softlogit.fitting.compact_array import (
    CompactAttribute,
    drop_intercept_column,
    map_leading_axes,
    to_dense,
)
from softlogit.fitting.fit import fit_model
from softlogit.fitting.model_selection.compact_search import cross_validate_required_columns
from softlogit.fitting.model_selection.cross_validation import (
    CrossValidationResult,
    GridOptions,
    select_best_per_fold,
)
from softlogit.fitting.model_selection.fold_paths import Scorer
from softlogit.fitting.options import SolverSettings
from softlogit.fitting.preprocessing.standardized_penalty import with_standardized_penalty
from softlogit.fitting.progress_bar import open_progress_bar
from softlogit.inputs import options, sklearn_compat
from softlogit.inputs.coefficient_bounds import read_bounds, with_bounds
from softlogit.inputs.coefficients import to_feature_major
from softlogit.inputs.cv.splitters import check_dask_cv, read_folds
from softlogit.inputs.data.row_alignment import check_row_order
from softlogit.inputs.data.targets import read_targets
from softlogit.inputs.frames.dataframes import get_shape, is_dask, is_dask_frame_or_series
from softlogit.inputs.frames.feature_names import store_feature_metadata
from softlogit.inputs.problem_builder import TrainingData

# These values of `scoring` need no scorer, because the kernels compute the weighted log loss.
LOG_LOSS_SCORINGS = (None, "neg_log_loss", *sklearn_compat.PLACEHOLDERS)
DEFAULT_EPS = 1e-3


class LogisticRegressionCV(RoutingClassifier):
    """`LogisticRegression`, with C and `l1_ratio` selected by cross-validation.

    Parameters
    ----------
    Cs : int or array-like of shape (n_values,), default=10
        The values of C to evaluate. An int is the number of values to report from an adaptive
        search, which brackets the best C at any scale of X.
    cv : int, splitter or iterable of splits, optional
        The default is 5 folds, stratified on the most probable class. If `cv` is an int or None,
        the counts in each row of y are split among the folds.
    l1_ratios : float or array-like of shape (n_values,), default=0.0
        The values of `l1_ratio` to evaluate: 0 is a ridge, and 1 a lasso.
    grouped : bool, default=False
        Whether to use the group lasso, so that a feature is selected for all classes or for none.
    standardize : bool, default=False
        Whether to penalize the coefficients of columns scaled to weighted variance 1, computed on
        the training rows of each fold. `coef_` is always in the units of X.
    eps : float, default=1e-3
        If the search evaluates fewer than `Cs` values, the others are placed between a value just
        above the best C and `eps` times that value.
    scoring : str or callable, optional
        A scikit-learn scorer, which `score` also uses. By default, the search uses the log loss and
        `score` returns the accuracy. Ties between scores are broken by the log loss.
    one_standard_error : bool, default=False
        Whether to select the smallest C whose mean score is within one standard error of the best.
    penalty_factor : array-like of shape (n_features_in_,), dict or Series, optional
        The multiplier of each feature's penalty. 0 leaves it unpenalized, and ``np.inf`` drops it.
        A dict or Series is keyed by the column names of X, and omitted columns have a factor of 1.
    lower_bounds, upper_bounds : float, array-like, dict or Series, optional
        Bounds on the coefficients, in the units of X: one number, a value for each feature or for
        each entry of `coef_`, or a dict keyed by column or coefficient name. ``-np.inf`` and
        ``np.inf`` mean no bound, and the intercept has none. They require ``grouped=False``.
    label_smoothing : float in [0, 1], default=0.0
        The fraction of each target that is distributed uniformly over the classes.
    targets : {"auto", "probabilities", "counts"}, default="auto"
        How to interpret a matrix y.
    fit_intercept : bool, default=True
        Whether to fit an unpenalized intercept for each class.
    class_weight : dict or "balanced", optional
        A weight multiplier for each class. "balanced" equalizes the total class weights. It also
        weights the validation scores.
    solver : {"auto", "newton", "quasi-newton"}, default="auto"
        "auto" selects the solver by estimated cost. scikit-learn's solver names mean "auto".
    tol : float, default=1e-6
        The tolerance on the relative optimality gap of each fit.
    max_iter : int, default=100000
        The maximum number of iterations of each fit.
    n_threads : int, optional
        The number of threads. By default, it is OpenMP's thread count.
    random_state : int, RandomState or Generator, optional
        The seed for shuffling the folds, if `cv` is an int or None.
    verbose : int, default=0
        If positive, show a progress bar over all fits, with the best C and score so far.
    alphas : int or array-like of shape (n_values,), optional
        ``1 / Cs``, as scikit-learn 1.10 names them, or the number of values.
    refit : bool, default=True
        Whether to fit the selected model to all rows. If False, each fold selects its own C and l1
        ratio. The coefficients, `C_` and `l1_ratio_` are then means over the folds, and there is no
        `result_`.
    use_legacy_attributes : bool, default=False
        Whether to use scikit-learn's older attribute shapes. `C_`, `alpha_` and `l1_ratio_` then
        have one element for each row of `coef_`, and `scores_` and `coefs_paths_` are dicts keyed
        by class. Their axes are folds, Cs and l1 ratios.
    penalty : {"auto", "l2", "l1", "elasticnet"}, default="auto"
        As in scikit-learn up to 1.9: "l2" is ``l1_ratios=0`` and "l1" is ``l1_ratios=1``.
        "auto" and "elasticnet" use `l1_ratios`.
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
    C_, alpha_, l1_ratio_ : float
        The selected values, where alpha is 1 / C.
    Cs_, alphas_, l1_ratios_ : ndarray of shapes (n_Cs,), (n_Cs,) and (n_l1_ratios,)
        The evaluated values.
    scores_, n_iter_ : ndarray of shape (n_folds, n_l1_ratios, n_Cs)
        The held-out score of each fit, and its number of iterations.
    coefs_paths_ : ndarray of shape (n_folds, n_l1_ratios, n_Cs, n_classes, n_coefs + 1)
        The last column is the intercept, if it is fitted. A binary model has one row.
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
    """

    coefs_paths_ = CompactAttribute("coefs_paths_")

    def __init__(
        self,
        Cs: Any = 10,
        cv: Any = None,
        *,
        l1_ratios: Any = 0.0,
        grouped: bool = False,
        standardize: bool = False,
        eps: float = DEFAULT_EPS,
        scoring: Any = None,
        one_standard_error: bool = False,
        penalty_factor: Any = None,
        lower_bounds: Any = None,
        upper_bounds: Any = None,
        label_smoothing: float = 0.0,
        targets: str = "auto",
        fit_intercept: bool = True,
        class_weight: Any = None,
        solver: str = SolverSettings.solver,
        tol: float = SolverSettings.tol,
        max_iter: int = SolverSettings.max_iter,
        n_threads: int | None = None,
        random_state: Any = None,
        verbose: int = 0,
        alphas: Any = None,
        refit: bool = True,
        use_legacy_attributes: bool = False,
        penalty: str | None = "auto",
        n_jobs: int | None = None,
        dual: bool = False,
        intercept_scaling: float = 1.0,
        multi_class: str = "auto",
    ) -> None:
        self.Cs = Cs
        self.cv = cv
        self.l1_ratios = l1_ratios
        self.grouped = grouped
        self.eps = eps
        self.scoring = scoring
        self.one_standard_error = one_standard_error
        self.standardize = standardize
        self.penalty_factor = penalty_factor
        self.lower_bounds = lower_bounds
        self.upper_bounds = upper_bounds
        self.label_smoothing = label_smoothing
        self.targets = targets
        self.fit_intercept = fit_intercept
        self.class_weight = class_weight
        self.solver = solver
        self.tol = tol
        self.max_iter = max_iter
        self.n_threads = n_threads
        self.random_state = random_state
        self.verbose = verbose
        self.alphas = alphas
        self.refit = refit
        self.use_legacy_attributes = use_legacy_attributes
        self.penalty = penalty
        self.n_jobs = n_jobs
        self.multi_class = multi_class
        self.dual = dual
        self.intercept_scaling = intercept_scaling

    def _select_and_fit(
        self, X: Any, y: Any, sample_weight: Any, offset: Any, routed_metadata: RoutedMetadata
    ) -> None:
        search_options = sklearn_compat.read_search_options(self)
        solver = sklearn_compat.read_solver(self.solver)
        sklearn_compat.check_liblinear_options(self)
        settings = options.read_settings(solver, self.tol, self.max_iter, self.verbose, False)
        one_standard_error = options.read_flag("one_standard_error", self.one_standard_error)
        standardize = options.read_flag("standardize", self.standardize)
        grid = GridOptions(search_options.Cs, options.read_eps(self.eps), one_standard_error)
        if is_dask(X):
            check_dask_cv(self.cv)
        row_labels = {"groups": routed_metadata["split"]["groups"]}
        data = self._read_data(
            X, y, sample_weight, offset, C=1.0, allow_dask=True, row_labels=row_labels
        )
        problem = data.problem
        has_offset = offset is not None
        l1_ratios = search_options.l1_ratios
        bounds = read_bounds(X, data, self.lower_bounds, self.upper_bounds, self.penalty_factor)
        problems = [
            with_bounds(sklearn_compat.make_penalized_problem(self, data, l1_ratio), bounds)
            for l1_ratio in l1_ratios
        ]
        folds = read_folds(self, problem, X, y, sample_weight, routed_metadata["split"])

        with open_progress_bar("cross-validation", settings.verbose) as progress_bar:

            def cross_validate(scorers: Sequence[Scorer | None]) -> CrossValidationResult:
                return cross_validate_required_columns(
                    problems, scorers, folds, grid, settings, standardize, progress_bar
                )

            if progress_bar is not None:
                progress_bar.add_expected_fits(int(search_options.refit))
            if self._is_log_loss_scoring(X):
                cv_result = cross_validate([None] * len(l1_ratios))
            elif not problem.in_memory:
                scorer = self._make_sharded_scorer(data, routed_metadata["score"])
                cv_result = cross_validate([scorer] * len(l1_ratios))
            else:
                cv_result = self._cross_validate_with_scorer(
                    cross_validate, X, y, sample_weight, data, l1_ratios, routed_metadata["score"]
                )
            if search_options.refit:
                if progress_bar is not None:
                    progress_bar.show_description(f"refit at C={cv_result.C:.3g}")
                best_problem = problems[cv_result.penalty_index].with_penalty_divided(cv_result.C)
                if standardize:
                    best_problem = with_standardized_penalty(best_problem)
                result = fit_model(best_problem, settings.without_progress_bar())
        if search_options.refit:
            self._store_result(X, data, result, has_offset)
            penalty_indices = [cv_result.penalty_index]
            C_indices = [cv_result.Cs.tolist().index(cv_result.C)]
        else:
            penalty_indices, C_indices = self._store_mean_model(X, data, cv_result, has_offset)

        self.Cs_ = cv_result.Cs
        self.l1_ratios_ = np.array(l1_ratios)
        self.alphas_ = 1 / cv_result.Cs if search_options.alphas is None else search_options.alphas
        self.l1_ratio_ = float(self.l1_ratios_[penalty_indices].mean())
        self.C_, self.alpha_ = sklearn_compat.compute_mean_strength(
            search_options, self.Cs_[C_indices], self.alphas_[C_indices]
        )
        self.scores_ = cv_result.scores
        self.n_iter_ = cv_result.n_iter
        self.coefs_paths_ = (
            cv_result.models if problem.intercept else drop_intercept_column(cv_result.models)
        )
        if search_options.is_legacy:
            self.__dict__.update(sklearn_compat.make_legacy_attributes(self))

        hint = "Rescale X." if isinstance(grid.Cs, int) else "Widen Cs, or make it an integer."
        unused_options.check_penalty_options(l1_ratios, self.grouped, self.penalty, "l1_ratios")
        unused_options.check_search_options(grid, DEFAULT_EPS, cv_result.folds)
        warn_about_folds(cv_result.folds, data.classes)
        warn_about_grid_boundary(cv_result.boundary, "Cs", hint)
        warn_about_statuses(cv_result.statuses, "in cross-validation")
        if search_options.refit:
            warn_about_result(self.result_, settings)

    def _cross_validate_with_scorer(
        self,
        cross_validate: Callable[[list[FoldScorer]], CrossValidationResult],
        X: Any,
        y: Any,
        sample_weight: Any,
        data: TrainingData,
        l1_ratios: list[float],
        metadata: dict[str, Any],
    ) -> CrossValidationResult:
        """Call `cross_validate` with a fold scorer for each of `l1_ratios`.

        The scorers receive `metadata` and the class weights. If `scoring` cannot take the class
        weights, the scores are computed without them, with a warning.
        """
        scorer = read_scorer(self.scoring)
        n_rows = data.problem.design.n_rows
        check_row_order(X, **metadata)
        metadata = check_scorer_metadata(scorer, metadata, n_rows)

        def build_scorers(y: Any, target_kind: str, metadata: dict[str, Any]) -> list[FoldScorer]:
            models = (self._make_fold_model(X, data, ratio, target_kind) for ratio in l1_ratios)
            return [FoldScorer(model, scorer, X, y, metadata) for model in models]

        if self.class_weight is None:
            return cross_validate(build_scorers(y, self.targets, metadata))

        are_counts = read_targets(y, n_rows, sample_weight, self.targets)[1].are_counts
        weighted_y, weights = convert_to_scorer_arguments(y, data.problem.targets, are_counts)
        are_weights_declined = False
        if accepts_sample_weight(scorer):
            weight_metadata = self._route_metadata("fit", {}, sample_weight=weights)["score"]
            # A scorer with metadata requests of its own may decline the weights.
            are_weights_declined = not weight_metadata and hasattr(scorer, "get_metadata_routing")
            if weight_metadata:
                target_kind = "counts" if are_counts else self.targets
                scorers = build_scorers(weighted_y, target_kind, metadata | weight_metadata)
                try:
                    return cross_validate(scorers)
                except (ValueError, TypeError, NotImplementedError) as error:
                    # A metric may accept `sample_weight` in its signature and still reject it, as
                    # the multiclass one-vs-one AUC does. This is assumed if every scorer call
                    # failed.
                    if isinstance(error, MemoryError) or not have_all_calls_failed(scorers):
                        raise

        cv_result = cross_validate(build_scorers(y, self.targets, metadata))
        if not are_weights_declined and np.ptp(weights) > 0:
            warn_no_effect(
                f"class_weight={self.class_weight!r}",
                f"on the validation scores, because scoring={scorer!r} receives no sample_weight",
                "Use a scorer that supports a sample_weight parameter, which must be requested if "
                "metadata routing is enabled.",
            )
        return cv_result

    def _is_log_loss_scoring(self, X: Any) -> bool:
        """Return True if the scores on X are the log loss, and are computed without a scorer."""
        return self.scoring in LOG_LOSS_SCORINGS or (
            self.scoring is neg_log_loss_scorer and is_dask(X)
        )

    def _make_sharded_scorer(self, data: TrainingData, metadata: dict[str, Any]) -> Scorer:
        """Return the scorer of the folds of a Dask X. `metadata` is routed to `scoring`."""
        has_labels = data.problem.targets.labels is not None
        scorer = read_confusion_scorer(self.scoring, data.classes, has_labels)
        if other_names := sorted(metadata.keys() - {"sample_weight"}):
            raise ValueError(
                f"On Dask data, scoring can receive only sample_weight; got {other_names}."
            )
        if self.class_weight is not None:
            metadata = self._route_metadata("fit", {}, sample_weight=1.0)["score"]
        return ShardedFoldScorer(scorer, data.problem, data.classes, bool(metadata))

    def _make_fold_model(
        self, X: Any, data: TrainingData, l1_ratio: float, target_kind: str
    ) -> ScoredModel:
        """Return a model with the classes and features of `data`, and no coefficients yet."""
        model = make_scored_model(self, l1_ratio=l1_ratio)
        model.classes_ = data.classes
        model.targets = target_kind
        store_feature_metadata(model, X, data)
        if (encoding := data.encoding) is not None:
            # Held-out rows of weight 0 may have levels that the encoding omits.
            model._encoding = encoding.with_unseen_levels_allowed(encoding.categoricals)
        return model

    def _store_mean_model(
        self, X: Any, data: TrainingData, cv_result: CrossValidationResult, has_offset: bool
    ) -> tuple[list[int], list[int]]:
        """Store the mean of the folds' best models, and return their l1 ratio and C indices."""
        fold_indices, penalty_indices, C_indices = select_best_per_fold(cv_result)
        store_feature_metadata(self, X, data)
        self.__dict__.pop("result_", None)
        self.classes_ = data.classes
        self.requires_offset_ = has_offset

        def compute_mean_model(models: FloatArray) -> FloatArray:
            best = models[fold_indices, penalty_indices, C_indices]
            # Clipping undoes rounding, so that a coefficient on a bound in all folds stays on it.
            return np.asarray(best.mean(axis=0).clip(best.min(axis=0), best.max(axis=0)))

        mean_model = to_dense(map_leading_axes(compute_mean_model, cv_result.models))
        self._set_coefficients(to_feature_major(mean_model[:, :-1], mean_model[:, -1]))
        return penalty_indices, C_indices

    def _resolve_penalty(self) -> tuple[float, float]:
        return float(np.ravel(self.C_)[0]), float(np.ravel(self.l1_ratio_)[0])

    def score(
        self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None, **params: Any
    ) -> float:
        """Return the score under `scoring`, by default the accuracy. `params` go to the scorer."""
        metadata = self._route_metadata("score", params, sample_weight=sample_weight)["score"]
        if sklearn_compat.resolve_placeholder(self.scoring, None) is None or (
            self.scoring == "accuracy" and is_dask(X)
        ):
            return super().score(X, y, sample_weight, offset)
        check_is_fitted(self, "coef_")
        check_row_order(X, y=y, sample_weight=sample_weight, **params)
        if self._is_log_loss_scoring(X):
            return compute_neg_log_loss(self, X, y, sample_weight, offset=offset)
        scorer = read_scorer(self.scoring)
        if is_dask(X) and is_confusion_scorer(scorer) and metadata.keys() <= {"sample_weight"}:
            self._check_dask_input(X)
            labels, matrix = count_label_pairs(self, X, y, metadata.get("sample_weight"), offset)
            scorer = bind_scorer_classes(scorer, self.classes_, self.classes_)
            return score_confusion_matrix(scorer, labels, matrix)
        C, l1_ratio = self._resolve_penalty()
        model = make_scored_model(self, C=C, l1_ratio=l1_ratio)
        for name, value in vars(self).items():
            if name.endswith("_"):
                setattr(model, name, value)
        model._encoding = self._encoding
        model.test_offset = offset
        # A scorer computes y and the predictions separately, so a shuffle would misalign them.
        if is_dask_frame_or_series(X):
            raise ValueError(
                'scoring must be None, "neg_log_loss" or a metric of the confusion matrix to score '
                f"a Dask frame; got {self.scoring!r}. Call dask.compute(model.predict(X), y) and "
                "pass the results to the metric."
            )
        scorer = bind_scorer_classes(scorer, self.classes_, y)
        metadata = check_scorer_metadata(scorer, metadata, get_shape(y, "y")[0])
        return float(scorer(model, X, y, **metadata))

    def get_metadata_routing(self) -> Any:
        """Return a router with the metadata requests of this estimator, `cv` and `scoring`."""
        router = super().get_metadata_routing()
        if self.scoring in LOG_LOSS_SCORINGS:
            return router
        method_mapping = MethodMapping().add(caller="fit", callee="score")
        method_mapping.add(caller="score", callee="score")
        return router.add(scorer=read_scorer(self.scoring), method_mapping=method_mapping)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Pickle formats up to 5 lack the bounds, and formats up to 3 lack the other parameters.
        defaults = {"standardize": False, **sklearn_compat.CV_ESTIMATOR_DEFAULTS}
        defaults |= {"lower_bounds": None, "upper_bounds": None}
        if "C_" in state and "alpha_" not in state:
            defaults |= {"alpha_": 1 / state["C_"], "alphas_": 1 / state["Cs_"]}
        super().__setstate__(defaults | state)
