"""Selection of the penalty and C from the regularization paths of all folds."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from softlogit.array_types import FloatArray, IndexArray
from softlogit.fitting.model_selection.adaptive_search import (
    AdaptiveSearch,
    convert_exponents_to_Cs,
    make_exponent_grid,
)
from softlogit.fitting.model_selection.fold_paths import (
    Evaluation,
    FoldPaths,
    Scorer,
    evaluate_penalties,
)
from softlogit.fitting.model_selection.folds import (
    Fold,
    are_tied,
    fill_skipped_folds,
    find_best_index,
    get_usable_fold_indices,
)
from softlogit.fitting.model_selection.grid_boundary import GridBoundary, find_C_boundary
from softlogit.fitting.model_selection.scheduler import Scheduler
from softlogit.fitting.model_selection.thread_plan import (
    plan_threads,
    prepare_shared_copies,
    with_thread_count,
)
from softlogit.fitting.options import SolverSettings
from softlogit.fitting.preprocessing.class_mapping import to_stored_rows
from softlogit.fitting.progress_bar import ProgressBar
from softlogit.fitting.regularization_path import allocate_models
from softlogit.kernels.runtime.blas_threads import single_threaded_blas
from softlogit.objective.problem import Problem


class GridOptions(NamedTuple):
    """The grid of Cs to evaluate, and the rule for selecting one."""

    Cs: int | FloatArray
    """The values of C, or the number of values to generate around the best one."""
    eps: float
    one_standard_error: bool


class CrossValidationResult(NamedTuple):
    """The selected penalty and C, and the results of all fits.

    The first three axes of `scores`, `losses`, `models` and `n_iter` are folds, penalties and Cs.
    """

    penalty_index: int
    C: float
    Cs: FloatArray
    scores: FloatArray
    losses: FloatArray
    models: FloatArray
    n_iter: IndexArray
    statuses: set[str]
    folds: list[Fold]
    """The folds, with `skip_reason` set where the scorer failed."""
    boundary: GridBoundary | None


def cross_validate_penalties(
    problems: list[Problem],
    scorers: Sequence[Scorer | None],
    folds: list[Fold],
    grid: GridOptions,
    settings: SolverSettings,
    standardize: bool = False,
    bar: ProgressBar | None = None,
) -> CrossValidationResult:
    """Cross-validate `problems`, which differ only in their penalty at C = 1, over `grid`.

    `scorers` has one entry for each problem. None selects the negative log loss.
    """
    first_problem = problems[0]
    folds = list(folds)
    n_Cs = grid.Cs if isinstance(grid.Cs, int) else len(grid.Cs)
    models = allocate_models(
        (len(folds), len(problems), n_Cs, first_problem.n_outputs, first_problem.shape[0])
    )
    paths, scheduler = _create_paths(problems, scorers, folds, settings, standardize, bar)
    if bar is not None:
        for penalty_paths in paths:
            penalty_paths.expect_Cs(n_Cs)
    with single_threaded_blas():
        if isinstance(grid.Cs, int):
            Cs, is_bracketed = _find_grid(paths, grid.Cs, grid, scheduler)
        else:
            Cs = grid.Cs.tolist()
            is_bracketed = False
        sorted_Cs = sorted(set(Cs))
        if scheduler.n_slots > 1:
            scheduler.map_tasks(lambda penalty_paths: penalty_paths.fit(sorted_Cs), paths)
        penalty_index, _, selected_index = select_model(
            evaluate_penalties(paths, [sorted_Cs] * len(paths)), grid
        )
        boundary = None if is_bracketed else find_C_boundary(paths[penalty_index], sorted_Cs)
        evaluations = [penalty_paths.evaluate(Cs) for penalty_paths in paths]
    scores = fill_skipped_folds(folds, np.stack([result.scores for result in evaluations], axis=1))
    if scorers[0] is None:
        losses = -scores
    else:
        losses = fill_skipped_folds(
            folds, np.stack([result.losses for result in evaluations], axis=1)
        )
    n_iter, statuses = _collect_fits(paths, Cs, models)
    return CrossValidationResult(
        penalty_index,
        sorted_Cs[selected_index],
        np.array(Cs),
        scores,
        losses,
        models,
        n_iter,
        statuses,
        folds,
        boundary,
    )


def _create_paths(
    problems: list[Problem],
    scorers: Sequence[Scorer | None],
    folds: list[Fold],
    settings: SolverSettings,
    standardize: bool,
    bar: ProgressBar | None,
) -> tuple[list[FoldPaths], Scheduler]:
    """Return the paths of each of `problems`, which share one X, and the scheduler of the paths."""
    design = problems[0].design.to_compact()
    shared_problem = replace(problems[0], design=design)
    usable_folds = [folds[index] for index in get_usable_fold_indices(folds)]
    # A search calls its scorer between fits, and a scorer must run in the caller's thread.
    n_independent_searches = len(problems) if scorers[0] is None else 1
    plan = plan_threads(
        shared_problem, len(usable_folds), n_independent_searches, prefers_sequential=True
    )
    if plan.n_fit_threads < design.n_threads:
        design = with_thread_count(design, plan.n_fit_threads)
        if any(problem.penalty.is_smooth for problem in problems):
            prepare_shared_copies(replace(shared_problem, design=design), usable_folds)
    design.prepare_column_subsets()  # All folds then use one copy of X.
    paths = [
        FoldPaths(
            replace(problem, design=design),
            folds,
            settings,
            scorer,
            standardize,
            plan.make_fold_scheduler(),
            bar,
        )
        for problem, scorer in zip(problems, scorers, strict=True)
    ]
    return paths, plan.make_penalty_scheduler()


def _find_grid(
    paths: list[FoldPaths], count: int, grid: GridOptions, scheduler: Scheduler
) -> tuple[list[float], bool]:
    """Return `count` Cs around the best C of all penalties, and whether it is bracketed."""

    def run_search(penalty_paths: FoldPaths) -> AdaptiveSearch:
        search = AdaptiveSearch(penalty_paths, count)
        if penalty_paths is not paths[-1]:
            penalty_paths.release_solvers()
        return search

    searches = scheduler.map_tasks(run_search, paths)
    evaluations = evaluate_penalties(
        paths, [convert_exponents_to_Cs(search.exponents) for search in searches]
    )
    penalty_index, best_index, selected_index = select_model(evaluations, grid)
    search = searches[penalty_index]
    exponents = make_exponent_grid(search.exponents, best_index, selected_index, count, grid.eps)
    return convert_exponents_to_Cs(exponents), search.is_bracketed


def select_model(evaluations: list[Evaluation], grid: GridOptions) -> tuple[int, int, int]:
    """Return the indices of the best penalty, of its best C and of the C to select.

    `evaluations` has an entry for each penalty, with its Cs in ascending order.
    """
    best_indices = [evaluation.find_best_C_index() for evaluation in evaluations]
    penalty_index = 0
    if len(evaluations) > 1:
        pairs = list(zip(evaluations, best_indices, strict=True))
        best_scores = np.array([result.scores[:, index].mean() for result, index in pairs])
        best_losses = np.array([result.losses[:, index].mean() for result, index in pairs])
        penalty_index = find_best_index(best_scores, best_losses)
    evaluation = evaluations[penalty_index]
    best_index = best_indices[penalty_index]
    if not grid.one_standard_error or len(evaluation.scores) < 2:
        return penalty_index, best_index, best_index
    return penalty_index, best_index, _apply_one_standard_error_rule(evaluation, best_index)


def _apply_one_standard_error_rule(evaluation: Evaluation, best_index: int) -> int:
    """Return the index of the smallest C that scores within one standard error of `best_index`.

    If larger Cs have the same mean score, the rule is applied to the log loss among them.
    Otherwise a constant score would always select the intercept-only model.
    """
    mean_scores = evaluation.scores[:, : best_index + 1].mean(axis=0)
    first_index = _find_first_within_standard_error(evaluation.scores, best_index)
    tied_indices = np.flatnonzero(are_tied(mean_scores, mean_scores[first_index]))
    tied_scores = -evaluation.losses[:, tied_indices]
    best_tied_index = find_best_index(tied_scores.mean(axis=0))
    return int(tied_indices[_find_first_within_standard_error(tied_scores, best_tied_index)])


def _find_first_within_standard_error(scores: FloatArray, best_index: int) -> int:
    """Return the index of the first column of `scores` within one standard error of the best.

    `scores` has shape (n_folds, n_Cs). Column means are compared with that of column `best_index`.
    """
    means = scores.mean(axis=0)
    standard_error = scores[:, best_index].std(ddof=1) / math.sqrt(len(scores))
    return int(np.argmax(means >= means[best_index] - standard_error))


def select_best_per_fold(
    cv_result: CrossValidationResult,
) -> tuple[list[int], list[int], list[int]]:
    """Return the folds trained on all classes, and the best penalty and C of each, as indices."""
    fold_indices = [
        index
        for index in get_usable_fold_indices(cv_result.folds)
        if not cv_result.folds[index].missing_classes.size
    ]
    if not fold_indices:
        raise ValueError(
            "With refit=False, cv must yield at least 1 scorable fold whose training set contains "
            f"all classes; got 0 of {len(cv_result.folds)} folds. Set refit=True."
        )
    C_order = np.argsort(cv_result.Cs, kind="stable")
    # Each row lists the penalties of the smallest C first, so that it wins exact ties.
    scores, losses = (
        table[:, :, C_order].swapaxes(1, 2).reshape(len(table), -1)
        for table in (cv_result.scores, cv_result.losses)
    )
    n_penalties = cv_result.scores.shape[1]
    best_pairs = [
        divmod(find_best_index(scores[fold_index], losses[fold_index]), n_penalties)
        for fold_index in fold_indices
    ]
    return (
        fold_indices,
        [penalty_index for _, penalty_index in best_pairs],
        [int(C_order[C_index]) for C_index, _ in best_pairs],
    )


def _collect_fits(
    paths: list[FoldPaths], Cs: list[float], models: FloatArray
) -> tuple[IndexArray, set[str]]:
    """Move the fits at `Cs` from `paths` into `models`; return their iterations and statuses.

    Moving avoids holding two copies. The entries of a skipped fold remain 0.
    """
    n_iter = np.zeros(models.shape[:3], np.int32)
    statuses = set()
    for penalty_index, penalty_paths in enumerate(paths):
        penalty_paths.release_solvers()
        for fold_index in get_usable_fold_indices(penalty_paths.folds):
            for C_index, C in enumerate(Cs):
                trial = penalty_paths.trials[fold_index][C]
                models[fold_index, penalty_index, C_index] = to_stored_rows(trial.model)
                n_iter[fold_index, penalty_index, C_index] = trial.n_iter
                statuses.add(trial.status)
            penalty_paths.trials[fold_index].clear()
    return n_iter, statuses
