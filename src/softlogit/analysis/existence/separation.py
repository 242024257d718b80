"""The search for separated cells, which are (row, class) pairs, on whitened in-memory rows.

A Newton step V certifies a minimum if u_k - p'u > -1 in every cell with t = 0, where u = V'x. Cells
that fail this test while their probability vanishes are masked out of the softmax, until all
remaining cells pass. Every separating direction then lies in the null space of the masked problem.

A direction is a vector z of length (K - 1) * rank, in an orthonormal basis of the class contrasts.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.optimize import linprog

from softlogit import limits
from softlogit.analysis.existence.row_space import get_fixed_normals
from softlogit.array_types import FloatArray, Mask
from softlogit.designs.dense import DenseDesign
from softlogit.designs.targets import Targets
from softlogit.kernels.hessian.assembly import assemble_hessian, compute_class_curvatures
from softlogit.kernels.linalg.lapack import (
    compute_null_basis,
    orthonormalize_columns,
    solve_if_well_conditioned,
)
from softlogit.kernels.runtime.blas_threads import run_blas_task
from softlogit.kernels.runtime.resources import require_memory
from softlogit.objective.class_bases import (
    flatten_coefficients,
    get_class_basis,
    get_reference_transform,
    unflatten_coefficients,
)
from softlogit.objective.evaluation import Point, compute_pair_grams
from softlogit.objective.hessian import compute_orthonormal_hessian
from softlogit.objective.penalties import make_zero_penalty
from softlogit.objective.problem import Problem
from softlogit.solvers.driver import run_solver
from softlogit.solvers.lbfgs import RebuildOnLargeDecrease, iterate_lbfgs
from softlogit.solvers.line_search import Step
from softlogit.solvers.newton import iterate_newton

MAX_NEWTON_STEPS = 300
MAX_CONDITION = 1e12
# The number of L-BFGS steps that cost about as much as the Python overhead of one Newton step.
MIN_WARM_UP_STEPS = 16
# The (individual, joint) probability thresholds of each attempt. A cell that fails the certificate
# is masked if its probability is below the individual threshold. All such cells are masked if all
# their probabilities are below the joint threshold. The last attempt masks no cells.
MASKING_THRESHOLDS = ((1e-6, 1e-2), (0.0, 0.0))
# A margin is strictly positive if it exceeds this multiple of the tie tolerance.
STRICT_MARGIN_MULTIPLIER = 100


class SampleSeparation(NamedTuple):
    """The separated cells of a row sample, and a direction that separates them."""

    cells: Mask
    direction: FloatArray | None = None
    """A direction that separates all of `cells`, or None if no cell is separated."""
    null_basis: FloatArray | None = None
    """An orthonormal basis of the directions that tie all other cells, if it was computed."""


def compute_logit_margins(logits: FloatArray, support: Mask) -> FloatArray:
    """Return the logit of each row's first class in `support`, minus each of `logits`."""
    return np.asarray(logits[np.arange(len(logits)), support.argmax(axis=1)][:, None] - logits)


class SeparationSearch:
    """A search for the separated cells of the whitened rows `X`.

    `support` is the mask of the (row, class) cells that have a positive target.
    """

    def __init__(self, X: FloatArray, support: Mask, tie_tolerance: float, n_threads: int) -> None:
        self.X = X
        self.support = support
        self.tie_tolerance = tie_tolerance
        self.rank = X.shape[1]
        n_classes = support.shape[1]
        self.classes = get_class_basis("orthonormal", n_classes)
        self.n_unknowns = self.rank * (n_classes - 1)
        # Separation depends only on which targets are 0, so the positive targets are made uniform.
        targets = Targets(n_classes, probabilities=support / support.sum(axis=1)[:, None])
        penalty = make_zero_penalty(self.rank)
        self.problem = Problem(DenseDesign(X, n_threads), targets, n_classes, penalty, False)

    def run(self) -> SampleSeparation | None:
        """Return the separated cells, or None if rounding error or size prevents a decision."""
        z, is_complete = self._warm_up()
        if is_complete:
            needs_null_basis = (
                self.support.sum() > len(self.X)
                and self.n_unknowns <= limits.MAX_FACTORIZATION_ORDER
            )
            compute_null_space = partial(self._compute_null_space, ~self.support, None)
            return SampleSeparation(
                ~self.support,
                z,
                self._run_hessian_task(compute_null_space) if needs_null_basis else None,
            )
        if self.n_unknowns > limits.MAX_FACTORIZATION_ORDER:
            return None
        # `n_entries` counts the class-pair Gram matrices, the Hessian, and its absolute values.
        n_entries = math.comb(len(self.classes), 2) * self.rank**2 + 2 * self.n_unknowns**2
        description = f"The existence check of {self.n_unknowns:,} unknowns"
        require_memory(8 * n_entries, description, "Use a finite C and no penalty_factor of 0")
        for thresholds in MASKING_THRESHOLDS:
            if result := self._run_hessian_task(partial(self._find_separated_cells, z, thresholds)):
                return result
            z = np.zeros_like(z)
        return None

    def _run_hessian_task[Result](self, task: Callable[[], Result]) -> Result:
        return run_blas_task(self.n_unknowns**3, self.problem.n_threads, task)

    def to_coefficient_matrix(self, z: FloatArray) -> FloatArray:
        """Return the direction `z` as a matrix of shape (rank, K)."""
        return unflatten_coefficients(z, len(self.classes))

    def to_flat_vector(self, coefficients: FloatArray) -> FloatArray:
        return flatten_coefficients(coefficients[: self.rank])

    def _to_problem_coefficients(self, z: FloatArray) -> FloatArray:
        W = np.zeros(self.problem.shape)
        W[:-1] = self.to_coefficient_matrix(z)
        return W

    def _compute_margins(self, z: FloatArray) -> FloatArray:
        """Return the logit margins of `z` at unit norm, in multiples of the tie tolerance."""
        normalizer = self.tie_tolerance * max(math.sqrt(z @ z), 1e-300)
        return compute_logit_margins(
            self.X @ self.to_coefficient_matrix(z / normalizer), self.support
        )

    def _is_separating(self, z: FloatArray, cells: Mask) -> bool:
        """Return whether `z` strictly separates `cells` and ties all other cells."""
        margins = self._compute_margins(z)
        return bool(np.where(cells, margins > STRICT_MARGIN_MULTIPLIER, abs(margins) <= 1).all())

    def _warm_up(self) -> tuple[FloatArray, bool]:
        """Compute a warm start with L-BFGS, at about the cost of one Newton step.

        Return the last point, and whether it separates every cell with a zero target.
        """
        counter = count()
        is_complete = False

        def should_stop(step: Step[Point]) -> bool:
            nonlocal is_complete
            if next(counter) % 4 == 0:
                is_complete = self._is_separating(self.to_flat_vector(step.point.W), ~self.support)
            return is_complete or (
                step.decrease < 1e-4 and self.n_unknowns <= limits.MAX_FACTORIZATION_ORDER
            )

        preconditioner = RebuildOnLargeDecrease(lambda _: lambda gradient: gradient, math.inf)
        start = self.problem.evaluate(np.zeros(self.problem.shape))
        solver = partial(iterate_lbfgs, self.problem, preconditioner)
        point, _ = run_solver(
            start, solver, should_stop, min(MIN_WARM_UP_STEPS + self.n_unknowns // 12, 400)
        )
        return self.to_flat_vector(point.W), is_complete

    def _find_separated_cells(
        self, z: FloatArray, thresholds: tuple[float, float]
    ) -> SampleSeparation | None:
        """Alternate masking and restriction to the null space, starting from `z`.

        Return None if the result is undecided.
        """
        subspace: FloatArray | None = None
        while masking_result := self._mask_until_certified(z, subspace, thresholds):
            z, masked_cells, null_basis = masking_result
            if not null_basis.size:
                return SampleSeparation(np.zeros_like(masked_cells))
            untied_cells = abs(self._compute_margins(draw_from_subspace(null_basis))) > 1
            if (untied_cells & ~masked_cells).any():
                return None
            z = null_basis @ (null_basis.T @ z)
            if untied_cells.any() and self._is_separating(z, untied_cells):
                return SampleSeparation(untied_cells, z, null_basis)
            if subspace is not None and null_basis.shape == subspace.shape:
                return self._solve_linear_program(untied_cells, null_basis)
            # Within the null space, only separation can make a probability tend to 0.
            subspace = null_basis
            z = np.zeros_like(z)
        return None if subspace is None else self._solve_linear_program(untied_cells, subspace)

    def _mask_until_certified(
        self, z: FloatArray, subspace: FloatArray | None, thresholds: tuple[float, float]
    ) -> tuple[FloatArray, Mask, FloatArray] | None:
        """Mask cells until a Newton step certifies a minimum, or return None on failure.

        Return the last point, the masked cells, and a basis of the directions in `subspace` that
        have a logit margin of 0 in every unmasked cell.
        """
        problem = self.problem
        masked_cells = np.zeros_like(self.support)
        null_basis = np.zeros((self.n_unknowns, 0))
        W = self._to_problem_coefficients(z)
        cells_to_mask = masked_cells
        is_certified = False

        def compute_direction(point: Point) -> FloatArray:
            """Return the Newton direction, or 0 to stop the solver, and update `cells_to_mask`."""
            nonlocal cells_to_mask, is_certified
            P = problem.compute_row_outputs("probability", point.W)
            V = self._compute_newton_step(problem, point, subspace, null_basis)
            uncertified_cells = ~(self.support | masked_cells)
            individual_threshold, joint_threshold = thresholds
            if V is not None:
                u = self.X @ V[:-1]
                uncertified_cells &= ~(u - np.einsum("nk,nk->n", P, u)[:, None] > -0.5)
            is_certified = not uncertified_cells.any()
            are_all_negligible = P[uncertified_cells].max(initial=0) < min(
                joint_threshold, 0.5 / P.shape[1]
            )
            cells_to_mask = (
                uncertified_cells
                if are_all_negligible and V is not None
                else uncertified_cells & (individual_threshold > P)
            )
            return np.zeros_like(point.W) if V is None or is_certified else V

        def has_cells_to_mask(_: Step[Point]) -> bool:
            return bool(cells_to_mask.any())

        while not (self.support | masked_cells).all():
            solver = partial(iterate_newton, problem, direction_at=compute_direction)
            W = run_solver(problem.evaluate(W), solver, has_cells_to_mask, MAX_NEWTON_STEPS)[0].W
            if is_certified:
                break
            if not cells_to_mask.any():
                return None
            masked_cells = masked_cells | cells_to_mask
            problem = self.problem.with_masked_logits(masked_cells)
            null_basis = self._compute_null_space(masked_cells, subspace)
        return self.to_flat_vector(W), masked_cells, null_basis

    def _compute_newton_step(
        self, problem: Problem, point: Point, subspace: FloatArray | None, null_basis: FloatArray
    ) -> FloatArray | None:
        """Return the Newton step within `subspace` and orthogonal to `null_basis`.

        Return None if the Hessian is singular. The reference class is that of maximum curvature,
        and every other class is scaled separately, so that the rounding error in the blocks of a
        rare class is proportional to those blocks.
        """
        grams = compute_pair_grams(problem, point.W)
        n_classes = len(self.classes)
        curvatures = compute_class_curvatures(grams, n_classes).tolist()
        max_curvature = max(curvatures)
        reference = curvatures.index(max_curvature)
        other_classes = [k for k in range(n_classes) if k != reference]
        class_scales = np.sqrt(
            [[max(curvatures[k], 1e-6 * max_curvature + 1e-300)] for k in other_classes]
        )
        scales = class_scales.repeat(self.rank)
        H = assemble_hessian(grams[:, :-1, :-1], n_classes, reference).reshape(len(scales), -1)
        H /= scales
        H /= scales[:, None]
        negative_gradient = point.gradient[:-1].T.take(other_classes, axis=0).ravel() / -scales
        norm = max([*abs(H).sum(axis=0).tolist(), 1.0])

        def to_scaled_basis(basis: FloatArray) -> FloatArray:
            transformed_basis = get_reference_transform(n_classes, reference) @ basis.reshape(
                n_classes - 1, -1
            )
            return orthonormalize_columns((class_scales * transformed_basis).reshape(basis.shape))

        if null_basis.size:
            scaled_null_basis = to_scaled_basis(null_basis)
            H += (scaled_null_basis @ scaled_null_basis.T) * norm
        if subspace is not None:
            scaled_subspace = to_scaled_basis(subspace)
            H = scaled_subspace.T @ H @ scaled_subspace
            negative_gradient = scaled_subspace.T @ negative_gradient
        if (step := solve_if_well_conditioned(H.T, negative_gradient, norm, MAX_CONDITION)) is None:
            return None
        step = (step if subspace is None else scaled_subspace @ step) / scales
        z = self.classes.take(other_classes, axis=0).T.dot(step.reshape(-1, self.rank)).ravel()
        return self._to_problem_coefficients(
            z - null_basis @ (null_basis.T @ z) if null_basis.size else z
        )

    def _compute_null_space(self, masked_cells: Mask, subspace: FloatArray | None) -> FloatArray:
        """Return the Hessian's null space within `subspace`, at uniform unmasked probabilities."""
        H = compute_orthonormal_hessian(
            self.problem.with_masked_logits(masked_cells), np.zeros(self.problem.shape)
        )
        H = H if subspace is None else subspace.T @ H @ subspace
        pivot_tolerance = 1e-11 * len(self.X)
        # LAPACK does not compare its first pivot with the tolerance.
        if H.diagonal().max() <= pivot_tolerance:
            return np.eye(len(H)) if subspace is None else subspace
        null_basis = orthonormalize_columns(compute_null_basis(H.T, pivot_tolerance))
        return null_basis if subspace is None else subspace @ null_basis

    def _solve_linear_program(
        self, untied_cells: Mask, subspace: FloatArray
    ) -> SampleSeparation | None:
        """Find the separated cells by a linear program over the directions in `subspace`.

        It maximizes sum(y) subject to 0 <= y <= 1 and margin >= y in each cell of `untied_cells`.
        """
        n_cells = int(untied_cells.sum())
        dimension = subspace.shape[1]
        if not 0 < n_cells * dimension <= limits.MAX_LINEAR_PROGRAM_ENTRIES:
            return None
        A = np.column_stack([self._compute_margins(z)[untied_cells] for z in subspace.T])
        A[abs(A) <= 1] = 0
        A /= np.maximum(np.linalg.norm(A, axis=1), 1)[:, None]
        program_result = linprog(
            np.r_[np.zeros(dimension), -np.ones(n_cells)],
            sparse.hstack([sparse.csr_array(-A), sparse.eye_array(n_cells)]),
            np.zeros(n_cells),
            bounds=[(-math.inf, math.inf)] * dimension + [(0, 1)] * n_cells,
        )
        if program_result.x is None or not program_result.success:
            return None
        cells = np.zeros_like(untied_cells)
        cells[untied_cells] = program_result.x[dimension:] > 0.5
        if not cells.any():
            return SampleSeparation(cells)
        null_basis = self._compute_null_space(cells, subspace)
        z = null_basis @ (null_basis.T @ (subspace @ program_result.x[:dimension]))
        return SampleSeparation(cells, z, null_basis) if self._is_separating(z, cells) else None


def draw_from_subspace(subspace: FloatArray) -> FloatArray:
    """Return a pseudorandom vector in `subspace`.

    The vector gives two cells equal logits only if every vector in `subspace` does.
    """
    vector: FloatArray = subspace @ get_fixed_normals(subspace.shape[1])
    return vector
