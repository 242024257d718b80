"""The log loss, for hard and soft labels."""

from typing import Any

import numpy as np
from scipy.special import log_expit
from sklearn.utils.metadata_routing import MetadataRequest

from softlogit.array_types import Array, FloatArray
from softlogit.designs.targets import Targets
from softlogit.inputs.data.label_matrix import read_scoring_labels
from softlogit.inputs.data.row_alignment import check_row_order
from softlogit.inputs.data.scoring_targets import (
    find_probability_classes,
    read_probabilities,
    read_scoring_targets,
)
from softlogit.inputs.distributed.partitions import compute_collections
from softlogit.inputs.frames.dataframes import is_dask, wrap_frame
from softlogit.kernels.runtime.resources import enforce_memory_limit
from softlogit.objective.metrics import compute_cross_entropy


@enforce_memory_limit
def log_loss(
    y_true: Any,
    y_proba: Any,
    *,
    normalize: bool = True,
    sample_weight: Any = None,
    labels: Any = None,
    targets: str = "auto",
) -> float:
    """Return the cross-entropy of the predicted probabilities `y_proba` against `y_true`.

    Parameters
    ----------
    y_true : array-like of shape (n_samples,) or (n_samples, n_classes)
        Labels, probabilities or counts.
    y_proba : array-like of shape (n_samples, n_classes) or, for two classes, (n_samples,)
        The predicted probabilities. Values below 2.2e-16 are clipped to that.
    normalize : bool, default=True
        Whether to return the weighted mean instead of the sum.
    sample_weight : array-like of shape (n_samples,), optional
        A row of weight w counts as w rows.
    labels : array-like of shape (n_classes,), optional
        The class of each column of `y_proba`, such as a model's `classes_`. By default the
        columns are the sorted labels of `y_true`, or its columns. `labels` is required if the
        columns of `y_true` are not sorted by name.
    targets : {"auto", "probabilities", "counts"}, default="auto"
        How to interpret a two-dimensional `y_true`.
    """
    y_true, y_proba, sample_weight = compute_collections(y_true, y_proba, sample_weight)
    check_row_order(y_proba, "y_proba", y_true=y_true, sample_weight=sample_weight)
    log_P = np.log(np.maximum(read_probabilities(y_proba), np.finfo(np.float64).eps))
    column_classes = find_probability_classes(
        y_proba, labels, y_true, len(log_P), sample_weight, targets
    )
    scoring_targets = _read_targets(y_true, log_P, sample_weight, targets, column_classes)
    return compute_cross_entropy(scoring_targets, log_P, mean=normalize)


def neg_log_loss_scorer(estimator: Any, X: Any, y: Any, sample_weight: Any = None) -> float:
    """Return the negative mean log loss. Pass this as `scoring`; y may be a matrix.

    It scores a fitted `estimator` or pipeline on X and y, with rows weighted by `sample_weight`.
    For a multilabel model, the loss is the mean of the labels' two-class log losses.
    It receives the `sample_weight` passed to scikit-learn's model selection tools, as the only
    scorer or as one of several, with or without metadata routing.
    """
    return compute_neg_log_loss(estimator, X, y, sample_weight)


def compute_neg_log_loss(
    estimator: Any, X: Any, y: Any, sample_weight: Any, offset: Any = None
) -> float:
    """Return `neg_log_loss_scorer` for predictions with `offset`.

    The estimators of this package score a Dask X by blocks, so that its predictions stay on the
    workers.
    """
    if is_dask(X) and hasattr(estimator, "_average_over_blocks"):
        return -float(estimator._average_over_blocks(_sum_log_losses, X, y, sample_weight, offset))
    total_loss, total_weight = _sum_log_losses(estimator, X, y, sample_weight, offset)
    return -total_loss / total_weight


def _sum_log_losses(
    estimator: Any, X: Any, y: Any, sample_weight: Any, offset: Any
) -> tuple[float, float]:
    """Return the weighted sum of the rows' log losses, and their total weight."""
    check_row_order(X, y=y, sample_weight=sample_weight)
    if _is_multilabel_model(estimator):
        logits, y, sample_weight = compute_collections(
            estimator.decision_function(X), y, sample_weight
        )
        return _sum_label_log_losses(y, logits, sample_weight, estimator.classes_)
    final_estimator = estimator[-1] if hasattr(estimator, "steps") else estimator
    target_kind = getattr(final_estimator, "targets", "auto")
    log_P = estimator.predict_log_proba(X, **({} if offset is None else {"offset": offset}))
    log_P, y, sample_weight = compute_collections(log_P, y, sample_weight)
    log_P = np.asarray(log_P)
    targets = _read_targets(y, log_P, sample_weight, target_kind, estimator.classes_)
    total_weight = float(targets.get_row_weights(len(log_P)).sum())
    return compute_cross_entropy(targets, log_P, mean=False), total_weight


def _is_multilabel_model(estimator: Any) -> bool:
    """Return whether `estimator`, or the model in a pipeline or a search, is multilabel."""
    if hasattr(estimator, "steps"):
        return _is_multilabel_model(estimator[-1])
    if hasattr(estimator, "best_estimator_"):
        return _is_multilabel_model(estimator.best_estimator_)
    return bool(getattr(estimator, "multilabel_", False))


def _sum_label_log_losses(
    Y: Any, logits: Any, sample_weight: Any, names: Array
) -> tuple[float, float]:
    """Return the sums of `_sum_log_losses`. A row's loss is the mean over the labels of Y."""
    margins = -np.asarray(logits, np.float64)
    ones, weights = read_scoring_labels(
        wrap_frame(Y, "y"), len(margins), np.asarray(names), sample_weight
    )
    margins[ones] *= -1
    return -float(weights @ log_expit(margins, out=margins).mean(axis=1)), float(weights.sum())


def _make_weight_request() -> Any:
    request = MetadataRequest(owner="neg_log_loss_scorer")
    request.score.add_request(param="sample_weight", alias=True)
    return request


# scikit-learn detects that a scorer accepts weights by calling `_accept_sample_weight`, or
# `get_metadata_routing` if metadata routing is enabled.
vars(neg_log_loss_scorer).update(
    _accept_sample_weight=lambda: True, get_metadata_routing=_make_weight_request
)


def _read_targets(
    y: Any, log_P: FloatArray, sample_weight: Any, target_kind: str, column_classes: Array | None
) -> Targets:
    """Return the targets of y, whose classes must be those of the columns of `log_P`."""
    classes, scoring_targets = read_scoring_targets(
        y, len(log_P), sample_weight, target_kind, column_classes
    )
    if column_classes is not None and len(classes) > len(column_classes):
        raise ValueError(
            f"y must contain only the {len(column_classes)} predicted classes; got labels with no "
            f"predicted probability: {classes[len(column_classes) :]}."
        )
    if len(classes) != log_P.shape[1]:
        raise ValueError(
            f"y_proba must have one column per class; got {len(classes)} classes, but "
            f"{log_P.shape[1]} columns of probabilities. "
            "Pass the class of each column as `labels`."
        )
    return scoring_targets
