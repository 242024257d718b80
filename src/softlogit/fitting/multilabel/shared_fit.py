"""The ridge fits of many labels, in batches that share each pass over X."""

import math

import numpy as np
from scipy.special import xlogy

from softlogit.array_types import FloatArray, IndexArray, Mask
from softlogit.fitting.multilabel.batch_run import BatchRun
from softlogit.fitting.multilabel.certificate import compute_gap_bounds
from softlogit.fitting.multilabel.plan import BLOCK_LABELS, SharingPlan
from softlogit.fitting.multilabel.result import MultilabelResult
from softlogit.fitting.options import SolverSettings
from softlogit.fitting.preprocessing.scaling import MAX_CANCELED_MAGNITUDE, CoordinateTransform
from softlogit.kernels.linalg.column_ops import put_columns, take_columns
from softlogit.kernels.linalg.vector_ops import cast_array
from softlogit.kernels.loss.duality_gap import compute_relative_gaps
from softlogit.kernels.runtime.blas_threads import ignore_float_errors
from softlogit.objective.label_objective import LabelObjective
from softlogit.objective.problem import Problem
from softlogit.preconditioners.diagonal_low_rank import compute_shared_factors


class SharedFit:
    """The fits of some labels of `original_problem`, which write to `coef` and `result`.

    `coef` has shape (n_features + 1, n_labels). `label_totals` and `class_weights` have shape
    (n_labels, 2), and the totals include the class weights.
    """

    def __init__(
        self,
        original_problem: Problem,
        label_totals: FloatArray,
        class_weights: FloatArray,
        settings: SolverSettings,
        coef: FloatArray,
        result: MultilabelResult,
        plan: SharingPlan,
    ) -> None:
        self.coordinates = CoordinateTransform(original_problem.drop_zero_weight_rows())
        self.problem = self.coordinates.problem
        self.label_totals = label_totals / self.coordinates.objective_scale
        self.class_weights = class_weights
        self.settings = settings
        self.coef = coef
        self.result = result
        self.plan = plan
        self.factors = None
        if plan.uses_shared_factors:
            W = np.zeros(self.problem.shape, np.float32)
            self.factors = compute_shared_factors(self.problem, W)

    def split_into_batches(self, labels: IndexArray) -> list[IndexArray]:
        """Return batches of about equal size, each of labels with similar frequencies."""
        max_labels = self.plan.max_batch_labels
        size = math.ceil(len(labels) / math.ceil(len(labels) / max_labels))
        size = min(size + -size % BLOCK_LABELS, max_labels)
        if size < len(labels):
            labels = labels[np.argsort(self.label_totals[labels].min(axis=1), kind="stable")]
        return [np.sort(labels[start : start + size]) for start in range(0, len(labels), size)]

    def fit_batch(self, labels: IndexArray) -> None:
        """Fit `labels`. Those that are left unproved have the status "stalled" or "max_iter"."""
        problem, result, tol = self.problem, self.result, self.settings.tol
        n_threads = problem.n_threads
        totals = self.label_totals[labels]
        W: FloatArray = np.zeros((problem.shape[0], len(labels)), np.float32)
        if problem.intercept:
            W[-1] = np.log(totals[:, 1]) - np.log(totals[:, 0])
        proportions = totals / totals.sum(axis=1, keepdims=True) if problem.intercept else 0.5
        null_objectives = -xlogy(totals, proportions).sum(axis=1)
        max_steps = min(self.plan.max_steps, self.settings.max_iter)
        while True:
            objective = LabelObjective(problem, labels, self.class_weights[labels], result.n_passes)
            with ignore_float_errors():
                run = BatchRun(
                    objective.take_labels(np.arange(len(labels))),
                    W,
                    null_objectives,
                    max_steps - result.n_iter[labels],
                    tol,
                    self.plan.n_pairs,
                    self.factors,
                )
                run.take_steps()
                result.n_iter[labels] += run.n_steps
                del run
                point = objective.evaluate(cast_array(W, np.float64, n_threads))
                bounds = compute_gap_bounds(objective, point, W)
            gaps = compute_relative_gaps(point.value, null_objectives, bounds)
            gaps[self._find_cancellation(point.W)] = np.inf
            self._store_labels(labels, point.W, point.value, gaps)
            needs_float64 = ~(gaps <= tol) & (result.n_iter[labels] < max_steps)
            if W.dtype == np.float64 or not needs_float64.any():
                return
            columns = np.flatnonzero(needs_float64)
            labels, null_objectives = labels[columns], null_objectives[columns]
            W = take_columns(point.W, columns, n_threads)

    def _find_cancellation(self, W: FloatArray) -> Mask:
        """Return which columns of W lose accuracy by rounding in the user's units."""
        coordinates = self.coordinates
        columns = coordinates.centered_columns
        scaled_centers = coordinates.center[columns] * coordinates.scale[columns]
        is_inaccurate: Mask = abs(scaled_centers) @ abs(W[columns]) > MAX_CANCELED_MAGNITUDE
        return is_inaccurate

    def _store_labels(
        self, labels: IndexArray, W: FloatArray, values: FloatArray, gaps: FloatArray
    ) -> None:
        coordinates, result = self.coordinates, self.result
        user_W = W if coordinates.is_identity else coordinates.to_user(W)
        put_columns(self.coef, labels, user_W, self.problem.n_threads)
        has_steps_left = result.n_iter[labels] < self.settings.max_iter
        result.status[labels] = np.where(
            gaps <= self.settings.tol, "converged", np.where(has_steps_left, "stalled", "max_iter")
        )
        result.objective[labels] = values * coordinates.objective_scale
        result.gap[labels] = gaps
        result.solver[labels] = "shared"
