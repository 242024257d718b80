cimport numpy as cnp


cdef int compute_dot_products(double *out, list terms, vector, int n_threads) except -1
cdef int write_linear_combination(
    out, const double *coefficients, list terms, int n_threads
) except -1
cpdef double compute_inner_product(cnp.ndarray first, cnp.ndarray second, int n_threads) except? -1
cpdef center_rows(cnp.ndarray W)
