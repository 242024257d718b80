"""Selection of the largest entries in each row of a matrix."""
cimport numpy as cnp

from softlogit.kernels.runtime.allocation cimport get_double_pointer
from softlogit.kernels.runtime.parallel cimport Job, get_partition_start
from softlogit.kernels.runtime.primitives cimport Index

cnp.import_array()


cdef inline bint ranks_lower(double value, double index, double other_value,
                             double other_index) noexcept nogil:
    return (value < other_value) | ((value == other_value) & (index > other_index))


cdef inline void sift_down(double *values, double *indices, Index size, Index parent, double value,
                           double index) noexcept nogil:
    """Replace the entry `parent` of a heap of `size` entries, whose root has the lowest rank."""
    cdef Index child = 2 * parent + 1
    while child < size:
        if child + 1 < size:
            child += ranks_lower(
                values[child + 1], indices[child + 1], values[child], indices[child])
        if ranks_lower(value, index, values[child], indices[child]):
            break
        values[parent], indices[parent] = values[child], indices[child]
        parent, child = child, 2 * child + 1
    values[parent], indices[parent] = value, index


cdef void select_in_row(const double *scores, Index n_scores, Index k, double *values,
                        double *indices) noexcept nogil:
    """Write the `k` largest of `scores` and their indices, in descending order of rank."""
    cdef Index j
    cdef double value, index
    for j in range(k - 1, -1, -1):
        sift_down(values, indices, k, j, scores[j], j)
    cdef double threshold = values[0]
    for j in range(k, n_scores):
        if scores[j] > threshold:
            sift_down(values, indices, k, 0, scores[j], j)
            threshold = values[0]
    for j in range(k - 1, 0, -1):
        value, index = values[j], indices[j]
        values[j], indices[j] = values[0], indices[0]
        sift_down(values, indices, j, 0, value, index)


cdef class TopKJob(Job):
    """A job that runs `select_in_row` on each row of `scores`."""
    cdef const double *scores
    cdef double *table
    cdef Index n_rows, n_scores, k

    cdef void run_partition(self, int partition) noexcept nogil:
        cdef Index row
        cdef double *values
        for row in range(get_partition_start(self.n_rows, partition, self.n_partitions),
                         get_partition_start(self.n_rows, partition + 1, self.n_partitions)):
            values = self.table + 2 * self.k * row
            select_in_row(
                self.scores + row * self.n_scores, self.n_scores, self.k, values, values + self.k)


def select_top_k(cnp.ndarray scores, cnp.ndarray table, int n_threads):
    """Fill each row of `table` with the k largest `scores` of that row, and then their indices.

    Both are C-contiguous float64 matrices, and `table` has 2 k columns. The scores are written in
    descending order, and equal scores in ascending order of index.
    """
    cdef TopKJob job = TopKJob.__new__(TopKJob)
    job.n_rows, job.n_scores, job.k = scores.shape[0], scores.shape[1], table.shape[1] // 2
    if not (1 <= job.k <= job.n_scores and table.shape[0] == job.n_rows):
        raise ValueError(
            f"table must have {job.n_rows} rows and 2 k columns, for k in [1, {job.n_scores}]; got "
            f"shape ({table.shape[0]}, {table.shape[1]})."
        )
    job.scores, job.table = get_double_pointer(scores), get_double_pointer(table)
    cdef double cycles = job.n_rows * (2.0 * job.n_scores + 50 * job.k)
    job.plan_partitions(scores.descr, n_threads, cycles, job.n_rows)
    job.run()
