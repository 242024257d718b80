"""The fit under separation: the limit model's optimum plus a multiple of a separating direction.

The limit model is the softmax over the cells that are not separated.
"""

import math
from dataclasses import replace

import numpy as np

from softlogit.analysis.existence.detection import SeparationResult
from softlogit.analysis.existence.separation import compute_logit_margins
from softlogit.array_types import FloatArray, IndexArray, Mask
from softlogit.fitting.dispatch import make_fitter
from softlogit.fitting.options import SolverResult, SolverSettings
from softlogit.fitting.progress import compute_gradient_norm
from softlogit.kernels.runtime.tracing import record_phase
from softlogit.objective.problem import Problem

# SEPARATED_PROBABILITY is the total probability left in a row's separated cells.
# MAX_PROBABILITY_ERROR is the maximum difference between any probability and its limit.
SEPARATED_PROBABILITY = 1e-5
MAX_PROBABILITY_ERROR = 1e-4


def fit_limit_model(
    problem: Problem,
    unpenalized_features: IndexArray,
    separation: SeparationResult,
    settings: SolverSettings,
) -> SolverResult:
    """Fit the limit model of `separation`, then move along its separating direction.

    The gap is that of the limit model, or infinite if the probabilities are not near their limit.
    """
    assert separation.cells is not None
    assert separation.direction is not None
    record_phase("solver", "limit model")
    full_problem = problem.with_all_classes()
    limit_problem = problem.with_masked_logits(separation.cells)
    W: FloatArray = np.zeros(full_problem.shape)
    V = np.zeros(full_problem.shape)
    unpenalized_terms = np.append(unpenalized_features, -1)
    start = full_problem.evaluate(W)
    solver_result = SolverResult(
        start, "converged", 0.0, "newton", [start.value], [compute_gradient_norm(start)]
    )
    unseparated_rows = np.flatnonzero(
        np.einsum("nk->n", separation.cells, dtype=int) < full_problem.n_outputs - 1
    )
    lasso_term = 0.0
    if unseparated_rows.size:
        subproblem = replace(
            limit_problem.take_rows(unseparated_rows), pass_counter=problem.pass_counter
        )
        # The error in the probabilities of a row of weight s is at most sqrt((F - F*) / 2 s).
        median_weight = (
            1.0
            if subproblem.targets.weights is None
            else float(np.median(subproblem.targets.weights))
        )
        tol = min(settings.tol, 1e-10 * median_weight / subproblem.compute_loss(W))
        settings = replace(settings, solver="auto", tol=tol)
        solver_result = make_fitter(subproblem, W, None, settings).fit()
        lasso_term = solver_result.point.value - subproblem.evaluate(solver_result.point.W).value
        W = solver_result.point.W.copy()
        W[unpenalized_terms] = separation.remove_null_component(W[unpenalized_terms])
    V[unpenalized_terms] = separation.direction
    step_length = max(
        _compute_step_length(block, separation.cells[rows], W, V)
        for rows, block in full_problem.iter_row_blocks()
    )
    point = full_problem.evaluate(W + step_length * V)
    point = point._replace(value=point.value + lasso_term)
    max_error = max(
        abs(
            full_block.compute_row_outputs("probability", point.W)
            - limit_block.compute_row_outputs("probability", solver_result.point.W)
        ).max()
        for (_, full_block), (_, limit_block) in zip(
            full_problem.iter_row_blocks(), limit_problem.iter_row_blocks(), strict=True
        )
    )
    return solver_result._replace(
        point=point,
        gap=solver_result.gap if max_error < MAX_PROBABILITY_ERROR else math.inf,
        objectives=[*solver_result.objectives, point.value],
        gradient_norms=[*solver_result.gradient_norms, compute_gradient_norm(point)],
    )


def _compute_step_length(problem: Problem, cells: Mask, W: FloatArray, V: FloatArray) -> float:
    """Return the step from `W` along `V` that makes the probabilities in `cells` negligible."""
    logits = problem.compute_row_outputs("logit", W)
    relative_logits = logits - np.where(cells, -math.inf, logits).max(axis=1, keepdims=True)
    margins = compute_logit_margins(
        problem.compute_logits(V), problem.targets.compute_support_mask()
    )
    required_steps = (
        relative_logits[cells] - math.log(SEPARATED_PROBABILITY / (problem.n_outputs - 1))
    ) / margins[cells]
    return float(required_steps.max(initial=0))
