"""Explicit inverses of a batch of Cholesky factors, and parallel products with them.

A triangular solve is sequential, and reads the factor L twice. With G = inv(L), the product
inv(L L') r is the sum of (g'r) g over the rows g of G. That reads G once, and any number of threads
can share its rows. The result is positive semidefinite whatever the rounding error of G.

A matrix from `factorize_batch` has L' in its upper triangle. G is stored below the diagonal.
"""
cimport numpy as cnp
from cython cimport floating
from libc.math cimport cbrt, sqrt
from libc.string cimport memcpy, memset
from scipy.linalg.cython_blas cimport blas_int, dgemv, dtrsm, sgemv, strsm

from softlogit.kernels.runtime.allocation cimport allocate_matrix
from softlogit.kernels.runtime.parallel cimport Job, get_data_pointer, get_partition_start
from softlogit.kernels.runtime.primitives cimport Index

cnp.import_array()

# The number of rows of G that one call to BLAS computes.
cdef Index BLOCK_ROWS = 96
# The number of rows of G in one block of a product. The block is read twice, and stays in the cache
# between the two reads.
cdef enum:
    PRODUCT_ROWS = 8
# The fixed cost of a row in a product, as a number of its entries.
cdef double ROW_COST_ENTRIES = 100


cdef class FactorRowsJob(Job):
    """A job that splits the rows of a batch of matrices into contiguous ranges of equal cost."""
    cdef char *matrices
    cdef Index n_matrices, matrix_stride_bytes, size
    cdef blas_int stride

    cdef int set_matrices(self, cnp.ndarray matrices, int n_threads, double cycles) except -1:
        self.matrices = matrices.data
        self.n_matrices = matrices.shape[0]
        self.size = matrices.shape[1]
        self.matrix_stride_bytes = matrices.strides[0]
        self.plan_partitions(matrices.descr, n_threads, self.n_matrices * cycles, n_threads)
        self.stride = max(self.size, matrices.strides[1] // self.itemsize)
        return 0

    cdef double count_rows(self, double fraction) noexcept nogil:
        """Return the number of leading rows that have `fraction` of the cost of a matrix."""

    cdef void process_rows(self, int partition, Index matrix, Index first_row,
                           Index end_row) noexcept nogil:
        pass

    cdef Index get_first_row(self, Index matrix, int partition) noexcept nogil:
        """Return the number of rows of `matrix` in the partitions before `partition`."""
        cdef Index numerator = self.n_matrices * partition - matrix * self.n_partitions
        if not 0 < numerator < self.n_partitions:
            return 0 if numerator <= 0 else self.size
        return <Index>self.count_rows(<double>numerator / self.n_partitions)

    cdef void run_partition(self, int partition) noexcept nogil:
        cdef Index matrix = get_partition_start(self.n_matrices, partition, self.n_partitions)
        while matrix * self.n_partitions < self.n_matrices * (partition + 1):
            self.process_rows(
                partition, matrix, self.get_first_row(matrix, partition),
                self.get_first_row(matrix, partition + 1),
            )
            matrix += 1


cdef class InvertJob(FactorRowsJob):
    """A job that computes row i of G by solving L' g = e_i."""

    cdef double count_rows(self, double fraction) noexcept nogil:
        return self.size * cbrt(fraction)

    cdef void process_rows(self, int partition, Index matrix, Index first_row,
                           Index end_row) noexcept nogil:
        cdef char *factor = self.matrices + matrix * self.matrix_stride_bytes
        cdef char *scratch = self.get_scratch(partition)
        cdef blas_int n_rows
        while first_row < end_row and not self.poll_cancellation():
            n_rows = min(BLOCK_ROWS, end_row - first_row)
            if self.itemsize == 4:
                invert_rows(<float *>factor, self.stride, first_row, n_rows, <float *>scratch)
            else:
                invert_rows(<double *>factor, self.stride, first_row, n_rows, <double *>scratch)
            first_row += n_rows


cdef void invert_rows(floating *factor, blas_int stride, Index first_row, blas_int n_rows,
                      floating *buffer) noexcept nogil:
    cdef blas_int length = first_row + n_rows
    cdef floating one = 1
    cdef Index i
    memset(buffer, 0, <Index>n_rows * length * sizeof(floating))
    for i in range(n_rows):
        buffer[i * length + first_row + i] = 1
    if floating is float:
        strsm("L", "L", "T", "N", &length, &n_rows, &one, factor, &stride, buffer, &length)
    else:
        dtrsm("L", "L", "T", "N", &length, &n_rows, &one, factor, &stride, buffer, &length)
    for i in range(n_rows):
        memcpy(
            factor + (first_row + i) * stride, buffer + i * length,
            (first_row + i) * sizeof(floating),
        )


cdef class InverseProductJob(FactorRowsJob):
    """A job that multiplies each of `vectors` by G'G, or by G' if `is_square_root` is set.

    Row `matrix + partition` of `partial_sums` holds the contribution of `partition` to the product
    for `matrix`.
    """
    cdef char *vectors
    cdef char *partial_sums
    cdef bint is_square_root

    cdef double count_rows(self, double fraction) noexcept nogil:
        cdef double cost = fraction * self.size * (self.size + 2 * ROW_COST_ENTRIES)
        return sqrt(ROW_COST_ENTRIES * ROW_COST_ENTRIES + cost) - ROW_COST_ENTRIES

    cdef void process_rows(self, int partition, Index matrix, Index first_row,
                           Index end_row) noexcept nogil:
        cdef char *factor = self.matrices + matrix * self.matrix_stride_bytes
        cdef char *vector = self.vectors + matrix * self.size * self.itemsize
        cdef char *out = self.partial_sums + (matrix + partition) * self.size * self.itemsize
        memset(out, 0, self.size * self.itemsize)
        if self.poll_cancellation():
            return
        if self.itemsize == 4:
            add_rows(self, <float *>factor, first_row, end_row, <float *>vector, <float *>out)
        else:
            add_rows(self, <double *>factor, first_row, end_row, <double *>vector, <double *>out)

    cdef void finish_partition(self, int partition) noexcept nogil:
        cdef Index matrix
        for matrix in range(get_partition_start(self.n_matrices, partition, self.n_partitions),
                            get_partition_start(self.n_matrices, partition + 1, self.n_partitions)):
            if self.itemsize == 4:
                reduce_sums(self, matrix, <float *>self.vectors + matrix * self.size)
            else:
                reduce_sums(self, matrix, <double *>self.vectors + matrix * self.size)


cdef void add_rows(InverseProductJob job, floating *factor, Index first_row, Index end_row,
                   floating *vector, floating *out) noexcept nogil:
    cdef blas_int increment = 1, start = first_row, n_rows
    cdef floating coefficients[PRODUCT_ROWS]
    cdef floating one = 1, total
    cdef floating *block
    cdef floating *row
    cdef Index i, j
    if floating is float:
        gemv = sgemv
    else:
        gemv = dgemv
    # BLAS multiplies the first `start` columns of each block, and loops handle its triangle.
    while start < end_row:
        n_rows = min(<Index>PRODUCT_ROWS, end_row - start)
        block = factor + <Index>start * job.stride
        memset(coefficients, 0, sizeof(coefficients))
        if not job.is_square_root:
            gemv("T", &start, &n_rows, &one, block, &job.stride, vector, &increment, &one,
                 coefficients, &increment)
        for i in range(start, start + n_rows):
            row = factor + i * job.stride
            total = vector[i]
            if not job.is_square_root:
                total = total / row[i] + coefficients[i - start]
                for j in range(start, i):
                    total += row[j] * vector[j]
            coefficients[i - start] = total
            for j in range(start, i):
                out[j] += total * row[j]
            out[i] += total / row[i]
        gemv("N", &start, &n_rows, &one, block, &job.stride, coefficients, &increment, &one, out,
             &increment)
        start += n_rows


cdef void reduce_sums(InverseProductJob job, Index matrix, floating *out) noexcept nogil:
    cdef Index partition = get_partition_start(job.n_partitions, matrix, job.n_matrices), i
    cdef const floating *addend
    memset(out, 0, job.size * sizeof(floating))
    while partition * job.n_matrices < job.n_partitions * (matrix + 1):
        addend = <floating *>job.partial_sums + (matrix + partition) * job.size
        for i in range(job.size):
            out[i] += addend[i]
        partition += 1


def invert_factors(cnp.ndarray factors, int n_threads):
    """Store G below the diagonal of each of `factors`, which `factorize_batch` has computed."""
    cdef InvertJob job = InvertJob.__new__(InvertJob)
    job.set_matrices(factors, n_threads, factors.shape[1] ** 3.0 / 32)
    job.reserve_scratch(min(BLOCK_ROWS, job.size) * job.size * job.itemsize)
    job.run()


def multiply_by_inverses(cnp.ndarray factors, vectors, int n_threads, *, bint is_square_root=False):
    """Overwrite vectors[i] with inv(L L') vectors[i], after `invert_factors(factors)`.

    With `is_square_root`, the result is inv(L') vectors[i].
    """
    cdef InverseProductJob job = InverseProductJob.__new__(InverseProductJob)
    job.set_matrices(factors, n_threads, factors.shape[1] * (factors.shape[1] / 8.0 + 50))
    partial_sums = allocate_matrix(
        job.n_matrices + job.n_partitions, job.size, cnp.PyArray_TYPE(factors)
    )
    job.partial_sums = <char *>get_data_pointer(partial_sums)
    job.vectors = <char *>get_data_pointer(vectors, factors.descr)
    job.is_square_root = is_square_root
    job.has_finish_phase = True
    job.run()
