from softlogit.kernels.runtime.primitives cimport Index, IntegerPrimitives, Primitives


cdef class Job:
    cdef const Primitives *simd
    cdef Index itemsize, lanes
    cdef int n_threads, n_partitions
    cdef bint has_finish_phase, keeps_gil
    cdef Index scratch_bytes
    cdef char *scratch_memory
    cdef object scratch_owner, cancellation_error
    cdef int team_size
    cdef bint is_cancelled
    cdef double next_poll_time, primary_thread_seconds

    cdef int plan_partitions(self, dtype, int n_threads, double cycles,
                             Index max_partitions) except -1
    cdef int plan_coefficient_partitions(self, coefficients, int n_threads) except -1
    cdef Index reserve_scratch(self, Index n_bytes) noexcept
    cdef char *get_scratch(self, int partition) noexcept nogil
    cdef void run_partition(self, int partition) noexcept nogil
    cdef void finish_partition(self, int partition) noexcept nogil
    cdef bint poll_cancellation(self) noexcept nogil
    cdef void run_phase(self, int partition, bint is_finish_phase) noexcept nogil
    cdef int run(self) except -1


cdef void *get_data_pointer(array, dtype=*) except? NULL
cdef const IntegerPrimitives *get_integer_primitives() noexcept


cdef inline Index round_up(Index count, Index multiple) noexcept nogil:
    return (count + multiple - 1) // multiple * multiple


cdef inline Index get_partition_start(Index count, Index partition,
                                      Index n_partitions) noexcept nogil:
    """Return the first index of `partition` when `count` items are split into `n_partitions`."""
    return count * partition // n_partitions
