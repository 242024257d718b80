# Helpers for sums over rows, class pairs and feature pairs, as in the Hessian and the leverages.
#
# With few classes, each class pair processes the triangle of feature pairs in bands. With more
# classes, it is faster to form each product x_i x_m once. All class pairs are then one matrix
# product, which wastes no work along the diagonal.
from softlogit.kernels.runtime.primitives cimport Index, Primitives

cdef enum:
    # The range of class counts for which shared products are faster, and for which the class pairs
    # of one tile fit in the cache.
    MIN_SHARED_PRODUCT_CLASSES = 5
    MAX_SHARED_PRODUCT_CLASSES = 64
    # The minimum number of products in a batch, except the last. A batch consists of complete rows
    # of the triangle of feature pairs.
    MIN_PRODUCT_BATCH_SIZE = 48


cdef inline bint should_share_products(Index n_classes) noexcept nogil:
    return MIN_SHARED_PRODUCT_CLASSES <= n_classes <= MAX_SHARED_PRODUCT_CLASSES


cdef inline Index count_triangle_entries(Index size) noexcept nogil:
    """Return the number of pairs (i, m) with m <= i < size."""
    return size * (size + 1) // 2


cdef inline Index compute_column_products(
    const Primitives *simd, const void *columns, Index n_columns, Index n_rows, Index stride,
    Index first_column, void *out
) noexcept nogil:
    """Write one batch of products x_i x_m to `out`, for m <= i, starting at i = `first_column`.

    Return the first column of the next batch. `out` must hold MIN_PRODUCT_BATCH_SIZE + n_columns
    vectors of `stride` elements.
    """
    cdef Index i = first_column, column_bytes = stride * simd.itemsize
    while (
        i < n_columns
        and count_triangle_entries(i)
        - count_triangle_entries(first_column) < MIN_PRODUCT_BATCH_SIZE
    ):
        simd.multiply(
            i + 1, n_rows, columns, stride, <char *>columns + i * column_bytes, 0,
            <char *>out
            + (count_triangle_entries(i) - count_triangle_entries(first_column)) * column_bytes
        )
        i += 1
    return i
