"""Batches of weighted Gram matrices X' diag(w) X, for a sparse X and a column of ones."""
import numpy as np

from libc.string cimport memset

from softlogit.kernels.hessian.symmetry cimport mirror_lower_triangle
from softlogit.kernels.runtime.matrix_view cimport SparseView
from softlogit.kernels.runtime.parallel cimport Job, get_data_pointer, get_partition_start
from softlogit.kernels.runtime.primitives cimport CompressedMatrix, Index

# Accumulation by rows is faster than by columns only if the mean number of entries per row is small
# and the triangles of one thread fit in the last-level cache.
cdef Index MAX_MEAN_ROW_NNZ = 18, MAX_TRIANGLE_BYTES = 16 * 1024 * 1024
# The triangles of all threads may take MAX_TOTAL_TRIANGLE_BYTES, or MAX_BYTES_PER_THREAD each.
cdef Index MAX_TOTAL_TRIANGLE_BYTES = 64 * 1024 * 1024, MAX_BYTES_PER_THREAD = 1024 * 1024


cdef class SparseGram(Job):
    """A job that computes row i of each Gram matrix from the rows of X with an entry in column i.
    """
    cdef SparseView rows, columns
    cdef const double *weights
    cdef double *out
    cdef Index n_matrices, size

    cdef void run_partition(self, int partition) noexcept nogil:
        cdef double *sums = <double *>self.get_scratch(partition)
        cdef Index n_matrices = self.n_matrices, size = self.size, i = partition, index, j, m
        while i < size - 1 and not self.poll_cancellation():
            memset(sums, 0, size * n_matrices * 8)
            for index in range(self.columns.view.starts[i], self.columns.view.starts[i + 1]):
                self.add_row(
                    sums, i, self.columns.view.indices[index],
                    (<double *>self.columns.view.values)[index]
                )
            for m in range(n_matrices):
                for j in range(i + 1):
                    self.out[(m * size + i) * size + j] = sums[j * n_matrices + m]
                self.out[(m * size + size - 1) * size + i] = sums[(size - 1) * n_matrices + m]
            i += self.n_partitions

    cdef void add_row(self, double *sums, Index i, Index row, double x) noexcept nogil:
        cdef Index n_matrices = self.n_matrices, index, j, m
        cdef const double *weights = self.weights + row * n_matrices
        cdef double entry_product
        for index in range(self.rows.view.starts[row], self.rows.view.starts[row + 1]):
            j = self.rows.view.indices[index]
            if j <= i:
                entry_product = x * (<double *>self.rows.view.values)[index]
                for m in range(n_matrices):
                    sums[j * n_matrices + m] += entry_product * weights[m]
        for m in range(n_matrices):
            sums[(self.size - 1) * n_matrices + m] += x * weights[m]

    cdef void finish_partition(self, int partition) noexcept nogil:
        cdef Index m
        for m in range(
            get_partition_start(self.n_matrices, partition, self.n_partitions),
            get_partition_start(self.n_matrices, partition + 1, self.n_partitions)
        ):
            mirror_lower_triangle(self.out + m * self.size * self.size, self.size, self.size)


def compute_sparse_gram(SparseView rows, SparseView columns, weights, int n_threads):
    """Return one float64 Gram matrix for each column of `weights`.

    `rows` and `columns` are the CSR and CSC views of X.
    """
    cdef SparseGram job = SparseGram.__new__(SparseGram)
    get_data_pointer(rows.values, np.float64)
    get_data_pointer(columns.values, np.float64)
    job.rows = rows
    job.columns = columns
    job.weights = <double *>get_data_pointer(weights, np.float64)
    job.n_matrices = weights.shape[1]
    job.size = columns.outer_size + 1
    cycles = job.n_matrices * (rows.n_entries ** 2.0 / (rows.outer_size + 1) + job.size ** 2.0)
    job.plan_partitions(weights.dtype, n_threads, cycles, job.size)
    job.reserve_scratch(job.size * job.n_matrices * 8)
    out = np.empty((job.n_matrices, job.size, job.size))
    out[:, job.size - 1, job.size - 1] = weights.sum(axis=0)
    job.out = <double *>get_data_pointer(out)
    job.has_finish_phase = True
    job.run()
    return out


cdef class TallSparseGram(Job):
    """A job that reads X once by rows, accumulating private packed triangles in each partition."""
    cdef SparseView rows
    cdef const double *weights
    cdef double *out
    cdef Index n_matrices, size

    cdef void run_partition(self, int partition) noexcept nogil:
        cdef double *sums = <double *>self.get_scratch(partition)
        cdef Index row, end_row = self.rows.find_partition_start(partition + 1, self.n_partitions)
        memset(sums, 0, get_packed_index(self.size, 0) * self.n_matrices * 8)
        for row in range(self.rows.find_partition_start(partition, self.n_partitions), end_row):
            if row % 256 == 0 and self.poll_cancellation():
                return
            if self.n_matrices == 1:
                add_outer_product(&self.rows.view, row, self.weights + row, 1, self.size, sums)
            else:
                add_outer_product(
                    &self.rows.view, row, self.weights + row * self.n_matrices, self.n_matrices,
                    self.size, sums
                )

    cdef void finish_partition(self, int partition) noexcept nogil:
        cdef Index n_matrices = self.n_matrices, size = self.size, i = partition, j, m
        cdef const double *sums
        cdef double *gram_row
        cdef int source_partition
        while i < size:
            for m in range(n_matrices):
                gram_row = self.out + (m * size + i) * size
                memset(gram_row, 0, (i + 1) * 8)
                for source_partition in range(self.n_partitions):
                    sums = (
                        <double *>self.get_scratch(source_partition)
                        + get_packed_index(i, 0) * n_matrices
                        + m
                    )
                    for j in range(i + 1):
                        gram_row[j] += sums[j * n_matrices]
            i += self.n_partitions


cdef inline Index get_packed_index(Index i, Index j) noexcept nogil:
    """Return the index of entry (i, j) or (j, i) in a packed lower triangle."""
    return (max(i, j) * (max(i, j) + 1) >> 1) + min(i, j)


cdef inline void add_outer_product(
    const CompressedMatrix *X, Index row, const double *weights, Index n_matrices, Index size,
    double *sums
) noexcept nogil:
    cdef const double *values = <double *>X.values
    cdef Index row_start = X.starts[row], index, other_index, i, m
    cdef double *entry
    cdef double x, entry_product
    for index in range(row_start, X.starts[row + 1]):
        i = X.indices[index]
        x = values[index]
        for other_index in range(row_start, index + 1):
            entry = sums + get_packed_index(i, X.indices[other_index]) * n_matrices
            entry_product = x * values[other_index]
            for m in range(n_matrices):
                entry[m] += entry_product * weights[m]
        entry = sums + get_packed_index(size - 1, i) * n_matrices
        for m in range(n_matrices):
            entry[m] += x * weights[m]


def compute_tall_sparse_gram(SparseView rows, Index n_columns, weights, int n_threads):
    """Return the result of `compute_sparse_gram` without a CSC copy of X.

    Return None if the mean entry count per row exceeds MAX_MEAN_ROW_NNZ, if the packed triangles
    of `n_threads` threads are too large, or if there are too few products to amortize them.
    """
    cdef Index n_matrices = weights.shape[1], size = n_columns + 1
    cdef Index n_sums = get_packed_index(size, 0) * n_matrices, m
    cdef double n_products = n_matrices * rows.n_entries ** 2.0 / (2 * rows.outer_size + 1)
    if (
        rows.n_entries > MAX_MEAN_ROW_NNZ * rows.outer_size
        or 8 * n_sums > MAX_TRIANGLE_BYTES
        or 8 * n_sums > max(MAX_TOTAL_TRIANGLE_BYTES // n_threads, MAX_BYTES_PER_THREAD)
        or n_products < 2 * n_threads * n_sums
    ):
        return None
    cdef TallSparseGram job = TallSparseGram.__new__(TallSparseGram)
    get_data_pointer(rows.values, np.float64)
    job.rows = rows
    job.n_matrices = n_matrices
    job.size = size
    job.weights = <double *>get_data_pointer(weights, np.float64)
    job.plan_partitions(weights.dtype, n_threads, 3 * n_products, rows.outer_size)
    job.reserve_scratch(8 * n_sums)
    out = np.empty((n_matrices, size, size))
    job.out = <double *>get_data_pointer(out)
    job.has_finish_phase = True
    job.run()
    for m in range(n_matrices):
        mirror_lower_triangle(job.out + m * size * size, size, size)
    out[:, size - 1, size - 1] = weights.sum(axis=0)
    return out
