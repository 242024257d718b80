"""The two-loop recursion of L-BFGS, in a matrix form that makes two passes over each of S and Y.

Let R be the triangular matrix of s_i'y_j for pairs i no newer than j, and M the preconditioner.
The recursion is a = inv(R) S g, r = inv(M) (g - Y'a), and then r + S' inv(R)' (diag(R) a - Y r).
"""
cimport cython
cimport numpy as cnp
from libc.math cimport sqrt

from softlogit.kernels.linalg.column_ops cimport (
    compute_column_dot_products,
    write_column_combination,
)
from softlogit.kernels.linalg.reductions cimport dot
from softlogit.kernels.linalg.vector_ops cimport compute_dot_products, write_linear_combination
from softlogit.kernels.runtime.allocation cimport (
    allocate_like,
    allocate_matrix,
    allocate_zero_matrix,
    get_double_pointer,
)
from softlogit.kernels.runtime.parallel cimport Job, get_partition_start
from softlogit.kernels.runtime.primitives cimport Index

from softlogit.kernels.linalg.column_ops import take_columns

cnp.import_array()

cdef enum:
    MAX_PAIRS = 16

# The bounds on the estimated optimal step length, which rescales the preconditioner.
cdef double MIN_STEP_LENGTH = 0.01
cdef double MAX_STEP_LENGTH = 10.0
# The cost of a stage for each entry of a model's inv(R), which is rarely in the cache.
cdef double CYCLES_PER_PAIR_PRODUCT = 8


cdef enum ScalarStage:
    STORE_SLOPES, ADD_PAIR, FIRST_LOOP, SECOND_LOOP


# The addresses of the scalars of one model.
cdef struct ModelState:
    double *scale  # The multiplier of inv(M).
    double *slopes  # S g, the dot product of each step with the gradient.
    double *curvatures  # The diagonal of R.
    double *pair_weights  # The vector a of the current direction.
    double *R_inverse  # The inverse of R, in row-major order.


@cython.final
cdef class LbfgsHistory:
    """A ring buffer of the last `size` pairs of a step s and the change y of the gradient.

    By default the whole gradient belongs to one model. With `n_columns`, each column is a separate
    model with its own scalars, and the lengths and slopes of a step are arrays.
    """
    cdef list S, Y
    cdef Index size, next_index, n_models, n_pairs
    cdef int n_threads
    cdef bint is_by_column
    cdef cnp.ndarray states  # Each row holds the scalars of one model.
    # `scalars` has the coefficients or dot products of up to size + 1 terms, for each model.
    cdef cnp.ndarray scalars_owner
    cdef double *scalars
    # These describe the step of each model, and are valid only during `add_pair`.
    cdef const double *lengths
    cdef const double *slopes_before
    cdef const double *slopes_after

    def __init__(self, Index size, int n_threads, n_columns=None):
        if not 0 < size <= MAX_PAIRS:
            raise ValueError(f"size must be between 1 and {MAX_PAIRS}; got {size}.")
        self.size = size
        self.n_threads = n_threads
        self.is_by_column = n_columns is not None
        self.n_models = n_columns if self.is_by_column else 1
        self.scalars_owner = allocate_matrix(size + 1, self.n_models, cnp.NPY_DOUBLE)
        self.scalars = get_double_pointer(self.scalars_owner)
        self.clear()

    @property
    def is_empty(self):
        return not self.S

    @property
    def scale(self):
        """The multiplier of inv(M). By column, it is a writable array."""
        return self.states[:, 0] if self.is_by_column else self.get_state(0).scale[0]

    def clear(self):
        cdef Index k
        self.S = []
        self.Y = []
        self.next_index = 0
        self.states = allocate_zero_matrix(self.n_models, 1 + (3 + self.size) * self.size)
        for k in range(self.n_models):
            self.get_state(k).scale[0] = 1

    def keep_columns(self, columns):
        """Drop the models other than those at the increasing indices `columns`."""
        cdef list vectors
        self.states = self.states[columns]
        self.n_models = len(columns)
        for vectors in (self.S, self.Y):
            for i in range(len(vectors)):
                vectors[i] = take_columns(vectors[i], columns, self.n_threads)

    cdef inline ModelState get_state(self, Index model) noexcept nogil:
        cdef double *scale = <double *>self.states.data + model * self.states.shape[1]
        cdef double *slopes = scale + 1
        return ModelState(
            scale, slopes, slopes + self.size, slopes + 2 * self.size, slopes + 3 * self.size
        )

    cdef int check_shape(self, cnp.ndarray vector) except -1:
        if self.is_by_column and (vector.ndim != 2 or vector.shape[1] != self.n_models):
            raise TypeError(
                f"gradient must have {self.n_models} columns; got shape {(<object>vector).shape}."
            )
        return 0

    cdef int compute_products(self, list terms, vector) except -1:
        """Store the dot products of `terms` with `vector` in `scalars`."""
        self.check_shape(vector)
        if self.is_by_column:
            return compute_column_dot_products(self.scalars, terms, vector, self.n_threads)
        return compute_dot_products(self.scalars, terms, vector, self.n_threads)

    cdef int write_combination(self, out, list terms) except -1:
        """Write the sum of `terms`, multiplied by `scalars`, to `out`."""
        self.check_shape(out)
        if self.is_by_column:
            return write_column_combination(out, self.scalars, terms, self.n_threads)
        return write_linear_combination(out, self.scalars, terms, self.n_threads)

    cdef int update_models(self, ScalarStage stage) except -1:
        """Run `stage` on the scalars of every model, in parallel if there are many."""
        self.n_pairs = len(self.S)
        if not self.is_by_column:
            self.update_model(stage, 0)
            return 0
        cdef ModelJob job = ModelJob.__new__(ModelJob)
        job.history = self
        job.stage = stage
        job.plan_partitions(
            self.states.descr, self.n_threads,
            self.n_models * (1 + CYCLES_PER_PAIR_PRODUCT * self.n_pairs * self.n_pairs),
            self.n_models,
        )
        return job.run()

    cdef void update_model(self, ScalarStage stage, Index model) noexcept nogil:
        cdef Index i
        if stage == STORE_SLOPES:
            for i in range(self.n_pairs):
                self.get_state(model).slopes[i] = self.scalars[i * self.n_models + model]
        elif stage == ADD_PAIR:
            self.add_model_pair(model)
        elif stage == FIRST_LOOP:
            self.run_first_loop(model)
        else:
            self.run_second_loop(model)

    def resume_from(self, gradient):
        """Recompute the slopes S g for `gradient`, which may be evaluated at any point."""
        self.compute_products(self.S, gradient)
        self.update_models(STORE_SLOPES)

    def add_pair(self, step, old_gradient):
        """Store the pair (s, y) of `step`, with both vectors divided by `step.length`.

        A model ignores the pair unless its slope increased.
        """
        cdef double length, slope_before, slope_after
        if self.is_by_column:
            self.lengths = get_double_pointer(step.length)
            self.slopes_before = get_double_pointer(step.slope_before)
            self.slopes_after = get_double_pointer(step.slope_after)
        else:
            length, slope_before, slope_after = step.length, step.slope_before, step.slope_after
            if not slope_after > slope_before:
                return
            self.lengths = &length
            self.slopes_before = &slope_before
            self.slopes_after = &slope_after
        cdef Index index = self.next_index, k
        gradient = step.point.gradient
        self.check_shape(gradient)
        y = self.Y[index] if index < len(self.Y) else allocate_like(gradient)
        for k in range(self.n_models):
            self.scalars[k] = 1 / self.lengths[k] if self.lengths[k] else 0
            self.scalars[self.n_models + k] = -self.scalars[k]
        self.write_combination(y, [gradient, old_gradient])
        self.S[index:index + 1] = [step.direction]
        self.Y[index:index + 1] = [y]
        self.compute_products(self.S, gradient)
        self.update_models(ADD_PAIR)
        self.next_index = (index + 1) % self.size

    cdef void add_model_pair(self, Index model) noexcept nogil:
        """Add the pair at `next_index` to the state of `model`. `scalars` has the new slopes."""
        cdef double length = self.lengths[model]
        cdef double slope_before = self.slopes_before[model]
        cdef double slope_after = self.slopes_after[model]
        cdef ModelState state = self.get_state(model)
        cdef Index n_pairs = self.n_pairs, size = self.size, index = self.next_index, i
        cdef double slope_changes[MAX_PAIRS]
        # S y is the change of the slopes.
        for i in range(n_pairs):
            slope_changes[i] = self.scalars[i * self.n_models + model] - state.slopes[i]
            state.slopes[i] = self.scalars[i * self.n_models + model]
            state.R_inverse[index * size + i] = 0
            state.R_inverse[i * size + index] = 0
        if not (length and slope_after > slope_before):
            return
        cdef double inverse_length = 1 / length
        cdef double curvature = (slope_after - slope_before) * inverse_length
        for i in range(n_pairs):
            state.R_inverse[i * size + index] = (
                dot(state.R_inverse + i * size, slope_changes, n_pairs)
                * (-inverse_length / curvature)
            )
        state.R_inverse[index * size + index] = 1 / curvature
        state.curvatures[index] = curvature

        # The standard scale, s'y / y'inv(M)y, needs a second solve. The optimal step length of the
        # quadratic model is equally effective.
        cdef double optimal_length = min(
            max(-slope_before / curvature, MIN_STEP_LENGTH), MAX_STEP_LENGTH
        )
        state.scale[0] *= optimal_length if n_pairs == 1 else sqrt(optimal_length)

    def compute_direction(self, gradient, solve):
        """Return the search direction for `gradient`. `solve(vector)` applies inv(M)."""
        self.update_models(FIRST_LOOP)
        r = allocate_like(gradient)
        self.write_combination(r, [gradient, *self.Y])
        r = solve(r)
        if self.S:
            self.compute_products(self.Y, r)
            self.update_models(SECOND_LOOP)
            self.write_combination(r, [r, *self.S])
        return r

    cdef void run_first_loop(self, Index model) noexcept nogil:
        """Store the coefficients of g and of Y in `scalars`."""
        cdef ModelState state = self.get_state(model)
        cdef Index i
        self.scalars[model] = -state.scale[0]
        for i in range(self.n_pairs):
            state.pair_weights[i] = dot(state.R_inverse + i * self.size, state.slopes, self.n_pairs)
            self.scalars[(i + 1) * self.n_models + model] = state.scale[0] * state.pair_weights[i]

    cdef void run_second_loop(self, Index model) noexcept nogil:
        """Replace Y r in `scalars` by the coefficients of r and of S."""
        cdef ModelState state = self.get_state(model)
        cdef double *scalars = self.scalars + model
        cdef double residuals[MAX_PAIRS]
        cdef double coefficient
        cdef Index i, j
        for i in range(self.n_pairs):
            residuals[i] = state.curvatures[i] * state.pair_weights[i] + scalars[i * self.n_models]
        scalars[0] = 1
        for j in range(self.n_pairs):
            coefficient = 0
            for i in range(self.n_pairs):
                coefficient -= residuals[i] * state.R_inverse[i * self.size + j]
            scalars[(j + 1) * self.n_models] = coefficient


cdef class ModelJob(Job):
    """A job that runs one stage on the scalars of each model of `history`."""
    cdef LbfgsHistory history
    cdef ScalarStage stage

    cdef void run_partition(self, int partition) noexcept nogil:
        cdef Index n_models = self.history.n_models, model
        for model in range(get_partition_start(n_models, partition, self.n_partitions),
                           get_partition_start(n_models, partition + 1, self.n_partitions)):
            self.history.update_model(self.stage, model)
