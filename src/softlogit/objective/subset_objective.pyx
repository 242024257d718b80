"""The objective restricted to a subset of the feature groups, for best-subset selection."""
cimport numpy as cnp
from libc.math cimport INFINITY, fabs, sqrt
from libc.stdint cimport int32_t, int64_t
from libc.string cimport memcpy

from softlogit.kernels.linalg.reductions cimport dot
from softlogit.kernels.runtime.allocation cimport (
    allocate_like,
    allocate_matrix,
    allocate_vector,
    allocate_zero_matrix,
    allocate_zero_vector,
    get_double_pointer,
    get_index_pointer,
)
from softlogit.kernels.runtime.parallel cimport get_data_pointer

from softlogit.kernels.data.column_statistics import compute_squared_scales

cnp.import_array()

# The ridge strength that the search applies to an unpenalized column, after standardization. It
# keeps the optimum finite, so that subsets that separate the classes can be ranked.
cdef double MIN_RIDGE = 1e-8
# The number of discarded scores above which `find_largest_indices` partitions before sorting.
cdef Index MIN_DISCARDED_TO_PARTITION = 100


cdef class Subset:
    """A list of selected `groups`, the `problem` restricted to them, and a `point` of that problem.

    `columns` has the columns of each group in order, followed by the forced columns, which are in
    every subset. `remaining_decrease` is an approximate upper bound on the decrease of the
    objective in a refit. `full_gradient`, `gradient_norms` and `quadratic_model` are None until
    they are computed.
    """

    def __init__(self, list groups, columns, problem, point):
        self.groups = groups
        self.columns = columns
        self.problem = problem
        self.point = point
        self.remaining_decrease = INFINITY

    cpdef Subset with_point(self, point):
        return Subset(self.groups, self.columns, self.problem, point)


cdef class SubsetObjective:
    """The objective of a best-subset search, which can be evaluated on any list of groups.

    Column j is treated as centered on `means[j]`, and the norm of its coefficients is
    |W_j| * column_scales[j]. `mean_squares` has the mean squares of the centered columns. `problem`
    has the ridge of the search, which is the user's ridge plus `added_ridge`.
    """

    def __init__(self, problem, moments, group_indices, ridge, column_scales):
        """Initialize the objective from `moments`, the means and variances of the columns.

        `group_indices` has the group of each column, from 0, or -1 for a forced column. If
        `column_scales` is None, the scales are the standard deviations, and `ridge` applies to the
        standardized columns.
        """
        cdef Index n_features = len(group_indices), j
        cdef bint is_standardized = column_scales is None
        cdef bint has_intercept = problem.intercept
        scales = compute_squared_scales(*moments)
        search_ridge = allocate_zero_vector(n_features + 1, cnp.NPY_DOUBLE)
        self.means = allocate_like(scales)
        self.mean_squares = allocate_like(scales)
        self.added_ridge = allocate_like(scales)
        self.column_scales = scales if is_standardized else column_scales
        cdef const double *column_means = get_double_pointer(moments[0])
        cdef const double *variances = get_double_pointer(moments[1])
        cdef const double *user_ridge = get_double_pointer(ridge)
        cdef double *scale_data = get_double_pointer(scales)
        cdef double *ridge_data = get_double_pointer(search_ridge)
        cdef double squared_scale, strength, added_strength
        for j in range(n_features):
            squared_scale = scale_data[j]
            scale_data[j] = sqrt(squared_scale)
            strength = user_ridge[j] * squared_scale if is_standardized else user_ridge[j]
            added_strength = 0 if strength else MIN_RIDGE * squared_scale
            ridge_data[j] = strength or added_strength
            (<double *>self.added_ridge.data)[j] = added_strength
            (<double *>self.means.data)[j] = column_means[j] if has_intercept else 0
            (<double *>self.mean_squares.data)[j] = variances[j] + (
                0 if has_intercept else column_means[j] * column_means[j])
        self.problem = problem.with_ridge(search_ridge)
        self.n_outputs = problem.n_outputs
        self.uses_newton_by_size = {}
        self.sort_columns_by_group(group_indices)
        problem.design.prepare_column_subsets()

    cdef int sort_columns_by_group(self, group_indices) except -1:
        """Build `sorted_columns` and `group_starts` by a counting sort of `group_indices`.

        Group g has the columns sorted_columns[group_starts[g]:group_starts[g + 1]]. The forced
        columns come first.
        """
        cdef const Index *column_groups = get_index_pointer(group_indices)
        cdef Index n_features = len(group_indices), j
        for j in range(n_features):
            self.n_groups = max(self.n_groups, column_groups[j] + 1)
        self.sorted_columns = allocate_like(group_indices)
        self.group_starts = allocate_zero_vector(self.n_groups + 3, cnp.NPY_INTP)
        cdef Index *starts = get_index_pointer(self.group_starts)
        for j in range(n_features):
            starts[column_groups[j] + 2] += 1
        for j in range(self.n_groups + 1):
            starts[j + 1] += starts[j]
        for j in range(n_features):
            (<Index *>self.sorted_columns.data)[starts[column_groups[j] + 1]] = j
            starts[column_groups[j] + 1] += 1
        self.n_forced_columns = starts[0]
        return 0

    cdef Index get_group_size(self, Index group) noexcept nogil:
        cdef const Index *starts = <Index *>self.group_starts.data
        return starts[group + 1] - starts[group]

    def count_max_columns(self, Index n_selected):
        """Return the maximum column count of `n_selected` groups plus the forced columns."""
        if self.n_groups + self.n_forced_columns == len(self.sorted_columns):
            return self.n_forced_columns + min(n_selected, self.n_groups)
        group_sizes = [self.get_group_size(group) for group in range(self.n_groups)]
        return self.n_forced_columns + sum(sorted(group_sizes, reverse=True)[:n_selected])

    cpdef cnp.ndarray get_columns(self, list groups, bint include_forced=False):
        """Return the columns of `groups` in order, and then optionally the forced columns."""
        cdef Index n_forced = self.n_forced_columns if include_forced else 0
        cdef Index n_columns = n_forced, group
        for group in groups:
            n_columns += self.get_group_size(group)
        columns = allocate_vector(n_columns, cnp.NPY_INTP)
        cdef Index *destination = get_index_pointer(columns)
        cdef const Index *sorted_columns = get_index_pointer(self.sorted_columns)
        for group in groups:
            memcpy(destination, sorted_columns + (<Index *>self.group_starts.data)[group],
                   self.get_group_size(group) * sizeof(Index))
            destination += self.get_group_size(group)
        memcpy(destination, sorted_columns, n_forced * sizeof(Index))
        return columns

    def list_unselected_groups(self, Subset subset):
        selected = set(subset.groups)
        return [group for group in range(self.n_groups) if group not in selected]

    def sum_by_group(self, values, list groups):
        """Return the sum of `values` for each of `groups`.

        `values` starts with one element for each column of `get_columns(groups)`.
        """
        sums = allocate_zero_vector(len(groups), cnp.NPY_DOUBLE)
        cdef const double *next_value = get_double_pointer(values)
        for i in range(len(groups)):
            for _ in range(self.get_group_size(groups[i])):
                (<double *>sums.data)[i] += next_value[0]
                next_value += 1
        return sums

    cpdef Subset evaluate_subset(self, list groups, W):
        """Return the subset `groups` evaluated at W.

        W has a row for each column of `groups`, then each forced column, then the intercept.
        """
        columns = self.get_columns(groups, True)
        problem = self.problem.take_columns(columns, True)
        if not columns.shape[0]:
            # The problem has a placeholder column of zeros, which needs a row of W.
            intercept = W
            W = allocate_zero_matrix(2, self.n_outputs)
            memcpy(get_double_pointer(W) + self.n_outputs, get_double_pointer(intercept),
                   self.n_outputs * sizeof(double))
        return Subset(groups, columns, problem, problem.evaluate(W))

    def restrict_to_groups(self, list groups, full_W):
        """Return the subset `groups` evaluated at their rows of `full_W`, which has all features.

        The mean contribution of the dropped features to the logits is added to the intercept.
        """
        columns = self.get_columns(groups, True)
        dropped_W = full_W.copy()
        cdef Index n_columns = columns.shape[0], n_features = len(full_W) - 1
        cdef Index n_outputs = self.n_outputs, i, j, k
        subset_W = allocate_matrix(n_columns + 1, n_outputs, cnp.NPY_DOUBLE)
        cdef double *coef = get_double_pointer(subset_W)
        cdef double *intercept = coef + n_columns * n_outputs
        cdef double *dropped_coef = get_double_pointer(dropped_W)
        cdef const double *means = get_double_pointer(self.means)
        for i in range(n_columns):
            j = (<Index *>columns.data)[i]
            for k in range(n_outputs):
                coef[i * n_outputs + k] = dropped_coef[j * n_outputs + k]
                dropped_coef[j * n_outputs + k] = 0
        memcpy(intercept, dropped_coef + n_features * n_outputs, n_outputs * sizeof(double))
        for j in range(n_features):
            for k in range(n_outputs):
                intercept[k] += means[j] * dropped_coef[j * n_outputs + k]
        return self.evaluate_subset(groups, subset_W)

    def with_added_groups(self, Subset subset, list entering_groups):
        """Return `subset` with `entering_groups` appended, and their coefficients set to 0."""
        groups = subset.groups + entering_groups
        cdef Index n_old_rows = subset.columns.shape[0] - self.n_forced_columns
        # The trailing rows of W belong to the forced columns and the intercept.
        cdef Index n_trailing_rows = self.n_forced_columns + 1
        cdef Index n_new_rows = self.get_columns(groups).shape[0]
        cdef Index n_outputs = self.n_outputs
        cdef size_t row_bytes = n_outputs * sizeof(double)
        old_W = subset.point.W
        W = allocate_zero_matrix(n_new_rows + n_trailing_rows, n_outputs)
        memcpy(get_double_pointer(W), get_double_pointer(old_W), n_old_rows * row_bytes)
        memcpy(get_double_pointer(W) + n_new_rows * n_outputs,
               get_double_pointer(old_W) + (<Index>len(old_W) - n_trailing_rows) * n_outputs,
               n_trailing_rows * row_bytes)
        return self.evaluate_subset(groups, W)

    def expand_coefficients(self, Subset subset):
        """Return the coefficients of all features, with zeros for those not in `subset`."""
        cdef Index n_outputs = self.n_outputs, n_features = self.means.shape[0], i
        cdef size_t row_bytes = n_outputs * sizeof(double)
        full_W = allocate_zero_matrix(n_features + 1, n_outputs)
        subset_W = subset.point.W
        cdef double *full_coef = get_double_pointer(full_W)
        cdef const double *subset_coef = get_double_pointer(subset_W)
        cdef const Index *columns = <Index *>subset.columns.data
        for i in range(subset.columns.shape[0]):
            memcpy(full_coef + columns[i] * n_outputs, subset_coef + i * n_outputs, row_bytes)
        memcpy(full_coef + n_features * n_outputs,
               subset_coef + (<Index>len(subset_W) - 1) * n_outputs, row_bytes)
        return full_W

    def compute_full_gradient(self, Subset subset):
        """Return the gradient at `subset` for all centered features, followed by the intercept."""
        if subset.full_gradient is not None:
            return subset.full_gradient
        subset.full_gradient = self.problem.evaluate(self.expand_coefficients(subset)).gradient
        cdef Index n_outputs = self.n_outputs, n_features = self.means.shape[0], j, k
        cdef double *gradient = get_double_pointer(subset.full_gradient)
        cdef const double *means = get_double_pointer(self.means)
        cdef const double *mean_squares = get_double_pointer(self.mean_squares)
        with nogil:
            for j in range(n_features):
                for k in range(n_outputs):
                    gradient[j * n_outputs + k] -= means[j] * gradient[n_features * n_outputs + k]
                    if mean_squares[j] == 0:
                        gradient[j * n_outputs + k] = 0
        return subset.full_gradient

    def take_gradient_step(self, Subset subset, list groups, double tau):
        """Return the subset `groups` after a gradient step of size `tau` from `subset`.

        The step is taken in the coordinates of the centered and scaled columns.
        """
        full_W = self.expand_coefficients(subset)
        columns = self.get_columns(groups, True)
        cdef Index n_outputs = self.n_outputs, n_features = self.means.shape[0], i, j, k
        cdef double *coef = get_double_pointer(full_W)
        cdef const double *gradient = get_double_pointer(self.compute_full_gradient(subset))
        cdef const double *scales = <double *>self.column_scales.data
        cdef double step
        for i in range(columns.shape[0]):
            j = (<Index *>columns.data)[i]
            for k in range(n_outputs):
                step = -tau * gradient[j * n_outputs + k] / scales[j] ** 2
                coef[j * n_outputs + k] += step
                coef[n_features * n_outputs + k] -= (<double *>self.means.data)[j] * step
        return self.restrict_to_groups(groups, full_W)

    def compute_coefficient_norms(self, Subset subset):
        """Return the L2 norm of the scaled coefficients of each group in `subset`."""
        cdef Index n_outputs = self.n_outputs, i
        squared_norms = allocate_vector(subset.columns.shape[0], cnp.NPY_DOUBLE)
        cdef const double *coef = get_double_pointer(subset.point.W)
        cdef const double *row
        cdef double scale
        for i in range(subset.columns.shape[0]):
            row = coef + i * n_outputs
            scale = (<double *>self.column_scales.data)[(<Index *>subset.columns.data)[i]]
            (<double *>squared_norms.data)[i] = dot(row, row, n_outputs) * scale * scale
        norms = self.sum_by_group(squared_norms, subset.groups)
        for i in range(len(norms)):
            get_double_pointer(norms)[i] = sqrt(get_double_pointer(norms)[i])
        return norms

    def sort_groups_by_norm(self, Subset subset):
        """Return the groups of `subset` in ascending order of their coefficient norms.

        In a tie, the group with the higher index comes first, so it is removed first.
        """
        norms = self.compute_coefficient_norms(subset)
        n_selected = len(subset.groups)
        groups_and_positions = sorted(zip(subset.groups, range(n_selected)), reverse=True)
        scores = allocate_like(norms)
        for i in range(n_selected):
            get_double_pointer(scores)[i] = -get_double_pointer(norms)[groups_and_positions[i][1]]
        ranking = find_largest_indices(scores, n_selected)
        return [groups_and_positions[index][0] for index in ranking]

    def compute_stationary_tau(self, Subset subset):
        """Return the largest step size tau at which hard thresholding preserves the support."""
        gradient_norms = self.compute_gradient_norms(subset)
        coef_norms = self.compute_coefficient_norms(subset)
        cdef const double *gradient_norm_data = get_double_pointer(gradient_norms)
        cdef double max_gradient_norm = 0, min_coef_norm = INFINITY
        for i in range(self.n_groups):
            max_gradient_norm = max(max_gradient_norm, gradient_norm_data[i])
        for i in range(len(coef_norms)):
            min_coef_norm = min(min_coef_norm, get_double_pointer(coef_norms)[i])
        return min_coef_norm / max_gradient_norm if max_gradient_norm > 0 else INFINITY

    cdef double compute_scaled_squared_norm(self, const double *gradient,
                                            const double *column_scales,
                                            Index group) noexcept nogil:
        """Return the sum of |gradient_j|^2 / column_scales_j^2 over the columns j of `group`."""
        cdef const Index *columns = (
            <Index *>self.sorted_columns.data + (<Index *>self.group_starts.data)[group])
        cdef const double *row
        cdef double total = 0, scale
        cdef Index i
        for i in range(self.get_group_size(group)):
            row = gradient + columns[i] * self.n_outputs
            scale = column_scales[columns[i]]
            total += dot(row, row, self.n_outputs) / (scale * scale)
        return total

    def compute_gradient_norms(self, Subset subset, column_scales=None):
        """Return the norm of the scaled gradient of each group, or -1 for a group in `subset`."""
        if column_scales is None:
            if subset.gradient_norms is None:
                subset.gradient_norms = self.compute_gradient_norms(subset, self.column_scales)
            return subset.gradient_norms
        norms = allocate_vector(self.n_groups, cnp.NPY_DOUBLE)
        cdef const double *gradient = get_double_pointer(self.compute_full_gradient(subset))
        cdef const double *scales = get_double_pointer(column_scales)
        cdef double *norm_data = get_double_pointer(norms)
        cdef Index group
        with nogil:
            for group in range(self.n_groups):
                norm_data[group] = sqrt(self.compute_scaled_squared_norm(gradient, scales, group))
        for group in subset.groups:
            norm_data[group] = -1
        return norms

    def compute_entering_gradient_norm(self, Subset subset, list groups):
        """Return the norm of the scaled gradient over the `groups` that are not in `subset`."""
        cdef const double *gradient = get_double_pointer(self.compute_full_gradient(subset))
        cdef const double *scales = get_double_pointer(self.column_scales)
        cdef double squared_norm = 0
        selected = set(subset.groups)
        for group in groups:
            if group not in selected:
                squared_norm += self.compute_scaled_squared_norm(gradient, scales, group)
        return sqrt(squared_norm)

    cpdef double compute_subset_gradient_norm(self, Subset subset, point=None) except? -1:
        """Return the norm of the scaled gradient over `subset`, at `point` or `subset.point`."""
        gradient_matrix = (point or subset.point).gradient
        cdef Index n_outputs = self.n_outputs, i, j, k
        cdef const double *gradient = get_double_pointer(gradient_matrix)
        cdef const double *intercept_gradient = (
            gradient + (<Index>len(gradient_matrix) - 1) * n_outputs)
        cdef const double *means = <double *>self.means.data
        cdef double squared_norm = dot(intercept_gradient, intercept_gradient, n_outputs)
        cdef double centered_gradient
        for i in range(subset.columns.shape[0]):
            j = (<Index *>subset.columns.data)[i]
            for k in range(n_outputs):
                centered_gradient = gradient[i * n_outputs + k] - means[j] * intercept_gradient[k]
                squared_norm += (centered_gradient / (<double *>self.column_scales.data)[j]) ** 2
        return sqrt(squared_norm)


cpdef list find_largest_indices(cnp.ndarray scores, Index count):
    """Return the flat indices of the `count` largest `scores`, in descending order of score.

    Scores are compared in float32, so that roundoff error does not decide ties. A tie is broken by
    the lower index.
    """
    cdef Index n_scores = cnp.PyArray_SIZE(scores), i
    cdef const double *score_data = get_double_pointer(scores)
    cdef double max_abs = 0
    cdef float relative_magnitude
    cdef int32_t bits
    for i in range(n_scores):
        max_abs = max(max_abs, fabs(score_data[i]))
    # The high 32 bits of a key decrease with the score, and the low 32 bits are the index.
    keys = allocate_vector(n_scores, cnp.NPY_INT64)
    cdef int64_t *key_data = <int64_t *>get_data_pointer(keys)
    for i in range(n_scores):
        relative_magnitude = <float>(fabs(score_data[i]) / (max_abs or 1))
        memcpy(&bits, &relative_magnitude, sizeof(bits))
        key_data[i] = (-bits if score_data[i] > 0 else bits) * (<int64_t>1 << 32) + i
    if n_scores > MIN_DISCARDED_TO_PARTITION + count:
        keys.partition(count)
        keys = keys[:count]
    cnp.PyArray_Sort(keys, 0, cnp.NPY_QUICKSORT)
    return [key_data[i] & 0xFFFFFFFFLL for i in range(min(count, n_scores))]
