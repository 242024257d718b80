"""Time of a fit with standard errors, compared with statsmodels, and of marginal effects."""

import time
from functools import partial

import numpy as np
import pandas as pd
from cases import generate_dataset
from timing import (
    format_duration,
    measure_best_over_threads,
    measure_seconds_after_idle,
    print_header,
    print_row,
)

import softlogit as sl


def compute_standard_errors(model, X, y):
    return sl.infer(model.fit(X, y), X, y).se


def compute_statsmodels_errors(X, y):
    """Return the standard errors from MNLogit, with its default Newton solver."""
    from statsmodels.api import MNLogit

    return MNLogit(y, X).fit(disp=0).bse.T


def print_table(thread_counts):
    print_header("A fit with standard errors", "data", "softlogit", "statsmodels", "ratio", "Firth")
    for N, D, K in [(100_000, 20, 5), (500, 5, 3), (1_000_000, 10, 2), (20_000, 60, 12)]:
        X, y = generate_dataset(N, D, K)
        call = partial(compute_standard_errors, sl.LogisticRegression(np.inf), X, y)
        firth_call = partial(compute_standard_errors, sl.FirthLogisticRegression(), X, y)
        peer_call = partial(compute_statsmodels_errors, np.c_[np.ones(N), X], y)
        np.testing.assert_allclose(call(), peer_call(), rtol=1e-6)
        seconds = measure_seconds_after_idle(call)
        peer_seconds = measure_best_over_threads(peer_call, thread_counts)
        print_row(
            f"{N} x {D}, K = {K}",
            format_duration(seconds),
            format_duration(peer_seconds),
            f"{peer_seconds / seconds:.1f}x",
            format_duration(measure_seconds_after_idle(firth_call)),
        )


def generate_categorical_frame(n_rows, n_levels, n_classes):
    """Return a frame of three numeric columns and the text column `site`, and its labels."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n_rows, 3))
    codes = rng.integers(0, n_levels, n_rows)
    coef = rng.standard_normal((3, n_classes))
    level_effects = rng.standard_normal((n_levels, n_classes))
    logits = 0.4 * (X @ coef + level_effects[codes])
    frame = pd.DataFrame(X, columns=["a", "b", "c"]).assign(site=[f"s{code}" for code in codes])
    return frame, (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)


def fit_and_infer(X, y):
    return sl.infer(sl.LogisticRegression(np.inf).fit(X, y), X, y)


def measure_fit_and_effects(run_fit):
    """Return the seconds of `run_fit()`, and of `marginal_effects` on its result."""
    fit_start = time.perf_counter()
    inference = run_fit()
    effects_start = time.perf_counter()
    inference.marginal_effects()
    return effects_start - fit_start, time.perf_counter() - effects_start


def print_effects_table():
    columns = "from", "classes", "fit and table", "effects", "ratio"
    print_header("Marginal effects of a categorical column", *columns)
    for n_classes in (2, 4):
        frame, y = generate_categorical_frame(40_000, 200, n_classes)
        fits = {
            "a formula": partial(sl.multinom, "y ~ a + b + c + site", frame.assign(y=y)),
            "a frame": partial(fit_and_infer, frame, y),
            "one-hot columns": partial(fit_and_infer, pd.get_dummies(frame, drop_first=True), y),
        }
        for name, run_fit in fits.items():
            # An Inference caches intermediate results, so each repeat needs a new fit.
            timings = [measure_fit_and_effects(run_fit) for _ in range(2)]
            fit_seconds, effects_seconds = np.min(timings, axis=0)
            durations = map(format_duration, (fit_seconds, effects_seconds))
            print_row(name, n_classes, *durations, f"{effects_seconds / fit_seconds:.2f}")


def measure_first_call(run_fit, calls):
    """Return the seconds of `run_fit()`, and of each of `calls` on a table with empty caches."""
    start = time.perf_counter()
    table = run_fit()
    seconds = [time.perf_counter() - start]
    for call in calls:
        vars(table).pop("_variables", None)
        start = time.perf_counter()
        call(table)
        seconds.append(time.perf_counter() - start)
    return seconds


def print_diagnostics_table(n_rows=1_000_000, n_repeats=2):
    from matplotlib.figure import Figure

    calls = {
        "`get_residuals()`": lambda table: table.get_residuals(),
        '`get_residuals("deviance")`': lambda table: table.get_residuals("deviance"),
        "`get_influence()`": lambda table: table.get_influence(),
        "`get_vif()`": lambda table: table.get_vif(),
        "`plot.calibration`": lambda table: sl.plot.calibration(table, Figure().subplots()),
        "`marginal_effects(by=)`": lambda table: table.marginal_effects(by="site"),
        "`marginal_effects(at=)`": lambda table: table.marginal_effects(at={"a": 1}),
        "`margins(at=, by=).compare()`": lambda table: table.margins({"a": [0, 1]}, "site").compare(
            "a", kind="ratio"
        ),
    }
    sl.plot.calibration(fit_and_infer(*generate_categorical_frame(100, 2, 2)), Figure().subplots())
    columns = {}
    for n_classes in (2, 5):
        frame, y = generate_categorical_frame(n_rows, 4, n_classes)
        frame[list("defgh")] = np.random.default_rng(1).standard_normal((n_rows, 5))
        formula = "y ~ a * site + b + I(b**2) + c + d + e + f + g + h"
        fits = {
            "frame": partial(fit_and_infer, frame, y),
            "formula": partial(sl.multinom, formula, frame.assign(y=y)),
        }
        for name, run_fit in fits.items():
            timings = [measure_first_call(run_fit, calls.values()) for _ in range(n_repeats)]
            columns[f"{name}, K = {n_classes}"] = np.min(timings, axis=0)
    print_header(
        f"Diagnostics and effects on {n_rows:,} rows, over the fit's time", "call", *columns
    )
    print_row("fit and table", *(format_duration(seconds[0]) for seconds in columns.values()))
    for index, name in enumerate(calls, 1):
        print_row(name, *(f"{seconds[index] / seconds[0]:.2f}" for seconds in columns.values()))
