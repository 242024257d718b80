from softlogit.kernels.runtime.primitives cimport CompressedMatrix, Index, StridedMatrix


cdef class DenseView:
    cdef StridedMatrix view
    cdef readonly Index n_rows, n_columns
    cdef Index itemsize
    cdef bint is_c_contiguous
    cdef tuple owners


cdef class SparseView:
    cdef CompressedMatrix view
    cdef readonly Index outer_size, n_entries
    cdef readonly object starts, indices, values

    cdef Index find_partition_start(self, int partition, int n_partitions) noexcept nogil
