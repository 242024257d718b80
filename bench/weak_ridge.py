"""Time to a certified optimum on unscaled data, compared with scikit-learn's 100 iterations."""

import warnings

from cases import compute_objective, load_dataset
from sklearn.linear_model import LogisticRegression
from timing import (
    format_duration,
    measure_best_over_threads,
    measure_seconds_after_idle,
    print_header,
    print_row,
)

import softlogit as sl

# Each label maps to a data set and a row count, which is None for all rows.
CASES = {
    "fashion_mnist": ("fashion_mnist", None),
    "fashion_mnist_10000": ("fashion_mnist", 10_000),
    "news20": ("news20", None),
}


def print_comparison_row(label, X, y, thread_counts):
    model = sl.LogisticRegression()
    peer_model = LogisticRegression()
    seconds = measure_seconds_after_idle(lambda: model.fit(X, y))
    with warnings.catch_warnings(action="ignore"):
        peer_seconds = measure_best_over_threads(lambda: peer_model.fit(X, y), thread_counts)
    objective = compute_objective(X, y, 1, model.coef_, model.intercept_)
    peer_objective = compute_objective(X, y, 1, peer_model.coef_, peer_model.intercept_)
    cells = format_duration(seconds), model.result_.n_iter, f"{model.result_.gap:.0e}"
    peer_cells = format_duration(peer_seconds), f"{peer_objective / objective - 1:.2g}"
    print_row(label, *cells, *peer_cells, f"{peer_seconds / seconds:.2f}x")


def print_table(labels, thread_counts):
    columns = "softlogit", "iterations", "proved gap", "scikit-learn", "its gap", "ratio"
    print_header("Weak ridges", "raw data, C = 1", *columns)
    for label in labels or CASES:
        name, n_rows = CASES[label]
        X, y = load_dataset(name)
        print_comparison_row(label, X[:n_rows], y[:n_rows], thread_counts)
