"""The diagonal of the Hessian as a preconditioner."""

import math

import numpy as np

from softlogit.array_types import FloatArray
from softlogit.kernels.steps.diagonal_solve import invert_moments, solve_diagonal
from softlogit.objective.problem import Problem
from softlogit.preconditioners.protocol import Preconditioner

# For a wide X, the ridge is the only curvature in many directions, and division by the diagonal
# spreads that cluster of eigenvalues. Adding up to this multiple of the ridge limits the spread.
DEFAULT_DAMPING_FACTOR = 5


class DiagonalPreconditioner(Preconditioner):
    """A preconditioner that divides by the Hessian's diagonal for the centered features.

    For each class, the features are centered on their means, weighted by the curvatures
    s p (1 - p). `means` and `inverse_diagonal` have the shape of W.
    """

    def __init__(
        self, problem: Problem, W: FloatArray, damping_factor: float = DEFAULT_DAMPING_FACTOR
    ) -> None:
        self.damping_factor = damping_factor
        self.n_threads = problem.n_threads
        self.rebuild(problem, W)

    def rebuild(self, problem: Problem, W: FloatArray) -> None:
        # This frees the old arrays before the build.
        self.means: FloatArray = np.empty(0)
        self.inverse_diagonal: FloatArray = np.empty(0)

        sums, diagonal = problem.compute_curvature_moments(W)
        invert_damped_moments(problem, sums, diagonal, self.damping_factor)
        self.means = sums
        self.inverse_diagonal = diagonal

    def __call__(self, gradient: FloatArray) -> FloatArray:
        solve_diagonal(self.means, self.inverse_diagonal, gradient, self.n_threads)
        return gradient


def invert_damped_moments(
    problem: Problem, sums: FloatArray, diagonal: FloatArray, damping_factor: float
) -> None:
    """Overwrite the curvature moments of `problem` with the means and the inverse diagonal."""
    min_curvature = np.finfo(sums.dtype).tiny ** 0.5
    diagonal[-1] = problem.intercept / np.maximum(diagonal[-1], min_curvature)
    ridge = problem.ridge
    mean_ridge = float(ridge.mean()) if damping_factor else 0.0
    if mean_ridge:
        n_rows = problem.design.n_rows
        trace = float(diagonal[:-1].sum()) / sums.shape[1]
        # Damping helps only if the mean eigenvalue of the loss is well above the ridge.
        eigenvalue_ratio_factor = math.sqrt(min(trace / n_rows / mean_ridge, 1))
        ridge = ridge * (1 + damping_factor * min(len(ridge) / n_rows, 1) * eigenvalue_ratio_factor)
    invert_moments(sums, diagonal, ridge, problem.n_threads)
