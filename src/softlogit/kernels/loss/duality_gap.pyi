from typing import Any

from softlogit.array_types import FloatArray

RELATIVE_ROUNDOFF: float

def compute_gap_denominator(
    value: float,
    null_objective: float | None,
    bound: float = 0.0,
    min_relative_decrease: float = ...,
) -> float: ...
def compute_relative_gaps(
    values: FloatArray, null_objectives: FloatArray, bounds: FloatArray
) -> FloatArray: ...
def estimate_residual_roundoff(value: float, divergence: float, product: FloatArray) -> float: ...
def compute_gap_bound_from_step(
    point: Any,
    step: FloatArray,
    product: FloatArray,
    strengths: FloatArray,
    hessian: Any,
    n_threads: int = 1,
) -> float: ...
