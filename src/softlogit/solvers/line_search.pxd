cdef class Step:
    cdef readonly object point, direction
    cdef readonly double length, slope_before, slope_after, decrease


cpdef double compute_objective_change(double value, Step step)
