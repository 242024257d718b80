from softlogit.kernels.runtime.primitives cimport Index
from softlogit.kernels.working_set.range_loop cimport RangeLoop
from softlogit.solvers.proximal.proximal_line_search cimport ProximalIterate

cdef enum:
    MAX_HISTORY_LENGTH = 4
    # The buffers hold the history and one incoming pair of vectors.
    N_HISTORY_VECTORS = 2 * (MAX_HISTORY_LENGTH + 1)


cdef class AndersonAccelerator:
    cdef RangeLoop loop
    cdef Index n_coefficients, history_length
    cdef double *steps[MAX_HISTORY_LENGTH + 1]
    cdef double *gradient_changes[MAX_HISTORY_LENGTH + 1]
    cdef double curvatures[MAX_HISTORY_LENGTH + 1]

    cdef void reset(self, Index n_coefficients, double *memory) noexcept
    cdef int append_step(self, const ProximalIterate *old, const ProximalIterate *new,
                         double *scratch) except -1
    cdef int extrapolate(self, const ProximalIterate *current, double *W,
                         double *gradient) except -1
