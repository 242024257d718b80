"""The proximal Newton subproblem: minimize g'd + d'B d / 2 + penalty(point + d) over d.

If B is implicit, coordinate descent reads the columns of X. If B is stored, sweeps of coordinate
descent identify the support, and Newton steps on the support compute its values. The support
excludes coefficients that equal a bound. `point` may violate the bounds before the first sweep.

A `group` is identified by the index of its first coefficient, as in `objective/proximal.pxd`.
The `cycles` arguments accumulate the estimated CPU cost of the calling thread.
"""
import numpy as np

from libc.math cimport INFINITY, fabs
from libc.string cimport memset

from softlogit.kernels.linalg.blas1 cimport axpy, dot
from softlogit.kernels.linalg.cholesky_update cimport (
    MAX_APPENDED_ROWS,
    UpdatableCholesky,
    append_rows,
    estimate_factorization_cycles,
    estimate_removal_cycles,
    remove_row,
    solve_cholesky,
)
from softlogit.kernels.runtime.primitives cimport Index
from softlogit.kernels.working_set.base cimport WorkingSetMatrix
from softlogit.kernels.working_set.range_loop cimport assign_partitions
from softlogit.objective.proximal cimport (
    WorkingSetPenalty,
    add_step,
    clip_step,
    compute_coordinate_update,
    compute_group_penalty_change,
    compute_group_update,
    compute_group_dot,
    compute_group_norm,
    compute_penalty_derivative,
    is_bound_active,
    is_interior,
)
from softlogit.solvers.proximal.hessian_approximation cimport (
    BLOCK_DIAGONAL,
    CYCLE_COUNTER_STRIDE,
    IMPLICIT,
    RELATIVE_JITTER,
    HessianApproximation,
    HessianBlock,
    count_matrix_entries,
    get_float32_rows,
)

from softlogit.kernels.runtime.tracing import record_work

cdef object FLOAT32_DTYPE = np.dtype(np.float32)
# A solve stops when a sweep contributes at most this fraction of the total decrease.
SWEEP_TOLERANCE = 0.03
cdef double FACTORIZED_SWEEP_TOLERANCE = 1e-6
# The maximum sweep counts for a stored B, an implicit B on wide dense X, and any other implicit B.
cdef int MAX_SWEEPS = 30, MAX_WIDE_SWEEPS = 6, MAX_IMPLICIT_SWEEPS = 2
cdef int MAX_STEP_TRIALS = 8
# The cycles per coefficient of the sweeps and Newton steps on a stored block, excluding the cost of
# its matrix entries.
cdef double CYCLES_PER_COEFFICIENT = 400
cdef Index GROUPS_PER_INTERRUPT_CHECK = 256
# A large prime stride visits each group once, in a pseudorandom order.
cdef Index PRIME_STRIDES[4]
PRIME_STRIDES[:] = [1000003, 15485863, 32452843, 49979687]


cdef class ProximalSubproblem(HessianApproximation):
    """A minimizer of a quadratic model of the loss plus the penalty.

    Independent subproblems are solved in parallel.
    """

    cdef double minimize(self) except -1:
        """Move `point` to the minimizer, and return the estimated cost in cycles.

        The caller sets `point` and `gradient`. The change of `point` is stored in `coef_update`.
        """
        cdef double total_cycles = 0
        cdef int partition
        memset(self.coef_update, 0, self.X.n_coefficients * sizeof(double))
        plan_subproblems(self)
        self.n_group_entries_read = 0
        self.run()
        if self.n_group_entries_read:
            record_work("group entries read", self.n_group_entries_read)
        for partition in range(self.n_partitions):
            total_cycles += self.cycle_counters[CYCLE_COUNTER_STRIDE * partition]
        return total_cycles

    cdef void run_partition(self, int partition) noexcept nogil:
        cdef Index subproblem, k, blocks_per_subproblem = self.n_blocks // self.n_subproblems
        cdef Index n_centered_blocks = blocks_per_subproblem if self.is_centered else 0
        cdef double *cycles = self.cycle_counters + CYCLE_COUNTER_STRIDE * partition
        cycles[0] = 0
        for subproblem in range(self.n_subproblems):
            if self.subproblem_partitions[subproblem] == partition:
                for k in range(subproblem, subproblem + n_centered_blocks):
                    center_gradient(self, self.blocks + k, 1)
                solve_subproblem(self, subproblem, cycles)
                for k in range(subproblem, subproblem + n_centered_blocks):
                    restore_intercept(self, self.blocks + k)


cdef int plan_subproblems(ProximalSubproblem model) except -1:
    """Assign the subproblems to partitions by their estimated costs."""
    cdef WorkingSetMatrix X = model.X
    cdef double *costs = model.subproblem_costs
    cdef double cycles, size
    cdef Index k
    if model.kind == IMPLICIT:
        cycles = 2 * X.sweep_cycles
    else:
        cycles = 2 * count_matrix_entries(X, model.kind) + CYCLES_PER_COEFFICIENT * X.n_coefficients
    model.plan_partitions(FLOAT32_DTYPE, X.n_threads, cycles, model.n_subproblems)
    if model.n_assigned_partitions == model.n_partitions:
        return 0
    model.n_assigned_partitions = model.n_partitions
    for k in range(model.n_subproblems):
        size = model.blocks[k].size
        if model.kind != IMPLICIT:
            costs[k] = size * (2 * size + CYCLES_PER_COEFFICIENT)
        elif X.cumulative_costs:
            costs[k] = X.cumulative_costs[X.starts[k + 1]] - X.cumulative_costs[X.starts[k]]
        else:
            costs[k] = size
    return assign_partitions(
        costs, model.n_subproblems, model.n_partitions, model.subproblem_partitions)


cdef void center_gradient(ProximalSubproblem model, HessianBlock *block,
                          double sign) noexcept nogil:
    """Transform the gradient of `block` to centered columns if `sign` is 1, or back if it is -1."""
    cdef Index intercept_index = block.start + block.size - 1
    axpy(model.gradient + block.start, -sign * model.gradient[intercept_index],
         model.means + block.start, block.size - 1)
    block.centering_shift = 0


cdef void restore_intercept(ProximalSubproblem model, HessianBlock *block) noexcept nogil:
    """Transform the intercept of `block` back to the coordinates of uncentered columns."""
    cdef Index intercept_index = block.start + block.size - 1
    cdef double shift = dot(
        model.means + block.start, model.coef_update + block.start, block.size - 1)
    model.coef_update[intercept_index] -= shift
    model.point[intercept_index] -= shift


cdef inline bint is_wide(WorkingSetMatrix X) noexcept nogil:
    """Return True if X is dense with more columns than rows, which implies correlated columns."""
    return X.supports_row_sampling and X.n_working_features > X.n_rows


cdef void solve_subproblem(ProximalSubproblem model, Index subproblem,
                           double *cycles) noexcept nogil:
    """Run sweeps until they converge, alternating with Newton steps if B is factorized."""
    cdef HessianBlock *block = model.blocks + subproblem
    cdef double decrease, total_decrease = 0
    cdef double tol = FACTORIZED_SWEEP_TOLERANCE if model.has_cholesky_factors else SWEEP_TOLERANCE
    cdef int sweep_index, max_sweeps = MAX_SWEEPS
    cdef Index k
    cdef bint should_continue
    if model.kind == BLOCK_DIAGONAL and not model.has_cholesky_factors:
        memset(model.gradient_changes, 0, model.n_blocks * model.float32_row_length * sizeof(float))
    if model.kind == IMPLICIT:
        for k in range(model.penalty.n_outputs_per_group):
            model.X.reset_logit_update(subproblem + k)
        max_sweeps = MAX_WIDE_SWEEPS if is_wide(model.X) else MAX_IMPLICIT_SWEEPS
    for sweep_index in range(max_sweeps):
        if model.kind == IMPLICIT:
            cycles[0] += model.X.sweep_cycles / model.n_subproblems
        decrease = run_sweep(
            model, subproblem, sweep_index, tol * total_decrease / block.size, cycles)
        total_decrease += decrease
        should_continue = decrease > tol * total_decrease or (
            sweep_index == 0 and model.has_cholesky_factors)
        if not should_continue or model.poll_cancellation():
            return
        if model.has_cholesky_factors:
            total_decrease += take_newton_steps(model, block, cycles)


cdef double run_sweep(ProximalSubproblem model, Index subproblem, int sweep_index,
                      double min_decrease, double *cycles) noexcept nogil:
    """Minimize over each group in turn, and return about twice the decrease of the model.

    An update below `min_decrease` is skipped unless it changes the support.
    """
    cdef const WorkingSetPenalty *penalty = model.penalty
    cdef Index start = model.blocks[subproblem].start, position = 0, group, n_visited
    cdef Index n_groups = model.blocks[subproblem].size
    if penalty.n_outputs_per_group > 1:
        n_groups = penalty.n_group_indices
    cdef bint is_implicit = model.kind == IMPLICIT
    # Cyclic coordinate descent in a fixed order converges slowly on correlated columns.
    cdef bint should_permute = is_wide(model.X) if is_implicit else not model.has_cholesky_factors
    cdef Index stride = PRIME_STRIDES[sweep_index // 2 % 4] % n_groups if should_permute else 1
    cdef double total_decrease = 0
    if sweep_index % 2:
        # Odd sweeps reverse the order, so that a pair of sweeps is a symmetric preconditioner.
        stride = n_groups - stride
        position = stride
    for n_visited in range(1, n_groups + 1):
        if n_visited % GROUPS_PER_INTERRUPT_CHECK == 0 and model.poll_cancellation():
            break
        if position >= n_groups:
            position -= n_groups
        group = start + position
        if penalty.has_groups and penalty.group_column_counts[group] == 0:
            pass  # A categorical feature is updated once, at its first column.
        elif sweep_index == 0 and model.is_factorized[group] and model.point[group] != 0 and (
                is_interior(penalty, group, model.point[group])):
            pass  # The following Newton step updates this group more accurately.
        elif is_implicit and not is_group_active(model, group) and (
                compute_group_norm(penalty, group, model.gradient)
                <= penalty.strength * penalty.lasso[group]):
            pass  # The group is unlikely to enter, and checking costs as much as an update.
        elif is_implicit and penalty.has_bounds and is_bound_active(
                model.point[group],
                model.gradient[group]
                + compute_penalty_derivative(penalty, group, model.point[group]),
                penalty.lower[group], penalty.upper[group]):
            pass  # The coefficient is unlikely to leave its bound.
        else:
            total_decrease += update_at(
                model, subproblem, group, min_decrease, model.group_scratch, cycles)
        position += stride
    return total_decrease


cdef double update_at(ProximalSubproblem model, Index subproblem, Index group, double min_decrease,
                      double *scratch, double *cycles) noexcept nogil:
    """Minimize over `group`, and return about twice the decrease of the model.

    `scratch` has 4 * `max_group_size` elements.
    """
    if model.penalty.has_groups:
        return update_group(model, group, min_decrease, scratch, cycles)
    return update_coefficient(model, subproblem, group, min_decrease, cycles)


cdef inline double update_coefficient(ProximalSubproblem model, Index k, Index index,
                                      double min_decrease, double *cycles) noexcept nogil:
    """Minimize over coefficient `index` of block `k`, and return about twice the decrease."""
    cdef const WorkingSetPenalty *penalty = model.penalty
    cdef double value = model.point[index], update
    cdef double decrease = compute_coordinate_update(
        penalty.strength * penalty.lasso[index], penalty.strength * penalty.ridge[index], value,
        compute_partial_derivative(model, k, index), model.diagonal[index], &update)
    if penalty.has_bounds and not (
            is_interior(penalty, index, value) and is_interior(penalty, index, value + update)):
        update = clip_step(penalty, index, value, update)
        if update != 0:
            apply_update(model, k, index, update, cycles)
        return (model.diagonal[index] + penalty.strength * penalty.ridge[index]) * update * update
    if decrease > 0 and (decrease >= min_decrease or value == 0 or value + update == 0):
        apply_update(model, k, index, update, cycles)
    return decrease


cdef inline double update_group(ProximalSubproblem model, Index group, double min_decrease,
                                double *scratch, double *cycles) noexcept nogil:
    """Minimize a diagonal majorizer over `group`, and return about twice the decrease."""
    cdef const WorkingSetPenalty *penalty = model.penalty
    cdef Index n_outputs = penalty.n_outputs_per_group
    cdef Index n_columns = penalty.group_column_counts[group]
    cdef Index size = n_columns * n_outputs, column, k, index, i = 0
    cdef double *values = scratch
    cdef double *gradient = values + size
    cdef double *curvatures = gradient + size
    cdef double *updates = curvatures + size
    cdef bint is_float32 = model.kind == BLOCK_DIAGONAL and not model.has_cholesky_factors
    # Doubling the diagonal bounds the terms between classes. Doubling it again bounds the terms
    # between the levels of a categorical feature.
    cdef double curvature_scale = 2 if model.n_blocks < n_outputs else 1
    if n_columns > 1:
        curvature_scale *= 2
    for column in range(group, group + n_columns):
        for k in range(n_outputs):
            index = column + k * penalty.n_group_indices
            values[i] = model.point[index]
            curvatures[i] = curvature_scale * model.diagonal[index]
            if is_float32:
                gradient[i] = (model.gradient[index]
                               + model.gradient_changes[k * model.float32_row_length + column])
            else:
                gradient[i] = compute_partial_derivative(model, k, index)
            i += 1
    cdef double decrease = compute_group_update(
        penalty.strength * penalty.lasso[group], penalty.strength * penalty.ridge[group], size,
        values, gradient, curvatures, updates)
    if decrease == 0 or (
            decrease < min_decrease and values[0] != 0 and values[0] + updates[0] != 0):
        return decrease
    for column in range(group, group + n_columns):
        for k in range(n_outputs):
            index = column + k * penalty.n_group_indices
            if is_float32:
                model.point[index] += updates[k]
                model.coef_update[index] += updates[k]
            else:
                apply_update(model, k, index, updates[k], cycles)
        if is_float32:
            model.simd.axpy_rows(n_outputs, model.float32_row_length, updates,
                                 get_float32_rows(model, column), model.gradient_changes)
            cycles[0] += 100 + n_outputs * (20 + penalty.n_group_indices / 6.0)
        updates += n_outputs
    return decrease


cdef inline double compute_partial_derivative(ProximalSubproblem model, Index k,
                                              Index index) noexcept nogil:
    """Return the model's partial derivative for coefficient `index`, which belongs to class `k`.

    It is an element of g + B d, where d is the current update.
    """
    if model.has_cholesky_factors:
        return model.gradient[index]
    if model.X.working_set_indices[index] == model.X.n_working_features:  # The intercept.
        return model.gradient[index] + model.diagonal[index] * model.coef_update[index]
    if model.is_batched:
        return (model.gradient[index] + model.damping[index] * model.coef_update[index]
                + model.product[index])
    return (model.gradient[index] + model.damping[index] * model.coef_update[index]
            + model.X.compute_weighted_column_dot(k, index)
            - model.swept_sums[index] * model.blocks[k].centering_shift)


cdef inline void apply_update(ProximalSubproblem model, Index k, Index index, double update,
                              double *cycles) noexcept nogil:
    """Add `update` to coefficient `index` of class `k`, and update the gradient or the logits."""
    cdef HessianBlock *block = model.blocks + min(k, model.n_blocks - 1)
    model.point[index] = add_step(model.penalty, index, model.point[index], update)
    model.coef_update[index] += update
    if model.has_cholesky_factors:
        axpy(model.gradient + block.start, update,
             block.matrix + (index - block.start) * block.stride, block.size)
        cycles[0] += 40 + block.size / 3.0
    elif model.X.working_set_indices[index] == model.X.n_working_features:
        pass  # The intercept is decoupled from the centered columns.
    elif model.is_batched:
        model.trial_update[index] = update
    else:
        block.centering_shift += update * model.swept_sums[index]
        model.X.add_scaled_column(k, index, update)


cdef inline bint is_group_active(ProximalSubproblem model, Index index) noexcept nogil:
    """Return True if the group of coefficient `index` is unpenalized or nonzero.

    This may read the entire group, so a loop must call it once per group, not per coefficient.
    """
    cdef const WorkingSetPenalty *penalty = model.penalty
    cdef Index group
    if model.point[index] != 0 or penalty.lasso[index] == 0:
        return True
    if not penalty.has_groups:
        return False
    group = penalty.group_start_indices[index]
    model.n_group_entries_read += penalty.group_column_counts[group] * penalty.n_outputs_per_group
    return compute_group_norm(penalty, group, model.point) > 0


cdef void mark_active_coefficients(ProximalSubproblem model, HessianBlock *block) noexcept nogil:
    """Set `model.is_active` for `block`. A group's first coefficient precedes its others."""
    cdef Index index, group
    for index in range(block.start, block.start + block.size):
        group = model.penalty.group_start_indices[index]
        if index == group:
            model.is_active[index] = is_group_active(model, index) and is_interior(
                model.penalty, index, model.point[index])
        else:
            model.is_active[index] = model.is_active[group]


cdef double take_newton_steps(ProximalSubproblem model, HessianBlock *block,
                              double *cycles) noexcept nogil:
    """Take Newton steps on the support until one leaves it unchanged. Return twice the decrease."""
    cdef double total_decrease = 0, breakpoint_length, step_length, decrease, trial_cycles
    cdef Index rank
    while not model.poll_cancellation():
        update_cholesky_factor(model, block, cycles)
        if model.is_cancelled:
            break
        compute_newton_direction(model, block)
        breakpoint_length = find_first_breakpoint(model, block)
        rank = block.cholesky_factor.rank
        trial_cycles = rank * (rank + block.size + 200.0) / 3
        # The trials are the projected full step, the first breakpoint, and then shorter steps.
        step_length = 1
        for _ in range(MAX_STEP_TRIALS):
            decrease = try_projected_step(model, block, step_length)
            cycles[0] += trial_cycles
            if decrease > 0 or model.poll_cancellation():
                break
            step_length = breakpoint_length if breakpoint_length < step_length else step_length / 4
        block.cycles_since_factorization += trial_cycles
        total_decrease += 2 * decrease
        if not decrease > 0 or step_length < breakpoint_length:
            break
    return total_decrease


cdef void compute_newton_direction(ProximalSubproblem model, HessianBlock *block) noexcept nogil:
    """Store the Newton direction on the support of `block` in `model.direction`."""
    cdef const WorkingSetPenalty *penalty = model.penalty
    cdef UpdatableCholesky *cholesky_factor = &block.cholesky_factor
    cdef double *solution = model.product + block.start
    cdef Index i, index, group
    cdef double coef_norm
    for i in range(cholesky_factor.rank):
        index = cholesky_factor.order[i]
        group = penalty.group_start_indices[index]
        coef_norm = compute_group_norm(penalty, group, model.point)
        solution[i] = -model.gradient[index] - penalty.strength * (
            penalty.ridge[group] * model.point[index]
            + (penalty.lasso[group] * (model.point[index] / coef_norm) if coef_norm > 0 else 0))
    solve_cholesky(cholesky_factor, solution)
    memset(model.direction + block.start, 0, block.size * sizeof(double))
    for i in range(cholesky_factor.rank):
        model.direction[cholesky_factor.order[i]] = solution[i]


cdef double find_first_breakpoint(ProximalSubproblem model, HessianBlock *block) noexcept nogil:
    """Return the minimum step length t at which w'(w + t d) = 0 for a penalized group w.

    If a coefficient reaches a bound at a smaller step length, return that instead.
    """
    cdef const WorkingSetPenalty *penalty = model.penalty
    cdef double step_length = INFINITY, radial_slope
    cdef Index group
    for group in range(block.start, min(penalty.n_group_indices, block.start + block.size)):
        radial_slope = compute_group_dot(penalty, group, model.point, model.direction)
        if radial_slope < 0 and penalty.lasso[group] > 0:
            step_length = min(
                step_length,
                compute_group_dot(penalty, group, model.point, model.point) / -radial_slope,
            )
        if penalty.has_bounds and model.direction[group] != 0:
            step_length = min(
                step_length, compute_step_to_bound(model, group) / model.direction[group])
    return step_length


cdef inline double compute_step_to_bound(ProximalSubproblem model, Index index) noexcept nogil:
    """Return the step from coefficient `index` to its bound along `model.direction`."""
    if model.direction[index] > 0:
        return model.penalty.upper[index] - model.point[index]
    return model.penalty.lower[index] - model.point[index]


cdef double try_projected_step(ProximalSubproblem model, HessianBlock *block,
                               double step_length) noexcept nogil:
    """Take a step along `model.direction` if it decreases the model. Return the decrease, or 0.

    Each penalized group whose breakpoint is within `step_length` is set to 0, and each coefficient
    stops at its bound.
    """
    cdef const WorkingSetPenalty *penalty = model.penalty
    cdef Index start = block.start, group, column, k, i
    cdef double *update = model.trial_update + start
    cdef double *product = model.product + start
    cdef double squared_norm, objective_change = 0
    cdef bint becomes_zero
    for group in range(start, min(penalty.n_group_indices, start + block.size)):
        squared_norm = compute_group_dot(penalty, group, model.point, model.point)
        becomes_zero = penalty.lasso[group] > 0 and (
            squared_norm * (1 - 1e-12)
            <= -step_length * compute_group_dot(penalty, group, model.point, model.direction))
        for column in range(group, group + penalty.group_column_counts[group]):
            for k in range(penalty.n_outputs_per_group):
                i = column + k * penalty.n_group_indices
                model.trial_update[i] = (
                    -model.point[i] if becomes_zero else step_length * model.direction[i])
        if penalty.has_bounds and model.direction[group] != 0 and (
                fabs(compute_step_to_bound(model, group)) * (1 - 1e-12)
                <= fabs(model.trial_update[group])):
            model.trial_update[group] = compute_step_to_bound(model, group)
        objective_change += penalty.strength * compute_group_penalty_change(
            penalty, group, model.point, model.trial_update)
    memset(product, 0, block.size * sizeof(double))
    for i in range(block.size):
        if update[i] != 0:
            axpy(product, update[i], block.matrix + i * block.stride, block.size)
    objective_change += (dot(update, model.gradient + start, block.size)
                         + dot(update, product, block.size) / 2)
    if not objective_change < 0:
        return 0
    for i in range(block.size):
        model.point[start + i] = add_step(penalty, start + i, model.point[start + i], update[i])
        model.coef_update[start + i] += update[i]
        model.gradient[start + i] += product[i]
    return -objective_change


cdef void update_cholesky_factor(ProximalSubproblem model, HessianBlock *block,
                                 double *cycles) noexcept nogil:
    """Update the Cholesky factor of `block` to the current support.

    Rows that are retained keep the curvature of the group norm from when they were appended. So
    with groups, the factor is recomputed once its Newton steps have cost as much as doing so.
    """
    cdef UpdatableCholesky *cholesky_factor = &block.cholesky_factor
    cdef Index new_rank = cholesky_factor.rank, first_removed_row = cholesky_factor.rank
    cdef Index i, index, n_appended
    cdef double removal_cycles = 0, refactorization_cycles
    mark_active_coefficients(model, block)

    # Inactive rows are removed by Givens rotations or, if cheaper, by truncating the factor.
    for i in range(cholesky_factor.rank - 1, -1, -1):
        if not model.is_active[cholesky_factor.order[i]]:
            removal_cycles += estimate_removal_cycles(cholesky_factor, i)
            first_removed_row = i
            new_rank -= 1
    refactorization_cycles = estimate_factorization_cycles(new_rank)
    if block.cycles_since_factorization > refactorization_cycles and model.penalty.has_groups:
        first_removed_row = 0
        removal_cycles = INFINITY
        block.cycles_since_factorization = 0
    if refactorization_cycles - estimate_factorization_cycles(first_removed_row) < removal_cycles:
        for i in range(first_removed_row, cholesky_factor.rank):
            model.is_factorized[cholesky_factor.order[i]] = False
        cholesky_factor.rank = first_removed_row
    for i in range(cholesky_factor.rank - 1, first_removed_row - 1, -1):
        if not model.is_active[cholesky_factor.order[i]]:
            if model.poll_cancellation():
                return
            model.is_factorized[cholesky_factor.order[i]] = False
            cycles[0] += estimate_removal_cycles(cholesky_factor, i)
            remove_row(
                cholesky_factor, i, model.trial_update + block.start, model.product + block.start)

    new_rank = cholesky_factor.rank
    for index in range(block.start, block.start + block.size):
        if not model.is_factorized[index] and model.is_active[index]:
            cholesky_factor.order[new_rank] = index
            model.is_factorized[index] = True
            new_rank += 1
    cycles[0] += (estimate_factorization_cycles(new_rank)
                  - estimate_factorization_cycles(cholesky_factor.rank))
    while cholesky_factor.rank < new_rank:
        n_appended = min(new_rank - cholesky_factor.rank, <Index>MAX_APPENDED_ROWS)
        for i in range(cholesky_factor.rank, cholesky_factor.rank + n_appended):
            write_hessian_row(model, block, i)
        append_rows(cholesky_factor, n_appended, RELATIVE_JITTER)
        model.poll_cancellation()
        if model.is_cancelled:
            return


cdef void write_hessian_row(ProximalSubproblem model, HessianBlock *block, Index i) noexcept nogil:
    """Write row `i` of B plus the penalty's Hessian, in factorization order, into the factor."""
    cdef const WorkingSetPenalty *penalty = model.penalty
    cdef const Index *order = block.cholesky_factor.order
    cdef Index index = order[i], group = penalty.group_start_indices[index], j
    cdef double *row = block.cholesky_factor.L + i * block.stride
    cdef double norm_curvature, coef_norm
    for j in range(i + 1):
        row[j] = block.matrix[(index - block.start) * block.stride + order[j] - block.start]
    row[i] += penalty.strength * penalty.ridge[group]
    if penalty.has_groups and penalty.lasso[group] > 0:
        # The Hessian of |w| is (I - w w' / |w|^2) / |w|.
        coef_norm = compute_group_norm(penalty, group, model.point)
        norm_curvature = penalty.strength * penalty.lasso[group] / coef_norm
        row[i] += norm_curvature * (1 + RELATIVE_JITTER)
        for j in range(i + 1):
            if penalty.group_start_indices[order[j]] == group:
                row[j] -= (norm_curvature * (model.point[index] / coef_norm)
                           * (model.point[order[j]] / coef_norm))
