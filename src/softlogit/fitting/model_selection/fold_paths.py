"""The regularization path of one penalty in every fold, extended on demand."""

import math
from bisect import bisect
from collections.abc import Callable, Iterable, Iterator
from itertools import batched, groupby
from typing import NamedTuple

import numpy as np

from softlogit.array_types import FloatArray
from softlogit.fitting.model_selection.folds import (
    Fold,
    compute_mean_loss,
    find_best_index,
    get_usable_fold_indices,
    make_test_problem,
    make_training_problem,
)
from softlogit.fitting.model_selection.scheduler import Scheduler
from softlogit.fitting.options import SolverSettings
from softlogit.fitting.preprocessing.standardized_penalty import with_standardized_penalty
from softlogit.fitting.progress_bar import ProgressBar
from softlogit.fitting.regularization_path import PathPoint, PathSolver
from softlogit.kernels.runtime.resources import get_available_memory, get_memory_limit
from softlogit.objective.problem import Problem

# A scorer maps a fold, a list of Cs and the model at each C to a list of scores.
Scorer = Callable[[Fold, list[float], list[FloatArray]], list[float]]

# The maximum number of folds that cache their solver between Cs. Each solver holds curvature
# matrices and a working set, so the other folds (thousands under leave-one-out) restart from their
# last model.
MAX_CACHED_SOLVERS = 10
# Solvers are kept only while at least this fraction of the memory limit is available.
MIN_AVAILABLE_FRACTION = 0.75


class UnscorableFoldError(Exception):
    """Raised by a scorer to skip the fold. The message is the reason."""


class FoldFit(NamedTuple):
    """One fold's fit at one C."""

    model: FloatArray
    n_iter: int
    status: str
    loss: float
    """The mean log loss of the held-out rows."""


class Evaluation(NamedTuple):
    """The held-out scores and mean log losses of one penalty, of shape (n_usable_folds, n_Cs)."""

    scores: FloatArray
    losses: FloatArray

    def find_best_C_index(self) -> int:
        """Return the index of the C with the best mean score. The log loss breaks ties."""
        return find_best_index(self.scores.sum(axis=0), self.losses.sum(axis=0))


def _can_keep_solvers() -> bool:
    return get_available_memory() >= MIN_AVAILABLE_FRACTION * get_memory_limit()


class FoldPaths:
    """The paths of `problem`, which has the penalty of C = 1, on each of `folds`.

    If `scorer` is None, the score is the negative log loss. The paths of all penalties use the same
    list `folds`, in which each marks the folds on which its scorer fails. `scheduler` runs the
    fits of the folds, and `scorer` only for a Dask X: a user's scorer may not be thread-safe.
    """

    def __init__(
        self,
        problem: Problem,
        folds: list[Fold],
        settings: SolverSettings,
        scorer: Scorer | None,
        standardize: bool,
        scheduler: Scheduler,
        bar: ProgressBar | None,
    ) -> None:
        self.scheduler = scheduler
        self.bar = bar
        self._n_expected_Cs = 0
        self.standardize = standardize
        self.problem = problem
        self.folds = folds
        self.settings = settings
        self.scorer = scorer
        self.Cs: list[float] = []
        """The fitted values of C, in ascending order."""
        self.trials: list[dict[float, FoldFit]] = [{} for _ in folds]
        self._scores: list[dict[float, float]] = [{} for _ in folds]
        self._solvers: dict[int, PathSolver] = {}

    def expect_Cs(self, n_Cs: int) -> None:
        """Raise the progress bar's expected fit count to cover `n_Cs` Cs for this penalty."""
        if self.bar is not None and n_Cs > self._n_expected_Cs:
            n_folds = len(get_usable_fold_indices(self.folds))
            self.bar.add_expected_fits((n_Cs - self._n_expected_Cs) * n_folds)
            self._n_expected_Cs = n_Cs

    def cache_solvers(self, n_fits: int) -> None:
        """Create and cache solvers for about `n_fits` incremental fits, if memory allows."""
        self._solvers = {}

        def cache_solver(fold_index: int) -> None:
            if _can_keep_solvers():
                self._solvers[fold_index] = self._create_solver(fold_index, n_fits)

        fold_indices = get_usable_fold_indices(self.folds)[-MAX_CACHED_SOLVERS:]
        self.scheduler.map_tasks(cache_solver, fold_indices)
        if not _can_keep_solvers():
            self.release_solvers()

    def release_solvers(self) -> None:
        self._solvers = {}

    def get_training_fit(self, C: float | None = None) -> tuple[Problem, FloatArray]:
        """Return (problem, W) in the solver's coordinates for a fold with many training rows.

        W is the fit at `C`, or the intercept-only model if `C` is None.
        """
        return self._get_fold_fit(self._list_folds_by_size()[0], C)

    def map_training_fits[Result](
        self, function: Callable[[Problem, FloatArray], Result], C: float
    ) -> Iterator[Result]:
        """Lazily yield `function(problem, W)` for the fit at `C` of each of the last usable folds.

        At most MAX_CACHED_SOLVERS folds are used. `problem` and `W` are in solver coordinates.
        """
        for fold_indices in batched(
            self._list_folds_by_size(), self.scheduler.n_slots, strict=False
        ):
            yield from self.scheduler.map_tasks(
                lambda fold_index: function(*self._get_fold_fit(fold_index, C)), fold_indices
            )

    def _list_folds_by_size(self) -> list[int]:
        """Return the indices of the folds that may have a cached solver, the largest first."""
        fold_indices = get_usable_fold_indices(self.folds)[-MAX_CACHED_SOLVERS:]
        return sorted(fold_indices, key=lambda fold_index: -len(self.folds[fold_index].train))

    def _get_fold_fit(self, fold_index: int, C: float | None) -> tuple[Problem, FloatArray]:
        prepared_problem = (
            self._solvers.get(fold_index) or self._create_solver(fold_index, 1)
        ).prepared
        if C is None:
            return prepared_problem.problem, prepared_problem.null_coef
        return prepared_problem.problem, prepared_problem.to_solver(
            self.trials[fold_index][C].model
        )

    def _create_solver(self, fold_index: int, n_fits: int) -> PathSolver:
        training_problem = make_training_problem(self.problem, self.folds[fold_index])
        training_problem = (
            with_standardized_penalty(training_problem) if self.standardize else training_problem
        )
        return PathSolver(
            training_problem, self.settings.without_progress_bar(), n_fits, keep_rows=True
        )

    def fit(self, Cs: Iterable[float]) -> None:
        """Fit every fold at the new values in `Cs`, warm-starting from the adjacent fits."""
        if new_Cs := sorted(set(Cs).difference(self.Cs)):
            segments = [
                list(segment) for _, segment in groupby(new_Cs, lambda C: bisect(self.Cs, C))
            ]
            if self.Cs and new_Cs[0] < self.Cs[0]:
                self.release_solvers()  # No fit at a smaller C exists to resume from.
            self.expect_Cs(len(self.Cs) + len(new_Cs))
            self.scheduler.map_tasks(
                lambda fold_index: self._fit_fold(fold_index, segments),
                get_usable_fold_indices(self.folds),
            )
            self.Cs = sorted(self.Cs + new_Cs)

    def _fit_fold(self, fold_index: int, segments: list[list[float]]) -> None:
        """Fit one fold on `segments`, which are lists of Cs with no fitted C between them."""
        # An exception leaves the solver in an undefined state, so the solver is removed from the
        # cache until its fits succeed.
        cached_solver = self._solvers.pop(fold_index, None)
        solver = cached_solver or self._create_solver(fold_index, sum(map(len, segments)))
        bar = self.bar
        report_fit = None if bar is None else lambda C: bar.record_fit(f"C={C:.3g}")
        trials = self.trials[fold_index]
        test_problem = make_test_problem(self.problem, self.folds[fold_index])
        classes = np.arange(self.problem.targets.n_classes)
        for segment in segments:
            n_below = bisect(self.Cs, segment[0])
            neighbor_Cs = self.Cs[n_below - 1 : n_below + 1] if n_below else []
            neighbors = [PathPoint(C, trials[C].model) for C in neighbor_Cs]
            path = solver.extend_path(np.array(segment), classes, neighbors, report_fit)
            path_points = zip(
                segment, path.rows, path.n_iter.tolist(), path.statuses.tolist(), strict=True
            )
            for C, model, n_iter, status in path_points:
                trials[C] = FoldFit(model, n_iter, status, compute_mean_loss(test_problem, model))
        if cached_solver is not None and _can_keep_solvers():
            self._solvers[fold_index] = cached_solver

    def compute_losses(self, Cs: list[float]) -> FloatArray:
        """Return the mean test losses, of shape (n_usable_folds, len(Cs)), fitting any new Cs."""
        self.fit(Cs)
        fold_indices = get_usable_fold_indices(self.folds)
        return np.array(
            [[self.trials[fold_index][C].loss for C in Cs] for fold_index in fold_indices]
        )

    def extrapolate_loss(self, first_C: float, second_C: float, factor: float) -> float:
        """Return the mean test loss at `factor * second_C`, extrapolating the models in log(C)."""
        step_ratio = math.log(factor) / math.log(second_C / first_C)

        def compute_fold_loss(fold_index: int) -> float:
            previous_model, model = (self.trials[fold_index][C].model for C in (first_C, second_C))
            test_problem = make_test_problem(self.problem, self.folds[fold_index])
            return compute_mean_loss(test_problem, model + step_ratio * (model - previous_model))

        return float(np.mean(self._map_folds(compute_fold_loss)))

    def compute_training_loss(self, C: float) -> float:
        """Return the mean over the folds of the training loss at the fitted `C`."""

        def compute_fold_loss(fold_index: int) -> float:
            training_problem = make_training_problem(self.problem, self.folds[fold_index])
            return compute_mean_loss(training_problem, self.trials[fold_index][C].model)

        return float(np.mean(self._map_folds(compute_fold_loss)))

    def _map_folds[Result](self, function: Callable[[int], Result]) -> list[Result]:
        """Return `function` of each usable fold's index. Only a Dask X uses other threads."""
        scheduler = Scheduler() if self.problem.in_memory else self.scheduler
        return scheduler.map_tasks(function, get_usable_fold_indices(self.folds))

    def compute_scores(self, Cs: list[float]) -> FloatArray:
        """Return the test scores, of shape (n_usable_folds, len(Cs)), fitting any new Cs."""
        scores = -self.compute_losses(Cs) if self.scorer is None else self._call_scorer(Cs)
        if self.bar is not None:
            for C, mean_score in zip(Cs, scores.mean(axis=0).tolist(), strict=True):
                self.bar.record_score(mean_score, f"C={C:.3g}")
        return scores

    def _call_scorer(self, Cs: list[float]) -> FloatArray:
        self.fit(Cs)

        def score_fold(fold_index: int) -> None:
            assert self.scorer is not None
            cached_scores = self._scores[fold_index]
            fold = self.folds[fold_index]
            if new_Cs := [C for C in Cs if C not in cached_scores]:
                try:
                    scores = self.scorer(
                        fold, new_Cs, [self.trials[fold_index][C].model for C in new_Cs]
                    )
                except UnscorableFoldError as error:
                    self.folds[fold_index] = fold._replace(skip_reason=str(error))
                else:
                    cached_scores.update(zip(new_Cs, scores, strict=True))

        self._map_folds(score_fold)
        fold_indices = get_usable_fold_indices(self.folds)
        return np.array([[self._scores[fold_index][C] for C in Cs] for fold_index in fold_indices])

    def evaluate(self, Cs: list[float]) -> Evaluation:
        """Return the scores and the losses at `Cs`, on the folds that the scorer accepts."""
        scores = self.compute_scores(Cs)
        return Evaluation(scores, -scores if self.scorer is None else self.compute_losses(Cs))


def evaluate_penalties(paths: list[FoldPaths], Cs: list[list[float]]) -> list[Evaluation]:
    """Evaluate each of `paths` at its entry of `Cs`, on the folds that are usable for all."""
    for penalty_paths, penalty_Cs in zip(paths, Cs, strict=True):
        penalty_paths.compute_scores(penalty_Cs)  # This marks the folds on which the scorer fails.
    return list(map(FoldPaths.evaluate, paths, Cs, strict=True))
