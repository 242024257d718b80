"""A `Problem` whose rows are in shards on a cluster. A worker sees each shard as a `Problem`."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from softlogit import limits
from softlogit.array_types import IndexArray
from softlogit.designs.protocol import InMemoryDesign
from softlogit.designs.shard import LazyValue
from softlogit.designs.sharded import ShardedDesign, ShardedTargets
from softlogit.designs.targets import Targets
from softlogit.objective.problem import PassCounter, Problem


@dataclass(eq=False)
class ShardedProblem(Problem):
    """A problem that supports only sums over rows and row samples. No row has weight 0."""

    design: ShardedDesign  # type: ignore[assignment]  # It is not an InMemoryDesign.
    targets: ShardedTargets
    in_memory = False

    def sum_over_shards[Sum](
        self, compute_term: Callable[..., Sum], *states: LazyValue[Any]
    ) -> Sum:
        """Return the sum of `compute_term(shard_problem, *states)` over the shards, in one round.

        Each of `states` comes from `create_shard_state`. The terms are added with `+` in a fixed
        order, so lists are concatenated in shard order.
        """
        make_shard_problem = self._get_shard_problem_factory()
        self.pass_counter.n_passes += 1
        return self.design.sum_over_shards(
            self.targets,
            lambda design, targets, *values: compute_term(
                make_shard_problem(design, targets), *values
            ),
            *states,
        )

    def create_shard_state[State](
        self, create_state: Callable[..., State], *states: LazyValue[Any]
    ) -> LazyValue[State]:
        """Return a handle to `create_state(shard_problem, *states)` on each shard. No round is run.

        The state is a cache, which lasts while the handle is referenced. A term may modify it, but
        must give the same result from a new state, because a shard that is spilled or recomputed
        calls `create_state` again.
        """
        make_shard_problem = self._get_shard_problem_factory()
        return LazyValue(
            lambda design, targets, *values: create_state(
                make_shard_problem(design, targets), *values
            ),
            self.design.lazy_value,
            self.targets.lazy_value,
            *states,
        )

    def _get_shard_problem_factory(self) -> Callable[[InMemoryDesign, Targets], Problem]:
        # The result is sent to the workers, so it must not capture `self`.
        return partial(
            Problem, n_outputs=self.n_outputs, penalty=self.penalty, intercept=self.intercept
        )

    def sum_over_blocks[Sum](
        self, compute_term: Callable[[Problem], Sum], values_per_row: int = 0
    ) -> Sum:
        total: Sum = self.sum_over_shards(
            lambda shard: shard.sum_over_blocks(compute_term, values_per_row)
        )
        return total

    def iter_row_blocks(self, values_per_row: int = 0) -> Iterator[tuple[slice, Problem]]:
        raise TypeError("iter_row_blocks requires X in memory; got a Dask X. Use sum_over_blocks.")

    def take_rows(self, rows: Any) -> ShardedProblem:
        """Return the problem on the `ShardedRows` `rows`, with a new pass counter."""
        design, targets = self.design.take_rows(rows), self.targets.take_rows(rows)
        return replace(self, design=design, targets=targets, pass_counter=PassCounter())

    def drop_zero_weight_rows(self) -> ShardedProblem:
        return self

    def take_columns(self, features: IndexArray, compact: bool = False) -> Problem:
        design = self.design.take_columns(features, compact)
        penalty = self._take_penalty(features)
        pass_counter = self.pass_counter if compact else PassCounter()
        return replace(self, design=design, penalty=penalty, pass_counter=pass_counter)

    def subsample_rows(self, min_stride: int) -> tuple[Problem, int]:
        """Return a systematic sample and its stride. The fits of a path fetch it only once."""
        design = self.design
        max_entries = design.sample_size_fraction * limits.MAX_SUBSAMPLE_COPY_ENTRIES
        stride = max(min_stride, math.ceil(self.costs.design_size.n_entries / max_entries))
        key = design.lazy_value.cache_key, self.targets.lazy_value.cache_key, stride
        if (rows := design.last_sample.get(key)) is None:
            design.last_sample.clear()
            sample = self.with_row_data(
                self.sum_over_shards(
                    lambda shard: [shard.take_rows(slice(None, None, stride)).to_row_data()]
                )
            )
            rows = design.last_sample[key] = sample.design, sample.targets
        return self._get_shard_problem_factory()(*rows), stride
