"""The objective of the float32 phase, which moves a long fit to a 16-bit copy of a large X.

The optimum on the copy differs slightly from that on X. So near convergence, both gradients are
computed at one point, the anchor, and their difference is added to the objective as a linear term.
This is defect correction. The remaining error is proportional to the distance from the anchor. The
certificate reads only X.
"""

import math
from collections.abc import Callable

import numpy as np

from softlogit.array_types import FloatArray
from softlogit.designs.dense import DenseDesign
from softlogit.designs.protocol import is_quantizable
from softlogit.fitting.smooth.quantized_loss import QuantizedLoss
from softlogit.fitting.smooth.state import SolverState
from softlogit.fitting.smooth.subsample_warm_start import should_warm_start
from softlogit.kernels.linalg.vector_ops import add_ridge, compute_inner_product
from softlogit.kernels.runtime.tracing import record_phase
from softlogit.objective.evaluation import Point
from softlogit.objective.problem import Problem
from softlogit.solvers.line_search import Step

# The copy is disabled if its F differs from that of X by this fraction, as when an outlier leaves
# few significant bits for the rest of its column.
MAX_RELATIVE_ERROR = 1e-4
# The copy is also disabled if F decreases by this fraction after the anchor.
MAX_RELATIVE_DECREASE_AFTER_ANCHOR = 1e-2
# The anchor is set when a step's decrease is below ANCHOR_DECREASE_MULTIPLE times the tolerance, or
# the ridge bound is below ANCHOR_BOUND_MULTIPLE times the tolerance.
ANCHOR_DECREASE_MULTIPLE = 10
ANCHOR_BOUND_MULTIPLE = 1000
# The smallest decrease, as a fraction of F, that a float32 step can resolve.
MIN_FLOAT32_RELATIVE_TOLERANCE = 1e-7
# The minimum step count expected of a fit without a subsample warm start.
MIN_COLD_START_STEPS = 8
# The step count at which a fit with a subsample warm start caches the float32 copy of a small X.
FLOAT32_COPY_DELAY_STEPS = 4


class QuantizedObjective:
    """An objective that reads X, then its 16-bit copy, and X again if the copy is inaccurate.

    `compute_tolerance(F)` returns the absolute tolerance on F - F*.
    """

    def __init__(
        self,
        problem: Problem,
        state: SolverState,
        compute_tolerance: Callable[[float], float],
    ) -> None:
        self.state = state
        self.compute_tolerance = compute_tolerance
        self.problem = problem
        self.n_threads = problem.n_threads
        self.design = self.problem.design if is_quantizable(self.problem.design) else None
        """The design of `problem`, or None if its layout has no lower-precision copies."""
        self.break_even_iterations = math.inf
        """The remaining iterations that justify the copy. It is infinite after one attempt."""
        if state.policy.use_quantized_copy and self.design is not None:
            self.break_even_iterations = self.design.estimate_quantization_break_even(
                self.problem.n_outputs
            )
        self.quantized_loss: QuantizedLoss | None = None
        self.gradient_correction: FloatArray | None = None
        self.value_offset = 0.0
        """The constant that makes F continuous where the objective changes."""
        self.min_trusted_value = -math.inf

    def evaluate_initial_point(self, W: FloatArray) -> Point:
        """Evaluate `W`, on the 16-bit copy if the previous fit of the path ended on it."""
        self._cache_float32_copy()
        if self.state.quantized_problem is not None and self.design is not None:
            design = self.design.to_quantized()
            if design is not None:
                self.break_even_iterations = math.inf
                self._enable_quantization(design)
        return self.evaluate(W)

    def evaluate(self, W: FloatArray) -> Point:
        if self.quantized_loss is not None:
            loss, gradient = self.quantized_loss.compute_loss_and_gradient(W)
            if self.gradient_correction is not None:
                loss += compute_inner_product(self.gradient_correction, W, self.n_threads)
                gradient += self.gradient_correction
            penalty, ridge_bound = add_ridge(self.problem.ridge, W, gradient, self.n_threads)
            value = loss + penalty + self.value_offset
            if not value < self.min_trusted_value:
                return Point(W, value, gradient, ridge_bound)
            self._disable_quantization()
        return self.problem.evaluate(W)

    def revise_point(self, step: Step[Point]) -> Point:
        """Return the point of `step`, with a new gradient if the objective changes there."""
        point = step.point
        if self.quantized_loss is None:
            if self.state.n_steps == FLOAT32_COPY_DELAY_STEPS:
                self._cache_float32_copy()
            return self._try_quantization(point) if self._should_quantize(point) else point

        cached_point = self.state.cached_float64_point
        if cached_point is not None and cached_point[0] is point.W:
            # The certificate has failed at this point, and its pass over X provides an anchor.
            exact_point = cached_point[1]
            has_anchor = self.gradient_correction is not None
            if has_anchor and exact_point.ridge_bound > 4 * point.ridge_bound:
                self._disable_quantization()
            return self._set_anchor(point, exact_point)

        tolerance = max(
            self.compute_tolerance(point.value), MIN_FLOAT32_RELATIVE_TOLERANCE * point.value
        )
        is_near_convergence = (
            step.decrease < ANCHOR_DECREASE_MULTIPLE * tolerance
            or 0 < point.ridge_bound < ANCHOR_BOUND_MULTIPLE * tolerance
        )
        if is_near_convergence and self.gradient_correction is None:
            return self._set_anchor(point, self.problem.evaluate(point.W))
        return point

    def _cache_float32_copy(self) -> None:
        if self.state.policy.use_float32_copy and self.design is not None:
            self.design.cache_float32_copy()

    def _should_quantize(self, point: Point) -> bool:
        state = self.state
        if self.break_even_iterations == math.inf:
            return False
        if state.policy.force_quantized_copy:
            return True
        has_warm_start = should_warm_start(self.problem, state.policy)
        min_iterations = 0 if has_warm_start else MIN_COLD_START_STEPS - state.n_steps
        iterations = state.estimate_remaining_iterations(point, self.compute_tolerance(point.value))
        return max(min_iterations, iterations) > self.break_even_iterations

    def _try_quantization(self, point: Point) -> Point:
        """Return `point` evaluated on the copy, or unchanged if the copy is inaccurate there."""
        self.break_even_iterations = math.inf
        design = None if self.design is None else self.design.to_quantized()
        if design is None:
            return point
        self._enable_quantization(design)
        quantized_point = self.evaluate(point.W)
        if not abs(quantized_point.value - point.value) < MAX_RELATIVE_ERROR * point.value:
            self._disable_quantization()
            return point
        self.value_offset = point.value - quantized_point.value
        return quantized_point._replace(value=point.value)

    def _set_anchor(self, point: Point, exact_point: Point) -> Point:
        """Correct the objective so that its gradient at `point` is that of `exact_point`.

        The returned point retains the value of `point`, because the stall test would misinterpret
        a discontinuity in F.
        """
        exact_gradient = exact_point.gradient.astype(np.float32, copy=False)
        exact_point = exact_point._replace(W=point.W, gradient=exact_gradient)
        is_accurate = abs(exact_point.value - point.value) < MAX_RELATIVE_ERROR * exact_point.value
        if self.quantized_loss is None or not is_accurate:
            self._disable_quantization()
            return exact_point
        difference = exact_gradient - point.gradient
        if self.gradient_correction is None:
            self.gradient_correction = difference
        else:
            self.gradient_correction = self.gradient_correction + difference
        self.value_offset -= compute_inner_product(difference, point.W, self.n_threads)
        self.min_trusted_value = (1 - MAX_RELATIVE_DECREASE_AFTER_ANCHOR) * point.value
        return exact_point._replace(value=point.value)

    def _enable_quantization(self, design: DenseDesign) -> None:
        record_phase("number format", "16-bit X")
        self.quantized_loss = QuantizedLoss(self.problem, design, self.state.policy)
        self.state.quantized_problem = self.quantized_loss.problem

    def _disable_quantization(self) -> None:
        record_phase("number format", "float32")
        self.quantized_loss = None
        self.state.quantized_problem = None
