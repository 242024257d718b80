"""The pass over a CSR matrix X.

The row outputs R are computed from the rows of X. If X' R is small, each thread scatters into its
own copy of it. If it has millions of entries, it is gathered from a CSC copy of X instead.
Independent labels are gathered too, in blocks that each fit in the cache of one core.
"""
import numpy as np

cimport numpy as cnp
from cython cimport floating
from libc.string cimport memcpy, memset

from softlogit.kernels.loss.row_pass cimport LabelsView, RowPass, TargetsView
from softlogit.kernels.runtime.allocation cimport allocate_aligned
from softlogit.kernels.runtime.matrix_view cimport SparseView
from softlogit.kernels.runtime.parallel cimport Job, get_partition_start, round_up
from softlogit.kernels.runtime.primitives cimport (
    FLOAT32,
    FLOAT64,
    LEVERAGE,
    MAX_TILE_ROWS,
    Buffer,
    Index,
    PrefetchRange,
    StridedMatrix,
    Window,
)

from softlogit.kernels.runtime.parallel import limit_partition_count

cnp.import_array()

cdef extern from *:
    void prefetch "__builtin_prefetch"(const void *, int) noexcept nogil

# The number of stored entries per tile, which must still be in the cache when they are read again
# for X' R.
cdef Index TILE_ENTRIES = 4096
# The largest dense matrix that a thread prefetches. It must fit in the last-level cache.
cdef Index MAX_PREFETCH_BYTES = 2**23
# The number of column ranges per partition, which are assigned round-robin to balance the load. The
# cost of an entry depends on its column's length, and similar columns are often adjacent.
cdef int COLUMN_RANGES_PER_PARTITION = 4
# The number of labels in a block. In float32, a row of the block is one cache line.
cdef Index BLOCK_LABELS = 16
# The intervals between two checks for cancellation.
cdef enum:
    POLL_INTERVAL_COLUMNS = 256
    POLL_INTERVAL_ROWS = 1024


cdef class SparsePass(RowPass):
    """A `RowPass` over a CSR matrix that computes row outputs, but no sums."""
    cdef SparseView rows
    cdef Index buffer_offset
    # This is false if V is zero outside the intercept row, as it often is for a certificate.
    cdef bint has_feature_direction

    cdef Index get_first_row(self, int partition) noexcept nogil:
        return self.rows.find_partition_start(partition, self.n_partitions)

    cdef void begin_partition(self, char *scratch) noexcept nogil:
        self.prefetch_matrix(self.W, self.n_features)

    cdef void prefetch_matrix(self, const char *dense, Index n_rows) noexcept nogil:
        """Prefetch `dense` sequentially, which is faster than reading it in random order.

        Other threads wrote most of it, so it is not in the cache of this core.
        """
        cdef Index n_bytes = n_rows * self.n_tile_outputs * self.itemsize
        cdef Index offset
        cdef Index max_bytes = min(
            MAX_PREFETCH_BYTES, 16 * self.rows.n_entries // self.n_partitions
        )
        if self.n_partitions > 1 and n_bytes <= max_bytes:
            for offset in range(0, n_bytes, 64):
                prefetch(dense + offset, 0)

    cdef void multiply_tile(self, char *buffer, Index first_row, Index n_rows, const char *coef,
                            bint squared, char *out) noexcept nogil:
        """Write (X coef)' for a tile of rows to `out`, with X squared elementwise if `squared`."""
        cdef Index width = self.n_tile_outputs
        cdef Index row_bytes = width * self.itemsize
        cdef StridedMatrix gathered = StridedMatrix(
            buffer, buffer + n_rows * row_bytes + 64, FLOAT32 if self.itemsize == 4 else FLOAT64,
            row_bytes, self.itemsize, NULL, NULL, NULL, NULL,
        )
        self.simd.gather(
            &self.rows.view, first_row, first_row + n_rows, squared, coef, width, buffer
        )
        self.simd.load(&gathered, Window(0, n_rows, 0, width), Buffer(NULL, 0),
                       Buffer(out, self.stride), PrefetchRange(NULL, 0))

    cdef void compute_logits(self, char *scratch, Index first_row, Index n_rows, char *z,
                             char *u) noexcept nogil:
        if not self.is_W_zero:
            self.multiply_tile(scratch + self.buffer_offset, first_row, n_rows, self.W, False, z)
        if self.has_feature_direction:
            self.multiply_tile(
                scratch + self.buffer_offset, first_row, n_rows, self.V,
                self.output_kind == LEVERAGE, u,
            )
        elif self.V:
            memset(u, 0, self.n_outputs * self.stride * self.itemsize)


cdef class ScatterPass(SparsePass):
    """A pass in which each partition scatters into its own sums, which are reduced at the end."""
    cdef Index totals_offset, n_totals, padded_outputs

    cdef void begin_partition(self, char *scratch) noexcept nogil:
        SparsePass.begin_partition(self, scratch)
        memset(scratch + self.totals_offset, 0, self.n_totals * (16 if self.squares else 8))

    cdef void accumulate_sums(self, char *scratch, Index first_row, Index n_rows,
                              char *row_outputs) noexcept nogil:
        cdef char *by_row = scratch + self.buffer_offset
        cdef int squared
        self.simd.store(row_outputs, self.stride, n_rows, self.n_outputs, by_row)
        for squared in range(2 if self.squares else 1):
            self.simd.scatter(
                &self.rows.view, first_row, first_row + n_rows, squared, by_row, self.n_outputs,
                <double *>(scratch + self.totals_offset) + squared * self.n_totals,
                self.padded_outputs,
            )

    cdef void finish_partition(self, int partition) noexcept nogil:
        cdef Index first_feature = get_partition_start(
            self.n_features, partition, self.n_partitions
        )
        cdef Index count = (
            get_partition_start(self.n_features, partition + 1, self.n_partitions) - first_feature
        )
        cdef int squared
        cdef Index start
        cdef char *out
        for squared in range(2 if self.squares else 1):
            out = self.squares if squared else self.sums
            out += first_feature * self.n_outputs * self.itemsize
            start = squared * self.n_totals + first_feature * self.padded_outputs
            if self.itemsize == 4:
                reduce_totals(self, start, count, <float *>out)
            else:
                reduce_totals(self, start, count, <double *>out)


cdef void reduce_totals(ScatterPass job, Index start, Index count, floating *out) noexcept nogil:
    """Sum the totals of `count` features over all partitions, from index `start`, into `out`."""
    cdef double *totals = <double *>(job.get_scratch(0) + job.totals_offset) + start
    cdef double *source_totals
    cdef Index n_outputs = job.n_outputs
    cdef Index padded_outputs = job.padded_outputs
    cdef Index j, k
    cdef int source
    for source in range(1, job.n_partitions):
        source_totals = <double *>(job.get_scratch(source) + job.totals_offset) + start
        for j in range(count * padded_outputs):
            totals[j] += source_totals[j]
    if n_outputs == padded_outputs:
        # Without padding, the totals can be copied as one long row.
        n_outputs *= count
        count = 1
    for j in range(count):
        for k in range(n_outputs):
            out[j * n_outputs + k] = <floating>totals[j * padded_outputs + k]


cdef class GatherPass(SparsePass):
    """A pass that stores the row outputs R, and then gathers X' R from a CSC copy of X."""
    cdef SparseView columns

    cdef void finish_partition(self, int partition) noexcept nogil:
        cdef int n_ranges = COLUMN_RANGES_PER_PARTITION * self.n_partitions, index = partition
        self.prefetch_matrix(self.row_outputs, self.n_rows)
        while index < n_ranges:
            self.gather_sums(
                self.columns.find_partition_start(index, n_ranges),
                self.columns.find_partition_start(index + 1, n_ranges),
            )
            index += self.n_partitions

    cdef void gather_sums(self, Index first_column, Index end_column) noexcept nogil:
        cdef Index out_offset, batch_end
        while first_column < end_column and not self.poll_cancellation():
            out_offset = first_column * self.n_outputs * self.itemsize
            batch_end = min(first_column + POLL_INTERVAL_COLUMNS, end_column)
            self.simd.gather(
                &self.columns.view, first_column, batch_end, False, self.row_outputs,
                self.n_outputs, self.sums + out_offset,
            )
            if self.squares:
                self.simd.gather(
                    &self.columns.view, first_column, batch_end, True, self.row_outputs,
                    self.n_outputs, self.squares + out_offset,
                )
            first_column = batch_end


cdef struct BlockRange:
    # Range `part` of `n_parts` of the rows or columns of X, for the block that starts at the label
    # `first_label`. `coef` is the block's copy of its coefficients, and `outputs` holds its R.
    Index first_label
    char *coef
    char *outputs
    int part, n_parts


cdef enum BlockStage:
    PRIVATE_BLOCKS, SHARED_COPY, SHARED_PRODUCTS


cdef class LabelBlockPass(SparsePass):
    """A gather pass over independent labels, in blocks of `n_tile_outputs` adjacent columns of W.

    First each partition computes an equal number of whole blocks, with no barrier, so that a
    block's coefficients and row outputs R stay in one cache. The partitions then share the
    remaining blocks, in rounds of `n_blocks` blocks of equal width.
    """
    cdef SparseView columns
    cdef BlockStage stage
    cdef Index first_label, n_blocks, range_offset
    # Each block in progress has `coef_bytes` and then `output_bytes` of `buffers`.
    cdef cnp.ndarray buffers
    cdef Index coef_bytes, output_bytes

    cdef int run(self) except -1:
        cdef Index max_width = self.n_tile_outputs
        cdef Index n_full_blocks = self.n_outputs // max_width
        self.coef_bytes = round_up((self.n_features + 1) * max_width * self.itemsize + 64, 64)
        self.output_bytes = round_up((self.n_rows + 1) * max_width * self.itemsize + 64, 64)
        # The sums accumulate over all stages, so `Job.run` must not lower the partition count.
        self.scratch_bytes = round_up(self.scratch_bytes, 4096)
        self.n_partitions = limit_partition_count(self.n_partitions, self.scratch_bytes)
        cdef Index block_bytes = self.coef_bytes + self.output_bytes
        cdef Index max_blocks = (
            limit_partition_count(min(self.n_partitions, n_full_blocks), block_bytes)
        )
        self.buffers = allocate_aligned(1, [max_blocks * block_bytes], np.dtype(np.uint8))
        if max_blocks == self.n_partitions:
            self.n_blocks = n_full_blocks - n_full_blocks % self.n_partitions
            self.run_stage(PRIVATE_BLOCKS)
            self.first_label = self.n_blocks * max_width
        while self.first_label < self.n_outputs:
            self.n_tile_outputs = min(max_width, self.n_outputs - self.first_label)
            self.n_blocks = (
                min(max_blocks, (self.n_outputs - self.first_label) // self.n_tile_outputs)
            )
            self.run_stage(SHARED_COPY)
            self.run_stage(SHARED_PRODUCTS)
            self.first_label += self.n_blocks * self.n_tile_outputs
        return 0

    cdef int run_stage(self, BlockStage stage) except -1:
        self.stage = stage
        self.has_finish_phase = stage == SHARED_PRODUCTS
        return Job.run(self)

    cdef BlockRange make_range(self, Index block, Index buffer_index, int part,
                               int n_parts) noexcept nogil:
        cdef char *coef = self.buffers.data + buffer_index * (self.coef_bytes + self.output_bytes)
        cdef Index first_label = self.first_label + block * self.n_tile_outputs
        return BlockRange(first_label, coef, coef + self.coef_bytes, part, n_parts)

    cdef BlockRange get_shared_range(self, int partition, Index index) noexcept nogil:
        """Return range `index` of the `n_blocks` ranges of `partition`, which cost the same."""
        cdef Index position = partition * self.n_blocks + index
        cdef Index block = position // self.n_partitions
        return self.make_range(block, block, position % self.n_partitions, self.n_partitions)

    cdef void run_partition(self, int partition) noexcept nogil:
        cdef char *scratch = self.get_scratch(partition)
        cdef BlockRange block_range
        cdef Index n_own_blocks = self.n_blocks // self.n_partitions, index
        if not self.first_label and self.stage != SHARED_PRODUCTS:
            self.initialize_tile(scratch)
        if self.stage == PRIVATE_BLOCKS:
            for index in range(n_own_blocks):
                block_range = self.make_range(partition * n_own_blocks + index, partition, 0, 1)
                self.copy_coefficients(block_range)
                self.compute_outputs(scratch, block_range)
                self.gather_block_sums(scratch, block_range)
            return
        for index in range(self.n_blocks):
            if self.stage == SHARED_COPY:
                self.copy_coefficients(self.get_shared_range(partition, index))
            else:
                self.compute_outputs(scratch, self.get_shared_range(partition, index))

    cdef void finish_partition(self, int partition) noexcept nogil:
        cdef char *scratch = self.get_scratch(partition)
        cdef Index index
        for index in range(self.n_blocks):
            self.gather_block_sums(scratch, self.get_shared_range(partition, index))

    cdef void copy_coefficients(self, BlockRange block_range) noexcept nogil:
        cdef Index row_bytes = self.n_tile_outputs * self.itemsize
        cdef Index stride = self.n_outputs * self.itemsize
        cdef Index n_terms = self.n_features + 1
        cdef Index first = get_partition_start(n_terms, block_range.part, block_range.n_parts)
        cdef Index end = get_partition_start(n_terms, block_range.part + 1, block_range.n_parts)
        copy_rows(
            block_range.coef + first * row_bytes, row_bytes,
            self.W + first * stride + block_range.first_label * self.itemsize, stride,
            end - first, row_bytes,
        )
        if block_range.part == 0:  # The gather reads one row of padding.
            memset(block_range.outputs + self.n_rows * row_bytes, 0, row_bytes)

    cdef void compute_outputs(self, char *scratch, BlockRange block_range) noexcept nogil:
        (<BlockRange *>(scratch + self.range_offset))[0] = block_range
        self.process_rows(
            scratch, block_range.first_label,
            self.rows.find_partition_start(block_range.part, block_range.n_parts),
            self.rows.find_partition_start(block_range.part + 1, block_range.n_parts),
        )

    cdef void compute_logits(self, char *scratch, Index first_row, Index n_rows, char *z,
                             char *u) noexcept nogil:
        cdef const char *coef = (<BlockRange *>(scratch + self.range_offset)).coef
        self.multiply_tile(scratch + self.buffer_offset, first_row, n_rows, coef, False, z)

    cdef void accumulate_sums(self, char *scratch, Index first_row, Index n_rows,
                              char *row_outputs) noexcept nogil:
        cdef char *outputs = (<BlockRange *>(scratch + self.range_offset)).outputs
        self.simd.store(
            row_outputs, self.stride, n_rows, self.n_tile_outputs,
            outputs + first_row * self.n_tile_outputs * self.itemsize,
        )

    cdef void gather_block_sums(self, char *scratch, BlockRange block_range) noexcept nogil:
        cdef char *buffer = scratch + self.buffer_offset
        cdef Index row_bytes = self.n_tile_outputs * self.itemsize
        cdef Index stride = self.n_outputs * self.itemsize
        cdef Index first = self.columns.find_partition_start(block_range.part, block_range.n_parts)
        cdef Index end = (
            self.columns.find_partition_start(block_range.part + 1, block_range.n_parts)
        )
        cdef Index count, out_offset
        cdef int squared
        while first < end and not self.poll_cancellation():
            count = min(self.tile_rows, end - first)
            out_offset = first * stride + block_range.first_label * self.itemsize
            for squared in range(2 if self.squares else 1):
                self.simd.gather(
                    &self.columns.view, first, first + count, squared, block_range.outputs,
                    self.n_tile_outputs, buffer,
                )
                copy_rows(
                    (self.squares if squared else self.sums) + out_offset, stride, buffer,
                    row_bytes, count, row_bytes,
                )
            first += count


cdef void copy_rows(char *out, Index out_stride, const char *source, Index source_stride,
                    Index n_rows, Index row_bytes) noexcept nogil:
    cdef Index i
    if out_stride == source_stride == row_bytes:
        memcpy(out, source, n_rows * row_bytes)
        return
    for i in range(n_rows):
        if row_bytes == 64:  # A copy of constant size is inlined.
            memcpy(out + i * out_stride, source + i * source_stride, 64)
        else:
            memcpy(out + i * out_stride, source + i * source_stride, row_bytes)


def run_sparse_pass(SparseView rows, SparseView columns, TargetsView targets_view, output_kind, W,
                    V, row_outputs, sums, squares, int n_threads):
    """Run the equivalent of `run_dense_pass` on the CSR matrix `rows`.

    At most one of `row_outputs` and `sums` may be passed. The sums are gathered from the CSC copy
    `columns`, or scattered if it is None.
    """
    cdef SparsePass job
    cdef ScatterPass scatter_pass
    cdef Index n_outputs = W.shape[1], n_tile_outputs = n_outputs
    if sums is None:
        job = SparsePass.__new__(SparsePass)
    elif columns is None:
        scatter_pass = ScatterPass.__new__(ScatterPass)
        job = scatter_pass
        scatter_pass.padded_outputs = round_up(
            n_outputs, 1 if n_outputs < 3 else 4 if n_outputs < 5 else 8
        )
        scatter_pass.n_totals = (len(W) - 1) * scatter_pass.padded_outputs
        scatter_pass.totals_offset = (
            job.reserve_scratch(scatter_pass.n_totals * (8 if squares is None else 16))
        )
    elif n_outputs > BLOCK_LABELS and isinstance(targets_view, LabelsView):
        job = LabelBlockPass.__new__(LabelBlockPass)
        (<LabelBlockPass>job).columns = columns
        (<LabelBlockPass>job).range_offset = job.reserve_scratch(sizeof(BlockRange))
        n_tile_outputs = BLOCK_LABELS
    else:
        job = GatherPass.__new__(GatherPass)
        (<GatherPass>job).columns = columns
        row_outputs = allocate_aligned(2, [rows.outer_size + 1, n_outputs], W.dtype)
        row_outputs[rows.outer_size] = 0
    job.set_arguments(targets_view, output_kind, W, V, row_outputs, sums, squares)
    job.n_tile_outputs = n_tile_outputs
    job.rows = rows
    job.n_rows = rows.outer_size
    if V is not None:  # NumPy scans bytes faster than floats.
        job.has_feature_direction = V[:job.n_features].view(np.uint8).max(initial=0) > 0
    cdef double cycles = (rows.n_entries + 8 * rows.outer_size) * (3 + job.n_outputs / 4.0)
    job.plan_partitions(W.dtype, n_threads, cycles, rows.outer_size)
    max_rows = TILE_ENTRIES * rows.outer_size // (rows.n_entries + 1)
    job.tile_rows = round_up(min(MAX_TILE_ROWS, 1 + min(2048 // n_tile_outputs, max_rows)), 16)
    job.stride = job.tile_rows + 16
    job.buffer_offset = job.reserve_scratch(job.tile_rows * n_tile_outputs * job.itemsize + 64)
    return job.run_pass()
