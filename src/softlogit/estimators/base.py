"""The base class of the estimators: fitting, prediction, scoring, export and pickling."""

import math
from functools import partial
from numbers import Integral
from typing import Any, Self

import numpy as np
from scipy.sparse import csr_array
from sklearn.base import BaseEstimator, ClassifierMixin

from softlogit.api.fit_warnings import warn_about_result
from softlogit.array_types import Array, FloatArray, IndexArray
from softlogit.designs.protocol import OutputKind
from softlogit.estimators.compact_state import compact_fitted_arrays, expand_fitted_arrays
from softlogit.estimators.dask_prediction import ScoreSum, average_over_blocks, predict_lazily
from softlogit.estimators.dask_selection import is_selector_output
from softlogit.estimators.dask_top_k import predict_top_k_lazily
from softlogit.estimators.export import export_to_sklearn
from softlogit.estimators.sparse_prediction import RowPredictor, predict_from_coef
from softlogit.fitting.compact_array import CompactArray, should_compact
from softlogit.fitting.compact_result import MIN_PACKED_COEF_COUNT, is_packable, pack_result
from softlogit.fitting.existence_result import Existence
from softlogit.fitting.options import SolverSettings
from softlogit.fitting.result import FitResult
from softlogit.inputs import options
from softlogit.inputs.coefficients import get_model_coefficients, to_feature_major
from softlogit.inputs.data.features import check_finite_features
from softlogit.inputs.data.labels import warn_if_regression
from softlogit.inputs.data.row_alignment import check_row_order
from softlogit.inputs.data.scoring_targets import read_scoring_targets
from softlogit.inputs.data.targets import check_required_offset, read_offset
from softlogit.inputs.distributed.sklearn_search import check_not_splitting_dask_frame
from softlogit.inputs.frames.dataframes import is_dask, wrap_frame
from softlogit.inputs.frames.feature_names import (
    check_columns,
    check_fitted,
    get_feature_names,
    read_prediction_design,
    store_feature_metadata,
)
from softlogit.inputs.frames.name_alignment import sort_class_columns
from softlogit.inputs.frames.one_hot_encoding import Encoding
from softlogit.inputs.problem_builder import TrainingData, label_result, read_data
from softlogit.inputs.sklearn_compat import resolve_n_jobs
from softlogit.kernels.runtime.matrix_view import find_common_base
from softlogit.kernels.runtime.resources import enforce_memory_limit
from softlogit.objective.metrics import count_weighted_correct
from softlogit.objective.prediction import predict_rows
from softlogit.objective.top_k import predict_top_k_rows

FORMAT_VERSION = 6
# The keywords of `read_data` that are also parameters of some estimator.
PENALTY_PARAMETERS = ("C", "penalty_factor")
DATA_PARAMETERS = ("targets", "class_weight", "label_smoothing", "fit_intercept")

# The settings are returned too, because the convergence warnings quote them.
FitOutput = tuple[TrainingData, FitResult, SolverSettings]


def read_top_k_count(k: Any, n_classes: int) -> int:
    """Return the validated argument `k` of `predict_top_k`."""
    if isinstance(k, bool) or not (isinstance(k, Integral) and 1 <= int(k) <= n_classes):
        raise ValueError(
            f"k must be an integer from 1 to the number of classes, {n_classes}; got {k!r}."
        )
    return int(k)


def _to_csr(coef: Any) -> csr_array:
    """Return `coef` as a CSR array, by way of its nonzero columns if that is faster."""
    if not should_compact(coef):
        return csr_array(coef)
    compact = CompactArray.from_dense(coef)
    matrix = csr_array(compact.values)
    indices = compact.columns[matrix.indices].astype(matrix.indices.dtype)
    csr_arrays: Any = matrix.data, indices, matrix.indptr
    return csr_array(csr_arrays, shape=coef.shape)


class LinearClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """A classifier that stores and predicts with the result of its subclass's `_fit` method."""

    n_threads: int | None
    n_jobs: int | None = None
    targets: str
    _encoding: Encoding | None = None

    @enforce_memory_limit
    def fit(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            The features. Text and categorical columns of a data frame are one-hot encoded, and a
            column of equal-length vectors gives one feature for each entry.
        y : array-like of shape (n_samples,) or (n_samples, n_classes)
            Labels, or a matrix of probabilities or counts.
        sample_weight : array-like of shape (n_samples,), optional
            Row weights. A row of weight w is equivalent to w copies of the row.
        offset : array-like of shape (n_samples, n_classes), optional
            A fixed term added to the logits. For two classes, it may be a log-odds offset of shape
            (n_samples,).
        """
        X, y = wrap_frame(X, "X"), sort_class_columns(y, offset)
        data, result, settings = self._fit(X, y, sample_weight, offset)
        self._store_result(X, data, result, offset is not None)
        warn_about_result(self.result_, settings)
        return self

    def _fit(self, X: Any, y: Any, sample_weight: Any, offset: Any) -> FitOutput:
        raise NotImplementedError

    def _read_data(
        self, X: Any, y: Any, sample_weight: Any, offset: Any, **overrides: Any
    ) -> TrainingData:
        """Validate the training data. `overrides` replace the estimator's own parameters."""
        get_feature_names(X)  # Invalid column names must raise before the fit runs.
        names = PENALTY_PARAMETERS + DATA_PARAMETERS
        keywords = {name: getattr(self, name) for name in names if hasattr(self, name)}
        keywords.update(overrides, n_threads=self._resolve_n_threads())
        data = read_data(X, y, sample_weight, offset, **keywords)
        problem = data.problem
        if problem.targets.labels is not None:
            warn_if_regression(len(data.classes), problem.design.n_rows)
        return data

    def _resolve_n_threads(self) -> Any:
        if self.n_jobs is None:
            return self.n_threads
        return resolve_n_jobs(self.n_threads, self.n_jobs)

    def _store_result(
        self, X: Any, data: TrainingData, result: FitResult, has_offset: bool
    ) -> None:
        store_feature_metadata(self, X, data)
        result = label_result(X, data, result)
        self.classes_ = data.classes
        self.result_ = result
        self.requires_offset_ = has_offset
        W = to_feature_major(result.coef, result.intercept)
        self._set_coefficients(W if W.shape[1] > 2 else W[:, 1:] - W[:, :1])
        if result.coef.size >= MIN_PACKED_COEF_COUNT:
            self.result_ = pack_result(result, self.coef_)
        self.n_iter_: IndexArray = np.array([result.n_iter], np.int32)

    @property
    def existence_(self) -> Existence | None:
        return self.result_.existence

    @property
    def coef_names_(self) -> Array:
        check_fitted(self, "coef_")
        if self._encoding is not None:
            return self._encoding.make_coef_names()
        if hasattr(self, "feature_names_in_"):
            return np.array(self.feature_names_in_)
        return np.array([f"x{j}" for j in range(np.shape(self.coef_)[-1])], object)

    @property
    def coef_norms_(self) -> FloatArray:
        check_fitted(self, "coef_")
        coef = self._get_coefficient_matrix()[:-1]
        squared_norms = np.einsum("jk,jk->j", coef, coef)
        if (encoding := self._encoding) is not None:
            squared_norms = np.bincount(encoding.sources, squared_norms)
        return np.asarray(np.sqrt(squared_norms))

    @property
    def levels_(self) -> dict[Any, list[Any]]:
        check_fitted(self, "coef_")
        if (encoding := self._encoding) is None:
            return {}
        return {
            encoding.names[j]: list(categorical_column.levels)
            for j, categorical_column in encoding.categoricals.items()
        }

    def _set_coefficients(self, W: FloatArray) -> None:
        """Set `coef_` and `intercept_` to views of W, so that predictions need no copy.

        W has shape (n_coefs + 1, n_outputs), and its last row is the intercept.
        """
        self.coef_: Any = W[:-1].T
        self.intercept_ = W[-1]

    def _get_coefficient_matrix(self) -> FloatArray:
        """Return `coef_` and `intercept_` as one array of shape (n_coefs + 1, n_outputs)."""
        return to_feature_major(*get_model_coefficients(self))

    def _is_coef_shared_with_result(self) -> bool:
        """Return True if `coef_` still matches `result_`, so that one array can store both."""
        return hasattr(self, "result_") and is_packable(self.result_, self.coef_)

    def _predict(
        self, X: Any, offset: Any, output_kind: OutputKind, predict: RowPredictor = predict_rows
    ) -> Array:
        check_fitted(self, "coef_")
        X = wrap_frame(X, "X")
        design = read_prediction_design(
            self, X, options.read_thread_count(self._resolve_n_threads()), for_logits=True
        )
        check_required_offset(self, offset)
        coef = self.coef_
        intercept = getattr(self, "intercept_", None)
        if (W := find_common_base(coef, intercept)) is None:
            coef, intercept = get_model_coefficients(self)
        self._check_coef_shape(coef.shape, design.n_features)
        if offset is not None:
            check_row_order(X, offset=offset)
            offset = read_offset(offset, design.n_rows, np.asarray(self.classes_))
        if W is None:
            outputs = predict_from_coef(design, coef, intercept, output_kind, offset, predict)
        else:
            outputs = predict(design, W, output_kind, offset)
        if outputs is None:
            # X is checked only after a non-finite logit, which saves a pass over X.
            check_finite_features(design, X)
            raise ValueError(
                "The logits overflow: X @ coef_.T + intercept_ must be finite in float64; got a "
                "non-finite logit from a finite X. Rescale X or coef_."
            )
        return outputs

    def _check_coef_shape(self, shape: tuple[int, ...], n_features: int) -> None:
        K = len(self.classes_)
        expected_shape = (K if K > 2 else 1, n_features)
        if shape != expected_shape:
            raise ValueError(
                f"coef_ must have shape {expected_shape} for {K} classes and {n_features} "
                f"features; got shape {shape}."
            )

    def _predict_class_indices(self, X: Any, offset: Any) -> IndexArray:
        return self._predict(X, offset, "argmax")[:, 0].astype(np.intp)

    def decision_function(self, X: Any, offset: Any = None) -> Any:
        """Return the logits, of shape (n_samples, n_classes).

        For two classes, return the log odds of the second class, of shape (n_samples,).
        """
        if self._check_dask_input(X):
            return predict_lazily(self, "decision_function", X, offset)
        logits = self._predict(X, offset, "logit")
        return logits if logits.shape[1] > 1 else logits[:, 0]

    def predict_proba(self, X: Any, offset: Any = None) -> Any:
        """Return the probability of each of `classes_`, of shape (n_samples, n_classes)."""
        if self._check_dask_input(X):
            return predict_lazily(self, "predict_proba", X, offset)
        return self._predict(X, offset, "probability")

    def predict_log_proba(self, X: Any, offset: Any = None) -> Any:
        """Return the log probabilities, which are finite even if `predict_proba` underflows."""
        if self._check_dask_input(X):
            return predict_lazily(self, "predict_log_proba", X, offset)
        return self._predict(X, offset, "log_probability")

    def predict(self, X: Any, offset: Any = None) -> Any:
        """Return the most probable class of each row of X."""
        if self._check_dask_input(X):
            return predict_lazily(self, "predict", X, offset)
        class_indices = self._predict_class_indices(X, offset)
        return np.asarray(self.classes_)[class_indices]

    def predict_top_k(self, X: Any, k: int, offset: Any = None) -> tuple[Any, Any]:
        """Return the `k` most probable classes of each row of X, and their probabilities.

        The memory for the scores of all classes is bounded, for any number of rows.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            The features.
        k : int
            The number of classes to return for each row, from 1 to the number of classes.
        offset : array-like of shape (n_samples, n_classes), optional
            As in `fit`.

        Returns
        -------
        classes, probabilities : ndarray of shape (n_samples, k)
            Each row is in descending order of probability, with ties in the order of `classes_`.
            For a Dask X, both are Dask arrays.
        """
        check_fitted(self, "coef_")
        classes = np.asarray(self.classes_)
        k = read_top_k_count(k, len(classes))
        if self._check_dask_input(X):
            return predict_top_k_lazily(self, X, k, offset)
        table = self._predict_top_k_table(X, offset, k)
        return classes[table[:, k:].astype(np.intp)], table[:, :k].copy()

    def _predict_top_k_table(self, X: Any, offset: Any, k: int) -> FloatArray:
        """Return the `k` largest probabilities of each row, followed by their class indices."""
        # Unlike probabilities, their logarithms do not underflow to ties.
        table = self._predict(X, offset, "log_probability", partial(predict_top_k_rows, k=k))
        np.exp(table[:, :k], out=table[:, :k])
        return table

    def score(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None) -> float:
        """Return the accuracy on X and y, weighted by `sample_weight`.

        For a matrix y, it is the fraction of the total of y that is in the predicted classes.
        """
        if is_dask(X):
            return self._average_over_blocks(type(self)._count_correct, X, y, sample_weight, offset)
        correct_weight, total_weight = self._count_correct(X, y, sample_weight, offset)
        return correct_weight / total_weight

    def _average_over_blocks(
        self, sum_scores: ScoreSum, X: Any, y: Any, sample_weight: Any, offset: Any
    ) -> float:
        """Return the weighted mean score of a Dask X, after validating its columns."""
        self._check_dask_input(X)
        return average_over_blocks(sum_scores, self, X, y, sample_weight, offset)

    def _count_correct(
        self, X: Any, y: Any, sample_weight: Any, offset: Any
    ) -> tuple[float, float]:
        """Return the weight of the correct predictions, and the total weight."""
        check_row_order(X, y=y, sample_weight=sample_weight)
        class_indices = self._predict_class_indices(X, offset)
        classes = np.asarray(self.classes_)
        _, targets = read_scoring_targets(
            y, len(class_indices), sample_weight, self.targets, classes
        )
        return count_weighted_correct(targets, class_indices)

    def _check_dask_input(self, X: Any) -> bool:
        """Return True if X is a Dask collection, after validating its columns."""
        if not is_dask(X):
            return False
        check_fitted(self, "coef_")
        if is_selector_output(X) and not hasattr(self, "feature_names_in_"):
            # In a pipeline, the selector validates the column names. This model was fitted to the
            # selector's array output, so only the column count is checked.
            X = np.empty(X._meta.shape)
        check_columns(self, X)
        return True

    def sparsify(self) -> Self:
        """Store `coef_` as a sparse array, so that memory and pickles hold only its nonzeros.

        Pickles of a cross-validated model then also hold only the nonzeros of `coefs_paths_`.
        """
        check_fitted(self, "coef_")
        is_shared = self._is_coef_shared_with_result()
        coef, intercept = get_model_coefficients(self)
        self.coef_ = _to_csr(coef)
        # A view would prevent the dense coefficients from being garbage collected.
        self.intercept_ = intercept.copy()
        if is_shared:
            self.result_ = pack_result(self.result_, self.coef_)
        return self

    def densify(self) -> Self:
        """Store `coef_` as a NumPy array."""
        check_fitted(self, "coef_")
        is_shared = self._is_coef_shared_with_result()
        self._set_coefficients(self._get_coefficient_matrix())
        if is_shared:
            self.result_ = pack_result(self.result_, self.coef_)
        return self

    def to_sklearn(self) -> Any:
        """Return a scikit-learn model with the same predictions and no dependency on softlogit.

        It takes the same X as this model, and has its own dense copy of the coefficients.

        Returns
        -------
        sklearn.linear_model.LogisticRegression or sklearn.pipeline.Pipeline
            If X had categorical or vector columns, the result is a pipeline. Its step "encoder" is
            a `ColumnTransformer` that outputs the numeric columns, the entries of the vectors, and
            then an indicator for every level. Its step "model" is the classifier.

        Raises
        ------
        ValueError
            If the model was fitted with an offset.
        """
        check_fitted(self, "coef_")
        if getattr(self, "requires_offset_", False):
            raise ValueError(
                "requires_offset_ must be False for to_sklearn, because scikit-learn has no "
                "offset parameter; got a model that was fitted with an offset. Refit with "
                "offset=None, or compute X @ coef_.T + intercept_ + offset directly."
            )
        W = self._get_coefficient_matrix()
        self._check_coef_shape(W[:-1].T.shape, len(W) - 1)
        return export_to_sklearn(self, W, *self._resolve_penalty())

    def _resolve_penalty(self) -> tuple[float, float]:
        """Return the effective values of C and l1_ratio."""
        return getattr(self, "C", math.inf), 0.0

    def __sklearn_tags__(self) -> Any:
        check_not_splitting_dask_frame()
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __copy__(self) -> Self:
        # The default would compact and expand the coefficients, through the pickled state.
        model = object.__new__(type(self))
        model.__dict__ = dict(vars(self))
        return model

    def __getstate__(self) -> dict[str, Any]:
        state = {**super().__getstate__(), "_format_version": FORMAT_VERSION}
        if "coef_" in state and self._is_coef_shared_with_result():
            state["result_"] = pack_result(self.result_, None)
            state["_is_coef_shared"] = True
        if self._encoding is not None:
            state["_encoding"] = self._encoding.to_state()
        if (coef := state.get("coef_")) is not None:
            compact_fitted_arrays(state, coef)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        format_version = state.pop("_format_version")
        if format_version > FORMAT_VERSION:
            raise ValueError(
                f"The format version of a pickled model must be at most {FORMAT_VERSION}; got "
                f"{format_version}. Upgrade softlogit."
            )
        if state.get("_encoding") is not None:
            state["_encoding"] = Encoding.from_state(state["_encoding"])
        is_shared = state.pop("_is_coef_shared", False)
        if "_compact_names" in state:
            expand_fitted_arrays(state)
        super().__setstate__(state)
        if isinstance(state.get("coef_"), np.ndarray) and "n_iter_" in state:
            self._set_coefficients(self._get_coefficient_matrix())
        if is_shared or ("coef_" in state and self._is_coef_shared_with_result()):
            self.result_ = pack_result(self.result_, self.coef_)
