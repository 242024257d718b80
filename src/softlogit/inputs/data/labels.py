"""Validate and encode a target y that has one label per row."""

import warnings
from collections.abc import Callable, Hashable
from numbers import Real
from typing import Any

import numpy as np
from sklearn.exceptions import DataConversionWarning
from sklearn.utils import column_or_1d

from softlogit.array_types import Array, IndexArray
from softlogit.inputs.data.numeric_arrays import check_not_masked, check_real_dtype
from softlogit.inputs.frames.dataframes import (
    extract_labels,
    format_column_suffix,
    get_column_names,
    is_categorical,
    is_dask,
    squeeze_single_column,
)
from softlogit.inputs.frames.spellings import find_label_spellings
from softlogit.kernels.data.dense_scan import factorize_small_integers

MISSING_LABELS_PHRASE = "contains NaN or missing labels"
MISSING_LABELS_HINT = " Every row must have a label: impute or drop the incomplete rows."


def read_labels(y: Any, name: str = "y", allow_fractions: bool = False) -> tuple[Array, IndexArray]:
    """Return the sorted classes of y, and the class index of each row.

    `name` is the parameter that y was passed as. Non-integer floats need `allow_fractions`.
    """
    check_not_masked(y, name)
    if (column := squeeze_single_column(y, name)) is not y:
        warnings.warn(
            f"A column-vector {name} was passed when a 1d array was expected. Pass the frame's "
            "only column.",
            DataConversionWarning,
            stacklevel=2,
        )

    def make_error(cause: str, hint: str = "") -> ValueError:
        return ValueError(f"{name} {cause}{format_column_suffix(column, name)}.{hint}")

    if (labels_and_indices := extract_labels(column, name)) is None:
        raise make_error(MISSING_LABELS_PHRASE, MISSING_LABELS_HINT)
    labels, row_indices = labels_and_indices
    classes, codes = _encode_labels(labels, make_error)
    if classes.dtype.kind == "f" and not allow_fractions and (classes != classes.round()).any():
        raise make_error(
            "must hold class labels; got non-integer values such as "
            f"{classes[classes != classes.round()][0]}",
            " Unknown label type: continuous. Pass integer or string labels, or a matrix of "
            "probabilities or counts with one column per class.",
        )
    return classes, codes if row_indices is None else codes[row_indices]


def check_label_spellings(y: Any, labels: Array, fitted_labels: Any = (), name: str = "y") -> None:
    """Raise a ValueError if one of y's distinct `labels` is a variant spelling of another label.

    The other may be among `fitted_labels`, the classes of a model. A categorical y is not checked.
    """
    if labels.dtype.kind not in "OU":
        return
    if (label_pair := find_label_spellings(labels.tolist(), fitted_labels)) and not is_categorical(
        y
    ):
        suffix = "" if is_dask(y) else format_column_suffix(y, name)
        raise ValueError(
            f"The labels {label_pair} differ only by whitespace, Unicode form or a final period, "
            f"in {name}{suffix}. Each class must have one spelling. Normalize the labels or, if "
            f'they are distinct classes, convert {name} with astype("category").'
        )


def to_label_list(classes: Array) -> list[Any]:
    """Return `classes` as a list of objects that compare equal to the user's labels.

    `tolist` alone would convert nanosecond datetimes and timedeltas to integers.
    """
    labels: list[Any] = classes.tolist()
    is_time = classes.dtype.kind in "mM"
    return list(classes) if is_time and any(isinstance(label, int) for label in labels) else labels


def _encode_labels(
    raw_labels: Any, make_error: Callable[..., ValueError]
) -> tuple[Array, IndexArray]:
    """Return the sorted classes of the array-like `raw_labels`, and the class index of each row."""
    labels = np.asarray(raw_labels)
    if labels.dtype.kind == "U" and isinstance(raw_labels, list | tuple):
        # NumPy has converted any NaN or number to a string, so validate the original objects.
        _sort_unique_labels(np.asarray(raw_labels, object).ravel().tolist(), make_error)
    if labels.ndim != 1:
        labels = column_or_1d(labels, warn=True)

    if labels.dtype.kind in "OUST":
        values = labels.tolist()
        classes = _sort_unique_labels(values, make_error)
        is_numeric = bool(classes) and isinstance(classes[0], Real | np.bool_)
        if is_numeric and (numeric_labels := np.array(values)).dtype != object:
            return _encode_labels(numeric_labels, make_error)
        index_by_label = {label: index for index, label in enumerate(classes)}
        codes = np.fromiter(map(index_by_label.__getitem__, values), np.int32, len(values))
        # np.fromiter corrupts long strings if the dtype is StringDType.
        dtype = np.dtype(object) if labels.dtype.kind == "T" else labels.dtype
        return np.fromiter(classes, dtype, len(classes)), codes
    if labels.dtype.kind in "biuf" and (factorization := factorize_small_integers(labels)):
        return factorization[0].astype(labels.dtype, copy=False), factorization[1]
    if labels.dtype.kind in "fc":
        check_real_dtype(labels, "y")
        if not np.isfinite(labels).all():
            if np.isnan(labels).any():
                raise make_error(MISSING_LABELS_PHRASE, MISSING_LABELS_HINT)
            raise make_error("contains infinity", " Labels must be finite.")
    if labels.dtype.kind in "mM" and np.isnat(labels).any():
        raise make_error(MISSING_LABELS_PHRASE, MISSING_LABELS_HINT)
    return np.unique(labels, return_inverse=True)


def _sort_unique_labels(values: list[Any], make_error: Callable[..., ValueError]) -> list[Any]:
    """Return the sorted unique `values`, or raise if any is missing, unhashable or unorderable."""
    if values and not isinstance(values[0], Hashable):
        raise make_error(f"must have hashable labels; got type {type(values[0]).__name__}")
    unique_labels = set(values)
    # The comparison is converted to a string because bool(pd.NA == pd.NA) raises a TypeError.
    if any(label is None or str(label == label) != "True" for label in unique_labels):
        raise make_error(MISSING_LABELS_PHRASE, MISSING_LABELS_HINT)
    try:
        return sorted(unique_labels)
    except TypeError:
        type_names = sorted({type(label).__name__ for label in unique_labels})
        raise make_error(
            f"mixes labels of types {type_names}",
            " Labels must be sortable: convert them to one type.",
        ) from None


def warn_if_regression(n_classes: int, n_rows: int) -> None:
    """Warn, with scikit-learn's thresholds, if `n_classes` is over half of `n_rows`."""
    if n_rows > 20 and n_classes > round(n_rows / 2):
        warnings.warn(
            "The number of unique classes is greater than 50% of the number of samples: y has "
            f"{n_classes:,} classes in {n_rows:,} rows. It may be a regression target.",
            UserWarning,
            stacklevel=4,
        )


def get_class_names(table: Any, name: str) -> Array | None:
    """Return the column names of `table` as an array of classes, or None if it is not a frame."""
    if (names := get_column_names(table, name)) is None:
        return None
    if all(isinstance(column_name, int | float | np.number) for column_name in names):
        return np.array(names)
    return np.fromiter(names, object, len(names))


def find_label_indices(reference_labels: Array, classes: Array) -> IndexArray:
    """Return the index in `reference_labels` of each of `classes`, or -1 if it is absent."""
    index_by_label = {label: index for index, label in enumerate(reference_labels.tolist())}
    return np.array([index_by_label.get(label, -1) for label in classes.tolist()], np.intp)
