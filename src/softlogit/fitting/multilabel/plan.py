"""The choice between shared passes and two-class fits, and the sizes that shared passes use.

The plan depends only on the problem size, the thread count and the memory limit.
"""

import math
from typing import NamedTuple

from softlogit.cost_model import BUILD_OVERHEAD_CYCLES, ITERATION_OVERHEAD_CYCLES, CostModel
from softlogit.fitting.preprocessing.constant_columns import find_nearly_constant_columns
from softlogit.fitting.smooth.plan import prefers_newton
from softlogit.fitting.smooth.policy import get_policy
from softlogit.fitting.smooth.subsample_warm_start import should_warm_start
from softlogit.kernels.runtime.resources import get_available_memory
from softlogit.objective.problem import Problem

# The typical cost of a two-class fit by L-BFGS: in iterations with a diagonal preconditioner, and
# in iterations and Hessians with the Hessian as its preconditioner.
DIAGONAL_FIT_ITERATIONS = 25
HESSIAN_FIT_ITERATIONS = 8
HESSIAN_FIT_HESSIANS = 3
# The typical cost, in iterations, of a two-class fit that starts from a subsample of tall data.
TALL_FIT_ITERATIONS = 10
# The typical cost of a two-class fit by Newton's method, in float32 Hessians.
NEWTON_FIT_HESSIANS = 12
# The typical cost of a two-class fit in the span of the rows, in factorizations of X X'.
ROW_BASIS_FIT_FACTORIZATIONS = 1.5
# Passes are shared if this many steps cost less than the two-class fits.
MIN_BREAK_EVEN_STEPS = {"dense": 35, "sparse": 35, "sharded": 25}
# A label falls back to a two-class fit once its batch has cost this multiple of that fit.
MAX_COST_RATIO = 3
MIN_STEP_LIMIT = 100
# The cost of the vector operations of one step, for each coefficient.
CYCLES_PER_COEFFICIENT = 15
# The interpreter overhead of one step of a batch.
STEP_OVERHEAD_CYCLES = 2 * ITERATION_OVERHEAD_CYCLES
# The number of labels that the sparse pass gives to one thread.
BLOCK_LABELS = 16
# The arrays of a batch should stay in the last-level cache, and must fit in this fraction of the
# available memory. Besides the correction pairs, there are about N_WORK_ARRAYS of them.
BATCH_BYTES_PER_THREAD = 2**24
MAX_MEMORY_FRACTION = 0.25
N_WORK_ARRAYS = 10
# The shared factors are used if they cost at most this many steps, and X has enough rows that their
# products are cheap beside a pass.
MAX_FACTOR_COST_STEPS = 5
MIN_ROWS_FOR_FACTORS = 256


class SharingPlan(NamedTuple):
    """The sizes of a fit by shared passes."""

    max_batch_labels: int
    n_pairs: int
    """The length of the history of L-BFGS."""
    max_steps: int
    """The number of steps after which a label falls back to a two-class fit."""
    uses_shared_factors: bool


def plan_shared_passes(problem: Problem, n_labels: int) -> SharingPlan | None:
    """Return the plan for `n_labels` labels, or None if each needs or is faster in its own fit."""
    if n_labels < 2 or not (problem.penalty.is_smooth and problem.ridge[:-1].all()):
        return None
    single_costs = problem.costs
    size = single_costs.design_size
    single_fit_cycles = _estimate_single_fit_cycles(single_costs)
    if should_warm_start(problem, get_policy()):
        single_fit_cycles = min(
            single_fit_cycles, TALL_FIT_ITERATIONS * single_costs.iteration_cycles
        )
    min_steps = MIN_BREAK_EVEN_STEPS[size.layout]
    if n_labels * single_fit_cycles < min_steps * STEP_OVERHEAD_CYCLES:
        return None  # A small X skips the remaining cost estimates.
    n_pairs = CostModel(size, BLOCK_LABELS, BLOCK_LABELS).choose_lbfgs_history_size()
    max_batch_labels = _choose_max_batch_labels(problem, n_pairs)
    width = min(n_labels, max_batch_labels)
    batch_costs = CostModel(size, width, width)
    step_cycles = (
        batch_costs.pass_cycles
        + CYCLES_PER_COEFFICIENT * (width + 1) * batch_costs.n_terms
        + STEP_OVERHEAD_CYCLES
    )
    break_even_steps = width * single_fit_cycles / step_cycles
    if break_even_steps < min_steps or _has_roundoff_columns(problem):
        return None
    factor_cycles = single_costs.estimate_shared_factors_cost().build_cycles
    return SharingPlan(
        max_batch_labels,
        n_pairs,
        max(MIN_STEP_LIMIT, math.ceil(MAX_COST_RATIO * break_even_steps)),
        size.n_rows >= MIN_ROWS_FOR_FACTORS
        and factor_cycles <= MAX_FACTOR_COST_STEPS * step_cycles * n_labels / width,
    )


def _choose_max_batch_labels(problem: Problem, n_pairs: int) -> int:
    """Return a multiple of BLOCK_LABELS, or fewer labels if the memory limit requires that."""
    label_bytes = 4 * (2 * n_pairs + N_WORK_ARRAYS) * problem.shape[0]
    n_labels = int(MAX_MEMORY_FRACTION * get_available_memory() / label_bytes)
    if problem.in_memory:  # On a cluster, the number of rounds matters more than the cache.
        n_cached_labels = BATCH_BYTES_PER_THREAD * problem.n_threads // label_bytes
        n_labels = min(n_labels, max(n_cached_labels, 2 * BLOCK_LABELS))
    return n_labels - n_labels % BLOCK_LABELS or max(n_labels, 1)


def _estimate_single_fit_cycles(costs: CostModel) -> float:
    iteration_cycles = costs.iteration_cycles
    hessian_cycles = costs.estimate_exact_hessian_cycles()
    if prefers_newton(costs, get_policy()):
        # Newton's method has less interpreter overhead than a preconditioner's build.
        cycles = NEWTON_FIT_HESSIANS * (hessian_cycles - BUILD_OVERHEAD_CYCLES)
    else:
        cycles = min(
            DIAGONAL_FIT_ITERATIONS * iteration_cycles,
            HESSIAN_FIT_ITERATIONS * iteration_cycles + HESSIAN_FIT_HESSIANS * hessian_cycles,
        )
    return min(cycles, ROW_BASIS_FIT_FACTORIZATIONS * costs.estimate_row_basis_cycles())


def _has_roundoff_columns(problem: Problem) -> bool:
    """Return whether a column may hold only rounding error, which each label must test itself."""
    centers = problem.design.estimate_centers()
    return bool(
        find_nearly_constant_columns(problem, centers).size
        or (not problem.intercept and find_nearly_constant_columns(problem, 0 * centers).size)
    )
