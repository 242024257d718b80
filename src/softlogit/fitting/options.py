"""The settings and the result of a solver, in the solver's coordinates."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from softlogit.array_types import IndexArray
from softlogit.solvers.protocols import EvaluatedPoint

type Status = Literal[
    "converged", "max_iter", "stalled", "unverified", "separated", "collinear", "stopped"
]


@dataclass(frozen=True)
class SolverSettings:
    """The options common to all solvers."""

    solver: str = "auto"
    tol: float = 1e-6
    max_iter: int = 100_000
    verbose: bool = False
    should_polish: bool = True
    """Whether a small problem is solved to near machine precision."""

    def without_progress_bar(self) -> SolverSettings:
        return replace(self, verbose=False) if self.verbose else self

    def with_remaining_iterations(self, solver_result: SolverResult) -> SolverSettings:
        return replace(self, max_iter=self.max_iter - solver_result.n_iter)


# The settings of a fit whose result is only the start of another fit.
APPROXIMATE_SETTINGS = SolverSettings(tol=1e-3, max_iter=100, should_polish=False)


class SolverResult(NamedTuple):
    """The final iterate, its status and gap, and the history from the starting point on."""

    point: EvaluatedPoint
    status: Status
    gap: float
    solver: str
    objectives: list[float]
    gradient_norms: list[float]
    working_set: IndexArray | None = None
    """The indices of the features outside which W is 0, or None if they are not tracked."""

    @property
    def n_iter(self) -> int:
        return len(self.objectives) - 1

    def concatenate(self, continuation: SolverResult) -> SolverResult:
        """Return `continuation` with the history of this result prepended."""
        objectives = self.objectives + continuation.objectives[1:]
        gradient_norms = self.gradient_norms + continuation.gradient_norms[1:]
        return continuation._replace(
            objectives=[*objectives[:-1], continuation.point.value], gradient_norms=gradient_norms
        )
