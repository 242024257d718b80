from softlogit.analysis.existence.detection import SeparationResult
from softlogit.array_types import FloatArray, IndexArray
from softlogit.objective.evaluation import Point
from softlogit.objective.problem import Problem
from softlogit.solvers.protocols import EvaluatedPoint

MAX_CERTIFICATE_STEPS: int

def should_try_certificate(problem: Problem) -> bool: ...
def minimize_for_certificate(problem: Problem, start: FloatArray) -> Point: ...
def certify_existence(
    problem: Problem,
    point: EvaluatedPoint,
    features: IndexArray | None = None,
    sample: Problem | None = None,
) -> SeparationResult | None: ...
