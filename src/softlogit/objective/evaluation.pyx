"""The loss of a `Problem` and its derivatives at W, computed in the dtype of W.

This module is compiled because the solvers call it at every step. It accesses X only through the
`Design` protocol.
"""
from collections import namedtuple
from functools import partial

cimport numpy as cnp
from libc.string cimport memset

from softlogit.kernels.runtime.allocation cimport allocate_like, allocate_matrix
from softlogit.kernels.runtime.primitives cimport Index

from softlogit import limits
from softlogit.designs.protocol import PassRequest
from softlogit.kernels.hessian.gram import compute_pair_totals
from softlogit.kernels.linalg.vector_ops import add_ridge
from softlogit.kernels.runtime.resources import MEMORY_CHECK_THRESHOLD_BYTES, require_memory

cnp.import_array()

# The value and gradient g of a smooth objective at W. `ridge_bound` is the sum of
# |g_j|^2 / (2 ridge_j) over the penalized j. It is the duality gap if the other rows of g are 0.
Point = namedtuple("Point", "W value gradient ridge_bound", module=__name__)
# Calling tuple.__new__ directly skips the named tuple's constructor, which is interpreted code.
cdef object new_tuple = tuple.__new__


cdef tuple run_counted_pass(problem, output_kind, W, V, row_outputs, cnp.ndarray sums, squares):
    """Run and count one pass. Without an intercept, set the last row of `sums` to 0."""
    problem.pass_counter.n_passes += 1
    request = new_tuple(PassRequest, (output_kind, W, V, row_outputs, sums, squares))
    result = problem.design.run_pass(request, problem.targets)
    if sums is not None and not problem.intercept:
        memset(cnp.PyArray_GETPTR1(sums, sums.shape[0] - 1), 0,
               sums.shape[1] * cnp.PyArray_ITEMSIZE(sums))
    return result


class ProblemPasses:
    """The base class of `Problem`. Each method runs one pass and increments `pass_counter`."""

    def compute_loss(self, W):
        return run_counted_pass(self, "residual", W, None, None, None, None)[0]

    def compute_loss_and_gradient(self, W):
        """Return the loss and its gradient at W, without the penalty."""
        gradient = allocate_like(W)
        loss = run_counted_pass(self, "residual", W, None, None, gradient, None)[0]
        return loss, gradient

    def evaluate(self, W):
        """Return the `Point` at W of the loss plus the ridge penalty."""
        gradient = allocate_like(W)
        loss = run_counted_pass(self, "residual", W, None, None, gradient, None)[0]
        penalty, ridge_bound = add_ridge(self.penalty.ridge, W, gradient, self.design.n_threads)
        return new_tuple(Point, (W, loss + penalty, gradient, ridge_bound))

    def compute_loss_hessian_product(self, W, V):
        """Return the product of the loss Hessian at `W` with `V`, and `min_change`.

        The product excludes the ridge. `min_change` is the minimum relative change of any class
        probability along `V`.
        """
        product = allocate_like(W)
        min_change = run_counted_pass(self, "hessian_product", W, V, None, product, None)[1]
        return product, min_change

    def compute_curvature_moments(self, W):
        """Return the curvature-weighted column sums X' h and the Hessian's diagonal (X * X)' h.

        The curvatures are h = s p (1 - p), for the row weights s and the probabilities p at `W`.
        """
        sums = allocate_like(W)
        squares = allocate_like(W)
        run_counted_pass(self, "curvature", W, None, None, sums, squares)
        return sums, squares

    def compute_row_outputs(self, output_kind, cnp.ndarray W, V=None):
        """Return `output_kind` for each row: n_classes probabilities, or else n_outputs values."""
        n_columns = self.targets.n_classes if output_kind == "probability" else self.n_outputs
        row_outputs = allocate_matrix(self.design.n_rows, n_columns, cnp.PyArray_TYPE(W))
        run_counted_pass(self, output_kind, W, V, row_outputs, None, None)
        return row_outputs


def compute_pair_grams(problem, cnp.ndarray W, features=None, hint="Use fewer features or classes"):
    """Return a weighted Gram matrix at `W` for each pair of classes k > j.

    Each matrix is sum_n s_n p_nk p_nj x_n x_n', for the row weights s and the probabilities p. The
    row x_n has the columns `features` (by default all) and a final 1. `hint` is the advice in the
    MemoryLimitError that is raised if the Hessian would exceed the memory limit.
    """
    cdef Index n_classes = problem.targets.n_classes
    cdef Index order = n_classes * max(W.shape[0] - 1 if features is None else len(features), 1)
    # The assembled Hessian has order^2 entries, and the Gram matrices have half as many.
    cdef double n_bytes = 1.5 * cnp.PyArray_ITEMSIZE(W) * order * order
    if n_bytes > MEMORY_CHECK_THRESHOLD_BYTES:
        require_memory(n_bytes, f"A Hessian of {order:,} rows", hint)
    cdef Index n_probabilities = <Index>problem.design.n_rows * n_classes
    if problem.in_memory and limits.is_within_one_block(n_probabilities):
        return _compute_block_pair_grams(W, features, problem)
    return problem.sum_over_blocks(partial(_compute_block_pair_grams, W, features))


def _compute_block_pair_grams(W, features, block):
    P = block.compute_row_outputs("probability", W)
    weights = block.targets.weights
    design = block.design
    if features is not None:
        if not len(features):
            return compute_pair_totals(P, weights, design.n_threads)
        design = design.take_columns(features)
    return design.compute_gram_matrices(P, weights, use_column_pairs=True)
