"""The preconditioners of independent labels, and the schedule of their rebuilds."""

from typing import Any

from softlogit.array_types import FloatArray, IndexArray, SolveFunction
from softlogit.kernels.linalg.column_ops import take_columns
from softlogit.kernels.steps.diagonal_solve import solve_diagonal
from softlogit.objective.label_objective import LabelObjective, LabelPoint
from softlogit.preconditioners.diagonal import DiagonalPreconditioner, invert_damped_moments
from softlogit.preconditioners.diagonal_low_rank import LowRankCorrection

# The curvature moves to the rows near a label's boundary in the first steps, and little afterward.
# So a preconditioner lasts for this many steps plus this multiple of the steps before its build.
MIN_AGE_STEPS = 2
AGE_GROWTH = 1.5
# The `damping_factor` of `DiagonalPreconditioner`. Few rows have curvature for a rare label, so it
# needs more damping than a class does.
DAMPING_FACTOR = 15


class LabelDiagonalPreconditioner(DiagonalPreconditioner):
    """A `DiagonalPreconditioner` for each label of `objective`, at W."""

    def __init__(self, objective: LabelObjective, W: FloatArray, damping_factor: float) -> None:
        self.n_threads = objective.n_threads
        _, self.means, self.inverse_diagonal = objective.run_pass("sigmoid_curvature", W, 2)
        invert_damped_moments(objective.problem, self.means, self.inverse_diagonal, damping_factor)

    def __call__(self, gradient: FloatArray) -> FloatArray:
        solve_diagonal(self.means, self.inverse_diagonal, gradient, self.n_threads, False)
        return gradient


class LabelPreconditionerUpdater:
    """The `PreconditionerUpdater` of a batch of labels.

    `factors` is the result of `compute_shared_factors`, or None for the diagonal alone.
    """

    diagonal: LabelDiagonalPreconditioner

    def __init__(
        self, objective: LabelObjective, factors: tuple[FloatArray, FloatArray] | None
    ) -> None:
        self.objective = objective
        self.factors = factors
        self.n_steps = 0
        self.next_build_step = 0

    def update_preconditioner(self, point: LabelPoint, step: Any) -> bool:
        if self.n_steps == self.next_build_step:
            self.next_build_step += MIN_AGE_STEPS + int(AGE_GROWTH * self.n_steps)
            if self.n_steps:
                del self.solve, self.diagonal  # This frees the old arrays before the build.
            damping_factor = DAMPING_FACTOR if self.factors is None else 0
            self.diagonal = LabelDiagonalPreconditioner(self.objective, point.W, damping_factor)
            self._set_solve()
        self.n_steps += 1
        return False

    def keep_columns(self, columns: IndexArray) -> None:
        """Drop the labels other than those at the indices `columns`."""
        diagonal = self.diagonal
        diagonal.means = take_columns(diagonal.means, columns, diagonal.n_threads)
        diagonal.inverse_diagonal = take_columns(
            diagonal.inverse_diagonal, columns, diagonal.n_threads
        )
        self._set_solve()

    def _set_solve(self) -> None:
        self.solve: SolveFunction = self.diagonal
        if self.factors is not None:
            U, eigenvalues = self.factors
            U = U.astype(self.diagonal.means.dtype, copy=False)
            problem = self.objective.problem
            self.solve = LowRankCorrection(problem, self.diagonal, U, eigenvalues).solve
