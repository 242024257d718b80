"""16-bit floats, vector columns, hashed features and top-k predictions, beside scikit-learn."""

import multiprocessing
import pickle
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
from cases import generate_dataset
from memory_limit import read_memory_mib
from scipy import sparse
from sklearn import linear_model
from timing import (
    format_duration,
    measure_max_allocated_bytes,
    measure_seconds,
    print_header,
    print_row,
)

import softlogit as sl

BUDGET_SECONDS = 0.3
# Each shape is (rows, columns, classes).
HALF_SHAPES = ((50, 4, 2), (2000, 64, 5), (200_000, 32, 2), (50_000, 384, 2), (5000, 768, 20))
VECTOR_SHAPES = ((50, 4, 2), (20_000, 384, 2))
TOP_K_SHAPES = ((1, 64, 100), (50, 4, 5), (100_000, 16, 20), (20_000, 128, 1000))
# Each case is (model, rows, columns, columns in use, classes).
HASHED_CASES = (
    ("ridge", 200, 2**13, 300, 3),
    ("ridge", 10_000, 2**18, 8000, 20),
    ("ridge CV", 2000, 2**18, 2000, 20),
    ("lasso", 10_000, 2**20, 8000, 936),
)
HASHED_MODELS = {
    "ridge": (sl.LogisticRegression(), linear_model.LogisticRegression()),
    "ridge CV": (sl.LogisticRegressionCV(), None),
    "lasso": (sl.LogisticRegression(10, l1_ratio=1), None),
}

measure = partial(measure_seconds, budget_seconds=BUDGET_SECONDS)


def format_shape(shape):
    return "{:,} x {:,}, K = {:,}".format(*shape)


def print_half_precision_table():
    from ml_dtypes import bfloat16

    columns = "float32", "float16", "bfloat16", "scikit-learn on float16"
    print_header("Time by the dtype of X", "shape", "call", *columns)
    for shape in HALF_SHAPES:
        X, y = generate_dataset(*shape)
        # All three dtypes hold the same values, so the fits take the same steps.
        X = X.astype(bfloat16).astype(np.float16).astype(bfloat16)
        arrays = [X.astype(dtype) for dtype in (np.float32, np.float16, bfloat16, np.float16)]
        models = [*(sl.LogisticRegression() for _ in range(3)), linear_model.LogisticRegression()]
        pairs = list(zip(models, arrays, strict=True))
        fit_seconds = [measure(partial(model.fit, X, y)) for model, X in pairs]
        predict_seconds = [measure(partial(model.predict_proba, X)) for model, X in pairs]
        print_row(format_shape(shape), "fit", *map(format_duration, fit_seconds))
        print_row("", "predict_proba", *map(format_duration, predict_seconds))


def fit_stacked(frame, y):
    """Fit scikit-learn, which needs the vectors of `frame` as a matrix."""
    vectors = np.asarray(frame["vector"])
    return linear_model.LogisticRegression().fit(
        vectors if vectors.ndim == 2 else np.stack(vectors), y
    )


def print_vector_table():
    import pandas as pd
    import polars as pl
    import pyarrow as pa

    columns = "fit", "predict_proba", "scikit-learn's fit, with np.stack"
    print_header("Time by the container of float32 vectors", "shape", "X", *columns)
    for shape in VECTOR_SHAPES:
        X, y = generate_dataset(*shape)
        X = X.astype(np.float32)
        column = pa.FixedSizeListArray.from_arrays(pa.array(X.ravel()), X.shape[1])
        containers = {
            "NumPy matrix": X,
            "Arrow": pa.table({"vector": column}),
            "polars": pl.DataFrame({"vector": X}),
            "pandas objects": pd.DataFrame({"vector": list(X)}),
        }
        for name, features in containers.items():
            model = sl.LogisticRegression()
            calls = [partial(model.fit, features, y), partial(model.predict_proba, features)]
            calls.append(partial(fit_stacked, {"vector": X} if features is X else features, y))
            print_row(format_shape(shape), name, *(format_duration(measure(f)) for f in calls))


def generate_hashed_dataset(n_rows, n_features, n_used, n_classes):
    """Return rows of 20 tokens, of which 3 depend on the class, in `n_used` random columns."""
    rng = np.random.default_rng(0)
    y = np.arange(n_rows) % n_classes
    class_tokens = (8 * y[:, None] + rng.integers(8, size=(n_rows, 3))) % n_used
    tokens = np.c_[class_tokens, rng.integers(n_used, size=(n_rows, 17))]
    columns = rng.choice(n_features, n_used, replace=False)[tokens.ravel()]
    rows = np.repeat(np.arange(n_rows), 20)
    return sparse.csr_array((np.ones(len(rows)), (rows, columns)), (n_rows, n_features)), y


def measure_hashed_fit(model, shape):
    """Return the time of a fit, its peak growth of resident memory, and the size of its pickle."""
    warnings.simplefilter("ignore")
    X, y = generate_hashed_dataset(*shape)
    model.fit(*generate_hashed_dataset(60, 50, 40, 3))  # Exclude imports from the measurement.
    Path("/proc/self/clear_refs").write_text("5")  # This resets VmHWM.
    base_mib, start = read_memory_mib("VmRSS"), time.perf_counter()
    model.fit(X, y)
    seconds, max_mib = time.perf_counter() - start, read_memory_mib("VmHWM") - base_mib
    pickle_mib = len(pickle.dumps(model)) / 2**20
    return f"{format_duration(seconds)}, {max_mib:,.0f} MiB, {pickle_mib:.3g} MiB"


def print_hashed_table():
    """Print the table of hashed features. Each fit runs in a new process, on Linux only."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["softlogit"])
    title = "Hashed features: time, peak memory and pickle size"
    print_header(title, "model", "shape", "columns in use", "softlogit", "scikit-learn")
    for name, n_rows, n_features, n_used, n_classes in HASHED_CASES:
        cells = ["", ""]
        for index, model in enumerate(filter(None, HASHED_MODELS[name])):
            with context.Pool(1) as pool:
                shape = n_rows, n_features, n_used, n_classes
                cells[index] = pool.apply(measure_hashed_fit, (model, shape))
        print_row(name, format_shape((n_rows, n_features, n_classes)), f"{n_used:,}", *cells)


def select_from_probabilities(model, X, k):
    """Return the result of `predict_top_k`, computed from `predict_proba` with NumPy."""
    probabilities = model.predict_proba(X)
    indices = np.argpartition(probabilities, -k, axis=1)[:, -k:]
    values = np.take_along_axis(probabilities, indices, axis=1)
    order = np.argsort(-values, axis=1)
    indices, values = (np.take_along_axis(array, order, axis=1) for array in (indices, values))
    return model.classes_[indices], values


def print_top_k_table(k=5):
    columns = "predict_top_k", "predict_proba and NumPy", "scikit-learn and NumPy"
    print_header(f"The top {k} classes: time and peak memory", "shape", *columns)
    rng = np.random.default_rng(0)
    for shape in TOP_K_SHAPES:
        n_rows, n_features, n_classes = shape
        X = rng.normal(size=(n_rows, n_features))
        model = sl.LogisticRegression()
        model.classes_, model.intercept_ = np.arange(n_classes), np.zeros(n_classes)
        model.coef_ = rng.normal(0, n_features**-0.5, (n_classes, n_features))
        calls = [partial(model.densify().predict_top_k, X, k)]
        calls += [partial(select_from_probabilities, m, X, k) for m in (model, model.to_sklearn())]
        cells = (
            f"{format_duration(measure(call))}, {measure_max_allocated_bytes(call) / 2**20:.0f} MiB"
            for call in calls
        )
        print_row(format_shape(shape), *cells)


def print_tables():
    with warnings.catch_warnings(action="ignore"):
        print_half_precision_table()
        print_vector_table()
        print_top_k_table()
        print_hashed_table()
