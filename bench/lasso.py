"""Time of weakly penalized lasso fits on real data, compared with a ridge and with LIBLINEAR."""

from functools import partial

import numpy as np
from cases import load_dataset
from timing import (
    format_duration,
    measure_seconds_after_idle,
    print_header,
    print_row,
    print_speedup_summary,
)

import softlogit as sl

PREPARATION_BY_DATASET = {
    "banking77_minilm": "raw",
    "banking77": "tf-idf",
    "ohsumed": "tf-idf",
    "news20": "tf-idf",
}
BINARY_CASES = [(name, C) for name in ("news20", "ohsumed", "r8") for C in (1, 30)]
TOLERANCES = [mantissa * 10.0**-digits for digits in range(2, 10) for mantissa in (1, 0.5, 0.2)]


def print_ridge_table(names=PREPARATION_BY_DATASET):
    columns = "penalty", "nonzeros", "status", "passes", "time", "ridge", "times the ridge"
    print_header("One fit at C = 10", "data", *columns)
    for name in names:
        X, y = load_dataset(name, PREPARATION_BY_DATASET[name])
        ridge_seconds = measure_seconds_after_idle(partial(sl.LogisticRegression(10).fit, X, y))
        for penalty in ("lasso", "group lasso"):
            model = sl.LogisticRegression(10, l1_ratio=1, grouped=penalty != "lasso")
            seconds = measure_seconds_after_idle(partial(model.fit, X, y))
            fit_cells = np.count_nonzero(model.coef_), model.result_.status, model.result_.n_passes
            durations = map(format_duration, (seconds, ridge_seconds))
            print_row(name, penalty, *fit_cells, *durations, f"{seconds / ridge_seconds:.1f}")


def compute_liblinear_objective(X, y, C, model):
    coef, intercept = model.get_decfun()
    margins = (X @ np.array(coef) + intercept) * (2 * y - 1) * model.get_labels()[0]
    return np.logaddexp(0, -margins).sum() + np.abs(coef).sum() / C


def print_liblinear_table(thread_counts, cases=BINARY_CASES):
    """Compare with liblinear-multicore, at its best thread count and tolerance for a 1e-6 gap."""
    from liblinear import liblinearutil as liblinear

    columns = "C", "softlogit", "liblinear-multicore", "its tolerance", "ratio"
    print_header("One lasso fit, odd classes against even", "data", *columns)
    speedups = []
    for name, C in cases:
        X, y = load_dataset(name, "tf-idf")
        y = y % 2
        model = sl.LogisticRegression(C, l1_ratio=1)
        seconds = measure_seconds_after_idle(partial(model.fit, X, y))
        target_objective = (1 + 1e-6) * model.result_.objective
        problem = liblinear.problem(2.0 * y - 1, X)
        trials = []
        for n_threads in thread_counts:
            for tol in TOLERANCES:
                options = liblinear.parameter(f"-s 6 -c {C} -e {tol} -B 1 -R -m {n_threads} -q")
                fit_peer = partial(liblinear.train, problem, options)
                if compute_liblinear_objective(X, y, C, fit_peer()) <= target_objective:
                    break
            trials.append((measure_seconds_after_idle(fit_peer), tol))
        peer_seconds, tol = min(trials)
        speedups.append(peer_seconds / seconds)
        durations = map(format_duration, (seconds, peer_seconds))
        print_row(name, C, *durations, f"{tol:.0e}", f"{speedups[-1]:.1f}x")
    print_speedup_summary(speedups)
