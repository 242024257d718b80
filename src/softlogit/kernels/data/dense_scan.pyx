"""Parallel single-pass operations on a dense array."""
import numpy as np

cimport numpy as cnp
from libc.math cimport fabs
from libc.stdint cimport int16_t, int32_t, int64_t
from libc.string cimport memcpy

from softlogit.kernels.runtime.allocation cimport (
    get_double_pointer,
    get_index_pointer,
    allocate_aligned,
    allocate_matrix,
    allocate_vector,
    allocate_zero_matrix,
    allocate_zero_vector,
)
from softlogit.kernels.runtime.matrix_view cimport DenseView
from softlogit.kernels.runtime.primitives cimport PrefetchRange, Buffer, Index, Window
from softlogit.kernels.runtime.parallel cimport Job, get_data_pointer, round_up, get_partition_start

cnp.import_array()

FLOAT64_DTYPE = np.dtype(np.float64)
# The shape of a window in a copy. Rows shorter than MIN_ROW_COPY_LENGTH are not copied
# individually.
cdef Index WINDOW_ROWS = 48, WINDOW_COLUMNS = 208, MIN_ROW_COPY_LENGTH = 16


cdef inline PrefetchRange get_prefetch_range(DenseView X, Window window) noexcept nogil:
    """Return the part of the next block of rows to prefetch while `window` loads.

    The range is empty unless `X` is C-contiguous.
    """
    if not X.is_c_contiguous:
        return PrefetchRange(NULL, 0)
    return PrefetchRange(
        X.view.data
        + (window.first_row + window.n_rows) * X.view.row_stride
        + window.n_rows * window.first_column * X.itemsize,
        window.n_rows * window.n_columns * X.itemsize
    )


cdef inline Index choose_window_rows(Index n_columns) noexcept nogil:
    """Return the number of rows in a window with `n_columns` columns.

    Prefetching occurs only while a window loads, so small windows use the memory bandwidth best.
    """
    return max(4, 512 // n_columns)


cdef class ColumnMaxAbsJob(Job):
    """A job that finds the maximum absolute value of each column in each partition of the rows."""
    cdef DenseView X
    cdef double *out
    cdef Index padded_columns

    cdef void run_partition(self, int partition) noexcept nogil:
        # Windows follow the memory order: across a few rows, or down a few columns.
        cdef bint is_column_major = self.X.view.row_stride == self.X.itemsize
        cdef Index window_rows = 256 if is_column_major else choose_window_rows(self.padded_columns)
        cdef Index window_columns = 8 if is_column_major else min(128, self.padded_columns)
        cdef Index first_row = get_partition_start(self.X.n_rows, partition, self.n_partitions)
        cdef Index end_row = get_partition_start(self.X.n_rows, partition + 1, self.n_partitions)
        cdef Window window = Window(first_row, 0, 0, 0)
        while window.first_row < end_row and window.first_column < self.X.n_columns:
            window.n_rows = min(window_rows, end_row - window.first_row)
            window.n_columns = min(window_columns, self.X.n_columns - window.first_column)
            self.simd.load(
                &self.X.view, window, Buffer(self.get_scratch(partition), window_columns),
                Buffer(NULL, 0), get_prefetch_range(self.X, window)
            )
            self.simd.update_max_abs(
                window.n_rows, window.n_columns, self.get_scratch(partition), window_columns,
                self.out + partition * self.padded_columns + window.first_column
            )
            if self.poll_cancellation():
                return
            if is_column_major:
                window.first_row += window_rows
                if window.first_row >= end_row:
                    window.first_row = first_row
                    window.first_column = window.first_column + window_columns
            else:
                window.first_column += window_columns
                if window.first_column >= self.X.n_columns:
                    window.first_row = window.first_row + window_rows
                    window.first_column = 0


def compute_column_max_abs(DenseView X, int n_threads):
    """Return the maximum absolute value of each column of `X`, or NaN if the column has a NaN."""
    cdef ColumnMaxAbsJob job = ColumnMaxAbsJob.__new__(ColumnMaxAbsJob)
    job.X, job.padded_columns = X, round_up(X.n_columns, 8)
    job.plan_partitions(FLOAT64_DTYPE, n_threads, X.n_rows * (X.n_columns / 4.0), X.n_rows)
    job.reserve_scratch(2048 * 8)
    partition_maxima = allocate_zero_matrix(job.n_partitions, job.padded_columns)
    job.out = get_double_pointer(partition_maxima)
    job.run()
    column_max_abs = allocate_vector(X.n_columns, cnp.NPY_DOUBLE)
    cdef double *out = get_double_pointer(column_max_abs)
    cdef double max_abs
    cdef Index partition, j
    for partition in range(job.n_partitions):
        for j in range(X.n_columns):
            max_abs = job.out[partition * job.padded_columns + j]
            if partition == 0 or max_abs > out[j] or max_abs != max_abs:
                out[j] = max_abs
    return column_max_abs


cdef class CopyJob(Job):
    """A job that copies `source`, of any dtype and strides, to the C-contiguous `out`."""
    cdef DenseView source
    cdef char *out
    cdef bint should_quantize  # If true, float32 windows are rounded to int16.

    cdef void run_partition(self, int partition) noexcept nogil:
        cdef Index n_columns = self.source.n_columns, row_bytes = WINDOW_COLUMNS * self.itemsize
        cdef Index row
        cdef Index end_row = get_partition_start(
            self.source.n_rows, partition + 1, self.n_partitions
        )
        cdef Index window_rows = (
            choose_window_rows(n_columns)
            if self.source.is_c_contiguous and n_columns >= MIN_ROW_COPY_LENGTH
            else WINDOW_ROWS
        )
        cdef Window window = Window(
            get_partition_start(self.source.n_rows, partition, self.n_partitions), 0, 0, 0
        )
        cdef char *buffer = self.get_scratch(partition)
        cdef char *destination
        while window.first_row < end_row and not self.poll_cancellation():
            window.n_rows = min(window_rows, end_row - window.first_row)
            window.first_column = 0
            while window.first_column < n_columns:
                window.n_columns = min(WINDOW_COLUMNS, n_columns - window.first_column)
                destination = (
                    self.out + (window.first_row * n_columns + window.first_column) * self.itemsize
                )
                if self.should_quantize:
                    self.simd.load(
                        &self.source.view, window, Buffer(buffer, WINDOW_COLUMNS), Buffer(NULL, 0),
                        get_prefetch_range(self.source, window)
                    )
                    for row in range(window.n_rows):
                        round_to_int16(
                            <float *>(buffer + row * row_bytes), window.n_columns,
                            <int16_t *>self.out
                            + (window.first_row + row) * n_columns
                            + window.first_column
                        )
                elif n_columns < MIN_ROW_COPY_LENGTH:
                    self.simd.load(
                        &self.source.view, window, Buffer(NULL, 0), Buffer(buffer, WINDOW_ROWS),
                        PrefetchRange(NULL, 0)
                    )
                    self.simd.store(buffer, WINDOW_ROWS, window.n_rows, n_columns, destination)
                else:
                    self.simd.load(
                        &self.source.view, window, Buffer(buffer, WINDOW_COLUMNS), Buffer(NULL, 0),
                        get_prefetch_range(self.source, window)
                    )
                    for row in range(window.n_rows):
                        memcpy(
                            destination + row * n_columns * self.itemsize, buffer + row * row_bytes,
                            window.n_columns * self.itemsize
                        )
                window.first_column += WINDOW_COLUMNS
            window.first_row += window.n_rows


cdef inline void round_to_int16(const float *values, Index count, int16_t *out) noexcept nogil:
    """Round `values`, whose magnitudes are at most 2^15, to int16.

    A cast truncates toward 0, so the values are first shifted to be positive.
    """
    cdef Index i
    cdef int32_t shifted
    for i in range(count):
        shifted = <int32_t>(values[i] + <float>32768.5)
        out[i] = <int16_t>(shifted - (shifted >> 16) - 32768)


def copy_into(out, DenseView source, int n_threads):
    """Copy `source` to `out`, a C-contiguous float64, float32 or int16 array."""
    cdef CopyJob job = CopyJob.__new__(CopyJob)
    job.source = source
    job.out = <char *>get_data_pointer(out)
    job.should_quantize = cnp.PyArray_TYPE(out) == cnp.NPY_INT16
    job.plan_coefficient_partitions(out, n_threads)
    job.reserve_scratch(WINDOW_ROWS * WINDOW_COLUMNS * job.itemsize)
    job.run()


def quantize_to_int16(DenseView source, int n_threads):
    """Return `source` rounded to int16, followed by the padding that the int16 pass reads."""
    out = allocate_aligned(2, [source.n_rows, source.n_columns], np.dtype(np.int16))
    copy_into(out, source, n_threads)
    return out


def select_evenly_spaced_rows(Index n_rows, max_count=15):
    """Return min(n_rows, max_count) evenly spaced row indices.

    The default `max_count` is sufficient for an approximate median.
    """
    cdef Index count = min(n_rows, max_count), i
    rows = allocate_vector(count, cnp.NPY_INTP)
    cdef Index *out = get_index_pointer(rows)
    for i in range(count):
        out[i] = i * n_rows // count
    return rows


cdef inline void sort_pairs(double *low, double *high, Index count) noexcept nogil:
    """Swap low[i] and high[i] wherever low[i] is not smaller."""
    cdef double a, b
    cdef Index i
    for i in range(count):
        a = low[i]
        b = high[i]
        low[i] = a if a < b else b
        high[i] = a if a > b else b  # A shared condition would be compiled to a branch.


def estimate_column_centers(rows):
    """Return the center of each column of `rows`: its median if that is large, else 0.

    A median is large if its magnitude exceeds twice the trimmed range of the column.

    The median is an element of the column, so a constant column is centered to exactly 0. `rows` is
    a small sample of X, as an array or a DenseView.
    """
    cdef DenseView sample = rows if isinstance(rows, DenseView) else DenseView(rows)
    cdef Index n_rows = sample.n_rows, n_columns = sample.n_columns, n_trimmed = n_rows // 8
    cdef Index first_column = 0, i, j
    sorted_sample = allocate_matrix(n_rows, n_columns, cnp.NPY_DOUBLE)
    centers = allocate_zero_vector(n_columns, cnp.NPY_DOUBLE)
    copy_into(sorted_sample, sample, 1)
    cdef double *X = get_double_pointer(sorted_sample)
    cdef double *out = get_double_pointer(centers)
    while first_column < n_columns:
        # This branch-free insertion sort is vectorized across up to WINDOW_COLUMNS columns.
        for i in range(1, n_rows):
            for j in range(i, 0, -1):
                sort_pairs(
                    X + (j - 1) * n_columns + first_column, X + j * n_columns + first_column,
                    min(WINDOW_COLUMNS, n_columns - first_column)
                )
        first_column += WINDOW_COLUMNS
    for j in range(n_columns if n_rows else 0):
        if fabs(X[n_rows // 2 * n_columns + j]) > 2 * (
            X[(n_rows - 1 - n_trimmed) * n_columns + j] - X[n_trimmed * n_columns + j]
        ):
            out[j] = X[n_rows // 2 * n_columns + j]
    return centers


ctypedef fused label_type:
    int64_t
    double


cdef Index cast_labels(const label_type *labels, Index n_labels, int32_t *out) noexcept:
    """Cast `labels` to int32 in `out`, and return the maximum label plus 1.

    Return -1 unless every label is an integer in [0, max(n_labels, 256)) that fits in int32.
    """
    cdef Index limit = min(max(n_labels, 256), 2**31 - 1), max_label = -1, i
    for i in range(n_labels):
        if not (0 <= labels[i] < limit and labels[i] == <int32_t>labels[i]):
            return -1
        out[i] = <int32_t>labels[i]
        max_label = max(max_label, <int32_t>labels[i])
    return max_label + 1


def factorize_small_integers(cnp.ndarray labels):
    """Return the sorted distinct `labels` and the class index of each label, without sorting.

    Return None unless all labels are integers in [0, max(len(labels), 256)).
    """
    cdef int type_number = cnp.NPY_DOUBLE if cnp.PyArray_ISFLOAT(labels) else cnp.NPY_INT64
    values = cnp.PyArray_FROM_OTF(
        labels, type_number, cnp.NPY_ARRAY_IN_ARRAY | cnp.NPY_ARRAY_FORCECAST
    )
    cdef Index n_labels = len(labels), table_size, n_classes = 0, is_present, i
    codes = allocate_vector(n_labels, cnp.NPY_INT32)
    cdef int32_t *code = <int32_t *>get_data_pointer(codes)
    if type_number == cnp.NPY_DOUBLE:
        table_size = cast_labels(<double *>get_data_pointer(values), n_labels, code)
    else:
        table_size = cast_labels(<int64_t *>get_data_pointer(values), n_labels, code)
    if table_size < 0:
        return None
    ranks = allocate_zero_vector(table_size, cnp.NPY_INTP)
    cdef Index *rank = get_index_pointer(ranks)
    for i in range(n_labels):
        rank[code[i]] = 1
    classes = cnp.PyArray_Nonzero(ranks)[0]
    for i in range(table_size):
        is_present = rank[i]
        rank[i] = n_classes
        n_classes += is_present
    for i in range(n_labels if n_classes < table_size else 0):
        code[i] = <int32_t>rank[code[i]]
    return classes, codes


def sum_weights_by_label(labels, weights, Index n_classes):
    """Return the total of `weights` for each label in [0, `n_classes`). None means unit weights."""
    codes = cnp.PyArray_FROM_OTF(
        labels, cnp.NPY_INT32, cnp.NPY_ARRAY_IN_ARRAY | cnp.NPY_ARRAY_FORCECAST
    )
    cdef const int32_t *code = <int32_t *>get_data_pointer(codes)
    cdef const double *weight = NULL
    cdef Index n_labels = len(codes), i
    if weights is not None:
        weights = cnp.PyArray_FROM_OTF(weights, cnp.NPY_DOUBLE, cnp.NPY_ARRAY_IN_ARRAY)
        if len(weights) != n_labels:
            raise ValueError(f"weights must have {n_labels} entries; got {len(weights)}.")
        weight = get_double_pointer(weights)
    totals = allocate_zero_vector(n_classes, cnp.NPY_DOUBLE)
    cdef double *total = get_double_pointer(totals)
    for i in range(n_labels):
        if not 0 <= code[i] < n_classes:
            raise ValueError(f"labels must be in [0, {n_classes}); got {code[i]}.")
        total[code[i]] += weight[i] if weight else 1
    return totals
