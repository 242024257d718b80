"""Arrays of coefficients whose memory is proportional to their nonzero columns.

After feature hashing, few of the columns of X are in use. A `CompactArray` stores only those. Its
dense form is an ordinary array, in which the pages of the other columns are never written.
"""

import math
import mmap
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from softlogit.array_types import Array, IndexArray
from softlogit.kernels.runtime.resources import map_zero_pages

# The minimum column count at which X or an array of coefficients is checked for zero columns.
MIN_COMPACT_COLUMNS = 2**12
# The minimum size in bytes at which an array is compacted for a pickle, or mapped to zero pages.
MIN_COMPACT_BYTES = 2**20
# The approximate number of columns from which the density of an array is estimated.
N_SAMPLE_COLUMNS = 256


def allocate_sparse_rows(shape: tuple[int, ...], n_used_rows: int, dtype: Any = float) -> Array:
    """Return C-contiguous zeros, which take memory only for the `n_used_rows` that are written."""
    row_bytes = np.dtype(dtype).itemsize * math.prod(shape[1:])
    n_bytes = shape[0] * row_bytes
    used_bytes = n_used_rows * (row_bytes + mmap.PAGESIZE)
    if n_bytes < MIN_COMPACT_BYTES or used_bytes >= n_bytes:
        return np.zeros(shape, dtype)
    description = f"The coefficients of {n_used_rows:,} of {shape[0]:,} columns"
    return np.ndarray(shape, dtype, map_zero_pages(n_bytes, used_bytes, description))


class CompactArray:
    """An array with `n_columns` along its last axis, which is 0 except for `values` in `columns`.

    `columns` is sorted, and gives the index of each entry along the last axis of `values`.
    """

    def __init__(self, values: Array, columns: IndexArray, n_columns: int) -> None:
        self.values = values
        self.columns = columns
        self.n_columns = n_columns

    @classmethod
    def from_dense(cls, array: Array) -> CompactArray:
        columns = np.flatnonzero(array.any(axis=tuple(range(array.ndim - 1))))
        return cls(array[..., columns], columns, array.shape[-1])

    @classmethod
    def from_models(cls, models: Array, features: IndexArray, n_features: int) -> CompactArray:
        """Return `models`, whose last axis has `features` and the intercept, on all features."""
        return cls(models, np.append(features, n_features), n_features + 1)

    def to_dense(self) -> Array:
        """Return a new array, in which the entries of each column are adjacent in memory."""
        rows = np.moveaxis(self.values, -1, 0)
        is_used = rows.any(axis=tuple(range(1, rows.ndim)))
        n_used = int(np.count_nonzero(is_used))
        dense = allocate_sparse_rows((self.n_columns, *rows.shape[1:]), n_used, rows.dtype)
        dense[self.columns[is_used]] = rows if n_used == len(rows) else rows[is_used]
        return np.moveaxis(dense, 0, -1)

    @cached_property
    def read_only_array(self) -> Array:
        """The dense form. It is read-only because pickles store `values` instead."""
        array = self.to_dense()
        array.flags.writeable = False
        return array

    def __getstate__(self) -> tuple[Any, ...]:
        is_nonzero = self.values.astype(bool)
        entries = np.packbits(is_nonzero), self.values[is_nonzero]
        return self.n_columns, self.columns, self.values.shape, *entries

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.n_columns, self.columns, shape, packed_mask, nonzeros = state
        is_nonzero = np.unpackbits(packed_mask, count=math.prod(shape)).view(bool).reshape(shape)
        self.values = np.zeros(shape, nonzeros.dtype)
        self.values[is_nonzero] = nonzeros


def should_compact(value: Any, is_forced: bool = False) -> bool:
    """Return whether `value` is an array of mostly zeros that is wide, or else `is_forced`."""
    if not (type(value) is np.ndarray and value.ndim and value.dtype.kind in "fb"):
        return False
    n_columns = value.shape[-1]
    if not (is_forced or (n_columns >= MIN_COMPACT_COLUMNS and value.nbytes >= MIN_COMPACT_BYTES)):
        return False
    sample = value[..., :: n_columns // N_SAMPLE_COLUMNS + 1]
    return value.size > N_SAMPLE_COLUMNS and bool(2 * np.count_nonzero(sample) < sample.size)


def to_dense(array: Array | CompactArray) -> Array:
    return array.to_dense() if isinstance(array, CompactArray) else array


def map_leading_axes(function: Callable[[Array], Array], array: Any) -> Any:
    """Return `function(array)` in the form of `array`, which is dense or a `CompactArray`.

    `function` must act on each column separately, and map a zero column to a zero column.
    """
    if isinstance(array, CompactArray):
        return CompactArray(function(array.values), array.columns, array.n_columns)
    return function(array)


def drop_intercept_column(models: Any) -> Any:
    """Return `models[..., :-1]` for an array, or a result of `CompactArray.from_models`."""
    if isinstance(models, CompactArray):
        return CompactArray(models.values[..., :-1], models.columns[:-1], models.n_columns - 1)
    return models[..., :-1]


class CompactAttribute:
    """A descriptor that presents a stored `CompactArray`, or a dict of them, in dense form."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, instance: Any, owner: type) -> Any:
        if instance is None:
            return self
        value = self._get_stored_value(instance)
        if isinstance(value, dict) and any(isinstance(v, CompactArray) for v in value.values()):
            return {key: array.read_only_array for key, array in value.items()}
        return value.read_only_array if isinstance(value, CompactArray) else value

    def __set__(self, instance: Any, value: Any) -> None:
        vars(instance)[self.name] = value

    def __delete__(self, instance: Any) -> None:
        self._get_stored_value(instance)
        del vars(instance)[self.name]

    def _get_stored_value(self, instance: Any) -> Any:
        if self.name not in vars(instance):
            raise AttributeError(
                f"{type(instance).__name__!r} object has no attribute {self.name!r}"
            )
        return vars(instance)[self.name]
