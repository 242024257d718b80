"""The history, the stopping test and the status of one smooth fit."""
from libc.math cimport INFINITY

from softlogit.solvers.line_search cimport Step

from softlogit.fitting.options import SolverResult
from softlogit.fitting.progress import Progress, compute_gradient_norm
from softlogit.fitting.smooth.certificate import Certificate
from softlogit.fitting.smooth.stopping import StoppingRule
from softlogit.solvers.driver import MAX_STALLED_STEPS, run_solver_lazily


class SolverRun(Progress):
    """The steps of one or more solvers on `problem`, until the certificate passes.

    `compute_norm(point)` returns the gradient norm for the history. With `can_certify=False`, no
    gap is proved.
    """

    def __init__(self, problem, null_objective, settings, state, compute_norm=None,
                 can_certify=True):
        n_threads = problem.n_threads
        Progress.__init__(self, settings.solver if settings.verbose else None,
                          compute_norm or (lambda point: compute_gradient_norm(point, n_threads)))
        self.problem = problem
        self.settings = settings
        self.state = state
        self.certificate = Certificate(problem, null_objective, settings.tol, state)
        if not can_certify:
            self.certificate.is_computable = False
        should_polish = settings.should_polish and state.policy.is_small_problem(problem.costs)
        self.stopping_rule = StoppingRule(self.certificate, state.policy, should_polish)

    def is_near_max_iter(self):
        """Return True if over half of `max_iter` has been used."""
        return 2 * self.n_iter > self.settings.max_iter

    def run_solver(self, evaluate_start, solver, should_interrupt=None,
                   max_stalled_steps=MAX_STALLED_STEPS):
        """Run `solver` from `evaluate_start()`, and return the last point.

        `should_interrupt(step)` is called after each step, and ends the run if it returns True.
        `state.termination_reason` records why the run ended.
        """
        cdef list gradient_norms = self.gradient_norms
        cdef bint verbose = self.settings.verbose
        cdef bint is_interrupted = False
        record_iterate = self.record_iterate
        stopping_rule = self.stopping_rule

        def evaluate_and_record_start():
            point = evaluate_start()
            if not gradient_norms:
                record_iterate(point)
            return point

        def is_done(Step step):
            nonlocal is_interrupted
            cdef double previous_norm = gradient_norms[len(gradient_norms) - 1]
            record_iterate(step.point)
            if verbose:
                tolerance = stopping_rule.compute_absolute_tolerance(step.point.value)
                self.update_bar(step.decrease, tolerance)
            is_interrupted = should_interrupt is not None and should_interrupt(step)
            if is_interrupted:
                return True
            cdef double norm = gradient_norms[len(gradient_norms) - 1]
            return stopping_rule.is_done(step, norm / (previous_norm or 1))

        remaining_steps = self.settings.max_iter - max(self.n_iter, 0)
        last_point, reason = run_solver_lazily(evaluate_and_record_start, solver, is_done,
                                               remaining_steps, max_stalled_steps)
        self.state.termination_reason = "interrupted" if is_interrupted else reason
        return last_point

    def build_result(self, point):
        """Return the result of the fit, whose last phase ended at `point`."""
        certificate = self.certificate
        reason = self.state.termination_reason
        if reason != "done":
            max_cycles = self.stopping_rule.compute_final_check_budget(reason == "stalled")
            certificate.check_final_point(point, max_cycles)

        if certificate.gap <= self.settings.tol:
            status = "converged"
        elif reason == "interrupted":
            status = "stopped"
        elif reason == "max_iter":
            status = "max_iter"
        else:
            status = "stalled" if certificate.gap < INFINITY else "unverified"
        objectives = [*self.objectives[:self.n_iter], certificate.point.value]
        return SolverResult(certificate.point, status, certificate.gap, self.settings.solver,
                            objectives, self.gradient_norms)
