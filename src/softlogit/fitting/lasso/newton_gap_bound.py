"""A lasso's duality gap, tightened by Newton steps as in `fitting/smooth/certificate.py`."""

import math

import numpy as np

from softlogit.array_types import FloatArray, IndexArray
from softlogit.fitting.lasso.continuation import Continuation
from softlogit.fitting.smooth.certificate import (
    MIN_RELATIVE_PROBABILITY_CHANGE,
    compute_max_sample_stride,
)
from softlogit.fitting.smooth.policy import get_policy
from softlogit.kernels.linalg.vector_ops import compute_inner_product
from softlogit.kernels.loss.duality_gap import estimate_residual_roundoff
from softlogit.objective.problem import Problem
from softlogit.preconditioners.full_hessian import FullHessian

# There is one step of iterative refinement per element. In case roundoff still makes the dual
# point infeasible, the last two steps use this fraction of the target bound as a safety margin.
MARGIN_FRACTIONS = (0.0, 0.0, 0.0, 0.5, 0.5)
# A Newton step on a separating feature changes logits by about 1, and on the others by far less.
MAX_LOGIT_CHANGE = 0.1


class LinearizedDual:
    """Dual points that differ from the probabilities at the point W of `solver` only on `sample`.

    `sample` is the solver's problem, or that on some of its rows. A dual point is the linearized
    probabilities after a step V. The gradient of the unpenalized terms must be 0 there, unless it
    points away from a finite bound.
    """

    def __init__(self, sample: Problem, solver: Continuation) -> None:
        self.sample = sample
        self.solver = solver
        self.W = solver.working_set.coefficients
        self.gradient = solver.working_set.copy_loss_gradient()
        self.curvatures = curvatures = sample.compute_curvature_moments(self.W)[1]
        if sample.n_outputs > 1:
            # A feature's gradient sums to 0 over the classes. No step cancels that sum's roundoff.
            curvature_fractions = curvatures / curvatures.sum(axis=1, keepdims=True).clip(1e-300)
            self.gradient -= self.gradient.sum(axis=1, keepdims=True) * curvature_fractions

    def evaluate_step(self, V: FloatArray) -> tuple[float, FloatArray]:
        """Return the bound and the linearized loss gradient after the step `V`."""
        product, min_probability_change = self.sample.compute_loss_hessian_product(self.W, V)
        new_gradient = self.gradient + product
        if not min_probability_change > MIN_RELATIVE_PROBABILITY_CHANGE:
            return math.inf, new_gradient
        divergence = abs(compute_inner_product(V, product, 1))
        roundoff = estimate_residual_roundoff(self.solver.objective, divergence, V)
        bound = divergence + self.solver.compute_gap_bound(new_gradient, self.curvatures, roundoff)
        return bound if bound < math.inf else math.inf, new_gradient

    def evaluate_newton_step(self, features: IndexArray) -> float:
        """Return the bound after a Newton step on the intercept and `features`.

        The step on a separating feature makes probabilities negative. A fit with bounds then tries
        again without the features whose step is large. A finite bound limits their term of the gap.
        """
        V = self._compute_newton_step(features)
        bound = self.evaluate_step(V)[0]
        if bound < math.inf or self.sample.penalty.bounds is None:
            return bound
        logit_changes = abs(V[features]).max(axis=1) * self.sample.design.column_max_abs[features]
        remaining_features = features[logit_changes < MAX_LOGIT_CHANGE]
        if len(remaining_features) == len(features):
            return bound
        return self.evaluate_step(self._compute_newton_step(remaining_features))[0]

    def _compute_newton_step(self, features: IndexArray) -> FloatArray:
        if not (features.size or self.sample.intercept):
            return np.zeros_like(self.W)
        hessian = FullHessian(self.sample, self.W, features=features)
        return hessian.compute_newton_step(self.gradient)


def compute_newton_gap_bound(problem: Problem, solver: Continuation, target_bound: float) -> float:
    """Return a bound on F - F* at the current point W of `solver`, or infinity if none is found.

    It tries a Newton step on the unpenalized features, with the Hessian of the subsample and then
    of all rows. If those miss `target_bound`, it takes steps on the working set, after which the
    gradient on the support matches the penalty's more accurately than at W.
    """
    working_set, costs = solver.working_set, problem.costs
    free_features = problem.find_unpenalized_features()
    if (bounds := problem.penalty.bounds) is not None:
        free_features = bounds.select_interior_features(working_set.coefficients, free_features)
    can_take_newton_step = len(free_features) > 0 and (
        costs.estimate_exact_hessian_cycles(len(free_features)) < math.inf
    )
    best_bound = math.inf
    if (
        can_take_newton_step
        and problem.in_memory
        and compute_max_sample_stride(costs, get_policy())
    ):
        sample_dual = LinearizedDual(problem.subsample[0], solver)
        best_bound = sample_dual.evaluate_newton_step(free_features)
        if best_bound <= target_bound:
            return best_bound
    dual = LinearizedDual(problem, solver)
    if can_take_newton_step:
        best_bound = min(best_bound, dual.evaluate_newton_step(free_features))
    if best_bound <= target_bound or not working_set.build_hessian(costs.max_matrix_entries):
        return best_bound

    V = np.zeros_like(dual.W)
    linearized_gradient = dual.gradient
    for margin_fraction in MARGIN_FRACTIONS:
        working_set.add_newton_step(V, linearized_gradient, margin_fraction * target_bound)
        bound, linearized_gradient = dual.evaluate_step(V)
        best_bound = min(best_bound, bound)
        if best_bound <= target_bound:
            break
    return best_bound
