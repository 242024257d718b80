"""Match labeled arguments by name to the columns of X or to the classes."""

import warnings
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
from scipy.sparse import issparse

from softlogit.array_types import Array, IndexArray
from softlogit.inputs.data.labels import find_label_indices, get_class_names, to_label_list
from softlogit.inputs.distributed.partitions import take_dask_columns
from softlogit.inputs.frames.category_codes import take_columns
from softlogit.inputs.frames.dataframes import extract_if_numeric, get_column_names, is_dask
from softlogit.inputs.frames.spellings import normalize_spelling
from softlogit.inputs.messages import format_values


def align_to_features(values: Any, X: Any, parameter: str, default: Any = None) -> Any:
    """Return a dict or Series as a list in the order of X's columns, and anything else unchanged.

    A column that `values` omits gets `default`, or raises a ValueError if that is None. A Series
    whose index is 0, 1, ... is positional, unless X has numeric column names.
    """
    if not hasattr(values, "keys"):
        return values
    keys, names = list(values.keys()), get_column_names(X, "X")
    is_unlabeled = not isinstance(values, Mapping) and _is_default_index(keys)
    if is_unlabeled and not any(isinstance(name, Real) for name in names or ()):
        return values
    if names is None:
        raise ValueError(
            f"{parameter} must be positional when X is not a data frame; got the keys "
            f"{format_values(keys)}. Pass X as a data frame, or {parameter} as a list."
        )
    name_set, value_by_name = set(names), dict(values.items())
    if unmatched_keys := [key for key in keys if key not in name_set]:
        raise ValueError(
            f"{parameter} must name columns of X, which are {format_values(names)}; "
            f"got {format_values(unmatched_keys)}. To match by position, pass a list."
        )
    if len(value_by_name) < len(keys):
        raise ValueError(f"{parameter} must name each column once; got {format_values(keys)}.")
    if default is None and (omitted_names := [name for name in names if name not in value_by_name]):
        raise ValueError(
            f"{parameter} must name every column of X, but omits {format_values(omitted_names)}."
        )
    return [value_by_name.get(name, default) for name in names]


def find_class_columns(names: Array | None, classes: Array, parameter: str) -> IndexArray | None:
    """Return the index in `names` of each class, or None if the columns are positional.

    They are positional if no name resembles a class, or if the names are the default 0, 1, ....
    If only some of them name classes, a ValueError is raised.
    """
    if names is None or len(names) != len(classes):
        return None
    indices = find_label_indices(names, classes)
    if indices.max() < 0:  # CSV files and predictions for a Dask frame name a column str(label).
        indices = find_label_indices(
            names, np.array([str(label) for label in to_label_list(classes)], object)
        )
    if indices.min() >= 0:
        return indices
    if _is_default_index(names.tolist()):
        return None
    if _get_spellings(names).isdisjoint(_get_spellings(classes)):
        return None
    raise ValueError(
        f"{parameter} has the columns {format_values(names)}, but its column names must be the "
        f"classes {format_values(classes)}. Rename the columns or, to match by position, pass "
        f"{parameter} as an array."
    )


def sort_class_columns(y: Any, offset: Any) -> Any:
    """Return a frame y with its columns sorted by name, as scikit-learn expects of `classes_`.

    Any other y, and a frame whose names cannot be compared, is returned unchanged. If the order
    changes, `offset` must name the classes, because its columns could follow either order. An
    in-memory 0/1 frame of three or more unsorted columns causes a UserWarning.
    """
    names = get_column_names(y, "y")
    if names is None or (order := find_sorting_order(names)) is None:
        return y
    classes = np.fromiter(names, object, len(names))
    offset_names = get_class_names(offset, "offset")
    if offset is not None and find_class_columns(offset_names, classes, "offset") is None:
        raise ValueError(
            "offset must have columns named after the classes when the columns of y are unsorted, "
            "because its column order is otherwise ambiguous; got y with the columns "
            f"{format_values(names)}. Pass offset as a data frame with those column names, or "
            "sort the columns of y and pass offset in that order."
        )
    if is_dask(y):
        return take_dask_columns(y, order, "y")
    if len(names) > 2 and _is_indicator_frame(y):
        warnings.warn(
            f"y is a 0/1 frame with the unsorted columns {format_values(names)}, but classes_ and "
            "the columns of predict_proba are sorted. scikit-learn's scorers read y by position, "
            "so they would compare different classes. Pass labels as y, or y[sorted(y.columns)].",
            UserWarning,
            stacklevel=4,
        )
    return take_columns(y, order)


def _is_indicator_frame(y: Any) -> bool:
    """Return True if all values of the in-memory frame y are 0 or 1."""
    values = extract_if_numeric(y)
    if values is None:
        return False
    if issparse(values):
        values = values.tocoo().data
    return bool(((values == 0) | (values == 1)).all())


def align_class_columns(y: Any, classes: Array) -> Any:
    """Return a frame y with its columns in the order of `classes`, and any other y unchanged."""
    indices = find_class_columns(get_class_names(y, "y"), classes, "y")
    return y if indices is None else take_columns(y, indices.tolist())


def find_sorting_order(labels: list[Any]) -> list[int] | None:
    """Return the indices that sort `labels`, or None if they are sorted or cannot be compared."""
    indices = list(range(len(labels)))
    try:
        order = sorted(indices, key=labels.__getitem__)
    except TypeError:
        return None
    return None if order == indices else order


def _is_default_index(names: list[Any]) -> bool:
    return names == list(range(len(names)))


def _get_spellings(names: Array) -> set[str]:
    return {normalize_spelling(str(name)).casefold() for name in names.tolist()}
