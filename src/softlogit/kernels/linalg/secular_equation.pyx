"""The extreme eigenvalues of diag(p) - p p' on the subspace of vectors that sum to zero.

They are the roots of the secular equation sum_k p_k / (x - p_k) = 0 that are adjacent to min(p) and
max(p). Let p_e be that extreme probability and f(x) the sum over k != e. The function h(x) = x -
p_e + p_e / f(x) is increasing, and its curvature makes Newton's method converge monotonically from
the probability adjacent to p_e.
"""
import numpy as np

from libc.math cimport fabs

from softlogit.kernels.runtime.primitives cimport Index
from softlogit.kernels.runtime.parallel cimport Job, get_data_pointer, get_partition_start


cdef double find_extreme_root(const double *p, Index n_classes, double sign) noexcept nogil:
    """Return the largest eigenvalue if `sign` is 1, and the smallest if it is -1."""
    cdef Index k, extreme = 0, adjacent = -1
    cdef double x, inverse, term, total, slope, step
    for k in range(1, n_classes):
        if sign * p[k] > sign * p[extreme]:
            extreme, adjacent = k, extreme
        elif adjacent < 0 or sign * p[k] > sign * p[adjacent]:
            adjacent = k
    if min(p[extreme], p[adjacent]) < 1e-280:
        return 1e-280 * n_classes if sign > 0 else 0
    if fabs(p[extreme] - p[adjacent]) <= 2e-15 * p[extreme]:
        return p[extreme]
    x = p[adjacent] * (1 + sign * 1e-15)
    if sign < 0:
        x = min(x, 2 * p[extreme])
    for _ in range(100):
        total = 0
        slope = 0
        for k in range(n_classes):
            if k != extreme:
                inverse = 1 / (x - p[k])
                term = p[k] * inverse
                total += term
                slope += term * (inverse * x)
        # h and h' are both multiplied by f, because f is small if the root is far below p_e.
        step = x * (
            ((p[extreme] - x) * total - p[extreme]) / (x * total + p[extreme] * slope / total)
        )
        if not sign * step > 1e-15 * x:
            break
        x += step
    return x


cdef class ExtremeEigenvalueJob(Job):
    """A job that computes the two extreme eigenvalues for each row of `P`."""
    cdef const double *P
    cdef double *out
    cdef Index n_rows, n_classes

    cdef void run_partition(self, int partition) noexcept nogil:
        cdef Index row
        for row in range(
            get_partition_start(self.n_rows, partition, self.n_partitions),
            get_partition_start(self.n_rows, partition + 1, self.n_partitions)
        ):
            if self.poll_cancellation():
                return
            self.out[2 * row] = find_extreme_root(self.P + row * self.n_classes, self.n_classes, -1)
            self.out[2 * row + 1] = find_extreme_root(
                self.P + row * self.n_classes, self.n_classes, 1
            )


def compute_row_extreme_eigenvalues(P, int n_threads):
    """Return the (min, max) eigenvalues, of shape (N, 2), for probabilities `P` of shape (N, K)."""
    cdef ExtremeEigenvalueJob job = ExtremeEigenvalueJob.__new__(ExtremeEigenvalueJob)
    job.n_rows, job.n_classes = P.shape
    out = np.empty((job.n_rows, 2))
    job.P = <double *>get_data_pointer(P, np.float64)
    job.out = <double *>get_data_pointer(out)
    job.plan_partitions(P.dtype, n_threads, 100.0 * P.size, job.n_rows)
    job.run()
    return out
