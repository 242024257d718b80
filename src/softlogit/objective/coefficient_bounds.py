"""Lower and upper bounds on the coefficients."""

from typing import NamedTuple

import numpy as np

from softlogit.array_types import FloatArray, IndexArray


class CoefficientBounds(NamedTuple):
    """Bounds with the shape of W, (n_features + 1, n_outputs). The intercept's are infinite.

    The arrays may be read-only broadcast views.
    """

    lower: FloatArray
    upper: FloatArray

    def clip(self, W: FloatArray | float) -> FloatArray:
        """Return the feasible point that is nearest to `W`."""
        return np.minimum(np.maximum(W, self.lower), self.upper)

    def take(self, indices: IndexArray) -> CoefficientBounds:
        """Return the bounds of the rows `indices` of W."""
        return CoefficientBounds(self.lower[indices], self.upper[indices])

    def take_classes(self, classes: IndexArray) -> CoefficientBounds:
        """Return the bounds of `classes`. For two classes, they bound the difference of the two."""
        lower, upper = self.lower[:, classes], self.upper[:, classes]
        if len(classes) == 2:
            return CoefficientBounds(lower[:, 1:] - upper[:, :1], upper[:, 1:] - lower[:, :1])
        return CoefficientBounds(lower, upper)

    def rescale(self, column_scales: FloatArray) -> CoefficientBounds:
        """Return the equivalent bounds for X * `column_scales`, which are powers of two."""
        divisors = np.append(column_scales, 1.0)[:, None]
        with np.errstate(over="ignore"):
            return CoefficientBounds(self.lower / divisors, self.upper / divisors)

    def shift_to_feasible(self, W: FloatArray, shifts: FloatArray | float = 0.0) -> FloatArray:
        """Add to each row of `W` the constant nearest to `shifts` that makes the row feasible.

        With one column of `W` for each class, this does not change the probabilities.
        """
        to_lower, to_upper = self.lower - W, self.upper - W
        min_shifts = to_lower.max(axis=1, keepdims=True)
        shifts = np.minimum(np.maximum(shifts, min_shifts), to_upper.min(axis=1, keepdims=True))
        # W + (bound - W) can differ from the bound by a rounding error.
        return np.select(
            [shifts <= to_lower, shifts >= to_upper], [self.lower, self.upper], W + shifts
        )

    def project_gradient(self, W: FloatArray, gradient: FloatArray) -> FloatArray:
        """Return `gradient` with 0 where a bound prevents a step from `W` against it."""
        return np.where(np.where(gradient > 0, self.lower >= W, self.upper <= W), 0.0, gradient)

    def select_interior_features(self, W: FloatArray, features: IndexArray) -> IndexArray:
        """Return those of `features` that have a coefficient strictly between its bounds in `W`."""
        is_interior = (self.lower < W) & (self.upper > W)
        return np.asarray(features[is_interior.any(axis=1)[features]])

    def to_recession_cone(self) -> CoefficientBounds:
        """Return the bounds on the directions along which coefficients can diverge."""
        return CoefficientBounds(*(np.where(np.isfinite(bound), 0.0, bound) for bound in self))
