"""Fits on a memory map. `dask_calls.py` has those on a Dask cluster."""

import tempfile
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np
from timing import format_duration, print_header, print_row

import softlogit as sl

N_FEATURES = 100
N_CLASSES = 10
CHUNK_ROWS = 250_000


def generate_feature_chunk(chunk_index):
    """Return float32 features that are correlated through three latent variables."""
    loadings = np.random.default_rng(0).standard_normal((3, N_FEATURES), "f4")
    rng = np.random.default_rng(chunk_index + 1)
    noise = rng.standard_normal((CHUNK_ROWS, N_FEATURES), "f4")
    return noise + 0.5 * rng.standard_normal((CHUNK_ROWS, 3), "f4") @ loadings


def generate_label_chunk(X, chunk_index):
    logits = X @ np.random.default_rng(0).standard_normal((N_FEATURES, N_CLASSES), "f4") / 7
    return (logits + np.random.default_rng(chunk_index).gumbel(size=logits.shape)).argmax(axis=1)


def generate_numpy_data(n_rows):
    n_chunks = n_rows // CHUNK_ROWS
    X = np.concatenate([generate_feature_chunk(i) for i in range(n_chunks)])
    y_chunks = [generate_label_chunk(chunk, i) for i, chunk in enumerate(np.split(X, n_chunks))]
    return X, np.concatenate(y_chunks)


def read_anonymous_memory_bytes():
    """Return the resident memory of this process that is not backed by a file."""
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.split("RssAnon:")[1].split()[0])


def measure_memory_increase(call):
    """Return the seconds that `call` takes, and the maximum increase of anonymous memory."""
    initial_bytes = read_anonymous_memory_bytes()
    max_bytes = initial_bytes
    start = time.perf_counter()
    thread = threading.Thread(target=call)
    thread.start()
    while thread.is_alive():
        max_bytes = max(max_bytes, read_anonymous_memory_bytes())
        time.sleep(0.005)
    return time.perf_counter() - start, max_bytes - initial_bytes


def print_memmap_table():
    title = "A read-only memory map: the increase of private memory (Linux)"
    print_header(title, "call", "file", "time", "peak", "fraction")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "X.npy"
        X, y = generate_numpy_data(4_000_000)
        np.save(path, X)
        X = np.load(path, mmap_mode="r")
        model = sl.LogisticRegression()
        calls = {"fit": partial(model.fit, X, y), "predict": partial(model.predict, X)}
        for label, call in calls.items():
            seconds, extra_bytes = measure_memory_increase(call)
            print_row(
                label,
                f"{X.nbytes / 1e6:.0f} MB",
                format_duration(seconds),
                f"{extra_bytes / 1e6:.0f} MB",
                f"{extra_bytes / X.nbytes:.3f}",
            )
