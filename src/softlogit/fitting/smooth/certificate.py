"""An upper bound on F - F*, by duality.

Let P* be any probabilities, and r the gradient with P* substituted for the model's P. If r is 0 on
the unpenalized coefficients, then F - F* <= sum_n s_n KL(p*_n | p_n) + sum_j |r_j|^2 / (2 ridge_j).

For any V, let u_n = V'x_n and p*_nk = p_nk (1 + u_nk - p_n'u_n). If none of these is negative, they
are probabilities, r = g + H V for the loss's Hessian H, and the divergences sum to at most V'H V.
A Newton step V makes r small, but the bound does not assume that: a pass over the rows gives H V.
P* may differ from P on only a subset of the rows. H is then the Hessian of that subset, and g is
still the gradient of all rows.
"""

import math

import numpy as np

from softlogit.array_types import FloatArray, IndexArray
from softlogit.cost_model import CostModel
from softlogit.fitting.smooth.policy import SolverPolicy
from softlogit.fitting.smooth.state import SolverState
from softlogit.kernels.linalg.vector_ops import cast_array
from softlogit.kernels.loss.duality_gap import compute_gap_bound_from_step, compute_gap_denominator
from softlogit.objective.evaluation import Point
from softlogit.objective.problem import SUBSAMPLE_STRIDE, Problem
from softlogit.preconditioners.full_hessian import FullHessian

# p* is negative below a relative change of -1. A probability that converges to 0 has a change of
# about -1, so this limit has a margin.
MIN_RELATIVE_PROBABILITY_CHANGE = -0.5
# The rows that a sample needs to certify a point: in total, and for each unknown.
MIN_SAMPLE_ROWS = 200
MIN_ROWS_PER_UNKNOWN = 8


def compute_max_sample_stride(costs: CostModel, policy: SolverPolicy) -> int:
    """Return the largest stride within the subsample whose rows can certify a point, or 0."""
    min_rows = SUBSAMPLE_STRIDE * max(MIN_SAMPLE_ROWS, MIN_ROWS_PER_UNKNOWN * costs.n_unknowns)
    return costs.design_size.n_rows // min_rows if policy.use_subsample_hessian_certificate else 0


def compute_gap_bound(
    problem: Problem, point: Point, features: IndexArray | None, W: FloatArray
) -> float:
    """Return the bound at the float64 `point`, by a step on the intercept and `features`.

    `features=None` selects all features. `W` equals `point.W`, in the precision for the Hessian.
    """
    if features is not None and not features.size and not problem.intercept:
        return point.ridge_bound
    hessian = FullHessian(problem, W, features=features, dtype=np.float64)
    V = hessian.compute_newton_step(point.gradient)
    n_threads = problem.n_threads
    direction = V if V.dtype == W.dtype else cast_array(V, W.dtype, n_threads)
    product, min_change = problem.compute_loss_hessian_product(W, direction)
    if not min_change > MIN_RELATIVE_PROBABILITY_CHANGE:
        return math.inf
    return compute_gap_bound_from_step(point, V, product, problem.ridge, hessian, n_threads)


class Certificate:
    """A check that the relative gap of a point of `problem` is at most `tol`.

    `point` is the last checked point, in float64, and `gap` is the bound on its relative gap.
    `null_objective` is F0, the objective of the intercept-only model.
    """

    def __init__(
        self,
        problem: Problem,
        null_objective: float | None,
        tol: float,
        state: SolverState | None = None,
    ) -> None:
        self.problem = problem
        self.null_objective = null_objective
        self.tol = tol
        self.state = state or SolverState()
        self.gap = math.inf

        unpenalized_features = problem.find_unpenalized_features()
        n_unpenalized = len(unpenalized_features)
        has_ridge = n_unpenalized < problem.design.n_features
        self.unpenalized_features = unpenalized_features if has_ridge else None
        """The features that every step must include, or None for all features."""
        self.is_computable = (
            not n_unpenalized
            or problem.costs.estimate_exact_hessian_cycles(n_unpenalized) < math.inf
        )

    def check_on_rows(self, rows: Problem, point: Point, features: IndexArray | None) -> bool:
        """Return True if a step on `features`, with the Hessian of `rows`, proves gap <= tol."""
        self.point = self.state.to_float64(self.problem, point)
        # The intercept's Hessian is a sum of positive terms, so it is accurate in float32.
        W = point.W if features is not None and not features.size else self.point.W
        bound = compute_gap_bound(rows, self.point, features, W) if self.is_computable else math.inf
        self.gap = bound / compute_gap_denominator(self.point.value, self.null_objective, bound)
        return self.gap <= self.tol

    def check_gap(self, point: Point) -> bool:
        """Return True if a step on the unpenalized coefficients proves gap <= tol at `point`."""
        return self.check_on_rows(self.problem, point, self.unpenalized_features)

    def check_final_point(self, point: Point, max_cycles: float) -> None:
        """Set `gap` to the best bound at `point`. The full Hessian may cost `max_cycles`."""
        is_within_budget = self.problem.costs.estimate_exact_hessian_cycles() < max_cycles
        if self.unpenalized_features is None and not is_within_budget:
            self.mark_uncertified(point)
        elif (
            not self.check_gap(point) and self.unpenalized_features is not None and is_within_budget
        ):
            first_gap = self.gap
            self.check_on_rows(self.problem, point, None)
            self.gap = min(first_gap, self.gap)

    def mark_uncertified(self, point: Point) -> None:
        self.point = self.state.to_float64(self.problem, point)
        self.gap = math.inf
