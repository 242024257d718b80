"""The joint covariance of margins or marginal effects, stored as factors."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from softlogit.array_types import FloatArray, IndexArray
from softlogit.inference.small_sample import SandwichMoments


@dataclass(frozen=True, eq=False)
class AverageCovariance:
    """The first-order errors of a table of averages. The field names are keys of the pickle format.

    The matrix itself is quadratic in the number of terms, so it is computed only on request.
    """

    gradients: FloatArray
    """Shape (n_classes, n_terms, n_parameters): the derivatives by the flattened W."""
    parameter_covariance: FloatArray
    moments: SandwichMoments | None
    covariate_df: FloatArray | None = None
    """Shape (n_terms,). None if the errors are conditional on the covariates."""
    unit_totals: FloatArray | None = None
    """Shape (n_classes, n_terms, n_units): a factor of the covariance that includes the sampling of
    the covariates. None if the errors are conditional, or if it exceeded the size limit."""

    def compute_errors(
        self, total_variances: FloatArray | None = None
    ) -> tuple[FloatArray, FloatArray | None]:
        """Return each entry's standard error and its Satterthwaite df, which need `moments`.

        `total_variances` replaces the squared row norms of `unit_totals`.
        """
        shape, gradients = self.gradients.shape[:2], _merge_table_axes(self.gradients)
        variances = np.einsum("ij,ij->i", gradients @ self.parameter_covariance, gradients)
        variances = np.maximum(variances, 0).reshape(shape)
        if self.moments is None:
            return np.sqrt(variances), None
        if self.covariate_df is None:
            return np.sqrt(variances), self.moments.compute_df(gradients).reshape(shape)
        if total_variances is None:
            total_variances = np.square(self._get_unit_totals()).sum(axis=2)
        # This is the harmonic mean of the two df, weighted by their fractions of the variance.
        fractions = np.minimum(variances, total_variances) / total_variances.clip(1e-300)
        model_df = self.moments.compute_df(gradients, ignores_unreplicated=True).reshape(shape)
        df = 1 / (fractions / model_df + (1 - fractions) / self.covariate_df)
        return np.sqrt(total_variances), df

    def compute_matrix(self) -> FloatArray:
        """Return the covariance matrix of the flattened table."""
        if self.covariate_df is not None:
            totals = _merge_table_axes(self._get_unit_totals())
            return np.asarray(totals @ totals.T)
        gradients = _merge_table_axes(self.gradients)
        matrix = gradients @ self.parameter_covariance @ gradients.T
        return np.asarray((matrix + matrix.T) / 2)

    def combine_terms(self, term_pairs: IndexArray, derivatives: FloatArray) -> AverageCovariance:
        """Return the covariance of functions of two terms each, within each class.

        `term_pairs` has shape (2, n_functions). `derivatives`, of shape (n_classes, 2,
        n_functions), holds the partial derivatives by those terms.
        """

        def combine_factors(factors: FloatArray) -> FloatArray:
            return np.asarray((factors[:, term_pairs] * derivatives[..., None]).sum(axis=1))

        combination = replace(self, gradients=combine_factors(self.gradients))
        if self.covariate_df is None:
            return combination
        return replace(
            combination,
            covariate_df=self.covariate_df[term_pairs].min(axis=0),
            unit_totals=combine_factors(self._get_unit_totals()),
        )

    def to_state(self) -> dict[str, Any]:
        """Return the fields as NumPy and built-in types, with no value for any sampling unit."""
        state = vars(self) | {"moments": self.moments and vars(self.moments)}
        if self.unit_totals is not None:
            factor = np.linalg.qr(_merge_table_axes(self.unit_totals).T, "r").T
            state["unit_totals"] = factor.reshape(*self.gradients.shape[:2], factor.shape[1])
        return state

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> AverageCovariance:
        moments: Any = state["moments"] and SandwichMoments(**state["moments"])
        return replace(cls(**state), moments=moments)

    def _get_unit_totals(self) -> FloatArray:
        if self.unit_totals is None:
            raise ValueError(
                "The covariance of averages under clusters or a survey design requires a value for "
                f"each sampling unit and each of the {self.gradients[..., 0].size:,} estimates, "
                "which exceeded the size limit. Pass fewer values in at and by."
            )
        return self.unit_totals


def _merge_table_axes(factors: FloatArray) -> FloatArray:
    return factors.reshape(-1, factors.shape[2])
