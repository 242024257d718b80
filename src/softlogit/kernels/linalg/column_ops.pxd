cdef int compute_column_dot_products(double *out, list terms, vector, int n_threads) except -1
cdef int write_column_combination(
    out, const double *coefficients, list terms, int n_threads
) except -1
