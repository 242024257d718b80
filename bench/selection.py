"""Speed and quality of best-subset selection, compared with abess at the same subset size."""

import statistics
from functools import partial

import numpy as np
from cases import PREPROCESSORS, generate_sparse_signal, get_data_directory, load_dataset
from sklearn.model_selection import StratifiedKFold
from threadpoolctl import threadpool_limits
from timing import (
    format_duration,
    measure_best_over_threads,
    measure_seconds_after_idle,
    print_header,
    print_row,
)

import softlogit as sl

SUBSET_SIZE_BY_DATASET = {"khan": 5, "glioma": 5, "tox171": 10, "dna": 20, "isolet1560": 20}


def load_cases():
    """Yield (label, X, y, subset size, true support), where the support is None for real data."""
    if get_data_directory() is not None:
        for name, size in SUBSET_SIZE_BY_DATASET.items():
            yield f"{name}, {size}", *load_dataset(name, "standardized"), size, None
    X, y, true_support = generate_sparse_signal(2000, 5000, 5, 20, 0.8, signal_scale=0.5)
    yield "2000 x 5000, K = 5, 20", PREPROCESSORS["standardized"](X), y, 20, true_support


def select_with_abess(size, X, y):
    from abess import MultinomialRegression

    return MultinomialRegression(support_size=[size]).fit(X, y).coef_.any(axis=1)


def select_with_softlogit(size, uses_exchange, X, y):
    return sl.GroupSparseLogisticRegression(size, exchange=uses_exchange).fit(X, y).support_


def compute_cv_loss(select_features, X, y):
    """Return the 5-fold log loss of a ridge fit on the features that `select_features` returns."""
    losses = []
    for train_indices, test_indices in StratifiedKFold(5, shuffle=True, random_state=0).split(X, y):
        # abess raises on constant columns.
        X_nonconstant = X[:, X[train_indices].std(axis=0) > 1e-9]
        X_selected = X_nonconstant[
            :, select_features(X_nonconstant[train_indices], y[train_indices])
        ]
        model = sl.LogisticRegression().fit(X_selected[train_indices], y[train_indices])
        losses.append(sl.log_loss(y[test_indices], model.predict_proba(X_selected[test_indices])))
    return np.mean(losses)


def format_ratios(speedup, objective_ratio, sqr_speedup, sqr_objective_ratio):
    return [
        f"{speedup:.1f}x",
        f"{objective_ratio:.3f}",
        f"{sqr_speedup:.1f}x",
        f"{sqr_objective_ratio:.3f}",
    ]


def print_abess_tables(thread_counts):
    columns = "abess", "default", "objective", "SQR alone", "objective"
    print_header("Speed and objective, over abess's", "data, size", *columns)
    ratio_rows = []
    quality_rows = []
    for label, X, y, size, true_support in load_cases():
        selectors = [
            partial(select_with_abess, size),
            partial(select_with_softlogit, size, True),
            partial(select_with_softlogit, size, False),
        ]
        peer_seconds = measure_best_over_threads(partial(selectors[0], X, y), thread_counts)
        speedup, sqr_speedup = [
            peer_seconds / measure_seconds_after_idle(partial(selector, X, y))
            for selector in selectors[1:]
        ]
        # abess sets the OpenMP thread count to 1, which would limit softlogit if they share a
        # runtime. The context restores the count.
        with threadpool_limits():
            supports = [selector(X, y) for selector in selectors]
            losses = [f"{compute_cv_loss(selector, X, y):.3f}" for selector in selectors]
        peer_objective, objective, sqr_objective = [
            sl.LogisticRegression(tol=1e-12).fit(X[:, support], y).result_.objective
            for support in supports
        ]
        ratios = speedup, objective / peer_objective, sqr_speedup, sqr_objective / peer_objective
        ratio_rows.append(ratios)
        print_row(label, format_duration(peer_seconds), *format_ratios(*ratios))
        true_positives = ""
        if true_support is not None:
            true_positives = ", ".join(str(support[true_support].sum()) for support in supports)
        quality_rows.append((label, *losses, true_positives))
    mean_ratios = map(statistics.geometric_mean, zip(*ratio_rows, strict=True))
    print_row("geometric mean", "", *format_ratios(*mean_ratios))

    print_header(
        "Held-out log loss", "data, size", "abess", "default", "SQR alone", "true features found"
    )
    for cells in quality_rows:
        print_row(*cells)


def print_text_table():
    print_header("news20, tf-idf, 100 features", "search", "time", "test accuracy")
    X, y = load_dataset("news20", "tf-idf")
    n_train = int(np.load(get_data_directory() / "news20.npz")["n_train"])
    for label, uses_exchange in (("default", True), ("SQR alone", False)):
        model = sl.GroupSparseLogisticRegression(100, exchange=uses_exchange)
        seconds = measure_seconds_after_idle(partial(model.fit, X[:n_train], y[:n_train]))
        print_row(label, format_duration(seconds), f"{model.score(X[n_train:], y[n_train:]):.3f}")


def print_tables(thread_counts):
    print_abess_tables(thread_counts)
    if get_data_directory() is not None:
        print_text_table()
