"""The line search, which backtracks to the Armijo condition and extends to the Wolfe conditions.

Where two values of F are equal within rounding error, their difference is estimated from the slopes
at both ends, as in the approximate Wolfe conditions of Hager and Zhang.
"""
import numpy as np

cimport numpy as cnp
from libc.math cimport INFINITY, fabs, isfinite

from softlogit.kernels.linalg.vector_ops cimport compute_inner_product, write_linear_combination
from softlogit.kernels.runtime.allocation cimport (
    allocate_like,
    get_double_pointer,
    get_index_pointer,
)
from softlogit.kernels.runtime.primitives cimport Index

from softlogit.kernels.linalg.column_ops import (
    combine_columns,
    compute_column_products,
    put_columns,
    take_columns,
)
from softlogit.solvers.protocols import ColumnStep, LineSearchOptions

cnp.import_array()

# The curvature condition requires the final slope to be below this fraction of the initial slope.
cdef double MAX_SLOPE_RATIO = 0.9
cdef int MAX_TRIALS = 40
# A search by column has fewer trials, because all other columns wait for it.
cdef int MAX_COLUMN_TRIALS = 8
# A step that fails the curvature condition must decrease F by this fraction.
cdef double MIN_RELATIVE_DECREASE = 1e-7
# Backtracking ends when the slope predicts a decrease below this fraction of F.
cdef double MIN_PREDICTED_RELATIVE_DECREASE = 1e-34
# The relative difference up to which two values of F are treated as equal within rounding error.
cdef double FLOAT64_RELATIVE_ROUNDOFF = 1e-12
cdef double FLOAT32_RELATIVE_ROUNDOFF = 8e-6

WOLFE_OPTIONS = LineSearchOptions()


# The values and slopes of F at both ends of a step.
cdef struct Trial:
    double value_before, value_after, length, slope_before, slope_after
    bint is_float64


cdef class Step:
    """A move by `length` times `direction` to `point`, with the slopes at both ends.

    `decrease` estimates the maximum decrease of F on this line, by the quadratic with those slopes.
    """

    def __init__(self, point, direction, double length, double slope_before, double slope_after):
        self.point = point
        self.direction = direction
        self.length = length
        self.slope_before = slope_before
        self.slope_after = slope_after
        cdef double relative_slope_change = max(1 - slope_after / slope_before, 1 - MAX_SLOPE_RATIO)
        self.decrease = -length * slope_before / (2 * relative_slope_change)

    @classmethod
    def __class_getitem__(cls, _):
        return cls


def make_ray(start, direction, int n_threads):
    """Return the straight `Ray` from the point `start` along `direction`."""
    slope = compute_inner_product(direction, start.gradient, n_threads)
    vectors = [start.W, direction]

    def evaluate_ray(double length):
        cdef double[2] coefficients = [1, length]
        W = allocate_like(direction)
        write_linear_combination(W, coefficients, vectors, n_threads)
        return W, direction, slope, INFINITY

    return evaluate_ray


cpdef double compute_objective_change(double value, Step step):
    """Return the signed change of F over `step`, which starts at F = `value`."""
    return estimate_change(make_trial(value, step))


cdef inline Trial make_trial(double value, Step step):
    return Trial(
        value, step.point.value, step.length, step.slope_before, step.slope_after,
        cnp.PyArray_ITEMSIZE(step.direction) == 8,
    )


cdef inline double estimate_change(Trial trial) noexcept:
    cdef double change = trial.value_after - trial.value_before
    cdef double roundoff = (
        FLOAT64_RELATIVE_ROUNDOFF if trial.is_float64 else FLOAT32_RELATIVE_ROUNDOFF
    )
    if fabs(change) <= roundoff * trial.value_before:
        return trial.length * (trial.slope_before + trial.slope_after) / 2
    return change


def run_line_search(objective, start, ray, options=WOLFE_OPTIONS):
    """Return a step from the point `start` along `ray` that satisfies `options`, or None."""
    cdef double value = start.value, lower_length = 0, upper_length = INFINITY
    cdef double length, sufficient_decrease, min_shrink_factor, safe_length
    length, sufficient_decrease, allows_extension, min_shrink_factor, safe_length = <tuple>options
    cdef double slope, breakpoint_length, next_length, max_length, max_change, fraction
    cdef Step step, best_step = None
    cdef int n_threads = objective.n_threads
    for _ in range(MAX_TRIALS):
        W, direction, slope, breakpoint_length = ray(length)
        # F is never negative, so a longer step than this cannot be near the minimum.
        max_length = 4 * value / -slope
        if not -INFINITY < slope < 0:
            if breakpoint_length == INFINITY:
                return None
            next_length = length / 8
        elif best_step is None and length > max(max_length, safe_length):
            next_length = max_length if breakpoint_length == INFINITY else length / 8
        else:
            point = objective.evaluate(W)
            slope_after = compute_inner_product(direction, point.gradient, n_threads)
            step = Step(point, direction, length, slope, slope_after)
            max_change = sufficient_decrease * length * slope
            if length <= safe_length or compute_objective_change(value, step) <= max_change:
                if not allows_extension or slope_after / slope < MAX_SLOPE_RATIO:
                    return step
                best_step = step
                lower_length = length
                length = min(8 * length, (length + upper_length) / 2)
                continue
            if best_step is not None and point.value == INFINITY:
                return best_step  # The trial point is outside the domain of the objective.
            if -length * slope < MIN_PREDICTED_RELATIVE_DECREASE * value:
                break
            if best_step is None:
                fraction = max(
                    estimate_minimizer_fraction(make_trial(value, step)), min_shrink_factor
                )
            else:
                fraction = 0.5
            upper_length = length
            next_length = lower_length + fraction * (length - lower_length)
        # A coefficient that stopped just short of its breakpoint would limit all later steps.
        if next_length < breakpoint_length < 0.999 * length:
            length = breakpoint_length
        else:
            length = max(next_length, safe_length)
    # A convex function has a Wolfe point, so rounding error dominates unless the decrease is large.
    if best_step is not None and value - best_step.point.value > MIN_RELATIVE_DECREASE * value:
        return best_step
    return None


cdef double estimate_minimizer_fraction(Trial step) noexcept:
    """Return the estimated minimizer, as a fraction of a `step` that was too long.

    The slope is modeled as constant, then linearly increasing, and then constant again. That is
    exact for a quadratic, and accurate where the losses of a few rows behave like hinge losses.
    """
    if not (isfinite(step.value_after) and step.slope_after > 0):
        return 0.1
    cdef double slope_change = step.slope_after - step.slope_before
    # The center of the increasing segment is where the tangents at the two ends intersect.
    cdef double mean_slope = estimate_change(step) / step.length
    cdef double center = (step.slope_after - mean_slope) / slope_change
    center = min(max(center, 0.0), 1.0)
    cdef double half_width = min(center, 1 - center)
    return min(center - half_width - 2 * half_width * step.slope_before / slope_change, 0.5)


def run_column_line_search(objective, start, direction):
    """Return a `ColumnStep` from `start`, in which each column satisfies the Armijo condition.

    `objective` is a `ColumnObjective`. Only the columns that fail are evaluated again. A column has
    length 0 if it is inactive, or if the search finds no decrease.
    """
    cdef int n_threads = objective.n_threads
    cdef Index n_columns = direction.shape[1], n_rejected, n_trials = 0, k
    cdef double sufficient_decrease = WOLFE_OPTIONS.sufficient_decrease
    cdef double min_shrink_factor = WOLFE_OPTIONS.min_shrink_factor
    cdef double max_change
    cdef bint is_float64 = direction.itemsize == 8
    cdef Trial trial
    slope_before = compute_column_products(direction, start.gradient, n_threads)
    coefficients = np.ones((2, n_columns))
    coefficients[1] = objective.is_active
    cdef double *lengths = get_double_pointer(coefficients) + n_columns
    cdef const double *values_before = get_double_pointer(start.value)
    cdef const double *slopes_before = get_double_pointer(slope_before)
    for k in range(n_columns):
        # F is never negative, so a longer step than this cannot be near the minimum.
        lengths[k] = (
            min(lengths[k], 4 * values_before[k] / -slopes_before[k]) if slopes_before[k] < 0 else 0
        )
    point = objective.evaluate(combine_columns(coefficients, [start.W, direction], n_threads))
    slope_after = compute_column_products(direction, point.gradient, n_threads)
    cdef const double *values_after = get_double_pointer(point.value)
    cdef const double *slopes_after = get_double_pointer(slope_after)
    rejected = np.empty(n_columns, np.intp)
    cdef Index *rejected_columns = get_index_pointer(rejected)
    while True:
        n_trials += 1
        n_rejected = 0
        for k in range(n_columns):
            trial = Trial(
                values_before[k], values_after[k], lengths[k], slopes_before[k], slopes_after[k],
                is_float64,
            )
            max_change = sufficient_decrease * lengths[k] * slopes_before[k]
            if lengths[k] == 0 or estimate_change(trial) <= max_change:
                continue
            lengths[k] *= max(estimate_minimizer_fraction(trial), min_shrink_factor)
            if n_trials == MAX_COLUMN_TRIALS or not lengths[k] > 0:
                lengths[k] = 0
            rejected_columns[n_rejected] = k
            n_rejected += 1
        if not n_rejected:
            return ColumnStep(point, direction, coefficients[1], slope_before, slope_after)
        columns = rejected[:n_rejected]
        terms = [take_columns(term, columns, n_threads) for term in (start.W, direction)]
        W = combine_columns(coefficients.take(columns, 1), terms, n_threads)
        shortened_point = objective.evaluate(W, columns)
        slope_after[columns] = compute_column_products(
            terms[1], shortened_point.gradient, n_threads
        )
        for field, shortened_field in zip(point, shortened_point):
            if field.ndim == 1:
                field[columns] = shortened_field
            else:
                put_columns(field, columns, shortened_field, n_threads)
