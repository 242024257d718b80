"""Find the columns of a frame that need an encoding: categorical columns and vector columns."""

from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from narwhals.dependencies import get_pandas

from softlogit.inputs.distributed.partition_schema import compute_per_partition
from softlogit.inputs.frames.dataframes import get_column_names, is_dask, wrap_frame
from softlogit.inputs.frames.vector_columns import (
    VectorColumn,
    is_vector_column,
    is_vector_dtype,
    read_vector_column,
)

CATEGORICAL_DTYPES = (nw.String, nw.Categorical, nw.Enum)
# narwhals has no dtype for Arrow's list views and tensors.
POSSIBLE_VECTOR_DTYPES = (nw.List, nw.Array, nw.Unknown)

# The indices of the categorical columns, and the vector columns keyed by index.
type ColumnKinds = tuple[list[int], dict[int, VectorColumn]]


def classify_columns(X: Any) -> ColumnKinds:
    """Return the categorical and the vector columns of X. There are none if X is not a frame."""
    X = wrap_frame(X, "X")
    if (names := get_column_names(X, "X")) is None:
        return [], {}
    if isinstance(X, nw.DataFrame):
        dtypes = list(enumerate(X.schema.dtypes()))
        categorical_indices = [j for j, dtype in dtypes if dtype in CATEGORICAL_DTYPES]
        other_indices = [j for j, dtype in dtypes if dtype in POSSIBLE_VECTOR_DTYPES]
    else:
        categorical_indices, other_indices = _classify_pandas_dtypes(X)
    if not other_indices:
        return categorical_indices, {}
    inspect_values = _inspect_dask_values if is_dask(X) else _inspect_values
    text_indices, vectors = inspect_values(X, other_indices, names)
    return sorted(categorical_indices + text_indices), vectors


def get_column(X: Any, index: int, name: Any) -> Any:
    """Return the column of X with this `index` and `name`. X must come from `wrap_frame`."""
    return X.get_column(name) if isinstance(X, nw.DataFrame) else X.iloc[:, index]


def _classify_pandas_dtypes(X: Any) -> tuple[list[int], list[int]]:
    """Return the columns whose dtype is categorical, and those whose values must be inspected."""
    pandas = get_pandas()
    categorical_indices, other_indices = [], []
    for index, dtype in enumerate(X.dtypes.tolist()):
        if dtype.kind not in "OU":
            continue
        is_categorical = isinstance(dtype, pandas.CategoricalDtype | pandas.StringDtype) or (
            not isinstance(dtype, np.dtype)
            # pandas cannot build an empty series of every Arrow tensor type.
            and not is_vector_dtype(dtype)
            and nw.from_native(pandas.Series([], dtype=dtype), series_only=True).dtype
            in CATEGORICAL_DTYPES
        )
        if is_categorical:
            categorical_indices.append(index)
        else:
            other_indices.append(index)
    return categorical_indices, other_indices


def _inspect_values(X: Any, indices: list[int], names: list[Any]) -> ColumnKinds:
    """Return the object columns of text and the vector columns, among the columns `indices`."""
    text_indices, vectors = [], {}
    for index in indices:
        column = get_column(X, index, names[index])
        is_object = not isinstance(column, nw.Series) and column.dtype == object
        if is_object and any(isinstance(value, str) for value in column.to_numpy()):
            text_indices.append(index)
        elif len(column) and is_vector_column(column):
            values = read_vector_column(column, names[index])
            vectors[index] = VectorColumn(values.shape[1], values)
    return text_indices, vectors


def _inspect_dask_values(X: Any, indices: list[int], names: list[Any]) -> ColumnKinds:
    """Return `_inspect_values` of a Dask frame, without the values of the vectors.

    The first partition with rows gives the length of a vector, which the encoding later enforces.
    """
    text_indices: set[int] = set()
    vectors: dict[int, VectorColumn] = {}
    for text_positions, lengths in compute_per_partition(_inspect_partition, X.iloc[:, indices]):
        text_indices.update(indices[position] for position in text_positions)
        for position, length in lengths.items():
            vectors.setdefault(indices[position], VectorColumn(length, None))
    return list(text_indices - vectors.keys()), vectors


def _inspect_partition(partition: Any) -> tuple[list[int], dict[int, int]]:
    """Return the indices of the text columns, and the length of each vector column by index."""
    names = partition.columns.tolist()
    text_indices, vectors = _inspect_values(partition, list(range(len(names))), names)
    categorical_indices, _ = _classify_pandas_dtypes(partition)
    lengths = {index: vector.length for index, vector in vectors.items()}
    return text_indices + (categorical_indices if len(partition) else []), lengths
