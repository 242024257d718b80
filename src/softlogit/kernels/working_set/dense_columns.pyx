"""The passes of a lasso over a dense X of any dtype and strides. See `base` for the notation."""
cimport numpy as cnp
from libc.math cimport INFINITY, fabs
from libc.stdint cimport int32_t, int64_t
from libc.string cimport memset

from softlogit.kernels.runtime.allocation cimport (
    allocate_aligned,
    allocate_like,
    allocate_owned_doubles,
    allocate_owned_zeros,
    allocate_zero_matrix,
    get_double_pointer,
)
from softlogit.kernels.linalg.blas1 cimport axpy, dot
from softlogit.kernels.runtime.primitives cimport (
    ADD,
    FLOAT64,
    MAX_TILE_ROWS,
    OVERWRITE,
    CompressedMatrix,
    MatmulArguments,
)
from softlogit.kernels.runtime.parallel cimport round_up, get_partition_start
from softlogit.kernels.working_set.base cimport (
    SOFTMAX_CYCLES_PER_ENTRY,
    EVALUATE,
    VECTOR_FMA_CYCLES,
    COMPUTE_MOMENTS,
    FULL_GRADIENT,
    ColumnMoments,
    copy_row_major,
    estimate_typical_magnitude,
    get_biased_exponent,
    supports_dual_correction,
)
from softlogit.kernels.working_set.range_loop cimport Reduction

from softlogit.kernels.loss.dense_pass import run_dense_pass
from softlogit.kernels.runtime.resources import is_copy_within_budget, get_available_memory
from softlogit.kernels.runtime.parallel import limit_partition_count

cnp.import_array()

cdef extern from *:
    void prefetch "__builtin_prefetch"(const void *) noexcept nogil

cdef enum:
    PANEL_COLUMNS = 128

NULL_BUFFER = Buffer(NULL, 0)
NO_PREFETCH = PrefetchRange(NULL, 0)
# The tiles are stored only if the working set has at most MAX_TILED_ENTRIES entries, or at most
# MAX_TILED_FRACTION of the columns of X.
cdef double MAX_TILED_ENTRIES = 2**25, MAX_TILED_FRACTION = 0.3
# The maximum entry count at which the tiled copy stays in the cache.
cdef Index MAX_CACHED_ENTRIES = 2**20
# The cycles for a multiply-add in a matrix product, and to load one entry of a column subset.
MATMUL_FMA_CYCLES = 0.15
GATHER_CYCLES = 3
# The allocator maps new pages for a copy with more entries than MAX_REUSED_ENTRIES. Their faults
# cost about PAGE_FAULT_CYCLES for each entry.
cdef double MAX_REUSED_ENTRIES = 2**22, PAGE_FAULT_CYCLES = 25
# The cycles to read one entry of all columns of X, and to set up a pass that reads X in place.
cdef double READ_CYCLES = 0.5, IN_PLACE_SETUP_CYCLES = 4e4
# The typical number of evaluations on one working set.
cdef double PASSES_PER_WORKING_SET = 6


cdef class DenseColumnMatrix(WorkingSetMatrix):
    """A dense X, whose working set is evaluated on column-major tiles of rows, or in place.

    A pass in place reads all columns, so it also gives the full gradient. Tiles are loaded in
    each pass if they are too large to store, but coordinate descent stores them in any case.
    """

    def __init__(self, DenseView X, targets, *arguments):
        WorkingSetMatrix.__init__(self, X.n_rows, X.n_columns, targets, *arguments)
        self.X = X
        self.problem_targets = targets
        self.padded_width = round_up(self.n_outputs, self.lanes)
        self.supports_row_sampling = True
        self.full_gradient_cycles = <double>X.n_rows * X.n_columns * (
            READ_CYCLES + self.n_outputs * MATMUL_FMA_CYCLES
        )

    cdef DenseView make_column_view(self, const int32_t *indices, Index n_columns):
        """Return a view of the columns features[indices], or of `features` if `indices` is NULL.

        The last column of X is a placeholder for the intercept.
        """
        cdef list arrays = []
        cdef DenseView subset = copy_view(self.X, arrays)
        cdef StridedMatrix *view = &subset.view
        cdef int64_t *columns = <int64_t *>allocate_owned_zeros(arrays, n_columns, 8)
        cdef double *center = (
            allocate_owned_doubles(arrays, 2 * n_columns + 16) if view.center else NULL
        )
        cdef Index i, j
        for i in range(n_columns):
            j = min(self.features[indices[i] if indices else i], self.n_features - 1)
            columns[i] = view.columns[j] if view.columns else j
            if center:
                center[i] = view.center[j]
                center[n_columns + i] = view.scale[j]
        subset.n_columns = n_columns
        view.columns = columns
        if center:
            view.center, view.scale = center, center + n_columns
        return subset

    cdef int prepare_working_set(self) except -1:
        cdef double n_entries = <double>self.n_working_features * self.n_rows
        cdef double matmul_cycles = n_entries * (self.padded_width * MATMUL_FMA_CYCLES + 0.1)
        cdef double vector_cycles = self.n_rows * self.n_coefficients * VECTOR_FMA_CYCLES
        cdef double tile_cycles = 2 * min(matmul_cycles, vector_cycles)
        cdef double load_cycles = GATHER_CYCLES * n_entries
        cdef double in_place_cycles = IN_PLACE_SETUP_CYCLES + self.n_rows * self.n_features * (
            READ_CYCLES + 2 * self.n_outputs * MATMUL_FMA_CYCLES
        )
        self.tiles = NULL
        self.working_X = self.X
        if self.n_working_features < self.n_features:
            self.working_X = self.make_column_view(NULL, self.n_working_features)
        self.uses_matmul = self.is_grouped or matmul_cycles < vector_cycles
        self.sweep_cycles = self.n_coefficients * (self.n_rows + 60.0 * self.n_tiles)
        self.hessian_weight_cycles = self.sweep_cycles

        cdef bint can_copy = self.can_copy_tiles()
        if not can_copy:
            tile_cycles += load_cycles
            # Sweeps would force the copy, so their cost is inflated to favor other methods.
            self.sweep_cycles *= 1000 if 8 * n_entries <= get_available_memory() else INFINITY
        # Tiles incur `setup_cycles` once for each working set.
        cdef double setup_cycles = load_cycles if can_copy else 0
        if can_copy and n_entries > MAX_REUSED_ENTRIES:
            setup_cycles += PAGE_FAULT_CYCLES * n_entries
        if not supports_dual_correction(self):
            setup_cycles += self.full_gradient_cycles
        self.reads_in_place = (
            in_place_cycles < tile_cycles + setup_cycles / PASSES_PER_WORKING_SET
        )
        if can_copy and not self.reads_in_place:
            self.copy_tiles()
        self.pass_cycles = SOFTMAX_CYCLES_PER_ENTRY * self.n_rows * self.n_classes + (
            in_place_cycles if self.reads_in_place else tile_cycles
        )
        return 0

    cdef bint can_copy_tiles(self) except -1:
        """Return whether the working set is small enough to copy before sweeps require it."""
        cdef double n_entries = <double>self.n_working_features * self.n_rows
        if (
            n_entries > MAX_TILED_ENTRIES
            and self.n_working_features > MAX_TILED_FRACTION * self.n_features
        ):
            return False
        return is_copy_within_budget(8 * n_entries)

    cdef int prepare_sweeps(self, ColumnMoments moments, double max_entries) except -1:
        if not self.tiles:
            self.copy_tiles()
        self.compute_hessian_weights(False)
        self.moments = moments
        return self.run_task(COMPUTE_MOMENTS, self.hessian_weight_cycles, self.n_coefficients, 0)

    cdef int copy_tiles(self) except -1:
        cdef Index tile_size = self.n_working_features * self.tile_rows
        cdef cnp.npy_intp size = self.n_tiles * tile_size + self.tile_rows
        cdef Index first_partial_entry = self.n_rows // self.tile_rows * tile_size
        # Full tiles are left uninitialized, so that each thread is the first to touch its own.
        array = allocate_aligned(1, &size, cnp.PyArray_DescrFromType(cnp.NPY_DOUBLE))
        self.working_set_arrays.append(array)
        self.tiles = <double *>cnp.PyArray_DATA(array)
        memset(self.tiles + first_partial_entry, 0, (size - first_partial_entry) * sizeof(double))
        self.loop.reduce(
            load_tiles, <void *>self, self.n_tiles,
            GATHER_CYCLES * self.n_working_features * self.n_rows
        )
        return 0

    cdef bint has_cached_tiles(self) noexcept nogil:
        return self.tiles != NULL and self.n_working_features * self.n_rows <= MAX_CACHED_ENTRIES

    cdef void load_tile(self, Index tile, double *out) noexcept nogil:
        cdef Index n_rows = min(self.tile_rows, self.n_rows - tile * self.tile_rows)
        if n_rows > 0 and self.n_working_features:
            self.simd.load(
                &self.working_X.view,
                Window(tile * self.tile_rows, n_rows, 0, self.n_working_features), NULL_BUFFER,
                Buffer(out, self.tile_rows), NO_PREFETCH
            )

    cdef PrefetchRange get_tile_prefetch_range(self, Index tile) noexcept nogil:
        """Return the memory that an evaluation reads for `tile`, if contiguous and not cached."""
        cdef Index tile_bytes = self.tile_rows * self.X.view.row_stride
        if self.n_working_features * self.n_rows <= MAX_CACHED_ENTRIES:
            return NO_PREFETCH
        if self.tiles:
            return PrefetchRange(
                <char *>get_tile_column(self, tile, 0), 8 * self.n_working_features * self.tile_rows
            )
        if self.X.is_c_contiguous:
            return PrefetchRange(self.X.view.data + tile * tile_bytes, tile_bytes)
        return NO_PREFETCH

    cdef double evaluate(self, const double *W, double *gradient) except? -1:
        self.last_full_gradient = None
        if self.reads_in_place and not self.tiles:
            return self.evaluate_in_place(W, gradient)
        return WorkingSetMatrix.evaluate(self, W, gradient)

    cdef double evaluate_in_place(self, const double *W, double *gradient) except? -1:
        """Evaluate `W` by the pass of a ridge, which reads all columns of X."""
        cdef cnp.npy_intp[2] residual_shape = [self.n_outputs, self.stride]
        cdef Index k, coef_index
        pass_W = allocate_zero_matrix(self.n_features + 1, self.n_outputs)
        pass_gradient = allocate_like(pass_W)
        cdef double *values = get_double_pointer(pass_W)
        for k in range(self.n_outputs):
            for coef_index in range(self.starts[k], self.starts[k + 1]):
                values[get_flat_index(self, k, coef_index)] = W[coef_index]
        loss, _ = run_dense_pass(
            self.X, self.problem_targets.float64_view, "residual", pass_W, None, None,
            pass_gradient, None, self.n_threads,
            cnp.PyArray_SimpleNewFromData(2, residual_shape, cnp.NPY_DOUBLE, self.residuals),
        )
        values = get_double_pointer(pass_gradient)
        for k in range(self.n_outputs):
            for coef_index in range(self.starts[k], self.starts[k + 1]):
                gradient[coef_index] = values[get_flat_index(self, k, coef_index)]
            gradient[self.starts[k + 1] - 1] *= self.has_intercept
        # A dual correction changes the residuals before it requests the full gradient.
        if not supports_dual_correction(self):
            self.last_full_gradient = pass_gradient
        return loss

    cdef Index count_gradient_sums(self) noexcept nogil:
        if self.uses_matmul:
            return round_up(self.n_working_features * self.padded_width, 8)
        return round_up(self.n_coefficients, 8)

    cdef int start_evaluation(self) except -1:
        cdef Index n_buffer_columns = self.padded_width + (
            0 if self.tiles else self.n_working_features
        )
        cdef Index n_doubles = self.count_gradient_sums() + n_buffer_columns * self.tile_rows
        cdef Index max_partitions = min(self.n_tiles, self.n_threads)
        if max_partitions > 1:
            max_partitions = limit_partition_count(max_partitions, 8 * n_doubles)
        return self.run_task(EVALUATE, self.pass_cycles, max_partitions, n_doubles)

    cdef void evaluate_partition(self, int partition) noexcept nogil:
        cdef double *sums = self.get_partition_buffer(partition)
        cdef double *row_major_residuals = sums + self.count_gradient_sums()
        cdef double *X = row_major_residuals + self.padded_width * self.tile_rows
        cdef Index tile, first_row, n_rows, k, coef_index, tile_rows = self.tile_rows
        cdef int64_t coef_range[2]
        cdef CompressedMatrix coefficient_row = CompressedMatrix(
            &coef_range[0], self.working_set_indices, self.W
        )
        cdef MatmulArguments matmul_arguments
        cdef PrefetchRange next_tile
        memset(sums, 0, self.count_gradient_sums() * sizeof(double))
        for tile in range(
            get_partition_start(self.n_tiles, partition, self.n_partitions),
            get_partition_start(self.n_tiles, partition + 1, self.n_partitions)
        ):
            first_row = tile * tile_rows
            n_rows = min(tile_rows, self.n_rows - first_row)
            if n_rows <= 0 or self.poll_cancellation():
                return
            if self.tiles:
                X = get_tile_column(self, tile, 0)
            else:
                self.load_tile(tile, X)
            if self.is_grouped:
                matmul_arguments = MatmulArguments(
                    self.n_outputs, n_rows, self.n_working_features, self.W,
                    self.n_working_features + 1, 1, X, tile_rows, self.residuals + first_row,
                    self.stride, OVERWRITE, NO_PREFETCH
                )
                self.simd.matmul(&matmul_arguments)
            else:
                for k in range(self.n_outputs):
                    coef_range[0] = self.starts[k]
                    coef_range[1] = self.starts[k + 1] - 1
                    self.simd.gather(
                        &coefficient_row, 0, 1, False, X, tile_rows,
                        self.residuals + k * self.stride + first_row
                    )
            self.fill_residuals(partition, first_row, first_row + n_rows)
            next_tile = self.get_tile_prefetch_range(tile + 1)
            if self.uses_matmul:
                copy_row_major(self, self.residuals, first_row, n_rows, row_major_residuals)
                matmul_arguments = MatmulArguments(
                    self.n_working_features, self.n_outputs, n_rows, X, tile_rows, 1,
                    row_major_residuals, self.padded_width, sums, self.padded_width, ADD,
                    next_tile
                )
                self.simd.matmul(&matmul_arguments)
            else:
                for k in range(self.n_outputs):
                    for coef_index in range(self.starts[k], self.starts[k + 1] - 1):
                        sums[coef_index] += dot(
                            X + self.working_set_indices[coef_index] * tile_rows,
                            self.residuals + k * self.stride + first_row, n_rows
                        )
                        prefetch_partition(next_tile, coef_index, self.n_coefficients)

    cdef int finish_evaluation(self) except -1:
        self.loop.reduce(
            sum_partition_gradients, <void *>self, self.n_coefficients,
            GATHER_CYCLES * (2 * self.n_partitions - 1) * self.n_coefficients
        )
        return 0

    cdef void sum_gradients(self, Index first, Index last) noexcept nogil:
        """Sum the partitions' gradients of the coefficients [first, last)."""
        cdef double *gradient = self.working_gradient
        cdef const double *sums
        cdef Index k, coef_index, start, end
        cdef int partition
        for k in range(self.n_outputs):
            start = max(first, self.starts[k])
            end = min(last, self.starts[k + 1] - 1)
            if start >= end:
                continue
            memset(gradient + start, 0, (end - start) * sizeof(double))
            for partition in range(self.n_partitions):
                sums = self.get_partition_buffer(partition)
                if self.uses_matmul:
                    for coef_index in range(start, end):
                        gradient[coef_index] += (
                            sums[self.working_set_indices[coef_index] * self.padded_width + k]
                        )
                else:
                    for coef_index in range(start, end):
                        gradient[coef_index] += sums[coef_index]

    cdef int start_full_gradient(self) except -1:
        cdef const double *gradient
        cdef Index j
        if self.last_full_gradient is not None and not self.needs_column_statistics:
            gradient = get_double_pointer(self.last_full_gradient)
            for j in range(self.n_features):
                self.store_feature_gradient(j, gradient + j * self.n_outputs, 1)
            return 0
        return self.run_task(
            FULL_GRADIENT, self.full_gradient_cycles, (self.n_features + 7) // 8,
            (PANEL_ROWS + self.n_outputs) * min(<Index>PANEL_COLUMNS, self.n_features + 8)
        )

    cdef void compute_partition_full_gradient(self, int partition) noexcept nogil:
        cdef Index first = get_partition_start(self.n_features, partition, self.n_partitions), j
        cdef Index last = get_partition_start(self.n_features, partition + 1, self.n_partitions)
        cdef Index stride = min(<Index>PANEL_COLUMNS, round_up(last - first, 8))
        cdef double *sums = self.get_partition_buffer(partition) + PANEL_ROWS * stride
        cdef Window window
        cdef Buffer panel
        cdef MatmulArguments matmul_arguments
        while first < last:
            window = Window(0, 0, first, min(stride, last - first))
            while window.first_row < self.n_rows and not self.poll_cancellation():
                window.n_rows = min(<Index>PANEL_ROWS, self.n_rows - window.first_row)
                panel = self.load_panel(
                    window, Buffer(self.get_partition_buffer(partition), stride)
                )
                matmul_arguments = MatmulArguments(
                    self.n_outputs, window.n_columns, window.n_rows,
                    self.residuals + window.first_row, self.stride, 1, panel.data, panel.stride,
                    sums, stride, ADD if window.first_row else OVERWRITE, NO_PREFETCH
                )
                self.simd.matmul(&matmul_arguments)
                if self.needs_column_statistics:
                    self.add_column_statistics(<double *>panel.data, panel.stride, window)
                window.first_row += window.n_rows
            for j in range(first, first + window.n_columns):
                self.store_feature_gradient(j, sums + j - first, stride)
                if self.needs_column_statistics:
                    self.typical_magnitudes[j] = estimate_typical_magnitude(
                        self.typical_magnitudes[j], self.nonzero_counts[j]
                    )
            first += window.n_columns

    cdef Buffer load_panel(self, Window window, Buffer scratch) noexcept nogil:
        """Return the entries of `window` as a row-major float64 panel.

        It points into X if X is contiguous float64 and no SIMD load would read past its end.
        Otherwise it is a copy in `scratch`.
        """
        cdef const StridedMatrix *view = &self.X.view
        cdef const char *start = view.data + window.first_column * view.column_stride
        cdef Index i, cache_line
        # The rows of a panel are short and far apart, so the hardware does not prefetch them.
        if 0 < view.column_stride <= 8 and not view.columns:
            for i in range(window.first_row, window.first_row + window.n_rows):
                for cache_line in range((window.n_columns * view.column_stride + 63) // 64):
                    prefetch(
                        start
                        + (view.rows[i] if view.rows else i) * view.row_stride
                        + 64 * cache_line
                    )
        start += window.first_row * view.row_stride
        if (
            self.X.is_c_contiguous
            and view.storage == FLOAT64
            and not view.center
            and <size_t>start % 8 == 0
            and start + (window.n_rows - 1) * view.row_stride + 8 * scratch.stride <= view.end
        ):
            return Buffer(<void *>start, self.n_features)
        self.simd.load(view, window, scratch, NULL_BUFFER, NO_PREFETCH)
        return scratch

    cdef void add_column_statistics(
        self, const double *panel, Index stride, Window window
    ) noexcept nogil:
        # Local sums cannot alias `panel`, so the compiler vectorizes the loop over the columns.
        cdef double l1_norms[PANEL_COLUMNS]
        cdef int32_t exponent_sums[PANEL_COLUMNS]
        cdef int32_t nonzero_counts[PANEL_COLUMNS]
        cdef double weight, magnitude
        cdef int32_t exponent
        cdef Index i, j
        for j in range(window.n_columns):
            l1_norms[j] = exponent_sums[j] = nonzero_counts[j] = 0
        for i in range(window.n_rows):
            weight = self.weights[window.first_row + i] if self.weights else 1
            for j in range(window.n_columns):
                magnitude = fabs(panel[i * stride + j])
                exponent = get_biased_exponent(magnitude)
                l1_norms[j] += weight * magnitude
                exponent_sums[j] += exponent
                nonzero_counts[j] += exponent > 0
        for j in range(window.n_columns):
            self.column_l1_norms[window.first_column + j] += l1_norms[j]
            self.typical_magnitudes[window.first_column + j] += exponent_sums[j]
            self.nonzero_counts[window.first_column + j] += nonzero_counts[j]

    cdef void compute_moments(self, Index k, Index coef_index) noexcept nogil:
        cdef double weighted[MAX_TILE_ROWS]
        cdef double weighted_sum = 0, sum_of_squares = 0
        cdef const double *h = self.curvatures + k * self.stride
        cdef const double *x
        cdef Index tile
        for tile in range(
            self.n_tiles if self.working_set_indices[coef_index] < self.n_working_features else 0
        ):
            x = get_tile_column(self, tile, self.working_set_indices[coef_index])
            self.simd.multiply(1, self.tile_rows, x, 0, h + tile * self.tile_rows, 0, weighted)
            weighted_sum += dot(x, h + tile * self.tile_rows, self.tile_rows)
            sum_of_squares += dot(x, weighted, self.tile_rows)
        self.moments.sums[coef_index] = weighted_sum
        self.moments.squares[coef_index] = sum_of_squares
        self.moments.swept_sums[coef_index] = weighted_sum
        self.moments.swept_squares[coef_index] = sum_of_squares

    cdef void reset_logit_update(self, Index k) noexcept nogil:
        memset(self.logit_updates + k * self.stride, 0, self.stride * sizeof(double))

    cdef double compute_weighted_column_dot(self, Index k, Index coef_index) noexcept nogil:
        cdef double total = 0
        cdef Index tile
        for tile in range(self.n_tiles):
            total += dot(
                get_tile_column(self, tile, self.working_set_indices[coef_index]),
                self.logit_updates + k * self.stride + tile * self.tile_rows, self.tile_rows
            )
        return total

    cdef void add_scaled_column(self, Index k, Index coef_index, double step) noexcept nogil:
        """Add step * h * x to `logit_updates`, which stores h u for a dense X."""
        cdef double weighted[MAX_TILE_ROWS]
        cdef Index tile, offset
        for tile in range(self.n_tiles):
            offset = k * self.stride + tile * self.tile_rows
            self.simd.multiply(
                1, self.tile_rows,
                get_tile_column(self, tile, self.working_set_indices[coef_index]), 0,
                self.curvatures + offset, 0, weighted
            )
            axpy(self.logit_updates + offset, step, weighted, self.tile_rows)


cdef DenseView copy_view(DenseView X, list owner):
    """Return a copy of `X` whose rows or columns the caller selects. It keeps `owner` alive.

    Its `is_c_contiguous` is False, because a pass would otherwise ignore the selection.
    """
    cdef DenseView copy = DenseView.__new__(DenseView)
    copy.view = X.view
    copy.n_rows, copy.n_columns, copy.itemsize = X.n_rows, X.n_columns, X.itemsize
    copy.owners = X, owner
    return copy


cdef inline Index get_flat_index(DenseColumnMatrix X, Index k, Index coef_index) noexcept:
    """Return the index of a coefficient of class `k` in a W that has all features."""
    return X.features[X.working_set_indices[coef_index]] * X.n_outputs + k


cdef void load_tiles(void *X, Index first, Index last, Reduction *_) noexcept nogil:
    cdef Index tile
    for tile in range(first, last):
        (<DenseColumnMatrix>X).load_tile(tile, get_tile_column(<DenseColumnMatrix>X, tile, 0))


cdef void sum_partition_gradients(void *X, Index first, Index last, Reduction *_) noexcept nogil:
    (<DenseColumnMatrix>X).sum_gradients(first, last)


cdef inline void prefetch_partition(
    PrefetchRange prefetch_range, Index partition, Index n_partitions
) noexcept nogil:
    """Prefetch one of `n_partitions` equal partitions of `prefetch_range`."""
    cdef Index n_lines = prefetch_range.bytes // 64, line
    if n_lines == 0:
        return
    for line in range(get_partition_start(n_lines, partition, n_partitions),
                      get_partition_start(n_lines, partition + 1, n_partitions)):
        prefetch(prefetch_range.start + 64 * line)
