"""The change in the minimum of a quadratic model when one coefficient group replaces another.

Let M be the inverse Hessian on the support A, E = M H_Aj and D = H_jj - H_jA E. Adding group j
decreases the minimum by g' inv(D) g / 2. Removing group i then increases it by
v' inv(M_ii + E_i inv(D) E_i') v / 2, where v = W_i + E_i inv(D) g.

The blocks are factored here because they are too small and numerous for LAPACK calls.
"""
cimport numpy as cnp
from libc.math cimport sqrt

from softlogit.kernels.linalg.reductions cimport dot
from softlogit.kernels.runtime.allocation cimport (
    allocate_zero_matrix,
    get_double_pointer,
    get_index_pointer,
)
from softlogit.kernels.runtime.parallel cimport Job, get_partition_start
from softlogit.kernels.runtime.primitives cimport Index

cnp.import_array()

# A row is treated as linearly dependent if its pivot is below this fraction of its diagonal entry.
cdef double MIN_RELATIVE_PIVOT = 1e-13


cdef inline void factor_cholesky(double *L, Index size) noexcept nogil:
    """Overwrite `L` with its Cholesky factor, with the diagonal inverted.

    The diagonal entry of a linearly dependent row is set to 0.
    """
    cdef Index i
    cdef double pivot
    for i in range(size):
        solve_lower_triangular(L, size, L + i * size, i)
        pivot = L[i * size + i] - dot(L + i * size, L + i * size, i)
        if pivot > MIN_RELATIVE_PIVOT * L[i * size + i] > 0:
            L[i * size + i] = 1 / sqrt(pivot)
        else:
            L[i * size + i] = 0


cdef inline void solve_lower_triangular(const double *L, Index stride, double *x,
                                        Index count) noexcept nogil:
    cdef Index i
    for i in range(count):
        x[i] = (x[i] - dot(L + i * stride, x, i)) * L[i * stride + i]


cdef class SwapScoreJob(Job):
    """A job that scores every swap of a candidate group for a group in the support."""
    cdef const double *M
    cdef const double *E
    cdef const double *D
    cdef const double *W
    cdef const double *g
    cdef const Index *support_starts
    cdef const Index *candidate_starts
    cdef double *increases
    cdef double *decreases
    cdef Index n_blocks, support_size, candidates_size
    cdef Index n_groups, n_candidates, max_group_size

    cdef void run_partition(self, int partition) noexcept nogil:
        cdef Index block, j
        for j in range(get_partition_start(self.n_candidates, partition, self.n_partitions),
                       get_partition_start(self.n_candidates, partition + 1, self.n_partitions)):
            for block in range(self.n_blocks):
                if self.poll_cancellation():
                    return
                self.accumulate_scores(<double *>self.get_scratch(partition), block, j)

    cdef void accumulate_scores(self, double *L, Index block, Index j) noexcept nogil:
        """Add the scores of candidate `j` in model `block`. `L` is the start of the scratch."""
        cdef double *T = L + self.max_group_size * self.max_group_size
        cdef double *Q = T + self.max_group_size * self.max_group_size
        cdef double *y = Q + self.max_group_size * self.max_group_size
        cdef double *v = y + self.max_group_size
        cdef Index candidate_start = self.candidate_starts[j]
        cdef Index n = self.candidate_starts[j + 1] - candidate_start
        cdef Index i, group_start, m, a, b
        cdef Index support_size = self.support_size
        cdef Index candidates_size = self.candidates_size
        cdef Index row = block * candidates_size + candidate_start
        cdef const double *M = self.M + block * support_size * support_size
        for a in range(n):
            y[a] = self.g[row + a]
            for b in range(a + 1):
                L[a * n + b] = self.D[(row + a) * candidates_size + candidate_start + b]
        factor_cholesky(L, n)
        solve_lower_triangular(L, n, y, n)
        self.decreases[j] += dot(y, y, n) / 2
        for i in range(self.n_groups):
            group_start = self.support_starts[i]
            m = self.support_starts[i + 1] - self.support_starts[i]
            for a in range(m):
                for b in range(n):
                    T[a * n + b] = self.E[(row + b) * support_size + group_start + a]
                solve_lower_triangular(L, n, T + a * n, n)
                v[a] = self.W[block * support_size + group_start + a] + dot(T + a * n, y, n)
                for b in range(a + 1):
                    Q[a * m + b] = (
                        M[(group_start + b) * support_size + group_start + a]
                        + dot(T + a * n, T + b * n, n)
                    )
            factor_cholesky(Q, m)
            solve_lower_triangular(Q, m, v, m)
            self.increases[j * self.n_groups + i] += dot(v, v, m) / 2


def compute_swap_scores(M, cnp.ndarray E, D, W, g, support_starts, candidate_starts, int n_threads):
    """Return the decrease from adding each candidate, and the increase from then removing a group.

    The shapes are (n_candidates, 1) and (n_candidates, n_groups), and both are summed over a stack
    of models. `support_starts` and `candidate_starts` hold the first index of each group, followed
    by the end of the last. `E` is transposed. Only the lower triangles of the diagonal blocks of
    `D` are read.
    """
    cdef SwapScoreJob job = SwapScoreJob.__new__(SwapScoreJob)
    cdef Index group, size
    job.M = get_double_pointer(M)
    job.E = get_double_pointer(E)
    job.D = get_double_pointer(D)
    job.W = get_double_pointer(W)
    job.g = get_double_pointer(g)
    job.n_blocks = E.shape[0]
    job.candidates_size = E.shape[1]
    job.support_size = E.shape[2]
    job.support_starts = get_index_pointer(support_starts)
    job.candidate_starts = get_index_pointer(candidate_starts)
    job.n_groups = len(support_starts) - 1
    job.n_candidates = len(candidate_starts) - 1
    for group in range(job.n_groups):
        size = job.support_starts[group + 1] - job.support_starts[group]
        job.max_group_size = max(job.max_group_size, size)
    for group in range(job.n_candidates):
        size = job.candidate_starts[group + 1] - job.candidate_starts[group]
        job.max_group_size = max(job.max_group_size, size)
    decreases = allocate_zero_matrix(job.n_candidates, 1)
    increases = allocate_zero_matrix(job.n_candidates, job.n_groups)
    job.decreases = get_double_pointer(decreases)
    job.increases = get_double_pointer(increases)
    cycles = job.n_blocks * job.n_candidates * job.n_groups * (30.0 + job.max_group_size ** 3)
    job.plan_partitions(E.descr, n_threads, cycles, job.n_candidates)
    job.reserve_scratch((3 * job.max_group_size + 2) * job.max_group_size * 8)
    job.run()
    return decreases, increases
