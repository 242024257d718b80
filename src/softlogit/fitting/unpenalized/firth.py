"""Firth's estimate. The objective is not convex, so this is the local minimum reached from 0."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from softlogit.array_types import FloatArray
from softlogit.fitting.options import SolverResult, SolverSettings, Status
from softlogit.fitting.preprocessing.class_mapping import restore_zero_weight_classes
from softlogit.fitting.preprocessing.result_builder import build_fit_result
from softlogit.fitting.progress import Progress
from softlogit.fitting.result import FitResult
from softlogit.fitting.unpenalized.whitening import ObservedData, WhitenedForFirth
from softlogit.kernels.linalg.vector_ops import center_rows, compute_inner_product
from softlogit.kernels.runtime.blas_threads import run_blas_task
from softlogit.kernels.runtime.tracing import record_phase
from softlogit.objective.evaluation import Point
from softlogit.objective.jeffreys import FirthObjective
from softlogit.objective.moments import compute_row_sums_of_squares
from softlogit.objective.problem import Problem
from softlogit.records import replace_fields
from softlogit.solvers.driver import run_solver
from softlogit.solvers.lbfgs import RebuildOnLargeDecrease, iterate_lbfgs
from softlogit.solvers.line_search import Step
from softlogit.solvers.protocols import TerminationReason

# The first continuation stage has this loss per row, which is typical of unit weights.
INITIAL_LOSS_PER_ROW = 3
STEPS_PER_STAGE = 6
# A smoothed start saves time once n_rows * n_unknowns^2 reaches MIN_SMOOTHED_START_WORK. If a
# leverage at W = 0 exceeds MAX_SMOOTHED_START_LEVERAGE, there may be several minima, and the start
# could change the result.
MIN_SMOOTHED_START_WORK = 2e6
MAX_SMOOTHED_START_LEVERAGE = 0.25
# The smoothed fit stops when a step's decrease is below SMOOTHED_START_MIN_DECREASE, or after
# SMOOTHED_START_MAX_STEPS steps.
SMOOTHED_START_MIN_DECREASE = 0.1
SMOOTHED_START_MAX_STEPS = 12
# The scoring matrix is reused once a step decreases the objective by less than this.
REBUILD_DECREASE_THRESHOLD = 1e-3
# Both thresholds are fractions of F. The fit stops once the decrease or the Newton decrement is
# below POLISH_TOLERANCE. The decrement is computed only once the decrease is below
# DECREMENT_CHECK_THRESHOLD.
POLISH_TOLERANCE = 1e-20
DECREMENT_CHECK_THRESHOLD = 1e-14


def _run_fisher_scoring(
    objective: FirthObjective, point: Point, is_done: Callable[[Step[Point]], bool], max_steps: int
) -> tuple[Point, TerminationReason]:
    """Minimize `objective` by Fisher scoring, with L-BFGS for the curvature of Jeffreys' term."""
    preconditioner = RebuildOnLargeDecrease(
        objective.build_scoring_preconditioner, REBUILD_DECREASE_THRESHOLD
    )
    return run_solver(point, partial(iterate_lbfgs, objective, preconditioner), is_done, max_steps)


def _compute_smoothed_start(whitening: WhitenedForFirth, objective: FirthObjective) -> Point | None:
    """Return an approximate fit with the mean leverage in every cell, as a warm start.

    This is a fit to smoothed labels, whose passes need no Hessian. Return None if X is small, the
    weights or leverages are large, there is an offset, or the fit does not improve on W = 0.
    """
    problem = whitening.problem
    (n_rows, rank) = whitening.X.shape
    targets = problem.targets
    K = problem.n_outputs
    n_unknowns = rank * (K - 1)
    total_weight = targets.total_weight
    if (
        n_rows * n_unknowns**2 < MIN_SMOOTHED_START_WORK
        or total_weight > INITIAL_LOSS_PER_ROW * n_rows
    ):
        return None
    # At 0, the Hessian is X'SX / K, and X'SX is `objective_scale` times the identity.
    objective_scale = whitening.coordinates.objective_scale
    row_sums_of_squares = compute_row_sums_of_squares(problem.design, np.ones(rank))
    if (
        targets.offset is not None
        or (K - 1) * row_sums_of_squares.max() / objective_scale > MAX_SMOOTHED_START_LEVERAGE
    ):
        return None
    smoothing = n_unknowns / (2 * total_weight + n_unknowns)
    smoothed_problem = replace_fields(problem, targets=replace(targets, smoothing=smoothing))
    preconditioner = RebuildOnLargeDecrease(
        lambda _: partial(np.multiply, K / objective_scale), math.inf
    )
    start = smoothed_problem.evaluate(np.zeros(problem.shape))
    solver = partial(iterate_lbfgs, smoothed_problem, preconditioner)
    smoothed_fit = run_solver(
        start,
        solver,
        lambda step: step.decrease < SMOOTHED_START_MIN_DECREASE,
        SMOOTHED_START_MAX_STEPS,
    )[0]
    point = objective.evaluate(smoothed_fit.W)
    return (
        point
        if point.value < total_weight * math.log(K) + n_unknowns * math.log(K / 2) / 2
        else None
    )


def _compute_continuation_start(whitening: WhitenedForFirth, objective: FirthObjective) -> Point:
    """Return W = 0 or, for large weights or offsets, an approximate fit at smaller weights.

    Jeffreys' term is a barrier against probabilities of 0. As in an interior-point method, steps
    stall at the barrier unless its relative weight is lowered in stages, here by factors of 10.
    """
    problem = whitening.problem
    W: FloatArray = np.zeros(problem.shape)
    targets = problem.targets
    n_rows = len(whitening.X)
    start = objective.evaluate(W)
    if targets.offset is not None and start.value == math.inf:
        # The columns are orthonormal, so this cancels as much of the offset as they can.
        W[:-1] = -center_rows(whitening.X.T * targets.get_row_weights(n_rows) @ targets.offset)
        start = objective.evaluate(W)
    weight_divisor = objective.loss / n_rows / INITIAL_LOSS_PER_ROW
    while 3 < weight_divisor < math.inf:
        stage_targets = replace(targets, weights=targets.get_row_weights(n_rows) / weight_divisor)
        log_gram = whitening.log_gram - whitening.X.shape[1] * math.log(weight_divisor)
        stage_objective = FirthObjective(replace(problem, targets=stage_targets), log_gram)
        if (point := stage_objective.evaluate(W)).value == math.inf:
            break
        W = _run_fisher_scoring(stage_objective, point, lambda _: False, STEPS_PER_STAGE)[0].W
        weight_divisor /= 10
    return start if start.W is W else objective.evaluate(W)


def compute_firth_constant(whitened: WhitenedForFirth, objective: FirthObjective) -> float:
    """Return the constant that turns `objective` into L - log det H / 2 in the user's units."""
    return objective.lower_bound + (whitened.problem.n_outputs - 1) * whitened.log_volume


def _compute_relative_decrement(objective: FirthObjective, point: Point) -> float:
    """Return the squared Newton decrement at `point`, relative to the objective."""
    direction = objective.build_scoring_preconditioner(point.W)(point.gradient.copy())
    return abs(compute_inner_product(direction, point.gradient, 1)) / point.value


def minimize_firth(
    objective: FirthObjective, point: Point, settings: SolverSettings
) -> SolverResult:
    """Minimize `objective` from `point`. The gap of the result is a relative Newton decrement."""
    progress = Progress()
    gap = math.inf
    tolerance = min(settings.tol, POLISH_TOLERANCE)
    progress.record_iterate(point)
    if point.value == math.inf:
        raise ValueError(
            "Firth's fit requires a nonsingular Hessian at the starting point; got a singular "
            f"Hessian and objective={point.value}. Check offset and sample_weight for extreme "
            "values."
        )

    def is_done(step: Step[Point]) -> bool:
        nonlocal gap
        progress.record_iterate(step.point)
        relative_decrease = step.decrease / step.point.value
        gap = (
            _compute_relative_decrement(objective, step.point)
            if relative_decrease <= DECREMENT_CHECK_THRESHOLD
            else math.inf
        )
        return relative_decrease <= tolerance or gap <= tolerance

    point, termination_reason = _run_fisher_scoring(objective, point, is_done, settings.max_iter)
    gap = _compute_relative_decrement(objective, point) if gap == math.inf else gap
    status: Status = "max_iter" if termination_reason == "max_iter" else "stalled"
    status = "converged" if gap <= settings.tol else status
    return SolverResult(point, status, gap, "firth", progress.objectives, progress.gradient_norms)


def fit_firth(original: Problem, settings: SolverSettings) -> FitResult:
    """Return Firth's estimate for `original`, in the user's units."""
    record_phase("solver", "Firth")
    with original.limit_blas_threads():
        observed_data = ObservedData(original)
        whitening = WhitenedForFirth(observed_data.weighted_problem)
        objective = FirthObjective(whitening.problem, whitening.log_gram)
        solver_result = run_blas_task(
            math.prod(whitening.problem.shape) ** 3,
            original.n_threads,
            lambda: minimize_firth(
                objective,
                _compute_smoothed_start(whitening, objective)
                or _compute_continuation_start(whitening, objective),
                settings,
            ),
        )
        W = solver_result.point.W
        value = solver_result.point.value
        status = solver_result.status
        gap = solver_result.gap
        scaled_W = whitening.transform @ W[:-1]
        model = whitening.coordinates.to_user(scaled_W).T
        if whitening.coordinates.has_cancellation(scaled_W):
            value = objective.evaluate(whitening.from_model(model)).value
            gap += max(value / solver_result.point.value - 1, 0)
            # Firth's default tol is below the precision that float64 allows for timestamp columns.
            if status == "converged" and gap > max(settings.tol, SolverSettings.tol):
                status = "stalled"
        objectives = np.array([*solver_result.objectives[:-1], value]) + compute_firth_constant(
            whitening, objective
        )
    return build_fit_result(
        original,
        restore_zero_weight_classes(
            model, observed_data.active_classes, original.targets.n_classes
        ),
        objectives,
        np.array(solver_result.gradient_norms),
        status=status,
        gap=gap,
        solver="firth",
        n_passes=whitening.problem.pass_counter.n_passes,
    )
