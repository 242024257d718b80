"""Validate the feature matrix X and wrap it in a design."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from scipy.sparse import csr_array, issparse
from sklearn.utils import check_array

from softlogit.array_types import Array
from softlogit.designs.dense import DenseDesign
from softlogit.designs.protocol import Design
from softlogit.designs.sparse import SparseDesign
from softlogit.inputs.data.numeric_arrays import check_not_masked, check_real_dtype, to_dense_array
from softlogit.inputs.data.sparse_indices import check_sparse_indices
from softlogit.inputs.frames.dataframes import (
    extract_numbers,
    get_column_names,
    is_dask,
    is_series,
    wrap_frame,
)
from softlogit.inputs.frames.vector_columns import is_vector_column, read_vector_column
from softlogit.kernels.data.column_statistics import find_first_non_finite
from softlogit.kernels.runtime.matrix_view import is_narrow_float, is_storage_dtype
from softlogit.kernels.runtime.resources import (
    MEMORY_CHECK_THRESHOLD_BYTES,
    enforce_memory_limit,
    require_memory,
)

MAX_SPARSE_DIMENSION = 2**31 - 1
# Empty rows and columns still need nonzero counts, index pointers, maxima and scales.
METADATA_BYTES_PER_COLUMN = 64
METADATA_BYTES_PER_ROW = 16
# The number of characters that a shortened error message keeps at each end.
MAX_MESSAGE_END_LENGTH = 400


def read_features(X: Any, n_threads: int, for_logits: bool = False) -> DenseDesign | SparseDesign:
    """Return a design that views X. Use `check_finite_features` to validate its values.

    If `for_logits` is True, duplicate sparse entries need no summing, as logits are linear in X.
    """
    if type(X) is np.ndarray and X.ndim == 2 and X.size and is_storage_dtype(X.dtype):
        return DenseDesign(X, n_threads)
    check_not_masked(X, "X")
    if is_dask(X):
        raise ValueError(
            f"X must be in memory, because this operation does not support Dask data; got a Dask "
            f"{type(X).__name__}. Firth's estimate, check_existence, closed_form_estimate and the "
            "methods of an inference table require X in memory. If it fits, use "
            "X, y = dask.compute(X, y)."
        )
    if not issparse(X):
        X = _convert_features_within_limit(X) if _may_need_large_copy(X) else _convert_features(X)
    if issparse(X):
        return _read_sparse(X, n_threads, for_logits)
    return DenseDesign(X, n_threads)


def _may_need_large_copy(X: Any) -> bool:
    """Return False if X is a one-row list, or its float64 copy is too small to be checked."""
    if len(shape := getattr(X, "shape", ())) != 2:
        return not (isinstance(X, list | tuple) and len(X) == 1)
    return bool(8 * math.prod(shape) > MEMORY_CHECK_THRESHOLD_BYTES)


def _convert_features(X: Any) -> Any:
    """Return X as a 2D array in a storage dtype, or as a sparse array if its columns are sparse."""
    X = wrap_frame(X, "X")
    if is_series(X) and len(X) and is_vector_column(X):
        X = read_vector_column(X, X.name)
    X = extract_numbers(X, "X")
    if not (issparse(X) or (isinstance(X, np.ndarray) and X.ndim == 2 and X.size)):
        X = _convert_to_matrix(X)
    return X if issparse(X) else _to_storage_dtype(np.asarray(X))


# Prediction methods have no memory budget, so this wrapper limits large conversions.
_convert_features_within_limit = enforce_memory_limit(_convert_features)


def _convert_to_matrix(X: Any) -> Any:
    """Return `check_array(X)`, and shorten its error messages, which can quote all of X."""
    try:
        return check_array(X, ensure_all_finite=False, input_name="X")
    except ValueError as error:
        if len(message := str(error)) <= 2 * MAX_MESSAGE_END_LENGTH:
            raise
        raise ValueError(
            f"{message[:MAX_MESSAGE_END_LENGTH]} ... {message[-MAX_MESSAGE_END_LENGTH:]}"
        ) from None


def read_feature_array(frame: Any) -> Array:
    """Return the validated values of `frame` as a dense array. `frame` may have no rows."""
    array = _to_storage_dtype(to_dense_array(extract_numbers(frame, "X")))
    if array.ndim == 2 and array.size:
        check_finite_features(DenseDesign(array, 1), frame)
    return array


def find_common_dtype(arrays: Iterable[Array]) -> np.dtype[Any]:
    """Return the narrowest storage dtype for the values of `arrays`, which have storage dtypes."""
    if len(dtypes := {array.dtype for array in arrays}) == 1:
        return dtypes.pop()
    fits_float32 = all(is_narrow_float(dtype) or dtype.itemsize <= 2 for dtype in dtypes)
    return np.dtype(np.float32 if fits_float32 else np.float64)


def _to_storage_dtype(array: Array) -> Array:
    """Return `array` in a dtype that the kernels support, copying it only if necessary."""
    check_real_dtype(array, "X")
    if is_storage_dtype(array.dtype):
        return array
    is_small_float = array.dtype.kind in "fV" and array.itemsize <= 2
    try:
        return array.astype(np.float32 if is_small_float else np.float64)
    except ValueError as error:
        raise ValueError(
            f"X must hold numbers if it is an array; conversion to float failed: {error}. Text is "
            "read as a factor only in a data frame. In a pipeline, use "
            'set_output(transform="pandas").'
        ) from None


def _read_sparse(X: Any, n_threads: int, for_logits: bool) -> SparseDesign:
    """Validate a SciPy sparse X, and return a design over a read-only CSR view of it."""
    if X.ndim != 2 or not all(X.shape):
        raise ValueError(f"X must have at least one row and one feature; got shape {X.shape}.")
    if max(X.shape) > MAX_SPARSE_DIMENSION:
        raise ValueError(
            f"A sparse X must have at most {MAX_SPARSE_DIMENSION:,} rows or columns; got shape "
            f"{X.shape}."
        )
    metadata_bytes = METADATA_BYTES_PER_COLUMN * X.shape[1] + METADATA_BYTES_PER_ROW * X.shape[0]
    require_memory(metadata_bytes, f"X of shape {X.shape}", "Drop empty columns")
    check_real_dtype(X, "X")
    check_sparse_indices(X, "X")
    if X.format != "csr":
        X = X.tocsr()
        check_sparse_indices(X, "X")
    # SciPy's products of bool matrices are logical, and the cast maps every True byte to 1.
    values = X.data.astype(np.uint8) if X.dtype == bool else _to_storage_dtype(X.data)
    if is_narrow_float(values.dtype):  # SciPy's operations support no 16-bit float.
        values = values.astype(np.float32, copy=False)
    # The views are read-only because some SciPy operations sort their operands in place.
    csr_arrays = values.view(), X.indices.view(), X.indptr.view()
    for array in csr_arrays:
        array.flags.writeable = False
    design = SparseDesign(csr_array(csr_arrays, shape=X.shape), n_threads)
    if (for_logits and X.dtype != bool) or not design.has_duplicate_entries():
        return design
    return _read_sparse(_sum_duplicates(X), n_threads, for_logits)


def _sum_duplicates(X: Any) -> Any:
    """Return a copy of the CSR matrix X with duplicate entries summed.

    Duplicate True values give True, as in SciPy. Integers become float64, so no sum overflows.
    """
    X_canonical = X.copy()
    if X.dtype.kind in "iu":
        X_canonical.data = X_canonical.data.astype(np.float64)
    X_canonical.has_sorted_indices = False
    X_canonical.has_canonical_format = False
    X_canonical.sum_duplicates()
    return X_canonical


def check_finite_features(design: Design, X: Any = None) -> None:
    """Raise a ValueError if `design` contains NaN or infinity.

    X is the input from which `design` was built, and supplies column names for the error message.
    """
    if (index := find_first_non_finite(design.column_max_abs)) is not None:
        names = get_column_names(X, "X")
        cause = "NaN" if np.isnan(design.column_max_abs[index]) else "infinity"
        # A frame with one column may hold a vector in each row.
        column = index if names is None else names[index if len(names) > 1 else 0]
        raise ValueError(
            f"X must be finite, but contains {cause}, in column {column!r}. Impute or drop those "
            "values."
        )
