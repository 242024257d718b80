from libc.stdint cimport int32_t, int64_t

from softlogit.kernels.runtime.matrix_view cimport SparseView
from softlogit.kernels.runtime.primitives cimport Index
from softlogit.kernels.working_set.base cimport WorkingSetMatrix

cdef double SPARSE_ENTRY_CYCLES


cdef class SparseColumnMatrix(WorkingSetMatrix):
    cdef SparseView X
    cdef const int64_t *column_starts
    cdef const int32_t *rows
    cdef const double *values
    cdef int64_t *range_offsets
    cdef double *row_major_outputs
    cdef Index n_row_ranges, padded_width
    cdef double hessian_cycles[2]  # Without and with the terms between classes, or 0 if unknown.

    cdef inline Index count_column_entries(self, Index working_set_index) noexcept nogil
    cdef inline Index get_row_start(self, Index range_index, Index n_ranges) noexcept nogil
    cdef int plan_evaluation(self) except -1
    cdef void split_column(self, Index working_set_index) noexcept nogil
    cdef void evaluate_grouped_partition(
        self, int partition, Index first, Index last
    ) noexcept nogil
    cdef inline double compute_sparse_dot(
        self, Index index, Index end, const double *vector
    ) noexcept nogil
    cdef double fill_coupling_weights(self, Index k, Index other_class, double *out) noexcept nogil
