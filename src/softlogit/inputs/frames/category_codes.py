"""Factorize the text and categorical columns of pandas, polars, pyarrow and Dask frames."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
from narwhals.dependencies import get_pandas, get_polars, get_pyarrow

from softlogit.array_types import Array, FloatArray, IndexArray
from softlogit.inputs.distributed.partition_schema import compute_per_partition
from softlogit.inputs.frames.column_kinds import CATEGORICAL_DTYPES, get_column
from softlogit.inputs.frames.dataframes import (
    get_column_names,
    is_categorical,
    is_dask,
    squeeze_single_column,
    wrap_frame,
)
from softlogit.inputs.frames.vector_columns import is_vector_column
from softlogit.kernels.data.one_hot import count_codes, factorize_objects

# The minimum row count at which columns are factorized in parallel.
MIN_ROWS_FOR_THREADS = 50_000
# The maximum row count of the sample that gives a polars text column its initial categories.
MAX_SAMPLE_ROWS = 50_000
# The ratio of categories to rows above which dropping unused categories saves time. Finding the
# used categories costs about as much per row as converting 8 categories to a list.
MIN_CATEGORIES_PER_ROW_TO_DROP = 8


class FactorizedColumn(NamedTuple):
    """A column whose row i has the value `values[codes[i]]`.

    `values` may contain unused entries and duplicates. `counts` is the row count of each code.
    """

    values: list[Any]
    codes: IndexArray
    counts: IndexArray
    is_ordered: bool
    """True if the user declared the order of `values`."""
    is_text: bool
    """True if the column has a string or object dtype, rather than a categorical dtype."""

    def get_observed_values(self, weights: FloatArray | None = None) -> list[Any]:
        """Return the values that occur in a row, excluding rows whose `weights` are 0."""
        totals = self.counts if weights is None else np.bincount(self.codes, weights)
        return [self.values[code] for code in np.flatnonzero(totals).tolist()]


class _MissingValueError(Exception):
    """Raised when a column to be factorized has missing values."""


def take_columns(X: Any, indices: list[int]) -> Any:
    """Return the columns `indices` of the frame X, as a frame of the same library."""
    X = wrap_frame(X, "X")
    if isinstance(X, nw.DataFrame):
        return X[:, indices].to_native()
    # A Dask frame has no `take`, which is faster than `iloc` on a small frame.
    return X.iloc[:, indices] if is_dask(X) else X.take(indices, axis=1)


def factorize_columns(X: Any, indices: list[int], n_threads: int) -> dict[int, FactorizedColumn]:
    """Return the factorized columns `indices` of X, keyed by index.

    Threads are effective because Arrow and polars release the GIL while hashing strings.
    """
    X = wrap_frame(X, "X")
    names = get_column_names(X, "X") or []

    def factorize_column(index: int) -> FactorizedColumn:
        return factorize_column_at(X, index, names[index])

    if n_threads == 1 or not indices or len(X) < MIN_ROWS_FOR_THREADS:
        return {index: factorize_column(index) for index in indices}
    with ThreadPoolExecutor(n_threads) as pool:
        return dict(zip(indices, pool.map(factorize_column, indices), strict=True))


def factorize_column_at(X: Any, index: int, name: Any) -> FactorizedColumn:
    """Factorize the column of X with this `index` and `name`. X must come from `wrap_frame`."""
    try:
        if not isinstance(X, nw.DataFrame):
            values, codes, *flags = _factorize_pandas(X.iloc[:, index])
        elif X.implementation.is_pyarrow():
            values, codes, *flags = _factorize_arrow(X.get_column(name).to_native())
        else:
            values, codes, *flags = _factorize_narwhals(X.get_column(name))
        codes = np.ascontiguousarray(codes, np.int32)
        counts = count_codes(codes, len(values))
        observed_values = map(values.__getitem__, np.flatnonzero(counts).tolist())
        if set(map(type, values)) != {str} and any(map(_is_missing, observed_values)):
            raise _MissingValueError
    except _MissingValueError:
        raise ValueError(
            f"X has missing values, in column {name!r}; a categorical column must have none. Drop "
            "those rows, or fill them with a separate level, such as 'missing'."
        ) from None
    except (TypeError, NotImplementedError) as error:
        if is_vector_column(get_column(X, index, name)):
            raise ValueError(
                f"Column {name!r} must contain hashable scalars to be encoded as levels; got "
                "vectors. A formula needs a separate column for each entry of a vector."
            ) from error
        raise ValueError(
            f"Column {name!r} of X must contain hashable scalars to be encoded as levels; "
            f"factorization raised {type(error).__name__}: {error}"
        ) from error
    return FactorizedColumn(values, codes, counts, *flags)


def count_dask_levels(X: Any, indices: list[int]) -> dict[int, FactorizedColumn]:
    """Count the levels of the columns `indices` of a Dask frame in one pass. `codes` is empty."""
    categoricals = X.iloc[:, indices]
    partition_counts = compute_per_partition(_count_levels, categoricals)
    columns = {}
    counts_by_column = zip(*partition_counts, strict=True)
    for index, name, column_counts in zip(
        indices, categoricals.columns, counts_by_column, strict=True
    ):
        is_text = categoricals[name].dtype != "category"
        is_ordered = not is_text and categoricals[name].cat.known
        totals = Counter(dict.fromkeys(categoricals[name].cat.categories if is_ordered else (), 0))
        n_declared = len(totals)
        for level_counts in column_counts:
            totals.update(level_counts)
        # If partitions mix types, as in "3" and 3, the checks for text columns reject the column.
        if len(totals) > n_declared and len({isinstance(value, str) for value in totals}) > 1:
            is_text = True
        counts = np.array(list(totals.values()), np.intp)
        columns[index] = FactorizedColumn(list(totals), counts[:0], counts, is_ordered, is_text)
    return columns


def _count_levels(frame: Any) -> list[dict[Any, int]]:
    """Return the row count of each value, for each column of `frame`."""
    columns = (factorize_column_at(frame, index, name) for index, name in enumerate(frame.columns))
    return [dict(zip(column.values, column.counts.tolist(), strict=True)) for column in columns]


def get_declared_categories(values: Any) -> list[Any]:
    """Return the categories of the series `values` if their order is declared, and otherwise [].

    `values` must have no missing values.
    """
    if not is_categorical(values):
        return []
    values = wrap_frame(squeeze_single_column(values, "y"), "y")
    is_narwhals = isinstance(values, nw.Series)
    frame = values.to_frame() if is_narwhals else get_pandas().DataFrame({"": values})
    factorized_column = factorize_column_at(frame, 0, frame.columns[0])
    return factorized_column.values if factorized_column.is_ordered else []


def _is_missing(value: Any) -> bool:
    # The comparison is converted to a string because bool(pd.NA == pd.NA) raises a TypeError.
    return type(value) is not str and (value is None or str(value == value) != "True")


# The fields `values`, `codes`, `is_ordered` and `is_text` of a `FactorizedColumn`.
Factorization = tuple[list[Any], Array, bool, bool]


def _factorize_object_array(values: Any) -> Factorization:
    return *factorize_objects(np.ascontiguousarray(values, object)), False, True


def _factorize_pandas(column: Any) -> Factorization:
    pandas, array = get_pandas(), column.array
    if isinstance(array, pandas.Categorical):
        if array.codes.min(initial=0) < 0:
            raise _MissingValueError
        categories, codes = _drop_unused_categories(array.categories, array.codes)
        return categories.tolist(), codes, True, False
    if isinstance(array, pandas.arrays.ArrowExtensionArray):
        return _factorize_arrow(array.__arrow_array__())
    # pandas' `factorize` would truncate Python strings at a NUL character.
    return _factorize_object_array(array)


def _factorize_arrow(chunks: Any) -> Factorization:
    if chunks.null_count:
        raise _MissingValueError
    if is_text := not get_pyarrow().types.is_dictionary(chunks.type):
        chunks = chunks.dictionary_encode()
    array = chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()
    categories, codes = _drop_unused_categories(array.dictionary, array.indices.to_numpy())
    # The order of an unordered dictionary depends on the row order, so it is not meaningful.
    return categories.to_pylist(), codes, array.type.ordered, is_text


def _factorize_narwhals(series: Any) -> Factorization:
    if series.null_count():
        raise _MissingValueError
    dtype, column = series.dtype, series.to_native()
    if not (series.implementation.is_polars() and dtype in CATEGORICAL_DTYPES):
        return _factorize_object_array(series.to_numpy())
    if dtype == nw.String:
        return *_factorize_polars_text(column, 1 + len(column) // MAX_SAMPLE_ROWS), False, True
    codes = column.to_physical().to_numpy()
    if dtype == nw.Enum:
        return column.dtype.categories.to_list(), codes, True, False
    # The codes of a polars Categorical are shared with other columns, and are unordered.
    unique_values = column.unique()
    value_by_code = dict(
        zip(unique_values.to_physical().to_list(), unique_values.to_list(), strict=True)
    )
    code_count = max(value_by_code, default=-1) + 1
    if len(codes) >= code_count:
        return list(map(value_by_code.get, range(code_count))), codes, False, False
    used_codes, codes = np.unique(codes, return_inverse=True)
    return [value_by_code[code] for code in used_codes.tolist()], codes, False, False


def _drop_unused_categories(categories: Any, codes: Array) -> tuple[Any, Array]:
    """Return the used `categories`, in order, and the remapped `codes`.

    This saves time only if `categories` is much longer than `codes`. Otherwise both are returned
    unchanged.
    """
    if MIN_CATEGORIES_PER_ROW_TO_DROP * (len(codes) + 10) > len(categories):
        return categories, codes
    used_codes, codes = np.unique(codes, return_inverse=True)
    return categories.take(used_codes), codes


def _factorize_polars_text(column: Any, step: int) -> tuple[list[Any], Array]:
    """Return the distinct values and the codes of a polars string `column`.

    The initial values come from a sample with stride `step`. Only the rows whose value is absent
    from that sample are hashed twice.
    """
    polars = get_polars()
    sampled_values = column.gather_every(step).unique()
    nullable_codes = column.cast(polars.Enum(sampled_values), strict=False).to_physical()
    nullable_codes = nullable_codes.cast(polars.Int32)
    values = sampled_values.to_list()
    codes = nullable_codes.fill_null(0).to_numpy(writable=True)
    if nullable_codes.null_count():
        is_new = nullable_codes.is_null()
        new_values, new_codes = _factorize_polars_text(column.filter(is_new), 1)
        codes[is_new.to_numpy()] = len(values) + new_codes
        values += new_values
    return values, codes
