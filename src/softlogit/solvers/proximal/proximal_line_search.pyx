"""Evaluation and line search for the objective F = loss + penalty on a lasso's working set."""
from libc.math cimport INFINITY, fabs, isfinite, log

from softlogit.kernels.linalg.blas1 cimport dot
from softlogit.kernels.working_set.range_loop cimport LoopBody, Reduction
from softlogit.objective.proximal cimport (
    add_step,
    compute_group_penalty_change,
    estimate_group_loop_cycles,
    compute_group_dot,
    compute_group_norm,
    compute_penalty_derivative,
    is_bound_active,
    is_interior,
)

# These are the constants of the sufficient decrease (Armijo) and curvature (Wolfe) conditions.
cdef double ARMIJO_CONSTANT = 1e-4, WOLFE_CONSTANT = 0.9
# Below this fraction of the loss, a difference of two losses is dominated by roundoff.
cdef double RELATIVE_LOSS_ROUNDOFF = 1e-11

cdef struct Operands:
    # The arguments of a loop over the groups or the coefficients.
    const WorkingSetPenalty *penalty
    const ProximalIterate *current
    ProximalIterate *point
    const double *direction
    double *update
    double step_length


cdef class ProximalLineSearch:
    """A line search from the iterate `current` along `direction`, with its result in `trial`.

    A subclass allocates the vectors and chooses the direction.
    """

    cdef int evaluate(self, ProximalIterate *point) except -1:
        """Compute all fields of `point` from `point.W`, in one pass over the working set."""
        point.loss = self.X.evaluate(point.W, point.gradient)
        self.n_passes += 1
        self.are_residuals_current = point == &self.current
        self.compute_penalty_and_subgradient(point)
        return 0

    cdef int compute_penalty_and_subgradient(self, ProximalIterate *point) except -1:
        """Set `point.penalty` and `point.subgradient` from `point.W` and `point.gradient`."""
        cdef Operands operands = Operands(&self.penalty, NULL, point, NULL, NULL, 0)
        point.penalty = loop_over_groups(self, fill_subgradient, &operands).sums[0]
        return 0

    cdef int refresh_residuals(self) except -1:
        """Evaluate `current` again if the residuals in X belong to another point."""
        return 0 if self.are_residuals_current else self.evaluate(&self.current)

    cdef void accept_trial(self) noexcept:
        """Swap `current` and `trial`. `trial` must be the point that was evaluated last."""
        self.current, self.trial = self.trial, self.current
        self.are_residuals_current = True

    cdef LineSearchResult find_step_length(self, int max_trials, double *scratch) except *:
        """Search along `direction`, and on success leave the new point in `trial`.

        The full step needs only the Armijo condition. A shorter step also needs the Wolfe
        condition, unless `max_trials` is reached. `scratch` has one element per coefficient.
        """
        cdef Operands operands = Operands(
            &self.penalty, &self.current, &self.current, NULL, self.direction, 0)
        cdef Reduction changes = loop_over_groups(self, sum_changes, &operands)
        cdef double predicted_change = changes.sums[1] + self.penalty.strength * changes.sums[0]
        if not predicted_change < 0:
            return LineSearchResult(False, 0, 0)

        # The first trial either succeeds or sets the upper end of the bracket.
        cdef double lower = 0, lower_change = 0, lower_slope = predicted_change
        cdef double upper = 1, upper_change = 0, upper_slope = 0
        cdef double step_length = 1, change, slope, secant_slope
        cdef bint has_sufficient_decrease
        cdef int n_trials
        for n_trials in range(1, max_trials + 1):
            change = evaluate_step(self, step_length, scratch)
            has_sufficient_decrease = change <= ARMIJO_CONSTANT * step_length * predicted_change
            if has_sufficient_decrease and n_trials == 1:
                return LineSearchResult(True, n_trials, -change)
            slope = compute_left_derivative(self, &self.trial)
            if not has_sufficient_decrease:
                upper, upper_change, upper_slope = step_length, change, slope
            elif slope >= WOLFE_CONSTANT * predicted_change or n_trials == max_trials:
                return LineSearchResult(True, n_trials, -change)
            else:
                lower, lower_change, lower_slope = step_length, change, slope
            secant_slope = (upper_change - lower_change) / (upper - lower)
            step_length = lower + (upper - lower) * interpolate_bracket(
                lower_slope, secant_slope, upper_slope, step_length == upper)
        if lower == 0:
            return LineSearchResult(False, max_trials, 0)
        change = evaluate_step(self, lower, scratch)
        return LineSearchResult(True, max_trials, -change)


cdef inline Reduction loop_over_groups(ProximalLineSearch search, LoopBody body,
                                       Operands *operands) except *:
    return search.X.loop.reduce(body, operands, search.penalty.n_group_indices,
                                estimate_group_loop_cycles(&search.penalty))


cdef void fill_subgradient(void *context, Index first, Index last, Reduction *out) noexcept nogil:
    """Fill `point.subgradient`, and sum the penalty at strength 1."""
    cdef const WorkingSetPenalty *penalty = (<Operands *>context).penalty
    cdef ProximalIterate *point = (<Operands *>context).point
    cdef Index group, column, k, index
    cdef double l1_weight, coef_norm, gradient_norm, coef_scale, gradient_scale, total = 0
    for group in range(first, last):
        l1_weight = penalty.strength * penalty.lasso[group]
        coef_norm = compute_group_norm(penalty, group, point.W)
        if coef_norm > 0:
            total += coef_norm * (penalty.lasso[group] + penalty.ridge[group] * coef_norm / 2)
            coef_scale = l1_weight / coef_norm + penalty.strength * penalty.ridge[group]
            gradient_scale = 1
        else:
            gradient_norm = compute_group_norm(penalty, group, point.gradient)
            coef_scale = 0
            gradient_scale = 1 - l1_weight / gradient_norm if gradient_norm > l1_weight else 0
        if not penalty.has_groups:
            point.subgradient[group] = (
                gradient_scale * point.gradient[group] + coef_scale * point.W[group])
            if penalty.has_bounds and is_bound_active(point.W[group], point.subgradient[group],
                                                      penalty.lower[group], penalty.upper[group]):
                point.subgradient[group] = 0
            continue
        for column in range(group, group + penalty.group_column_counts[group]):
            for k in range(penalty.n_outputs_per_group):
                index = column + k * penalty.n_group_indices
                point.subgradient[index] = (
                    gradient_scale * point.gradient[index] + coef_scale * point.W[index])
    out.sums[0] = total


cdef void sum_changes(void *context, Index first, Index last, Reduction *out) noexcept nogil:
    """Sum the changes of the penalty and the loss for the step `update` from `current`.

    `out.sums[0]` is the change of the penalty at strength 1. `out.sums[1]` and `out.sums[2]` are
    the changes of the loss that the gradients at `current` and at `point` predict.
    """
    cdef const Operands *operands = <Operands *>context
    cdef const WorkingSetPenalty *penalty = operands.penalty
    cdef Index group
    cdef double total = 0
    for group in range(first, last):
        total += compute_group_penalty_change(penalty, group, operands.current.W, operands.update)
    out.sums[0] = total
    # The inner products do not depend on the groups, so they use a contiguous coefficient range.
    cdef Index start = first * penalty.n_outputs_per_group
    cdef Index size = (last - first) * penalty.n_outputs_per_group
    out.sums[1] = dot(operands.current.gradient + start, operands.update + start, size)
    if operands.point != operands.current:
        out.sums[2] = dot(operands.point.gradient + start, operands.update + start, size)


cdef void sum_left_derivative(void *context, Index first, Index last,
                              Reduction *out) noexcept nogil:
    cdef const WorkingSetPenalty *penalty = (<Operands *>context).penalty
    cdef const ProximalIterate *point = (<Operands *>context).point
    cdef const double *direction = (<Operands *>context).direction
    cdef Index group
    cdef double total = 0
    for group in range(first, last):
        if point.W[group] != 0 and not is_interior(penalty, group, point.W[group]):
            # `subgradient` is 0 at an active bound, but F has a slope on the feasible side.
            total += direction[group] * (
                point.gradient[group] + compute_penalty_derivative(penalty, group, point.W[group]))
        elif compute_group_norm(penalty, group, point.W) > 0:
            total += compute_group_dot(penalty, group, point.subgradient, direction)
        else:
            total += (compute_group_dot(penalty, group, point.gradient, direction)
                      - penalty.strength * penalty.lasso[group]
                      * compute_group_norm(penalty, group, direction))
    out.sums[0] = total


cdef double compute_left_derivative(ProximalLineSearch search, ProximalIterate *point) except? -1:
    """Return the left derivative of F along `search.direction` at `point`."""
    cdef Operands operands = Operands(&search.penalty, NULL, point, search.direction, NULL, 0)
    return loop_over_groups(search, sum_left_derivative, &operands).sums[0]


cdef void fill_trial_point(void *context, Index first, Index last, Reduction *_) noexcept nogil:
    cdef Operands operands = (<Operands *>context)[0]
    cdef Index i
    for i in range(first, last):
        operands.update[i] = operands.step_length * operands.direction[i]
        operands.point.W[i] = operands.current.W[i] + operands.update[i]
    if operands.penalty.has_bounds:
        for i in range(first, last):
            operands.point.W[i] = add_step(
                operands.penalty, i, operands.current.W[i], operands.update[i])


cdef double evaluate_step(ProximalLineSearch search, double step_length,
                          double *update) except? -1:
    """Evaluate `trial` at `step_length` along the direction, and return the change of F.

    `update` receives the change of W.
    """
    cdef ProximalIterate *current = &search.current
    cdef ProximalIterate *trial = &search.trial
    cdef Operands operands = Operands(
        &search.penalty, current, trial, search.direction, update, step_length)
    cdef Index size = search.X.n_coefficients
    search.X.loop.reduce(fill_trial_point, &operands, size, 4.0 * size)
    search.evaluate(trial)
    cdef Reduction changes = loop_over_groups(search, sum_changes, &operands)
    # By convexity, the change of the loss lies between these bounds. Their mean is more accurate
    # than the computed difference if they are close, or if that difference violates them.
    cdef double lower_bound = changes.sums[1]
    cdef double upper_bound = changes.sums[2]
    cdef double loss_change = trial.loss - current.loss
    if not isfinite(loss_change):
        return INFINITY
    if (upper_bound - lower_bound < RELATIVE_LOSS_ROUNDOFF * current.loss
            or not lower_bound <= loss_change <= upper_bound):
        loss_change = (lower_bound + upper_bound) / 2
    return loss_change + search.penalty.strength * changes.sums[0]


cdef double interpolate_bracket(double lower_slope, double secant_slope, double upper_slope,
                                bint was_too_long) noexcept:
    """Return the next trial as a fraction of the bracket, from the intersection of its tangents.

    The tangents at the ends intersect at 0.5 if F is quadratic. An outlier makes F nearly
    piecewise linear, with the breakpoint at the intersection. Just before that breakpoint, F is
    a linear function plus an exponential.
    """
    cdef double intersection = (upper_slope - secant_slope) / (upper_slope - lower_slope)
    cdef double slope_ratio = 1 - upper_slope / lower_slope
    if not 1e-12 < intersection < 1:
        return 0.1
    if not was_too_long:
        return intersection
    if fabs(intersection - 0.5) < 0.1:
        return min(1 / slope_ratio, 0.9)
    if intersection > 0.5:
        return max(1 - (1 - intersection) * max(log(slope_ratio), 1.0), 0.5)
    return intersection
