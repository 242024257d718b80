"""Adapt fitted models, class labels and weights to scikit-learn's scorer interface."""

import math
from copy import copy
from inspect import signature
from typing import Any

import numpy as np
from sklearn.metrics import check_scoring
from sklearn.utils import _safe_indexing
from sklearn.utils.validation import _check_method_params

from softlogit.array_types import Array, FloatArray
from softlogit.designs.protocol import OutputKind
from softlogit.designs.targets import Targets
from softlogit.estimators.base import LinearClassifier
from softlogit.estimators.logistic import LogisticRegression
from softlogit.estimators.sparse_prediction import RowPredictor
from softlogit.fitting.existence_result import format_names
from softlogit.fitting.model_selection.fold_paths import UnscorableFoldError
from softlogit.fitting.model_selection.folds import Fold
from softlogit.fitting.preprocessing.class_mapping import to_stored_rows
from softlogit.inputs.coefficients import to_feature_major
from softlogit.inputs.data.labels import read_labels
from softlogit.inputs.data.numeric_arrays import read_finite_array
from softlogit.inputs.data.targets import read_weights
from softlogit.inputs.frames.dataframes import normalize_arrow_container
from softlogit.objective.prediction import predict_rows


class ScoredModel(LogisticRegression):
    """A model that stores the offset of its test rows, because scorers cannot pass an offset."""

    test_offset: Any = None

    def _predict(
        self, X: Any, offset: Any, output_kind: OutputKind, predict: RowPredictor = predict_rows
    ) -> Array:
        return super()._predict(X, self.test_offset, output_kind, predict)


def make_scored_model(estimator: LinearClassifier, **penalty: float) -> ScoredModel:
    """Return an unfitted model with the parameters of `estimator`, and those in `penalty`."""
    model = ScoredModel()
    common_names = model.get_params().keys() & estimator.get_params(deep=False).keys() - {"penalty"}
    model.set_params(**{name: getattr(estimator, name) for name in common_names}, **penalty)
    return model


def read_scorer(scoring: Any) -> Any:
    if not (isinstance(scoring, str) or callable(scoring)):
        raise ValueError(f"scoring must be the name of a scorer or a callable; got {scoring!r}.")
    return check_scoring(scoring=scoring)


def accepts_sample_weight(scorer: Any) -> bool:
    """Return whether `scorer`, or the metric that it wraps, has a `sample_weight` keyword."""
    parameters = signature(getattr(scorer, "_score_func", scorer)).parameters
    has_var_keyword = any(value.kind is value.VAR_KEYWORD for value in parameters.values())
    return has_var_keyword or "sample_weight" in parameters


def check_scorer_metadata(scorer: Any, metadata: dict[str, Any], n_rows: int) -> dict[str, Any]:
    """Return the `metadata` to pass to `scorer`, or raise if that would lose the sample weights.

    Equal weights are omitted for a scorer that has no `sample_weight` parameter.
    """
    if "sample_weight" not in metadata or accepts_sample_weight(scorer):
        return metadata
    weights = read_weights(metadata["sample_weight"], n_rows)
    if weights is not None and np.ptp(weights) > 0:
        raise ValueError(
            f"scoring must accept sample_weight when the rows have unequal weights; got "
            f"scoring={scorer!r}. Add a sample_weight=None parameter to its function."
        )
    return {name: value for name, value in metadata.items() if name != "sample_weight"}


def convert_to_scorer_arguments(y: Any, targets: Targets, are_counts: bool) -> tuple[Any, Any]:
    """Return the scorer arguments (y, sample_weight) for the class-weighted `targets`.

    Labels are unchanged. Each row of a matrix `y` keeps its sum, and takes the class proportions
    of `targets`, so one-hot rows are unchanged too. `are_counts` is True if `y` holds counts.
    """
    if targets.probabilities is None:
        return y, targets.weights
    row_sums = read_finite_array(y, "y").sum(axis=1)
    weights = targets.get_row_weights(len(row_sums))
    if are_counts:
        weights = weights / np.where(row_sums > 0, row_sums, 1)
    return targets.probabilities * row_sums[:, None], weights


def bind_scorer_classes(scorer: Any, classes: Array, y: Any) -> Any:
    """Return a copy of `scorer` whose metric receives `classes` as `labels` and `pos_label`.

    A fold may lack some of the classes. The positive class of a binary model is the last one.
    Keywords that `scorer` already has take precedence, and a matrix `y` needs no labels.
    """
    if not hasattr(scorer, "_score_func") or np.shape(y)[1:] not in ((), (1,)):
        return scorer
    class_keywords = {"labels": classes}
    if len(classes) == 2:
        class_keywords["pos_label"] = classes[-1]
    parameters = signature(scorer._score_func).parameters
    defaults = {name: value for name, value in class_keywords.items() if name in parameters}
    scorer = copy(scorer)
    scorer._kwargs = defaults | scorer._kwargs
    return scorer


class FoldScorer:
    """A callable that scores the models of one l1 ratio on the test rows of a fold."""

    def __init__(
        self, model: ScoredModel, scorer: Any, X: Any, y: Any, metadata: dict[str, Any]
    ) -> None:
        """Store the arguments. `model` must already have its classes and feature metadata.

        Values in `metadata` that have one element for each row of X are split with the rows.
        """
        X, y = normalize_arrow_container(X), normalize_arrow_container(y)
        if len(np.shape(y)) == 1:
            # scikit-learn's metrics support fewer label containers than `read_labels` does.
            classes, codes = read_labels(y)
            y = classes[codes]
        self.model = model
        self.scorer = bind_scorer_classes(scorer, model.classes_, y)
        self.X, self.y = (array.tocsr() if hasattr(array, "tocsr") else array for array in (X, y))
        self.was_called = False
        self.has_scored = False
        self.metadata = dict(metadata)
        if "sample_weight" in metadata:
            self.metadata["sample_weight"] = read_weights(metadata["sample_weight"], np.shape(y)[0])

    def __call__(self, fold: Fold, Cs: list[float], models: list[FloatArray]) -> list[float]:
        """Return the score of each of `models`, fitted at `Cs`, on the test rows of `fold`."""
        X, y = (_safe_indexing(array, fold.test) for array in (self.X, self.y))
        if fold.test_fractions is not None:
            y = _compute_test_counts(y, fold.test_fractions[fold.test])
        metadata = _check_method_params(self.X, self.metadata, fold.test)
        self.was_called = True
        scores = []
        for C, coefficients in zip(Cs, models, strict=True):
            model = copy(self.model)
            model.C = C
            model.test_offset = fold.test_targets.offset
            rows = to_stored_rows(coefficients)
            model._set_coefficients(to_feature_major(rows[:, :-1], rows[:, -1]))
            try:
                score = float(self.scorer(model, X, y, **metadata))
            except MemoryError:  # MemoryLimitError is also a ValueError.
                raise
            except ValueError as error:
                raise UnscorableFoldError(f"the scorer raised {error!r}") from error
            if not math.isfinite(score):
                absent_classes_note = _describe_absent_classes(fold, model)
                raise UnscorableFoldError(f"the scorer returned {score}{absent_classes_note}")
            scores.append(score)
        self.has_scored = True
        return scores


def have_all_calls_failed(scorers: list[FoldScorer]) -> bool:
    """Return True if at least one of `scorers` was called, and none has scored a fold."""
    was_called = any(scorer.was_called for scorer in scorers)
    return was_called and not any(scorer.has_scored for scorer in scorers)


def _compute_test_counts(y: Any, test_fractions: FloatArray) -> FloatArray:
    """Return `y * test_fractions`, with values within roundoff of an integer rounded to it."""
    test_counts = read_finite_array(y, "y") * test_fractions
    rounded_counts = test_counts.round()
    return np.where(
        np.isclose(test_counts, rounded_counts, rtol=1e-14, atol=0), rounded_counts, test_counts
    )


def _describe_absent_classes(fold: Fold, model: ScoredModel) -> str:
    """Return a clause that lists the classes with no test row in `fold`, or "" if none."""
    absent_classes = model.classes_[fold.test_targets.unsmoothed_class_totals == 0]
    if not absent_classes.size:
        return ""
    return f", and the test rows lack the classes {format_names(absent_classes)}"
