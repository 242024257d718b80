"""Time of fits under CPU contention, and the latency of Ctrl-C during a fit."""

import os
import signal
import statistics
import subprocess
import sys
import time
import warnings
from functools import partial

import numpy as np
from cases import format_shape_label, generate_dataset
from timing import format_duration, print_header, print_row

import softlogit as sl

CONTENTION_SHAPES = [
    (3_000, 180, 3, None),
    (20_000, 16, 26, None),
    (200_000, 100, 2, None),
    (10_000, 1_000, 10, None),
    (50_000, 50_000, 8, 1e-3),
]
MAX_OBSERVED_SECONDS = 15


def measure_mean_seconds(call, budget_seconds=2.0):
    """Return the mean time of `call`. The minimum would hide the calls that were preempted."""
    timings = []
    while sum(timings) < budget_seconds:
        start = time.perf_counter()
        call()
        timings.append(time.perf_counter() - start)
    return statistics.mean(timings)


def print_contention_table():
    first_core, second_core = sorted(os.sched_getaffinity(0))[:2]
    columns = "1 thread, quiet", "2 threads, quiet", "a process on one core", "one that may move"
    print_header("Mean time of a fit, over that on one thread", "data", *columns)
    for shape in CONTENTION_SHAPES:
        dataset = generate_dataset(*shape)
        fit_serial, fit_parallel = (
            partial(sl.LogisticRegression(n_threads=n_threads).fit, *dataset)
            for n_threads in (1, 2)
        )
        time.sleep(0.3)
        serial_seconds = measure_mean_seconds(fit_serial)
        timings = [measure_mean_seconds(fit_parallel)]
        for cores in ({second_core}, {first_core, second_core}):
            with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy_process:
                os.sched_setaffinity(busy_process.pid, cores)
                timings.append(measure_mean_seconds(fit_parallel))
                busy_process.kill()
        print_row(
            format_shape_label(*shape),
            format_duration(serial_seconds),
            *(f"{seconds / serial_seconds:.2f}" for seconds in timings),
        )


def measure_signal_latency(call):
    """Return the seconds that `call` ran, and the longest interval between signal handler runs.

    After `MAX_OBSERVED_SECONDS`, the handler raises KeyboardInterrupt, as Ctrl-C would.
    """
    timestamps = [time.perf_counter()]

    def record_signal(*_):
        timestamps.append(time.perf_counter())
        if timestamps[-1] - timestamps[0] > MAX_OBSERVED_SECONDS:
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, record_signal)
    signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
    try:
        call()
    except KeyboardInterrupt:
        pass
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
    timestamps.append(time.perf_counter())
    return timestamps[-1] - timestamps[0], np.diff(timestamps).max()


def print_interrupt_table():
    warnings.simplefilter("ignore")
    print_header("The longest wait for Ctrl-C", "fit", "data", "watched for", "longest wait")
    for name, estimator, shape in [
        ("ridge", sl.LogisticRegression(), (40_000, 20, 5_000, None)),
        ("ridge", sl.LogisticRegression(100), (1_000_000, 1_000_000, 20, 5e-5)),
        ("Newton", sl.LogisticRegression(solver="newton"), (30_000, 800, 10, None)),
        ("lasso", sl.LogisticRegression(l1_ratio=1, solver="newton"), (30_000, 800, 10, None)),
        ("cross-validation", sl.LogisticRegressionCV(200), (3_000, 100, 20, None)),
        ("300 features", sl.GroupSparseLogisticRegression(300), (30_000, 800, 10, None)),
        ("no penalty", sl.LogisticRegression(np.inf), (1_500, 14_000, 3, None)),
        ("no penalty", sl.LogisticRegression(np.inf), (30_000, 800, 10, None)),
        ("Firth", sl.FirthLogisticRegression(), (30_000, 400, 10, None)),
    ]:
        timings = measure_signal_latency(partial(estimator.fit, *generate_dataset(*shape)))
        print_row(name, format_shape_label(*shape), *map(format_duration, timings))


def print_tables():
    print_contention_table()
    print_interrupt_table()
