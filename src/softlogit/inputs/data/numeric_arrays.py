"""Convert array-like arguments to validated arrays of real numbers."""

import math
from typing import Any

import numpy as np
from scipy.sparse import issparse

from softlogit.array_types import Array, FloatArray, Mask
from softlogit.inputs.data.sparse_indices import check_sparse_indices
from softlogit.inputs.frames.dataframes import (
    extract_numbers,
    format_column_suffix,
    is_number_dtype,
)
from softlogit.kernels.runtime.resources import require_memory


def to_dense_array(values: Any) -> Array:
    """Return `values` as a NumPy array, checking the memory limit if it is sparse."""
    if not hasattr(values, "toarray"):
        return np.asarray(values)
    if issparse(values):
        check_sparse_indices(values, "An argument")
    description = f"A dense copy of a sparse matrix of shape {values.shape}"
    require_memory(
        8 * math.prod(values.shape), description, "Only X may stay sparse: pass labels as y"
    )
    return np.asarray(values.toarray())


def check_not_masked(values: Any, name: str) -> None:
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        raise ValueError(
            f"{name} has masked entries ({np.ma.count_masked(values):,} of {values.size:,}), but "
            "must have no missing values. Impute or drop them."
        )


def check_real_dtype(array: Any, name: str) -> None:
    if array.dtype.kind == "c":
        raise ValueError(
            f"Complex data not supported: {name} must hold real numbers; got dtype {array.dtype}."
        )
    if array.dtype.kind not in "biufO" and not is_number_dtype(array.dtype):
        hint = ""
        if array.dtype == "V2":
            hint = " np.load returns bfloat16 in this dtype: use .view(ml_dtypes.bfloat16)."
        raise ValueError(f"{name} must hold numbers; got dtype {array.dtype}.{hint}")


def read_float_array(values: Any, name: str) -> FloatArray:
    """Return the parameter `name` as a float64 array, which may share memory with `values`."""
    check_not_masked(values, name)
    array = to_dense_array(extract_numbers(values, name))
    check_real_dtype(array, name)
    try:
        return array.astype(np.float64, copy=False)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{name} must hold numbers; conversion to float64 failed: {error}"
        ) from None


def read_finite_array(values: Any, name: str, *, non_negative: bool = False) -> FloatArray:
    """Return `read_float_array(values, name)`, or raise an error that names any invalid column."""

    def make_error(cause: str, is_invalid: Mask) -> ValueError:
        column_index = int(is_invalid.any(axis=0).argmax()) if is_invalid.ndim == 2 else 0
        constraint = "finite and non-negative" if non_negative else "finite"
        return ValueError(
            f"{name} contains {cause}{format_column_suffix(values, name, column_index)}. All "
            f"values must be {constraint}; got {np.count_nonzero(is_invalid):,} invalid of "
            f"{is_invalid.size:,}."
        )

    array = read_float_array(values, name)
    if not np.isfinite(array).all():
        is_nan = np.isnan(array)
        if is_nan.any():
            raise make_error("NaN", is_nan)
        raise make_error("infinity", np.isinf(array))
    if non_negative and (array < 0).any():
        raise make_error("negative values", array < 0)
    return array


def read_non_negative_vector(values: Any, length: int, name: str, element_name: str) -> FloatArray:
    """Return `values` as a new array of shape (length,). A scalar is broadcast.

    `element_name`, such as "row" or "feature", is used in the error message.
    """
    array = read_finite_array(values, name, non_negative=True)
    if array.shape not in ((), (length,)):
        raise ValueError(
            f"{name} needs one number for each {element_name}, so its shape must be {(length,)}; "
            f"got {array.shape}."
        )
    return np.full(length, array)
