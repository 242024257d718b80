from libc.math cimport fabs, sqrt
from libc.stdint cimport int64_t

from softlogit.kernels.linalg.blas1 cimport dot
from softlogit.kernels.runtime.primitives cimport Index
from softlogit.kernels.working_set.base cimport WorkingSetMatrix
from softlogit.objective.proximal cimport is_bound_active
from softlogit.solvers.proximal.proximal_newton cimport ProximalNewton


cdef class WorkingSet:
    cdef WorkingSetMatrix X
    cdef ProximalNewton proximal_solver
    cdef list arrays, selection_arrays
    cdef readonly object coefficients
    cdef object cached_feature_indices
    cdef double *W
    cdef double *previous_W
    cdef const double *l1_weights
    cdef const double *l2_weights
    cdef const double *lower_bounds  # The bounds have the shape of W, or are NULL.
    cdef const double *upper_bounds
    cdef const Index *group_column_counts
    cdef char *is_member
    cdef int64_t *flat_indices
    cdef Index n_outputs_per_group, n_groups_per_feature, n_active_groups
    cdef double entry_threshold
    cdef bint has_multicolumn_groups, has_excess_candidates, is_full_gradient_current

    cdef int reset_to(self, const double *W) except -1
    cdef int update_full_gradient(self) except -1
    cdef int update_full_gradient_with(self, const double *gradient) except -1
    cdef bint would_exceed_capacity(self, double strength) except -1
    cdef int select_groups(self, double strength) except -1


cdef inline double compute_norm(const double *vector, Index size) noexcept nogil:
    return fabs(vector[0]) if size == 1 else sqrt(dot(vector, vector, size))


cdef inline double compute_projected_gradient_norm(WorkingSet working_set, Index index,
                                                   Index size) noexcept nogil:
    """Return the gradient norm of the group at `index` of W, or 0 if its bound is active."""
    cdef const double *gradient = working_set.X.gradient + index
    if working_set.lower_bounds and is_bound_active(
            working_set.W[index], gradient[0], working_set.lower_bounds[index],
            working_set.upper_bounds[index]):
        return 0
    return compute_norm(gradient, size)
