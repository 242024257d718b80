"""A matrix product on the threads of the kernels, for use while BLAS is limited to one thread."""
import numpy as np

cimport numpy as cnp
from cython cimport floating
from libc.limits cimport INT_MAX
from scipy.linalg.cython_blas cimport blas_int, dgemm, sgemm

from softlogit.kernels.runtime.allocation cimport allocate_matrix
from softlogit.kernels.runtime.parallel cimport Job, get_partition_start
from softlogit.kernels.runtime.primitives cimport Index

cnp.import_array()

# The minimum number of multiply-adds at which a parallel product amortizes the thread wake-up.
cdef double MIN_PARALLEL_MULTIPLY_ADDS = 2**20
# The minimum number of output rows or columns per partition. Each partition reads one entire
# operand, which takes as long as computing a few output rows.
cdef Index MIN_PARTITION_LENGTH = 4
# The number of multiply-adds between two checks for cancellation.
cdef double POLL_INTERVAL_MULTIPLY_ADDS = 2**30


cdef struct Operand:
    char *data
    Index row_bytes, column_bytes
    blas_int stride
    char transpose  # This is the flag with which BLAS reads the transpose of the operand.


cdef Operand describe_operand(cnp.ndarray matrix) noexcept:
    cdef Index itemsize = cnp.PyArray_ITEMSIZE(matrix)
    cdef Index n_rows = matrix.shape[0], n_columns = matrix.shape[1]
    if cnp.PyArray_IS_C_CONTIGUOUS(matrix):
        return Operand(matrix.data, n_columns * itemsize, itemsize, n_columns, b"N")
    return Operand(matrix.data, itemsize, n_rows * itemsize, n_rows, b"T")


cdef class MatrixProductJob(Job):
    """A job that splits the longer axis of `out` = A B among the partitions."""
    cdef Operand A, B
    cdef char *out
    cdef blas_int n_rows, n_columns, depth

    cdef void run_partition(self, int partition) noexcept nogil:
        cdef Index length = max(self.n_rows, self.n_columns)
        cdef Index first = get_partition_start(length, partition, self.n_partitions)
        cdef Index end = get_partition_start(length, partition + 1, self.n_partitions)
        cdef Index block_length = 64 + <Index>(
            POLL_INTERVAL_MULTIPLY_ADDS / self.depth / min(self.n_rows, self.n_columns)
        )
        while first < end and not self.poll_cancellation():
            if self.itemsize == 4:
                multiply_block(self, first, min(block_length, end - first), <float *>self.out)
            else:
                multiply_block(self, first, min(block_length, end - first), <double *>self.out)
            first += block_length


cdef void multiply_block(MatrixProductJob job, Index first, blas_int length,
                         floating *out) noexcept nogil:
    cdef bint by_rows = job.n_rows >= job.n_columns
    cdef Index row = first if by_rows else 0, column = 0 if by_rows else first
    cdef blas_int n_rows = length if by_rows else job.n_rows
    cdef blas_int n_columns = job.n_columns if by_rows else length
    cdef floating one = 1, zero = 0
    if floating is float:
        gemm = sgemm
    else:
        gemm = dgemm
    # BLAS is column-major, so it computes out' = B'A'.
    gemm(
        &job.B.transpose, &job.A.transpose, &n_columns, &n_rows, &job.depth, &one,
        <floating *>(job.B.data + column * job.B.column_bytes), &job.B.stride,
        <floating *>(job.A.data + row * job.A.row_bytes), &job.A.stride,
        &zero, out + row * job.n_columns + column, &job.n_columns,
    )


cdef cnp.ndarray to_contiguous(matrix, int type_number):
    """Return `matrix` with the type `type_number`, in row-major or column-major order."""
    cdef int flags = (
        cnp.NPY_ARRAY_IN_FARRAY if cnp.PyArray_IS_F_CONTIGUOUS(matrix) else cnp.NPY_ARRAY_IN_ARRAY
    )
    return cnp.PyArray_FROM_OTF(matrix, type_number, flags)


def multiply_matrices(cnp.ndarray A, cnp.ndarray B, int n_threads):
    """Return `A @ B`, for float32 or float64 matrices."""
    if not (A.ndim == B.ndim == 2 and A.shape[1] == B.shape[0]):
        raise ValueError(
            "A and B must have shapes (m, k) and (k, n); "
            f"got {np.shape(A)} and {np.shape(B)}."
        )
    cdef double multiply_adds = <double>A.shape[0] * A.shape[1] * B.shape[1]
    cdef Index length = max(A.shape[0], B.shape[1])
    if multiply_adds < MIN_PARALLEL_MULTIPLY_ADDS or max(length, A.shape[1]) > INT_MAX:
        return cnp.PyArray_MatrixProduct(A, B)
    cdef bint is_float32 = cnp.PyArray_TYPE(A) == cnp.PyArray_TYPE(B) == cnp.NPY_FLOAT
    cdef int type_number = cnp.NPY_FLOAT if is_float32 else cnp.NPY_DOUBLE
    A = to_contiguous(A, type_number)
    B = to_contiguous(B, type_number)
    cdef cnp.ndarray out = allocate_matrix(A.shape[0], B.shape[1], type_number)
    cdef MatrixProductJob job = MatrixProductJob.__new__(MatrixProductJob)
    job.A = describe_operand(A)
    job.B = describe_operand(B)
    job.out = out.data
    job.n_rows = A.shape[0]
    job.n_columns = B.shape[1]
    job.depth = A.shape[1]
    job.plan_partitions(out.descr, n_threads, multiply_adds / 8, length // MIN_PARTITION_LENGTH)
    job.run()
    return out
