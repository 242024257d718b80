from softlogit.array_types import FloatArray, IndexArray

def compute_column_products(
    first: FloatArray, second: FloatArray, n_threads: int
) -> FloatArray: ...
def combine_columns(
    coefficients: FloatArray, terms: list[FloatArray], n_threads: int
) -> FloatArray: ...
def add_column_ridge(
    strengths: FloatArray,
    W: FloatArray,
    gradient: FloatArray,
    means: FloatArray,
    n_threads: int,
) -> FloatArray: ...
def take_columns(matrix: FloatArray, columns: IndexArray, n_threads: int) -> FloatArray: ...
def put_columns(
    out: FloatArray, columns: IndexArray, matrix: FloatArray, n_threads: int
) -> None: ...
