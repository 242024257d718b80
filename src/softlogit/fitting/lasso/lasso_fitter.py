"""The fitter for penalties with an L1 term or bounds, which runs the compiled solver."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import entr

from softlogit.array_types import Array, FloatArray, IndexArray
from softlogit.designs.dense import DenseDesign
from softlogit.designs.sparse import SparseDesign
from softlogit.fitting.lasso.continuation import Continuation
from softlogit.fitting.lasso.newton_gap_bound import compute_newton_gap_bound
from softlogit.fitting.lasso.sharded_matrix import ShardedWorkingSetMatrix
from softlogit.fitting.lasso.working_set import WorkingSet
from softlogit.fitting.options import APPROXIMATE_SETTINGS, SolverResult, SolverSettings, Status
from softlogit.fitting.progress import Progress
from softlogit.fitting.smooth.minimize import minimize_smooth
from softlogit.fitting.smooth.policy import get_policy
from softlogit.fitting.smooth.ridge_fitter import make_ridge_Cs
from softlogit.fitting.smooth.subsample_warm_start import should_warm_start
from softlogit.kernels.runtime.tracing import record_phase
from softlogit.kernels.working_set.base import WorkingSetMatrix
from softlogit.kernels.working_set.dense_hessian import DenseWorkingSetMatrix
from softlogit.kernels.working_set.sparse_sweeps import SparseWorkingSetMatrix
from softlogit.objective.coefficient_bounds import CoefficientBounds
from softlogit.objective.penalties import replace_bounds
from softlogit.objective.problem import Problem
from softlogit.records import replace_fields

# A single fit to a small problem is polished to this relative duality gap.
POLISHED_GAP = 1e-11


class LassoSolution(NamedTuple):
    """The coefficients `W` of a lasso solve, and their objective `value`.

    `gradient` is the minimum-norm subgradient on the working set.
    """

    W: FloatArray
    value: float
    gradient: FloatArray


def compute_target_entropy(problem: Problem) -> float:
    """Return the targets' weighted entropy, rounded down. It is a lower bound on the loss."""
    targets = problem.targets
    T = targets.to_smoothed_matrix()
    return (1 - 1e-13) * float(targets.get_row_weights(len(T)) @ entr(T).sum(axis=1))


def bound_offset_loss(problem: Problem) -> float:
    """Return a bound on the contribution of the offset to the loss."""
    if problem.targets.offset is None:
        return 0.0
    maxima = problem.sum_over_shards(lambda shard: [np.abs(np.asarray(shard.targets.offset)).max()])
    return float(2 * problem.targets.compute_class_totals().sum() * max(maxima))


def make_working_set_matrix(problem: Problem) -> WorkingSetMatrix:
    if not problem.in_memory:
        return ShardedWorkingSetMatrix(problem, make_working_set_matrix)
    design = problem.design
    common_arguments = (
        problem.targets,
        problem.n_outputs,
        problem.intercept,
        problem.penalty.is_grouped,
        design.n_threads,
    )
    if isinstance(design, SparseDesign):
        csc_view = design.get_csc_view(np.dtype(np.float64))
        return SparseWorkingSetMatrix(csc_view, design.n_rows, *common_arguments)
    assert isinstance(design, DenseDesign)
    return DenseWorkingSetMatrix(design.view, *common_arguments)


def make_working_set(problem: Problem, prefers_full_hessian: bool) -> WorkingSet:
    penalty = problem.penalty
    l1_weights = penalty.lasso
    l2_weights = penalty.ridge
    group_column_counts = np.ones(len(l2_weights), np.intp)
    group_starts = penalty.find_group_starts()
    if group_starts is not None:
        group_sizes = np.diff(group_starts, append=len(group_column_counts))
        group_column_counts[:] = 0
        group_column_counts[group_starts] = group_sizes
        # Weights differ within a group only at an empty level, whose rescaling increased them.
        l1_weights = np.minimum.reduceat(l1_weights, group_starts).repeat(group_sizes)
        l2_weights = np.minimum.reduceat(l2_weights, group_starts).repeat(group_sizes)
    if penalty.is_grouped and problem.n_outputs == 2:
        # A binary coefficient w is stored as (-w/2, w/2), whose norm is |w| / sqrt(2).
        l1_weights = l1_weights * math.sqrt(2)
    bounds = penalty.bounds
    return WorkingSet(
        make_working_set_matrix(problem),
        l1_weights,
        l2_weights,
        group_column_counts,
        max_entries=problem.costs.max_matrix_entries,
        prefers_full_hessian=prefers_full_hessian,
        bounds=bounds and (np.ascontiguousarray(bounds.lower), np.ascontiguousarray(bounds.upper)),
    )


def fit_unpenalized_features(
    problem: Problem, features: IndexArray, start: FloatArray
) -> FloatArray:
    """Return a copy of `start` in which the rows of `features` and the intercept are optimized."""
    rows = np.append(features, -1)
    subproblem = problem.take_columns(features, compact=True)
    W = start.copy()
    W[rows] = minimize_smooth(subproblem, start[rows], None, SolverSettings(tol=1e-14)).point.W
    return W


def fit_restricted_model(
    problem: Problem, features: IndexArray, start: FloatArray
) -> tuple[FloatArray, float]:
    """Optimize the intercept and `features` of a bounded `problem`, and return W and its loss.

    The other coefficients keep their values in `start`, which is feasible.
    """
    columns = np.union1d(features, np.flatnonzero(start[:-1].any(axis=1)))
    rows = np.append(columns, -1)
    subproblem = problem.take_columns(columns, compact=True)
    assert subproblem.penalty.bounds is not None
    is_fixed = np.append(~np.isin(columns, features), False)[:, None]
    bounds = CoefficientBounds(
        *(np.where(is_fixed, start[rows], bound) for bound in subproblem.penalty.bounds)
    )
    subproblem = replace_fields(subproblem, penalty=replace_bounds(subproblem.penalty, bounds))
    fitter = LassoFitter(subproblem, start[rows], None, SolverSettings(tol=POLISHED_GAP))
    W = start.copy()
    W[rows] = fitter.fit().point.W
    return W, fitter.solver.loss


class LassoFitter:
    """A fitter, as in `fitting/dispatch.py`, for the objective loss + penalty / C.

    The solver starts at `initial_W`, the optimum without the penalized features. With bounds it
    starts at the null model, because the smooth solvers cannot fit bounded features.
    """

    def __init__(
        self,
        problem: Problem,
        start: FloatArray,
        null_objective: float | None,
        settings: SolverSettings,
    ) -> None:
        self.problem = problem
        self.settings = settings
        self.n_reported_passes = 0
        self.unpenalized_features = problem.find_unpenalized_features()
        self.initial_W = start
        self.null_penalty = 0.0
        if problem.penalty.bounds is not None:
            if np.count_nonzero(start[:-1]):
                self.null_penalty = problem.penalty.evaluate(start)
        elif self.unpenalized_features.size:
            self.initial_W = fit_unpenalized_features(problem, self.unpenalized_features, start)

        class_totals = problem.targets.compute_class_totals()
        has_soft_targets = problem.targets.labels is None or problem.targets.smoothing > 0
        self.solver = Continuation(
            make_working_set(problem, prefers_full_hessian=settings.solver == "newton"),
            class_totals,
            entropy=problem.sum_over_blocks(compute_target_entropy) if has_soft_targets else 0.0,
            offset_loss_bound=bound_offset_loss(problem),
            null_objective=null_objective,
            tol=settings.tol,
            max_iter=settings.max_iter,
            compute_newton_bound=partial(compute_newton_gap_bound, problem),
            null_penalty=self.null_penalty,
        )
        self.solver.reset_to(self.initial_W)
        self.initial_loss = self.solver.loss

    def fit(self, initial_model: FloatArray | None = None) -> SolverResult:
        """Solve at C = 1, from `initial_model` if that is better than `initial_W`."""
        if initial_model is None and should_warm_start(self.problem, get_policy()):
            initial_model = self._fit_subsample()
        if initial_model is not None:
            self.resume_from([(1.0, initial_model)])
        should_polish = self.settings.should_polish and self.problem.costs.is_small
        polished_gap = POLISHED_GAP if should_polish else math.inf
        if not self.settings.verbose:
            self.solver.solve_at(1.0, polished_gap)
            return self._build_result()
        with Progress("working-set") as progress:

            def report_progress(objectives: list[float], bound: float, target_bound: float) -> None:
                progress.objectives = objectives
                # `target_bound` is 0 at the intermediate strengths.
                progress.update_bar(bound, target_bound or self.settings.tol * objectives[-1])

            self.solver.solve_at(1.0, polished_gap, report_progress)
        return self._build_result()

    def _fit_subsample(self) -> FloatArray | None:
        """Return an approximate optimum of a subsample of the rows, or None to start without one.

        The search for the support, which takes most of a fit's steps, then runs on the subsample.
        The result is None if the subsample lacks a class, or if a problem without bounds has
        unpenalized features, whose initial fit to the subsample could diverge.
        """
        problem = self.problem
        if self.unpenalized_features.size and problem.penalty.bounds is None:
            return None
        subsample = problem.make_scaled_subsample()
        if not subsample.targets.compute_class_totals().all():
            return None
        record_phase("shortcut", "subsample start")
        return LassoFitter(subsample, self.initial_W, None, APPROXIMATE_SETTINGS).fit().point.W

    def make_default_Cs(self, count: int, eps: float) -> FloatArray:
        """Return `count` log-spaced values from min_C to min_C / `eps`.

        min_C is the C at which the first feature becomes nonzero, or 1 if no feature ever does.
        Without a lasso term, the values are those of a ridge.
        """
        penalty = self.problem.penalty
        if not penalty.has_lasso:
            return make_ridge_Cs(count)
        if penalty.bounds is not None and self.unpenalized_features.size:
            self.solver.reset_to(
                fit_restricted_model(self.problem, self.unpenalized_features, self.initial_W)[0]
            )
        lambda_max = self.solver.lambda_max
        min_C = 1 / lambda_max if self.solver.has_entering_feature and lambda_max > 1e-300 else 1.0
        # np.geomspace would take a tenth of the time of a small path.
        return min_C / eps ** (np.arange(count) / max(count - 1, 1))

    def fit_next(self, C: float) -> SolverResult:
        """Solve at `C`, as the next point of a regularization path."""
        self.solver.is_on_path = True
        self.solver.solve_at(1 / C)
        return self._build_result()

    def fit_path(
        self, Cs: FloatArray, order: IndexArray, models: FloatArray
    ) -> tuple[Array, FloatArray, FloatArray, IndexArray]:
        """Solve at Cs[i] for each i in `order`, and write the solution to the zeroed models[i].

        Return the statuses, objectives, gaps and step counts, in the order of `Cs`.
        """
        self.solver.is_on_path = True
        objectives, gaps, step_counts = self.solver.solve_path(Cs, order.tolist(), models).T.copy()
        statuses = list(map(self._get_status, gaps.tolist(), step_counts.tolist(), strict=False))
        return np.array(statuses), objectives, gaps, step_counts.astype(np.intp)

    def resume_from(self, fits: list[tuple[float, FloatArray]]) -> None:
        """Restart from the first pair (C, W) of `fits`, or from `initial_W` if that is better."""
        C, W = fits[0]
        self.solver.reset_to(W)
        penalty_change = (self.problem.penalty.evaluate(W) - self.null_penalty) / C
        if not self.solver.loss + penalty_change < self.initial_loss:
            self.solver.reset_to(self.initial_W)

    def _get_status(self, gap: float, n_steps: int) -> Status:
        if gap <= self.settings.tol:
            return "converged"
        return "stalled" if n_steps < self.settings.max_iter else "max_iter"

    def _build_result(self) -> SolverResult:
        """Return the result of the last solve, and add its passes to the problem's counter."""
        solver = self.solver
        working_set = solver.working_set
        self.problem.pass_counter.n_passes += solver.n_passes - self.n_reported_passes
        self.n_reported_passes = solver.n_passes
        objectives = solver.objective_values
        point = LassoSolution(working_set.coefficients.copy(), solver.objective, solver.subgradient)
        features = None if self.unpenalized_features.size else working_set.get_feature_indices()
        status = self._get_status(solver.gap, len(objectives) - 1)
        return SolverResult(
            point, status, solver.gap, "working-set", objectives, solver.subgradient_norms, features
        )
