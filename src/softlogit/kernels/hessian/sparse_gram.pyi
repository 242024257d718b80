from softlogit.array_types import FloatArray
from softlogit.kernels.runtime.matrix_view import SparseView

def compute_sparse_gram(
    rows: SparseView, columns: SparseView, weights: FloatArray, n_threads: int
) -> FloatArray: ...
def compute_tall_sparse_gram(
    rows: SparseView, n_columns: int, weights: FloatArray, n_threads: int
) -> FloatArray | None: ...
