cpdef double compute_gap_denominator(double value, null_objective, double bound=*,
                                     double min_relative_decrease=*) except? -1
