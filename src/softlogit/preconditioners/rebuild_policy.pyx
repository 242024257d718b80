"""The test of whether a preconditioner is stale. It is compiled because each step calls it."""
from libc.math cimport INFINITY

# The ratio that replaces `max_objective_ratio` while the age is below `break_even_age`.
cdef double EARLY_MAX_OBJECTIVE_RATIO = 3


cdef class RebuildPolicy:
    """The thresholds at which a preconditioner is stale. The defaults disable all of them.

    The age of a preconditioner is the number of iterations since its build. From `min_age` on, it
    is stale in any of these cases:

    - The last step decreased F by more than `max_decrease`.
    - F has decreased by the factor `max_objective_ratio` since the build, and at least
      `min_remaining_iterations` remain. Before `break_even_age`, a larger factor applies.
    - Its age is at least `max_age`, and more than `max_age` iterations remain.
    """
    cdef double min_age, max_age, max_decrease, max_objective_ratio, break_even_age
    cdef double min_remaining_iterations

    def __init__(self, *, double min_age=0, double max_age=INFINITY, double max_decrease=INFINITY,
                 double max_objective_ratio=INFINITY, double break_even_age=0,
                 double min_remaining_iterations=0):
        self.min_age = min_age
        self.max_age = max_age
        self.max_decrease = max_decrease
        self.max_objective_ratio = max_objective_ratio
        self.break_even_age = break_even_age
        self.min_remaining_iterations = min_remaining_iterations

    def is_stale(self, double age=0, double decrease=0, double value=0, double value_at_build=0,
                 estimate_remaining_iterations=None):
        """Return True if a preconditioner of this `age` must be rebuilt.

        The last step decreased F by `decrease`, to `value`. `estimate_remaining_iterations()` may
        return 0 for an unknown number. Without that function, the number is taken to be infinite.
        """
        cdef double remaining_iterations = INFINITY
        if age < self.min_age:
            return False
        if decrease > self.max_decrease:
            return True
        cdef bint is_early = age < self.break_even_age
        cdef double ratio = EARLY_MAX_OBJECTIVE_RATIO if is_early else self.max_objective_ratio
        cdef bint exceeds_ratio = value_at_build > ratio * value
        if not exceeds_ratio and age < self.max_age:
            return False
        if estimate_remaining_iterations is not None:
            remaining_iterations = estimate_remaining_iterations()
        if exceeds_ratio:
            return not 0 < remaining_iterations < self.min_remaining_iterations
        return remaining_iterations > self.max_age
