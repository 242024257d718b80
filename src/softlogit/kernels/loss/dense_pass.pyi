from softlogit.array_types import FloatArray
from softlogit.kernels.loss.row_pass import TargetsView
from softlogit.kernels.runtime.matrix_view import DenseView

def run_dense_pass(
    X: DenseView,
    targets_view: TargetsView,
    output_kind: str,
    W: FloatArray,
    V: FloatArray | None,
    row_outputs: FloatArray | None,
    sums: FloatArray | None,
    squares: FloatArray | None,
    n_threads: int,
    outputs_by_class: FloatArray | None = None,
) -> tuple[float, float]: ...
