"""The description of how the rows with positive weight were sampled."""

import math
from typing import Any, NamedTuple

import numpy as np

from softlogit.array_types import FloatArray, IndexArray


class SampleTotals(NamedTuple):
    """The statistics of all rows of a Dask X, which no single process can compute from its rows."""

    n_clusters: int | None
    total_weight: float
    """The sum of the user's weights."""
    max_weight: float


class SamplingDesign(NamedTuple):
    """The independent units of a sample, which are clusters or else rows, and their strata."""

    cov_type: str
    weight_type: str | None = None
    """One of "frequency", "sampling" and "trials", or None if there are no weights."""
    has_soft_labels: bool = False
    """True if y holds proportions that are not counts, so the loss is not a log-likelihood."""
    weights: FloatArray | None = None
    """The user's weight of each row, without the row totals of a matrix of counts."""
    df_method: str = "satterthwaite"
    has_counts: bool = False
    """True if a row can hold several draws: y is counts, or proportions with numbers of trials."""
    clusters: IndexArray | None = None
    """The index of each row's cluster."""
    strata: IndexArray | None = None
    """The index of each row's stratum, for cov_type="design"."""
    stratum_sizes: IndexArray | None = None
    """The number of units sampled in each stratum, including those of weight 0."""
    totals: SampleTotals | None = None
    """None unless the arrays with a value for each row cover only part of the rows, or none."""

    def take_rows(self, rows: IndexArray) -> SamplingDesign:
        """Return the design of `rows`, with their clusters renumbered. `totals` must be set."""
        arrays: Any = self.weights, self.clusters, self.strata
        weights, clusters, strata = (None if values is None else values[rows] for values in arrays)
        if clusters is not None:
            clusters = np.unique(clusters, return_inverse=True)[1]
        return self._replace(weights=weights, clusters=clusters, strata=strata)

    def to_state(self) -> dict[str, Any]:
        """Return the stored fields. A design with `totals` is never stored."""
        return {name: value for name, value in self._asdict().items() if name != "totals"}

    @property
    def max_weight(self) -> float:
        if self.totals is not None:
            return self.totals.max_weight
        return 1.0 if self.weights is None else float(self.weights.max())

    @property
    def n_clusters(self) -> int | None:
        if self.totals is not None:
            return self.totals.n_clusters
        return None if self.clusters is None else int(self.clusters.max()) + 1

    @property
    def n_strata(self) -> int:
        return 1 if self.stratum_sizes is None else len(self.stratum_sizes)

    @property
    def frequencies(self) -> FloatArray | None:
        """The number of identical rows that each row represents, or None if it is always 1."""
        return self.weights if self.weight_type == "frequency" else None

    @property
    def samples_covariates(self) -> bool:
        """True if an average over the rows estimates a population mean, with its own error."""
        return self.cov_type in ("cluster", "design")

    def count_observations(self, n_rows: int) -> float:
        if self.totals is not None and self.weight_type == "frequency":
            return self.totals.total_weight
        return n_rows if self.frequencies is None else float(self.frequencies.sum())

    def get_units(self, n_rows: int) -> IndexArray:
        """Return the index of each row's unit."""
        return np.arange(n_rows) if self.clusters is None else self.clusters

    def get_unit_strata(self) -> IndexArray | None:
        """Return the index of each unit's stratum, or None unless cov_type is "design"."""
        if self.strata is None or self.clusters is None:
            return self.strata
        unit_strata = np.empty(self.clusters.max() + 1, np.intp)
        unit_strata[self.clusters] = self.strata
        return unit_strata

    def compute_design_df(self, n_rows: int) -> float:
        """Return the number of units minus the number of strata, which bounds a sandwich's rank."""
        return (self.n_clusters or self.count_observations(n_rows)) - self.n_strata

    def compute_residual_df(self, n_rows: int, n_terms: int) -> float:
        """Return the degrees of freedom of df_method="residual", for `n_terms` terms per class."""
        if not self.samples_covariates:
            return math.inf
        design_df = self.compute_design_df(n_rows)
        if self.cov_type == "design" and n_terms <= design_df:
            return design_df + 1 - n_terms
        return design_df

    def compute_variance_multiplier(self, n_rows: int, n_parameters: int) -> float:
        """Return the finite-sample multiplier of the sandwich that `cov_type` defines."""
        if self.cov_type in ("HC0", "design"):
            return 1.0
        n_observations = self.count_observations(n_rows)
        if not n_observations > n_parameters:
            raise ValueError(
                f"cov_type={self.cov_type!r} requires more rows than the {n_parameters} "
                f"coefficients; got {n_observations:g} rows."
            )
        residual_count = n_observations - n_parameters
        if self.n_clusters is None:
            return n_observations / residual_count
        return self.n_clusters / (self.n_clusters - 1) * (n_observations - 1) / residual_count
