"""Operations on per-column statistics for the setup of a fit.

Each function replaces several NumPy calls, whose overhead would exceed the solver time of a small
fit. A vector of penalty factors has one extra entry at the end, for the intercept.
"""
cimport numpy as cnp
from libc.float cimport DBL_EPSILON, FLT_EPSILON
from libc.math cimport fabs, frexp, isfinite, ldexp, sqrt
from libc.string cimport memcpy

from softlogit.kernels.runtime.allocation cimport (
    get_double_pointer,
    get_index_pointer,
    allocate_like,
    allocate_vector,
)
from softlogit.kernels.runtime.primitives cimport Index

cnp.import_array()

# A column is not rescaled if the binary exponent of its magnitude is within this distance of 0.
cdef int MAX_UNSCALED_EXPONENT = 20
# A positive penalty factor is clamped to this value, so that it does not underflow to 0.
MIN_PENALTY_FACTOR = 1e-300
# The maximum deviation of a constant column from its center, in multiples of the machine epsilon.
cdef double FLOAT64_ERROR_EPSILONS = 64, FLOAT32_ERROR_EPSILONS = 8
# These caps ensure that a difference of 1 in float64, or over 0.001 in float32, is never treated as
# rounding error, however large the center is.
cdef double MAX_FLOAT64_ERROR = 0.5, MAX_FLOAT32_ERROR = 1e-3
MAX_ROUNDOFF_ERROR = MAX_FLOAT64_ERROR


cdef copy_prefix(cnp.ndarray indices, Index count):
    """Return a copy of indices[:count]."""
    prefix = allocate_vector(count, cnp.NPY_INTP)
    memcpy(get_index_pointer(prefix), indices.data, count * sizeof(Index))
    return prefix


def append_intercept_index(features):
    """Return the indices `features` followed by -1, the index of the intercept's row of W."""
    indices = cnp.PyArray_FROM_OTF(features, cnp.NPY_INTP, cnp.NPY_ARRAY_IN_ARRAY)
    rows = allocate_vector(len(indices) + 1, cnp.NPY_INTP)
    memcpy(get_index_pointer(rows), get_index_pointer(indices), len(indices) * sizeof(Index))
    get_index_pointer(rows)[len(indices)] = -1
    return rows


def find_first_non_finite(values):
    """Return the index of the first NaN or infinity in `values`, or None."""
    cdef const double *x = get_double_pointer(values)
    for j in range(len(values)):
        if not isfinite(x[j]):
            return j
    return None


def find_weakly_penalized_columns(factors, column_max_abs=None, double min_ratio=0):
    """Return the indices j with factors[j] equal to 0 or below min_ratio * column_max_abs[j]^2."""
    cdef const double *factor = get_double_pointer(factors)
    cdef const double *max_abs = NULL if column_max_abs is None else get_double_pointer(
        column_max_abs
    )
    cdef Index count = 0, j
    indices = allocate_vector(len(factors), cnp.NPY_INTP)
    cdef Index *out = get_index_pointer(indices)
    for j in range(len(factors) - 1):
        if factor[j] == 0 or (
            max_abs != NULL and factor[j] < min_ratio * max(max_abs[j], 1e-140) ** 2
        ):
            out[count] = j
            count += 1
    return copy_prefix(indices, count)


def compute_power_of_two_scales(column_max_abs, ridge, double objective_scale):
    """Return a power-of-two scale for each column, and whether all scales are 1.

    If max(column_max_abs, sqrt(ridge / objective_scale)) has a binary exponent beyond
    MAX_UNSCALED_EXPONENT in magnitude, the scale brings it near 1. Otherwise the scale is 1.
    """
    scales = allocate_like(column_max_abs)
    cdef const double *max_abs = get_double_pointer(column_max_abs)
    cdef const double *strength = get_double_pointer(ridge)
    cdef double *out = get_double_pointer(scales)
    cdef double sqrt_objective_scale = sqrt(objective_scale)
    cdef bint is_identity = True
    cdef int exponent
    for j in range(len(column_max_abs)):
        frexp(max(max_abs[j], sqrt(strength[j]) / sqrt_objective_scale), &exponent)
        if -MAX_UNSCALED_EXPONENT <= exponent <= MAX_UNSCALED_EXPONENT:
            out[j] = 1
        else:
            out[j] = ldexp(1, -min(max(exponent, -1000), 1000))
        is_identity &= out[j] == 1
    return scales, is_identity


def rescale_penalty_factors(factors, scales, double objective_scale, int degree):
    """Return the penalty factors for X * scales and the objective divided by `objective_scale`.

    `degree` is 1 for a lasso and 2 for a ridge. If no factor changes, `factors` itself is returned.
    """
    scaled = allocate_like(factors)
    cdef const double *factor = get_double_pointer(factors)
    cdef const double *scale = get_double_pointer(scales)
    cdef double *out = get_double_pointer(scaled)
    cdef Index n_columns = len(scales), j
    cdef bint is_unchanged = True
    cdef double min_factor = MIN_PENALTY_FACTOR
    for j in range(n_columns):
        if objective_scale == 1 and scale[j] == 1:
            out[j] = factor[j]
        elif degree == 1:
            out[j] = factor[j] / objective_scale * scale[j]
        else:
            out[j] = (sqrt(factor[j]) / sqrt(objective_scale) * scale[j]) ** 2
        if factor[j] > 0:
            out[j] = min(max(out[j], min_factor), 1 / min_factor)
        is_unchanged &= out[j] == factor[j]
    out[n_columns] = 0
    return factors if is_unchanged else scaled


cpdef (double, double) compute_roundoff_bounds(double center) noexcept:
    """Return the maximum rounding error of a constant `center` in float64 and in float32.

    The float64 bound treats a `center` of 0 as 1.
    """
    cdef double magnitude = fabs(center)
    return (
        min(FLOAT64_ERROR_EPSILONS * DBL_EPSILON * (magnitude or 1), MAX_FLOAT64_ERROR),
        min(FLOAT32_ERROR_EPSILONS * FLT_EPSILON * magnitude, MAX_FLOAT32_ERROR)
    )


def find_near_constant_columns(column_max_abs, centers):
    """Return the nonzero columns whose `column_max_abs` is within rounding error of |centers|."""
    cdef const double *max_abs = get_double_pointer(column_max_abs)
    cdef const double *center = get_double_pointer(centers)
    cdef Index count = 0, j
    indices = allocate_vector(len(column_max_abs), cnp.NPY_INTP)
    cdef Index *out = get_index_pointer(indices)
    for j in range(len(column_max_abs)):
        float64_error, float32_error = compute_roundoff_bounds(center[j])
        if max_abs[j] > 0 and max_abs[j] - fabs(center[j]) <= max(float64_error, float32_error):
            out[count] = j
            count += 1
    return copy_prefix(indices, count)


def compute_means_and_variances(sums, sums_of_squares):
    """Return the column means and variances from the weighted `sums` and `sums_of_squares`.
    sums[-1] is the total weight.

    The variance of a constant column is exactly 0.
    """
    cdef Index n_columns = len(sums) - 1, j
    means = allocate_vector(n_columns, cnp.NPY_DOUBLE)
    variances = allocate_vector(n_columns, cnp.NPY_DOUBLE)
    cdef const double *first_moment = get_double_pointer(sums)
    cdef const double *second_moment = get_double_pointer(sums_of_squares)
    cdef double *mean = get_double_pointer(means)
    cdef double *variance = get_double_pointer(variances)
    for j in range(n_columns):
        mean[j] = first_moment[j] / first_moment[n_columns]
        variance[j] = second_moment[j] / first_moment[n_columns] - mean[j] * mean[j]
        if not variance[j] > 1e-13 * second_moment[j] / first_moment[n_columns]:
            variance[j] = 0
    return means, variances


def compute_squared_scales(means, variances):
    """Return the squared divisors for standardization, which are normally `variances`.

    A constant column uses its squared mean, or 1 if the mean is 0.
    """
    squared_scales = allocate_like(means)
    cdef const double *mean = get_double_pointer(means)
    cdef const double *variance = get_double_pointer(variances)
    cdef double *out = get_double_pointer(squared_scales)
    for j in range(len(means)):
        if variance[j] > 0:
            out[j] = variance[j]
        else:
            out[j] = mean[j] * mean[j] if mean[j] else 1
    return squared_scales
