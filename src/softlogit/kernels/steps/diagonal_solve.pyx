"""The diagonal preconditioner, with features centered on each class's curvature-weighted mean.

Arrays have shape (n_features + 1, n_outputs), with the intercept last. Centering decouples the
intercept. With h = sum_n s p (1 - p) and means m, the solution of M v = g is therefore
v_j = (g_j - m_j g_0) / variance_j and v_0 = g_0 / h - sum_j m_j v_j.
"""
from cython cimport floating
from libc.string cimport memset

from softlogit.kernels.linalg.reductions cimport dot, sum_vector
from softlogit.kernels.runtime.parallel cimport Job, get_data_pointer, get_partition_start
from softlogit.kernels.runtime.primitives cimport Index


cdef class DiagonalJob(Job):
    """A job that solves for `vector` in place, or builds the preconditioner if `vector` is NULL."""
    cdef void *means
    cdef void *inverses
    cdef void *vector
    cdef const double *strengths
    cdef Index n_features, n_outputs
    cdef bint should_center

    cdef int set_arguments(self, means, inverses, int n_threads) except -1:
        self.n_features = means.shape[0] - 1
        self.n_outputs = means.shape[1]
        self.means = get_data_pointer(means)
        self.inverses = get_data_pointer(inverses, means.dtype)
        self.plan_coefficient_partitions(means, n_threads)
        self.reserve_scratch(self.n_outputs * self.itemsize)
        return 0

    cdef void run_partition(self, int partition) noexcept nogil:
        if self.itemsize == 4 and self.vector:
            solve_rows(self, partition, <float *>self.vector)
        elif self.vector:
            solve_rows(self, partition, <double *>self.vector)
        elif self.itemsize == 4:
            invert_rows(self, partition, <float *>self.means)
        else:
            invert_rows(self, partition, <double *>self.means)


cdef void invert_rows(DiagonalJob job, int partition, floating *sums) noexcept nogil:
    cdef Index n_outputs = job.n_outputs
    cdef Index j, k
    cdef floating *squares = <floating *>job.inverses
    cdef floating *inverse_totals = squares + job.n_features * n_outputs
    # Because of cancellation, the error of a variance is this fraction of the sum of squares.
    cdef floating relative_error = 1e-5 if floating is float else 1e-13
    cdef floating min_strength = 1e-30 if floating is float else 1e-200
    cdef floating mean, strength, variance
    for j in range(get_partition_start(job.n_features, partition, job.n_partitions),
                   get_partition_start(job.n_features, partition + 1, job.n_partitions)):
        strength = <floating>job.strengths[j] + min_strength
        for k in range(n_outputs):
            mean = sums[j * n_outputs + k] * inverse_totals[k]
            variance = (
                (1 + relative_error) * squares[j * n_outputs + k] - mean * sums[j * n_outputs + k]
            )
            sums[j * n_outputs + k] = mean
            squares[j * n_outputs + k] = <floating>1 / (variance + strength)


cdef void solve_rows(DiagonalJob job, int partition, floating *vector) noexcept nogil:
    """Solve for the features of `partition`, and write their sum of m_j v_j to its scratch."""
    cdef Index n_outputs = job.n_outputs
    cdef Index j, k
    cdef floating *intercept = vector + job.n_features * n_outputs
    cdef floating *coupling = <floating *>job.get_scratch(partition)
    cdef floating *means
    cdef floating *inverses
    cdef floating *row
    cdef floating value, row_mean
    if n_outputs == 1:
        coupling[0] = solve_column(job, partition, vector)
        return
    memset(coupling, 0, n_outputs * sizeof(floating))
    for j in range(get_partition_start(job.n_features, partition, job.n_partitions),
                   get_partition_start(job.n_features, partition + 1, job.n_partitions)):
        means = <floating *>job.means + j * n_outputs
        inverses = <floating *>job.inverses + j * n_outputs
        row = vector + j * n_outputs
        row_mean = 0
        for k in range(n_outputs):
            value = (row[k] - means[k] * intercept[k]) * inverses[k]
            row[k] = value
            coupling[k] += means[k] * value
        if job.should_center:
            row_mean = sum_vector(row, n_outputs) / n_outputs
            for k in range(n_outputs):
                row[k] -= row_mean


cdef floating solve_column(DiagonalJob job, int partition, floating *vector) noexcept nogil:
    """Solve for the features of `partition` if n_outputs is 1, and return their sum of m_j v_j."""
    cdef Index first_feature = get_partition_start(job.n_features, partition, job.n_partitions)
    cdef Index j
    cdef Index end_feature = get_partition_start(job.n_features, partition + 1, job.n_partitions)
    cdef floating *means = <floating *>job.means
    cdef floating *inverses = <floating *>job.inverses
    cdef floating intercept = vector[job.n_features]
    for j in range(first_feature, end_feature):
        vector[j] = (vector[j] - means[j] * intercept) * inverses[j]
    return dot(means + first_feature, vector + first_feature, end_feature - first_feature)


def invert_moments(sums, squares, strengths, int n_threads):
    """Overwrite `sums` with the means, and `squares` with 1 / (variance + strength).

    The last row of `squares` must hold 1 / h already, or 0 where there is no intercept.
    """
    cdef DiagonalJob job = DiagonalJob.__new__(DiagonalJob)
    job.set_arguments(sums, squares, n_threads)
    job.strengths = <double *>get_data_pointer(strengths, "f8")
    job.run()


def solve_diagonal(means, inverses, vector, int n_threads, bint should_center=True):
    """Overwrite the gradient g in `vector` with the preconditioned gradient v = inv(M) g.

    `means` and `inverses` are the results of `invert_moments`. With `should_center` and
    n_outputs > 1, each row of v is centered to sum to 0, as suits the classes of a softmax.
    """
    cdef DiagonalJob job = DiagonalJob.__new__(DiagonalJob)
    job.set_arguments(means, inverses, n_threads)
    job.vector = get_data_pointer(vector, means.dtype)
    job.should_center = should_center
    job.run()
    if job.itemsize == 4:
        solve_intercept(job, <float *>job.vector)
    else:
        solve_intercept(job, <double *>job.vector)


cdef void solve_intercept(DiagonalJob job, floating *vector) noexcept:
    cdef Index start = job.n_features * job.n_outputs
    cdef Index k
    cdef int partition
    cdef double total = 0
    for k in range(job.n_outputs):
        vector[start + k] *= (<floating *>job.inverses)[start + k]
        for partition in range(job.n_partitions):
            vector[start + k] -= (<floating *>job.get_scratch(partition))[k]
        total += vector[start + k]
    if job.should_center and job.n_outputs > 1:
        for k in range(job.n_outputs):
            vector[start + k] -= total / job.n_outputs
