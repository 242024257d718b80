"""Conversion of the user's problem to the solver's, and of the solver's result back.

A `model` has shape (n_classes, n_features + 1), in the user's units, with the intercept last. `W`
is in the solver's coordinates, with shape (n_features + 1, n_outputs).
"""

import math
from collections.abc import Callable
from functools import cached_property, partial
from operator import mul
from typing import Any

import numpy as np

from softlogit.analysis.existence.detection import SeparationResult, detect_separation
from softlogit.array_types import FloatArray, IndexArray
from softlogit.fitting.lasso.lasso_fitter import fit_restricted_model
from softlogit.fitting.options import SolverResult, Status
from softlogit.fitting.preprocessing.bounded_existence import (
    detect_bounded_separation,
    find_divergent_features,
)
from softlogit.fitting.preprocessing.class_mapping import (
    drop_zero_weights,
    restore_zero_weight_classes,
    to_class_rows,
    to_stored_rows,
)
from softlogit.fitting.preprocessing.decorrelation import make_conditioning_transform
from softlogit.fitting.preprocessing.existence_builder import build_existence
from softlogit.fitting.preprocessing.minimum_norm import compute_minimum_norm_solution
from softlogit.fitting.preprocessing.result_builder import build_fit_result
from softlogit.fitting.preprocessing.scaling import CoordinateTransform
from softlogit.fitting.result import FitResult
from softlogit.kernels.linalg.vector_ops import center_rows
from softlogit.kernels.loss.duality_gap import compute_gap_denominator
from softlogit.kernels.runtime.resources import MEMORY_CHECK_THRESHOLD_BYTES, require_memory
from softlogit.objective.problem import Problem
from softlogit.solvers.driver import run_solver
from softlogit.solvers.newton import iterate_newton

# The minimum number of arrays of the size of W that a large fit holds, besides the intercept's
# Hessian.
MIN_COEF_COPIES = 13


def check_fit_memory(problem: Problem, n_copies: int) -> None:
    """Raise if `n_copies` of W and the intercept's Hessian exceed the available memory."""
    n_terms, n_outputs = problem.shape
    n_bytes = 8 * (n_copies * n_terms * n_outputs + 2 * n_outputs**2)
    if n_bytes <= MEMORY_CHECK_THRESHOLD_BYTES:
        return
    require_memory(
        n_bytes,
        f"A fit to {n_terms - 1:,} features and {problem.targets.n_classes:,} classes",
        "Check that y contains class labels, use fewer features",
    )


class PreparedProblem:
    """A preprocessed problem, and the transform of its solutions back to `original`.

    `problem` is centered and scaled, and has no zero-weight row or class. `null_coef` is its
    intercept-only optimum, and `null_objective` is the objective F0 there. If bounds exclude 0,
    the coefficients of `null_coef` are the feasible values nearest to 0, and `null_objective`
    omits their penalty, which depends on C.
    """

    def __init__(
        self,
        original_problem: Problem,
        keep_rows: bool = False,
        coordinates: Callable[[Problem], CoordinateTransform] = make_conditioning_transform,
    ) -> None:
        check_fit_memory(original_problem, MIN_COEF_COPIES)
        self.original = original_problem
        self.weighted_problem, self.active_classes = drop_zero_weights(original_problem, keep_rows)
        self.coordinates = coordinates(self.weighted_problem)
        self.problem = self.coordinates.problem
        self.null_coef, self.null_objective = fit_null_model(self.problem)
        self.unpenalized_features = self.problem.find_unpenalized_features()
        self.bounds = self.problem.penalty.bounds
        if self.bounds is not None:
            self.null_coef = self.bounds.clip(self.null_coef)
            if np.count_nonzero(self.null_coef[:-1]):
                self.null_coef, self.null_objective = fit_restricted_model(
                    self.problem, np.zeros(0, np.intp), self.null_coef
                )

    @cached_property
    def separation_features(self) -> IndexArray:
        """The features whose coefficients can diverge."""
        return find_divergent_features(self.problem)

    @cached_property
    def separation(self) -> SeparationResult | None:
        """The separation test of `separation_features`, or None if there are none."""
        if not self.separation_features.size:
            return None
        if self.bounds is not None:
            return detect_bounded_separation(self.problem, self.separation_features)
        return detect_separation(self.problem.take_columns(self.separation_features))

    def set_bounded_separation(self, solver_result: SolverResult) -> None:
        """Set `separation` from the features that have no active bound in `solver_result`.

        If they do not separate the classes, a converged fit proves that the optimum exists.
        """
        W = solver_result.point.W
        self.separation_features = find_divergent_features(self.problem, W)
        self.separation = None
        if self.separation_features.size:
            separation = detect_bounded_separation(self.problem, self.separation_features, W)
            if separation.kind != "none" or solver_result.status == "converged":
                self.separation = separation

    def is_separated(self) -> bool:
        return self.separation is not None and self.separation.cells is not None

    def to_solver(self, model: FloatArray) -> FloatArray:
        """Return the W that corresponds to `model`."""
        model = model[self.active_classes]
        model[:, -1] *= self.problem.intercept
        W = np.ascontiguousarray(self.coordinates.to_solver(to_stored_rows(model).T))
        if self.bounds is not None:
            return self.bounds.clip(W)
        return center_rows(W) if self.problem.penalty.sums_to_zero else W

    def to_user(self, W: FloatArray) -> FloatArray:
        """Return the model that corresponds to `W`."""
        model = to_class_rows(self.coordinates.to_user(W).T)
        if not self.problem.penalty.is_smooth and W.shape[1] > 1:
            # The lasso solver fixes one class of each unpenalized term at 0, so center those terms.
            terms = np.append(self.unpenalized_features, -1)
            means = model[:, terms].mean(axis=0)
            if (bounds := self.weighted_problem.penalty.bounds) is None or len(model) == 2:
                model[:, terms] -= means
            else:
                model.T[terms] = bounds.take(terms).shift_to_feasible(
                    model.T[terms], -means[:, None]
                )
        original = self.original
        return restore_zero_weight_classes(
            model, self.active_classes, original.targets.n_classes, original.penalty.bounds
        )

    def write_model(
        self, solver_result: SolverResult, model: FloatArray, tol: float, C: float = 1.0
    ) -> tuple[Status, float, float]:
        """Write `solver_result` into the zeroed `model`; return its status, objective and gap.

        The returned values describe `model` after rounding: an intercept that cancels large
        centers, or the coefficients of nearly collinear columns, may need more digits than float64
        has. On a path, the penalty is divided by `C`.
        """
        W = solver_result.point.W
        value = solver_result.point.value
        status = solver_result.status
        gap = solver_result.gap
        self._write_coefficients(solver_result, model)
        if self.coordinates.has_cancellation(W):
            if self.coordinates.is_decorrelated and self.problem.intercept:
                # The intercept absorbs the effect of the slopes' rounding errors on a typical row.
                model[self.active_classes, -1] += to_class_rows(W[-1]) - to_class_rows(
                    self.to_solver(model)[-1]
                )
            problem = self._get_problem_for(W).with_penalty_divided(C)
            rounded_W = self.to_solver(model)
            if rounded_W.shape != W.shape:
                rounded_W = to_class_rows(rounded_W.T).T.copy()
            objective_change = problem.evaluate(rounded_W).value - problem.evaluate(W).value
            null_objective = self.null_objective
            if self.bounds is not None:
                null_objective += self.problem.penalty.evaluate(self.null_coef) / C
            gap += max(objective_change, 0) / compute_gap_denominator(value, null_objective)
            value += objective_change
        if status == "converged" and self.coordinates.collinear_columns.size:
            status = "collinear"
        elif status == "converged" and not gap <= tol:
            status = "stalled"
        return status, value * self.coordinates.objective_scale, gap

    def build_result(
        self, solver_result: SolverResult, tol: float, **extra_fields: Any
    ) -> FitResult:
        """Return `solver_result` as a `FitResult` in the user's units, with `extra_fields`."""
        shape = self.original.shape[0], self.original.targets.n_classes
        model = np.zeros(shape).T
        existence = None
        objective_scale = self.coordinates.objective_scale
        status, objective, gap = self.write_model(solver_result, model, tol)
        if self.separation is not None:
            existence = build_existence(
                self.separation,
                self.original,
                self.coordinates,
                self.separation_features,
                self.active_classes,
            )
            if existence.kind != "none":
                status = "unverified" if existence.exists is None else "separated"
        return build_fit_result(
            self.original,
            model,
            np.array(
                [*(value * objective_scale for value in solver_result.objectives[:-1]), objective]
            ),
            np.array([norm * objective_scale for norm in solver_result.gradient_norms]),
            status=status,
            gap=gap,
            solver=solver_result.solver,
            n_passes=self.problem.pass_counter.n_passes,
            existence=existence,
            collinear=self.coordinates.collinear_columns if status == "collinear" else None,
            **extra_fields,
        )

    def _get_problem_for(self, W: FloatArray) -> Problem:
        """Return `problem` with as many outputs as `W` has columns."""
        return self.problem if W.shape[1] == 1 else self.problem.with_all_classes()

    def _write_coefficients(self, solver_result: SolverResult, model: FloatArray) -> None:
        W = solver_result.point.W
        working_set = solver_result.working_set
        coordinates = self.coordinates
        if working_set is None or len(self.active_classes) < len(model):
            model[...] = self.to_user(self._to_minimum_norm(W))
            return
        # Writing only the working set avoids a pass over all coefficients at each C of a path.
        working_coef, intercept = W.take(working_set, axis=0), W[-1]
        if not coordinates.is_identity:
            working_coef *= coordinates.scale[working_set, None]
            intercept = intercept - coordinates.center[working_set] @ working_coef
        model[:, working_set] = to_class_rows(working_coef.T)
        if len(intercept) > 1:
            intercept = intercept - intercept.sum() / len(intercept)
        model[:, -1] = to_class_rows(intercept)

    def _to_minimum_norm(self, W: FloatArray) -> FloatArray:
        """Return `W` with the minimum norm on collinear unpenalized features, unless bounded."""
        separation = self.separation
        if separation is None or separation.space is None or self.bounds is not None:
            return W
        space = separation.space
        if separation.cells is not None and space.rank == len(space.rows):
            return W  # If the rows are independent and separated, every coefficient is arbitrary.
        loss_tolerance = 1e-13 * self.null_objective
        return compute_minimum_norm_solution(
            self._get_problem_for(W),
            W,
            loss_tolerance,
            self.unpenalized_features,
            space,
            self.coordinates,
        )


def fit_null_model(problem: Problem) -> tuple[FloatArray, float]:
    """Return the intercept-only optimum W of `problem`, and its objective F0."""
    W = np.zeros(problem.shape)
    targets = problem.targets
    class_totals = targets.compute_class_totals().tolist()
    total_weight = sum(class_totals)
    proportions = [
        class_total / total_weight if problem.intercept else 1 / len(class_totals)
        for class_total in class_totals
    ]
    log_proportions = [math.log(proportion or math.ulp(0)) for proportion in proportions]
    if problem.intercept:
        mean = sum(log_proportions) / len(log_proportions)
        W[-1] = (
            [log - mean for log in log_proportions]
            if problem.n_outputs > 1
            else log_proportions[1] - log_proportions[0]
        )
    if targets.offset is None:
        return W, -sum(map(mul, class_totals, log_proportions, strict=False))
    if not problem.intercept:
        return W, problem.compute_loss(W)
    intercept_problem = problem.take_columns(np.zeros(0, np.intp))
    optimum, _ = run_solver(
        intercept_problem.evaluate(W[-2:]),
        partial(iterate_newton, intercept_problem),
        lambda step: step.decrease < 1e-18 * step.point.value,
        max_steps=1000,
    )
    W[-1] = optimum.W[-1]
    return W, optimum.value
