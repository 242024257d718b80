"""Bounds on the spectrum, and the step sizes and rates that they imply for gradient descent."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from softlogit.analysis.spectrum.extreme_eigenvalues import compute_contraction_rate, divide_or_inf


class Interval(NamedTuple):
    """A lower and an upper bound, `low` and `high`."""

    low: float
    high: float

    def __repr__(self) -> str:
        return f"({self.low:.6g}, {self.high:.6g})"


class StepRange(NamedTuple):
    """The range of step sizes that achieve a contraction rate.

    Attributes
    ----------
    reachable : bool or None
        None if the bounds on the spectrum are too wide to decide.
    low, high : float or None
        Every step size in [low, high] achieves the rate. Both are None unless `reachable`.
    """

    reachable: bool | None
    low: float | None = None
    high: float | None = None


def steps_for_rate(rate: float, lambda_min: Interval, lambda_max: Interval) -> StepRange:
    """Return the step sizes with a contraction rate of at most `rate`.

    `lambda_min` and `lambda_max` are intervals that contain the Hessian's extreme eigenvalues.
    """
    if not 0 <= rate < 1:
        raise ValueError(f"rate must be in [0, 1); got {rate!r}.")
    low = divide_or_inf(1 - rate, lambda_min.low)
    high = divide_or_inf(1 + rate, lambda_max.high)
    if low <= high and low < math.inf:
        return StepRange(True, low, high)
    is_unreachable = (1 - rate) * lambda_max.low > (1 + rate) * lambda_min.high
    return StepRange(False if is_unreachable else None)


@dataclass(frozen=True)
class SpectralBounds:
    """Intervals that contain the extreme eigenvalues of the Hessian at a point W.

    If W is the optimum, `step`, `rate` and `iterations` are valid in a neighborhood of it.

    Attributes
    ----------
    lambda_min, lambda_max, condition_number : Interval
        Bounds on the smallest and the largest eigenvalue, and on their ratio.
    lipschitz : float
        An upper bound on the largest eigenvalue at every W, so a step size of 1 / `lipschitz`
        always decreases the objective.
    hessian_lipschitz : float
        An upper bound on |H(W) - H(V)| / |W - V| for all W and V.
    method : str
        "gram" or "rows".
    fit_intercept : bool
        Whether the Hessian includes the intercept.
    """

    lambda_min: Interval
    lambda_max: Interval
    condition_number: Interval
    lipschitz: float
    hessian_lipschitz: float
    method: str
    fit_intercept: bool

    @property
    def step(self) -> float:
        """The step size with the best contraction rate that the bounds guarantee."""
        low = self.lambda_min.low
        high = self.lambda_max.high
        # Without a positive lower bound, 2 / lambda_max would be at the stability limit.
        return divide_or_inf(2 if low > 0 else 1, low + high)

    @property
    def rate(self) -> float:
        """An upper bound on the factor by which one iteration with `step` multiplies the error."""
        if not self.lambda_min.low > 0:
            return 1.0
        return compute_contraction_rate(self.step, self.lambda_min.low, self.lambda_max.high)

    def iterations(self, accuracy: float) -> float:
        """Return the number of iterations with `step` that multiply the error by `accuracy`.

        The result is infinite if the condition number has no finite upper bound.
        """
        if not 0 < accuracy < 1:
            raise ValueError(f"accuracy must be in (0, 1); got {accuracy!r}.")
        condition_number = self.condition_number.high
        if condition_number == math.inf:
            return math.inf
        return math.ceil(
            math.log(accuracy) / math.log1p(-2 / (max(condition_number, 1 + 1e-15) + 1))
        )

    def steps_for_rate(self, rate: float) -> StepRange:
        """Return the range of step sizes whose contraction rate is at most `rate`."""
        return steps_for_rate(rate, self.lambda_min, self.lambda_max)
