from libc.stdint cimport int64_t

from softlogit.fitting.lasso.lasso_gap cimport DualProblem
from softlogit.fitting.lasso.working_set cimport WorkingSet
from softlogit.kernels.runtime.primitives cimport Index
from softlogit.kernels.working_set.base cimport WorkingSetMatrix

cdef struct DualCorrection:
    # Term i adds amounts[i] to the residual of (rows[i], classes[i]), and subtracts it from the
    # residual of that row's top class.
    Index n_terms, n_equations, stride
    int64_t *rows
    Index *classes
    Index *top_classes  # The most probable class of each row of X.
    Index *equation_indices  # The equation of each coefficient of the working set, or -1.
    double *top_probabilities  # s p of each row's top class.
    double *term_probabilities  # s p of each term's class.
    double *sqrt_weights  # sqrt(w) of each term.
    double *amounts
    double *X_rows  # Each term's row of X on the working set, `stride` elements apart.
    double *gradient  # The loss gradient at the corrected residuals.
    double divergence  # A bound on the KL divergence of the corrected probabilities from P.


cdef double estimate_correction_cycles(WorkingSet working_set) noexcept
cdef double compute_dual_correction(DualCorrection *correction, const DualProblem *dual,
                                    WorkingSet working_set, double target_bound,
                                    list arrays) except -1
cdef void add_to_residuals(const DualCorrection *correction, WorkingSetMatrix X,
                           double sign) noexcept
