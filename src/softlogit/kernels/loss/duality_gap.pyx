"""The arithmetic of the duality gap, which `fitting/smooth/certificate.py` derives."""
cimport numpy as cnp
from cython cimport floating
from libc.float cimport DBL_EPSILON, DBL_MIN, FLT_EPSILON
from libc.math cimport INFINITY, fabs, isfinite, sqrt

from softlogit.kernels.linalg.reductions cimport dot
from softlogit.kernels.runtime.allocation cimport (
    allocate_vector,
    get_double_pointer,
    get_index_pointer,
)
from softlogit.kernels.runtime.parallel cimport Job, get_data_pointer, get_partition_start
from softlogit.kernels.runtime.primitives cimport Index

cnp.import_array()

# The minimum denominator of the gap as a fraction of the null objective F0. A smaller denominator
# is indistinguishable from roundoff error.
cdef double MIN_DENOMINATOR_FRACTION = 1e-14
RELATIVE_ROUNDOFF = MIN_DENOMINATOR_FRACTION
# The relative error of a sum in the gradient. A larger value could hide a decrease of the objective
# along a direction of near-zero curvature.
cdef double SUM_RELATIVE_ERROR = 1e-13
# A ridge below this fraction of a feature's curvature is too weak to bound a sum's roundoff error.
cdef double NEGLIGIBLE_RIDGE_RATIO = 1e-18


cpdef double compute_gap_denominator(double value, null_objective, double bound=0,
                                     double min_relative_decrease=RELATIVE_ROUNDOFF) except? -1:
    """Return a lower bound on min(F*, F0 - F*), or on F* if `null_objective` is None.

    F* is the optimal objective. `value` is the current objective F, `null_objective` is F0, and
    `bound` is an upper bound on F - F*. F0 - F* is taken to be at least `min_relative_decrease` *
    F0.
    """
    if null_objective is None:
        return max(value - bound, DBL_MIN)
    return compute_null_denominator(value, null_objective, bound, min_relative_decrease)


cdef inline double compute_null_denominator(double value, double null_value, double bound,
                                            double min_relative_decrease) noexcept:
    cdef double decrease = max(null_value - value, min_relative_decrease * null_value)
    return max(min(value - bound, decrease), MIN_DENOMINATOR_FRACTION * null_value, DBL_MIN)


def compute_relative_gaps(values, null_objectives, bounds):
    """Return `bounds` divided by `compute_gap_denominator`, for arrays of equal length."""
    gaps = bounds.copy()
    cdef double *out = get_double_pointer(gaps)
    cdef const double *current_values = get_double_pointer(values)
    cdef const double *null_values = get_double_pointer(null_objectives)
    cdef Index k
    for k in range(min(len(gaps), len(values), len(null_objectives))):
        out[k] /= compute_null_denominator(
            current_values[k], null_values[k], out[k], MIN_DENOMINATOR_FRACTION
        )
    return gaps


cpdef double estimate_residual_roundoff(double value, double divergence, cnp.ndarray product):
    """Return the roundoff error of (g + H V)_j, divided by sqrt(H_jj).

    `value` is F, `divergence` is V'H V, and `product` is H V. The magnitudes of the terms of g_j
    sum to about sqrt(H_jj F), and those of (H V)_j to about sqrt(H_jj V'H V).
    """
    cdef double eps = FLT_EPSILON if cnp.PyArray_ITEMSIZE(product) == 4 else DBL_EPSILON
    return SUM_RELATIVE_ERROR * sqrt(value) + 1e3 * eps * sqrt(divergence)


cdef class ResidualNormJob(Job):
    """A job that computes the squared norm of each row of `gradient` + `product`, in float64."""
    cdef const double *gradient
    cdef void *product
    cdef double *out
    cdef Index n_rows, n_outputs

    cdef void run_partition(self, int partition) noexcept nogil:
        if self.itemsize == 4:
            compute_residual_norms(self, partition, <float *>self.product)
        else:
            compute_residual_norms(self, partition, <double *>self.product)


cdef void compute_residual_norms(ResidualNormJob job, int partition,
                                 floating *product) noexcept nogil:
    cdef Index j, k
    cdef double total
    for j in range(get_partition_start(job.n_rows, partition, job.n_partitions),
                   get_partition_start(job.n_rows, partition + 1, job.n_partitions)):
        total = 0
        for k in range(j * job.n_outputs, (j + 1) * job.n_outputs):
            total += (job.gradient[k] + product[k]) * (job.gradient[k] + product[k])
        job.out[j] = total


def compute_gap_bound_from_step(point, cnp.ndarray step, cnp.ndarray product, strengths, hessian,
                                int n_threads=1):
    """Return an upper bound on the duality gap, computed from the Newton step `step`.

    The bound is V'H V + sum_j |r_j|^2 / (2 ridge_j), where r = g + H V and g is `point.gradient`.

    `step` is V, `product` is H V, and `strengths` is the ridge. V solves the Newton system for the
    terms of `hessian` and all classes except its reference class. For those entries, r equals
    -ridge V in exact arithmetic, and is treated as equal if the difference is within roundoff
    error. The result is infinite unless that holds for every unpenalized term.
    """
    cdef Index n_rows = step.shape[0]
    cdef Index n_outputs = step.shape[1]
    cdef Index n_terms = len(hessian.terms)
    cdef Index reference = hessian.reference if n_outputs > 1 else 1
    cdef Index term, column, j, k
    scratch = allocate_vector(n_rows, cnp.NPY_DOUBLE)
    cdef const double *g = get_double_pointer(point.gradient)
    term_products = cnp.PyArray_FROM_OTF(
        product.take(hessian.terms, 0), cnp.NPY_DOUBLE, cnp.NPY_ARRAY_IN_ARRAY
    )
    cdef const double *HV = get_double_pointer(term_products)
    cdef const double *V = get_double_pointer(step)
    cdef const double *ridge = get_double_pointer(strengths)
    cdef const double *curvatures = get_double_pointer(hessian.diagonal)
    cdef const Index *terms = get_index_pointer(hessian.terms)
    cdef double *squared_norms = get_double_pointer(scratch)
    cdef double divergence = 0, total = 0, error, max_curvature
    cdef bint is_exact
    for term in range(n_terms):
        divergence += dot(V + terms[term] * n_outputs, HV + term * n_outputs, n_outputs)
    if not isfinite(divergence):
        return INFINITY
    cdef double roundoff = estimate_residual_roundoff(point.value, fabs(divergence), product)
    cdef ResidualNormJob job = ResidualNormJob.__new__(ResidualNormJob)
    job.gradient = g
    job.product = get_data_pointer(product)
    job.out = squared_norms
    job.n_rows = n_rows
    job.n_outputs = n_outputs
    job.plan_coefficient_partitions(product, n_threads)
    job.run()
    for term in range(n_terms):
        j = terms[term]
        is_exact = True
        max_curvature = 0
        for column in range(max(n_outputs - 1, 1)):
            k = column + 1 if column >= reference else column
            error = (
                g[j * n_outputs + k] + HV[term * n_outputs + k] + ridge[j] * V[j * n_outputs + k]
            )
            is_exact &= fabs(error) <= roundoff * sqrt(curvatures[column * n_terms + term])
            max_curvature = max(max_curvature, curvatures[column * n_terms + term])
        if ridge[j] == 0 and not is_exact:
            return INFINITY
        if is_exact and ridge[j] <= NEGLIGIBLE_RIDGE_RATIO * max_curvature:
            squared_norms[j] = 0
            total += ridge[j] * dot(V + j * n_outputs, V + j * n_outputs, n_outputs)
    for j in range(n_rows):
        if ridge[j] > 0:
            total += squared_norms[j] / ridge[j]
    return fabs(divergence) + total / 2
