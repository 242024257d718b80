from softlogit.array_types import FloatArray
from softlogit.kernels.loss.row_pass import TargetsView
from softlogit.kernels.runtime.matrix_view import SparseView

def run_sparse_pass(
    rows: SparseView,
    columns: SparseView | None,
    targets_view: TargetsView,
    output_kind: str,
    W: FloatArray,
    V: FloatArray | None,
    row_outputs: FloatArray | None,
    sums: FloatArray | None,
    squares: FloatArray | None,
    n_threads: int,
) -> tuple[float, float]: ...
