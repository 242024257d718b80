"""The Hessian of the loss, assembled from one Gram matrix for each pair of classes.

Block (k, j) is -sum_n s_n p_nk p_nj x_n x_n'. A diagonal block is computed as minus the sum of the
other blocks in its row, which avoids the cancellation in p (1 - p).
"""

from functools import cache

import numpy as np

from softlogit.array_types import FloatArray, IndexArray
from softlogit.kernels.hessian.assembly import assemble_hessian
from softlogit.kernels.runtime.resources import MEMORY_CHECK_THRESHOLD_BYTES, require_memory
from softlogit.objective.class_bases import get_class_basis
from softlogit.objective.evaluation import compute_pair_grams
from softlogit.objective.problem import Problem


def compute_class_grams(problem: Problem, W: FloatArray) -> FloatArray:
    """Return the diagonal blocks of the Hessian at W, with shape (n_outputs, D + 1, D + 1)."""
    return problem.sum_over_blocks(
        lambda block: block.design.compute_gram_matrices(block.compute_row_outputs("curvature", W))
    )


@cache
def get_class_pairs(n_classes: int) -> tuple[IndexArray, IndexArray]:
    """Return the indices k and j of all pairs k > j, in the order of `compute_pair_grams`."""
    first_classes, second_classes = np.tril_indices(n_classes, -1)
    return first_classes, second_classes


def assemble_hessian_in_basis(grams: FloatArray, basis: FloatArray) -> FloatArray:
    """Return the Hessian H[a, i, b, l] in the class `basis`, which has shape (K, K - 1).

    a and b index the columns of `basis`, and i and l index the terms. `grams` is the result of
    `compute_pair_grams`.
    """
    n_classes = len(basis)
    n_terms = grams.shape[1]
    reference_basis = basis[1:] - basis[0]
    H = reference_basis.T @ assemble_hessian(grams, n_classes, 0).reshape(n_classes - 1, -1)
    H = reference_basis.T @ H.reshape(-1, n_classes - 1, n_terms)
    return np.asarray(H.reshape(n_classes - 1, n_terms, n_classes - 1, n_terms))


def compute_orthonormal_hessian(problem: Problem, W: FloatArray) -> FloatArray:
    """Return the Hessian at W in the order of `flatten_coefficients`, without the intercept."""
    H = assemble_hessian_in_basis(
        compute_pair_grams(problem, W)[:, :-1, :-1],
        get_class_basis("orthonormal", problem.n_outputs),
    )
    return H.reshape(len(H) * H.shape[1], -1)


def compute_gram_matrix(problem: Problem) -> FloatArray:
    """Return the Gram matrix [X 1]' S [X 1] of `problem`, where S is diag(row weights)."""

    def compute_shard_gram(shard: Problem) -> FloatArray:
        ones = np.ones((shard.design.n_rows, 1))
        return shard.design.compute_gram_matrices(ones, shard.targets.weights)

    _require_matrix_memory("A Gram matrix", problem.shape[0], 24, "Use fewer features")
    return np.asarray(problem.sum_over_shards(compute_shard_gram)[0])


def compute_bohning_matrix(problem: Problem) -> FloatArray:
    """Return Böhning's matrix B. With one output per class, kron(I, B) >= H at every W."""
    return compute_gram_matrix(problem) / 2 + np.diag(problem.ridge)


def compute_dense_hessian(problem: Problem, W: FloatArray) -> FloatArray:
    """Return the Hessian at W without the intercept, with shape (K D, K D) in class-major order."""
    K, D = problem.targets.n_classes, problem.design.n_features
    grams = compute_pair_grams(problem, W, hint="Use hessian_product")[:, :D, :D]
    return assemble_hessian(grams, K, n_threads=problem.n_threads).reshape(K * D, K * D)


def compute_hessian_block(problem: Problem, W: FloatArray, k: int, j: int) -> FloatArray:
    """Return the block of the Hessian at W for the classes `k` and `j`, without the intercept."""

    def compute_term(row_block: Problem) -> FloatArray:
        design = row_block.design
        if k == j:
            curvatures = row_block.compute_row_outputs("curvature", W)
            return design.compute_gram_matrices(curvatures[:, [k]])
        P = row_block.compute_row_outputs("probability", W)[:, [k, j]]
        return -design.compute_gram_matrices(P, row_block.targets.weights, use_column_pairs=True)

    _require_matrix_memory("A Hessian block", problem.design.n_features, 16, "Use hessian_product")
    return problem.sum_over_blocks(compute_term)[0, :-1, :-1].copy()


def _require_matrix_memory(name: str, order: int, bytes_per_entry: float, hint: str) -> None:
    """Raise MemoryLimitError, with `name` and `hint`, if a square matrix exceeds the limit."""
    n_bytes = bytes_per_entry * order**2
    if n_bytes > MEMORY_CHECK_THRESHOLD_BYTES:
        require_memory(n_bytes, f"{name} of {order:,} rows", hint)
