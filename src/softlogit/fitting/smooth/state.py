"""The mutable state that the components of a smooth fit share."""

import math
from typing import Literal

import numpy as np

from softlogit.array_types import FloatArray
from softlogit.fitting.smooth.fallback import FallbackBudget
from softlogit.fitting.smooth.policy import get_policy
from softlogit.fitting.smooth.preconditioner_candidates import PreconditionerStage
from softlogit.kernels.linalg.vector_ops import cast_array
from softlogit.objective.evaluation import Point
from softlogit.objective.problem import Problem
from softlogit.solvers.protocols import TerminationReason

# The convergence rate compares the total decreases of two windows of at most this many steps.
MAX_RATE_WINDOW_STEPS = 250
# The lower limit on log(decrease in the earlier window / decrease in the recent window).
MIN_LOG_DECREASE_RATIO = 0.1
# F - F* is estimated by the ridge bound, up to this multiple of the last window's decrease.
MAX_BOUND_TO_DECREASE_RATIO = 100


class SolverState:
    """The state of one fit, or of all fits of one path.

    The components of a fit communicate through these fields, and never write to each other.
    """

    # These fields persist along a path. `select_initial_stage` initializes the first four.
    stages: list[PreconditionerStage]
    """The preconditioners that L-BFGS may use, from the cheapest to the most accurate."""
    stage_index: int
    fallback_budget: FallbackBudget
    previous_ridge: FloatArray
    """The ridge strengths of the last fit that used `stages`."""
    fallback_optimum: FloatArray | None = None
    """The last fit's W if that fit ended in the fallback, where the next fit then starts."""
    quantized_problem: Problem | None = None
    """The problem on the 16-bit copy of X, while `QuantizedObjective` uses that copy."""
    has_built_on_all_rows = False
    """Whether a fit has needed a better preconditioner than that of the subsample of tall data."""
    n_fits = 0
    """The number of fits that have started."""

    cached_float64_point: tuple[FloatArray, Point] | None = None
    """The last float32 W that `to_float64` evaluated in this fit, and the result."""

    # `start_phase` resets these fields, and `PreconditionerSchedule` updates them.
    n_steps: int
    decreases: list[float]
    """The decrease of F in each step of this phase at the current stage."""
    needs_fallback: bool

    termination_reason: TerminationReason | Literal["interrupted"]
    """Why the last phase ended. `SolverRun` sets it, and `plan_phases` reads it."""

    def __init__(self) -> None:
        self.policy = get_policy()

    def start_fit(self) -> None:
        self.n_fits += 1
        self.cached_float64_point = None

    def start_phase(self) -> None:
        self.n_steps = 0
        self.decreases = []
        self.needs_fallback = False

    def to_float64(self, problem: Problem, point: Point) -> Point:
        """Return `point` of `problem` in float64, with one pass for each new float32 point."""
        if point.W.dtype == np.float64:
            return point
        if self.cached_float64_point is None or self.cached_float64_point[0] is not point.W:
            # Steps preserve the sum of each row, so no later step would remove its rounding error.
            W = cast_array(point.W, np.float64, problem.n_threads, should_center=True)
            self.cached_float64_point = point.W, problem.evaluate(W)
        return self.cached_float64_point[1]

    def estimate_remaining_iterations(self, point: Point, absolute_tolerance: float) -> float:
        """Return the iterations from `point` until F - F* is at most `absolute_tolerance`.

        The estimate extrapolates the linear rate of the latter half of `decreases`. It is 0 if
        there are too few steps to measure a rate.
        """
        window = min(max(2, len(self.decreases) // 4), MAX_RATE_WINDOW_STEPS)
        recent_decrease = sum(self.decreases[-window:])
        earlier_decrease = sum(self.decreases[-2 * window : -window])
        if len(self.decreases) < 2 * window or not recent_decrease > 0:
            return 0.0
        log_ratio = math.log(max(earlier_decrease / recent_decrease, 1))
        rate = max(log_ratio, MIN_LOG_DECREASE_RATIO) / window
        # The certificate needs a small ridge bound, unless that bound is far above the true gap.
        bound = min(point.ridge_bound, MAX_BOUND_TO_DECREASE_RATIO * recent_decrease)
        estimated_gap = max(recent_decrease, bound)
        return math.log(max(estimated_gap / absolute_tolerance, math.e)) / rate
