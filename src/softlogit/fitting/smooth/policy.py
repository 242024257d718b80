"""The switches for the special paths of a fit.

They are not public. Tests and `bench/special_paths.py` change them with `override_policy`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from softlogit.cost_model import CostModel


@dataclass(frozen=True)
class SolverPolicy:
    """The special paths that a fit may take. The cost model decides whether it takes them."""

    use_small_problem_path: bool = True
    """Solve a small problem in float64, to near machine precision."""
    use_newton: bool = True
    """Use Newton's method for a small problem whose Hessian is cheap."""

    use_float32_steps: bool = True
    """Run L-BFGS in float32 until it stalls."""
    use_float32_copy: bool = True
    """Cache a float32 copy of a small X or of a subsample."""
    use_quantized_copy: bool = True
    """Take the steps of a long fit on a 16-bit copy of X."""
    use_int16_arithmetic: bool = True
    """Multiply by the 16-bit copy in integer arithmetic."""

    use_subsample_warm_start: bool = True
    """Start a fit to tall data from an approximate fit to a subsample."""
    use_subsample_hessian_certificate: bool = True
    """Certify a fit to tall data by a step on all coefficients, with a subsample's Hessian."""
    use_row_basis: bool = True
    """Fit wide data on a basis of its rows."""
    use_deferred_row_basis: bool = True
    """Change to an expensive row basis during a fit that converges slowly."""
    use_path_extrapolation: bool = True
    """Start each fit of a path from the line through the previous two."""

    # The optional preconditioners of L-BFGS. The diagonal is always available.
    use_shared_factors: bool = True
    use_class_blocks: bool = True
    use_full_hessian: bool = True
    use_row_sampling: bool = True
    """Build class blocks and the full Hessian from a sample of rows, where that is cheaper."""

    use_primal_dual: bool = True
    """Fall back to primal-dual Newton if L-BFGS converges slowly."""
    use_damped_hessian: bool = True
    """Fall back to L-BFGS with a damped Hessian if primal-dual Newton is unavailable or stalls."""

    # The preconditioners of primal-dual Newton.
    use_exact_hessian: bool = True
    use_cluster_blocks: bool = True
    use_sparse_low_rank: bool = True

    # These override the cost model, so that a test reaches a path with a small input.
    force_quantized_copy: bool = False
    """Change to the 16-bit copy after the first step, if X can have one."""
    forced_fallback_step: float | None = None
    """Request the fallback after this many L-BFGS steps, whatever their progress."""

    def is_small_problem(self, costs: CostModel) -> bool:
        return costs.is_small and self.use_small_problem_path


# This is process-wide, so that an override applies to the folds that run in other threads.
_current_policy = SolverPolicy()


def get_policy() -> SolverPolicy:
    return _current_policy


@contextmanager
def override_policy(**fields: Any) -> Iterator[None]:
    """Replace `fields` of the policy for all fits in this process, until the context ends."""
    global _current_policy
    previous_policy = _current_policy
    _current_policy = replace(previous_policy, **fields)
    try:
        yield
    finally:
        _current_policy = previous_policy
