"""One L-BFGS run on a batch of labels, which removes each label when it terminates."""

import numpy as np

from softlogit.array_types import FloatArray, IndexArray, Mask
from softlogit.fitting.multilabel.certificate import estimate_gap_bounds
from softlogit.kernels.linalg.column_ops import put_columns, take_columns
from softlogit.kernels.loss.duality_gap import compute_relative_gaps
from softlogit.kernels.steps.lbfgs_two_loop import LbfgsHistory
from softlogit.objective.label_objective import LabelObjective, LabelPoint
from softlogit.preconditioners.label_preconditioner import LabelPreconditionerUpdater
from softlogit.solvers.driver import MAX_STALLED_STEPS
from softlogit.solvers.lbfgs import iterate_with_history
from softlogit.solvers.line_search import run_column_line_search
from softlogit.solvers.protocols import ColumnStep

# A label is finished when its estimated gap is this fraction of the tolerance. The margin covers
# the error of the estimate, which uses the preconditioner's curvatures.
TOLERANCE_FRACTION = 0.8
# The finished labels are removed once that saves this fraction of the cost of an iteration.
MIN_COMPACTION_SAVING = 0.2
# The number of labels whose float32 values fill an AVX2 vector. Fewer cost about as much.
VECTOR_LABELS = 8


class BatchRun:
    """The minimization of `objective` from `W`, which is overwritten with the last iterates.

    Label k takes at most `max_steps[k]` steps, and `n_steps` counts them. A label also ends when
    its estimated gap is below `tol`, or when it stalls. The run drops labels from `objective`.
    `factors` is the argument of `LabelPreconditionerUpdater`.
    """

    def __init__(
        self,
        objective: LabelObjective,
        W: FloatArray,
        null_objectives: FloatArray,
        max_steps: IndexArray,
        tol: float,
        n_pairs: int,
        factors: tuple[FloatArray, FloatArray] | None,
    ) -> None:
        n_labels = W.shape[1]
        self.objective = objective
        self.W = W
        self.tol = tol
        self.n_steps = np.zeros(n_labels, np.intp)
        self.history = LbfgsHistory(n_pairs, objective.n_threads, n_labels)
        self.updater = LabelPreconditionerUpdater(objective, factors)
        # The remaining attributes have an entry for each label that is still in `objective`.
        self.columns = np.arange(n_labels)
        self.null_objectives = null_objectives
        self.max_steps = max_steps
        self.min_values = np.full(n_labels, np.inf)
        self.min_gaps = np.full(n_labels, np.inf)
        self.last_progress_steps = np.zeros(n_labels, np.intp)

    def take_steps(self) -> None:
        objective = self.objective
        steps = iterate_with_history(
            objective,
            self.updater,
            objective.evaluate(self.W),
            self.history,
            run_column_line_search,
            self._remove_finished_labels,
        )
        for n_steps, step in enumerate(steps, 1):
            self.n_steps[self.columns] += objective.is_active
            objective.is_active &= ~self._find_finished_labels(step, n_steps)
            if not objective.is_active.any():
                put_columns(self.W, self.columns, step.point.W, objective.n_threads)
                return

    def _find_finished_labels(self, step: ColumnStep, n_steps: int) -> Mask:
        point, diagonal = step.point, self.updater.diagonal
        bounds = estimate_gap_bounds(
            self.objective, point.gradient, diagonal.means, diagonal.inverse_diagonal[-1]
        )
        gaps = compute_relative_gaps(point.value, self.null_objectives, bounds)
        # As in `StallDetector`, progress is a new minimum of F, or half of the smallest gap.
        is_lower = point.value < self.min_values * (1 - 8 * np.finfo(self.W.dtype).eps)
        is_closer = gaps < self.min_gaps / 2
        self.min_values[is_lower] = point.value[is_lower]
        self.min_gaps[is_closer] = gaps[is_closer]
        self.last_progress_steps[is_lower | is_closer] = n_steps
        is_stalled = (step.length == 0) | (self.last_progress_steps < n_steps - MAX_STALLED_STEPS)
        is_finished: Mask = (
            (gaps <= TOLERANCE_FRACTION * self.tol) | is_stalled | (self.max_steps <= n_steps)
        )
        return is_finished

    def _remove_finished_labels(self, step: ColumnStep) -> LabelPoint:
        """Return the point of `step`, without the finished labels if that saves enough work."""
        point: LabelPoint = step.point
        objective, n_threads = self.objective, self.objective.n_threads
        is_active = objective.is_active
        n_active = int(np.count_nonzero(is_active))
        # Some finished labels stay, to pad the width to a power of two or to whole vectors.
        width = min(1 << (n_active - 1).bit_length(), n_active + -n_active % VECTOR_LABELS)
        if width > (1 - MIN_COMPACTION_SAVING) * len(is_active):
            return point
        put_columns(self.W, self.columns, point.W, n_threads)
        columns = np.sort(np.argsort(~is_active, kind="stable")[:width])
        objective.keep_labels(columns)
        self.history.keep_columns(columns)
        self.updater.keep_columns(columns)
        self.columns = self.columns[columns]
        self.null_objectives = self.null_objectives[columns]
        self.max_steps = self.max_steps[columns]
        self.min_values = self.min_values[columns]
        self.min_gaps = self.min_gaps[columns]
        self.last_progress_steps = self.last_progress_steps[columns]
        W, gradient = (
            take_columns(array, columns, n_threads) for array in (point.W, point.gradient)
        )
        return LabelPoint(W, point.value[columns], gradient)
