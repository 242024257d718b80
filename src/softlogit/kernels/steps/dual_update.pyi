from typing import Any

from softlogit.array_types import FloatArray

def update_dual_probabilities(
    logits: FloatArray,
    previous_offset: FloatArray | None,
    targets: Any,
    negligible_probability: float,
    n_threads: int,
) -> tuple[FloatArray, float]: ...
