"""Paths over the number of features, and the selection of that number."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from softlogit.array_types import FloatArray, IndexArray, Mask
from softlogit.fitting.best_subset.criteria import (
    Observations,
    compute_bic,
    compute_design_effect,
    compute_ebic_penalty,
)
from softlogit.fitting.best_subset.search import SelectionOptions, SubsetSelector, fit_best_subset
from softlogit.fitting.compact_array import MIN_COMPACT_COLUMNS, CompactArray
from softlogit.fitting.model_selection.folds import (
    Fold,
    compute_mean_loss,
    fill_skipped_folds,
    find_best_index,
    get_usable_fold_indices,
    make_test_problem,
    take_training_rows,
)
from softlogit.fitting.model_selection.grid_boundary import GridBoundary, find_size_boundary
from softlogit.fitting.model_selection.thread_plan import plan_threads, with_thread_count
from softlogit.fitting.options import SolverSettings, Status
from softlogit.fitting.progress_bar import ProgressBar, open_progress_bar
from softlogit.fitting.result import FitResult
from softlogit.kernels.runtime.resources import require_memory
from softlogit.objective.problem import Problem


@dataclass(frozen=True, eq=False)
class SizePath:
    """Fits with increasing numbers of features.

    Attributes
    ----------
    sizes : ndarray of shape (n_sizes,)
        The numbers of features.
    results : tuple of FitResult
        The fit of each size.
    supports : bool ndarray of shape (n_sizes, n_features)
        The mask of the columns selected at each size.
    coefs : ndarray of shape (n_sizes, n_classes, n_features)
        The coefficients at each size, with one row per class even for two classes.
    intercepts : ndarray of shape (n_sizes, n_classes)
        The intercepts at each size.
    """

    sizes: IndexArray
    results: tuple[FitResult, ...]

    @property
    def supports(self) -> Mask:
        masks = np.zeros((len(self.sizes), len(self.results[0].ridge)), bool)
        for mask, result in zip(masks, self.results, strict=True):
            mask[result.support] = True
        return masks

    @property
    def coefs(self) -> FloatArray:
        if (n_features := self.results[0].coef.shape[1]) < MIN_COMPACT_COLUMNS:
            return np.array([result.coef for result in self.results])
        columns = np.flatnonzero(self.supports.any(axis=0))
        values = np.array([result.coef[:, columns] for result in self.results])
        return CompactArray(values, columns, n_features).to_dense()

    @property
    def intercepts(self) -> FloatArray:
        return np.array([result.intercept for result in self.results])


class SizeSelection(NamedTuple):
    """The selected size, its fit to all rows, and the scores of all sizes."""

    size: int
    result: FitResult
    scores: FloatArray
    frequencies: FloatArray
    """The fraction of the folds, or of the sizes, that selected each column."""
    unconverged_statuses: list[Status]
    """The statuses of the scored fits that did not converge."""
    boundary: GridBoundary | None


class ScoredFit(NamedTuple):
    """The test score, support and status of one fold's fit at one size."""

    score: float
    columns: IndexArray
    status: Status


def fit_size_path(
    problem: Problem, selection: SelectionOptions, sizes: IndexArray, settings: SolverSettings
) -> SizePath:
    """Fit each of the increasing `sizes`, warm-started from the previous one."""
    n_bytes = 8 * len(sizes) * problem.shape[0] * (problem.n_outputs + 2)
    description = f"{len(sizes):,} models of {problem.shape[0] - 1:,} features"
    require_memory(n_bytes, description, "Try fewer sizes")
    results = []
    with open_progress_bar("sizes", settings.verbose) as bar, problem.limit_blas_threads():
        if bar is not None:
            bar.add_expected_fits(len(sizes))
        selector = SubsetSelector(problem, selection)
        subset = selector.make_initial_subset(0)
        for size in sizes.tolist():
            result, subset = selector.fit(subset, size, settings)
            results.append(result)
            if bar is not None:
                bar.record_fit(f"size {size}, objective {result.objective:.9g}")
    return SizePath(sizes, tuple(results))


def select_size_by_cv(
    problem: Problem,
    selection: SelectionOptions,
    sizes: IndexArray,
    settings: SolverSettings,
    folds: list[Fold],
) -> SizeSelection:
    """Select the size with the lowest mean test loss over `folds`, and refit it on all rows."""
    usable_folds = [folds[index] for index in get_usable_fold_indices(folds)]
    quiet_settings = settings.without_progress_bar()
    plan = plan_threads(problem, len(usable_folds))
    with open_progress_bar("cross-validation", settings.verbose) as bar:

        def score_fold(fold: Fold) -> list[ScoredFit]:
            fold_problem = problem
            if plan.n_fit_threads < problem.n_threads:
                design = with_thread_count(problem.design, plan.n_fit_threads)
                fold_problem = replace(problem, design=design)
            return _score_fold(fold_problem, selection, sizes, quiet_settings, fold, bar)

        if bar is not None:
            bar.add_expected_fits(len(usable_folds) * len(sizes) + 1)
        with problem.limit_blas_threads():
            paths = plan.make_fold_scheduler().map_tasks(score_fold, usable_folds)
        scores = np.array([[fit.score for fit in path] for path in paths])
        mean_scores = scores.sum(axis=0) / len(paths)
        best_index = find_best_index(mean_scores)
        best_size = int(sizes[best_index])
        if bar is not None:
            bar.record_score(mean_scores[best_index], f"size {best_size}")
            bar.show_description("refit")
        result = fit_best_subset(problem, selection, best_size, quiet_settings)

    selection_counts = np.zeros(problem.design.n_features)
    unconverged_statuses: list[Status] = []
    for path in paths:
        selection_counts[path[best_index].columns] += 1
        fold_statuses: list[Status] = [fit.status for fit in path if fit.status != "converged"]
        unconverged_statuses += fold_statuses[:1]  # Each fold is reported once.

    boundary = find_size_boundary(problem, sizes, mean_scores, result.rows, selection.n_groups)
    return SizeSelection(
        best_size,
        result,
        fill_skipped_folds(folds, scores),
        selection_counts / len(paths),
        unconverged_statuses,
        boundary,
    )


def _score_fold(
    problem: Problem,
    selection: SelectionOptions,
    sizes: IndexArray,
    settings: SolverSettings,
    fold: Fold,
    bar: ProgressBar | None,
) -> list[ScoredFit]:
    """Fit each of `sizes` to the training rows of `fold`, and score it on the test rows."""
    selector = SubsetSelector(take_training_rows(problem, fold), selection)
    subset = selector.make_initial_subset(0)
    test_problem = make_test_problem(problem, fold)
    fits = []
    for size in sizes.tolist():
        coefficients, status, subset = selector.fit_coefficients(subset, size, settings)
        score = -compute_mean_loss(test_problem, coefficients)
        fits.append(ScoredFit(score, subset.columns, status))
        if bar is not None:
            bar.record_fit(f"size {size}, fold score {score:.4g}")
    return fits


def _count_parameters(problem: Problem, selection: SelectionOptions, supports: Mask) -> IndexArray:
    """Return the number of identifiable parameters for each row of `supports`."""
    # The intercept and all categorical features without a base level span the same constant.
    n_constants = supports[:, list(selection.redundant_columns)].sum(axis=1) + problem.intercept
    n_terms = selection.count_columns(supports) + problem.intercept - (n_constants - 1).clip(0)
    n_observed_classes = np.count_nonzero(problem.targets.unsmoothed_class_totals)
    n_parameters: IndexArray = (n_observed_classes - 1) * n_terms
    return n_parameters


def select_size_by_criterion(
    problem: Problem,
    selection: SelectionOptions,
    sizes: IndexArray,
    settings: SolverSettings,
    observations: Observations,
    extended: bool,
) -> SizeSelection:
    """Select the size with the lowest BIC or, if `extended`, the lowest extended BIC."""
    path = fit_size_path(problem, selection, sizes, settings)
    supports = path.supports
    n_groups = selection.n_groups
    losses = [
        result.objective - np.einsum("j,kj,kj", result.ridge, result.coef, result.coef) / 2
        for result in path.results
    ]
    design_effect = compute_design_effect(problem, observations, path.results)
    deviances = 2 * np.array(losses) / design_effect
    n_parameters = _count_parameters(problem, selection, supports)
    criterion_values = compute_bic(deviances, n_parameters, observations.n_observations)
    if extended:
        criterion_values += compute_ebic_penalty(sizes, n_groups)
    best_index = find_best_index(-criterion_values)
    best_result = path.results[best_index]

    other_results = path.results[:best_index] + path.results[best_index + 1 :]
    unconverged_statuses: list[Status] = [
        result.status for result in other_results if result.status != "converged"
    ]
    mean_scores = -criterion_values * design_effect / (2 * problem.targets.total_weight)
    boundary = find_size_boundary(problem, sizes, mean_scores, best_result.rows, n_groups)
    # Size 0 selects no feature, so it is excluded unless it is the only size.
    frequencies = supports[sizes >= min(1, sizes[-1])].mean(axis=0)
    return SizeSelection(
        int(sizes[best_index]),
        best_result,
        -criterion_values[None],
        frequencies,
        unconverged_statuses,
        boundary,
    )
