"""Logistic regression with best-subset selection of a fixed number of features."""

from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.feature_selection import SelectorMixin
from sklearn.utils._set_output import _get_output_config, _wrap_data_with_container
from sklearn.utils.validation import check_is_fitted

from softlogit.array_types import Array, Mask
from softlogit.estimators.base import FitOutput, LinearClassifier
from softlogit.estimators.dask_selection import restore_dask_columns, select_dask_columns
from softlogit.fitting.best_subset.column_restriction import ColumnRestriction
from softlogit.fitting.best_subset.search import SelectionOptions, fit_best_subset
from softlogit.fitting.options import SolverSettings
from softlogit.fitting.preprocessing.result_builder import fit_single_class
from softlogit.fitting.result import FitResult
from softlogit.inputs import options
from softlogit.inputs.feature_groups import read_selection
from softlogit.inputs.frames.category_codes import take_columns
from softlogit.inputs.frames.dataframes import (
    convert_frame,
    get_column_names,
    is_dask,
    normalize_arrow_container,
)
from softlogit.inputs.frames.feature_names import check_columns
from softlogit.inputs.problem_builder import TrainingData


# scikit-learn's `set_output` wrapper would compute a Dask result, so it is disabled here, and
# `transform` applies the output format explicitly. Subclasses still have `set_output`, because they
# do not inherit this class argument.
class SelectingClassifier(SelectorMixin, LinearClassifier, auto_wrap_output_keys=None):  # type: ignore[misc,call-arg]
    """A classifier that is also a feature selector, with the mask `support_`."""

    def _read_selection_inputs(
        self, X: Any, y: Any, sample_weight: Any, offset: Any, row_labels: Any = None
    ) -> tuple[TrainingData, SelectionOptions, SolverSettings]:
        settings = options.read_settings("auto", self.tol, self.max_iter, self.verbose)
        data = self._read_data(X, y, sample_weight, offset, allow_dask=True, row_labels=row_labels)
        selection_parameters = self.standardize, self.keep, self.feature_groups, self.exchange
        return data, read_selection(X, data, *selection_parameters), settings

    def _store_result(
        self, X: Any, data: TrainingData, result: FitResult, has_offset: bool
    ) -> None:
        super()._store_result(X, data, result, has_offset)
        is_selected = np.zeros(result.coef.shape[1], bool)
        is_selected[result.support] = True
        self.support_ = self._to_input_features(is_selected)
        if self._encoding is not None:
            self._encoding = self._encoding.with_unseen_levels_allowed(
                np.flatnonzero(~self.support_)
            )

    def _to_input_features(self, values: Array) -> Array:
        """Map `values` from the columns of `coef_` to the columns of X.

        All levels of a categorical column have the same value, so the first is used.
        """
        return values if self._encoding is None else values[self._encoding.starts[:-1]]

    def transform(self, X: Any) -> Any:
        """Return the selected columns of X.

        If X is a frame with categorical columns, the result is a frame with the same dtypes. If X
        is a Dask collection, the result is lazy.
        """
        if self._check_dask_input(X):
            return select_dask_columns(self, X, _get_output_config("transform", self)["dense"])
        if self._encoding is None or (names := get_column_names(X, "X")) is None:
            return super().transform(normalize_arrow_container(X))
        check_columns(self, X, len(names))
        X_selected = take_columns(X, np.flatnonzero(self.support_).tolist())
        non_text_categoricals = [
            names[index]
            for index, categorical_column in self._encoding.categoricals.items()
            if self.support_[index] and not isinstance(categorical_column.levels[0], str)
        ]
        X_selected = convert_frame(
            X_selected, _get_output_config("transform", self)["dense"], non_text_categoricals
        )
        return _wrap_data_with_container("transform", X_selected, X, self)

    def inverse_transform(self, X: Any) -> Any:
        """Return X with a column of zeros for each unselected feature. Dask data stays lazy."""
        return restore_dask_columns(self, X) if is_dask(X) else super().inverse_transform(X)

    def _get_support_mask(self) -> Mask:
        check_is_fitted(self, "support_")
        return self.support_

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


class GroupSparseLogisticRegression(SelectingClassifier):
    """Multinomial logistic regression on at most `n_features` features, shared by all classes.

    It searches for the support that minimizes ``C * cross-entropy + |coefficients|^2 / 2``. The
    search is local, and the fit on the selected support is certified optimal.

    It is also a feature selector, with `transform`, `get_support` and `get_feature_names_out`.

    Parameters
    ----------
    n_features : int, default=10
        The number of features, or feature groups, to select.
    C : float, default=1.0
        The inverse strength of the ridge penalty. With ``np.inf``, separation on the selected
        features is reported.
    standardize : bool, default=True
        Whether to penalize the coefficients of columns scaled to weighted variance 1, so that the
        selection does not depend on units. `coef_` is always in the units of X.
    keep : array-like of int, str or bool, optional
        The indices, names or mask of features that are always selected and are not counted.
    feature_groups : array-like of shape (n_features_in_,), optional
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
        A weight multiplier for each class. "balanced" equalizes the total class weights.
    tol : float, default=1e-6
        The tolerance on the relative optimality gap of the fit on the selected features.
    max_iter : int, default=100000
        The maximum number of iterations of each search.
    n_threads : int, optional
        The number of threads. By default, it is OpenMP's thread count.
    verbose : int, default=0
        If positive, show a progress bar.

    Attributes
    ----------
    support_ : bool ndarray of shape (n_features_in_,)
        The mask of the selected features.
    requires_offset_ : bool
        Whether the model was fitted with an offset, in which case predictions require one.
    result_ : FitResult
        The fit, with the objective, support and stationarity residual of each iteration.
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

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from softlogit import GroupSparseLogisticRegression
    >>> model = GroupSparseLogisticRegression(2).fit(*load_iris(return_X_y=True))
    >>> model.get_support(indices=True).tolist()
    [2, 3]
    """

    def __init__(
        self,
        n_features: int = 10,
        *,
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
        verbose: int = 0,
    ) -> None:
        self.n_features = n_features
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

    def _fit(self, X: Any, y: Any, sample_weight: Any, offset: Any) -> FitOutput:
        size = options.read_count("n_features", self.n_features)
        data, selection, settings = self._read_selection_inputs(X, y, sample_weight, offset)
        problem = data.problem
        if (result := fit_single_class(problem)) is None:
            restriction = ColumnRestriction(problem, selection, size)
            result = fit_best_subset(restriction.problem, restriction.selection, size, settings)
            result = restriction.expand_result(result)
        else:
            result = replace(result, support=np.flatnonzero(selection.group_indices < 0))
        return data, result, settings
