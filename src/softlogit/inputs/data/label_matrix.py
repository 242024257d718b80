"""Validate a 0/1 matrix Y of independent labels, and their class weights."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence, Sized
from functools import partial
from typing import Any

import numpy as np
from scipy.sparse import csc_array, issparse

from softlogit.array_types import Array, FloatArray, IndexArray, Mask
from softlogit.designs.multilabel_targets import MultilabelTargets
from softlogit.designs.targets import Targets
from softlogit.inputs import options
from softlogit.inputs.data.labels import get_class_names, to_label_list
from softlogit.inputs.data.numeric_arrays import (
    check_not_masked,
    check_real_dtype,
    read_non_negative_vector,
)
from softlogit.inputs.data.row_alignment import check_row_count
from softlogit.inputs.data.scoring_targets import find_column_order
from softlogit.inputs.data.sparse_indices import check_sparse_indices
from softlogit.inputs.data.targets import ZERO_WEIGHTS_MESSAGE, read_weights
from softlogit.inputs.frames.dataframes import extract_numbers, get_column_names, get_shape, is_dask
from softlogit.inputs.messages import format_values

# The kernels store row indices as int32.
MAX_ROWS = 2**31 - 1
# A dense Y is scanned in blocks of this many entries, which stay in the cache.
SCAN_BLOCK_ENTRIES = 2**16
BINARIZER_HINT = "To convert lists of labels, use sklearn.preprocessing.MultiLabelBinarizer."


def is_label_matrix(Y: Any) -> bool:
    """Return False if Y is None, a vector, or one column with values other than 0 and 1.

    scikit-learn's classifiers read such a column as a vector of classes, with a warning.
    """
    if Y is None:
        return False
    if is_dask(Y):
        return bool(Y.ndim == 2)
    try:
        shape = get_shape(Y, "Y")
    except ValueError:
        raise ValueError(
            f"Y must be a matrix of 0 and 1; got rows of different lengths. {BINARIZER_HINT}"
        ) from None
    if len(shape) not in (1, 2):
        raise ValueError(f"Y must be a matrix of 0 and 1, or a vector; got shape {shape}.")
    if len(shape) == 1 and shape[0] and not issparse(Y):
        _check_not_collections(Y)
    if len(shape) == 1 or shape[1] != 1 or issparse(Y) or get_column_names(Y, "Y") is not None:
        return len(shape) == 2
    values = np.asarray(Y)
    return values.dtype.kind in "biuf" and not ((values > 1) | (values < 0)).any()


def _check_not_collections(y: Any) -> None:
    """Raise an error if the first entry of the non-empty vector `y` holds several values."""
    first = next(iter(y)) if isinstance(y, Iterable) else None
    if isinstance(first, Sized) and not isinstance(first, Hashable):
        raise ValueError(
            "Y must be a matrix of 0 and 1, or a vector of classes; got a vector with entries of "
            f"type {type(first).__name__}. {BINARIZER_HINT} To convert a column of 0/1 vectors, "
            "use np.stack."
        )


def extract_label_values(Y: Any) -> Any:
    """Return Y as a NumPy or sparse array, whose values are not validated yet."""
    check_not_masked(Y, "Y")
    values = extract_numbers(Y, "Y")
    if issparse(values):
        check_sparse_indices(values, "Y")
        return values
    return np.asarray(values)


def get_label_names(Y: Any, n_labels: int) -> Array:
    """Return the column names of a frame Y, and otherwise the column indices."""
    return np.arange(n_labels) if (names := get_class_names(Y, "Y")) is None else names


def get_indicator_dtype(dtype: Any) -> str:
    """Return the dtype for predictions of a Y of `dtype`, which is None for a Dask frame."""
    return str(dtype.name) if dtype is not None and dtype.kind in "biuf" else "int64"


def read_label_matrix(values: Any, names: Array, is_block: bool = False) -> MultilabelTargets:
    """Return the targets of the matrix `values`, whose labels are `names`.

    `values` is a result of `extract_label_values`. A sparse matrix is never made dense.
    `is_block` means that it has only some of the rows of Y.
    """
    n_rows, n_labels = values.shape
    if not n_labels or n_rows > MAX_ROWS:
        raise ValueError(
            f"Y must have at least one label and at most {MAX_ROWS:,} rows; got shape "
            f"{values.shape}."
        )
    if values.dtype.kind in "US":
        raise ValueError(f"Y must be a matrix of 0 and 1; got text. {BINARIZER_HINT}")
    check_real_dtype(values, "Y")
    make_error = partial(_make_value_error, names, is_block)
    if not issparse(values):
        return _read_dense_labels(values, make_error)
    matrix = csc_array(values)
    if not (matrix.has_canonical_format and matrix.data.all()):
        matrix = matrix.copy()
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
    if (invalid_entries := np.flatnonzero(matrix.data != 1)).size:
        entry = invalid_entries[0]
        label = matrix.indptr.searchsorted(entry, "right") - 1
        raise make_error(matrix.data[entry], matrix.indices[entry], label)
    return MultilabelTargets.from_pattern(matrix)


def _read_dense_labels(values: Array, make_error: Callable[..., ValueError]) -> MultilabelTargets:
    """Find the ones of `values` by blocks of rows, so that no temporary array has its size."""
    n_rows, n_labels = values.shape
    block_rows = max(1, SCAN_BLOCK_ENTRIES // n_labels)
    positions = [np.zeros(0, np.intp)]
    for start in range(0, n_rows, block_rows):
        block = values[start : start + block_rows]
        if block.dtype == object:  # pandas.NA cannot be compared.
            block = np.vectorize(lambda x: x if np.isscalar(x) else np.nan, [object])(block)
        is_one = block if block.dtype == bool else block == 1
        (ones,) = is_one.ravel().nonzero()
        if block.dtype != bool and np.count_nonzero(block != 0) != len(ones):
            row, label = np.argwhere(~is_one & (block != 0))[0]
            raise make_error(values[start + row, label], start + row, label)
        positions.append(ones + start * n_labels)
    rows, labels = np.divmod(np.concatenate(positions), n_labels)
    # A stable sort of 16-bit integers is a radix sort.
    order = labels.astype(np.min_scalar_type(n_labels)).argsort(kind="stable")
    starts = np.zeros(n_labels + 1, np.int64)
    np.bincount(labels, minlength=n_labels).cumsum(out=starts[1:])
    return MultilabelTargets(2, n_rows=n_rows, starts=starts, rows=rows[order].astype(np.int32))


def _make_value_error(names: Array, is_block: bool, value: Any, row: Any, label: Any) -> ValueError:
    value = value.item() if isinstance(value, np.generic) else value
    value_text = "NaN" if isinstance(value, float) and np.isnan(value) else repr(value)
    return ValueError(
        f"Y must contain only 0 and 1; got {value_text} for the label "
        f"{to_label_list(names)[label]!r}, in row {row}{' of a chunk' if is_block else ''}."
    )


def read_scoring_labels(
    Y: Any, n_rows: int, names: Array, sample_weight: Any
) -> tuple[tuple[IndexArray, IndexArray], FloatArray]:
    """Return the row and column indices of the ones of Y, and the weights of its `n_rows` rows.

    The columns are the labels `names`, to which a frame Y is matched by name.
    """
    n_labels = len(names)
    values = extract_label_values(Y)
    if values.shape[1:] != (n_labels,):
        raise ValueError(
            f"y must be a matrix with a column for each of the {n_labels} labels; got shape "
            f"{values.shape}."
        )
    check_row_count("y", values.shape[0], n_rows)
    column_names = get_class_names(Y, "y")
    pattern = read_label_matrix(
        values, names if column_names is None else column_names
    ).to_pattern()
    if column_names is not None:
        pattern = pattern[:, find_column_order(column_names, names, are_named=True)]
    weights = read_weights(1.0 if sample_weight is None else sample_weight, n_rows)
    assert weights is not None
    if not weights.any():
        raise ValueError(ZERO_WEIGHTS_MESSAGE)
    return pattern.nonzero(), weights


def count_matching_rows(
    Y: Any, is_predicted: Mask, names: Array, sample_weight: Any
) -> tuple[float, float]:
    """Return the weight of the rows in which Y equals `is_predicted`, and the total weight."""
    ones, weights = read_scoring_labels(Y, len(is_predicted), names, sample_weight)
    is_different = is_predicted.copy()
    is_different[ones] ^= True
    return float(weights[~is_different.any(axis=1)].sum()), float(weights.sum())


def to_one_versus_rest(targets: Targets) -> MultilabelTargets:
    """Return one label for each class of `targets`, or only for the second of two classes."""
    assert targets.labels is not None
    n_rows = len(targets.labels)
    matrix = csc_array(
        (np.ones(n_rows, bool), (np.arange(n_rows), targets.labels)), (n_rows, targets.n_classes)
    )
    return MultilabelTargets.from_pattern(
        matrix if targets.n_classes > 2 else matrix[:, 1:], targets.weights
    )


def read_label_class_weights(class_weight: Any, totals: FloatArray, names: Array) -> FloatArray:
    """Return the factors of the zeros and ones of each label, with the shape of `totals`.

    `totals` has shape (n_labels, 2), and holds the weights of those zeros and ones.
    """
    if isinstance(class_weight, Sequence) and not isinstance(class_weight, str):
        if len(class_weight) != len(totals):
            raise ValueError(
                f"A list class_weight must have an entry for each of the {len(totals)} labels; got "
                f"{len(class_weight)} entries."
            )
        entries = zip(class_weight, totals[:, None], to_label_list(names), strict=True)
        weights = np.concatenate(
            [
                _read_weight_pairs(entry, pair, f"class_weight of the label {name!r}")
                for entry, pair, name in entries
            ]
        )
    else:
        weights = _read_weight_pairs(class_weight, totals, "class_weight")
    if class_weight is not None and not (has_weight := (weights * totals).any(axis=1)).all():
        raise ValueError(
            "class_weight must leave some row with a nonzero weight; got only zero weights for the "
            f"label {to_label_list(names)[has_weight.argmin()]!r}."
        )
    return weights


def _read_weight_pairs(class_weight: Any, totals: FloatArray, name: str) -> FloatArray:
    """Return the weights that one `class_weight`, called `name`, gives to each row of `totals`."""
    weights = np.ones(totals.shape)
    if isinstance(class_weight, Mapping):
        if any(key not in (0, 1) for key in class_weight):
            raise ValueError(
                f"The keys of {name} must be 0 and 1; got [{format_values(list(class_weight))}]. "
                "To weight each label differently, pass a list with one dict for each label."
            )
        pair = [class_weight.get(0, 1.0), class_weight.get(1, 1.0)]
        weights[:] = read_non_negative_vector(pair, 2, name, "class")
    elif str(class_weight) == "balanced":
        is_varying = totals.all(axis=1, keepdims=True)
        np.divide(totals.mean(axis=1, keepdims=True), totals, out=weights, where=is_varying)
    elif class_weight is not None:
        constraint = "None, 'balanced', a dict, or a list of those with one entry for each label"
        raise options.make_parameter_error(name, class_weight, constraint)
    return weights
