# Reductions with four accumulators. A compiler may not reorder floating-point additions, so a
# single accumulator would be limited by their latency.
from cython cimport floating

from softlogit.kernels.runtime.primitives cimport Index


cdef inline floating sum_vector(const floating *a, Index count) noexcept nogil:
    cdef floating sum_0 = 0, sum_1 = 0, sum_2 = 0, sum_3 = 0
    cdef Index unrolled_count = count & ~3, i
    for i in range(0, unrolled_count, 4):
        sum_0 += a[i]
        sum_1 += a[i + 1]
        sum_2 += a[i + 2]
        sum_3 += a[i + 3]
    for i in range(unrolled_count, count):
        sum_0 += a[i]
    return (sum_0 + sum_2) + (sum_1 + sum_3)


cdef inline floating dot(const floating *a, const floating *b, Index count) noexcept nogil:
    cdef floating sum_0 = 0, sum_1 = 0, sum_2 = 0, sum_3 = 0
    cdef Index unrolled_count = count & ~3, i
    for i in range(0, unrolled_count, 4):
        sum_0 += a[i] * b[i]
        sum_1 += a[i + 1] * b[i + 1]
        sum_2 += a[i + 2] * b[i + 2]
        sum_3 += a[i + 3] * b[i + 3]
    for i in range(unrolled_count, count):
        sum_0 += a[i] * b[i]
    return (sum_0 + sum_2) + (sum_1 + sum_3)
