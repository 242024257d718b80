from softlogit.array_types import Array, FloatArray
from softlogit.kernels.loss.row_pass import TargetsView
from softlogit.kernels.runtime.matrix_view import DenseView

class Int16Pass:
    logit_variance: float
    def __init__(
        self, X: DenseView, sample: Array, targets_view: TargetsView, n_outputs: int, n_threads: int
    ) -> None: ...
    def compute_loss_and_gradient(self, W: FloatArray) -> tuple[float, FloatArray]: ...
