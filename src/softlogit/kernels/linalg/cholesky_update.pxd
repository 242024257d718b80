# A Cholesky factorization L L' that supports appending rows and removing any row.
from libc.math cimport sqrt
from libc.string cimport memcpy, memmove
from scipy.linalg.cython_blas cimport blas_int, dsyrk, dtrsm

from softlogit.kernels.linalg.blas1 cimport axpy, dot
from softlogit.kernels.runtime.primitives cimport Index

cdef enum:
    MAX_APPENDED_ROWS = 48  # The maximum `count` in one call of `append_rows`.

cdef struct UpdatableCholesky:
    # Row i of L corresponds to the caller's unknown order[i].
    Index rank, stride
    double *L
    Index *order


cdef inline double estimate_factorization_cycles(double rank) noexcept nogil:
    return rank * rank * (rank / 30 + 10)


cdef inline double estimate_removal_cycles(
    const UpdatableCholesky *factor, Index row_index
) noexcept nogil:
    return 2.0 * (factor.rank - row_index) * (factor.rank - row_index)


cdef inline void append_rows(
    UpdatableCholesky *factor, Index count, double min_pivot_fraction
) noexcept nogil:
    """Extend the factorization by `count` rows.

    On input, the next `count` rows of L hold the new rows of the matrix. Each pivot is clamped to
    at least `min_pivot_fraction` times its diagonal entry.
    """
    cdef blas_int old_rank = factor.rank, n_new_rows = count, stride = factor.stride, n_solved = 0
    cdef double *L = factor.L
    cdef double *row
    cdef double one = 1, minus_one = -1
    cdef double min_pivots[MAX_APPENDED_ROWS]
    cdef Index i, j
    for i in range(old_rank, old_rank + n_new_rows):
        min_pivots[i - old_rank] = min_pivot_fraction * L[i * stride + i]
    if old_rank >= MAX_APPENDED_ROWS and n_new_rows >= 4:
        dtrsm(
            "L", "U", "T", "N", &old_rank, &n_new_rows, &one, L, &stride,
            L + <Index>old_rank * stride, &stride
        )
        dsyrk(
            "U", "T", &n_new_rows, &old_rank, &minus_one, L + <Index>old_rank * stride, &stride,
            &one, L + <Index>old_rank * stride + old_rank, &stride
        )
        n_solved = old_rank
    for i in range(old_rank, old_rank + n_new_rows):
        row = L + i * stride
        for j in range(n_solved, i):
            row[j] = (
                (
                    row[j] - dot(row + n_solved, L + j * stride + n_solved, j - n_solved)
                ) / L[j * stride + j]
            )
        row[i] = sqrt(
            max(
                row[i] - dot(row + n_solved, row + n_solved, i - n_solved), min_pivots[i - old_rank]
            )
        )
    factor.rank += count


cdef inline void remove_row(
    UpdatableCholesky *factor, Index row_index, double *cosines, double *sines
) noexcept nogil:
    """Remove row `row_index`, and restore the triangular form by Givens rotations.

    `cosines` and `sines` are scratch arrays of length `factor.rank`.
    """
    cdef double *row
    cdef double rotated_value, radius
    cdef Index i, j
    factor.rank -= 1
    memmove(
        factor.order + row_index, factor.order + row_index + 1,
        (factor.rank - row_index) * sizeof(Index)
    )
    for i in range(row_index, factor.rank):
        row = factor.L + i * factor.stride
        memcpy(row, row + factor.stride, (i + 2) * sizeof(double))
        rotated_value = row[row_index]
        for j in range(row_index, i):
            row[j] = cosines[j] * rotated_value + sines[j] * row[j + 1]
            rotated_value = cosines[j] * row[j + 1] - sines[j] * rotated_value
        radius = sqrt(rotated_value * rotated_value + row[i + 1] * row[i + 1])
        cosines[i] = rotated_value / radius
        sines[i] = row[i + 1] / radius
        row[i] = radius


cdef inline void solve_cholesky(const UpdatableCholesky *factor, double *vector) noexcept nogil:
    """Overwrite `vector` with inv(L L') times `vector`."""
    cdef const double *row
    cdef Index i
    for i in range(factor.rank):
        row = factor.L + i * factor.stride
        vector[i] = (vector[i] - dot(row, vector, i)) / row[i]
    for i in range(factor.rank - 1, -1, -1):
        row = factor.L + i * factor.stride
        vector[i] /= row[i]
        axpy(vector, -vector[i], row, i)
