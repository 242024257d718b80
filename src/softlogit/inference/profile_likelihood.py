"""Refits under linear constraints, for likelihood-ratio tests and profile-likelihood intervals.

For Firth's estimate the likelihood is the penalized one, with the penalty of the full model.
"""

import math
from collections.abc import Callable
from functools import cache, partial

import numpy as np
from scipy.optimize import brentq

from softlogit.array_types import FloatArray, SolveFunction
from softlogit.designs.dense import DenseDesign
from softlogit.designs.targets import Targets
from softlogit.inference.fit_state import Estimate
from softlogit.kernels.linalg.vector_ops import compute_inner_product
from softlogit.objective.class_bases import flatten_coefficients, unflatten_coefficients
from softlogit.objective.evaluation import Point
from softlogit.objective.jeffreys import FirthObjective
from softlogit.objective.penalties import make_zero_penalty
from softlogit.objective.problem import Problem
from softlogit.preconditioners.full_hessian import FullHessian
from softlogit.solvers.driver import run_solver
from softlogit.solvers.lbfgs import RebuildOnLargeDecrease, iterate_lbfgs

# A refit terminates when a step increases the log-likelihood by less than this tolerance.
REFIT_TOLERANCE = 1e-11
# A refit that stalls is accepted if its Newton decrement is below this.
MAX_NEWTON_DECREMENT = 1e-6
# The preconditioner is rebuilt after each step that decreases the loss by more than this.
REBUILD_DECREASE = 0.1
MAX_REFIT_STEPS = 500
MAX_BRACKET_DOUBLINGS = 40
# The search for a bound starts at the Wald bound, with the initial step capped at this logit
# change.
MAX_INITIAL_STEP_LOGITS = 5.0
# Below this number of rows per coefficient, Firth's objective can have several local minima, so a
# refit tries every starting point.
MIN_ROWS_PER_COEFFICIENT = 10


class ProfileLikelihood:
    """The likelihood of `estimate` under linear constraints. A refit that fails gives NaN."""

    def __init__(self, estimate: Estimate, is_firth: bool, n_threads: int) -> None:
        rows, X = estimate.rows, estimate.X
        assert rows.outcomes is not None
        rank, n_classes = estimate.W.shape
        has_labels = rows.outcomes.ndim == 1
        targets = Targets(
            n_classes,
            labels=rows.outcomes if has_labels else None,
            probabilities=None if has_labels else rows.outcomes,
            weights=rows.weights,
            offset=rows.offset if isinstance(rows.offset, np.ndarray) else None,
        )
        design = DenseDesign(X, n_threads)
        self.problem = Problem(design, targets, n_classes, make_zero_penalty(rank), False)
        self.estimate = estimate
        self.is_firth = is_firth
        self.optimum = flatten_coefficients(estimate.W)
        self.min_objective = -estimate.loglik
        # A step of this length changes a typical row's logit by about 1.
        self.logit_step = math.sqrt(X.size / np.einsum("ij,ij", X, X))
        if is_firth:
            self.log_gram = float(np.linalg.slogdet(X.T * rows.weights @ X)[1])
            self.min_objective = (
                self._make_objective().evaluate(self._to_matrix(self.optimum)).value
            )

    def compute_ratio(self, hypothesis: FloatArray) -> float:
        """Return the likelihood-ratio statistic of `hypothesis`, which has orthonormal rows."""
        if not len(hypothesis):
            return 0.0
        return self._refit_constrained(hypothesis, np.zeros(len(hypothesis)), self.optimum)[0]

    def compute_interval(
        self, contrast: FloatArray, status: str, quantile: float
    ) -> tuple[float, float]:
        """Return the profile-likelihood interval of `contrast`.

        The interval contains the values whose likelihood-ratio statistic is below `quantile`
        squared, where `quantile` is a standard normal quantile.
        """
        if status == "undetermined" and self.estimate.rows.cells is not None:
            return -math.inf, math.inf
        if status not in ("finite", "+inf", "-inf"):
            return math.nan, math.nan
        norm = float(np.linalg.norm(contrast))
        row = contrast / norm
        find_bound = partial(self._find_bound, row, quantile)
        if status == "finite":
            center = float(row @ self.optimum)
            error = math.sqrt(row @ self.estimate.covariance @ row)
            step = min(quantile * error, MAX_INITIAL_STEP_LOGITS * self.logit_step)
            lower, upper = find_bound(center, -step, True), find_bound(center, step, True)
        elif status == "+inf":
            lower, upper = find_bound(0.0, -self.logit_step, False), math.inf
        else:
            lower, upper = -math.inf, find_bound(0.0, self.logit_step, False)
        return norm * lower, norm * upper

    def _find_bound(
        self, row: FloatArray, quantile: float, start: float, step: float, starts_at_optimum: bool
    ) -> float:
        """Return one bound of the interval of `row`. `step` points out of the interval."""
        solutions = {float(row @ self.optimum): self.optimum}

        @cache
        def compute_excess(value: float) -> float:
            """Return sqrt(ratio) - quantile, which is nearly linear in `value`."""
            if starts_at_optimum and value == start:
                return -quantile
            nearest_solution = solutions[min(solutions, key=lambda other: abs(other - value))]
            ratio, solutions[value] = self._refit_constrained(
                row[None], np.array([value]), nearest_solution
            )
            return math.sqrt(ratio) - quantile

        return _find_root(compute_excess, start, step)

    def _refit_constrained(
        self, constraints: FloatArray, values: FloatArray, initial_coefficients: FloatArray
    ) -> tuple[float, FloatArray]:
        """Minimize the objective over coefficients z subject to `constraints` @ z = `values`.

        Return the likelihood-ratio statistic and the minimizer z.
        """
        starts = [
            self._to_matrix(z) for z in self._list_starts(constraints, values, initial_coefficients)
        ]
        has_few_rows = len(self.estimate.X) < MIN_ROWS_PER_COEFFICIENT * len(initial_coefficients)
        if not (self.is_firth and has_few_rows):
            objective = self._make_objective()
            starts = [min(starts, key=lambda W: objective.evaluate(W).value)]
        results = [self._minimize_constrained(constraints, W) for W in starts]
        minima = [point for point in results if point is not None]
        if not minima:
            return math.nan, initial_coefficients
        best_point = min(minima, key=lambda point: point.value)
        return max(2 * (best_point.value - self.min_objective), 0.0), flatten_coefficients(
            best_point.W[:-1]
        )

    def _minimize_constrained(self, constraints: FloatArray, W: FloatArray) -> Point | None:
        """Minimize the objective from `W` with `constraints` @ W fixed. Return None on failure."""
        objective = self._make_objective()
        start = objective.evaluate(W)
        if not start.value < math.inf:
            return None
        if len(constraints) == len(self.optimum):
            return start

        def build_preconditioner(W: FloatArray) -> SolveFunction:
            if isinstance(objective, FirthObjective):
                return self._constrain_solver(
                    constraints, objective.build_scoring_preconditioner(W)
                )
            hessian = FullHessian(objective, W, ridge=self._compute_damping(W, constraints))
            return self._constrain_solver(constraints, hessian)

        # Under separation the curvature decreases at every step, so always rebuild the
        # preconditioner.
        threshold = REBUILD_DECREASE if self.estimate.rows.cells is None else 0.0
        rebuild_policy = RebuildOnLargeDecrease(build_preconditioner, threshold)
        point, termination_reason = run_solver(
            start,
            partial(iterate_lbfgs, objective, rebuild_policy),
            lambda step: step.decrease < REFIT_TOLERANCE,
            MAX_REFIT_STEPS,
        )
        if termination_reason != "done":
            newton_step = build_preconditioner(point.W)(point.gradient.copy())
            decrement = compute_inner_product(newton_step, point.gradient, 1)
            if not decrement < MAX_NEWTON_DECREMENT + 1e-14 * point.value:
                return None
        return point

    def _compute_damping(self, W: FloatArray, constraints: FloatArray) -> FloatArray | None:
        """Return a ridge penalty that bounds the step by the norm of `W`, or None if not separated.

        Under separation the Hessian can vanish, so an undamped step is unbounded.
        """
        if self.estimate.rows.cells is None:
            return None
        gradient = flatten_coefficients(self.problem.evaluate(W).gradient[:-1])
        projected_gradient = gradient - constraints @ gradient @ constraints
        max_step = max(MAX_INITIAL_STEP_LOGITS, np.linalg.norm(W) / self.logit_step)
        return np.full(len(W), np.linalg.norm(projected_gradient) / self.logit_step / max_step)

    def _list_starts(
        self, constraints: FloatArray, values: FloatArray, initial_coefficients: FloatArray
    ) -> list[FloatArray]:
        """Return two feasible starting points for a constrained refit.

        The first has minimum norm, and the second is nearest to `initial_coefficients`.
        """
        violations = values - constraints @ initial_coefficients
        if self.estimate.drift is not None:
            return [values @ constraints, initial_coefficients + violations @ constraints]
        covariances = constraints @ self.estimate.covariance
        multipliers = np.linalg.lstsq(covariances @ constraints.T, violations)[0]
        nearest_feasible_point = initial_coefficients + multipliers @ covariances
        return [
            values @ constraints,
            nearest_feasible_point + (values - constraints @ nearest_feasible_point) @ constraints,
        ]

    def _constrain_solver(self, constraints: FloatArray, solve: SolveFunction) -> SolveFunction:
        """Return a version of `solve` whose steps satisfy `constraints` @ step = 0.

        The returned function applies C - C A' inv(A C A') A C, where A is `constraints` and C is
        the inverse that `solve` applies.
        """

        def solve_flattened(z: FloatArray) -> FloatArray:
            return flatten_coefficients(solve(self._to_matrix(z))[:-1])

        solved_constraints = np.array([solve_flattened(row) for row in constraints])
        schur_complement = constraints @ solved_constraints.T
        correction = np.linalg.lstsq(schur_complement, solved_constraints, 1e-15)[0]

        def solve_constrained(gradient: FloatArray) -> FloatArray:
            # Projecting before and after keeps roundoff from violating the constraints.
            z = flatten_coefficients(gradient[:-1])
            step = solve_flattened(z - constraints @ z @ constraints)
            step -= constraints @ step @ correction
            step = step - constraints @ step @ constraints
            gradient[:-1] = unflatten_coefficients(step, self.problem.n_outputs)
            return gradient

        return solve_constrained

    def _make_objective(self) -> Problem | FirthObjective:
        """Return the objective function for one refit.

        A `FirthObjective` is created on each call, because it limits steps relative to the last
        point that it evaluated.
        """
        return FirthObjective(self.problem, self.log_gram) if self.is_firth else self.problem

    def _to_matrix(self, flat_coefficients: FloatArray) -> FloatArray:
        W = np.zeros(self.problem.shape)
        W[:-1] = unflatten_coefficients(flat_coefficients, self.problem.n_outputs)
        return W


def _find_root(function: Callable[[float], float], start: float, step: float) -> float:
    """Return the root of a `function` that increases in the direction of `step`, or NaN."""
    tolerance = 1e-8 * abs(step)
    starts_negative = function(start) < 0
    if not starts_negative:
        step = -step
    for _ in range(MAX_BRACKET_DOUBLINGS):
        if math.isnan(function(start) + function(start + step)):
            break
        if (function(start + step) < 0) != starts_negative:
            try:
                return float(brentq(function, start, start + step, xtol=tolerance))
            except ValueError:  # A refit inside the bracket returned NaN.
                break
        start += step
        step *= 2
    return math.nan
