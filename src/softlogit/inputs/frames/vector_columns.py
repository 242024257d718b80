"""Read a column whose values are vectors of equal length, such as embeddings, as a matrix."""

from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
from narwhals.dependencies import get_pandas, get_polars, get_pyarrow

from softlogit.array_types import Array, Mask
from softlogit.inputs.frames.dataframes import is_number_dtype, list_non_numeric_types
from softlogit.kernels.runtime.resources import require_memory

# The types of the objects that are read as vectors in a pandas column.
VECTOR_TYPES = (np.ndarray, list, tuple)


class VectorColumn(NamedTuple):
    """A column of vectors with `length` entries. `values` is None if X is a Dask frame."""

    length: int
    values: Array | None


class _InvalidVectorsError(Exception):
    """Raised with a description of the invalid values. The caller adds the column name."""


def is_vector_column(column: Any) -> bool:
    """Return True if `column`, a series of pandas or narwhals, holds lists or arrays."""
    if isinstance(column, nw.Series):
        if column.implementation.is_pyarrow():
            return _is_arrow_vector_type(column.to_native().type)
        return column.dtype in (nw.List, nw.Array)
    if column.dtype != object:
        return is_vector_dtype(column.dtype)
    objects = column.to_numpy()
    if len(objects) and isinstance(objects[0], VECTOR_TYPES):
        return True
    return any(issubclass(value_type, VECTOR_TYPES) for value_type in set(map(type, objects)))


def is_vector_dtype(dtype: Any) -> bool:
    """Return True if `dtype`, which is from pandas, is an Arrow type of vectors."""
    return isinstance(dtype, get_pandas().ArrowDtype) and _is_arrow_vector_type(dtype.pyarrow_dtype)


def _is_arrow_vector_type(arrow_type: Any) -> bool:
    arrow = get_pyarrow()
    if isinstance(arrow_type, arrow.FixedShapeTensorType):
        return len(arrow_type.shape) == 1
    list_types = arrow.FixedSizeListType, arrow.ListType, arrow.LargeListType
    return isinstance(arrow_type, (*list_types, arrow.ListViewType, arrow.LargeListViewType))


def read_vector_column(column: Any, name: Any, length: int | None = None) -> Array:
    """Return the non-empty series `column` as a matrix, which is a view where that is possible.

    If `length` is not None, it is the length of the vectors that the model was fitted on. Missing
    entries within a vector become NaN.
    """
    try:
        if not is_vector_column(column):
            raise _InvalidVectorsError(f"a column of type {column.dtype}")
        matrix = _convert_to_matrix(column)
        if length not in (None, matrix.shape[1]):
            raise _InvalidVectorsError(f"length {matrix.shape[1]:,}")
    except _InvalidVectorsError as error:
        subject = "X" if name in (None, "") else f"Column {name!r} of X"
        size = "one nonzero length" if length is None else f"length {length:,}"
        raise ValueError(
            f"{subject} must hold a vector of numbers in each row, all of {size}; got {error}."
        ) from None
    return matrix


def _convert_to_matrix(column: Any) -> Array:
    if not isinstance(column, nw.Series):
        if column.dtype == object:
            return _convert_objects(column.to_numpy())
        return _convert_arrow(column.array.__arrow_array__())
    if column.implementation.is_pyarrow():
        return _convert_arrow(column.to_native())
    return _convert_polars(column.to_native())


def _make_missing_row_error(is_missing: Mask) -> _InvalidVectorsError:
    return _InvalidVectorsError(f"a missing value in row {is_missing.argmax():,}")


def _find_common_length(lengths: Array) -> int:
    """Return the value that all of `lengths` have, or raise an error if it is 0 or they differ."""
    if (is_different := lengths != lengths[0]).any():
        row = is_different.argmax()
        raise _InvalidVectorsError(
            f"length {lengths[0]:,} in row 0 and length {lengths[row]:,} in row {row:,}"
        )
    if not lengths[0]:
        raise _InvalidVectorsError("empty vectors")
    return int(lengths[0])


def _convert_arrow(chunks: Any) -> Array:
    arrow = get_pyarrow()
    if isinstance(chunks.type, arrow.FixedShapeTensorType):
        chunks = arrow.chunked_array([chunk.storage for chunk in chunks.chunks])
    if chunks.null_count:
        raise _make_missing_row_error(chunks.is_null().to_numpy())
    entry_type = chunks.type.value_type
    is_decimal = arrow.types.is_decimal(entry_type)
    type_checks = arrow.types.is_floating, arrow.types.is_integer, arrow.types.is_boolean
    if not (is_decimal or any(has_type(entry_type) for has_type in type_checks)):
        raise _InvalidVectorsError(f"entries of type {entry_type}")
    arrays = [chunk for chunk in chunks.chunks if len(chunk)]
    if isinstance(chunks.type, arrow.FixedSizeListType):
        lengths = np.array([chunks.type.list_size])
    else:
        lengths = np.concatenate([array.value_lengths().to_numpy() for array in arrays])
    length = _find_common_length(lengths)
    blocks = []
    for array in arrays:
        entries = array.flatten()
        if is_decimal or entries.null_count:
            entries = entries.cast(arrow.float64(), safe=False)
        blocks.append(entries.to_numpy(zero_copy_only=False).reshape(-1, length))
    return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)


def _convert_polars(column: Any) -> Array:
    polars = get_polars()
    if column.null_count():
        raise _make_missing_row_error(column.is_null().to_numpy())
    entry_type = column.dtype.inner
    if not (entry_type.is_numeric() or entry_type == polars.Boolean):
        raise _InvalidVectorsError(f"entries of type {entry_type}")
    is_list = column.dtype == polars.List
    length = _find_common_length(
        column.list.len().to_numpy() if is_list else np.array([column.dtype.size])
    )
    if column.n_chunks() > 1:  # polars allocates this copy, so the memory budget does not track it.
        require_memory(column.estimated_size(), "A copy of X as an array", "Pass fewer rows")
    entries = column.explode()
    has_numpy_type = not (entry_type.is_decimal() or entry_type in (polars.Int128, polars.UInt128))
    if entries.null_count() or not has_numpy_type:
        entries = entries.cast(polars.Float64)
    return np.asarray(entries.to_numpy().reshape(-1, length))


def _convert_objects(objects: Array) -> Array:
    value_types = set(map(type, objects))
    if not all(value_type in VECTOR_TYPES for value_type in value_types):
        _check_vector_objects(objects)
    try:
        length = _find_common_length(np.fromiter(map(len, objects), np.intp, len(objects)))
    except TypeError:
        raise _InvalidVectorsError("an array of 0 dimensions") from None
    try:
        entries = np.concatenate(objects.tolist())
    except TypeError, ValueError:
        raise _InvalidVectorsError("nested vectors, or entries of incompatible types") from None
    if entries.ndim != 1:
        raise _InvalidVectorsError(f"arrays of {entries.ndim} dimensions")
    if entries.dtype == object:
        entries = np.where(get_pandas().isna(entries), np.nan, entries)
        if type_names := list_non_numeric_types(entries):
            raise _InvalidVectorsError(f"entries of type {type_names[0]}")
        entries = entries.astype(np.float64)
    if not is_number_dtype(entries.dtype):
        raise _InvalidVectorsError(f"entries of type {entries.dtype.type.__name__.rstrip('_')}")
    return entries.reshape(-1, length)


def _check_vector_objects(objects: Array) -> None:
    """Raise an error for the first of `objects` that is not a vector, or has masked entries."""
    if (is_missing := get_pandas().isna(objects)).any():
        raise _make_missing_row_error(is_missing)
    for row, value in enumerate(objects):
        if not isinstance(value, VECTOR_TYPES):
            raise _InvalidVectorsError(f"a value of type {type(value).__name__} in row {row:,}")
        if np.ma.is_masked(value):
            raise _InvalidVectorsError(f"masked entries in row {row:,}")
