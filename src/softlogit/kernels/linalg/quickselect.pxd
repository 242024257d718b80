from softlogit.kernels.runtime.primitives cimport Index


cdef inline double select_kth_largest(double *values, Index count, Index k) noexcept:
    """Return the value of rank `k` by quickselect, where k = 0 is the maximum.

    This reorders `values`.
    """
    cdef Index low = 0, high = count - 1, i, j
    cdef double pivot
    while low < high:
        i = low
        j = high
        pivot = values[k]
        while i <= j:
            while values[i] > pivot:
                i += 1
            while values[j] < pivot:
                j -= 1
            if i <= j:
                values[i], values[j] = values[j], values[i]
                i += 1
                j -= 1
        if j < k:
            low = i
        if k < i:
            high = j
    return values[k]
