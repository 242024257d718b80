"""The loss, gradient and Hessian from one pass over a dense X with no separate intercept.

W has shape (D + 1, K), and its last row is 0. The Hessian is for the reference-class
parameterization, in class-major order, so its order is (K - 1) D.
"""
cimport cython
cimport numpy as cnp
from libc.math cimport log
from libc.string cimport memcpy, memset
from scipy.linalg.cython_blas cimport blas_int, dsymv

from softlogit.kernels.runtime.allocation cimport (
    get_double_pointer,
    allocate_matrix,
    allocate_vector,
    allocate_zero_matrix,
)
from softlogit.kernels.linalg.lapack cimport factorize_cholesky_in_place, invert_cholesky_in_place
from softlogit.kernels.runtime.matrix_view cimport DenseView
from softlogit.kernels.hessian.class_pairs cimport (
    MIN_PRODUCT_BATCH_SIZE,
    compute_column_products,
    should_share_products,
    count_triangle_entries,
)
from softlogit.kernels.runtime.primitives cimport (
    ADD, OVERWRITE, PROBABILITY, RESIDUAL, PrefetchRange, Buffer, Index, MatmulArguments, Tile,
    Window,
)
from softlogit.kernels.loss.row_pass cimport TargetsView
from softlogit.kernels.runtime.parallel cimport Job, round_up, get_partition_start

cnp.import_array()

cdef enum:
    TILE_ROWS = 144
# The maximum total size of the Gram matrices. Each partition has a private copy of them, so this
# bound limits the number of partitions.
cdef Index MAX_TOTAL_GRAM_BYTES = 1 << 30


@cython.final
cdef class FisherInformation(Job):
    """A job that stores the probabilities and the class-pair Gram matrices of its last pass.

    Each `*_offset` attribute is a byte offset in the scratch memory of a partition.
    """
    cdef readonly object probabilities
    cdef DenseView X
    cdef TargetsView response
    cdef const double *W
    cdef const double *leverages
    cdef double *P
    cdef bint use_shared_products
    cdef Index n_classes, n_pairs, reference, stride, band_rows, pairs_stride
    cdef Index loss_offset, gradient_offset, grams_offset, rows_offset, columns_offset
    cdef Index logits_offset, probabilities_offset, logit_shift_offset
    cdef Index targets_offset, labels_offset, weights_offset, pair_weights_offset
    cdef Index left_operand_offset, transposed_weights_offset

    def __init__(self, X, TargetsView response, Index reference, int n_threads):
        self.X = DenseView(X)
        self.response = response
        self.reference = reference
        cdef Index N = self.X.n_rows, D = self.X.n_columns, K = response.n_classes
        cdef Index n_pairs = K * (K - 1) // 2, tile_column_bytes = 8 * TILE_ROWS
        cdef double cycles_per_row = n_pairs * D * (D + 16) / 16.0 + K * (D + 16) / 2.0
        self.plan_partitions(
            X.dtype, n_threads, N * cycles_per_row,
            min(N, MAX_TOTAL_GRAM_BYTES // (8 * n_pairs * D * D))
        )
        self.n_classes = K
        self.band_rows = 8 if D < 200 else 48
        # A stride that is a large power of two would map a column to a single cache set.
        self.stride = round_up(D, self.lanes)
        if self.stride % 64 == 0:
            self.stride += self.lanes
        self.use_shared_products = should_share_products(K)
        self.n_pairs = n_pairs
        self.pairs_stride = round_up(n_pairs, self.lanes)
        self.loss_offset = self.reserve_scratch(8)
        self.gradient_offset = self.reserve_scratch(K * self.stride * 8)
        n_sums = (
            count_triangle_entries(D) * self.pairs_stride
            if self.use_shared_products
            else n_pairs * D * self.stride
        )
        self.grams_offset = self.reserve_scratch(8 * n_sums)
        self.rows_offset = self.reserve_scratch(self.stride * tile_column_bytes)
        self.columns_offset = self.reserve_scratch(D * tile_column_bytes)
        self.logits_offset = self.reserve_scratch(K * tile_column_bytes)
        self.probabilities_offset = self.reserve_scratch(K * tile_column_bytes)
        self.logit_shift_offset = self.reserve_scratch(
            0 if response.offset is None else K * tile_column_bytes
        )
        self.targets_offset = self.reserve_scratch(
            0 if response.targets is None else K * tile_column_bytes
        )
        self.labels_offset = self.reserve_scratch(tile_column_bytes)
        self.weights_offset = self.reserve_scratch(tile_column_bytes)
        self.pair_weights_offset = self.reserve_scratch(
            (self.pairs_stride if self.use_shared_products else 1) * tile_column_bytes
        )
        self.left_operand_offset = self.reserve_scratch(
            (
                MIN_PRODUCT_BATCH_SIZE + D if self.use_shared_products else self.band_rows
            ) * tile_column_bytes
        )
        self.transposed_weights_offset = self.reserve_scratch(
            self.pairs_stride * tile_column_bytes if self.use_shared_products else 0
        )
        class_major_probabilities = allocate_matrix(K, N, cnp.NPY_DOUBLE)
        self.probabilities = class_major_probabilities.T
        self.P = get_double_pointer(class_major_probabilities)

    def evaluate(self, W):
        """Return the loss and its gradient at `W`, and update the Hessian."""
        cdef Index K = self.n_classes, k, i
        cdef int partition
        cdef double loss = 0
        cdef const double *sums
        self.W = get_double_pointer(W)
        self.leverages = NULL
        self.run()
        gradient = allocate_zero_matrix(self.X.n_columns + 1, K)
        cdef double *out = get_double_pointer(gradient)
        for partition in range(self.n_partitions):
            loss += (<double *>(self.get_scratch(partition) + self.loss_offset))[0]
            sums = <double *>(self.get_scratch(partition) + self.gradient_offset)
            for k in range(K):
                for i in range(self.X.n_columns):
                    out[i * K + k] += sums[k * self.stride + i]
        return loss, gradient

    def reweight_rows(self, leverages):
        """Recompute the Hessian with each row weight multiplied by 1 + leverages / 2.

        The probabilities remain those of the last call of `evaluate`.
        """
        self.leverages = get_double_pointer(leverages)
        self.run()

    def invert(self, min_pivots=None):
        """Return the inverse, the Cholesky pivots and the log determinant of the Hessian.

        Return None unless every pivot exceeds its entry of `min_pivots`, or 0 by default.
        """
        cdef Index order = (self.n_classes - 1) * self.X.n_columns, i
        covariance = allocate_zero_matrix(order, order)
        pivots = allocate_vector(order, cnp.NPY_DOUBLE)
        cdef double *H = get_double_pointer(covariance)
        cdef double *pivot = get_double_pointer(pivots)
        cdef const double *min_pivot = NULL if min_pivots is None else get_double_pointer(
            min_pivots
        )
        cdef double log_determinant = 0
        cdef bint is_definite
        with nogil:
            self.assemble_hessian(H)
            is_definite = factorize_cholesky_in_place(H, order)
            for i in range(order):
                pivot[i] = H[i * order + i] ** 2
                is_definite &= pivot[i] > (min_pivot[i] if min_pivot else 0)
                log_determinant += log(pivot[i])
            if is_definite:
                invert_cholesky_in_place(H, order, True)
        return (covariance, pivots, log_determinant) if is_definite else None

    def solve(self, covariance, gradient):
        """Overwrite `gradient` with its product with `covariance`, the inverse from `invert`.

        Return `gradient`, whose rows are centered to sum to zero.
        """
        cdef Index K = self.n_classes, D = self.X.n_columns, k, i
        cdef blas_int order = (K - 1) * D, increment = 1
        cdef double one = 1, zero = 0, mean
        scratch = allocate_vector(2 * order, cnp.NPY_DOUBLE)
        cdef double *right_hand_side = get_double_pointer(scratch)
        cdef double *solution = right_hand_side + order
        cdef double *G = get_double_pointer(gradient)
        for k in range(K - 1):
            for i in range(D):
                right_hand_side[k * D + i] = G[i * K + k + (k >= self.reference)]
        dsymv(
            "L", &order, &one, get_double_pointer(covariance), &order, right_hand_side, &increment,
            &zero, solution, &increment
        )
        for i in range(D):
            mean = 0
            for k in range(K - 1):
                mean += solution[k * D + i] / K
            G[i * K + self.reference] = -mean
            for k in range(K - 1):
                G[i * K + k + (k >= self.reference)] = solution[k * D + i] - mean
        return gradient

    cdef void run_partition(self, int partition) noexcept nogil:
        cdef char *scratch = self.get_scratch(partition)
        cdef Index N = self.X.n_rows, n_rows, k, i
        cdef Index first_row = get_partition_start(N, partition, self.n_partitions)
        cdef Index end_row = get_partition_start(N, partition + 1, self.n_partitions)
        cdef double *P = <double *>(scratch + self.probabilities_offset)
        cdef double *weights
        memset(scratch, 0, self.rows_offset)
        if self.use_shared_products:
            # The padding after the last class pair must be zero.
            memset(
                scratch + self.pair_weights_offset + self.n_pairs * TILE_ROWS * 8, 0,
                (self.pairs_stride - self.n_pairs) * TILE_ROWS * 8
            )
        while first_row < end_row and not self.is_cancelled:
            n_rows = min(<Index>TILE_ROWS, end_row - first_row)
            self.simd.load(
                &self.X.view, Window(first_row, n_rows, 0, self.X.n_columns),
                Buffer(scratch + self.rows_offset, self.stride),
                Buffer(scratch + self.columns_offset, TILE_ROWS), PrefetchRange(NULL, 0)
            )
            weights = self.load_columns(
                self.response.weights, scratch + self.weights_offset, first_row, n_rows
            )
            if self.leverages:
                for k in range(self.n_classes):
                    memcpy(P + k * TILE_ROWS, self.P + k * N + first_row, n_rows * 8)
                for i in range(n_rows):
                    (<double *>(scratch + self.weights_offset))[i] = (
                        (weights[i] if weights else 1) * (1 + self.leverages[first_row + i] / 2)
                    )
                weights = <double *>(scratch + self.weights_offset)
            else:
                self.add_residuals(scratch, first_row, n_rows, weights)
                for k in range(self.n_classes):
                    memcpy(self.P + k * N + first_row, P + k * TILE_ROWS, n_rows * 8)
            if self.use_shared_products:
                self.add_products(scratch, n_rows, weights)
            else:
                self.add_bands(scratch, n_rows, weights)
            first_row += n_rows

    cdef double *load_columns(
        self, DenseView source, char *buffer, Index first_row, Index n_rows
    ) noexcept nogil:
        if source is None:
            return NULL
        self.simd.load(
            &source.view, Window(first_row, n_rows, 0, source.n_columns), Buffer(NULL, 0),
            Buffer(buffer, TILE_ROWS), PrefetchRange(NULL, 0)
        )
        return <double *>buffer

    cdef void add_residuals(
        self, char *scratch, Index first_row, Index n_rows, const double *weights
    ) noexcept nogil:
        """Accumulate the loss and gradient of a tile, and store its probabilities in `scratch`."""
        cdef Index K = self.n_classes, D = self.X.n_columns, k
        cdef char *logits = scratch + self.logits_offset
        cdef Tile tile
        cdef MatmulArguments matmul_arguments = MatmulArguments(
            K, n_rows, D, self.W, 1, K, scratch + self.columns_offset, TILE_ROWS, logits, TILE_ROWS,
            OVERWRITE, PrefetchRange(NULL, 0)
        )
        self.simd.matmul(&matmul_arguments)
        for k in range(K):
            memcpy(
                scratch + self.probabilities_offset + k * TILE_ROWS * 8, logits + k * TILE_ROWS * 8,
                round_up(n_rows, self.lanes) * 8
            )
        memset(&tile, 0, sizeof(Tile))
        tile.n_rows = n_rows
        tile.stride = TILE_ROWS
        tile.n_classes = K
        tile.z_bias = self.W + D * K
        tile.offset = self.load_columns(
            self.response.offset, scratch + self.logit_shift_offset, first_row, n_rows
        )
        tile.labels = self.load_columns(
            self.response.labels, scratch + self.labels_offset, first_row, n_rows
        )
        tile.targets = self.load_columns(
            self.response.targets, scratch + self.targets_offset, first_row, n_rows
        )
        tile.weights = weights
        tile.smoothing = self.response.smoothing
        tile.output_kind = RESIDUAL
        tile.z = logits
        self.simd.softmax(&tile)
        (<double *>(scratch + self.loss_offset))[0] += tile.loss
        tile.output_kind = PROBABILITY
        tile.z = scratch + self.probabilities_offset
        self.simd.softmax(&tile)
        matmul_arguments = MatmulArguments(
            K, D, n_rows, logits, TILE_ROWS, 1, scratch + self.rows_offset, self.stride,
            scratch + self.gradient_offset, self.stride, ADD, PrefetchRange(NULL, 0)
        )
        self.simd.matmul(&matmul_arguments)

    cdef void add_bands(self, char *scratch, Index n_rows, const double *weights) noexcept nogil:
        """Add a tile to the Gram matrix of each class pair, in bands of the lower triangle.

        The Gram matrix of the pair k > j is sum_n s p_k p_j x x', where s is `weights`.
        """
        cdef Index D = self.X.n_columns, k, j, band_start
        cdef const double *P = <double *>(scratch + self.probabilities_offset)
        cdef const double *columns = <double *>(scratch + self.columns_offset)
        cdef double *gram = <double *>(scratch + self.grams_offset)
        cdef char *pair_weights = scratch + self.pair_weights_offset
        cdef char *weighted_band = scratch + self.left_operand_offset
        cdef MatmulArguments matmul_arguments = MatmulArguments(
            0, 0, n_rows, weighted_band, TILE_ROWS, 1, scratch + self.rows_offset, self.stride,
            NULL, self.stride, ADD, PrefetchRange(NULL, 0)
        )
        for k in range(1, self.n_classes):
            if self.poll_cancellation():
                return
            for j in range(k):
                self.simd.multiply(
                    1, n_rows, P + k * TILE_ROWS, 0, P + j * TILE_ROWS, 0, pair_weights
                )
                if weights:
                    self.simd.multiply(1, n_rows, pair_weights, 0, weights, 0, pair_weights)
                band_start = 0
                while band_start < D:
                    matmul_arguments.m = min(self.band_rows, D - band_start)
                    matmul_arguments.n = band_start + matmul_arguments.m
                    matmul_arguments.c = gram + band_start * self.stride
                    self.simd.multiply(
                        matmul_arguments.m, n_rows, columns + band_start * TILE_ROWS, TILE_ROWS,
                        pair_weights, 0, weighted_band
                    )
                    self.simd.matmul(&matmul_arguments)
                    band_start += self.band_rows
                gram += D * self.stride

    cdef void add_products(self, char *scratch, Index n_rows, const double *weights) noexcept nogil:
        """Accumulate the sums of `add_bands` as a matrix of feature pairs by class pairs."""
        cdef Index D = self.X.n_columns, pairs_stride = self.pairs_stride, band_start = 0, band_end
        cdef Index k
        cdef const double *P = <double *>(scratch + self.probabilities_offset)
        cdef const double *columns = <double *>(scratch + self.columns_offset)
        cdef double *grams = <double *>(scratch + self.grams_offset)
        cdef double *pair_weights = <double *>(scratch + self.pair_weights_offset)
        cdef double *products = <double *>(scratch + self.left_operand_offset)
        cdef MatmulArguments matmul_arguments = MatmulArguments(
            0, pairs_stride, n_rows, products, TILE_ROWS, 1,
            scratch + self.transposed_weights_offset, pairs_stride, NULL, pairs_stride, ADD,
            PrefetchRange(NULL, 0)
        )
        for k in range(1, self.n_classes):
            self.simd.multiply(
                k, n_rows, P, TILE_ROWS, P + k * TILE_ROWS, 0,
                pair_weights + count_triangle_entries(k - 1) * TILE_ROWS
            )
        if weights:
            self.simd.multiply(
                self.n_pairs, n_rows, pair_weights, TILE_ROWS, weights, 0, pair_weights
            )
        self.simd.store(
            pair_weights, TILE_ROWS, n_rows, pairs_stride, scratch + self.transposed_weights_offset
        )
        while band_start < D and not self.poll_cancellation():
            band_end = compute_column_products(
                self.simd, columns, D, n_rows, TILE_ROWS, band_start, products
            )
            matmul_arguments.m = count_triangle_entries(band_end) - count_triangle_entries(
                band_start
            )
            matmul_arguments.c = grams + count_triangle_entries(band_start) * pairs_stride
            self.simd.matmul(&matmul_arguments)
            band_start = band_end

    cdef double get_gram_entry(self, int partition, Index pair, Index i, Index m) noexcept nogil:
        """Return entry (i, m), with m <= i, of the Gram matrix of `pair` in `partition`."""
        cdef const double *grams = <double *>(self.get_scratch(partition) + self.grams_offset)
        if self.use_shared_products:
            return grams[(count_triangle_entries(i) + m) * self.pairs_stride + pair]
        return grams[(pair * self.X.n_columns + i) * self.stride + m]

    cdef void assemble_hessian(self, double *H) noexcept nogil:
        """Add the Hessian to the triangle of `H` that LAPACK reads.

        Block (k, j) is the negated Gram matrix of that pair, and diagonal block k is the sum of the
        matrices of all pairs that contain k.
        """
        cdef Index D = self.X.n_columns, order = (self.n_classes - 1) * D, k, j, i, m, k_start
        cdef Index j_start
        cdef double entry
        cdef int partition
        for k in range(self.n_classes):
            for j in range(k):
                k_start = (k - (k > self.reference)) * D
                j_start = (j - (j > self.reference)) * D
                for i in range(D):
                    for m in range(i + 1):
                        entry = 0
                        for partition in range(self.n_partitions):
                            entry += self.get_gram_entry(
                                partition, count_triangle_entries(k - 1) + j, i, m
                            )
                        if k != self.reference:
                            H[(k_start + m) * order + k_start + i] += entry
                        if j != self.reference:
                            H[(j_start + m) * order + j_start + i] += entry
                        if k != self.reference and j != self.reference:
                            H[(j_start + m) * order + k_start + i] = -entry
                            H[(j_start + i) * order + k_start + m] = -entry
