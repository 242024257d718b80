from softlogit.array_types import FloatArray
from softlogit.solvers.protocols import (
    ColumnObjective,
    ColumnPoint,
    ColumnStep,
    EvaluatedPoint,
    LineSearchOptions,
    Objective,
    Ray,
)

class Step[P: EvaluatedPoint]:
    direction: FloatArray
    length: float
    slope_before: float
    slope_after: float
    decrease: float
    def __init__(
        self,
        point: P,
        direction: FloatArray,
        length: float,
        slope_before: float,
        slope_after: float,
    ) -> None: ...
    @property
    def point(self) -> P: ...

def make_ray(start: EvaluatedPoint, direction: FloatArray, n_threads: int) -> Ray: ...
def compute_objective_change(value: float, step: Step[EvaluatedPoint]) -> float: ...
def run_line_search[P: EvaluatedPoint](
    objective: Objective[P], start: EvaluatedPoint, ray: Ray, options: LineSearchOptions = ...
) -> Step[P] | None: ...
def run_column_line_search(
    objective: ColumnObjective, start: ColumnPoint, direction: FloatArray
) -> ColumnStep: ...
