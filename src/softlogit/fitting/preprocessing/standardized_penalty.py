"""Conversion of a penalty on standardized columns to the user's units, for `standardize=True`."""

import numpy as np

from softlogit.array_types import FloatArray
from softlogit.fitting.preprocessing.scaling import CoordinateTransform
from softlogit.kernels.data.column_statistics import compute_squared_scales
from softlogit.objective.moments import compute_column_moments
from softlogit.objective.penalties import make_zero_penalty
from softlogit.objective.problem import Problem
from softlogit.records import replace_fields

# The square of this standard deviation is within the range of float64, even when divided by C.
MAX_STANDARD_DEVIATION = 1e120


def with_standardized_penalty(problem: Problem) -> Problem:
    """Return `problem` with the penalty applied to coefficient * column standard deviation."""
    with problem.limit_blas_threads():
        deviations = _compute_standard_deviations(problem)
    lower_limit = 1 / MAX_STANDARD_DEVIATION
    if not lower_limit < deviations.min() <= deviations.max() < MAX_STANDARD_DEVIATION:
        raise ValueError(
            "With standardize=True, each column of X must have a standard deviation between "
            f"{lower_limit:g} and {MAX_STANDARD_DEVIATION:g}, or its variance overflows or "
            f"underflows; got {deviations.min():g} to {deviations.max():g}. Rescale the column."
        )
    return replace_fields(problem, penalty=problem.penalty.rescale(deviations, 1.0))


def _compute_standard_deviations(problem: Problem) -> FloatArray:
    """Return the weighted standard deviation of each column of `problem`.

    As in glmnet, it is taken about the mean even without an intercept. The columns are centered and
    scaled first, so that their origins and units cost no precision.
    """
    zero_penalty = make_zero_penalty(problem.design.n_features)
    coordinates = CoordinateTransform(
        replace_fields(problem.drop_zero_weight_rows(), penalty=zero_penalty, intercept=True)
    )
    means, variances = compute_column_moments(coordinates.problem)
    means += coordinates.center * coordinates.scale
    deviations: FloatArray = np.sqrt(compute_squared_scales(means, variances)) / coordinates.scale
    if (group_starts := problem.penalty.find_group_starts()) is not None:
        # A group is one variable, whose variance is the sum of its columns'.
        group_sizes = np.diff(group_starts)
        group_deviations = np.hypot.reduceat(
            np.where(variances > 0, deviations, 0), group_starts[:-1]
        )
        is_grouped = np.repeat(group_sizes > 1, group_sizes)
        deviations[is_grouped] = np.repeat(
            np.where(group_deviations > 0, group_deviations, 1), group_sizes
        )[is_grouped]
    return deviations
