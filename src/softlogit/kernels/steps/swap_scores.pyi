from softlogit.array_types import FloatArray, IndexArray

def compute_swap_scores(
    M: FloatArray,
    E: FloatArray,
    D: FloatArray,
    W: FloatArray,
    g: FloatArray,
    support_starts: IndexArray,
    candidate_starts: IndexArray,
    n_threads: int,
) -> tuple[FloatArray, FloatArray]: ...
