"""The update of the dual probabilities Q in each row, which `objective/dual.py` derives."""
import numpy as np

cimport numpy as cnp
from libc.math cimport exp, log

from softlogit.kernels.linalg.reductions cimport dot, sum_vector
from softlogit.kernels.runtime.parallel cimport Job, get_partition_start
from softlogit.kernels.runtime.primitives cimport Index

cnp.import_array()

# The minimum factor by which a step multiplies a probability. Values from 0.01 to 0.15 give similar
# performance.
cdef double MIN_PROBABILITY_RATIO = 0.05
# This floor keeps the product of two probabilities from underflowing.
cdef double MIN_PROBABILITY = 1e-150
# The probability above which a class's residual is computed from the other classes' residuals.
cdef double MIN_DOMINANT_PROBABILITY = 0.75
cdef double CYCLES_PER_PROBABILITY = 100
cdef Index POLL_INTERVAL_ROWS = 64


cdef void compute_softmax(const double *z, Index n_classes, double *out) noexcept nogil:
    cdef double max_logit = z[0]
    cdef Index k
    for k in range(n_classes):
        max_logit = max(max_logit, z[k])
    for k in range(n_classes):
        out[k] = exp(z[k] - max_logit)
    normalize(out, n_classes)


cdef inline void normalize(double *q, Index n_classes) noexcept nogil:
    cdef double total = sum_vector(q, n_classes)
    cdef Index k
    for k in range(n_classes):
        q[k] /= total


cdef void compute_logit_errors(const double *z, const double *log_q, const double *q,
                               Index n_classes, double *out) noexcept nogil:
    """Write the logit errors e to `out`, where e is `z` - `log_q` minus its mean under `q`."""
    cdef double mean
    cdef Index k
    for k in range(n_classes):
        out[k] = z[k] - log_q[k]
    # The second subtraction corrects the cancellation error in a class with q near 1.
    for _ in range(2):
        mean = dot(q, out, n_classes)
        for k in range(n_classes):
            out[k] -= mean


cdef class DualUpdateJob(Job):
    """A job that updates the dual probabilities of each row, and sums their divergences.

    The scratch memory of a partition holds its divergence, followed by five vectors of length
    `n_classes`.
    """
    cdef double[:, ::1] logits
    cdef double[:, :] offset
    cdef const double[:, :] previous_offset, probabilities
    cdef const double[:] weights
    cdef const Index[:] labels
    cdef Index n_classes, n_reference_classes
    cdef double smoothing, negligible_probability
    cdef bint has_previous, has_labels

    cdef void run_partition(self, int partition) noexcept nogil:
        cdef double *scratch = <double *>self.get_scratch(partition)
        cdef Index n_rows = self.logits.shape[0], row
        scratch[0] = 0
        for row in range(get_partition_start(n_rows, partition, self.n_partitions),
                         get_partition_start(n_rows, partition + 1, self.n_partitions)):
            if row % POLL_INTERVAL_ROWS == 0 and self.poll_cancellation():
                return
            scratch[0] += self.update_row(row, scratch + 1)

    cdef double update_row(self, Index row, double *z) noexcept nogil:
        """Write the offsets and the weighted residuals of `row`, and return its divergence."""
        cdef Index K = self.n_classes, first = self.n_reference_classes, k
        cdef double *q = z + K
        cdef double *log_q = q + K
        cdef double *errors = log_q + K
        cdef double divergence = 0
        z[0] = 0
        for k in range(first, K):
            z[k] = self.logits[row, k - first]
        compute_softmax(z, K, q)
        if self.has_previous:
            self.take_step(row, z, q, log_q, errors, errors + K)
        for k in range(K):
            if q[k] < MIN_PROBABILITY:
                q[k] = MIN_PROBABILITY
            log_q[k] = log(q[k])
        for k in range(first, K):
            self.offset[row, k - first] = log_q[k] - (log_q[0] if first else 0)
        compute_logit_errors(z, log_q, q, K, errors)
        for k in range(K):
            divergence += q[k] * errors[k] * errors[k]
        self.compute_residuals(row, q, errors, z)
        for k in range(first, K):
            self.logits[row, k - first] = self.weights[row] * z[k]
        return self.weights[row] * divergence / 2

    cdef void take_step(self, Index row, const double *z, double *q, double *log_previous,
                        double *errors, double *previous) noexcept nogil:
        """Overwrite `q`, which is softmax(`z`) on input, with the new dual probabilities of `row`.

        The new values are previous * (1 + e), clipped from below and normalized, where e is the
        logit error of the previous dual probabilities.
        """
        cdef Index K = self.n_classes, first = self.n_reference_classes, k
        cdef double ratio
        log_previous[0] = 0
        for k in range(first, K):
            log_previous[k] = self.previous_offset[row, k - first]
        compute_softmax(log_previous, K, previous)
        compute_logit_errors(z, log_previous, previous, K, errors)
        for k in range(K):
            ratio = 1 + errors[k]
            if ratio < 0.5:
                ratio = max(ratio, exp(errors[k]) / 2, MIN_PROBABILITY_RATIO)
            q[k] = max(previous[k] * ratio, min(q[k], self.negligible_probability))
        normalize(q, K)

    cdef void compute_residuals(self, Index row, const double *q, const double *errors,
                                double *out) noexcept nogil:
        """Write the residuals q (1 + `errors`) - t to `out`, where t is the target of `row`.

        The residuals sum to 0 over the classes. The residual of a dominant class is computed as
        minus the sum of the others, which avoids cancellation.
        """
        cdef Index K = self.n_classes, dominant_class = -1, k
        cdef double target
        for k in range(K):
            if self.has_labels:
                target = 1.0 if self.labels[row] == k else 0.0
            else:
                target = self.probabilities[row, k]
            out[k] = q[k] * (1 + errors[k]) - ((1 - self.smoothing) * target + self.smoothing / K)
            if q[k] > MIN_DOMINANT_PROBABILITY:
                dominant_class = k
                out[k] = 0
        if dominant_class >= 0:
            out[dominant_class] = -sum_vector(out, K)


def update_dual_probabilities(logits, previous_offset, targets, double negligible_probability,
                              int n_threads):
    """Return the new log Q and its divergence, and overwrite `logits` with weighted residuals.

    The weighted residuals are S (Q (1 + e) - T), with row weights S, logit errors e and targets T.

    `previous_offset` is the previous log Q, or None to start from softmax(`logits`). With two
    classes, `logits`, `previous_offset` and the returned log Q have one column, which is relative
    to class 0.
    """
    cdef DualUpdateJob job = DualUpdateJob.__new__(DualUpdateJob)
    cdef Index n_rows = len(logits)
    cdef double divergence = 0
    offset = np.empty(logits.shape, order="F")
    job.logits = logits
    job.offset = offset
    job.has_previous = previous_offset is not None
    if job.has_previous:
        job.previous_offset = previous_offset
    job.has_labels = targets.labels is not None
    if job.has_labels:
        job.labels = np.asarray(targets.labels, np.intp)
    else:
        job.probabilities = np.asarray(targets.probabilities, np.float64)
    job.weights = np.asarray(targets.get_row_weights(n_rows), np.float64)
    job.n_classes = targets.n_classes
    job.n_reference_classes = job.n_classes - logits.shape[1]
    job.smoothing = targets.smoothing
    job.negligible_probability = negligible_probability
    job.plan_partitions(
        logits.dtype, n_threads, CYCLES_PER_PROBABILITY * n_rows * job.n_classes, n_rows
    )
    job.reserve_scratch((1 + 5 * job.n_classes) * 8)
    job.run()
    for partition in range(job.n_partitions):
        divergence += (<double *>job.get_scratch(partition))[0]
    return offset, divergence
