"""Interpret the weights of a fit as observations, for an information criterion."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from softlogit.array_types import FloatArray
from softlogit.designs.shard import LazyValue, Shard, copy_shard_without_cache
from softlogit.designs.sums import Sums
from softlogit.designs.targets import Targets
from softlogit.fitting.best_subset.criteria import Observations
from softlogit.inputs.data.targets import read_target_matrix, read_targets, read_weights
from softlogit.inputs.data.weight_types import classify_weights, summarize_weights
from softlogit.objective.problem import Problem
from softlogit.objective.sharded_problem import ShardedProblem
from softlogit.records import replace_fields


def read_observations(
    model: Any, problem: Problem, y: Any, sample_weight: Any
) -> tuple[Problem, Observations]:
    """Return the problem to fit, and the observations that its rows represent.

    `model` supplies `weight_type`, `class_weight` and `targets`. Sampling weights are rescaled to
    a mean of 1, so that their scale affects neither the criterion nor the strength of the ridge.
    The shards of a Dask X must have `row_data`.
    """
    targets = problem.targets
    if model.class_weight is None and sample_weight is None:
        return problem, Observations(targets.total_weight)
    if isinstance(problem, ShardedProblem):
        summary = problem.design.cluster.sum_values(
            _summarize_shard, LazyValue(copy_shard_without_cache)
        )
    else:
        n_rows = problem.design.n_rows
        if model.class_weight is not None:
            _, targets = read_targets(y, n_rows, sample_weight, model.targets)
        weights = read_weights(sample_weight, n_rows)
        summary = _summarize_rows(targets, weights)
    class_totals, weight_summary, n_observations = summary
    total_weight = float(sum(class_totals.tolist()))
    class_weights = None
    if model.class_weight is not None:
        class_weights = problem.targets.unsmoothed_class_totals / np.where(
            class_totals > 0, class_totals, 1
        )
    if weight_summary is None or classify_weights(model.weight_type, weight_summary) != "sampling":
        return problem, Observations(total_weight, class_weights=class_weights)

    mean_weight = total_weight / n_observations
    divide_weights = partial(_divide_weights, mean_weight)
    row_weights: FloatArray | LazyValue[FloatArray]
    if isinstance(problem, ShardedProblem):
        lazy_value = LazyValue(divide_weights, problem.targets.lazy_value)
        targets = problem.targets.with_lazy_value(problem.design.cluster, lazy_value)
        row_weights = LazyValue(partial(_get_sampling_weights, mean_weight))
    else:
        assert weights is not None
        targets, row_weights = divide_weights(problem.targets), weights / mean_weight
    observations = Observations(n_observations, row_weights, class_weights)
    return replace_fields(problem, targets=targets), observations


def _summarize_rows(targets: Targets, weights: FloatArray | None) -> Sums:
    """Return the class totals, the `WeightSummary` and the number of sampled observations.

    `targets` has no class weights. The last two values are None if `weights` is None.
    """
    if weights is None:
        return Sums([targets.unsmoothed_class_totals, None, None])
    is_used = weights > 0
    proportions = None
    if targets.probabilities is not None and not targets.are_counts:
        # One-hot rows are labels, whose weights cannot be identified as numbers of trials.
        has_soft_labels = (targets.probabilities[is_used].max(axis=1) < 1).any()
        proportions = targets.probabilities[is_used] if has_soft_labels else None
    # The quotient is the sum of a row's counts, or 1 if y does not hold counts.
    row_totals = targets.get_row_weights(len(weights))[is_used] / weights[is_used]
    weight_summary = summarize_weights(weights[is_used], proportions)
    return Sums([targets.unsmoothed_class_totals, weight_summary, float(row_totals.sum())])


def _summarize_shard(shard: Shard) -> Sums:
    y, weights = shard.row_data["y"], shard.row_data["sample_weight"]
    if shard.targets.labels is not None:
        return _summarize_rows(Targets(shard.targets.n_classes, y, weights=weights), weights)
    kind = "counts" if shard.targets.are_counts else "probabilities"
    return _summarize_rows(read_target_matrix(y, weights, kind), weights)


def _divide_weights(divisor: float, targets: Targets) -> Targets:
    assert targets.weights is not None
    return replace(targets, weights=targets.weights / divisor)


def _get_sampling_weights(mean_weight: float, shard: Shard, n_threads: int) -> FloatArray:
    return shard.take_positive_weight_rows(shard.row_data["sample_weight"]) / mean_weight
