"""The loop that takes the steps of a solver, and the test of whether they have stalled.

A solver is a function that takes an initial point and returns an iterator of steps.
"""
cimport numpy as cnp
from libc.float cimport DBL_EPSILON, FLT_EPSILON
from libc.math cimport INFINITY

from softlogit.kernels.runtime.primitives cimport Index
from softlogit.solvers.line_search cimport Step

cnp.import_array()

# The initial number of consecutive steps without progress after which a solver has stalled.
MAX_STALLED_STEPS = 8
# The limit on stalled steps grows by this fraction of the total step count. It grows more slowly in
# float32, because the fit can continue in float64.
cdef double FLOAT32_STALLED_STEP_FRACTION = 0.05
cdef double FLOAT64_STALLED_STEP_FRACTION = 0.2


cdef class StallDetector:
    """A detector of solver stalls, which counts the consecutive steps without progress.

    A step makes progress if it reaches a new minimum of F, or halves the smallest decrease so far.
    """
    cdef double eps, max_stalled_steps, stalled_step_fraction
    cdef double initial_value, min_value, min_decrease
    cdef Index n_steps, last_progress_step

    def __init__(self, start, max_stalled_steps):
        cdef bint is_float32 = cnp.PyArray_ITEMSIZE(<cnp.ndarray?>start.W) == 4
        self.eps = FLT_EPSILON if is_float32 else DBL_EPSILON
        self.max_stalled_steps = max_stalled_steps
        self.stalled_step_fraction = (FLOAT32_STALLED_STEP_FRACTION if is_float32
                                      else FLOAT64_STALLED_STEP_FRACTION)
        self.initial_value = start.value
        self.min_value = self.initial_value
        self.min_decrease = INFINITY

    cdef bint detect_stall(self, double value, double decrease) noexcept:
        """Record a step's objective `value` and `decrease`. Return True if the solver stalled."""
        cdef double squared_eps = self.eps * self.eps
        self.n_steps += 1
        if value < self.min_value * (1 - self.eps):
            self.min_value = value
            self.last_progress_step = self.n_steps
        if decrease < self.min_decrease / 2:
            self.min_decrease = decrease
            self.last_progress_step = self.n_steps
        if decrease <= 100 * squared_eps * value or value <= squared_eps * self.initial_value:
            return True
        cdef Index n_stalled_steps = self.n_steps - self.last_progress_step
        return n_stalled_steps > self.max_stalled_steps + self.stalled_step_fraction * self.n_steps


def run_solver(point, solver, is_done, max_steps, max_stalled_steps=MAX_STALLED_STEPS):
    """Take the steps of `solver(point)` until `is_done(step)` is True, for at most `max_steps`.

    Return the last point and the termination reason: "done", "stalled" or "max_iter".
    """
    return run_solver_lazily(lambda: point, solver, is_done, max_steps, max_stalled_steps)


def run_solver_lazily(evaluate_start, solver, is_done, max_steps,
                      max_stalled_steps=MAX_STALLED_STEPS):
    """Run `solver` as `run_solver` does, from the point `evaluate_start()`.

    No caller has a reference to that point, so its arrays are freed after the first step.
    """
    point = evaluate_start()
    cdef StallDetector detector = StallDetector(point, max_stalled_steps)
    cdef Step step
    if not max_steps:
        return point, "max_iter"
    for step in solver(point):
        point = step.point
        if is_done(step):
            return point, "done"
        if detector.detect_stall(point.value, step.decrease):
            break
        if detector.n_steps == max_steps:
            return point, "max_iter"
    return point, "stalled"
