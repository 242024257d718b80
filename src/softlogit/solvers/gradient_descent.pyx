"""Gradient descent in any metric, with Nesterov momentum and O'Donoghue and Candes's restart."""
cimport numpy as cnp

from softlogit.kernels.linalg.vector_ops cimport compute_inner_product, write_linear_combination
from softlogit.kernels.runtime.allocation cimport allocate_like
from softlogit.kernels.runtime.primitives cimport Index
from softlogit.solvers.line_search cimport Step, compute_objective_change

from softlogit.solvers.line_search import make_ray, run_line_search
from softlogit.solvers.protocols import LineSearchOptions

cnp.import_array()


cdef class StepSizeRule:
    """The settings that determine the step length and the momentum of gradient descent.

    With a `growth_factor` above 1, each line search starts at that multiple of the previous length.
    `momentum=None` selects Nesterov's schedule. Any momentum is restarted when F increases.
    """
    cdef readonly object line_search_options, momentum
    cdef readonly double growth_factor

    def __init__(self, line_search_options, double growth_factor=1, momentum=0.0):
        self.line_search_options = line_search_options
        self.growth_factor = growth_factor
        self.momentum = momentum


def make_halving_options(length, safe_length, sufficient_decrease=0.0):
    """Return the options of a line search that halves the step, from `length` to `safe_length`."""
    return LineSearchOptions(length, sufficient_decrease, False, 0.5, safe_length)


def scale_vector(double factor, int n_threads, vector):
    """Return `factor` times `vector` in a new array."""
    out = allocate_like(vector)
    write_linear_combination(out, &factor, [vector], n_threads)
    return out


def iterate_gradient_descent(problem, compute_direction, StepSizeRule rule, point):
    """Yield steps on `problem` from `point`, until the line search fails.

    `compute_direction(gradient)` returns the descent direction, and must not overwrite `gradient`.
    """
    cdef int n_threads = problem.n_threads
    cdef Index steps_since_restart = 0
    cdef double momentum, length, slope
    cdef Step step
    options = rule.line_search_options
    # A base iterate is the result of a gradient step, before the momentum is added.
    previous_base_W = point.W
    while True:
        ray = make_ray(point, compute_direction(point.gradient), n_threads)
        if rule.momentum is None:
            momentum = steps_since_restart / (steps_since_restart + 3.0)
        else:
            momentum = rule.momentum if steps_since_restart else 0.0
        step = None
        length = options.initial_length
        if rule.growth_factor > 1 or not momentum:
            step = run_line_search(problem, point, ray, options)
            if step is None:
                return
            length = step.length
        if momentum:
            base_W, direction, slope, _ = ray(length)
            trial = try_momentum_step(problem, point, base_W, previous_base_W, momentum, n_threads)
            if trial is not None and slope < 0:
                slope_after = compute_inner_product(direction, trial.gradient, n_threads)
                step = Step(trial, direction, length, slope, slope_after)
                previous_base_W = base_W
            else:
                step = step or run_line_search(problem, point, ray, options)
                momentum = 0
                steps_since_restart = 0
        if step is None:
            return
        point = step.point
        steps_since_restart += 1
        if not momentum:
            previous_base_W = point.W
        if rule.growth_factor > 1:
            options = options._replace(initial_length=rule.growth_factor * length)
        yield step


cdef try_momentum_step(problem, start, base_W, previous_base_W, double momentum, int n_threads):
    """Return the point at `base_W` + `momentum` (`base_W` - `previous_base_W`).

    Return None if F is higher there than at `start`.
    """
    cdef double[2] extrapolation_weights = [1 + momentum, -momentum]
    cdef double[2] difference_weights = [1, -1]
    W = allocate_like(base_W)
    displacement = allocate_like(base_W)
    write_linear_combination(W, extrapolation_weights, [base_W, previous_base_W], n_threads)
    write_linear_combination(displacement, difference_weights, [W, start.W], n_threads)
    point = problem.evaluate(W)
    slope_before = compute_inner_product(displacement, start.gradient, n_threads)
    slope_after = compute_inner_product(displacement, point.gradient, n_threads)
    cdef Step step = Step(point, displacement, 1.0, slope_before, slope_after)
    return point if compute_objective_change(start.value, step) <= 0 else None
