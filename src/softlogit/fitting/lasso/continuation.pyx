"""Continuation in the penalty strength for the lasso, the group lasso and the elastic net.

Each solve extrapolates from the last two solutions, takes proximal Newton steps on a working set,
and ends with a duality gap over all features. F is the objective, F* its minimum, and F0 the
objective of the null model. A *bound* is an upper bound on F - F*, and a *gap* is a bound divided
by min(F*, F0 - F*).
"""
import numpy as np

cimport numpy as cnp
from libc.math cimport INFINITY, fabs, isfinite, log, log10, sqrt
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from softlogit.fitting.lasso.dual_refinement cimport (
    DualCorrection,
    add_to_residuals,
    compute_dual_correction,
    estimate_correction_cycles,
)
from softlogit.fitting.lasso.lasso_gap cimport (
    DualProblem,
    compute_full_gap_bound,
    compute_gradient_bounds,
    compute_working_set_gap_bound,
    remove_unpenalized_gradient,
)
from softlogit.fitting.lasso.working_set cimport WorkingSet, compute_projected_gradient_norm
from softlogit.kernels.linalg.blas1 cimport dot
from softlogit.kernels.loss.duality_gap cimport compute_gap_denominator
from softlogit.kernels.runtime.allocation cimport (
    allocate_owned_doubles,
    allocate_vector,
    get_double_pointer,
)
from softlogit.kernels.runtime.primitives cimport Index
from softlogit.kernels.working_set.base cimport WorkingSetMatrix
from softlogit.objective.proximal cimport WorkingSetPenalty, compute_group_dot, compute_group_norm
from softlogit.solvers.proximal.hessian_approximation cimport FULL, IMPLICIT
from softlogit.solvers.proximal.proximal_newton cimport ProximalNewton

from softlogit.kernels.runtime.tracing import record_phase

cnp.import_array()

# F0 - F* counts as at least this fraction of F0. The bound is linear in the gradient's error, so
# it has half as many significant digits as the bound for a ridge penalty.
cdef double MIN_RELATIVE_NULL_DECREASE = 1e-7
# A distant target strength is approached by approximate solves. The strength of each is at most
# this fraction of the previous strength.
cdef double CONTINUATION_RATIO = 1 / 3.0
# Steps pause to update the working set when one contributes at most this fraction of the decrease
# since the last update. The coarse fraction applies while the working set is still incomplete.
cdef double COARSE_PAUSE_FRACTION = 0.05, FINE_PAUSE_FRACTION = 1e-3
# Steps do not pause while the mean ratio of subgradient norm to L1 weight on the support exceeds
# this limit.
cdef double MAX_SUBGRADIENT_RATIO = 2
# A solve has stalled after this many steps without improvement. With an inexact Hessian the limit
# grows with the step count, because conjugate gradients can have long plateaus.
cdef Index MAX_STALLED_EXACT_STEPS = 4, MAX_STALLED_STEPS = 30
# The maximum number of steps that refine a point whose gap is already within `tol`.
cdef Index MAX_POLISHING_STEPS = 30
# If the gap over all features misses its target, the tolerance on the working set is scaled by
# TOLERANCE_REDUCTION, down to a total scale of MIN_TOLERANCE_SCALE.
cdef double TOLERANCE_REDUCTION = 0.03, MIN_TOLERANCE_SCALE = 1e-12
# A gradient below this fraction of its column's L1 norm is the roundoff of a zero sum.
cdef double RELATIVE_GRADIENT_ROUNDOFF = 1e-14
# The prediction extends at most this multiple of the distance between the last two solutions.
cdef double MAX_EXTRAPOLATION_RATIO = 2
# A step whose decrease exceeds this multiple of the target bound is unlikely to have reached it.
cdef double MAX_DECREASE_PER_BOUND = 10

cdef enum PauseReason:
    WORKING_SET_CHECK  # The decrease has slowed, so the working set may need other groups.
    GAP_CONVERGED  # The gap on the working set is within the tolerance.
    CORRECTED_GAP_CONVERGED  # That gap is within the tolerance after a dual correction.
    SMALL_DECREASE  # Further steps would decrease the objective negligibly.
    STALLED  # Steps no longer decrease the objective or the bound.
    MAX_ITER


cdef bint has_infinite_bound(WorkingSet working_set, Index feature) noexcept:
    """Return True unless all coefficients of `feature` are restricted to finite intervals."""
    cdef Index n_outputs = working_set.X.n_outputs, index
    if not working_set.lower_bounds:
        return True
    for index in range(feature * n_outputs, (feature + 1) * n_outputs):
        if not isfinite(working_set.upper_bounds[index] - working_set.lower_bounds[index]):
            return True
    return False


cdef class Continuation:
    """The outer loop of the lasso solver, which moves `strength` to `target_strength`.

    A dual correction may terminate a solve only if `is_on_path`. It saves little in a single fit,
    and without it users can verify the standard duality gap.
    """
    cdef readonly WorkingSet working_set
    cdef WorkingSetMatrix X
    cdef ProximalNewton proximal_solver
    cdef DualProblem dual
    cdef DualCorrection correction
    cdef list arrays, correction_arrays
    cdef object null_objective, compute_newton_bound, report_progress
    cdef tuple best_W  # The flat indices and values of a working set's coefficients, or None.
    cdef readonly list objective_values, subgradient_norms
    cdef readonly double strength, gap, lambda_max
    cdef readonly bint has_entering_feature
    cdef public bint is_on_path
    cdef Index max_iter, n_polishing_steps
    cdef double tol, target_strength, best_objective
    cdef double null_penalty  # The null model's penalty at strength 1. Only bounds make it nonzero.
    cdef double previous_W_strength  # The strength at `working_set.previous_W`, or 0 if invalid.
    cdef double previous_entry_ratio  # entry_threshold / strength at the start of the last solve.
    cdef double corrected_bound_per_decrease  # This predicts the bound after a dual correction.

    def __init__(self, WorkingSet working_set, class_totals, double entropy,
                 double offset_loss_bound, null_objective, double tol, Index max_iter,
                 compute_newton_bound, double null_penalty=0):
        """Create the solver. Call `reset_to` before the first solve.

        `class_totals`, `entropy` and `offset_loss_bound` are as in `DualProblem`. `null_objective`
        is None or the loss of the null model, and F0 adds `null_penalty` times the strength.
        `compute_newton_bound(solver, target_bound)` returns a tighter bound.
        """
        cdef Index j
        record_phase("solver", "working set")
        self.working_set = working_set
        self.X = working_set.X
        self.proximal_solver = working_set.proximal_solver
        self.arrays = [class_totals]
        self.null_objective = null_objective
        self.null_penalty = null_penalty
        self.tol = tol
        self.max_iter = max_iter
        self.compute_newton_bound = compute_newton_bound
        self.corrected_bound_per_decrease = 1
        self.dual.class_totals = get_double_pointer(class_totals)
        self.dual.offset_loss_bound = offset_loss_bound
        self.dual.entropy = entropy
        self.dual.gradient_bounds = allocate_owned_doubles(self.arrays, self.X.n_features + 1)
        for j in range(self.X.n_features):
            if working_set.l1_weights[j] == 0 and working_set.l2_weights[j] == 0:
                self.dual.has_unpenalized |= has_infinite_bound(working_set, j)

    @property
    def loss(self):
        return self.proximal_solver.current.loss

    @property
    def objective(self):
        return self.compute_objective()

    @property
    def subgradient(self):
        """A copy of the minimum-norm subgradient on the working set."""
        cdef cnp.ndarray out = allocate_vector(self.X.n_coefficients, cnp.NPY_DOUBLE)
        memcpy(get_double_pointer(out), self.proximal_solver.current.subgradient,
               self.X.n_coefficients * sizeof(double))
        return out

    @property
    def n_passes(self):
        return self.proximal_solver.n_passes

    def reset_to(self, W):
        """Restart at `W`, and set `lambda_max` to the maximum of gradient norm / L1 weight."""
        cdef WorkingSetMatrix X = self.X
        cdef const double *l1_weights = self.working_set.l1_weights
        cdef bint is_first_pass = X.needs_column_statistics, uses_features
        cdef Index j
        cdef double gradient_norm
        self.working_set.reset_to(get_double_pointer(W))
        if is_first_pass:
            uses_features = self.working_set.lower_bounds != NULL and (
                np.count_nonzero(W[:X.n_features]) > 0)
            compute_gradient_bounds(&self.dual, X, uses_features)
        self.lambda_max = 0
        self.has_entering_feature = False
        for j in range(X.n_features):
            if l1_weights[j] > 0:
                gradient_norm = self.compute_entry_gradient(j)
                self.lambda_max = max(self.lambda_max, gradient_norm / l1_weights[j] * (1 + 1e-9))
                self.has_entering_feature |= (
                    gradient_norm > RELATIVE_GRADIENT_ROUNDOFF * X.column_l1_norms[j])
        self.strength = self.lambda_max
        self.previous_W_strength = self.lambda_max

    cdef double compute_entry_gradient(self, Index feature) noexcept:
        """Return the L1 weight of `feature` times the strength below which its coefficients move.

        Without bounds, this is the norm of its gradient.
        """
        cdef WorkingSet working_set = self.working_set
        if not working_set.lower_bounds:
            return self.X.gradient_norms[feature]
        cdef double ridge_ratio = working_set.l2_weights[feature] / working_set.l1_weights[feature]
        cdef double max_gradient = 0
        cdef Index index
        for index in range(feature * self.X.n_outputs, (feature + 1) * self.X.n_outputs):
            max_gradient = max(max_gradient, compute_projected_gradient_norm(working_set, index, 1)
                               / (1 + ridge_ratio * fabs(working_set.W[index])))
        return max_gradient

    def solve_path(self, Cs, order, models):
        """Solve at Cs[i] for each i in `order`, and write the solution to models[i].

        `models` has shape (len(Cs), n_classes, n_features + 1) and must be zero. Return an array
        of shape (len(Cs), 3) with the objective, the gap and the step count of each solve.
        """
        cdef Index model_size = self.X.n_classes * (self.X.n_features + 1), i
        cdef const double *C_values = get_double_pointer(Cs)
        cdef double *row
        table = np.empty((len(Cs), 3))
        for i in order:
            self.solve_at(1 / C_values[i])
            row = get_double_pointer(table) + 3 * i
            row[0] = self.compute_objective()
            row[1] = self.gap
            row[2] = len(self.objective_values) - 1
            self.write_model(get_double_pointer(models) + i * model_size)
        return table

    cdef void write_model(self, double *model) noexcept:
        """Write W to the zeroed `model`, with one row per class and intercepts that sum to 0."""
        cdef WorkingSetMatrix X = self.X
        cdef const double *W = self.proximal_solver.current.W
        cdef Index row_length = X.n_features + 1, index, output, k
        cdef double scale, mean_intercept = 0
        for k in range(X.n_classes):
            output = k % X.n_outputs
            scale = 1 if X.n_outputs > 1 else k - 0.5  # A binary model w becomes (-w/2, w/2).
            for index in range(X.starts[output], X.starts[output + 1]):
                if W[index] != 0:
                    model[k * row_length + X.features[X.working_set_indices[index]]] = (
                        W[index] * scale)
        for k in range(X.n_classes):
            mean_intercept += model[k * row_length + X.n_features] / X.n_classes
        for k in range(X.n_classes):
            model[k * row_length + X.n_features] -= mean_intercept

    cpdef int solve_at(self, double strength, double polished_gap=INFINITY,
                       report_progress=None) except -1:
        """Solve at `strength`, and set `gap`, `objective_values` and `subgradient_norms`.

        The solve aims at a gap of min(`tol`, `polished_gap`). Before each step it calls
        `report_progress(objective_values, bound, target_bound)`, unless that is None.
        """
        cdef ProximalNewton solver = self.proximal_solver
        cdef bint is_distant = not 2 * strength > self.strength > strength / 2
        self.target_strength = strength
        self.report_progress = report_progress
        self.best_W = None
        self.best_objective = INFINITY
        self.n_polishing_steps = 0
        self.objective_values = []
        self.subgradient_norms = []
        solver.penalty.strength = strength
        solver.compute_penalty_and_subgradient(&solver.current)
        self.append_history()

        while is_distant and self.has_remaining_steps():
            if not self.working_set.would_exceed_capacity(strength):
                break
            self.strength = (
                min(self.strength, self.working_set.entry_threshold) * CONTINUATION_RATIO)
            if not self.strength > strength:
                break
            self.solve_approximately()
        self.solve_at_target(min(self.tol, polished_gap), is_distant)

        if self.best_W is not None and self.gap > self.tol and (
                self.best_objective < self.compute_objective()):
            W = np.zeros(self.working_set.coefficients.shape)
            np.put(W, *self.best_W)
            self.reset_to(W)
            self.strength = strength
            solver.penalty.strength = strength
            self.gap = self.compute_gap(self.tol, self.dual.has_unpenalized)
        self.objective_values[len(self.objective_values) - 1] = self.compute_objective()
        return 0

    cdef bint has_remaining_steps(self) noexcept:
        return len(self.objective_values) <= self.max_iter

    cdef int append_history(self) except -1:
        """Append the objective at `target_strength` and the subgradient norm to the history.

        A step at a higher strength can increase that objective. The previous iterate is then saved
        as `best_W`.
        """
        cdef ProximalNewton solver = self.proximal_solver
        cdef double objective = solver.current.loss + self.target_strength * solver.current.penalty
        cdef const double *subgradient = solver.current.subgradient
        cdef Index size = self.X.n_coefficients
        if objective < self.best_objective:
            self.best_objective = objective
            self.best_W = None
        elif self.best_W is None and self.strength > self.target_strength:
            indices = allocate_vector(size, cnp.NPY_INT64)
            values = allocate_vector(size, cnp.NPY_DOUBLE)
            memcpy(cnp.PyArray_DATA(indices), self.working_set.flat_indices, size * sizeof(int64_t))
            memcpy(cnp.PyArray_DATA(values), solver.trial.W, size * sizeof(double))
            self.best_W = (indices, values)
        self.objective_values.append(objective)
        self.subgradient_norms.append(sqrt(dot(subgradient, subgradient, size)))
        return 0

    cdef int solve_approximately(self) except -1:
        """Take a few steps at the intermediate `strength`, on at most two working sets."""
        self.previous_W_strength = 0
        self.proximal_solver.start_solve(self.strength, step_count_factor=0.2, expected_builds=1)
        for _ in range(2):
            if self.working_set.entry_threshold > self.strength:
                self.working_set.select_groups(self.strength)
            self.take_steps(0, COARSE_PAUSE_FRACTION)
            self.working_set.update_full_gradient()
            if not self.working_set.has_excess_candidates:
                break
        return 0

    cdef int select_initial_groups(self, double last_strength, bint is_distant) except -1:
        """Select a new working set if an excluded group is expected to enter at `strength`.

        Along a path, the gradients of most excluded groups decrease in proportion to the strength.
        So the ratio of the entry threshold to the strength is extrapolated.
        """
        cdef WorkingSet working_set = self.working_set
        cdef double entry_ratio = working_set.entry_threshold / last_strength
        cdef double predicted_ratio = entry_ratio + 1.5 * (entry_ratio - self.previous_entry_ratio)
        if working_set.entry_threshold > self.strength and (is_distant or predicted_ratio > 1):
            working_set.select_groups(self.strength if is_distant else last_strength)
        self.previous_entry_ratio = working_set.entry_threshold / last_strength
        return 0

    cdef int solve_at_target(self, double target_gap, bint is_distant) except -1:
        """Solve at `target_strength`, and set `gap`.

        `target_gap` may be below `tol`. A gap within `tol` is accepted once progress stops.
        """
        cdef WorkingSet working_set = self.working_set
        cdef double strength = self.target_strength, last_strength = self.strength
        cdef double pause_fraction = FINE_PAUSE_FRACTION if is_distant else 0
        cdef double tolerance_scale = 1
        cdef PauseReason reason
        cdef bint has_unpenalized = self.dual.has_unpenalized, cannot_improve, uses_newton_bound
        cdef Index history_length
        self.strength = strength
        working_set.has_excess_candidates = False
        self.proximal_solver.start_solve(strength, step_count_factor=3 if is_distant else 1,
                                         expected_builds=4 if is_distant else 0.3)
        self.select_initial_groups(last_strength, is_distant)
        if not self.try_extrapolation(last_strength):
            # Without bounds, the unpenalized features start at their optimum.
            self.gap = self.compute_gap(target_gap, has_unpenalized and not (
                working_set.n_active_groups or working_set.lower_bounds))
            if self.gap <= target_gap:
                return 0

        while True:
            history_length = len(self.objective_values)
            reason = self.take_steps(
                target_gap * tolerance_scale,
                COARSE_PAUSE_FRACTION if working_set.has_excess_candidates else pause_fraction)
            if reason == CORRECTED_GAP_CONVERGED:
                self.gap = self.compute_corrected_gap()
                if self.gap <= target_gap:
                    return 0
                if working_set.entry_threshold > strength:
                    working_set.select_groups(strength)
                else:
                    tolerance_scale *= TOLERANCE_REDUCTION
                continue

            working_set.update_full_gradient()
            if self.n_polishing_steps >= MAX_POLISHING_STEPS:
                target_gap = self.tol
            if working_set.entry_threshold > strength and reason != MAX_ITER and (
                    tolerance_scale > MIN_TOLERANCE_SCALE):
                # A group outside the working set violates the optimality conditions.
                self.gap = INFINITY if has_unpenalized else self.compute_gap(target_gap, False)
                if self.gap <= target_gap:
                    return 0
                if len(self.objective_values) == history_length:
                    tolerance_scale *= TOLERANCE_REDUCTION
                working_set.select_groups(strength)
                continue

            if reason == WORKING_SET_CHECK:
                self.gap = self.compute_gap(target_gap, False)
                if self.gap <= target_gap:
                    return 0
                if not working_set.has_excess_candidates:
                    pause_fraction = 0
                working_set.has_excess_candidates = False
                continue

            cannot_improve = reason == STALLED and not self.proximal_solver.upgrade_model()
            uses_newton_bound = has_unpenalized or reason == SMALL_DECREASE or reason == STALLED
            self.gap = self.compute_gap(target_gap, uses_newton_bound)
            if self.gap <= self.tol or reason == MAX_ITER:
                return 0
            if cannot_improve or tolerance_scale <= MIN_TOLERANCE_SCALE:
                return 0
            tolerance_scale *= TOLERANCE_REDUCTION

    cdef bint try_extrapolation(self, double last_strength) except -1:
        """Extrapolate the last two solutions linearly in log(strength), and update `previous_W`.

        Return True if the extrapolated point decreased the objective and was accepted.
        """
        cdef ProximalNewton solver = self.proximal_solver
        cdef const WorkingSetPenalty *penalty = &solver.penalty
        cdef const int64_t *flat_indices = self.working_set.flat_indices
        cdef const double *current_W = solver.current.W
        cdef double *previous_W = self.working_set.previous_W
        cdef double *trial_W = solver.trial.W
        cdef Index group, column, i, k
        cdef bint can_extrapolate = (
            self.previous_W_strength > last_strength > self.strength and self.has_remaining_steps())
        cdef double ratio = (
            log(last_strength / self.strength) / log(self.previous_W_strength / last_strength))
        ratio = min(ratio, MAX_EXTRAPOLATION_RATIO)
        for i in range(self.X.n_coefficients):
            trial_W[i] = current_W[i] + ratio * (current_W[i] - previous_W[flat_indices[i]])
            previous_W[flat_indices[i]] = current_W[i]
        self.previous_W_strength = last_strength
        if not can_extrapolate:
            return False
        # A penalized group that is 0, or that the extrapolation moves past 0, is set to 0.
        for group in range(penalty.n_group_indices):
            if (penalty.lasso[group] > 0
                    and compute_group_dot(penalty, group, trial_W, current_W) <= 0):
                for column in range(group, group + penalty.group_column_counts[group]):
                    for k in range(penalty.n_outputs_per_group):
                        trial_W[column + k * penalty.n_group_indices] = 0
        for i in range(self.X.n_coefficients if penalty.has_bounds else 0):
            trial_W[i] = min(max(trial_W[i], penalty.lower[i]), penalty.upper[i])
        solver.evaluate(&solver.trial)
        if not solver.trial.loss + self.strength * solver.trial.penalty < self.compute_objective():
            return False
        solver.accept_trial()
        self.working_set.is_full_gradient_current = False
        return True

    cdef double compute_objective(self) noexcept:
        cdef ProximalNewton solver = self.proximal_solver
        return solver.current.loss + self.strength * solver.current.penalty

    cdef PauseReason take_steps(self, double tol, double pause_fraction) except *:
        """Take steps on the working set, and return the reason for pausing.

        The steps pause when the working set's gap is within `tol`, when one step contributes at
        most `pause_fraction` of the total decrease, or for another `PauseReason`.
        """
        cdef ProximalNewton solver = self.proximal_solver
        cdef double total_decrease = 0, min_bound = INFINITY, reference_objective = INFINITY
        cdef double bound = INFINITY, target_bound, objective, negligible_fraction
        cdef Index n_steps = 0, last_improvement_step = 0, n_stalled_steps
        while True:
            objective = self.compute_objective()
            # The previous bound remains valid, because each step decreases the objective.
            if n_steps == 0 or self.should_update_bound(objective):
                bound = compute_working_set_gap_bound(
                    &self.dual, self.working_set, solver.current.gradient)
            target_bound = tol * self.compute_denominator(objective, bound)
            if n_steps > 0 and self.try_intercept_step(bound, target_bound):
                bound = compute_working_set_gap_bound(
                    &self.dual, self.working_set, solver.current.gradient)
                objective = self.compute_objective()
            if self.report_progress is not None:
                self.report_progress(
                    self.objective_values,
                    bound if self.strength == self.target_strength else objective, target_bound)
            # The bound ignores unpenalized features, so they also require a small decrease.
            if bound <= target_bound and (not self.dual.has_unpenalized or (
                    n_steps > 0 and solver.decrease <= 0.01 * target_bound)):
                return GAP_CONVERGED
            if n_steps > 0 and self.is_on_path and self.try_dual_correction(
                    bound, tol * self.compute_denominator(objective, 0)):
                return CORRECTED_GAP_CONVERGED
            if not self.has_remaining_steps():
                return MAX_ITER
            if tol > 0 and bound <= self.tol * self.compute_denominator(objective, bound):
                self.n_polishing_steps += 1
                if self.n_polishing_steps == MAX_POLISHING_STEPS:
                    return SMALL_DECREASE
                # A bounded fit polishes its objective, which converges faster than its bound.
                if solver.penalty.has_bounds and n_steps > 0 and solver.decrease <= target_bound:
                    return SMALL_DECREASE
            if n_steps > 1 and solver.decrease <= pause_fraction * total_decrease and not (
                    solver.has_backtracked or self.has_large_subgradient()):
                return WORKING_SET_CHECK

            n_stalled_steps = n_steps - last_improvement_step
            negligible_fraction = 1e-3 if solver.model.kind == FULL else 1e-14
            if bound < 0.7 * min_bound or objective < reference_objective * (1 - 1e-13):
                min_bound = min(bound, min_bound)
                reference_objective = objective
                last_improvement_step = n_steps
            elif n_stalled_steps > 1 and solver.decrease < (
                    tol * self.compute_denominator(objective, 0) * negligible_fraction):
                return SMALL_DECREASE
            elif n_stalled_steps > (MAX_STALLED_EXACT_STEPS if solver.model.is_exact
                                    else MAX_STALLED_STEPS + solver.n_steps // 2):
                return STALLED

            if not solver.take_step():
                return STALLED
            total_decrease += solver.decrease
            n_steps += 1
            self.working_set.is_full_gradient_current = False
            self.append_history()

    cdef bint should_update_bound(self, double objective) noexcept:
        """Return False if the bound is costly, and the last decrease shows that it exceeds `tol`.

        It is costly with bounds on the coefficients and an implicit Hessian, whose steps are cheap.
        """
        cdef ProximalNewton solver = self.proximal_solver
        return (not solver.penalty.has_bounds or solver.model.kind != IMPLICIT
                or self.report_progress is not None
                or solver.decrease <= MAX_DECREASE_PER_BOUND * self.tol * objective)

    cdef bint try_intercept_step(self, double bound, double target_bound) except -1:
        """Take a Newton step on the intercept if only its gradient keeps `bound` above the target.

        The bound of a bounded ridge is linear in the intercept's gradient, but quadratic in the
        other gradients. So one pass can replace several steps. Return True if W has changed.
        """
        cdef ProximalNewton solver = self.proximal_solver
        cdef Index intercept_index = self.X.n_coefficients - 1
        cdef size_t n_bytes = self.X.n_coefficients * sizeof(double)
        if not (solver.penalty.has_bounds and self.X.has_intercept and self.X.n_outputs == 1):
            return False
        if self.dual.has_unpenalized or solver.model.kind != IMPLICIT or not (
                solver.decrease / MAX_DECREASE_PER_BOUND < target_bound < bound):
            return False
        memcpy(solver.direction, solver.current.gradient, n_bytes)
        solver.direction[intercept_index] = 0
        if compute_working_set_gap_bound(&self.dual, self.working_set, solver.direction) > (
                0.9 * target_bound):
            return False
        memcpy(solver.trial.W, solver.current.W, n_bytes)
        solver.trial.W[intercept_index] -= (
            solver.current.gradient[intercept_index] / solver.model.diagonal[intercept_index])
        solver.evaluate(&solver.trial)
        if not solver.trial.loss <= solver.current.loss:
            return False
        solver.accept_trial()
        return True

    cdef bint try_dual_correction(self, double bound, double target_bound) except -1:
        """Return True if a dual correction reduces `bound` to within `target_bound`.

        It is computed only if it is predicted to succeed and to cost less than further steps.
        """
        cdef ProximalNewton solver = self.proximal_solver
        cdef double predicted_bound = solver.decrease * self.corrected_bound_per_decrease
        if self.dual.has_unpenalized or not 0 < predicted_bound < target_bound < bound:
            return False
        if estimate_correction_cycles(self.working_set) > (
                0.7 * solver.estimate_cycles_per_digit() * log10(bound / target_bound)):
            return False
        cdef double required_bound = 0.9 * target_bound
        self.correction_arrays = []
        cdef double corrected_bound = compute_dual_correction(
            &self.correction, &self.dual, self.working_set, required_bound, self.correction_arrays)
        if corrected_bound <= required_bound:
            self.corrected_bound_per_decrease = max(
                self.corrected_bound_per_decrease * max(0.5, sqrt(corrected_bound / target_bound)),
                1.0)
            return True
        self.corrected_bound_per_decrease = (
            min(1.5 * corrected_bound, 10 * target_bound) / solver.decrease)
        return False

    cdef double compute_corrected_gap(self) except -1:
        """Return the gap over all features at the corrected residuals.

        The full gradient is left at those residuals, which is accurate enough for `select_groups`.
        """
        cdef double objective = self.compute_objective(), bound = self.correction.divergence
        add_to_residuals(&self.correction, self.X, 1)
        self.working_set.update_full_gradient_with(self.correction.gradient)
        add_to_residuals(&self.correction, self.X, -1)
        bound += compute_full_gap_bound(
            &self.dual, self.working_set, self.X.gradient, self.X.gradient_norms)
        return self.convert_to_gap(objective, bound)

    cdef bint has_large_subgradient(self) noexcept:
        """Return True if the subgradient on the support is large relative to the L1 weights.

        A small decrease then indicates slow convergence, not optimality. Enlarging the working set
        at that point would add far too many features to the support.
        """
        cdef ProximalNewton solver = self.proximal_solver
        cdef const WorkingSetPenalty *penalty = &solver.penalty
        cdef Index group
        cdef double ratio_sum = 0, n_active_groups = 0, l1_weight
        for group in range(penalty.n_group_indices):
            l1_weight = self.strength * penalty.lasso[group]
            if l1_weight > 0 and compute_group_norm(penalty, group, solver.current.W) > 0:
                ratio_sum += (
                    compute_group_norm(penalty, group, solver.current.subgradient) / l1_weight
                )
                n_active_groups += 1
        return ratio_sum > MAX_SUBGRADIENT_RATIO * n_active_groups

    cdef double compute_denominator(self, double objective, double bound) except -1:
        """Return a lower bound on min(F*, F0 - F*), given F and a `bound` on F - F*."""
        null_objective = self.null_objective
        if self.null_penalty > 0 and null_objective is not None:
            null_objective += self.strength * self.null_penalty
        return compute_gap_denominator(objective, null_objective, bound, MIN_RELATIVE_NULL_DECREASE)

    cdef double convert_to_gap(self, double objective, double bound) except -1:
        return bound / self.compute_denominator(objective, bound) if bound < objective else INFINITY

    cdef double compute_gap(self, double target_gap, bint uses_newton_bound) except -1:
        """Return the gap over all features.

        If `uses_newton_bound` and the standard gap exceeds `tol`, Newton steps tighten it toward
        `target_gap`.
        """
        cdef double objective = self.compute_objective(), bound = INFINITY
        cdef double denominator = self.compute_denominator(objective, 0)
        self.working_set.update_full_gradient()
        if not self.dual.has_unpenalized:
            bound = compute_full_gap_bound(
                &self.dual, self.working_set, self.X.gradient, self.X.gradient_norms)
        if uses_newton_bound and not bound <= 0.99 * self.tol * denominator:
            bound = min(bound, self.compute_newton_bound(self, 0.99 * target_gap * denominator))
        return self.convert_to_gap(objective, bound)

    def compute_gap_bound(self, gradient, curvatures, double roundoff):
        """Return the bound at W for a dual point with this `gradient`, excluding its divergence.

        The rounding error of `gradient` is `roundoff` * sqrt(`curvatures`).
        """
        penalized_gradient = gradient.copy()
        cdef double *values = get_double_pointer(penalized_gradient)
        cdef double unpenalized_bound = remove_unpenalized_gradient(
            self.working_set, values, get_double_pointer(curvatures), roundoff)
        if not unpenalized_bound < INFINITY:
            return INFINITY
        return unpenalized_bound + compute_full_gap_bound(
            &self.dual, self.working_set, values, NULL)
