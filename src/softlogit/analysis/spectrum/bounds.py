"""Bounds on the extreme eigenvalues of the Hessian, computed without forming the Hessian.

Let a_n and b_n be the smallest and largest eigenvalues of Q_n = diag(p_n) - p_n p_n' on the class
contrasts, and let G(w) = sum_n s_n w_n x_n x_n' + ridge. The outer bounds are G(a) <= H <= G(b).
The inner bounds are Rayleigh quotients along one class, which gives G(K / (K - 1) p_k (1 - p_k)),
and along one linear combination of the features.
"""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from softlogit import limits
from softlogit.analysis.spectrum.eigenvalues import (
    EPS,
    RELATIVE_ROUNDOFF,
    bound_extreme_eigenpair,
    bound_max_eigenpair,
    bound_min_eigenpair,
    check_no_overflow,
)
from softlogit.analysis.spectrum.extreme_eigenvalues import (
    compute_gram_norm,
    compute_lipschitz_constant,
    divide_or_inf,
)
from softlogit.analysis.spectrum.intervals import Interval, SpectralBounds
from softlogit.analysis.spectrum.subspace import HessianSubspace, count_reduced_columns
from softlogit.array_types import FloatArray
from softlogit.kernels.linalg.secular_equation import compute_row_extreme_eigenvalues
from softlogit.kernels.runtime.blas_threads import run_blas_task
from softlogit.objective.class_bases import get_class_basis
from softlogit.objective.evaluation import compute_pair_grams
from softlogit.objective.hessian import assemble_hessian_in_basis
from softlogit.objective.moments import compute_row_sums_of_squares
from softlogit.objective.problem import Problem

# The maximum number of columns for which method="auto" forms Gram matrices.
MAX_AUTO_GRAM_COLUMNS = 2500


def compute_spectral_bounds(problem: Problem, W: FloatArray, method: str) -> SpectralBounds:
    """Return bounds on the spectrum of the Hessian at `W` by `method`: "gram", "rows" or "auto".

    `W` must have one column for each class, and all row weights must be positive.
    """
    n_columns = count_reduced_columns(problem)
    is_within_limits = (
        n_columns <= limits.MAX_FACTORIZATION_ORDER
        and (problem.n_outputs + 2) * n_columns**2 <= limits.MAX_DENSE_ENTRIES
    )
    if method == "auto":
        method = "gram" if is_within_limits and n_columns <= MAX_AUTO_GRAM_COLUMNS else "rows"
    if method == "gram" and not is_within_limits:
        raise ValueError(
            f"method='gram' requires Gram matrices of at most {limits.MAX_FACTORIZATION_ORDER:,} "
            f"rows and {limits.MAX_DENSE_ENTRIES:,} total entries; got {problem.n_outputs + 2} "
            f"matrices of {n_columns:,} rows. Use method='rows'."
        )
    row_sums = problem.sum_over_blocks(partial(_compute_row_sums, W=W))
    norm = row_sums.norm * (1 + RELATIVE_ROUNDOFF)
    check_no_overflow(norm)
    min_intervals, max_intervals = _compute_row_norm_bounds(problem, row_sums)
    if method == "gram":
        space = HessianSubspace(problem, W)
        norm = compute_gram_norm(space.problem)
        if not problem.ridge.any() and space.size == problem.design.n_rows:
            # The rows are independent, so for each row some direction is orthogonal to all the
            # others.
            min_intervals.append((0.0, row_sums.min_row_curvature))
        task = partial(_append_gram_bounds, space, min_intervals, max_intervals)
        run_blas_task(8 * space.size**3, problem.n_threads, task)
    max_intervals.append((0.0, compute_lipschitz_constant(problem, norm)))
    lambda_min = _intersect_intervals(min_intervals)
    lambda_max = _intersect_intervals(max_intervals)
    return SpectralBounds(
        lambda_min,
        lambda_max,
        Interval(
            max(1.0, lambda_max.low / max(lambda_min.high, 1e-300)),
            divide_or_inf(lambda_max.high, lambda_min.low),
        ),
        compute_lipschitz_constant(problem, norm),
        math.sqrt(2 / 27 * row_sums.max_squared_norm) * norm,
        method,
        problem.intercept,
    )


def _intersect_intervals(intervals: list[tuple[float, float]]) -> Interval:
    """Return the intersection of `intervals`, widened by RELATIVE_ROUNDOFF."""
    lower_bounds, upper_bounds = zip(*intervals, strict=True)
    return Interval(
        max(lower_bounds) * (1 - RELATIVE_ROUNDOFF), min(upper_bounds) * (1 + RELATIVE_ROUNDOFF)
    )


@dataclass(frozen=True)
class RowSums:
    """The sums and extremes over the rows of X from which the spectral bounds are computed.

    For row n with weight s_n, c_n is s_n times the smallest, largest and mean eigenvalue of Q_n.
    """

    curvatures: FloatArray
    """The sum of c_n."""
    traces: FloatArray
    """The sum of c_n |x_n|^2."""
    norm: float
    """The sum of s_n |x_n|^2."""
    min_row_curvature: float
    """The minimum of s_n a_n |x_n|^2."""
    max_row_curvature: float
    """The maximum of s_n b_n |x_n|^2."""
    max_squared_norm: float
    """The maximum of |x_n|^2."""

    def __add__(self, other: RowSums) -> RowSums:
        return RowSums(
            self.curvatures + other.curvatures,
            self.traces + other.traces,
            self.norm + other.norm,
            min(self.min_row_curvature, other.min_row_curvature),
            max(self.max_row_curvature, other.max_row_curvature),
            max(self.max_squared_norm, other.max_squared_norm),
        )


def _get_row_weights(block: Problem) -> FloatArray:
    return block.targets.get_row_weights(block.design.n_rows)


def _compute_weighted_extremes(block: Problem, W: FloatArray) -> FloatArray:
    """Return the weighted extreme eigenvalues of Q_n at `W`, for each row n of `block`.

    The result has shape (n_rows, 2), and its columns are s_n a_n and s_n b_n.
    """
    return (
        compute_row_extreme_eigenvalues(
            block.compute_row_outputs("probability", W), block.n_threads
        )
        * _get_row_weights(block)[:, None]
    )


def _compute_row_sums(block: Problem, W: FloatArray) -> RowSums:
    squared_norms = compute_row_sums_of_squares(block.design, np.ones(len(W) - 1)) + block.intercept
    mean_eigenvalues = np.einsum("nk->n", block.compute_row_outputs("curvature", W)) / (
        block.n_outputs - 1
    )
    curvatures = np.column_stack([_compute_weighted_extremes(block, W), mean_eigenvalues])
    extremes = (
        (curvatures[:, 0] * squared_norms).min(),
        (curvatures[:, 1] * squared_norms).max(),
        squared_norms.max(),
    )
    norm = float(_get_row_weights(block) @ squared_norms)
    return RowSums(
        np.einsum("nc->c", curvatures), squared_norms @ curvatures, norm, *map(float, extremes)
    )


def _compute_row_norm_bounds(
    problem: Problem, row_sums: RowSums
) -> tuple[list[tuple[float, float]], list[tuple[float, float]]]:
    """Return lists of intervals that contain lambda_min and lambda_max, from `row_sums` alone."""
    ridge = problem.ridge[: problem.design.n_features + problem.intercept]
    lower_trace, upper_trace, trace = row_sums.traces.tolist()
    min_ridge = float(problem.ridge[:-1].min())
    max_ridge = float(ridge.max())
    mean_eigenvalue = (trace + float(ridge.sum())) / len(ridge)
    single_row_bound = row_sums.max_row_curvature + float(ridge.min())
    max_intervals = [(max(single_row_bound, mean_eigenvalue, max_ridge), upper_trace + max_ridge)]
    if not min_ridge:
        # Without a ridge on every feature, the rank is unknown and may be as low as 1.
        upper_bound = (trace + float(ridge.sum())) / max(1, np.count_nonzero(ridge))
        return [(0.0, upper_bound)], max_intervals
    is_wide = len(ridge) > problem.design.n_rows
    min_intervals = [(0.0, min(mean_eigenvalue, max_ridge) if is_wide else mean_eigenvalue)]
    if problem.intercept:
        # The lower bound is det / trace of G(a), restricted to the intercept and the weighted mean
        # row.
        total_min_curvature, intercept_curvature = row_sums.curvatures[::2].tolist()
        lower_bound = min_ridge * total_min_curvature / (min_ridge + lower_trace)
        min_intervals.append((lower_bound, intercept_curvature))
    else:
        min_intervals.append((min_ridge, math.inf))
    return min_intervals, max_intervals


def _compute_bounding_grams(block: Problem, W: FloatArray) -> FloatArray:
    """Return the weighted Gram matrices of `block` at `W`, without the ridge.

    The stack holds the outer bounds G(a) and G(b), followed by the inner bound of each class.
    """
    class_terms = block.compute_row_outputs("curvature", W) * (
        block.n_outputs / (block.n_outputs - 1)
    )
    return block.design.compute_gram_matrices(
        np.column_stack([_compute_weighted_extremes(block, W), class_terms])
    )


def _append_gram_bounds(
    space: HessianSubspace,
    min_intervals: list[tuple[float, float]],
    max_intervals: list[tuple[float, float]],
) -> None:
    """Append the bounds from Gram matrices to `min_intervals` and `max_intervals`."""
    problem = space.problem
    outer_grams, class_terms = np.split(
        problem.sum_over_blocks(partial(_compute_bounding_grams, W=space.W)), [2]
    )
    for matrix_stack in (class_terms, outer_grams):
        np.einsum("kii->ki", matrix_stack)[...] += problem.ridge
    outer_min_eigenpair = bound_min_eigenpair(space.restrict_matrices(outer_grams[0]))
    outer_max_eigenpair = bound_max_eigenpair(space.restrict_matrices(outer_grams[1]))
    inner_grams = space.restrict_matrices(class_terms)
    inner_min_eigenpair = bound_extreme_eigenpair(inner_grams, -1)
    inner_max_eigenpair = bound_extreme_eigenpair(inner_grams, 1)
    min_intervals.append((outer_min_eigenpair.low, inner_min_eigenpair.high))
    max_intervals.append((inner_max_eigenpair.low, outer_max_eigenpair.high))
    for eigenpair in (outer_min_eigenpair, inner_min_eigenpair):
        min_intervals.append((0.0, _compute_directional_bounds(space, eigenpair.vector)[0]))
    for eigenpair in (outer_max_eigenpair, inner_max_eigenpair):
        max_intervals.append((_compute_directional_bounds(space, eigenpair.vector)[1], math.inf))


def _compute_directional_bounds(
    space: HessianSubspace, direction: FloatArray
) -> tuple[float, float]:
    """Return an upper bound on lambda_min and a lower bound on lambda_max along `direction`.

    They are the extreme eigenvalues of sum_n s_n (v'x_n)^2 Q_n plus the ridge, with an allowance
    for rounding error, where v is `direction` in the original coordinates.
    """
    problem = space.problem
    v = space.expand(direction[:, None])
    # The rounding error of v'x is proportional to the magnitudes of its terms.
    projection_error = 4 * EPS * float(np.append(problem.design.column_max_abs, 1.0) @ abs(v[:, 0]))
    W = space.W

    def compute_block_sums(block: Problem) -> FloatArray:
        weights = _get_row_weights(block)
        projected_block = replace(
            block,
            targets=replace(block.targets, weights=weights * block.compute_logits(v)[:, 0] ** 2),
        )
        return np.append(
            compute_pair_grams(projected_block, W, np.zeros(0, np.intp)), weights.sum()
        )

    gram_sums = problem.sum_over_blocks(compute_block_sums)
    grams = gram_sums[:-1, None, None]
    classes = get_class_basis("orthonormal", problem.n_outputs)
    values = np.linalg.eigvalsh(assemble_hessian_in_basis(grams, classes)[:, 0, :, 0]).clip(0)
    eigenvalue_error = 8 * EPS * problem.n_outputs * float(values[-1])
    shift = projection_error * math.sqrt(gram_sums[-1])
    ridge = float(problem.ridge @ v[:, 0] ** 2)
    return (
        (math.sqrt(values[0] + eigenvalue_error) + shift) ** 2 + ridge,
        max(0, math.sqrt(values[-1] - eigenvalue_error) - shift) ** 2 + ridge,
    )
