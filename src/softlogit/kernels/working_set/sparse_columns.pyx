"""The passes and Hessians of a lasso on a sparse X in CSC format. See `base` for the notation."""
import numpy as np

cimport numpy as cnp
from libc.math cimport fabs
from libc.stdint cimport int32_t, int64_t
from libc.string cimport memcpy, memset

from softlogit.kernels.runtime.allocation cimport allocate_owned_doubles, allocate_owned_zeros
from softlogit.kernels.linalg.blas1 cimport dot
from softlogit.kernels.runtime.matrix_view cimport SparseView
from softlogit.kernels.runtime.primitives cimport (
    FLOAT64,
    PrefetchRange,
    Buffer,
    CompressedMatrix,
    Index,
    StridedMatrix,
    Window,
)
from softlogit.kernels.runtime.parallel cimport get_data_pointer, round_up, get_partition_start
from softlogit.kernels.working_set.base cimport (
    SOFTMAX_CYCLES_PER_ENTRY,
    EVALUATE,
    VECTOR_FMA_CYCLES,
    FULL_GRADIENT,
    WORKING_SET_GRADIENT,
    HessianBand,
    WorkingSetMatrix,
    get_biased_exponent,
    find_class_index,
    find_coefficient_start,
    copy_row_major,
    estimate_typical_magnitude,
)
from softlogit.kernels.working_set.range_loop cimport Reduction, find_balanced_start

from softlogit.kernels.runtime.parallel import limit_partition_count

cnp.import_array()

cdef object FLOAT64_DTYPE = np.dtype(np.float64)
# The cycles to process one stored entry of a column.
SPARSE_ENTRY_CYCLES = 1.5
# The fixed cost of reading a column, as a number of stored entries.
cdef Index COLUMN_OVERHEAD_ENTRIES = 10
# The minimum number of entries per row in a column block, which amortizes the block's private copy
# of the logits.
cdef double MIN_BLOCK_ENTRIES_PER_ROW = 2


cdef class SparseColumnMatrix(WorkingSetMatrix):
    """A CSC matrix whose columns are read in place.

    For the logits, each partition processes one of `n_row_ranges` ranges of rows in one of
    `n_column_blocks` blocks of coefficients. For the gradient, it processes entire columns.
    Operations that process all classes in one pass use `row_major_outputs`, a row-major copy of the
    logits or residuals.
    """

    def __init__(self, SparseView X, Index n_rows, *arguments):
        WorkingSetMatrix.__init__(self, n_rows, X.outer_size, *arguments)
        self.X, self.column_starts, self.rows = X, X.view.starts, X.view.indices
        self.values = <double *>get_data_pointer(X.values, FLOAT64_DTYPE)
        self.padded_width = 1
        self.row_major_outputs = self.residuals
        if self.n_outputs > 1:
            self.padded_width = round_up(self.n_outputs, self.lanes)
            self.row_major_outputs = allocate_owned_doubles(
                self.arrays, (self.stride + 1) * self.padded_width
            )
        self.full_gradient_cycles = (X.n_entries + 10.0 * X.outer_size) * (
            SPARSE_ENTRY_CYCLES + self.n_outputs / 3.0
        )

    cdef inline Index count_column_entries(self, Index working_set_index) noexcept nogil:
        return (
            self.column_starts[self.features[working_set_index] + 1]
            - self.column_starts[self.features[working_set_index]]
        )

    cdef inline Index get_row_start(self, Index range_index, Index n_ranges) noexcept nogil:
        """Return the first row of a range, aligned for SIMD stores, among `n_ranges` ranges."""
        return min(
            round_up(get_partition_start(self.n_rows, range_index, n_ranges), 8), self.n_rows
        )

    cdef int prepare_working_set(self) except -1:
        cdef Index k, coef_index
        cdef int64_t *costs = <int64_t *>allocate_owned_zeros(
            self.working_set_arrays, self.n_coefficients + 1, 8
        )
        for k in range(self.n_outputs):
            for coef_index in range(self.starts[k], self.starts[k + 1] - 1):
                costs[coef_index + 1] = costs[coef_index] + COLUMN_OVERHEAD_ENTRIES + (
                    self.count_column_entries(self.working_set_indices[coef_index])
                )
            costs[self.starts[k + 1]] = costs[self.starts[k + 1] - 1] + 1
        self.cumulative_costs = costs
        self.hessian_cycles[0] = self.hessian_cycles[1] = 0
        cdef double n_visited_entries = costs[self.n_coefficients] - self.n_outputs
        self.pass_cycles = (
            SOFTMAX_CYCLES_PER_ENTRY * self.n_rows * self.n_classes
            + 2 * n_visited_entries * (
                VECTOR_FMA_CYCLES if self.is_grouped else SPARSE_ENTRY_CYCLES
            )
        )
        self.plan_evaluation()
        self.range_offsets = <int64_t *>allocate_owned_zeros(
            self.working_set_arrays, self.n_working_features * (self.n_row_ranges + 1), 8
        )
        self.loop.reduce(
            split_columns, <void *>self, self.n_working_features,
            50.0 * self.n_working_features * self.n_row_ranges
        )
        return 0

    cdef int plan_evaluation(self) except -1:
        """Set `n_row_ranges` and `n_column_blocks`.

        Blocks are preferred, because ranges of rows split the columns into short segments.
        """
        cdef Index working_set_index, max_blocks = 1
        cdef double n_entries = 0
        self.plan_partitions(
            FLOAT64_DTYPE, self.n_threads, self.pass_cycles, (self.n_rows + 15) // 16
        )
        if self.n_partitions > 1 and not self.is_grouped:
            for working_set_index in range(self.n_working_features):
                n_entries += self.count_column_entries(working_set_index)
            max_blocks = limit_partition_count(
                <int>min(self.n_outputs + n_entries / (MIN_BLOCK_ENTRIES_PER_ROW * self.n_rows),
                         <double>self.n_partitions),
                8.0 * self.n_rows
            )
        self.n_row_ranges = limit_partition_count(
            (self.n_partitions + max_blocks - 1) // max_blocks, 8.0 * self.n_working_features
        )
        self.n_column_blocks = min(max_blocks, self.n_partitions // self.n_row_ranges)
        return 0

    cdef void split_column(self, Index working_set_index) noexcept nogil:
        """Store the offset of each range of rows in a column, and the column's end."""
        cdef int64_t *offsets = self.range_offsets + working_set_index * (self.n_row_ranges + 1)
        cdef Index low = self.column_starts[self.features[working_set_index]]
        cdef Index end = self.column_starts[self.features[working_set_index] + 1]
        cdef Index range_index, first_row, high, middle
        offsets[0] = low
        offsets[self.n_row_ranges] = end
        for range_index in range(1, self.n_row_ranges):
            first_row = self.get_row_start(range_index, self.n_row_ranges)
            high = end
            while low < high:
                middle = (low + high) // 2
                if self.rows[middle] < first_row:
                    low = middle + 1
                else:
                    high = middle
            offsets[range_index] = low

    cdef int start_evaluation(self) except -1:
        cdef Index n_doubles = self.padded_width + 8
        if self.n_column_blocks > 1:
            n_doubles = self.n_rows // self.n_row_ranges + 16
        return self.run_task(
            EVALUATE, self.pass_cycles, self.n_row_ranges * self.n_column_blocks, n_doubles
        )

    cdef void evaluate_partition(self, int partition) noexcept nogil:
        """Compute the logits of a block of coefficients on a range of rows.

        If the block starts within a class, that class's logits go to the partition's buffer.
        """
        cdef Index range_index = partition // self.n_column_blocks
        cdef Index block = partition % self.n_column_blocks
        cdef Index first = self.get_row_start(range_index, self.n_row_ranges)
        cdef Index last = self.get_row_start(range_index + 1, self.n_row_ranges)
        cdef Index block_start = find_coefficient_start(self, block, self.n_column_blocks)
        cdef Index block_end = find_coefficient_start(self, block + 1, self.n_column_blocks)
        cdef Index k, coef_index, index
        cdef double *logits
        cdef double coefficient
        cdef const int64_t *entry_range
        cdef const int32_t *rows = self.rows
        cdef const double *values = self.values
        if self.is_grouped:
            self.evaluate_grouped_partition(partition, first, last)
            return
        for k in range(self.n_outputs):
            if self.starts[k + 1] <= block_start or self.starts[k] >= block_end:
                continue
            logits = self.residuals + k * self.stride + first
            if self.starts[k] < block_start:
                logits = self.get_partition_buffer(partition)
            memset(logits, 0, (last - first) * sizeof(double))
            for coef_index in range(
                max(self.starts[k], block_start), min(self.starts[k + 1] - 1, block_end)
            ):
                coefficient = self.W[coef_index]
                entry_range = (
                    self.range_offsets
                    + self.working_set_indices[coef_index] * (self.n_row_ranges + 1)
                    + range_index
                )
                for index in range(entry_range[0], entry_range[1] if coefficient != 0 else 0):
                    logits[rows[index] - first] += coefficient * values[index]
        if self.n_column_blocks == 1:
            self.fill_residuals(partition, first, last)

    cdef void finish_partition(self, int partition) noexcept nogil:
        """Sum the column blocks' logits for the rows of `partition`, and fill the residuals."""
        cdef Index range_index = partition // self.n_column_blocks, block, block_start, k, row
        cdef Index range_start = self.get_row_start(range_index, self.n_row_ranges)
        cdef Index first = self.get_row_start(partition, self.n_partitions)
        cdef Index last = self.get_row_start(partition + 1, self.n_partitions)
        cdef const double *block_logits
        cdef double *logits
        for block in range(1, self.n_column_blocks):
            block_start = find_coefficient_start(self, block, self.n_column_blocks)
            if block_start == self.n_coefficients:
                break
            k = find_class_index(self, block_start)
            if self.starts[k] < block_start:
                logits = self.residuals + k * self.stride
                block_logits = self.get_partition_buffer(range_index * self.n_column_blocks + block)
                for row in range(first, last):
                    logits[row] += block_logits[row - range_start]
        self.fill_residuals(partition, first, last)

    cdef void evaluate_grouped_partition(
        self, int partition, Index first, Index last
    ) noexcept nogil:
        cdef Index padded_width = self.padded_width, class_stride = self.n_working_features + 1
        cdef Index group, k
        cdef double *group_values = self.get_partition_buffer(partition)
        cdef double *partition_outputs = self.row_major_outputs + first * padded_width
        cdef CompressedMatrix column = CompressedMatrix(NULL, self.rows, self.values)
        cdef StridedMatrix logits = StridedMatrix(
            <char *>partition_outputs, <char *>(self.row_major_outputs + last * padded_width),
            FLOAT64, 8 * padded_width, 8, NULL, NULL, NULL, NULL
        )
        cdef bint is_nonzero
        if first == last:
            return
        memset(partition_outputs, 0, (last - first) * padded_width * sizeof(double))
        memset(group_values, 0, padded_width * sizeof(double))
        for group in range(self.n_working_features):
            column.starts = (
                self.range_offsets
                + self.working_set_indices[group] * (self.n_row_ranges + 1)
                + partition
            )
            if column.starts[0] == column.starts[1]:
                continue
            is_nonzero = False
            for k in range(self.n_outputs):
                group_values[k] = self.W[k * class_stride + group]
                is_nonzero |= group_values[k] != 0
            if is_nonzero:
                self.simd.scatter(
                    &column, 0, 1, False, group_values, padded_width, self.row_major_outputs,
                    padded_width
                )
        self.simd.load(
            &logits, Window(0, last - first, 0, self.n_outputs), Buffer(NULL, 0),
            Buffer(self.residuals + first, self.stride), PrefetchRange(NULL, 0)
        )
        self.fill_residuals(partition, first, last)
        copy_row_major(self, self.residuals, first, last - first, partition_outputs)

    cdef int finish_evaluation(self) except -1:
        return self.run_task(
            WORKING_SET_GRADIENT, self.pass_cycles, self.n_coefficients, self.padded_width + 8
        )

    cdef void compute_partition_gradient(self, int partition) noexcept nogil:
        cdef double *group_values = self.get_partition_buffer(partition)
        cdef Index n_indices = self.n_working_features if self.is_grouped else self.n_coefficients
        cdef Index index, j, k = 0
        for index in range(
            find_balanced_start(self.cumulative_costs, 0, n_indices, partition, self.n_partitions),
            find_balanced_start(
                self.cumulative_costs, 0, n_indices, partition + 1, self.n_partitions
            )
        ):
            j = self.features[self.working_set_indices[index]]
            if self.is_grouped:
                self.simd.gather(
                    &self.X.view, j, j + 1, False, self.row_major_outputs, self.padded_width,
                    group_values
                )
                for k in range(self.n_outputs):
                    self.working_gradient[self.starts[k] + index] = group_values[k]
            elif j < self.n_features:
                while index >= self.starts[k + 1]:
                    k += 1
                self.working_gradient[index] = self.compute_sparse_dot(
                    self.column_starts[j], self.column_starts[j + 1],
                    self.residuals + k * self.stride
                )

    cdef inline double compute_sparse_dot(
        self, Index index, Index end, const double *vector
    ) noexcept nogil:
        """Return the dot product of the stored entries [index, end) of X with the dense `vector`.
        """
        cdef const int32_t *rows = self.rows
        cdef const double *values = self.values
        cdef double sum_0 = 0, sum_1 = 0, sum_2 = 0, sum_3 = 0
        while index + 4 <= end:
            sum_0 += values[index] * vector[rows[index]]
            sum_1 += values[index + 1] * vector[rows[index + 1]]
            sum_2 += values[index + 2] * vector[rows[index + 2]]
            sum_3 += values[index + 3] * vector[rows[index + 3]]
            index += 4
        while index < end:
            sum_0 += values[index] * vector[rows[index]]
            index += 1
        return (sum_0 + sum_1) + (sum_2 + sum_3)

    cdef int start_full_gradient(self) except -1:
        if self.n_outputs > 1:
            self.loop.reduce(
                transpose_residuals, <void *>self, self.n_rows, 2.0 * self.n_rows * self.n_outputs
            )
        return self.run_task(
            FULL_GRADIENT, self.full_gradient_cycles, self.n_features, self.padded_width + 8
        )

    cdef void compute_partition_full_gradient(self, int partition) noexcept nogil:
        cdef double *feature_gradient = self.get_partition_buffer(partition)
        cdef Index j, index
        for j in range(
            self.X.find_partition_start(partition, self.n_partitions),
            self.X.find_partition_start(partition + 1, self.n_partitions)
        ):
            if j % 1024 == 0 and self.poll_cancellation():
                return
            if self.n_outputs == 1:
                feature_gradient[0] = self.compute_sparse_dot(
                    self.column_starts[j], self.column_starts[j + 1], self.residuals
                )
            else:
                self.simd.gather(
                    &self.X.view, j, j + 1, False, self.row_major_outputs, self.padded_width,
                    feature_gradient
                )
            self.store_feature_gradient(j, feature_gradient, 1)
            for index in range(
                self.column_starts[j],
                self.column_starts[j + 1] if self.needs_column_statistics else 0
            ):
                self.typical_magnitudes[j] += get_biased_exponent(fabs(self.values[index]))
                self.nonzero_counts[j] += self.values[index] != 0
                self.column_l1_norms[j] += fabs(self.values[index]) * (
                    self.weights[self.rows[index]] if self.weights else 1
                )
            if self.needs_column_statistics:
                self.typical_magnitudes[j] = estimate_typical_magnitude(
                    self.typical_magnitudes[j], self.nonzero_counts[j]
                )

    cdef double estimate_hessian_cycles(self, bint couples_classes, double n_sampled_rows) noexcept:
        if self.hessian_cycles[couples_classes]:
            return self.hessian_cycles[couples_classes]
        cdef double cycles = 0, n_visited_entries = 0
        cdef Index k, coef_index
        for k in range(self.n_outputs):
            if not couples_classes:
                n_visited_entries = 0
            cycles += self.n_rows * (5.0 + k * couples_classes)
            for coef_index in range(self.starts[k], self.starts[k + 1] - 1):
                n_visited_entries += (
                    self.count_column_entries(self.working_set_indices[coef_index])
                    + COLUMN_OVERHEAD_ENTRIES
                )
                cycles += SPARSE_ENTRY_CYCLES * n_visited_entries
                cycles += (
                    4.0 * self.count_column_entries(
                        self.working_set_indices[coef_index]
                    ) * (1 + k * couples_classes)
                )
        self.hessian_cycles[couples_classes] = cycles
        return cycles

    cdef Index get_band_scratch_size(self) noexcept:
        return self.n_rows

    cdef void fill_band(self, const HessianBand *band, double *scratch) noexcept nogil:
        """Fill `band` by scattering each weighted column to `scratch` and taking dot products."""
        cdef Index coef_index, other_index, k, j, index, row, first, last, class_index
        cdef double *out
        cdef double total
        cdef bint is_intercept
        memset(scratch, 0, self.n_rows * sizeof(double))
        for coef_index in range(band.first, band.last):
            j = self.features[self.working_set_indices[coef_index]]
            out = band.matrix + (coef_index - band.first) * band.stride
            is_intercept = j == self.n_features
            class_index = find_class_index(self, coef_index)
            if self.poll_cancellation() or is_intercept and not self.has_intercept:
                continue
            first = self.column_starts[j]
            last = first if is_intercept else self.column_starts[j + 1]
            for k in range(0 if self.couples_classes else class_index, class_index + 1):
                total = 0
                if is_intercept:
                    total = self.fill_coupling_weights(class_index, k, scratch)
                for index in range(first, last):
                    row = self.rows[index]
                    scratch[row] = (
                        compute_coupling_weight(self, class_index, k, row) * self.values[index]
                    )
                    total += scratch[row]
                for other_index in range(self.starts[k], min(self.starts[k + 1], coef_index + 1)):
                    j = self.features[self.working_set_indices[other_index]]
                    out[other_index - band.origin] = (
                        total * self.has_intercept
                        if j == self.n_features
                        else self.compute_sparse_dot(
                            self.column_starts[j], self.column_starts[j + 1], scratch
                        )
                    )
            for index in range(first, last):
                scratch[self.rows[index]] = 0
            if is_intercept:
                memset(scratch, 0, self.n_rows * sizeof(double))

    cdef double fill_coupling_weights(self, Index k, Index other_class, double *out) noexcept nogil:
        """Store `compute_coupling_weight` of every row in `out`, and return the sum."""
        cdef const double *left_factors = self.logit_updates + k * self.stride
        cdef const double *right_factors = self.logit_updates + other_class * self.stride
        cdef Index i
        if k == other_class:
            memcpy(out, self.curvatures + k * self.stride, self.n_rows * sizeof(double))
            return self.curvature_sums[k]
        for i in range(self.n_rows):
            out[i] = -left_factors[i] * right_factors[i]
        return -dot(left_factors, right_factors, self.n_rows)


cdef void split_columns(void *X, Index first, Index last, Reduction *_) noexcept nogil:
    cdef Index working_set_index
    for working_set_index in range(first, last):
        (<SparseColumnMatrix>X).split_column(working_set_index)


cdef void transpose_residuals(void *X, Index first, Index last, Reduction *_) noexcept nogil:
    copy_row_major(
        <WorkingSetMatrix>X, (<WorkingSetMatrix>X).residuals, first, last - first,
        (<SparseColumnMatrix>X).row_major_outputs
        + first * (<SparseColumnMatrix>X).padded_width
    )


cdef inline double compute_coupling_weight(
    WorkingSetMatrix X, Index k, Index other_class, Index row
) noexcept nogil:
    """Return the Hessian weight of `row` between the classes `k` and `other_class`.

    The weight is s p_k (delta - p_other), where delta is 1 if k == other_class, else 0.
    """
    if k == other_class:
        return X.curvatures[k * X.stride + row]
    return -X.logit_updates[k * X.stride + row] * X.logit_updates[other_class * X.stride + row]
