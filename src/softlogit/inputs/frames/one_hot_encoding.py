"""Encode a frame as a design matrix, by expanding its categorical and vector columns."""

from collections.abc import Container
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array, hstack, issparse

from softlogit.array_types import Array, FloatArray, IndexArray
from softlogit.designs.dense import DenseDesign
from softlogit.designs.sparse import MAX_SPARSE_DENSITY, SparseDesign
from softlogit.inputs.data.features import check_finite_features, find_common_dtype, read_features
from softlogit.inputs.frames.category_codes import FactorizedColumn, factorize_columns, take_columns
from softlogit.inputs.frames.column_kinds import get_column
from softlogit.inputs.frames.dataframes import get_column_names, get_shape, wrap_frame
from softlogit.inputs.frames.level_index import LevelIndex
from softlogit.inputs.frames.vector_columns import VectorColumn, read_vector_column
from softlogit.inputs.messages import format_values
from softlogit.kernels.data.one_hot import build_csr_arrays
from softlogit.kernels.runtime.resources import require_memory

# An estimate of the peak memory of encoding, per value of the frame.
ENCODING_BYTES_PER_VALUE = 40

# The categorical and vector columns of a frame, keyed by their index.
type ParsedColumns = dict[int, FactorizedColumn | VectorColumn]
# Some columns of the design matrix, and their values as an array or a CSR matrix.
type NumericBlock = tuple[slice | IndexArray, Any]


class CategoricalColumn(NamedTuple):
    """A text or categorical column."""

    levels: tuple[Any, ...]
    base: int | None
    """The index of the base level, which has no indicator column, or None."""
    is_unpenalized: bool
    """True if the column has no penalty, so the coefficient of an unseen level is undefined."""

    @property
    def coded_levels(self) -> tuple[Any, ...]:
        """The levels that have an indicator column, in column order."""
        levels, base = self.levels, self.base
        return levels if base is None else levels[:base] + levels[base + 1 :]


@dataclass(frozen=True, eq=False)
class Encoding:
    """The mapping from the columns of a frame to those of the design matrix.

    Column order is preserved. A categorical column is replaced by its indicator columns, and a
    vector column by its entries.
    """

    names: tuple[Any, ...]
    """The column names of the frame."""
    categoricals: dict[int, CategoricalColumn]
    """The categorical columns, keyed by their index in the frame."""
    vector_lengths: dict[int, int] = field(default_factory=dict)
    """The length of each vector column, keyed by its index in the frame."""

    @cached_property
    def starts(self) -> IndexArray:
        """The offsets such that frame column j yields design columns starts[j] : starts[j + 1]."""
        widths = np.ones(len(self.names) + 1, np.intp)
        widths[0] = 0
        for index, categorical in self.categoricals.items():
            widths[index + 1] = len(categorical.coded_levels)
        for index, length in self.vector_lengths.items():
            widths[index + 1] = length
        return widths.cumsum()

    @property
    def sources(self) -> IndexArray:
        """The index of the frame column that yields each design column."""
        return np.repeat(np.arange(len(self.names)), np.diff(self.starts))

    def expand_to_columns(self, values: Any) -> Any:
        """Expand `values` from one per frame column to one per design column. None gives None."""
        return None if values is None else values[self.sources]

    def list_terms(self) -> list[tuple[Any, ...]]:
        """Return `(frame_index,)` or `(frame_index, level)` for each design column.

        For a vector column, the index of the entry replaces the level.
        """
        terms: list[tuple[Any, ...]] = []
        for index in range(len(self.names)):
            if index in self.vector_lengths:
                terms += [(index, entry) for entry in range(self.vector_lengths[index])]
            elif (categorical := self.categoricals.get(index)) is None:
                terms.append((index,))
            else:
                terms += [(index, level) for level in categorical.coded_levels]
        return terms

    def make_coef_names(self) -> Array:
        """Return the name of each design column, such as "age", "area[city]" or "vector[0]"."""
        names = self.names
        coef_names = (
            f"{names[j]}[{level[0]}]" if level else names[j] for j, *level in self.list_terms()
        )
        return np.fromiter(coef_names, object, self.starts[-1])

    def with_unseen_levels_allowed(self, indices: Container[int]) -> Encoding:
        """Return a copy that encodes unseen levels as zeros in the frame columns `indices`."""
        replacements = {
            index: categorical._replace(is_unpenalized=False)
            for index, categorical in self.categoricals.items()
            if index in indices
        }
        return Encoding(self.names, self.categoricals | replacements, self.vector_lengths)

    def to_state(self) -> tuple[Any, ...]:
        """Return the encoding in built-in types, for pickling."""
        categoricals = {index: tuple(column) for index, column in self.categoricals.items()}
        state = self.names, categoricals
        return (*state, self.vector_lengths) if self.vector_lengths else state

    @classmethod
    def from_state(cls, state: tuple[Any, ...]) -> Encoding:
        """Return the encoding for which `to_state` returned `state`."""
        categoricals = {index: CategoricalColumn(*fields) for index, fields in state[1].items()}
        return cls(state[0], categoricals, *state[2:])

    def build_design(
        self,
        X: Any,
        n_threads: int,
        parsed_columns: ParsedColumns | None = None,
        weights: FloatArray | None = None,
        for_logits: bool = False,
    ) -> DenseDesign | SparseDesign:
        """Validate and encode the frame X, reusing its `parsed_columns` if they are provided.

        A row whose entry in `weights` is 0 may have any level. With `for_logits`, the caller checks
        that the result is finite, so a frame of one vector column needs no pass over its values.
        """
        X = wrap_frame(X, "X")
        names = self.read_column_names(X)
        if not (n_rows := len(X)):
            raise ValueError(f"X must have at least one row; got shape {get_shape(X, 'X')}.")
        required_bytes = ENCODING_BYTES_PER_VALUE * n_rows * len(names)
        require_memory(required_bytes, "Encoding X", "Pass fewer rows at a time")
        columns: Any = parsed_columns or factorize_columns(X, list(self.categoricals), n_threads)
        indicators = {
            j: (columns[j].codes, self._find_columns(j, columns[j], weights))
            for j in self.categoricals
        }
        blocks: list[NumericBlock] = []
        for j, length in self.vector_lengths.items():
            if parsed_columns:
                values = columns[j].values
            else:
                values = read_vector_column(get_column(X, j, names[j]), names[j], length)
            design = read_features(values, n_threads)
            if not (for_logits and len(names) == 1):
                check_finite_features(design, take_columns(X, [j]))
            if len(names) == 1:
                return design
            blocks.append((slice(*self.starts[j : j + 2]), design.to_stored_matrix()))
        encoded_indices = self.categoricals.keys() | self.vector_lengths.keys()
        if numeric_indices := [j for j in range(len(names)) if j not in encoded_indices]:
            numbers = _read_numeric_columns(X, numeric_indices, n_threads)
            blocks.append((self.starts[numeric_indices], numbers))
        return self._combine_columns(blocks, indicators, n_rows, n_threads)

    def _combine_columns(
        self,
        blocks: list[NumericBlock],
        indicators: dict[int, tuple[IndexArray, IndexArray]],
        n_rows: int,
        n_threads: int,
    ) -> DenseDesign | SparseDesign:
        """Return the design with the numeric `blocks` and the `indicators`, in the faster layout.

        `indicators` maps the frame index of each categorical column to `(codes, column_by_code)`.
        """
        n_features = int(self.starts[-1])
        if any(issparse(values) for _, values in blocks):
            matrices: Any = [_build_csr(list(indicators.values()), n_rows, n_features, n_threads)]
            order = np.arange(n_features)
            for columns, values in blocks:
                first_column = sum(matrix.shape[1] for matrix in matrices)
                order[columns] = first_column + np.arange(values.shape[1])
                matrices.append(values if issparse(values) else csr_array(values.astype(float)))
            return read_features(hstack(matrices, format="csr")[:, order], n_threads)

        n_row_entries = len(indicators) + sum(values.shape[1] for _, values in blocks)
        if n_row_entries > MAX_SPARSE_DENSITY * n_features:
            # Vectors dominate the size of the matrix, so they are not widened without need.
            dtype = (
                find_common_dtype(values for _, values in blocks) if self.vector_lengths else float
            )
            matrix = np.zeros((n_rows, n_features), dtype)
            for columns, values in blocks:
                matrix[:, columns] = values
            for codes, column_by_code in indicators.values():
                indicator_columns = column_by_code[codes]
                rows = np.flatnonzero(indicator_columns >= 0)
                matrix[rows, indicator_columns[rows]] = 1
            return DenseDesign(matrix, n_threads)

        source_by_column: dict[int, tuple[Array, Any]] = {
            int(self.starts[j]): source for j, source in indicators.items()
        }
        for columns, values in blocks:
            column_values = np.ascontiguousarray(values.T, np.float64)
            if isinstance(columns, slice):
                columns = np.arange(columns.start, columns.stop)
            for index, column in enumerate(columns.tolist()):
                source_by_column[column] = column_values[index], column
        sources = [source_by_column[column] for column in sorted(source_by_column)]
        return SparseDesign(_build_csr(sources, n_rows, n_features, n_threads), n_threads)

    def encode_partition(self, X: Any) -> Any:
        """Return the Dask partition X, which may have no rows, as an array or a CSR matrix."""
        self.read_column_names(X)
        if not len(X):
            return np.empty((0, self.starts[-1]))
        return self.build_design(X, 1).to_stored_matrix()

    def read_column_names(self, X: Any) -> list[Any]:
        """Return the column names of X, or raise a ValueError if their count is wrong."""
        if (names := get_column_names(X, "X")) is None or len(names) != len(self.names):
            actual_description = type(X).__name__ if names is None else f"{len(names)} columns"
            kind = "categorical" if self.categoricals else "vector"
            encoded_names = [self.names[j] for j in self.categoricals or self.vector_lengths]
            raise ValueError(
                f"X must be a data frame with the {len(self.names)} fitted columns, including the "
                f"{kind} columns {format_values(encoded_names)}; got {actual_description}."
            )
        return names

    @cached_property
    def _level_indexes(self) -> dict[int, LevelIndex]:
        """The lookup tables of each categorical column, keyed by its index in the frame."""
        indexes = {}
        for position, categorical in self.categoricals.items():
            columns = list(range(*self.starts[position : position + 2]))
            if categorical.base is not None:
                columns.insert(categorical.base, -1)
            column_by_level = dict(zip(categorical.levels, columns, strict=True))
            indexes[position] = LevelIndex(column_by_level, self.names[position])
        return indexes

    def _find_columns(
        self, position: int, column: FactorizedColumn, weights: FloatArray | None
    ) -> IndexArray:
        """Return the design column of each code of `column`, which has frame index `position`.

        The base level and unseen levels map to -1.
        """
        index = self._level_indexes[position]
        column_by_rounded_value = {}
        column_by_level = index.column_by_level
        if unseen_values := [
            value for value in column.get_observed_values(weights) if value not in column_by_level
        ]:
            column_by_rounded_value = index.match_in_float32(unseen_values)
        if unseen_values := [
            value for value in unseen_values if value not in column_by_rounded_value
        ]:
            index.check_unseen_values(unseen_values, column.is_text)
            if self.categoricals[position].is_unpenalized:
                raise ValueError(
                    f"Unpenalized column {index.column_name!r} of X must contain only the fitted "
                    f"levels {format_values(column_by_level)}; got the unseen levels "
                    f"{format_values(unseen_values)}, whose coefficients are undefined. Drop those "
                    "rows, or fit with a finite C."
                )
        columns = [column_by_level.get(value, -1) for value in column.values]
        if column_by_rounded_value:
            columns = list(map(column_by_rounded_value.get, column.values, columns, strict=True))
        return np.array(columns, np.int32)


def _read_numeric_columns(X: Any, indices: list[int], n_threads: int) -> Any:
    """Return the validated columns `indices` of the frame X, as an array or a CSR matrix."""
    frame = take_columns(X, indices)
    design = read_features(frame, n_threads)
    check_finite_features(design, frame)
    return design.to_stored_matrix()


def _build_csr(
    sources: list[tuple[Array, Any]], n_rows: int, n_features: int, n_threads: int
) -> csr_array:
    """Return a CSR matrix of shape (n_rows, n_features) from one source per frame column.

    Each of `sources` is `(codes, column_by_code)` for a categorical column, or `(values,
    column_index)` for a numeric column.
    """
    values, indices, indptr = build_csr_arrays(sources, n_rows, n_threads)
    # SciPy copies `indices` unless `indptr` is also int32.
    csr_arrays: Any = values, indices, indptr.astype(np.int32) if indptr[-1] < 2**31 else indptr
    return csr_array(csr_arrays, shape=(n_rows, n_features))


def read_design(X: Any, encoding: Encoding | None, n_threads: int) -> DenseDesign | SparseDesign:
    """Return the design for X, one-hot encoded unless `encoding` is None."""
    if encoding is None:
        return read_features(X, n_threads)
    return encoding.build_design(X, n_threads)
