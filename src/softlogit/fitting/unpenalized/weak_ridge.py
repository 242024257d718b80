"""Model selection by a weak ridge in the user's units, when the loss has no certified minimum.

All separating directions fit the training rows equally well. An unpenalized solver puts large
coefficients on the sparsest features, which generalizes poorly. As a ridge tends to 0, its solution
tends to the maximum-margin direction (Rosset, Zhu and Hastie, 2003).
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

import numpy as np

from softlogit.analysis.existence.detection import SeparationResult
from softlogit.analysis.existence.separation import compute_logit_margins
from softlogit.array_types import FloatArray
from softlogit.fitting.options import APPROXIMATE_SETTINGS, SolverResult, SolverSettings
from softlogit.fitting.preprocessing.class_mapping import to_class_rows
from softlogit.fitting.preprocessing.prepared_problem import PreparedProblem
from softlogit.fitting.smooth.minimize import minimize_smooth
from softlogit.kernels.data.column_statistics import MIN_PENALTY_FACTOR, compute_squared_scales
from softlogit.objective.moments import compute_column_moments
from softlogit.objective.problem import Problem

# The values of C for rows of unit norm. They are fitted in order, with APPROXIMATE_SETTINGS.
WEAK_RIDGE_CS = (1e2, 1e4)
# A column's final ridge is at most this fraction of its sum of squares, so it is weak in any unit.
MAX_RIDGE_FRACTION = 1e-2
# The values of C for standardized columns, used if WEAK_RIDGE_CS give margins that are too small.
STANDARDIZED_CS = (1e2, 1e5)
# If the squared norm grows by less than this factor between Cs, the optimum is probably finite.
# Under separation it grows as log(C)^2.
MIN_NORM_GROWTH = 1.2
# A direction is accepted if its minimum margin exceeds this fraction of its median margin.
MIN_RELATIVE_MARGIN = 1e-3


def fit_with_weak_ridge(
    prepared_problem: PreparedProblem, settings: SolverSettings
) -> SolverResult:
    """Fit a problem whose separation is undecided, with the ridges of `WEAK_RIDGE_CS`.

    If the coefficients stop growing, continue to the unpenalized optimum. Otherwise return the last
    ridge fit, with the status "unverified".
    """
    problem = prepared_problem.problem
    base_ridge = np.zeros(len(prepared_problem.problem.ridge))
    base_ridge[prepared_problem.unpenalized_features] = _compute_uniform_ridge(
        prepared_problem, _compute_variances(prepared_problem)
    )
    approximate_settings = replace(
        settings,
        tol=APPROXIMATE_SETTINGS.tol,
        max_iter=min(settings.max_iter, APPROXIMATE_SETTINGS.max_iter),
    )
    *_, previous_fit, last_fit = _iterate_ridge_fits(
        problem, base_ridge, WEAK_RIDGE_CS, prepared_problem.null_coef, approximate_settings
    )
    previous_squared_norm, last_squared_norm = (
        base_ridge @ (fit.point.W**2).sum(axis=1) for fit in (previous_fit, last_fit)
    )
    if last_squared_norm < MIN_NORM_GROWTH * previous_squared_norm:
        return minimize_smooth(problem, last_fit.point.W, prepared_problem.null_objective, settings)
    point = problem.evaluate(last_fit.point.W)
    return previous_fit.concatenate(last_fit._replace(point=point, status="unverified", gap=np.inf))


def with_max_margin_direction(
    prepared_problem: PreparedProblem, separation: SeparationResult
) -> SeparationResult:
    """Return `separation` with the direction of a weak ridge fit, if it separates the same cells.

    It is returned unchanged unless most rows are completely separated.
    """
    assert separation.cells is not None
    problem = prepared_problem.problem.take_columns(prepared_problem.unpenalized_features)
    problem = replace(problem, targets=replace(problem.targets, offset=None))
    n_separated_rows = np.count_nonzero(
        (separation.cells | problem.targets.compute_support_mask()).all(axis=1)
    )
    if 2 * n_separated_rows <= len(separation.cells):
        return separation
    variances = _compute_variances(prepared_problem)
    start = np.zeros(problem.shape)
    for fit in chain(
        list(
            _iterate_ridge_fits(
                problem,
                np.append(_compute_uniform_ridge(prepared_problem, variances), 0),
                WEAK_RIDGE_CS,
                start,
                APPROXIMATE_SETTINGS,
            )
        )[::-1],
        _iterate_ridge_fits(
            problem, np.append(variances, 0), STANDARDIZED_CS, start, APPROXIMATE_SETTINGS
        ),
    ):
        V = separation.project_onto_null_space(to_class_rows(fit.point.W.T).T)
        margins = compute_logit_margins(
            problem.compute_logits(V), problem.targets.compute_support_mask()
        )[separation.cells]
        if margins.min() > MIN_RELATIVE_MARGIN * np.median(margins) > 0:
            return replace(separation, direction=V)
    return separation


def _compute_variances(prepared_problem: PreparedProblem) -> FloatArray:
    """Return the squared scale of each unpenalized feature in the solver's coordinates."""
    return compute_squared_scales(
        *compute_column_moments(
            prepared_problem.problem.take_columns(prepared_problem.unpenalized_features)
        )
    )


def _compute_uniform_ridge(prepared_problem: PreparedProblem, variances: FloatArray) -> FloatArray:
    """Return a ridge that is uniform in the user's units, of about a row's squared norm."""
    scales = prepared_problem.coordinates.scale[prepared_problem.unpenalized_features]
    is_nonzero = (
        prepared_problem.problem.design.column_max_abs[prepared_problem.unpenalized_features] > 0
    )
    deviations = (np.sqrt(variances) / scales)[is_nonzero]
    row_norm = np.median(deviations) * np.sqrt(len(deviations)) if is_nonzero.any() else 1.0
    max_ridge = (
        MAX_RIDGE_FRACTION
        * WEAK_RIDGE_CS[-1]
        * prepared_problem.problem.targets.unsmoothed_class_totals.sum()
        * variances
    )
    return np.asarray(np.minimum((row_norm * scales) ** 2, max_ridge)).clip(MIN_PENALTY_FACTOR)


def _iterate_ridge_fits(
    problem: Problem,
    base_ridge: FloatArray,
    Cs: tuple[float, ...],
    W: FloatArray,
    settings: SolverSettings,
) -> Iterator[SolverResult]:
    """Yield warm-started fits from `W`, adding `base_ridge / C` to the ridge for each of `Cs`."""
    for C in Cs:
        solver_result = minimize_smooth(
            problem.with_ridge(problem.ridge + base_ridge / C), W, None, settings
        )
        W = solver_result.point.W
        yield solver_result
