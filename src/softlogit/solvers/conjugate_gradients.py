"""Preconditioned conjugate gradients."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from softlogit.array_types import FloatArray, SolveFunction
from softlogit.kernels.linalg.vector_ops import compute_inner_product, compute_linear_combination


def iterate_conjugate_gradients(
    multiply: Callable[[FloatArray], FloatArray],
    solve: SolveFunction,
    V: FloatArray,
    residual: FloatArray,
    n_threads: int,
) -> Iterator[float]:
    """Solve A V = b, and yield r' inv(M) r at the start and after each product with A.

    `multiply(d)` returns A d, and `solve(r)` returns inv(M) r. `V` and `residual`, which is
    r = b - A V, are updated in place.
    """
    direction = solve(residual.copy())
    preconditioned_residual = np.empty_like(residual)
    squared_norm = compute_inner_product(residual, direction, n_threads)
    yield squared_norm
    while squared_norm > 0:
        product = multiply(direction)
        curvature = compute_inner_product(direction, product, n_threads)
        if not 0 < curvature < math.inf:
            return
        step_length = squared_norm / curvature
        compute_linear_combination([1, step_length], [V, direction], V, n_threads)
        compute_linear_combination([1, -step_length], [residual, product], residual, n_threads)

        preconditioned_residual[...] = residual
        preconditioned_residual = solve(preconditioned_residual)
        previous_squared_norm = squared_norm
        squared_norm = compute_inner_product(residual, preconditioned_residual, n_threads)
        yield squared_norm
        beta = squared_norm / previous_squared_norm
        compute_linear_combination(
            [1, beta], [preconditioned_residual, direction], direction, n_threads
        )
