"""Proximal Newton steps with Anderson acceleration on a lasso's working set.

A step extrapolates from the latest iterates and then minimizes a `ProximalSubproblem` at the
extrapolated point, so zero coefficients are exact. On a quadratic objective with a fixed support,
this is the conjugate gradient method with the model's Hessian as the preconditioner.
"""
cimport numpy as cnp
from libc.math cimport INFINITY, copysign, fabs, sqrt
from libc.stdint cimport int32_t

from softlogit.kernels.runtime.allocation cimport allocate_owned_doubles, allocate_owned_zeros
from softlogit.kernels.working_set.base cimport (
    WorkingSetMatrix,
    has_threads_for_slices,
    supports_dual_correction,
)
from softlogit.kernels.working_set.range_loop cimport Reduction
from softlogit.objective.proximal cimport WorkingSetPenalty, add_step, clip_step
from softlogit.solvers.proximal.anderson cimport N_HISTORY_VECTORS
from softlogit.solvers.proximal.batched_sweeps cimport BatchedSubproblem
from softlogit.solvers.proximal.hessian_approximation cimport (
    BLOCK_DIAGONAL,
    FULL,
    IMPLICIT,
    count_matrix_entries,
)
from softlogit.solvers.proximal.proximal_line_search cimport LineSearchResult

cnp.import_array()

# For each HessianKind, this is the typical number of steps between adjacent points of a path.
cdef double TYPICAL_STEP_COUNTS[3]
TYPICAL_STEP_COUNTS[:] = [24, 12, 4]
# The approximate number of orders of magnitude by which TYPICAL_STEP_COUNTS steps reduce the
# gradient.
cdef double DIGITS_PER_PATH_POINT = 4
# The factor that scales the typical step count if a dual correction can terminate the solve.
cdef double CORRECTED_STEP_FRACTION = 0.4
cdef double STEP_CYCLES_PER_COEFFICIENT = 200
# The cost of the current HessianKind is scaled by this factor, to avoid frequent switching.
cdef double HYSTERESIS_FACTOR = 0.7
# A Hessian is built from at least MIN_SAMPLE_SIZE rows of X, and from at least the oversampling
# factor times its dimension.
cdef double MIN_SAMPLE_SIZE = 400
cdef double BLOCK_OVERSAMPLING = 6, GROUP_OVERSAMPLING = 4, FULL_OVERSAMPLING = 16
# The build cost, in passes, up to which the row sample of a full Hessian is enlarged.
cdef double FULL_HESSIAN_BUDGET_PASSES = 8
# That budget for a sharded X, which stores no residuals. Its passes cost more.
cdef double SHARDED_HESSIAN_BUDGET_PASSES = 1
# The early Hessians of a solve at a distant penalty soon become stale. They have a smaller budget,
# until a step decreases the loss by less than MIN_EARLY_RELATIVE_DECREASE of its value.
cdef double EARLY_HESSIAN_BUDGET_PASSES = 1, MIN_EARLY_RELATIVE_DECREASE = 1e-2
# The initial damping factor of a bounded fit to a dense X.
cdef double DENSE_BOUNDED_DAMPING_FACTOR = 0.01
cdef int MAX_LINE_SEARCH_TRIALS = 25, MAX_EXTRAPOLATED_TRIALS = 2
# A step whose decrease is below this fraction of the previous one indicates an accurate model.
cdef double FAST_CONVERGENCE_RATIO = 3e-3
# The Hessian is considered constant while the decrease is below this fraction of the loss.
cdef double NEGLIGIBLE_RELATIVE_DECREASE = 1e-5
cdef double MIN_DAMPING_FACTOR = 1e-14
# The number of cycles of a pass for each thread that is assumed to speed it up. The value is high,
# so that a small problem takes the same steps on any number of threads.
cdef double PASS_CYCLES_PER_THREAD = 5e5


cdef class ProximalNewton(ProximalLineSearch):
    """A proximal Newton solver that selects its Hessian approximation by estimated cost.

    After a step, `trial` is the previous iterate and `decrease` is the decrease of the objective.
    """

    def __init__(self, WorkingSetMatrix X, double max_entries, bint prefers_full_hessian):
        self.X = X
        self.max_entries = max_entries
        self.prefers_full_hessian = prefers_full_hessian
        self.accelerator = AndersonAccelerator.__new__(AndersonAccelerator)
        self.accelerator.loop = X.loop
        self.model = BatchedSubproblem.__new__(BatchedSubproblem)
        self.model.X = X
        self.model.penalty = &self.penalty
        self.penalty.n_outputs_per_group = X.n_outputs if X.is_grouped else 1

    cdef int reset(self) except -1:
        """Allocate for a new working set. The caller then fills in `penalty` and `current`."""
        cdef Index size = self.X.n_coefficients
        self.arrays = []
        self.model.arrays = None
        self.is_model_built = False
        self.damping_factor = 1  # A sparse feature that just entered can have almost no curvature.
        if self.penalty.has_bounds and self.X.supports_row_sampling:
            self.damping_factor = DENSE_BOUNDED_DAMPING_FACTOR

        cdef double *memory = allocate_owned_doubles(self.arrays, (9 + N_HISTORY_VECTORS) * size)
        self.direction = memory
        self.penalty.lasso = memory + size
        self.penalty.ridge = memory + 2 * size
        self.current.W = memory + 3 * size
        self.trial.W = memory + 4 * size
        self.current.gradient = memory + 5 * size
        self.trial.gradient = memory + 6 * size
        self.current.subgradient = memory + 7 * size
        self.trial.subgradient = memory + 8 * size
        self.accelerator.reset(size, memory + 9 * size)
        if self.penalty.has_bounds:
            self.penalty.lower = allocate_owned_doubles(self.arrays, 2 * size)
            self.penalty.upper = self.penalty.lower + size

        self.penalty.n_group_indices = size // self.penalty.n_outputs_per_group
        self.penalty.group_column_counts = <int32_t *>allocate_owned_zeros(
            self.arrays, 2 * size, sizeof(int32_t))
        self.penalty.group_start_indices = self.penalty.group_column_counts + size
        self.shiftable_indices = <Index *>allocate_owned_zeros(
            self.arrays, size + self.X.n_working_features + 1, sizeof(Index))
        find_shiftable_features(self, self.shiftable_indices + size)
        return 0

    cdef int start_solve(self, double strength, double step_count_factor,
                         double expected_builds) except -1:
        """Start a solve at the penalty `strength`.

        It is expected to take `step_count_factor` times the TYPICAL_STEP_COUNTS, and to build
        `expected_builds` Hessian approximations.
        """
        cdef int kind
        cdef double typical_count
        for kind in range(<int>N_HESSIAN_KINDS):
            typical_count = TYPICAL_STEP_COUNTS[kind] * step_count_factor
            if kind == BLOCK_DIAGONAL and allows_dual_correction(self.X, step_count_factor):
                typical_count *= CORRECTED_STEP_FRACTION
            if step_count_factor == self.step_count_factor:
                # The trial count of the last similar solve is reused. It decays if `kind` was not
                # used.
                self.expected_trial_counts[kind] = max(
                    self.trial_counts[kind] or typical_count,
                    0.8 * self.expected_trial_counts[kind])
            else:
                self.expected_trial_counts[kind] = typical_count
            self.trial_counts[kind] = 0
        self.penalty.strength = strength
        self.step_count_factor = step_count_factor
        self.expected_builds = expected_builds
        self.decrease = 0
        self.previous_decrease = INFINITY
        self.oversampling = 1
        self.n_steps = 0
        self.min_hessian_kind = IMPLICIT
        return self.compute_penalty_and_subgradient(&self.current)

    cdef bint fits_in_memory(self, HessianKind kind) noexcept:
        """Return True if the matrices of `kind` and their factors are within `max_entries`."""
        return 2 * count_matrix_entries(self.X, kind) <= self.max_entries

    cdef int build_model(self, HessianKind kind) except -1:
        """Build a Hessian approximation of `kind` at `current`."""
        self.refresh_residuals()
        self.model.build(kind, compute_sample_size(self, kind), self.current.subgradient,
                         self.damping_factor, self.max_entries)
        self.build_cycles = estimate_build_cycles(self, kind, 1)
        self.cycles_since_build = 0
        self.decrease_since_build = 0
        self.is_model_built = True
        self.has_backtracked = False
        if kind == FULL:
            self.accelerator.history_length = 0
        return 0

    cdef double estimate_cycles_per_digit(self) noexcept:
        """Return the cost of reducing the gradient tenfold with steps like the last one."""
        return self.step_cycles * TYPICAL_STEP_COUNTS[<int>self.model.kind] / DIGITS_PER_PATH_POINT

    cdef bint upgrade_model(self) noexcept:
        """Require a more accurate Hessian for the next step. Return False if there is none."""
        if self.model.is_exact or not self.fits_in_memory(BLOCK_DIAGONAL):
            return False
        if self.model.kind == BLOCK_DIAGONAL and not self.fits_in_memory(FULL):
            return False
        self.is_model_built = False
        self.accelerator.history_length = 0
        self.oversampling *= 16
        self.min_hessian_kind = BLOCK_DIAGONAL if self.model.kind == IMPLICIT else FULL
        return True

    cdef bint take_step(self) except -1:
        """Take one step, and return True if it decreased the objective.

        A failed line search is retried without extrapolation, and then with a rebuilt model.
        """
        cdef HessianKind kind = select_hessian_kind(self)
        cdef int previous_kind = <int>self.model.kind
        cdef bint was_rebuilt = False, is_extrapolated
        cdef double subproblem_cycles
        cdef Index initial_n_passes = self.n_passes
        cdef LineSearchResult result
        if kind > self.model.kind and (
                self.trial_counts[previous_kind] > self.expected_trial_counts[previous_kind] / 1.5):
            self.min_hessian_kind = kind  # A kind that converged too slowly is not selected again.
        while True:
            if not self.is_model_built or kind != self.model.kind or is_model_stale(self):
                self.build_model(kind)
                was_rebuilt = True
            self.accelerator.extrapolate(&self.current, self.model.point, self.model.gradient)
            is_extrapolated = self.accelerator.history_length > 0
            subproblem_cycles = self.model.minimize()
            set_search_direction(self)
            result = self.find_step_length(
                MAX_EXTRAPOLATED_TRIALS if is_extrapolated else MAX_LINE_SEARCH_TRIALS,
                self.model.coef_update)
            self.trial_counts[<int>self.model.kind] += result.n_trials
            if result.is_successful:
                break
            if was_rebuilt and not is_extrapolated:
                return False
            self.is_model_built = is_extrapolated
            self.accelerator.history_length = 0

        self.previous_decrease = self.decrease if self.n_steps else INFINITY
        self.decrease = result.decrease
        adapt_model_parameters(self, result.n_trials == 1, is_extrapolated)
        if self.decrease > FAST_CONVERGENCE_RATIO * self.previous_decrease or self.has_backtracked:
            self.cycles_since_build += (
                subproblem_cycles + (self.n_passes - initial_n_passes) * self.X.pass_cycles)
        self.n_steps += 1
        self.step_cycles = estimate_step_cycles(self.X, subproblem_cycles)
        self.decrease_since_build += self.decrease
        self.accelerator.append_step(&self.current, &self.trial, self.direction)
        self.accept_trial()
        return True


cdef void adapt_model_parameters(ProximalNewton solver, bint is_full_step,
                                 bint is_extrapolated) noexcept:
    """Reduce the damping after a full step. Otherwise increase it.

    A step that is not full may also increase `solver.oversampling`.
    """
    if is_full_step:
        solver.damping_factor = max(solver.damping_factor / 4, MIN_DAMPING_FACTOR)
        return
    solver.has_backtracked = True
    solver.accelerator.history_length = 0
    solver.damping_factor = min(solver.damping_factor * 16, 1.0)
    # A group lasso's blocks overshoot because they omit the terms between classes, so a larger
    # sample would not help them.
    if not is_extrapolated and (solver.model.kind == FULL or not solver.X.is_grouped):
        solver.oversampling *= 4


cdef inline bint allows_dual_correction(WorkingSetMatrix X, double step_count_factor) noexcept:
    """Return True if the solve is for the next point of a group lasso path on dense X."""
    return step_count_factor == 1 and supports_dual_correction(X)


cdef inline double estimate_step_cycles(WorkingSetMatrix X, double subproblem_cycles) noexcept:
    return subproblem_cycles + X.pass_cycles + STEP_CYCLES_PER_COEFFICIENT * X.n_coefficients


cdef inline double get_hessian_budget(ProximalNewton solver) noexcept:
    """Return the cost, in passes, up to which the row sample of a full Hessian is enlarged."""
    cdef bint is_early = solver.step_count_factor != 1 and (
        solver.n_steps == 0 or solver.decrease > MIN_EARLY_RELATIVE_DECREASE * solver.current.loss)
    if is_early:
        return EARLY_HESSIAN_BUDGET_PASSES
    return FULL_HESSIAN_BUDGET_PASSES if solver.X.residuals else SHARDED_HESSIAN_BUDGET_PASSES


cdef double compute_sample_size(ProximalNewton solver, HessianKind kind) noexcept:
    """Return the number of rows of X from which to build a Hessian approximation of `kind`."""
    cdef WorkingSetMatrix X = solver.X
    cdef double sample_size, max_size_in_budget
    if kind == BLOCK_DIAGONAL and allows_dual_correction(X, solver.step_count_factor):
        # These blocks are used for few steps, and few rows have curvature in any one class.
        return solver.oversampling * max(MIN_SAMPLE_SIZE, GROUP_OVERSAMPLING * X.n_working_features)
    if kind == FULL:
        max_size_in_budget = (X.n_rows * get_hessian_budget(solver) * X.pass_cycles
                              / X.estimate_hessian_cycles(True, X.n_rows))
        sample_size = max(MIN_SAMPLE_SIZE, FULL_OVERSAMPLING * X.n_coefficients, max_size_in_budget)
    else:
        sample_size = max(MIN_SAMPLE_SIZE, BLOCK_OVERSAMPLING * X.n_coefficients / X.n_outputs)
    sample_size *= solver.oversampling
    return sample_size if X.supports_row_sampling and 2 * sample_size < X.n_rows else X.n_rows


cdef double estimate_imbalance(WorkingSetMatrix X, HessianKind kind) noexcept:
    """Return the parallel speedup of a pass divided by that of a model of `kind`.

    The result is at least 1. A subproblem runs on one thread unless it is batched, so the largest
    subproblem limits the speedup.
    """
    cdef double n_threads = min(<double>X.n_threads, X.pass_cycles / PASS_CYCLES_PER_THREAD)
    cdef double max_size = 0
    cdef Index k
    if n_threads <= 1 or kind == IMPLICIT and has_threads_for_slices(X):
        return 1
    if kind == FULL or X.is_grouped:
        return n_threads
    for k in range(X.n_outputs):
        max_size = max(max_size, <double>(X.starts[k + 1] - X.starts[k]))
    if kind == IMPLICIT:
        return max(n_threads * max_size / X.n_coefficients, 1.0)
    return max(n_threads * max_size * max_size / count_matrix_entries(X, kind), 1.0)


cdef double estimate_build_cycles(ProximalNewton solver, HessianKind kind,
                                  double imbalance) noexcept:
    """Return the cost of computing and factorizing a Hessian approximation of `kind`.

    The cost of the factorization is scaled by `imbalance`.
    """
    cdef WorkingSetMatrix X = solver.X
    if kind == IMPLICIT:
        return X.hessian_weight_cycles + 4.0 * X.n_rows * X.n_outputs
    cdef double n_entries = count_matrix_entries(X, kind)
    cdef double block_size = sqrt(n_entries) if kind == FULL else X.n_coefficients / X.n_outputs
    return (X.estimate_hessian_cycles(kind == FULL, compute_sample_size(solver, kind))
            + imbalance * n_entries * (3 + block_size / 60))


cdef double estimate_solve_cycles(ProximalNewton solver, HessianKind kind) noexcept:
    """Return the cost of the steps and builds of a solve with Hessian approximations of `kind`.

    The expected number of steps grows with the number that `kind` has already taken.
    """
    cdef WorkingSetMatrix X = solver.X
    cdef bint is_current_kind = solver.is_model_built and kind == solver.model.kind
    cdef double sweep_cycles = X.sweep_cycles if kind == IMPLICIT else count_matrix_entries(X, kind)
    cdef double imbalance = estimate_imbalance(X, kind)
    cdef double cycles = estimate_step_cycles(X, 2 * imbalance * sweep_cycles) * max(
        solver.expected_trial_counts[<int>kind], 1.5 * solver.trial_counts[<int>kind])
    cdef double n_builds = solver.expected_builds
    if solver.n_steps and solver.decrease < NEGLIGIBLE_RELATIVE_DECREASE * solver.current.loss:
        n_builds = min(n_builds, 1.5)  # Near the optimum, the Hessian is almost constant.
    if is_current_kind:
        n_builds -= 1
    cycles += max(n_builds, 0.0) * estimate_build_cycles(solver, kind, imbalance)
    return cycles * HYSTERESIS_FACTOR if is_current_kind else cycles


cdef HessianKind select_hessian_kind(ProximalNewton solver) noexcept:
    """Return the HessianKind with the lowest estimated cost among those that fit in memory."""
    cdef WorkingSetMatrix X = solver.X
    cdef HessianKind best_kind = IMPLICIT, min_kind = solver.min_hessian_kind, kind
    cdef double min_cycles = INFINITY, cycles
    if solver.prefers_full_hessian and solver.fits_in_memory(FULL):
        return FULL
    if solver.is_model_built and solver.n_steps:
        min_kind = solver.model.kind
    for kind in (IMPLICIT, BLOCK_DIAGONAL, FULL):
        if kind < min_kind or not solver.fits_in_memory(kind):
            continue
        if kind == BLOCK_DIAGONAL and X.n_outputs == 1:
            continue
        cycles = estimate_solve_cycles(solver, kind)
        if cycles < min_cycles:
            best_kind = kind
            min_cycles = cycles
    if best_kind == IMPLICIT and X.sweep_cycles == INFINITY and (
            solver.fits_in_memory(BLOCK_DIAGONAL)):
        return BLOCK_DIAGONAL if X.n_outputs > 1 else FULL  # Sweeps would exceed the memory limit.
    return best_kind


cdef bint is_model_stale(ProximalNewton solver) noexcept:
    """Return True once slowly converging steps have cost as much as rebuilding the model.

    If a full Hessian becomes stale late in a solve, this also doubles `solver.oversampling`.
    """
    cdef bint is_full = solver.model.kind == FULL
    if solver.has_backtracked and (
            solver.cycles_since_build > solver.build_cycles / (8 if is_full else 1)):
        return True
    if solver.cycles_since_build < solver.build_cycles:
        return False
    if is_full:
        if solver.n_steps > 8:
            solver.oversampling *= 2
        return True
    return solver.decrease_since_build > NEGLIGIBLE_RELATIVE_DECREASE * solver.current.loss


cdef void find_shiftable_features(ProximalNewton solver, Index *scratch) noexcept:
    """List the coefficients of each feature that is in the working set for all classes.

    `solver.shiftable_indices` receives shape (n_shiftable_features, n_outputs). `scratch` holds a
    zero for each column of the working set, including the intercept.
    """
    cdef WorkingSetMatrix X = solver.X
    cdef Index k, index, column, row
    for index in range(X.n_coefficients):
        scratch[X.working_set_indices[index]] += 1
    # Each column's class count is replaced by its row in `shiftable_indices`, or by -1.
    solver.n_shiftable_features = 0
    for column in range(X.n_working_features + 1):
        if X.n_outputs > 1 and scratch[column] == X.n_outputs and column < X.n_working_features:
            scratch[column] = solver.n_shiftable_features
            solver.n_shiftable_features += 1
        else:
            scratch[column] = -1
    for k in range(X.n_outputs):
        for index in range(X.starts[k], X.starts[k + 1]):
            row = scratch[X.working_set_indices[index]]
            if row >= 0:
                solver.shiftable_indices[row * X.n_outputs + k] = index


cdef void shift_to_minimum_penalty(const WorkingSetPenalty *penalty, double *W,
                                   const Index *indices, Index n_outputs) noexcept nogil:
    """Shift one feature's coefficients W[`indices`] by the constant that minimizes the penalty.

    The loss is invariant to this shift. It is the mean for a group lasso or a ridge, and a median
    for a lasso. It stops at the first bound.
    """
    cdef double l1_weight = penalty.lasso[indices[0]], l2_weight = penalty.ridge[indices[0]]
    cdef double coef_sum, derivative, sign, nearest_breakpoint, shift = INFINITY
    cdef Index k, n_zeros, sign_sum
    if not (l1_weight > 0 or l2_weight > 0):
        return
    while True:
        coef_sum = 0
        n_zeros = 0
        sign_sum = 0
        nearest_breakpoint = INFINITY
        for k in range(n_outputs):
            coef_sum += W[indices[k]]
            n_zeros += W[indices[k]] == 0
            sign_sum += <Index>(W[indices[k]] > 0) - <Index>(W[indices[k]] < 0)
        derivative = l1_weight * sign_sum + l2_weight * coef_sum
        if penalty.n_outputs_per_group > 1 or l1_weight == 0:
            shift = coef_sum / n_outputs
        elif fabs(derivative) > l1_weight * n_zeros:
            sign = copysign(1, derivative)
            for k in range(n_outputs):
                if sign * W[indices[k]] > 0:
                    nearest_breakpoint = min(nearest_breakpoint, sign * W[indices[k]])
            shift = sign * min((fabs(derivative) - l1_weight * n_zeros) / (l2_weight * n_outputs),
                               nearest_breakpoint)
        else:
            return
        for k in range(n_outputs if penalty.has_bounds else 0):
            shift = -clip_step(penalty, indices[k], W[indices[k]], -shift)
        for k in range(n_outputs):
            W[indices[k]] = add_step(penalty, indices[k], W[indices[k]], -shift)
        # The penalty can decrease further only if the shift stopped at a breakpoint.
        if not (fabs(shift) == nearest_breakpoint and nearest_breakpoint < INFINITY):
            return


cdef void shift_features(void *solver, Index first, Index last, Reduction *_) noexcept nogil:
    cdef Index n_outputs = (<ProximalNewton>solver).X.n_outputs, i
    for i in range(first, last):
        shift_to_minimum_penalty(
            &(<ProximalNewton>solver).penalty, (<ProximalNewton>solver).model.point,
            (<ProximalNewton>solver).shiftable_indices + i * n_outputs, n_outputs)


cdef void fill_direction(void *solver, Index first, Index last, Reduction *_) noexcept nogil:
    cdef const double *minimizer = (<ProximalNewton>solver).model.point
    cdef const double *W = (<ProximalNewton>solver).current.W
    cdef double *direction = (<ProximalNewton>solver).direction
    cdef Index i
    for i in range(first, last):
        direction[i] = minimizer[i] - W[i]


cdef int set_search_direction(ProximalNewton solver) except -1:
    """Set `solver.direction` to the step from `current` to the shifted minimizer of the model."""
    cdef WorkingSetMatrix X = solver.X
    X.loop.reduce(shift_features, <void *>solver, solver.n_shiftable_features,
                  12.0 * solver.n_shiftable_features * X.n_outputs)
    X.loop.reduce(fill_direction, <void *>solver, X.n_coefficients, 3.0 * X.n_coefficients)
    return 0
