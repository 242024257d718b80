"""Subspace quadratic regularization (SQR), by Wang, Xiu and Toh.

Each iteration hard-thresholds W - tau g, and takes Newton steps on the resulting support. At a
minimum on the current support, a step size tau swaps the `n_swaps` groups with the smallest norm
for the `n_swaps` groups with the largest gradient norm. So tau is backtracked by halving `n_swaps`.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from softlogit.kernels.runtime.tracing import record_phase
from softlogit.objective.subset_objective import Subset, SubsetObjective, find_largest_indices
from softlogit.objective.swap_model import add_entering_groups, get_quadratic_model
from softlogit.solvers.best_subset.refit import (
    DAMPING_FACTOR,
    MIN_RELATIVE_IMPROVEMENT,
    refit_subset,
)

# The fallback gradient step is this multiple of the largest tau that leaves the support unchanged.
FALLBACK_TAU_FACTOR = 1.05


class SearchStep(NamedTuple):
    """An iterate of a subset search."""

    subset: Subset
    entering_gradient_norm: float = 0.0
    """The norm of the previous iterate's gradient on the groups that entered in this step."""


def iterate_sqr(objective: SubsetObjective, subset: Subset, size: int) -> Iterator[SearchStep]:
    """Yield iterates with decreasing objective, from a `subset` of at most `size` groups."""
    record_phase("solver", "SQR")
    n_swaps = max(1, min(size, objective.n_groups - size) // 2)
    iterates = refit_subset(objective, subset) if subset.columns.size else []
    entering_norm = 0.0
    while True:
        for subset in iterates:
            yield SearchStep(subset, entering_norm)
            entering_norm = 0.0
        if size == 0 or len(subset.groups) >= objective.n_groups:
            return

        gradient_norms = objective.compute_gradient_norms(subset)
        n_missing = size - len(subset.groups)
        if n_missing:
            entering_groups = find_largest_indices(gradient_norms, n_missing)
            enlarged_subset = add_entering_groups(objective, subset, entering_groups)
            iterates = refit_subset(objective, enlarged_subset) or [enlarged_subset]
            entering_norm = objective.compute_entering_gradient_norm(subset, enlarged_subset.groups)
            continue

        sorted_groups = objective.sort_groups_by_norm(subset)
        entering_groups = find_largest_indices(gradient_norms, n_swaps)
        model = get_quadratic_model(objective, subset, entering_groups)
        incumbent_objective = subset.point.value
        while True:
            groups = sorted_groups[n_swaps:] + entering_groups[:n_swaps]
            entering_norm = objective.compute_entering_gradient_norm(subset, groups)
            trial_subset = model.take_newton_step(groups, DAMPING_FACTOR * entering_norm)
            iterates = refit_subset(objective, trial_subset, incumbent_objective)
            if iterates or n_swaps == 1:
                break
            n_swaps //= 2
        if iterates:
            continue

        # If this gradient step fails too, tau exceeds 1 / L for the Lipschitz constant L.
        tau = FALLBACK_TAU_FACTOR * objective.compute_stationary_tau(subset)
        if not tau < math.inf:
            return
        trial_subset = objective.take_gradient_step(subset, groups, tau)
        if not trial_subset.point.value < incumbent_objective * (1 - MIN_RELATIVE_IMPROVEMENT):
            return
        iterates = refit_subset(objective, trial_subset, incumbent_objective) or [trial_subset]
