"""Time of `check_existence`, compared with a ridge fit and HiGHS on the full linear program."""

import warnings
from functools import partial

import numpy as np
from cases import generate_dataset, get_data_directory, load_dataset
from scipy import sparse
from scipy.optimize import linprog
from timing import (
    format_duration,
    measure_seconds,
    measure_seconds_after_idle,
    print_header,
    print_row,
)

import softlogit as sl

DATASET_NAMES = ("letter", "shuttle", "pendigits", "dna", "covtype93k", "khan")


def check_existence_with_highs(X, y):
    """Return whether the maximum likelihood estimate exists, according to a linear program.

    The program maximizes the sum of the margins over a box, subject to all being nonnegative. It
    was the fastest of the formulations that were tried.
    """
    X = np.c_[X, np.ones(len(X))]
    n_classes = y.max() + 1
    rows, other_classes = np.nonzero(np.arange(n_classes) != y[:, None])
    signs = (np.eye(n_classes)[y[rows]] - np.eye(n_classes)[other_classes])[:, 1:]
    margins = sparse.csr_array((signs[:, :, None] * X[rows, None]).reshape(len(rows), -1))
    return linprog(-margins.sum(axis=0), -margins, np.zeros(len(rows)), bounds=(-1, 1)).fun > -1e-6


def generate_cases(n_rows):
    """Yield (label, X, y) without separation, and then with quasi-complete separation."""
    X, y = generate_dataset(n_rows, 20, 5)
    yield f"{n_rows} x 20, K = 5", X, y
    X = X.copy()
    X[:, -1] = np.isin(np.arange(n_rows), np.flatnonzero(y == 1)[7::500])
    yield "the same, with a rare indicator", X, y


def print_ridge_table():
    print_header("Existence", "data", "kind", "check", "ridge fit", "ratio", "fit at C=inf")
    cases = list(generate_cases(200_000))
    if get_data_directory() is not None:
        cases += [(name, *load_dataset(name)) for name in DATASET_NAMES]
    for label, X, y in cases:
        check_seconds = measure_seconds_after_idle(partial(sl.check_existence, X, y))
        ridge_seconds, unpenalized_seconds = (
            measure_seconds_after_idle(partial(sl.LogisticRegression(C).fit, X, y))
            for C in (1, np.inf)
        )
        print_row(
            label,
            sl.check_existence(X, y).kind,
            format_duration(check_seconds),
            format_duration(ridge_seconds),
            f"{check_seconds / ridge_seconds:.2f}",
            format_duration(unpenalized_seconds),
        )


def print_highs_table():
    print_header("Compared with the linear program", "data", "check", "HiGHS", "ratio")
    for label, X, y in generate_cases(20_000):
        seconds = measure_seconds_after_idle(partial(sl.check_existence, X, y))
        peer_seconds = measure_seconds(partial(check_existence_with_highs, X, y))
        mle_exists = sl.check_existence(X, y).exists
        peer_mle_exists = check_existence_with_highs(X, y)
        if peer_mle_exists != mle_exists:
            raise RuntimeError(
                f"check_existence must match HiGHS on the data set {label!r}; "
                f"got exists={mle_exists}, expected {peer_mle_exists}."
            )
        durations = map(format_duration, (seconds, peer_seconds))
        print_row(label, *durations, f"{peer_seconds / seconds:.0f}x")


def print_tables():
    warnings.simplefilter("ignore", sl.SeparationWarning)
    print_ridge_table()
    print_highs_table()
