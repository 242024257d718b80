"""Replacement of nearly collinear columns, such as a start time and an end time.

A Hessian squares the condition number of X, so it loses the difference between two columns that
agree to eight digits, and the logits lose digits too. Linear combinations of the columns, computed
once in extended precision, avoid both problems. The objective is invariant to subtracting an
unpenalized column from any other column, and to rotating the penalized columns.
"""

from dataclasses import replace
from functools import partial

import numpy as np
from scipy.linalg import qr

from softlogit.analysis.existence.row_space import RANK_TOLERANCE, get_fixed_normals
from softlogit.array_types import FloatArray, IndexArray, Mask
from softlogit.designs.column_transform import ColumnTransform
from softlogit.fitting.preprocessing.scaling import CoordinateTransform
from softlogit.kernels.data.column_statistics import MAX_ROUNDOFF_ERROR
from softlogit.kernels.linalg.compensated_product import multiply_compensated
from softlogit.kernels.linalg.lapack import compute_cholesky, compute_r_factor
from softlogit.kernels.runtime.tracing import record_phase
from softlogit.objective.problem import Problem

# A ridge below this fraction of a column's curvature does not keep the Hessian well conditioned.
WEAK_RIDGE_FRACTION = 1e-10
# Both tolerances apply to the singular values of unit-norm columns. Below
# EXACT_COLLINEARITY_TOLERANCE, columns are collinear up to rounding, which the solvers and
# certificates handle without decorrelation.
NEAR_COLLINEARITY_TOLERANCE = 1e-5
EXACT_COLLINEARITY_TOLERANCE = 1e-14
# The maximum number of weakly penalized columns to examine, in descending order of magnitude.
MAX_EXAMINED_COLUMNS = 512
MIN_SAMPLE_ROWS = 128
SAMPLE_ROWS_PER_COLUMN = 3
# A new column is treated as 0 if no entry exceeds this fraction of its terms' absolute sum.
CANCELLATION_TOLERANCE = 4 * np.finfo(float).eps


class Decorrelation(CoordinateTransform):
    """A coordinate transform that decorrelates nearly collinear columns before scaling X.

    The columns `indices` of [X 1] are replaced by their product with `basis_change`.
    """

    def __init__(
        self,
        original_problem: Problem,
        columns: IndexArray,
        basis_change: FloatArray,
        ridge: FloatArray,
        is_zero: Mask,
    ) -> None:
        """Replace `columns` of `original_problem` by the combinations in `basis_change`.

        The last row and column of `basis_change` are the intercept's. `ridge` holds the penalty of
        each new column, and `is_zero` marks the new columns that are exactly 0.
        """
        record_phase("shortcut", "decorrelation")
        self.indices = np.append(columns, -1)
        self.basis_change = basis_change
        subproblem = original_problem.take_columns(columns)
        weights = basis_change[:, :-1]
        sample = subproblem.sample_dense_rows(None, MIN_SAMPLE_ROWS)
        roundoff = _compute_roundoff_magnitudes(subproblem, sample, weights)
        ridges = original_problem.ridge.copy()
        ridges[columns] = ridge
        design = original_problem.design.transform_columns(ColumnTransform(columns, weights))
        transformed_problem = replace(original_problem, design=design).with_ridge(ridges)
        super().__init__(
            transformed_problem, roundoff_columns=columns[np.isfinite(roundoff) | is_zero]
        )
        self.is_identity = False
        self.is_decorrelated = True

        terms = np.ptp(sample[:, :-1], axis=0)[:, None] * abs(weights[:-1])
        exceeds_rank_tolerance = np.isfinite(roundoff) & (
            roundoff > RANK_TOLERANCE * terms.max(axis=0)
        )
        exceeds_ridge = (
            roundoff**2 * original_problem.targets.unsmoothed_class_totals.sum()
            > WEAK_RIDGE_FRACTION * ridge
        )
        ambiguous_terms = terms[:, exceeds_rank_tolerance & exceeds_ridge]
        is_large_term = ambiguous_terms > NEAR_COLLINEARITY_TOLERANCE * ambiguous_terms.max(axis=0)
        self.collinear_columns = columns[is_large_term.any(axis=1)]

    def to_solver(self, W: FloatArray) -> FloatArray:
        """Return `W` in the solver's coordinates, with one step of iterative refinement.

        The correction is transformed separately, because adding it first would round it away.
        """
        solution = W.copy()
        correction = np.zeros_like(W)
        solution[self.indices] = np.linalg.solve(self.basis_change, W[self.indices])
        residual = multiply_compensated(
            np.hstack([np.eye(len(self.indices)), -self.basis_change]),
            np.vstack([W[self.indices], solution[self.indices]]),
        )
        correction[self.indices] = np.linalg.solve(self.basis_change, residual)
        return super().to_solver(solution) + super().to_solver(correction)

    def to_user(self, W: FloatArray) -> FloatArray:
        W_unscaled = super().to_user(W)
        W_unscaled[self.indices] = multiply_compensated(self.basis_change, W_unscaled[self.indices])
        return W_unscaled


def make_conditioning_transform(
    original: Problem, rows: IndexArray | None = None
) -> CoordinateTransform:
    """Return the scaling of `original`, decorrelating columns nearly collinear in `rows`."""
    return decorrelate_columns(original, CoordinateTransform(original), rows)


def decorrelate_columns(
    original_problem: Problem, scaling: CoordinateTransform, rows: IndexArray | None = None
) -> CoordinateTransform:
    """Return a `Decorrelation` if columns are nearly collinear in `rows`, else `scaling`."""
    if (dependencies := find_near_dependencies(original_problem, scaling, rows)) is None:
        return scaling
    columns, R = dependencies
    indices = np.append(columns, -1)
    is_unpenalized = original_problem.ridge[columns] == 0
    basis_change, is_zero = _orthogonalize_columns(
        R, np.append(is_unpenalized, original_problem.intercept)
    )
    ridge = original_problem.ridge[columns]
    if (penalized_indices := np.flatnonzero(~is_unpenalized)).size:
        min_ridge = ridge[penalized_indices].min()
        ridge[penalized_indices] = min_ridge
        ridge_factors = np.sqrt(min_ridge / original_problem.ridge[columns[penalized_indices]])
        equal_ridge_basis = basis_change[:, penalized_indices] * (
            ridge_factors / scaling.scale[columns[penalized_indices]]
        )
        basis_change[:, penalized_indices] = equal_ridge_basis @ _compute_principal_axes(
            R @ equal_ridge_basis
        )
        # The principal axes are in descending order of norm, so the zero columns are last. The
        # total number of zero columns equals the rank deficiency.
        all_terms = np.append(np.ones_like(is_unpenalized), original_problem.intercept)
        n_null = _orthogonalize_columns(R, all_terms)[1].sum()
        is_zero[penalized_indices[len(penalized_indices) - n_null + is_zero.sum() :]] = True
    basis_change[:, :-1][:, is_unpenalized] /= scaling.scale[columns[is_unpenalized]]
    full_basis_change = np.zeros((original_problem.shape[0], len(indices)))
    full_basis_change[indices] = basis_change
    return Decorrelation(
        original_problem, columns, scaling.to_user(full_basis_change)[indices], ridge, is_zero[:-1]
    )


def find_near_dependencies(
    original_problem: Problem, scaling: CoordinateTransform, rows: IndexArray | None = None
) -> tuple[IndexArray, FloatArray] | None:
    """Return the indices of the nearly collinear columns and a factor R, or None.

    R'R is the Gram matrix of a sample of `rows`, on those columns and a column of ones.
    """
    weak_columns = _find_weakly_penalized_columns(original_problem)
    if len(weak_columns) < 2:
        return None
    problem = scaling.problem
    if len(weak_columns) != problem.design.n_features:
        problem = problem.take_columns(weak_columns)
    if rows is not None:
        problem = problem.take_rows(rows)
    sample_size = max(MIN_SAMPLE_ROWS, SAMPLE_ROWS_PER_COLUMN * len(weak_columns))
    X = problem.sample_dense_rows(None, sample_size)
    n_exact = len(weak_columns) + 2
    n_rows = problem.design.n_rows
    n_terms = len(weak_columns) + problem.intercept
    while True:
        gram = X.T @ X
        if compute_cholesky(gram[:n_terms, :n_terms], NEAR_COLLINEARITY_TOLERANCE**2) is not None:
            return None
        column_norms = np.sqrt(gram.diagonal())
        column_norms[column_norms == 0] = 1
        R = compute_r_factor(X / column_norms)
        _, singular_values, axes = np.linalg.svd(R)
        # The rounding error of a factorization grows with the order of the matrix.
        exact_tolerance = EXACT_COLLINEARITY_TOLERANCE * max(
            1, singular_values[0] * np.sqrt(len(axes)) / 8
        )
        null_basis = axes[np.count_nonzero(singular_values > exact_tolerance) :].T
        if not 0 < null_basis.shape[1] < n_exact or (n_rows <= sample_size and problem.in_memory):
            break
        # A dependency that is exact in the sample may not hold in the other rows.
        n_exact = null_basis.shape[1]
        probe = null_basis @ get_fixed_normals(n_exact)[:, None] / column_norms[:, None]
        probe[-1] *= problem.intercept
        extra_rows = problem.sample_dense_rows(
            partial(_find_rows_off_hyperplane, probe), sample_size
        )
        if not len(extra_rows):
            break
        X = np.vstack([X, extra_rows])
    singular_values = np.append(singular_values, np.zeros(len(axes) - len(singular_values)))
    is_small = singular_values < NEAR_COLLINEARITY_TOLERANCE
    if not (is_small & (singular_values > exact_tolerance)).any():
        return None
    is_involved = abs(axes[is_small]) > singular_values[is_small, None].clip(exact_tolerance)
    selected_indices = np.flatnonzero(is_involved[:, :-1].any(axis=0) & (gram.diagonal()[:-1] > 0))
    return weak_columns[selected_indices], (R * column_norms)[:, np.append(selected_indices, -1)]


def _find_weakly_penalized_columns(problem: Problem) -> IndexArray:
    """Return the indices of the columns whose penalty is too weak to condition the Hessian."""
    column_max_abs = problem.design.column_max_abs
    weak_columns = problem.penalty.find_weakly_penalized_features(
        column_max_abs, WEAK_RIDGE_FRACTION * problem.targets.total_weight
    )
    # Nearly as many columns as rows would be nearly collinear by chance.
    max_columns = min(MAX_EXAMINED_COLUMNS, max(problem.design.n_rows // 2, 8))
    if len(weak_columns) <= max_columns:
        return weak_columns
    order = np.argsort(-column_max_abs[weak_columns], kind="stable")
    return np.sort(weak_columns[order[:max_columns]])


def _find_rows_off_hyperplane(normal_vector: FloatArray, block: Problem) -> Mask:
    """Return the mask of the rows of `block` that are not orthogonal to `normal_vector`."""
    return np.asarray(
        abs(block.compute_logits(normal_vector)[:, 0]) > 10 * EXACT_COLLINEARITY_TOLERANCE
    )


def _orthogonalize_columns(R: FloatArray, is_unpenalized: Mask) -> tuple[FloatArray, Mask]:
    """Orthogonalize the columns of `R` against the intercept and earlier unpenalized columns.

    Return the change of basis, and the mask of the unpenalized columns that become 0.
    """
    columns = R.copy()
    basis_change = np.eye(R.shape[1])
    column_norms = np.linalg.norm(R, axis=0)
    is_remaining = np.ones_like(is_unpenalized)
    is_zero = np.zeros_like(is_unpenalized)
    intercept_first = np.roll(np.arange(len(is_unpenalized)), 1)
    for j in intercept_first[is_unpenalized[intercept_first]]:
        is_remaining[j] = False
        norm = np.linalg.norm(columns[:, j])
        is_zero[j] = (
            norm <= EXACT_COLLINEARITY_TOLERANCE * column_norms @ abs(basis_change[:, j]) / 2
        )
        if not is_zero[j]:
            projections = columns[:, j] @ columns / norm**2 * is_remaining
            columns -= np.outer(columns[:, j], projections)
            basis_change -= np.outer(basis_change[:, j], projections)
    return basis_change, is_zero


def _compute_principal_axes(A: FloatArray) -> FloatArray:
    """Return an orthogonal Q such that the columns of `A` Q are nearly orthogonal.

    This is Stewart's QLP: pivoted QR, then QR of the transposed factor. It is accurate for each
    column at its own scale.
    """
    R, order = qr(A, mode="r", pivoting=True, check_finite=False)
    axes = np.empty((A.shape[1], A.shape[1]))
    axes[order] = qr(R.T, check_finite=False)[0]
    return axes


def _compute_roundoff_magnitudes(
    problem: Problem, sample: FloatArray, weights: FloatArray
) -> FloatArray:
    """Return the maximum magnitude of each column of [X 1] `weights` that is only rounding error.

    The other columns get inf. `sample` holds some rows of [X 1].
    """
    median_terms = np.median(abs(sample) @ abs(weights), axis=0)
    column_max_abs = np.full(weights.shape[1], np.inf)

    def measure_roundoff(X: FloatArray, selected_indices: IndexArray) -> FloatArray:
        magnitudes = abs(multiply_compensated(X, weights[:, selected_indices]))
        terms = np.maximum(
            abs(X) @ abs(weights[:, selected_indices]), median_terms[selected_indices]
        )
        return np.where(
            (magnitudes <= CANCELLATION_TOLERANCE * terms).all(axis=0),
            magnitudes.max(axis=0),
            np.inf,
        )

    selected_indices = np.flatnonzero(
        np.isfinite(measure_roundoff(sample, np.arange(len(column_max_abs))))
    )
    if selected_indices.size:
        block_maxima = problem.sum_over_blocks(
            lambda block: [
                measure_roundoff(
                    block.sample_dense_rows(None, block.design.n_rows), selected_indices
                )
            ],
            4 * len(weights),
        )
        column_max_abs[selected_indices] = np.max(block_maxima, axis=0)
    # Integers below 2**53 are exact in float64, so their differences are not rounding error.
    is_integer_valued = (sample % 1 == 0).all() and problem.design.column_max_abs.max() < 2**53
    return np.where(
        is_integer_valued & (column_max_abs > MAX_ROUNDOFF_ERROR), np.inf, column_max_abs
    )
