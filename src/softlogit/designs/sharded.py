"""X and targets whose rows are stored in shards on a Dask cluster.

The client holds no rows. It records each transformation of X or of the targets, and sends the
chain of transformations with every reduction. The workers apply it to their shards as views.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np

from softlogit.array_types import FloatArray, IndexArray
from softlogit.cost_model import ROUND_TRIP_CYCLES, DesignSize, compute_dense_size
from softlogit.designs.column_transform import ColumnTransform
from softlogit.designs.dask_reduction import ShardCluster
from softlogit.designs.dense import DenseDesign, take_columns_or_zeros
from softlogit.designs.protocol import InMemoryDesign, OutputKind, PassRequest
from softlogit.designs.shard import LazyValue, get_shard_targets
from softlogit.designs.sums import Sums
from softlogit.designs.targets import PER_ROW_FIELDS, Targets

# The cost of a row that does not depend on its length, as an equivalent number of columns.
ROW_OVERHEAD_COLUMNS = 4
# The relative size of the row sample of a fold. The client holds those of all folds at once.
FOLD_SAMPLE_FRACTION = 0.25
# The maximum size of a copy of some columns, relative to its shard. Dask cannot spill such a copy.
MAX_COPY_FRACTION = 0.2


class RowSelection(NamedTuple):
    """Some rows of one shard, and a function that reweights its targets before they are taken."""

    indices: IndexArray
    reweight: Callable[[Targets], Targets] | None

    @staticmethod
    def from_mask(
        is_selected: Any, reweight: Callable[[Targets], Targets] | None = None
    ) -> RowSelection | None:
        """Return the selection of the rows where `is_selected` is True, or None if it has none."""
        indices = np.flatnonzero(is_selected)
        return RowSelection(indices, reweight) if indices.size else None


class ShardedRows:
    """A subset of the rows, whose indices only the shards know. Counting them costs a round."""

    def __init__(self, cluster: ShardCluster, lazy_value: LazyValue[RowSelection | None]) -> None:
        self.cluster = cluster
        self.lazy_value = lazy_value
        self.n_rows: int = cluster.sum_values(lambda rows: len(rows.indices), lazy_value) or 0
        self.subsets: dict[int, Any] = {}
        """The results of `take_rows`, which costs a round, by the cache key of their source."""

    def __len__(self) -> int:
        return self.n_rows


def _take_target_rows(targets: Targets, rows: RowSelection) -> Targets:
    return (targets if rows.reweight is None else rows.reweight(targets)).take_rows(rows.indices)


def _take_design_rows(design: InMemoryDesign, rows: RowSelection) -> InMemoryDesign:
    return design.take_rows(rows.indices)


@dataclass(eq=False)
class ShardedTargets(Targets):
    """The client's summary of the targets: one row for each class, with its total weight."""

    lazy_value: LazyValue[Any] = field(default_factory=lambda: LazyValue(get_shard_targets))
    max_weight: float = 1.0

    def take_rows(self, rows: ShardedRows) -> ShardedTargets:  # type: ignore[override]
        """Return the targets of `rows`. The first call for these targets runs a round."""
        if (key := self.lazy_value.cache_key) not in rows.subsets:
            lazy_value = LazyValue(_take_target_rows, self.lazy_value, rows.lazy_value)
            rows.subsets[key] = self.with_lazy_value(rows.cluster, lazy_value)
        subset: ShardedTargets = rows.subsets[key]
        return subset

    def with_lazy_value(self, cluster: ShardCluster, lazy_value: LazyValue[Any]) -> ShardedTargets:
        """Return the summary of `lazy_value`, a subset or reweighting of these rows, in a round."""
        totals = cluster.sum_values(
            lambda targets: Sums([targets.unsmoothed_class_totals, [targets.get_max_weight()]]),
            lazy_value,
        )
        class_totals, max_weights = totals or (np.zeros(self.n_classes), [1.0])
        n_classes = self.n_classes
        return replace(
            self,
            labels=None if self.labels is None else np.arange(n_classes),
            probabilities=None if self.probabilities is None else np.eye(n_classes),
            weights=class_totals,
            offset=None if self.offset is None else np.zeros((n_classes, self.offset.shape[1])),
            max_weight=max(max_weights),
            lazy_value=lazy_value,
        )

    def get_max_weight(self) -> float:
        """Return the maximum weight of a row in any shard."""
        return self.max_weight

    def apply_transform(self, function: Callable[[Targets], Targets]) -> ShardedTargets:
        """Apply `function` to this summary now, and to the targets of each shard lazily."""
        summary = function(self)
        names = "n_classes", "smoothing", *PER_ROW_FIELDS
        fields = {name: getattr(summary, name) for name in names}
        return replace(self, **fields, lazy_value=LazyValue(function, self.lazy_value))


@dataclass(frozen=True)
class DesignStatistics:
    """The statistics of the designs of some shards. `+` merges those of disjoint shards."""

    size: DesignSize
    dtype: np.dtype[Any]
    column_max_abs: FloatArray
    max_shard_rows: int
    column_centers: FloatArray
    """The centers of the first shard that has `max_shard_rows` rows."""

    @staticmethod
    def from_design(design: InMemoryDesign) -> DesignStatistics:
        return DesignStatistics(
            design.get_size(),
            design.dtype,
            design.column_max_abs,
            design.n_rows,
            design.estimate_centers(),
        )

    def __add__(self, other: DesignStatistics) -> DesignStatistics:
        largest_shard = self if self.max_shard_rows >= other.max_shard_rows else other
        return DesignStatistics(
            self.size.stack_rows(other.size),
            np.promote_types(self.dtype, other.dtype),
            np.maximum(self.column_max_abs, other.column_max_abs),
            largest_shard.max_shard_rows,
            largest_shard.column_centers,
        )


@dataclass(frozen=True)
class ShardedDesign:
    """A design matrix stored on `cluster`, with the statistics needed to choose a solver."""

    cluster: ShardCluster
    n_rows: int
    n_features: int
    n_threads: int
    dtype: np.dtype[Any]
    column_max_abs: FloatArray
    """The maximum absolute value of each column."""
    column_centers: FloatArray
    """The result of `estimate_centers` for the largest shard."""
    total_size: DesignSize
    """The sum of the sizes of the shards."""
    lazy_value: LazyValue[Any]
    max_shard_rows: int
    sample_size_fraction: float = 1.0
    """The fraction of the size limit of a row sample that applies to this design."""
    last_sample: dict[Any, Any] = field(default_factory=dict)
    """At most one row sample on the client, of this design or of one derived from it."""
    has_row_views: ClassVar[bool] = True

    @staticmethod
    def from_statistics(
        cluster: ShardCluster,
        statistics: DesignStatistics,
        lazy_value: LazyValue[Any],
        n_threads: int,
    ) -> ShardedDesign:
        """Return the design of `lazy_value`. `n_threads` is the thread count of the client."""
        return ShardedDesign(
            cluster,
            statistics.size.n_rows,
            len(statistics.column_max_abs),
            n_threads,
            statistics.dtype,
            statistics.column_max_abs,
            statistics.column_centers,
            statistics.size,
            lazy_value,
            statistics.max_shard_rows,
        )

    def with_lazy_value(self, lazy_value: LazyValue[Any]) -> ShardedDesign:
        """Return the design of `lazy_value`, and compute its statistics in one round."""
        statistics = self.cluster.sum_values(DesignStatistics.from_design, lazy_value)
        return self.from_statistics(self.cluster, statistics, lazy_value, self.n_threads)

    def sum_over_shards[Sum](
        self, targets: Any, compute_term: Callable[..., Sum], *states: LazyValue[Any]
    ) -> Sum:
        """Return the sum of `compute_term(design, targets, *states)` over the shards."""
        return self.cluster.sum_values(compute_term, self.lazy_value, targets.lazy_value, *states)

    def run_pass(self, request: PassRequest, targets: Targets) -> tuple[float, float]:
        """Run a pass on every shard, and store the sums in `request`.

        `request.row_outputs` must be None, because the client stores no per-row values.
        """
        assert request.row_outputs is None
        outputs = [output for output in (request.sums, request.squares) if output is not None]
        result = self.sum_over_shards(
            targets, partial(_run_pass, request.output_kind, request.W, request.V, len(outputs))
        )
        for output, total in zip(outputs, result.sums, strict=True):
            output[...] = total
        return result.loss, result.min_change

    def take_rows(self, rows: ShardedRows) -> ShardedDesign:
        """Return a view of the nonempty `rows`. The first call for this design runs a round."""
        if (key := self.lazy_value.cache_key) not in rows.subsets:
            design = self.with_lazy_value(
                LazyValue(_take_design_rows, self.lazy_value, rows.lazy_value)
            )
            rows.subsets[key] = replace(design, sample_size_fraction=FOLD_SAMPLE_FRACTION)
        subset: ShardedDesign = rows.subsets[key]
        return subset

    def to_compact(self) -> ShardedDesign:
        """Return X with each shard in a layout for repeated passes."""
        return replace(
            self, lazy_value=LazyValue(lambda design: design.to_compact(), self.lazy_value)
        )

    def prepare_column_subsets(self) -> None:
        """Do nothing, because each shard runs its folds one at a time and caches on demand."""

    def take_columns(self, columns: IndexArray, compact: bool = False) -> ShardedDesign:
        """Return a view of `columns`, or of one column of zeros if `columns` is empty.

        With `compact`, a shard copies the columns for repeated passes if the copy is small.
        """
        column_max_abs = self.column_max_abs[columns] if columns.size else np.zeros(1)
        column_centers = self.column_centers[columns] if columns.size else np.zeros(1)
        take = _take_compact_columns if compact else take_columns_or_zeros
        return replace(
            self,
            n_features=len(column_max_abs),
            column_max_abs=column_max_abs,
            column_centers=column_centers,
            total_size=_estimate_subset_size(self.total_size, len(column_max_abs)),
            lazy_value=LazyValue(partial(take, features=columns), self.lazy_value),
        )

    def estimate_centers(self) -> FloatArray:
        """Return the value to subtract from each column, as estimated on the largest shard."""
        return self.column_centers

    def center_and_scale(self, center: FloatArray, scale: FloatArray) -> ShardedDesign:
        """Return a view of `(X - center) * scale`."""
        if not center.any() and (scale == 1).all():
            return self.to_compact()
        lazy_value = LazyValue(
            lambda design: design.center_and_scale(center, scale), self.lazy_value
        )
        return replace(
            self, column_max_abs=(self.column_max_abs + abs(center)) * scale, lazy_value=lazy_value
        )

    def transform_columns(self, column_transform: ColumnTransform) -> ShardedDesign:
        """Return X after `column_transform`, and recompute its statistics in one round."""
        return self.with_lazy_value(
            LazyValue(lambda design: design.transform_columns(column_transform), self.lazy_value)
        )

    def get_size(self) -> DesignSize:
        """Return the size for the cost model, with the network latency added to each pass."""
        latency_cycles = ROUND_TRIP_CYCLES * self.cluster.n_workers
        return self.total_size._replace(
            layout="sharded", pass_base_cycles=self.total_size.pass_base_cycles + latency_cycles
        )


def _estimate_subset_size(size: DesignSize, n_features: int) -> DesignSize:
    """Return the size of `n_features` columns of a design of `size`. It is exact for a dense X."""
    if size.layout == "dense":
        return compute_dense_size(size.n_rows, n_features)
    fraction = (n_features + ROW_OVERHEAD_COLUMNS) / (size.n_features + ROW_OVERHEAD_COLUMNS)
    return size._replace(
        n_features=n_features,
        n_entries=size.n_entries * fraction,
        pass_base_cycles=size.pass_base_cycles * fraction,
        pass_cycles_per_class=size.pass_cycles_per_class * fraction,
        gram_row_cycles=size.gram_row_cycles * fraction**2,
    )


def _take_compact_columns(design: InMemoryDesign, features: IndexArray) -> InMemoryDesign:
    subset: InMemoryDesign = take_columns_or_zeros(design, features)
    if not isinstance(design, DenseDesign):
        return subset
    is_float32 = design.dtype == np.float32 and design.affine_transform is None
    row_bytes = len(features) * (4 if is_float32 else 8)
    if row_bytes > MAX_COPY_FRACTION * design.n_features * design.dtype.itemsize:
        return subset
    return DenseDesign(subset.to_stored_matrix(), design.n_threads)


@dataclass
class PassResult:
    """The result of a pass over some shards. `+` combines the results of disjoint shards."""

    loss: float
    min_change: float
    sums: FloatArray

    def __sizeof__(self) -> int:
        return self.sums.nbytes

    def __add__(self, other: PassResult) -> PassResult:
        return PassResult(
            self.loss + other.loss, min(self.min_change, other.min_change), self.sums + other.sums
        )


def _run_pass(
    output_kind: OutputKind,
    W: FloatArray,
    V: FloatArray | None,
    n_sums: int,
    design: InMemoryDesign,
    targets: Targets,
) -> PassResult:
    """Run a pass on one shard, and return its `n_sums` arrays of sums in float64."""
    sums = np.empty((n_sums, *W.shape), W.dtype)
    loss, min_change = design.run_pass(PassRequest(output_kind, W, V, None, *sums), targets)
    return PassResult(loss, min_change, sums.astype(np.float64))
