"""The subspace on which the eigenvalues of the Hessian are defined.

It excludes the directions in the null spaces of both X and the ridge. If X has more columns than
rows, the coordinates are also rotated so that all but N columns are zero, and one zero column
represents all of them.
"""

from dataclasses import replace

import numpy as np
from scipy.linalg import qr

from softlogit import limits
from softlogit.analysis.existence.row_space import (
    SIZE_LIMIT_MESSAGE,
    RowSpace,
    can_factorize,
    compute_row_space,
)
from softlogit.array_types import FloatArray
from softlogit.designs.dense import DenseDesign
from softlogit.kernels.linalg.lapack import compute_cholesky, invert_cholesky
from softlogit.kernels.runtime.blas_threads import run_blas_task
from softlogit.objective.hessian import compute_bohning_matrix
from softlogit.objective.penalties import RidgePenalty
from softlogit.objective.problem import Problem


class HessianSubspace:
    """A reduced `problem` and `W` whose Hessian has the eigenvalues of the original.

    The subspace has `size` coordinates for each class.
    """

    def __init__(
        self, problem: Problem, W: FloatArray, whiten: bool = False, is_full_rank: bool = False
    ) -> None:
        """Reduce the columns of `problem` and `W`, and compute the basis of the subspace.

        If `whiten` is True, the basis makes Böhning's bound the identity. If `is_full_rank` is
        True, the subspace is the entire space, and the rank is not computed.
        """
        self.problem, self.W = _reduce_columns(problem, W)
        self.n_columns = self.problem.design.n_features + problem.intercept
        self.basis = None if is_full_rank else _compute_subspace_basis(self.problem)
        self.size = self.n_columns if self.basis is None else self.basis.shape[1]
        if whiten:
            cholesky_factor = compute_cholesky(
                self.restrict_matrices(compute_bohning_matrix(self.problem))
            )
            if cholesky_factor is None:
                raise ValueError(
                    "X'X must be numerically positive definite; got nearly collinear columns in "
                    f"X, for which the Cholesky factorization of order {self.size:,} failed. Drop "
                    "the redundant columns."
                )
            whitening = invert_cholesky(cholesky_factor, False).T
            self.basis = whitening if self.basis is None else self.basis @ whitening

    def restrict_matrices(self, matrices: FloatArray) -> FloatArray:
        """Return B'A B for each matrix A in `matrices`, where B is the basis of the subspace."""
        matrices = matrices[..., : self.n_columns, : self.n_columns]
        return matrices if self.basis is None else self.basis.T @ matrices @ self.basis

    def expand(self, coordinates: FloatArray) -> FloatArray:
        """Return the coefficient matrix that has these `coordinates` in the subspace."""
        V = np.zeros((len(self.W), coordinates.shape[1]))
        V[: self.n_columns] = coordinates if self.basis is None else self.basis @ coordinates
        return V

    def restrict(self, gradient: FloatArray) -> FloatArray:
        gradient = gradient[: self.n_columns]
        return gradient if self.basis is None else self.basis.T @ gradient


def count_reduced_columns(problem: Problem) -> int:
    """Return the number of columns of a HessianSubspace's problem, including the intercept."""
    if problem.design.n_features <= problem.design.n_rows:
        return problem.shape[0]
    n_rows = problem.design.n_rows
    n_rotatable = int(np.unique_counts(problem.ridge[:-1])[1].max())
    can_rotate = can_factorize(n_rows, n_rotatable) and problem.in_memory
    n_redundant = n_rotatable - n_rows - 1 if can_rotate else 0
    return problem.shape[0] - max(0, n_redundant)


def _reduce_columns(problem: Problem, W: FloatArray) -> tuple[Problem, FloatArray]:
    """Return a problem and a W with the same spectrum and, for a wide X, fewer columns.

    The columns with the most frequent ridge strength are replaced by their principal components.
    """
    if count_reduced_columns(problem) == problem.shape[0]:
        return problem, W
    strengths, counts = np.unique_counts(problem.ridge[:-1])
    strength = strengths[counts.argmax()]
    rotated_columns = np.flatnonzero(problem.ridge[:-1] == strength)
    other_columns = np.flatnonzero(problem.ridge[:-1] != strength)
    rotated_problem = problem.take_columns(rotated_columns)
    n_rows = problem.design.n_rows
    left_vectors, singular_values, _ = run_blas_task(
        n_rows**2 * (2 * len(rotated_columns) + 20 * n_rows),
        problem.n_threads,
        lambda: np.linalg.svd(qr(rotated_problem.design.to_array().T, mode="r")[0][:n_rows].T),
    )
    rank = (
        n_rows if strength else _require_row_space(replace(rotated_problem, intercept=False)).rank
    )
    columns: list[FloatArray] = [(left_vectors * singular_values)[:, :rank], np.zeros((n_rows, 1))]
    if other_columns.size:
        columns.append(problem.design.take_columns(other_columns).to_array())
    reduced_problem = replace(
        problem,
        design=DenseDesign(np.hstack(columns), problem.n_threads),
        targets=replace(problem.targets, offset=problem.compute_row_outputs("logit", W)),
        penalty=RidgePenalty(np.r_[np.full(rank + 1, strength), problem.ridge[other_columns], 0.0]),
    )
    return reduced_problem, np.zeros(reduced_problem.shape)


def _require_row_space(problem: Problem) -> RowSpace:
    if space := compute_row_space(problem):
        return space
    raise ValueError(
        f"{SIZE_LIMIT_MESSAGE} for computing the rank of its unpenalized columns; got "
        f"{problem.design.n_rows:,} rows and {problem.design.n_features:,} columns. "
        "Set ridge above 0, or use spectral_bounds(method='rows')."
    )


def _compute_subspace_basis(problem: Problem) -> FloatArray | None:
    """Return an orthonormal basis of the subspace, or None if it is the entire space.

    Columns that are in no linear dependency retain their unit vectors.
    """
    unpenalized_columns = problem.find_unpenalized_features()
    if not unpenalized_columns.size:
        return None
    space = _require_row_space(problem.take_columns(unpenalized_columns))
    n_columns = problem.design.n_features + problem.intercept
    if space.basis is None:
        return None
    if not space.rank and len(unpenalized_columns) == n_columns:
        raise ValueError("X must have a nonzero entry if ridge is 0; got all zeros.")
    if n_columns > limits.MAX_FACTORIZATION_ORDER:
        raise ValueError(
            f"A rank deficient X must have at most {limits.MAX_FACTORIZATION_ORDER:,} columns; "
            f"got {n_columns:,}. Set ridge above 0, or use spectral_bounds(method='rows')."
        )
    null_vectors = space.compute_null_vectors()
    is_dependent = null_vectors.any(axis=1)
    dependent_columns = np.append(unpenalized_columns, problem.shape[0] - 1)[is_dependent]
    basis = np.eye(n_columns)
    basis[np.ix_(dependent_columns, dependent_columns)] = qr(null_vectors[is_dependent])[0]
    return np.delete(basis, dependent_columns[: null_vectors.shape[1]], axis=1)
