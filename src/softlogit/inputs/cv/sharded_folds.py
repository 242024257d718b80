"""Build the folds of a Dask X. Each shard assigns its own rows, and the client sees only counts."""

from functools import partial
from typing import Any
from uuid import uuid4

import numpy as np

from softlogit.analysis.existence.row_space import get_fixed_normals
from softlogit.array_types import Array, FloatArray, IndexArray
from softlogit.designs.dask_reduction import ShardCluster
from softlogit.designs.shard import LazyValue, Shard, copy_shard_without_cache
from softlogit.designs.sparse import create_design
from softlogit.designs.targets import Targets
from softlogit.fitting.model_selection.folds import Fold
from softlogit.fitting.model_selection.sharded_folds import make_sharded_folds
from softlogit.inputs.cv.stratified_folds import (
    assign_groups,
    check_fold_count,
    count_fold_rows,
    list_class_rows,
    split_counts,
    spread_class_rows,
)
from softlogit.inputs.data.labels import find_label_indices
from softlogit.inputs.distributed.group_table import GroupTable, hash_labels, read_group_labels
from softlogit.objective.problem import compute_logits
from softlogit.objective.sharded_problem import ShardedProblem


def read_sharded_folds(
    problem: ShardedProblem,
    scoring_targets: Targets,
    n_folds: int,
    has_groups: bool,
    random_state: np.random.RandomState | None,
) -> list[Fold]:
    """Return the folds of `problem`, whose shards must have the `row_data` of `read_shards`."""
    cluster = problem.design.cluster
    splits_counts = problem.targets.are_counts and not has_groups
    # After a shuffle, each shard sorts its rows by value, so the assignment must be random.
    should_sort = not (cluster.has_stable_row_order or has_groups)
    if should_sort:
        random_state = random_state or np.random.RandomState(0)
    if has_groups:
        assignments = _plan_group_folds(cluster, n_folds, random_state)
    elif splits_counts:
        seeds = _draw_seeds(random_state or np.random.RandomState(0), len(cluster.shards))
        assignments = [partial(_split_shard_counts, n_folds, seed) for seed in seeds]
    else:
        assignments = _plan_stratified_folds(cluster, n_folds, random_state)
    name = f"folds-{uuid4().hex}"
    cluster.update_shards(partial(_store_assignment, name, should_sort), assignments)
    assignment = LazyValue(
        lambda shard: shard.take_positive_weight_rows(shard.row_data[name]),
        LazyValue(copy_shard_without_cache),
    )
    return make_sharded_folds(problem, scoring_targets, n_folds, assignment)


def _draw_seeds(random_state: np.random.RandomState, count: int) -> list[int]:
    return list(random_state.randint(2**31, size=count).tolist())


def _store_assignment(name: str, should_sort: bool, shard: Shard, assign_rows: Any) -> Shard:
    """Return `shard` with the result of `assign_rows(row_data)` stored under `name`."""
    if not should_sort:
        return shard.with_row_data(name, assign_rows(shard.row_data))
    order = _sort_rows_by_value(shard)
    return shard.with_row_data(
        name, assign_rows({"y": shard.row_data["y"][order]})[np.argsort(order)]
    )


def _sort_rows_by_value(shard: Shard) -> IndexArray:
    """Return an order of the rows of `shard` that does not depend on their current order."""
    y, weights = shard.row_data["y"], shard.row_data["sample_weight"]
    keys = [*y.reshape(len(y), -1).T, *([] if weights is None else [weights])]
    if shard.targets.offset is not None:
        offset = np.zeros((len(y), shard.targets.offset.shape[1]))
        offset[slice(None) if shard.row_indices is None else shard.row_indices] = (
            shard.targets.offset
        )
        keys += list(offset.T)
    if shard.X.shape[0]:
        direction = get_fixed_normals(shard.X.shape[1] + 1)[:, None]
        keys.append(compute_logits(create_design(shard.X, 1), direction)[:, 0])
    order: IndexArray = np.lexsort(keys)
    return order


def _get_stratification_labels(row_data: dict[str, Any]) -> IndexArray:
    """Return the most probable class of each row."""
    labels: IndexArray = row_data["y"] if row_data["y"].ndim == 1 else row_data["y"].argmax(axis=1)
    return labels


def _plan_stratified_folds(
    cluster: ShardCluster, n_folds: int, random_state: np.random.RandomState | None
) -> list[Any]:
    """Return a function for each shard that computes the fold index of each of its rows.

    Without `random_state`, the folds are those of `split_rows` on the concatenated shards. With it,
    the rows of each class are divided evenly among the folds within each shard.
    """
    class_sizes_by_shard = cluster.sum_values(
        _count_class_rows, LazyValue(copy_shard_without_cache)
    )
    if not cluster.has_stable_row_order:  # The order of first appearance is then arbitrary.
        class_sizes_by_shard = [dict(sorted(sizes.items())) for sizes in class_sizes_by_shard]
    class_totals: dict[int, int] = {}
    for class_sizes in class_sizes_by_shard:
        for label, size in class_sizes.items():
            class_totals[label] = class_totals.get(label, 0) + size
    check_fold_count(n_folds, sum(class_totals.values()), "rows")
    class_starts = dict(zip(class_totals, np.cumsum([0, *class_totals.values()]), strict=False))
    n_assigned = dict.fromkeys(class_totals, 0)
    seeds = None if random_state is None else _draw_seeds(random_state, len(class_sizes_by_shard))

    assignments = []
    for index, class_sizes in enumerate(class_sizes_by_shard):
        fold_sizes: list[IndexArray] = []
        for label, size in class_sizes.items():
            start = n_assigned[label]
            n_assigned[label] += size
            if seeds is None:
                ends = np.cumsum(count_fold_rows(n_folds, class_starts[label], class_totals[label]))
                fold_sizes.append(np.diff(ends.clip(start, start + size), prepend=start))
            else:
                fold_sizes.append(count_fold_rows(n_folds, class_starts[label] + start, size))
        seed = None if seeds is None else seeds[index]
        labels = list(class_sizes)
        assignments.append(partial(_assign_rows, dict(zip(labels, fold_sizes, strict=True)), seed))
    return assignments


def _count_class_rows(shard: Shard) -> list[dict[int, int]]:
    """Return a list with one dict of the row count of each class, in order of first appearance."""
    labels = _get_stratification_labels(shard.row_data)
    return [{int(labels[rows[0]]): len(rows) for rows in list_class_rows(labels)}]


def _assign_rows(
    fold_sizes_by_class: dict[int, IndexArray], seed: int | None, row_data: dict[str, Any]
) -> Array:
    labels = _get_stratification_labels(row_data)
    rows_by_class = list_class_rows(labels)
    fold_sizes = [fold_sizes_by_class[int(labels[rows[0]])] for rows in rows_by_class]
    random_state = None if seed is None else np.random.RandomState(seed)
    return spread_class_rows(rows_by_class, fold_sizes, random_state).astype(np.int32)


def _split_shard_counts(n_folds: int, seed: int, row_data: dict[str, Any]) -> FloatArray:
    """Return the held-out fraction of each count, with shape (n_rows, n_folds, n_classes)."""
    random_state = np.random.RandomState(seed)
    fractions = np.stack(list(split_counts(n_folds, row_data["y"], random_state)), axis=1)
    # The remainder of a class would otherwise go to the same folds in every shard.
    return fractions[:, random_state.permutation(n_folds)]


def _tabulate_groups(shard: Shard) -> GroupTable:
    labels = _get_stratification_labels(shard.row_data)
    return GroupTable.from_rows(shard.row_data["groups"], labels).limit_size()


def _plan_group_folds(
    cluster: ShardCluster, n_folds: int, random_state: np.random.RandomState | None
) -> list[Any]:
    """Return a function for each shard that maps its rows to folds, keeping each group whole.

    If the groups are too many to send to the client, a hash of each label selects its fold.
    """
    table = cluster.sum_values(_tabulate_groups, LazyValue(copy_shard_without_cache))
    if table.is_truncated:
        seed = 0 if random_state is None else _draw_seeds(random_state, 1)[0]
        return [partial(_assign_groups_by_hash, n_folds, seed)] * len(cluster.shards)
    groups, group_indices = read_group_labels(table.groups)
    group_folds = assign_groups(n_folds, table.keys, group_indices, random_state, table.counts)
    return [partial(_look_up_group_folds, groups, group_folds.astype(np.int32))] * len(
        cluster.shards
    )


def _look_up_group_folds(groups: Array, group_folds: Array, row_data: dict[str, Any]) -> Array:
    shard_groups, group_indices = read_group_labels(row_data["groups"])
    return np.asarray(group_folds[find_label_indices(groups, shard_groups)][group_indices])


def _assign_groups_by_hash(n_folds: int, seed: int, row_data: dict[str, Any]) -> Array:
    groups, group_indices = read_group_labels(row_data["groups"])
    return hash_labels(groups, n_folds, seed).astype(np.int32)[group_indices]
