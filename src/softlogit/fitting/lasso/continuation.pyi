from collections.abc import Callable

from softlogit.array_types import FloatArray
from softlogit.fitting.lasso.working_set import WorkingSet

class Continuation:
    working_set: WorkingSet
    subgradient: FloatArray
    objective_values: list[float]
    subgradient_norms: list[float]
    loss: float
    objective: float
    gap: float
    lambda_max: float
    has_entering_feature: bool
    is_on_path: bool
    n_passes: int
    def __init__(
        self,
        working_set: WorkingSet,
        class_totals: FloatArray,
        entropy: float,
        offset_loss_bound: float,
        null_objective: float | None,
        tol: float,
        max_iter: int,
        compute_newton_bound: Callable[[Continuation, float], float],
        null_penalty: float = 0,
    ) -> None: ...
    def reset_to(self, W: FloatArray) -> None: ...
    def solve_path(self, Cs: FloatArray, order: list[int], models: FloatArray) -> FloatArray: ...
    def solve_at(
        self,
        strength: float,
        polished_gap: float = ...,
        report_progress: Callable[[list[float], float, float], None] | None = None,
    ) -> int: ...
    def compute_gap_bound(
        self, gradient: FloatArray, curvatures: FloatArray, roundoff: float
    ) -> float: ...
