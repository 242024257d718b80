"""Reduce over shards of rows that stay on the Dask workers that hold them.

The terms are the leaves of a binary tree, in shard order, and only sibling nodes are added. The
total is therefore bitwise identical for every assignment of shards to workers and tasks.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial, reduce
from itertools import batched
from typing import Any

import numpy as np
lazy import dask
lazy import distributed
lazy from dask.callbacks import Callback

from softlogit.designs.dask_worker import (
    get_current_worker,
    is_low_on_memory,
    release_worker_thread,
    stop_if_cancelled,
)
from softlogit.designs.shard import LazyValue, Shard, get_live_keys
from softlogit.designs.shared_rounds import POLL_INTERVAL_SECONDS, TermFunction, current_barrier
from softlogit.designs.sums import add_optional
from softlogit.kernels.runtime.blas_threads import single_threaded_blas
from softlogit.kernels.runtime.parallel import raise_if_interrupted

# The maximum number of partial results that one task merges.
FAN_IN = 8
# The size above which partial sums are merged on a worker, at the cost of one more task.
MAX_GATHERED_BYTES = 2**23
# One task reads all of a worker's shards if they take at most this fraction of its memory limit.
MAX_SINGLE_TASK_MEMORY_FRACTION = 0.4
# Otherwise each task reads at most this fraction, or one shard, so that Dask can spill the others.
MAX_BATCH_MEMORY_FRACTION = 0.05

# The sum of each subtree, by the index of its root. Node n has the children 2 n and 2 n + 1.
type SubtreeSums = dict[int, Any]


class ShardCluster:
    """A list of shards, which a distributed client keeps on its workers, in memory or spilled.

    With any other scheduler, every reduction recomputes the shards.

    Parameters
    ----------
    shards : list of Delayed
        The tasks that create the shards.
    n_threads : int or None
        The thread count for each worker. None uses the worker's own thread count.
    has_stable_row_order : bool
        Whether a recomputed shard has its rows in the same order.
    """

    def __init__(
        self, shards: list[Any], n_threads: int | None, has_stable_row_order: bool = True
    ) -> None:
        self.client = get_current_client()
        self.n_threads = n_threads
        self.has_stable_row_order = has_stable_row_order
        self.shards = shards
        self.n_workers = 1
        self.n_rounds = 0
        if self.client is not None:
            self.shards = self.client.compute(shards, optimize_graph=False)
            self.n_workers = max(1, len(self.client.nthreads()))

    def update_shards(
        self, update: Callable[[Shard, Any], Shard], arguments: Sequence[Any]
    ) -> None:
        """Replace each shard by `update(shard, argument)`, with its own entry of `arguments`.

        Unlike the closure of a `LazyValue`, the arguments are sent once, and not in every round.
        """
        # Dask would search a bare argument for keys and collections.
        tasks = [partial(_apply_update, update, argument) for argument in arguments]
        if self.client is None:
            self.shards = [
                dask.delayed(task, pure=False)(shard)
                for task, shard in zip(tasks, self.shards, strict=True)
            ]
        else:
            self.shards = [
                self.client.submit(task, shard, pure=False)
                for task, shard in zip(tasks, self.shards, strict=True)
            ]

    def sum_values[Sum](
        self, compute_term: Callable[..., Sum], *lazy_values: LazyValue[Any]
    ) -> Sum:
        """Return the sum over the shards of `compute_term` applied to the values of `lazy_values`.

        A shard on which one of the values is None is skipped.
        """
        compute_shard_term = partial(_apply_to_values, compute_term, lazy_values)
        total: Sum
        if (barrier := current_barrier.get()) is None:
            total = self.sum_terms(compute_shard_term)
        else:
            total = barrier.sum_terms(self.sum_terms, compute_shard_term)
        return total

    def sum_terms(self, compute_term: TermFunction) -> Any:
        """Run one round, and return the sum of `compute_term(shard, n_threads)`.

        Terms that are None are skipped, and the result is None if all of them are.
        """
        self.n_rounds += 1
        first_leaf_index = 1 << (len(self.shards) - 1).bit_length()
        shard_by_leaf = dict(enumerate(self.shards, first_leaf_index))
        if self.client is None:
            partial_sums = _compute_locally(compute_term, shard_by_leaf)
        else:
            futures: list[Any] = []
            with release_worker_thread(), release_on_error(futures):
                _wait_for_futures(self.shards)
                last_futures = self._submit_tasks(compute_term, shard_by_leaf, futures)
                _wait_for_futures(last_futures)
                if self._should_merge_on_worker(last_futures):
                    futures.append(self.client.submit(_merge_sums, *last_futures, pure=False))
                    last_futures = futures[-1:]
                    _wait_for_futures(last_futures)
                partial_sums = self.client.gather(last_futures)
        sums = _merge_sums(*partial_sums)
        # The remaining nodes have no sibling, because the leaves do not fill the tree.
        return reduce(add_optional, (sums[node] for node in sorted(sums)))

    def _should_merge_on_worker(self, futures: list[Any]) -> bool:
        """Return whether the partial sums of `futures` are too large to send to the client.

        If the shards of different workers alternate, there is one partial sum for each shard.
        """
        if len(futures) == 1:
            return False
        sizes = self.client.nbytes([future.key for future in futures], summary=False)
        return bool(sum(sizes.values()) > MAX_GATHERED_BYTES)

    def _submit_tasks(
        self, compute_term: TermFunction, shard_by_leaf: dict[int, Any], futures: list[Any]
    ) -> list[Any]:
        """Submit a chain of tasks for each worker, and return at most `FAN_IN` merged sums.

        Every future is appended to `futures`. A chain runs one task at a time, because each task
        uses all of the worker's threads.
        """

        def submit_task(*arguments: Any, **options: Any) -> Any:
            futures.append(self.client.submit(*arguments, pure=False, **options))
            return futures[-1]

        # The locations are not cached, because Dask recomputes a lost worker's shards elsewhere.
        workers_by_key = self.client.who_has(self.shards)
        leaves_by_worker: dict[str | None, list[int]] = {}
        for leaf, shard in shard_by_leaf.items():
            worker = min(workers_by_key.get(shard.key, ()), default=None)
            leaves_by_worker.setdefault(worker, []).append(leaf)
        sum_batch = partial(_sum_on_worker, compute_term, self.n_threads, get_live_keys())
        worker_sums = []
        for worker, leaves in leaves_by_worker.items():
            partial_sums: Any = None
            for batch in self._split_into_batches(leaves, min(shard_by_leaf)):
                partial_sums = submit_task(
                    sum_batch,
                    partial_sums,
                    batch,
                    *(shard_by_leaf[leaf] for leaf in batch),
                    workers=worker,
                    allow_other_workers=worker is not None,
                )
            worker_sums.append(partial_sums)
        return _build_merge_tree(worker_sums, partial(submit_task, _merge_sums))

    def _split_into_batches(self, leaves: list[int], first_leaf_index: int) -> list[list[int]]:
        """Return the `leaves` of one worker in batches whose shards fit in its memory together."""
        fractions = {leaf: self._memory_fractions[leaf - first_leaf_index] for leaf in leaves}
        if sum(fractions.values()) <= MAX_SINGLE_TASK_MEMORY_FRACTION:
            return [leaves]
        batches: list[list[int]] = []
        batch_fraction = math.inf
        # Alternating the direction starts each round on the shards that Dask has not spilled.
        for leaf in leaves if self.n_rounds % 2 else reversed(leaves):
            batch_fraction += fractions[leaf]
            if batch_fraction > MAX_BATCH_MEMORY_FRACTION:
                batches.append([])
                batch_fraction = fractions[leaf]
            batches[-1].append(leaf)
        return batches

    @cached_property
    def _memory_fractions(self) -> list[float]:
        """The size of each shard, as a fraction of the smallest memory limit of a worker."""
        workers = self.client.scheduler_info(n_workers=-1)["workers"].values()
        memory_limit = min(
            (worker["memory_limit"] for worker in workers if worker["memory_limit"]),
            default=math.inf,
        )
        sizes = self.client.nbytes([shard.key for shard in self.shards], summary=False)
        return [sizes[shard.key] / memory_limit for shard in self.shards]


def get_current_client() -> Any:
    """Return the distributed client that Dask would compute with, or None if there is none."""
    client = getattr(dask.base.get_scheduler(), "__self__", None)
    return client if isinstance(client, distributed.Client) else None


@contextmanager
def release_on_error(futures: list[Any]) -> Iterator[None]:
    """Return a context that releases `futures` if it ends with an exception, such as Ctrl-C.

    A stored traceback would otherwise keep their tasks scheduled. Cancelling them instead would
    also discard the data that the caller has persisted under the same keys.
    """
    try:
        yield
    except BaseException:
        for future in futures:
            future.release()
        raise


def _wait_for_futures(futures: list[Any]) -> None:
    """Wait until `futures` are done, or until this thread is interrupted or cancelled."""
    while pending_futures := [future for future in futures if not future.done()]:
        raise_if_interrupted()
        try:
            distributed.wait(pending_futures, POLL_INTERVAL_SECONDS)
        except TimeoutError as error:
            # The traceback is in a reference cycle, which would keep every caller's frame alive.
            error.__traceback__ = None


def _compute_locally(compute_term: TermFunction, shard_by_leaf: dict[int, Any]) -> Any:
    """Return at most `FAN_IN` merged sums, with one single-threaded task for each shard."""
    sum_shard = dask.delayed(partial(_sum_shard, compute_term), pure=False)
    tasks = [sum_shard(leaf, shard) for leaf, shard in shard_by_leaf.items()]
    # A local scheduler calls this hook in the calling thread, before each task.
    cancellation_hook = None, None, lambda *_: raise_if_interrupted(), None, None
    return dask.compute(
        *_build_merge_tree(tasks, dask.delayed(_merge_sums)),
        callbacks=[*Callback.active, cancellation_hook],
    )


def _build_merge_tree(tasks: list[Any], merge: Callable[..., Any]) -> list[Any]:
    """Apply `merge` to batches of `tasks` until at most `FAN_IN` tasks remain, and return those."""
    while len(tasks) > FAN_IN:
        tasks = [merge(*batch) for batch in batched(tasks, FAN_IN, strict=False)]
    return tasks


def _apply_update(update: Callable[[Shard, Any], Shard], argument: Any, shard: Shard) -> Shard:
    return update(shard, argument)


def _apply_to_values(
    compute_term: Callable[..., Any],
    lazy_values: tuple[LazyValue[Any], ...],
    shard: Shard,
    n_threads: int,
) -> Any:
    """Return `compute_term` of the values of `lazy_values` on `shard`, or None if one is None."""
    values = [shard.get_value(lazy_value, n_threads) for lazy_value in lazy_values]
    return None if any(value is None for value in values) else compute_term(*values)


def _sum_shard(compute_term: TermFunction, leaf: int, shard: Shard) -> SubtreeSums:
    with single_threaded_blas():
        return {leaf: compute_term(shard, 1)}


def _sum_on_worker(
    compute_term: TermFunction,
    n_threads: int | None,
    live_keys: frozenset[int],
    previous_sums: SubtreeSums | None,
    leaves: list[int],
    *shards: Shard,
) -> SubtreeSums:
    """Add the term of each of `shards`, whose node indices are `leaves`, to `previous_sums`."""
    worker = get_current_worker()

    def iterate_nodes() -> Iterator[tuple[int, Any]]:
        yield from (previous_sums or {}).items()
        for leaf, shard in zip(leaves, shards, strict=True):
            raise_if_interrupted()
            shard.release_values(live_keys)
            yield leaf, compute_term(shard, n_threads or worker.state.nthreads)
            if is_low_on_memory(worker):
                shard.release_values(frozenset())

    with stop_if_cancelled(worker), single_threaded_blas():
        return _add_siblings(iterate_nodes())


def _merge_sums(*partial_sums: SubtreeSums) -> SubtreeSums:
    """Merge the results of several tasks, adding the nodes that are siblings."""
    with np.errstate(all="ignore"):
        return _add_siblings(item for sums in partial_sums for item in sums.items())


def _add_siblings(nodes: Iterable[tuple[int, Any]]) -> SubtreeSums:
    """Replace each pair of siblings among the (index, value) `nodes` by its parent, recursively."""
    sums: SubtreeSums = {}
    for node, value in nodes:
        while (sibling := node ^ 1) in sums:
            sibling_value = sums.pop(sibling)
            left, right = (sibling_value, value) if sibling < node else (value, sibling_value)
            value = add_optional(left, right)
            node //= 2
        sums[node] = value
    return sums
