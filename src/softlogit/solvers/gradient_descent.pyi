from collections.abc import Callable, Iterator

from softlogit.array_types import FloatArray
from softlogit.objective.evaluation import Point
from softlogit.objective.problem import Problem
from softlogit.solvers.line_search import Step
from softlogit.solvers.protocols import LineSearchOptions

class StepSizeRule:
    line_search_options: LineSearchOptions
    growth_factor: float
    momentum: float | None
    def __init__(
        self,
        line_search_options: LineSearchOptions,
        growth_factor: float = 1.0,
        momentum: float | None = 0.0,
    ) -> None: ...

def make_halving_options(
    length: float, safe_length: float, sufficient_decrease: float = 0.0
) -> LineSearchOptions: ...
def scale_vector(factor: float, n_threads: int, vector: FloatArray) -> FloatArray: ...
def iterate_gradient_descent(
    problem: Problem,
    compute_direction: Callable[[FloatArray], FloatArray],
    rule: StepSizeRule,
    point: Point,
) -> Iterator[Step[Point]]: ...
