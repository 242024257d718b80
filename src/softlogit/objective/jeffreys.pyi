from softlogit.array_types import FloatArray, SolveFunction
from softlogit.objective.evaluation import Point
from softlogit.objective.problem import Problem

class FirthObjective:
    lower_bound: float
    loss: float
    n_threads: int
    def __init__(self, problem: Problem, gram_log_determinant: float) -> None: ...
    def evaluate(self, W: FloatArray) -> Point: ...
    def build_scoring_preconditioner(self, W: FloatArray) -> SolveFunction: ...
