"""Selection of the fitter for each kind of penalty, behind one protocol."""

from typing import Protocol

from softlogit.array_types import FloatArray
from softlogit.fitting.lasso.lasso_fitter import LassoFitter
from softlogit.fitting.options import SolverResult, SolverSettings
from softlogit.fitting.smooth.ridge_fitter import RidgeFitter
from softlogit.objective.problem import Problem


class Fitter(Protocol):
    """A minimizer of one problem, either at its own penalty or along a path of penalty / C."""

    def fit(self, initial_model: FloatArray | None = None) -> SolverResult:
        """Minimize from `initial_model` if its objective is below that of the default start."""

    def make_default_Cs(self, count: int, eps: float) -> FloatArray:
        """Return `count` default Cs, whose range `eps` sets. Call this before any fit."""

    def fit_next(self, C: float) -> SolverResult:
        """Fit the next point of a path. Successive values of `C` must increase."""

    def resume_from(self, fits: list[tuple[float, FloatArray]]) -> None:
        """Resume a path from `fits`, a list of pairs (C, W).

        The first C is below the next Cs to fit, and the optional second C is above them.
        """


def make_fitter(
    problem: Problem,
    start: FloatArray,
    null_objective: float | None,
    settings: SolverSettings,
    n_fits: int = 1,
) -> Fitter:
    """Return the fitter for `problem.penalty`.

    `start` is a W whose feature coefficients are 0, or as near to 0 as their bounds allow.
    `null_objective` is the loss of the null model, and `n_fits` is the expected number of fits.
    """
    if problem.penalty.is_smooth:
        return RidgeFitter(problem, start, null_objective, settings, n_fits)
    return LassoFitter(problem, start, null_objective, settings)
