"""The `Sample` of a Dask X, whose clusters and strata may have rows in several shards.

A shard sums the groups that it holds completely. For a group that it shares with other shards, it
sends its partial totals, and the client sums those groups in batches of bounded size.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from softlogit import limits
from softlogit.array_types import FloatArray, IndexArray
from softlogit.designs.dask_reduction import ShardCluster
from softlogit.designs.shard import LazyValue
from softlogit.designs.sums import Sums, add_optional
from softlogit.inference.sample import Groups, GroupSum, SampledRows, find_groups, get_rows
from softlogit.inference.sampling_design import SamplingDesign

# The maximum number of totals of shared groups that one round sends (16 MiB).
MAX_TOTALS_PER_ROUND = 2**21
# The maximum number of rounds for the shared groups of one sum.
MAX_ROUNDS_PER_SUM = 500
# The advice in the errors about too many clusters that span chunks.
SHUFFLE_HINT = (
    "Put the rows of each cluster in one chunk, as frame.shuffle(cluster_column) or "
    "frame.sort_values(cluster_column) does."
)


class ShardSampling(NamedTuple):
    """The design of the rows of one shard. Strata are numbered globally, and clusters locally."""

    sampling: SamplingDesign
    shared_clusters: IndexArray | None
    """For each row, its cluster's index among the shared clusters, or -1 if it is not shared."""


class ShardedSampling(NamedTuple):
    """The design of the rows of a Dask X."""

    summary: SamplingDesign
    shard_sampling: LazyValue[ShardSampling]
    shared_clusters: Groups
    """The clusters that have rows of positive weight in more than one shard."""


@dataclass(eq=False)
class ShardedSample[State]:
    """A `Sample` that creates its state from each shard, or part of a shard, in every round."""

    cluster: ShardCluster
    rows: LazyValue[SampledRows]
    design: ShardedSampling
    n_rows: int
    create_state: Callable[[SampledRows], Any] = get_rows

    @property
    def sampling(self) -> SamplingDesign:
        return self.design.summary

    def __deepcopy__(self, memo: dict[int, Any]) -> ShardedSample[State]:
        return self

    def with_state[NewState](
        self, create_state: Callable[[SampledRows], NewState]
    ) -> ShardedSample[NewState]:
        sample: Any = replace(self, create_state=create_state)
        result: ShardedSample[NewState] = sample
        return result

    def sum_over_rows[Sum](self, compute_term: Callable[[State], Sum]) -> Sum:
        create_state = self.create_state
        return self.cluster.sum_values(lambda rows: compute_term(create_state(rows)), self.rows)

    def sum_over_groups[Sum](self, group_sum: GroupSum[State, Sum]) -> Sum:
        shared_groups = self.design.shared_clusters
        if group_sum.kind == "stratum":
            n_strata = self.sampling.n_strata
            shared_groups = Groups(np.arange(n_strata), np.ones(n_strata))
        n_shared = len(shared_groups.weights)
        batch_size = max(1, MAX_TOTALS_PER_ROUND // group_sum.n_totals)
        if math.ceil(n_shared / batch_size) > MAX_ROUNDS_PER_SUM:
            subject, hint = "clusters may have rows in several chunks", SHUFFLE_HINT
            if group_sum.kind == "stratum":
                subject, hint = "strata are supported", "Merge similar strata."
            raise ValueError(
                f"On Dask data, at most {MAX_ROUNDS_PER_SUM * batch_size:,} {subject}, with "
                f"{group_sum.n_totals:,} totals for each; got {n_shared:,}. {hint}"
            )
        total: Any = None
        for start in range(0, max(n_shared, 1), batch_size):
            batch = slice(start, min(start + batch_size, n_shared))
            complete_sum, shared_totals = self.cluster.sum_values(
                partial(_sum_shard_groups, self.create_state, group_sum, batch),
                self.rows,
                self.design.shard_sampling,
            )
            total = add_optional(total, complete_sum)
            if shared_totals is not None:
                strata, weights = shared_groups
                groups = Groups(None if strata is None else strata[batch], weights[batch])
                total = add_optional(total, group_sum.sum_groups(shared_totals, groups))
        result: Sum = total
        return result


def _sum_shard_groups(
    create_state: Callable[[SampledRows], Any],
    group_sum: GroupSum[Any, Any],
    batch: slice,
    rows: SampledRows,
    shard_sampling: ShardSampling,
) -> Sums:
    """Return the sum of the complete groups, and the totals of the shared groups in `batch`.

    Either is None if it has no rows. The complete groups are included with the first batch only.
    """
    is_stratum = group_sum.kind == "stratum"
    shared_indices = rows.sampling.strata if is_stratum else shard_sampling.shared_clusters
    if shared_indices is None:
        shared_indices = np.full(rows.problem.design.n_rows, -1)

    def select_rows(is_selected: Any) -> SampledRows:
        return rows if is_selected.all() else rows.take_rows(np.flatnonzero(is_selected))

    complete_sum = None
    if batch.start == 0 and (is_complete := shared_indices < 0).any():
        for subset in _split_units(select_rows(is_complete), group_sum):
            term = group_sum.sum_complete_groups(create_state(subset), *find_groups(subset, "unit"))
            complete_sum = add_optional(complete_sum, term)
    totals: FloatArray | None = None
    if (is_in_batch := (batch.start <= shared_indices) & (shared_indices < batch.stop)).any():
        present_groups, codes = np.unique(shared_indices[is_in_batch], return_inverse=True)
        present_totals = group_sum.compute_totals(create_state(select_rows(is_in_batch)), codes)
        totals = np.zeros((batch.stop - batch.start, *present_totals.shape[1:]))
        totals[present_groups - batch.start] = present_totals
    return Sums([complete_sum, totals])


def _split_units(rows: SampledRows, group_sum: GroupSum[Any, Any]) -> Iterator[SampledRows]:
    """Yield `rows` in subsets of whole units, whose totals fit in one block of memory."""
    units = rows.sampling.get_units(rows.problem.design.n_rows)
    batch_size = max(1, limits.get_max_block_entries() // group_sum.n_totals)
    if group_sum.sum_directly is not None or units.max() < batch_size:
        yield rows
        return
    batch_indices = units // batch_size
    sorted_rows = np.argsort(batch_indices, kind="stable")
    yield from map(rows.take_rows, np.split(sorted_rows, np.bincount(batch_indices).cumsum()[:-1]))
