"""Time of binary ridge fits on text data, compared with liblinear-multicore."""

from functools import partial

import numpy as np
from cases import compute_objective, load_dataset
from lasso import TOLERANCES
from timing import (
    format_duration,
    measure_seconds_after_idle,
    print_header,
    print_row,
    print_speedup_summary,
)

import softlogit as sl

CASES = [(name, C) for name in ("news20", "ohsumed", "r8") for C in (1, 100)]


def measure_liblinear(X, y, C, target_objective, n_threads):
    """Return the seconds at the largest `tol` that reaches `target_objective`, and that `tol`."""
    from liblinear import liblinearutil as liblinear

    problem = liblinear.problem(2.0 * y - 1, X)
    for tol in TOLERANCES:
        options = liblinear.parameter(f"-s 0 -c {C} -e {tol} -B 1 -R -m {n_threads} -q")
        model = liblinear.train(problem, options)
        coef = np.ctypeslib.as_array(model.w, (X.shape[1] + 1,)) * model.get_labels()[0]
        objective = compute_objective(X, y, C, coef[None, :-1], coef[-1])
        if objective <= target_objective:
            return measure_seconds_after_idle(partial(liblinear.train, problem, options)), tol
    raise RuntimeError(
        f"liblinear's objective must be at most target_objective={target_objective}; "
        f"got {objective} with tol={tol}."
    )


def print_table(thread_counts, cases=CASES):
    columns = "C", "softlogit", "passes", "liblinear-multicore", "its tolerance", "ratio"
    print_header("One ridge fit, odd classes against even", "data", *columns)
    speedups = []
    for name, C in cases:
        X, y = load_dataset(name, "tf-idf")
        y = y % 2
        model = sl.LogisticRegression(C)
        seconds = measure_seconds_after_idle(partial(model.fit, X, y))
        target_objective = (1 + 1e-6) * sl.LogisticRegression(C, tol=1e-10).fit(
            X, y
        ).result_.objective
        peer_seconds, tol = min(
            measure_liblinear(X, y, C, target_objective, n_threads) for n_threads in thread_counts
        )
        speedups.append(peer_seconds / seconds)
        cells = (
            format_duration(seconds),
            model.result_.n_passes,
            format_duration(peer_seconds),
            f"{tol:.0e}",
        )
        print_row(name, C, *cells, f"{speedups[-1]:.1f}x")
    print_speedup_summary(speedups)
