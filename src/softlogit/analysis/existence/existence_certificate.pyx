"""A certificate of existence and full rank, from a point near a well-conditioned minimum.

The Newton step V = -inv(H) g certifies a minimum if u_k - p'u > -1 for every row and class, where u
= V'x. V is bounded rather than computed, so its rounding error cannot cause a false certificate.
Let d = sqrt(diag(H)), and let m be the smallest eigenvalue of H / (d d'). Then |V d| <= |g / d| /
m, and no logit changes by more than |column_max_abs / d| times that bound. One Cholesky
factorization verifies that m is sufficiently large.
"""
from functools import partial

cimport numpy as cnp
from libc.math cimport sqrt

from softlogit.kernels.runtime.allocation cimport get_double_pointer
from softlogit.kernels.linalg.lapack cimport factorize_cholesky_in_place
from softlogit.kernels.runtime.primitives cimport Index

from softlogit import limits
from softlogit.analysis.existence.detection import (
    NEWTON_CERTIFICATE_EVIDENCE,
    SeparationResult,
    are_all_targets_positive,
)
from softlogit.kernels.data.column_statistics import append_intercept_index
from softlogit.kernels.hessian.assembly import assemble_hessian
from softlogit.objective.evaluation import compute_pair_grams
from softlogit.solvers.driver import run_solver
from softlogit.solvers.newton import iterate_newton

cnp.import_array()

# The maximum number of Newton steps in `minimize_for_certificate`. These steps are wasted if no
# minimum exists.
MAX_CERTIFICATE_STEPS = 20
# One step costs about n_rows * (n_unknowns + UNKNOWNS_OVERHEAD)^2 operations. Up to MAX_STEP_FLOPS,
# the wasted steps cost less than the remainder of a fit to separated data.
cdef double UNKNOWNS_OVERHEAD = 16, MAX_STEP_FLOPS = 2.0**22
# The certificate is tried only above this ratio of rows to unknowns. Below it, most labelings are
# linearly separable (Cover, 1965).
cdef Index MIN_ROWS_PER_UNKNOWN = 2
# The rounding error of a gradient entry, relative to the bound on the sum of its absolute terms.
cdef double RELATIVE_GRADIENT_ERROR = 1e-12
# The lower limit on m, the smallest eigenvalue of the scaled Hessian. It far exceeds the rounding
# error of H, and the tolerances at which the separation search reports a tie or an aliased column.
cdef double MIN_EIGENVALUE = 1e-8
# After a Newton step with this relative decrease, the Hessian matches that at the optimum to about
# 6 digits.
cdef double RELATIVE_DECREASE_TOLERANCE = 1e-7

CERTIFIED_RESULT = SeparationResult("none", NEWTON_CERTIFICATE_EVIDENCE, is_full_rank=True)


def should_try_certificate(problem):
    """Return whether `problem` probably has a minimum and is cheaper to fit than to search."""
    cdef double n_rows = problem.design.n_rows, n_features = problem.design.n_features
    cdef double n_unknowns = (n_features + 1) * (problem.targets.n_classes - 1)
    return (
        problem.in_memory
        and n_rows * (n_unknowns + UNKNOWNS_OVERHEAD) ** 2 <= MAX_STEP_FLOPS
        and n_unknowns <= limits.MAX_FACTORIZATION_ORDER
        and n_rows > MIN_ROWS_PER_UNKNOWN * n_unknowns
        and len(problem.find_unpenalized_features()) == n_features
        and not are_all_targets_positive(problem.targets)
    )


def _has_converged(step):
    return step.decrease < RELATIVE_DECREASE_TOLERANCE * step.point.value


def minimize_for_certificate(problem, start):
    """Return the point after at most MAX_CERTIFICATE_STEPS Newton steps from `start`."""
    solver = partial(iterate_newton, problem)
    return run_solver(problem.evaluate(start), solver, _has_converged, MAX_CERTIFICATE_STEPS)[0]


def certify_existence(problem, point, features=None, sample=None):
    """Return a SeparationResult if `point` certifies a minimum, and None otherwise.

    The minimum is over the intercept and `features`, which must be unpenalized. By default they are
    all features. `point` must be evaluated in float64. If `sample` has some rows of `problem`, H is
    its Hessian, and only its probabilities change with V.
    """
    gradient_rows, max_abs_values = point.gradient, problem.design.column_max_abs
    if features is not None:
        gradient_rows = gradient_rows.take(append_intercept_index(features), 0)
        max_abs_values = max_abs_values.take(features)
    cdef Index D = len(max_abs_values), n_columns = D + problem.intercept
    cdef Index n_outputs = problem.n_outputs
    cdef Index K = problem.targets.n_classes, order = (K - 1) * n_columns, k, j, index
    # Class 0 is the reference: H and g exclude it, and its logit does not change.
    grams = compute_pair_grams(sample or problem, point.W, features)
    hessian = assemble_hessian(grams[:, :n_columns, :n_columns], K, 0)
    cdef double *H = get_double_pointer(hessian)
    cdef const double *gradient = get_double_pointer(gradient_rows) + (n_outputs > 1)
    cdef const double *column_max_abs = get_double_pointer(max_abs_values)
    cdef double row_norm_bound = 0, gradient_norm_bound = 0, required_eigenvalue
    cdef bint is_certified
    for k in range(K - 1):
        for j in range(n_columns):
            index = (k * n_columns + j) * (order + 1)
            row_norm_bound += (column_max_abs[j] ** 2 if j < D else 1) / H[index]
            gradient_norm_bound += gradient[j * n_outputs + k] ** 2 / H[index]
    row_norm_bound = sqrt(row_norm_bound)
    gradient_norm_bound = (
        sqrt(gradient_norm_bound)
        + RELATIVE_GRADIENT_ERROR * problem.targets.total_weight * row_norm_bound
    )
    # If m exceeds `required_eigenvalue`, no difference of two logits changes by 1/2 or more.
    required_eigenvalue = 4 * row_norm_bound * gradient_norm_bound + MIN_EIGENVALUE
    for index in range(order):
        H[index * (order + 1)] *= 1 - required_eigenvalue
    with nogil:
        is_certified = required_eigenvalue < 1 and factorize_cholesky_in_place(H, order)
    return CERTIFIED_RESULT if is_certified else None
