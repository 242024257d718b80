"""Newton's method with a line search."""
from libc.math cimport log

from softlogit.solvers.line_search cimport Step

from softlogit.preconditioners.full_hessian import FullHessian
from softlogit.solvers.line_search import make_ray, run_line_search
from softlogit.solvers.protocols import LineSearchOptions

# The curvature of the loss decreases with its value, so early Newton steps are too short. A step
# that retains this fraction of its slope is extended, to at most MAX_EXTENDED_LENGTH.
cdef double MIN_SLOPE_RATIO_TO_EXTEND = 0.2
cdef double MAX_EXTENDED_LENGTH = 4
# The Hessian is reused once after a step whose decrease is below both of these fractions: of F, and
# of the previous step's decrease.
cdef double MAX_RELATIVE_DECREASE_TO_REUSE = 1e-8
cdef double MAX_DECREASE_RATIO_TO_REUSE = 1e-3


def iterate_newton(problem, point, direction_at=None):
    """Yield Newton steps on `problem` from `point`, until the line search fails.

    If `direction_at` is not None, `direction_at(point)` replaces the solve with the full Hessian.
    """
    cdef Step step = None
    cdef double previous_decrease = 0, slope_ratio
    n_threads = problem.n_threads
    hessian = None
    while True:
        if direction_at is not None:
            direction = direction_at(point)
        else:
            if step is None:
                hessian = FullHessian(problem, point.W)
            elif step.decrease < min(MAX_RELATIVE_DECREASE_TO_REUSE * <double>point.value,
                                     MAX_DECREASE_RATIO_TO_REUSE * previous_decrease):
                previous_decrease = 0
            else:
                hessian.rebuild(point.W)
                previous_decrease = step.decrease
            direction = hessian.compute_newton_step(point.gradient)
        ray = make_ray(point, direction, n_threads)
        step = run_line_search(problem, point, ray)
        if step is None:
            return
        slope_ratio = step.slope_after / step.slope_before
        is_too_short = step.length == 1 and MIN_SLOPE_RATIO_TO_EXTEND < slope_ratio < 1
        if is_too_short and direction_at is None:
            step = extend_step(problem, point, ray, step)
        point = step.point
        yield step


cdef Step extend_step(problem, start, ray, Step step):
    """Return a longer step from `start` along `ray` if it has a lower F, or else `step`.

    If the slope decays exponentially by the ratio r over `step`, the remaining decrease is
    proportional to r / log(1 / r).
    """
    cdef double slope_ratio = step.slope_after / step.slope_before
    cdef double length = min(1 - 2.4 * slope_ratio / log(slope_ratio), MAX_EXTENDED_LENGTH)
    options = LineSearchOptions(length, allows_extension=False)
    cdef Step extended = run_line_search(problem, start, ray, options)
    return extended if extended is not None and extended.point.value < step.point.value else step
