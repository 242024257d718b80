"""Time smooth fits with each `SolverPolicy` switch on and off, on input that it targets.

The times are CPU times on one thread. Cases on real data need SOFTLOGIT_DATA. To select switches,
pass their names, as in `python bench/special_paths.py use_row_basis`.
"""

import argparse
import time
import warnings
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from cases import (
    format_shape_label,
    generate_dataset,
    generate_pixels,
    get_data_directory,
    load_dataset,
)
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from timing import format_duration, print_header, print_row

import softlogit as sl
from softlogit.fitting.smooth.policy import override_policy
from softlogit.kernels.runtime.tracing import capture_trace

MAX_REPEATS = 200
# This bounds the time of a fit that converges slowly without its special path.
MAX_ITER = 3000


class Case(NamedTuple):
    """The data and penalty of one timed fit, or of a regularization path if `C` is a tuple.

    `source` is the name of a real data set, or the shape of a generated one.
    """

    source: str | tuple
    preprocessing: str = "raw"
    C: float | tuple = 1.0
    row_stride: int = 1

    @property
    def label(self):
        name = self.source if isinstance(self.source, str) else format_shape_label(*self.source)
        label_suffixes = [
            self.preprocessing if self.preprocessing != "raw" else "",
            f"1/{self.row_stride} of the rows" if self.row_stride > 1 else "",
            "path" if isinstance(self.C, tuple) else f"C = {self.C:g}",
        ]
        return ", ".join([name, *filter(None, label_suffixes)])


PATH_CS = tuple(np.logspace(-3, 1, 100))
EMBEDDINGS = Case("banking77_minilm", C=10)
PIXELS = Case("fashion_mnist", "/ 255", row_stride=3)
TEXT = Case("r8", "tf-idf", 10)
COVTYPE = Case("covtype93k", "standardized")
GENERATED_DENSE = Case((45_000, 330, 7))
GENERATED_TALL = Case((700_000, 14, 4))
RAW_PIXELS = Case("fashion_mnist", row_stride=12)
GENERATED_PIXELS = Case((3300, 170, 12), "pixels", 10)
WORD_COUNTS = Case("r8", C=1e4)
WIDE_CONFLICTS = Case((1400, 5200, 2), "conflicts", 1e6)
GENERATED_CONFLICTS = Case((2100, 9000, 5, 0.003), "conflicts", 1e7)

# The cases for each switch of `SolverPolicy`.
CASES = {
    "use_newton": [Case("pendigits", row_stride=40), Case((90, 7, 3)), Case((900, 23, 2))],
    "use_float32_steps": [EMBEDDINGS, TEXT, GENERATED_DENSE],
    "use_float32_copy": [Case("dna"), Case("isolet1560"), Case("letter"), Case((7000, 130, 4))],
    "use_quantized_copy": [PIXELS, EMBEDDINGS, GENERATED_DENSE],
    "use_int16_arithmetic": [PIXELS, EMBEDDINGS, GENERATED_DENSE],
    "use_subsample_warm_start": [COVTYPE, Case("shuttle"), GENERATED_TALL],
    "use_subsample_hessian_certificate": [
        COVTYPE,
        Case("shuttle", "standardized"),
        GENERATED_TALL,
        Case((400_000, 35, 2), C=np.inf),
    ],
    "use_row_basis": [Case("tox171"), Case("khan"), Case((230, 7000, 6))],
    "use_deferred_row_basis": [
        Case("r8", "dense", 100, row_stride=5),
        Case((1400, 5200, 3)),
        Case((1400, 5200, 3), "conflicts", 1e4),
    ],
    "use_path_extrapolation": [Case("dna", C=PATH_CS), Case((9000, 70, 6), C=PATH_CS)],
    "use_shared_factors": [Case("isolet1560"), EMBEDDINGS, Case((3100, 1300, 14), C=0.1)],
    "use_class_blocks": [COVTYPE, PIXELS, GENERATED_DENSE],
    "use_full_hessian": [
        Case("letter"),
        Case("pendigits"),
        Case((31_000, 22, 11), "separable", 50),
    ],
    "use_row_sampling": [PIXELS, COVTYPE, GENERATED_DENSE],
    "use_primal_dual": [RAW_PIXELS, WORD_COUNTS, GENERATED_PIXELS, GENERATED_CONFLICTS],
    "use_damped_hessian": [Case("dna", C=1e8), WIDE_CONFLICTS],
    "use_exact_hessian": [Case("dna", C=1e8), WIDE_CONFLICTS],
    "use_cluster_blocks": [RAW_PIXELS, GENERATED_PIXELS],
    "use_sparse_low_rank": [WORD_COUNTS, GENERATED_CONFLICTS],
}
# The damped Hessian is for fits that cannot use primal-dual Newton, such as those on Dask data.
BASE_OVERRIDES = {"use_damped_hessian": {"use_primal_dual": False}}


@lru_cache(maxsize=1)
def load_data(source, preprocessing, row_stride):
    """Return X and y for the `source`, `preprocessing` and `row_stride` of a `Case`."""
    if isinstance(source, str):
        X, y = load_dataset(source, "raw" if preprocessing == "dense" else preprocessing)
        X, y = X[::row_stride], y[::row_stride]
        if preprocessing == "dense":
            X = X.toarray()
        return X if sparse.issparse(X) else np.ascontiguousarray(X), y
    if preprocessing == "pixels":
        return generate_pixels(*source)
    X, y = generate_dataset(*source)
    if preprocessing != "raw":
        coef = np.random.default_rng(1).standard_normal((X.shape[1], y.max() + 1))
        y = (X @ coef).argmax(axis=1)
    if preprocessing == "conflicts":
        # Rows that are repeated with another label prevent separation.
        X = X[np.r_[: len(y), :25]]
        y = np.r_[y, (y[:25] + 1) % (y.max() + 1)]
    return X, y


def time_fit(X, y, C, overrides):
    """Return the CPU seconds, the status and the phases of one fit under the policy `overrides`."""
    options = {"n_threads": 1, "max_iter": MAX_ITER}
    with override_policy(**overrides), capture_trace() as trace:
        start_time = time.process_time()
        if isinstance(C, tuple):
            status = sl.regularization_path(X, y, C, l1_ratio=0, **options).statuses[-1]
        else:
            status = sl.LogisticRegression(C, **options).fit(X, y).result_.status
        seconds = time.process_time() - start_time
    return seconds, status, set(trace.phases)


def compare_on_and_off(switch_name, case, budget_seconds):
    """Print the best times of alternating fits of `case` with `switch_name` on and off."""
    X, y = load_data(case.source, case.preprocessing, case.row_stride)
    overrides = BASE_OVERRIDES.get(switch_name, {})
    runs_on, runs_off = [], []
    total_seconds = 0.0
    while total_seconds < budget_seconds and len(runs_on) < MAX_REPEATS:
        runs_on.append(time_fit(X, y, case.C, overrides))
        runs_off.append(time_fit(X, y, case.C, overrides | {switch_name: False}))
        total_seconds += runs_on[-1][0] + runs_off[-1][0]

    seconds_on, status_on, phases_on = min(runs_on, key=lambda run: run[0])
    seconds_off, status_off, phases_off = min(runs_off, key=lambda run: run[0])
    print_row(
        switch_name,
        case.label,
        format_duration(seconds_on) + ("" if status_on == "converged" else f" ({status_on})"),
        format_duration(seconds_off) + ("" if status_off == "converged" else f" ({status_off})"),
        f"{seconds_off / seconds_on:.2f}",
        len(runs_on),
        ", ".join(sorted(name for _, name in phases_on - phases_off)),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("switches", nargs="*", choices=CASES)
    parser.add_argument("--budget", type=float, default=2.0, help="CPU seconds for each case")
    arguments = parser.parse_args()

    warnings.simplefilter("ignore", ConvergenceWarning)
    columns = "Switch", "Input", "On", "Off", "Off / on", "Repeats", "Phases only when on"
    print_header("Special paths", *columns)
    for switch_name in arguments.switches or CASES:
        for case in CASES[switch_name]:
            if get_data_directory() is not None or not isinstance(case.source, str):
                compare_on_and_off(switch_name, case, arguments.budget)


if __name__ == "__main__":
    main()
