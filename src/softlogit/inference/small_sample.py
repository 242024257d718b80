"""Degrees of freedom for a sandwich variance, which is biased and noisy if few units inform it.

The variance of a contrast is approximated by a scaled chi-square with the same mean and variance
(Satterthwaite), and that of several contrasts by a Wishart matrix (Hotelling). `unit_moments.py`
computes those moments. They hold no rows, so they can be pickled.
docs/references.md has the sources.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.linalg import orth
from scipy.special import stdtrit

from softlogit.array_types import FloatArray, Mask

# A direction is unreplicated (determined by one unit) if its expected sandwich variance is below
# this fraction of its true variance.
UNREPLICATED_EIGENVALUE = 1e-7
# A contrast has no standard error if unreplicated directions exceed this fraction of its variance.
MAX_UNREPLICATED_FRACTION = 0.05
# A contrast has no standard error if its expected sandwich variance is below this fraction of its
# variance in the replicated directions.
MIN_EXPECTED_FRACTION = 0.1
# The quantile of the t distribution that is exact after the df are adjusted for the sandwich's
# bias.
CALIBRATED_QUANTILE = 0.975


@dataclass(frozen=True, eq=False)
class SandwichMoments:
    """The first two moments of a sandwich covariance, under the fitted model."""

    whitening: FloatArray
    """Shape (n_parameters, rank). It maps a contrast to coordinates of unit true covariance."""
    expected_fractions: FloatArray
    """Shape (rank,). The expected sandwich, which is diagonal in the whitened coordinates."""
    to_coefficients: FloatArray
    """Shape (rank, n_coefficients). Maps whitened contrasts to standardized coefficient weights."""
    variance_products: FloatArray
    """Shape (n_coefficients, n_coefficients). Entry (j, k) is the sum over the units of the
    fraction of coefficient j's variance times that of k's. Its diagonal is about 1 / df."""
    max_df: float

    @property
    def is_replicated(self) -> Mask:
        return self.expected_fractions > UNREPLICATED_EIGENVALUE

    def compute_df(self, contrasts: FloatArray, ignores_unreplicated: bool = False) -> FloatArray:
        """Return the t degrees of freedom of each row of `contrasts`, or NaN if it is unreplicated.

        Set `ignores_unreplicated` for averages, whose covariate sampling variance covers the
        unreplicated directions.
        """
        whitened_contrasts = contrasts @ self.whitening
        squared_contrasts = np.square(whitened_contrasts)
        replicated_variances = squared_contrasts @ self.is_replicated
        is_constant = ~(replicated_variances > 1e-20 * squared_contrasts.sum(axis=1))
        replicated_variances[is_constant] = np.inf
        fractions = squared_contrasts @ self.expected_fractions / replicated_variances

        weight_fractions = np.square(whitened_contrasts @ self.to_coefficients)
        weight_fractions /= weight_fractions.sum(axis=1, keepdims=True).clip(1e-300)
        concentration = np.einsum(
            "ij,ij->i", weight_fractions @ self.variance_products, weight_fractions
        )
        satterthwaite_df = np.clip(fractions / concentration.clip(1e-300), 1, self.max_df)
        df = _adjust_df_for_bias(satterthwaite_df, fractions.clip(MIN_EXPECTED_FRACTION))
        df = np.where(fractions < MIN_EXPECTED_FRACTION, np.nan, np.minimum(df, self.max_df))
        df[is_constant] = self.max_df
        if not ignores_unreplicated:
            unreplicated_variances = squared_contrasts @ ~self.is_replicated
            df[
                unreplicated_variances > MAX_UNREPLICATED_FRACTION * squared_contrasts.sum(axis=1)
            ] = np.nan
        return df

    def compute_hotelling_parameters(self, hypothesis: FloatArray) -> tuple[float, float]:
        """Return (scale, df) such that scale times the Wald statistic is Hotelling's T² on df.

        `hypothesis` must have linearly independent rows. `scale` and `df` are NaN if a single unit
        determines any contrast in `hypothesis`.
        """
        basis = np.linalg.qr((hypothesis @ self.whitening).T)[0].T
        n_constraints = len(hypothesis)
        unreplicated_basis = basis[:, ~self.is_replicated]
        if (
            unreplicated_basis.size
            and np.linalg.norm(unreplicated_basis, 2) ** 2 > MAX_UNREPLICATED_FRACTION
        ):
            return np.nan, np.nan
        fractions = np.linalg.eigvalsh(basis * self.expected_fractions @ basis.T)
        if len(basis) < n_constraints or fractions[0] < MIN_EXPECTED_FRACTION:
            return np.nan, np.nan
        scale = float(1 / np.mean(1 / fractions))

        weights = orth((basis @ self.to_coefficients).T)
        projector = weights @ weights.T
        weight_fractions = projector.diagonal()
        total_variance = weight_fractions @ self.variance_products @ weight_fractions
        total_variance += np.sum(np.square(projector) * self.variance_products)
        df = scale * n_constraints * (n_constraints + 1) / total_variance
        return scale, float(min(df, self.max_df))

    def get_unreplicated_directions(self) -> FloatArray:
        """Return columns that span the changes of the parameters that affect only one unit."""
        return self.whitening[:, ~self.is_replicated]


def _adjust_df_for_bias(df: FloatArray, expected_fractions: FloatArray) -> FloatArray:
    """Return `df` adjusted for the bias of the sandwich variance.

    At `CALIBRATED_QUANTILE`, the t quantile for the adjusted df equals the t quantile for `df`
    divided by sqrt(`expected_fractions`). A table's intervals and p values therefore depend only on
    its coef, se and df columns.
    """
    inverse_df, log_quantiles = _tabulate_t_quantiles()
    targets = np.interp(1 / df, inverse_df, log_quantiles) - np.log(expected_fractions) / 2
    return np.asarray(1 / np.interp(targets, log_quantiles, inverse_df).clip(1e-300))


@cache
def _tabulate_t_quantiles() -> tuple[FloatArray, FloatArray]:
    """Return a grid of 1 / df and the log t quantiles, which are nearly linear in 1 / df."""
    inverse_df = np.linspace(1e-12, 1.6, 800)
    return inverse_df, np.log(stdtrit(1 / inverse_df, CALIBRATED_QUANTILE))
