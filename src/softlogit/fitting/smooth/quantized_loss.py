"""The loss on a 16-bit copy of X, in integer arithmetic while that is accurate."""

import math

import numpy as np

from softlogit.array_types import FloatArray
from softlogit.cost_model import should_use_int16
from softlogit.designs.dense import DenseDesign
from softlogit.fitting.smooth.policy import SolverPolicy
from softlogit.kernels.linalg.vector_ops import (
    add_ridge,
    cast_array,
    compute_inner_product,
    compute_linear_combination,
)
from softlogit.kernels.loss.int16_pass import Int16Pass
from softlogit.kernels.runtime.tracing import record_phase
from softlogit.objective.problem import Problem
from softlogit.records import replace_fields

# The approximate number of rows from which the column moments are estimated.
MOMENT_SAMPLE_ROWS = 64
# The sums of the int16 pass retain the float32 rounding error of their largest residuals. So the
# pass is reinitialized when the loss is this fraction of its maximum, as on nearly separable data.
MIN_LOSS_FRACTION = 1 / 256
# For a step s with the rounding error e, float32 replaces int16 if e'H e exceeds this fraction of
# s'H s. That occurs on ill-conditioned data, whose steps follow directions of low curvature.
MAX_NOISE_FRACTION = 1e-3
# Each thread of the int16 pass has its own float32 gradient. Together they may take
# MAX_TOTAL_GRADIENT_BYTES, or MAX_GRADIENT_BYTES_PER_THREAD each. The float32 pass needs none.
MAX_TOTAL_GRADIENT_BYTES = 2**26
MAX_GRADIENT_BYTES_PER_THREAD = 2**20


class QuantizedLoss:
    """The loss of `original_problem` with X replaced by `design`, its 16-bit copy."""

    def __init__(
        self, original_problem: Problem, design: DenseDesign, policy: SolverPolicy
    ) -> None:
        self.problem = replace_fields(original_problem, design=design)
        self.design = design
        max_bytes = max(MAX_TOTAL_GRADIENT_BYTES / design.n_threads, MAX_GRADIENT_BYTES_PER_THREAD)
        self.uses_int16 = (
            policy.use_int16_arithmetic
            and should_use_int16(design.n_features, original_problem.n_outputs)
            and 4 * design.n_features * original_problem.n_outputs <= max_bytes
        )
        self.int16_pass: Int16Pass | None = None
        self.last_W: FloatArray
        self.last_penalized_gradient: FloatArray
        self.max_loss = 0.0

    def compute_loss_and_gradient(self, W: FloatArray) -> tuple[float, FloatArray]:
        if not self.uses_int16:
            return self.problem.compute_loss_and_gradient(W)
        if self.int16_pass is None:
            return self._reinitialize_int16_pass(W)
        previous_W, previous_gradient = self.last_W, self.last_penalized_gradient
        loss, gradient = self._run_int16_pass(self.int16_pass, W)
        if not MIN_LOSS_FRACTION * self.max_loss <= loss < math.inf:
            return self._reinitialize_int16_pass(W)

        # The curvatures p (1 - p) of one class sum to about that class's fraction of the loss.
        noise = self.int16_pass.logit_variance * loss / self.problem.n_outputs
        n_threads = self.design.n_threads
        step = compute_linear_combination([1, -1], [W, previous_W], np.empty_like(W), n_threads)
        gradients = [self.last_penalized_gradient, previous_gradient]
        change = compute_linear_combination([1, -1], gradients, previous_gradient, n_threads)
        curvature = compute_inner_product(step, change, n_threads)
        if noise > MAX_NOISE_FRACTION * abs(curvature) > 0:
            record_phase("number format", "16-bit X")
            self.uses_int16 = False
            self.int16_pass = None
            return self.problem.compute_loss_and_gradient(W)
        return loss, gradient

    def _reinitialize_int16_pass(self, W: FloatArray) -> tuple[float, FloatArray]:
        """Create a new int16 pass, and return the loss and gradient at `W`."""
        record_phase("number format", "16-bit integers")
        design, targets = self.design, self.problem.targets.float32_view
        sample = design.array[:: len(design.array) // MOMENT_SAMPLE_ROWS + 1]
        self.max_loss = 0.0
        self.int16_pass = None  # This frees the old sums before the allocation.
        self.int16_pass = Int16Pass(design.view, sample, targets, W.shape[1], design.n_threads)
        # The first pass rounds all of W to 16 bits, and the second corrects that error.
        self._run_int16_pass(self.int16_pass, W)
        return self._run_int16_pass(self.int16_pass, W)

    def _run_int16_pass(self, int16_pass: Int16Pass, W: FloatArray) -> tuple[float, FloatArray]:
        self.problem.pass_counter.n_passes += 1
        loss, gradient = int16_pass.compute_loss_and_gradient(W)
        if not self.problem.intercept:
            gradient[-1] *= 0
        self.max_loss = max(self.max_loss, loss) if math.isfinite(loss) else math.inf
        self.last_W = W
        self.last_penalized_gradient = cast_array(gradient, gradient.dtype, self.design.n_threads)
        add_ridge(self.problem.ridge, W, self.last_penalized_gradient, self.design.n_threads)
        return loss, gradient
