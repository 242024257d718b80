"""Minimization on one subset of the features, with early termination against an incumbent."""
cimport numpy as cnp
from libc.math cimport INFINITY, sqrt

from softlogit.kernels.runtime.allocation cimport get_double_pointer
from softlogit.kernels.runtime.primitives cimport Index
from softlogit.objective.subset_objective cimport Subset, SubsetObjective
from softlogit.solvers.line_search cimport Step

from softlogit.cost_model import CostModel
from softlogit.kernels.runtime.tracing import record_phase
from softlogit.preconditioners.block_jacobi import ClassBlockPreconditioner
from softlogit.preconditioners.full_hessian import FullHessian
from softlogit.solvers.driver import run_solver
from softlogit.solvers.lbfgs import iterate_lbfgs
from softlogit.solvers.newton import iterate_newton

cnp.import_array()

# The minimum relative decrease of the objective for a subset to replace the incumbent. The refit
# tolerance is a tenth of this value, so that optimization error never decides between equivalent
# subsets.
MIN_RELATIVE_IMPROVEMENT = 1e-9
LBFGS_MIN_RELATIVE_IMPROVEMENT = 1e-5
# In SQR's step (H + mu I) V = -g, mu is this factor times the residual norm.
DAMPING_FACTOR = 1e-3
MAX_STEPS = 200
STEPS_PER_BUILD = 8
# A refit to the optimum stops when the remaining decrease is at most this fraction of F.
cdef double NEWTON_OPTIMUM_TOLERANCE = 1e-24, LBFGS_OPTIMUM_TOLERANCE = 1e-14


class RebuildPeriodically:
    """Rebuild a class-block preconditioner every STEPS_PER_BUILD steps."""

    def __init__(self, problem):
        self.problem = problem
        self.n_steps = -1

    def update_preconditioner(self, point, step):
        """Rebuild at `point` if it is due. Return False, so that L-BFGS keeps its history."""
        self.n_steps += 1
        if self.n_steps % STEPS_PER_BUILD == 0:
            record_phase("preconditioner", "class blocks")
            self.solve = ClassBlockPreconditioner(self.problem, point.W)
        return False


cdef class SubsetRefit:
    """The state of one refit, which collects the iterates below `target_objective`."""
    cdef SubsetObjective objective
    cdef Subset subset
    cdef object hessian
    cdef list improving_iterates
    cdef double target_objective, tol
    cdef bint uses_newton

    def iterate_steps(self, point):
        problem = self.subset.problem
        if self.uses_newton:
            return iterate_newton(problem, point, self.compute_regularized_step)
        return iterate_lbfgs(problem, RebuildPeriodically(problem), point, STEPS_PER_BUILD)

    def compute_regularized_step(self, point):
        """Return the Newton step at `point`, damped by mu times the squared column scales."""
        cdef double mu = DAMPING_FACTOR * self.objective.compute_subset_gradient_norm(
            self.subset, point)
        cdef const double *column_scales = <double *>self.objective.column_scales.data
        cdef const Index *columns = <Index *>self.subset.columns.data
        cdef double scale
        ridge = cnp.PyArray_Copy(self.subset.problem.penalty.ridge)
        cdef double *ridge_data = get_double_pointer(ridge)
        for i in range(self.subset.columns.shape[0]):
            scale = column_scales[columns[i]]
            ridge_data[i] += mu * scale * scale
        # The intercept is damped too: its curvature can vanish for a class of low-weight rows.
        ridge_data[<Index>len(ridge) - 1] += mu
        if self.hessian is None:
            self.hessian = FullHessian(self.subset.problem, point.W, None, None, None, ridge)
        else:
            self.hessian.rebuild(point.W, ridge)
        return self.hessian.compute_newton_step(point.gradient)

    def record_step(self, Step step):
        """Store the iterate of `step` if it is below the target. Return True to stop the solver."""
        cdef double value = step.point.value, decrease = step.decrease, remaining_decrease
        # Full Newton steps converge quadratically, and all other steps linearly.
        if not self.uses_newton:
            remaining_decrease = 5 * decrease
        elif step.length == 1:
            remaining_decrease = decrease * min(2.0, 4 * sqrt(decrease))
        else:
            remaining_decrease = 10 * decrease
        if value < self.target_objective:
            iterate = self.subset.with_point(step.point)
            iterate.remaining_decrease = remaining_decrease
            self.improving_iterates.append(iterate)
        return self.should_stop(value, remaining_decrease)

    cdef bint should_stop(self, double value, double remaining_decrease) noexcept:
        """Return True if the refit has converged, or is predicted to miss `target_objective`."""
        return (remaining_decrease <= self.tol * value
                or value - remaining_decrease > self.target_objective)


cdef bint should_refit_with_newton(problem) except -1:
    """Return the choice for X in memory, so that a search takes the same steps on Dask data."""
    if problem.in_memory:
        return problem.costs.should_refit_with_newton()
    costs = CostModel(problem.design.total_size, problem.targets.n_classes, problem.n_outputs)
    return costs.should_refit_with_newton()


def refit_subset(SubsetObjective objective, Subset subset, double incumbent_objective=INFINITY,
                 bint to_optimum=False):
    """Minimize on `subset`, and return the iterates that improve on `incumbent_objective`.

    The refit stops once the remaining decrease is too small to affect a comparison of subsets or,
    if `to_optimum`, once it is at the level of roundoff.
    """
    cdef SubsetRefit refit = SubsetRefit.__new__(SubsetRefit)
    cdef double min_improvement, optimum_tolerance
    n_columns = subset.columns.shape[0]
    if n_columns not in objective.uses_newton_by_size:
        objective.uses_newton_by_size[n_columns] = should_refit_with_newton(subset.problem)
    refit.objective = objective
    refit.subset = subset
    refit.uses_newton = objective.uses_newton_by_size[n_columns]
    if refit.uses_newton:
        min_improvement = MIN_RELATIVE_IMPROVEMENT
        optimum_tolerance = NEWTON_OPTIMUM_TOLERANCE
    else:
        min_improvement = LBFGS_MIN_RELATIVE_IMPROVEMENT
        optimum_tolerance = LBFGS_OPTIMUM_TOLERANCE
    refit.target_objective = incumbent_objective * (1 - min_improvement)
    refit.tol = optimum_tolerance if to_optimum else min_improvement / 10
    is_improvement = subset.point.value < refit.target_objective < INFINITY
    refit.improving_iterates = [subset] if is_improvement else []
    if not refit.should_stop(subset.point.value, subset.remaining_decrease):
        run_solver(subset.point, refit.iterate_steps, refit.record_step, MAX_STEPS)
    return refit.improving_iterates
