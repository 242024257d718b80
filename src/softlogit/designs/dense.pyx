"""A dense X of any dtype and strides, which is read in place."""
import numpy as np

cimport numpy as cnp
from libc.math cimport INFINITY

from softlogit.kernels.runtime.allocation cimport (
    allocate_matrix,
    get_double_pointer,
    get_index_pointer,
)
from softlogit.kernels.runtime.matrix_view cimport DenseView
from softlogit.kernels.runtime.primitives cimport Index

from softlogit import limits
from softlogit.cost_model import compute_break_even_iterations, compute_dense_size
from softlogit.designs.quantization import QuantizedCopy, can_quantize, is_memory_mapped
from softlogit.kernels.data.dense_scan import (
    compute_column_max_abs,
    copy_into,
    estimate_column_centers,
    select_evenly_spaced_rows,
)
from softlogit.kernels.hessian.gram import compute_dense_gram
from softlogit.kernels.loss.dense_pass import run_dense_pass
from softlogit.kernels.runtime.matrix_view import is_narrow_float
from softlogit.kernels.runtime.resources import is_copy_within_budget

cnp.import_array()

# The minimum row stride, in row lengths, at which an array is treated as a subsample.
cdef Index MIN_SUBSAMPLE_STRIDE = 8


cdef class DenseDesign:
    """A dense design matrix, which is the view (array[rows][:, columns] - center) * scale.

    `affine_transform` is the pair (center, scale). Each of `affine_transform`, `rows` and `columns`
    is None if it does not apply. `designs/protocol.py` documents the methods.
    """
    cdef readonly object array, rows, columns, affine_transform, dtype
    cdef readonly DenseView view
    cdef readonly Index n_rows, n_features
    cdef readonly int n_threads
    cdef readonly bint is_identity_view
    cdef DenseView float32_view
    cdef object cached_column_max_abs
    # This list has at most one QuantizedCopy. The views of all columns of `array` share the list.
    cdef list quantized_cache

    has_row_views = True

    def __init__(self, cnp.ndarray array, int n_threads, rows=None, columns=None,
                 affine_transform=None, list quantized_cache=None):
        self.quantized_cache = [] if quantized_cache is None else quantized_cache
        self.array = array
        self.rows = rows
        self.columns = columns
        self.affine_transform = affine_transform
        center, scale = affine_transform or (None, None)
        self.view = DenseView(array, rows, columns, center, scale)
        self.float32_view = self.view
        self.n_rows = self.view.n_rows
        self.n_features = self.view.n_columns
        self.n_threads = n_threads
        self.dtype = array.descr
        self.is_identity_view = rows is None and columns is None and affine_transform is None

    def cache_float32_copy(self):
        is_contiguous_float32 = (
            self.is_identity_view and self.dtype == np.float32 and self.array.flags.c_contiguous)
        if self.float32_view is not self.view or is_contiguous_float32:
            return
        row_bytes = self.n_features * self.array.itemsize
        is_subsample = self.array.strides[0] >= MIN_SUBSAMPLE_STRIDE * row_bytes
        if is_subsample and not is_memory_mapped(self.array):
            max_entries = limits.MAX_SUBSAMPLE_COPY_ENTRIES
        else:
            max_entries = limits.MAX_FLOAT32_COPY_ENTRIES
        n_entries = self.n_rows * self.n_features
        if n_entries <= max_entries and is_copy_within_budget(4 * n_entries):
            self.float32_view = DenseView(self.copy_values(cnp.NPY_FLOAT))

    def estimate_quantization_break_even(self, n_outputs):
        # The copy is of the entire array, so it is wasteful for a small subset of the entries.
        covers_majority = self.columns is None and 2 * self.n_rows > len(self.array)
        is_large = self.n_rows * self.n_features > limits.MAX_FLOAT32_COPY_ENTRIES
        if not (covers_majority and is_large and can_quantize(self.array)):
            return INFINITY
        is_column_major = self.array.strides[0] == self.array.itemsize
        return compute_break_even_iterations(
            self.n_features, n_outputs, is_column_major, bool(self.quantized_cache))

    def to_quantized(self):
        center, scale = (
            self.affine_transform or (np.zeros(self.n_features), np.ones(self.n_features)))
        if not self.quantized_cache:
            column_max_abs = self.column_max_abs if self.is_identity_view else None
            self.quantized_cache.append(
                QuantizedCopy(self.array, center, column_max_abs, self.n_threads))
        quantized = self.quantized_cache[0]
        affine_transform = quantized.compute_affine_transform(center, scale)
        if affine_transform is None:
            return None
        return DenseDesign(quantized.values, self.n_threads, self.rows, None, affine_transform)

    @property
    def column_max_abs(self):
        if self.cached_column_max_abs is None:
            self.cached_column_max_abs = compute_column_max_abs(self.view, self.n_threads)
        return self.cached_column_max_abs

    def run_pass(self, request, targets):
        output_kind, W, V, row_outputs, sums, squares = <tuple>request
        if cnp.PyArray_TYPE(<cnp.ndarray?>W) == cnp.NPY_FLOAT:
            view = self.float32_view
            targets_view = targets.float32_view
        else:
            view = self.view
            targets_view = targets.float64_view
        return run_dense_pass(
            view, targets_view, output_kind, W, V, row_outputs, sums, squares, self.n_threads)

    def compute_gram_matrices(self, cnp.ndarray weights, row_weights=None, *,
                              use_column_pairs=False, group_starts=None):
        view = self.float32_view if cnp.PyArray_TYPE(weights) == cnp.NPY_FLOAT else self.view
        return compute_dense_gram(
            view, weights, row_weights, use_column_pairs, group_starts, self.n_threads)

    def take_rows(self, rows):
        array = self.array
        row_indices = None
        if self.rows is not None:
            row_indices = np.ascontiguousarray(self.rows[rows])
        elif isinstance(rows, slice):
            array = array[rows]
        else:
            row_indices = np.ascontiguousarray(rows, np.int64)
        quantized_cache = self.quantized_cache if array is self.array else None
        return DenseDesign(array, self.n_threads, row_indices, self.columns, self.affine_transform,
                           quantized_cache)

    def take_columns(self, columns):
        array = self.array
        column_indices = None
        if self.columns is not None:
            column_indices = self.columns[columns]
        elif isinstance(columns, slice):
            array = array[:, columns]
        else:
            column_indices = cnp.PyArray_Cast(columns, cnp.NPY_INT64)
        affine_transform = None
        if self.affine_transform is not None:
            center, scale = self.affine_transform
            affine_transform = center[columns], scale[columns]
        return DenseDesign(array, self.n_threads, self.rows, column_indices, affine_transform)

    def prepare_column_subsets(self):
        """Do nothing, because `take_columns` returns a view."""

    cdef copy_values(self, int type_number):
        """Return the values of the view as a new array of the NumPy type `type_number`."""
        values = allocate_matrix(self.n_rows, self.n_features, type_number)
        copy_into(values, self.view, self.n_threads)
        return values

    def to_array(self):
        return self.copy_values(cnp.NPY_DOUBLE)

    def iter_transposed_blocks(self, max_features):
        """Yield pairs of a slice of the features and the design of X[:, features].T.

        An identity view yields one block. Otherwise the blocks are copies of at most
        `max_features` features.
        """
        if self.is_identity_view:
            yield slice(0, self.n_features), DenseDesign(self.array.T, self.n_threads)
            return
        for start in range(0, self.n_features, max_features):
            features = slice(start, min(start + max_features, self.n_features))
            yield features, DenseDesign(self.take_columns(features).to_array().T, self.n_threads)

    def to_compact(self):
        itemsize = self.array.itemsize if self.columns is None else 8
        if not is_copy_within_budget(itemsize * self.n_rows * self.n_features):
            return self
        if self.columns is not None:
            return DenseDesign(self.copy_values(cnp.NPY_DOUBLE), self.n_threads)
        if self.rows is not None or self.array.itemsize in self.array.strides:
            return self
        return DenseDesign(
            self.array.copy("K"), self.n_threads, affine_transform=self.affine_transform)

    def estimate_centers(self):
        sample_rows = select_evenly_spaced_rows(self.n_rows)
        if self.rows is not None:
            sample_rows = self.rows[sample_rows]
        return estimate_column_centers(DenseView(self.array, sample_rows, self.columns))

    def center_and_scale(self, center, scale):
        cdef const double *center_data = get_double_pointer(center)
        cdef const double *scale_data = get_double_pointer(scale)
        cdef bint is_identity = True
        for j in range(self.n_features):
            is_identity &= center_data[j] == 0 and scale_data[j] == 1
        if is_identity and self.affine_transform is None:
            return self
        affine_transform = None if is_identity else (center, scale)
        return DenseDesign(self.array, self.n_threads, self.rows, self.columns, affine_transform,
                           self.quantized_cache)

    def transform_columns(self, column_transform):
        X = self.to_array()
        X[:, column_transform.columns] = column_transform.apply(X[:, column_transform.columns])
        return DenseDesign(X, self.n_threads)

    def get_size(self):
        return compute_dense_size(self.n_rows, self.n_features)

    def to_stored_matrix(self):
        if self.is_identity_view:
            return self.array
        is_float32 = is_narrow_float(self.dtype) and self.affine_transform is None
        return self.copy_values(cnp.NPY_FLOAT if is_float32 else cnp.NPY_DOUBLE)

    def with_zeroed_columns(self, column_mask):
        X = self.to_stored_matrix()
        return DenseDesign(np.where(column_mask, X.dtype.type(0), X), self.n_threads)


def take_columns_or_zeros(design, features):
    """Return the columns `features` of `design`, or one column of zeros if `features` is empty.

    The placeholder is needed because the kernels require at least one column.
    """
    cdef Index n_selected = len(features)
    cdef Index j
    if not n_selected:
        return DenseDesign(np.zeros((design.n_rows, 1), np.uint8), design.n_threads)
    if n_selected == design.n_features:
        features = cnp.PyArray_FROM_OTF(features, cnp.NPY_INTP, cnp.NPY_ARRAY_IN_ARRAY)
        for j in range(n_selected):
            if get_index_pointer(features)[j] != j:
                break
        else:
            return design
    return design.take_columns(features)
