"""A quadratic model of the objective at a subset, over its columns and some candidate groups."""
cimport numpy as cnp
from libc.math cimport isfinite
from scipy.linalg.cython_blas cimport blas_int, dgemm

from softlogit.kernels.linalg.lapack cimport invert_cholesky_in_place
from softlogit.kernels.linalg.reductions cimport dot
from softlogit.kernels.linalg.vector_ops cimport center_rows
from softlogit.kernels.runtime.allocation cimport (
    allocate_matrix,
    allocate_vector,
    allocate_zero_matrix,
    get_double_pointer,
    get_index_pointer,
)
from softlogit.kernels.runtime.primitives cimport Index
from softlogit.objective.subset_objective cimport Subset, SubsetObjective, find_largest_indices

from softlogit.kernels.hessian.assembly import assemble_hessian, find_max_curvature_class
from softlogit.kernels.linalg.batched_cholesky import factorize_batch, solve_batch
from softlogit.kernels.runtime.parallel import raise_if_interrupted
from softlogit.kernels.steps.swap_scores import compute_swap_scores
from softlogit.objective.evaluation import compute_pair_grams
from softlogit.objective.hessian import compute_class_grams

cnp.import_array()

# The maximum class count and unknown count at which the model uses the full Hessian. The unknowns
# include those of N_RESERVED_COLUMNS candidate columns.
cdef Index MAX_FULL_HESSIAN_CLASSES = 8
cdef Index MAX_FULL_HESSIAN_UNKNOWNS = 1000
cdef Index N_RESERVED_COLUMNS = 40
# A model of all columns can be reused for every step from its point. It is built if the column
# count is at most twice that of the subset plus MAX_EXTRA_COLUMNS.
cdef Index MAX_EXTRA_COLUMNS = 10
# After a swap, the decrease in a refit is at most about this multiple of the decrease that the
# Hessian from before the swap predicts.
cdef double DECREASE_SAFETY_FACTOR = 5
# The relative and absolute increments of the Hessian's diagonal, which keep the Hessian positive
# definite.
cdef double RELATIVE_JITTER = 1e-12
cdef double ABSOLUTE_JITTER = 1e-200


cdef cnp.ndarray allocate_matrix_stack(Index n_matrices, Index n_rows, Index n_columns):
    cdef cnp.npy_intp[3] shape = [n_matrices, n_rows, n_columns]
    return cnp.PyArray_EMPTY(3, shape, cnp.NPY_DOUBLE, False)


cdef class QuadraticModel:
    """A stack of `n_models` independent quadratic models.

    There is either one model with the full Hessian, or one per class with that class's diagonal
    block. The terms are the columns of the subset's groups, those of the candidate groups, the
    forced columns and the intercept, in that order. In one model, each term has `n_coordinates`
    coordinates, and coordinate a of term i has the index a * n_terms + i.

    With the full Hessian, the coordinates are the differences from the class `reference`.
    Otherwise `reference` is n_outputs, which is not a class.
    """
    cdef SubsetObjective objective
    cdef cnp.ndarray columns, H, W, gradient
    cdef dict first_term_by_group
    cdef readonly Index n_models
    cdef Index n_coordinates, n_terms, n_unknowns, reference, model_stride, row_stride
    cdef bint has_intercept

    def __init__(self, SubsetObjective objective, Subset subset, list candidates):
        cdef Subset extended = objective.with_added_groups(subset, candidates)
        problem = extended.problem
        W = extended.point.W
        cdef Index n_outputs = objective.n_outputs, term = 0
        self.objective = objective
        self.columns = extended.columns
        self.has_intercept = problem.intercept
        self.n_terms = len(W)
        self.first_term_by_group = {}
        for group in extended.groups:
            self.first_term_by_group[group] = term
            term += objective.get_group_size(group)
        if 1 < n_outputs <= MAX_FULL_HESSIAN_CLASSES and (
            (subset.columns.shape[0] + N_RESERVED_COLUMNS) * n_outputs <= MAX_FULL_HESSIAN_UNKNOWNS
        ):
            grams = compute_pair_grams(problem, W)
            self.n_models = 1
            self.n_coordinates = n_outputs - 1
            self.reference = find_max_curvature_class(grams, n_outputs)
            self.H = assemble_hessian(grams, n_outputs, self.reference)
            self.model_stride = 0
            self.row_stride = self.n_coordinates * self.n_terms
        else:
            self.n_models = n_outputs
            self.n_coordinates = 1
            self.reference = n_outputs
            self.H = compute_class_grams(problem, W)
            self.model_stride = self.H.strides[0] // <Index>sizeof(double)
            self.row_stride = self.H.strides[1] // <Index>sizeof(double)
        self.n_unknowns = self.n_coordinates * self.n_terms
        self.store_point(get_double_pointer(W), get_double_pointer(extended.point.gradient),
                         get_double_pointer(problem.ridge))

    cdef bint has_groups(self, list groups) except -1:
        return all([group in self.first_term_by_group for group in groups])

    cdef inline double *get_hessian_row(self, Index model, Index index) noexcept nogil:
        return <double *>self.H.data + model * self.model_stride + index * self.row_stride

    cdef inline Index get_class_index(self, Index model, Index coordinate) noexcept:
        return model + (coordinate + 1 if coordinate >= self.reference else coordinate)

    cdef inline double get_ridge_coupling(self, Index a, Index b) noexcept:
        """Return the Hessian of a unit ridge penalty for the coordinates `a` and `b` of one term.

        The ridge applies to sum-to-zero coefficients, so it couples the differences from the
        reference class.
        """
        cdef Index n_outputs = self.objective.n_outputs
        cdef double identity = 1 if a == b else 0
        return identity - (1.0 / n_outputs if self.reference < n_outputs else 0)

    cdef int store_point(self, const double *W, const double *gradient,
                         const double *ridge) except -1:
        """Store W and `gradient` in model coordinates, and add `ridge` and jitter to H."""
        cdef Index n_outputs = self.objective.n_outputs, model, a, b, i, k, index
        self.W = allocate_matrix(self.n_models, self.n_unknowns, cnp.NPY_DOUBLE)
        self.gradient = allocate_matrix(self.n_models, self.n_unknowns, cnp.NPY_DOUBLE)
        cdef double *model_W
        cdef double *model_gradient
        cdef double *row
        for model in range(self.n_models):
            model_W = <double *>self.W.data + model * self.n_unknowns
            model_gradient = <double *>self.gradient.data + model * self.n_unknowns
            for a in range(self.n_coordinates):
                k = self.get_class_index(model, a)
                for i in range(self.n_terms):
                    index = a * self.n_terms + i
                    model_gradient[index] = gradient[i * n_outputs + k]
                    model_W[index] = W[i * n_outputs + k] - (
                        W[i * n_outputs + self.reference] if self.reference < n_outputs else 0)
                    row = self.get_hessian_row(model, index)
                    for b in range(self.n_coordinates):
                        row[b * self.n_terms + i] += ridge[i] * self.get_ridge_coupling(a, b)
                    row[index] += RELATIVE_JITTER * row[index] + ABSOLUTE_JITTER
        return 0

    cdef tuple get_indices(self, list groups, bint include_forced):
        """Return the indices of the unknowns of `groups`, their count, and each group's offset.

        The indices are in term-major order, in an array that may be longer than their count. The
        offsets end with the end of the last group. With `include_forced`, the indices of the forced
        columns and the intercept follow.
        """
        cdef Index n_forced_columns = self.objective.n_forced_columns
        cdef Index n_forced_terms = n_forced_columns + 1 if self.has_intercept else n_forced_columns
        group_offsets = allocate_vector(len(groups) + 1, cnp.NPY_INTP)
        indices = allocate_vector(self.n_unknowns, cnp.NPY_INTP)
        cdef Index *index_data = get_index_pointer(indices)
        cdef Index n_indices = 0, first_term, n_group_terms, position, i, a
        for position in range(len(groups) + 1):
            (<Index *>group_offsets.data)[position] = n_indices
            if position < len(groups):
                first_term = self.first_term_by_group[groups[position]]
                n_group_terms = self.objective.get_group_size(groups[position])
            else:
                first_term = self.n_terms - 1 - n_forced_columns
                n_group_terms = n_forced_terms if include_forced else 0
            for i in range(first_term, first_term + n_group_terms):
                for a in range(self.n_coordinates):
                    index_data[n_indices] = a * self.n_terms + i
                    n_indices += 1
        return indices, n_indices, group_offsets

    cdef cnp.ndarray compute_restricted_gradient(self, const Index *indices, Index n_indices):
        """Return the gradient of the model after setting all unknowns but `indices` to 0."""
        cdef cnp.ndarray gradient = self.gradient.copy()
        cdef cnp.ndarray removed_W = self.W.copy()
        cdef Index model, i, j
        cdef double *model_gradient
        cdef double *removed_coef
        cdef const double *row
        for model in range(self.n_models):
            model_gradient = <double *>gradient.data + model * self.n_unknowns
            removed_coef = <double *>removed_W.data + model * self.n_unknowns
            for i in range(n_indices):
                removed_coef[indices[i]] = 0
            for i in range(self.n_unknowns):
                if removed_coef[i] != 0:
                    row = self.get_hessian_row(model, i)
                    for j in range(self.n_unknowns):
                        model_gradient[j] -= removed_coef[i] * row[j]
        return gradient

    cdef cnp.ndarray gather_hessian(self, const Index *rows, Index n_rows, const Index *columns,
                                    Index n_columns):
        """Return the submatrix of H at `rows` and `columns` for each model."""
        submatrices = allocate_matrix_stack(self.n_models, n_rows, n_columns)
        cdef double *destination = get_double_pointer(submatrices)
        cdef const double *row
        cdef Index model, i, j
        for model in range(self.n_models):
            for i in range(n_rows):
                row = self.get_hessian_row(model, rows[i])
                for j in range(n_columns):
                    destination[(model * n_rows + i) * n_columns + j] = row[columns[j]]
        return submatrices

    cdef cnp.ndarray gather_vectors(self, cnp.ndarray vectors, const Index *indices,
                                    Index n_indices):
        """Return `vectors[:, indices]`, where `vectors` has shape (n_models, n_unknowns)."""
        subvectors = allocate_matrix(self.n_models, n_indices, cnp.NPY_DOUBLE)
        cdef double *destination = get_double_pointer(subvectors)
        cdef const double *source = <double *>vectors.data
        cdef Index model, i
        for model in range(self.n_models):
            for i in range(n_indices):
                destination[model * n_indices + i] = source[model * self.n_unknowns + indices[i]]
        return subvectors

    cdef tuple score_swaps(self, list groups, list candidates):
        """Return the predicted changes of the objective, from the minimum on `groups`.

        The first array has the decrease from adding each of `candidates`. The second, of shape
        (len(candidates), len(groups)), has the increase from then removing each of `groups`.
        """
        # The active set A has the n unknowns of `groups`, and the candidate set C has m unknowns.
        cdef blas_int n, m
        active_indices, n, active_offsets = self.get_indices(groups, True)
        candidate_indices, m, candidate_offsets = self.get_indices(candidates, False)
        cdef const Index *A = get_index_pointer(active_indices)
        cdef const Index *C = get_index_pointer(candidate_indices)
        gradient = self.compute_restricted_gradient(A, n)
        # `active_inverse` is overwritten with inv(H_AA), and `schur_complement` with
        # H_CC - H_CA inv(H_AA) H_AC.
        active_inverse = self.gather_hessian(A, n, A, n)
        schur_complement = self.gather_hessian(C, m, C, m)
        cross_hessian = self.gather_hessian(C, m, A, n)
        # `projection` is set to H_CA inv(H_AA).
        projection = allocate_matrix_stack(self.n_models, m, n)
        active_W = self.gather_vectors(self.W, A, n)
        active_gradient = self.gather_vectors(gradient, A, n)
        candidate_gradient = self.gather_vectors(gradient, C, m)
        n_threads = self.objective.problem.n_threads
        cdef cnp.ndarray step = active_gradient.copy()
        factorize_batch(active_inverse, 0.0, n_threads)
        solve_batch(active_inverse, step, n_threads)
        cdef const Index *offsets = get_index_pointer(candidate_offsets)
        cdef Index n_candidates = len(candidates), model, candidate, i, j
        cdef double one = 1, zero = 0
        cdef double *inverse_data
        cdef double *cross_data
        cdef double *projection_data
        for model in range(self.n_models):
            raise_if_interrupted()
            inverse_data = <double *>active_inverse.data + model * n * n
            cross_data = <double *>cross_hessian.data + model * m * n
            projection_data = <double *>projection.data + model * m * n
            with nogil:
                invert_cholesky_in_place(inverse_data, n, True)
                dgemm("N", "N", &n, &m, &n, &one, inverse_data, &n, cross_data, &n, &zero,
                      projection_data, &n)
            # The Newton step moves W and the gradient to the minimum of the model on A.
            for i in range(n):
                (<double *>active_W.data)[model * n + i] -= (<double *>step.data)[model * n + i]
            for candidate in range(n_candidates):
                for i in range(offsets[candidate], offsets[candidate + 1]):
                    (<double *>candidate_gradient.data)[model * m + i] -= dot(
                        projection_data + i * n, <double *>active_gradient.data + model * n, n)
                    # Only the lower triangle of each candidate's diagonal block is needed.
                    for j in range(offsets[candidate], i + 1):
                        (<double *>schur_complement.data)[(model * m + i) * m + j] -= dot(
                            cross_data + i * n, projection_data + j * n, n)
        return compute_swap_scores(active_inverse, projection, schur_complement, active_W,
                                   candidate_gradient, active_offsets, candidate_offsets, n_threads)

    def find_best_swaps(self, list groups, list candidates, Index n_swaps, Index fixed_position=-1):
        """Return the `n_swaps` best swaps, as tuples (candidate, position, decrease, increase).

        A swap replaces `groups[position]` by the candidate. `score_swaps` defines the decrease and
        the increase. `groups[fixed_position]` is never replaced. In a tie, the group with the
        higher index is replaced.
        """
        decreases, increases = self.score_swaps(groups, candidates)
        groups_and_positions = sorted(zip(groups, range(len(groups))), reverse=True)
        cdef list positions = [
            pair[1] for pair in groups_and_positions if pair[1] != fixed_position]
        cdef Index n_positions = len(positions), n_groups = len(groups), i, j, position
        net_decreases = allocate_matrix(len(candidates), n_positions, cnp.NPY_DOUBLE)
        cdef const double *decrease_data = get_double_pointer(decreases)
        cdef const double *increase_data = get_double_pointer(increases)
        cdef double net_decrease
        for i in range(n_positions):
            position = positions[i]
            for j in range(len(candidates)):
                net_decrease = decrease_data[j] - increase_data[j * n_groups + position]
                (<double *>net_decreases.data)[j * n_positions + i] = (
                    net_decrease if isfinite(net_decrease) else 0)
        swaps = []
        for i in find_largest_indices(net_decreases, n_swaps):
            j = i // n_positions
            position = positions[i % n_positions]
            swaps.append(
                (candidates[j], position, decrease_data[j], increase_data[j * n_groups + position]))
        return swaps

    def take_newton_step(self, list groups, double damping=0):
        """Return the subset `groups` evaluated after a Newton step V of the model.

        V_R = -W_R on the removed columns R, and (H_AA + damping) V_A = -g_A + H_AR W_R on the
        active columns A. `damping` is a ridge on the scaled coefficients, except the intercept.
        """
        cdef Index n_outputs = self.objective.n_outputs, n_coordinates = self.n_coordinates
        cdef Index n_active, model, i, term, a, b, k
        active_indices, n_active, _ = self.get_indices(groups, True)
        cdef const Index *indices = get_index_pointer(active_indices)
        H = self.gather_hessian(indices, n_active, indices, n_active)
        gradient = self.compute_restricted_gradient(indices, n_active)
        step = self.gather_vectors(gradient, indices, n_active)
        cdef Index n_damped = n_active - n_coordinates if self.has_intercept else n_active
        cdef double scale
        if damping:
            for i in range(n_damped):
                term = indices[i] % self.n_terms
                a = i % n_coordinates
                scale = (<double *>self.objective.column_scales.data)[
                    (<Index *>self.columns.data)[term]]
                for model in range(self.n_models):
                    for b in range(n_coordinates):
                        (<double *>H.data)[(model * n_active + i) * n_active + i - a + b] += (
                            damping * scale * scale * self.get_ridge_coupling(a, b))
        factorize_batch(H, 0.0, 1)
        solve_batch(H, step, 1)
        W = allocate_zero_matrix(n_damped // n_coordinates + 1, n_outputs)
        for model in range(self.n_models):
            for i in range(n_active):
                k = self.get_class_index(model, i % n_coordinates)
                (<double *>W.data)[i // n_coordinates * n_outputs + k] = (
                    (<double *>self.W.data)[model * self.n_unknowns + indices[i]]
                    - (<double *>step.data)[model * n_active + i])
        cdef Subset result = self.objective.evaluate_subset(groups, center_rows(W))
        if self.n_models == 1:
            result.remaining_decrease = DECREASE_SAFETY_FACTOR * self.predict_decrease(
                H, get_double_pointer(result.point.gradient), n_active)
        return result

    cdef double predict_decrease(self, cholesky_factor, const double *gradient,
                                 Index order) except? -1:
        """Return the predicted decrease g' inv(H) g / 2 of a Newton step, for g = `gradient`.

        `cholesky_factor` is the factor of H, which has `order` rows. `gradient` has the layout of
        W. This requires `n_models` = 1.
        """
        cdef Index n_outputs = self.objective.n_outputs, i, k
        model_gradient = allocate_matrix(1, order, cnp.NPY_DOUBLE)
        step = allocate_matrix(1, order, cnp.NPY_DOUBLE)
        cdef double value
        for i in range(order):
            k = self.get_class_index(0, i % self.n_coordinates)
            value = gradient[i // self.n_coordinates * n_outputs + k]
            (<double *>model_gradient.data)[i] = value
            (<double *>step.data)[i] = value
        solve_batch(cholesky_factor, step, 1)
        return dot(<double *>model_gradient.data, <double *>step.data, order) / 2


def get_quadratic_model(SubsetObjective objective, Subset subset, list candidates):
    """Return a model at `subset` that includes `candidates`, and cache it in `subset`.

    If there are few unselected columns, a new model includes all of them, so that it can be reused.
    """
    if (subset.quadratic_model is None
            or not (<QuadraticModel>subset.quadratic_model).has_groups(candidates)):
        # The old model is released first, to reduce the peak memory use.
        subset.quadratic_model = None
        n_columns = objective.count_max_columns(objective.n_groups)
        if n_columns <= MAX_EXTRA_COLUMNS + 2 * subset.columns.shape[0]:
            candidates = objective.list_unselected_groups(subset)
        subset.quadratic_model = QuadraticModel(objective, subset, candidates)
    return subset.quadratic_model


def add_entering_groups(SubsetObjective objective, Subset subset, list entering_groups):
    """Return `subset` with `entering_groups` added.

    The coefficients come from a Newton step if a cached full-Hessian model includes the groups and
    the step decreases the objective. Otherwise the new coefficients are 0.
    """
    cdef QuadraticModel model = subset.quadratic_model
    if model is not None and model.n_models == 1 and model.has_groups(entering_groups):
        trial = model.take_newton_step(subset.groups + entering_groups)
        if trial.point.value < subset.point.value:
            return trial
    return objective.with_added_groups(subset, entering_groups)
