from softlogit.array_types import FloatArray

def invert_moments(
    sums: FloatArray, squares: FloatArray, strengths: FloatArray, n_threads: int
) -> None: ...
def solve_diagonal(
    means: FloatArray,
    inverses: FloatArray,
    vector: FloatArray,
    n_threads: int,
    should_center: bool = True,
) -> None: ...
