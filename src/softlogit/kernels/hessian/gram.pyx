"""Batches of weighted Gram matrices X' diag(w) X, for a dense X and a column of ones.

Each w is a column of `weights`. With `use_column_pairs`, each w is instead the product of two
columns k > j, in `np.tril_indices` order, which gives the blocks of the Hessian. `row_weights`
multiplies every w.
"""
import numpy as np

cimport numpy as cnp
from cython cimport floating
from libc.math cimport sqrt
from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset

from softlogit.kernels.runtime.allocation cimport (
    allocate_matrix,
    allocate_vector,
    get_typed_pointer,
)
from softlogit.kernels.runtime.matrix_view cimport DenseView
from softlogit.kernels.hessian.class_pairs cimport (
    MIN_PRODUCT_BATCH_SIZE,
    compute_column_products,
    count_triangle_entries,
)
from softlogit.kernels.hessian.symmetry cimport (
    MIRROR_BLOCK_ROWS,
    mirror_block,
    mirror_lower_triangle,
)
from softlogit.kernels.runtime.primitives cimport (
    ADD,
    PrefetchRange,
    Buffer,
    Index,
    MatmulArguments,
    Window,
)
from softlogit.kernels.loss.row_pass cimport scale_cycles_for_dtype, store_scalar
from softlogit.kernels.runtime.parallel cimport Job, get_data_pointer, round_up, get_partition_start

from softlogit.kernels.runtime.parallel import limit_partition_count

cnp.import_array()

# The maximum size in bytes of the private sums of each partition.
cdef Index MAX_PRIVATE_SUM_BYTES = 2**20
# The corresponding limit for `ProductGram`, whose speedup justifies larger private sums.
cdef Index MAX_SHARED_PRODUCT_SUM_BYTES = 2**21
# The cost of zeroing and reducing one Gram matrix, as a number of rows of X added to it.
cdef Index OUTPUT_COST_ROWS = 64
# The fixed cost of one row of a matrix, as a number of its entries.
cdef double ROW_COST_ENTRIES = 32
# The minimum matrix count and the maximum matrix order at which it is faster to form each product
# x_i x_m once for all Gram matrices.
MIN_SHARED_PRODUCT_MATRICES = 6
MAX_SHARED_PRODUCT_ORDER = 100


cdef enum:
    PRODUCT_BLOCK_ROWS = 6  # The rows of a register block in `simd/product.hpp`.


cdef void add_vector(floating *total, floating *addend, Index length) noexcept nogil:
    cdef Index i
    for i in range(length):
        total[i] += addend[i]


cdef class DenseGram(Job):
    """A job that computes the Gram matrices of a dense X for each group of rows.

    The rows of X in a group are split into `n_slices` slices, and each slice has private Gram
    matrices. An output row is a row of one such matrix. Within a group, output rows are indexed by
    slice, then matrix, then row. Each partition computes a contiguous range of output rows, and all
    ranges have equal cost. Each `*_offset` attribute is a byte offset in the scratch memory of a
    partition.
    """
    cdef DenseView X, weights, row_weights
    cdef bint use_column_pairs
    cdef const int64_t *starts
    cdef char *out
    cdef Index n_groups, n_slices, grams_per_group, size, stride, band_rows, tile_rows
    cdef Index rows_offset, columns_offset, weights_offset, scaled_weights_offset
    cdef Index weight_vector_offset, left_operand_offset

    cdef char *get_gram(self, Index slice_index, Index gram_index) noexcept nogil:
        cdef Index index = slice_index * self.n_groups * self.grams_per_group + gram_index
        return self.out + index * self.size * self.stride * self.itemsize

    cdef Index find_output_row(self, Index group, int partition) noexcept nogil:
        """Return the number of output rows of `group` in the partitions before `partition`."""
        cdef Index output_cost = OUTPUT_COST_ROWS * self.n_slices
        cdef Index n_matrices = self.n_slices * self.grams_per_group
        cdef double total_cost = self.starts[self.n_groups] + output_cost * self.n_groups
        cdef double fraction = (
            (total_cost * partition / self.n_partitions - self.starts[group] - output_cost * group)
            / (self.starts[group + 1] - self.starts[group] + output_cost)
        )
        if not 0 < fraction < 1:
            return 0 if fraction <= 0 else n_matrices * self.size
        cdef Index matrix = <Index>(fraction * n_matrices)
        # The first r rows of a triangle cost r (r + 2 ROW_COST_ENTRIES) / 2.
        cdef double cost = (
            (fraction * n_matrices - matrix) * self.size * (self.size + 2 * ROW_COST_ENTRIES)
        )
        cdef double row = sqrt(ROW_COST_ENTRIES * ROW_COST_ENTRIES + cost) - ROW_COST_ENTRIES
        if row > self.size - min(0.5 * self.size, 0.5 * PRODUCT_BLOCK_ROWS):
            return (matrix + 1) * self.size
        return matrix * self.size + <Index>(row / PRODUCT_BLOCK_ROWS + 0.5) * PRODUCT_BLOCK_ROWS

    cdef void run_partition(self, int partition) noexcept nogil:
        cdef char *scratch = self.get_scratch(partition)
        cdef Index slice_size = self.grams_per_group * self.size
        cdef Index group, slice_index, first, end, slice_start
        memset(scratch, 0, self.weights_offset)
        for group in range(self.n_groups):
            first = self.find_output_row(group, partition)
            end = self.find_output_row(group, partition + 1)
            while first < end:
                slice_index = first // slice_size
                slice_start = slice_index * slice_size
                self.compute_output_rows(
                    scratch, group, slice_index, first - slice_start,
                    min(end - slice_start, slice_size)
                )
                first = slice_start + slice_size

    cdef void compute_output_rows(
        self, char *scratch, Index group, Index slice_index, Index first, Index end
    ) noexcept nogil:
        """Compute the output rows [first, end) of one slice of `group`."""
        cdef Index start = self.starts[group], n_group_rows = self.starts[group + 1] - start
        cdef Index first_row = start + get_partition_start(n_group_rows, slice_index, self.n_slices)
        cdef Index end_row = (
            start + get_partition_start(n_group_rows, slice_index + 1, self.n_slices)
        )
        cdef Index row_bytes = self.stride * self.itemsize, n_rows
        cdef Index first_column = first % self.size, end_column = first_column + end - first
        cdef char *grams = self.get_gram(slice_index, group * self.grams_per_group)
        if end_column > self.size:  # The range has rows of several matrices.
            first_column = 0
            end_column = self.size
        memset(grams + first * row_bytes, 0, (end - first) * row_bytes)
        while first_row < end_row and not self.poll_cancellation():
            n_rows = min(self.tile_rows, end_row - first_row)
            self.load_tile(scratch, first_row, n_rows, first_column // 16 * 16, end_column)
            self.add_tile(scratch, n_rows, grams, first, end)
            first_row += n_rows

    cdef void load_tile(
        self, char *scratch, Index first_row, Index n_rows, Index first_column, Index end_column
    ) noexcept nogil:
        """Load `n_rows` rows of X and of the weights into `scratch`, starting at `first_row`.

        Columns [0, `end_column`) are stored in row-major order, and columns [`first_column`,
        `end_column`) also in column-major order.
        """
        cdef Index D = self.size - 1, K = self.weights.n_columns, tile_rows = self.tile_rows, i
        if first_column:
            self.simd.load(
                &self.X.view, Window(first_row, n_rows, 0, first_column),
                Buffer(scratch + self.rows_offset, self.stride), Buffer(NULL, 0),
                PrefetchRange(NULL, 0)
            )
        if first_column < D:
            self.simd.load(
                &self.X.view,
                Window(first_row, n_rows, first_column, min(end_column, D) - first_column),
                Buffer(scratch + self.rows_offset + first_column * self.itemsize, self.stride),
                Buffer(
                    scratch + self.columns_offset + first_column * tile_rows * self.itemsize,
                    tile_rows
                ),
                PrefetchRange(NULL, 0)
            )
        for i in range(n_rows):
            store_scalar(scratch + self.rows_offset, i * self.stride + D, self.itemsize, 1)
            store_scalar(scratch + self.columns_offset, D * tile_rows + i, self.itemsize, 1)
        self.simd.load(
            &self.weights.view, Window(first_row, n_rows, 0, K), Buffer(NULL, 0),
            Buffer(scratch + self.weights_offset, tile_rows), PrefetchRange(NULL, 0)
        )
        if self.row_weights is not None:
            self.simd.load(
                &self.row_weights.view, Window(first_row, n_rows, 0, 1), Buffer(NULL, 0),
                Buffer(scratch + self.weight_vector_offset, tile_rows), PrefetchRange(NULL, 0)
            )
            self.simd.multiply(
                K, n_rows, scratch + self.weights_offset, tile_rows,
                scratch + self.weight_vector_offset, 0, scratch + self.scaled_weights_offset
            )

    cdef void add_tile(
        self, char *scratch, Index n_rows, char *grams, Index first, Index end
    ) noexcept nogil:
        """Add the loaded tile to the output rows [first, end) of `grams`."""
        cdef Index tile_rows = self.tile_rows, tile_column_bytes = tile_rows * self.itemsize
        cdef Index gram_index, band_start, end_row, k = 1, j = first // self.size
        cdef char *weights
        cdef MatmulArguments matmul_arguments
        matmul_arguments.a = scratch + self.left_operand_offset
        matmul_arguments.a_row_stride = tile_rows
        matmul_arguments.a_depth_stride = 1
        matmul_arguments.depth = n_rows
        matmul_arguments.b = scratch + self.rows_offset
        matmul_arguments.b_row_stride = self.stride
        matmul_arguments.c_row_stride = self.stride
        matmul_arguments.update = ADD
        matmul_arguments.prefetch_range = PrefetchRange(NULL, 0)
        while j >= k:  # This finds the pair (k, j) of the first matrix.
            j -= k
            k += 1
        for gram_index in range(first // self.size, (end - 1) // self.size + 1):
            if gram_index % 16 == 0 and self.poll_cancellation():
                return
            weights = (
                scratch
                + self.scaled_weights_offset
                + (k if self.use_column_pairs else gram_index) * tile_column_bytes
            )
            if self.use_column_pairs:
                self.simd.multiply(
                    1, n_rows, weights, 0, scratch + self.weights_offset + j * tile_column_bytes, 0,
                    scratch + self.weight_vector_offset
                )
                weights = scratch + self.weight_vector_offset
                j += 1
                if j == k:
                    k = k + 1
                    j = 0
            band_start = max(first - gram_index * self.size, 0)
            end_row = min(end - gram_index * self.size, self.size)
            while band_start < end_row:
                matmul_arguments.m = min(self.band_rows, end_row - band_start)
                matmul_arguments.n = band_start + matmul_arguments.m
                matmul_arguments.c = (
                    grams + (gram_index * self.size + band_start) * self.stride * self.itemsize
                )
                self.simd.multiply(
                    matmul_arguments.m, n_rows,
                    scratch + self.columns_offset + band_start * tile_column_bytes, tile_rows,
                    weights, 0, scratch + self.left_operand_offset
                )
                self.simd.matmul(&matmul_arguments)
                band_start += self.band_rows

    cdef void finish_partition(self, int partition) noexcept nogil:
        cdef Index n_matrices = self.n_groups * self.grams_per_group
        cdef Index n_blocks = (self.size - 1) // MIRROR_BLOCK_ROWS + 1
        cdef Index task = partition, gram_index, first_row
        # Later blocks have longer rows, so round-robin assignment balances the load.
        while task < n_blocks * n_matrices:
            gram_index = task % n_matrices
            first_row = task // n_matrices * MIRROR_BLOCK_ROWS
            if self.itemsize == 4:
                reduce_block(self, gram_index, first_row, <float *>self.get_gram(0, gram_index))
            else:
                reduce_block(self, gram_index, first_row, <double *>self.get_gram(0, gram_index))
            task += self.n_partitions


cdef void reduce_block(
    DenseGram job, Index gram_index, Index first_row, floating *gram
) noexcept nogil:
    """Sum the block of rows at `first_row` over all slices into `gram`, and mirror the block.

    `gram` is matrix `gram_index` of the first slice.
    """
    cdef floating *addend
    cdef Index slice_index, i
    for slice_index in range(1, job.n_slices):
        addend = <floating *>job.get_gram(slice_index, gram_index)
        for i in range(first_row, min(first_row + MIRROR_BLOCK_ROWS, job.size)):
            add_vector(gram + i * job.stride, addend + i * job.stride, i + 1)
    mirror_block(gram, first_row, job.size, job.stride)


cdef class ProductGram(DenseGram):
    """A job that shares the products x_i x_m among all the Gram matrices.

    Each entry is the dot product of a weight vector with one such product, so no work is spent on
    padding or on the upper triangles.
    """
    cdef Index products_offset, sums_offset, sums_stride

    cdef void run_partition(self, int partition) noexcept nogil:
        cdef char *scratch = self.get_scratch(partition)
        cdef Index first_row = get_partition_start(self.X.n_rows, partition, self.n_partitions)
        cdef Index n_rows
        cdef Index end_row = get_partition_start(self.X.n_rows, partition + 1, self.n_partitions)
        memset(scratch, 0, self.weights_offset)
        memset(
            scratch + self.sums_offset, 0, self.grams_per_group * self.sums_stride * self.itemsize
        )
        while first_row < end_row and not self.poll_cancellation():
            n_rows = min(self.tile_rows, end_row - first_row)
            self.load_tile(scratch, first_row, n_rows, 0, self.size)
            self.add_products(scratch, n_rows)
            first_row += n_rows

    cdef void add_products(self, char *scratch, Index n_rows) noexcept nogil:
        cdef Index tile_rows = self.tile_rows, tile_column_bytes = tile_rows * self.itemsize
        cdef Index band_start = 0, end, k
        cdef MatmulArguments matmul_arguments
        for k in range(1, self.weights.n_columns if self.use_column_pairs else 0):
            self.simd.multiply(
                k, n_rows, scratch + self.weights_offset, tile_rows,
                scratch + self.scaled_weights_offset + k * tile_column_bytes, 0,
                scratch
                + self.left_operand_offset
                + count_triangle_entries(k - 1) * tile_column_bytes
            )
        matmul_arguments.a = scratch + (
            self.left_operand_offset if self.use_column_pairs else self.scaled_weights_offset
        )
        matmul_arguments.m = self.grams_per_group
        matmul_arguments.a_row_stride = tile_rows
        matmul_arguments.a_depth_stride = 1
        matmul_arguments.depth = n_rows
        matmul_arguments.b = scratch + self.products_offset
        matmul_arguments.b_row_stride = tile_rows
        matmul_arguments.c_row_stride = self.sums_stride
        matmul_arguments.update = ADD
        matmul_arguments.prefetch_range = PrefetchRange(NULL, 0)
        while band_start < self.size:
            end = compute_column_products(
                self.simd, scratch + self.columns_offset, self.size, n_rows, tile_rows, band_start,
                scratch + self.products_offset
            )
            matmul_arguments.n = count_triangle_entries(end) - count_triangle_entries(band_start)
            matmul_arguments.c = (
                scratch + self.sums_offset + count_triangle_entries(band_start) * self.itemsize
            )
            self.simd.matmul_transposed(&matmul_arguments)
            band_start = end

    cdef void finish_partition(self, int partition) noexcept nogil:
        cdef Index gram_index
        for gram_index in range(
            get_partition_start(self.grams_per_group, partition, self.n_partitions),
            get_partition_start(self.grams_per_group, partition + 1, self.n_partitions)
        ):
            if self.itemsize == 4:
                unpack_gram(self, gram_index, <float *>self.get_gram(0, gram_index))
            else:
                unpack_gram(self, gram_index, <double *>self.get_gram(0, gram_index))


cdef void unpack_gram(ProductGram job, Index gram_index, floating *gram) noexcept nogil:
    """Sum the packed triangles of matrix `gram_index` over all partitions into `gram`."""
    cdef floating *sums
    cdef Index i
    cdef int partition
    memset(gram, 0, job.size * job.stride * sizeof(floating))
    for partition in range(job.n_partitions):
        sums = (
            <floating *>(job.get_scratch(partition) + job.sums_offset)
            + gram_index * job.sums_stride
        )
        for i in range(job.size):
            add_vector(gram + i * job.stride, sums + count_triangle_entries(i), i + 1)
    mirror_lower_triangle(gram, job.size, job.stride)


def compute_dense_gram(
    DenseView X, cnp.ndarray weights, row_weights, bint use_column_pairs, starts, int n_threads
):
    """Return the Gram matrices of each group of rows, with shape (n_matrices, D + 1, D + 1).

    Group g is the rows from starts[g] to starts[g + 1], and the result is ordered by group. If
    `starts` is None, all rows form one group.
    """
    cdef Index K = weights.shape[1], size = X.n_columns + 1
    cdef Index n_matrices = K * (K - 1) // 2 if use_column_pairs else K
    cdef bint use_shared_products = (
        starts is None
        and n_matrices >= MIN_SHARED_PRODUCT_MATRICES
        and size <= MAX_SHARED_PRODUCT_ORDER
        and X.n_rows >= 64
        and n_matrices * (
            count_triangle_entries(size) + 256
        ) * cnp.PyArray_ITEMSIZE(weights) <= MAX_SHARED_PRODUCT_SUM_BYTES
    )
    cdef DenseGram job = (
        ProductGram.__new__(ProductGram) if use_shared_products else DenseGram.__new__(DenseGram)
    )
    job.X = X
    job.weights = DenseView(weights)
    job.use_column_pairs = use_column_pairs
    job.row_weights = None if row_weights is None else DenseView(row_weights)
    cdef int64_t[2] all_rows = [0, X.n_rows]
    job.starts = &all_rows[0]
    job.n_groups = 1
    if starts is not None:
        job.starts, job.n_groups = (
            <int64_t *>get_typed_pointer(starts, cnp.NPY_INT64), len(starts) - 1
        )
    job.grams_per_group = n_matrices
    job.size = size
    cdef double cycles = X.n_rows * (job.grams_per_group * size / 32.0 + 1) * (size + 8)
    job.plan_partitions(
        weights.descr, n_threads, scale_cycles_for_dtype(cycles, weights.descr), n_threads
    )
    # A stride that is a large power of two would map a column to a single cache set.
    job.stride = round_up(size, job.lanes) + (job.lanes if size > 112 else 0)
    if job.stride % 128 == 0:
        job.stride += job.lanes
    job.band_rows = max(job.lanes, 8) if size < 200 else 48
    job.tile_rows = min(
        144 if size > 32 and not use_shared_products else 240, round_up(X.n_rows + 1, 16)
    )

    cdef Index partitions_per_group = (job.n_partitions - 1) // job.n_groups + 1
    cdef Index group_bytes = job.grams_per_group * size * job.stride * job.itemsize
    cdef Index max_slices = min(
        partitions_per_group * MAX_PRIVATE_SUM_BYTES // max(group_bytes, 1),
        X.n_rows // (2 * OUTPUT_COST_ROWS * job.n_groups),
    )
    job.n_slices = 1 if use_shared_products else max(1, min(partitions_per_group, max_slices))
    if job.n_slices > 2:
        job.n_slices = limit_partition_count(job.n_slices, job.n_groups * group_bytes)
    cdef Index tile_column_bytes = job.tile_rows * job.itemsize
    job.rows_offset = job.reserve_scratch(job.stride * tile_column_bytes)
    job.columns_offset = job.reserve_scratch(size * tile_column_bytes)
    job.weights_offset = job.reserve_scratch(K * tile_column_bytes)
    job.scaled_weights_offset = job.weights_offset if row_weights is None else job.reserve_scratch(
        K * tile_column_bytes
    )
    job.weight_vector_offset = job.reserve_scratch(tile_column_bytes)
    job.left_operand_offset = job.reserve_scratch(
        (n_matrices if use_shared_products else job.band_rows) * tile_column_bytes
    )
    if use_shared_products:
        product_job = <ProductGram>job
        product_job.products_offset = job.reserve_scratch(
            (MIN_PRODUCT_BATCH_SIZE + size) * tile_column_bytes
        )
        product_job.sums_stride = count_triangle_entries(size) + 4
        product_job.sums_offset = job.reserve_scratch(
            n_matrices * (count_triangle_entries(size) + 4) * job.itemsize
        )

    memory = allocate_vector(job.n_slices * job.n_groups * group_bytes + 64, cnp.NPY_UINT8)
    job.out = <char *>round_up(<Index>get_data_pointer(memory), 64)
    job.has_finish_phase = True
    job.run()
    # `finish_partition` has accumulated the totals in the first slice.
    cdef Index row_bytes = job.stride * job.itemsize
    cdef cnp.npy_intp[3] shape = [job.n_groups * job.grams_per_group, size, size]
    cdef cnp.npy_intp[3] strides = [size * row_bytes, row_bytes, job.itemsize]
    grams = cnp.PyArray_New(
        np.ndarray, 3, shape, cnp.PyArray_TYPE(weights), strides, job.out, 0,
        cnp.NPY_ARRAY_WRITEABLE, None
    )
    cnp.set_array_base(grams, memory)
    return grams


def compute_pair_totals(cnp.ndarray P, row_weights, int n_threads):
    """Return the 1 x 1 Gram matrices of the class pairs for an X with no columns.

    They are the entries below the diagonal of P' diag(row_weights) P.
    """
    cdef Index K = P.shape[1], itemsize = cnp.PyArray_ITEMSIZE(P), k
    ones = allocate_matrix(P.shape[0], 1, cnp.PyArray_TYPE(P))
    ones.fill(1)
    cdef cnp.ndarray products = compute_dense_gram(
        DenseView(P), ones, row_weights, False, None, n_threads
    )
    cdef cnp.npy_intp[3] shape = [K * (K - 1) // 2, 1, 1]
    cdef cnp.ndarray totals = cnp.PyArray_EMPTY(3, shape, cnp.PyArray_TYPE(P), False)
    for k in range(1, K):
        memcpy(
            totals.data + k * (k - 1) // 2 * itemsize, cnp.PyArray_GETPTR3(products, 0, k, 0),
            k * itemsize
        )
    return totals
