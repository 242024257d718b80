"""Measure the speedup and the peak memory of whole calls as the thread count grows."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from cases import generate_dataset, get_data_directory, load_dataset
from timing import (
    format_duration,
    measure_max_allocated_bytes,
    print_header,
    print_row,
    print_speedup_summary,
)

import softlogit as sl

N_REPEATS = 5
MEMORY_THREAD_COUNT = 64
# The arguments of `generate_dataset` for each data set, which apply if SOFTLOGIT_DATA is unset.
SUBSTITUTE_SHAPES = {
    "banking77_minilm": (10_000, 384, 77),
    "dna": (3000, 180, 3),
    "fashion_mnist": (60_000, 784, 10),
    "isolet1560": (1560, 617, 26),
    "news20": (16_000, 60_000, 20, 0.002),
    "ohsumed": (7400, 14_000, 23, 0.005),
    "r8": (7700, 8000, 8, 0.005),
    "tox171": (171, 5748, 4),
}


class Case(NamedTuple):
    load_data: Callable[[], tuple[Any, Any]]
    run_call: Callable[..., Any]
    """A function of X, y and the keyword `n_threads`."""


def load_or_generate(name, preparation="raw", max_rows=None, is_binary=False):
    """Return X and y of the data set `name`, or generated data of a similar shape."""
    if get_data_directory() is None:
        X, y = generate_dataset(*SUBSTITUTE_SHAPES[name])
    else:
        X, y = load_dataset(name, preparation)
    return X[:max_rows], y[:max_rows] % 2 if is_binary else y[:max_rows]


def fit_estimator(estimator, X, y, n_threads):
    return estimator.set_params(n_threads=n_threads).fit(X, y)


def make_fit_case(estimator, *data_arguments, **data_options):
    """Return a Case that fits `estimator`. The other arguments go to `load_or_generate`."""
    load_data = partial(load_or_generate, *data_arguments, **data_options)
    return Case(load_data, partial(fit_estimator, estimator))


def fit_and_infer(X, y, n_threads):
    return sl.infer(fit_estimator(sl.LogisticRegression(np.inf), X, y, n_threads), X, y)


CASES = {
    "ridge, pixels": make_fit_case(sl.LogisticRegression(), "fashion_mnist", "/ 255"),
    "ridge, embeddings": make_fit_case(sl.LogisticRegression(10), "banking77_minilm"),
    "ridge, text": make_fit_case(sl.LogisticRegression(10), "news20", "tf-idf"),
    "ridge, two classes of text": make_fit_case(
        sl.LogisticRegression(100), "news20", "tf-idf", is_binary=True
    ),
    "ridge, 2000000 x 30": Case(
        partial(generate_dataset, 2_000_000, 30, 5), partial(fit_estimator, sl.LogisticRegression())
    ),
    "weak ridge": make_fit_case(sl.LogisticRegression(), "fashion_mnist", max_rows=10_000),
    "lasso, text": make_fit_case(sl.LogisticRegression(10, l1_ratio=1), "ohsumed", "tf-idf"),
    "lasso, two classes of text": make_fit_case(
        sl.LogisticRegression(30, l1_ratio=1), "news20", "tf-idf", is_binary=True
    ),
    "group lasso, text": make_fit_case(
        sl.LogisticRegression(10, l1_ratio=1, grouped=True), "ohsumed", "tf-idf"
    ),
    "lasso path": Case(
        partial(load_or_generate, "isolet1560", "standardized"), sl.regularization_path
    ),
    "best subset": make_fit_case(
        sl.GroupSparseLogisticRegression(40), "fashion_mnist", max_rows=20_000
    ),
    "fit and infer": Case(partial(generate_dataset, 50_000, 60, 12), fit_and_infer),
    "ridge cross-validation": make_fit_case(sl.LogisticRegressionCV(), "r8", "tf-idf"),
    "lasso cross-validation": make_fit_case(sl.LogisticRegressionCV(l1_ratios=[1]), "dna"),
    "subset cross-validation": make_fit_case(sl.GroupSparseLogisticRegressionCV(15), "tox171"),
}


def measure_interleaved_seconds(call, thread_counts):
    """Return the minimum time of `call` at each thread count, alternating among the counts."""
    timings = np.empty((N_REPEATS, len(thread_counts)))
    for repeat, index in np.ndindex(timings.shape):
        start = time.perf_counter()
        call(n_threads=thread_counts[index])
        timings[repeat, index] = time.perf_counter() - start
    return timings.min(axis=0)


def print_table(thread_counts):
    """Print each case's speedups at `thread_counts`, of which the first must be 1."""
    speedup_columns = [f"{n_threads} threads" for n_threads in thread_counts[1:]]
    memory_columns = "memory on 1", f"on {MEMORY_THREAD_COUNT}"
    print_header("Scaling", "call", "1 thread", *speedup_columns, *memory_columns)
    final_speedups = []
    for name, case in CASES.items():
        call = partial(case.run_call, *case.load_data())
        timings = measure_interleaved_seconds(call, thread_counts)
        speedups = timings[0] / timings
        final_speedups.append(speedups[-1])
        max_bytes = [
            measure_max_allocated_bytes(partial(call, n_threads=n_threads))
            for n_threads in (1, MEMORY_THREAD_COUNT)
        ]
        print_row(
            name,
            format_duration(timings[0]),
            *[f"{speedup:.2f}x" for speedup in speedups[1:]],
            *[f"{n_bytes / 2**20:.0f} MiB" for n_bytes in max_bytes],
        )
    print_speedup_summary(final_speedups)
