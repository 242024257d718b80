from softlogit.array_types import FloatArray

def assemble_hessian(
    grams: FloatArray,
    n_classes: int,
    omitted_class: int | None = None,
    ridge: FloatArray | None = None,
    ridge_coupling: float = 0,
    n_threads: int = 1,
) -> FloatArray: ...
def compute_class_curvatures(grams: FloatArray, n_classes: int) -> FloatArray: ...
def find_max_curvature_class(grams: FloatArray, n_classes: int) -> int: ...
