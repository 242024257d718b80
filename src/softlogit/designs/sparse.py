"""A sparse X, stored as CSR, with a CSC copy that is built on demand."""

from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np
from scipy.sparse import csr_array, hstack

from softlogit import limits
from softlogit.array_types import FloatArray, IndexArray, Mask, RowIndexer
from softlogit.cost_model import DesignSize, compute_sparse_size
from softlogit.designs.column_transform import ColumnTransform
from softlogit.designs.dense import DenseDesign
from softlogit.designs.protocol import InMemoryDesign, PassRequest
from softlogit.designs.targets import Targets
from softlogit.kernels.data.dense_scan import estimate_column_centers, select_evenly_spaced_rows
from softlogit.kernels.data.sparse_scan import (
    compute_column_statistics,
    has_duplicate_entries,
    transpose_sparse,
)
from softlogit.kernels.hessian.sparse_gram import compute_sparse_gram, compute_tall_sparse_gram
from softlogit.kernels.linalg.vector_ops import cast_array
from softlogit.kernels.loss.sparse_pass import run_sparse_pass
from softlogit.kernels.runtime.matrix_view import SparseView

# Above this density, a dense copy is smaller than the CSR and CSC copies together, and faster.
MAX_SPARSE_DENSITY = 0.3
# Centering makes a column dense, so it is applied only to columns above this density.
MIN_CENTERED_COLUMN_DENSITY = 0.9
# The maximum number of stored entries for which a CSC copy is made even for a small speedup. A copy
# of that size takes 64 MiB.
MAX_OPTIONAL_CSC_ENTRIES = 2**22
LABEL_OUTPUT_KINDS = ("sigmoid_residual", "sigmoid_curvature")


class SparseDesign:
    """A CSR matrix without duplicate entries, and its cached CSC and float32 copies."""

    has_row_views: ClassVar[bool] = False

    def __init__(self, matrix: csr_array, n_threads: int) -> None:
        self.matrix = matrix
        self.n_threads = n_threads
        self.dtype = matrix.dtype
        self.n_rows, self.n_features = matrix.shape
        # In `_csr_views` and `_csc_views`, the first view has the exact values. The optional second
        # view is a cast to the other floating-point dtype.
        self._csr_views = [_to_sparse_view(matrix)]
        self._csc_views: list[SparseView] = []
        self._panels_by_size: dict[int, list[tuple[slice, SparseDesign]]] = {}

    def get_csr_view(self, dtype: np.dtype[Any]) -> SparseView:
        return _get_or_cast_view(self._csr_views, dtype, self.n_threads)

    def get_csc_view(self, dtype: np.dtype[Any]) -> SparseView:
        if not self._csc_views:
            nnz_counts, _ = self._column_statistics
            self._csc_views.append(transpose_sparse(self._csr_views[0], nnz_counts, self.n_threads))
        return _get_or_cast_view(self._csc_views, dtype, self.n_threads)

    @cached_property
    def _column_statistics(self) -> tuple[IndexArray, FloatArray]:
        """The cumulative entry counts by row partition and column, and each column's max |x|."""
        return compute_column_statistics(self._csr_views[0], self.n_features, self.n_threads)

    @property
    def _nnz_per_column(self) -> IndexArray:
        nnz_counts, _ = self._column_statistics
        return np.asarray(nnz_counts[-1])

    @property
    def column_max_abs(self) -> FloatArray:
        return self._column_statistics[1]

    def run_pass(self, request: PassRequest, targets: Targets) -> tuple[float, float]:
        dtype = request.W.dtype
        n_outputs = request.W.shape[1]
        max_panel_rows = max(2 * limits.get_max_block_entries() // n_outputs, self.n_features)
        uses_csc = request.sums is not None and not self._should_scatter(n_outputs)
        if request.output_kind in LABEL_OUTPUT_KINDS and n_outputs > 1:
            # Labels are gathered in narrow blocks, and their many passes amortize the CSC copy.
            uses_csc = request.sums is not None
            max_panel_rows = max(limits.get_max_block_entries() // 64, 2 * self.n_features)
        if uses_csc and self.n_rows > max_panel_rows:
            return self._run_pass_in_panels(request, targets, max_panel_rows)
        csc_view = self.get_csc_view(dtype) if uses_csc else None
        targets_view = targets.get_view(dtype)
        csr_view = self.get_csr_view(dtype)
        return run_sparse_pass(csr_view, csc_view, targets_view, *request, self.n_threads)

    def _should_scatter(self, n_outputs: int) -> bool:
        """Return whether to scatter X' R into per-thread sums instead of using the CSC copy.

        The per-thread sums must fit in the cache, and their reduction must be cheap.
        """
        # Scattering is faster if `n_outputs` is 1. Otherwise it only avoids building the CSC copy.
        max_sum_entries = 2**21 if n_outputs == 1 else 2**17
        min_nnz_per_column = (2 if n_outputs == 1 else 100) * self.n_threads
        if n_outputs == 1 and self.matrix.nnz <= MAX_OPTIONAL_CSC_ENTRIES:
            # Zeroing and reducing the sums of each additional thread costs as much as processing 12
            # stored entries per column.
            min_nnz_per_column = 2 + 12 * (self.n_threads - 1)
        is_tall = self.n_features * min_nnz_per_column <= self.matrix.nnz
        return is_tall and self.n_features * n_outputs <= max_sum_entries

    def _run_pass_in_panels(
        self, request: PassRequest, targets: Targets, panel_size: int
    ) -> tuple[float, float]:
        """Run a pass on `panel_size` rows at a time, to bound the memory for per-row values."""
        if panel_size not in self._panels_by_size:
            starts = range(0, self.n_rows, panel_size)
            row_slices = [slice(start, start + panel_size) for start in starts]
            self._panels_by_size[panel_size] = [(rows, self.take_rows(rows)) for rows in row_slices]
        outputs = [output for output in (request.sums, request.squares) if output is not None]
        totals = np.zeros((len(outputs), *request.W.shape))
        loss = 0.0
        min_change = 0.0
        for rows, panel in self._panels_by_size[panel_size]:
            panel_loss, panel_min_change = panel.run_pass(request, targets.take_rows(rows))
            loss += panel_loss
            min_change = min(min_change, panel_min_change)
            for total, output in zip(totals, outputs, strict=True):
                total += output
        for total, output in zip(totals, outputs, strict=True):
            output[...] = total
        return loss, min_change

    def compute_gram_matrices(
        self,
        weights: FloatArray,
        row_weights: FloatArray | None = None,
        *,
        use_column_pairs: bool = False,
        group_starts: IndexArray | None = None,
    ) -> FloatArray:
        if group_starts is not None:
            row_slices = [slice(start, stop) for start, stop in pairwise(group_starts)]
            stacks = [
                self.take_rows(rows).compute_gram_matrices(
                    weights[rows],
                    None if row_weights is None else row_weights[rows],
                    use_column_pairs=use_column_pairs,
                )
                for rows in row_slices
            ]
        else:
            batches = _iter_weight_batches(weights, row_weights, use_column_pairs)
            stacks = [self._compute_gram_batch(batch) for batch in batches]
        return np.concatenate(stacks, dtype=weights.dtype)

    def _compute_gram_batch(self, weights: FloatArray) -> FloatArray:
        """Return one Gram matrix for each column of `weights`."""
        csr_view = self.get_csr_view(weights.dtype)
        grams = compute_tall_sparse_gram(csr_view, self.n_features, weights, self.n_threads)
        if grams is not None:
            return grams
        csc_view = self.get_csc_view(weights.dtype)
        return compute_sparse_gram(csr_view, csc_view, weights, self.n_threads)

    def take_rows(self, rows: RowIndexer) -> SparseDesign:
        if not isinstance(rows, slice) or rows.step not in (None, 1):
            return SparseDesign(self.matrix[rows], self.n_threads)
        # A contiguous range of rows is a view in each precision. The arrays are assigned directly,
        # because SciPy's constructor would copy them.
        start, stop, _ = rows.indices(self.n_rows)
        indptr = self.matrix.indptr[start : max(start, stop) + 1]
        entries = slice(indptr[0], indptr[-1])
        matrix = csr_array((len(indptr) - 1, self.n_features))
        matrix.data = self.matrix.data[entries]
        matrix.indices = self.matrix.indices[entries]
        matrix.indptr = indptr - indptr[0]
        design = SparseDesign(matrix, self.n_threads)
        exact_view = design._csr_views[0]
        design._csr_views += [
            SparseView(exact_view.starts, exact_view.indices, view.values[entries])
            for view in self._csr_views[1:]
        ]
        return design

    def take_columns(self, columns: IndexArray) -> SparseDesign:
        if not self._csc_views:
            return SparseDesign(csr_array(self.matrix[:, columns]), self.n_threads)
        csc_view = _to_sparse_view(self._transposed_matrix[columns])
        nnz_counts, _ = compute_column_statistics(csc_view, self.n_rows, self.n_threads)
        csr_view = transpose_sparse(csc_view, nnz_counts, self.n_threads)
        design = SparseDesign(_to_csr_array(csr_view, len(columns)), self.n_threads)
        design._csc_views.append(csc_view)
        return design

    def prepare_column_subsets(self) -> None:
        self.get_csc_view(self._csr_views[0].values.dtype)

    @cached_property
    def _transposed_matrix(self) -> csr_array:
        return _to_csr_array(self.get_csc_view(self._csr_views[0].values.dtype), self.n_rows)

    def to_array(self) -> FloatArray:
        return np.asarray(self.matrix.toarray(), np.float64)

    def to_compact(self) -> InMemoryDesign:
        return self.center_and_scale(np.zeros(self.n_features), np.ones(self.n_features))

    def has_duplicate_entries(self) -> bool:
        """Return whether a (row, column) pair is stored twice, which invalidates squared sums."""
        return has_duplicate_entries(self._csr_views[0], self.n_features, self.n_threads)

    def estimate_centers(self) -> FloatArray:
        min_nnz = MIN_CENTERED_COLUMN_DENSITY * self.n_rows
        dense_columns = np.flatnonzero(self._nnz_per_column > min_nnz)
        centers = np.zeros(self.n_features)
        if dense_columns.size:
            sample = self.matrix[select_evenly_spaced_rows(self.n_rows)]
            centers[dense_columns] = estimate_column_centers(sample[:, dense_columns].toarray())
        return centers

    def center_and_scale(self, center: FloatArray, scale: FloatArray) -> InMemoryDesign:
        if self.matrix.nnz > MAX_SPARSE_DENSITY * self.n_rows * self.n_features:
            dense_design = DenseDesign(self.matrix.toarray(), self.n_threads)
            return dense_design.center_and_scale(center, scale)
        if not center.any() and (scale == 1).all():
            return self
        matrix = self.matrix.astype(np.float64)
        if center.any() and (self._nnz_per_column[center != 0] == self.n_rows).all():
            # Every entry of the centered columns is stored, so the sparsity pattern is unchanged.
            matrix.data -= center[matrix.indices]
        elif center.any():
            matrix = matrix - csr_array(np.ones((self.n_rows, 1))) @ csr_array(center[None])
        matrix.data *= scale[matrix.indices]
        return SparseDesign(matrix, self.n_threads)

    def transform_columns(self, column_transform: ColumnTransform) -> SparseDesign:
        columns = column_transform.columns
        transformed_columns = csr_array(
            column_transform.apply(self.take_columns(columns).to_array())
        )
        column_order = np.arange(self.n_features)
        column_order[columns] = self.n_features + np.arange(transformed_columns.shape[1])
        stacked_matrix = csr_array(hstack([self.matrix, transformed_columns], format="csr"))
        return SparseDesign(csr_array(stacked_matrix[:, column_order]), self.n_threads)

    def get_size(self) -> DesignSize:
        return self._size

    @cached_property
    def _size(self) -> DesignSize:
        return compute_sparse_size(np.diff(self.matrix.indptr).astype(float), self.n_features)

    def to_stored_matrix(self) -> csr_array:
        return self.matrix

    def with_zeroed_columns(self, column_mask: Mask) -> SparseDesign:
        matrix = self.matrix.copy()
        matrix.data[column_mask[matrix.indices]] = 0
        matrix.eliminate_zeros()
        return SparseDesign(matrix, self.n_threads)


def create_design(X: Any, n_threads: int) -> InMemoryDesign:
    """Return the design for `X`, which is an array or a CSR matrix."""
    return DenseDesign(X, n_threads) if isinstance(X, np.ndarray) else SparseDesign(X, n_threads)


def _to_sparse_view(matrix: csr_array) -> SparseView:
    return SparseView(
        np.ascontiguousarray(matrix.indptr, np.int64),
        np.ascontiguousarray(matrix.indices, np.int32),
        np.ascontiguousarray(matrix.data, "f4" if matrix.dtype == "f4" else "f8"),
    )


def _to_csr_array(view: SparseView, n_columns: int) -> csr_array:
    # SciPy copies the int32 indices unless indptr is int32 too.
    indptr = view.starts.astype(np.int32) if view.starts[-1] < 2**31 else view.starts
    arrays: Any = view.values, view.indices, indptr
    return csr_array(arrays, shape=(len(indptr) - 1, n_columns))


def _get_or_cast_view(views: list[SparseView], dtype: np.dtype[Any], n_threads: int) -> SparseView:
    """Return the element of `views` that has `dtype`, appending a cast copy if there is none."""
    for view in views:
        if view.values.dtype == dtype:
            return view
    cast_view = SparseView(view.starts, view.indices, cast_array(view.values, dtype, n_threads))
    views.append(cast_view)
    return cast_view


def _iter_weight_batches(
    weights: FloatArray, row_weights: FloatArray | None, use_column_pairs: bool
) -> Iterator[FloatArray]:
    """Yield the float64 weights of `compute_gram_matrices`, in batches of columns."""
    n_rows, n_outputs = weights.shape
    first_columns, second_columns = (
        np.tril_indices(n_outputs, -1) if use_column_pairs else (np.arange(n_outputs), None)
    )
    batch_size = max(1, 2 * limits.get_max_block_entries() // max(1, n_rows))
    for start in range(0, len(first_columns), batch_size):
        stop = start + batch_size
        batch = np.ascontiguousarray(weights[:, first_columns[start:stop]], np.float64)
        if second_columns is not None:
            batch *= weights[:, second_columns[start:stop]]
        if row_weights is not None:
            batch *= row_weights[:, None]
        yield batch
