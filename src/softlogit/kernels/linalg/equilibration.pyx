"""Kernels for `RowSpace`: equilibration, whitening, and the selection of independent vectors."""
cimport numpy as cnp
from libc.math cimport frexp, ldexp, sqrt
from libc.stdint cimport int32_t, uint64_t
from libc.string cimport memcpy, memset
from scipy.linalg.cython_blas cimport blas_int, dgemv

from softlogit.kernels.runtime.allocation cimport (
    get_double_pointer,
    allocate_matrix,
    allocate_vector,
    allocate_zero_matrix,
    allocate_zero_vector,
)
from softlogit.kernels.linalg.lapack cimport (
    factorize_cholesky_in_place,
    invert_cholesky_in_place,
    compute_one_norm,
)
from softlogit.kernels.runtime.primitives cimport Index
from softlogit.kernels.linalg.reductions cimport dot

from softlogit.kernels.runtime.parallel import raise_if_interrupted

cnp.import_array()

cdef enum:
    # The maximum absolute value of the binary exponent of a column's scale.
    MAX_EXPONENT = 400
    # The number of columns whose exponent histograms are built in one pass. Their entries in one
    # row fill one cache line.
    COLUMN_GROUP_SIZE = 8


cdef inline int get_clipped_exponent(double x) noexcept nogil:
    """Return the `frexp` exponent of `x`, clipped to [-MAX_EXPONENT, MAX_EXPONENT]."""
    cdef uint64_t bits
    memcpy(&bits, &x, 8)
    return min(max(<int>(bits >> 52 & 2047) - 1022, -MAX_EXPONENT), MAX_EXPONENT)


cdef void compute_median_scales(
    const double *X, Index n_rows, Index stride, Index n_columns, const double *column_max_abs,
    double *scale
) noexcept nogil:
    """Set scale[j] to a power of two near 1 / the median nonzero magnitude in column j of `X`.

    For a column of zeros, column_max_abs[j] replaces the median.
    """
    cdef int32_t histograms[COLUMN_GROUP_SIZE][2 * MAX_EXPONENT + 1]
    cdef Index n_nonzero[COLUMN_GROUP_SIZE]
    cdef Index i, j, n_larger
    cdef int exponent, max_exponent = -MAX_EXPONENT
    memset(histograms, 0, n_columns * sizeof(histograms[0]))
    memset(n_nonzero, 0, sizeof(n_nonzero))
    for i in range(n_rows):
        for j in range(n_columns):
            if X[i * stride + j] != 0:
                exponent = get_clipped_exponent(X[i * stride + j])
                histograms[j][MAX_EXPONENT + exponent] += 1
                n_nonzero[j] += 1
                max_exponent = max(max_exponent, exponent)
    for j in range(n_columns):
        if n_nonzero[j]:
            exponent = max_exponent + 1
            n_larger = 0
            while n_larger <= n_nonzero[j] // 2:
                exponent -= 1
                n_larger += histograms[j][MAX_EXPONENT + exponent]
        else:
            frexp(column_max_abs[j], &exponent)
        scale[j] = ldexp(1, -min(max(exponent, -MAX_EXPONENT), MAX_EXPONENT))


cdef inline void normalize_vector(double *row, Index size) noexcept nogil:
    cdef double sum_of_squares = dot(row, row, size)
    cdef double factor = 1 / sqrt(sum_of_squares) if sum_of_squares else 1
    cdef Index j
    for j in range(size):
        row[j] *= factor


def equilibrate_matrix(X, center, column_max_abs, bint intercept):
    """Return the equilibrated matrix [X - center, intercept], and its column scales.

    `X` has shape (N, D), and the result (N, D + 1). The columns are scaled by their median
    magnitude, then the rows are normalized, and then the columns are normalized.
    """
    cdef Index N = X.shape[0], D = X.shape[1], size = D + 1, group, i, j
    X = cnp.PyArray_GETCONTIGUOUS(X)
    out = allocate_matrix(N, size, cnp.NPY_DOUBLE)
    scales = allocate_vector(size, cnp.NPY_DOUBLE)
    norm_buffer = allocate_zero_vector(size, cnp.NPY_DOUBLE)
    cdef const double *source = get_double_pointer(X)
    cdef const double *column_center = get_double_pointer(center)
    cdef const double *max_abs = get_double_pointer(column_max_abs)
    cdef double *A = get_double_pointer(out)
    cdef double *scale = get_double_pointer(scales)
    cdef double *column_norms = get_double_pointer(norm_buffer)
    cdef double *row
    with nogil:
        for i in range(N):
            for j in range(D):
                A[i * size + j] = source[i * D + j] - column_center[j]
            A[i * size + D] = intercept
        for group in range((D + COLUMN_GROUP_SIZE - 1) // COLUMN_GROUP_SIZE):
            j = group * COLUMN_GROUP_SIZE
            compute_median_scales(
                A + j, N, size, min(<Index>COLUMN_GROUP_SIZE, D - j), max_abs + j, scale + j
            )
        scale[D] = ldexp(1, -get_clipped_exponent(1))
        for i in range(N):
            row = A + i * size
            for j in range(size):
                row[j] *= scale[j]
            normalize_vector(row, size)
            for j in range(size):
                column_norms[j] += row[j] ** 2
        for j in range(size):
            column_norms[j] = 1 / sqrt(column_norms[j]) if column_norms[j] else 1
            scale[j] *= column_norms[j]
        for i in range(N):
            for j in range(size):
                A[i * size + j] *= column_norms[j]
    return out, scales


def normalize_rows(X):
    """Scale each nonzero row of `X` to unit norm, in place."""
    cdef Index N = X.shape[0], size = X.shape[1], i
    cdef double *A = get_double_pointer(X)
    with nogil:
        for i in range(N):
            normalize_vector(A + i * size, size)


def find_independent_rows(vectors, double tolerance):
    """Return the indices of the rows farther than `tolerance` from the span of the earlier rows."""
    cdef blas_int size = vectors.shape[1], rank = 0, increment = 1, _
    vectors = cnp.PyArray_GETCONTIGUOUS(vectors)
    scratch = allocate_matrix(size + 1, size, cnp.NPY_DOUBLE)
    cdef double *basis = get_double_pointer(scratch)
    cdef double *projections = basis + <Index>size * size
    cdef double *residual
    cdef double one = 1, minus_one = -1, zero = 0
    cdef Index row
    independent_rows = []
    for row in range(len(vectors)):
        if rank == size:
            break
        raise_if_interrupted()
        residual = basis + <Index>rank * size
        memcpy(residual, get_double_pointer(vectors) + row * size, size * 8)
        with nogil:
            # The second Gram-Schmidt pass removes the rounding error of the first.
            for _ in range(2):
                dgemv(
                    "T", &size, &rank, &one, basis, &size, residual, &increment, &zero, projections,
                    &increment
                )
                dgemv(
                    "N", &size, &rank, &minus_one, basis, &size, projections, &increment, &one,
                    residual, &increment
                )
        if sqrt(dot(residual, residual, size)) > tolerance:
            normalize_vector(residual, size)
            independent_rows.append(row)
            rank += 1
    return independent_rows


def compute_cholesky_whitening(gram, Index size):
    """Return (inv(L'), L, condition number) for X'X = L L', or None if X'X is singular.

    X'X is gram[:size, :size], and both returned matrices are padded with zero rows to len(gram).
    The condition number is that of L after the columns of X are scaled to unit norm.
    """
    gram = cnp.PyArray_GETCONTIGUOUS(gram)
    cdef Index order = len(gram), i, j
    transform = allocate_zero_matrix(order, size)
    factor = allocate_zero_matrix(order, size)
    norm_buffer = allocate_vector(size, cnp.NPY_DOUBLE)
    cdef const double *G = get_double_pointer(gram)
    cdef double *T = get_double_pointer(transform)
    cdef double *L = get_double_pointer(factor)
    cdef double *column_norms = get_double_pointer(norm_buffer)
    cdef double condition = 0
    with nogil:
        for i in range(size):
            column_norms[i] = sqrt(G[i * order + i])
        # LAPACK is column-major, so its lower triangle is the upper triangle in NumPy's order.
        for i in range(size):
            for j in range(i + 1):
                T[j * size + i] = G[i * order + j] / column_norms[i] / column_norms[j]
        if factorize_cholesky_in_place(T, size):
            for i in range(size):
                for j in range(i + 1):
                    L[i * size + j] = T[j * size + i] * column_norms[i]
            condition = compute_one_norm(T, size, True)
            invert_cholesky_in_place(T, size, False)
            condition *= compute_one_norm(T, size, True)
            for j in range(size):
                for i in range(j, size):
                    T[j * size + i] /= column_norms[j]
    return (transform, factor, condition) if condition > 0 else None
