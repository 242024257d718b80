"""Every call that accepts Dask data, on two one-thread workers against two threads in memory.

Run this file with the names of some calls to measure only those, or with `--beyond-memory`.
The client's memory is read from /proc, so this needs Linux.
"""

import argparse
import ctypes
import gc
import logging
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
from out_of_core import measure_memory_increase
from threadpoolctl import threadpool_limits
from timing import format_duration, print_header, print_row

import softlogit as sl
from softlogit import limits
from softlogit.designs.dask_reduction import ShardCluster

N_ROWS = 4_000_000
N_FEATURES = 100
N_INFORMATIVE_FEATURES = 20
N_CLASSES = 3
N_CHUNKS = 16
ROWS_PER_CLUSTER = 100
WORKER_MEMORY_BYTES = 900_000_000
PARQUET_ROWS_PER_FILE = 50_000


def generate_chunk(index, n_rows, n_classes=N_CLASSES):
    """Return float32 features that share three latent variables, labels, and cluster labels."""
    shared_rng, rng = np.random.default_rng(0), np.random.default_rng(index + 1)
    loadings = shared_rng.standard_normal((3, N_FEATURES), "f4")
    coef = shared_rng.standard_normal((N_INFORMATIVE_FEATURES, n_classes), "f4") / 3
    X = rng.standard_normal((n_rows, N_FEATURES), "f4")
    X += 0.5 * rng.standard_normal((n_rows, 3), "f4") @ loadings
    y = (X[:, :N_INFORMATIVE_FEATURES] @ coef + rng.gumbel(size=(n_rows, n_classes))).argmax(axis=1)
    return X, y, (index * n_rows + np.arange(n_rows) + 1) // ROWS_PER_CLUSTER


def generate_numpy_data(n_rows, n_classes):
    chunk_rows = n_rows // N_CHUNKS
    arrays = np.empty((n_rows, N_FEATURES), "f4"), np.empty(n_rows, int), np.empty(n_rows, int)
    for index in range(N_CHUNKS):
        for array, chunk in zip(arrays, generate_chunk(index, chunk_rows, n_classes), strict=True):
            array[index * chunk_rows :][:chunk_rows] = chunk
    return arrays


def generate_dask_data(n_rows, n_classes):
    """Return the arrays of `generate_numpy_data`, persisted on the workers."""
    import dask
    import dask.array as da
    from distributed import wait

    chunk_rows = n_rows // N_CHUNKS
    chunks = [dask.delayed(generate_chunk)(i, chunk_rows, n_classes) for i in range(N_CHUNKS)]
    layouts = ((chunk_rows, N_FEATURES), "f4"), ((chunk_rows,), int), ((chunk_rows,), int)
    arrays = dask.persist(
        *(
            da.concatenate([da.from_delayed(chunk[position], *layout) for chunk in chunks])
            for position, layout in enumerate(layouts)
        )
    )
    wait(arrays)
    return arrays


def fit_estimator(make_estimator):
    """Return a call whose result is the objective of the estimator's fit."""

    def prepare_call(X, y, clusters):
        return lambda: make_estimator().fit(X, y).result_.objective

    return prepare_call


def fit_path(**options):
    return lambda X, y, clusters: lambda: sl.regularization_path(X, y, **options).objectives


def prepare_inference(X, y, clusters, cov_type, has_effects=False):
    """Return a call whose result is the standard errors of a table, or of its marginal effects."""
    model = sl.LogisticRegression(np.inf).fit(X, y)
    clusters = clusters if cov_type == "cluster" else None
    build_table = partial(sl.infer, model, X, y, cov_type=cov_type, clusters=clusters)
    if not has_effects:
        return lambda: build_table().se
    table = build_table()
    return lambda: table.marginal_effects().se


def prepare_multilabel(X, y, clusters):
    Y = y[:, None] == np.arange(N_CLASSES)
    return lambda: sl.MultilabelLogisticRegression().fit(X, Y).coef_


CALLS = {
    "ridge": fit_estimator(sl.LogisticRegression),
    "ridge-path": fit_path(Cs=10, l1_ratio=0),
    "ridge-cv": fit_estimator(sl.LogisticRegressionCV),
    "ridge-grid": fit_estimator(partial(sl.LogisticRegressionCV, [1e-4, 1e-2, 1], 3)),
    "lasso": fit_estimator(partial(sl.LogisticRegression, 1e-4, l1_ratio=1)),
    "elastic-net": fit_estimator(partial(sl.LogisticRegression, 1e-4, l1_ratio=0.5)),
    "group-lasso": fit_estimator(partial(sl.LogisticRegression, 1e-4, l1_ratio=1, grouped=True)),
    "lasso-path": fit_path(Cs=20),
    "lasso-cv": fit_estimator(partial(sl.LogisticRegressionCV, l1_ratios=1)),
    "best-subset": fit_estimator(partial(sl.GroupSparseLogisticRegression, 10)),
    "sqr": lambda X, y, clusters: lambda: sl.sqr(X, y, 10).objective,
    "size-path": lambda X, y, clusters: lambda: sl.group_sparse_path(X, y, 5).results[-1].objective,
    "size-cv": fit_estimator(partial(sl.GroupSparseLogisticRegressionCV, 3, cv=3)),
    "multilabel": prepare_multilabel,
    "infer": partial(prepare_inference, cov_type="model"),
    "infer-HC1": partial(prepare_inference, cov_type="HC1"),
    "infer-cluster": partial(prepare_inference, cov_type="cluster"),
    "marginal-effects": partial(prepare_inference, cov_type="model", has_effects=True),
}


@contextmanager
def start_client(n_workers=2, **options):
    from distributed import Client, LocalCluster

    with (
        LocalCluster(
            n_workers=n_workers,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            silence_logs=logging.CRITICAL,
            **options,
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


@contextmanager
def record_message_bytes():
    """Yield a list that receives the pickled sizes of each round's request and summed response."""
    from distributed.protocol.pickle import dumps

    original_sum_terms = ShardCluster.sum_terms
    message_bytes = []

    def count_bytes(value):
        buffers = []
        n_bytes = len(dumps(value, buffer_callback=buffers.append))
        return n_bytes + sum(memoryview(buffer).nbytes for buffer in buffers)

    def sum_and_record(self, compute_term):
        total = original_sum_terms(self, compute_term)
        message_bytes.append((count_bytes(compute_term), count_bytes(total)))
        return total

    with patch.object(ShardCluster, "sum_terms", sum_and_record):
        yield message_bytes


def measure_in_memory(names, n_rows, n_classes):
    """Return the seconds and the result of each of the calls `names`, on two threads."""
    data, measurements = generate_numpy_data(n_rows, n_classes), []
    # In memory, `infer` would refuse to whiten an X of this size.
    with threadpool_limits(2), patch.object(limits, "MAX_WHITENED_ENTRIES", 2**30):
        for name in names:
            call = CALLS[name](*data)
            start = time.perf_counter()
            result = call()
            measurements.append((time.perf_counter() - start, result))
            print(f"<!-- {name} in memory: {measurements[-1][0]:.2f} s -->", flush=True)
    return measurements


def measure_on_dask(name, data):
    """Return the seconds, the result, the client's memory increase and the message sizes."""
    results, call = [], CALLS[name](*data)
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # Memory freed by earlier calls would hide an increase.
    with record_message_bytes() as message_bytes:
        seconds, extra_bytes = measure_memory_increase(lambda: results.append(call()))
    return seconds, results[0], extra_bytes, np.array(message_bytes)


def print_calls_table(names=tuple(CALLS), n_rows=N_ROWS, n_classes=N_CLASSES):
    measurements = measure_in_memory(names, n_rows, n_classes)
    print_header(
        f"{n_rows:,} rows of {N_FEATURES} float32 features, K = {n_classes}",
        *("call", "in memory", "Dask", "ratio", "difference", "rounds"),
        *("median sent", "median received", "maximum received", "client memory / X"),
    )
    with start_client(memory_limit=0):
        CALLS["ridge"](*generate_dask_data(16_000, n_classes))()  # The workers import the library.
        data = generate_dask_data(n_rows, n_classes)
        for name, (memory_seconds, expected) in zip(names, measurements, strict=True):
            seconds, actual, extra_bytes, message_bytes = measure_on_dask(name, data)
            byte_counts = *np.median(message_bytes, axis=0), message_bytes[:, 1].max()
            print_row(
                name,
                format_duration(memory_seconds),
                format_duration(seconds),
                f"{seconds / memory_seconds:.2f}",
                f"{np.max(abs(actual - expected)) / np.max(abs(expected)):.0e}",
                len(message_bytes),
                *(f"{n_bytes / 1e3:,.0f} kB" for n_bytes in byte_counts),
                f"{extra_bytes / data[0].nbytes:.3f}",
            )


def write_parquet_files(directory, n_files):
    """Write files of float64 features and labels, and return the bytes of all the features."""
    import pandas as pd

    for index in range(n_files):
        X, y, _ = generate_chunk(index, PARQUET_ROWS_PER_FILE)
        frame = pd.DataFrame(X.astype(np.float64)).add_prefix("x").assign(y=y)
        frame.to_parquet(Path(directory) / f"{index:04}.parquet", use_dictionary=False)
    return 8 * n_files * PARQUET_ROWS_PER_FILE * N_FEATURES


def print_beyond_memory_table(names=("ridge", "lasso", "ridge-grid")):
    import dask.dataframe as dd

    total_memory = 2 * WORKER_MEMORY_BYTES
    n_files = 2 * total_memory // (8 * PARQUET_ROWS_PER_FILE * N_FEATURES)
    with tempfile.TemporaryDirectory() as directory:
        X_bytes = write_parquet_files(directory, n_files)
        title = f"{X_bytes / 1e9:g} GB of Parquet on {total_memory / 1e9:g} GB of workers"
        print_header(title, "call", "time", "rounds", "objective", "restarted workers")
        with start_client(memory_limit=WORKER_MEMORY_BYTES) as client:
            frame = dd.read_parquet(directory)
            for name in names:
                workers = set(client.nthreads())
                call = CALLS[name](frame.drop(columns="y"), frame["y"], None)
                start = time.perf_counter()
                with record_message_bytes() as message_bytes:
                    objective = call()
                duration = format_duration(time.perf_counter() - start)
                n_restarts = len(workers - set(client.nthreads()))
                print_row(name, duration, len(message_bytes), f"{objective:.8g}", n_restarts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=CALLS)
    parser.add_argument("--rows", type=int, default=N_ROWS)
    parser.add_argument("--classes", type=int, default=N_CLASSES)
    parser.add_argument("--beyond-memory", action="store_true")
    arguments = parser.parse_args()
    if arguments.beyond_memory:
        print_beyond_memory_table(*filter(None, [arguments.names]))
    else:
        print_calls_table(arguments.names or CALLS, arguments.rows, arguments.classes)
