"""Reconcile the partitions of a Dask frame with its metadata.

Dask does not enforce its metadata. Partitions that come from different files may differ from it in
column order, columns and dtypes.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

lazy import dask

from softlogit.inputs.frames.dataframes import is_dask_frame_or_series


def align_columns(partition: Any, meta: Any, name: str) -> Any:
    """Return `partition` with the columns of `meta`, in the order of `meta`.

    `name` is the parameter that the Dask frame was passed as. A series is returned unchanged.
    """
    if meta.ndim == 1 or partition.columns.equals(meta.columns):
        return partition
    if not len(partition):
        return meta
    actual, expected = partition.columns, meta.columns
    differences = {
        "lacks": expected.difference(actual, sort=False),
        "adds": actual.difference(expected, sort=False),
        "repeats": actual[actual.duplicated()],
    }
    causes = [
        f"{verb} the columns {columns[:10].tolist()}"
        for verb, columns in differences.items()
        if len(columns)
    ]
    if causes:
        raise ValueError(
            f"Every partition of {name} must have the columns in {name}.columns; got one that "
            f"{' and '.join(causes)}. Give all files or partitions the same columns."
        )
    return partition.iloc[:, actual.get_indexer(expected)]


def apply_aligned[Result](
    function: Callable[[Any], Result], meta: Any, name: str, partition: Any
) -> Result:
    """Call `function` on `partition`, after matching its columns to those of `meta` by name."""
    return function(align_columns(partition, meta, name))


def compute_per_partition[Result](function: Callable[[Any], Result], X: Any) -> list[Result]:
    """Return `function(partition)` for each partition of the Dask frame X, aligned by name."""
    task = dask.delayed(partial(apply_aligned, function, X._meta, "X"))
    return list(dask.compute(*map(task, X.to_delayed())))


def read_declared_order(y: Any) -> Any:
    """Return a Dask series or frame y as an empty pandas one, and any other y unchanged.

    The result has the columns of y, or its categories. Unknown categories are read from the first
    partition, which is where pandas would find them after a concatenation.
    """
    if not is_dask_frame_or_series(y):
        return y
    dtypes = [y.dtype] if y.ndim == 1 else y.dtypes.tolist()
    return y.head(0) if any(dtype == "category" for dtype in dtypes) else y._meta
