"""A preconditioner for wide sparse data: a diagonal plus the largest terms of the Hessian.

H is the ridge plus a term s p_k p_j u u', with u = (e_k - e_j) (x) x_n, for each row and pair of
classes. Under a weak ridge, nearly all terms are negligible. The exceptions include equal rows with
different labels. A diagonal would spread the curvature of such a term over all features of its row.
Instead, M = D + U'U, where U has those terms and D is the diagonal of the others. By Woodbury's
identity, inv(M) = inv(D) - inv(D) U' inv(I + U inv(D) U') U inv(D).
"""

import math
from typing import Any

import numpy as np
from scipy.sparse import csr_array, hstack

from softlogit.array_types import FloatArray, IndexArray
from softlogit.cost_model import MAX_PRECONDITIONER_RANK
from softlogit.designs.sparse import SparseDesign
from softlogit.kernels.linalg.batched_cholesky import factorize_batch, solve_batch
from softlogit.kernels.linalg.vector_ops import center_rows
from softlogit.objective.hessian import get_class_pairs
from softlogit.objective.problem import Problem
from softlogit.preconditioners.protocol import Preconditioner

# The number of most probable classes in each row whose pairs can contribute terms to U.
MAX_PAIRED_CLASSES = 6
# The upper bound on the entries of inv(D) for storage in float32. Larger ones could cause overflow.
MAX_FLOAT32_INVERSE = 1e15


class SparseLowRankPreconditioner(Preconditioner):
    """A diagonal-plus-low-rank preconditioner M = D + U'U, inverted by Woodbury's identity.

    It stores inv(D), U and the Cholesky factor of the capacitance matrix I + U inv(D) U'. `support`
    has the indices of W.ravel() at which U is nonzero. The solve uses float64 at those indices,
    because of cancellation. `condition_estimate` is the capacitance matrix's largest entry.
    """

    def __init__(self, problem: Problem, W: FloatArray) -> None:
        self.rebuild(problem, W)

    def rebuild(self, problem: Problem, W: FloatArray) -> None:
        rows, class_pairs, weights = _select_largest_terms(problem, W, MAX_PRECONDITIONER_RANK)
        intercept_column = csr_array(np.full((len(rows), 1), float(problem.intercept)))
        X = csr_array(hstack([problem.design.take_rows(rows).to_stored_matrix(), intercept_column]))
        # With one output, class 0 has no column in W.
        column_pairs = class_pairs - 1 if problem.n_outputs == 1 else class_pairs
        self.support, self.U = _build_term_matrix(X, column_pairs, weights, problem.n_outputs)

        diagonal = problem.compute_curvature_moments(W)[1]
        support_diagonal = diagonal.ravel()[self.support]
        term_diagonal = np.bincount(self.U.indices, self.U.data**2, len(support_diagonal))
        diagonal.ravel()[self.support] = np.maximum(
            support_diagonal - term_diagonal, 1e-12 * support_diagonal
        )
        diagonal += problem.ridge[:, None] + 1e-200
        inverse_diagonal = np.reciprocal(diagonal, out=diagonal)
        inverse_diagonal[-1] *= problem.intercept
        self.support_inverse_diagonal = inverse_diagonal.ravel()[self.support]

        U_transposed = SparseDesign(self.U.T.tocsr(), problem.n_threads)
        gram = U_transposed.compute_gram_matrices(self.support_inverse_diagonal[:, None])
        self.cholesky_factor = gram[:, :-1, :-1]
        capacitance_diagonal = np.einsum("kii->ki", self.cholesky_factor)
        capacitance_diagonal += 1
        if inverse_diagonal.max() < MAX_FLOAT32_INVERSE:
            self.condition_estimate = float(capacitance_diagonal.max())
            self.inverse_diagonal: FloatArray = inverse_diagonal.astype(np.float32)
        else:
            self.condition_estimate = math.inf
            self.inverse_diagonal = inverse_diagonal
        factorize_batch(self.cholesky_factor, 1e-14, problem.n_threads)

    def __call__(self, gradient: FloatArray) -> FloatArray:
        support_solution = gradient.ravel()[self.support] * self.support_inverse_diagonal
        projections = self.U @ support_solution
        solve_batch(self.cholesky_factor, projections, 1)
        support_solution -= self.support_inverse_diagonal * (projections @ self.U)
        gradient *= self.inverse_diagonal
        gradient.ravel()[self.support] = support_solution
        return center_rows(gradient)


def _select_largest_terms(
    problem: Problem, W: FloatArray, rank: int
) -> tuple[IndexArray, IndexArray, FloatArray]:
    """Return the row indices, class pairs and weights of the `rank` largest Hessian terms at `W`.

    The weight of a term is s p_k p_j, and terms are ranked by their weight times |x|^2.
    """
    ones = np.ones_like(W)
    row_traces = np.concatenate(
        [
            block.compute_row_outputs("leverage", W, ones).sum(axis=1)
            for _, block in problem.iter_row_blocks()
        ]
    )
    rows = np.argsort(-row_traces, kind="stable")[:rank]
    sample = problem.take_rows(rows)
    P = sample.compute_row_outputs("probability", W)
    top_classes = np.argsort(-P, axis=1, kind="stable")[:, :MAX_PAIRED_CLASSES]
    class_pairs = top_classes[:, np.transpose(get_class_pairs(top_classes.shape[1]))]
    weights = P[np.arange(len(rows))[:, None, None], class_pairs].prod(axis=2)

    fractions = weights / (weights.sum(axis=1, keepdims=True) + 1e-300)
    order = np.argsort(-fractions * row_traces[rows, None], axis=None, kind="stable")
    term_indices = np.unravel_index(order[:rank], weights.shape)
    if sample.targets.weights is not None:
        weights *= sample.targets.weights[:, None]
    return rows[term_indices[0]], class_pairs[term_indices], weights[term_indices]


def _build_term_matrix(
    X: csr_array, column_pairs: IndexArray, weights: FloatArray, n_outputs: int
) -> tuple[IndexArray, csr_array]:
    """Return the indices of W.ravel() at which U is nonzero, and U restricted to those indices.

    Term i has the row `X[i]`, the weight `weights[i]`, and the two columns `column_pairs[i]` of W.
    A column of -1 is omitted.
    """
    entries = X.tocoo()
    terms, features = entries.coords
    values = np.outer(entries.data * np.sqrt(weights)[terms], [1, -1])
    is_in_W = column_pairs[terms] >= 0
    coef_indices = (features[:, None].astype(np.intp) * n_outputs + column_pairs[terms])[is_in_W]

    is_in_support = np.zeros(X.shape[1] * n_outputs, bool)
    is_in_support[coef_indices] = True
    support = np.flatnonzero(is_in_support)
    support_indices = np.empty(len(is_in_support), np.int32)
    support_indices[support] = np.arange(len(support))

    indptr = np.append(0, np.cumsum(np.diff(X.indptr) * (column_pairs >= 0).sum(axis=1)))
    csr_arrays: Any = values[is_in_W], support_indices[coef_indices], indptr
    return support, csr_array(csr_arrays, shape=(len(weights), len(support)))
