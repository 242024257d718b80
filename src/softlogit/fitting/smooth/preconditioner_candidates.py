"""The preconditioners of L-BFGS that are within the budget of a problem, with their costs."""

import math
from functools import partial
from typing import NamedTuple

from softlogit.cost_model import INFINITE_COST, CostModel, PreconditionerCost
from softlogit.fitting.smooth.policy import SolverPolicy
from softlogit.preconditioners.block_jacobi import ClassBlockPreconditioner
from softlogit.preconditioners.diagonal import DiagonalPreconditioner
from softlogit.preconditioners.diagonal_low_rank import (
    DiagonalLowRankPreconditioner,
    SharedFactorCache,
)
from softlogit.preconditioners.hessian import HessianPreconditioner
from softlogit.preconditioners.protocol import PreconditionerFactory
from softlogit.preconditioners.rebuild_policy import RebuildPolicy

# The shared-factors stage is used before class blocks only if building the blocks costs more than
# this number of iterations.
MIN_BLOCK_COST_FOR_SHARED_FACTORS_ITERATIONS = 30
# The minimum number of steps between two builds of a preconditioner.
MIN_PRECONDITIONER_AGE_STEPS = 4
# A preconditioner is stale once F has decreased by this factor since its build.
FULL_MATRIX_STALE_OBJECTIVE_RATIO = 1.05
DIAGONAL_STALE_OBJECTIVE_RATIO = 1.5
# With the most accurate stage, L-BFGS often converges soon after a period of slow progress.
FINAL_STAGE_MIN_STEPS = 100


class PreconditionerStage(NamedTuple):
    """A preconditioner of L-BFGS, with the cycles of one build and of one iteration."""

    name: str
    build: PreconditionerFactory
    build_cycles: float
    iteration_cycles: float
    rebuild_policy: RebuildPolicy
    is_full_matrix: bool
    """Whether it includes all correlations of the features, so that a build resets L-BFGS."""
    min_steps: int = 30
    """The number of steps at this stage before the fallback may start."""

    @property
    def min_elapsed_cycles(self) -> float:
        """The cycles that the previous stage must use first, as early rates are unreliable."""
        return self.build_cycles / 2

    @property
    def expected_remaining_cycles(self) -> float:
        """The expected cost of completing a fit at this stage."""
        return 1.5 * self.build_cycles + 15 * self.iteration_cycles


def list_stages_within_budget(costs: CostModel, policy: SolverPolicy) -> list[PreconditionerStage]:
    """Return the stages that `policy` allows and that fit in memory, in the order of their use."""

    def make_stage(
        name: str,
        build: PreconditionerFactory,
        cost: PreconditionerCost,
        *,
        max_age_builds: float,
        min_remaining_builds: float = 0.0,
        is_full_matrix: bool = True,
    ) -> PreconditionerStage:
        """Return the stage `name`, whose preconditioner `build` creates at `cost`.

        `max_age_builds` and `min_remaining_builds` are in units of the cost of one build.
        """
        iteration_cycles = costs.iteration_cycles + cost.solve_cycles
        build_iterations = cost.build_cycles / iteration_cycles
        ratio = (
            FULL_MATRIX_STALE_OBJECTIVE_RATIO if is_full_matrix else DIAGONAL_STALE_OBJECTIVE_RATIO
        )
        rebuild_policy = RebuildPolicy(
            min_age=MIN_PRECONDITIONER_AGE_STEPS,
            max_age=max_age_builds * build_iterations,
            max_objective_ratio=ratio,
            break_even_age=0.7 * build_iterations,
            min_remaining_iterations=min_remaining_builds * build_iterations,
        )
        return PreconditionerStage(
            name, build, cost.build_cycles, iteration_cycles, rebuild_policy, is_full_matrix
        )

    def get_oversampling(cost: PreconditionerCost) -> float | None:
        return cost.oversampling if policy.use_row_sampling else None

    factors_cost = (
        costs.estimate_shared_factors_cost() if policy.use_shared_factors else INFINITE_COST
    )
    blocks_cost = costs.estimate_class_blocks_cost() if policy.use_class_blocks else INFINITE_COST
    hessian_cost = costs.estimate_full_hessian_cost() if policy.use_full_hessian else INFINITE_COST

    build: PreconditionerFactory = DiagonalPreconditioner
    diagonal_cost = costs.estimate_diagonal_cost()
    stages = [make_stage("diagonal", build, diagonal_cost, max_age_builds=10, is_full_matrix=False)]

    min_block_cycles = MIN_BLOCK_COST_FOR_SHARED_FACTORS_ITERATIONS * costs.iteration_cycles
    if blocks_cost.build_cycles > max(min_block_cycles, 4 * factors_cost.build_cycles):
        stages.append(
            make_stage(
                "shared factors",
                partial(DiagonalLowRankPreconditioner, cache=SharedFactorCache()),
                factors_cost,
                max_age_builds=10 * costs.iteration_cycles / factors_cost.build_cycles,
                is_full_matrix=False,
            )
        )

    build = partial(ClassBlockPreconditioner, oversampling=get_oversampling(blocks_cost))
    stages.append(
        make_stage("class blocks", build, blocks_cost, max_age_builds=3, min_remaining_builds=2)
    )

    # With one output, the only class block is the full Hessian.
    if costs.n_outputs > 1:
        build = partial(HessianPreconditioner, oversampling=get_oversampling(hessian_cost))
        stages.append(make_stage("Hessian", build, hessian_cost, max_age_builds=1.2))

    stages[-1] = stages[-1]._replace(min_steps=FINAL_STAGE_MIN_STEPS)
    return [stage for stage in stages if stage.build_cycles < math.inf]
