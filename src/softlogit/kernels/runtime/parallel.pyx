"""The selection of the instruction set, and `Job`, which starts all OpenMP threads."""
import os
from concurrent.futures import CancelledError
from contextvars import ContextVar

import numpy as np

cimport numpy as cnp
from cpython.contextvars cimport get_value
from cpython.exc cimport PyErr_CheckSignals
from cython.parallel cimport parallel
from libc.math cimport INFINITY
from libc.stdlib cimport getenv

from softlogit.kernels.runtime.allocation cimport allocate_vector
from softlogit.kernels.runtime.primitives cimport (
    softlogit_get_integer_primitives,
    softlogit_get_primitives,
)


cdef extern from "platform.h" nogil:
    const int OPENMP_VERSION
    int omp_get_max_threads()
    int omp_get_num_procs()
    int omp_get_num_threads()
    int omp_get_thread_num()
    bint omp_get_dynamic()
    void omp_set_dynamic(bint is_enabled)
    void pause_openmp_threads()
    void wait_at_barrier()
    double get_monotonic_seconds(bint is_coarse)
    unsigned flush_denormals()
    void restore_denormals(unsigned saved_state)

cnp.import_array()

HAS_OPENMP = OPENMP_VERSION > 0
# These are in increasing order of vector width.
SUPPORTED_INSTRUCTION_SETS = tuple(
    name for name in ("baseline", "avx2", "avx512")
    if softlogit_get_primitives(name.encode()) != NULL
)
INSTRUCTION_SET = (
    os.environ.get("SOFTLOGIT_SIMD")
    or max(SUPPORTED_INSTRUCTION_SETS, key=SUPPORTED_INSTRUCTION_SETS.index)
)
if INSTRUCTION_SET not in SUPPORTED_INSTRUCTION_SETS:
    raise ImportError(
        "SOFTLOGIT_SIMD must be one of the instruction sets that this CPU supports, "
        f"{SUPPORTED_INSTRUCTION_SETS}; got SOFTLOGIT_SIMD={INSTRUCTION_SET}."
    )

cdef const Primitives *float_tables = softlogit_get_primitives(INSTRUCTION_SET.encode())
cdef const IntegerPrimitives *integer_table = (
    softlogit_get_integer_primitives(INSTRUCTION_SET.encode())
)
HAS_INT16_KERNELS = integer_table != NULL

# The minimum cost of a parallel job. A smaller job saves less time than waking the threads takes.
cdef double MIN_PARALLEL_CYCLES = 60000
# The minimum cost of a partition. It can be small, because a parallel job wakes the whole team.
cdef double MIN_CYCLES_PER_PARTITION = 10000
# The minimum cost of a job that releases the GIL. A shorter job takes less time than the release.
cdef double MIN_CYCLES_TO_RELEASE_GIL = 3000
# The interval between two checks for signals such as Ctrl-C.
cdef double POLL_INTERVAL_SECONDS = 0.1
# The fraction of the memory limit that the scratch memory of all partitions of a job may take.
cdef double MAX_SCRATCH_FRACTION = 0.125
# The maximum total scratch size that is allocated without a check against the memory limit.
cdef double MAX_UNCHECKED_SCRATCH_BYTES = 2**20

cdef enum:
    CACHE_LINE_BYTES = 64
    PAGE_BYTES = 4096

# Only the main thread receives signals. A job in another thread stops when this event is set.
cancellation_event = ContextVar("cancellation", default=None)


cdef const IntegerPrimitives *get_integer_primitives() noexcept:
    return integer_table


def get_openmp_thread_counts():
    """Return OpenMP's maximum thread count, and the number of CPUs in the affinity mask.

    OMP_NUM_THREADS and threadpoolctl set the former.
    """
    return omp_get_max_threads(), omp_get_num_procs()


def get_environment_variable(bytes name):
    """Return the value of `name`, or "" if it is unset. `os.environ` is slow for unset names."""
    cdef const char *value = getenv(name)
    return value.decode(errors="replace") if value else ""


def release_openmp_threads():
    pause_openmp_threads()


cpdef int limit_partition_count(int n_partitions, double scratch_bytes) except -1:
    """Return `n_partitions`, reduced if necessary so that the scratch memory fits its limit.

    Each partition needs `scratch_bytes`. The limit is MAX_SCRATCH_FRACTION of the memory limit.
    """
    if n_partitions == 1 or n_partitions * scratch_bytes <= MAX_UNCHECKED_SCRATCH_BYTES:
        return n_partitions
    # The import is local because `resources` imports this module.
    from softlogit.kernels.runtime.resources import get_memory_limit
    cdef double max_bytes = MAX_SCRATCH_FRACTION * get_memory_limit()
    if n_partitions * scratch_bytes <= max_bytes:
        return n_partitions
    return max(1, <int>(max_bytes / scratch_bytes))


cpdef int raise_if_interrupted() except -1:
    """Run pending signal handlers, and raise CancelledError if `cancellation_event` is set."""
    PyErr_CheckSignals()
    if (event := get_value(cancellation_event)) is not None and event.is_set():
        raise CancelledError
    return 0


# The accumulated delay above which `ThreadThrottle` halves the thread team.
cdef double MAX_DELAY_SECONDS = 0.003
# The maximum time saved by earlier jobs that is subtracted from later delays.
cdef double MAX_CREDIT_SECONDS = 0.01
# The bounds on the time until the full thread team is tried again.
cdef double MIN_BACKOFF_SECONDS = 0.03
cdef double MAX_BACKOFF_SECONDS = 1


cdef class ThreadThrottle:
    """A throttle that halves the thread team under CPU contention, with exponential backoff.

    A team waits for its slowest thread, so half as many threads are often faster on busy cores.
    """

    cdef int n_cpus, throttled_team_size
    cdef double total_delay, backoff_seconds, backoff_end_time

    cdef int get_team_size(self, int requested_threads, double current_time) noexcept:
        cdef bint is_throttled = current_time < self.backoff_end_time
        return min(requested_threads, self.throttled_team_size if is_throttled else self.n_cpus)

    cdef void record_delay(self, int team_size, double delay, double current_time) noexcept:
        """Record that a job took `delay` seconds longer than half of `team_size` threads would."""
        self.total_delay = max(self.total_delay + delay, -MAX_CREDIT_SECONDS)
        if self.total_delay > MAX_DELAY_SECONDS:
            if current_time < self.backoff_end_time + self.backoff_seconds:
                self.backoff_seconds *= 4
            else:
                self.backoff_seconds = MIN_BACKOFF_SECONDS
            self.backoff_seconds = min(
                max(self.backoff_seconds, 8 * self.total_delay), MAX_BACKOFF_SECONDS
            )
            self.backoff_end_time = current_time + self.backoff_seconds
            self.throttled_team_size = (team_size + 1) // 2
            self.total_delay = 0


cdef ThreadThrottle throttle = ThreadThrottle()
throttle.n_cpus = omp_get_num_procs()


cdef void *get_data_pointer(array, dtype=None) except? NULL:
    """Return the data pointer of a C-contiguous `array` of `dtype`, or NULL if `array` is None."""
    if array is None:
        return NULL
    if not cnp.PyArray_IS_C_CONTIGUOUS(<cnp.ndarray?>array):
        raise TypeError(
            f"array must be C-contiguous; got shape {array.shape} and strides {array.strides}."
        )
    actual_dtype = (<cnp.ndarray>array).descr
    if not (dtype is None or dtype is actual_dtype or actual_dtype == dtype):
        raise TypeError(f"array must have dtype {np.dtype(dtype)}; got {array.dtype}.")
    return cnp.PyArray_DATA(array)


cdef void poll_signals(Job job) noexcept with gil:
    """Cancel `job` if it was interrupted, and store the exception for `job.run` to raise."""
    try:
        raise_if_interrupted()
    except BaseException as error:
        job.cancellation_error = error
        job.is_cancelled = True
    job.next_poll_time = get_monotonic_seconds(True) + POLL_INTERVAL_SECONDS


cdef void run_serially(Job job) noexcept nogil:
    cdef unsigned saved_state = flush_denormals()
    job.run_partition(0)
    if job.has_finish_phase and not job.is_cancelled:
        job.finish_partition(0)
    restore_denormals(saved_state)


cdef void run_in_team(Job job) noexcept nogil:
    """Run the calling thread's contiguous range of the partitions of `job`.

    Cython's `prange` would add two barriers to each phase.
    """
    cdef int team_size = omp_get_num_threads(), thread_index = omp_get_thread_num(), partition
    cdef int min_count = job.n_partitions // team_size, remainder = job.n_partitions % team_size
    cdef int first = thread_index * min_count + min(thread_index, remainder)
    cdef int end = first + min_count + (thread_index < remainder)
    for partition in range(first, end):
        job.run_phase(partition, False)
    if job.has_finish_phase:
        wait_at_barrier()
        for partition in range(first, end):
            job.run_phase(partition, True)


cdef class Job:
    """A parallel computation whose partitions each have their own scratch memory.

    `run` calls `run_partition` for every partition. If `has_finish_phase` is set, it then calls
    `finish_partition` for every partition, after a barrier.

    The partitions depend only on the problem size, the requested thread count and the memory
    limit, so results are reproducible. `run` may lower `n_partitions` if the job has scratch
    memory. A job can be run repeatedly, and reuses its scratch memory.
    """

    cdef int plan_partitions(self, dtype, int n_threads, double cycles,
                             Index max_partitions) except -1:
        """Select the primitives for `dtype`, and the partition count for the estimated `cycles`.

        `cycles` is 0 if the cost is unknown.
        """
        self.simd = float_tables + (1 if (<cnp.dtype?>dtype).itemsize == 8 else 0)
        self.itemsize = self.simd.itemsize
        self.lanes = self.simd.lanes
        self.n_threads = n_threads
        self.keeps_gil = 0 < cycles < MIN_CYCLES_TO_RELEASE_GIL
        if cycles < MIN_PARALLEL_CYCLES:
            max_partitions = 1
        self.n_partitions = <int>max(
            1.0, min(cycles / MIN_CYCLES_PER_PARTITION, <double>max_partitions, n_threads)
        )
        return 0

    cdef int plan_coefficient_partitions(self, coefficients, int n_threads) except -1:
        """Plan the partitions of a job over the array `coefficients`.

        All such jobs use the same partitions, so each range stays in the cache of one core.
        """
        cdef cnp.ndarray array = coefficients
        return self.plan_partitions(
            array.descr, n_threads, 5.0 * cnp.PyArray_SIZE(array), n_threads
        )

    cdef Index reserve_scratch(self, Index n_bytes) noexcept:
        """Reserve `n_bytes` in the scratch memory of each partition, and return their offset."""
        cdef Index offset = self.scratch_bytes
        self.scratch_bytes += round_up(n_bytes, CACHE_LINE_BYTES)
        return offset

    cdef char *get_scratch(self, int partition) noexcept nogil:
        return self.scratch_memory + partition * self.scratch_bytes

    cdef void run_partition(self, int partition) noexcept nogil:
        pass

    cdef void finish_partition(self, int partition) noexcept nogil:
        pass

    cdef bint poll_cancellation(self) noexcept nogil:
        """Return True if the job is cancelled, so `run` will raise. Long loops must call this."""
        if self.next_poll_time == INFINITY:
            return False
        if (get_monotonic_seconds(True) > self.next_poll_time and omp_get_thread_num() == 0
                and not self.is_cancelled):
            poll_signals(self)
        return self.is_cancelled

    cdef void run_phase(self, int partition, bint is_finish_phase) noexcept nogil:
        """Run one phase of `partition`, and time it if this is the primary thread of a team."""
        cdef bint is_primary_thread = self.team_size > 1 and omp_get_thread_num() == 0
        cdef double start_time = get_monotonic_seconds(False) if is_primary_thread else 0
        cdef unsigned saved_state = flush_denormals()
        if not is_finish_phase:
            self.run_partition(partition)
        elif not self.is_cancelled:
            self.finish_partition(partition)
        restore_denormals(saved_state)
        if is_primary_thread:
            self.primary_thread_seconds += get_monotonic_seconds(False) - start_time

    cdef int run(self) except -1:
        cdef double start_time, end_time = 0
        cdef bint was_dynamic
        raise_if_interrupted()
        self.n_partitions = limit_partition_count(self.n_partitions, self.scratch_bytes)
        # Partitions are page-aligned, so that one thread does not prefetch another's cache lines.
        cdef Index alignment = PAGE_BYTES if self.n_partitions > 1 else CACHE_LINE_BYTES
        self.scratch_bytes = round_up(self.scratch_bytes, alignment)
        cdef Index n_bytes = self.n_partitions * self.scratch_bytes + alignment
        if self.scratch_bytes:
            if self.scratch_owner is None or cnp.PyArray_SIZE(self.scratch_owner) < n_bytes:
                self.scratch_owner = allocate_vector(n_bytes, cnp.NPY_UINT8)
            self.scratch_memory = <char *>round_up(
                <Index>cnp.PyArray_DATA(self.scratch_owner), alignment
            )
        if self.keeps_gil and self.n_partitions == 1:
            self.team_size = 1
            self.next_poll_time = INFINITY
            run_serially(self)
            return 0
        start_time = get_monotonic_seconds(self.n_partitions == 1)
        self.primary_thread_seconds = 0
        self.next_poll_time = start_time + POLL_INTERVAL_SECONDS
        # The team is not limited to `n_partitions`, because libgomp terminates the threads that a
        # smaller team does not use.
        self.team_size = (
            throttle.get_team_size(self.n_threads, start_time) if self.n_partitions > 1 else 1
        )
        with nogil:
            if self.n_partitions == 1:  # A parallel region has overhead even with one thread.
                run_serially(self)
            else:
                # With dynamic teams, which other libraries may enable, libgomp reduces the team by
                # the load average. The setting belongs to the calling thread.
                was_dynamic = omp_get_dynamic()
                omp_set_dynamic(False)
                with parallel(num_threads=self.team_size):
                    run_in_team(self)
                omp_set_dynamic(was_dynamic)
                end_time = get_monotonic_seconds(False)
        if self.is_cancelled:
            raise self.cancellation_error
        if self.team_size > 1:
            # Half as many threads would take twice the primary thread's computation time.
            throttle.record_delay(
                self.team_size, end_time - start_time - 2 * self.primary_thread_seconds, end_time
            )
        return 0
