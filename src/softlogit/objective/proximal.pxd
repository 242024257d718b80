# The elastic-net penalty on a working set, and its proximal operator.
#
# A group is a set of coefficients that the penalty sets to 0 together: one coefficient, one
# feature's coefficients for all classes, or those of all columns of a categorical variable. A group
# is identified by the index g of its first coefficient. It has the indices
# g + c + k * n_group_indices, for c < group_column_counts[g] and k < n_outputs_per_group.
# `group_column_counts` is 0 at an index that does not start a group.
#
# The penalty may also restrict each coefficient to an interval. Groups then have one coefficient.
from libc.math cimport copysign, fabs, sqrt
from libc.stdint cimport int32_t

from softlogit.kernels.runtime.primitives cimport Index

cdef enum:
    # A loop over the groups takes about this many cycles per group, and per coefficient.
    CYCLES_PER_GROUP = 40
    CYCLES_PER_GROUP_ENTRY = 8

cdef struct WorkingSetPenalty:
    # The penalty is strength * sum_g (lasso_g |w_g| + ridge_g |w_g|^2 / 2).
    # `group_start_indices` maps the index of a coefficient to that of its group.
    Index n_group_indices, n_outputs_per_group, max_group_size
    bint has_groups, has_bounds
    int32_t *group_column_counts
    int32_t *group_start_indices
    double *lasso
    double *ridge
    double *lower  # `lower` and `upper` are valid only if `has_bounds`.
    double *upper
    double strength


cdef inline double estimate_group_loop_cycles(const WorkingSetPenalty *penalty) noexcept nogil:
    return <double>penalty.n_group_indices * (
        CYCLES_PER_GROUP + CYCLES_PER_GROUP_ENTRY * penalty.n_outputs_per_group)


cdef inline double clip_step(const WorkingSetPenalty *penalty, Index index, double coef,
                             double step) noexcept nogil:
    """Return the step nearest to `step` that leaves `coef` within the bounds of `index`."""
    return min(max(step, penalty.lower[index] - coef), penalty.upper[index] - coef)


cdef inline double add_step(const WorkingSetPenalty *penalty, Index index, double coef,
                            double step) noexcept nogil:
    """Return `coef + step`, or exactly the bound of `index` that `step` reaches.

    In floating point, coef + (bound - coef) can differ from the bound.
    """
    if penalty.has_bounds:
        if step <= penalty.lower[index] - coef:
            return penalty.lower[index]
        if step >= penalty.upper[index] - coef:
            return penalty.upper[index]
    return coef + step


cdef inline bint is_interior(const WorkingSetPenalty *penalty, Index index,
                             double coef) noexcept nogil:
    """Return True if `coef` is strictly between the bounds of `index`, or there are no bounds."""
    return not penalty.has_bounds or penalty.lower[index] < coef < penalty.upper[index]


cdef inline bint is_bound_active(double coef, double derivative, double lower,
                                 double upper) noexcept nogil:
    """Return True if `coef` equals a bound that prevents a step against `derivative`."""
    return (coef == lower and derivative >= 0) or (coef == upper and derivative <= 0)


cdef inline double compute_penalty_derivative(const WorkingSetPenalty *penalty, Index index,
                                              double coef) noexcept nogil:
    """Return the derivative of the penalty of an ungrouped coefficient, or 0 if `coef` is 0."""
    if coef == 0:
        return 0
    return penalty.strength * (copysign(penalty.lasso[index], coef) + penalty.ridge[index] * coef)


cdef inline double compute_group_dot(const WorkingSetPenalty *penalty, Index group,
                                     const double *left, const double *right) noexcept nogil:
    """Return the inner product of `left` and `right` over the indices of `group`."""
    cdef double total = 0
    cdef Index column, k, index
    if not penalty.has_groups:
        return left[group] * right[group]
    for column in range(group, group + penalty.group_column_counts[group]):
        for k in range(penalty.n_outputs_per_group):
            index = column + k * penalty.n_group_indices
            total += left[index] * right[index]
    return total


cdef inline double compute_group_norm(const WorkingSetPenalty *penalty, Index group,
                                      const double *coef) noexcept nogil:
    """Return the L2 norm of `coef` over the indices of `group`."""
    if not penalty.has_groups:
        return fabs(coef[group])
    return sqrt(compute_group_dot(penalty, group, coef, coef))


cdef inline double compute_group_penalty_change(const WorkingSetPenalty *penalty, Index group,
                                                const double *coef,
                                                const double *step) noexcept nogil:
    """Return the change of the penalty of `group` from `coef` to `coef + step`, at strength 1.

    The difference of the norms is computed from that of their squares, to avoid cancellation.
    """
    cdef double old_squared_norm = 0, new_squared_norm = 0, squared_norm_change = 0, norm_sum
    cdef Index column, k, index
    if penalty.has_groups:
        for column in range(group, group + penalty.group_column_counts[group]):
            for k in range(penalty.n_outputs_per_group):
                index = column + k * penalty.n_group_indices
                old_squared_norm += coef[index] * coef[index]
                new_squared_norm += (coef[index] + step[index]) * (coef[index] + step[index])
                squared_norm_change += (2 * coef[index] + step[index]) * step[index]
        norm_sum = sqrt(old_squared_norm) + sqrt(new_squared_norm)
    else:
        squared_norm_change = (2 * coef[group] + step[group]) * step[group]
        norm_sum = fabs(coef[group]) + fabs(coef[group] + step[group])
    if squared_norm_change == 0:
        return 0
    return squared_norm_change * (penalty.lasso[group] / norm_sum + penalty.ridge[group] / 2)


cdef inline double compute_coordinate_update(double lasso, double ridge, double coef,
                                             double gradient, double curvature,
                                             double *step) noexcept nogil:
    """Store in `step` the soft-thresholding update of `coef`.

    The step minimizes the quadratic model with `gradient` and `curvature`, plus the penalty.
    Return (curvature + ridge) * step^2.
    """
    cdef double linear_term = curvature * coef - gradient
    if fabs(linear_term) <= lasso:
        step[0] = -coef
    else:
        step[0] = -(gradient + copysign(lasso, linear_term) + ridge * coef) / (curvature + ridge)
    return (curvature + ridge) * step[0] * step[0]


cdef inline double compute_group_update(double lasso, double ridge, Index size, const double *coef,
                                        const double *gradient, const double *curvatures,
                                        double *step) noexcept nogil:
    """Store in `step` the proximal update of a group of `size` coefficients.

    The model has the diagonal Hessian `curvatures`. With b = curvatures * coef - gradient and
    c = curvatures + ridge, the new coefficients are r b / (c r + lasso), where r is their norm.
    Return the sum of c * step^2.
    """
    cdef double norm, min_norm, norm_step, slope, reciprocal, term
    cdef double coef_squared_norm = 0, sum_of_squares = 0, max_curvature = 0, step_squared_norm = 0
    cdef Index k
    # `step` stores b until r is computed.
    for k in range(size):
        step[k] = curvatures[k] * coef[k] - gradient[k]
        sum_of_squares += step[k] * step[k]
        coef_squared_norm += coef[k] * coef[k]
        max_curvature = max(max_curvature, curvatures[k] + ridge)
    if lasso == 0:
        norm = 1
    elif sum_of_squares <= lasso * lasso:
        norm = 0
    else:
        # Newton's method solves 1 / |b / (c r + lasso)| = 1, which is concave and nearly linear in
        # r. The error is quadratic in the last step, so a converged group needs one iteration.
        min_norm = (sqrt(sum_of_squares) - lasso) / max_curvature
        norm = max(sqrt(coef_squared_norm), min_norm)
        for _ in range(30):
            sum_of_squares = 0
            slope = 0
            for k in range(size):
                reciprocal = 1 / ((curvatures[k] + ridge) * norm + lasso)
                term = (step[k] * reciprocal) * (step[k] * reciprocal)
                sum_of_squares += term
                slope += term * (curvatures[k] + ridge) * reciprocal
            norm_step = sum_of_squares * (sqrt(sum_of_squares) - 1) / slope
            norm = max(norm + norm_step, min_norm)
            if not fabs(norm_step) > 0.03 * norm:
                break
    if norm == 0:
        for k in range(size):
            step[k] = -coef[k]
    else:
        for k in range(size):
            step[k] = -((gradient[k] + ridge * coef[k]) * norm + lasso * coef[k]) / (
                (curvatures[k] + ridge) * norm + lasso)
    for k in range(size):
        step_squared_norm += (curvatures[k] + ridge) * step[k] * step[k]
    return step_squared_norm
