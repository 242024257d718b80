"""The coordinate descent of a lasso on a sparse X. See `base` for the notation."""
cimport numpy as cnp
from libc.math cimport sqrt
from libc.stdint cimport int32_t, int64_t
from libc.string cimport memset

from softlogit.kernels.runtime.allocation cimport allocate_owned_zeros
from softlogit.kernels.runtime.parallel cimport round_up
from softlogit.kernels.runtime.primitives cimport Index
from softlogit.kernels.working_set.base cimport COMPUTE_MOMENTS, COPY_SWEEP_COLUMNS, ColumnMoments
from softlogit.kernels.working_set.sparse_columns cimport SPARSE_ENTRY_CYCLES, SparseColumnMatrix

from softlogit.kernels.runtime.parallel import limit_partition_count

cnp.import_array()

# Sweeps omit each term h x^2 below a fraction of the mean term of its column. A group penalty adds
# curvature of its own, so it allows a larger fraction, and also the omission of each h below
# MIN_GROUP_CURVATURE_FRACTION times the mean of all h.
cdef double MIN_TERM_FRACTION = 0.2, MIN_GROUP_TERM_FRACTION = 0.5
cdef double MIN_GROUP_CURVATURE_FRACTION = 0.85
# The lower bound on the mean number of terms per column in a slice.
cdef double MIN_TERMS_PER_SLICE = 4

cdef enum:
    # In slices, the terms of a column are padded to whole chunks of this size. A loop over chunks
    # has no branch at the end of each short column, which would be mispredicted.
    CHUNK_TERMS = 4

cdef struct Term:
    int32_t row
    float value  # sqrt(h) x, divided by the norm of that column


cdef class SparseWorkingSetMatrix(SparseColumnMatrix):
    """A CSC matrix, with a float32 copy of the terms of its working set that sweeps read."""
    cdef Index term_capacity, sweep_range_rows
    cdef list term_arrays, segment_arrays
    cdef Term *terms
    cdef int32_t *chunk_coefficients
    cdef int64_t *term_starts
    cdef double *scales
    cdef double n_visited_entries, retained_fraction, min_term_fraction, min_curvature

    def __init__(self, *arguments):
        SparseColumnMatrix.__init__(self, *arguments)
        self.retained_fraction = 0.5
        self.supports_slices = True

    cdef int prepare_working_set(self) except -1:
        SparseColumnMatrix.prepare_working_set(self)
        cdef double n_visited_entries = self.cumulative_costs[self.n_coefficients] - self.n_outputs
        self.n_visited_entries = n_visited_entries + 1
        self.hessian_weight_cycles = 6 * SPARSE_ENTRY_CYCLES * n_visited_entries
        self.sweep_cycles = SPARSE_ENTRY_CYCLES * (
            self.retained_fraction * n_visited_entries + 40.0 * self.n_coefficients
        )
        self.term_starts = NULL
        return 0

    cdef inline Index get_sweep_index(self, Index k, Index coef_index) noexcept nogil:
        """Return the position of `coef_index` in the sweep order, which indexes `term_starts`.

        The terms of row range r follow at an offset of r * `n_coefficients`.
        """
        return (
            (coef_index - self.starts[k]) * self.n_outputs + k
            if self.is_grouped and not self.uses_slices
            else coef_index
        )

    cdef int prepare_sweeps(self, ColumnMoments moments, double max_entries) except -1:
        """Copy x sqrt(h) for coordinate descent, omitting the small terms, which are the majority.

        The threshold is raised until at most max(max_entries, 2 nnz) terms remain. All terms are
        omitted for a coefficient whose `moments.swept_squares` is nonzero on entry.
        """
        cdef Index n_segments = self.allocate_segments(), segment, k
        self.compute_hessian_weights(False)
        self.moments = moments
        self.min_curvature = 0
        self.min_term_fraction = MIN_GROUP_TERM_FRACTION if self.is_grouped else MIN_TERM_FRACTION
        for k in range(self.n_outputs if self.is_grouped else 0):
            self.min_curvature += (
                MIN_GROUP_CURVATURE_FRACTION * self.curvature_sums[k] / self.n_outputs / self.n_rows
            )
        while True:
            self.run_task(COMPUTE_MOMENTS, self.hessian_weight_cycles, self.n_coefficients, 0)
            for segment in range(n_segments):
                self.term_starts[segment + 1] += self.term_starts[segment]
            if self.term_starts[n_segments] <= max(max_entries, 2.0 * self.X.n_entries):
                break
            self.min_term_fraction *= 4
        if self.term_starts[n_segments] >= self.term_capacity:
            self.term_capacity = 1 + self.term_starts[n_segments] * 5 // 4
            self.term_arrays = []
            self.terms = <Term *>allocate_owned_zeros(
                self.term_arrays, self.term_capacity, sizeof(Term)
            )
            self.chunk_coefficients = NULL
        if self.uses_slices and not self.chunk_coefficients:
            self.chunk_coefficients = <int32_t *>allocate_owned_zeros(
                self.term_arrays, self.term_capacity // CHUNK_TERMS, sizeof(int32_t)
            )
        self.retained_fraction = self.term_starts[n_segments] / self.n_visited_entries
        self.run_task(COPY_SWEEP_COLUMNS, self.hessian_weight_cycles, self.n_coefficients, 0)
        self.sweep_cycles = SPARSE_ENTRY_CYCLES * (
            self.term_starts[n_segments] + 40.0 * self.n_coefficients
        )
        return 0

    cdef Index allocate_segments(self) except -1:
        """Set `n_sweep_ranges`, and return the number of pairs of a coefficient and a range."""
        cdef double mean_term_count = (
            self.retained_fraction * self.n_visited_entries / self.n_coefficients
        )
        cdef Index n_ranges = 1
        if self.uses_slices:
            n_ranges = limit_partition_count(
                <int>max(1.0, min(<double>(self.n_threads // self.n_outputs),
                                  mean_term_count / MIN_TERMS_PER_SLICE)),
                16.0 * self.n_coefficients
            )
        cdef Index n_segments = n_ranges * self.n_coefficients
        if not self.term_starts or n_ranges != self.n_sweep_ranges:
            self.segment_arrays = []
            self.term_starts = <int64_t *>allocate_owned_zeros(
                self.segment_arrays, n_segments + 1 + self.n_coefficients, 8
            )
            self.scales = <double *>(self.term_starts + n_segments + 1)
        self.n_sweep_ranges = n_ranges
        self.sweep_range_rows = round_up((self.n_rows - 1) // n_ranges + 1, 16)
        return n_segments

    cdef inline Index get_sweep_range_start(self, Index row_range) noexcept nogil:
        return min(row_range * self.sweep_range_rows, self.n_rows)

    cdef void compute_moments(self, Index k, Index coef_index) noexcept nogil:
        """Store the `moments` of `coef_index`, and count the terms that sweeps will read."""
        cdef const double *h = self.curvatures + k * self.stride
        cdef const int32_t *rows = self.rows
        cdef const double *values = self.values
        cdef Index j = self.features[self.working_set_indices[coef_index]]
        cdef Index first = self.column_starts[j], index, term_count = 0
        cdef Index last = self.column_starts[j + 1] if j < self.n_features else first
        cdef double weighted_sum = 0, sum_of_squares = 0, term, min_term
        cdef double min_curvature = self.min_curvature
        for index in range(first, last):
            term = h[rows[index]] * values[index]
            weighted_sum += term
            sum_of_squares += term * values[index]
        self.moments.sums[coef_index] = weighted_sum
        self.moments.squares[coef_index] = sum_of_squares
        min_term = self.min_term_fraction * sum_of_squares / (last - first)
        cdef int64_t *term_counts = self.term_starts + self.get_sweep_index(k, coef_index) + 1
        cdef Index row_range, end_row
        index = last if self.moments.swept_squares[coef_index] else first
        for row_range in range(self.n_sweep_ranges):
            end_row = self.get_sweep_range_start(row_range + 1)
            term_count = 0
            while index < last and rows[index] < end_row:
                term_count += is_significant_term(
                    h[rows[index]], values[index], min_term, min_curvature
                )
                index += 1
            term_counts[row_range * self.n_coefficients] = (
                round_up(term_count, CHUNK_TERMS) if self.uses_slices else term_count
            )

    cdef void copy_sweep_column(self, Index k, Index coef_index) noexcept nogil:
        cdef const double *h = self.curvatures + k * self.stride
        cdef const int32_t *rows = self.rows
        cdef const double *values = self.values
        cdef Index j = self.features[self.working_set_indices[coef_index]]
        cdef Index first = self.column_starts[j], index
        cdef Index last = self.column_starts[j + 1] if j < self.n_features else first
        cdef Index sweep_index = self.get_sweep_index(k, coef_index)
        cdef double weighted_sum = 0, sum_of_squares = 0, term, scale
        cdef double min_curvature = self.min_curvature
        cdef double min_term = self.min_term_fraction * self.moments.squares[coef_index] / (
            last - first
        )
        cdef Term *terms
        cdef Index row_range, segment, n_terms, n_padded_terms, end_row, i, next_index = first
        scale = sqrt(self.moments.squares[coef_index])
        for row_range in range(self.n_sweep_ranges):
            segment = row_range * self.n_coefficients + sweep_index
            terms = self.terms + self.term_starts[segment]
            n_padded_terms = self.term_starts[segment + 1] - self.term_starts[segment]
            end_row = self.get_sweep_range_start(row_range + 1)
            n_terms = 0
            # Each term is written, and overwritten if it is small, to avoid a mispredicted branch.
            while n_terms < n_padded_terms and next_index < last and rows[next_index] < end_row:
                terms[n_terms].row = <int32_t>(next_index - first)
                n_terms += is_significant_term(
                    h[rows[next_index]], values[next_index], min_term, min_curvature
                )
                next_index += 1
            for i in range(n_terms):
                index = first + terms[i].row
                term = h[rows[index]] * values[index]
                weighted_sum += term
                sum_of_squares += term * values[index]
                terms[i] = Term(rows[index], <float>(sqrt(h[rows[index]]) * values[index] / scale))
            if self.uses_slices:
                for i in range(n_terms, n_padded_terms):
                    terms[i] = Term(<int32_t>(end_row - 1), 0)
                for i in range(
                    self.term_starts[segment] // CHUNK_TERMS,
                    self.term_starts[segment + 1] // CHUNK_TERMS
                ):
                    self.chunk_coefficients[i] = <int32_t>coef_index
        self.moments.swept_sums[coef_index] = weighted_sum
        self.moments.swept_squares[coef_index] = sum_of_squares
        self.scales[sweep_index] = scale

    cdef inline float *get_logit_update(self, Index k) noexcept nogil:
        """Return the scaled logit update sqrt(h) u for class `k`.

        It is float32 because sweeps are limited by the cache, and the quadratic model needs little
        precision.
        """
        return <float *>self.logit_updates + k * self.stride

    cdef void reset_logit_update(self, Index k) noexcept nogil:
        memset(self.get_logit_update(k), 0, self.n_rows * sizeof(float))

    cdef double compute_weighted_column_dot(self, Index k, Index coef_index) noexcept nogil:
        cdef Index sweep_index = self.get_sweep_index(k, coef_index), row_range
        cdef float total = 0
        for row_range in range(self.n_sweep_ranges):
            total += compute_segment_dot(
                self.terms, self.term_starts + row_range * self.n_coefficients + sweep_index,
                self.get_logit_update(k)
            )
        return total * self.scales[sweep_index]

    cdef void add_scaled_column(self, Index k, Index coef_index, double step) noexcept nogil:
        cdef Index sweep_index = self.get_sweep_index(k, coef_index), row_range
        for row_range in range(self.n_sweep_ranges):
            add_segment(
                self.terms, self.term_starts + row_range * self.n_coefficients + sweep_index,
                <float>(step * self.scales[sweep_index]), self.get_logit_update(k)
            )

    cdef Index count_slice_terms(self, Index k, Index row_range) noexcept nogil:
        cdef const int64_t *term_starts = self.term_starts + row_range * self.n_coefficients
        return term_starts[self.starts[k + 1]] - term_starts[self.starts[k]]

    cdef void reset_slice(self, Index k, Index row_range) noexcept nogil:
        cdef Index first = self.get_sweep_range_start(row_range)
        memset(
            self.get_logit_update(k) + first, 0,
            (self.get_sweep_range_start(row_range + 1) - first) * sizeof(float)
        )

    cdef void compute_slice_dots(
        self, Index k, Index row_range, Index first, Index last, double *out
    ) noexcept nogil:
        cdef const int64_t *term_starts = self.term_starts + row_range * self.n_coefficients
        cdef const int32_t *coefficients = self.chunk_coefficients
        cdef const float *u = self.get_logit_update(k)
        cdef const Term *term = self.terms + term_starts[first]
        cdef Index chunk, index
        memset(out + first, 0, (last - first) * sizeof(double))
        for chunk in range(term_starts[first] // CHUNK_TERMS, term_starts[last] // CHUNK_TERMS):
            out[coefficients[chunk]] += (
                (term[0].value * u[term[0].row] + term[1].value * u[term[1].row])
                + (term[2].value * u[term[2].row] + term[3].value * u[term[3].row])
            )
            term += CHUNK_TERMS
        for index in range(first, last):
            out[index] *= self.scales[index]

    cdef void add_slice_columns(
        self, Index k, Index row_range, Index first, Index last, const double *steps
    ) noexcept nogil:
        cdef const int64_t *term_starts = self.term_starts + row_range * self.n_coefficients
        cdef const int32_t *coefficients = self.chunk_coefficients
        cdef const double *scales = self.scales
        cdef float *u = self.get_logit_update(k)
        cdef const Term *term = self.terms + term_starts[first]
        cdef Index chunk, i
        cdef float step
        for chunk in range(term_starts[first] // CHUNK_TERMS, term_starts[last] // CHUNK_TERMS):
            step = <float>(steps[coefficients[chunk]] * scales[coefficients[chunk]])
            for i in range(CHUNK_TERMS):
                u[term[i].row] += step * term[i].value
            term += CHUNK_TERMS

    cdef double compute_slice_curvature(self, Index k, Index row_range) noexcept nogil:
        cdef const float *logit_update = self.get_logit_update(k)
        cdef double total = 0
        cdef Index row
        for row in range(
            self.get_sweep_range_start(row_range), self.get_sweep_range_start(row_range + 1)
        ):
            total += <double>logit_update[row] * logit_update[row]
        return total


cdef inline float compute_segment_dot(
    const Term *terms, const int64_t *bounds, const float *vector
) noexcept nogil:
    """Return the dot product of terms[bounds[0]:bounds[1]] with the dense `vector`."""
    cdef const Term *term = terms + bounds[0]
    cdef const Term *end = terms + bounds[1]
    cdef float sum_0 = 0, sum_1 = 0, sum_2 = 0, sum_3 = 0
    while term + 4 <= end:
        sum_0 += term[0].value * vector[term[0].row]
        sum_1 += term[1].value * vector[term[1].row]
        sum_2 += term[2].value * vector[term[2].row]
        sum_3 += term[3].value * vector[term[3].row]
        term += 4
    while term < end:
        sum_0 += term.value * vector[term.row]
        term += 1
    return (sum_0 + sum_1) + (sum_2 + sum_3)


cdef inline void add_segment(
    const Term *terms, const int64_t *bounds, float factor, float *vector
) noexcept nogil:
    """Add `factor` times terms[bounds[0]:bounds[1]] to the dense `vector`."""
    cdef Index index
    for index in range(bounds[0], bounds[1]):
        vector[terms[index].row] += factor * terms[index].value


cdef inline bint is_significant_term(
    double h, double x, double min_term, double min_curvature
) noexcept nogil:
    return (h * x * x > min_term) & (h > min_curvature)
