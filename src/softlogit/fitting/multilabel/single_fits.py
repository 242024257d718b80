"""The fits of labels one at a time, by the two-class solvers, with several running concurrently."""

import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from softlogit.analysis.existence.detection import ShardedSeparationError
from softlogit.array_types import FloatArray, IndexArray
from softlogit.designs.multilabel_targets import MultilabelTargets
from softlogit.designs.shard import LazyValue
from softlogit.designs.sharded import ShardedTargets
from softlogit.designs.targets import Targets
from softlogit.fitting.fit import fit_model
from softlogit.fitting.model_selection.thread_plan import plan_threads, with_thread_count
from softlogit.fitting.multilabel.result import MultilabelResult
from softlogit.fitting.options import SolverSettings
from softlogit.fitting.preprocessing.class_mapping import to_class_rows
from softlogit.fitting.preprocessing.standardized_penalty import with_standardized_penalty
from softlogit.objective.problem import PassCounter, Problem
from softlogit.records import replace_fields


class SeparatedLabelError(Exception):
    """Raised if a Dask X separates a label. The argument is the index of the label."""


class SingleFits:
    """Two-class fits to the labels of `problem`. The other arguments are those of `SharedFit`.

    With `standardize`, each label's penalty is standardized with its own class weights.
    """

    def __init__(
        self,
        problem: Problem,
        label_totals: FloatArray,
        class_weights: FloatArray,
        settings: SolverSettings,
        coef: FloatArray,
        result: MultilabelResult,
        standardize: bool,
    ) -> None:
        self.problem = problem
        self.label_totals = label_totals
        self.class_weights = class_weights
        self.settings = settings
        self.coef = coef
        self.result = result
        self.standardize = standardize

    def fit_labels(self, labels: IndexArray, record_fits: Callable[[int], None]) -> None:
        """Fit `labels`, from their columns of `coef` if those are the results of a shared fit."""
        problem = self.problem
        # Sequential ridge fits share the design's column statistics and its copies of X.
        plan = plan_threads(problem, len(labels), prefers_sequential=problem.penalty.is_smooth)
        if not problem.in_memory or plan.n_fold_slots == 1:
            for label in labels.tolist():
                self._fit_label(problem, label)
                record_fits(1)
            return
        thread_state = threading.local()

        def run_task(label: int) -> None:
            if not hasattr(thread_state, "problem"):  # A design's caches are not thread-safe.
                design = with_thread_count(problem.design, plan.n_fit_threads)
                thread_state.problem = replace_fields(problem, design=design)
            self._fit_label(thread_state.problem, label)
            record_fits(1)

        plan.make_fold_scheduler().map_tasks(run_task, labels.tolist())

    def _fit_label(self, problem: Problem, label: int) -> None:
        result = self.result
        problem = replace_fields(
            problem, targets=self._get_binary_targets(label), pass_counter=PassCounter()
        )
        if self.standardize:
            problem = with_standardized_penalty(problem)
        settings, initial_model = self.settings, None
        if n_iter := int(result.n_iter[label]):
            settings = replace(settings, max_iter=settings.max_iter - n_iter)
            if np.isfinite(result.objective[label]):
                initial_model = to_class_rows(self.coef[None, :, label])
        try:
            fit = fit_model(problem, settings, initial_model)
        except ShardedSeparationError:
            raise SeparatedLabelError(label) from None
        self.coef[:-1, label] = fit.coef[1] - fit.coef[0]
        self.coef[-1, label] = fit.intercept[1] - fit.intercept[0]
        result.status[label] = fit.status
        result.objective[label] = fit.objective
        result.gap[label] = fit.gap
        result.solver[label] = fit.solver
        result.n_iter[label] += fit.n_iter
        result.n_passes[label] += fit.n_passes

    def _get_binary_targets(self, label: int) -> Targets:
        targets, class_weights = self.problem.targets, self.class_weights[label]
        if isinstance(targets, MultilabelTargets):
            return targets.to_binary_targets(label, class_weights)
        assert isinstance(targets, ShardedTargets)
        convert = partial(
            MultilabelTargets.to_binary_targets, label=label, class_weights=class_weights
        )
        return ShardedTargets(
            2,
            np.arange(2),
            weights=self.label_totals[label],
            lazy_value=LazyValue(convert, targets.lazy_value),
            max_weight=targets.max_weight * class_weights.max(),
        )
