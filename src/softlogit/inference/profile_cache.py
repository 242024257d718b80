"""Profile-likelihood intervals and tests of a table's coefficients, cached by their arguments."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from softlogit import limits
from softlogit.array_types import FloatArray
from softlogit.inference.estimates import compute_quantile
from softlogit.inference.fit_state import Estimate
from softlogit.inference.linear_hypotheses import make_hypothesis
from softlogit.inference.profile_likelihood import ProfileLikelihood
from softlogit.kernels.runtime.blas_threads import single_threaded_blas
from softlogit.kernels.runtime.resources import get_default_thread_count

OLD_FORMAT_MESSAGE = (
    "This table was stored by an earlier release, without the outcomes that this call requires. "
    "Pass the training data to attach_data."
)


def is_within_profile_budget(estimate: Estimate) -> bool:
    """Return True if profiling every coefficient takes at most a few seconds."""
    n_parameters = len(estimate.covariance)
    is_small = len(estimate.X) * n_parameters**2 <= limits.MAX_DEFAULT_PROFILE_FLOPS
    return (
        is_small
        and n_parameters <= limits.MAX_DEFAULT_PROFILE_COEFFICIENTS
        and estimate.rows.outcomes is not None
    )


class Profiles(NamedTuple):
    """Runs constrained refits of `estimate`, and caches their output in `results`.

    `results` is pickled with the table, so `summary` works without the training rows.
    """

    estimate: Estimate
    is_firth: bool
    results: dict[Any, Any]

    def refit[Result](self, task: Callable[[ProfileLikelihood], Result]) -> Result:
        if self.estimate.rows.outcomes is None:
            raise ValueError(OLD_FORMAT_MESSAGE)
        with single_threaded_blas():
            return task(ProfileLikelihood(self.estimate, self.is_firth, get_default_thread_count()))

    def compute_intervals(self, level: float) -> FloatArray:
        """Return the lower and the upper bound of each coefficient, with a row for each."""
        estimate, quantile = self.estimate, compute_quantile(level)

        def find_bounds(likelihood: ProfileLikelihood) -> FloatArray:
            work = len(estimate.X) * len(estimate.covariance) ** 3
            if work > limits.MAX_PROFILE_FLOPS:
                raise ValueError(
                    "Profile intervals require n_rows * n_parameters**3 <= "
                    f"{limits.MAX_PROFILE_FLOPS:,}, because they refit the model about 10 times "
                    f'per coefficient; got {work:,}. Use method="wald".'
                )
            pairs = zip(estimate.contrasts, estimate.kinds, strict=True)
            return np.array(
                [likelihood.compute_interval(row, kind, quantile) for row, kind in pairs]
            )

        return np.array(self._get_or_refit(float(level), find_bounds))

    def compute_coefficient_ratios(self) -> FloatArray:
        """Return the likelihood-ratio statistic of each coefficient against 0."""

        def compute_ratios(likelihood: ProfileLikelihood) -> FloatArray:
            ratios = np.full(len(self.estimate.kinds), math.nan)
            for index in np.flatnonzero(self.estimate.kinds != "aliased"):
                ratios[index] = likelihood.compute_ratio(
                    make_hypothesis(self.estimate.contrasts[[index]])
                )
            return ratios

        return np.array(self._get_or_refit("coefficients", compute_ratios))

    def compute_overall_ratio(self, slopes_hypothesis: FloatArray) -> float:
        """Return the likelihood-ratio statistic against the intercept-only model."""
        return self._get_or_refit(
            "overall", lambda likelihood: likelihood.compute_ratio(slopes_hypothesis)
        )

    def _get_or_refit[Result](
        self, key: Any, task: Callable[[ProfileLikelihood], Result]
    ) -> Result:
        if key not in self.results:
            self.results[key] = self.refit(task)
        result: Result = self.results[key]
        return result
