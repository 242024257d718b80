"""Firth's objective L - log det H / 2, for a dense X of full rank with no separate intercept.

H is the Hessian relative to a reference class. Its determinant is the same for every reference.
"""
from functools import partial

cimport numpy as cnp
from libc.math cimport INFINITY, log

from softlogit.kernels.runtime.allocation cimport allocate_like, get_double_pointer
from softlogit.kernels.runtime.primitives cimport Index

from softlogit.kernels.hessian.fisher_information import FisherInformation
from softlogit.kernels.hessian.leverage import Leverages
from softlogit.kernels.runtime.resources import require_memory
from softlogit.objective.evaluation import Point

cnp.import_array()

# A step may divide a Cholesky pivot of H by at most this ratio. Otherwise a decrease of the loss on
# other rows could move the coefficient of a rare column to where log det H is dominated by roundoff
# error and no longer penalizes it.
cdef double MAX_PIVOT_REDUCTION = 100
# The maximum leverage at which H replaces the scoring matrix, which then differs from H by at most
# a third. The inverse of H is already computed, so reusing it saves a pass and a factorization.
cdef double MAX_LEVERAGE_TO_REUSE_HESSIAN = 2 / 3.0
# Calling tuple.__new__ directly skips the named tuple's constructor, which is interpreted code.
cdef object new_tuple = tuple.__new__


cdef class FirthObjective:
    """Firth's objective minus `lower_bound`, which makes its value positive.

    It caches `W`, `loss`, `covariance` (the inverse of H) and the Cholesky `pivots` of the last
    evaluation. The value is infinite if any pivot is below `min_pivots`.
    """
    cdef readonly double lower_bound, loss
    cdef readonly int n_threads
    cdef object pass_counter, reference, information, leverages, W, covariance, pivots, min_pivots

    def __init__(self, problem, double gram_log_determinant):
        """Initialize the objective, where `gram_log_determinant` is log det X'SX."""
        X = problem.design.to_stored_matrix()
        targets = problem.targets
        cdef Index N = X.shape[0], D = X.shape[1], K = problem.n_outputs
        require_memory(8 * K * (N + 3 * K * D * D), "Firth's fit", "Use fewer features or classes")
        self.pass_counter = problem.pass_counter
        self.n_threads = problem.n_threads
        # Böhning's upper bound on H gives this lower bound on -log det H / 2.
        self.lower_bound = (D * log(K) - (K - 1) * (gram_log_determinant - D * log(2))) / 2
        self.reference = targets.unsmoothed_class_totals.argmax()
        self.information = FisherInformation(
            X, targets.float64_view, self.reference, self.n_threads)
        P = self.information.probabilities
        self.leverages = Leverages(X, P, targets.weights, self.n_threads)

    def evaluate(self, W):
        """Return the `Point` at W.

        The gradient is sum_n s_n ((1 + h_n / 2) p_nk - t_nk - h_nk / 2) x_n, for the leverages h.
        """
        cdef double value = INFINITY
        cdef double log_determinant
        self.W = None
        self.loss, gradient = self.information.evaluate(W)
        inversion = self.information.invert(self.min_pivots)
        self.pass_counter.n_passes += 1
        if inversion is not None:
            self.pass_counter.n_passes += 1
            self.covariance, self.pivots, log_determinant = inversion
            self.leverages.add_gradient(self.covariance, self.reference, gradient)
            self.W = W
            value = self.loss - log_determinant / 2 - self.lower_bound
        return new_tuple(Point, (W, value, gradient, 0.0))

    def build_scoring_preconditioner(self, W):
        """Return a solver for the Hessian of the loss at W with row weights s_n (1 + h_n / 2).

        This also sets `min_pivots` for the steps that start from W.
        """
        if self.W is not W:
            self.evaluate(W)
        covariance = self.covariance
        self.min_pivots = allocate_like(self.pivots)
        cdef double *min_pivots = get_double_pointer(self.min_pivots)
        cdef const double *pivots = get_double_pointer(self.pivots)
        for i in range(len(self.pivots)):
            min_pivots[i] = pivots[i] / MAX_PIVOT_REDUCTION
        if self.leverages.get_max_leverage() > MAX_LEVERAGE_TO_REUSE_HESSIAN:
            self.pass_counter.n_passes += 1
            self.information.reweight_rows(self.leverages.row_leverages)
            inversion = self.information.invert()
            if inversion is not None:
                covariance = inversion[0]
        return partial(self.information.solve, covariance)
