from softlogit.kernels.runtime.primitives cimport Index
from softlogit.kernels.linalg.cholesky_update cimport UpdatableCholesky


cdef int factorize_normal_equations(
    UpdatableCholesky *factor, double *G, Index n_rows, Index n_columns, double jitter
) except -1
