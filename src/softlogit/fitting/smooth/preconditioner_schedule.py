"""The schedule that chooses and rebuilds the preconditioner of L-BFGS.

A fit starts at the most accurate stage that is cheap. It advances when the remaining iterations
would cost more than completing the fit at the next stage. After the last stage, the schedule
requests the fallback.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from softlogit.array_types import FloatArray, SolveFunction
from softlogit.fitting.smooth.fallback import FallbackBudget
from softlogit.fitting.smooth.preconditioner_candidates import (
    PreconditionerStage,
    list_stages_within_budget,
)
from softlogit.fitting.smooth.state import SolverState
from softlogit.kernels.runtime.tracing import record_phase
from softlogit.objective.evaluation import Point
from softlogit.objective.problem import Problem
from softlogit.preconditioners.protocol import Preconditioner
from softlogit.solvers.line_search import Step

# The maximum build cost of the initial stage, in iterations.
MAX_INITIAL_BUILD_COST_ITERATIONS = 6
# That cost for a stage that is built on the subsample of tall data, whose fits take few iterations.
MAX_SUBSAMPLE_BUILD_COST_ITERATIONS = 4
# A full matrix is built at a W that is shrunk by at most this fraction.
MAX_SHRINK_FRACTION = 0.2


def select_initial_stage(state: SolverState, problem: Problem) -> None:
    """Set the stage of `state` at which the fit to `problem` starts.

    The first fit also initializes the stages and the fallback budget. A later fit of a path starts
    at the stage that the previous fit reached, or at the next one.
    """
    if state.n_fits == 1:
        state.fallback_budget = FallbackBudget(problem, state.policy)
        diagonal, *optional_stages = list_stages_within_budget(problem.costs, state.policy)
        max_cycles = state.fallback_budget.expected_cycles / 2
        state.stages = [
            diagonal,
            *(stage for stage in optional_stages if stage.expected_remaining_cycles < max_cycles),
        ]
        max_build_cycles = MAX_INITIAL_BUILD_COST_ITERATIONS * problem.costs.iteration_cycles
        state.stage_index = max(
            index
            for index, stage in enumerate(state.stages)
            if stage.build_cycles <= max_build_cycles
        )
    else:
        C_ratio = float(state.previous_ridge.max() / problem.ridge.max(initial=1e-300))
        if C_ratio < 1:
            state.fallback_optimum = None
        # The number of iterations grows about as the square root of C.
        expected_iterations = len(state.decreases) * math.sqrt(C_ratio)
        expected_cycles = expected_iterations * state.stages[state.stage_index].iteration_cycles
        next_index = min(state.stage_index + 1, len(state.stages) - 1)
        if expected_cycles > state.stages[next_index].expected_remaining_cycles:
            state.stage_index = next_index
    state.previous_ridge = problem.ridge


class PreconditionerSchedule:
    """The `PreconditionerUpdater` of one L-BFGS phase.

    `compute_tolerance(F)` returns the absolute tolerance on F - F*. Once `is_near_max_iter()` is
    True, the fallback is not deferred, because it takes far fewer steps.
    """

    def __init__(
        self,
        problem: Problem,
        state: SolverState,
        compute_tolerance: Callable[[float], float],
        is_near_max_iter: Callable[[], bool] = lambda: False,
    ) -> None:
        self.problem = problem
        self.state = state
        self.compute_tolerance = compute_tolerance
        self.is_near_max_iter = is_near_max_iter
        self.solve: SolveFunction = _apply_identity
        self.preconditioner: Preconditioner | None = None
        """The preconditioner of the current stage, once it has been built on all rows."""
        self.age = 0
        self.value_at_build = math.inf

    @property
    def stage(self) -> PreconditionerStage:
        return self.state.stages[self.state.stage_index]

    def build_from_subsample(self, W: FloatArray, value: float) -> None:
        """Build the first matrix at `W` on the subsample of the rows. `value` is F at `W`.

        The stage advances to the most accurate one that is cheap on the subsample. A stage that is
        not a full matrix is built later, on all rows.
        """
        state, problem = self.state, self.problem
        subsample = problem.make_scaled_subsample()
        _, stride = problem.subsample
        max_cycles = MAX_SUBSAMPLE_BUILD_COST_ITERATIONS * problem.costs.iteration_cycles
        index_by_name = {stage.name: index for index, stage in enumerate(state.stages)}
        for stage in reversed(list_stages_within_budget(subsample.costs, state.policy)):
            index = index_by_name.get(stage.name, -1)
            is_affordable = index > state.stage_index and stage.build_cycles <= max_cycles
            if stage.is_full_matrix and (index == state.stage_index or is_affordable):
                record_phase("preconditioner", stage.name)
                state.stage_index = index
                self.solve = partial(_solve_scaled, stage.build(subsample, W), stride)
                self.value_at_build = value
                return

    def update_preconditioner(self, point: Point, step: Step[Point] | None) -> bool:
        """Record `step`, update `solve` at `point`, and return True if L-BFGS must be reset."""
        state = self.state
        if step is None:
            if self.solve is not _apply_identity:
                return False
            self._build(point, math.inf)
            return self.stage.is_full_matrix

        state.decreases.append(step.decrease)
        state.n_steps += 1
        self.age += 1
        if not state.needs_fallback and self._should_use_fallback(point):
            state.needs_fallback = True
            return False

        recent_decrease = sum(state.decreases[-3:])
        if self._should_advance(point):
            state.stage_index += 1
            state.decreases.clear()
            self.preconditioner = None
            self._build(point, recent_decrease)
            return True

        if not self.stage.rebuild_policy.is_stale(
            self.age,
            value=point.value,
            value_at_build=self.value_at_build,
            estimate_remaining_iterations=partial(self._estimate_remaining_iterations, point),
        ):
            return False
        self._build(point, recent_decrease)
        # The history of L-BFGS is more accurate than a new diagonal, but not than a full matrix.
        return self.stage.is_full_matrix

    def _build(self, point: Point, recent_decrease: float) -> None:
        self.solve = _apply_identity  # This frees the matrix of a previous stage before the build.
        problem, W, stage = self.problem, point.W, self.stage
        if self.state.quantized_problem is not None and W.dtype == np.float32:
            problem = self.state.quantized_problem
        if stage.is_full_matrix and point.value > 0:
            # Smaller logits give saturated probabilities some curvature, which limits the steps.
            W = W * (1 - min(MAX_SHRINK_FRACTION, math.sqrt(recent_decrease / point.value)))

        record_phase("preconditioner", stage.name)
        self.state.has_built_on_all_rows = True
        if self.preconditioner is None:
            self.preconditioner = stage.build(problem, W)
        else:
            self.preconditioner.rebuild(problem, W)
        self.solve = self.preconditioner
        self.age = 0
        self.value_at_build = point.value

    def _estimate_remaining_iterations(self, point: Point) -> float:
        return self.state.estimate_remaining_iterations(point, self.compute_tolerance(point.value))

    def _should_use_fallback(self, point: Point) -> bool:
        state = self.state
        if state.policy.forced_fallback_step is not None:
            return state.n_steps >= state.policy.forced_fallback_step
        stage, budget = self.stage, state.fallback_budget
        if state.stage_index + 1 < len(state.stages) or len(state.decreases) < stage.min_steps:
            return False
        elapsed_cycles = state.n_steps * stage.iteration_cycles
        if elapsed_cycles < budget.min_elapsed_cycles:
            return False
        remaining_cycles = self._estimate_remaining_iterations(point) * stage.iteration_cycles
        if not remaining_cycles > budget.expected_cycles:
            return False
        return self.is_near_max_iter() or not budget.should_defer(elapsed_cycles)

    def _should_advance(self, point: Point) -> bool:
        state = self.state
        if state.stage_index + 1 == len(state.stages):
            return False
        stage, next_stage = state.stages[state.stage_index : state.stage_index + 2]
        if len(state.decreases) * stage.iteration_cycles < next_stage.min_elapsed_cycles:
            return False
        remaining_cycles = self._estimate_remaining_iterations(point) * stage.iteration_cycles
        return remaining_cycles > next_stage.expected_remaining_cycles


def _apply_identity(gradient: FloatArray) -> FloatArray:
    return gradient


def _solve_scaled(preconditioner: Preconditioner, scale: float, gradient: FloatArray) -> FloatArray:
    """Return inv(`scale` M) `gradient`, where M is the matrix of `preconditioner`."""
    return preconditioner(np.divide(gradient, scale, out=gradient))
