"""The Cholesky factorization of G'G, computed in chunks so that Ctrl-C can interrupt it."""
from scipy.linalg.cython_blas cimport blas_int, dsyrk

from softlogit.kernels.linalg.cholesky_update cimport MAX_APPENDED_ROWS, append_rows

from softlogit.kernels.runtime.parallel import raise_if_interrupted

cdef double MAX_CHUNK_FLOPS = 2e9


cdef int factorize_normal_equations(
    UpdatableCholesky *factor, double *G, Index n_rows, Index n_columns, double jitter
) except -1:
    """Store the Cholesky factorization of G'G in `factor`, which must have rank 0.

    `G` has shape (n_rows, n_columns), and its rows are `factor.stride` elements apart. `jitter` is
    the `min_pivot_fraction` of `append_rows`.
    """
    cdef blas_int order = n_columns, stride = factor.stride
    cdef blas_int chunk_size = <blas_int>(1 + MAX_CHUNK_FLOPS / (1 + <double>order * order))
    cdef double alpha = 1, beta = 0
    cdef Index first_row = 0
    while first_row < n_rows:
        raise_if_interrupted()
        chunk_size = <blas_int>min(<Index>chunk_size, n_rows - first_row)
        dsyrk(
            "U", "N", &order, &chunk_size, &alpha, G + first_row * stride, &stride, &beta, factor.L,
            &stride
        )
        first_row += chunk_size
        beta = 1
    while factor.rank < n_columns:
        raise_if_interrupted()
        append_rows(factor, min(n_columns - factor.rank, <Index>MAX_APPENDED_ROWS), jitter)
    return 0
