"""The `MultilabelLogisticRegression` estimator."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Self

import numpy as np
from scipy.special import expit, log_expit, log_softmax, logsumexp
from sklearn.utils.metaestimators import available_if

from softlogit.api.fit_warnings import warn_about_labels
from softlogit.array_types import Array, FloatArray
from softlogit.designs.protocol import OutputKind
from softlogit.estimators.base import LinearClassifier
from softlogit.estimators.dask_prediction import predict_lazily
from softlogit.estimators.export import export_labels_to_sklearn
from softlogit.estimators.sparse_prediction import RowPredictor
from softlogit.fitting.multilabel.fit import compute_label_totals, fit_labels
from softlogit.fitting.multilabel.result import MultilabelResult
from softlogit.fitting.multilabel.single_fits import SeparatedLabelError
from softlogit.fitting.options import SolverSettings
from softlogit.inputs import options
from softlogit.inputs.data.label_matrix import (
    count_matching_rows,
    extract_label_values,
    get_indicator_dtype,
    get_label_names,
    is_label_matrix,
    read_label_class_weights,
    read_label_matrix,
    to_one_versus_rest,
)
from softlogit.inputs.data.labels import to_label_list
from softlogit.inputs.data.row_alignment import check_row_order
from softlogit.inputs.frames.dataframes import is_dask, wrap_frame
from softlogit.inputs.frames.feature_names import check_fitted, store_feature_metadata
from softlogit.inputs.problem_builder import TrainingData, with_l1_ratio
from softlogit.kernels.runtime.resources import enforce_memory_limit
from softlogit.objective.prediction import predict_rows
from softlogit.objective.top_k import predict_top_k_rows
from softlogit.records import replace_fields


def _check_unambiguous_labels(model: MultilabelLogisticRegression) -> bool:
    """Return True, or raise AttributeError if scikit-learn's scorers would negate the log odds.

    They read at most two `classes_` as those of a binary target, and negate the decision function
    if the first class is the positive one, which by default is the last class or 1.
    """
    names = model.classes_.tolist() if hasattr(model, "classes_") and model.multilabel_ else []
    if len(names) == 1 or (len(names) == 2 and names[0] == 1):
        raise AttributeError(
            f"decision_function is not available for the labels {names}, because scikit-learn's "
            "scorers would read them as the classes of a binary target and negate it. Pass one "
            "label as a vector y, or two as an array."
        )
    return True


def _normalize_top_logits(logits: FloatArray, top_logits: FloatArray) -> None:
    """Convert `top_logits`, taken from the rows of `logits`, to log probabilities of classes."""
    log_expit(top_logits, out=top_logits)
    top_logits -= logsumexp(log_expit(logits, out=logits), axis=1, keepdims=True)


class MultilabelLogisticRegression(LinearClassifier):
    """An independent two-class logistic regression for each column of a 0/1 matrix.

    Each label has the objective of `LogisticRegression` on its own column, and the labels share the
    passes over X. The fit either certifies that every label is within `tol` of its minimum, or
    warns and names the labels that are not.

    Parameters
    ----------
    C : float, default=1.0
        The inverse strength of the penalty. ``np.inf`` means no penalty.
    l1_ratio : float, default=0.0
        0 is a ridge, 1 is a lasso, and a value between is an elastic net.
    class_weight : dict, "balanced" or list, optional
        The weight multipliers of a label's zeros and ones, such as ``{0: 1, 1: 5}``. "balanced"
        equalizes their totals in each label. A list has one such value, or None, for each label.
        If Y is a vector of classes, a dict is keyed by class and multiplies `sample_weight`.
    standardize : bool, default=False
        Whether to penalize the coefficients of columns scaled to weighted variance 1. `coef_` is
        always in the units of X.
    penalty_factor : array-like of shape (n_features_in_,), dict or Series, optional
        A multiplier of each feature's penalty, as in `LogisticRegression`.
    fit_intercept : bool, default=True
        Whether to fit an unpenalized intercept for each label. A constant label always has one.
    tol : float, default=1e-6
        The tolerance on each label's ``(F - F*) / min(F*, F0 - F*)``, as in `LogisticRegression`.
    max_iter : int, default=100000
        The maximum number of iterations of each label.
    n_threads : int, optional
        The number of threads. By default, it is OpenMP's thread count.
    n_jobs : int, optional
        scikit-learn's name for `n_threads`, capped at the number of cores.
    verbose : int, default=0
        If positive, show a progress bar.

    Attributes
    ----------
    classes_ : ndarray of shape (n_labels,)
        The column names of a frame Y, or else its column indices. If Y is a vector, its classes.
    coef_, intercept_ : ndarray of shapes (n_labels, n_coefs) and (n_labels,)
        The coefficients and intercepts of each label's log odds, in the units of X.
    multilabel_ : bool
        Whether Y was a 0/1 matrix, rather than a vector of classes.
    result_ : MultilabelResult
        The status, objective and gap of each label.
    n_iter_ : ndarray of shape (n_labels,)
        The number of iterations of each label.
    coef_names_, coef_norms_, levels_, n_features_in_, feature_names_in_
        As in `LogisticRegression`.

    Examples
    --------
    >>> from sklearn.datasets import make_multilabel_classification
    >>> from softlogit import MultilabelLogisticRegression
    >>> X, Y = make_multilabel_classification(n_classes=3, random_state=0)
    >>> model = MultilabelLogisticRegression().fit(X, Y)
    >>> model.result_.status.tolist()
    ['converged', 'converged', 'converged']
    """

    result_: MultilabelResult  # type: ignore[assignment]
    # A user may assign `coef_`, `intercept_` and `classes_` instead of calling `fit`.
    _indicator_dtype: str | None = "int64"
    """The dtype of `predict`, or None if Y was a vector of classes."""
    targets = "counts"  # Nothing is inferred from the values of a matrix Y.

    def __init__(
        self,
        C: float = 1.0,
        *,
        l1_ratio: float = 0.0,
        class_weight: Any = None,
        standardize: bool = False,
        penalty_factor: Any = None,
        fit_intercept: bool = True,
        tol: float = SolverSettings.tol,
        max_iter: int = SolverSettings.max_iter,
        n_threads: int | None = None,
        n_jobs: int | None = None,
        verbose: int = 0,
    ) -> None:
        self.C = C
        self.l1_ratio = l1_ratio
        self.class_weight = class_weight
        self.standardize = standardize
        self.penalty_factor = penalty_factor
        self.fit_intercept = fit_intercept
        self.tol = tol
        self.max_iter = max_iter
        self.n_threads = n_threads
        self.n_jobs = n_jobs
        self.verbose = verbose

    @enforce_memory_limit
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:  # type: ignore[override]
        """Fit a model for each label.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            The features. Text and categorical columns of a data frame are one-hot encoded.
        y : array-like, sparse matrix or data frame of shape (n_samples, n_labels)
            The matrix Y: 1 or True where a row has a label, and 0 or False elsewhere. A vector of
            classes is fitted as one label for each class, as by `OneVsRestClassifier`.
        sample_weight : array-like of shape (n_samples,), optional
            Row weights. A row of weight w is equivalent to w copies of the row.
        """
        settings = options.read_settings("auto", self.tol, self.max_iter, self.verbose)
        settings = replace_fields(settings, should_polish=False)
        standardize = options.read_flag("standardize", self.standardize)
        X = wrap_frame(X, "X")
        data, class_weight, indicator_dtype = self._read_labels(X, y, sample_weight)
        problem = with_l1_ratio(data.problem, self.l1_ratio, False)
        totals = compute_label_totals(problem)
        names = data.classes[-len(totals) :]  # Two classes have one label, for the second.
        class_weights = read_label_class_weights(class_weight, totals, names)
        try:
            W, result = fit_labels(problem, totals, class_weights, standardize, settings)
        except SeparatedLabelError as error:
            raise ValueError(
                "The estimate does not exist: X separates the label "
                f"{to_label_list(names)[error.args[0]]!r}, and a separated fit does not support "
                "Dask data. Use a finite C and no penalty_factor of 0, or drop that label."
            ) from None

        store_feature_metadata(self, X, data)
        self.classes_ = data.classes
        self._indicator_dtype = indicator_dtype
        self._set_coefficients(W)
        self.result_ = result
        self.n_iter_ = result.n_iter.astype(np.int32)
        warn_about_labels(result, names, settings)
        return self

    def _read_labels(
        self, X: Any, Y: Any, sample_weight: Any
    ) -> tuple[TrainingData, Any, str | None]:
        """Return the data, the `class_weight` that is still to be applied, and Y's dtype."""
        Y, class_weight = wrap_frame(Y, "Y"), self.class_weight
        check_row_order(X, Y=Y)
        read_data = partial(self._read_data, X, sample_weight=sample_weight, offset=None)
        if is_dask(X) and is_label_matrix(Y):
            data = read_data(Y, class_weight=None, allow_dask=True, is_multilabel=True)
            return data, class_weight, get_indicator_dtype(getattr(Y, "dtype", None))
        if is_label_matrix(Y):
            values = extract_label_values(Y)
            names = get_label_names(Y, values.shape[1])
            targets = read_label_matrix(values, names)
            data = read_data(targets, class_weight=None, is_multilabel=True)
            return data._replace(classes=names), class_weight, get_indicator_dtype(values.dtype)
        row_class_weight = class_weight if isinstance(class_weight, Mapping) else None
        data = read_data(Y, class_weight=row_class_weight, allow_dask=True)
        class_targets = data.problem.targets.apply_transform(to_one_versus_rest)
        problem = replace_fields(data.problem, targets=class_targets, n_outputs=1)
        return (
            data._replace(problem=problem),
            class_weight if row_class_weight is None else None,
            None,
        )

    @property
    def multilabel_(self) -> bool:
        check_fitted(self, "coef_")
        return self._indicator_dtype is not None

    @property
    def existence_(self) -> None:
        raise AttributeError("A multilabel model has no existence_. Use result_.status.")

    def _is_coef_shared_with_result(self) -> bool:
        return False

    def _check_coef_shape(self, shape: tuple[int, ...], n_features: int) -> None:
        if not self.multilabel_:
            super()._check_coef_shape(shape, n_features)
        elif shape != (expected_shape := (len(self.classes_), n_features)):
            raise ValueError(
                f"coef_ must have shape {expected_shape} for {len(self.classes_)} labels and "
                f"{n_features} features; got shape {shape}."
            )

    def _predict(
        self, X: Any, offset: Any, output_kind: OutputKind, predict: RowPredictor = predict_rows
    ) -> Array:
        if offset is not None:
            raise ValueError(
                f"offset must be None for a {type(self).__name__}; got {type(offset).__name__}."
            )
        is_binary = not self.multilabel_ and len(self.classes_) == 2
        if is_binary or output_kind not in ("probability", "log_probability"):
            return super()._predict(X, None, output_kind, predict)
        if self.multilabel_ and output_kind == "probability":
            return super()._predict(X, None, "sigmoid")
        outputs: FloatArray = super()._predict(X, None, "logit")
        outputs = self._to_log_probabilities(outputs)
        return np.exp(outputs, out=outputs) if output_kind == "probability" else outputs

    def _to_log_probabilities(self, logits: FloatArray) -> FloatArray:
        """Return the log probabilities of the labels, overwriting `logits`."""
        log_expit(logits, out=logits)
        # The probabilities of exclusive classes are scaled to sum to 1.
        return logits if self.multilabel_ else log_softmax(logits, axis=1)

    def _predict_top_k_table(self, X: Any, offset: Any, k: int) -> FloatArray:
        if not self.multilabel_ and len(self.classes_) == 2:
            return super()._predict_top_k_table(X, offset, k)
        # The logits are ranked, as in `predict`, because sigmoids near 1 round to ties.
        transform = None if self.multilabel_ else _normalize_top_logits
        predict = partial(predict_top_k_rows, k=k, transform=transform)
        table = self._predict(X, offset, "logit", predict)
        (expit if self.multilabel_ else np.exp)(table[:, :k], out=table[:, :k])
        return table

    @available_if(_check_unambiguous_labels)  # type: ignore[untyped-decorator]
    def decision_function(self, X: Any, offset: None = None) -> Any:
        """Return the log odds of each label, of shape (n_samples, n_labels)."""
        if not self.multilabel_ or self._check_dask_input(X):
            return super().decision_function(X, offset)
        return self._predict(X, offset, "logit")

    def predict_proba(self, X: Any, offset: None = None) -> Any:
        """Return the probability of each label, of shape (n_samples, n_labels).

        If Y was a vector of classes, each row is scaled to sum to 1.
        """
        return super().predict_proba(X, offset)

    def predict(self, X: Any, offset: None = None) -> Any:
        """Return a dense matrix with the dtype of Y, which is 1 where a probability exceeds 0.5.

        If Y was a vector of classes, return the most probable class of each row.
        """
        if not self.multilabel_:
            return super().predict(X, offset)
        if self._check_dask_input(X):
            return predict_lazily(self, "_predict_indicators", X, offset)
        return self._predict_indicators(X, offset)

    def _predict_indicators(self, X: Any, offset: None) -> Array:
        return (self._predict(X, offset, "logit") > 0).astype(self._indicator_dtype, copy=False)

    def score(self, X: Any, y: Any, sample_weight: Any = None, offset: None = None) -> float:
        """Return the weighted fraction of the rows in which every label is predicted correctly."""
        return super().score(X, y, sample_weight, offset)

    def _count_correct(
        self, X: Any, y: Any, sample_weight: Any, offset: Any
    ) -> tuple[float, float]:
        if not self.multilabel_:
            return super()._count_correct(X, y, sample_weight, offset)
        check_row_order(X, y=y, sample_weight=sample_weight)
        is_predicted = self._predict(X, offset, "logit") > 0
        return count_matching_rows(y, is_predicted, np.asarray(self.classes_), sample_weight)

    def to_sklearn(self) -> Any:
        """Return a scikit-learn model with the same predictions and no dependency on softlogit.

        Returns
        -------
        sklearn.multiclass.OneVsRestClassifier or sklearn.pipeline.Pipeline
            It is a pipeline if X had categorical columns, as for `LogisticRegression`.
        """
        check_fitted(self, "coef_")
        W = self._get_coefficient_matrix()
        self._check_coef_shape(W[:-1].T.shape, len(W) - 1)
        return export_labels_to_sklearn(self, W)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        tags.target_tags.multi_output = True
        return tags
