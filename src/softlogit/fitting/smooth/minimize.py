"""The loop that runs the phases of a smooth fit, and the setup of each phase."""

from functools import partial

import numpy as np

from softlogit.array_types import FloatArray
from softlogit.fitting.options import SolverResult, SolverSettings
from softlogit.fitting.smooth.fallback import DampedHessianUpdater
from softlogit.fitting.smooth.plan import Phase, choose_solver, plan_phases
from softlogit.fitting.smooth.preconditioner_schedule import (
    PreconditionerSchedule,
    select_initial_stage,
)
from softlogit.fitting.smooth.primal_dual_linear_solver import PrimalDualLinearSolver
from softlogit.fitting.smooth.quantized_objective import QuantizedObjective
from softlogit.fitting.smooth.solver_run import SolverRun
from softlogit.fitting.smooth.state import SolverState
from softlogit.fitting.smooth.subsample_warm_start import (
    should_warm_start,
    warm_start_from_subsample,
)
from softlogit.kernels.linalg.vector_ops import cast_array
from softlogit.kernels.runtime.tracing import record_phase
from softlogit.objective.evaluation import Point
from softlogit.objective.problem import Problem
from softlogit.records import replace_fields
from softlogit.solvers.lbfgs import iterate_lbfgs
from softlogit.solvers.newton import iterate_newton
from softlogit.solvers.primal_dual import iterate_primal_dual

# The initial W of the fit for its first phase, or else the last point of the previous phase.
type PhaseStart = FloatArray | Point

# F is not monotonic under primal-dual Newton, so it is allowed more steps without progress.
PRIMAL_DUAL_MAX_STALLED_STEPS = 25


def minimize_smooth(
    problem: Problem,
    initial_coef: FloatArray,
    null_objective: float | None,
    settings: SolverSettings,
    state: SolverState | None = None,
) -> SolverResult:
    """Minimize `problem`, which has a ridge penalty or none, from `initial_coef`.

    `null_objective` is F0, the objective of the intercept-only model. The fits of a path share one
    `state`.
    """
    state = state or SolverState()
    state.start_fit()
    solver = choose_solver(settings.solver, problem.costs, state.policy)
    if solver == "quasi-newton":
        select_initial_stage(state, problem)
    # The last optimum has better initial probabilities than an extrapolation, which is too extreme.
    start: PhaseStart = initial_coef if state.fallback_optimum is None else state.fallback_optimum

    with SolverRun(problem, null_objective, replace_fields(settings, solver=solver), state) as run:
        for phase in plan_phases(solver, problem.costs, state):
            point = _run_phase(run, phase, start)
            start = point
        state.fallback_optimum = point.W if phase.is_fallback else None
        return run.build_result(point)


def _run_phase(run: SolverRun, phase: Phase, start: PhaseStart) -> Point:
    """Run `phase` from `start`, and return its last point."""
    record_phase("solver", phase.solver)
    record_phase("number format", phase.number_format)
    run.state.start_phase()
    if phase.solver == "Newton":
        solver = partial(iterate_newton, run.problem)
        return run.run_solver(partial(_evaluate_in_float64, run, start), solver)
    if phase.solver == "primal-dual":
        return _run_primal_dual(run, start)
    if phase.preconditioner == "damped Hessian":
        return _run_damped_lbfgs(run, start)
    return _run_scheduled_lbfgs(run, phase, start)


def _evaluate_in_float64(run: SolverRun, start: PhaseStart) -> Point:
    if isinstance(start, Point):
        return run.state.to_float64(run.problem, start)
    return run.problem.evaluate(start.astype(np.float64))


def _run_scheduled_lbfgs(run: SolverRun, phase: Phase, start: PhaseStart) -> Point:
    problem, state = run.problem, run.state
    compute_tolerance = run.stopping_rule.compute_absolute_tolerance
    schedule = PreconditionerSchedule(problem, state, compute_tolerance, run.is_near_max_iter)
    quantized_objective = None
    if phase.number_format == "float32":
        quantized_objective = QuantizedObjective(problem, state, compute_tolerance)

    def evaluate_start() -> Point:
        if isinstance(start, Point):
            return state.to_float64(problem, start)
        W = cast_array(start, phase.number_format, problem.n_threads)
        uses_subsample = should_warm_start(problem, state.policy)
        if uses_subsample and state.n_fits == 1:
            return warm_start_from_subsample(problem, W, schedule, run.certificate.null_objective)
        if quantized_objective is None:
            point = problem.evaluate(W)
        else:
            point = quantized_objective.evaluate_initial_point(W)
        if uses_subsample and not state.has_built_on_all_rows:
            schedule.build_from_subsample(W, point.value)
        return point

    solver = partial(
        iterate_lbfgs,
        quantized_objective or problem,
        schedule,
        n_pairs=problem.costs.choose_lbfgs_history_size(),
        revise_point=None if quantized_objective is None else quantized_objective.revise_point,
    )
    should_interrupt = None if phase.is_fallback else lambda _: state.needs_fallback
    return run.run_solver(evaluate_start, solver, should_interrupt)


def _run_primal_dual(run: SolverRun, start: PhaseStart) -> Point:
    state, budget = run.state, run.state.fallback_budget
    quantized_design = None if state.quantized_problem is None else state.quantized_problem.design
    linear_solver = PrimalDualLinearSolver(budget.candidates, state.policy, quantized_design)
    point = run.run_solver(
        partial(_evaluate_in_float64, run, start),
        partial(iterate_primal_dual, run.problem, linear_solver.compute_newton_step),
        lambda _: linear_solver.is_over_budget(),
        PRIMAL_DUAL_MAX_STALLED_STEPS,
    )
    if state.termination_reason == "interrupted":
        budget.record_overrun(linear_solver.revise_candidates())
    return point


def _run_damped_lbfgs(run: SolverRun, start: PhaseStart) -> Point:
    record_phase("preconditioner", "damped Hessian")
    problem = run.problem
    updater = DampedHessianUpdater(problem, run.state.fallback_budget.hessian_rebuild_interval)
    n_pairs = problem.costs.choose_lbfgs_history_size()
    solver = partial(iterate_lbfgs, problem, updater, n_pairs=n_pairs)
    return run.run_solver(partial(_evaluate_in_float64, run, start), solver)
