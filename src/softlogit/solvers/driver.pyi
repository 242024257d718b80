from collections.abc import Callable, Iterator

from softlogit.solvers.line_search import Step
from softlogit.solvers.protocols import EvaluatedPoint, TerminationReason

MAX_STALLED_STEPS: int

def run_solver[P: EvaluatedPoint](
    point: P,
    solver: Callable[[P], Iterator[Step[P]]],
    is_done: Callable[[Step[P]], bool],
    max_steps: int,
    max_stalled_steps: int = ...,
) -> tuple[P, TerminationReason]: ...
def run_solver_lazily[P: EvaluatedPoint](
    evaluate_start: Callable[[], P],
    solver: Callable[[P], Iterator[Step[P]]],
    is_done: Callable[[Step[P]], bool],
    max_steps: int,
    max_stalled_steps: int = ...,
) -> tuple[P, TerminationReason]: ...
