"""Observed proportions of a class, in bins of its fitted probability."""

from typing import NamedTuple

import numpy as np

from softlogit.array_types import FloatArray, IndexArray
from softlogit.inference.estimates import compute_quantile
from softlogit.inference.sampling_design import SamplingDesign
from softlogit.inference.sandwich import center_unit_totals


class CalibrationCurve(NamedTuple):
    """Arrays with a value for each nonempty bin, in increasing order of `predicted`."""

    predicted: FloatArray
    observed: FloatArray
    low: FloatArray
    high: FloatArray


def compute_calibration_curve(
    probabilities: FloatArray,
    proportions: FloatArray,
    weights: FloatArray,
    n_bins: int,
    level: float,
    sampling: SamplingDesign | None,
    frequencies: FloatArray | None,
) -> CalibrationCurve:
    """Return one class's mean probability and observed proportion, in bins of equal weight.

    The intervals are Wilson's. If `sampling` is None, a bin's sample size is its total weight.
    Otherwise it is the effective sample size under the variation between the sampling units,
    and the quantile is that of a t distribution if the units are clusters. `frequencies` is the
    number of identical rows that each row represents, or None.
    """
    bins = _assign_bins(probabilities, weights, n_bins)
    totals = np.bincount(bins, weights)
    predicted = np.bincount(bins, weights * probabilities) / totals
    observed = (np.bincount(bins, weights * proportions) / totals).clip(0, 1)
    sizes, quantiles = totals, compute_quantile(level)
    if sampling is not None:
        # The f copies of a row are separate units, unless they are in one cluster.
        scales = 1.0 if frequencies is None or sampling.clusters is not None else frequencies**-0.5
        deviations = weights * (proportions - observed[bins]) / totals[bins]
        variances, squared_weights, unit_counts = _sum_over_units(
            scales * deviations, scales * weights, bins, sampling
        )
        # Without variation, as in a bin with no event or one cluster, the size is Kish's.
        sizes = totals**2 / squared_weights
        binomial_variances = observed * (1 - observed)
        has_variation = (variances > 1e-20 * binomial_variances) & (binomial_variances > 0)
        np.divide(binomial_variances, variances, out=sizes, where=has_variation)
        if sampling.clusters is not None:
            quantiles = compute_quantile(level, np.maximum(unit_counts - 1, 1))
    shrinkage = quantiles**2 / sizes
    centers = (observed + shrinkage / 2) / (1 + shrinkage)
    half_widths = np.sqrt(shrinkage * (observed * (1 - observed) + shrinkage / 4)) / (1 + shrinkage)
    return CalibrationCurve(predicted, observed, centers - half_widths, centers + half_widths)


def _assign_bins(probabilities: FloatArray, weights: FloatArray, n_bins: int) -> IndexArray:
    """Return each row's bin. Rows with equal probabilities share a bin, and no bin is empty."""
    # Single precision makes probabilities equal if they differ only by roundoff.
    values = probabilities.astype(np.float32)
    if weights.min() == weights.max():
        sorted_values, cumulative_weights = np.sort(values), np.arange(1.0, len(values) + 1)
    else:
        order = np.argsort(values)
        sorted_values, cumulative_weights = values[order], np.cumsum(weights[order])
    quantile_weights = cumulative_weights[-1] * np.arange(1, n_bins) / n_bins
    upper_edges = np.unique(sorted_values[np.searchsorted(cumulative_weights, quantile_weights)])
    return np.searchsorted(upper_edges, values)


def _sum_over_units(
    deviations: FloatArray, weights: FloatArray, bins: IndexArray, sampling: SamplingDesign
) -> FloatArray:
    """Return three statistics of the sampling units in each bin, with shape (3, n_bins).

    They are the variance of the sum of `deviations`, the sum of the units' squared `weights`, and
    the number of units.
    """
    units = sampling.get_units(len(bins))
    n_units = int(units.max()) + 1
    statistics = np.empty((3, bins.max() + 1))
    for index in range(statistics.shape[1]):
        rows = np.flatnonzero(bins == index)
        unit_totals = np.bincount(units[rows], deviations[rows], n_units).astype(np.float64)
        unit_weights = np.bincount(units[rows], weights[rows])
        statistics[:, index] = (
            np.square(center_unit_totals(unit_totals[:, None], sampling)).sum(),
            unit_weights @ unit_weights,
            np.count_nonzero(unit_weights),
        )
    return statistics
