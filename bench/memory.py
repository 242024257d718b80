"""Peak memory that a fit allocates in addition to X."""

from functools import partial

from timing import measure_max_allocated_bytes, print_header, print_row

import softlogit as sl


def print_table(cases):
    print_header("Peak memory of a fit, beyond X", "data", "type", "X", "extra", "fraction of X")
    for label, X, y, C in cases:
        for dtype in ("float64", "float32"):
            X = X.astype(dtype)
            extra_bytes = measure_max_allocated_bytes(partial(sl.LogisticRegression(C).fit, X, y))
            sizes = (f"{n_bytes / 1e6:.0f} MB" for n_bytes in (X.nbytes, extra_bytes))
            print_row(label, dtype, *sizes, f"{extra_bytes / X.nbytes:.2f}")
