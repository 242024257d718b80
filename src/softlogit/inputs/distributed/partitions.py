"""Convert Dask arrays and frames to arrays whose blocks hold the same complete rows.

The row order after a shuffle can differ between computations. X, y, the weights and the offset
therefore share one task graph, and are always computed together.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from typing import Any
from uuid import uuid4

import numpy as np
from scipy.sparse import issparse
lazy import dask
lazy import dask.array as da
lazy import distributed
lazy from dask.dataframe.dask_expr._expr import Elemwise, Filter, MapPartitions, are_co_aligned
lazy from dask.dataframe.dask_expr.io.parquet import ReadParquet
lazy from dask.highlevelgraph import HighLevelGraph

from softlogit.array_types import Array
from softlogit.designs.dask_reduction import get_current_client
from softlogit.inputs.data.features import read_feature_array
from softlogit.inputs.data.labels import read_labels
from softlogit.inputs.data.numeric_arrays import read_finite_array
from softlogit.inputs.data.row_alignment import (
    are_reordered,
    check_row_count,
    compute_index_digest,
    make_row_order_error,
)
from softlogit.inputs.distributed.partition_schema import apply_aligned
from softlogit.inputs.frames.dataframes import (
    get_row_index,
    get_shape,
    is_dask,
    is_dask_frame_or_series,
    squeeze_single_column,
)

# A function that converts one partition of a frame with categorical columns to a matrix.
type PartitionEncoder = Callable[[Any], Any]

# The task names of this package's `map_partitions` calls, which preserve the row order.
PREDICT_TOKEN = "softlogit-predict"
SELECT_TOKEN = "softlogit-select"

# The parameters that hold a label of any type for each row.
ROW_LABEL_NAMES = ("groups", "clusters", "strata")

BLOCK_INFO_DTYPE = np.dtype([("n_rows", np.intp), ("dtype", "U32")])

# The task names of the shuffles whose row order depends on the scheduling of their tasks.
UNSTABLE_SHUFFLE_PREFIXES = ("diskshuffle", "shuffle-transfer", "hash-join-transfer")


@dataclass
class PersistedArrays:
    """What `align_row_chunks` reports about the arrays that it persists."""

    futures: list[Any] = field(default_factory=list)
    has_stable_row_order: bool = True
    """Whether the rows of a block are in the same order each time that it is computed."""


def get_meta(X: Any) -> Any:
    """Return a zero-row frame or array with the columns of a Dask X, or any other X unchanged."""
    if not is_dask(X):
        return X
    return (
        X._meta if is_dask_frame_or_series(X) else np.empty((0, *to_row_chunked_array(X).shape[1:]))
    )


def to_row_chunked_array(
    values: Any, name: str = "X", encode: PartitionEncoder | None = None
) -> Any:
    """Return `values` as a Dask array that is chunked along its rows only.

    `name` is the parameter that `values` was passed as. The chunk lengths may be unknown.
    """
    if is_dask_frame_or_series(values):
        values = _convert_partitions(encode or partial(_to_array, name=name), values, name)
    elif encode is not None:
        encode(get_meta(values))  # This raises, because `encode` requires a frame.
    elif not is_dask(values):
        values = values if issparse(values) else _to_array(values, name)
        values = da.from_array(values, -1, name=False)
    allowed_ndims = (2,) if name == "X" else (1, 2)
    if values.ndim not in allowed_ndims or any(map(math.isnan, values.shape[1:])):
        raise ValueError(
            f"{name} must have {' or '.join(map(str, allowed_ndims))} dimensions and a known "
            f"number of columns; got shape {values.shape}."
        )
    return values.rechunk({1: -1}) if values.ndim == 2 and values.numblocks[1] > 1 else values


def _to_array(values: Any, name: str) -> Array:
    """Return the in-memory `values` as a validated array.

    Validation precedes the conversion, so that error messages can include column names.
    """
    if name == "X":
        return read_feature_array(values)
    if name in ROW_LABEL_NAMES:
        values = squeeze_single_column(values, name)
        if len(get_shape(values, name)) != 1:
            return np.asarray(values)
        labels, codes = read_labels(values, name, allow_fractions=True)
        return labels[codes]
    if name == "y":
        values = squeeze_single_column(values, name)
        shape = get_shape(values, name)
        if len(shape) == 1:
            classes, codes = read_labels(values)
            return classes[codes]
        if shape[1:] == (1,):
            array: Array = np.asanyarray(values)
            return array
    return read_finite_array(values, name)


def _convert_partitions(convert: Callable[[Any], Array], table: Any, name: str) -> Any:
    """Return a Dask array with the block `convert(partition)` for each partition of `table`."""
    meta = convert(table._meta)[:0]
    convert_aligned = partial(apply_aligned, convert, table._meta, name)
    partitions = table.to_delayed(optimize_graph=_is_safe_to_optimize(table))
    array_name = f"rows-{uuid4().hex}"
    tasks = {
        (array_name, index, *[0] * (meta.ndim - 1)): (convert_aligned, partition.key)
        for index, partition in enumerate(partitions)
    }
    graph = HighLevelGraph.from_collections(array_name, tasks, dependencies=partitions[:1])
    chunks = (math.nan,) * len(partitions), *((n_columns,) for n_columns in meta.shape[1:])
    return da.Array(graph, array_name, chunks, meta=meta)


def _is_safe_to_optimize(table: Any) -> bool:
    """Return True if `table` only filters and transforms the rows of Parquet files.

    Dask's optimizer skips unused columns, but would give X and y separate copies of a shuffle.
    """
    return all(
        isinstance(expression, Elemwise | Filter | ReadParquet)
        or get_token(expression) in (PREDICT_TOKEN, SELECT_TOKEN)
        for expression in table.expr.walk()
    )


def get_token(expression: Any) -> str | None:
    """Return the `token` of the `map_partitions` call that made a Dask expression, or None."""
    return expression.token if isinstance(expression, MapPartitions) else None


def take_dask_columns(frame: Any, indices: list[int], name: str) -> Any:
    """Return the columns `indices` of the Dask `frame` that was passed as the parameter `name`.

    `frame.iloc` would ignore a partition's extra columns, and read boolean names as a mask.
    """

    def take_columns(partition: Any) -> Any:
        return partition.iloc[:, indices]

    return frame.map_partitions(
        partial(apply_aligned, take_columns, frame._meta, name),
        meta=take_columns(frame._meta),
        enforce_metadata=False,
        token=SELECT_TOKEN,
    )


def has_same_partitions(X: Any, other: Any) -> bool:
    """Return True if `other` is derived from the same frame as X, partition by partition."""
    return (
        is_dask_frame_or_series(other)
        and other.npartitions == X.npartitions
        and are_co_aligned(X.expr, other.expr)
    )


def align_row_chunks(
    X: Any,
    persistence: PersistedArrays | None = None,
    encode: PartitionEncoder | None = None,
    /,
    **row_data: Any,
) -> list[Any]:
    """Return X and each value of `row_data` as Dask arrays with the same known row chunks.

    None and scalars are returned unchanged. With `persistence`, which this function updates, the
    arrays are persisted on the workers of the client, if there is one.
    """
    per_row = {
        name: values
        for name, values in row_data.items()
        if not (values is None or np.isscalar(values))
    }
    arrays = {"X": to_row_chunked_array(X, "X", encode)}
    for name, values in per_row.items():
        arrays[name] = to_row_chunked_array(values, name)
        if find_disk_shuffles(arrays[name]) != find_disk_shuffles(arrays["X"]):
            raise make_shuffle_error(name)
    digests = _make_index_digests(X, per_row)
    # Dask's array optimizer fails on the graph of `from_delayed(..., verify_meta=False)`.
    should_optimize = not any(map(is_dask_frame_or_series, [X, *per_row.values()]))
    if persistence is not None:
        persistence.has_stable_row_order = not _find_tasks(arrays["X"], UNSTABLE_SHUFFLE_PREFIXES)
    if persistence is not None and get_current_client() is not None:
        arrays, digests = dask.persist(arrays, digests, optimize_graph=should_optimize)
        persistence.futures += distributed.futures_of([arrays, digests])
    block_info = {
        name: _describe_blocks(array)
        for name, array in arrays.items()
        if math.isnan(array.shape[0])
    }
    block_info, digests = dask.compute(block_info, digests, optimize_graph=should_optimize)
    for name, info in block_info.items():
        arrays[name] = _with_row_chunks(arrays[name], info["n_rows"])
        if name in ("y", *ROW_LABEL_NAMES):
            arrays[name] = _with_common_dtype(arrays[name], info)

    X = arrays.pop("X")
    for name, array in arrays.items():
        check_row_count(name, array.shape[0], X.shape[0])
        if name in digests and are_reordered(digests["X"], digests[name]):
            raise make_row_order_error(name)
        row_data[name] = array.rechunk({0: X.chunks[0]})
    return [X, *row_data.values()]


def make_shuffle_error(name: str) -> ValueError:
    """Return the error for a parameter `name` whose row order may differ from that of X."""
    return ValueError(
        f"X and {name} must come from the same shuffle; otherwise their row orders can differ, "
        "even if their indexes are equal. Pass columns of one Dask frame without calling .values, "
        ".compute() or .repartition() on them, or persist the frame before selecting them."
    )


def find_disk_shuffles(array: Any) -> set[str]:
    """Return the names of the disk shuffles in the graph of `array`.

    The row order after a disk shuffle depends on thread scheduling.
    """
    return _find_tasks(array, ("diskshuffle",))


def _find_tasks(array: Any, prefixes: tuple[str, ...]) -> set[str]:
    """Return the names in the graph of `array` that start with one of `prefixes`."""
    keys = (key for layer in array.dask.layers.values() if layer.is_materialized() for key in layer)
    return {key[0] for key in keys if isinstance(key, tuple) and key[0].startswith(prefixes)}


def _make_index_digests(X: Any, row_data: dict[str, Any]) -> dict[str, Any]:
    """Return the index digests of X and `row_data` by name, if there are two or more to compare."""
    indexed_data_by_name = {
        name: values
        for name, values in row_data.items()
        if is_dask_frame_or_series(values) or get_row_index(values) is not None
    }
    if not (indexed_data_by_name and is_dask_frame_or_series(X)):
        return {}
    return {
        name: _convert_partitions(compute_index_digest, table, name)
        if is_dask(table)
        else compute_index_digest(table)
        for name, table in {"X": X, **indexed_data_by_name}.items()
    }


def _describe_blocks(array: Any) -> Any:
    """Return a Dask array with one `BLOCK_INFO_DTYPE` record for each block of `array`."""
    return array.map_blocks(
        lambda block: np.array([(block.shape[0], block.dtype.str)], BLOCK_INFO_DTYPE),
        meta=np.empty(0, BLOCK_INFO_DTYPE),
        chunks=((1,) * array.numblocks[0],),
        drop_axis=list(range(1, array.ndim)),
    )


def _with_row_chunks(array: Any, row_counts: Array) -> Any:
    """Return `array` with its unknown chunk lengths replaced by `row_counts`."""
    chunks = tuple(row_counts.tolist()), *array.chunks[1:]
    return da.Array(array.dask, array.name, chunks, meta=array)


def _with_common_dtype(labels: Any, block_info: Array) -> Any:
    """Cast the blocks of `labels` to one dtype that represents all of their values.

    Otherwise `rechunk` would cast merged blocks to the dtype of the first, which can change labels.
    """
    if len(set(block_info["dtype"])) == 1 or not block_info["n_rows"].any():
        return labels
    dtypes = set(map(np.dtype, block_info["dtype"][block_info["n_rows"] > 0]))
    kinds = {dtype.kind for dtype in dtypes}
    can_promote = len(kinds) == 1 or kinds <= set("biuf")
    common_dtype = np.result_type(*dtypes) if can_promote else np.dtype(object)
    return labels.map_blocks(
        lambda block: block.astype(common_dtype), meta=np.empty((0,) * labels.ndim, common_dtype)
    )


def to_delayed_row_blocks(X: Any, *row_arrays: Any) -> list[tuple[Any, ...]]:
    """Return one tuple of delayed blocks of X and `row_arrays` for each non-empty block of X.

    The arguments come from `align_row_chunks`. None and scalars are repeated in every tuple.
    """
    blocks_by_argument = [
        values.to_delayed(optimize_graph=False).ravel()
        if is_dask(values)
        else [values] * X.numblocks[0]
        for values in (X, *row_arrays)
    ]
    return list(compress(zip(*blocks_by_argument, strict=True), X.chunks[0]))


def compute_collections(*arguments: Any) -> list[Any]:
    """Return `arguments`, with all Dask collections among them computed in one graph."""
    if not any(map(is_dask, arguments)):
        return list(arguments)
    tasks = {
        index: to_single_delayed(values)
        for index, values in enumerate(arguments)
        if is_dask(values)
    }
    (results,) = dask.compute(tasks)
    return [results.get(index, values) for index, values in enumerate(arguments)]


def to_single_delayed(collection: Any) -> Any:
    """Return the Dask `collection` as one delayed value.

    The result shares tasks with other collections that derive from the same graph.
    """
    is_table = is_dask_frame_or_series(collection)
    blocks = collection.to_delayed(optimize_graph=is_table and _is_safe_to_optimize(collection))
    concatenate, arguments = collection.__dask_postcompute__()
    return dask.delayed(concatenate)(blocks if is_table else blocks.tolist(), *arguments)
