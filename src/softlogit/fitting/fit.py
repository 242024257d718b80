"""The complete fit of one model: its optimum, or its limit if the classes are separated."""

from functools import partial

import numpy as np

from softlogit.analysis.existence.detection import (
    SeparationResult,
    detect_separation,
    verify_separating_direction,
)
from softlogit.analysis.existence.existence_certificate import (
    MAX_CERTIFICATE_STEPS,
    certify_existence,
    should_try_certificate,
)
from softlogit.array_types import FloatArray
from softlogit.fitting.dispatch import make_fitter
from softlogit.fitting.options import SolverResult, SolverSettings
from softlogit.fitting.preprocessing.decorrelation import make_conditioning_transform
from softlogit.fitting.preprocessing.prepared_problem import PreparedProblem
from softlogit.fitting.preprocessing.result_builder import expand_to_all_columns
from softlogit.fitting.preprocessing.scaling import CoordinateTransform
from softlogit.fitting.progress_bar import open_progress_bar
from softlogit.fitting.required_columns import find_required_columns
from softlogit.fitting.result import FitResult
from softlogit.fitting.smooth.gradient_descent import GradientDescentOptions, run_gradient_descent
from softlogit.fitting.unpenalized.limit_model import fit_limit_model
from softlogit.fitting.unpenalized.weak_ridge import fit_with_weak_ridge, with_max_margin_direction
from softlogit.kernels.linalg.vector_ops import compute_inner_product
from softlogit.objective.problem import Problem
from softlogit.records import replace_fields

# A row whose curvature is below this fraction of the maximum contributes nothing to the Hessian.
MIN_RELATIVE_CURVATURE = 1e-8
UNCERTIFIED_STATUSES = ("stalled", "unverified")
# Terms of a logit above this norm cancel enough digits to justify a refit in other coordinates.
MAX_LOGIT_TERM_NORM = 1e6
# An unconverged refit must reduce the objective to this fraction of the first fit's.
MAX_REFIT_OBJECTIVE_RATIO = 0.99


def fit_model(
    original: Problem,
    settings: SolverSettings,
    initial_model: FloatArray | None = None,
    descent: GradientDescentOptions | None = None,
) -> FitResult:
    """Fit `original`, by gradient descent if `descent` is set.

    `initial_model` is an optional warm start of shape (n_classes, n_features + 1), with the
    intercept last.
    """
    if descent is None and (columns := find_required_columns(original)) is not None:
        initial_model = None if initial_model is None else initial_model[:, np.append(columns, -1)]
        result = fit_model(original.take_columns(columns), settings, initial_model)
        return expand_to_all_columns(result, columns, original)
    with open_progress_bar("fit", settings.verbose), original.limit_blas_threads():
        make_transform = make_conditioning_transform if descent is None else CoordinateTransform
        prepared_problem = PreparedProblem(original, coordinates=make_transform)
        if prepared_problem.bounds is not None:
            solver_result = _run_fitter(prepared_problem, settings, initial_model)
            prepared_problem.set_bounded_separation(solver_result)
            return prepared_problem.build_result(solver_result, settings.tol)
        if descent is not None and not prepared_problem.is_separated():
            return run_gradient_descent(
                prepared_problem,
                _choose_descent_start(prepared_problem, initial_model),
                descent,
                settings,
            )
        result = _fit_prepared_problem(prepared_problem, settings, initial_model)
        if original.in_memory and (
            result.status in UNCERTIFIED_STATUSES or _has_cancellation(result, original)
        ):
            return _refit_without_outliers(prepared_problem, settings, result)
        return result


def _fit_prepared_problem(
    prepared_problem: PreparedProblem, settings: SolverSettings, initial_model: FloatArray | None
) -> FitResult:
    """Return the optimum of `prepared_problem`, or its limit model if the classes are separated."""
    solver_result = _try_existence_certificate(prepared_problem, settings, initial_model)
    if prepared_problem.is_separated():
        assert prepared_problem.separation is not None
        prepared_problem.separation = with_max_margin_direction(
            prepared_problem, prepared_problem.separation
        )
    else:
        solver_result = solver_result or _minimize_objective(
            prepared_problem, settings, initial_model
        )
        prepared_problem.separation = _refine_separation(prepared_problem, solver_result)
        if not prepared_problem.is_separated():
            return prepared_problem.build_result(solver_result, settings.tol)
    assert prepared_problem.separation is not None
    solver_result = fit_limit_model(
        prepared_problem.problem,
        prepared_problem.unpenalized_features,
        prepared_problem.separation,
        settings,
    )
    return prepared_problem.build_result(solver_result, settings.tol)


def _try_existence_certificate(
    prepared_problem: PreparedProblem, settings: SolverSettings, initial_model: FloatArray | None
) -> SolverResult | None:
    """Run a few steps, and set `prepared_problem.separation` if they prove that an optimum exists.

    Return the solver's result if it is also the final fit, and None otherwise.
    """
    problem = prepared_problem.problem
    if not prepared_problem.unpenalized_features.size or not should_try_certificate(problem):
        return None
    if settings.solver == "gd":  # Gradient descent has already run the separation test.
        return None
    trial_settings = replace_fields(
        settings, max_iter=min(settings.max_iter, MAX_CERTIFICATE_STEPS)
    )
    fitter = make_fitter(
        problem, prepared_problem.null_coef, prepared_problem.null_objective, trial_settings
    )
    n_passes_before = problem.pass_counter.n_passes
    solver_result = fitter.fit(
        None if initial_model is None else prepared_problem.to_solver(initial_model)
    )
    n_passes_after = problem.pass_counter.n_passes
    if separation := certify_existence(problem, solver_result.point):
        prepared_problem.separation = separation
    is_truncated = solver_result.n_iter == MAX_CERTIFICATE_STEPS < settings.max_iter
    is_final = not (is_truncated or prepared_problem.is_separated())
    # Passes made only for the separation test do not count toward the fit.
    problem.pass_counter.n_passes = n_passes_after if is_final else n_passes_before
    return solver_result if is_final else None


def _has_cancellation(result: FitResult, original_problem: Problem) -> bool:
    """Return whether `result` converged with logit terms large enough to lose precision."""
    if result.status != "converged":
        return False
    terms = (result.coef * original_problem.design.column_max_abs).ravel("K")
    return compute_inner_product(terms, terms, 1) > MAX_LOGIT_TERM_NORM**2


def _refit_without_outliers(
    prepared_problem: PreparedProblem, settings: SolverSettings, first_result: FitResult
) -> FitResult:
    """Refit with columns decorrelated on the rows that have curvature; return the better fit.

    Outliers can mask near collinearity. At `first_result` their curvature is negligible, which
    identifies them.
    """
    W = prepared_problem.to_solver(first_result.rows)
    curvatures = np.concatenate(
        [
            block.compute_row_outputs("curvature", W).sum(axis=1)
            for _, block in prepared_problem.problem.iter_row_blocks()
        ]
    )
    rows = np.flatnonzero(curvatures > MIN_RELATIVE_CURVATURE * curvatures.max())
    if not 0 < len(rows) < len(curvatures):
        return first_result
    decorrelated_problem = PreparedProblem(
        prepared_problem.original, coordinates=partial(make_conditioning_transform, rows=rows)
    )
    if not decorrelated_problem.coordinates.is_decorrelated:
        return first_result
    refit_result = _fit_prepared_problem(decorrelated_problem, settings, first_result.rows)
    # A small decrease without convergence may only fit the rounding errors in the columns.
    is_better = (
        refit_result.status == "converged"
        or refit_result.objective < MAX_REFIT_OBJECTIVE_RATIO * first_result.objective
    )
    return refit_result if is_better else first_result


def _choose_descent_start(
    prepared_problem: PreparedProblem, initial_model: FloatArray | None
) -> FloatArray:
    """Return `initial_model` as a W if it improves on the null model, else the null model."""
    if initial_model is None:
        return prepared_problem.null_coef
    W = prepared_problem.to_solver(initial_model)
    return (
        W
        if prepared_problem.problem.evaluate(W).value < prepared_problem.null_objective
        else prepared_problem.null_coef
    )


def _minimize_objective(
    prepared_problem: PreparedProblem, settings: SolverSettings, initial_model: FloatArray | None
) -> SolverResult:
    if (
        prepared_problem.separation is not None
        and prepared_problem.separation.is_too_large
        and prepared_problem.problem.penalty.is_smooth
    ):
        return fit_with_weak_ridge(prepared_problem, settings)
    return _run_fitter(prepared_problem, settings, initial_model)


def _run_fitter(
    prepared_problem: PreparedProblem, settings: SolverSettings, initial_model: FloatArray | None
) -> SolverResult:
    fitter = make_fitter(
        prepared_problem.problem,
        prepared_problem.null_coef,
        prepared_problem.null_objective,
        settings,
    )
    return fitter.fit(None if initial_model is None else prepared_problem.to_solver(initial_model))


def _refine_separation(
    prepared_problem: PreparedProblem, solver_result: SolverResult
) -> SeparationResult | None:
    """Return the separation, refined with `solver_result` if a size limit left it undecided."""
    separation = prepared_problem.separation
    if separation is None or separation.is_full_rank:
        return separation
    if separation.space is None and solver_result.status == "converged":
        # Convergence suggests that an optimum exists, which justifies the expensive rank test.
        separation = detect_separation(
            prepared_problem.problem.take_columns(prepared_problem.unpenalized_features),
            ignore_work_limit=True,
        )
    if separation.kind != "undecided":
        return separation
    direction = solver_result.point.W[np.append(prepared_problem.unpenalized_features, -1)]
    return (
        verify_separating_direction(
            prepared_problem.problem.take_columns(prepared_problem.unpenalized_features), direction
        )
        or separation
    )
