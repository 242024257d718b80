"""Margins and marginal effects on a Dask X, as weighted means of the shards' own averages."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from softlogit.array_types import FloatArray, IndexArray, RowIndexer
from softlogit.designs.sums import Sums
from softlogit.inference.average_errors import (
    AverageArrays,
    AverageCollector,
    UnitContributions,
    UnitVariances,
    compute_covariate_df,
)
from softlogit.inference.fit_state import Estimate
from softlogit.inference.marginal_effects import STATUS_PRECEDENCE, Average, make_undefined_average
from softlogit.inference.matrix_variables import Effects, MatrixVariables
from softlogit.inference.sample import Groups, GroupSum
from softlogit.inference.sandwich import center_products, sum_unit_products

# The maximum order of the covariance matrix of averages that each worker sends (128 MiB).
MAX_COVARIANCE_ORDER = 4096

type AverageFunction = Callable[[MatrixVariables], list[Effects]]


class _WeightedAverage(NamedTuple):
    """An `Average` times the total weight of its rows. `+` merges those of disjoint rows."""

    value: FloatArray
    jacobian: FloatArray
    status: str

    def __add__(self, other: Any) -> _WeightedAverage:
        status = max(self.status, other.status, key=STATUS_PRECEDENCE.index)
        return _WeightedAverage(self.value + other.value, self.jacobian + other.jacobian, status)


class ShardedAverageCollector(AverageCollector):
    """Computes the averages of `variables` over a Dask X in one round, and collects them.

    With clusters or a survey design, their errors take a second sum, over the sampling units.
    """

    def __init__(self, estimate: Estimate, variables: MatrixVariables) -> None:
        super().__init__(estimate)
        self.variables = variables
        self.total_weight = 0.0
        self.compute_shard_effects: Callable[[Estimate], list[Effects]] = lambda shard_estimate: []

    def compute_effects(
        self, discrete: bool, factors: Any, grid: list[dict[Any, Any]], row_sets: list[RowIndexer]
    ) -> Iterator[Effects]:
        """Return `Variables.compute_effects`. `row_sets` must select all rows."""
        return iter(
            self._average_shards(
                lambda variables: list(
                    variables.compute_effects(discrete, factors, grid, row_sets)
                ),
                changes_columns=True,
            )
        )

    def compute_margins(
        self, grid: list[dict[Any, Any]], row_sets: list[RowIndexer]
    ) -> Iterator[Average]:
        """Return `Variables.compute_margins`. `row_sets` must select all rows."""
        (margins,) = self._average_shards(
            lambda variables: [Effects([], list(variables.compute_margins(grid, row_sets)), [])],
            changes_columns=bool(grid[0]),
        )
        return iter(margins.averages)

    def _average_shards(self, function: AverageFunction, changes_columns: bool) -> list[Effects]:
        bind_rows = self.variables.create_shard_binder(changes_columns)
        self.compute_shard_effects = lambda shard_estimate: function(bind_rows(shard_estimate))
        estimate = self.variables.estimate
        self.total_weight, totals, labels = estimate.sum_over_rows(
            partial(_weight_averages, self.compute_shard_effects)
        )

        def to_average(total: _WeightedAverage) -> Average:
            if np.isnan(total.value).any():
                return make_undefined_average(estimate, total.status)
            value, jacobian = total.value / self.total_weight, total.jacobian / self.total_weight
            return Average(value, jacobian, None, total.status)

        return [
            Effects(names, list(map(to_average, setting_totals)), notes)
            for setting_totals, (names, notes) in zip(totals, labels.value, strict=True)
        ]

    def build_arrays(self, order: Any) -> AverageArrays:
        sample = self.estimate.sharded_rows
        assert sample is not None
        if sample.sampling.samples_covariates and self.estimate.moments is not None:
            self.unit_variances = self._sum_over_units()
        return super().build_arrays(order)

    def _sum_over_units(self) -> UnitVariances:
        """Return the variances of the collected averages, with the sampling of the covariates."""
        estimate, means = self.estimate, np.array(self.values)
        if means.size > MAX_COVARIANCE_ORDER:
            raise ValueError(
                "On Dask data with clusters or a survey design, a table may have at most "
                f"{MAX_COVARIANCE_ORDER:,} averages over all classes; got {means.size:,}. Pass "
                "fewer values in at."
            )
        assert estimate.bread is not None
        sample = self.variables.estimate.get_shard_estimates()
        sampling, n_parameters = sample.sampling, len(estimate.bread)
        influences = np.array(self.gradients) @ estimate.bread
        products, stratum_totals, squared_weights, fourth_powers, n_units = sample.sum_over_groups(
            GroupSum(
                "unit",
                partial(
                    _compute_unit_totals,
                    self.compute_shard_effects,
                    means,
                    influences,
                    self.total_weight,
                ),
                partial(_sum_unit_moments, sampling.stratum_sizes),
                max(means.size + 1, n_parameters),
            )
        )
        covariance = center_products(products, stratum_totals, sampling.stratum_sizes)
        covariance *= sampling.compute_variance_multiplier(sample.n_rows, n_parameters)
        design_df = sampling.compute_design_df(sample.n_rows)
        covariate_df = compute_covariate_df(squared_weights, fourth_powers, n_units, design_df)
        return UnitVariances(
            list(covariance.diagonal().clip(0).reshape(means.shape)),
            [covariate_df] * len(means),
            list(_factor_covariance(covariance).reshape(*means.shape, -1)),
        )


class _Constant(NamedTuple):
    """A value that is the same in every shard, so that `+` keeps one copy."""

    value: Any

    def __add__(self, other: Any) -> _Constant:
        return self


def _weight_averages(
    compute_effects: Callable[[Estimate], list[Effects]], shard_estimate: Estimate
) -> Sums:
    """Return the total weight of a shard, its weighted averages, and their names and notes."""
    weight, all_effects = float(shard_estimate.rows.weights.sum()), compute_effects(shard_estimate)
    totals = Sums(
        Sums(
            _WeightedAverage(weight * average.value, weight * average.jacobian, average.status)
            for average in effects.averages
        )
        for effects in all_effects
    )
    return Sums([weight, totals, _Constant([(names, notes) for names, _, notes in all_effects])])


def _compute_unit_totals(
    compute_effects: Callable[[Estimate], list[Effects]],
    means: FloatArray,
    influences: FloatArray,
    total_weight: float,
    shard_estimate: Estimate,
    units: IndexArray,
) -> FloatArray:
    """Return each unit's contributions to the flattened `means`, then its weight fraction."""
    contributions = UnitContributions(shard_estimate, units)
    row_weights = shard_estimate.rows.weights / total_weight
    averages = (
        average for effects in compute_effects(shard_estimate) for average in effects.averages
    )
    columns = [
        np.zeros((len(mean), contributions.n_units))
        if np.isnan(mean).any()
        else contributions.compute_contributions(
            average._replace(value=mean), influence, row_weights
        )
        for average, mean, influence in zip(averages, means, influences, strict=True)
    ]
    return np.vstack([*columns, np.bincount(units, row_weights)]).T


def _sum_unit_moments(stratum_sizes: IndexArray | None, totals: FloatArray, units: Groups) -> Sums:
    """Return the sums of `sum_unit_products`, and those that `compute_covariate_df` needs."""
    squared_weights = np.square(totals[:, -1])
    weight_moments = squared_weights.sum(), squared_weights @ squared_weights, len(totals)
    return Sums([*sum_unit_products(stratum_sizes, totals[:, :-1], units), *weight_moments])


def _factor_covariance(covariance: FloatArray) -> FloatArray:
    """Return F with F F' = `covariance`, to the relative precision of each variance."""
    scales = np.sqrt(covariance.diagonal().clip(0))[:, None]
    divisors = np.where(scales > 0, scales, 1)
    eigenvalues, eigenvectors = np.linalg.eigh(covariance / divisors / divisors.T)
    return np.asarray(scales * eigenvectors * np.sqrt(eigenvalues.clip(0)))
