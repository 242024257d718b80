"""Single fits and paths with a ridge penalty or none, on X or on a basis of its rows."""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np

from softlogit.array_types import FloatArray
from softlogit.fitting.options import SolverResult, SolverSettings
from softlogit.fitting.smooth.minimize import minimize_smooth
from softlogit.fitting.smooth.policy import get_policy
from softlogit.fitting.smooth.row_basis import RowBasis
from softlogit.fitting.smooth.state import SolverState
from softlogit.objective.problem import Problem

# The maximum cost, in iterations on X, of a row basis that is built immediately. A more expensive
# basis is deferred until the iterations on X have cost half as much as the basis.
MAX_BASIS_COST_ITERATIONS = 25
# A path extrapolates to a C of up to this multiple of the last C, which is just over a decade.
MAX_EXTRAPOLATION_C_RATIO = 11
# In log(C), it extrapolates by at most this multiple of the distance between the last two fits.
MAX_EXTRAPOLATION_STEP_RATIO = 2


def make_ridge_Cs(count: int) -> FloatArray:
    return np.logspace(-4, 4, count)


class RidgeFitter:
    """The fitter for a smooth `problem`, which expects about `n_fits` fits.

    `null_coef` is the intercept-only model, and `null_objective` is its objective F0.
    """

    def __init__(
        self,
        problem: Problem,
        null_coef: FloatArray,
        null_objective: float | None,
        settings: SolverSettings,
        n_fits: int,
    ) -> None:
        self.problem = problem
        self.null_coef = null_coef
        self.null_objective = null_objective
        self.settings = settings
        self.n_fits = n_fits
        self.policy = get_policy()
        self.recent_fits: list[tuple[float, FloatArray]] = []
        """C and the coefficients of the last two fits of a path, in `path_basis` if it exists."""
        self.basis_cost_iterations = math.inf
        if (
            self.policy.use_row_basis
            and settings.solver == "auto"
            and not problem.find_unpenalized_features().size
        ):
            costs = problem.costs
            self.basis_cost_iterations = costs.estimate_row_basis_cycles() / costs.iteration_cycles

    def fit(self, initial_model: FloatArray | None = None) -> SolverResult:
        """Minimize the problem, from `initial_model` if that has a lower F than the null model."""
        problem, null_objective, settings = self.problem, self.null_objective, self.settings
        W = self.null_coef
        max_initial_value = null_objective or math.inf
        if initial_model is not None and problem.evaluate(initial_model).value < max_initial_value:
            W = initial_model

        deferral_iterations = self.basis_cost_iterations / 2
        is_deferred = self.basis_cost_iterations > MAX_BASIS_COST_ITERATIONS
        if deferral_iterations >= settings.max_iter or (
            is_deferred and not self.policy.use_deferred_row_basis
        ):
            return minimize_smooth(problem, W, null_objective, settings)
        if not is_deferred:
            return self._fit_on_row_basis(W, settings)

        initial_settings = replace(settings, max_iter=int(deferral_iterations))
        result = minimize_smooth(problem, W, null_objective, initial_settings)
        if result.status == "converged":
            return result
        remaining_settings = settings.with_remaining_iterations(result)
        return result.concatenate(self._fit_on_row_basis(result.point.W, remaining_settings))

    def _fit_on_row_basis(self, W: FloatArray, settings: SolverSettings) -> SolverResult:
        basis = RowBasis(self.problem)
        return basis.minimize(self.problem, basis.project(W), self.null_objective, settings)[0]

    def make_default_Cs(self, count: int, eps: float) -> FloatArray:
        """Return scikit-learn's default grid of `count` values. Only a lasso uses `eps`."""
        return make_ridge_Cs(count)

    @cached_property
    def path_basis(self) -> RowBasis | None:
        """The row basis that all fits of a path share, or None if it is too expensive."""
        if self.basis_cost_iterations <= MAX_BASIS_COST_ITERATIONS * self.n_fits:
            return RowBasis(self.problem)
        return None

    @cached_property
    def path_state(self) -> SolverState:
        return SolverState()

    def resume_from(self, fits: list[tuple[float, FloatArray]]) -> None:
        """Continue the path from `fits`, which are one or two pairs of C and W."""
        basis = self.path_basis
        self.recent_fits = [(C, W if basis is None else basis.project(W)) for C, W in fits]

    def fit_next(self, C: float) -> SolverResult:
        """Fit the next point of the path, at `C`."""
        if not self.recent_fits:
            self.resume_from([(0.0, self.null_coef)])
        problem = self.problem.with_penalty_divided(C)
        arguments = self._extrapolate_coef(C), self.null_objective, self.settings, self.path_state
        if self.path_basis is None:
            result = minimize_smooth(problem, *arguments)
            W = result.point.W
        else:
            result, W = self.path_basis.minimize(problem, *arguments)
        self.recent_fits = [self.recent_fits[-1], (C, W)]
        return result

    def _extrapolate_coef(self, C: float) -> FloatArray:
        """Return the initial W at `C`, by linear extrapolation of the last two fits in log(C)."""
        earlier_C, earlier_W = self.recent_fits[0]
        last_C, last_W = self.recent_fits[-1]
        is_in_range = 0 < earlier_C < last_C and last_C > C / MAX_EXTRAPOLATION_C_RATIO
        if not (is_in_range and self.policy.use_path_extrapolation):
            return last_W
        step_ratio = math.log(C / last_C) / math.log(last_C / earlier_C)
        return last_W + (last_W - earlier_W) * min(step_ratio, MAX_EXTRAPOLATION_STEP_RATIO)
