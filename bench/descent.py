"""Convergence rate and iteration cost of gradient descent, and cost of the spectral functions."""

import warnings
from functools import partial

import numpy as np
from cases import FIT_CASES, generate_dataset, get_data_directory, load_dataset
from sklearn.exceptions import ConvergenceWarning
from timing import format_duration, measure_seconds_after_idle, print_header, print_row

import softlogit as sl

N_ITERATIONS = 300
# Each entry is (n_rows, n_features, n_classes, density).
SHAPES = [(500_000, 54, 7, None), (60_000, 784, 10, None), (100_000, 50_000, 6, 1e-3)]


def print_rate_table():
    columns = "condition number", "step", "iterations", "predicted", "observed", "error"
    print_header("1 - rate", *columns)
    for max_column_scale in (1, 4, 14, 48):
        X, y = generate_dataset(2000, 6, 3)
        X *= np.geomspace(1, max_column_scale, 6)
        for step in ("safe", "optimal"):
            result = sl.gradient_descent(X, y, step=step, max_iter=10**6)
            lambda_min, lambda_max = sl.hessian_extremes(X, result)
            predicted_contraction = 1 - result.predicted_rate
            observed_contraction = 1 - result.observed_rate
            cells = (
                f"{predicted_contraction:.4e}",
                f"{observed_contraction:.4e}",
                f"{abs(observed_contraction / predicted_contraction - 1):.2%}",
            )
            print_row(f"{lambda_max / lambda_min:.0f}", step, result.n_iter, *cells)


def run_gradient_passes(loss, W):
    for _ in range(N_ITERATIONS):
        loss.value_and_gradient(W)


def print_iteration_cost_table():
    warnings.simplefilter("ignore", ConvergenceWarning)
    title = f"Mean cost of {N_ITERATIONS} iterations, relative to a pass"
    print_header(title, "data", "pass", "plain", "accelerated")
    for N, D, K, density in SHAPES:
        X, y = generate_dataset(N, D, K, density)
        options = {"tol": 0, "max_iter": N_ITERATIONS, "C": 1 if density else np.inf}
        run_passes = partial(run_gradient_passes, sl.CrossEntropy(X, y), np.zeros((K, D)))
        baseline_seconds = measure_seconds_after_idle(run_passes, 4)
        cells = []
        for accelerate in (False, True):
            run_descent = partial(sl.gradient_descent, X, y, accelerate=accelerate, **options)
            cells.append(f"{measure_seconds_after_idle(run_descent, 4) / baseline_seconds:.2f}")
        label = f"{N} x {D}, K = {K}" + (", sparse" if density else "")
        print_row(label, format_duration(baseline_seconds / N_ITERATIONS), *cells)


def print_spectrum_table():
    columns = "data", "method", "bounds", "time", "exact", "time"
    print_header("The condition number at a fit", *columns)
    for name in ("letter", "covtype93k", "dna", "khan", "isolet1560", "r8"):
        preparation, C = FIT_CASES.get(name, ("standardized", 1.0))
        X, y = load_dataset(name, preparation)
        model = sl.LogisticRegression(C).fit(X, y)
        bounds = sl.spectral_bounds(X, model)
        lambda_min, lambda_max = sl.hessian_extremes(X, model)
        bounds_seconds = measure_seconds_after_idle(partial(sl.spectral_bounds, X, model))
        exact_seconds = measure_seconds_after_idle(partial(sl.hessian_extremes, X, model))
        print_row(
            name,
            bounds.method,
            "{:.3g} to {:.3g}".format(*bounds.condition_number),
            format_duration(bounds_seconds),
            f"{lambda_max / lambda_min:.3g}",
            format_duration(exact_seconds),
        )


def print_tables():
    print_rate_table()
    print_iteration_cost_table()
    if get_data_directory() is not None:
        print_spectrum_table()
