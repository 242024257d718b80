"""Accuracy and cross-entropy. A row of counts scores the same as one row per observation."""

import numpy as np

from softlogit.array_types import Array, FloatArray, IndexArray
from softlogit.designs.targets import Targets


def count_weighted_correct(targets: Targets, predicted_labels: IndexArray) -> tuple[float, float]:
    """Return the weight that `targets` assign to `predicted_labels`, and their total weight."""
    n_rows = len(predicted_labels)
    row_accuracies: Array
    if targets.probabilities is None:
        row_accuracies = np.asarray(targets.labels == predicted_labels)
    else:
        row_accuracies = targets.probabilities[np.arange(n_rows), predicted_labels]
    if targets.weights is None:
        return float(np.sum(row_accuracies)), float(n_rows)
    return float((row_accuracies * targets.weights).sum()), float(targets.weights.sum())


def compute_cross_entropy(targets: Targets, log_probabilities: FloatArray, *, mean: bool) -> float:
    """Return the weighted mean of the rows' losses if `mean`, and their weighted sum otherwise."""
    if targets.probabilities is None:
        losses = -log_probabilities[np.arange(len(log_probabilities)), targets.labels]
    else:
        losses = -np.einsum("nk,nk->n", targets.probabilities, log_probabilities)
    mean_loss, total_weight = np.average(losses, weights=targets.weights, returned=True)
    return float(mean_loss if mean else mean_loss * total_weight)
