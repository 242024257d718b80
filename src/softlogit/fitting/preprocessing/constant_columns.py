"""Detection of columns that are constant up to rounding error, such as a sum of proportions."""

import numpy as np

from softlogit.array_types import FloatArray, IndexArray
from softlogit.fitting.preprocessing.class_mapping import to_stored_rows
from softlogit.kernels.data.column_statistics import (
    compute_roundoff_bounds,
    find_near_constant_columns,
)
from softlogit.objective.problem import Problem

FLOAT64_EPS = float(np.finfo(np.float64).eps)
FLOAT32_EPS = float(np.finfo(np.float32).eps)
# The score statistic of noise exceeds 2 * n_classes plus this margin with probability below 1e-6.
CHI_SQUARE_MARGIN = 30


def find_nearly_constant_columns(problem: Problem, center: FloatArray) -> IndexArray:
    """Return the indices of the columns that differ from `center` only by rounding error.

    If the center is 0, the rounding error is that of numbers near 1.
    """
    if not (columns := find_near_constant_columns(problem.design.column_max_abs, center)).size:
        return columns
    affine_transform = (center[columns], np.ones(len(columns)))
    magnitudes = abs(center[columns])
    float64_bounds, float32_bounds = np.transpose(
        [compute_roundoff_bounds(magnitude) for magnitude in magnitudes]
    )
    max_deviations = np.max(
        problem.take_columns(columns).sum_over_shards(
            lambda shard: [shard.design.center_and_scale(*affine_transform).column_max_abs]
        ),
        axis=0,
    )
    # Unlike data on a small scale, rounding errors are integer multiples of an ulp.
    is_float64_roundoff = (max_deviations <= float64_bounds) & (
        (magnitudes > 0) | (max_deviations % (FLOAT64_EPS / 4) == 0)
    )
    endpoints = np.array([magnitudes, magnitudes - max_deviations])
    n_ulps = 2 * max_deviations / FLOAT32_EPS / magnitudes.clip(1e-290)
    is_float32_valued = (endpoints.astype(np.float32) == endpoints).all(axis=0) | (
        abs(n_ulps - n_ulps.round()) < 1e-5
    )
    is_float32_roundoff = is_float32_valued & (max_deviations <= float32_bounds) & (n_ulps > 0.25)
    return np.asarray(columns[(is_float64_roundoff | is_float32_roundoff) & (max_deviations > 0)])


def select_uninformative_columns(problem: Problem, columns: IndexArray) -> IndexArray:
    """Return the subset of `columns` that Rao's score test cannot distinguish from noise."""
    subproblem = problem.take_columns(columns)
    class_totals = problem.targets.compute_class_totals().clip(1e-300)
    W = np.zeros(subproblem.shape)
    W[-1] = to_stored_rows(np.log(class_totals))
    gradient = subproblem.evaluate(W).gradient
    sums, sums_of_squares = subproblem.compute_curvature_moments(W)
    means = sums[:-1] / sums_of_squares[-1] * problem.intercept
    variances = (sums_of_squares[:-1] - means * sums[:-1]).clip(1e-300)
    scores = ((gradient[:-1] - means * gradient[-1]) ** 2 / variances).sum(axis=1)
    return np.asarray(
        columns[
            scores < problem.targets.get_max_weight() * (2 * len(class_totals) + CHI_SQUARE_MARGIN)
        ]
    )
