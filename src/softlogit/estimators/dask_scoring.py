"""Score the folds of a Dask X by a metric that depends only on the weighted confusion matrix."""

import math
from functools import partial
from typing import Any

import numpy as np
from sklearn import metrics

from softlogit.array_types import Array, FloatArray
from softlogit.estimators.scoring import bind_scorer_classes, read_scorer
from softlogit.fitting.model_selection.fold_paths import UnscorableFoldError
from softlogit.fitting.model_selection.folds import Fold, make_test_problem
from softlogit.fitting.preprocessing.class_mapping import to_stored_rows
from softlogit.objective.problem import Problem

# The metrics for which a row of weight w is equivalent to w rows with its true and predicted label.
CONFUSION_METRICS = (
    metrics.accuracy_score,
    metrics.balanced_accuracy_score,
    metrics.cohen_kappa_score,
    metrics.f1_score,
    metrics.fbeta_score,
    metrics.jaccard_score,
    metrics.matthews_corrcoef,
    metrics.precision_score,
    metrics.recall_score,
    metrics.zero_one_loss,
)


def is_confusion_scorer(scorer: Any) -> bool:
    return getattr(scorer, "_score_func", None) in CONFUSION_METRICS


def read_confusion_scorer(scoring: Any, classes: Array, has_labels: bool) -> Any:
    """Return the scorer of `scoring`, or raise ValueError if it cannot be computed from shards."""
    scorer = read_scorer(scoring)
    if not (has_labels and is_confusion_scorer(scorer)):
        raise ValueError(
            'On Dask data, scoring must be None or "neg_log_loss" or, if y holds labels, a metric '
            'of the confusion matrix such as "accuracy", "balanced_accuracy" or "f1_macro"; got '
            f"{scoring!r}. If X fits in memory, use X, y = dask.compute(X, y)."
        )
    return bind_scorer_classes(scorer, classes, classes)


def score_confusion_matrix(scorer: Any, classes: Array, confusion_matrix: FloatArray) -> float:
    """Return the score of rows whose total weight by (true, predicted) class is given."""
    true_indices, predicted_indices = np.nonzero(confusion_matrix)
    score = scorer._score_func(
        classes[true_indices],
        classes[predicted_indices],
        sample_weight=confusion_matrix[true_indices, predicted_indices],
        **scorer._kwargs,
    )
    return float(scorer._sign * score)


class ShardedFoldScorer:
    """A callable that scores models on the test rows of a fold of `problem`, in one round.

    If `is_weighted` is False, every test row has a weight of 1.
    """

    def __init__(self, scorer: Any, problem: Problem, classes: Array, is_weighted: bool) -> None:
        self.scorer = scorer
        self.problem = problem
        self.classes = classes
        self.is_weighted = is_weighted

    def __call__(self, fold: Fold, Cs: list[float], models: list[FloatArray]) -> list[float]:
        coefs = [np.ascontiguousarray(to_stored_rows(model).T) for model in models]
        confusion_matrices = make_test_problem(self.problem, fold).sum_over_blocks(
            partial(compute_confusion_matrices, coefs, self.is_weighted)
        )
        try:
            scores = [
                score_confusion_matrix(self.scorer, self.classes, matrix)
                for matrix in confusion_matrices
            ]
        except ValueError as error:
            raise UnscorableFoldError(f"the scorer raised {error!r}") from error
        if invalid_scores := [score for score in scores if not math.isfinite(score)]:
            raise UnscorableFoldError(f"the scorer returned {invalid_scores[0]}")
        return scores


def compute_confusion_matrices(
    coefs: list[FloatArray], is_weighted: bool, block: Problem
) -> FloatArray:
    """Return the total weight of `block` by model, true class and predicted class."""
    targets = block.targets
    n_classes = targets.n_classes
    assert targets.labels is not None
    first_cells = n_classes * targets.labels.astype(np.intp)
    matrices = [
        np.bincount(
            first_cells + block.compute_row_outputs("probability", W).argmax(axis=1),
            targets.weights if is_weighted else None,
            n_classes**2,
        )
        for W in coefs
    ]
    return np.array(matrices, float).reshape(len(coefs), n_classes, n_classes)
