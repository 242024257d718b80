"""Tests of the budget that limits the cost of primal-dual Newton relative to L-BFGS."""

import math

import numpy as np
import pytest
import reference
from scipy import sparse

import softlogit as sl
from softlogit.fitting.smooth import fallback, primal_dual_linear_solver
from softlogit.fitting.smooth.policy import override_policy
from softlogit.kernels.runtime.tracing import capture_trace
from softlogit.preconditioners.hessian import HessianPreconditioner


def make_word_counts(row_count, class_count, column_count=6000, row_length=60):
    rng = np.random.default_rng(0)
    frequencies = 1 / np.arange(1, column_count + 1)
    rows = np.repeat(np.arange(row_count), row_length)
    columns = rng.choice(column_count, len(rows), p=frequencies / frequencies.sum())
    X = sparse.csr_array((np.ones(len(rows)), (rows, columns)), (row_count, column_count))
    return X, rng.integers(class_count, size=row_count)


def make_pixels(row_count=2500, column_count=200, class_count=9):
    rng = np.random.default_rng(0)
    y = rng.integers(class_count, size=row_count)
    means = rng.standard_normal((2, class_count, column_count)) / np.sqrt(column_count)
    cluster_means, class_means = means
    X = 6 * cluster_means[y // 3] + 2 * class_means[y]
    X += rng.standard_normal((row_count, column_count))
    return (80 * (X - np.linspace(-1, 3, column_count))).clip(0, 255).round(), y


def fit_with_trace(X, y, **parameters):
    with capture_trace() as trace:
        model = sl.LogisticRegression(n_threads=1, **parameters).fit(X, y)
    assert model.result_.status == "converged"
    return model, trace


def count_passes_without_fallback(X, y, **parameters):
    with override_policy(forced_fallback_step=math.inf):
        return fit_with_trace(X, y, **parameters)[0].result_.n_passes


@pytest.mark.parametrize("is_matrix", [False, True], ids=["label smoothing", "soft labels"])
@pytest.mark.parametrize("layout", ["sparse", "dense"])
def test_soft_targets_cost_no_more_passes_than_lbfgs(layout, is_matrix):
    X, y = make_word_counts(2000, 2) if layout == "sparse" else make_pixels()
    parameters = {"C": 1e4 if layout == "sparse" else 10}
    if is_matrix:
        y = 0.95 * reference.to_target_matrix(y) + 0.05 / (y.max() + 1)
    else:
        parameters["label_smoothing"] = 0.05

    model, trace = fit_with_trace(X, y, **parameters)

    assert trace.list_names("solver") == ["L-BFGS"]
    assert model.result_.n_passes == count_passes_without_fallback(X, y, **parameters)


def test_overrun_returns_to_lbfgs():
    """Conflicting labels give more large Hessian terms than the preconditioner's rank."""
    X, y = make_word_counts(3000, 2, row_length=30)
    X = sparse.vstack([X, X]).tocsr()
    y = np.r_[y, np.random.default_rng(1).permutation(y)]

    model, trace = fit_with_trace(X, y, C=1e4)

    assert trace.list_names("solver") == ["L-BFGS", "primal-dual", "L-BFGS"]
    assert (
        trace.work_counts["primal-dual Hessian products"]
        <= 5 * primal_dual_linear_solver.MAX_PRODUCTS_PER_SOLVE
    )
    assert reference.compute_duality_gap(X, reference.to_target_matrix(y), 1e4, model) < 1e-5


def test_nearly_separated_pixels_converge_in_primal_dual_phase():
    model, trace = fit_with_trace(*make_pixels(), C=10)

    assert trace.list_names("solver") == ["L-BFGS", "primal-dual"]
    assert model.result_.n_passes < 500


def test_small_max_iter_ends_the_deferral():
    X, y = make_pixels()

    _, trace = fit_with_trace(X, y, C=10, label_smoothing=0.002, max_iter=150)

    assert trace.list_names("solver") == ["L-BFGS", "primal-dual"]


def test_repeated_overruns_double_the_budget_and_converge(monkeypatch):
    """The cost estimate is far too low and L-BFGS ends after 3 steps, so the solvers alternate."""
    candidate = primal_dual_linear_solver.PrimalDualCandidate(
        "exact Hessian", HessianPreconditioner, build_cycles=10, product_cycles=1, total_cycles=1
    )
    monkeypatch.setattr(fallback, "list_primal_dual_candidates", lambda *_: [candidate])
    monkeypatch.setattr(primal_dual_linear_solver, "EXPECTED_STEP_COUNT", 1)
    X, y = make_pixels(300, 12, 4)

    with override_policy(forced_fallback_step=3):
        model, trace = fit_with_trace(X, y, solver="quasi-newton")

    assert 2 <= trace.list_names("solver").count("primal-dual") <= 8
    assert reference.Objective(X, y).compute_gap(model) <= 1e-6
