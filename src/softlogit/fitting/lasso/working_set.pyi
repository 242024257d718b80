from softlogit.array_types import FloatArray, IndexArray
from softlogit.kernels.working_set.base import WorkingSetMatrix

class WorkingSet:
    coefficients: FloatArray
    def __init__(
        self,
        X: WorkingSetMatrix,
        l1_weights: FloatArray,
        l2_weights: FloatArray,
        group_column_counts: IndexArray,
        max_entries: float,
        prefers_full_hessian: bool,
        bounds: tuple[FloatArray, FloatArray] | None = None,
    ) -> None: ...
    def copy_loss_gradient(self) -> FloatArray: ...
    def build_hessian(self, max_entries: float) -> bool: ...
    def add_newton_step(self, V: FloatArray, gradient: FloatArray, margin: float) -> None: ...
    def get_feature_indices(self) -> IndexArray: ...
