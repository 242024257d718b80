from softlogit.kernels.runtime.primitives cimport Index
from softlogit.solvers.proximal.subproblem cimport ProximalSubproblem


cdef class BatchedSubproblem(ProximalSubproblem):
    cdef Index n_batches, previous_batch, batch, partition_stride
    cdef int n_sweep_partitions
    cdef double min_decrease
    cdef int *slice_partitions
    cdef double *slice_dots
    cdef double *partition_memory
