"""A bound on F - F* for a lasso, from residuals that are scaled to be dual feasible.

The dual point is alpha P + (1 - alpha - delta) T + delta q, for the predicted probabilities P and
the targets T. The probabilities q cancel the intercept's gradient g. They differ from the class
proportions by at most g / (delta sum(s)), where s are the row weights.

Bounds on the coefficients are part of the penalty, so they change only its convex conjugate.
"""
from libc.math cimport INFINITY, copysign, fabs, isfinite, sqrt

from softlogit.fitting.lasso.working_set cimport compute_norm
from softlogit.kernels.linalg.blas1 cimport dot
from softlogit.kernels.runtime.primitives cimport Index
from softlogit.kernels.working_set.range_loop cimport Reduction
from softlogit.objective.proximal cimport (
    WorkingSetPenalty,
    estimate_group_loop_cycles,
    compute_group_dot,
    compute_group_norm,
    is_bound_active,
)

cdef struct GapTerms:
    double delta
    double intercept_gradient_norm  # |g| / sum(s).
    double alpha  # The largest scale at which all groups added so far are feasible.
    double penalty
    double coef_dot_gradient
    double ridge_conjugate  # The convex conjugate of the penalty at alpha = 1 - delta.
    # With bounds, the conjugate at a feasible scale is not 0. It is at most the linear function of
    # alpha that has these values at 0 and at 1 - delta.
    double conjugate_at_zero, conjugate_at_max_scale

cdef struct Operands:
    # The arguments of the loop over the groups of the working set.
    const DualProblem *dual
    void *X
    const WorkingSetPenalty *penalty
    const double *W
    const double *gradient
    GapTerms initial_terms


cdef inline GapTerms initialize_gap_terms(const DualProblem *dual, WorkingSetMatrix X,
                                          const double *intercept_gradient) noexcept:
    """Return the terms that depend only on `intercept_gradient`, of shape (n_outputs,)."""
    cdef Index k
    cdef double delta = 0, gradient_norm = 0, total_weight = 0
    if X.has_intercept and not dual.has_unpenalized:
        if X.n_outputs == 1:
            delta = max(delta, intercept_gradient[0] / dual.class_totals[1])
            delta = max(delta, -intercept_gradient[0] / dual.class_totals[0])
        else:
            for k in range(X.n_outputs):
                delta = max(delta, intercept_gradient[k] / dual.class_totals[k])
        for k in range(X.n_classes):
            total_weight += dual.class_totals[k]
        gradient_norm = compute_norm(intercept_gradient, X.n_outputs) / total_weight
    return GapTerms(delta, gradient_norm, 1 - delta, 0, 0, 0, 0, 0)


cdef void compute_gradient_bounds(DualProblem *dual, WorkingSetMatrix X,
                                  bint uses_features) noexcept:
    """Fill `dual.gradient_bounds` from `X.gradient` at the initial point.

    `uses_features` is True if bounds force some coefficients of that point to be nonzero.
    """
    cdef GapTerms terms = initialize_gap_terms(dual, X, X.gradient + X.n_features * X.n_outputs)
    cdef Index j
    for j in range(X.n_features):
        if X.has_offset or uses_features:
            # The initial point does not predict the class proportions. This bound holds anywhere.
            dual.gradient_bounds[j] = sqrt(2) * X.column_l1_norms[j]
        else:
            dual.gradient_bounds[j] = (
                X.gradient_norms[j] + terms.intercept_gradient_norm * X.column_l1_norms[j])


cdef inline double compute_gradient_margin(const DualProblem *dual, WorkingSetMatrix X,
                                           const GapTerms *terms, Index feature) noexcept nogil:
    """Return a bound on what delta q adds to the gradient norm of a group of `feature`."""
    return (terms.delta * dual.gradient_bounds[feature]
            + terms.intercept_gradient_norm * X.column_l1_norms[feature])


cdef inline void add_group_terms(GapTerms *terms, double coef_norm, double gradient_norm,
                                 double coef_dot_gradient, double l1_weight, double l2_weight,
                                 double gradient_margin) noexcept nogil:
    """Add one group to `terms`. The gradient of an unpenalized group is assumed to be 0."""
    cdef double violation = (1 - terms.delta) * gradient_norm + gradient_margin - l1_weight
    if coef_norm > 0 and (l1_weight > 0 or terms.delta > 0):
        terms.penalty += coef_norm * (l1_weight + l2_weight * coef_norm / 2)
        terms.coef_dot_gradient += coef_dot_gradient
    if l1_weight > 0 and violation > 0:
        terms.ridge_conjugate += violation * violation / (2 * l2_weight)
        if terms.alpha * gradient_norm + gradient_margin > l1_weight:
            terms.alpha = (l1_weight - gradient_margin) / gradient_norm


cdef inline double compute_conjugate(double slope, double l1_weight, double l2_weight, double lower,
                                     double upper) noexcept nogil:
    """Return the maximum of slope w - l1_weight |w| - l2_weight w^2 / 2 on [lower, upper]."""
    cdef double excess = fabs(slope) - l1_weight
    cdef double coef = copysign(excess / l2_weight, slope) if excess > 0 else 0
    coef = min(max(coef, lower), upper)
    if not isfinite(coef):
        return INFINITY
    return coef * (slope - copysign(l1_weight, coef) - l2_weight * coef / 2)


cdef inline double compute_max_conjugate(double slope, double margin, double l1_weight,
                                         double l2_weight, double lower,
                                         double upper) noexcept nogil:
    """Return the maximum of the conjugate within `margin` of `slope`, which is at an endpoint."""
    return max(compute_conjugate(slope - margin, l1_weight, l2_weight, lower, upper),
               compute_conjugate(slope + margin, l1_weight, l2_weight, lower, upper))


cdef inline void add_bounded_terms(GapTerms *terms, double coef, double gradient, double l1_weight,
                                   double l2_weight, double margin, double lower,
                                   double upper) noexcept nogil:
    """Add one coefficient, which is restricted to [lower, upper], to `terms`.

    If it has no penalty and an infinite bound, its gradient is assumed to be 0.
    """
    if l1_weight == 0 and l2_weight == 0 and not isfinite(upper - lower):
        add_group_terms(terms, fabs(coef), fabs(gradient), coef * gradient, 0, 0, margin)
        return
    cdef double slope = -(1 - terms.delta) * gradient, null_coef, null_conjugate
    cdef double conjugate = compute_max_conjugate(slope, margin, l1_weight, l2_weight, lower, upper)
    terms.penalty += fabs(coef) * (l1_weight + l2_weight * fabs(coef) / 2)
    terms.coef_dot_gradient += coef * gradient
    terms.ridge_conjugate += conjugate
    if l1_weight == 0 and l2_weight > 0:
        terms.alpha = 0  # Scaling cannot make the conjugate of a ridge linear.
    elif l1_weight == 0 or is_bound_active(coef, gradient, lower, upper):
        # The conjugate is convex in alpha, so its chord is an upper bound.
        terms.conjugate_at_zero += compute_max_conjugate(
            0, margin, l1_weight, l2_weight, lower, upper)
        terms.conjugate_at_max_scale += conjugate
    else:
        # For slopes within the L1 weight, the maximizer is the feasible value nearest to 0.
        null_coef = min(max(0.0, lower), upper)
        null_conjugate = fabs(null_coef) * (margin - l1_weight - l2_weight * fabs(null_coef) / 2)
        terms.conjugate_at_zero += null_conjugate
        terms.conjugate_at_max_scale += null_conjugate + slope * null_coef
        if terms.alpha * fabs(gradient) + margin > l1_weight:
            terms.alpha = min(terms.alpha, (l1_weight - margin) / fabs(gradient))


cdef inline double sum_gap_terms(const DualProblem *dual, GapTerms terms, double loss) noexcept:
    """Return the smaller gap of two dual points.

    One is unscaled and includes the ridge's conjugate. The other is scaled so that the conjugate
    is 0, or linear if there are bounds.
    """
    cdef double excess_loss = loss - dual.entropy, gap = excess_loss
    cdef double constant_term = terms.delta * (dual.offset_loss_bound + dual.entropy)
    if terms.delta < 1:
        gap = min(gap, terms.delta * excess_loss + constant_term
                  + (1 - terms.delta) * terms.coef_dot_gradient + terms.ridge_conjugate)
    cdef double conjugate_change = terms.conjugate_at_max_scale - terms.conjugate_at_zero
    if terms.alpha > 0 and isfinite(conjugate_change):
        gap = min(gap, (1 - terms.alpha) * excess_loss + constant_term
                  + terms.alpha * terms.coef_dot_gradient + terms.conjugate_at_zero
                  + terms.alpha / (1 - terms.delta) * conjugate_change)
    return max(gap + terms.penalty, 0.0)


cdef void add_working_set_terms(void *context, Index first, Index last,
                                Reduction *out) noexcept nogil:
    """Sum the additive GapTerms of the groups [first, last), and find the decrease of alpha."""
    cdef const Operands *operands = <Operands *>context
    cdef const WorkingSetPenalty *penalty = operands.penalty
    cdef const double *W = operands.W
    cdef const double *gradient = operands.gradient
    cdef GapTerms terms = operands.initial_terms
    cdef Index group, feature
    cdef double margin
    for group in range(first, last):
        if not penalty.group_column_counts[group]:
            continue
        feature = (<WorkingSetMatrix>operands.X).features[
            (<WorkingSetMatrix>operands.X).working_set_indices[group]]
        margin = compute_gradient_margin(
            operands.dual, <WorkingSetMatrix>operands.X, &terms, feature)
        if penalty.has_bounds:
            add_bounded_terms(
                &terms, W[group], gradient[group], penalty.strength * penalty.lasso[group],
                penalty.strength * penalty.ridge[group], margin, penalty.lower[group],
                penalty.upper[group])
        else:
            add_group_terms(
                &terms,
                compute_group_norm(penalty, group, W),
                compute_group_norm(penalty, group, gradient),
                compute_group_dot(penalty, group, W, gradient),
                penalty.strength * penalty.lasso[group],
                penalty.strength * penalty.ridge[group],
                margin)
    out.sums[0] = terms.penalty
    out.sums[1] = terms.coef_dot_gradient
    out.sums[2] = terms.ridge_conjugate
    out.sums[3] = terms.conjugate_at_zero
    out.sums[4] = terms.conjugate_at_max_scale
    out.maximum = operands.initial_terms.alpha - terms.alpha


cdef double compute_working_set_gap_bound(const DualProblem *dual, WorkingSet working_set,
                                          const double *gradient) except? -1:
    """Return the duality gap of the problem restricted to the working set.

    `gradient` is the loss gradient on the working set.
    """
    cdef WorkingSetMatrix X = working_set.X
    cdef const WorkingSetPenalty *penalty = &working_set.proximal_solver.penalty
    cdef const double *W = working_set.proximal_solver.current.W
    cdef double *intercept_gradient = X.bias  # This buffer is unused between evaluations.
    cdef Index k
    for k in range(X.n_outputs):
        intercept_gradient[k] = gradient[X.starts[k + 1] - 1]
    cdef GapTerms terms = initialize_gap_terms(dual, X, intercept_gradient)
    cdef Operands operands = Operands(dual, <void *>X, penalty, W, gradient, terms)
    cdef Reduction totals = X.loop.reduce(add_working_set_terms, &operands, penalty.n_group_indices,
                                          2 * estimate_group_loop_cycles(penalty))
    terms.penalty = totals.sums[0]
    terms.coef_dot_gradient = totals.sums[1]
    terms.ridge_conjugate = totals.sums[2]
    terms.conjugate_at_zero = totals.sums[3]
    terms.conjugate_at_max_scale = totals.sums[4]
    terms.alpha -= totals.maximum
    return sum_gap_terms(dual, terms, working_set.proximal_solver.current.loss)


cdef double compute_full_gap_bound(const DualProblem *dual, WorkingSet working_set,
                                   const double *gradient, const double *gradient_norms) noexcept:
    """Return the duality gap over all features at `working_set.W`.

    `gradient` has shape (n_features + 1, n_outputs), and is assumed to be 0 on unpenalized
    features. `gradient_norms`, unless it is NULL, is used to skip features that are feasible.
    """
    cdef WorkingSetMatrix X = working_set.X
    cdef const double *W = working_set.W
    cdef GapTerms terms = initialize_gap_terms(dual, X, gradient + X.n_features * X.n_outputs)
    cdef double strength = working_set.proximal_solver.penalty.strength, margin, l1_weight
    cdef Index j, index, group_size, column = 0
    for j in range(X.n_features + 1):
        margin = compute_gradient_margin(dual, X, &terms, j)
        l1_weight = strength * working_set.l1_weights[j]
        if j == X.features[column]:
            column += 1
        elif gradient_norms and gradient_norms[j] + margin <= l1_weight:
            continue
        group_size = working_set.group_column_counts[j] * working_set.n_outputs_per_group
        if group_size == 0:
            continue
        for index in range(j * X.n_outputs, j * X.n_outputs + working_set.n_groups_per_feature):
            if working_set.lower_bounds:
                add_bounded_terms(
                    &terms, W[index], gradient[index], l1_weight,
                    strength * working_set.l2_weights[j], margin, working_set.lower_bounds[index],
                    working_set.upper_bounds[index])
                continue
            add_group_terms(
                &terms, compute_norm(W + index, group_size),
                compute_norm(gradient + index, group_size),
                dot(W + index, gradient + index, group_size), l1_weight,
                strength * working_set.l2_weights[j], margin)
    return sum_gap_terms(dual, terms, working_set.proximal_solver.current.loss)


cdef double remove_unpenalized_gradient(WorkingSet working_set, double *gradient,
                                        const double *curvatures, double roundoff) noexcept:
    """Set `gradient` to 0 on the unpenalized coefficients, and return their term of the gap.

    That term is the maximum of gradient'(W - V) over feasible V, so it is infinite unless a bound
    limits the descent. An entry within `roundoff` * sqrt(`curvatures`) counts as 0.
    """
    cdef Index n_outputs = working_set.X.n_outputs, j, index
    cdef double gap = 0
    cdef const double *bounds
    for j in range(working_set.X.n_features + 1):
        if working_set.l1_weights[j] > 0 or (
                working_set.lower_bounds != NULL and working_set.l2_weights[j] > 0):
            continue
        for index in range(j * n_outputs, (j + 1) * n_outputs):
            if not fabs(gradient[index]) <= roundoff * sqrt(curvatures[index]):
                bounds = (
                    working_set.lower_bounds if gradient[index] > 0 else working_set.upper_bounds)
                if not bounds:
                    return INFINITY
                gap += gradient[index] * (working_set.W[index] - bounds[index])
            gradient[index] = 0
    return gap
