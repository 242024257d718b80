cimport numpy as cnp

from softlogit.kernels.runtime.primitives cimport Index


cdef class Subset:
    cdef readonly list groups
    cdef readonly cnp.ndarray columns
    cdef readonly object problem, point
    cdef double remaining_decrease
    cdef object full_gradient, gradient_norms, quadratic_model

    cpdef Subset with_point(self, point)


cdef class SubsetObjective:
    cdef readonly object problem
    cdef readonly cnp.ndarray column_scales, means, mean_squares, added_ridge
    cdef readonly Index n_groups, n_forced_columns
    cdef readonly dict uses_newton_by_size
    cdef cnp.ndarray sorted_columns, group_starts
    cdef Index n_outputs

    cdef int sort_columns_by_group(self, group_indices) except -1
    cdef Index get_group_size(self, Index group) noexcept nogil
    cpdef cnp.ndarray get_columns(self, list groups, bint include_forced=*)
    cpdef Subset evaluate_subset(self, list groups, W)
    cdef double compute_scaled_squared_norm(self, const double *gradient,
                                            const double *column_scales,
                                            Index group) noexcept nogil
    cpdef double compute_subset_gradient_norm(self, Subset subset, point=*) except? -1


cpdef list find_largest_indices(cnp.ndarray scores, Index count)
