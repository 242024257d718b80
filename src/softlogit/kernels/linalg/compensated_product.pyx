"""A matrix product that is as accurate as if it were computed in twice the float64 precision.

It uses the compensated dot product of Ogita, Rump and Oishi: each product and each sum is split
into its rounded value and its exact error, and the errors are accumulated separately.
"""
import numpy as np

from cpython.exc cimport PyErr_CheckSignals
from libc.math cimport fma

from softlogit.kernels.runtime.primitives cimport Index


cdef double compute_compensated_dot(const double *a, const double *b, Index length) noexcept nogil:
    cdef double total = 0, total_error = 0, product, previous_total, rounded_increment
    cdef Index i
    for i in range(length):
        if b[i] != 0:
            # A compiler could fuse the expression a * b with the following sum, so fma is explicit.
            product = fma(a[i], b[i], 0)
            previous_total = total
            total = previous_total + product
            rounded_increment = total - previous_total
            total_error += (
                (previous_total - (total - rounded_increment))
                + (product - rounded_increment)
                + fma(a[i], b[i], -product)
            )
    return total + total_error


def multiply_compensated(left, right):
    """Return left @ right with compensated summation. Neither matrix may be empty."""
    cdef const double[:, ::1] rows = np.ascontiguousarray(left, np.float64)
    cdef const double[:, ::1] columns = np.ascontiguousarray(right.T, np.float64)
    result = np.empty((len(rows), len(columns)))
    cdef double[:, ::1] out = result
    cdef Index i, j
    for i in range(rows.shape[0]):
        PyErr_CheckSignals()
        for j in range(columns.shape[0]):
            out[i, j] = compute_compensated_dot(&rows[i, 0], &columns[j, 0], rows.shape[1])
    return result
