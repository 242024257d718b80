"""A fit with a limit on the number of features: SQR, a swap search, and a certified final fit."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from softlogit import limits
from softlogit.array_types import FloatArray, IndexArray, Mask
from softlogit.fitting.fit import fit_model
from softlogit.fitting.options import SolverSettings, Status
from softlogit.fitting.preprocessing.decorrelation import WEAK_RIDGE_FRACTION
from softlogit.fitting.preprocessing.prepared_problem import PreparedProblem
from softlogit.fitting.preprocessing.result_builder import (
    build_result_from_history,
    expand_to_all_columns,
)
from softlogit.fitting.preprocessing.scaling import CoordinateTransform
from softlogit.fitting.progress_bar import ProgressBar, open_progress_bar
from softlogit.fitting.result import FitResult, History, Iterate
from softlogit.fitting.smooth.certificate import Certificate
from softlogit.kernels.data.column_statistics import find_first_non_finite
from softlogit.objective.moments import compute_column_moments
from softlogit.objective.problem import Problem
from softlogit.objective.subset_objective import Subset, SubsetObjective, find_largest_indices
from softlogit.solvers.best_subset.refit import refit_subset
from softlogit.solvers.best_subset.sqr import SearchStep, iterate_sqr
from softlogit.solvers.best_subset.swap_search import iterate_swap_search


@dataclass(frozen=True)
class SelectionOptions:
    """The options of a subset search."""

    group_indices: IndexArray
    """Each column's group, numbered in order of first column, or -1 if it is always selected."""
    standardize: bool
    exchange: bool
    redundant_columns: tuple[int, ...] = ()
    """One column of each categorical feature without a base level, whose columns sum to 1."""

    @property
    def n_groups(self) -> int:
        return int(self.group_indices.max()) + 1

    def count_columns(self, supports: Mask) -> IndexArray:
        """Return the number of columns of X that each row of `supports` selects."""
        return np.asarray(supports.sum(axis=1))


class SubsetSelector:
    """Run subset searches on one problem in solver coordinates, and fit the selected support."""

    def __init__(self, input_problem: Problem, selection: SelectionOptions) -> None:
        self.input_problem = input_problem
        self.selection = selection
        if selection.standardize:
            # The ridge applies to standardized columns, so `SubsetObjective` adds it.
            unpenalized_problem = input_problem.with_ridge(np.zeros(len(input_problem.ridge)))
            prepared_problem = PreparedProblem(unpenalized_problem, coordinates=CoordinateTransform)
            ridge = input_problem.ridge / prepared_problem.coordinates.objective_scale
            column_scales = None
        else:
            prepared_problem = PreparedProblem(input_problem, coordinates=CoordinateTransform)
            ridge = prepared_problem.problem.ridge
            column_scales = prepared_problem.coordinates.scale
        self.prepared = prepared_problem
        moments = _compute_solver_moments(prepared_problem)
        self.objective = SubsetObjective(
            prepared_problem.problem, moments, selection.group_indices, ridge, column_scales
        )
        if not prepared_problem.coordinates.is_identity:
            self.user_problem  # noqa: B018  # This raises on invalid variances before the search.

    @cached_property
    def user_problem(self) -> Problem:
        """The input problem, with its ridge converted to the scale of the user's columns."""
        if not self.selection.standardize:
            return self.input_problem
        standard_deviations = self.objective.column_scales / self.prepared.coordinates.scale
        ridge = self.input_problem.ridge.copy()
        ridge[:-1] *= standard_deviations * standard_deviations
        has_underflow = np.count_nonzero(ridge) < np.count_nonzero(self.input_problem.ridge)
        if has_underflow or find_first_non_finite(ridge) is not None:
            is_invalid = ~np.isfinite(ridge) | ((ridge == 0) & (self.input_problem.ridge != 0))
            column = is_invalid.argmax()
            raise ValueError(
                "With standardize=True, variance / C must be a finite, nonzero float64 for each "
                f"column of X; got standard deviation {standard_deviations[column]:.3g} in column "
                f"{column}, whose variance overflows or underflows. Rescale the column."
            )
        return self.input_problem.with_ridge(ridge)

    def make_initial_subset(self, size: int, W0: FloatArray | None = None) -> Subset:
        """Return the `size` groups of `W0` with the largest norm, or the null model without `W0`.

        `W0` has shape (n_classes, n_features + 1), in the user's coordinates.
        """
        objective = self.objective
        if W0 is None:
            return objective.restrict_to_groups([], self.prepared.null_coef)
        W = self.prepared.to_solver(W0)
        groups = list(range(objective.n_groups))
        squared_norms = np.einsum("jk,jk->j", W[:-1], W[:-1]) * objective.column_scales**2
        group_scores = objective.sum_by_group(squared_norms[objective.get_columns(groups)], groups)
        n_selected = min(size, int(np.count_nonzero(group_scores)))
        return objective.restrict_to_groups(find_largest_indices(group_scores, n_selected), W)

    def iterate_search(
        self, subset: Subset, size: int, to_optimum: bool = True
    ) -> Iterator[SearchStep]:
        """Yield the steps of a search for `size` groups that starts at `subset`.

        If `to_optimum`, the last steps minimize the objective on the final support.
        """
        objective = self.objective
        size = min(size, objective.n_groups)
        if size == objective.n_groups:
            unselected_groups = objective.list_unselected_groups(subset)
            yield SearchStep(objective.with_added_groups(subset, unselected_groups))
            return
        n_entries = objective.problem.n_outputs * objective.count_max_columns(2 * size) ** 2
        if n_entries > limits.MAX_DENSE_ENTRIES:
            raise ValueError(
                f"The Hessian blocks must have at most {limits.MAX_DENSE_ENTRIES:,} entries; got "
                f"{n_entries:,} with n_features={size:,}. Select fewer features."
            )
        for step in iterate_sqr(objective, subset, size):
            yield step
            subset = step.subset
        if self.selection.exchange:
            for step in iterate_swap_search(objective, subset):
                yield step
                subset = step.subset
        if to_optimum and subset.columns.size:
            yield from map(SearchStep, refit_subset(objective, subset, to_optimum=True))

    def to_user_coefficients(self, subset: Subset) -> FloatArray:
        """Return the model of `subset` in user coordinates, as (n_classes, n_features + 1)."""
        return self.prepared.to_user(self.objective.expand_coefficients(subset))

    def compute_certified_gap(self, subset: Subset, tol: float) -> float | None:
        """Return the gap at the point of `subset` if it is within `tol`, or None to refit.

        A weak ridge always requires a refit, which checks for collinearity and separation.
        """
        problem = subset.problem
        coordinates = self.prepared.coordinates
        if np.count_nonzero(self.objective.added_ridge):
            return None
        weak_ridge_threshold = WEAK_RIDGE_FRACTION * problem.targets.total_weight
        if problem.penalty.find_weakly_penalized_features(
            problem.design.column_max_abs, weak_ridge_threshold
        ).size:
            return None
        if not coordinates.is_identity and coordinates.has_cancellation(
            self.objective.expand_coefficients(subset)
        ):
            return None
        certificate = Certificate(problem, self.prepared.null_objective, tol)
        return certificate.gap if certificate.check_gap(subset.point) else None

    def refit_support(self, subset: Subset, tol: float) -> FitResult:
        """Fit the columns of `subset` with `fit_model`, which includes all numerical safeguards."""
        columns = np.sort(subset.columns)
        initial_coef = None
        if columns.size:
            initial_coef = self.to_user_coefficients(subset)[:, np.append(columns, -1)]
        subproblem = self.user_problem.take_columns(columns)
        result = fit_model(subproblem, SolverSettings(tol=tol), initial_coef)
        return expand_to_all_columns(result, columns, self.user_problem)

    def fit_coefficients(
        self, subset: Subset, size: int, settings: SolverSettings
    ) -> tuple[FloatArray, Status, Subset]:
        """Search for `size` groups from `subset`, without recording a history.

        Return the coefficients, the status and the final subset.
        """
        steps = self.iterate_search(subset, size, to_optimum=False)
        for step in islice(steps, settings.max_iter):
            subset = step.subset
        status: Status = "converged" if next(steps, None) is None else "max_iter"
        if not subset.columns.size or self.compute_certified_gap(subset, settings.tol) is not None:
            return self.to_user_coefficients(subset), status, subset
        result = self.refit_support(subset, settings.tol)
        if result.status != "converged":
            status = result.status
        return result.rows, status, subset

    def fit(
        self,
        subset: Subset,
        size: int,
        settings: SolverSettings,
        callback: Callable[[Iterate], bool] | None = None,
        bar: ProgressBar | None = None,
    ) -> tuple[FitResult, Subset]:
        """Search for `size` groups from `subset`. Return the certified fit and the final subset."""
        steps = self.iterate_search(subset, size)
        history = SearchHistory(self, subset)
        status: Status = "converged"
        for step in steps:
            if history.n_steps == settings.max_iter:
                status = "max_iter"
                break
            subset = step.subset
            history.append_step(step)
            if bar is not None:
                bar.advance_to(
                    0.0, f"step {history.n_steps}, objective {history.objectives[-1]:.9g}"
                )
            if callback is not None and callback(
                history.make_iterate(self.to_user_coefficients(subset))
            ):
                status = "stopped"
                break

        gap = self.compute_certified_gap(subset, settings.tol)
        if gap is not None:
            coefficients = self.to_user_coefficients(subset)
            fields = history.build_result_fields(subset, n_refit_passes=0)
            result = build_result_from_history(
                self.user_problem, coefficients, status=status, gap=gap, **fields
            )
            return result, subset

        result = self.refit_support(subset, settings.tol)
        refit_subset = self.objective.restrict_to_groups(
            subset.groups, self.prepared.to_solver(result.rows)
        )
        if result.objective < history.objectives[-1] * (1 - 1e-14):
            # The refit is the last step. Its gradient excludes the ridge that the search added.
            n_columns = len(refit_subset.columns)
            added_ridge = self.objective.added_ridge[refit_subset.columns, None]
            refit_subset.point.gradient[:n_columns] -= (
                added_ridge * refit_subset.point.W[:n_columns]
            )
            history.append_step(SearchStep(refit_subset))
            history.objectives[-1] = result.objective
        if result.status != "converged":
            status = result.status
        fields = history.build_result_fields(refit_subset, result.n_passes)
        return replace(result, status=status, n_iter=history.n_steps, **fields), subset


class SearchHistory:
    """The history of a search, scaled to the user's weights and one coefficient row per class."""

    def __init__(self, selector: SubsetSelector, initial_subset: Subset) -> None:
        self.objective = selector.objective
        self.objective_scale = selector.prepared.coordinates.objective_scale
        # A binary model's column w represents (-w/2, w/2), whose gradient is (-g, g).
        self.gradient_scale = math.sqrt(2) if initial_subset.problem.n_outputs == 1 else 1.0
        self.objectives: list[float] = []
        self.gradient_norms: list[float] = []
        self.entering_gradient_norms: list[float] = []
        self.supports: list[IndexArray] = []
        self._append_subset(initial_subset)

    @property
    def n_steps(self) -> int:
        return len(self.entering_gradient_norms)

    def append_step(self, step: SearchStep) -> None:
        self._append_subset(step.subset)
        self.entering_gradient_norms.append(
            step.entering_gradient_norm * self.objective_scale * self.gradient_scale
        )

    def _append_subset(self, subset: Subset) -> None:
        gradient_norm = self.objective.compute_subset_gradient_norm(subset)
        support = subset.columns.copy()
        support.sort()
        self.objectives.append(subset.point.value * self.objective_scale)
        self.gradient_norms.append(gradient_norm * self.objective_scale * self.gradient_scale)
        self.supports.append(support)

    def make_iterate(self, coefficients: FloatArray) -> Iterate:
        """Return the callback's argument for the last step, whose model is `coefficients`."""
        return Iterate(
            self.n_steps,
            coefficients[:, :-1],
            coefficients[:, -1],
            self.objectives[-1],
            self.gradient_norms[-1],
            self.supports[-1],
        )

    def build_result_fields(self, final_subset: Subset, n_refit_passes: int) -> dict[str, Any]:
        """Return the fields of a `FitResult` that describe the search."""
        entering_norms = [*self.entering_gradient_norms, 0.0]
        residuals = np.array([*map(math.hypot, self.gradient_norms, entering_norms, strict=False)])
        history = History(
            np.array(self.objectives),
            np.array(self.gradient_norms),
            residuals,
            tuple(self.supports),
        )
        tau = self.objective.compute_stationary_tau(final_subset)
        return {
            "solver": "sqr",
            "history": history,
            "support": self.supports[-1],
            "tau": tau / self.objective_scale / self.gradient_scale**2,
            "n_passes": self.objective.problem.pass_counter.n_passes + n_refit_passes,
        }


def _compute_solver_moments(prepared_problem: PreparedProblem) -> tuple[FloatArray, FloatArray]:
    """Return the means and variances of the columns in solver coordinates.

    Columns with a large mean are centered for this computation even if there is no intercept, to
    avoid cancellation.
    """
    if prepared_problem.problem.intercept:
        return compute_column_moments(prepared_problem.problem)
    centered_coordinates = CoordinateTransform(
        replace(prepared_problem.weighted_problem, intercept=True)
    )
    means, variances = compute_column_moments(centered_coordinates.problem)
    return means + centered_coordinates.center * centered_coordinates.scale, variances


def fit_best_subset(
    problem: Problem,
    selection: SelectionOptions,
    size: int,
    settings: SolverSettings,
    W0: FloatArray | None = None,
    callback: Callable[[Iterate], bool] | None = None,
) -> FitResult:
    """Search for the best `size` groups of features, from `W0` if set, and return their fit."""
    # The number of swaps cannot be predicted, so the bar shows no percentage.
    with (
        open_progress_bar("search", settings.verbose, shows_percentage=False) as bar,
        problem.limit_blas_threads(),
    ):
        selector = SubsetSelector(problem, selection)
        initial_subset = selector.make_initial_subset(size, W0)
        result, _ = selector.fit(initial_subset, size, settings, callback, bar)
        return result
