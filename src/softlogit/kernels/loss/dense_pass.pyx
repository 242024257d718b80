"""The pass over a dense X.

Each tile of rows is read from memory once, and is prefetched while the previous tile is processed.
The products read it in chunks of columns. They read X in place if its dtype and layout allow that,
and otherwise read buffers into which it is cast and centered.

One of the products X W and X' R reduces along the contiguous axis of X. It is computed as dot
products if that axis is long relative to the number of classes. Otherwise the tile is transposed,
in registers for few classes and into a buffer for many.

Each partition adds X' R into its own sums. If those sums would exceed the size limits of
`should_store_outputs`, the pass stores R instead, and the partitions then read X again, by blocks
of columns.
"""
cimport numpy as cnp
from libc.string cimport memcpy, memset

from softlogit.kernels.loss.row_pass cimport (
    RowPass,
    TargetsView,
    scale_cycles_for_dtype,
    store_scalar,
)
from softlogit.kernels.runtime.allocation cimport allocate_aligned
from softlogit.kernels.runtime.matrix_view cimport DenseView
from softlogit.kernels.runtime.parallel cimport (
    Job,
    get_data_pointer,
    get_partition_start,
    round_up,
)
from softlogit.kernels.runtime.primitives cimport (
    ADD,
    ADD_TO_DOUBLE,
    FLOAT32,
    FLOAT64,
    LEVERAGE,
    MAX_TILE_ROWS,
    OVERWRITE,
    Buffer,
    Index,
    MatmulArguments,
    PrefetchRange,
    StridedMatrix,
    Window,
)

cnp.import_array()

# A tile and the tile being prefetched must fit in the L2 cache together.
cdef Index TILE_BYTES = 256 * 1024
cdef Index MIN_PREFETCH_DISTANCE_BYTES = 32 * 1024
# The size limits on the private sums of X' R and the buffered tile, per partition and in total. If
# both limits are exceeded, allocating and reducing the sums costs more than reading X twice.
cdef Index MAX_PRIVATE_BYTES_PER_PARTITION = 2**20
cdef Index MAX_TOTAL_PRIVATE_BYTES = 2**24

# The maximum n_features for which a tile has no padding between its rows.
cdef Index MAX_PACKED_COLUMNS = 128
# Vector loads read up to this many bytes past the end of a row.
cdef Index MAX_OVERREAD_BYTES = 64

# The shape of the windows in which X is read by blocks of columns.
cdef enum:
    BLOCK_ROWS = 64
    MIN_BLOCK_COLUMNS = 64
    MAX_BLOCK_COLUMNS = 240

# The stages of a tile, which each prefetch an equal fraction of a later tile.
cdef enum:
    LOAD_STAGE = 0
    LOGITS_STAGE = 1
    SUMS_STAGE = 2


cdef class CoefficientTransposeJob(Job):
    """A job that writes the transpose of `coef` to `out`."""
    cdef StridedMatrix coef
    cdef Buffer out
    cdef Index n_features, n_outputs

    cdef void run_partition(self, int partition) noexcept nogil:
        cdef Index first = get_aligned_start(self.n_features, partition, self.n_partitions)
        cdef Index end = get_aligned_start(self.n_features, partition + 1, self.n_partitions)
        if first < end:
            self.simd.load(
                &self.coef, Window(first, end - first, 0, self.n_outputs), Buffer(NULL, 0),
                Buffer(<char *>self.out.data + first * self.itemsize, self.out.stride),
                PrefetchRange(NULL, 0),
            )


cdef inline Index get_aligned_start(Index count, Index part, Index n_parts) noexcept nogil:
    """Return the first index of range `part` when `count` items are split into `n_parts` ranges.

    The ranges are split at multiples of 16.
    """
    return min(count, 16 * get_partition_start((count + 15) // 16, part, n_parts))


cdef class DensePass(RowPass):
    """A `RowPass` over a `DenseView`."""
    cdef DenseView X
    cdef Index chunk_columns, row_stride, padded_features, totals_bytes
    cdef Index n_class_ranges, n_column_ranges
    # These are byte offsets in the scratch memory of a partition.
    cdef Index rows_offset, columns_offset, totals_offset
    cdef bint in_place, logits_by_rows, logits_by_dots, has_private_sums, sums_by_columns
    cdef cnp.ndarray transposed_W, transposed_V, stored_outputs
    cdef char *outputs_by_class
    cdef Index output_class_stride

    cdef int plan_tiles(self, DenseView X, dtype, int n_threads) except -1:
        """Choose the partitions, tile size and product kernels, and reserve the scratch memory."""
        cdef double cycles_per_row = (
            (self.n_features * (8.0 + self.n_outputs) + 16 * self.n_outputs) / 16
        )
        cdef double cycles = scale_cycles_for_dtype(X.n_rows * cycles_per_row, dtype)
        self.X = X
        self.n_rows = X.n_rows
        self.plan_partitions(dtype, n_threads, cycles, (X.n_rows + 15) // 16)
        cdef bint is_column_major = X.view.row_stride == X.itemsize and self.n_features > 1
        cdef bint is_thin = self.n_outputs <= self.simd.max_thin_rows
        cdef Index min_dot_length = self.lanes * max(self.n_outputs, 6)
        self.logits_by_dots = (
            not is_column_major and self.n_features >= min_dot_length and X.n_rows >= 32
        )
        self.logits_by_rows = self.logits_by_dots or (is_thin and not is_column_major)
        cdef bint allows_packed_rows = (
            X.is_c_contiguous and X.view.center == NULL
            and not self.squares and self.output_kind != LEVERAGE
        )
        self.in_place = (
            allows_packed_rows and <size_t>X.view.data % self.itemsize == 0
            and X.view.storage == (FLOAT32 if self.itemsize == 4 else FLOAT64)
        )

        # With many classes, deeper products amortize the updates of their large results.
        cdef Index depth_factor = 1 + min(self.n_outputs // 20, 3)
        cdef Index row_step = 256 // self.itemsize
        cdef Index max_rows = row_step * (max(depth_factor, 2) if self.n_features > 32 else 2)
        if self.logits_by_rows:
            row_bytes = self.n_features * max(X.itemsize, self.itemsize)
            max_rows = min(max_rows, max(32 * depth_factor, TILE_BYTES // row_bytes // 16 * 16))
        elif is_column_major and self.n_features <= 1024:
            max_rows = max(max_rows, 128 if self.n_features > 128 else 256)
        elif is_column_major and is_thin:
            max_rows = 64
        max_rows = min(max_rows, MAX_TILE_ROWS)
        # `matmul_transposed` writes the logits of 4 rows at a time, even if a vector has 2 lanes.
        self.tile_rows = min(
            max_rows, round_up((X.n_rows - 1) // self.n_partitions + 1, max(self.lanes, 4))
        )
        self.has_private_sums = self.sums != NULL and not self.should_store_outputs()
        self.sums_by_columns = (
            is_column_major and self.has_private_sums and self.tile_rows >= min_dot_length
        )
        self.stride = self.tile_rows + (self.lanes if self.tile_rows > row_step else 0)
        self.padded_features = round_up(self.n_features, max(8, self.lanes))
        self.chunk_columns = min(
            1024 if self.logits_by_rows else 64 * depth_factor, self.padded_features
        )
        # A stride that is a large power of two would map a whole column to one cache set.
        self.row_stride = self.chunk_columns + (16 if self.chunk_columns % 64 == 0 else 0)
        # Without padding between its rows, a tile is converted as one vector.
        if allows_packed_rows and self.logits_by_rows and self.n_features <= MAX_PACKED_COLUMNS:
            self.row_stride = self.n_features

        if self.logits_by_dots:
            self.transposed_W = self.transpose_coefficients(self.W, dtype)
            self.transposed_V = self.transpose_coefficients(self.V, dtype) if self.V else None
        cdef Index n_chunks = (
            (self.n_features - 1) // self.chunk_columns + 1 if self.has_private_sums else 1
        )
        cdef Index rows_bytes = n_chunks * self.row_stride * self.tile_rows * self.itemsize
        cdef Index columns_bytes = self.chunk_columns * self.stride * self.itemsize
        if self.has_private_sums:
            self.totals_bytes = self.n_outputs * self.padded_features * 8
        elif self.sums:
            self.stored_outputs = allocate_aligned(2, [self.n_rows, self.n_outputs], dtype)
            self.row_outputs = self.stored_outputs.data
            self.n_output_columns = self.n_outputs
            rows_bytes = max(rows_bytes, BLOCK_ROWS * MAX_BLOCK_COLUMNS * self.itemsize)
            self.plan_blocks()
        self.rows_offset = self.reserve_scratch(
            0 if self.sums_by_columns else rows_bytes + MAX_OVERREAD_BYTES
        )
        self.columns_offset = self.reserve_scratch(
            0 if self.logits_by_rows else columns_bytes * (n_chunks if self.sums_by_columns else 1)
        )
        self.totals_offset = self.reserve_scratch(self.totals_bytes * (2 if self.squares else 1))
        return 0

    cdef bint should_store_outputs(self) noexcept:
        """Return whether to store R, and compute X' R by blocks of columns."""
        cdef Index private_bytes = self.n_features * (
            self.n_outputs * (16 if self.squares else 8) + self.tile_rows * self.itemsize
        )
        cdef Index output_bytes = self.n_rows * self.n_outputs * self.itemsize
        return (
            self.n_partitions > 2 and not self.row_outputs
            and private_bytes > MAX_PRIVATE_BYTES_PER_PARTITION
            and self.n_partitions * private_bytes > max(MAX_TOTAL_PRIVATE_BYTES, 2 * output_bytes)
        )

    cdef void plan_blocks(self) noexcept:
        """Split X' R into blocks for the partitions: set `n_column_ranges` and `n_class_ranges`.

        The classes are split only if X has fewer than MIN_BLOCK_COLUMNS columns per partition.
        """
        cdef Index max_column_ranges = max(1, self.n_features // MIN_BLOCK_COLUMNS)
        self.n_class_ranges = min((self.n_partitions - 1) // max_column_ranges + 1, self.n_outputs)
        self.n_column_ranges = self.n_partitions // self.n_class_ranges
        cdef Index max_classes = (self.n_outputs - 1) // self.n_class_ranges + 1
        self.totals_bytes = max_classes * MAX_BLOCK_COLUMNS * 8

    cdef void begin_partition(self, char *scratch) noexcept nogil:
        memset(scratch + self.totals_offset, 0, self.totals_bytes * (2 if self.squares else 1))

    cdef cnp.ndarray transpose_coefficients(self, const char *coef, dtype):
        """Return the transpose of `coef` without its intercept row, in padded rows."""
        cdef CoefficientTransposeJob job = CoefficientTransposeJob.__new__(CoefficientTransposeJob)
        cdef Index row_bytes = self.n_outputs * self.itemsize
        cdef cnp.ndarray out = allocate_aligned(2, [self.n_outputs, self.padded_features], dtype)
        job.coef = StridedMatrix(
            coef, coef + (self.n_features + 1) * row_bytes,
            FLOAT32 if self.itemsize == 4 else FLOAT64,
            row_bytes, self.itemsize, NULL, NULL, NULL, NULL,
        )
        job.out = Buffer(out.data, self.padded_features)
        job.n_features = self.n_features
        job.n_outputs = self.n_outputs
        job.plan_partitions(
            dtype, self.n_threads, self.n_features * self.n_outputs, self.n_features // 16
        )
        job.run()
        return out

    cdef PrefetchRange get_prefetch_range(self, Window window, int stage) noexcept nogil:
        """Return the part of a later tile that `stage` prefetches while it processes `window`."""
        cdef Index first_stage = LOGITS_STAGE if self.in_place else LOAD_STAGE
        cdef Index last_stage = SUMS_STAGE if self.has_private_sums else LOGITS_STAGE
        cdef Index n_stages = last_stage - first_stage + 1
        cdef Index chunk_bytes = window.n_rows * window.n_columns * self.X.itemsize
        if not self.X.is_c_contiguous or stage < first_stage:
            return PrefetchRange(NULL, 0)
        return PrefetchRange(
            self.X.view.data + window.first_row * self.X.view.row_stride
            + max(MIN_PREFETCH_DISTANCE_BYTES, window.n_rows * self.X.view.row_stride)
            + window.n_rows * window.first_column * self.X.itemsize
            + get_partition_start(chunk_bytes, stage - first_stage, n_stages),
            chunk_bytes // n_stages,
        )

    cdef bint can_read_in_place(self, Window window) noexcept nogil:
        # Vector loads read past the end of a row, so the last rows of X are copied.
        return (self.in_place and window.n_rows == self.tile_rows
                and window.first_row + window.n_rows + 16 <= self.n_rows)

    cdef Buffer get_row_buffer(self, char *scratch, Window window) noexcept nogil:
        """Return the row-major data of `window`, which is in X itself or in `scratch`."""
        cdef Index column_offset = window.first_column * self.itemsize
        if self.can_read_in_place(window):
            return Buffer(<char *>self.X.view.data + window.first_row * self.X.view.row_stride
                          + column_offset, self.n_features)
        cdef Index chunk_index = (
            window.first_column // self.chunk_columns if self.has_private_sums else 0
        )
        cdef Index chunk_bytes = self.row_stride * self.tile_rows * self.itemsize
        return Buffer(
            scratch + self.rows_offset + chunk_index * chunk_bytes,
            self.row_stride,
        )

    cdef Buffer get_column_buffer(self, char *scratch, Window window) noexcept nogil:
        """Return the column-major buffer of `window` in `scratch`."""
        cdef Index column = window.first_column if self.sums_by_columns else 0
        return Buffer(
            scratch + self.columns_offset + column * self.stride * self.itemsize, self.stride
        )

    cdef Buffer load_chunk(self, char *scratch, Window window) noexcept nogil:
        """Copy `window` to the buffers that the products read, and return the buffer for X W."""
        cdef Buffer rows = self.get_row_buffer(scratch, window)
        cdef Buffer unused = Buffer(NULL, 0)
        cdef Buffer columns = self.get_column_buffer(scratch, window)
        cdef bint by_rows = self.logits_by_rows
        cdef bint needs_rows = by_rows or (self.has_private_sums and not self.sums_by_columns)
        cdef bint copy_rows = needs_rows and not self.can_read_in_place(window)
        cdef Index row_bytes = rows.stride * self.itemsize
        if copy_rows or not by_rows:
            self.simd.load(&self.X.view, window, rows if copy_rows else unused,
                           unused if by_rows else columns,
                           self.get_prefetch_range(window, LOAD_STAGE))
        if copy_rows and by_rows:
            memset(<char *>rows.data + window.n_rows * row_bytes, 0,
                   (self.tile_rows - window.n_rows) * row_bytes + MAX_OVERREAD_BYTES)
        return rows if by_rows else columns

    cdef void square_in_place(self, Buffer buffer, Window window, bint by_rows) noexcept nogil:
        cdef Index m = window.n_rows if by_rows else window.n_columns
        cdef Index n = window.n_columns if by_rows else window.n_rows
        self.simd.multiply(m, n, buffer.data, buffer.stride, buffer.data, buffer.stride,
                           buffer.data)

    cdef void compute_logits(self, char *scratch, Index first_row, Index n_rows, char *z,
                             char *u) noexcept nogil:
        cdef Window window = Window(first_row, n_rows, 0, 0)
        cdef Buffer chunk
        cdef MatmulArguments args
        cdef const char *W = self.W
        cdef const char *V = self.V
        cdef Index coef_offset
        multiply = self.simd.matmul_thin if self.logits_by_rows else self.simd.matmul
        args.m = self.n_outputs
        args.n = n_rows
        args.a_row_stride = 1
        args.a_depth_stride = self.n_outputs
        if self.logits_by_dots:
            multiply = self.simd.matmul_transposed
            W = self.transposed_W.data
            V = self.transposed_V.data if self.V else NULL
            # The softmax reads the rows in full vectors.
            args.n = round_up(n_rows, self.lanes)
            args.a_row_stride = self.padded_features
            args.a_depth_stride = 1
        args.c_row_stride = self.stride
        args.update = OVERWRITE
        while window.first_column < self.n_features:
            window.n_columns = min(self.chunk_columns, self.n_features - window.first_column)
            coef_offset = window.first_column * args.a_depth_stride * self.itemsize
            chunk = self.load_chunk(scratch, window)
            args.b = chunk.data
            args.b_row_stride = chunk.stride
            args.depth = window.n_columns
            args.a = W + coef_offset
            args.c = z
            args.prefetch_range = self.get_prefetch_range(window, LOGITS_STAGE)
            if not self.is_W_zero:
                multiply(&args)
                args.prefetch_range.bytes = 0
            if self.output_kind == LEVERAGE:
                self.square_in_place(chunk, window, self.logits_by_rows)
            if self.V:
                args.a = V + coef_offset
                args.c = u
                multiply(&args)
            args.update = ADD
            window.first_column += window.n_columns

    cdef void accumulate_sums(self, char *scratch, Index first_row, Index n_rows,
                              char *row_outputs) noexcept nogil:
        cdef Window window = Window(first_row, n_rows, 0, 0)
        cdef Buffer chunk
        cdef MatmulArguments args
        cdef bint by_rows = not self.sums_by_columns
        cdef Index k
        for k in range(self.n_outputs if self.outputs_by_class else 0):
            memcpy(
                self.outputs_by_class + (k * self.output_class_stride + first_row) * self.itemsize,
                row_outputs + k * self.stride * self.itemsize, n_rows * self.itemsize,
            )
        multiply = self.simd.matmul if by_rows else self.simd.matmul_transposed
        args.m = self.n_outputs
        args.depth = n_rows
        args.update = ADD_TO_DOUBLE
        args.a = row_outputs
        args.a_row_stride = self.stride
        args.a_depth_stride = 1
        args.c_row_stride = self.padded_features
        while self.has_private_sums and window.first_column < self.n_features:
            window.n_columns = min(self.chunk_columns, self.n_features - window.first_column)
            if by_rows:
                chunk = self.get_row_buffer(scratch, window)
            else:
                chunk = self.get_column_buffer(scratch, window)
            args.n = window.n_columns
            args.b = chunk.data
            args.b_row_stride = chunk.stride
            args.c = scratch + self.totals_offset + window.first_column * 8
            args.prefetch_range = self.get_prefetch_range(window, SUMS_STAGE)
            multiply(&args)
            if self.squares:
                self.square_in_place(chunk, window, by_rows)
                args.c = <char *>args.c + self.totals_bytes
                args.prefetch_range.bytes = 0
                multiply(&args)
            window.first_column += window.n_columns

    cdef void finish_partition(self, int partition) noexcept nogil:
        cdef Index block = partition
        if self.has_private_sums:
            self.reduce_totals(partition, self.totals_offset, self.sums)
            if self.squares:
                self.reduce_totals(partition, self.totals_offset + self.totals_bytes, self.squares)
        # The memory limit can leave fewer partitions than blocks.
        while block < self.n_class_ranges * self.n_column_ranges:
            self.compute_block_sums(self.get_scratch(partition), block)
            block += self.n_partitions

    cdef void compute_block_sums(self, char *scratch, Index block) noexcept nogil:
        """Write one block of X' R, and of (X * X)' R if it is requested, from the stored R."""
        cdef Index class_range = block % self.n_class_ranges
        cdef Index column_range = block // self.n_class_ranges
        cdef Index first_class = (
            get_partition_start(self.n_outputs, class_range, self.n_class_ranges)
        )
        cdef Index end_class = (
            get_partition_start(self.n_outputs, class_range + 1, self.n_class_ranges)
        )
        cdef Index column = get_aligned_start(self.n_features, column_range, self.n_column_ranges)
        cdef Index end_column = (
            get_aligned_start(self.n_features, column_range + 1, self.n_column_ranges)
        )
        cdef Index n_columns, squared, j, k
        cdef double *totals
        while column < end_column and not self.is_cancelled:
            n_columns = min(<Index>MAX_BLOCK_COLUMNS, end_column - column)
            self.sum_over_rows(scratch, Window(0, 0, column, n_columns), first_class, end_class)
            for squared in range(2 if self.squares else 1):
                totals = <double *>(scratch + self.totals_offset + squared * self.totals_bytes)
                for j in range(n_columns):
                    for k in range(first_class, end_class):
                        store_scalar(
                            self.squares if squared else self.sums,
                            (column + j) * self.n_outputs + k, self.itemsize,
                            totals[(k - first_class) * MAX_BLOCK_COLUMNS + j],
                        )
            column += n_columns

    cdef void sum_over_rows(self, char *scratch, Window window, Index first_class,
                            Index end_class) noexcept nogil:
        """Compute one block of X' R over all rows, and store it in the totals in `scratch`.

        The block covers the columns of `window` and the classes [`first_class`, `end_class`).
        """
        cdef Buffer rows = Buffer(scratch + self.rows_offset, MAX_BLOCK_COLUMNS)
        cdef MatmulArguments args = MatmulArguments(
            end_class - first_class, window.n_columns, 0, NULL, 1, self.n_outputs, rows.data,
            rows.stride, NULL, MAX_BLOCK_COLUMNS, ADD_TO_DOUBLE, PrefetchRange(NULL, 0),
        )
        self.begin_partition(scratch)
        while window.first_row < self.n_rows and not self.poll_cancellation():
            window.n_rows = min(<Index>BLOCK_ROWS, self.n_rows - window.first_row)
            self.simd.load(&self.X.view, window, rows, Buffer(NULL, 0), PrefetchRange(NULL, 0))
            args.depth = window.n_rows
            args.a = (
                self.row_outputs + (window.first_row * self.n_outputs + first_class) * self.itemsize
            )
            args.c = scratch + self.totals_offset
            self.simd.matmul(&args)
            if self.squares:
                self.square_in_place(rows, window, True)
                args.c = scratch + self.totals_offset + self.totals_bytes
                self.simd.matmul(&args)
            window.first_row += window.n_rows

    cdef void reduce_totals(self, int partition, Index offset, char *out) noexcept nogil:
        """Sum the class-major totals of all partitions into `out`, for one range of features."""
        cdef Index n_blocks = (self.n_features + 7) // 8
        cdef Index block, j, k
        cdef Index n_outputs = self.n_outputs
        cdef Index itemsize = self.itemsize
        cdef int source
        cdef double total[8]
        cdef double *partition_totals
        for block in range(get_partition_start(n_blocks, partition, self.n_partitions),
                           get_partition_start(n_blocks, partition + 1, self.n_partitions)):
            for k in range(n_outputs):
                memset(total, 0, sizeof(total))
                for source in range(self.n_partitions):
                    partition_totals = (
                        <double *>(self.get_scratch(source) + offset) + k * self.padded_features
                    )
                    for j in range(8):
                        total[j] += partition_totals[8 * block + j]
                for j in range(min(8, self.n_features - 8 * block)):
                    store_scalar(out, (8 * block + j) * n_outputs + k, itemsize, total[j])


def run_dense_pass(DenseView X, TargetsView targets_view, output_kind, W, V, row_outputs, sums,
                   squares, int n_threads, outputs_by_class=None):
    """Compute the row outputs R, and return the loss and the minimum of u - p'u, where u = X V.

    Each output array that is not None is filled: `row_outputs` with R, `sums` with X' R, and
    `squares` with (X * X)' R. `output_kind` selects R. If `sums` is given, `outputs_by_class` may
    be too. It has one row for each output, and receives R' in its first `X.n_rows` columns.
    """
    cdef DensePass job = DensePass.__new__(DensePass)
    job.set_arguments(targets_view, output_kind, W, V, row_outputs, sums, squares)
    if outputs_by_class is not None:
        job.outputs_by_class = <char *>get_data_pointer(outputs_by_class, W.dtype)
        job.output_class_stride = outputs_by_class.shape[1]
    job.plan_tiles(X, W.dtype, n_threads)
    return job.run_pass()
