from typing import NamedTuple

from softlogit.array_types import FloatArray, IndexArray
from softlogit.designs.protocol import OutputKind
from softlogit.objective.problem import Problem

class Point(NamedTuple):
    W: FloatArray
    value: float
    gradient: FloatArray
    ridge_bound: float

class ProblemPasses:
    def compute_loss(self, W: FloatArray) -> float: ...
    def compute_loss_and_gradient(self, W: FloatArray) -> tuple[float, FloatArray]: ...
    def evaluate(self, W: FloatArray) -> Point: ...
    def compute_loss_hessian_product(
        self, W: FloatArray, V: FloatArray
    ) -> tuple[FloatArray, float]: ...
    def compute_curvature_moments(self, W: FloatArray) -> tuple[FloatArray, FloatArray]: ...
    def compute_row_outputs(
        self, output_kind: OutputKind, W: FloatArray, V: FloatArray | None = None
    ) -> FloatArray: ...

def compute_pair_grams(
    problem: Problem, W: FloatArray, features: IndexArray | None = None, hint: str = ...
) -> FloatArray: ...
