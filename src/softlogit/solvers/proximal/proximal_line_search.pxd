from softlogit.kernels.runtime.primitives cimport Index
from softlogit.kernels.working_set.base cimport WorkingSetMatrix
from softlogit.objective.proximal cimport WorkingSetPenalty

cdef struct ProximalIterate:
    double *W
    double *gradient  # The gradient of the loss.
    double *subgradient  # The minimum-norm subgradient of the objective.
    double loss
    double penalty  # The penalty at strength 1.

cdef struct LineSearchResult:
    bint is_successful
    int n_trials
    double decrease


cdef class ProximalLineSearch:
    cdef WorkingSetMatrix X
    cdef WorkingSetPenalty penalty
    cdef ProximalIterate current, trial
    cdef double *direction
    cdef bint are_residuals_current
    cdef Index n_passes

    cdef int evaluate(self, ProximalIterate *point) except -1
    cdef int compute_penalty_and_subgradient(self, ProximalIterate *point) except -1
    cdef int refresh_residuals(self) except -1
    cdef void accept_trial(self) noexcept
    cdef LineSearchResult find_step_length(self, int max_trials, double *scratch) except *
