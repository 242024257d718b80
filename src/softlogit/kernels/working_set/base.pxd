from libc.math cimport ldexp
from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t
from libc.string cimport memcpy

from softlogit.kernels.runtime.primitives cimport (
    FLOAT64,
    PrefetchRange,
    Buffer,
    Index,
    StridedMatrix,
    Window,
)
from softlogit.kernels.runtime.parallel cimport Job, round_up
from softlogit.kernels.working_set.range_loop cimport RangeLoop, find_balanced_start

cdef double SOFTMAX_CYCLES_PER_ENTRY, VECTOR_FMA_CYCLES

cdef enum Task:
    EVALUATE, WORKING_SET_GRADIENT, FULL_GRADIENT, COMPUTE_HESSIAN_WEIGHTS,
    COMPUTE_MOMENTS, COPY_SWEEP_COLUMNS, FILL_HESSIAN_BANDS

cdef struct ColumnMoments:
    # For each coefficient, the sums of h x and of h x^2, where h is the Hessian weight. The
    # `swept_` sums cover only the rows that coordinate descent reads.
    double *sums
    double *squares
    double *swept_sums
    double *swept_squares

cdef struct HessianBand:
    # Rows [first, last) of a block of the Hessian. The block begins at coefficient `origin`, and
    # `matrix` points to row `first`.
    Index origin, first, last, stride
    double *matrix


cdef class WorkingSetMatrix(Job):
    cdef list arrays, working_set_arrays, partition_arrays
    cdef RangeLoop loop
    cdef Index n_rows, n_features, n_classes, n_outputs, n_tiles, tile_rows, stride
    cdef bint has_intercept, has_offset, is_grouped
    cdef double smoothing
    cdef double *labels
    cdef double *targets
    cdef double *weights
    cdef double *offset
    cdef double *row_outputs
    cdef double *residuals
    cdef double *curvatures
    cdef double *logit_updates
    cdef double *curvature_sums
    cdef double *typical_magnitudes
    cdef double *column_l1_norms
    cdef double *nonzero_counts
    cdef double *gradient
    cdef double *gradient_norms

    cdef Index n_coefficients, n_working_features
    cdef const int64_t *starts
    cdef const int32_t *working_set_indices
    cdef const int64_t *features
    cdef int64_t *cumulative_costs
    cdef Index n_column_blocks, n_sweep_ranges
    cdef double pass_cycles, sweep_cycles, hessian_weight_cycles, full_gradient_cycles

    cdef Task task
    cdef char *partition_buffers
    cdef Index partition_bytes
    cdef const double *W
    cdef double *working_gradient
    cdef double *bias
    cdef ColumnMoments moments
    cdef Index n_bands
    cdef bint needs_column_statistics, couples_classes, supports_row_sampling
    cdef bint supports_slices, uses_slices
    cdef const HessianBand *bands
    cdef double n_sampled_rows

    cdef int allocate_row_arrays(self, targets) except -1
    cdef int run_task(
        self, Task task, double cycles, Index max_partitions, Index n_doubles
    ) except -1
    cdef double *get_partition_buffer(self, int partition) noexcept nogil
    cdef int set_working_set(
        self, Index n_working_features, const int64_t *features, const int64_t *starts,
        const int32_t *working_set_indices
    ) except -1
    cdef int prepare_working_set(self) except -1
    cdef double evaluate(self, const double *W, double *gradient) except? -1
    cdef int start_evaluation(self) except -1
    cdef void evaluate_partition(self, int partition) noexcept nogil
    cdef int finish_evaluation(self) except -1
    cdef void compute_partition_gradient(self, int partition) noexcept nogil
    cdef void fill_residuals(self, int partition, Index first, Index last) noexcept nogil
    cdef int compute_full_gradient(self) except -1
    cdef int start_full_gradient(self) except -1
    cdef void compute_partition_full_gradient(self, int partition) noexcept nogil
    cdef void store_feature_gradient(
        self, Index feature, const double *gradient, Index stride
    ) noexcept nogil
    cdef int compute_hessian_weights(self, bint couples_classes) except -1
    cdef void compute_class_hessian_weights(self, Index k, int partition) noexcept nogil
    cdef void compute_moments(self, Index k, Index coef_index) noexcept nogil
    cdef void copy_sweep_column(self, Index k, Index coef_index) noexcept nogil
    cdef int prepare_sweeps(self, ColumnMoments moments, double max_entries) except -1
    cdef void reset_logit_update(self, Index k) noexcept nogil
    cdef double compute_weighted_column_dot(self, Index k, Index coef_index) noexcept nogil
    cdef void add_scaled_column(self, Index k, Index coef_index, double step) noexcept nogil
    cdef Index count_slice_terms(self, Index k, Index row_range) noexcept nogil
    cdef void reset_slice(self, Index k, Index row_range) noexcept nogil
    cdef void compute_slice_dots(
        self, Index k, Index row_range, Index first, Index last, double *out
    ) noexcept nogil
    cdef void add_slice_columns(
        self, Index k, Index row_range, Index first, Index last, const double *steps
    ) noexcept nogil
    cdef double compute_slice_curvature(self, Index k, Index row_range) noexcept nogil
    cdef void read_rows(self, const int64_t *rows, Index n_rows, double *out, Index stride) noexcept
    cdef double estimate_hessian_cycles(self, bint couples_classes, double n_sampled_rows) noexcept
    cdef int add_hessian_bands(
        self, const HessianBand *bands, Index n_bands, double n_sampled_rows
    ) except -1
    cdef Index get_band_scratch_size(self) noexcept
    cdef void fill_band(self, const HessianBand *band, double *scratch) noexcept nogil


cdef inline void copy_row_major(
    WorkingSetMatrix X, const double *values, Index first_row, Index n_rows, double *out
) noexcept nogil:
    """Copy `n_rows` rows of the class-major `values` to `out`, padded to the SIMD width."""
    cdef StridedMatrix view = StridedMatrix(
        <char *>values, <char *>(values + X.n_outputs * X.stride), FLOAT64, 8, 8 * X.stride, NULL,
        NULL, NULL, NULL
    )
    X.simd.load(
        &view, Window(first_row, n_rows, 0, X.n_outputs),
        Buffer(out, round_up(X.n_outputs, X.lanes)), Buffer(NULL, 0), PrefetchRange(NULL, 0)
    )


cdef inline int32_t get_biased_exponent(double magnitude) noexcept nogil:
    """Return the binary exponent of `magnitude` plus 1023, or 0 if `magnitude` is 0."""
    cdef uint64_t bits
    memcpy(&bits, &magnitude, 8)
    return <int32_t>(bits >> 52)


cdef inline double estimate_typical_magnitude(double exponent_sum, double count) noexcept nogil:
    """Return about twice the geometric mean of `count` numbers, or 0 if `count` is 0.

    `exponent_sum` is the sum of their biased exponents.
    """
    return ldexp(3, <int>(exponent_sum / count + 0.5) - 1023) if count else 0


cdef inline bint has_threads_for_slices(WorkingSetMatrix X) noexcept nogil:
    """Return True if sweeps of whole classes would leave at least half of the threads idle."""
    return X.supports_slices and X.n_threads >= 2 * (1 if X.is_grouped else X.n_outputs)


cdef inline bint supports_dual_correction(WorkingSetMatrix X) noexcept nogil:
    """Return True for a group lasso whose rows and residuals can be read one at a time."""
    return X.is_grouped and X.supports_row_sampling and X.residuals != NULL


cdef inline Index find_class_index(WorkingSetMatrix X, Index coef_index) noexcept nogil:
    cdef Index k = 0
    while X.starts[k + 1] <= coef_index:
        k += 1
    return k


cdef inline Index find_coefficient_start(
    WorkingSetMatrix X, Index partition, Index n_partitions
) noexcept nogil:
    """Return the first coefficient of `partition`, balancing `X.cumulative_costs` among ranges."""
    return find_balanced_start(X.cumulative_costs, 0, X.n_coefficients, partition, n_partitions)


cdef inline double hash_to_uniform(Index row) noexcept nogil:
    """Return a deterministic pseudorandom number in [0, 1) for the index `row`."""
    cdef uint32_t bits = <uint32_t>row * 2654435761U
    bits = (bits ^ (bits >> 15)) * 2246822519U
    return (bits ^ (bits >> 13)) / 4294967296.0
