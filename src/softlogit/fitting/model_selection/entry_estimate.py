"""An estimate of the C at which columns enter, from each column's gradient g and curvature h.

With a lasso l and a ridge r at C = 1, column j alone decreases the objective by (|g_j| - l_j / C)^2
/ (2 (h_j + r_j / C)).
"""

from bisect import bisect

import numpy as np

from softlogit.array_types import FloatArray
from softlogit.fitting.model_selection.score_test import center_squares, sum_column_moments
from softlogit.objective.problem import Problem

# C and 1 / C must both be finite in float64, with a margin of a few search steps.
MAX_C_EXPONENT = 298
# Columns have entered once they achieve this fraction of their unpenalized decrease.
ENTRY_DECREASE_FRACTION = 0.01
# A penalty below this fraction of its column's curvature is smaller than the rounding error.
NEGLIGIBLE_PENALTY_FRACTION = 1e-16


class EntryEstimate:
    """A quadratic model of the objective around `W`, which predicts the C at which columns enter.

    `problem` has the penalty of C = 1. An exponent is log10(C).
    """

    def __init__(self, problem: Problem, W: FloatArray) -> None:
        self.loss, gradient = problem.compute_loss_and_gradient(W)
        if (bounds := problem.penalty.bounds) is not None:
            gradient = bounds.project_gradient(W, gradient)
        class_totals = problem.targets.compute_class_totals()
        proportions = class_totals / class_totals.sum()
        moments = problem.sum_over_shards(
            lambda shard: sum_column_moments(shard, shard.targets.weights)
        )
        curvatures = center_squares(problem, moments, problem.targets.total_weight) * (
            proportions @ (proportions * (1 - proportions))
        )
        can_enter = curvatures > 0
        can_enter[problem.find_unpenalized_features()] = False
        columns = np.flatnonzero(can_enter)
        self.curvatures = curvatures[columns]
        self.ridge = problem.ridge[columns]
        self.lasso = problem.penalty.lasso[columns]
        self.gradients = np.linalg.norm(gradient[columns], axis=1)

    def predict_decrease(self, C: float) -> float:
        """Return the predicted decrease of the objective at `C`, summed over the columns."""
        excess = (self.gradients - self.lasso / C).clip(0)
        return min(float(np.sum(excess**2 / (self.curvatures + self.ridge / C))) / 2, self.loss)

    def find_entry_exponent(self, exponent_step: float) -> float:
        """Return the last multiple of `exponent_step` before columns enter, or 0 if none does."""
        if not (entry_threshold := ENTRY_DECREASE_FRACTION * self.predict_decrease(np.inf)):
            return 0.0
        max_steps = int(MAX_C_EXPONENT / exponent_step)
        steps = range(-max_steps, max_steps + 1)
        n_steps_before_entry = bisect(
            steps,
            entry_threshold,
            key=lambda step: self.predict_decrease(10.0 ** (step * exponent_step)),
        )
        return exponent_step * steps[max(n_steps_before_entry - 1, 0)]

    def compute_max_exponent(self) -> float:
        """Return the exponent above which the penalty of every column is negligible."""
        relative_penalties = self.ridge / self.curvatures + self.lasso / np.sqrt(self.curvatures)
        return float(
            np.log10(relative_penalties.max(initial=0) / NEGLIGIBLE_PENALTY_FRACTION).clip(
                -MAX_C_EXPONENT, MAX_C_EXPONENT
            )
        )
