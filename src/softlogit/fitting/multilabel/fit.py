"""The complete fit of many labels, each by shared passes, by a two-class fit, or as a constant."""

import math
from typing import Any

import numpy as np

from softlogit.array_types import FloatArray
from softlogit.fitting.compact_array import CompactArray
from softlogit.fitting.multilabel.plan import plan_shared_passes
from softlogit.fitting.multilabel.result import MultilabelResult, allocate_result
from softlogit.fitting.multilabel.shared_fit import SharedFit
from softlogit.fitting.multilabel.single_fits import SingleFits
from softlogit.fitting.options import SolverSettings
from softlogit.fitting.preprocessing.class_mapping import PROBABILITY_FLOOR
from softlogit.fitting.preprocessing.standardized_penalty import with_standardized_penalty
from softlogit.fitting.progress_bar import open_progress_bar
from softlogit.fitting.required_columns import find_required_columns
from softlogit.kernels.runtime.resources import require_memory
from softlogit.objective.problem import Problem
from softlogit.records import replace_fields


def compute_label_totals(problem: Problem) -> FloatArray:
    """Return the weights of the zeros and of the ones of each label, with shape (n_labels, 2)."""
    return problem.sum_over_shards(_get_shard_label_totals)


def _get_shard_label_totals(shard: Any) -> FloatArray:
    totals: FloatArray = shard.targets.label_totals
    return totals


def fit_labels(
    problem: Problem,
    label_totals: FloatArray,
    class_weights: FloatArray,
    standardize: bool,
    settings: SolverSettings,
) -> tuple[FloatArray, MultilabelResult]:
    """Return the coefficients, of shape (n_features + 1, n_labels), and the result of each label.

    `problem` has `MultilabelTargets` and one output. `label_totals` is the result of
    `compute_label_totals`, and `class_weights` has the same shape.
    """
    n_terms, n_labels = problem.shape[0], len(label_totals)
    if (columns := find_required_columns(replace_fields(problem, n_outputs=n_labels))) is not None:
        subproblem = problem.take_columns(columns)
        coef, result = fit_labels(subproblem, label_totals, class_weights, standardize, settings)
        return CompactArray.from_models(coef.T, columns, n_terms - 1).to_dense().T, result
    operation = f"A fit to {n_terms - 1:,} features and {n_labels:,} labels"
    require_memory(8 * n_terms * n_labels, operation, "Use fewer features or labels")
    coef = np.zeros((n_terms, n_labels))
    result = allocate_result(n_labels)
    totals = label_totals * class_weights
    has_both_classes = totals.all(axis=1)
    (labels,) = has_both_classes.nonzero()
    if len(labels) < n_labels:
        coef[-1] = ~has_both_classes * np.where(totals[:, 1], -1, 1) * math.log(PROBABILITY_FLOOR)
    # Class weights change the standard deviations, so that each label has its own penalty.
    has_own_penalties = standardize and bool((class_weights != 1).any())
    allows_shared_passes = settings.max_iter and not has_own_penalties
    plan = plan_shared_passes(problem, len(labels)) if allows_shared_passes else None
    if standardize and plan is not None:
        problem, standardize = with_standardized_penalty(problem), False

    with open_progress_bar("labels", settings.verbose) as bar, problem.limit_blas_threads():
        n_fitted = n_labels - len(labels)

        def record_fits(n_fits: int) -> None:
            nonlocal n_fitted
            n_fitted += n_fits
            if bar is not None:
                bar.advance_to(n_fitted / n_labels, f"{n_fitted}/{n_labels}")

        arguments = totals, class_weights, settings.without_progress_bar(), coef, result
        if plan is not None:
            shared_fit = SharedFit(problem, *arguments, plan)
            for batch in shared_fit.split_into_batches(labels):
                shared_fit.fit_batch(batch)
                record_fits(int(np.count_nonzero(result.status[batch] != "stalled")))
            del shared_fit
            labels = np.flatnonzero(result.status == "stalled")
        if labels.size:
            SingleFits(problem, *arguments, standardize).fit_labels(labels, record_fits)
    return coef, result
