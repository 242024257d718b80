"""The rank of X, and coordinates that are robust to column scales, offsets and outliers.

Columns are centered and scaled by their typical magnitude, rows are normalized, and the result is
whitened. These transformations change neither the rank nor which classes can be separated.
"""

import sys
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np

from softlogit import limits
from softlogit.array_types import FloatArray, IndexArray, Mask
from softlogit.kernels.data.dense_scan import estimate_column_centers, select_evenly_spaced_rows
from softlogit.kernels.linalg.equilibration import (
    compute_cholesky_whitening,
    equilibrate_matrix,
    find_independent_rows,
    normalize_rows,
)
from softlogit.kernels.linalg.lapack import compute_r_factor
from softlogit.kernels.runtime.blas_threads import run_blas_task
from softlogit.kernels.runtime.resources import require_memory
from softlogit.objective.moments import compute_row_sums_of_squares
from softlogit.objective.problem import Problem, RowData

SIZE_LIMIT_MESSAGE = (
    f"X exceeds the size limit (n_rows * n_columns <= {limits.MAX_DENSE_ENTRIES:,}, and "
    f"n_rows^2 * n_columns <= {limits.MAX_RANK_FLOPS:,} if n_rows < n_columns)"
)
# Singular values below this fraction of the largest are treated as 0.
RANK_TOLERANCE = 1e-10
# The maximum condition number of X for which whitening by the Cholesky factor of X'X is accurate.
MAX_CHOLESKY_CONDITION = 1e5


class RowSpace:
    """The span of the rows of [X 1] with the indices `rows`, which must be sorted and distinct.

    `basis` is an orthonormal basis of the span in scaled coordinates, or None at full column rank.
    """

    def __init__(self, problem: Problem, rows: IndexArray) -> None:
        self.rows = rows
        self.intercept = problem.intercept
        self.n_threads = problem.n_threads
        design = problem.design
        X = (design if len(rows) == design.n_rows else design.take_rows(rows)).to_array()
        self.center = np.zeros(design.n_features + 1)
        if self.intercept:
            self.center[:-1] = estimate_column_centers(
                X.take(select_evenly_spaced_rows(len(X)), axis=0)
            )
        X, self.scale = equilibrate_matrix(X, self.center, design.column_max_abs, self.intercept)
        whiten = partial(_compute_whitening, X, design.n_features + self.intercept)
        self.transform, self.inverse, self.basis, condition = run_blas_task(
            3 * X.size * min(X.shape), self.n_threads, whiten
        )
        self.rank = self.transform.shape[1]
        self._equilibrated = X
        self.tie_tolerance = 1e-10 + 50 * sys.float_info.epsilon * condition
        """For rows and coefficients of unit norm, logits within this distance are tied."""

    @cached_property
    def whitened(self) -> FloatArray:
        """The rows in `rank` whitened coordinates, scaled to unit norm."""
        X = vars(self).pop("_equilibrated")
        product = partial(np.matmul, X, self.transform)
        rows: FloatArray = run_blas_task(2 * X.size * self.rank, self.n_threads, product)
        normalize_rows(rows)
        return rows

    def unscale_coefficients(self, W_scaled: FloatArray) -> FloatArray:
        """Convert `W_scaled`, for the centered and scaled columns, to coefficients of [X 1]."""
        W: FloatArray = W_scaled * self.scale[:, None]
        W[-1] -= self.center @ W
        return W

    def whiten_coefficients(self, W: FloatArray) -> FloatArray:
        W_scaled = W.copy()
        W_scaled[-1] += self.center @ W
        return np.asarray(self.inverse.T @ (W_scaled / self.scale[:, None]))

    def compute_row_norms(self, problem: Problem) -> FloatArray:
        squared_scales: FloatArray = self.scale**2
        intercept_term = self.intercept * squared_scales[-1]
        return np.asarray(
            np.sqrt(
                compute_row_sums_of_squares(problem.design, squared_scales[:-1]) + intercept_term
            )
        )

    def is_outside(self, problem: Problem) -> Mask:
        """Return a mask of the rows of `problem` that are outside this space.

        Such a row has a nonzero product with a random vector orthogonal to the space.
        """
        assert self.basis is not None
        probe_coefficients = np.zeros((len(self.scale), 2))
        n_columns = len(self.basis)
        probe_coefficients[:n_columns] = get_fixed_normals(2 * n_columns).reshape(n_columns, 2)
        probe_coefficients[:n_columns] -= self.basis @ (
            self.basis.T @ probe_coefficients[:n_columns]
        )
        logits = problem.compute_logits(
            self.unscale_coefficients(
                probe_coefficients / np.linalg.norm(probe_coefficients, axis=0)
            )
        )
        return np.asarray(
            np.maximum(*abs(logits).T) > self.tie_tolerance * self.compute_row_norms(problem)
        )

    def __getstate__(self) -> dict[str, Any]:
        """Return the state without the per-row arrays, which Dask workers do not need."""
        per_row_attributes = "whitened", "_equilibrated", "rows"
        return {name: value for name, value in vars(self).items() if name not in per_row_attributes}

    @cached_property
    def independent_columns(self) -> IndexArray:
        """The indices of `rank` columns that span the others, with the intercept first."""
        n_features = len(self.scale) - 1
        order = np.arange(-self.intercept, n_features) % (n_features + 1)
        if self.basis is None:
            return order
        tolerance = min(max(1e-7, 10 * self.tie_tolerance), 1e-5)
        return order[find_independent_rows(self.basis[order], tolerance)]

    @cached_property
    def aliased(self) -> IndexArray:
        """The indices of the features that are not in `independent_columns`."""
        is_aliased = np.ones(len(self.scale), bool)
        is_aliased[self.independent_columns] = False
        is_aliased[-1] = False
        return is_aliased.nonzero()[0]

    def eliminate_aliased_columns(self, W_scaled: FloatArray) -> FloatArray:
        """Return coefficients with the same logits as `W_scaled` that are 0 on aliased columns."""
        if self.basis is None:
            return W_scaled
        W_reduced = np.zeros_like(W_scaled)
        coordinates = self.basis.T @ W_scaled[: len(self.basis)]
        W_reduced[self.independent_columns] = np.linalg.solve(
            self.basis[self.independent_columns].T, coordinates
        )
        return W_reduced

    def compute_null_vectors(self) -> FloatArray:
        """Return one null vector of [X 1] for each aliased column, as the columns of a matrix.

        Each is the aliased column minus its representation by the independent columns.
        """
        aliased_columns = self.aliased
        null_vectors = np.zeros((len(self.scale), len(aliased_columns)))
        null_vectors[aliased_columns, np.arange(len(aliased_columns))] = 1
        null_vectors -= self.eliminate_aliased_columns(null_vectors)
        # Unscaling could amplify rounding errors and make an unrelated column appear involved.
        null_vectors[abs(null_vectors) < 10 * self.tie_tolerance] = 0
        return self.unscale_coefficients(null_vectors)


def compute_row_space(
    problem: Problem, rows: IndexArray | None = None, ignore_work_limit: bool = False
) -> RowSpace | None:
    """Return the span of all rows of `problem`, or None if X exceeds the size limits.

    The sample `rows` is extended until it spans all rows. `ignore_work_limit` disables the limit on
    the operation count for a wide X.
    """
    n_rows = problem.design.n_rows
    n_columns = problem.shape[0]
    if not problem.in_memory:
        return extend_to_spanning_sample(
            problem, problem.sample_rows(None, count_initial_rows(problem))
        )[1]
    if rows is None:
        rows = select_evenly_spaced_rows(n_rows, count_initial_rows(problem))
    while can_factorize(len(rows), n_columns, ignore_work_limit):
        space = RowSpace(problem, rows)
        if space.basis is None or len(rows) == n_rows:
            return space
        is_outside = space.is_outside(problem)
        is_outside[rows] = False
        if not is_outside.any():
            return space
        rows = extend_row_sample(rows, np.flatnonzero(is_outside))
    return None


def extend_to_spanning_sample(
    problem: Problem, row_data: list[RowData]
) -> tuple[list[RowData], RowSpace | None]:
    """Extend `row_data` from the shards until it spans all rows, and return it with its span."""
    rank = -1
    while (space := compute_row_space(problem.with_row_data(row_data))) and space.basis is not None:
        n_rows = sum(X.shape[0] for X, _ in row_data)
        if space.rank <= rank:
            break
        new_rows = problem.sample_rows(space.is_outside, n_rows)
        if not new_rows:
            break
        row_data = new_rows + row_data
        rank = space.rank
    return row_data, space


@lru_cache(8)
def get_fixed_normals(count: int) -> FloatArray:
    """Return `count` fixed standard normal values, cached because seeding is relatively slow."""
    normals = np.random.default_rng(0).standard_normal(count)
    normals.flags.writeable = False
    return normals


def count_initial_rows(problem: Problem) -> int:
    """Return the number of rows in the first sample from which the rank is found."""
    return min(problem.design.n_rows, max(1000, 4 * problem.shape[0]))


def get_max_rank(problem: Problem) -> int:
    """Return an upper bound on the rank of [X 1], from its numbers of rows and nonzero columns."""
    n_nonzero_columns = int(np.count_nonzero(problem.design.column_max_abs)) + problem.intercept
    return min(problem.design.n_rows, n_nonzero_columns)


def is_rank_expensive(problem: Problem, n_rows: int) -> bool:
    """Return whether factorizing a dense sample of `n_rows` rows exceeds MAX_RANK_FLOPS.

    The Gram matrix of a tall dense X costs about as much as a fit, so only the cost of its SVD is
    compared with the limit.
    """
    n_columns = problem.shape[0]
    order = min(n_rows, n_columns)
    if n_rows * n_columns * order <= limits.MAX_RANK_FLOPS:
        return False
    return (
        problem.costs.design_size.layout != "dense" or n_columns * order**2 > limits.MAX_RANK_FLOPS
    )


def can_factorize(n_rows: int, n_columns: int, ignore_work_limit: bool = False) -> bool:
    """Return whether a dense (n_rows, n_columns) matrix is within the factorization limits."""
    is_within_flop_limit = n_rows >= n_columns or n_rows**2 * n_columns <= limits.MAX_RANK_FLOPS
    return n_rows * n_columns <= limits.MAX_DENSE_ENTRIES and (
        is_within_flop_limit or ignore_work_limit
    )


def extend_row_sample(rows: IndexArray, candidates: IndexArray) -> IndexArray:
    """Return `rows` merged with at most len(rows) evenly spaced elements of `candidates`."""
    return np.union1d(rows, candidates[select_evenly_spaced_rows(len(candidates), len(rows))])


def _compute_whitening(
    X: FloatArray, n_columns: int
) -> tuple[FloatArray, FloatArray, FloatArray | None, float]:
    """Return (transform, inverse_transform, basis, condition_number) for whitening `X`.

    X @ transform has orthonormal columns, and inverse_transform.T @ transform is the identity.
    `basis` is an orthonormal basis of the row space, or None at full column rank. All columns of
    `X` after the first `n_columns` must be 0.
    """
    active_columns = X[:, :n_columns]
    if len(X) >= n_columns and (whitening := compute_cholesky_whitening(X.T @ X, n_columns)):
        transform, inverse_transform, condition = whitening
        if condition < MAX_CHOLESKY_CONDITION:
            return transform, inverse_transform, None, condition
    order = min(active_columns.shape)
    # NumPy's SVD allocates its copies and LAPACK's workspace outside the memory budget.
    svd_bytes = 8 * order * (3 * n_columns + 6 * order)
    require_memory(
        svd_bytes, f"The rank of {n_columns:,} columns", "Use fewer unpenalized features"
    )
    if len(X) >= n_columns:
        active_columns = compute_r_factor(active_columns)
    V, singular_values, _ = np.linalg.svd(active_columns.T, full_matrices=False)
    singular_values = singular_values[singular_values > RANK_TOLERANCE * singular_values[0]]
    V = V[:, : len(singular_values)]
    transform, inverse_transform = np.zeros((2, X.shape[1], len(singular_values)))
    transform[:n_columns] = V / singular_values
    inverse_transform[:n_columns] = V * singular_values
    condition = float(singular_values[0] / singular_values[-1]) if singular_values.size else 1.0
    return transform, inverse_transform, None if len(singular_values) == len(V) else V, condition
