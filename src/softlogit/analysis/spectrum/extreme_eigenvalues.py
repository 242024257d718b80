"""The extreme eigenvalues of the Hessian, and the largest eigenvalue of X'SX."""

import math
import warnings
from collections.abc import Callable

import numpy as np
from scipy.sparse.linalg import cg, lobpcg

from softlogit import limits
from softlogit.analysis.spectrum.eigenvalues import (
    bound_max_eigenvalue,
    compute_eigenvalue_range,
    estimate_max_eigenvalue,
    make_linear_operator,
)
from softlogit.analysis.spectrum.subspace import HessianSubspace
from softlogit.array_types import Array, FloatArray
from softlogit.designs.protocol import PassRequest
from softlogit.designs.targets import Targets
from softlogit.kernels.runtime.blas_threads import run_blas_task
from softlogit.objective.evaluation import compute_pair_grams
from softlogit.objective.hessian import assemble_hessian_in_basis, compute_gram_matrix
from softlogit.objective.problem import Problem
from softlogit.preconditioners.block_jacobi import ClassBlockPreconditioner
from softlogit.preconditioners.diagonal import DiagonalPreconditioner

# The maximum number of unknowns for which method="auto" forms the Hessian.
MAX_AUTO_DENSE_ORDER = 1500
# The target and the maximum relative residual of an iterative lambda_min. Only a cluster of
# eigenvalues prevents reaching the target.
TARGET_RESIDUAL = 1e-5
MAX_RESIDUAL = 1e-3
# The maximum Hessian order at which the dense method is always used, because SciPy's iterative
# eigensolvers require a larger matrix.
MAX_ALWAYS_DENSE_ORDER = 20


def compute_hessian_extremes(
    space: HessianSubspace, class_basis: FloatArray, method: str
) -> tuple[float, float]:
    """Return the (min, max) eigenvalues of the Hessian on `space`, in `class_basis`.

    A minimum within rounding error of 0 is returned as 0.
    """
    order = space.size * class_basis.shape[1]
    if method == "dense" and order > limits.MAX_FACTORIZATION_ORDER:
        raise ValueError(
            f"method='dense' requires a Hessian of at most {limits.MAX_FACTORIZATION_ORDER:,} "
            f"rows; got {order:,}."
        )
    max_dense_order = MAX_AUTO_DENSE_ORDER if method == "auto" else MAX_ALWAYS_DENSE_ORDER
    if method == "dense" or order <= max_dense_order:
        return _compute_dense_extremes(space, class_basis)
    extremes = _compute_iterative_extremes(space, class_basis)
    if extremes is None and method == "auto" and order <= limits.MAX_FACTORIZATION_ORDER:
        return _compute_dense_extremes(space, class_basis)
    if extremes is None:
        raise ArithmeticError(
            f"The smallest eigenvalue did not converge with method={method!r}, because the "
            f"Hessian of order {order:,} is nearly singular. Set ridge above 0, or use "
            "spectral_bounds."
        )
    return extremes


def _compute_dense_extremes(space: HessianSubspace, class_basis: FloatArray) -> tuple[float, float]:
    problem = space.problem
    order = space.size * class_basis.shape[1]
    H = assemble_hessian_in_basis(
        space.restrict_matrices(compute_pair_grams(problem, space.W)), class_basis
    ).reshape(order, order)
    if any(problem.ridge.tolist()):
        H += np.kron(class_basis.T @ class_basis, space.restrict_matrices(np.diag(problem.ridge)))
    return run_blas_task(4 * order**3, problem.n_threads, lambda: compute_eigenvalue_range(H))


def _compute_iterative_extremes(
    space: HessianSubspace, class_basis: FloatArray
) -> tuple[float, float] | None:
    """Return the (min, max) eigenvalues by LOBPCG and Lanczos, or None if LOBPCG fails."""
    problem = space.problem
    order = space.size * class_basis.shape[1]

    def restrict_operator(
        basis: FloatArray, operator: Callable[[FloatArray], FloatArray]
    ) -> Callable[[FloatArray], FloatArray]:
        def apply_restricted(z: FloatArray) -> FloatArray:
            V = space.expand(z.reshape(space.size, -1) @ basis.T)
            result: FloatArray = (space.restrict(operator(V)) @ basis).ravel()
            return result

        return apply_restricted

    multiply_hessian = restrict_operator(
        class_basis,
        lambda V: problem.compute_loss_hessian_product(space.W, V)[0] + problem.ridge[:, None] * V,
    )
    use_class_blocks = problem.n_outputs * problem.shape[0] ** 2 <= 2**25
    preconditioner = (
        ClassBlockPreconditioner(problem, space.W)
        if use_class_blocks
        else DiagonalPreconditioner(problem, space.W)
    )
    apply_preconditioner = restrict_operator(np.linalg.pinv(class_basis).T, preconditioner)
    lambda_max = estimate_max_eigenvalue(multiply_hessian, order)
    H = make_linear_operator(multiply_hessian, order)
    M = make_linear_operator(apply_preconditioner, order)
    # With a ridge, only directions that change the intercept can have eigenvalues below the ridge's
    # cluster.
    start = np.random.default_rng(0).standard_normal((len(space.W), problem.n_outputs))
    if problem.intercept and problem.ridge.any():
        start[:-1] *= 1e-4
    vector: Array = cg(H, (space.restrict(start) @ class_basis).ravel(), M=M, maxiter=200)[0][
        :, None
    ]
    # The tolerance of LOBPCG is absolute, so it is reduced together with the estimate.
    value = lambda_max
    residual = math.inf
    for _ in range(12):
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            values, vector = lobpcg(
                H, vector, M=M, tol=TARGET_RESIDUAL * value / 2, maxiter=400, largest=False
            )
        previous_residual = residual
        value = float(values[0])
        if not value > 0:
            return None
        residual = float(np.linalg.norm(multiply_hessian(vector) - value * vector[:, 0])) / value
        if residual <= TARGET_RESIDUAL or previous_residual / 2 < residual <= MAX_RESIDUAL:
            break
    return (value, lambda_max) if residual <= MAX_RESIDUAL else None


def compute_gram_norm(problem: Problem) -> float:
    """Return an upper bound on lambda_max(X'SX), where S is the diagonal matrix of row weights."""
    n_columns = problem.design.n_features + problem.intercept
    if n_columns <= 400:
        return bound_max_eigenvalue(compute_gram_matrix(problem)[:n_columns, :n_columns])
    binary_targets = problem.targets.apply_transform(
        lambda targets: Targets(2, weights=targets.weights)
    )

    def multiply_gram(v: FloatArray) -> FloatArray:
        # At W = 0 the Hessian of two classes is X'SX / 4.
        W, V, out = np.zeros((3, problem.shape[0], 1))
        V[:n_columns, 0] = 4 * v.ravel()
        problem.design.run_pass(PassRequest("hessian_product", W, V, sums=out), binary_targets)
        return np.asarray(out[:n_columns, 0])

    return estimate_max_eigenvalue(multiply_gram, n_columns) * (1 + 1e-8)


def compute_lipschitz_constant(problem: Problem, norm: float) -> float:
    """Return Böhning's Lipschitz constant of the gradient, given `norm` = lambda_max(X'SX)."""
    return norm / 2 + float(problem.ridge.max())


def compute_contraction_rate(step: float, lambda_min: float, lambda_max: float) -> float:
    return max(abs(1 - step * lambda_min), abs(1 - step * lambda_max))


def divide_or_inf(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator > 0 else math.inf
