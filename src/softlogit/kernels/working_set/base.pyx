"""The base class for the passes of a lasso, which read only the columns of its working set.

The coefficients of class k have the indices from starts[k] to starts[k + 1]. Coefficient c belongs
to the feature features[working_set_indices[c]]. The last coefficient of each class is its
intercept, whose working set index is `n_working_features`. In a group lasso, every class has a
coefficient for every feature of the working set, in the same order. For a dense X that order is
increasing.

Arrays with one value for each row and class are class-major, with the classes `stride` elements
apart. In the formulas, s is the row weight, p the probability, t the target, h = s p (1 - p) the
Hessian weight, and u the change of the logits during coordinate descent.

A *slice* is the part of u for one class and one of `n_sweep_ranges` ranges of rows. If
`uses_slices` is set before `prepare_sweeps`, each slice can be processed by its own thread.
"""
import numpy as np

cimport numpy as cnp
from libc.float cimport DBL_MIN
from libc.math cimport fabs, sqrt
from libc.string cimport memset
from scipy.linalg.cython_blas cimport blas_int, dasum

from softlogit.kernels.runtime.allocation cimport allocate_owned_doubles, allocate_owned_zeros
from softlogit.kernels.runtime.matrix_view cimport DenseView
from softlogit.kernels.runtime.primitives cimport MAX_TILE_ROWS, RESIDUAL, Tile
from softlogit.kernels.runtime.parallel cimport get_partition_start

from softlogit.kernels.runtime.parallel import limit_partition_count

cnp.import_array()

cdef object FLOAT64_DTYPE = np.dtype(np.float64)
# The maximum number of rows in a tile. It is a multiple of the block size of `simd.gather`.
cdef Index MAX_WORKING_TILE_ROWS = 160
# If X has at least MIN_BALANCED_ENTRIES entries, tiles are shortened to no fewer than MIN_TILE_ROWS
# rows, so that all threads have the same number of tiles.
cdef Index MIN_TILE_ROWS = 80
cdef double MIN_BALANCED_ENTRIES = 2e5
# The float64 cycles for the softmax of one logit, and for one element of a vector multiply-add.
SOFTMAX_CYCLES_PER_ENTRY = 10
VECTOR_FMA_CYCLES = 0.33


cdef class WorkingSetMatrix(Job):
    """A design matrix X with its targets, and the residuals s (p - t) of the last pass.

    Each storage format of X is a subclass. `compute_full_gradient` fills `gradient` for all
    features and classes, and `gradient_norms` for all features. Its first call also fills
    `column_l1_norms` with sum s |x|, and `typical_magnitudes` with an outlier-resistant estimate of
    the magnitude of each column's nonzero entries.
    """

    def __init__(
        self, Index n_rows, Index n_features, targets, Index n_outputs, bint has_intercept,
        bint is_grouped, int n_threads
    ):
        self.arrays = []
        self.partition_arrays = []
        self.plan_partitions(FLOAT64_DTYPE, n_threads, 0, 1)
        self.loop = RangeLoop.__new__(RangeLoop, n_threads)
        self.n_column_blocks = 1
        self.n_sweep_ranges = 1
        self.n_rows = n_rows
        self.n_features = n_features
        self.n_outputs = n_outputs
        self.n_classes = targets.n_classes
        self.smoothing = targets.smoothing
        self.has_intercept = has_intercept
        self.has_offset = targets.offset is not None
        self.is_grouped = is_grouped and n_outputs > 1
        self.allocate_row_arrays(targets)
        self.gradient = allocate_owned_doubles(self.arrays, (n_features + 1) * n_outputs)
        self.gradient_norms = allocate_owned_doubles(
            self.arrays, 4 * (n_features + 1) + 2 * n_outputs
        )
        self.typical_magnitudes = self.gradient_norms + n_features + 1
        self.column_l1_norms = self.typical_magnitudes + n_features + 1
        self.nonzero_counts = self.column_l1_norms + n_features + 1
        self.bias = self.nonzero_counts + n_features + 1
        self.curvature_sums = self.bias + n_outputs
        self.typical_magnitudes[n_features] = 0.5
        self.needs_column_statistics = True

    cdef int allocate_row_arrays(self, targets) except -1:
        """Divide the rows into tiles, copy `targets`, and allocate the residuals."""
        cdef Index n_rows = self.n_rows, n_threads = self.n_threads
        self.n_tiles = (n_rows + MAX_WORKING_TILE_ROWS - 1) // MAX_WORKING_TILE_ROWS
        cdef double n_entries = <double>n_rows * self.n_features
        if self.n_tiles < 4 * n_threads and n_entries >= MIN_BALANCED_ENTRIES:
            self.n_tiles = max(
                self.n_tiles, min(round_up(self.n_tiles, n_threads), n_rows // MIN_TILE_ROWS)
            )
        self.tile_rows = round_up((n_rows - 1) // self.n_tiles + 1, 16)
        self.stride = self.n_tiles * self.tile_rows + 8  # This is never a multiple of a page.
        self.labels = copy_class_major(self, targets.labels)
        self.targets = copy_class_major(self, targets.probabilities)
        self.weights = copy_class_major(self, targets.weights)
        self.offset = copy_class_major(self, targets.offset)
        self.row_outputs = allocate_owned_doubles(self.arrays, self.n_classes * self.stride)
        self.residuals = self.row_outputs + (self.n_classes - self.n_outputs) * self.stride
        return 0

    cdef int run_task(
        self, Task task, double cycles, Index max_partitions, Index n_doubles
    ) except -1:
        """Run `task` in parallel.

        The memory of each partition holds a Tile, a sum for each class, and a buffer of `n_doubles`
        values that `get_partition_buffer` returns.
        """
        self.plan_partitions(FLOAT64_DTYPE, self.n_threads, cycles, max_partitions)
        self.task = task
        self.has_finish_phase = task == EVALUATE and self.n_column_blocks > 1
        self.partition_bytes = (
            round_up(sizeof(Tile), 64)
            + 8 * round_up(self.n_outputs, 8)
            + 8 * round_up(n_doubles, 16)
        )
        # For EVALUATE, the subclass has already limited the number of partitions.
        if self.n_partitions > 1 and task != EVALUATE:
            self.n_partitions = limit_partition_count(self.n_partitions, self.partition_bytes)
        if (
            not self.partition_arrays
            or len(self.partition_arrays[0]) < self.n_partitions * self.partition_bytes + 128
        ):
            self.partition_arrays = []
            self.partition_buffers = <char *>allocate_owned_zeros(
                self.partition_arrays, self.n_partitions, self.partition_bytes
            )
        return self.run()

    cdef double *get_partition_buffer(self, int partition) noexcept nogil:
        return get_class_sums(self, partition) + round_up(self.n_outputs, 8)

    cdef void run_partition(self, int partition) noexcept nogil:
        cdef Index i, cycle_index, k = 0
        cdef Tile *tile
        if self.task == EVALUATE:
            tile = get_partition_tile(self, partition)
            memset(tile, 0, <char *>self.get_partition_buffer(partition) - <char *>tile)
            self.evaluate_partition(partition)
        elif self.task == WORKING_SET_GRADIENT:
            self.compute_partition_gradient(partition)
        elif self.task == FULL_GRADIENT:
            self.compute_partition_full_gradient(partition)
        elif self.task == COMPUTE_HESSIAN_WEIGHTS:
            for i in range(
                get_partition_start(self.n_outputs, partition, self.n_partitions),
                get_partition_start(self.n_outputs, partition + 1, self.n_partitions)
            ):
                self.compute_class_hessian_weights(i, partition)
        elif self.task == COMPUTE_MOMENTS or self.task == COPY_SWEEP_COLUMNS:
            for i in range(
                find_coefficient_start(self, partition, self.n_partitions),
                find_coefficient_start(self, partition + 1, self.n_partitions)
            ):
                while i >= self.starts[k + 1]:
                    k += 1
                if i % 64 == 0 and self.poll_cancellation():
                    return
                if self.task == COMPUTE_MOMENTS:
                    self.compute_moments(k, i)
                else:
                    self.copy_sweep_column(k, i)
        else:
            for i in range(self.n_bands):
                # Later bands are longer, so assigning them in alternating order balances the load.
                cycle_index = i % (2 * self.n_partitions)
                if min(cycle_index, 2 * self.n_partitions - 1 - cycle_index) == partition:
                    self.fill_band(self.bands + i, self.get_partition_buffer(partition))

    cdef int set_working_set(
        self, Index n_working_features, const int64_t *features, const int64_t *starts,
        const int32_t *working_set_indices
    ) except -1:
        """Replace the working set.

        `features` is increasing and ends with the index of the intercept. The caller must keep the
        three arrays alive.
        """
        self.n_working_features = n_working_features
        self.features = features
        self.starts = starts
        self.working_set_indices = working_set_indices
        self.n_coefficients = starts[self.n_outputs]
        self.working_set_arrays = []
        return self.prepare_working_set()

    cdef double evaluate(self, const double *W, double *gradient) except? -1:
        """Return the loss at `W` and fill `gradient`. Both have `n_coefficients` values."""
        cdef double loss = 0
        cdef Index k
        cdef int partition
        self.W = W
        for k in range(self.n_outputs):
            self.bias[k] = W[self.starts[k + 1] - 1]
        self.working_gradient = gradient
        self.start_evaluation()
        for k in range(self.n_outputs):
            gradient[self.starts[k + 1] - 1] = 0
        for partition in range(self.n_partitions):
            loss += get_partition_tile(self, partition).loss
            for k in range(self.n_outputs if self.has_intercept else 0):
                gradient[self.starts[k + 1] - 1] += get_class_sums(self, partition)[k]
        self.finish_evaluation()
        return loss

    cdef void fill_residuals(self, int partition, Index first, Index last) noexcept nogil:
        """Replace the logits of rows [first, last), which exclude the intercept, by residuals."""
        cdef Tile *tile = get_partition_tile(self, partition)
        tile.output_kind = RESIDUAL
        tile.stride = self.stride
        tile.smoothing = self.smoothing
        tile.n_classes, tile.n_reference_classes = self.n_classes, self.n_classes - self.n_outputs
        tile.z_bias = self.bias
        tile.sums = get_class_sums(self, partition)
        while first < last:
            tile.n_rows = min(MAX_TILE_ROWS, last - first)
            tile.z = self.row_outputs + first
            tile.labels = offset_pointer(self.labels, first)
            tile.targets = offset_pointer(self.targets, first)
            tile.weights = offset_pointer(self.weights, first)
            tile.offset = offset_pointer(self.offset, first)
            self.simd.softmax(tile)
            first += tile.n_rows

    cdef int compute_full_gradient(self) except -1:
        self.start_full_gradient()
        self.needs_column_statistics = False
        return 0

    cdef void store_feature_gradient(
        self, Index feature, const double *gradient, Index stride
    ) noexcept nogil:
        """Store the gradient of `feature`, and its dual norm for the KKT check.

        `gradient` has `n_outputs` values, `stride` elements apart. The dual norm is the L2 norm for
        a group lasso, and the maximum norm otherwise.
        """
        cdef double max_abs = 0, sum_of_squares = 0, value
        cdef Index k
        for k in range(self.n_outputs):
            value = gradient[k * stride]
            self.gradient[feature * self.n_outputs + k] = value
            max_abs = max(max_abs, fabs(value))
            sum_of_squares += value * value
        self.gradient_norms[feature] = sqrt(sum_of_squares) if self.is_grouped else max_abs

    cdef int compute_hessian_weights(self, bint couples_classes) except -1:
        """Store h = s p (1 - p) in `curvatures` and sqrt(s) p in `logit_updates`.

        If `couples_classes` is true, later Hessians include the blocks between classes.
        """
        if not self.curvatures:
            self.curvatures = allocate_owned_doubles(self.arrays, self.n_outputs * self.stride)
            self.logit_updates = allocate_owned_doubles(self.arrays, self.n_outputs * self.stride)
        self.couples_classes = couples_classes and self.n_outputs > 1
        return self.run_task(COMPUTE_HESSIAN_WEIGHTS, self.pass_cycles, self.n_outputs, 0)

    cdef void compute_class_hessian_weights(self, Index k, int partition) noexcept nogil:
        cdef Index class_index = k + self.n_classes - self.n_outputs, i
        cdef const double *residuals = self.residuals + k * self.stride
        cdef double *h = self.curvatures + k * self.stride
        cdef double label_weight = 1 - self.smoothing
        cdef double uniform_weight = self.smoothing / self.n_classes
        cdef double *scaled_probabilities = self.logit_updates + k * self.stride
        cdef const double *targets = self.targets + class_index * self.stride if self.targets else h
        cdef double target, residual, class_label = class_index
        cdef blas_int n_rows = self.n_rows, increment = 1
        for i in range(0 if self.targets else self.n_rows):
            h[i] = 1.0 if self.labels[i] == class_label else 0.0
        # If t is 0 or 1, the residual p - t retains the relative precision of a small p or 1 - p.
        if self.weights:
            for i in range(self.n_rows):
                target = label_weight * targets[i] + uniform_weight
                residual = residuals[i] / max(self.weights[i], DBL_MIN)
                scaled_probabilities[i] = sqrt(self.weights[i]) * (target + residual)
                h[i] = self.weights[i] * fabs((target + residual) * ((1 - target) - residual))
        else:
            for i in range(self.n_rows):
                target = label_weight * targets[i] + uniform_weight
                residual = residuals[i]
                scaled_probabilities[i] = target + residual
                h[i] = fabs((target + residual) * ((1 - target) - residual))
        self.curvature_sums[k] = dasum(&n_rows, h, &increment)

    cdef int add_hessian_bands(
        self, const HessianBand *bands, Index n_bands, double n_sampled_rows
    ) except -1:
        """Add the lower triangle of the Hessian to `bands`, which must be zero.

        For a dense X, the Hessian is estimated from about `n_sampled_rows` rows.
        """
        self.bands = bands
        self.n_bands = n_bands
        self.n_sampled_rows = n_sampled_rows
        return self.run_task(
            FILL_HESSIAN_BANDS, self.estimate_hessian_cycles(self.couples_classes, n_sampled_rows),
            n_bands, self.get_band_scratch_size()
        )

    # Subclasses implement the following methods.

    cdef int prepare_working_set(self) except -1:
        """Prepare for a new working set, and update the estimated cycles of each operation."""

    cdef int start_evaluation(self) except -1:
        pass

    cdef void evaluate_partition(self, int partition) noexcept nogil:
        pass

    cdef int finish_evaluation(self) except -1:
        """Fill `working_gradient`, except for the intercepts."""

    cdef void compute_partition_gradient(self, int partition) noexcept nogil:
        pass

    cdef int start_full_gradient(self) except -1:
        pass

    cdef void compute_partition_full_gradient(self, int partition) noexcept nogil:
        pass

    cdef int prepare_sweeps(self, ColumnMoments moments, double max_entries) except -1:
        """Prepare for coordinate descent on each class, and fill `moments`."""

    cdef void compute_moments(self, Index k, Index coef_index) noexcept nogil:
        """Store the `moments` of coefficient `coef_index`, which belongs to class `k`."""

    cdef void copy_sweep_column(self, Index k, Index coef_index) noexcept nogil:
        """Copy the entries that coordinate descent reads from the column of `coef_index`."""

    cdef void reset_logit_update(self, Index k) noexcept nogil:
        """Set the logit update u of class `k` to 0."""

    cdef double compute_weighted_column_dot(self, Index k, Index coef_index) noexcept nogil:
        """Return the dot product x' diag(h) u for class `k` and the column x of `coef_index`."""

    cdef void add_scaled_column(self, Index k, Index coef_index, double step) noexcept nogil:
        """Add step * x to u for class `k`, where x is the column of `coef_index`."""

    # The five methods for slices require `supports_slices`.

    cdef Index count_slice_terms(self, Index k, Index row_range) noexcept nogil:
        """Return the number of entries of X that a sweep reads in a slice."""

    cdef void reset_slice(self, Index k, Index row_range) noexcept nogil:
        """Set the logit update u to 0 for class `k` and the rows of `row_range`."""

    cdef void compute_slice_dots(
        self, Index k, Index row_range, Index first, Index last, double *out
    ) noexcept nogil:
        """Set out[c] to x' diag(h) u on a slice, for each coefficient c in [first, last)."""

    cdef void add_slice_columns(
        self, Index k, Index row_range, Index first, Index last, const double *steps
    ) noexcept nogil:
        """Add steps[c] * x to a slice of u, for each coefficient c in [first, last)."""

    cdef double compute_slice_curvature(self, Index k, Index row_range) noexcept nogil:
        """Return the curvature u' diag(h) u for class `k` and the rows of `row_range`."""

    cdef void read_rows(
        self, const int64_t *rows, Index n_rows, double *out, Index stride
    ) noexcept:
        """Copy the working set columns of `rows` to `out`, followed by the intercept column.

        This method requires `supports_dual_correction`.
        """

    cdef double estimate_hessian_cycles(self, bint couples_classes, double n_sampled_rows) noexcept:
        pass

    cdef Index get_band_scratch_size(self) noexcept:
        """Return the number of doubles of scratch memory that `fill_band` needs."""

    cdef void fill_band(self, const HessianBand *band, double *scratch) noexcept nogil:
        pass


cdef inline Tile *get_partition_tile(WorkingSetMatrix X, int partition) noexcept nogil:
    return <Tile *>(X.partition_buffers + partition * X.partition_bytes)


cdef inline double *get_class_sums(WorkingSetMatrix X, int partition) noexcept nogil:
    return <double *>(
        X.partition_buffers + partition * X.partition_bytes + round_up(sizeof(Tile), 64)
    )


cdef inline const double *offset_pointer(const double *values, Index row) noexcept nogil:
    return values + row if values else NULL


cdef double *copy_class_major(WorkingSetMatrix X, array) except? NULL:
    """Return a class-major copy of `array` that `X` owns, or NULL if `array` is None."""
    if array is None:
        return NULL
    cdef DenseView source = DenseView(array)
    cdef double *out = allocate_owned_doubles(X.arrays, source.n_columns * X.stride)
    X.simd.load(
        &source.view, Window(0, X.n_rows, 0, source.n_columns), Buffer(NULL, 0),
        Buffer(out, X.stride), PrefetchRange(NULL, 0)
    )
    return out
