from collections.abc import Callable, Iterator

from softlogit.array_types import FloatArray
from softlogit.objective.evaluation import Point
from softlogit.objective.problem import Problem
from softlogit.solvers.line_search import Step

def iterate_newton(
    problem: Problem, point: Point, direction_at: Callable[[Point], FloatArray] | None = None
) -> Iterator[Step[Point]]: ...
