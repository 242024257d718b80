from softlogit.fitting.lasso.working_set cimport WorkingSet
from softlogit.kernels.working_set.base cimport WorkingSetMatrix

cdef struct DualProblem:
    const double *class_totals  # The total weight of each class.
    double *gradient_bounds  # Bounds on each feature's gradient norm at the class proportions.
    double offset_loss_bound  # A bound on the contribution of the offset to the loss.
    double entropy  # The entropy of the targets, which is a lower bound on the loss.
    bint has_unpenalized  # If true, a Newton step must cancel the intercept's gradient.


cdef void compute_gradient_bounds(DualProblem *dual, WorkingSetMatrix X,
                                  bint uses_features) noexcept
cdef double compute_working_set_gap_bound(const DualProblem *dual, WorkingSet working_set,
                                          const double *gradient) except? -1
cdef double compute_full_gap_bound(const DualProblem *dual, WorkingSet working_set,
                                   const double *gradient, const double *gradient_norms) noexcept
cdef double remove_unpenalized_gradient(WorkingSet working_set, double *gradient,
                                        const double *curvatures, double roundoff) noexcept
