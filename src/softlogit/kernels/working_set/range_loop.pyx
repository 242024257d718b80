"""Parallel loops over the coefficients or features of a lasso, and their load balancing."""
import numpy as np

cimport numpy as cnp
from libc.string cimport memset

from softlogit.kernels.runtime.allocation cimport allocate_vector, allocate_zero_vector
from softlogit.kernels.runtime.parallel cimport get_partition_start

cnp.import_array()

cdef object FLOAT64_DTYPE = np.dtype(np.float64)
# The minimum cost of a loop that runs as a job. A cheaper loop would have one partition, so its
# body is called directly.
cdef double MIN_JOB_CYCLES = 60000


cdef class RangeLoop(Job):
    """A parallel loop over contiguous ranges of indices, with a reduction in a fixed order."""

    def __cinit__(self, int n_threads):
        self.n_threads = n_threads
        self.reserve_scratch(sizeof(Reduction))

    cdef Reduction reduce(self, LoopBody body, void *context, Index count, double cycles) except *:
        """Run `body` on ranges that cover [0, `count`), at an estimated total cost of `cycles`."""
        cdef Reduction total
        cdef const Reduction *partial
        cdef int partition, i
        memset(&total, 0, sizeof(Reduction))
        if cycles < MIN_JOB_CYCLES:
            body(context, 0, count, &total)
            return total
        self.body = body
        self.context = context
        self.count = count
        self.plan_partitions(FLOAT64_DTYPE, self.n_threads, cycles, count)
        self.run()
        for partition in range(self.n_partitions):
            partial = <Reduction *>self.get_scratch(partition)
            for i in range(N_RANGE_SUMS):
                total.sums[i] += partial.sums[i]
            total.maximum = max(total.maximum, partial.maximum)
        return total

    cdef void run_partition(self, int partition) noexcept nogil:
        cdef Reduction *out = <Reduction *>self.get_scratch(partition)
        memset(out, 0, sizeof(Reduction))
        self.body(self.context, get_partition_start(self.count, partition, self.n_partitions),
                  get_partition_start(self.count, partition + 1, self.n_partitions), out)


cdef Index find_balanced_start(const int64_t *cumulative_costs, Index first, Index last,
                               Index partition, Index n_partitions) noexcept nogil:
    """Return the first index of `partition` when [first, last) is split into ranges of equal cost.

    `cumulative_costs` is strictly increasing, or NULL if all indices have the same cost.
    """
    if not cumulative_costs or partition == 0 or partition == n_partitions:
        return first + get_partition_start(last - first, partition, n_partitions)
    cdef int64_t target = cumulative_costs[first] + get_partition_start(
        cumulative_costs[last] - cumulative_costs[first], partition, n_partitions)
    cdef Index middle
    while first < last:
        middle = (first + last) // 2
        if cumulative_costs[middle] < target:
            first = middle + 1
        else:
            last = middle
    return first


cdef int assign_partitions(const double *costs, Index n_items, int n_partitions,
                           int *assignments) except -1:
    """Assign each item, in decreasing order of `costs`, to the partition with the least load."""
    cdef Index i
    cdef int partition, best_partition
    if n_partitions == 1:
        memset(assignments, 0, n_items * sizeof(int))
        return 0
    cdef cnp.ndarray cost_array = allocate_vector(n_items, cnp.NPY_DOUBLE)
    cdef cnp.ndarray load_array = allocate_zero_vector(n_partitions, cnp.NPY_DOUBLE)
    cdef double *loads = <double *>cnp.PyArray_DATA(load_array)
    for i in range(n_items):
        (<double *>cnp.PyArray_DATA(cost_array))[i] = -costs[i]
    cdef cnp.ndarray order_array = cnp.PyArray_ArgSort(cost_array, 0, cnp.NPY_MERGESORT)
    cdef const Index *order = <Index *>cnp.PyArray_DATA(order_array)
    for i in range(n_items):
        best_partition = 0
        for partition in range(1, n_partitions):
            if loads[partition] < loads[best_partition]:
                best_partition = partition
        assignments[order[i]] = best_partition
        loads[best_partition] += costs[order[i]]
    return 0
