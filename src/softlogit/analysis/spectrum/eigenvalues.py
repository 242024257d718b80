"""The extreme eigenvalues of a positive semidefinite matrix, with rounding error bounds."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.sparse.linalg import LinearOperator, eigsh

from softlogit.array_types import FloatArray
from softlogit.kernels.linalg.lapack import (
    compute_cholesky,
    compute_extreme_eigenvalues,
    compute_largest_eigenpair,
    invert_cholesky,
)

EPS = float(np.finfo(float).eps)
# The relative rounding error of a sum of positive terms, or of a largest eigenvalue.
RELATIVE_ROUNDOFF = 1e-13
# The minimum lambda_min / lambda_max at which lambda_min has 11 correct digits, given a rounding
# error proportional to lambda_max.
MIN_RECIPROCAL_CONDITION = 1e-4


class Eigenvalue(NamedTuple):
    """Lower and upper bounds on an eigenvalue, and its unit eigenvector."""

    low: float
    high: float
    vector: FloatArray


def check_no_overflow(values: FloatArray | float) -> None:
    if not np.isfinite(values).all():
        raise ValueError(
            "The Hessian overflows float64: its entries must be finite; got a maximum magnitude "
            f"of {np.max(np.abs(values))}. Rescale X or sample_weight."
        )


def bound_max_eigenpair(A: FloatArray) -> Eigenvalue:
    """Return bounds on the largest eigenvalue of `A`, reading only its lower triangle."""
    check_no_overflow(A)
    if (eigenpair := compute_largest_eigenpair(A)) is None:
        values, vectors = np.linalg.eigh(A)
        eigenpair = float(values[-1]), vectors[:, -1]
    value, vector = eigenpair
    relative_error = RELATIVE_ROUNDOFF + 4 * EPS * len(A)
    return Eigenvalue(value * (1 - relative_error), value * (1 + relative_error), vector)


def bound_max_eigenvalue(A: FloatArray) -> float:
    """Return `bound_max_eigenpair(A).high` without computing the eigenvector."""
    value = compute_extreme_eigenvalues(A)[1]
    return (
        value * (1 + RELATIVE_ROUNDOFF + 4 * EPS * len(A))
        if math.isfinite(value)
        else bound_max_eigenpair(A).high
    )


def compute_eigenvalue_range(A: FloatArray) -> tuple[float, float]:
    """Return the (min, max) eigenvalues of `A`. A minimum within rounding error of 0 is 0."""
    low, high = compute_extreme_eigenvalues(A)
    if low > MIN_RECIPROCAL_CONDITION * high:
        return low, high
    check_no_overflow(A)
    min_eigenpair = bound_min_eigenpair(A)
    low = (
        float(min_eigenpair.vector @ A @ min_eigenpair.vector)
        if min_eigenpair.low > min_eigenpair.high / 2
        else 0.0
    )
    return low, high if math.isfinite(high) else bound_max_eigenpair(A).high


def bound_min_eigenpair(A: FloatArray) -> Eigenvalue:
    """Return bounds on the smallest eigenvalue of `A`.

    The bounds are computed from the inverse of `A` scaled to a unit diagonal, so differently scaled
    columns cause no loss of precision.
    """
    scales = np.sqrt(A.diagonal().clip(0))
    if scales.min() < 1e-140:
        return Eigenvalue(0.0, 2e-280, 1.0 * (np.arange(len(A)) == scales.argmin()))
    jitter = EPS * (len(A) + 30)
    factor = None
    while factor is None:
        jitter *= 4
        factor = compute_cholesky(A / scales / scales[:, None] + jitter * np.eye(len(A)))
    inverse_matrix = invert_cholesky(factor, True)
    relative_scales = scales.min() / scales
    norm = float((abs(inverse_matrix).sum(axis=0) + inverse_matrix.diagonal()).max())
    low, high, vector = bound_max_eigenpair(
        inverse_matrix * relative_scales * relative_scales[:, None]
    )
    min_diagonal = float(scales.min()) ** 2
    return Eigenvalue(
        min_diagonal / high * max(0, 1 - 2 * jitter * norm), min_diagonal / low, vector
    )


def bound_extreme_eigenpair(matrices: FloatArray, sign: int) -> Eigenvalue:
    """Return the largest (`sign` 1) or smallest (`sign` -1) eigenvalue over `matrices`.

    A Cholesky test eliminates most matrices without an eigendecomposition.
    """
    bound_eigenpair = bound_max_eigenpair if sign > 0 else bound_min_eigenpair
    first_index, *other_indices = np.argsort(-sign * np.einsum("kii->k", matrices))
    best_eigenpair = bound_eigenpair(matrices[first_index])
    for k in other_indices:
        threshold = best_eigenpair.low if sign > 0 else best_eigenpair.high
        if compute_cholesky(sign * (threshold * np.eye(matrices.shape[1]) - matrices[k])) is None:
            candidate_eigenpair = bound_eigenpair(matrices[k])
            is_more_extreme = (
                candidate_eigenpair.low > threshold
                if sign > 0
                else candidate_eigenpair.high < threshold
            )
            if is_more_extreme:
                best_eigenpair = candidate_eigenpair
    return best_eigenpair


def make_linear_operator(matvec: Callable[[FloatArray], FloatArray], order: int) -> LinearOperator:
    return LinearOperator((order, order), matvec=matvec, dtype=np.float64)


def estimate_max_eigenvalue(matvec: Callable[[FloatArray], FloatArray], order: int) -> float:
    """Return the largest eigenvalue of the operator `matvec` of size `order`, by Lanczos."""
    start = np.random.default_rng(0).standard_normal(order)
    if not matvec(start).any():
        return 0.0
    values = eigsh(
        make_linear_operator(matvec, order),
        1,
        which="LA",
        v0=start,
        tol=1e-8,
        return_eigenvectors=False,
    )
    return float(values[0])
