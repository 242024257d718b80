"""Logit variances and leverages, computed from the covariance of the coefficients.

For a row x with logits z and probabilities p, v_k is the variance of z_k - p'z.

Let d_kj = x' B_kj x be the variance of z_k - z_j, and m_k = sum_j d_kj p_j. Then v_k = m_k - p'm /
2. If the covariance is the inverse Hessian, h_k = p_k v_k is the leverage of that row and class,
which is used in the gradient of Firth's penalty.
"""
import numpy as np

cimport numpy as cnp
from libc.math cimport NAN
from libc.string cimport memcpy, memset

from softlogit.kernels.runtime.allocation cimport (
    get_double_pointer,
    allocate_zero_matrix,
    allocate_zero_vector,
)
from softlogit.kernels.runtime.matrix_view cimport DenseView
from softlogit.kernels.hessian.class_pairs cimport (
    MIN_PRODUCT_BATCH_SIZE,
    compute_column_products,
    should_share_products,
    count_triangle_entries,
)
from softlogit.kernels.runtime.primitives cimport (
    ADD,
    OVERWRITE,
    PrefetchRange,
    Buffer,
    Index,
    MatmulArguments,
    Window,
)
from softlogit.kernels.runtime.parallel cimport Job, round_up, get_partition_start

cnp.import_array()

cdef Index TILE_ROWS = 96
# A smaller pivot of `InfluenceJob` is roundoff: the row alone determines some coefficients.
cdef double MIN_DELETION_PIVOT = 1e-8


cdef class LogitVarianceJob(Job):
    """A job that computes the logit variances v from `X` and the quadratic forms B.

    Each row of `P` concatenates one or more probability vectors. Each `*_offset` attribute is a
    byte offset in the scratch memory of a partition.
    """
    cdef DenseView X, P
    cdef object quadratic_forms
    cdef double *B
    cdef double *out
    cdef bint use_shared_products
    cdef Index n_classes, band_rows, stride
    cdef Index rows_offset, columns_offset, band_offset, ones_offset, pair_variances_offset
    cdef Index probabilities_offset, variances_offset

    def __init__(self, X, P, Index n_classes, int n_threads):
        self.X = DenseView(X)
        self.P = DenseView(P)
        cdef Index D = self.X.n_columns, n_pairs = n_classes * (n_classes - 1) // 2
        cdef Index tile_column_bytes = 8 * TILE_ROWS
        cdef double cycles_per_row = n_pairs * (D * (D + 16) / 24.0 + 2) + 4 * self.P.n_columns
        self.plan_partitions(P.dtype, n_threads, self.X.n_rows * cycles_per_row, self.X.n_rows)
        self.n_classes, self.use_shared_products = n_classes, should_share_products(n_classes)
        if self.use_shared_products:
            self.band_rows = MIN_PRODUCT_BATCH_SIZE + D
        else:
            self.band_rows = 8 if D < 200 else 48
        self.quadratic_forms = allocate_zero_matrix(n_pairs * D, D)
        self.B = get_double_pointer(self.quadratic_forms)
        self.stride = round_up(D, self.lanes)
        self.rows_offset = self.reserve_scratch(self.stride * tile_column_bytes)
        self.columns_offset = self.reserve_scratch(D * tile_column_bytes)
        self.band_offset = self.reserve_scratch(self.band_rows * tile_column_bytes)
        self.ones_offset = self.reserve_scratch(self.band_rows * 8)
        self.pair_variances_offset = self.reserve_scratch(
            (n_pairs if self.use_shared_products else 1) * tile_column_bytes
        )
        self.probabilities_offset = self.reserve_scratch(self.P.n_columns * tile_column_bytes)
        self.variances_offset = self.reserve_scratch(self.P.n_columns * tile_column_bytes)

    cdef int compute_quadratic_forms(self, covariance, Index omitted_class) except -1:
        """Store B_kj for each k > j as a lower triangle with doubled off-diagonal entries.

        The triangle is packed if `use_shared_products` is true. `covariance` has the axes (class,
        feature, class, feature). It excludes `omitted_class`, whose coefficients are fixed, unless
        `omitted_class` equals the number of classes.
        """
        cdef Index K = self.n_classes, D = self.X.n_columns, order = (K - (omitted_class < K)) * D
        cdef Index k, j, i, m, k_start, j_start, row_start
        cdef const double *M = get_double_pointer(covariance)
        cdef double *B = self.B
        cdef double entry
        for k in range(K):
            for j in range(k):
                k_start = (k - (k > omitted_class)) * D
                j_start = (j - (j > omitted_class)) * D
                for i in range(D):
                    row_start = count_triangle_entries(i) if self.use_shared_products else i * D
                    for m in range(i + 1):
                        if j == omitted_class:
                            entry = M[(k_start + i) * order + k_start + m]
                        elif k == omitted_class:
                            entry = M[(j_start + i) * order + j_start + m]
                        else:
                            entry = (
                                (
                                    M[(k_start + i) * order + k_start + m]
                                    - M[(k_start + i) * order + j_start + m]
                                )
                                + (
                                    M[(j_start + i) * order + j_start + m]
                                    - M[(j_start + i) * order + k_start + m]
                                )
                            )
                        B[row_start + m] = entry if m == i else 2 * entry
                B += D * D
        return 0

    cdef void run_partition(self, int partition) noexcept nogil:
        cdef char *scratch = self.get_scratch(partition)
        cdef Index first_row = get_partition_start(self.X.n_rows, partition, self.n_partitions)
        cdef Index n_rows, i
        cdef Index end_row = get_partition_start(self.X.n_rows, partition + 1, self.n_partitions)
        for i in range(self.band_rows):
            (<double *>(scratch + self.ones_offset))[i] = 1
        while first_row < end_row and not self.is_cancelled:
            n_rows = min(TILE_ROWS, end_row - first_row)
            self.simd.load(
                &self.X.view, Window(first_row, n_rows, 0, self.X.n_columns),
                Buffer(scratch + self.rows_offset, self.stride),
                Buffer(scratch + self.columns_offset, TILE_ROWS), PrefetchRange(NULL, 0)
            )
            self.simd.load(
                &self.P.view, Window(first_row, n_rows, 0, self.P.n_columns), Buffer(NULL, 0),
                Buffer(scratch + self.probabilities_offset, TILE_ROWS), PrefetchRange(NULL, 0)
            )
            self.compute_tile_variances(scratch, n_rows)
            self.store_tile_results(partition, first_row, n_rows)
            first_row += n_rows

    cdef void compute_pair_variances(self, char *scratch, Index pair, Index n_rows) noexcept nogil:
        """Compute x' B x for class pair `pair` and each row of the tile, in bands of the triangle.
        """
        cdef Index D = self.X.n_columns, band_start = 0, n_band_rows
        cdef char *columns = scratch + self.columns_offset
        cdef char *band = scratch + self.band_offset
        cdef MatmulArguments matmul_arguments
        while band_start < D:
            n_band_rows = min(self.band_rows, D - band_start)
            matmul_arguments = MatmulArguments(
                n_band_rows, n_rows, band_start + n_band_rows, self.B + (pair * D + band_start) * D,
                D, 1, columns, TILE_ROWS, band, TILE_ROWS, OVERWRITE, PrefetchRange(NULL, 0)
            )
            self.simd.matmul(&matmul_arguments)
            self.simd.multiply(
                n_band_rows, n_rows, band, TILE_ROWS, columns + band_start * TILE_ROWS * 8,
                TILE_ROWS, band
            )
            matmul_arguments = MatmulArguments(
                1, n_rows, n_band_rows, scratch + self.ones_offset, 0, 1, band, TILE_ROWS,
                scratch + self.pair_variances_offset, TILE_ROWS, ADD if band_start else OVERWRITE,
                PrefetchRange(NULL, 0)
            )
            self.simd.matmul(&matmul_arguments)
            band_start += n_band_rows

    cdef void compute_all_pair_variances(self, char *scratch, Index n_rows) noexcept nogil:
        """Compute x' B x for all class pairs, from the shared products of the features."""
        cdef Index D = self.X.n_columns, band_start = 0, band_end
        cdef double *band = <double *>(scratch + self.band_offset)
        cdef const double *columns = <double *>(scratch + self.columns_offset)
        cdef MatmulArguments matmul_arguments
        while band_start < D and not self.poll_cancellation():
            band_end = compute_column_products(
                self.simd, columns, D, n_rows, TILE_ROWS, band_start, band
            )
            matmul_arguments = MatmulArguments(
                count_triangle_entries(self.n_classes - 1), n_rows,
                count_triangle_entries(band_end) - count_triangle_entries(band_start),
                self.B + count_triangle_entries(band_start), D * D, 1, band, TILE_ROWS,
                scratch + self.pair_variances_offset, TILE_ROWS, ADD if band_start else OVERWRITE,
                PrefetchRange(NULL, 0)
            )
            self.simd.matmul(&matmul_arguments)
            band_start = band_end

    cdef void compute_tile_variances(self, char *scratch, Index n_rows) noexcept nogil:
        cdef Index K = self.n_classes, n_sets = self.P.n_columns // K, pair = 0, set_index, k, j, i
        cdef double *pair_variances = <double *>(scratch + self.pair_variances_offset)
        cdef double *P = <double *>(scratch + self.probabilities_offset)
        cdef double *V = <double *>(scratch + self.variances_offset)
        cdef double *mean_variance = pair_variances
        memset(V, 0, self.P.n_columns * TILE_ROWS * 8)
        if self.use_shared_products:
            self.compute_all_pair_variances(scratch, n_rows)
        for k in range(K):
            if self.poll_cancellation():
                return
            for j in range(k):
                if self.use_shared_products:
                    pair_variances = (
                        <double *>(scratch + self.pair_variances_offset) + pair * TILE_ROWS
                    )
                else:
                    self.compute_pair_variances(scratch, pair, n_rows)
                self.retain_pair_variances(scratch, pair, pair_variances)
                for set_index in range(n_sets):
                    add_product(
                        V + (set_index * K + k) * TILE_ROWS, pair_variances,
                        P + (set_index * K + j) * TILE_ROWS, n_rows
                    )
                    add_product(
                        V + (set_index * K + j) * TILE_ROWS, pair_variances,
                        P + (set_index * K + k) * TILE_ROWS, n_rows
                    )
                pair += 1
        for set_index in range(n_sets):
            memset(mean_variance, 0, n_rows * 8)
            for k in range(set_index * K, (set_index + 1) * K):
                add_product(mean_variance, V + k * TILE_ROWS, P + k * TILE_ROWS, n_rows)
            for k in range(set_index * K, (set_index + 1) * K):
                for i in range(n_rows):
                    V[k * TILE_ROWS + i] = max(V[k * TILE_ROWS + i] - mean_variance[i] / 2, 0.0)

    cdef void retain_pair_variances(
        self, char *scratch, Index pair, const double *pair_variances
    ) noexcept nogil:
        """Receive the d_kj of one class pair, for a subclass that needs all of them."""

    cdef void store_tile_results(self, int partition, Index first_row, Index n_rows) noexcept nogil:
        self.simd.store(
            self.get_scratch(partition) + self.variances_offset, TILE_ROWS, n_rows,
            self.P.n_columns, self.out + first_row * self.P.n_columns
        )


cdef inline void add_product(
    double *total, const double *a, const double *b, Index length
) noexcept nogil:
    cdef Index i
    for i in range(length):
        total[i] += a[i] * b[i]


def compute_logit_variances(X, covariance, P, int n_threads):
    """Return the logit variances v of the rows of `X`, given the coefficients' `covariance`.

    The result has the shape of `P`, which is (n_rows, n_probability_sets, n_classes).
    """
    cdef LogitVarianceJob job = LogitVarianceJob(
        X, P.reshape(len(P), -1), len(covariance), n_threads
    )
    job.compute_quadratic_forms(covariance, len(covariance))
    out = np.empty(P.shape)
    job.out = get_double_pointer(out)
    job.run()
    return out


cdef class Leverages(LogitVarianceJob):
    """A job that stores the leverage h = sum_k h_k of each row in `row_leverages`.

    `P` is not copied, so each run uses its current values.
    """
    cdef readonly object row_leverages
    cdef object gradient_buffer
    cdef DenseView weights
    cdef double *sums

    def __init__(self, X, P, weights, int n_threads):
        LogitVarianceJob.__init__(self, X, P, P.shape[1], n_threads)
        self.weights = None if weights is None else DenseView(weights)
        self.row_leverages = allocate_zero_vector(self.X.n_rows, cnp.NPY_DOUBLE)
        self.gradient_buffer = allocate_zero_matrix(self.n_partitions * self.n_classes, self.stride)
        self.out = get_double_pointer(self.row_leverages)
        self.sums = get_double_pointer(self.gradient_buffer)

    def add_gradient(self, covariance, Index reference, gradient):
        """Add the gradient of Firth's penalty to `gradient`.

        The term for class k is sum_n s_n (h_n p_nk - h_nk) x_n / 2, where s is the row weight.
        `covariance` excludes the class `reference`.
        """
        cdef Index K = self.n_classes, k, i
        cdef int partition
        cdef double *total = get_double_pointer(gradient)
        self.compute_quadratic_forms(covariance, reference)
        memset(self.sums, 0, self.n_partitions * K * self.stride * 8)
        self.run()
        for partition in range(self.n_partitions):
            for k in range(K):
                for i in range(self.X.n_columns):
                    total[i * K + k] += self.sums[(partition * K + k) * self.stride + i]

    def get_max_leverage(self):
        cdef double max_leverage = 0
        cdef Index i
        for i in range(self.X.n_rows):
            max_leverage = max(max_leverage, self.out[i])
        return max_leverage

    cdef void store_tile_results(self, int partition, Index first_row, Index n_rows) noexcept nogil:
        cdef char *scratch = self.get_scratch(partition)
        cdef double *P = <double *>(scratch + self.probabilities_offset)
        cdef double *V = <double *>(scratch + self.variances_offset)
        cdef double *leverages = self.out + first_row
        cdef double *row_weights = <double *>(scratch + self.pair_variances_offset)
        cdef Index K = self.n_classes, k, i
        memset(leverages, 0, n_rows * 8)
        for k in range(K):
            add_product(leverages, V + k * TILE_ROWS, P + k * TILE_ROWS, n_rows)
        for k in range(K):
            for i in range(n_rows):
                V[k * TILE_ROWS + i] = (
                    P[k * TILE_ROWS + i] * (leverages[i] - V[k * TILE_ROWS + i]) / 2
                )
        if self.weights is not None:
            self.simd.load(
                &self.weights.view, Window(first_row, n_rows, 0, 1), Buffer(NULL, 0),
                Buffer(row_weights, TILE_ROWS), PrefetchRange(NULL, 0)
            )
            self.simd.multiply(K, n_rows, V, TILE_ROWS, row_weights, 0, V)
        cdef MatmulArguments matmul_arguments = MatmulArguments(
            K, self.X.n_columns, n_rows, V, TILE_ROWS, 1, scratch + self.rows_offset, self.stride,
            self.sums + partition * K * self.stride, self.stride, ADD, PrefetchRange(NULL, 0)
        )
        self.simd.matmul(&matmul_arguments)


cdef class InfluenceJob(LogitVarianceJob):
    """A job that stores each row's leverage, and the squared length of its deletion step.

    With C_kj = (v_k + v_j - d_kj) / 2, the row's weight s and its weighted residuals r, let u solve
    (I - s diag(p) C) u = r. Newton's step on the other rows then has the squared length u'Cu, in
    the metric of the Hessian. That matrix is a diagonal similarity transform of a positive
    semidefinite one, so elimination needs no pivoting. Each loop over i runs over a tile's rows.
    """
    cdef const double *weights
    cdef const double *residuals
    cdef Index retained_pairs_offset, system_offset, multipliers_offset

    def __init__(self, X, P, int n_threads):
        cdef Index K = P.shape[1], tile_column_bytes = 8 * TILE_ROWS
        LogitVarianceJob.__init__(self, X, P, K, n_threads)
        self.retained_pairs_offset = self.reserve_scratch(K * (K - 1) // 2 * tile_column_bytes)
        self.system_offset = self.reserve_scratch(K * (K + 1) * tile_column_bytes)
        self.multipliers_offset = self.reserve_scratch(tile_column_bytes)

    cdef void retain_pair_variances(
        self, char *scratch, Index pair, const double *pair_variances
    ) noexcept nogil:
        memcpy(self.get_pair_variances(scratch, pair), pair_variances, 8 * TILE_ROWS)

    cdef inline double *get_pair_variances(self, char *scratch, Index pair) noexcept nogil:
        return <double *>(scratch + self.retained_pairs_offset) + pair * TILE_ROWS

    cdef inline double *get_entry(self, char *scratch, Index k, Index j) noexcept nogil:
        """Return entry (k, j) of the linear system. Its last column is the right-hand side."""
        return <double *>(scratch + self.system_offset) + (k * (self.n_classes + 1) + j) * TILE_ROWS

    cdef void build_system(self, char *scratch, Index first_row, Index n_rows) noexcept nogil:
        """Build the linear system, and store the leverages."""
        cdef Index K = self.n_classes, k, j, i
        cdef double *P = <double *>(scratch + self.probabilities_offset)
        cdef double *V = <double *>(scratch + self.variances_offset)
        cdef const double *weights = self.weights + first_row
        cdef double *entry
        cdef double *d
        for k in range(K):
            for i in range(n_rows):
                P[k * TILE_ROWS + i] *= weights[i]
                self.get_entry(scratch, k, K)[i] = self.residuals[(first_row + i) * K + k]
            for j in range(K):
                entry = self.get_entry(scratch, k, j)
                if j == k:
                    for i in range(n_rows):
                        entry[i] = 1 - P[k * TILE_ROWS + i] * V[k * TILE_ROWS + i]
                    continue
                d = self.get_pair_variances(
                    scratch, count_triangle_entries(max(k, j) - 1) + min(k, j)
                )
                for i in range(n_rows):
                    entry[i] = (
                        P[k * TILE_ROWS + i] * (d[i] - V[k * TILE_ROWS + i] - V[j * TILE_ROWS + i])
                    ) / 2
            add_product(self.out + first_row, P + k * TILE_ROWS, V + k * TILE_ROWS, n_rows)

    cdef void solve_system(self, char *scratch, Index n_rows) noexcept nogil:
        """Overwrite the right-hand side with u, which is NaN if the system is singular."""
        cdef Index K = self.n_classes, pivot_index, k, j, i
        cdef double *multipliers = <double *>(scratch + self.multipliers_offset)
        cdef double *pivots
        cdef double *entry
        for pivot_index in range(K):
            if self.poll_cancellation():
                return
            # Each pivot is replaced by minus its reciprocal, so that every update is an addition.
            pivots = self.get_entry(scratch, pivot_index, pivot_index)
            for i in range(n_rows):
                pivots[i] = -1 / pivots[i] if pivots[i] > MIN_DELETION_PIVOT else NAN
            for k in range(pivot_index + 1, K):
                entry = self.get_entry(scratch, k, pivot_index)
                for i in range(n_rows):
                    multipliers[i] = entry[i] * pivots[i]
                for j in range(pivot_index + 1, K + 1):
                    add_product(
                        self.get_entry(scratch, k, j), multipliers,
                        self.get_entry(scratch, pivot_index, j), n_rows
                    )
        for pivot_index in range(K - 1, -1, -1):
            pivots = self.get_entry(scratch, pivot_index, pivot_index)
            entry = self.get_entry(scratch, pivot_index, K)
            for i in range(n_rows):
                multipliers[i] = entry[i] * pivots[i]
                entry[i] = -multipliers[i]
            for k in range(pivot_index):
                add_product(
                    self.get_entry(scratch, k, K), multipliers,
                    self.get_entry(scratch, k, pivot_index), n_rows
                )

    cdef void store_tile_results(self, int partition, Index first_row, Index n_rows) noexcept nogil:
        cdef char *scratch = self.get_scratch(partition)
        cdef Index K = self.n_classes, pair = 0, k, j, i
        cdef double *squared_lengths = self.out + self.X.n_rows + first_row
        cdef double *u_k
        cdef double *u_j
        cdef double *d
        self.build_system(scratch, first_row, n_rows)
        self.solve_system(scratch, n_rows)
        # The entries of u sum to 0, so u'Cu = -sum_{k > j} u_k u_j d_kj.
        for k in range(K):
            for j in range(k):
                u_k, u_j = self.get_entry(scratch, k, K), self.get_entry(scratch, j, K)
                d = self.get_pair_variances(scratch, pair)
                for i in range(n_rows):
                    squared_lengths[i] -= u_k[i] * u_j[i] * d[i]
                pair += 1


def compute_row_influence(X, covariance, P, weights, residuals, int n_threads):
    """Return the leverages and the squared deletion steps of `InfluenceJob`, in two rows.

    `covariance` is the inverse Hessian, and `residuals` has the shape of `P`.
    """
    cdef InfluenceJob job = InfluenceJob(X, P, n_threads)
    job.compute_quadratic_forms(covariance, len(covariance))
    out = allocate_zero_matrix(2, len(P))
    job.out = get_double_pointer(out)
    job.weights = get_double_pointer(weights)
    job.residuals = get_double_pointer(residuals)
    job.run()
    return out
