"""Fits at a sequence of values of C, each warm-started from the previous ones."""

import math
import mmap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, ClassVar, NamedTuple

import numpy as np

from softlogit.array_types import Array, FloatArray, IndexArray
from softlogit.fitting.compact_array import CompactAttribute
from softlogit.fitting.dispatch import make_fitter
from softlogit.fitting.fit import fit_model
from softlogit.fitting.lasso.lasso_fitter import LassoFitter
from softlogit.fitting.options import SolverSettings, Status
from softlogit.fitting.preprocessing.prepared_problem import PreparedProblem
from softlogit.fitting.progress_bar import open_progress_bar
from softlogit.kernels.runtime.resources import require_memory
from softlogit.objective.problem import Problem

# Within this range of C, the coordinates chosen for C = 1 are reused.
MIN_C = 1e-30
MAX_C = 1e30
# `to_estimator` accepts a C within this relative distance of a fitted one.
C_MATCH_TOLERANCE = 1e-9
# The minimum feature count at which a lasso's models are allocated with mmap. Most of their pages
# are then never written, and so use no memory.
MIN_FEATURES_FOR_MMAP = 2**13


@dataclass(frozen=True, eq=False)
class RegularizationPath:
    """The optimum at each C, in the order that the Cs were given.

    Attributes
    ----------
    Cs : ndarray of shape (n_Cs,)
        The values of C.
    rows : ndarray of shape (n_Cs, n_classes, n_features + 1)
        `coefs`, with `intercepts` last.
    coefs : ndarray of shape (n_Cs, n_classes, n_features)
        A row for every class, for two classes too.
    intercepts : ndarray of shape (n_Cs, n_classes)
        The intercepts at each C.
    classes : ndarray of shape (n_classes,)
        The class of each row of coefficients.
    fit_intercept : bool
        Whether the intercept was fitted.
    statuses, objectives, gaps, n_iter : ndarray of shape (n_Cs,)
        As in `FitResult`.
    feature_names : ndarray of shape (n_features,), or None
        The name of each column of `coefs`, if X has names.
    """

    Cs: FloatArray
    rows: FloatArray
    classes: Array
    fit_intercept: bool
    statuses: Array
    objectives: FloatArray
    gaps: FloatArray
    n_iter: IndexArray
    feature_names: Array | None = None
    # What `to_estimator` needs besides the fields above. Paths of formats up to 5 lack it.
    _estimator_state: dict[str, Any] | None = None
    # The estimators are in a higher layer, so `estimators/__init__.py` sets this function.
    _build_estimator: ClassVar[Callable[[RegularizationPath, int], Any]]

    @property
    def coefs(self) -> FloatArray:
        return self.rows[:, :, :-1]

    @property
    def intercepts(self) -> FloatArray:
        return self.rows[:, :, -1]

    def to_estimator(self, C: float) -> Any:
        """Return the fitted model at `C`, without refitting.

        Parameters
        ----------
        C : float
            One of `Cs`.

        Returns
        -------
        LogisticRegression
            It has the parameters of the path and its own copy of the coefficients, and takes the
            same X. Its `result_` has the status, objective and gap, but no history of iterations
            and no `existence`.
        """
        if not (isinstance(C, Real) and float(C) > 0):
            raise ValueError(f"C must be one of the path's Cs; got C={C!r}.")
        with np.errstate(invalid="ignore"):
            distances = np.where(self.Cs == C, 0.0, abs(np.log(self.Cs) - math.log(C)))
        index = int(distances.argmin())
        if distances[index] > C_MATCH_TOLERANCE:
            raise ValueError(
                f"C must be one of the path's Cs; got C={C!r}, and the nearest is Cs[{index}] = "
                f"{float(self.Cs[index])!r}. Pass that, or fit LogisticRegression(C={C!r})."
            )
        return self._build_estimator(index)

    def __repr__(self) -> str:
        return (
            f"RegularizationPath({len(self.Cs)} Cs from {self.Cs[0]:.3g} to {self.Cs[-1]:.3g}, "
            f"{np.count_nonzero(self.statuses == 'converged')} converged)"
        )


# The descriptor is set after the class body, where `dataclass` would treat it as a default.
RegularizationPath.rows = CompactAttribute("rows")  # type: ignore[assignment]


def allocate_models(shape: tuple[int, ...], are_sparse: bool = False) -> FloatArray:
    """Return zeros of `shape`, whose last two axes hold the coefficients of one model."""
    n_models = math.prod(shape[:-2])
    n_coefficients = math.prod(shape[-2:])
    require_memory(
        8 * n_models * n_coefficients,
        f"{n_models:,} models of {n_coefficients:,} coefficients",
        "Try fewer Cs",
    )
    if are_sparse and shape[-1] >= MIN_FEATURES_FOR_MMAP:
        # NumPy requests huge pages, so a few nonzero coefficients would commit all the memory.
        return np.ndarray(
            shape, float, mmap.mmap(-1, 8 * n_models * n_coefficients, access=mmap.ACCESS_COPY)
        )
    return np.zeros(shape)


class PathPoint(NamedTuple):
    """A value of C and its model, of shape (n_classes, n_features + 1) with the intercept last."""

    C: float
    model: FloatArray


class PathSolver:
    """A path solver for a problem with the penalty of C = 1. Each path resumes from the last."""

    def __init__(
        self, original: Problem, settings: SolverSettings, n_fits: int, keep_rows: bool = False
    ) -> None:
        """Prepare `original` for about `n_fits` fits. See `drop_zero_weights` for `keep_rows`."""
        self.original = original
        self.settings = settings.without_progress_bar()
        self.verbose = settings.verbose
        self.last_point: PathPoint | None = None
        with original.limit_blas_threads():
            prepared_problem = PreparedProblem(original, keep_rows)
            self.prepared = prepared_problem
            self.has_optimum = (
                prepared_problem.separation is None or prepared_problem.separation.kind == "none"
            )
            problem = prepared_problem.problem
            start = prepared_problem.null_coef
            if (
                prepared_problem.separation is not None
                and prepared_problem.separation.cells is not None
                and prepared_problem.bounds is None
            ):
                problem = problem.with_masked_logits(prepared_problem.separation.cells)
                start = np.zeros(problem.shape)
            self.fitter = make_fitter(
                problem, start, prepared_problem.null_objective, self.settings, n_fits
            )

    def fit_path(self, Cs: FloatArray, classes: Array) -> RegularizationPath:
        """Return the optimum at each of `Cs`, with a progress bar if the settings are verbose."""
        with open_progress_bar("path", self.verbose) as bar:
            if bar is None:
                return self.extend_path(Cs, classes)
            bar.add_expected_fits(len(Cs))
            return self.extend_path(Cs, classes, report_fit=lambda C: bar.record_fit(f"C={C:.3g}"))

    def extend_path(
        self,
        Cs: FloatArray,
        classes: Array,
        neighbors: Sequence[PathPoint] = (),
        report_fit: Callable[[float], None] | None = None,
    ) -> RegularizationPath:
        """Return the optimum at each of `Cs`, and call `report_fit(C)` after each fit.

        `neighbors` holds the nearest fitted points: one below `Cs`, and optionally one above.
        """
        order = np.argsort(Cs, kind="stable")
        shape = len(Cs), len(classes), self.original.shape[0]
        models = allocate_models(shape, are_sparse=self.original.penalty.has_lasso)
        with self.original.limit_blas_threads():
            if neighbors and (self.last_point is None or self.last_point.C != neighbors[0].C):
                self.last_point = neighbors[0]
                if self.has_optimum:
                    self.fitter.resume_from(
                        [(C, self.prepared.to_solver(model)) for C, model in neighbors]
                    )
            is_direct = self._can_write_directly(Cs)
            if is_direct and report_fit is None:
                columns = self._write_directly(Cs, order, models)
                return RegularizationPath(Cs, models, classes, self.original.intercept, *columns)
            summaries = []
            for index in order.tolist():
                C = float(Cs[index])
                if is_direct:
                    point = slice(index, index + 1)
                    columns = self._write_directly(Cs[point], np.zeros(1, np.intp), models[point])
                    summaries.append(tuple(column.item() for column in columns))
                else:
                    summaries.append(self._fit_point(C, models[index]))
                if report_fit is not None:
                    report_fit(C)
        ordered_columns = (
            np.array(column)[np.argsort(order)] for column in zip(*summaries, strict=True)
        )
        return RegularizationPath(Cs, models, classes, self.original.intercept, *ordered_columns)

    def _can_write_directly(self, Cs: FloatArray) -> bool:
        """Return whether W needs no transform, so that the compiled loop can write the models."""
        prepared_problem = self.prepared
        return bool(
            isinstance(self.fitter, LassoFitter)
            and prepared_problem.coordinates.is_identity
            and not prepared_problem.unpenalized_features.size
            and len(prepared_problem.active_classes) == self.original.targets.n_classes
            and MIN_C < Cs.min() <= Cs.max() < MAX_C
        )

    def _write_directly(
        self, Cs: FloatArray, order: IndexArray, models: FloatArray
    ) -> tuple[Array, FloatArray, FloatArray, IndexArray]:
        """Fit a lasso at `Cs` in the compiled loop, which writes the solutions to `models`.

        Return the statuses, objectives, gaps and iteration counts, in the order of `Cs`.
        """
        assert isinstance(self.fitter, LassoFitter)
        statuses, objectives, gaps, n_iter = self.fitter.fit_path(
            np.ascontiguousarray(Cs), order, models
        )
        self.last_point = PathPoint(float(Cs[order[-1]]), models[order[-1]])
        return statuses, objectives * self.prepared.coordinates.objective_scale, gaps, n_iter

    def _fit_point(self, C: float, model: FloatArray) -> tuple[Status, float, float, int]:
        """Fit at `C` into the zeroed `model`. Return the status, objective, gap and iterations."""
        initial_model = None if self.last_point is None else self.last_point.model
        self.last_point = PathPoint(C, model)
        if self.has_optimum and MIN_C < C < MAX_C:
            solver_result = self.fitter.fit_next(C)
            # Under a weaker ridge, the coordinates of C = 1 may be ill conditioned.
            is_uncertified = solver_result.status in ("stalled", "unverified")
            if not (is_uncertified and self.original.penalty.is_smooth):
                status, objective, gap = self.prepared.write_model(
                    solver_result, model, self.settings.tol, C
                )
                return status, objective, gap, solver_result.n_iter
        result = fit_model(self.original.with_penalty_divided(C), self.settings, initial_model)
        model[...] = result.rows
        return result.status, result.objective, result.gap, result.n_iter
