"""The bound of `fitting/smooth/certificate.py` on F - F*, for each label of a batch.

The step V is on the intercept alone. With the curvatures h = s p (1 - p), their total H, the
intercept's gradient g_0 and the means m = X'h / H, it is V = -g_0 / H. Then V'H V = g_0^2 / H, and
the gradient at p* is g - m g_0.
"""

import numpy as np

from softlogit.array_types import FloatArray
from softlogit.fitting.smooth.certificate import MIN_RELATIVE_PROBABILITY_CHANGE
from softlogit.kernels.linalg.column_ops import combine_columns, compute_column_ridge_bounds
from softlogit.kernels.linalg.vector_ops import cast_array
from softlogit.objective.label_objective import LabelObjective, LabelPoint

# A bound on the error of the means m in float32, relative to the maximum magnitude of a column.
FLOAT32_MEAN_ERROR = 1e-4


def estimate_gap_bounds(
    objective: LabelObjective, gradient: FloatArray, means: FloatArray, inverse_totals: FloatArray
) -> FloatArray:
    """Return the bounds for `means` and for `inverse_totals`, which is 1 / H, or 0 if no intercept.

    They are proved only if both belong to the point of `gradient`.
    """
    problem = objective.problem
    bounds = compute_column_ridge_bounds(problem.ridge, gradient, means, problem.n_threads)
    bounds += np.square(gradient[-1], dtype=np.float64) * inverse_totals
    return bounds


def compute_gap_bounds(objective: LabelObjective, point: LabelPoint, W: FloatArray) -> FloatArray:
    """Return the proved bounds at the float64 `point`.

    `W` equals `point.W`, in the precision for the curvatures.
    """
    problem, gradient = objective.problem, point.gradient
    n_threads = problem.n_threads
    if not problem.intercept:
        return compute_column_ridge_bounds(problem.ridge, gradient, gradient, n_threads)
    sums = cast_array(objective.run_pass("sigmoid_curvature", W, 1)[1], np.float64, n_threads)
    inverse_totals = 1 / sums[-1]
    means = combine_columns(inverse_totals[None], [sums], n_threads)
    bounds = estimate_gap_bounds(objective, gradient, means, inverse_totals)
    if W.dtype == np.float32:
        # The square root of the bound is a norm, so the triangle inequality applies.
        max_mean_bound = np.sum(problem.design.column_max_abs**2 / problem.ridge[:-1]) / 2
        errors = FLOAT32_MEAN_ERROR * np.sqrt(max_mean_bound) * abs(gradient[-1])
        bounds = ((1 + FLOAT32_MEAN_ERROR) * np.sqrt(bounds) + errors) ** 2
    is_feasible = abs(gradient[-1]) * inverse_totals < -MIN_RELATIVE_PROBABILITY_CHANGE
    return np.where(is_feasible & (bounds >= 0), bounds, np.inf)
