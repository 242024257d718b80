"""A preconditioner for many correlated features: the diagonal with a low-rank correction.

Let d be the diagonal of one class, and U the leading eigenvectors of the features' correlation
matrix, which all classes share. Then inv(M) = inv(d) - inv(d)^(1/2) U diag(c) U' inv(d)^(1/2),
where c reduces each leading eigenvalue to the smallest of them. This is the form of the Nyström
preconditioner of Frangella, Tropp and Udell.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from softlogit.array_types import FloatArray
from softlogit.cost_model import N_SHARED_FACTORS, SHARED_FACTOR_SAMPLE_ROWS
from softlogit.kernels.linalg.matrix_product import multiply_matrices
from softlogit.kernels.linalg.vector_ops import center_rows
from softlogit.objective.problem import Problem
from softlogit.preconditioners.diagonal import DiagonalPreconditioner
from softlogit.preconditioners.protocol import Preconditioner

# The lower bound to which eigenvalues are clipped. The eigenvalues of a correlation matrix have a
# mean of 1, so those below this bound are noise.
MIN_EIGENVALUE = 1e-2
# The minimum factor by which the low-rank correction scales an eigenvalue.
MIN_EIGENVALUE_SCALE = 1e-4


def compute_shared_factors(problem: Problem, W: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the correlation matrix's leading eigenvectors U and eigenvalues, in ascending order.

    Nyström's method estimates them from rows of `problem`, which are sampled in proportion to their
    total curvature at `W`.
    """
    ones = np.ones(problem.n_outputs, W.dtype)
    curvatures = [
        block.compute_row_outputs("curvature", W) @ ones for _, block in problem.iter_row_blocks()
    ]
    cumulative_curvatures = np.cumsum(np.concatenate(curvatures), dtype=float)
    quantiles = (np.arange(SHARED_FACTOR_SAMPLE_ROWS) + 0.5) / SHARED_FACTOR_SAMPLE_ROWS
    rows = cumulative_curvatures.searchsorted(quantiles * cumulative_curvatures[-1])
    rows, counts = np.unique_counts(rows.clip(max=len(cumulative_curvatures) - 1))

    # Z is the sample, standardized so that Z'Z is the weighted correlation matrix.
    Z = problem.design.take_rows(rows).to_array()
    row_weights = counts / SHARED_FACTOR_SAMPLE_ROWS
    Z -= row_weights @ Z * problem.intercept
    Z *= np.sqrt(row_weights)[:, None]
    Z /= np.sqrt(np.einsum("nj,nj->j", Z, Z)) + 1e-150

    test_matrix = np.random.default_rng(0).standard_normal((len(Z), N_SHARED_FACTORS))
    multiply = partial(multiply_matrices, n_threads=problem.n_threads)
    sketch = multiply(Z.T, np.linalg.qr(multiply(Z, multiply(Z.T, test_matrix)))[0])
    eigenvalues, eigenvectors = np.linalg.eigh(sketch.T @ sketch)
    eigenvalues = eigenvalues.clip(MIN_EIGENVALUE)
    return (sketch @ (eigenvectors / np.sqrt(eigenvalues))).astype(W.dtype), eigenvalues


@dataclass
class SharedFactorCache:
    """A cache of the eigenvectors U and the eigenvalues from `compute_shared_factors`.

    The factors change little with W, so a fit or a path computes them once.
    """

    factors: tuple[FloatArray, FloatArray] | None = None


class LowRankCorrection:
    """The preconditioner `diagonal`, corrected by the factors from `compute_shared_factors`."""

    def __init__(
        self,
        problem: Problem,
        diagonal: DiagonalPreconditioner,
        U: FloatArray,
        factor_eigenvalues: FloatArray,
    ) -> None:
        self.diagonal = diagonal
        self.U = U
        inverse_diagonal = diagonal.inverse_diagonal[:-1]
        self.inverse_sqrt_diagonal = np.sqrt(inverse_diagonal)
        # The fraction of the diagonal that comes from the ridge has no correlations.
        ridge_fractions = (problem.ridge[:-1] @ inverse_diagonal / len(inverse_diagonal)).clip(0, 1)
        eigenvalues = ridge_fractions + (1 - ridge_fractions) * factor_eigenvalues[:, None]
        scales = (eigenvalues[0] / eigenvalues).clip(MIN_EIGENVALUE_SCALE)
        self.correction_weights = (1 - scales).astype(inverse_diagonal.dtype)

    def solve(self, gradient: FloatArray) -> FloatArray:
        means = self.diagonal.means[:-1]
        scaling = self.inverse_sqrt_diagonal
        n_threads = self.diagonal.n_threads
        scaled_gradient = (gradient[:-1] - means * gradient[-1]) * scaling
        projections = multiply_matrices(self.U.T, scaled_gradient, n_threads)
        correction = multiply_matrices(self.U, self.correction_weights * projections, n_threads)
        correction *= scaling
        self.diagonal(gradient)
        gradient[:-1] -= correction
        gradient[-1] += np.einsum("jk,jk->k", means, correction)
        return gradient


class DiagonalLowRankPreconditioner(Preconditioner):
    """The diagonal preconditioner of a softmax, corrected by the shared factors in `cache`."""

    def __init__(self, problem: Problem, W: FloatArray, cache: SharedFactorCache) -> None:
        if cache.factors is None:
            cache.factors = compute_shared_factors(problem, W)
        self.factors = cache.factors
        self.diagonal = DiagonalPreconditioner(problem, W, damping_factor=0)
        self.correction = LowRankCorrection(problem, self.diagonal, *self.factors)

    def rebuild(self, problem: Problem, W: FloatArray) -> None:
        self.diagonal.rebuild(problem, W)
        self.correction = LowRankCorrection(problem, self.diagonal, *self.factors)

    def __call__(self, gradient: FloatArray) -> FloatArray:
        return center_rows(self.correction.solve(gradient))
