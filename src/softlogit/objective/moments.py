"""Sums of squares of X, computed by binary passes at W = 0, where p (1 - p) = 1/4."""

import numpy as np

from softlogit.array_types import FloatArray
from softlogit.designs.protocol import Design, PassRequest
from softlogit.designs.targets import Targets
from softlogit.kernels.data.column_statistics import compute_means_and_variances
from softlogit.objective.problem import Problem


def compute_row_sums_of_squares(design: Design, column_weights: FloatArray) -> FloatArray:
    """Return the weighted sum of squares of each row of `design`, `(X * X) @ column_weights`."""
    V = np.append(4 * column_weights, 0.0)[:, None]
    sums = np.empty((design.n_rows, 1))
    design.run_pass(PassRequest("leverage", np.zeros_like(V), V, row_outputs=sums), Targets(2))
    return sums[:, 0]


def compute_column_moments(problem: Problem) -> tuple[FloatArray, FloatArray]:
    """Return the weighted column means and variances. A constant column has variance exactly 0."""
    shape = problem.shape[0], 1
    sums = np.empty(shape)
    sums_of_squares = np.empty(shape)
    request = PassRequest("curvature", np.zeros(shape), None, None, sums, sums_of_squares)
    binary_targets = problem.targets.apply_transform(
        lambda targets: Targets(2, weights=targets.weights)
    )
    problem.design.run_pass(request, binary_targets)
    return compute_means_and_variances(sums, sums_of_squares)
