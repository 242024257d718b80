# Level 1 BLAS operations on contiguous vectors of any length.
from scipy.linalg.cython_blas cimport blas_int, daxpy, ddot

from softlogit.kernels.runtime.primitives cimport Index
from softlogit.kernels.linalg.reductions cimport dot as unrolled_dot

cdef enum:
    # For a shorter vector, the overhead of a BLAS call exceeds its benefit.
    MIN_BLAS_LENGTH = 32


cdef inline double dot(const double *a, const double *b, Index count) noexcept nogil:
    cdef blas_int n = count, increment = 1
    if n >= MIN_BLAS_LENGTH:
        return ddot(&n, <double *>a, &increment, <double *>b, &increment)
    return unrolled_dot(<double *>a, <double *>b, count)


cdef inline void axpy(double *out, double factor, const double *a, Index count) noexcept nogil:
    cdef blas_int n = count, increment = 1, i
    if n >= MIN_BLAS_LENGTH:
        daxpy(&n, &factor, <double *>a, &increment, out, &increment)
    else:
        for i in range(n):
            out[i] += factor * a[i]
