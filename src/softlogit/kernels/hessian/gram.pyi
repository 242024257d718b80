from softlogit.array_types import FloatArray, IndexArray
from softlogit.kernels.runtime.matrix_view import DenseView

MIN_SHARED_PRODUCT_MATRICES: int
MAX_SHARED_PRODUCT_ORDER: int

def compute_dense_gram(
    X: DenseView,
    weights: FloatArray,
    row_weights: FloatArray | None,
    use_column_pairs: bool,
    starts: IndexArray | None,
    n_threads: int,
) -> FloatArray: ...
def compute_pair_totals(
    P: FloatArray, row_weights: FloatArray | None, n_threads: int
) -> FloatArray: ...
