"""The covariance of an estimate, in the orthonormal basis of the classes, for X of full rank."""

import numpy as np

from softlogit.array_types import FloatArray
from softlogit.kernels.linalg.lapack import invert_if_well_conditioned
from softlogit.objective.hessian import compute_orthonormal_hessian
from softlogit.objective.problem import Problem

# An eigenvalue below this threshold, in a Hessian scaled to a unit diagonal, is roundoff error.
MIN_EIGENVALUE = 1e-14


def invert_information(
    problem: Problem, W: FloatArray, null_basis: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the pseudo-inverse of the Hessian at W, and its numerically flat directions.

    `null_basis` has orthonormal columns that span the Hessian's null space. The pseudo-inverse also
    omits directions whose curvature is roundoff. Those are the columns of the second result, and
    each is at most one standard error long.
    """
    H = compute_orthonormal_hessian(problem, W)
    if null_basis.size:
        null_curvature = float(H.diagonal().mean()) or 1.0
        H += null_curvature * (null_basis @ null_basis.T)
    covariance = invert_if_well_conditioned(H, 1 / MIN_EIGENVALUE)
    flat_directions = null_basis[:, :0]
    if covariance is None:
        scales = np.sqrt(H.diagonal().clip(1e-100))[:, None]
        eigenvalues, eigenvectors = np.linalg.eigh(H / scales / scales.T)
        eigenvectors = eigenvectors / scales
        is_flat = eigenvalues < 10 * MIN_EIGENVALUE
        curved_directions = eigenvectors[:, ~is_flat]
        covariance = curved_directions / eigenvalues[~is_flat] @ curved_directions.T
        flat_directions = eigenvectors[:, is_flat] / np.sqrt(10 * MIN_EIGENVALUE)
    if null_basis.size:
        covariance = covariance - null_basis @ null_basis.T / null_curvature
    return covariance, flat_directions
