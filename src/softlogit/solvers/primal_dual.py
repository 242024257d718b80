"""Primal-dual Newton, for nearly separated data under a weak ridge.

The loss is then almost a hinge loss, and the Hessian at softmax(Z) changes too fast to predict a
step. So the probabilities Q are separate variables, like the multipliers of an interior-point
method; see `objective/dual.py`. There is no line search, and F is not monotonic, so each yielded
step has the best point so far.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np

from softlogit.array_types import FloatArray
from softlogit.kernels.linalg.vector_ops import add_ridge, center_rows, compute_inner_product
from softlogit.objective.dual import compute_dual_point
from softlogit.objective.evaluation import Point
from softlogit.objective.problem import Problem
from softlogit.solvers.line_search import Step

# The relative difference up to which two values of F are treated as equal within rounding error.
RELATIVE_ROUNDOFF = 1e-12
# As in Levenberg's method, the ridge in the Newton system is multiplied by 1 + gap / (2 penalty).
# The gap in that formula is at most this fraction of F.
MAX_DAMPING_RELATIVE_GAP = 0.01
# The iteration has diverged if F is this multiple of its initial value.
MAX_OBJECTIVE_GROWTH = 1e10


def iterate_primal_dual(
    problem: Problem,
    compute_newton_step: Callable[[Problem, FloatArray], FloatArray],
    best_point: Point,
) -> Iterator[Step[Point]]:
    """Yield steps on `problem` from `best_point`, until they fail or diverge.

    `compute_newton_step(dual_problem, g)` returns the solution V of (H(Q) + ridge) V = -g.
    """
    W = best_point.W
    n_threads = problem.n_threads
    negligible_probability = _compute_negligible_probability(problem)
    max_value = MAX_OBJECTIVE_GROWTH * best_point.value
    dual = compute_dual_point(problem, W)
    gap = math.inf
    while True:
        gradient = dual.gradient
        add_ridge(problem.ridge, W, gradient, n_threads)
        twice_penalty = 2 * problem.penalty.evaluate(best_point.W)
        damping_gap = min(gap, MAX_DAMPING_RELATIVE_GAP * best_point.value)
        damping = damping_gap / twice_penalty if twice_penalty else 0
        V = compute_newton_step(dual.problem.with_ridge(problem.ridge * (1 + damping)), gradient)
        # This estimates the duality gap before the step.
        gap = dual.divergence + abs(compute_inner_product(gradient, V, n_threads)) / 2
        if not 0 < gap < math.inf:
            return

        W = center_rows(W + V)
        point = problem.evaluate(W)
        if not point.value < max_value:
            return
        if point.value <= best_point.value * (1 + RELATIVE_ROUNDOFF):
            best_point = point
        # These slopes make the step's `decrease` equal to the gap.
        yield Step(best_point, V, length=1, slope_before=-2 * gap, slope_after=0)
        dual = compute_dual_point(problem, W, dual, negligible_probability)


def _compute_negligible_probability(problem: Problem) -> float:
    """Return a probability q below which no row's curvature s q x x' can exceed the ridge."""
    max_curvature_ratio = np.sum(problem.design.column_max_abs**2 / (problem.ridge[:-1] + 1e-300))
    return float(1 / (1 + max_curvature_ratio * problem.targets.get_max_weight()))
