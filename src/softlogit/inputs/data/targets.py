"""Validate y, sample weights, class weights and offsets."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.sparse import issparse

from softlogit.array_types import Array, FloatArray
from softlogit.designs.multilabel_targets import MultilabelTargets
from softlogit.designs.targets import Targets
from softlogit.fitting.preprocessing.class_mapping import to_stored_rows
from softlogit.inputs.data.labels import get_class_names, read_labels, to_label_list
from softlogit.inputs.data.numeric_arrays import (
    read_finite_array,
    read_non_negative_vector,
    to_dense_array,
)
from softlogit.inputs.data.row_alignment import check_row_count
from softlogit.inputs.data.target_kind import infer_target_kind
from softlogit.inputs.frames.dataframes import get_shape, wrap_frame
from softlogit.inputs.frames.name_alignment import find_class_columns
from softlogit.inputs.messages import format_values

TARGET_KINDS = ("auto", "probabilities", "counts")
MISSING_TARGET_MESSAGE = "This operation requires y to be passed, but the target y is None."
ZERO_WEIGHTS_MESSAGE = (
    "All row weights are zero. At least one row must have a nonzero weight: check sample_weight, "
    "class_weight and any counts in y."
)


def read_targets(
    y: Any, n_rows: int, sample_weight: Any, kind: str, *, detect_labels: bool = True
) -> tuple[Array, Targets]:
    """Return the classes and targets of y. `kind` is the value of the `targets` parameter.

    Counts are converted to probabilities, and their row sums multiply `sample_weight`.
    `detect_labels` is passed to `infer_target_kind`. A y of `MultilabelTargets` gets the weights.
    """
    if y is None:
        raise ValueError(MISSING_TARGET_MESSAGE)
    if isinstance(y, MultilabelTargets):
        check_row_count("Y", y.n_rows, n_rows)
        y = replace(y, weights=read_weights(sample_weight, n_rows))
        check_nonzero_weights(y)
        return np.arange(2), y
    y = wrap_frame(y, "y")
    shape = get_shape(y, "y")
    if len(shape) not in (1, 2):
        raise ValueError(f"y must be 1D labels or a matrix; got shape {shape}.")
    check_row_count("y", shape[0], n_rows)
    weights = read_weights(sample_weight, n_rows)
    if len(shape) == 1 or shape[1] == 1:
        classes, labels = read_labels(to_dense_array(y) if issparse(y) else y)
        targets = Targets(len(classes), labels=labels, weights=weights)
    else:
        names = get_class_names(y, "y")
        classes = np.arange(shape[1]) if names is None else names
        targets = read_target_matrix(
            read_finite_array(y, "y", non_negative=True), weights, kind, names, detect_labels
        )
    check_nonzero_weights(targets)
    return classes, targets


def read_weights(sample_weight: Any, n_rows: int) -> FloatArray | None:
    """Return `sample_weight` as a non-negative array of shape (n_rows,), or None if it is None."""
    if sample_weight is None:
        return None
    return read_non_negative_vector(sample_weight, n_rows, "sample_weight", "row")


def check_required_offset(model: Any, offset: Any) -> None:
    if offset is None and getattr(model, "requires_offset_", False):
        raise ValueError("This model was fitted with an offset, so `offset` is required; got None.")


def check_multiple_classes(classes: Array) -> None:
    if len(classes) < 2:
        raise ValueError(f"y must have at least 2 classes; got only one class: {classes[0]}.")


def check_nonzero_weights(targets: Targets) -> None:
    if targets.weights is not None and not targets.weights.any():
        raise ValueError(ZERO_WEIGHTS_MESSAGE)


def read_target_matrix(
    T: FloatArray,
    weights: FloatArray | None,
    kind: str,
    names: Array | None = None,
    detect_labels: bool = True,
) -> Targets:
    """Return the targets for a non-negative matrix T of shape (n_rows, n_classes).

    `kind` is one of `TARGET_KINDS`. The column `names` are used only in error messages.
    """
    totals = np.einsum("nk->n", T)
    weighted_rows = slice(None) if weights is None else weights > 0
    if kind == "auto":
        kind = infer_target_kind(T[weighted_rows], totals[weighted_rows], names, detect_labels)
    if kind == "counts":
        weights = totals if weights is None else totals * weights
    elif not totals[weighted_rows].all():
        row = np.arange(len(totals))[weighted_rows][totals[weighted_rows].argmin()]
        raise ValueError(
            f"Each row of y must have a positive sum to be read as probabilities; got only zeros "
            f"in row {row}."
        )
    probabilities = np.divide(T, np.where(totals > 0, totals, 1)[:, None], order="F")
    return Targets(
        T.shape[1], probabilities=probabilities, weights=weights, are_counts=kind == "counts"
    )


def compute_balanced_class_weights(totals: FloatArray) -> FloatArray:
    """Return the class weights that equalize the class `totals`. An empty class gets weight 0."""
    class_weights: FloatArray = totals[totals > 0].mean() / np.where(totals > 0, totals, np.inf)
    return class_weights


def apply_class_weights(targets: Targets, classes: Array, class_weight: Any) -> Targets:
    """Return `targets` with each class scaled by its weight, as if counts were expanded to rows."""
    if class_weight is None:
        return targets
    if class_weight == "balanced":
        class_weights = compute_balanced_class_weights(targets.compute_class_totals())
    else:
        labels = to_label_list(classes)
        unmatched_keys = [label for label in class_weight if label not in labels]
        if unmatched_keys and any(label not in class_weight for label in labels):
            raise ValueError(
                f"The keys of class_weight must be among the classes [{format_values(labels)}]; "
                f"got [{format_values(unmatched_keys)}]."
            )
        raw_weights = [class_weight.get(label, 1.0) for label in labels]
        class_weights = read_non_negative_vector(raw_weights, len(labels), "class_weight", "class")
    if targets.probabilities is None:
        weighted_targets = replace(targets, weights=class_weights[targets.labels])
    else:
        weighted_targets = read_target_matrix(targets.probabilities * class_weights, None, "counts")
    if targets.weights is not None:
        weights = targets.weights * weighted_targets.weights  # type: ignore[operator]
        weighted_targets = replace(weighted_targets, weights=weights)
    return weighted_targets


def read_offset(offset: Any, n_rows: int, classes: Array) -> FloatArray | None:
    """Return the logit offsets, of shape (n_rows, n_classes), or (n_rows, 1) for two classes."""
    if offset is None:
        return None
    array = read_finite_array(offset, "offset")
    n_classes = len(classes)
    if n_classes == 2 and array.shape in ((n_rows,), (n_rows, 1)):
        return array.reshape(n_rows, 1)
    if array.shape != (n_rows, n_classes):
        expected_shape = f"{(n_rows, n_classes)}" + (f" or {(n_rows,)}" if n_classes == 2 else "")
        raise ValueError(f"offset must have shape {expected_shape}; got {array.shape}.")
    return to_stored_rows(reorder_offset_columns(array, offset, classes).T).T


def reorder_offset_columns(array: Any, offset: Any, classes: Array) -> Any:
    """Return `array` with its columns in the order of `classes`, if the frame `offset` names them.

    `array` holds the values of `offset`, as a NumPy or Dask array.
    """
    indices = find_class_columns(get_class_names(offset, "offset"), classes, "offset")
    return array if indices is None else array[:, indices]
