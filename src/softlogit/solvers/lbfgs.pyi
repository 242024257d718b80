from collections.abc import Callable, Iterator
from typing import Any

from softlogit.array_types import FloatArray, SolveFunction
from softlogit.kernels.steps.lbfgs_two_loop import LbfgsHistory
from softlogit.objective.evaluation import Point
from softlogit.solvers.line_search import Step
from softlogit.solvers.protocols import Objective, PreconditionerUpdater

class RebuildOnLargeDecrease:
    solve: SolveFunction
    def __init__(
        self, build_preconditioner: Callable[[FloatArray], SolveFunction], max_decrease: float
    ) -> None: ...
    def update_preconditioner(self, point: Point, step: Step[Point] | None) -> bool: ...

def iterate_lbfgs(
    objective: Objective[Point],
    updater: PreconditionerUpdater,
    point: Point,
    n_pairs: int = 10,
    revise_point: Callable[[Step[Point]], Point] | None = None,
) -> Iterator[Step[Point]]: ...
def iterate_with_history[F, P, S](
    objective: F,
    updater: PreconditionerUpdater,
    point: P,
    history: LbfgsHistory,
    find_step: Callable[[F, Any, FloatArray], S | None],
    revise_point: Callable[[S], P] | None,
) -> Iterator[S]: ...
