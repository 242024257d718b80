"""The full Hessian as a preconditioner."""

import numpy as np

from softlogit.array_types import FloatArray, SolveFunction
from softlogit.objective.problem import Problem
from softlogit.preconditioners.full_hessian import FullHessian
from softlogit.preconditioners.protocol import Preconditioner


class HessianPreconditioner(Preconditioner):
    """A preconditioner that factorizes the full Hessian, in the dtype of `W`.

    `oversampling` is the number of rows to sample for each unknown, or None to use all rows.
    """

    def __init__(self, problem: Problem, W: FloatArray, oversampling: float | None = None) -> None:
        self.oversampling = oversampling
        self.rebuild(problem, W)

    def rebuild(self, problem: Problem, W: FloatArray) -> None:
        self.solve: SolveFunction = np.asarray  # This frees the old factor before the build.
        self.solve = FullHessian(problem, W, self.oversampling)

    def __call__(self, gradient: FloatArray) -> FloatArray:
        return self.solve(gradient)
