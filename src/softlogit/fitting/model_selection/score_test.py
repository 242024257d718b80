"""Rao's score test of whether a weaker penalty would decrease the loss.

At a penalized optimum the loss has a gradient g, which the penalty balances. Removing the penalty
from a direction of curvature h lowers the loss by about g^2 / 2h, in any units of the columns.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from softlogit.array_types import FloatArray, Mask
from softlogit.designs.protocol import PassRequest
from softlogit.designs.sums import Sums
from softlogit.designs.targets import Targets
from softlogit.kernels.data.column_statistics import compute_means_and_variances
from softlogit.objective.problem import Problem

# The maximum cost, in solver iterations, of the Gram matrix that decorrelates the columns. It is
# about the cost of one fit per fold.
MAX_GRAM_COST_ITERATIONS = 30
# An eigenvalue of a correlation matrix below this is rounding error.
MIN_EIGENVALUE = 1e-13
# A column is significant if its chi-square statistic exceeds 2 log(n_features), the maximum under
# noise, by this margin.
CHI_SQUARE_MARGIN = 6
# The z-score, relative to the distribution under noise, above which the joint test is significant.
JOINT_Z_THRESHOLD = 4
# The quadratic model predicts only about half of the decrease from a nearly separating column.
DECREASE_CORRECTION_FACTOR = 2


class ScoreTestResult(NamedTuple):
    """The score test of one fit on its training rows."""

    loss_decrease: float
    """The predicted decrease of the mean test loss if the useful directions were unpenalized."""
    is_significant: bool
    """Whether the joint test or the test of any single column is significant."""
    has_significant_column: bool
    """Whether the test of any single column is significant."""


class _ScoreSums(NamedTuple):
    """The sums over the rows from which the test is computed."""

    weight: float
    squared_weight: float
    n_weighted_rows: int
    squared_residual: float
    curvature: float
    class_curvature: FloatArray
    residual_moments: FloatArray
    curvature_moments: FloatArray
    gram: FloatArray | None
    """The curvature-weighted Gram matrix of [X 1], or None if it is too expensive."""


def run_score_test(problem: Problem, W: FloatArray) -> ScoreTestResult:
    """Test whether the loss gradient of `problem` at `W` is larger than noise explains."""
    loss, gradient = problem.compute_loss_and_gradient(W)
    if (bounds := problem.penalty.bounds) is not None:
        gradient = bounds.project_gradient(W, gradient)
    gradient = gradient[:-1]
    sums = _ScoreSums(
        *problem.sum_over_shards(partial(_sum_score_terms, W, _is_gram_within_budget(problem)))
    )
    if not (sums.squared_residual and sums.curvature):
        return ScoreTestResult(0.0, False, False)

    # The curvature of feature j and class k is about sums_of_squares[j] * class_fractions[k].
    class_fractions = (sums.class_curvature / sums.class_curvature.sum()).clip(1e-300)
    sums_of_squares = center_squares(problem, sums.curvature_moments, sums.curvature)
    is_varying = sums_of_squares > 0
    scaled_gradient = np.zeros_like(gradient)
    scaled_gradient[is_varying] = gradient[is_varying] / np.sqrt(sums_of_squares[is_varying, None])
    if sums.gram is not None:
        scaled_gradient = _decorrelate_gradient(
            problem, sums.gram, scaled_gradient[is_varying], is_varying
        )
    squared_scores = scaled_gradient**2 @ (1 / class_fractions)
    total_weight = sums.weight
    # Under noise, the mean of g^2 / h is the dispersion. As in AIC, the cost on new rows is twice
    # that. A few large weights or residuals can inflate the dispersion beyond any signal, so it is
    # capped using the mean row weight.
    dispersion = problem.n_outputs * sums.squared_residual / sums.curvature
    overfitting_cost = 2 * min(dispersion, problem.n_outputs * total_weight / sums.n_weighted_rows)
    loss_decrease = min(float((squared_scores - overfitting_cost).clip(0).sum()) / 2, loss)
    deviation = dispersion * math.sqrt(2 * len(scaled_gradient) / max(problem.n_outputs - 1, 1))
    is_jointly_significant = (squared_scores - dispersion).sum() > JOINT_Z_THRESHOLD * deviation

    # Average the model and sandwich variances: either alone is too small for some sparse columns.
    variances = (
        sums_of_squares * sums.squared_weight / total_weight
        + center_squares(problem, sums.residual_moments, sums.squared_residual)
    ) / 2
    threshold = 2 * math.log(len(gradient)) + CHI_SQUARE_MARGIN
    is_significant = is_varying & (
        np.einsum("jk,jk->j", gradient, gradient) > threshold * variances
    )
    has_significant_column = bool(is_significant.any())
    return ScoreTestResult(
        DECREASE_CORRECTION_FACTOR * loss_decrease / total_weight,
        bool(is_jointly_significant) or has_significant_column,
        has_significant_column,
    )


def _sum_score_terms(W: FloatArray, includes_gram: bool, shard: Problem) -> Sums:
    """Return the fields of `_ScoreSums` for the rows of `shard`."""
    squared_residuals, curvature, class_curvature = _compute_row_statistics(shard, W)
    weights = shard.targets.get_row_weights(shard.design.n_rows)
    terms = _ScoreSums(
        float(weights.sum()),
        float(weights @ weights),
        int(np.count_nonzero(weights)),
        float(squared_residuals.sum()),
        float(curvature.sum()),
        class_curvature,
        sum_column_moments(shard, squared_residuals),
        sum_column_moments(shard, curvature),
        shard.design.compute_gram_matrices(curvature[:, None])[0] if includes_gram else None,
    )
    return Sums(terms)


def sum_column_moments(shard: Problem, weights: FloatArray | None) -> FloatArray:
    """Return a stack of the `weights`-weighted sums of the columns of [X 1], and of their squares.

    Both are divided by 4, as the arguments of `compute_means_and_variances` are.
    """
    moments = np.empty((2, shard.shape[0], 1))
    request = PassRequest("curvature", np.zeros(moments.shape[1:]), None, None, *moments)
    shard.design.run_pass(request, Targets(2, weights=weights))
    return moments


def center_squares(problem: Problem, moments: FloatArray, total_weight: float) -> FloatArray:
    """Return each column's weighted sum of squares, from the result of `sum_column_moments`.

    The columns are centered if `problem` has an intercept.
    """
    means, variances = compute_means_and_variances(*moments)
    return np.asarray(total_weight * (variances if problem.intercept else variances + means**2))


def _compute_row_statistics(
    problem: Problem, W: FloatArray
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return the weighted squared residual and curvature per row, and the curvature per class."""
    squared_residuals, curvature = np.empty((2, problem.design.n_rows))
    class_curvature = np.zeros(problem.n_outputs)
    for rows, block in problem.iter_row_blocks():
        row_outputs = block.compute_row_outputs("residual", W)
        squared_residuals[rows] = np.einsum("nk,nk->n", row_outputs, row_outputs)
        row_outputs = block.compute_row_outputs("curvature", W)
        curvature[rows] = np.einsum("nk->n", row_outputs)
        class_curvature += np.einsum("nk->k", row_outputs)
    return squared_residuals, curvature, class_curvature


def _is_gram_within_budget(problem: Problem) -> bool:
    costs = problem.costs
    n_rows = problem.design.n_rows
    cycles = n_rows * costs.design_size.gram_row_cycles + costs.n_terms**3
    return costs.n_terms < n_rows and cycles <= MAX_GRAM_COST_ITERATIONS * costs.iteration_cycles


def _decorrelate_gradient(
    problem: Problem, full_gram: FloatArray, scaled_gradient: FloatArray, is_varying: Mask
) -> FloatArray:
    """Return `scaled_gradient` along the principal axes of the columns in `is_varying`.

    This exposes a signal in the difference of two highly correlated columns.
    """
    gram = full_gram[:-1, :-1]
    if problem.intercept:
        gram = gram - np.outer(full_gram[-1, :-1], full_gram[-1, :-1] / full_gram[-1, -1])
    gram = gram[np.ix_(is_varying, is_varying)]
    column_norms = np.sqrt(gram.diagonal().clip(1e-300))
    eigenvalues, axes = np.linalg.eigh(gram / column_norms / column_norms[:, None])
    is_nonzero = eigenvalues > MIN_EIGENVALUE
    components: FloatArray = (
        axes[:, is_nonzero].T @ scaled_gradient / np.sqrt(eigenvalues[is_nonzero, None])
    )
    return components
