"""Read the column names, values and index of data frames and series.

All access is through narwhals, except for the index, sparse columns and numeric blocks of pandas.
Reading those blocks directly is faster than wrapping the frame.
"""

import math
import sys
from decimal import Decimal
from numbers import Real
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from narwhals.dependencies import get_dask_dataframe, get_pandas, get_pyarrow
from scipy.sparse import csc_array, issparse

from softlogit.array_types import Array, IndexArray
from softlogit.kernels.runtime.resources import MEMORY_CHECK_THRESHOLD_BYTES, require_memory

# These types bypass narwhals, whose type dispatch would dominate the time of a small call.
NON_FRAME_TYPES = (np.ndarray, list, tuple, int, float, type(None))
NARWHALS_TYPES = (nw.DataFrame, nw.Series)
# polars cannot convert these to NumPy.
INT128_DTYPES = (nw.Int128, nw.UInt128)
NUMBER_TYPES = (Real, Decimal, np.bool_)
# The names of pandas' categorical types start with one of these.
CATEGORICAL_PREFIXES = ("category", "dictionary")


def is_dask(values: Any) -> bool:
    if isinstance(values, NON_FRAME_TYPES) or "dask" not in sys.modules:
        return False
    return bool(sys.modules["dask"].is_dask_collection(values))


def is_dask_frame_or_series(values: Any) -> bool:
    """Return True if `values` is a Dask frame, series or index."""
    return _is_library_instance(get_dask_dataframe(), values, "DataFrame", "Series", "Index")


def is_number_dtype(dtype: Any) -> bool:
    """Return True if `dtype`, of NumPy or pandas, is boolean, integer or real floating point."""
    # The types of ml_dtypes, such as bfloat16, have the kind of raw bytes.
    return dtype.kind in "biuf" or (
        dtype.kind == "V" and isinstance(dtype, np.dtype) and np.can_cast(dtype, np.float64)
    )


def _is_pandas(values: Any) -> bool:
    return not isinstance(values, NON_FRAME_TYPES) and _is_library_instance(
        get_pandas(), values, "DataFrame", "Series"
    )


def is_series(values: Any) -> bool:
    """Return True if `values`, which comes from `wrap_frame`, is an in-memory series."""
    return isinstance(values, nw.Series) or (_is_pandas(values) and values.ndim == 1)


def _is_library_instance(library: Any, values: Any, *class_names: str) -> bool:
    """Return True if `values` is an instance of one of the classes `class_names` of `library`.

    `library` is a module, or None if that module has not been imported.
    """
    return library is not None and isinstance(
        values, tuple(getattr(library, class_name) for class_name in class_names)
    )


def normalize_arrow_container(values: Any) -> Any:
    """Convert a pyarrow RecordBatch to a Table and an Array to a ChunkedArray, for narwhals."""
    if _is_library_instance(arrow := get_pyarrow(), values, "RecordBatch"):
        return arrow.table(values)
    return arrow.chunked_array([values]) if _is_library_instance(arrow, values, "Array") else values


def convert_frame(frame: Any, library: str, non_text_categoricals: list[Any]) -> Any:
    """Convert `frame` to the `library` "pandas" or "polars". For any other value, return `frame`.

    Dtypes are preserved, except that the columns named in `non_text_categoricals` get string
    categories in polars, which supports no others.
    """
    narwhals_frame = nw.from_native(frame, eager_only=True)
    if library != "polars":
        return narwhals_frame.to_pandas() if library == "pandas" else frame
    if not non_text_categoricals:
        return narwhals_frame.to_polars()
    text_frame = narwhals_frame.with_columns(
        nw.col(non_text_categoricals).cast(nw.String)
    ).to_polars()
    wrapped_text_frame = nw.from_native(text_frame, eager_only=True)
    return wrapped_text_frame.with_columns(
        nw.col(non_text_categoricals).cast(nw.Categorical)
    ).to_native()


def wrap_frame(values: Any, name: str) -> Any:
    """Return a frame or series as a narwhals object, so that later calls need not wrap it.

    pandas objects, Dask collections and all other `values` are returned unchanged.
    """
    if isinstance(values, NON_FRAME_TYPES) or _is_pandas(values) or is_dask(values):
        return values
    return _to_narwhals(values, name)


def _to_narwhals(values: Any, name: str) -> Any:
    """Return a frame or series as a narwhals object, and any other `values` unchanged."""
    if isinstance(values, NON_FRAME_TYPES + NARWHALS_TYPES) or issparse(values):
        return values
    if is_dask_frame_or_series(values):
        raise ValueError(
            f"{name} must be in memory if X is in memory; got a Dask {type(values).__name__}, "
            "whose row order can differ between computations. "
            f"Use X, {name} = dask.compute(X, {name})."
        )
    wrapped_values = nw.from_native(
        normalize_arrow_container(values), pass_through=True, allow_series=True
    )
    if isinstance(wrapped_values, nw.LazyFrame):
        raise ValueError(
            f"{name} must be an eager frame; got a lazy frame of type {type(values).__name__}. "
            f"Pass {name}.collect()."
        )
    return wrapped_values


def get_column_names(values: Any, name: str) -> list[Any] | None:
    """Return the column names of `values`, which may have any type, or None for a non-frame."""
    if isinstance(values, NON_FRAME_TYPES):
        return None
    if isinstance(values := wrap_frame(values, name), nw.DataFrame):
        return values.columns
    if not ((_is_pandas(values) or is_dask_frame_or_series(values)) and values.ndim == 2):
        return None
    _check_unique_names(values.columns, name)
    return list(values.columns.tolist())


def _check_unique_names(names: Any, name: str) -> None:
    if not names.is_unique:
        duplicate_names = names[names.duplicated()].unique().tolist()
        raise ValueError(f"{name} must have unique column names, but it repeats {duplicate_names}.")


def format_column_suffix(values: Any, name: str, column_index: int = 0) -> str:
    """Return ", in column ..." for an error message, or "" if `values` has no column name."""
    if (names := get_column_names(values, name)) is not None:
        return f", in column {names[column_index]!r}"
    series = _to_narwhals(values, name)
    is_named = isinstance(series, nw.Series) and series.name not in (None, "")
    return f", in column {series.name!r}" if is_named else ""


def get_row_index(values: Any) -> Any:
    """Return the index of a pandas frame or series, or None for any other `values`."""
    return values.index if _is_pandas(values) else None


def get_shape(values: Any, name: str) -> tuple[int, ...]:
    if isinstance(values, np.ndarray):
        return tuple(values.shape)
    values = values if _is_pandas(values) else _to_narwhals(values, name)
    return tuple(values.shape if hasattr(values, "shape") else np.asarray(values).shape)


def squeeze_single_column(values: Any, name: str) -> Any:
    """Return a one-column frame as a series, and any other `values` unchanged."""
    names = get_column_names(values, name)
    if names is None or len(names) != 1:
        return values
    column = _to_narwhals(values, name).get_column(names[0])
    # A native pyarrow column would lose its name.
    return column if column.implementation.is_pyarrow() else column.to_native()


def is_categorical(values: Any) -> bool:
    """Return whether `values` is a series, or a frame of one column, of a categorical type."""
    if isinstance(values, NON_FRAME_TYPES):
        return False
    if isinstance(values := wrap_frame(values, "y"), nw.Series):
        dtypes: list[Any] = [values.dtype]
    elif isinstance(values, nw.DataFrame):
        dtypes = values.schema.dtypes()
    else:
        is_frame = get_column_names(values, "y") is not None
        dtypes = list(values.dtypes) if is_frame else [getattr(values, "dtype", None)]
    return len(dtypes) == 1 and (
        isinstance(dtypes[0], nw.Categorical | nw.Enum)
        or str(getattr(dtypes[0], "name", "")).startswith(CATEGORICAL_PREFIXES)
    )


def extract_numbers(values: Any, name: str) -> Any:
    """Return a frame or series as an array with NaN for nulls, and any other `values` unchanged.

    A frame of sparse columns gives a sparse array.
    """
    if isinstance(values, NON_FRAME_TYPES):
        return values
    if _is_pandas(values) and (numbers := _extract_pandas_numbers(values, name)) is not None:
        return numbers
    table = _to_narwhals(values, name)
    if isinstance(table, nw.Series):
        # NumPy converts a column of fixed-size arrays, such as embeddings, to a matrix.
        return (
            table.to_native() if table.dtype == nw.Array else _extract_column_numbers(table, name)
        )
    if not isinstance(table, nw.DataFrame):
        return values
    if not table.shape[1]:
        return np.empty(table.shape)
    if _has_only_numbers(table):
        if 8 * math.prod(table.shape) > MEMORY_CHECK_THRESHOLD_BYTES:
            _check_polars_copy(table, name)
        # A boolean column with nulls converts to the object dtype.
        if (numbers := table.to_numpy()).dtype != object:
            return numbers
    return np.array([_extract_column_numbers(column, name) for column in table.iter_columns()]).T


def _check_polars_copy(table: nw.DataFrame[Any], name: str) -> None:
    """Raise MemoryLimitError if `table` is a polars frame whose NumPy copy exceeds the limit.

    polars allocates that copy itself, so the memory budget does not track it.
    """
    if not table.implementation.is_polars():
        return
    frame = table.to_native()
    try:
        frame.to_numpy(allow_copy=False)
    except RuntimeError:
        n_bytes = frame.height * frame.head(1).to_numpy().nbytes
    else:
        return
    require_memory(n_bytes, f"A copy of {name} as an array", "Pass fewer rows at a time")


def extract_if_numeric(values: Any) -> Any:
    """Return `extract_numbers(values, "X")`, or None if a column has a non-numeric dtype."""
    if isinstance(values, NON_FRAME_TYPES):
        return values
    if isinstance(values := wrap_frame(values, "X"), nw.DataFrame):
        return extract_numbers(values, "X") if _has_only_numbers(values) else None
    return _extract_pandas_numbers(values, "X", False) if _is_pandas(values) else values


def _has_only_numbers(frame: nw.DataFrame[Any]) -> bool:
    """Return True if `frame` is a polars or pyarrow frame whose dtypes are all numeric.

    The narwhals schema of a wide frame is slow to build, so one column of each type is inspected.
    """
    if frame.implementation.is_polars():
        types = frame.to_native().dtypes
    elif frame.implementation.is_pyarrow():
        types = [arrow_type.id for arrow_type in frame.to_native().schema.types]
    else:
        return False
    column_by_type = dict(zip(types, frame.columns, strict=True))
    dtypes = (frame.get_column(name).dtype for name in column_by_type.values())
    return all(
        dtype.is_float()
        or dtype == nw.Boolean
        or (dtype.is_integer() and dtype not in INT128_DTYPES)
        for dtype in dtypes
    )


def _extract_pandas_numbers(table: Any, name: str, allow_objects: bool = True) -> Any:
    """Convert the pandas `table` in one call, or return None if it needs per-column validation."""
    if table.ndim == 2:
        _check_unique_names(table.columns, name)
    dtypes = set(table.dtypes.to_numpy().tolist()) if table.ndim == 2 else {table.dtype}
    if not dtypes or not all(map(is_number_dtype, dtypes)):
        return (
            _extract_pandas_objects(table) if allow_objects and dtypes and table.ndim == 2 else None
        )
    if all(isinstance(dtype, np.dtype) for dtype in dtypes):
        return table.to_numpy(np.result_type(*dtypes))
    are_sparse = all(_is_library_instance(get_pandas(), dtype, "SparseDtype") for dtype in dtypes)
    if are_sparse and table.ndim == 2 and all(dtype.fill_value == 0 for dtype in dtypes):
        columns = [column.array for _, column in table.items()]
        data = np.concatenate([column.sp_values for column in columns])
        rows = np.concatenate([column.sp_index.indices for column in columns])
        indptr = np.cumsum([0, *(column.npoints for column in columns)], dtype=np.intp)
        return csc_array((data, rows, indptr), table.shape)
    return table.to_numpy(np.float64, na_value=np.nan)


def _extract_pandas_objects(frame: Any) -> Any:
    """Return `frame` as float64 if its non-numeric columns contain only numbers, or else None."""
    kinds = np.array([dtype.kind for dtype in frame.dtypes.to_numpy()])
    if not set(kinds.tolist()) <= set("biufO"):
        return None
    if list_non_numeric_types(frame.take(np.flatnonzero(kinds == "O"), axis=1).to_numpy(object)):
        return None
    return frame.to_numpy(np.float64, na_value=np.nan)


def list_non_numeric_types(objects: Array) -> list[str]:
    """Return the sorted names of the non-numeric types among `objects`."""
    types = set(map(type, objects.ravel("K")))
    return sorted(
        value_type.__name__ for value_type in types if not issubclass(value_type, NUMBER_TYPES)
    )


def _extract_column_numbers(column: Any, name: str) -> Array:
    """Return the narwhals series `column` as a numeric array, with NaN for nulls."""

    def make_error(type_name: str) -> ValueError:
        subject = "it" if column.name in (None, "") else f"its column {column.name!r}"
        return ValueError(f"{name} must hold numbers, but {subject} has type {type_name.lower()}.")

    if column.dtype.is_temporal() or column.dtype.is_nested():
        raise make_error(type(column.dtype).__name__)
    if column.dtype in INT128_DTYPES:
        column = column.cast(nw.Float64)
    values: Array = column.to_numpy()
    if values.dtype != object and not is_number_dtype(values.dtype):
        raise make_error(values.dtype.type.__name__.rstrip("_"))
    # pyarrow converts a null in a dictionary array to one of the dictionary's values.
    if column.null_count():
        values = np.where(column.is_null().to_numpy(), np.nan, values)
    if values.dtype != object:
        return values
    if type_names := list_non_numeric_types(values):
        raise make_error(type_names[0])
    return values.astype(np.float64)


def extract_labels(values: Any, name: str) -> tuple[Any, IndexArray | None] | None:
    """Return `(labels, indices)` for the series `values`, or None if it has nulls.

    Row i has the label `labels[indices[i]]`, or `labels[i]` if `indices` is None. Any other
    `values` is returned as `(values, None)`.
    """
    if isinstance(values, NON_FRAME_TYPES):
        return values, None
    pandas = get_pandas()
    if _is_library_instance(pandas, values, "Series", "Index") or (
        pandas and isinstance(values, pandas.api.extensions.ExtensionArray)
    ):
        return _extract_pandas_labels(values)
    series = _to_narwhals(values, name)
    if not isinstance(series, nw.Series):
        return values, None
    if series.null_count():
        return None
    return series.to_list() if series.dtype in INT128_DTYPES else series.to_numpy(), None


def _extract_pandas_labels(values: Any) -> tuple[Any, IndexArray | None] | None:
    # pandas factorizes categorical and Arrow dtypes without creating an object per row. Python
    # strings are excluded, because it would truncate them at a NUL character.
    if getattr(values.dtype, "storage", values.dtype.name) not in ("category", "pyarrow"):
        return values, None
    if values.dtype.name == "string_view[pyarrow]":  # pandas cannot index or convert this type.
        return extract_labels(get_pyarrow().array(values), "y")
    codes, unique_labels = values.factorize()
    if (codes < 0).any():
        return None
    # For an Arrow dictionary, `factorize` also returns the unused labels.
    is_used = np.bincount(codes, minlength=len(unique_labels)) > 0
    return unique_labels[is_used], codes if is_used.all() else (np.cumsum(is_used) - 1)[codes]
