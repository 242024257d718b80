from libc.stdint cimport int64_t

from softlogit.kernels.runtime.parallel cimport Job
from softlogit.kernels.runtime.primitives cimport Index

cdef enum:
    N_RANGE_SUMS = 5

cdef struct Reduction:
    double sums[N_RANGE_SUMS]
    double maximum

# A loop body processes the indices [first, last), and accumulates into the zeroed `out`.
ctypedef void (*LoopBody)(void *context, Index first, Index last, Reduction *out) noexcept nogil


cdef class RangeLoop(Job):
    cdef LoopBody body
    cdef void *context
    cdef Index count

    cdef Reduction reduce(self, LoopBody body, void *context, Index count, double cycles) except *


cdef Index find_balanced_start(const int64_t *cumulative_costs, Index first, Index last,
                               Index partition, Index n_partitions) noexcept nogil
cdef int assign_partitions(const double *costs, Index n_items, int n_partitions,
                           int *assignments) except -1
