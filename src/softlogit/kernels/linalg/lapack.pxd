from scipy.linalg.cython_blas cimport blas_int

from softlogit.kernels.runtime.primitives cimport Index

# These functions take column-major matrices of order n.
cdef bint factorize_cholesky_in_place(double *A, blas_int n) noexcept nogil
cdef void invert_cholesky_in_place(double *L, blas_int n, bint invert_product) noexcept nogil
cdef double compute_one_norm(const double *A, Index n, bint transpose) noexcept nogil
