"""The rule for when to check the certificate. A small step triggers a check, but proves nothing."""
from libc.math cimport INFINITY, ceil

from softlogit.kernels.loss.duality_gap cimport compute_gap_denominator
from softlogit.kernels.runtime.primitives cimport Index
from softlogit.solvers.line_search cimport Step

from softlogit.fitting.smooth.certificate import compute_max_sample_stride
from softlogit.kernels.loss.duality_gap import RELATIVE_ROUNDOFF
from softlogit.objective.problem import SUBSAMPLE_STRIDE

# Polishing ends when the last step's decrease is at most POLISH_TOLERANCE, or the next step's
# predicted decrease is at most PREDICTED_POLISH_TOLERANCE. Both are relative to the gap's
# denominator.
cdef double POLISH_TOLERANCE = 1e-21
cdef double PREDICTED_POLISH_TOLERANCE = 1e-25
# A step is small if its decrease is at most this fraction of the absolute tolerance.
cdef double SMALL_STEP_FRACTION = 0.1
# A fit with no computable certificate ends when a step's decrease is at most this fraction of the
# absolute tolerance.
cdef double UNCERTIFIED_STEP_FRACTION = 1e-4


cdef class StoppingRule:
    """Predict three bounds on the gap from the last step, and check one that is likely to pass.

    The bounds use a step on the unpenalized coefficients (the ridge bound), a step with the full
    Hessian of a subsample, and, for a weak ridge, a step with the exact Hessian.
    """
    cdef object certificate, costs, null_objective
    cdef bint should_polish, has_ridge
    cdef double relative_tolerance
    cdef Index n_steps, n_small_steps
    cdef Index exact_check_delay_steps  # The small steps that do not count toward an exact check.
    cdef Index sample_stride  # The stride within the subsample, or 0 to disable the second bound.

    def __init__(self, certificate, policy, should_polish):
        costs = certificate.problem.costs
        self.certificate = certificate
        self.costs = costs
        self.null_objective = certificate.null_objective
        self.should_polish = should_polish
        self.has_ridge = certificate.unpenalized_features is not None
        self.relative_tolerance = max(certificate.tol, POLISH_TOLERANCE)

        max_stride = compute_max_sample_stride(costs, policy)
        if max_stride:
            # At this stride, the Hessian of the sample costs one iteration.
            hessian_cycles = costs.estimate_exact_hessian_cycles()
            stride = hessian_cycles / SUBSAMPLE_STRIDE / costs.iteration_cycles
            self.sample_stride = <Index>ceil(stride) if stride <= max_stride else 0

    def compute_absolute_tolerance(self, value):
        """Return the tolerance on F - F* at F = `value`."""
        return self.relative_tolerance * compute_gap_denominator(value, self.null_objective)

    def is_done(self, Step step, double gradient_norm_ratio):
        """Return True if the fit ends after `step`.

        `gradient_norm_ratio` is the gradient norm after `step` divided by the norm before it.
        """
        certificate = self.certificate
        point = step.point
        cdef double value = point.value
        cdef double denominator = compute_gap_denominator(value, self.null_objective)
        cdef double tolerance = self.relative_tolerance * denominator
        cdef double rate = min(gradient_norm_ratio * gradient_norm_ratio, 1.0)
        cdef bint is_small_step = step.decrease <= SMALL_STEP_FRACTION * tolerance
        self.n_steps += 1
        if is_small_step:
            self.n_small_steps += 1

        # An unpenalized loss that converges to 0 has no minimum.
        if not self.has_ridge and value < RELATIVE_ROUNDOFF * (self.null_objective or 0):
            certificate.mark_uncertified(point)
            return True
        if self.is_polishing(step.decrease / denominator, rate):
            return False
        if certificate.is_computable:
            return (self.check_predicted_bounds(step, tolerance, rate)
                    or (is_small_step and self.check_exact_bound(point)))
        if step.decrease <= UNCERTIFIED_STEP_FRACTION * tolerance:
            certificate.mark_uncertified(point)
            return True
        return False

    cdef bint is_polishing(self, double relative_decrease, double rate) noexcept:
        cdef bint can_improve = (relative_decrease > POLISH_TOLERANCE
                                 and relative_decrease * rate > PREDICTED_POLISH_TOLERANCE)
        return self.should_polish and can_improve and self.n_small_steps < 10 + 0.7 * self.n_steps

    cdef bint check_predicted_bounds(self, Step step, double tolerance, double rate) except -1:
        """Return True if the ridge or subsample bound is predicted to pass, and passes."""
        certificate = self.certificate
        point = step.point
        cdef double ridge_bound = max(<double>point.ridge_bound / 0.9, step.decrease / 4)
        cdef double sample_bound = INFINITY
        if self.sample_stride:
            # A sample's Hessian overestimates the gap by twice the stride, plus its sampling error.
            sample_bound = 3 * SUBSAMPLE_STRIDE * self.sample_stride * step.decrease * rate
        if sample_bound <= tolerance and (sample_bound < ridge_bound or not self.has_ridge):
            subsample, _ = certificate.problem.subsample
            sample = subsample.take_rows(slice(None, None, self.sample_stride))
            if certificate.check_on_rows(sample, point, None):
                return True
            if certificate.gap >= 100 * certificate.tol:
                # The sample is not representative, as when it omits a rare class or column.
                self.sample_stride = 0
        elif ridge_bound <= tolerance:
            return certificate.check_gap(point)
        return False

    cdef bint check_exact_bound(self, point) except -1:
        """Return True if the bound from the exact Hessian certifies `point`.

        The bound is computed only once the small steps have cost as much as that Hessian.
        """
        if not self.has_ridge:
            return False
        cdef Index n_steps = self.n_small_steps - self.exact_check_delay_steps
        if n_steps * self.costs.iteration_cycles < self.costs.estimate_exact_hessian_cycles():
            return False
        self.exact_check_delay_steps = 2 * self.n_small_steps
        return self.certificate.check_on_rows(self.certificate.problem, point, None)

    def compute_final_check_budget(self, has_stalled):
        """Return the cycles that the exact Hessian may cost in the check of the last point.

        The check is unlikely to pass after `max_iter` or an interruption, so the budget is small.
        """
        if has_stalled:
            return INFINITY
        if not self.has_ridge:
            return max(1e9, self.n_steps * self.costs.iteration_cycles / 10)
        return 20 * self.costs.iteration_cycles
