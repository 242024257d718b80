"""The loss and its gradient on an X of 16-bit integers, in integer arithmetic.

With 32-bit accumulators, the other operand can have about ten bits. That is too few for W or the
residuals R, but sufficient for their changes between calls. The pass therefore caches X W and X' R,
and adds the products of X with the quantized changes. The quantization error is carried into the
next change, so it is proportional to the last step and does not accumulate.
"""
cimport numpy as cnp
from libc.stdint cimport int16_t
from libc.string cimport memcpy, memset

from softlogit.kernels.loss.row_pass cimport RowPass, TargetsView
from softlogit.kernels.runtime.allocation cimport (
    allocate_like,
    allocate_owned_doubles,
    allocate_owned_zeros,
    get_double_pointer,
)
from softlogit.kernels.runtime.matrix_view cimport DenseView
from softlogit.kernels.runtime.parallel cimport (
    Job,
    get_data_pointer,
    get_integer_primitives,
    get_partition_start,
    round_up,
)
from softlogit.kernels.runtime.primitives cimport (
    INT16,
    LOGIT_OPERAND_STRIDE,
    MAX_LOGIT_COLUMNS,
    MAX_TILE_ROWS,
    SUM_OPERAND_STRIDE,
    Index,
    IntegerMatmulArguments,
    IntegerPrimitives,
    PrefetchRange,
)

cnp.import_array()

# A tile and the tile being prefetched must fit in the L2 cache together.
cdef Index TILE_BYTES = 128 * 1024

# The number of features of one class in each block of the parallel reduction of the sums.
cdef enum:
    REDUCTION_BLOCK_FEATURES = 64


cdef class Int16Pass(RowPass):
    """A `RowPass` over X = (Q - center) * scale, where Q is an int16 matrix.

    The coefficients of Q are scale * W. All coefficient arrays here are class-major, as is each
    tile of the logits and residuals.
    """
    cdef const IntegerPrimitives *integer_simd
    cdef DenseView X
    cdef list memory_owner
    cdef Index padded_features, n_chunks, n_tiles, base_scratch_bytes
    # These are byte offsets in the scratch memory of a partition.
    cdef Index row_pointers_offset, changes_offset, scales_offset, totals_offset
    # The variance of the logit error from the last quantization, summed over the classes.
    cdef readonly double logit_variance
    cdef float *means  # The column means of Q.
    cdef float *variances  # The column variances of Q.
    cdef float *exact_coef  # The coefficients of Q, which are scale * W.
    cdef float *quantized_coef  # The sum of the quantized changes of `exact_coef`.
    cdef int16_t *coef_changes  # The last quantized change, in chunks of columns.
    cdef float *change_scales  # The scale of each chunk and class of `coef_changes`.
    cdef float *logits
    cdef float *residuals  # The sum of the quantized changes of R.
    cdef double *totals  # The cached product Q' R.
    # For each partition, the dot product of `totals` and `exact_coef - quantized_coef`.
    cdef double *loss_corrections
    # For each class, the mean and the variance of the logit error from the last quantization.
    cdef double *error_means
    cdef double *error_variances

    def __init__(self, DenseView X, sample, TargetsView targets_view, Index n_outputs,
                 int n_threads):
        """Allocate the caches of the coefficients, logits, residuals and sums for `X`.

        `sample` holds a subset of the rows of Q, from which the column means and variances are
        estimated. The memory of Q must be followed by 32 elements of padding.
        """
        self.integer_simd = get_integer_primitives()
        if not (self.integer_simd and X.view.storage == INT16 and X.view.column_stride == 2
                and X.view.center and not X.view.columns):
            raise TypeError(
                "X must be a standardized row-major int16 view with no column subset, on a CPU "
                f"with AVX2 or VNNI; got itemsize {X.itemsize}, column stride "
                f"{X.view.column_stride} and HAS_INT16_KERNELS={self.integer_simd != NULL}."
            )
        cdef Index n_features = X.n_columns
        cdef Index n_coefficients, j
        self.X = X
        self.targets_view = targets_view
        self.n_rows = X.n_rows
        self.n_outputs = n_outputs
        self.tile_rows = min(max(TILE_BYTES // (2 * n_features) // 32 * 32, 64), 128)
        self.stride = self.tile_rows
        self.n_tiles = (X.n_rows - 1) // self.tile_rows + 1
        cdef double cycles = X.n_rows * (n_features * (1.0 + n_outputs) / 10 + 3 * n_outputs)
        self.plan_partitions(
            cnp.PyArray_DescrFromType(cnp.NPY_FLOAT), n_threads, cycles, self.n_tiles
        )
        self.padded_features = round_up(n_features, 32) | 32
        self.n_chunks = (n_features - 1) // MAX_LOGIT_COLUMNS + 1

        owner = []
        self.memory_owner = owner
        n_coefficients = n_outputs * self.padded_features
        self.means = <float *>allocate_owned_zeros(owner, n_features, 4)
        self.variances = <float *>allocate_owned_zeros(owner, n_features, 4)
        moments = sample.mean(axis=0), sample.var(axis=0)
        cdef const double *means = get_double_pointer(moments[0])
        cdef const double *variances = get_double_pointer(moments[1])
        for j in range(n_features):
            self.means[j] = <float>means[j]
            self.variances[j] = <float>variances[j]
        self.exact_coef = <float *>allocate_owned_zeros(owner, n_coefficients, 4)
        self.quantized_coef = <float *>allocate_owned_zeros(owner, n_coefficients, 4)
        self.coef_changes = <int16_t *>allocate_owned_zeros(
            owner, self.n_chunks * n_outputs * LOGIT_OPERAND_STRIDE, 2
        )
        self.change_scales = <float *>allocate_owned_zeros(owner, self.n_chunks * n_outputs, 4)
        self.logits = <float *>allocate_owned_zeros(
            owner, self.n_tiles * self.tile_rows * n_outputs, 4
        )
        self.residuals = <float *>allocate_owned_zeros(
            owner, self.n_tiles * self.tile_rows * n_outputs, 4
        )
        self.totals = allocate_owned_doubles(owner, n_coefficients)
        self.loss_corrections = allocate_owned_doubles(owner, self.n_partitions)
        self.error_means = allocate_owned_doubles(owner, n_outputs)
        self.error_variances = allocate_owned_doubles(owner, n_outputs)
        self.row_pointers_offset = self.reserve_scratch(MAX_TILE_ROWS * sizeof(void *))
        self.changes_offset = self.reserve_scratch(n_outputs * SUM_OPERAND_STRIDE * 2)
        self.scales_offset = self.reserve_scratch(n_outputs * 4)
        self.totals_offset = self.reserve_scratch(n_coefficients * 4)
        self.base_scratch_bytes = self.scratch_bytes

    def compute_loss_and_gradient(self, cnp.ndarray W):
        """Return the loss and its gradient at a float32 `W`.

        The loss and the gradient have only three correct digits on the first call, and whenever `W`
        differs greatly from the `W` of the previous call.
        """
        cdef Index n_features = self.X.n_columns
        cdef Index n_outputs = self.n_outputs
        cdef Index j, k
        if not (W.ndim == 2 and W.shape[0] == n_features + 1 and W.shape[1] == n_outputs):
            raise TypeError(
                f"W must have shape {(n_features + 1, n_outputs)}; got {(<object>W).shape}."
            )
        cdef QuantizeJob job = QuantizeJob.__new__(QuantizeJob)
        job.W = <float *>get_data_pointer(W, "f4")
        bias_buffer = allocate_like(W)
        gradient = allocate_like(W)
        job.biases = <float *>get_data_pointer(bias_buffer) + n_features * n_outputs
        job.int16_pass = self
        job.plan_partitions(W.descr, self.n_threads, 12.0 * n_features * n_outputs, n_outputs)
        job.run()
        self.logit_variance = 0
        for k in range(n_outputs):
            self.logit_variance += self.error_variances[k]

        self.set_arguments(self.targets_view, "residual", bias_buffer, None, None, gradient, None)
        self.scratch_bytes = self.base_scratch_bytes
        cdef double loss = self.run_pass()[0]
        cdef float *sums = <float *>self.sums
        cdef float *intercept_gradient = sums + n_features * n_outputs
        cdef float shift
        # This first-order correction converts the loss at the quantized W to the loss at W.
        for partition in range(self.n_partitions):
            loss += self.loss_corrections[partition]
        for k in range(n_outputs):
            loss -= self.error_means[k] * intercept_gradient[k]
        for j in range(n_features):
            shift = <float>(self.X.view.center[j] * self.X.view.scale[j])
            if shift:
                for k in range(n_outputs):
                    sums[j * n_outputs + k] -= shift * intercept_gradient[k]
        return loss, gradient

    cdef void quantize_class(self, const float *W, Index k, float *bias) noexcept nogil:
        """Quantize the change of class `k`, and write its `bias` and the moments of its error.

        The bias cancels the mean logit error. Otherwise the quantization errors would add up along
        the column means, which is the direction of largest curvature.
        """
        cdef Index n_features = self.X.n_columns
        cdef Index n_outputs = self.n_outputs
        cdef Index j, chunk, first_column
        cdef float *exact = self.exact_coef + k * self.padded_features
        cdef float *quantized = self.quantized_coef + k * self.padded_features
        cdef double shift = 0, bias_correction = 0, variance = 0, error
        for j in range(n_features):
            exact[j] = <float>(self.X.view.scale[j] * W[j * n_outputs + k])
        for chunk in range(self.n_chunks):
            first_column = chunk * MAX_LOGIT_COLUMNS
            self.change_scales[chunk * n_outputs + k] = self.integer_simd.quantize_changes(
                exact + first_column, quantized + first_column,
                min(MAX_LOGIT_COLUMNS, n_features - first_column), True,
                self.coef_changes + (chunk * n_outputs + k) * LOGIT_OPERAND_STRIDE,
            )
        for j in range(n_features):
            shift += self.X.view.center[j] * exact[j]
            error = exact[j] - quantized[j]
            bias_correction += self.means[j] * error
            variance += self.variances[j] * error * error
        self.error_means[k] = bias_correction
        self.error_variances[k] = variance
        bias[0] = <float>(W[n_features * n_outputs + k] - shift + bias_correction)

    cdef Index get_first_row(self, int partition) noexcept nogil:
        return min(
            self.n_rows,
            get_partition_start(self.n_tiles, partition, self.n_partitions) * self.tile_rows,
        )

    cdef void begin_partition(self, char *scratch) noexcept nogil:
        memset(scratch + self.totals_offset, 0, self.n_outputs * self.padded_features * 4)

    cdef const char *get_row_pointer(self, Index row) noexcept nogil:
        row = min(row, self.n_rows - 1)
        row = self.X.view.rows[row] if self.X.view.rows else row
        return self.X.view.data + row * self.X.view.row_stride

    cdef PrefetchRange get_prefetch_range(self, Index first_row, Index segment,
                                          Index n_segments) noexcept nogil:
        """Return part `segment` of the `n_segments` parts of the next tile, for prefetching.

        The range is empty if the rows of that tile span more than 2 * `tile_rows` rows of Q.
        """
        cdef const char *start = self.get_row_pointer(first_row + self.tile_rows)
        cdef Index n_bytes = self.get_row_pointer(first_row + 2 * self.tile_rows) - start
        if not 0 < n_bytes <= 2 * self.tile_rows * self.X.view.row_stride:
            return PrefetchRange(NULL, 0)
        return PrefetchRange(
            start + get_partition_start(n_bytes, segment, n_segments), n_bytes // n_segments
        )

    cdef void compute_logits(self, char *scratch, Index first_row, Index n_rows, char *z,
                             char *u) noexcept nogil:
        cdef const int16_t **rows = <const int16_t **>(scratch + self.row_pointers_offset)
        cdef IntegerMatmulArguments args
        cdef Index i, chunk
        for i in range(round_up(n_rows, 4)):
            rows[i] = <const int16_t *>self.get_row_pointer(first_row + i)
        args.rows = rows
        args.n_rows = n_rows
        args.n_outputs = self.n_outputs
        args.out = self.logits + first_row * self.n_outputs
        args.out_stride = self.stride
        for chunk in range(self.n_chunks):
            args.first_column = chunk * MAX_LOGIT_COLUMNS
            args.n_columns = min(MAX_LOGIT_COLUMNS, self.n_features - args.first_column)
            args.operand = self.coef_changes + chunk * self.n_outputs * LOGIT_OPERAND_STRIDE
            args.operand_scales = self.change_scales + chunk * self.n_outputs
            args.prefetch_range = self.get_prefetch_range(first_row, chunk, 2 * self.n_chunks)
            self.integer_simd.add_logits(&args)
        memcpy(z, args.out, self.n_outputs * self.stride * 4)

    cdef void accumulate_sums(self, char *scratch, Index first_row, Index n_rows,
                              char *row_outputs) noexcept nogil:
        cdef int16_t *residual_changes = <int16_t *>(scratch + self.changes_offset)
        cdef float *scales = <float *>(scratch + self.scales_offset)
        cdef float *quantized = self.residuals + first_row * self.n_outputs
        cdef Index k
        for k in range(self.n_outputs):
            scales[k] = self.integer_simd.quantize_changes(
                <float *>row_outputs + k * self.stride, quantized + k * self.stride, n_rows, False,
                residual_changes + k * SUM_OPERAND_STRIDE,
            )
        cdef IntegerMatmulArguments args = IntegerMatmulArguments(
            <const int16_t **>(scratch + self.row_pointers_offset), n_rows, 0, self.n_features,
            self.n_outputs, residual_changes, scales, <float *>(scratch + self.totals_offset),
            self.padded_features, self.get_prefetch_range(first_row, 1, 2),
        )
        self.integer_simd.add_sums(&args)

    cdef void finish_partition(self, int partition) noexcept nogil:
        """Add the changes from all partitions to `totals`, for one range of blocks."""
        cdef Index n_blocks = (
            ((self.n_features - 1) // REDUCTION_BLOCK_FEATURES + 1) * self.n_outputs
        )
        cdef Index block, j, k, start, first_feature, end_feature
        cdef float *sums = <float *>self.sums
        cdef double *totals
        cdef float *changes
        cdef double correction = 0
        cdef int source
        for block in range(get_partition_start(n_blocks, partition, self.n_partitions),
                           get_partition_start(n_blocks, partition + 1, self.n_partitions)):
            k = block % self.n_outputs
            first_feature = block // self.n_outputs * REDUCTION_BLOCK_FEATURES
            end_feature = min(first_feature + REDUCTION_BLOCK_FEATURES, self.n_features)
            start = k * self.padded_features
            totals = self.totals + start
            for source in range(self.n_partitions):
                changes = <float *>(self.get_scratch(source) + self.totals_offset) + start
                for j in range(first_feature, end_feature):
                    totals[j] += changes[j]
            for j in range(first_feature, end_feature):
                sums[j * self.n_outputs + k] = <float>(self.X.view.scale[j] * totals[j])
                correction += totals[j] * (
                    self.exact_coef[start + j] - self.quantized_coef[start + j]
                )
        self.loss_corrections[partition] = correction


cdef class QuantizeJob(Job):
    """A job that calls `quantize_class` of `int16_pass` for each class."""
    cdef Int16Pass int16_pass
    cdef const float *W
    cdef float *biases

    cdef void run_partition(self, int partition) noexcept nogil:
        cdef Index n_outputs = self.int16_pass.n_outputs, k
        for k in range(get_partition_start(n_outputs, partition, self.n_partitions),
                       get_partition_start(n_outputs, partition + 1, self.n_partitions)):
            self.int16_pass.quantize_class(self.W, k, self.biases + k)
