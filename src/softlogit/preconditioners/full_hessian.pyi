from numpy.typing import DTypeLike

from softlogit.array_types import FloatArray, IndexArray
from softlogit.objective.problem import Problem

def factorize_with_jitter(matrices: FloatArray, n_threads: int) -> None: ...

class FullHessian:
    terms: IndexArray
    diagonal: FloatArray
    reference: int
    def __init__(
        self,
        problem: Problem,
        W: FloatArray,
        oversampling: float | None = None,
        features: IndexArray | None = None,
        dtype: DTypeLike | None = None,
        ridge: FloatArray | None = None,
    ) -> None: ...
    def rebuild(self, W: FloatArray, ridge: FloatArray | None = None) -> None: ...
    def __call__(self, gradient: FloatArray) -> FloatArray: ...
    def compute_newton_step(self, gradient: FloatArray) -> FloatArray: ...
