"""The fallback from slow L-BFGS progress, as on nearly separated data under a weak ridge.

The first choice is primal-dual Newton, which stores a probability for each row and class. If those
cannot be stored, as with Dask input, or if its steps stall, L-BFGS continues with a damped Hessian
as its preconditioner. `plan.py` defines the order of these phases.
"""

import math
from functools import cached_property

import numpy as np

from softlogit.array_types import SolveFunction
from softlogit.cost_model import INFINITE_COST
from softlogit.fitting.smooth.policy import SolverPolicy
from softlogit.fitting.smooth.primal_dual_linear_solver import (
    PrimalDualCandidate,
    list_primal_dual_candidates,
)
from softlogit.objective.evaluation import Point
from softlogit.objective.problem import Problem
from softlogit.preconditioners.hessian import HessianPreconditioner
from softlogit.preconditioners.rebuild_policy import RebuildPolicy
from softlogit.solvers.line_search import Step

# The damped Hessian multiplies the ridge by 1 + DAMPING_FACTOR * decrease / (2 * penalty). The
# decrease is that of F since the last build, and at most MAX_RELATIVE_DECREASE times F.
DAMPING_FACTOR = 100
MAX_RELATIVE_DECREASE = 0.01
# A row is soft if its target has this probability outside its most probable class. On raw pixels
# and word counts, L-BFGS and primal-dual Newton take about equal times at this label smoothing.
MIN_SOFT_PROBABILITY = 1e-3


class FallbackBudget:
    """The estimated cost of the fallback, for one fit or for the fits of one path.

    The fallback starts only after L-BFGS has used `min_elapsed_cycles`, and is predicted to need
    more than `expected_cycles` to converge.
    """

    def __init__(self, problem: Problem, policy: SolverPolicy) -> None:
        costs = problem.costs
        self.targets = problem.targets
        self.candidates = list_primal_dual_candidates(costs, policy)
        self.has_overrun = False

        hessian_cost = (
            costs.estimate_float64_hessian_cost() if policy.use_damped_hessian else INFINITE_COST
        )
        iteration_cycles = costs.iteration_cycles + hessian_cost.solve_cycles
        self.allows_damped_hessian = hessian_cost.build_cycles < math.inf
        self.hessian_rebuild_interval = max(15, 0.15 * hessian_cost.build_cycles / iteration_cycles)

        if self.candidates:
            self.expected_cycles = self.candidates[0].total_cycles / 2
        else:
            self.expected_cycles = 6 * hessian_cost.build_cycles + 200 * iteration_cycles
        self.min_elapsed_cycles = self.expected_cycles / 8

    @cached_property
    def has_soft_targets(self) -> bool:
        """Whether at least half of the rows are soft, and so have curvature under any ridge."""
        max_probabilities = self.targets.to_smoothed_matrix().max(axis=1)
        return bool(np.median(max_probabilities) <= 1 - MIN_SOFT_PROBABILITY)

    def should_defer(self, elapsed_cycles: float) -> bool:
        """Return True if L-BFGS, which has used `elapsed_cycles`, should ignore its slow progress.

        The prediction from that progress is often several times too high. So where primal-dual
        Newton may be the slower method, L-BFGS first uses that method's entire budget. This applies
        after an overrun, and to soft targets, whose loss does not approach a hinge loss.
        """
        if not self.candidates:
            return False
        is_within_budget = elapsed_cycles < self.candidates[0].total_cycles
        return is_within_budget and (self.has_overrun or self.has_soft_targets)

    def record_overrun(self, revised_candidates: list[PrimalDualCandidate]) -> None:
        self.candidates = revised_candidates
        self.has_overrun = True


class DampedHessianUpdater:
    """A `PreconditionerUpdater` that builds the Hessian every `rebuild_interval` steps.

    The Hessian has a stronger ridge than `problem`. That limits the steps in directions where
    saturated probabilities have no curvature.
    """

    def __init__(self, problem: Problem, rebuild_interval: float) -> None:
        self.problem = problem
        self.rebuild_policy = RebuildPolicy(max_age=rebuild_interval)
        self.solve: SolveFunction = np.asarray
        self.age = math.inf
        self.value_at_build = math.inf

    def update_preconditioner(self, point: Point, step: Step[Point] | None) -> bool:
        if step is not None:
            self.age += 1
        if not self.rebuild_policy.is_stale(self.age):
            return False
        problem = self.problem
        decrease = max(self.value_at_build - point.value, 0)
        decrease = min(decrease, MAX_RELATIVE_DECREASE * point.value)
        twice_penalty = 2 * problem.penalty.evaluate(point.W)
        ridge_multiplier = 1 + DAMPING_FACTOR * decrease / twice_penalty if twice_penalty else 1
        self.solve = np.asarray  # This frees the old matrix before the build.
        self.solve = HessianPreconditioner(
            problem.with_ridge(problem.ridge * ridge_multiplier), point.W
        )
        self.age = 0
        self.value_at_build = point.value
        return True
