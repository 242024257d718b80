"""The folds of a sharded problem, whose row indices and targets stay on the workers."""

from functools import partial
from typing import Any

import numpy as np

from softlogit.array_types import Array, Mask
from softlogit.designs.shard import LazyValue
from softlogit.designs.sharded import RowSelection, ShardedRows
from softlogit.designs.targets import Targets
from softlogit.fitting.model_selection.folds import (
    Fold,
    find_missing_classes,
    find_skip_reason,
    keep_classes,
    scale_cell_weights,
)
from softlogit.fitting.model_selection.scheduler import SharedRoundScheduler
from softlogit.objective.sharded_problem import ShardedProblem


def make_sharded_folds(
    problem: ShardedProblem, scoring_targets: Any, n_folds: int, assignment: LazyValue[Array]
) -> list[Fold]:
    """Return the folds that `make_fold` or `make_count_fold` would, with `ShardedRows` as indices.

    `assignment` has the fold index of each row. For split counts, it has the held-out fraction of
    each count instead, with shape (n_rows, n_folds, n_classes).
    """
    cluster, targets = problem.design.cluster, problem.targets

    def make_fold(fold_index: int) -> Fold:
        select_rows = partial(_select_training_rows, fold_index)
        train: Any = ShardedRows(cluster, LazyValue(select_rows, targets.lazy_value, assignment))
        has_weight = targets.take_rows(train).unsmoothed_class_totals > 0
        select_rows = partial(_select_test_rows, fold_index, has_weight)
        test: Any = ShardedRows(cluster, LazyValue(select_rows, targets.lazy_value, assignment))
        test_targets = scoring_targets.take_rows(test)
        skip_reason = find_skip_reason(has_weight, len(test))
        if skip_reason is None:
            problem.design.take_rows(test)  # `test` caches the result, which costs a round.
        missing_classes = find_missing_classes(problem, has_weight)
        return Fold(train, test, test_targets, missing_classes, skip_reason)

    return SharedRoundScheduler(n_folds).map_tasks(make_fold, range(n_folds))


def _select_training_rows(
    fold_index: int, targets: Targets, assignment: Array
) -> RowSelection | None:
    if assignment.ndim == 1:
        return RowSelection.from_mask(assignment != fold_index)

    def reweight(targets: Targets) -> Targets:
        return scale_cell_weights(targets, 1 - assignment[:, fold_index])

    return RowSelection.from_mask(reweight(targets).get_row_weights(len(assignment)) > 0, reweight)


def _select_test_rows(
    fold_index: int, has_weight: Mask, targets: Targets, assignment: Array
) -> RowSelection | None:
    """Return the held-out rows, without the classes outside the mask `has_weight`."""

    def reweight(targets: Targets) -> Targets:
        if assignment.ndim > 1:
            targets = scale_cell_weights(targets, assignment[:, fold_index])
        return keep_classes(targets, has_weight)

    weights = reweight(targets).weights
    is_selected = assignment == fold_index if assignment.ndim == 1 else np.True_
    return RowSelection.from_mask(
        is_selected if weights is None else is_selected & (weights > 0), reweight
    )
