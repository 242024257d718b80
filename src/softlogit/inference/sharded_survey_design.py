"""Read the weights, clusters and strata of a Dask X, from the `row_data` of its shards."""

import math
from functools import partial, reduce
from typing import Any

import numpy as np

from softlogit.array_types import Array, IndexArray
from softlogit.designs.dask_reduction import ShardCluster
from softlogit.designs.shard import LazyValue, Shard, copy_shard_without_cache
from softlogit.designs.sums import Sums
from softlogit.designs.targets import Targets
from softlogit.inference.sample import Groups
from softlogit.inference.sampling_design import SampleTotals, SamplingDesign
from softlogit.inference.sharded_sample import SHUFFLE_HINT, ShardedSampling, ShardSampling
from softlogit.inference.survey_design import (
    CovarianceOptions,
    check_cluster_count,
    check_stratum_sizes,
    get_soft_labels,
    resolve_design_options,
)
from softlogit.inputs.data.labels import check_label_spellings, find_label_indices
from softlogit.inputs.data.weight_types import summarize_weights
from softlogit.inputs.distributed import group_table
from softlogit.inputs.distributed.group_table import GroupTable, hash_labels, read_group_labels
from softlogit.objective.sharded_problem import ShardedProblem


def read_sharded_sampling(
    problem: ShardedProblem, clusters: Any, strata: Any, covariance_options: CovarianceOptions
) -> ShardedSampling:
    """Return the design that `read_sampling_design` would.

    `clusters` and `strata` are the user's arguments, whose values the shards already hold.
    """
    cluster = problem.design.cluster
    weight_summary, total_weight, n_soft_shards = cluster.sum_values(
        _summarize_weights, LazyValue(copy_shard_without_cache), problem.targets.lazy_value
    )
    design = resolve_design_options(
        problem.targets,
        weight_summary,
        n_soft_shards > 0,
        clusters is not None,
        strata is not None,
        covariance_options,
    )
    is_survey = design.cov_type == "design"
    stratum_sizes: IndexArray
    stratum_labels, stratum_sizes, is_used = np.zeros(1, np.intp), np.zeros(1, np.intp), [True]
    if is_survey:
        stratum_labels, stratum_sizes, is_used = _count_stratum_rows(cluster, strata)
    stratum_codes = np.where(is_used, np.cumsum(is_used) - 1, -1)
    n_clusters, shared_table = None, None
    if clusters is not None:
        stratum_sizes, n_clusters, shared_table = _count_clusters(cluster, clusters, stratum_labels)
        check_cluster_count(n_clusters)
    if strata is not None:
        unit = "row" if clusters is None else "cluster"
        check_stratum_sizes(stratum_labels[is_used], stratum_sizes[is_used], unit)

    max_weight = 1.0 if weight_summary is None else weight_summary.max_weight
    summary = design._replace(
        stratum_sizes=stratum_sizes[is_used] if is_survey else None,
        totals=SampleTotals(n_clusters, total_weight, max_weight),
    )
    if is_survey or clusters is not None:
        store_codes = partial(_store_codes, stratum_labels, stratum_codes, is_survey)
        cluster.update_shards(store_codes, [shared_table] * len(cluster.shards))
    shared_keys = np.zeros(0, np.intp) if shared_table is None else shared_table.keys
    return ShardedSampling(
        summary,
        LazyValue(partial(_make_shard_sampling, summary), LazyValue(copy_shard_without_cache)),
        Groups(stratum_codes[shared_keys] if is_survey else None, np.ones(len(shared_keys))),
    )


def _summarize_weights(shard: Shard, targets: Targets) -> Sums:
    """Return the summary and total of the weights, or None and 0, and 1 if y has soft labels."""
    weights, proportions = shard.row_data["sample_weight"], get_soft_labels(targets)
    if weights is None:
        return Sums([None, 0.0, int(proportions is not None)])
    weights = shard.take_positive_weight_rows(weights)
    summary = summarize_weights(weights, proportions)
    return Sums([summary, float(weights.sum()), int(proportions is not None)])


def _get_weight_flags(shard: Shard) -> IndexArray:
    """Return 1 for each row of the block that has a positive weight, and 0 for the others."""
    flags = np.zeros(len(shard.row_data["y"]), np.intp)
    flags[slice(None) if shard.row_indices is None else shard.row_indices] = 1
    return flags


def _get_stratum_labels(shard: Shard) -> Array:
    """Return the stratum of each row of the block. Without strata, all rows have the label 0."""
    labels: Array = shard.row_data.get("strata", np.zeros(len(shard.row_data["y"]), np.intp))
    return labels


def _find_strata(stratum_labels: Array, shard: Shard) -> IndexArray:
    """Return the index in `stratum_labels` of the stratum of each row of the block."""
    labels, indices = read_group_labels(_get_stratum_labels(shard), "strata")
    return find_label_indices(stratum_labels, labels)[indices]


def _count_stratum_rows(cluster: ShardCluster, strata: Any) -> tuple[Array, IndexArray, Any]:
    """Return the labels of the strata, their row counts, and a mask of those that have weight."""

    def tabulate_shard(shard: Shard) -> GroupTable:
        labels, indices = read_group_labels(_get_stratum_labels(shard), "strata")
        return GroupTable.from_rows(labels[indices], _get_weight_flags(shard)).limit_size()

    table = cluster.sum_values(tabulate_shard, LazyValue(copy_shard_without_cache))
    if table.is_truncated:
        raise ValueError(
            f"On Dask data, strata must have at most {group_table.MAX_TABLE_ENTRIES // 2:,} "
            "labels; got more. Merge similar strata."
        )
    labels, indices = read_group_labels(table.groups)
    check_label_spellings(strata, labels, name="strata")
    sizes = np.bincount(indices, table.counts).astype(np.intp)
    return labels, sizes, np.bincount(indices, table.keys) > 0


def _tabulate_clusters(stratum_labels: Array, shard: Shard) -> GroupTable:
    """Return the (cluster, stratum) pairs of `shard`, with a count of 1 if they have weight."""
    labels, indices = read_group_labels(shard.row_data["clusters"], "clusters")
    table = GroupTable.from_rows(
        labels[indices], _find_strata(stratum_labels, shard), _get_weight_flags(shard)
    )
    return GroupTable(table.groups, table.keys, table.counts.clip(max=1))


def _count_clusters(
    cluster: ShardCluster, clusters: Any, stratum_labels: Array
) -> tuple[IndexArray, int, GroupTable]:
    """Return the cluster count of each stratum, the count with weight, and the shared clusters.

    If the labels are too many for one round, each round sends those in one bucket of their hash.
    """
    shard_table = LazyValue(
        partial(_tabulate_clusters, stratum_labels), LazyValue(copy_shard_without_cache)
    )
    table, n_entries = cluster.sum_values(
        lambda table: Sums([table.limit_size(), len(table.keys)]), shard_table
    )
    tables: Any = [table]
    if table.is_truncated:
        n_buckets = math.ceil(1.5 * n_entries / group_table.MAX_TABLE_ENTRIES)
        buckets = LazyValue(lambda table: hash_labels(table.groups, n_buckets), shard_table)
        tables = (
            cluster.sum_values(partial(_select_bucket, bucket), shard_table, buckets)
            for bucket in range(n_buckets)
        )
    stratum_sizes = np.zeros(len(stratum_labels), np.intp)
    n_clusters, shared_tables = 0, [table.take_entries(table.keys[:0])]
    for table in filter(None, tables):
        shared_tables.append(table.take_entries(table.counts > 1))
        n_shared = sum(len(shared_table.keys) for shared_table in shared_tables)
        if table.is_truncated or n_shared > group_table.MAX_TABLE_ENTRIES:
            raise ValueError(
                f"On Dask data, at most {group_table.MAX_TABLE_ENTRIES:,} clusters may have rows "
                f"in several chunks; got more. {SHUFFLE_HINT}"
            )
        check_label_spellings(clusters, np.unique(table.groups), name="clusters")
        stratum_sizes += np.bincount(table.keys, minlength=len(stratum_labels))
        n_clusters += int(np.count_nonzero(table.counts))
    nonempty_tables = [table for table in shared_tables if len(table.keys)]
    return (
        stratum_sizes,
        n_clusters,
        reduce(GroupTable.__add__, nonempty_tables or shared_tables[:1]),
    )


def _select_bucket(bucket: int, table: GroupTable, buckets: IndexArray) -> GroupTable | None:
    entries = np.flatnonzero(buckets == bucket)
    return table.take_entries(entries) if entries.size else None


def _store_codes(
    stratum_labels: Array,
    stratum_codes: IndexArray,
    is_survey: bool,
    shard: Shard,
    shared_table: GroupTable | None,
) -> Shard:
    """Return `shard` with the codes of `ShardSampling` in `row_data`, for the rows with weight."""
    strata = _find_strata(stratum_labels, shard)
    if is_survey:
        shard = shard.with_row_data(
            "stratum_codes", stratum_codes[shard.take_positive_weight_rows(strata)]
        )
    if shared_table is None:
        return shard
    labels, indices = read_group_labels(shard.row_data["clusters"], "clusters")
    pairs, codes = np.unique(
        shard.take_positive_weight_rows(indices * len(stratum_labels) + strata), return_inverse=True
    )
    label_indices, pair_strata = np.divmod(pairs, len(stratum_labels))
    shared_pairs = zip(shared_table.groups.tolist(), shared_table.keys.tolist(), strict=True)
    index_by_pair = {pair: index for index, pair in enumerate(shared_pairs)}
    shard_pairs = zip(labels[label_indices].tolist(), pair_strata.tolist(), strict=True)
    shared_indices = np.array([index_by_pair.get(pair, -1) for pair in shard_pairs], np.intp)
    shard = shard.with_row_data("cluster_codes", codes)
    return shard.with_row_data("shared_clusters", shared_indices[codes])


def _make_shard_sampling(summary: SamplingDesign, shard: Shard) -> ShardSampling:
    row_data = shard.row_data
    weights = row_data["sample_weight"]
    sampling = summary._replace(
        weights=None if weights is None else shard.take_positive_weight_rows(weights),
        clusters=row_data.get("cluster_codes"),
        strata=row_data.get("stratum_codes"),
    )
    return ShardSampling(sampling, row_data.get("shared_clusters"))
