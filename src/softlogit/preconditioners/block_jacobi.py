"""Preconditioners with one matrix for each class: the Hessian's blocks, or Böhning's bound."""

from functools import partial

import numpy as np
from scipy.linalg.lapack import dpotrs

from softlogit.array_types import Array, FloatArray
from softlogit.kernels.linalg.inverse_factors import invert_factors, multiply_by_inverses
from softlogit.kernels.linalg.vector_ops import center_rows
from softlogit.objective.hessian import compute_bohning_matrix, compute_class_grams
from softlogit.objective.problem import Problem
from softlogit.preconditioners.full_hessian import factorize_with_jitter
from softlogit.preconditioners.protocol import Preconditioner
from softlogit.preconditioners.sampling import compute_leverage_scales, compute_sampled_class_grams


class ClassBlockPreconditioner(Preconditioner):
    """A block Jacobi preconditioner with one diagonal block of the Hessian for each class.

    The block of class k is X' diag(s p_k (1 - p_k)) X + ridge, for the row weights s and the
    probabilities p. `oversampling` is the number of rows to sample for each unknown, or None to use
    all rows.
    """

    def __init__(self, problem: Problem, W: FloatArray, oversampling: float | None = None) -> None:
        self.oversampling = oversampling
        self.n_terms = problem.design.n_features + problem.intercept
        self.n_threads = problem.n_threads
        self.rebuild(problem, W)

    def rebuild(self, problem: Problem, W: FloatArray) -> None:
        self.cholesky_factors: FloatArray = np.empty(0)  # This frees the old factors first.
        if self.oversampling is None:
            grams = compute_class_grams(problem, W)
        else:
            scales = compute_leverage_scales(problem, W, self.oversampling)
            grams = problem.sum_over_shards(
                partial(compute_sampled_class_grams, W=W, leverage_scales=scales)
            )
        np.einsum("kii->ki", grams)[...] += problem.ridge
        self.cholesky_factors = grams[:, : self.n_terms, : self.n_terms]
        factorize_with_jitter(self.cholesky_factors, self.n_threads)
        invert_factors(self.cholesky_factors, self.n_threads)

    def __call__(self, gradient: FloatArray) -> FloatArray:
        class_vectors = gradient[: self.n_terms].T.copy()
        multiply_by_inverses(self.cholesky_factors, class_vectors, self.n_threads)
        gradient[: self.n_terms] = class_vectors.T
        return center_rows(gradient)


class BohningPreconditioner:
    """A preconditioner that uses Böhning's bound X'SX / 2 + ridge as the block of every class.

    The bound does not depend on W, so it is never rebuilt.
    """

    def __init__(self, problem: Problem) -> None:
        self.n_terms = problem.design.n_features + problem.intercept
        matrix = compute_bohning_matrix(problem)
        self.cholesky_factor = matrix[None, : self.n_terms, : self.n_terms].copy()
        factorize_with_jitter(self.cholesky_factor, problem.n_threads)

    def __call__(self, gradient: FloatArray) -> FloatArray:
        terms: Array = gradient[: self.n_terms]
        terms[:] = dpotrs(self.cholesky_factor[0].T, terms, lower=True)[0]
        return center_rows(gradient)
