"""Time of fits with bounds on the coefficients, compared with glmnet and glum.

Each peer runs at the loosest of its tolerances that brings its objective within 1e-6 of the
minimum. It runs in a subprocess and communicates through raw float64 files in a directory. It reads
`X` (column-major) or `X.mtx`, `y`, `lower` and `upper`. It writes `out`, which has its time in
seconds followed by the rows of `coef_`, each with its intercept.
"""

import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from cases import format_shape_label, generate_dataset, get_data_directory, load_dataset
from scipy import io, sparse
from scipy.special import log_softmax
from timing import (
    format_duration,
    measure_seconds_after_idle,
    print_header,
    print_row,
    print_speedup_summary,
)

import softlogit as sl

BENCH_DIRECTORY = Path(__file__).parent
DENSE_SHAPES = [(200, 10, 2), (2000, 30, 2), (20_000, 50, 2), (200_000, 100, 2), (5000, 50, 5)]
L1_RATIO_BY_PENALTY = {"ridge": 0.0, "elastic net": 0.5, "lasso": 1.0, "none": 0.0}
TOLERANCES = {"glmnet": (1e-6, 1e-7, 1e-8, 1e-10), "glum": (1e-3, 1e-4, 1e-5, 1e-6, 1e-8)}
# The relative excess of a peer's objective over the minimum that counts as converged.
MAX_EXCESS = 1e-6
# glum fits only two classes, and stores a dense Hessian.
MAX_GLUM_FEATURES = 10_000
# This includes the time to read the data, so a peer that exceeds it gets no time and no ratio.
PEER_TIMEOUT_SECONDS = 40
N_RANDOM_CASES = 40


class Case(NamedTuple):
    label: str
    X: object
    y: np.ndarray
    penalty: str
    C: float
    lower: np.ndarray
    upper: np.ndarray

    @property
    def l1_ratio(self):
        return L1_RATIO_BY_PENALTY[self.penalty]

    def fit(self):
        model = sl.LogisticRegression(
            self.C, l1_ratio=self.l1_ratio, lower_bounds=self.lower, upper_bounds=self.upper
        )
        return model.fit(self.X, self.y)

    def compute_minimum(self):
        """Return the objective of softlogit's fit, as computed in NumPy."""
        model = self.fit()
        assert model.result_.status == "converged"
        return self.compute_objective(np.column_stack([model.coef_, model.intercept_]))

    def compute_objective(self, rows):
        """Return the objective at the rows of `coef_`, each followed by its intercept."""
        coef = rows[:, :-1]
        logits = self.X @ coef.T + rows[:, -1]
        if len(rows) == 1:
            logits = np.hstack([np.zeros_like(logits), logits])
        loss = -log_softmax(logits, axis=1)[np.arange(len(self.y)), self.y].sum()
        return loss + np.sum(self.l1_ratio * abs(coef) + (1 - self.l1_ratio) * coef**2 / 2) / self.C


def load_texts():
    """Yield (label, X, y) for tf-idf matrices, which are generated if there are no data sets."""
    if get_data_directory() is None:
        shape = (5000, 10_000, 2, 0.005)
        yield format_shape_label(*shape), *generate_dataset(*shape)
        return
    X, y = load_dataset("r8", "tf-idf")
    yield "r8, largest class", X, (y == np.bincount(y).argmax()).astype(int)
    yield "r8", X, y
    X, y = load_dataset("news20", "tf-idf")
    yield "news20, two halves", X, (y >= 10).astype(int)


def generate_cases():
    """Yield the cases. Dense features cycle through four kinds of bounds, and words are >= 0."""
    for shape in DENSE_SHAPES:
        X, y = generate_dataset(*shape)
        limit = 1 / np.sqrt(shape[1])
        lower = np.resize([0, -np.inf, -limit, -np.inf], shape[1])
        upper = np.resize([np.inf, 0, limit, np.inf], shape[1])
        for penalty in L1_RATIO_BY_PENALTY:
            C = np.inf if penalty == "none" else 1.0
            yield Case(format_shape_label(*shape), X, y, penalty, C, lower, upper)
    for label, X, y in load_texts():
        lower, upper = np.zeros(X.shape[1]), np.full(X.shape[1], np.inf)
        for penalty in ("ridge", "elastic net", "lasso"):
            yield Case(label, X, y, penalty, 10.0, lower, upper)


def generate_random_case(seed):
    """Return a small case with random shape, penalty and bounds. glmnet's bounds must include 0."""
    rng = np.random.default_rng(seed)
    shape = rng.integers(150, 600), rng.integers(3, 25), rng.choice([2, 2, 3, 4])
    X, y = generate_dataset(*shape, seed=seed)
    scales = 10 ** rng.uniform(-1, 1, shape[1])
    lower, upper = rng.choice([0, 0.1, 0.5, np.inf], (2, shape[1])) / scales
    upper[lower + upper == 0] = np.inf
    penalty = rng.choice(list(L1_RATIO_BY_PENALTY))
    C = np.inf if penalty == "none" else 10 ** rng.uniform(-1.5, 1)
    return Case(format_shape_label(*shape), X * scales, y, penalty, C, -lower, upper)


def run_peer(command, tolerances, case, minimum):
    """Return the peer's seconds, its relative excess over `minimum`, and its tolerance."""
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        if sparse.issparse(case.X):
            io.mmwrite(directory / "X.mtx", case.X)
        else:
            case.X.T.tofile(directory / "X")
        for name in ("y", "lower", "upper"):
            getattr(case, name).astype(float).tofile(directory / name)
        for tolerance in tolerances:
            arguments = [*command, directory, *map(str, (case.C, case.l1_ratio, tolerance))]
            try:
                subprocess.run(
                    arguments, check=True, capture_output=True, timeout=PEER_TIMEOUT_SECONDS
                )
            except subprocess.TimeoutExpired:
                return np.inf, np.inf, tolerance
            output = np.fromfile(directory / "out")
            rows = output[1:].reshape(-1, case.X.shape[1] + 1)
            excess = case.compute_objective(rows) / minimum - 1
            assert not excess < -MAX_EXCESS, f"The peer's objective is lower; got {excess=}."
            if excess <= MAX_EXCESS:
                break
    return output[0], excess, tolerance


def list_peers(case, glum_python, rscript):
    """Return the command of each available peer that supports `case`, by name."""
    commands = {}
    if rscript:
        commands["glmnet"] = [rscript, BENCH_DIRECTORY / "bounds_glmnet.R"]
    if glum_python and case.y.max() == 1 and case.X.shape[1] <= MAX_GLUM_FEATURES:
        commands["glum"] = [glum_python, BENCH_DIRECTORY / "bounds_glum.py"]
    return commands


def format_peer_result(seconds, excess, _tolerance):
    if excess <= MAX_EXCESS:
        return format_duration(seconds)
    return "not converged" if np.isfinite(seconds) else "timed out"


def print_table(glum_python, rscript):
    print_header("Fits with bounds", "data", "penalty", "softlogit", "glmnet", "glum", "ratio")
    speedups = []
    for case in generate_cases():
        minimum = case.compute_minimum()
        seconds = measure_seconds_after_idle(case.fit, 0.5)
        results = {
            name: run_peer(command, TOLERANCES[name], case, minimum)
            for name, command in list_peers(case, glum_python, rscript).items()
        }
        cells = [
            format_peer_result(*results[name]) if name in results else "" for name in TOLERANCES
        ]
        peer_timings = [timing for timing, excess, _ in results.values() if excess <= MAX_EXCESS]
        if peer_timings:
            speedups.append(min(peer_timings) / seconds)
        cells.append(f"{speedups[-1]:.1f}x" if peer_timings else "")
        print_row(case.label, case.penalty, format_duration(seconds), *cells)
    if speedups:
        print_speedup_summary(speedups)


def print_agreement_table(glum_python, rscript):
    """Print the range of each peer's excess over softlogit, at the peer's tightest tolerance."""
    excesses_by_peer = {}
    for case in map(generate_random_case, range(N_RANDOM_CASES)):
        minimum = case.compute_minimum()
        for name, command in list_peers(case, glum_python, rscript).items():
            _, excess, _ = run_peer(command, TOLERANCES[name][-1:], case, minimum)
            excesses_by_peer.setdefault(name, []).append(excess)
    print_header("Random problems with bounds", "peer", "problems", "minimum excess", "maximum")
    for name, excesses in excesses_by_peer.items():
        print_row(name, len(excesses), f"{min(excesses):.0e}", f"{max(excesses):.0e}")
