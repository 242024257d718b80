"""One block of rows on a Dask worker, and the values that are derived from it on demand."""

import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any
from uuid import uuid4

import numpy as np

from softlogit.array_types import Array, IndexArray
from softlogit.designs.protocol import InMemoryDesign
from softlogit.designs.sparse import create_design
from softlogit.designs.targets import PER_ROW_FIELDS, Targets

# The cache keys of the `LazyValue` objects that this process has created and still references.
_live_keys: set[int] = set()


class LazyValue[Value]:
    """A deferred value of each shard: `function` applied to the values of `inputs`.

    With no `inputs`, `function` receives the shard and the thread count. If an input is None on a
    shard, so is the value.

    A shard caches the value while the client references this object. It computes the value again
    after being spilled to disk or recomputed, so no result may depend on the cache.
    """

    def __init__(self, function: Callable[..., Value], *inputs: LazyValue[Any]) -> None:
        self.function = function
        self.inputs = inputs
        self.cache_key = uuid4().int >> 65
        _live_keys.add(self.cache_key)
        weakref.finalize(self, _live_keys.discard, self.cache_key)


def get_live_keys() -> frozenset[int]:
    """Return the cache keys of the values that shards should keep."""
    return frozenset(_live_keys)


class Shard:
    """The rows of one block that have a positive weight, and a cache of derived values.

    `row_indices` selects those rows of X, or is None for all rows. `row_data` holds arrays by name,
    with an entry for every row of the block, whatever its weight. A pickle omits the cache.
    """

    def __init__(
        self, X: Any, row_indices: IndexArray | None, targets: Targets, row_data: dict[str, Any]
    ) -> None:
        self.X = X
        self.row_indices = row_indices
        self.targets = targets
        self.row_data = row_data
        self.value_cache: dict[int, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Shard, (self.X, self.row_indices, replace(self.targets), self.row_data)

    def __sizeof__(self) -> int:
        # A sparse X also has column indices, and usually a transposed copy.
        X_bytes = self.X.nbytes if isinstance(self.X, np.ndarray) else 3 * self.X.data.nbytes
        arrays = [getattr(self.targets, name) for name in PER_ROW_FIELDS]
        arrays += [self.row_indices, *self.row_data.values()]
        return int(X_bytes + sum(array.nbytes for array in arrays if array is not None))

    def with_row_data(self, name: str, values: Array) -> Shard:
        """Return a shard that shares the arrays of this one, and has `values` under `name`."""
        return Shard(self.X, self.row_indices, self.targets, self.row_data | {name: values})

    def take_positive_weight_rows(self, values: Array) -> Array:
        """Return the entries of `values`, one for each row of the block, that have weight."""
        return values if self.row_indices is None else values[self.row_indices]

    def get_value[Value](self, lazy_value: LazyValue[Value], n_threads: int) -> Value:
        """Return the value of `lazy_value` on this shard, from the cache if possible."""
        value: Any = self.value_cache.get(lazy_value.cache_key)
        if value is None:
            inputs = [self.get_value(source, n_threads) for source in lazy_value.inputs]
            if not any(source is None for source in inputs):
                value = lazy_value.function(*(inputs or (self, n_threads)))
                self.value_cache[lazy_value.cache_key] = value
        result: Value = value
        return result

    def release_values(self, live_keys: frozenset[int]) -> None:
        """Remove the cached values whose keys are not in `live_keys`."""
        for key in self.value_cache.keys() - live_keys:
            self.value_cache.pop(key, None)


def create_shard_design(shard: Shard, n_threads: int) -> InMemoryDesign | None:
    """Return the design of the rows of `shard`, or None if no row has weight."""
    if shard.row_indices is None:
        return create_design(shard.X, n_threads)
    if not shard.row_indices.size:
        return None
    return create_design(shard.X, n_threads).take_rows(shard.row_indices)


def copy_shard_without_cache(shard: Shard, n_threads: int) -> Shard:
    """Return a copy of `shard` without its cache, which would otherwise form a reference cycle."""
    return Shard(shard.X, shard.row_indices, shard.targets, shard.row_data)


def get_shard_targets(shard: Shard, n_threads: int) -> Targets | None:
    """Return the targets of the rows of `shard`, or None if no row has weight."""
    return shard.targets if shard.row_indices is None or shard.row_indices.size else None
