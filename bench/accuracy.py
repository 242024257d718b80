"""Time and certified gap of default fits on every data set, raw and scaled, over a range of C."""

import time

import numpy as np
from cases import get_data_directory, load_dataset
from timing import format_duration, print_header, print_row

import softlogit as sl

C_VALUES = (1e-4, 1e-2, 1.0, 1e2, 1e4)


def measure_fit(X, y, C):
    """Return a table cell with the time of a fit and its gap, or its status if not converged."""
    start = time.perf_counter()
    result = sl.LogisticRegression(C).fit(X, y).result_
    accuracy = f"{result.gap:.0e}" if result.status == "converged" else f"**{result.status}**"
    return f"{format_duration(time.perf_counter() - start)}, {accuracy}"


def print_table(dataset_names=None):
    print_header("Time and certified gap", "data", *(f"C = {C:g}" for C in C_VALUES))
    for name in dataset_names or sorted(path.stem for path in get_data_directory().glob("*.npz")):
        with np.load(get_data_directory() / f"{name}.npz") as archive:
            scaling = "standardized" if "X" in archive else "tf-idf"
            has_soft_labels = "T" in archive
        for preparation in ("raw", scaling):
            X, y = load_dataset(name, preparation, has_soft_labels)
            print_row(f"{name}, {preparation}", *(measure_fit(X, y, C) for C in C_VALUES))
