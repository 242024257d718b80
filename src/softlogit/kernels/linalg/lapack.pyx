"""LAPACK wrappers for float64 matrices. SciPy's wrappers hold the GIL, which delays Ctrl-C.

Only the lower triangle of a symmetric matrix is read. The Python functions do not modify their
arguments.
"""
import numpy as np

cimport numpy as cnp
from libc.math cimport INFINITY, NAN, fabs, sqrt
from scipy.linalg.cython_blas cimport blas_int, dtrsm
from scipy.linalg.cython_lapack cimport (
    dgeqrf, dlauu2, dlauum, dorgqr, dpocon, dpotrf, dpotrs, dpstrf, dsyev, dsyevx, dtrtri,
)

from softlogit.kernels.runtime.allocation cimport (
    get_double_pointer,
    allocate_vector,
    allocate_zero_matrix,
)

cnp.import_array()

# This workspace size per column allows LAPACK to use its blocked algorithms.
cdef int WORKSPACE_PER_COLUMN = 72
# OpenBLAS starts its threads for dlauum, dpotri and dtrtrs at any size, and small tasks run without
# a thread limit. Up to order MAX_UNBLOCKED_ORDER, the unblocked dlauu2 is as fast as dlauum.
cdef int MAX_UNBLOCKED_ORDER = 32
cdef int BLAS_INT_TYPE = cnp.NPY_INT64 if sizeof(blas_int) == 8 else cnp.NPY_INT32


cdef cnp.ndarray copy_column_major(matrix):
    """Return a column-major float64 copy of `matrix` for LAPACK to overwrite."""
    return cnp.PyArray_FROM_OTF(
        matrix, cnp.NPY_DOUBLE, cnp.NPY_ARRAY_FARRAY | cnp.NPY_ARRAY_ENSURECOPY
    )


cdef void fill_upper_triangle(double *A, Index n, bint symmetrize) noexcept nogil:
    """Fill the upper triangle of `A` from the lower if `symmetrize` is true, else with zeros."""
    cdef Index i, j
    for j in range(n):
        for i in range(j):
            A[j * n + i] = A[i * n + j] if symmetrize else 0


cdef bint factorize_cholesky_in_place(double *A, blas_int n) noexcept nogil:
    """Overwrite `A` with its Cholesky factor L, and return whether `A` is positive definite."""
    cdef blas_int info = 0
    dpotrf("L", &n, A, &n, &info)
    fill_upper_triangle(A, n, False)
    return not info


cdef void invert_cholesky_in_place(double *L, blas_int n, bint invert_product) noexcept nogil:
    """Overwrite `L` with inv(L L') if `invert_product` is true, else with inv(L)."""
    cdef blas_int info = 0
    dtrtri("L", "N", &n, L, &n, &info)
    if invert_product and n <= MAX_UNBLOCKED_ORDER:
        dlauu2("L", &n, L, &n, &info)
    elif invert_product:
        dlauum("L", &n, L, &n, &info)
    fill_upper_triangle(L, n, invert_product)


cdef double compute_one_norm(const double *A, Index n, bint transpose) noexcept nogil:
    """Return the 1-norm of `A`, or of its transpose if `transpose` is true. NaN propagates."""
    cdef double norm = 0, total
    cdef Index i, j
    for j in range(n):
        total = 0
        for i in range(n):
            total += fabs(A[i * n + j] if transpose else A[j * n + i])
        if total > norm or total != total:
            norm = total
    return norm


def compute_cholesky(matrix, double min_pivot_fraction=0):
    """Return L with L L' = `matrix`, or None if `matrix` is not sufficiently positive definite.

    Each pivot must exceed `min_pivot_fraction` times its diagonal entry of `matrix`.
    """
    cdef cnp.ndarray out = copy_column_major(matrix)
    cdef double *L = <double *>cnp.PyArray_DATA(out)
    cdef Index n = len(out), i, j
    cdef double diagonal_entry
    cdef bint is_definite
    with nogil:
        is_definite = factorize_cholesky_in_place(L, n)
        for i in range(n if is_definite and min_pivot_fraction else 0):
            diagonal_entry = 0
            for j in range(i + 1):
                diagonal_entry += L[j * n + i] ** 2
            is_definite &= L[i * n + i] ** 2 > min_pivot_fraction * diagonal_entry
    return out if is_definite else None


def compute_pivoted_cholesky(matrix, double tolerance):
    """Return (L, order) with L L' = matrix[order][:, order], up to the omitted pivots.

    L has one column for each pivot above `tolerance`.
    """
    cdef cnp.ndarray out = copy_column_major(matrix)
    cdef blas_int n = len(out), rank = 0, info = 0
    order = allocate_vector(n, BLAS_INT_TYPE)
    scratch = allocate_vector(2 * n, cnp.NPY_DOUBLE)
    cdef double *A = <double *>cnp.PyArray_DATA(out)
    cdef double *work = get_double_pointer(scratch)
    cdef blas_int *pivots = <blas_int *>cnp.PyArray_DATA(order)
    with nogil:
        dpstrf("L", &n, A, &n, pivots, &rank, &tolerance, work, &info)
        fill_upper_triangle(A, n, False)
    return out[:, :rank], order - 1


def compute_null_basis(matrix, double tolerance):
    """Return columns that span the null space of the positive semidefinite `matrix`.

    In pivot order, the columns are [-inv(L1') L2'; I], where [L1; L2] is the pivoted Cholesky
    factor at `tolerance`.
    """
    factor, order = compute_pivoted_cholesky(matrix, tolerance)
    cdef blas_int n = len(factor), rank = factor.shape[1], n_null = n - rank
    cdef double minus_one = -1
    cdef cnp.ndarray solution = copy_column_major(factor[rank:].T)
    cdef double *L = <double *>cnp.PyArray_DATA(factor)
    cdef double *B = <double *>cnp.PyArray_DATA(solution)
    with nogil:
        if rank:
            dtrsm("L", "L", "T", "N", &rank, &n_null, &minus_one, L, &n, B, &rank)
    null_basis = allocate_zero_matrix(n, n_null)
    null_basis[order[:rank]] = solution
    null_basis[order[rank:]] = np.eye(n_null)
    return null_basis


cdef cnp.ndarray factorize_qr(matrix, bint return_q):
    """Return Q of the QR factorization if `return_q` is true, else an array that starts with R."""
    cdef cnp.ndarray out = copy_column_major(matrix)
    cdef blas_int m = out.shape[0], n = out.shape[1], info = 0, work_size = WORKSPACE_PER_COLUMN * n
    scratch = allocate_vector(n + work_size, cnp.NPY_DOUBLE)
    cdef double *A = <double *>cnp.PyArray_DATA(out)
    cdef double *reflector_scales = get_double_pointer(scratch)
    cdef Index i, j
    with nogil:
        if n:
            dgeqrf(&m, &n, A, &m, reflector_scales, reflector_scales + n, &work_size, &info)
        if n and return_q:
            dorgqr(&m, &n, &n, A, &m, reflector_scales, reflector_scales + n, &work_size, &info)
        for j in range(0 if return_q else n):
            for i in range(j + 1, min(m, n)):
                A[j * m + i] = 0
    return out


def orthonormalize_columns(matrix):
    """Return Q of `matrix` = Q R. `matrix` must have at least as many rows as columns."""
    return factorize_qr(matrix, True)


def compute_r_factor(matrix):
    """Return R of `matrix` = Q R, with shape (min(m, n), n) for a `matrix` of shape (m, n)."""
    return factorize_qr(matrix, False)[:matrix.shape[1]]


def solve_if_well_conditioned(matrix, vector, double norm, double max_condition):
    """Return inv(matrix) @ vector, or None if `matrix` is ill-conditioned.

    `norm` times the estimated 1-norm of inv(matrix) must be below `max_condition`.
    """
    cdef cnp.ndarray copy = copy_column_major(matrix), out = copy_column_major(vector)
    cdef blas_int n = len(copy), one = 1, info = 0
    scratch = allocate_vector(3 * n, cnp.NPY_DOUBLE)
    integer_scratch = allocate_vector(n, BLAS_INT_TYPE)
    cdef double *A = <double *>cnp.PyArray_DATA(copy)
    cdef double *x = get_double_pointer(out)
    cdef double *work = get_double_pointer(scratch)
    cdef blas_int *integer_work = <blas_int *>cnp.PyArray_DATA(integer_scratch)
    cdef double reciprocal_condition = 0
    with nogil:
        if norm < INFINITY and factorize_cholesky_in_place(A, n):
            dpocon("L", &n, A, &n, &norm, &reciprocal_condition, work, integer_work, &info)
            dpotrs("L", &n, &one, A, &n, x, &n, &info)
    return out if reciprocal_condition > 1 / max_condition else None


def invert_cholesky(factor, bint invert_product):
    """Return inv(L L') if `invert_product` is true, else inv(L), where L is `factor`."""
    cdef cnp.ndarray out = copy_column_major(factor)
    cdef double *L = <double *>cnp.PyArray_DATA(out)
    cdef blas_int n = len(out)
    with nogil:
        invert_cholesky_in_place(L, n, invert_product)
    return out


def invert_if_well_conditioned(matrix, double max_norm):
    """Return inv(matrix), or None if `matrix` is ill-conditioned.

    After `matrix` is scaled to a unit diagonal, the 1-norm of its inverse must be below `max_norm`.
    """
    cdef cnp.ndarray out = copy_column_major(matrix)
    cdef blas_int n = len(out)
    scratch = allocate_vector(n, cnp.NPY_DOUBLE)
    cdef double *A = <double *>cnp.PyArray_DATA(out)
    cdef double *scales = get_double_pointer(scratch)
    cdef bint is_well_conditioned
    cdef Index i
    with nogil:
        for i in range(n):
            scales[i] = 1 / sqrt(A[i * n + i])
        scale_symmetrically(A, n, scales)
        is_well_conditioned = factorize_cholesky_in_place(A, n)
        if is_well_conditioned:
            invert_cholesky_in_place(A, n, True)
            is_well_conditioned = compute_one_norm(A, n, False) < max_norm
            scale_symmetrically(A, n, scales)
    return out if is_well_conditioned else None


cdef void scale_symmetrically(double *A, Index n, const double *scales) noexcept nogil:
    cdef Index i, j
    for j in range(n):
        for i in range(n):
            A[j * n + i] *= scales[i] * scales[j]


def compute_extreme_eigenvalues(matrix):
    """Return the (min, max) eigenvalues of `matrix`, or NaNs on overflow.

    The absolute error of both eigenvalues is the rounding error of the maximum eigenvalue.
    """
    cdef cnp.ndarray copy = copy_column_major(matrix)
    cdef blas_int n = len(copy), info = 0, work_size = WORKSPACE_PER_COLUMN * n
    scratch = allocate_vector(n + work_size, cnp.NPY_DOUBLE)
    cdef double *A = <double *>cnp.PyArray_DATA(copy)
    cdef double *values = get_double_pointer(scratch)
    if not compute_one_norm(A, n, False) < INFINITY:
        return NAN, NAN
    with nogil:
        dsyev("N", "L", &n, A, &n, values, values + n, &work_size, &info)
    if info:
        return NAN, NAN
    return values[0], values[n - 1]


def compute_largest_eigenpair(matrix):
    """Return the largest eigenvalue of `matrix` and its eigenvector.

    Return None if bisection fails, as it can in a tight cluster of eigenvalues.
    """
    cdef cnp.ndarray copy = copy_column_major(matrix)
    cdef blas_int n = len(copy), n_eigenvalues = 0, info = 0, work_size = WORKSPACE_PER_COLUMN * n
    vector = allocate_vector(n, cnp.NPY_DOUBLE)
    scratch = allocate_vector(n + work_size, cnp.NPY_DOUBLE)
    integer_scratch = allocate_vector(6 * n, BLAS_INT_TYPE)
    cdef double *A = <double *>cnp.PyArray_DATA(copy)
    cdef double *eigenvector = get_double_pointer(vector)
    cdef double *values = get_double_pointer(scratch)
    cdef blas_int *integer_work = <blas_int *>cnp.PyArray_DATA(integer_scratch)
    cdef double zero = 0
    with nogil:
        dsyevx(
            "V", "I", "L", &n, A, &n, &zero, &zero, &n, &n, &zero, &n_eigenvalues, values,
            eigenvector, &n, values + n, &work_size, integer_work, integer_work + 5 * n, &info
        )
    return (values[0], vector) if n_eigenvalues == 1 and not info else None
