"""Selection of a lasso's working set: the nonzero groups, and the candidates with largest gradient.

Here W has shape (n_features + 1, n_outputs), so each group is a contiguous range of the flattened
W. Row j starts `n_groups_per_feature` groups, each of `group_column_counts[j]` *
`n_outputs_per_group` coefficients. The score of a group is its gradient norm divided by its L1
weight, which is the penalty strength below which it becomes nonzero. The score is 0 if a bound
keeps the group at 0. Coefficients without an L1 weight are always in the working set.
"""
cimport numpy as cnp
from libc.math cimport INFINITY
from libc.stdint cimport int32_t
from libc.string cimport memcpy

from softlogit.kernels.linalg.quickselect cimport select_kth_largest
from softlogit.kernels.runtime.allocation cimport (
    allocate_like,
    allocate_owned_doubles,
    allocate_owned_zeros,
    allocate_vector,
    allocate_zero_matrix,
    get_double_pointer,
    get_index_pointer,
)
from softlogit.kernels.working_set.base cimport has_threads_for_slices
from softlogit.kernels.working_set.range_loop cimport Reduction
from softlogit.objective.proximal cimport WorkingSetPenalty, compute_group_norm
from softlogit.solvers.proximal.hessian_approximation cimport FULL

cnp.import_array()

# The capacity for groups that are 0 is MIN_CAPACITY, plus CAPACITY_PER_CLASS per class, plus a
# fraction of the number of nonzero groups. The larger fraction is for groups that already violate
# the optimality conditions.
cdef double MIN_CAPACITY = 24, CAPACITY_PER_CLASS = 4
cdef double CANDIDATE_CAPACITY_FRACTION = 0.15, VIOLATOR_CAPACITY_FRACTION = 0.8
# A group is a candidate if its score exceeds this fraction of the penalty strength.
cdef double CANDIDATE_SCORE_FRACTION = 0.7
# All groups are selected at once if X has at least this many rows per coefficient, and at
# least this fraction of the groups is nonzero or violates the optimality conditions.
cdef double MIN_ROWS_TO_SELECT_ALL = 15, MIN_FRACTION_TO_SELECT_ALL = 0.4
# The number of adjacent columns that can be assigned to different batches of a sweep. It must be a
# power of 2.
cdef Index INTERLEAVED_COLUMNS = 64
# The sweeps of a bounded ridge omit most entries of X. On fewer threads than this, batching them
# saves less time than the additional steps and the interleaved column order cost.
cdef int MIN_RIDGE_BATCH_THREADS = 4
cdef double SCAN_CYCLES_PER_FEATURE = 10, SCAN_CYCLES_PER_COEFFICIENT = 10

cdef struct CandidateQuery:
    void *working_set
    double min_score


cdef class WorkingSet:
    """The full coefficient matrix `W`, and a `proximal_solver` for a subset of its coefficients.

    `W` and `X.gradient` are as of the last `update_full_gradient`. Coefficient i of the working set
    is W[flat_indices[i]]. `entry_threshold` is the maximum score outside the working set. On a
    path, `previous_W` is the solution before the last.
    """

    def __init__(self, WorkingSetMatrix X, l1_weights, l2_weights, group_column_counts,
                 double max_entries, bint prefers_full_hessian, bounds=None):
        """Create an empty working set. The three arrays have one element per row of W.

        `group_column_counts` has the number of adjacent columns of a group at its first column,
        and 0 at its other columns. `max_entries` limits the size of Hessian approximations.
        `bounds` is None, or the lower and upper bounds as C-contiguous arrays of the shape of W.
        """
        cdef Index size = (X.n_features + 1) * X.n_outputs, max_column_count = 1, j
        self.X = X
        self.proximal_solver = ProximalNewton(X, max_entries, prefers_full_hessian)
        self.arrays = [l1_weights, l2_weights, group_column_counts, bounds]
        self.l1_weights = get_double_pointer(l1_weights)
        self.l2_weights = get_double_pointer(l2_weights)
        self.group_column_counts = get_index_pointer(group_column_counts)
        self.coefficients = allocate_zero_matrix(X.n_features + 1, X.n_outputs)
        self.W = get_double_pointer(self.coefficients)
        self.previous_W = allocate_owned_doubles(self.arrays, size)
        self.is_member = <char *>allocate_owned_zeros(self.arrays, size, sizeof(char))

        cdef WorkingSetPenalty *penalty = &self.proximal_solver.penalty
        for j in range(X.n_features):
            max_column_count = max(max_column_count, self.group_column_counts[j])
        self.n_outputs_per_group = penalty.n_outputs_per_group
        self.n_groups_per_feature = X.n_outputs // self.n_outputs_per_group
        self.has_multicolumn_groups = max_column_count > 1
        penalty.max_group_size = max_column_count * self.n_outputs_per_group
        penalty.has_groups = penalty.max_group_size > 1
        penalty.has_bounds = bounds is not None
        if penalty.has_bounds:
            self.lower_bounds = get_double_pointer(bounds[0])
            self.upper_bounds = get_double_pointer(bounds[1])
            if X.n_threads < MIN_RIDGE_BATCH_THREADS and not l1_weights.any():
                X.supports_slices = False

    cdef int reset_to(self, const double *W) except -1:
        """Restart at `W`, with its nonzero groups and the unpenalized groups as the working set."""
        cdef WorkingSetMatrix X = self.X
        cdef Index j, index
        for index in range(X.n_coefficients):
            self.W[self.flat_indices[index]] = 0
        for j in range(X.n_features + 1):
            X.gradient_norms[j] = 0
            for index in range(j * X.n_outputs, (j + 1) * X.n_outputs):
                if W[index] != 0:
                    self.W[index] = W[index]
                    X.gradient_norms[j] = INFINITY  # This makes `select_groups` include feature j.
        combine_group_norms(self, X.gradient_norms)
        self.is_full_gradient_current = False
        self.select_groups(INFINITY)
        return self.update_full_gradient()

    cdef int update_full_gradient(self) except -1:
        """Update `W`, `X.gradient` and `entry_threshold` to the solver's current iterate."""
        if not self.is_full_gradient_current:
            self.update_full_gradient_with(self.proximal_solver.current.gradient)
            self.is_full_gradient_current = True
        return 0

    cdef int update_full_gradient_with(self, const double *gradient) except -1:
        """Update `W`, `X.gradient` and `entry_threshold`, using the residuals stored in `X`.

        `gradient` is the loss gradient on the working set at those residuals.
        """
        cdef WorkingSetMatrix X = self.X
        cdef ProximalNewton solver = self.proximal_solver
        cdef bint is_first_pass = X.needs_column_statistics
        cdef bint has_all_coefficients = X.n_coefficients == (X.n_features + 1) * X.n_outputs
        cdef Index i, j
        if is_first_pass or not has_all_coefficients:
            solver.refresh_residuals()
            X.compute_full_gradient()
            solver.n_passes += 1
        for i in range(X.n_coefficients):
            self.W[self.flat_indices[i]] = solver.current.W[i]
            X.gradient[self.flat_indices[i]] = gradient[i]
        if has_all_coefficients:
            for j in range(X.n_features):
                X.store_feature_gradient(j, X.gradient + j * X.n_outputs, 1)
        combine_group_norms(self, X.gradient_norms)
        if is_first_pass:
            combine_group_norms(self, X.column_l1_norms)
        self.entry_threshold = compute_entry_threshold(self)
        return 0

    cdef bint would_exceed_capacity(self, double strength) except -1:
        """Return True if more groups would enter at `strength` than one selection can add."""
        # The count also updates `n_active_groups`, on which the capacity depends.
        cdef Index n_violators = count_candidates(self, strength, NULL)
        return n_violators > compute_capacity(self, VIOLATOR_CAPACITY_FRACTION) and (
            not should_select_all(self, n_violators))

    cdef int select_groups(self, double strength) except -1:
        """Select the nonzero groups, the unpenalized groups and the best candidates at `strength`.

        The proximal solver is restarted on the new working set.
        """
        cdef WorkingSetMatrix X = self.X
        cdef Index n_outputs = X.n_outputs, n_columns, n_coefficients = 0
        cdef Index i, position, column, index, k
        cdef double min_score = find_min_score(self, strength) if strength < INFINITY else INFINITY
        cdef list arrays = []
        cdef int64_t *features = <int64_t *>allocate_owned_zeros(
            arrays, X.n_features + n_outputs + 2, sizeof(int64_t))
        cdef int64_t *class_starts = features + X.n_features + 1

        for i in range(X.n_coefficients):
            self.is_member[self.flat_indices[i]] = False
        n_columns = mark_members(self, min_score, features, &n_coefficients)
        for i in range(X.n_coefficients):
            if not self.is_member[self.flat_indices[i]]:
                self.previous_W[self.flat_indices[i]] = 0

        # The coefficients of the working set are ordered by class, and then by column.
        cdef const int32_t *column_order = order_columns(self, features, n_columns, arrays)
        cdef int32_t *columns = <int32_t *>allocate_owned_zeros(
            arrays, n_coefficients, sizeof(int32_t))
        self.flat_indices = <int64_t *>allocate_owned_zeros(arrays, n_coefficients, sizeof(int64_t))
        i = 0
        for k in range(n_outputs):
            for position in range(n_columns):
                column = column_order[position]
                index = features[column] * n_outputs + k
                if self.is_member[index]:
                    columns[i] = <int32_t>column
                    self.flat_indices[i] = index
                    i += 1
            class_starts[k + 1] = i

        self.selection_arrays = arrays
        self.cached_feature_indices = None
        self.proximal_solver.model.arrays = None  # This frees the old Hessian before X allocates.
        X.set_working_set(n_columns - 1, features, class_starts, columns)
        restart_solver(self)
        self.entry_threshold = compute_entry_threshold(self)
        return 0

    def copy_loss_gradient(self):
        """Return the gradient of the loss at `W`, as of the last `update_full_gradient`."""
        gradient = allocate_like(self.coefficients)
        memcpy(get_double_pointer(gradient), self.X.gradient, cnp.PyArray_NBYTES(gradient))
        return gradient

    def build_hessian(self, double max_entries):
        """Build the exact, undamped Hessian on the working set at W.

        Return False, without building it, if it has more than `max_entries` entries.
        """
        cdef ProximalNewton solver = self.proximal_solver
        if <double>self.X.n_coefficients * self.X.n_coefficients > max_entries:
            return False
        solver.damping_factor = 0
        solver.oversampling = INFINITY
        solver.build_model(FULL)
        solver.damping_factor = 1e-8
        solver.oversampling = 1
        return True

    def add_newton_step(self, V, gradient, double margin):
        """Add to `V` the proximal Newton step from W + V, where the loss gradient is `gradient`.

        Call `build_hessian` first. The step is computed for a penalty that is lower by about
        `margin`, so that the resulting dual point remains feasible despite roundoff.
        """
        cdef ProximalNewton solver = self.proximal_solver
        cdef double strength = solver.penalty.strength
        cdef double *step = get_double_pointer(V)
        cdef const double *gradient_data = get_double_pointer(gradient)
        cdef Index i, index
        for i in range(self.X.n_coefficients):
            index = self.flat_indices[i]
            solver.model.point[i] = self.W[index] + step[index]
            solver.model.gradient[i] = gradient_data[index]
        if solver.current.penalty > 0:
            solver.penalty.strength -= min(margin / solver.current.penalty, 0.01 * strength)
        solver.model.minimize()
        solver.penalty.strength = strength
        for i in range(self.X.n_coefficients):
            step[self.flat_indices[i]] += solver.model.coef_update[i]

    def get_feature_indices(self):
        """Return the indices of the features in the working set, without the intercept."""
        cdef Index n_features = self.X.n_working_features
        if self.cached_feature_indices is None:
            self.cached_feature_indices = allocate_vector(n_features, cnp.NPY_INTP)
            memcpy(get_index_pointer(self.cached_feature_indices), self.X.features,
                   n_features * sizeof(int64_t))
        return self.cached_feature_indices


cdef void combine_group_norms(WorkingSet self, double *column_norms) noexcept:
    """Replace the `column_norms` of each multicolumn group by their Euclidean norm."""
    cdef Index j, i
    cdef double combined_norm
    if not self.has_multicolumn_groups:
        return
    for j in range(self.X.n_features):
        combined_norm = compute_norm(column_norms + j, self.group_column_counts[j])
        for i in range(j, j + self.group_column_counts[j]):
            column_norms[i] = combined_norm


cdef int32_t *order_columns(WorkingSet self, const int64_t *features, Index n_columns,
                            list arrays) except NULL:
    """Return the order of the `n_columns` columns within a class. The intercept is last.

    Adjacent columns are often correlated, as are the words of one document if words are numbered by
    first occurrence. Batched sweeps update contiguous ranges concurrently, so in that case the
    groups are sorted by the bit-reversed remainder of their index, which separates neighbors.
    """
    cdef int32_t *order = <int32_t *>allocate_owned_zeros(arrays, n_columns, sizeof(int32_t))
    cdef Index stride = INTERLEAVED_COLUMNS if has_threads_for_slices(self.X) else 1
    cdef Index position = 0, remainder = 0, first, column, bit
    for _ in range(stride):
        first = remainder
        while first < n_columns - 1:
            for column in range(first, first + self.group_column_counts[features[first]]):
                order[position] = <int32_t>column
                position += 1
            first += stride
        bit = stride // 2
        while remainder & bit:
            remainder ^= bit
            bit //= 2
        remainder |= bit
    order[n_columns - 1] = <int32_t>(n_columns - 1)
    return order


cdef inline double estimate_scan_cycles(WorkingSetMatrix X) noexcept:
    return (SCAN_CYCLES_PER_FEATURE * X.n_features
            + SCAN_CYCLES_PER_COEFFICIENT * X.n_working_features * X.n_outputs)


cdef double compute_entry_threshold(WorkingSet self) except -1:
    """Return the maximum score of a group outside the working set."""
    return self.X.loop.reduce(
        reduce_max_score, <void *>self, self.X.n_features, estimate_scan_cycles(self.X)).maximum


cdef void reduce_max_score(void *working_set, Index first, Index last,
                           Reduction *out) noexcept nogil:
    out.maximum = find_max_score(<WorkingSet>working_set, (<WorkingSet>working_set).X, first, last)


cdef inline double find_max_score(WorkingSet self, WorkingSetMatrix X, Index first,
                                  Index last) noexcept nogil:
    cdef Index j, index, group_size
    cdef double max_score = 0, score
    for j in range(first, last):
        if X.gradient_norms[j] > max_score * self.l1_weights[j]:
            group_size = self.group_column_counts[j] * self.n_outputs_per_group
            for index in range(j * X.n_outputs, j * X.n_outputs + self.n_groups_per_feature):
                if not self.is_member[index]:
                    score = (compute_projected_gradient_norm(self, index, group_size)
                             / self.l1_weights[j])
                    max_score = max(max_score, score)
    return max_score


cdef Index compute_capacity(WorkingSet self, double active_fraction) noexcept:
    """Return the number of groups at 0 that the working set may contain."""
    return <Index>(MIN_CAPACITY + CAPACITY_PER_CLASS * self.n_groups_per_feature
                   + active_fraction * self.n_active_groups)


cdef bint should_select_all(WorkingSet self, Index n_violators) noexcept:
    """Return True if one complete working set is cheaper than a sequence of growing ones.

    Each new working set on a dense or sharded X needs a copy of its columns, and a new Hessian. The
    blocks of the complete Hessian must fit in memory, because a sharded X has no other method.
    """
    cdef WorkingSetMatrix X = self.X
    cdef double n_groups = X.n_features * self.n_groups_per_feature
    cdef double n_block_entries = X.n_outputs * (X.n_features + 1.0) ** 2
    return (X.supports_row_sampling
            and 2 * n_block_entries <= self.proximal_solver.max_entries
            and X.n_rows >= MIN_ROWS_TO_SELECT_ALL * X.n_features * X.n_outputs
            and self.n_active_groups + n_violators >= MIN_FRACTION_TO_SELECT_ALL * n_groups)


cdef Index count_candidates(WorkingSet self, double min_score, double *scores) except -1:
    """Return the number of penalized groups at 0 whose score exceeds `min_score`.

    Their scores are written to `scores` unless it is NULL. `n_active_groups` is updated too.
    """
    cdef WorkingSetMatrix X = self.X
    cdef const WorkingSetPenalty *penalty = &self.proximal_solver.penalty
    cdef const double *working_W = self.proximal_solver.current.W
    cdef CandidateQuery query = CandidateQuery(<void *>self, min_score)
    cdef Index group
    self.n_active_groups = 0
    for group in range(penalty.n_group_indices):
        if penalty.lasso[group] > 0 and compute_group_norm(penalty, group, working_W) > 0:
            self.n_active_groups += 1
    if scores:
        return scan_candidates(self, X, min_score, 0, X.n_features, scores)
    return <Index>X.loop.reduce(
        reduce_candidate_count, &query, X.n_features, estimate_scan_cycles(X)).sums[0]


cdef void reduce_candidate_count(void *context, Index first, Index last,
                                 Reduction *out) noexcept nogil:
    cdef const CandidateQuery *query = <CandidateQuery *>context
    out.sums[0] = scan_candidates(<WorkingSet>query.working_set, (<WorkingSet>query.working_set).X,
                                  query.min_score, first, last, NULL)


cdef Index scan_candidates(WorkingSet self, WorkingSetMatrix X, double min_score, Index first,
                           Index last, double *scores) noexcept nogil:
    """Count the penalized groups at 0 in features [first, last) with a score above `min_score`.

    Their scores are written to `scores` unless it is NULL.
    """
    cdef Index j, index, group_size, n_candidates = 0
    cdef double gradient_norm, threshold
    for j in range(first, last):
        threshold = min_score * self.l1_weights[j]
        if X.gradient_norms[j] > threshold > 0:
            group_size = self.group_column_counts[j] * self.n_outputs_per_group
            for index in range(j * X.n_outputs, j * X.n_outputs + self.n_groups_per_feature):
                gradient_norm = compute_projected_gradient_norm(self, index, group_size)
                if gradient_norm > threshold and compute_norm(self.W + index, group_size) == 0:
                    if scores:
                        scores[n_candidates] = gradient_norm / self.l1_weights[j]
                    n_candidates += 1
    return n_candidates


cdef double find_min_score(WorkingSet self, double strength) except -1:
    """Return the score that a group at 0 needs to be selected, and set `has_excess_candidates`."""
    cdef list arrays = []
    cdef double min_score = strength
    cdef Index n_candidates = count_candidates(self, min_score, NULL)
    cdef Index capacity = compute_capacity(self, VIOLATOR_CAPACITY_FRACTION)
    cdef Index candidate_capacity = compute_capacity(self, CANDIDATE_CAPACITY_FRACTION)
    if should_select_all(self, n_candidates):
        self.has_excess_candidates = False
        return 0
    self.has_excess_candidates = n_candidates > capacity
    if self.X.n_features * self.n_groups_per_feature - self.n_active_groups <= candidate_capacity:
        return 0
    if not self.has_excess_candidates:
        capacity = max(candidate_capacity, n_candidates)
        min_score = CANDIDATE_SCORE_FRACTION * strength
        n_candidates = count_candidates(self, min_score, NULL)
    if n_candidates <= capacity:
        return min_score
    cdef double *scores = allocate_owned_doubles(arrays, n_candidates)
    count_candidates(self, min_score, scores)
    return select_kth_largest(scores, n_candidates, capacity) * (1 - 1e-15)


cdef Index mark_members(WorkingSet self, double min_score, int64_t *features,
                        Index *n_coefficients) noexcept:
    """Set `is_member` for each selected coefficient, and add their number to `n_coefficients`.

    Write the features that have a member to `features`, and return their number, which includes
    the intercept. A feature that is nonzero in over half the classes is selected for all classes.
    """
    cdef WorkingSetMatrix X = self.X
    cdef Index n_outputs = X.n_outputs, n_columns = 0, old_column = 0
    cdef Index n_nonzeros, group_size, j, index
    cdef bint is_selected = False, has_member
    for j in range(X.n_features + 1):
        if X.n_coefficients and j == X.features[old_column]:
            old_column += 1
        elif self.l1_weights[j] > 0 and X.gradient_norms[j] < min_score * self.l1_weights[j]:
            is_selected = False
            continue
        group_size = self.group_column_counts[j] * self.n_outputs_per_group
        n_nonzeros = 0
        for index in range(j * n_outputs, (j + 1) * n_outputs):
            n_nonzeros += self.W[index] != 0
        has_member = False
        for index in range(j * n_outputs, (j + 1) * n_outputs):
            # The decision at the first coefficient of a group applies to its other coefficients.
            if group_size and index < j * n_outputs + self.n_groups_per_feature:
                is_selected = (
                    self.l1_weights[j] == 0
                    or 2 * n_nonzeros > n_outputs
                    or compute_norm(self.W + index, group_size) > 0
                    or compute_projected_gradient_norm(self, index, group_size)
                    >= min_score * self.l1_weights[j])
            if is_selected:
                self.is_member[index] = True
                has_member = True
                n_coefficients[0] += 1
        if has_member:
            features[n_columns] = j
            n_columns += 1
    return n_columns


cdef int restart_solver(WorkingSet self) except -1:
    """Reset the proximal solver, and copy the working set's point and penalty into it."""
    cdef WorkingSetMatrix X = self.X
    cdef ProximalNewton solver = self.proximal_solver
    cdef WorkingSetPenalty *penalty = &solver.penalty
    cdef Index i, j, group = 0
    solver.reset()
    for i in range(X.n_coefficients):
        j = X.features[X.working_set_indices[i]]
        solver.current.W[i] = self.W[self.flat_indices[i]]
        solver.current.gradient[i] = X.gradient[self.flat_indices[i]]
        penalty.lasso[i] = self.l1_weights[j]
        penalty.ridge[i] = self.l2_weights[j]
        if penalty.has_bounds:
            penalty.lower[i] = self.lower_bounds[self.flat_indices[i]]
            penalty.upper[i] = self.upper_bounds[self.flat_indices[i]]
        if self.group_column_counts[j]:
            group = i % penalty.n_group_indices
        penalty.group_column_counts[i] = <int32_t>self.group_column_counts[j]
        penalty.group_start_indices[i] = <int32_t>group
    if self.is_full_gradient_current:
        solver.compute_penalty_and_subgradient(&solver.current)
    else:
        solver.evaluate(&solver.current)
    return 0
