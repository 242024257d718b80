"""Time of lasso paths, single lasso fits and ridge cross-validation, compared with peers.

A path peer (glmnet or adelie) runs in a subprocess and communicates through raw float64 files in a
directory. It reads `X` (column-major) or `X.mtx`, `y` and `Cs`. It writes `out`, which has its time
in seconds followed by coefficients of shape (n_points, n_classes, n_features + 1).
"""

import subprocess
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
from cases import FIT_CASES, format_shape_label, generate_dataset, get_data_directory, load_dataset
from scipy import io, sparse
from scipy.special import log_softmax
from sklearn import linear_model
from timing import (
    format_duration,
    measure_best_over_threads,
    measure_seconds_after_idle,
    print_header,
    print_row,
    print_speedup_summary,
)

import softlogit as sl

BENCH_DIRECTORY = Path(__file__).parent
GENERATED_SHAPES = [(100, 20, 3), (500, 1000, 4)]
PATH_COLUMNS = "softlogit", "fastest peer", "time", "points", "ratio", "our worst excess", "theirs"


def load_cases():
    """Yield (label, X, y) for each data set, or for generated data if there are none."""
    if get_data_directory() is None:
        yield "generated", *generate_dataset(500, 1000, 4)
        return
    for name in ("khan", "tox171", "dna", "isolet1560", "r8"):
        yield name, *load_dataset(name, "tf-idf" if name == "r8" else "standardized")


def compute_lasso_objective(X, y, C, is_grouped, coef_with_intercept):
    """Return the objective at coefficients of shape (n_classes, n_features + 1)."""
    coef = coef_with_intercept[:, :-1]
    logits = X @ coef.T + coef_with_intercept[:, -1]
    loss = -log_softmax(logits, axis=1)[np.arange(len(y)), y].sum()
    return loss + (np.linalg.norm(coef, axis=0) if is_grouped else abs(coef)).sum() / C


def run_peer(command, arguments, X, y, path):
    """Return the peer's seconds and coefficients for the values of C in `path`."""
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        if sparse.issparse(X):
            io.mmwrite(directory / "X.mtx", X)
        else:
            X.T.tofile(directory / "X")
        y.astype(float).tofile(directory / "y")
        path.Cs.tofile(directory / "Cs")
        subprocess.run([*command, directory, *map(str, arguments)], check=True, capture_output=True)
        output = np.fromfile(directory / "out")
    return output[0], output[1:].reshape(-1, *path.rows.shape[1:])


def list_path_peers(is_grouped, adelie_python, rscript):
    """Return (name, command, arguments) for each available peer."""
    peers = []
    if rscript:
        peers.append(("glmnet", [rscript, BENCH_DIRECTORY / "path_glmnet.R"], [is_grouped, 1e-7]))
    if is_grouped and adelie_python:
        command = [adelie_python, BENCH_DIRECTORY / "path_adelie.py"]
        peers += [("adelie", command, [n_threads]) for n_threads in (1, 2)]
    return peers


def print_path_tables(adelie_python, rscript):
    for is_grouped in (True, False):
        peers = list_path_peers(is_grouped, adelie_python, rscript)
        if not peers:
            print("\nThe section 'paths' requires --rscript or --adelie-python.")
            continue
        print_header("Group lasso path" if is_grouped else "Lasso path", "data", *PATH_COLUMNS)
        if get_data_directory() is not None:
            print_speedup_summary([compare_path(*case, is_grouped, peers) for case in load_cases()])
            print_header("On generated data", "data", *PATH_COLUMNS)
        for shape in GENERATED_SHAPES:
            compare_path(format_shape_label(*shape), *generate_dataset(*shape), is_grouped, peers)


def compare_path(label, X, y, is_grouped, peers):
    """Print the row for the fastest of `peers`, and return softlogit's speedup over it.

    A peer may stop early, so each comparison uses only the points that the peer returns.
    """
    path = sl.regularization_path(X, y, grouped=is_grouped)
    comparisons = []
    for name, command, arguments in peers:
        peer_seconds, peer_coefs = run_peer(command, arguments, X, y, path)
        Cs = path.Cs[: len(peer_coefs)]
        seconds = measure_seconds_after_idle(
            partial(sl.regularization_path, X, y, Cs, grouped=is_grouped), 2
        )
        objective_ratios = [
            compute_lasso_objective(X, y, C, is_grouped, coef)
            / compute_lasso_objective(X, y, C, is_grouped, peer_coef)
            for C, coef, peer_coef in zip(Cs, path.rows, peer_coefs, strict=False)
        ]
        relative_excess = np.array(objective_ratios) - 1
        if relative_excess.max() > 1e-6:
            raise RuntimeError(
                f"softlogit's objective on {label!r} must be within 1e-6 of {name}'s; "
                f"got a relative excess of {relative_excess.max():.1e}."
            )
        speedup = peer_seconds / seconds
        cells = format_duration(seconds), name, format_duration(peer_seconds), len(Cs)
        excess_cells = f"{relative_excess.max():.0e}", f"{-relative_excess.min():.0e}"
        comparisons.append((speedup, *cells, f"{speedup:.1f}x", *excess_cells))
    min_speedup, *cells = min(comparisons)
    print_row(label, *cells)
    return min_speedup


def measure_scikit_learn_lasso(solver, X, y, C, target_objective, thread_counts):
    """Return (seconds, `solver`) for the largest tolerance that reaches `target_objective`."""
    for tol in np.logspace(-2, -10, 17):
        model = linear_model.LogisticRegression(alpha=1 / C, l1_ratio=1, solver=solver, tol=tol)
        model.fit(X, y)
        objective = compute_lasso_objective(X, y, C, False, np.c_[model.coef_, model.intercept_])
        if objective <= target_objective:
            return measure_best_over_threads(partial(model.fit, X, y), thread_counts), solver
    return np.inf, solver


def print_single_fit_table(thread_counts):
    warnings.simplefilter("ignore")
    columns = "softlogit", "fastest solver", "time", "ratio"
    print_header("One lasso fit, at a tenth of the largest penalty", "data", *columns)
    speedups = []
    for label, X, y in load_cases():
        C = 10 * sl.regularization_path(X, y, 1).Cs[0]
        model = sl.LogisticRegression(C, l1_ratio=1)
        seconds = measure_seconds_after_idle(partial(model.fit, X, y))
        target_objective = (1 + 1e-6) * model.result_.objective
        solvers = ["newton-cd"]
        # newton-cd-gram stores the full Hessian, so it is practical only for few coefficients.
        if model.coef_.size < len(y):
            solvers.append("newton-cd-gram")
        peer_seconds, fastest_solver = min(
            measure_scikit_learn_lasso(solver, X, y, C, target_objective, thread_counts)
            for solver in solvers
        )
        speedups.append(peer_seconds / seconds)
        peer_cells = fastest_solver, format_duration(peer_seconds), f"{speedups[-1]:.1f}x"
        print_row(label, format_duration(seconds), *peer_cells)
    print_speedup_summary(speedups)


def print_cv_table(thread_counts):
    warnings.simplefilter("ignore")
    print_header(
        "Ridge cross-validation, 10 Cs and 5 folds", "data", "softlogit", "scikit-learn", "ratio"
    )
    if get_data_directory() is None:
        cases = [("generated", *generate_dataset(5000, 50, 5))]
    else:
        names = "letter", "banking77_minilm", "r8"
        cases = [(name, *load_dataset(name, FIT_CASES[name][0])) for name in names]
    for label, X, y in cases:
        seconds = measure_seconds_after_idle(partial(sl.LogisticRegressionCV().fit, X, y))
        fit_peer = partial(linear_model.LogisticRegressionCV().fit, X, y)
        peer_seconds = measure_best_over_threads(fit_peer, thread_counts)
        durations = map(format_duration, (seconds, peer_seconds))
        print_row(label, *durations, f"{peer_seconds / seconds:.1f}x")
