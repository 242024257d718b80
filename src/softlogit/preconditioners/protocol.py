"""The interface of the preconditioners that L-BFGS and primal-dual Newton use."""

import math
from collections.abc import Callable
from typing import Protocol

from softlogit.array_types import FloatArray
from softlogit.objective.problem import Problem


class Preconditioner(Protocol):
    """An approximation M of the Hessian of a problem at the coefficients W.

    An implementation subclasses this protocol, and its constructor takes `problem` and `W`.
    """

    condition_estimate: float = math.inf
    """The estimated amplification of squared relative errors in X, or infinity if it is unknown."""

    def rebuild(self, problem: Problem, W: FloatArray) -> None:
        """Replace M by the approximation for `problem` at `W`."""

    def __call__(self, gradient: FloatArray) -> FloatArray:
        """Return the solution V of M V = `gradient`, with rows that sum to zero.

        This may overwrite `gradient`.
        """

    def sample_hessian_rows(self, problem: Problem) -> Problem:
        """Return `problem` on the rows that Hessian products need, which by default is all rows."""
        return problem


type PreconditionerFactory = Callable[[Problem, FloatArray], Preconditioner]
