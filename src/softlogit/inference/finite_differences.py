"""Numerical derivatives of the columns of a formula with respect to one variable."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from softlogit.array_types import FloatArray, IndexArray, RowIndexer

# The step of a central difference, relative to the variable's magnitude or standard deviation.
RELATIVE_STEP = 1e-5
# The magnitude that sets the step is at least this fraction of the standard deviation.
MIN_RELATIVE_MAGNITUDE = 1e-6
# The larger fractions that are tried where the variable is 0, as they have less roundoff error.
RELATIVE_MAGNITUDES_AT_ZERO = (1, 1e-2, 1e-4)
# One of those is used if multiplying its step by 4 changes the derivative by at most this fraction.
MAX_CHANGE_AT_ZERO = 1e-5
N_TRIAL_ROWS = 64
# A derivative is undetermined if multiplying the step by 4 changes it by more than this fraction,
# and by more than NEGLIGIBLE_FRACTION of the slope over one standard deviation.
MAX_DERIVATIVE_CHANGE = 0.01
NEGLIGIBLE_FRACTION = 1e-6


@dataclass(frozen=True, eq=False)
class FiniteDifferences:
    """The difference quotients of `evaluate(values, rows)` at the `values` of the variable.

    `evaluate` returns a dense or sparse matrix, with a row for each of `rows` of the data. `bounds`
    is the observed range of the variable. Steps are clipped to it, as it is the domain of a spline.
    """

    evaluate: Callable[[FloatArray, RowIndexer], Any]
    values: FloatArray
    bounds: tuple[float, float]
    standard_deviation: float
    rows: RowIndexer = slice(None)

    def compute_derivative(self) -> Any:
        """Return the derivative, which is 0 where the variable is missing, or None if undetermined.

        The step shrinks near 0, where a logarithm has high curvature.
        """
        x, (low, high), scale = self.values, self.bounds, self.standard_deviation
        steps = RELATIVE_STEP * abs(x).clip(MIN_RELATIVE_MAGNITUDE * scale, scale)
        if (zero_rows := np.flatnonzero(x == 0)).size:
            steps[zero_rows] = self._choose_step_at_zero(zero_rows[:N_TRIAL_ROWS])
        derivative = self._compute_quotient(steps)
        change = derivative - self._compute_quotient(4 * steps)
        norms, change_norms = abs(derivative).sum(axis=0), abs(change).sum(axis=0)
        # The second term is for constant columns, whose derivative is only roundoff error.
        max_changes = MAX_DERIVATIVE_CHANGE * norms + NEGLIGIBLE_FRACTION * norms.max()
        if not (change_norms <= max_changes).all():
            # At a stationary point, such as that of x^2 at 0, the quotient is all truncation error.
            secant_norms = abs(self._compute_quotient(scale)).sum(axis=0)
            if not (change_norms <= max_changes + NEGLIGIBLE_FRACTION * secant_norms).all():
                return None
        # Richardson extrapolation. The error is of second order in the step, and of first order at
        # the ends of the range, where the difference is one-sided.
        is_one_sided = np.minimum(x - low, high - x) < steps / 2
        return derivative + change * np.where(is_one_sided, 1 / 3, 1 / 15)[:, None]

    def _choose_step_at_zero(self, zero_rows: IndexArray) -> float:
        """Return the largest step whose truncation error is small in `zero_rows`."""
        trial = replace(self, values=self.values[zero_rows], rows=zero_rows)
        for magnitude in RELATIVE_MAGNITUDES_AT_ZERO:
            step = RELATIVE_STEP * magnitude * self.standard_deviation
            derivative = trial._compute_quotient(step)
            change = derivative - trial._compute_quotient(4 * step)
            if abs(change).max() <= MAX_CHANGE_AT_ZERO * abs(derivative).max():
                return step
        return RELATIVE_STEP * MIN_RELATIVE_MAGNITUDE * self.standard_deviation

    def _compute_quotient(self, steps: FloatArray | float) -> Any:
        x, (low, high) = self.values, self.bounds
        steps = np.maximum(steps, 4 * np.spacing(abs(x)))
        x_lower = np.maximum(x - steps, np.minimum(x, low))
        x_upper = np.minimum(x + steps, np.maximum(x, high))
        inverse_steps = np.where(np.isnan(x), 0, 1 / (x_upper - x_lower))
        differences = self.evaluate(x_upper, self.rows) - self.evaluate(x_lower, self.rows)
        return differences * inverse_steps[:, None]
