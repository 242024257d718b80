"""Read the columns of a formula as pandas series, in normalized dtypes that preserve values."""

from collections.abc import Mapping
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd

from softlogit.array_types import Array, IndexArray, Mask
from softlogit.inputs.data.numeric_arrays import read_float_array
from softlogit.inputs.data.row_alignment import check_row_count, check_row_order
from softlogit.inputs.frames.category_codes import (
    factorize_column_at,
    get_declared_categories,
)
from softlogit.inputs.frames.column_kinds import CATEGORICAL_DTYPES
from softlogit.inputs.frames.dataframes import get_column_names, get_shape, is_dask, wrap_frame

# Up to this magnitude, float64 represents every integer.
MAX_EXACT_INTEGER = 2**53
INT64_LIMIT = 2**63


def read_frame(data: Any, parameter: str) -> Any:
    """Return `data` as a wrapped frame. A dict of columns or of scalars is converted to one."""
    if is_dask(data):
        raise ValueError(
            f"{parameter} must be in memory, because a formula does not support Dask data; got a "
            f"Dask {type(data).__name__}. Pass {parameter}.compute()."
        )
    if isinstance(data, Mapping):
        data = pd.DataFrame([data] if all(map(np.isscalar, data.values())) else data)
    if get_column_names(data := wrap_frame(data, parameter), parameter) is None:
        raise ValueError(
            f"{parameter} must be a frame of pandas, polars or pyarrow, or a dict of columns; got "
            f"{type(data).__name__}."
        )
    return data


def read_column(values: Any) -> Any:
    """Return a column of any library as a normalized series with a default index."""
    if not isinstance(values := wrap_frame(values, "data"), nw.Series):
        series = pd.Series(values).reset_index(drop=True)
        is_arrow = isinstance(series.dtype, pd.ArrowDtype)
        categories = get_declared_categories(series.dropna()) if is_arrow else []
    elif values.dtype in CATEGORICAL_DTYPES:
        series = pd.Series(values.to_list(), dtype=object)
        categories = get_declared_categories(values.drop_nulls())
    elif values.dtype.is_integer() and values.null_count():
        integers = pd.Series(values.fill_null(0).to_numpy()).convert_dtypes()
        series, categories = integers.mask(values.is_null().to_numpy()), []
    else:
        series, categories = pd.Series(values.to_numpy()), []
    if categories:
        return series.astype(object).astype(pd.CategoricalDtype(categories, ordered=True))
    return normalize_dtype(series)


def read_row_argument(values: Any, data: Any, parameter: str) -> Any:
    """Return a series for a column name or a vector, or a frame for a matrix, aligned to `data`."""
    if isinstance(values, str):
        if values not in (get_column_names(data, "data") or []):
            raise ValueError(
                f"{parameter} names the column {values!r}, which is not in data. {parameter} must "
                "be a column name of data, or an array with one value per row."
            )
        return read_column(data[values]).rename(values)
    check_row_order(data, "data", **{parameter: values})
    if not (shape := get_shape(values, parameter)):
        raise ValueError(
            f"{parameter} must be the name of a column, or have a value for each row; got "
            f"{values!r}."
        )
    check_row_count(parameter, shape[0], get_shape(data, "data")[0])
    if len(shape) == 1:
        return read_column(values).rename(parameter)
    return pd.DataFrame(
        read_float_array(values, parameter), columns=get_column_names(values, parameter)
    )


def normalize_dtype(series: Any) -> Any:
    """Return `series` with booleans as bool, integers as int64 and other numbers as float64.

    Booleans and integers with missing values get the nullable dtype, and integers beyond int64
    stay unsigned or Python objects. Text, categories and times are unchanged.
    """
    dtype = series.dtype
    if isinstance(dtype, pd.SparseDtype):
        return normalize_dtype(series.sparse.to_dense())
    if dtype.kind in "mMc" or dtype.name in ("float64", "int64", "bool", "str", "category"):
        return series
    if dtype.kind not in "biuf":
        return _normalize_objects(series.astype(object))
    if dtype.kind == "f":
        return series.astype(np.float64)
    if dtype.kind == "b":
        return series.astype("boolean" if series.hasnans else bool)
    is_unsigned = dtype.kind == "u" and (series.dropna() >= np.uint64(INT64_LIMIT)).any()
    integers = series.fillna(0).to_numpy(np.uint64 if is_unsigned else np.int64)
    return _build_integer_series(integers, series.isna().to_numpy(), series)


def _build_integer_series(integers: Array, is_missing: Mask, template: Any) -> Any:
    """Return `integers` as a series with the index and name of `template`, masked by `is_missing`.

    The series is constructed directly, because a pandas cast may convert through float.
    """
    values = pd.arrays.IntegerArray(integers, is_missing) if is_missing.any() else integers
    return pd.Series(values, template.index, name=template.name)


def _normalize_objects(series: Any) -> Any:
    """Apply `normalize_dtype` to a series of Python objects."""
    inferred_type = pd.api.types.infer_dtype(series)
    if inferred_type == "string":
        return series.fillna(np.nan) if series.hasnans else series
    values = series.dropna()
    inferred_type = pd.api.types.infer_dtype(values)
    if inferred_type == "boolean":
        return normalize_dtype(series.astype("boolean"))
    if inferred_type not in ("integer", "floating", "mixed-integer-float", "decimal"):
        return series
    floats = pd.Series(series.to_numpy(np.float64, na_value=np.nan), series.index)
    is_inexact = floats.abs().max() >= MAX_EXACT_INTEGER and inferred_type != "floating"
    if inferred_type != "integer" and not (is_inexact and is_integer_valued(floats)):
        return floats
    is_missing = series.isna().to_numpy()
    integers = np.zeros(len(series), object)
    integers[~is_missing] = list(map(int, values))
    if floats.abs().max() >= INT64_LIMIT:
        return pd.Series(np.where(is_missing, np.nan, integers), series.index, object)
    return _build_integer_series(integers.astype(np.int64), is_missing, series)


def is_integer_valued(floats: Any) -> bool:
    """Return whether every value of a float series is an integer or is missing."""
    values = floats.to_numpy()
    return bool((np.isnan(values) | (np.isfinite(values) & (values == values.round()))).all())


def convert_integer_valued_floats(series: Any) -> Any:
    """Convert an integer-valued float `series` to integers. Return any other series unchanged."""
    if (
        series.dtype.kind != "f"
        or not is_integer_valued(series)
        or series.abs().max() >= INT64_LIMIT
    ):
        return series
    return series.astype("Int64" if series.hasnans else np.int64)


def select_rows(series: Any, is_selected: Mask) -> Any:
    """Return the selected rows of `series`, normalized and without unused categories."""
    if not is_selected.all():
        series = series[is_selected]
        series = series if series.dtype == object else normalize_dtype(series)
    return series.cat.remove_unused_categories() if series.dtype == "category" else series


def factorize_column(series: Any, name: Any) -> tuple[IndexArray, list[Any]]:
    """Return the codes and distinct values of `series`, which must have no missing values.

    The distinct values may include unused categories.
    """
    if series.dtype.kind == "O" and not isinstance(series.dtype, pd.IntervalDtype):
        coded_column = factorize_column_at(series.to_frame(), 0, name)
        return coded_column.codes, coded_column.values
    codes, distinct_values = series.factorize()
    return codes, distinct_values.tolist()


def build_frame(columns: Mapping[Any, Any], index: Any) -> Any:
    """Return a frame of `columns` with `index`, aligning the rows by position."""
    return pd.DataFrame({name: column.set_axis(index) for name, column in columns.items()}, index)
