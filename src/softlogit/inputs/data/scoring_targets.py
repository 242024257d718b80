"""Align the targets of a score with the columns of a model's predictions."""

from dataclasses import replace
from typing import Any

import numpy as np

from softlogit.array_types import Array, FloatArray
from softlogit.designs.targets import Targets
from softlogit.inputs import options
from softlogit.inputs.data.labels import check_label_spellings, find_label_indices, get_class_names
from softlogit.inputs.data.numeric_arrays import read_finite_array
from softlogit.inputs.data.target_kind import ROW_SUM_TOLERANCE
from softlogit.inputs.data.targets import TARGET_KINDS, read_targets
from softlogit.inputs.frames.dataframes import get_column_names
from softlogit.inputs.frames.name_alignment import find_class_columns, find_sorting_order
from softlogit.inputs.messages import format_value, format_values


def read_scoring_targets(
    y: Any, n_rows: int, sample_weight: Any, kind: Any, model_classes: Array | None
) -> tuple[Array, Targets]:
    """Return the classes and targets of y, with `model_classes` first and in their order.

    If `model_classes` is not None, a matrix y is not checked for columns of labels or IDs, which a
    small batch of valid counts often resembles.
    """
    kind = options.read_choice("targets", kind, TARGET_KINDS)
    classes, targets = read_targets(
        y, n_rows, sample_weight, kind, detect_labels=model_classes is None
    )
    if model_classes is None:
        if targets.labels is not None:
            check_label_spellings(y, classes)
        return classes, targets
    class_indices = find_label_indices(model_classes, classes)
    is_unseen = class_indices < 0
    if targets.labels is not None:
        if is_unseen.all() and isinstance(classes[0], str) != isinstance(model_classes[0], str):
            raise ValueError(
                "y must have labels of the same type as the fitted classes "
                f"[{format_values(model_classes)}]; got {format_value(classes[0])}."
            )
        if is_unseen.any():
            check_label_spellings(y, classes[is_unseen], model_classes)
        class_indices[is_unseen] = len(model_classes) + np.arange(is_unseen.sum())
        all_classes = np.concatenate([model_classes, classes[is_unseen]], dtype=object)
        labels = class_indices[targets.labels]
        return all_classes, replace(targets, n_classes=len(all_classes), labels=labels)
    assert targets.probabilities is not None
    order = find_column_order(classes, model_classes, get_column_names(y, "y") is not None)
    return model_classes, replace(targets, probabilities=targets.probabilities[:, order])


def find_column_order(columns: Array, model_classes: Array, are_named: bool) -> Array | slice:
    """Return the index that puts the `columns` of y in the order of `model_classes`.

    Columns are matched by name, unless either argument is the default sequence 0, 1, ....
    """
    indices = find_class_columns(columns, model_classes, "y") if are_named else None
    has_default_names = any(
        names.tolist() == list(range(len(names))) for names in (columns, model_classes)
    )
    if len(columns) != len(model_classes) or (indices is None and not has_default_names):
        raise ValueError(
            f"y has the columns [{format_values(columns)}], but must have one column for each of "
            f"the classes [{format_values(model_classes)}]."
        )
    return slice(None) if indices is None else indices


def find_probability_classes(
    y_proba: Any, labels: Any, y_true: Any, n_rows: int, sample_weight: Any, kind: Any
) -> Array | None:
    """Return the class of each column of `y_proba`, or None for the classes of `y_true` in order.

    The column names of a frame `y_proba` take precedence over `labels` if they name the classes.
    """
    model_classes = None if labels is None else np.asarray(labels)
    if (names := get_class_names(y_proba, "y_proba")) is not None and len(names) > 1:
        classes = model_classes
        if classes is None:
            classes = read_scoring_targets(y_true, n_rows, sample_weight, kind, None)[0]
        if set(classes.tolist()) <= set(names.tolist()):
            return names
        if (indices := find_class_columns(names, classes, "y_proba")) is not None:
            return classes[np.argsort(indices)]
    true_names = get_column_names(y_true, "y_true") or []
    if model_classes is None and find_sorting_order(true_names) is not None:
        raise ValueError(
            "The column order of y_proba is ambiguous, because `labels` is None and the columns "
            f"of y_true, [{format_values(true_names)}], are not sorted. Pass the class of each "
            "column as `labels`, such as labels=model.classes_."
        )
    return model_classes


def read_probabilities(probabilities: Any) -> FloatArray:
    """Return `probabilities` as a validated matrix with one column per class.

    A vector is interpreted as the probability of the second of two classes.
    """
    P = read_finite_array(probabilities, "y_proba", non_negative=True)
    if P.ndim == 1 or P.shape[1:] == (1,):
        P = np.column_stack([1 - P, P])
    if P.ndim != 2 or not P.size:
        raise ValueError(
            "y_proba must be non-empty, of shape (n_samples,) or (n_samples, n_classes); got "
            f"shape {P.shape}."
        )
    is_invalid = abs(P.sum(axis=1) - 1) > ROW_SUM_TOLERANCE
    if P.min() < 0 or is_invalid.any():
        row = (is_invalid | (P < 0).any(axis=1)).argmax()
        raise ValueError(
            f"Each row of y_proba must hold probabilities that sum to 1; got {P[row]} in row {row}."
        )
    return P
