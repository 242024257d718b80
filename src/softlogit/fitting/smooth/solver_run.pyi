from collections.abc import Callable, Iterator

from softlogit.fitting.options import SolverResult, SolverSettings
from softlogit.fitting.progress import Progress
from softlogit.fitting.smooth.certificate import Certificate
from softlogit.fitting.smooth.state import SolverState
from softlogit.fitting.smooth.stopping import StoppingRule
from softlogit.objective.evaluation import Point
from softlogit.objective.problem import Problem
from softlogit.solvers.line_search import Step
from softlogit.solvers.protocols import EvaluatedPoint

class SolverRun(Progress):
    problem: Problem
    settings: SolverSettings
    state: SolverState
    certificate: Certificate
    stopping_rule: StoppingRule
    def __init__(
        self,
        problem: Problem,
        null_objective: float | None,
        settings: SolverSettings,
        state: SolverState,
        compute_norm: Callable[[EvaluatedPoint], float] | None = None,
        can_certify: bool = True,
    ) -> None: ...
    def is_near_max_iter(self) -> bool: ...
    def run_solver(
        self,
        evaluate_start: Callable[[], Point],
        solver: Callable[[Point], Iterator[Step[Point]]],
        should_interrupt: Callable[[Step[Point]], bool] | None = None,
        max_stalled_steps: int = ...,
    ) -> Point: ...
    def build_result(self, point: Point) -> SolverResult: ...
