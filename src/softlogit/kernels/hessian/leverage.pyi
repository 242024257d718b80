from softlogit.array_types import FloatArray

def compute_logit_variances(
    X: FloatArray, covariance: FloatArray, P: FloatArray, n_threads: int
) -> FloatArray: ...
def compute_row_influence(
    X: FloatArray,
    covariance: FloatArray,
    P: FloatArray,
    weights: FloatArray,
    residuals: FloatArray,
    n_threads: int,
) -> FloatArray: ...

class Leverages:
    row_leverages: FloatArray
    def __init__(
        self, X: FloatArray, P: FloatArray, weights: FloatArray | None, n_threads: int
    ) -> None: ...
    def add_gradient(
        self, covariance: FloatArray, reference: int, gradient: FloatArray
    ) -> None: ...
    def get_max_leverage(self) -> float: ...
