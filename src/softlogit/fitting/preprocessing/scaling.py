"""Centering and scaling, so that the units and origins of X cost the solver no precision.

Scales are powers of two, so multiplying by them is exact.
"""

import math
from dataclasses import replace

import numpy as np

from softlogit.array_types import FloatArray, IndexArray
from softlogit.fitting.preprocessing.constant_columns import (
    find_nearly_constant_columns,
    select_uninformative_columns,
)
from softlogit.kernels.data.column_statistics import compute_power_of_two_scales
from softlogit.kernels.linalg.compensated_product import multiply_compensated
from softlogit.kernels.linalg.vector_ops import center_rows
from softlogit.objective.penalties import replace_bounds
from softlogit.objective.problem import Problem
from softlogit.records import replace_fields

# Logit terms up to this magnitude have rounding errors below 1e-12, which are negligible.
MAX_CANCELED_MAGNITUDE = 4500
NO_COLUMNS: IndexArray = np.zeros(0, np.intp)


class CoordinateTransform:
    """The centering and scaling that map the user's coordinates to the solver's.

    `problem` has the design (X - center) * scale and the objective F / objective_scale.
    """

    is_decorrelated = False
    """Whether some columns have been replaced by combinations."""
    collinear_columns: IndexArray = NO_COLUMNS
    """The columns treated as collinear although their rounding error could hide a signal."""

    def __init__(
        self, original_problem: Problem, roundoff_columns: IndexArray = NO_COLUMNS
    ) -> None:
        """Center and scale `original_problem`.

        `roundoff_columns` are the indices of columns that contain only rounding error. They are set
        to 0.
        """
        design = original_problem.design
        targets = original_problem.targets
        objective_scale = 2.0 ** (math.frexp(targets.get_max_weight())[1] - 1)
        self.objective_scale = objective_scale
        if objective_scale != 1:
            targets = targets.apply_transform(
                lambda shard_targets: replace(
                    shard_targets, weights=np.asarray(shard_targets.weights) / objective_scale
                )
            )
        self.scale, is_unscaled = compute_power_of_two_scales(
            design.column_max_abs, original_problem.ridge, objective_scale
        )
        self.center = (
            design.estimate_centers() if original_problem.intercept else np.zeros(len(self.scale))
        )
        self.centered_columns = self.center.nonzero()[0]
        self.is_identity = is_unscaled and not self.centered_columns.size
        scaled_design = design.center_and_scale(self.center, self.scale)
        penalty = original_problem.penalty.rescale(self.scale, objective_scale)
        if not is_unscaled and penalty.bounds is not None:
            penalty = replace_bounds(penalty, penalty.bounds.rescale(self.scale))
        self.problem = original_problem
        if (
            scaled_design is not design
            or penalty is not original_problem.penalty
            or objective_scale != 1
        ):
            self.problem = replace_fields(
                original_problem, design=scaled_design, targets=targets, penalty=penalty
            )
        if (
            nearly_constant_columns := find_nearly_constant_columns(original_problem, self.center)
        ).size:
            roundoff_columns = np.union1d(
                roundoff_columns,
                select_uninformative_columns(self.problem, nearly_constant_columns),
            )
        if roundoff_columns.size:
            scale = self.scale.copy()
            scale[roundoff_columns] = 0
            self.problem = replace(self.problem, design=design.center_and_scale(self.center, scale))

    def to_solver(self, W: FloatArray) -> FloatArray:
        """Return `W` in the solver's coordinates.

        The intercept is computed with compensated arithmetic, so a round trip measures the rounding
        error of `to_user`.
        """
        if self.is_identity:
            return W.astype(np.float64)
        W_scaled: FloatArray = W / np.append(self.scale, 1.0)[:, None]
        if self.centered_columns.size:
            weights = np.append(self.center[self.centered_columns], 1.0)
            terms = W[np.append(self.centered_columns, -1)]
            if W.shape[1] > 1:
                # Subtract the first class: a component common to all classes may be large, and does
                # not affect the probabilities.
                first_class = np.broadcast_to(terms[:, :1], terms.shape)
                weights = np.append(weights, -weights)
                terms = np.vstack([terms, first_class])
            W_scaled[-1] = multiply_compensated(weights[None], terms)[0]
            center_rows(W_scaled[-1:])
        return W_scaled

    def has_cancellation(self, W: FloatArray) -> bool:
        """Return whether the logits of `W` suffer catastrophic cancellation in the user's units."""
        if self.is_decorrelated or not self.centered_columns.size:
            return self.is_decorrelated
        scaled_centers = self.center[self.centered_columns] * self.scale[self.centered_columns]
        return bool(
            (abs(scaled_centers) @ abs(W[self.centered_columns])).max() > MAX_CANCELED_MAGNITUDE
        )

    def unscale_gradient(self, gradient: FloatArray) -> FloatArray:
        """Return `gradient` with respect to the coefficients in the user's units."""
        user_gradient: FloatArray = gradient / np.append(self.scale, 1.0)[:, None]
        user_gradient[:-1] += np.outer(self.center, gradient[-1])
        return user_gradient

    def to_user(self, W: FloatArray) -> FloatArray:
        """Return `W` in the user's units."""
        if self.is_identity:
            return W.astype(np.float64)
        W_scaled: FloatArray = W * np.append(self.scale, 1.0)[:, None]
        if self.centered_columns.size:
            weights = np.append(-self.center[self.centered_columns], 1.0)
            W_scaled[-1] = multiply_compensated(
                weights[None], W_scaled[np.append(self.centered_columns, -1)]
            )[0]
        return W_scaled
