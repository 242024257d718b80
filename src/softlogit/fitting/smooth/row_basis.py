"""Fits to wide data on a basis of its rows.

By the representer theorem, the optimum under a ridge is a linear combination of the rows of X. Let
R = diag(ridge / min(ridge)) and X inv(R) X' = L L'. The problem on the columns of L with the ridge
min(ridge) has the same logits, and its optimum V gives W = inv(R) X' inv(L') V. L L' squares the
ratios of the column scales, so the result is certified on X, and refined there if necessary.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import cast

import numpy as np
from scipy.linalg import solve_triangular

from softlogit.array_types import FloatArray
from softlogit.designs.dense import DenseDesign
from softlogit.fitting.options import SolverResult, SolverSettings
from softlogit.fitting.smooth.certificate import Certificate
from softlogit.fitting.smooth.minimize import minimize_smooth
from softlogit.fitting.smooth.policy import get_policy
from softlogit.fitting.smooth.state import SolverState
from softlogit.kernels.linalg.lapack import compute_pivoted_cholesky
from softlogit.kernels.linalg.vector_ops import center_rows
from softlogit.kernels.runtime.blas_threads import run_blas_task
from softlogit.kernels.runtime.tracing import record_phase
from softlogit.objective.problem import Problem, compute_logits

# The fit on the basis uses this fraction of `tol`, which allows for the error of lifting it to X.
BASIS_TOLERANCE_FRACTION = 0.1
# A small problem is polished on X if its lifted solution has a larger gap than this.
MAX_POLISHED_GAP = 1e-14
# The Cholesky factor ends at a pivot of this fraction of the largest diagonal entry.
RELATIVE_PIVOT_TOLERANCE = 1e-15
# A transposed copy of a block of features has about this many entries.
TRANSPOSED_BLOCK_ENTRIES = 2**19


class RowBasis:
    """A basis of the rows of X, with the equivalent `problem` on the columns of the factor L.

    The basis is valid for any multiple of the original ridge.
    """

    def __init__(self, original_problem: Problem) -> None:
        record_phase("shortcut", "row basis")
        self.design = cast(DenseDesign, original_problem.design)
        min_ridge = original_problem.ridge[:-1].min()
        self.inverse_ridge_ratios: FloatArray = min_ridge / original_problem.ridge[:-1, None]
        """The diagonal of inv(R), with shape (n_features, 1)."""

        n_rows, n_threads = self.design.n_rows, original_problem.n_threads
        gram = np.zeros((n_rows, n_rows))
        for features, block in self._iter_transposed_blocks():
            gram += block.compute_gram_matrices(self.inverse_ridge_ratios[features])[0, :-1, :-1]
        pivot_tolerance = RELATIVE_PIVOT_TOLERANCE * gram.diagonal().max()
        L, row_order = run_blas_task(
            n_rows**3, n_threads, lambda: compute_pivoted_cholesky(gram, pivot_tolerance)
        )
        rank = L.shape[1]
        self.pivots = row_order[:rank]
        self.triangular_factor = L[:rank]

        # An extra column of zeros keeps the design nonempty if X has rank 0.
        columns = np.zeros((n_rows, rank + 1))
        columns[row_order, :rank] = L
        ridge = np.append(np.full(rank + 1, min_ridge), 0.0)
        self.problem = replace(original_problem, design=DenseDesign(columns, n_threads)).with_ridge(
            ridge
        )

    def _iter_transposed_blocks(self) -> Iterator[tuple[slice, DenseDesign]]:
        n_rows = self.design.n_rows
        max_features = max(TRANSPOSED_BLOCK_ENTRIES // n_rows, 2 * n_rows)
        return self.design.iter_transposed_blocks(max_features)

    def project(self, W: FloatArray) -> FloatArray:
        """Return the coefficients V on the basis that have the same logits as `W` on X."""
        V = np.zeros(self.problem.shape)
        V[-1] = W[-1]
        if W[:-1].any() and self.pivots.size:
            logits = compute_logits(self.design, W)[self.pivots] - W[-1]
            V[:-2] = solve_triangular(
                self.triangular_factor, logits, lower=True, check_finite=False
            )
        return V

    def lift(self, V: FloatArray) -> FloatArray:
        """Return the coefficients W = inv(R) X' inv(L') `V` on X."""
        dual_coef = np.zeros((self.design.n_rows + 1, V.shape[1]))
        if self.pivots.size:
            dual_coef[self.pivots] = solve_triangular(
                self.triangular_factor.T, V[:-2], check_finite=False
            )
        center_rows(dual_coef)
        W = np.empty((self.design.n_features + 1, V.shape[1]))
        for features, block in self._iter_transposed_blocks():
            product = compute_logits(block, dual_coef)
            np.multiply(product, self.inverse_ridge_ratios[features], out=W[features])
        W[-1] = V[-1]
        return W

    def minimize(
        self,
        original: Problem,
        V: FloatArray,
        null_objective: float | None,
        settings: SolverSettings,
        state: SolverState | None = None,
    ) -> tuple[SolverResult, FloatArray]:
        """Minimize `original` from `V`, and return the result on X and the optimum on the basis."""
        ridge = self.problem.ridge * (original.ridge[:-1].min() / self.problem.ridge[0])
        is_small = get_policy().is_small_problem(original.costs)
        basis_settings = replace(
            settings, tol=BASIS_TOLERANCE_FRACTION * settings.tol, should_polish=is_small
        )
        basis_result = minimize_smooth(
            self.problem.with_ridge(ridge), V, null_objective, basis_settings, state
        )
        V = basis_result.point.W

        point = original.evaluate(self.lift(V))
        tol = min(settings.tol, MAX_POLISHED_GAP) if is_small else settings.tol
        certificate = Certificate(original, null_objective, tol)
        if certificate.check_gap(point):
            objectives = [*basis_result.objectives[:-1], point.value]
            result = basis_result._replace(
                point=point, status="converged", gap=certificate.gap, objectives=objectives
            )
            return result, V

        W = point.W if point.value < (null_objective or np.inf) else self.lift(0 * V)
        remaining_settings = settings.with_remaining_iterations(basis_result)
        result = minimize_smooth(original, W, null_objective, remaining_settings)
        return basis_result.concatenate(result), V
