"""Collect margins or marginal effects into a table, with their errors by the delta method."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from softlogit import limits
from softlogit.array_types import Array, FloatArray, IndexArray, RowIndexer
from softlogit.inference.average_covariance import AverageCovariance
from softlogit.inference.diagnostics import compute_observed_proportions
from softlogit.inference.fit_state import Estimate
from softlogit.inference.marginal_effects import Average, compute_fitted_probabilities
from softlogit.inference.sampling_design import SamplingDesign
from softlogit.inference.sandwich import center_unit_totals, project_residuals, sum_scores
from softlogit.objective.class_bases import get_class_basis


class AverageArrays(NamedTuple):
    """Averages and their errors, in arrays of shape (n_classes, n_terms)."""

    values: FloatArray
    errors: FloatArray
    status: Array
    satterthwaite_df: FloatArray | None
    covariance: AverageCovariance


class UnitVariances(NamedTuple):
    """The errors of averages that include the sampling of the covariates, in lists by average."""

    variances: list[FloatArray]
    covariate_df: list[float]
    unit_totals: list[FloatArray]
    """The rows of a factor of the joint covariance. It is empty if it exceeded the size limit."""


class AverageCollector:
    """Accumulates averages over the training rows of `estimate`, and releases their row values.

    With clusters or a survey design, an average estimates a population mean, so its standard error
    includes the sampling variance of the covariates. Otherwise the standard error is conditional on
    the covariates.
    """

    def __init__(self, estimate: Estimate) -> None:
        self.estimate = estimate
        sampling = estimate.rows.sampling if estimate.sharded_rows is None else None
        self.linearization: _Linearization | None = None
        self.unit_variances: UnitVariances | None = None
        if sampling is not None and estimate.moments is not None:
            self.linearization = _Linearization(estimate, sampling)
            self.unit_variances = self.linearization.results
        self.basis = get_class_basis("orthonormal", estimate.W.shape[1]).T
        self.values: list[FloatArray] = []
        self.statuses: list[str] = []
        self.gradients: list[FloatArray] = []

    def add_averages(self, averages: Iterable[Average], rows: RowIndexer) -> None:
        """Append `averages`, which are means over the training `rows`."""
        for average in averages:
            gradients = (self.basis @ average.jacobian).reshape(len(average.value), -1)
            self.values.append(average.value)
            self.statuses.append(average.status)
            self.gradients.append(gradients)
            if self.linearization is not None:
                self.linearization.add_average(average, gradients, rows)

    def build_arrays(self, order: Iterable[int]) -> AverageArrays:
        """Return the table whose columns are the averages at the indices in `order`."""
        estimate, unit_variances, order = self.estimate, self.unit_variances, list(order)
        shape = estimate.W.shape[1], len(order)

        def stack_terms(arrays: list[FloatArray], *trailing_shape: int) -> FloatArray:
            stack = np.empty((*shape, *trailing_shape))
            for term, index in enumerate(order):
                stack[:, term] = arrays[index]
            return stack

        covariate_df = unit_totals = total_variances = None
        if unit_variances is not None:
            covariate_df = np.array(unit_variances.covariate_df)[order]
            total_variances = stack_terms(unit_variances.variances)
            if unit_variances.unit_totals:
                n_units = unit_variances.unit_totals[0].shape[1]
                unit_totals = stack_terms(unit_variances.unit_totals, n_units)
        covariance = AverageCovariance(
            stack_terms(self.gradients, len(estimate.covariance)),
            estimate.covariance,
            estimate.moments,
            covariate_df,
            unit_totals,
        )
        errors, df = covariance.compute_errors(total_variances)
        status = np.empty(shape, object)
        status[:] = [self.statuses[index] for index in order]
        return AverageArrays(stack_terms(self.values), errors, status, df, covariance)


class UnitContributions:
    """Computes the first-order contribution of each sampling unit to the error of an average.

    `units` has the index of the unit of each training row of `estimate`.
    """

    def __init__(self, estimate: Estimate, units: IndexArray) -> None:
        rows, targets = estimate.rows, compute_observed_proportions(estimate).T
        residuals = (compute_fitted_probabilities(estimate).T - targets) * rows.weights[:, None]
        self.units = units
        self.unit_scores = sum_scores(rows.X, project_residuals(residuals), units)
        self.n_units = len(self.unit_scores)

    def compute_contributions(
        self,
        average: Average,
        influence: FloatArray,
        row_weights: FloatArray,
        rows: RowIndexer = slice(None),
    ) -> FloatArray:
        """Return the contributions to `average`, with shape (n_classes, n_units).

        `average` is a mean over `rows`, with the normalized `row_weights`. `influence` is its
        gradient times the inverse Hessian.
        """
        contributions: FloatArray = -influence @ self.unit_scores.T
        if average.compute_row_values is not None:
            deviations = average.compute_row_values() - average.value[:, None]
            units = self.units[rows]
            for k, class_deviations in enumerate(deviations):
                contributions[k] += np.bincount(units, class_deviations * row_weights, self.n_units)
        return contributions


def compute_covariate_df(
    sum_of_squares: float, sum_of_fourth_powers: float, n_units: int, design_df: float
) -> float:
    """Return the df of the variance due to the covariates, from two sums of the units' weights.

    If a covariate is constant within units, the variance that a unit contributes is proportional to
    its squared total weight.
    """
    return max(sum_of_squares**2 / sum_of_fourth_powers / n_units * design_df, 1)


class _Linearization:
    """Computes the variance of each average from the units' centered contributions."""

    def __init__(self, estimate: Estimate, sampling: SamplingDesign) -> None:
        assert estimate.bread is not None
        n_rows = len(estimate.X)
        self.sampling, self.bread, self.weights = sampling, estimate.bread, estimate.rows.weights
        self.contributions = UnitContributions(estimate, sampling.get_units(n_rows))
        self.scale = np.sqrt(sampling.compute_variance_multiplier(n_rows, len(self.bread)))
        self.design_df = sampling.compute_design_df(n_rows)
        self.max_stored_entries = limits.get_max_matrix_entries()
        self.results = UnitVariances([], [], [])

    def add_average(self, average: Average, gradients: FloatArray, rows: RowIndexer) -> None:
        """Append the variance of `average`, which is a mean over the training `rows`."""
        variances, covariate_df, unit_totals = self.results
        row_weights = self.weights[rows] / self.weights[rows].sum()
        contributions = self.contributions.compute_contributions(
            average, gradients @ self.bread, row_weights, rows
        )
        totals = self.scale * center_unit_totals(contributions.T, self.sampling).T
        variances.append(np.einsum("kg,kg->k", totals, totals))
        unit_totals.append(totals)
        if totals.size * len(variances) > self.max_stored_entries:
            unit_totals.clear()

        units, n_units = self.contributions.units[rows], self.contributions.n_units
        squares = np.square(np.bincount(units, row_weights))
        covariate_df.append(
            compute_covariate_df(squares.sum(), squares @ squares, n_units, self.design_df)
        )
