from cython cimport floating

from softlogit.kernels.runtime.primitives cimport Index

cdef enum:
    MIRROR_BLOCK_ROWS = 16


cdef inline void mirror_block(floating *gram, Index first_row, Index size,
                              Index stride) noexcept nogil:
    """Copy MIRROR_BLOCK_ROWS rows of the lower triangle of `gram` to the upper triangle."""
    cdef Index end_row = min(first_row + MIRROR_BLOCK_ROWS, size), i, j
    for j in range(end_row):
        for i in range(max(first_row, j + 1), end_row):
            gram[j * stride + i] = gram[i * stride + j]


cdef inline void mirror_lower_triangle(floating *gram, Index size, Index stride) noexcept nogil:
    """Copy the lower triangle of `gram` to the upper triangle."""
    cdef Index block
    for block in range((size - 1) // MIRROR_BLOCK_ROWS + 1):
        mirror_block(gram, block * MIRROR_BLOCK_ROWS, size, stride)
