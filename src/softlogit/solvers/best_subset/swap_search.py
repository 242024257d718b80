"""A local search that swaps selected groups for unselected ones while the objective decreases."""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dposv

from softlogit.array_types import Array, FloatArray
from softlogit.kernels.runtime.tracing import record_phase
from softlogit.objective.problem import Problem
from softlogit.objective.subset_objective import Subset, SubsetObjective, find_largest_indices
from softlogit.objective.swap_model import QuadraticModel, get_quadratic_model
from softlogit.solvers.best_subset.refit import MIN_RELATIVE_IMPROVEMENT, refit_subset
from softlogit.solvers.best_subset.sqr import SearchStep

# Unselected groups are screened first by gradient norm, and then by a score that is adjusted for
# their correlation with the support.
MAX_PRESCREENED_GROUPS = 100
MAX_SWAP_CANDIDATES = 40
MAX_SINGLE_SWAPS = 8
# Each of the best MAX_FIRST_SWAPS single swaps is combined with up to MAX_SECOND_SWAPS others.
MAX_FIRST_SWAPS = 4
MAX_SECOND_SWAPS = 3
# A swap is refitted only if its predicted increase is below this multiple of its predicted
# decrease, as successful swaps rarely exceed it. A block-diagonal model is less accurate.
MAX_INCREASE_RATIO = 1.15
MAX_BLOCK_DIAGONAL_INCREASE_RATIO = 1.3
# A swap is combined with a second one only if its net increase is below this fraction of the
# largest predicted decrease.
MAX_FIRST_SWAP_INCREASE_FRACTION = 0.5


class Swap(NamedTuple):
    """A support that differs from another in one group, and the predicted change of objective."""

    groups: list[int]
    position: int
    """The index of the entering group in `groups`."""
    decrease: float
    """The decrease from adding the entering group."""
    increase: float
    """The increase from then removing the leaving group."""


def iterate_swap_search(objective: SubsetObjective, subset: Subset) -> Iterator[SearchStep]:
    """Yield improvements of `subset` by one swap or, if few groups are unselected, by two."""
    record_phase("solver", "exchanges")
    n_unselected = objective.n_groups - len(subset.groups)
    allows_double_swaps = n_unselected <= MAX_SWAP_CANDIDATES
    visited_supports = {frozenset(subset.groups)}
    while subset.groups and n_unselected:
        candidates = _screen_candidates(objective, subset)
        model = get_quadratic_model(objective, subset, candidates)
        for groups in _propose_supports(
            model, subset, candidates, allows_double_swaps, visited_supports
        ):
            visited_supports.add(frozenset(groups))
            iterates = refit_subset(objective, model.take_newton_step(groups), subset.point.value)
            if iterates:
                break
        else:
            return
        entering_norm = objective.compute_entering_gradient_norm(subset, groups)
        subset = iterates[-1]
        yield SearchStep(subset, entering_norm)


def _propose_supports(
    model: QuadraticModel,
    subset: Subset,
    candidates: list[int],
    allows_double_swaps: bool,
    visited_supports: set[frozenset[int]],
) -> Iterator[list[int]]:
    """Yield the single swaps, then the double swaps, that may improve on `subset`.

    Each is yielded as its support. Those in `visited_supports` are skipped.
    """
    max_ratio = MAX_INCREASE_RATIO if model.n_models == 1 else MAX_BLOCK_DIAGONAL_INCREASE_RATIO

    def iterate_swaps(
        groups: list[int], entering_groups: list[int], fixed_position: int = -1
    ) -> Iterator[Swap]:
        """Yield the best swaps first. The group at `fixed_position` of `groups` is not removed."""
        for entering_group, position, decrease, increase in model.find_best_swaps(
            groups, entering_groups, 3 * MAX_SINGLE_SWAPS, fixed_position
        ):
            new_groups = [*groups[:position], entering_group, *groups[position + 1 :]]
            # A duplicate of a selected group gives the same objective, so it is skipped.
            is_duplicate = abs(decrease - increase) <= MIN_RELATIVE_IMPROVEMENT * subset.point.value
            if not is_duplicate and frozenset(new_groups) not in visited_supports:
                yield Swap(new_groups, position, decrease, increase)

    single_swaps = []
    for swap in islice(iterate_swaps(subset.groups, candidates), MAX_SINGLE_SWAPS):
        single_swaps.append(swap)
        if swap.increase < max_ratio * swap.decrease:
            yield swap.groups
    if not allows_double_swaps or min(len(subset.groups), len(candidates)) < 2:
        return

    max_decrease = max((swap.decrease for swap in single_swaps), default=0)
    for first_swap in single_swaps[:MAX_FIRST_SWAPS]:
        net_increase = first_swap.increase - first_swap.decrease
        if net_increase < MAX_FIRST_SWAP_INCREASE_FRACTION * max_decrease:
            entered_group = first_swap.groups[first_swap.position]
            remaining_candidates = [group for group in candidates if group != entered_group]
            swaps = iterate_swaps(first_swap.groups, remaining_candidates, first_swap.position)
            for second_swap in islice(swaps, MAX_SECOND_SWAPS):
                if net_increase + second_swap.increase < max_ratio * second_swap.decrease:
                    yield second_swap.groups


def _screen_candidates(objective: SubsetObjective, subset: Subset) -> list[int]:
    """Return the MAX_SWAP_CANDIDATES unselected groups with the highest score, in index order.

    A column's score is its squared gradient norm divided by its curvature after projecting out the
    columns of `subset` (a Schur complement).
    """
    n_unselected = objective.n_groups - len(subset.groups)
    if n_unselected <= MAX_SWAP_CANDIDATES:
        return objective.list_unselected_groups(subset)
    ridge = objective.problem.ridge[:-1]
    gradient = objective.compute_full_gradient(subset)
    W = subset.point.W
    total_curvature = subset.problem.sum_over_blocks(partial(_sum_mean_curvatures, W))
    gradient_norms = objective.compute_gradient_norms(
        subset, np.sqrt(objective.mean_squares * total_curvature + ridge)
    )
    groups = sorted(find_largest_indices(gradient_norms, min(MAX_PRESCREENED_GROUPS, n_unselected)))

    columns = objective.get_columns(groups)
    n_columns = len(columns)
    joint_problem = objective.problem.take_columns(np.concatenate([columns, subset.columns]))
    gram: Array = joint_problem.sum_over_blocks(partial(_compute_mean_curvature_gram, W))
    np.einsum("ii->i", gram)[...] += joint_problem.ridge + 1e-12 * gram.diagonal()
    support = slice(n_columns, None if joint_problem.intercept else -1)
    cross_gram = gram[support, :n_columns]
    regression_coef = dposv(gram[support, support], cross_gram)[1]
    explained_curvatures = np.einsum("ij,ij->j", cross_gram, regression_coef)
    residual_curvatures = np.maximum(
        gram.diagonal()[:n_columns] - explained_curvatures, ridge[columns]
    )
    column_gradients = gradient.take(columns, axis=0)
    scores = np.einsum("jk,jk->j", column_gradients, column_gradients) / residual_curvatures
    group_scores = objective.sum_by_group(scores, groups)
    return sorted([groups[i] for i in find_largest_indices(group_scores, MAX_SWAP_CANDIDATES)])


def _sum_mean_curvatures(W: FloatArray, block: Problem) -> float:
    """Return the sum over the rows of `block` of the mean curvature over the outputs."""
    return float(block.compute_row_outputs("curvature", W).sum()) / block.n_outputs


def _compute_mean_curvature_gram(W: FloatArray, block: Problem) -> FloatArray:
    """Return the Gram matrix of `block`, weighted by each row's mean curvature over the outputs.

    `W` has the coefficients of the last columns of `block`, and the intercept.
    """
    n_columns = block.design.n_features
    support_problem = block.take_columns(np.arange(n_columns + 1 - len(W), n_columns))
    curvatures = support_problem.compute_row_outputs("curvature", W)
    row_weights = curvatures @ np.full((block.n_outputs, 1), 1 / block.n_outputs)
    gram: FloatArray = block.design.compute_gram_matrices(row_weights)[0]
    return gram
