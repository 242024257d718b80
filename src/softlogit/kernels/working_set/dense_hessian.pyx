"""The sampled Hessian of a lasso's working set on a dense X. See `base` for the notation.

The inclusion probability of a row is proportional to its Hessian weight, and an included row is
weighted by the inverse of that probability.
"""
cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t
from libc.string cimport memcpy, memset

from softlogit.kernels.runtime.allocation cimport (
    allocate_matrix,
    allocate_owned_zeros,
    get_double_pointer,
)
from softlogit.kernels.runtime.matrix_view cimport DenseView
from softlogit.kernels.runtime.parallel cimport round_up
from softlogit.kernels.runtime.primitives cimport (
    ADD,
    Buffer,
    Index,
    MatmulArguments,
    StridedMatrix,
    Window,
)
from softlogit.kernels.working_set.base cimport HessianBand, find_class_index, hash_to_uniform
from softlogit.kernels.working_set.dense_columns cimport (
    GATHER_CYCLES,
    MATMUL_FMA_CYCLES,
    NO_PREFETCH,
    NULL_BUFFER,
    PANEL_ROWS,
    DenseColumnMatrix,
    copy_view,
    get_tile_column,
)

from softlogit.kernels.hessian.gram import compute_dense_gram

cnp.import_array()

# One matrix product fills this many rows of a Gram matrix, up to the diagonal.
cdef Index STRIP_ROWS = 24
# A two-class Hessian of at most this order has too few bands to balance the threads. It is computed
# as one Gram matrix, whose threads divide the rows of X.
cdef Index MAX_SINGLE_GRAM_ORDER = 360


cdef class DenseWorkingSetMatrix(DenseColumnMatrix):
    """A `DenseColumnMatrix` that also computes Hessians."""
    cdef DenseView coefficient_X  # This has the column of each coefficient.

    cdef int prepare_working_set(self) except -1:
        DenseColumnMatrix.prepare_working_set(self)
        self.coefficient_X = self.make_column_view(self.working_set_indices, self.n_coefficients)
        return 0

    cdef void read_rows(
        self, const int64_t *rows, Index n_rows, double *out, Index stride
    ) noexcept:
        cdef Index i
        for i in range(0, n_rows if self.n_working_features else 0, PANEL_ROWS):
            self.gather_rows(
                rows + i, min(<Index>PANEL_ROWS, n_rows - i), NULL, 0, self.n_working_features,
                Buffer(out + i * stride, stride)
            )
        for i in range(n_rows):
            out[i * stride + self.n_working_features] = self.has_intercept

    cdef double estimate_hessian_cycles(self, bint couples_classes, double n_sampled_rows) noexcept:
        cdef double cycles_per_row = 0, order
        cdef Index k, n_coupled
        for k in range(self.n_outputs):
            order = self.starts[k + 1] - self.starts[k]
            n_coupled = self.starts[k] if couples_classes else 0
            cycles_per_row += (
                order * (
                    2 * GATHER_CYCLES + MATMUL_FMA_CYCLES * (order / 2 + STRIP_ROWS / 2 + n_coupled)
                )
                + 40
            )
        return (
            min(n_sampled_rows, self.n_rows) * cycles_per_row + 10.0 * self.n_rows * self.n_outputs
        )

    cdef Index get_band_scratch_size(self) noexcept:
        cdef Index i, max_band_width = 0
        for i in range(self.n_bands):
            max_band_width = max(max_band_width, self.bands[i].last - self.bands[i].origin)
        return 3 * PANEL_ROWS * (max_band_width + 18)

    cdef int add_hessian_bands(
        self, const HessianBand *bands, Index n_bands, double n_sampled_rows
    ) except -1:
        if self.n_outputs > 1 or self.n_coefficients > MAX_SINGLE_GRAM_ORDER or (
            not self.n_working_features
            or self.has_cached_tiles() and self.n_working_features < self.n_features
        ):
            return DenseColumnMatrix.add_hessian_bands(self, bands, n_bands, n_sampled_rows)
        self.n_sampled_rows = n_sampled_rows
        cdef cnp.ndarray gram = self.compute_two_class_gram()
        cdef Index i, row
        for i in range(n_bands):
            for row in range(bands[i].first,
                             min(bands[i].last, self.n_working_features + self.has_intercept)):
                memcpy(bands[i].matrix + (row - bands[i].first) * bands[i].stride,
                       cnp.PyArray_GETPTR3(gram, 0, row, 0), (row + 1) * sizeof(double))
        return 0

    cdef cnp.ndarray compute_two_class_gram(self):
        """Return the Hessian of a problem with one output, with a leading axis of length 1."""
        cdef cnp.npy_intp[2] shape = [self.n_rows, 1]
        if self.n_sampled_rows >= self.n_rows:
            weights = cnp.PyArray_SimpleNewFromData(2, shape, cnp.NPY_DOUBLE, self.curvatures)
            return compute_dense_gram(self.working_X, weights, None, False, None, self.n_threads)
        cdef double scale = self.n_sampled_rows / self.curvature_sums[0]
        cdef list arrays = []
        cdef DenseView sample = copy_view(self.working_X, arrays)
        cdef Index i, n_rows = select_rows(self.curvatures, self.n_rows, scale, NULL)
        cdef int64_t *rows = <int64_t *>allocate_owned_zeros(arrays, n_rows + 1, sizeof(int64_t))
        select_rows(self.curvatures, self.n_rows, scale, rows)
        weights = allocate_matrix(n_rows, 1, cnp.NPY_DOUBLE)
        cdef double *row_weights = get_double_pointer(weights)
        for i in range(n_rows):
            row_weights[i] = max(self.curvatures[rows[i]], 1 / scale)
            if sample.view.rows:
                rows[i] = sample.view.rows[rows[i]]
        sample.view.rows = rows
        sample.n_rows = n_rows
        return compute_dense_gram(sample, weights, None, False, None, self.n_threads)

    cdef void fill_band(self, const HessianBand *band, double *scratch) noexcept nogil:
        cdef int64_t *rows = <int64_t *>scratch
        cdef double *row_weights = scratch + PANEL_ROWS
        cdef Index first_class = find_class_index(self, band.origin), i, k, n_rows = 0
        cdef Index end_class = self.n_outputs if self.couples_classes else first_class + 1
        cdef double total_curvature = 0, inclusion_probability = 1
        for k in range(first_class, end_class):
            total_curvature += self.curvature_sums[k]
        for i in range(self.n_rows):
            if self.n_sampled_rows < self.n_rows:
                inclusion_probability = 0
                for k in range(first_class, end_class):
                    inclusion_probability += self.curvatures[k * self.stride + i]
                inclusion_probability = min(
                    inclusion_probability * (self.n_sampled_rows / total_curvature), 1.0
                )
            if hash_to_uniform(i) < inclusion_probability:
                rows[n_rows] = i
                row_weights[n_rows] = 1 / inclusion_probability
                n_rows += 1
            if n_rows == PANEL_ROWS or n_rows and i == self.n_rows - 1:
                if self.poll_cancellation():
                    return
                self.add_panel(band, rows, row_weights, n_rows, row_weights + PANEL_ROWS)
                n_rows = 0

    cdef void gather_rows(
        self, const int64_t *rows, Index n_rows, const int32_t *working_set_indices, Index first,
        Index n_columns, Buffer panel
    ) noexcept nogil:
        """Copy `n_columns` columns of `rows` to `panel`, starting at `first`.

        `first` is a coefficient index, or a working set index if `working_set_indices` is NULL.
        """
        cdef StridedMatrix view = (
            self.coefficient_X.view if working_set_indices else self.working_X.view
        )
        cdef int64_t source_rows[PANEL_ROWS]
        cdef const double *row
        cdef double *out
        cdef Index i, j, index, tile_rows = self.tile_rows
        if self.has_cached_tiles():
            for i in range(n_rows):
                row = get_tile_column(self, rows[i] // tile_rows, 0) + rows[i] % tile_rows
                out = <double *>panel.data + i * panel.stride
                for j in range(n_columns):
                    index = working_set_indices[first + j] if working_set_indices else first + j
                    out[j] = row[index * tile_rows]
            return
        for i in range(n_rows):
            source_rows[i] = view.rows[rows[i]] if view.rows else rows[i]
        view.rows = source_rows
        self.simd.load(&view, Window(0, n_rows, first, n_columns), panel, NULL_BUFFER, NO_PREFETCH)

    cdef void add_panel(
        self, const HessianBand *band, const int64_t *rows, const double *row_weights, Index n_rows,
        double *panel
    ) noexcept nogil:
        """Add the Hessian of `rows`, weighted by `row_weights`, to `band`."""
        cdef Index n_columns = band.last - band.origin, stride = round_up(n_columns + 8, 8)
        cdef Index last_class = find_class_index(self, band.last - 1), i, k, start, first, last
        cdef Index n_strip_rows
        cdef double *weighted = panel + PANEL_ROWS * stride
        cdef double *coupled = weighted + PANEL_ROWS * stride
        cdef double *out
        cdef MatmulArguments matmul_arguments
        self.gather_rows(
            rows, n_rows, self.working_set_indices, band.origin, n_columns, Buffer(panel, stride)
        )
        for k in range(0 if self.couples_classes else last_class, last_class + 1):
            start = self.starts[k] - band.origin
            last = self.starts[k + 1] - band.origin
            for i in range(n_rows if last <= n_columns else 0):
                panel[i * stride + last - 1] = self.has_intercept
            for i in range(n_rows if k < last_class else 0):
                scale_vector(
                    coupled + i * stride + start, self.logit_updates[k * self.stride + rows[i]],
                    panel + i * stride + start, last - start
                )
        for k in range(last_class, find_class_index(self, band.first) - 1, -1):
            start = self.starts[k] - band.origin
            first = max(self.starts[k], band.first) - band.origin
            last = min(self.starts[k + 1], band.last) - band.origin
            out = band.matrix + (first + band.origin - band.first) * band.stride
            if start > 0:
                for i in range(n_rows):
                    scale_vector(
                        weighted + i * stride,
                        -row_weights[i] * self.logit_updates[k * self.stride + rows[i]],
                        panel + i * stride + first, last - first
                    )
                    # SIMD loads read up to 64 bytes past the last column.
                    memset(coupled + i * stride + start, 0, 64)
                matmul_arguments = MatmulArguments(
                    last - first, start, n_rows, weighted, 1, stride, coupled, stride, out,
                    band.stride, ADD, NO_PREFETCH
                )
                self.simd.matmul(&matmul_arguments)
            for i in range(n_rows):
                scale_vector(
                    weighted + i * stride,
                    row_weights[i] * self.curvatures[k * self.stride + rows[i]],
                    panel + i * stride + start, last - start
                )
            while first < last:
                n_strip_rows = min(STRIP_ROWS, last - first)
                matmul_arguments = MatmulArguments(
                    n_strip_rows, first + n_strip_rows - start, n_rows, panel + first, 1, stride,
                    weighted, stride, out + start, band.stride, ADD, NO_PREFETCH
                )
                self.simd.matmul(&matmul_arguments)
                first += n_strip_rows
                out += n_strip_rows * band.stride


cdef Index select_rows(const double *curvatures, Index n_rows, double scale,
                       int64_t *rows) noexcept:
    """Include each row with probability `scale` * `curvatures`, and return the number included.

    Their indices are written to `rows` unless it is NULL. It needs one more element than that.
    """
    cdef Index i, n_selected = 0
    with nogil:
        for i in range(n_rows):
            if rows:
                rows[n_selected] = i
            n_selected += hash_to_uniform(i) < scale * curvatures[i]
    return n_selected


cdef inline void scale_vector(
    double *out, double factor, const double *values, Index count
) noexcept nogil:
    cdef Index i
    for i in range(count):
        out[i] = factor * values[i]
