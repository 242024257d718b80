"""Time of the ridge fit over a range of shapes, penalty strengths and input formats."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
from cases import format_shape_label, generate_dataset
from fits import find_fastest_peer, format_speedup
from scipy import sparse
from timing import (
    format_duration,
    measure_seconds_after_idle,
    print_header,
    print_row,
    print_speedup_summary,
)

import softlogit as sl

# Each name maps to (n_rows, n_features, n_classes, density, C).
SHAPES = {
    "tiny": (50, 2, 2, None, 1.0),
    "small": (400, 25, 3, None, 1.0),
    "medium": (5_000, 50, 5, None, 1.0),
    "medium, strong penalty": (30_000, 120, 8, None, 1e-4),
    "medium, weak penalty": (3_000, 120, 8, None, 1e4),
    "tall": (1_000_000, 10, 3, None, 1.0),
    "very tall": (10_000_000, 2, 2, None, 1.0),
    "two classes": (200_000, 100, 2, None, 1.0),
    "square": (3_000, 3_000, 2, None, 1.0),
    "wide": (300, 10_000, 4, None, 1.0),
    "very wide": (50, 1_000_000, 3, None, 1e-5),
    "many classes": (20_000, 50, 200, None, 1.0),
    "very many classes": (30_000, 20, 1000, None, 1.0),
    "sparse": (100_000, 200_000, 6, 2e-4, 10.0),
    "sparse, two classes": (200_000, 1_000_000, 2, 4e-5, 1.0),
    "sparse, short": (2_000, 1_000_000, 10, 3e-5, 1.0),
    "sparse, tall": (2_000_000, 500, 4, 1e-2, 1.0),
    "sparse, many classes": (20_000, 5_000, 300, 4e-3, 10.0),
}


def convert_to_pandas(X, y):
    import pandas as pd

    names = np.array([f"class {k}" for k in range(y.max() + 1)])
    if not sparse.issparse(X):
        X = pd.DataFrame(X).add_prefix("x")
    return X, pd.Series(names[y])


INPUT_FORMATS = {
    "clean": lambda X, y: (X, y),
    "float32": lambda X, y: (X.astype(np.float32), y),
    "by columns": lambda X, y: (X.tocsc() if sparse.issparse(X) else np.asfortranarray(X), y),
    "frame, strings": convert_to_pandas,
}


def measure_fit_seconds(name, format_name):
    *shape, C = SHAPES[name]
    X, y = INPUT_FORMATS[format_name](*generate_dataset(*shape))
    return measure_seconds_after_idle(partial(sl.LogisticRegression(C).fit, X, y))


def measure_avx2_fit_seconds(name):
    """Return the time of the fit in a new process, because SOFTLOGIT_SIMD is read on import."""
    os.environ["SOFTLOGIT_SIMD"] = "avx2"
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(measure_fit_seconds, name, "clean").result()
    finally:
        del os.environ["SOFTLOGIT_SIMD"]


def print_table(names, python_by_peer, thread_counts):
    """Print the speedups for the shapes `names`.

    Every peer is timed on the unconverted data, with its widest SIMD instruction set.
    """
    timers = {
        format_name: partial(measure_fit_seconds, format_name=format_name)
        for format_name in INPUT_FORMATS
    }
    if sl.build_info()["simd"] == "avx512":
        timers["AVX2"] = measure_avx2_fit_seconds
    print_header("Generated data", "data", "C", "softlogit", "fastest peer", "time", *timers)
    speedups = []
    for name in names:
        *shape, C = SHAPES[name]
        peer, peer_seconds, _ = find_fastest_peer(
            *generate_dataset(*shape), C, python_by_peer, thread_counts
        )
        timings = [timer(name) for timer in timers.values()]
        cells = (format_speedup(peer, peer_seconds, seconds) for seconds in timings)
        print_row(
            format_shape_label(*shape),
            f"{C:g}",
            format_duration(timings[0]),
            peer,
            format_duration(peer_seconds),
            *cells,
        )
        speedups.append(peer_seconds / timings[0])
    print_speedup_summary(speedups)
