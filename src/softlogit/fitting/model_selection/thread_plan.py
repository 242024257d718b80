"""The division of a search's threads among its penalties, its folds and each fit.

The plan depends only on the problem size, the thread count and the memory limit, so results are
reproducible.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from softlogit.designs.dense import DenseDesign
from softlogit.designs.protocol import InMemoryDesign
from softlogit.designs.sparse import SparseDesign
from softlogit.fitting.model_selection.folds import Fold
from softlogit.fitting.model_selection.scheduler import Scheduler, SharedRoundScheduler
from softlogit.kernels.runtime.resources import get_memory_limit
from softlogit.objective.problem import Problem

# The minimum cost of a pass over X for concurrent fits. Below it, a fit holds the GIL too often for
# concurrency to save time.
MIN_PASS_CYCLES = 2e5
# The estimated memory of the fits in progress is at most this fraction of the limit.
MAX_MEMORY_FRACTION = 0.25
# One fit uses n threads efficiently if a pass over X costs n (n - 1) times this many cycles. Both
# its serial fraction and its load imbalance grow with n.
EFFICIENT_PASS_CYCLES = 2e5


class ThreadPlan(NamedTuple):
    """The thread count of each fit, and the numbers of penalties and folds run concurrently."""

    n_fit_threads: int
    n_penalty_slots: int = 1
    n_fold_slots: int = 1
    max_started_folds: int = 1
    merges_rounds: bool = False

    def make_penalty_scheduler(self) -> Scheduler:
        return Scheduler(self.n_penalty_slots)

    def make_fold_scheduler(self) -> Scheduler:
        if self.merges_rounds:
            return SharedRoundScheduler(self.n_fold_slots)
        return Scheduler(self.n_fold_slots, self.max_started_folds)


def plan_threads(
    problem: Problem, n_folds: int, n_penalties: int = 1, prefers_sequential: bool = False
) -> ThreadPlan:
    """Return the plan for `n_penalties` independent searches on `n_folds` folds of `problem`.

    With `prefers_sequential`, the folds run concurrently only if one fit cannot use all threads
    efficiently. That suits the folds of a path, which wait for each other after each C.
    """
    n_threads = problem.n_threads
    if not problem.in_memory:
        return ThreadPlan(n_threads, 1, n_folds, n_folds, merges_rounds=True)
    size = problem.design.get_size()
    pass_cycles = size.pass_base_cycles + problem.n_outputs * size.pass_cycles_per_class
    if n_threads == 1 or pass_cycles < MIN_PASS_CYCLES:
        return ThreadPlan(n_threads)
    if prefers_sequential and pass_cycles >= EFFICIENT_PASS_CYCLES * n_threads * (n_threads - 1):
        return ThreadPlan(n_threads)
    max_fits_in_memory = MAX_MEMORY_FRACTION * get_memory_limit() / _estimate_fit_bytes(problem)
    max_fits = max(1, int(min(max_fits_in_memory, 2 * n_threads)))
    n_fold_slots = min(n_folds, n_threads, max_fits)
    n_penalty_slots = min(n_penalties, min(n_threads, max_fits) // n_fold_slots)
    n_fit_threads = n_threads // (n_fold_slots * n_penalty_slots)
    return ThreadPlan(n_fit_threads, n_penalty_slots, n_fold_slots, max_fits // n_penalty_slots)


def _estimate_fit_bytes(problem: Problem) -> float:
    """Return the estimated bytes of one fold's fit to `problem`, excluding curvature matrices.

    The scheduler handles a MemoryError from those matrices by running the task again alone.
    The estimate covers coefficient vectors, a lasso's values for each row and class, and copies
    of a sparse X by rows and by columns.
    """
    size = problem.design.get_size()
    n_copied_entries = size.n_entries if size.layout == "sparse" else 0
    n_values = 13 * math.prod(problem.shape) + 4 * size.n_rows * problem.n_outputs
    return 8 * n_values + 24 * n_copied_entries


def with_thread_count(design: InMemoryDesign, n_threads: int) -> InMemoryDesign:
    """Return a view of `design` that runs on `n_threads` threads, and shares none of its caches."""
    if isinstance(design, SparseDesign):
        return SparseDesign(design.matrix, n_threads)
    dense_design: Any = design
    return DenseDesign(
        dense_design.array,
        n_threads,
        dense_design.rows,
        dense_design.columns,
        dense_design.affine_transform,
    )


def prepare_shared_copies(problem: Problem, folds: list[Fold]) -> None:
    """Cache the copies of X in other precisions that concurrent smooth fits on `folds` share.

    Otherwise several folds would each create a copy, and results would depend on the thread order.
    """
    design = problem.design
    if isinstance(design, SparseDesign):
        for dtype in (np.dtype(np.float32), np.dtype(np.float64)):
            design.get_csr_view(dtype)
            design.get_csc_view(dtype)
        return
    assert isinstance(design, DenseDesign)
    # A fit drops the classes without weight, and with fewer outputs it quantizes more readily.
    n_classes = int(np.count_nonzero(problem.targets.unsmoothed_class_totals))
    min_outputs = min(problem.n_outputs, *(n_classes - len(fold.missing_classes) for fold in folds))
    if design.estimate_quantization_break_even(min_outputs) < math.inf:
        center = design.estimate_centers() if problem.intercept else np.zeros(design.n_features)
        design.center_and_scale(center, np.ones(design.n_features)).to_quantized()
