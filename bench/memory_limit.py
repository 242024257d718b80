"""Peak memory of each estimator under a small limit, at ten times the usual sizes. Linux only."""

import multiprocessing
import os
import signal
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.base import clone
from timing import print_header, print_row

import softlogit as sl

LIMIT_MIB = 50
TIMEOUT_CPU_SECONDS = 200
# A default search that exceeds this time is repeated on a short grid. The larger peak is reported.
SEARCH_TIMEOUT_CPU_SECONDS = 10
# A cell passes if its peak is within this multiple of the limit, or it is rejected within the time.
MAX_LIMIT_RATIO = 2
MAX_REJECTION_CPU_SECONDS = 1


class Shape(NamedTuple):
    """The dimensions of a generated data set.

    `level_count` is the number of levels of an extra categorical column, or 0 for no such column.
    """

    row_count: int = 10_000
    column_count: int = 30
    class_count: int = 5
    level_count: int = 0


SHAPES = {
    "usual": Shape(),
    "10x rows": Shape(row_count=100_000),
    "10x columns": Shape(column_count=300),
    "10x classes": Shape(class_count=50),
    "10x levels": Shape(level_count=3000),
    "10x rows, columns and classes": Shape(100_000, 300, 50),
}
ESTIMATORS = {
    "ridge": sl.LogisticRegression(),
    "lasso": sl.LogisticRegression(l1_ratio=1),
    "group lasso": sl.LogisticRegression(l1_ratio=1, grouped=True),
    "C=inf": sl.LogisticRegression(C=np.inf),
    "ridge CV": sl.LogisticRegressionCV(),
    "lasso CV": sl.LogisticRegressionCV(l1_ratios=[1]),
    "group-sparse": sl.GroupSparseLogisticRegression(5),
    "group-sparse CV": sl.GroupSparseLogisticRegressionCV(),
    "Firth": sl.FirthLogisticRegression(),
}
SHORT_GRIDS = {
    "ridge CV": {"Cs": [0.01, 0.1], "cv": 3},
    "lasso CV": {"Cs": [0.01, 0.1], "cv": 3},
    "group-sparse CV": {"sizes": [2, 5], "cv": 3},
}


def make_data(shape):
    """Return X and labels that depend on its first 10 columns."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((shape.row_count, shape.column_count))
    logits = X[:, :10] @ rng.normal(0, 0.5, (10, shape.class_count))
    y = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    if not shape.level_count:
        return X, y
    categorical_column = pd.Categorical(rng.integers(shape.level_count, size=shape.row_count))
    return pd.DataFrame(X).add_prefix("x").assign(factor=categorical_column), y


def read_memory_mib(key):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(key)) / 1024


def raise_timeout(*_):
    raise TimeoutError


def measure_fit(estimator, shape, timeout):
    """Return the status, the CPU seconds, and the peak growth of resident memory in MiB."""
    warnings.simplefilter("ignore")
    estimator.fit(*make_data(Shape(200, 10, 3)))  # Exclude imports from the measurement.
    X, y = make_data(shape)
    os.environ["SOFTLOGIT_MEMORY_LIMIT"] = str(LIMIT_MIB / 1024)
    Path("/proc/self/clear_refs").write_text("5")  # This resets VmHWM.
    base_mib = read_memory_mib("VmRSS")
    start = time.process_time()
    signal.signal(signal.SIGPROF, raise_timeout)
    signal.setitimer(signal.ITIMER_PROF, timeout)
    try:
        status = estimator.fit(X, y).result_.status
    except TimeoutError:
        status = "running"
    except sl.MemoryLimitError:
        status = "rejected"
    except ValueError:
        status = "rejected by a size limit"
    signal.setitimer(signal.ITIMER_PROF, 0)
    return status, time.process_time() - start, read_memory_mib("VmHWM") - base_mib


def measure_cell(name, shape):
    """Return the description of one fit, which runs in a new process, and whether it passes."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["softlogit", "pandas"])

    def measure_in_process(estimator, timeout):
        with context.Pool(1) as pool:
            return pool.apply(measure_fit, (estimator, shape, timeout))

    timeout = SEARCH_TIMEOUT_CPU_SECONDS if name in SHORT_GRIDS else TIMEOUT_CPU_SECONDS
    status, seconds, max_mib = measure_in_process(ESTIMATORS[name], timeout)
    note = ""
    if status == "running" and name in SHORT_GRIDS:
        estimator = clone(ESTIMATORS[name]).set_params(**SHORT_GRIDS[name])
        status, seconds, short_max_mib = measure_in_process(estimator, TIMEOUT_CPU_SECONDS)
        max_mib, note = max(max_mib, short_max_mib), " (short grid)"
    is_late = status == "running" or (
        status.startswith("rejected") and seconds > MAX_REJECTION_CPU_SECONDS
    )
    passes = not is_late and max_mib <= MAX_LIMIT_RATIO * LIMIT_MIB
    return f"{max_mib:.0f} MiB, {status}, {seconds:.1f} s{note}", passes


def print_table(estimator_names=ESTIMATORS, shape_names=SHAPES):
    """Print one row for each estimator, with the cells that fail in bold."""
    print_header(
        f"Peak memory beyond X under a limit of {LIMIT_MIB} MiB", "estimator", *shape_names
    )
    for name in estimator_names:
        cells = [measure_cell(name, SHAPES[shape_name]) for shape_name in shape_names]
        print_row(name, *(text if passes else f"**{text}**" for text, passes in cells))
