"""A sparse correction of the residuals that tightens the duality gap of a group lasso.

The gap is linear in the error of each group's gradient norm |g|, but quadratic in all other errors.
That gives one equation per group, regardless of the number of classes. A *term* transfers an
amount c of one row's probability from its top class to another class. It increases the gap by
about c^2 / (2 w), where 1 / w = 1 / (s p) + 1 / (s p') for the row weight s and the two classes'
probabilities. On a sample of terms with large w, weighted least squares finds the amounts that
solve the equations with the minimum increase.
"""
cimport numpy as cnp
from libc.math cimport INFINITY, fabs, sqrt
from libc.string cimport memcpy

from softlogit.fitting.lasso.lasso_gap cimport compute_working_set_gap_bound
from softlogit.kernels.linalg.blas1 cimport axpy, dot
from softlogit.kernels.linalg.cholesky_update cimport UpdatableCholesky, solve_cholesky
from softlogit.kernels.linalg.normal_equations cimport factorize_normal_equations
from softlogit.kernels.linalg.quickselect cimport select_kth_largest
from softlogit.kernels.runtime.allocation cimport allocate_owned_doubles, allocate_owned_zeros
from softlogit.kernels.runtime.parallel cimport round_up
from softlogit.kernels.working_set.base cimport hash_to_uniform, supports_dual_correction
from softlogit.objective.proximal cimport WorkingSetPenalty, compute_group_norm

cnp.import_array()

cdef double MIN_TERMS_PER_EQUATION = 4
# The equations are linearized, so each iteration removes the second-order error of the last one.
cdef int MAX_ITERATIONS = 4
# A group at 0 has an equation if its gradient norm exceeds this fraction of its L1 weight, because
# the correction could make it infeasible.
cdef double BINDING_FRACTION = 0.997
cdef double RELATIVE_RESIDUAL_ROUNDOFF = 1e-14
cdef double NORMAL_EQUATIONS_JITTER = 1e-12


cdef double estimate_correction_cycles(WorkingSet working_set) noexcept:
    """Return the cost of `compute_dual_correction`, or infinity if it is not applicable.

    It requires a group lasso, row access to X, enough terms and enough memory.
    """
    cdef WorkingSetMatrix X = working_set.X
    cdef const WorkingSetPenalty *penalty = &working_set.proximal_solver.penalty
    cdef double n_equations = X.n_outputs, n_terms
    cdef Index group
    if not supports_dual_correction(X):
        return INFINITY
    for group in range(penalty.n_group_indices):
        if compute_group_norm(penalty, group, working_set.proximal_solver.current.W) > 0:
            n_equations += 1
    n_terms = choose_term_count(X, n_equations)
    if n_terms < 1.5 * n_equations:
        return INFINITY
    if n_terms * (n_equations + X.n_working_features) > working_set.proximal_solver.max_entries:
        return INFINITY
    cdef double factorization_cycles = n_equations * n_equations * (n_equations / 30 + 10)
    cdef double sampling_cycles = 15.0 * X.n_rows * X.n_outputs
    return n_terms * estimate_term_cycles(X, n_equations) + factorization_cycles + sampling_cycles


cdef inline double estimate_term_cycles(WorkingSetMatrix X, double n_equations) noexcept:
    return n_equations * (0.08 * n_equations + 2) + 13 * X.n_working_features + 50


cdef inline double choose_term_count(WorkingSetMatrix X, double n_equations) noexcept:
    """Return the number of terms to sample for `n_equations` equations.

    More terms reduce the divergence, so the count is raised until the terms cost half a pass over
    X.
    """
    cdef double max_count_in_budget = X.pass_cycles / 2 / estimate_term_cycles(X, n_equations)
    return min(max(MIN_TERMS_PER_EQUATION * n_equations, max_count_in_budget),
               X.n_rows * (X.n_outputs - 1.0))


cdef void compute_weighted_probabilities(WorkingSetMatrix X, Index k, double *out) noexcept:
    """Write to `out` a lower bound on each row's weight s times its probability p of class `k`.

    It is recovered from the residual s (p - t), minus a margin for the roundoff of that residual.
    """
    cdef const double *residuals = X.residuals + k * X.stride
    cdef const double *targets = X.targets + k * X.stride if X.targets else out
    cdef double label_weight = (1 - RELATIVE_RESIDUAL_ROUNDOFF) * (1 - X.smoothing)
    cdef double uniform_weight = (1 - RELATIVE_RESIDUAL_ROUNDOFF) * X.smoothing / X.n_outputs
    cdef double label = k
    cdef Index row
    if not X.targets:
        for row in range(X.n_rows):
            out[row] = 1.0 if X.labels[row] == label else 0.0
    for row in range(X.n_rows):
        out[row] = residuals[row] + (label_weight * targets[row] + uniform_weight) * (
            X.weights[row] if X.weights else 1)


cdef double find_priority_threshold(const double *priorities, Index n_rows, Index n_selected,
                                    double *scratch) noexcept:
    """Return the value that `n_selected` of the `priorities` exceed, or 0 if too few are positive.

    The priorities above the mean are searched first. `scratch` has `n_rows` + 1 elements.
    """
    cdef double total = 0, cutoff
    cdef Index row, n_above
    for row in range(n_rows):
        total += priorities[row]
    cutoff = max(total / n_rows, 0.0)
    while True:
        n_above = 0
        for row in range(n_rows):  # This filter has no branch, which would be unpredictable.
            scratch[n_above] = priorities[row]
            n_above += priorities[row] > cutoff
        if n_above > n_selected:
            return select_kth_largest(scratch, n_above, n_selected)
        if not cutoff > 0:
            return 0
        cutoff = 0


cdef void find_top_classes(DualCorrection *correction, WorkingSetMatrix X,
                           double *probabilities) noexcept:
    """Fill the zeroed `top_classes` and `top_probabilities`. `probabilities` is scratch memory."""
    cdef Index *top_classes = correction.top_classes
    cdef double *top_probabilities = correction.top_probabilities
    cdef Index row, k
    for k in range(X.n_outputs):
        compute_weighted_probabilities(X, k, probabilities)
        for row in range(X.n_rows):
            # The multiplication replaces a branch, which would be unpredictable.
            top_classes[row] += (k - top_classes[row]) * (
                probabilities[row] > top_probabilities[row])
            top_probabilities[row] = max(top_probabilities[row], probabilities[row])


cdef int sample_terms(DualCorrection *correction, WorkingSetMatrix X, list arrays) except -1:
    """Draw a priority sample (Duffield, Lund and Thorup) of terms, stratified by class."""
    cdef Index n_rows = X.n_rows, n_terms = 0, row, k
    cdef Index terms_per_class = min(
        <Index>choose_term_count(X, correction.n_equations) // X.n_outputs + 1, n_rows)
    cdef Index max_terms = terms_per_class * X.n_outputs
    cdef double threshold, probability

    cdef double *memory = allocate_owned_doubles(arrays, 5 * n_rows + 1 + 3 * max_terms)
    cdef double *probabilities = memory
    cdef double *priorities = memory + n_rows
    correction.top_probabilities = memory + 2 * n_rows
    correction.top_classes = <Index *>(memory + 3 * n_rows)
    cdef double *scratch = memory + 4 * n_rows
    correction.term_probabilities = scratch + n_rows + 1
    correction.sqrt_weights = correction.term_probabilities + max_terms
    correction.amounts = correction.sqrt_weights + max_terms
    correction.rows = <int64_t *>allocate_owned_zeros(arrays, max_terms, sizeof(int64_t))
    correction.classes = <Index *>allocate_owned_zeros(arrays, max_terms, sizeof(Index))

    find_top_classes(correction, X, probabilities)
    for k in range(X.n_outputs):
        compute_weighted_probabilities(X, k, probabilities)
        for row in range(n_rows):
            priorities[row] = (probabilities[row] * (k != correction.top_classes[row])
                               / (0.01 + hash_to_uniform(k * n_rows + row)))
        threshold = find_priority_threshold(priorities, n_rows, terms_per_class, scratch)
        for row in range(n_rows):
            if priorities[row] > max(threshold, 0.0):
                probability = probabilities[row]
                correction.rows[n_terms] = row
                correction.classes[n_terms] = k
                correction.term_probabilities[n_terms] = probability
                correction.sqrt_weights[n_terms] = sqrt(
                    probability / (1 + probability / correction.top_probabilities[row]))
                n_terms += 1

    correction.n_terms = n_terms
    correction.stride = round_up(X.n_working_features + 8, 8)
    correction.X_rows = allocate_owned_doubles(arrays, n_terms * correction.stride)
    X.read_rows(correction.rows, n_terms, correction.X_rows, correction.stride)
    return 0


cdef void assign_equations(DualCorrection *correction, WorkingSet working_set,
                           double *directions) noexcept:
    """Assign an equation to each intercept and to each group whose dual constraint is binding.

    `directions` receives the normalized gradient of each such group, and 0 for other groups.
    """
    cdef WorkingSetMatrix X = working_set.X
    cdef const WorkingSetPenalty *penalty = &working_set.proximal_solver.penalty
    cdef const double *W = working_set.proximal_solver.current.W
    cdef Index group, column, k, index, n_equations = 0
    cdef double gradient_norm
    cdef bint is_binding
    for group in range(penalty.n_group_indices):
        gradient_norm = compute_group_norm(penalty, group, correction.gradient)
        is_binding = gradient_norm > 0 and penalty.lasso[group] > 0 and (
            compute_group_norm(penalty, group, W) > 0
            or gradient_norm > BINDING_FRACTION * penalty.strength * penalty.lasso[group])
        for column in range(group, group + penalty.group_column_counts[group]):
            for k in range(penalty.n_outputs_per_group):
                index = column + k * penalty.n_group_indices
                correction.equation_indices[index] = n_equations if is_binding else -1
                directions[index] = correction.gradient[index] / gradient_norm if is_binding else 0
        if is_binding:
            n_equations += 1
    if X.has_intercept:
        for k in range(X.n_outputs):
            correction.equation_indices[X.starts[k + 1] - 1] = n_equations
            n_equations += 1
    correction.n_equations = n_equations


cdef void compute_equation_errors(const DualCorrection *correction, WorkingSet working_set,
                                  double *errors) noexcept:
    """Write the target minus the current value of each equation to `errors`.

    For a group at 0, the target is only an upper bound on the gradient norm.
    """
    cdef WorkingSetMatrix X = working_set.X
    cdef const WorkingSetPenalty *penalty = &working_set.proximal_solver.penalty
    cdef Index group, equation, k, intercept_index
    cdef double coef_norm, target, error
    for group in range(penalty.n_group_indices):
        equation = correction.equation_indices[group]
        if penalty.group_column_counts[group] and penalty.lasso[group] > 0 and equation >= 0:
            coef_norm = compute_group_norm(penalty, group, working_set.proximal_solver.current.W)
            target = penalty.strength * (penalty.lasso[group] + penalty.ridge[group] * coef_norm)
            error = target - compute_group_norm(penalty, group, correction.gradient)
            errors[equation] = error if coef_norm > 0 else min(error, 0.0)
    if X.has_intercept:
        for k in range(X.n_outputs):
            intercept_index = X.starts[k + 1] - 1
            equation = correction.equation_indices[intercept_index]
            errors[equation] = -correction.gradient[intercept_index]


cdef inline void fill_jacobian_row(const DualCorrection *correction, WorkingSetMatrix X, Index term,
                                   const double *directions, double *out) noexcept:
    """Add to the zeroed `out` the change of each equation for an amount sqrt(w) of `term`.

    Coefficients without an equation write to out[-1], which must be padding.
    """
    cdef const double *x = correction.X_rows + term * correction.stride
    cdef const Index *equation_indices = correction.equation_indices
    cdef Index class_start = X.starts[correction.classes[term]], column
    cdef Index top_class_start = X.starts[correction.top_classes[correction.rows[term]]]
    cdef double sqrt_weight = correction.sqrt_weights[term]
    for column in range(X.n_working_features):
        out[equation_indices[column]] += sqrt_weight * x[column] * (
            directions[class_start + column] - directions[top_class_start + column])
    out[equation_indices[class_start + X.n_working_features]] = sqrt_weight
    out[equation_indices[top_class_start + X.n_working_features]] = -sqrt_weight


cdef inline void add_to_gradient(DualCorrection *correction, WorkingSetMatrix X, Index term,
                                 double amount) noexcept:
    cdef const double *x = correction.X_rows + term * correction.stride
    cdef Index top_class = correction.top_classes[correction.rows[term]]
    cdef Index n_columns = X.n_working_features + 1
    axpy(correction.gradient + X.starts[correction.classes[term]], amount, x, n_columns)
    axpy(correction.gradient + X.starts[top_class], -amount, x, n_columns)


cdef inline double bound_divergence_term(double change, double probability) noexcept:
    """Return a bound on the divergence from adding `change` to a weighted `probability`.

    It uses (1 + x) log(1 + x) - x <= x^2 (1 + |x|) / 2 for x = change / probability >= -1.
    """
    if not change >= -probability:
        return INFINITY
    return change * change / (2 * probability) * (1 + fabs(change) / probability)


cdef double bound_divergence(const DualCorrection *correction, double *top_changes) noexcept:
    """Return a bound on the KL divergence of the corrected probabilities from the model's.

    `top_changes` is scratch memory with a zero for each row of X, and is zero again on return.
    """
    cdef double total = 0
    cdef Index term, row
    for term in range(correction.n_terms):
        top_changes[correction.rows[term]] -= correction.amounts[term]
    for term in range(correction.n_terms):
        row = correction.rows[term]
        total += bound_divergence_term(
            correction.amounts[term], correction.term_probabilities[term])
        total += bound_divergence_term(top_changes[row], correction.top_probabilities[row])
        top_changes[row] = 0  # Each row is counted once.
    return total


cdef double compute_dual_correction(DualCorrection *correction, const DualProblem *dual,
                                    WorkingSet working_set, double target_bound,
                                    list arrays) except -1:
    """Compute `correction` at the current iterate, and return its gap bound on the working set.

    The iteration stops once the bound is within `target_bound`, or cannot become so. `arrays` owns
    the memory that `correction` points to.
    """
    cdef WorkingSetMatrix X = working_set.X
    cdef double *directions = allocate_owned_doubles(arrays, 2 * X.n_coefficients + X.n_rows)
    cdef double *row_scratch = directions + 2 * X.n_coefficients
    cdef double bound = INFINITY, amount
    cdef Index term
    working_set.proximal_solver.refresh_residuals()
    correction.gradient = directions + X.n_coefficients
    correction.equation_indices = <Index *>allocate_owned_zeros(
        arrays, X.n_coefficients, sizeof(Index))
    memcpy(correction.gradient, working_set.proximal_solver.current.gradient,
           X.n_coefficients * sizeof(double))
    assign_equations(correction, working_set, directions)
    sample_terms(correction, X, arrays)

    # One allocation holds a padding row, the Jacobian, the Cholesky factor and the solution.
    cdef Index n_equations = correction.n_equations, n_terms = correction.n_terms
    cdef Index stride = round_up(n_equations + 1, 8) | 8
    cdef double *jacobian = allocate_owned_doubles(
        arrays, (n_terms + n_equations + 2) * stride) + stride
    cdef UpdatableCholesky cholesky_factor = UpdatableCholesky(
        0, stride, jacobian + n_terms * stride, NULL)
    cdef double *multipliers = cholesky_factor.L + n_equations * stride
    for term in range(n_terms):
        fill_jacobian_row(correction, X, term, directions, jacobian + term * stride)
    factorize_normal_equations(
        &cholesky_factor, jacobian, n_terms, n_equations, NORMAL_EQUATIONS_JITTER)

    for _ in range(MAX_ITERATIONS):
        compute_equation_errors(correction, working_set, multipliers)
        solve_cholesky(&cholesky_factor, multipliers)
        for term in range(n_terms):
            amount = correction.sqrt_weights[term] * dot(
                jacobian + term * stride, multipliers, n_equations)
            correction.amounts[term] += amount
            add_to_gradient(correction, X, term, amount)
        correction.divergence = bound_divergence(correction, row_scratch)
        if not correction.divergence < INFINITY:
            return INFINITY
        bound = correction.divergence + compute_working_set_gap_bound(
            dual, working_set, correction.gradient)
        if bound <= target_bound or correction.divergence > target_bound:
            break
    return bound


cdef void add_to_residuals(const DualCorrection *correction, WorkingSetMatrix X,
                           double sign) noexcept:
    """Apply `correction` to `X.residuals` if `sign` is 1, or revert it if `sign` is -1."""
    cdef Index term, row
    cdef double amount
    for term in range(correction.n_terms):
        row = correction.rows[term]
        amount = sign * correction.amounts[term]
        X.residuals[correction.classes[term] * X.stride + row] += amount
        X.residuals[correction.top_classes[row] * X.stride + row] -= amount
