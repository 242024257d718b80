"""A warm start for tall data, from an approximate fit to a subsample of the rows.

The subsample also provides the first preconditioner of each fit of a path.
"""

from functools import partial

import numpy as np

from softlogit.array_types import FloatArray
from softlogit.designs.protocol import is_quantizable
from softlogit.fitting.smooth.policy import SolverPolicy
from softlogit.fitting.smooth.preconditioner_schedule import (
    PreconditionerSchedule,
    select_initial_stage,
)
from softlogit.fitting.smooth.state import SolverState
from softlogit.kernels.runtime.tracing import record_phase
from softlogit.objective.evaluation import Point
from softlogit.objective.problem import Problem
from softlogit.solvers.driver import run_solver
from softlogit.solvers.lbfgs import iterate_lbfgs

MIN_ROWS = 30_000
MIN_ROWS_PER_UNKNOWN = 100
MAX_SUBSAMPLE_STEPS = 30
# On the subsample, F at the optimum of all rows exceeds its minimum by about 0.5 for each unknown.
# A much smaller decrease than that does not improve the warm start.
MIN_DECREASE_PER_UNKNOWN = 0.01


def is_tall(problem: Problem) -> bool:
    return problem.design.n_rows >= max(MIN_ROWS, MIN_ROWS_PER_UNKNOWN * problem.costs.n_unknowns)


def should_warm_start(problem: Problem, policy: SolverPolicy) -> bool:
    return (
        policy.use_subsample_warm_start
        and is_tall(problem)
        and not policy.is_small_problem(problem.costs)
    )


def warm_start_from_subsample(
    problem: Problem,
    W: FloatArray,
    schedule: PreconditionerSchedule,
    null_objective: float | None = None,
) -> Point:
    """Return the point of `problem` at `W` or at the subsample's fit, whichever has the lower F.

    In the second case, `schedule` receives a preconditioner that is built on the subsample.
    `null_objective` is F0.
    """
    record_phase("shortcut", "subsample start")
    if null_objective is not None and not W[:-1].any():
        # F is known for the intercept-only model, which saves a pass.
        initial_point = None
        initial_value = null_objective
    else:
        initial_point = problem.evaluate(W)
        initial_value = initial_point.value

    subsample_W = _fit_subsample(problem.make_scaled_subsample(), W)
    candidate = problem.evaluate(subsample_W)
    if not candidate.value < initial_value:
        return initial_point or problem.evaluate(W)
    schedule.build_from_subsample(subsample_W, candidate.value)
    return candidate


def _fit_subsample(subsample: Problem, W: FloatArray) -> FloatArray:
    """Return an approximate optimum of `subsample`, by a few L-BFGS steps from `W`."""
    state = SolverState()
    state.start_fit()
    select_initial_stage(state, subsample)
    state.start_phase()
    if state.policy.use_float32_copy and W.dtype == np.float32 and is_quantizable(subsample.design):
        subsample.design.cache_float32_copy()
    min_decrease = MIN_DECREASE_PER_UNKNOWN * W.size
    schedule = PreconditionerSchedule(subsample, state, lambda _: min_decrease)

    if is_tall(subsample):
        point = warm_start_from_subsample(subsample, W, schedule)
    else:
        point = subsample.evaluate(W)
    n_pairs = subsample.costs.choose_lbfgs_history_size()
    solver = partial(iterate_lbfgs, subsample, schedule, n_pairs=n_pairs)
    point, _ = run_solver(
        point, solver, lambda step: step.decrease < min_decrease, MAX_SUBSAMPLE_STEPS
    )
    return point.W
