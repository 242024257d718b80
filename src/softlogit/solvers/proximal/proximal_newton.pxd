from softlogit.kernels.runtime.primitives cimport Index
from softlogit.solvers.proximal.anderson cimport AndersonAccelerator
from softlogit.solvers.proximal.hessian_approximation cimport N_HESSIAN_KINDS, HessianKind
from softlogit.solvers.proximal.proximal_line_search cimport ProximalLineSearch
from softlogit.solvers.proximal.subproblem cimport ProximalSubproblem


cdef class ProximalNewton(ProximalLineSearch):
    cdef ProximalSubproblem model
    cdef HessianKind min_hessian_kind
    cdef AndersonAccelerator accelerator
    cdef list arrays
    cdef Index *shiftable_indices
    cdef Index n_shiftable_features
    cdef bint is_model_built, has_backtracked, prefers_full_hessian
    cdef Index n_steps
    cdef double max_entries, decrease, previous_decrease, damping_factor, oversampling
    cdef double step_cycles, build_cycles, cycles_since_build, decrease_since_build
    cdef double expected_builds, step_count_factor
    # The expected and actual numbers of trial points in the current solve, for each HessianKind.
    cdef double expected_trial_counts[<int>N_HESSIAN_KINDS]
    cdef double trial_counts[<int>N_HESSIAN_KINDS]

    cdef int reset(self) except -1
    cdef int start_solve(self, double strength, double step_count_factor,
                         double expected_builds) except -1
    cdef bint fits_in_memory(self, HessianKind kind) noexcept
    cdef int build_model(self, HessianKind kind) except -1
    cdef double estimate_cycles_per_digit(self) noexcept
    cdef bint upgrade_model(self) noexcept
    cdef bint take_step(self) except -1
