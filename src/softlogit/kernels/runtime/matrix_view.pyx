"""Views of NumPy arrays that the primitives can read without the GIL."""
import sys

import numpy as np

cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t

from softlogit.kernels.runtime.allocation cimport get_typed_pointer
from softlogit.kernels.runtime.parallel cimport get_data_pointer, get_partition_start

cnp.import_array()

# The order matches the enum Storage in simd/primitives.h, whose last member is bfloat16.
cdef tuple STORAGE_TYPES = tuple(
    map(np.dtype, ("f8", "f4", "i8", "i4", "i2", "u2", "i1", "u1", "?", "f2"))
)
cdef dict STORAGE_CODES = {dtype: code for code, dtype in enumerate(STORAGE_TYPES)}

cdef enum:
    # The number of float32 values in the widest SIMD vector.
    MAX_LANES = 16
    # The fixed cost of a CSR row or CSC column, as a number of stored entries.
    OUTER_INDEX_COST = 8


cdef int get_storage_code(dtype) except -2:
    """Return the member of the enum Storage for `dtype`, or -1 if there is none."""
    if (code := STORAGE_CODES.get(dtype)) is not None:
        return code
    # NumPy has no bfloat16. If an array has that dtype, ml_dtypes is already imported.
    bfloat16 = getattr(sys.modules.get("ml_dtypes"), "bfloat16", None)
    return len(STORAGE_TYPES) if dtype.type is bfloat16 and dtype.isnative else -1


def is_storage_dtype(dtype):
    """Return whether a `DenseView` can read an array of `dtype`."""
    return get_storage_code(dtype) >= 0


def is_narrow_float(cnp.dtype dtype):
    """Return whether `dtype` is float32, float16 or bfloat16, which float32 holds exactly."""
    return (dtype.type_num == cnp.NPY_FLOAT or dtype.type_num == cnp.NPY_FLOAT16
            or get_storage_code(dtype) == len(STORAGE_TYPES))


cdef class DenseView:
    """A view of `(array[rows][:, columns] - center) * scale`, for an `array` with any strides.

    A 1-D `array` is treated as one column.
    """

    def __init__(self, cnp.ndarray array, rows=None, columns=None, center=None, scale=None):
        cdef bint is_matrix = array.ndim == 2
        cdef Index array_rows = array.shape[0]
        cdef Index array_columns = array.shape[1] if is_matrix else 1
        self.itemsize = cnp.PyArray_ITEMSIZE(array)
        self.n_rows = array_rows if rows is None else len(rows)
        self.n_columns = array_columns if columns is None else len(columns)
        cdef int storage_code = get_storage_code(array.descr)
        if storage_code < 0:
            raise TypeError(f"array must have a storage dtype; got dtype {array.descr}.")
        self.view.storage = storage_code
        self.view.data = <char *>cnp.PyArray_DATA(array)
        self.view.row_stride = array.strides[0]
        self.view.column_stride = array.strides[1] if is_matrix else 0
        self.view.end = (
            self.view.data + self.itemsize
            + max(0, (array_rows - 1) * self.view.row_stride)
            + max(0, (array_columns - 1) * self.view.column_stride)
        )
        if rows is not None:
            self.view.rows = <int64_t *>get_typed_pointer(rows, cnp.NPY_INT64)
        if columns is not None:
            self.view.columns = <int64_t *>get_typed_pointer(columns, cnp.NPY_INT64)
        self.is_c_contiguous = (
            rows is None and columns is None and self.view.column_stride == self.itemsize
            and self.view.row_stride == array_columns * self.itemsize
        )
        padded_transform = None
        if center is not None:
            # The primitives read `center` and `scale` in full vectors.
            padded_transform = np.zeros((2, self.n_columns + MAX_LANES))
            padded_transform[0, :self.n_columns] = center
            padded_transform[1, :self.n_columns] = scale
            self.view.center = <double *>get_data_pointer(padded_transform)
            self.view.scale = self.view.center + self.n_columns + MAX_LANES
        self.owners = array, rows, columns, padded_transform


def find_common_base(coef, intercept):
    """Return the C-contiguous float64 array W of which `coef` and `intercept` are views.

    Return None unless `coef` is W[:-1].T and `intercept` is W[-1].
    """
    if not (cnp.PyArray_CheckExact(coef) and cnp.PyArray_CheckExact(intercept)
            and cnp.PyArray_CheckExact(coef.base)):
        return None
    cdef cnp.ndarray W = coef.base, coef_array = coef, intercept_array = intercept
    if not (W.ndim == coef_array.ndim == 2 and intercept_array.ndim == 1
            and cnp.PyArray_IS_C_CONTIGUOUS(W)
            and W.descr is coef_array.descr is intercept_array.descr is STORAGE_TYPES[0]):
        return None
    are_views = (
        coef_array.data == W.data and cnp.PyArray_IS_F_CONTIGUOUS(coef_array)
        and coef_array.shape[0] == W.shape[1] and coef_array.shape[1] == W.shape[0] - 1
        and intercept_array.data == W.data + 8 * coef_array.shape[0] * coef_array.shape[1]
        and intercept_array.shape[0] == W.shape[1] and cnp.PyArray_IS_C_CONTIGUOUS(intercept_array)
    )
    return W if are_views else None


cdef class SparseView:
    """A view of a CSR or CSC matrix. The outer index is the row in CSR and the column in CSC."""

    def __init__(self, starts, indices, values):
        self.starts = starts
        self.indices = indices
        self.values = values
        self.view.starts = <int64_t *>get_data_pointer(starts, np.int64)
        self.view.indices = <int32_t *>get_data_pointer(indices, np.int32)
        self.view.values = get_data_pointer(values)
        self.outer_size = len(starts) - 1
        self.n_entries = self.view.starts[self.outer_size] - self.view.starts[0]

    cdef Index find_partition_start(self, int partition, int n_partitions) noexcept nogil:
        """Return the first outer index of `partition`, so that all partitions have equal cost."""
        cdef const int64_t *starts = self.view.starts
        cdef Index total_cost = self.n_entries + OUTER_INDEX_COST * self.outer_size
        cdef Index target_cost = get_partition_start(total_cost, partition, n_partitions)
        cdef Index low = 0
        cdef Index high = self.outer_size
        cdef Index middle
        while low < high:
            middle = (low + high) // 2
            if starts[middle] - starts[0] + OUTER_INDEX_COST * middle < target_cost:
                low = middle + 1
            else:
                high = middle
        return low
