"""Time of default calls on small data, and of Firth's fit on larger data, compared with peers.

Each `make_*_calls` function returns softlogit's call, and a dictionary of the peers' calls by name.
"""

import warnings
from functools import partial

import numpy as np
from cases import compute_objective, generate_dataset
from peers import PEERS
from public_calls import PublicCalls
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

SHAPES = [(50, 4, 2), (200, 8, 3), (700, 12, 4)]
FIRTH_SHAPES = [(5000, 20), (100_000, 30)]
BUDGET_SECONDS = 0.3


def make_ridge_calls(N, D, K):
    """Return ridge fits, with each peer at the largest tolerance that reaches a gap of 1e-6."""
    X, y = generate_dataset(N, D, K, seed=8)
    model = sl.LogisticRegression()
    target_objective = (1 + 1e-6) * model.fit(X, y).result_.objective
    peer_calls = {}
    for name in ("cyanure", "newton-cholesky"):
        calls = (partial(PEERS[name], X, y, 1.0, 10.0**-digits, 1) for digits in range(1, 11))
        peer_calls[name] = next(
            call for call in calls if compute_objective(X, y, 1.0, *call()) <= target_objective
        )
    return partial(model.fit, X, y), peer_calls


def make_binary_lasso_calls(N, D, _n_classes):
    X, y = generate_dataset(N, D, 2, seed=8)
    peer_calls = {}
    for solver in ("liblinear", "newton-cd-gram"):
        peer_model = linear_model.LogisticRegression(l1_ratio=1, solver=solver, random_state=0)
        peer_calls[solver] = partial(peer_model.fit, X, y)
    return partial(sl.LogisticRegression(l1_ratio=1).fit, X, y), peer_calls


def make_binary_firth_calls(N, D, _n_classes=None):
    from firthmodels import FirthLogisticRegression

    X, y = generate_dataset(N, D, 2, seed=8)
    call = partial(sl.FirthLogisticRegression().fit, X, y)
    peer_calls = {
        f"firthmodels, {backend}": partial(FirthLogisticRegression(backend=backend).fit, X, y)
        for backend in ("numba", "numpy")
    }
    np.testing.assert_allclose(call().coef_[0], peer_calls["firthmodels, numba"]().coef_, atol=1e-3)
    return call, peer_calls


def make_public_calls(call_name, *shape):
    call, peer_name, peer_call = getattr(PublicCalls(*shape), call_name)()
    return call, {peer_name: peer_call}


CALL_FACTORIES = {
    "Ridge fit": make_ridge_calls,
    "Unpenalized fit and `infer`": partial(make_public_calls, "fit_and_infer"),
    "Two-class lasso": make_binary_lasso_calls,
    "Two-class Firth": make_binary_firth_calls,
    "Best subset": partial(make_public_calls, "GroupSparseLogisticRegression"),
    "Its cross-validation": partial(make_public_calls, "GroupSparseLogisticRegressionCV"),
    "`gradient_descent`, 30 steps": partial(make_public_calls, "gradient_descent"),
}


def measure_speedup(call, peer_calls, thread_counts):
    """Return the speedup of `call` over the fastest of `peer_calls`, and its table cell."""
    seconds = measure_seconds_after_idle(call, BUDGET_SECONDS)
    peer_seconds = min(
        measure_best_over_threads(peer_call, thread_counts, BUDGET_SECONDS)
        for peer_call in peer_calls.values()
    )
    speedup = peer_seconds / seconds
    return speedup, f"{format_duration(seconds)}, {speedup:.2f}x"


def print_tables(thread_counts):
    warnings.simplefilter("ignore")
    print_header("Small tables", "call", "against", *(f"{N} x {D}, K = {K}" for N, D, K in SHAPES))
    speedups = []
    for title, make_calls in CALL_FACTORIES.items():
        cells = []
        for shape in SHAPES:
            call, peer_calls = make_calls(*shape)
            speedup, cell = measure_speedup(call, peer_calls, thread_counts)
            speedups.append(speedup)
            cells.append(cell)
        peer_names = dict.fromkeys(name.split(",")[0] for name in peer_calls)
        print_row(title, " or ".join(peer_names), *cells)
    print_speedup_summary(speedups)
    print_header("Two-class Firth", "data", "softlogit, and times faster than firthmodels")
    for N, D in FIRTH_SHAPES:
        _, cell = measure_speedup(*make_binary_firth_calls(N, D), thread_counts)
        print_row(f"{N} x {D}", cell)
