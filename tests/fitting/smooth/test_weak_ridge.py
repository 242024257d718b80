"""Primal-dual Newton, its preconditioners and the damped Hessian, against NumPy references."""

from types import SimpleNamespace

import dask.array as da
import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose
from reference import Objective
from scipy import sparse, special

import softlogit as sl
from softlogit import limits
from softlogit.designs.sparse import create_design
from softlogit.designs.targets import Targets
from softlogit.fitting.smooth.policy import override_policy
from softlogit.fitting.smooth.primal_dual_linear_solver import PrimalDualLinearSolver
from softlogit.kernels.runtime.tracing import capture_trace
from softlogit.objective.dual import compute_dual_point
from softlogit.objective.penalties import RidgePenalty
from softlogit.objective.problem import Problem
from softlogit.preconditioners.class_cluster_blocks import (
    ClusterBlockPreconditioner,
    cluster_classes,
)
from softlogit.solvers.conjugate_gradients import iterate_conjugate_gradients

PRECONDITIONER_SWITCHES = {
    "exact Hessian": "use_exact_hessian",
    "cluster blocks": "use_cluster_blocks",
    "low rank": "use_sparse_low_rank",
}


def make_nearly_separated(n_rows, n_features, n_classes, seed=0):
    """Return y and an X like raw pixels: large, nonnegative, and sparse in some columns."""
    X, y = reference.make_dataset(n_rows, n_features, n_classes, seed, signal=30)
    return np.maximum(50 * (X - np.linspace(-2, 2, n_features)), 0), y


@pytest.fixture
def fallback_trace():
    """A trace of the test's fits, in which L-BFGS requests the fallback after 3 steps."""
    with (
        override_policy(use_small_problem_path=False, forced_fallback_step=3),
        capture_trace() as trace,
    ):
        yield trace


def list_fallbacks(trace):
    return [name for _, name in trace.phases if name in ("primal-dual", "damped Hessian")]


@pytest.mark.parametrize("preconditioner", PRECONDITIONER_SWITCHES)
@pytest.mark.parametrize("seed", range(10))
def test_every_preconditioner_converges_to_the_optimum(preconditioner, seed, fallback_trace):
    switches = {switch: name == preconditioner for name, switch in PRECONDITIONER_SWITCHES.items()}
    rng = np.random.default_rng(seed)
    N, D, K = 300, 12, [2, 4][seed % 2]
    X, y = make_nearly_separated(N, D, K, seed)
    if preconditioner == "low rank":
        X = sparse.csr_array(X * (rng.random(X.shape) < 0.3))
    if seed % 5 == 2:
        y = 0.999 * reference.to_target_matrix(y) + 0.001 * rng.dirichlet(np.ones(K), N)
    weights = rng.exponential(size=N) if seed % 3 == 0 else None
    offset = rng.standard_normal((N, K)) if seed % 5 == 1 else None
    factors = rng.exponential(size=D) * (np.arange(D) > 0) if seed % 5 == 3 else 1.0
    C = 10 ** rng.uniform(-1, 2)
    intercept = seed % 5 != 4
    model = sl.LogisticRegression(C, penalty_factor=factors, fit_intercept=intercept)

    with override_policy(**switches):
        result = model.fit(X, y, weights, offset).result_

    objective = Objective(X, y, C, weights, 0.0 if offset is None else offset, factors, intercept)
    assert list_fallbacks(fallback_trace) == ["primal-dual"]
    assert fallback_trace.list_names("preconditioner")[-1] == preconditioner
    assert result.status == "converged"
    assert objective.compute_gap(model) <= result.gap + 1e-11
    assert result.n_iter <= 40


@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize(("n_rows", "n_threads"), [(60, 1), (900, 3), (900, 7), (900, 64)])
def test_dual_update_matches_newton_step_on_optimality_conditions(n_classes, n_rows, n_threads):
    rng = np.random.default_rng(0)
    n_outputs = n_classes if n_classes > 2 else 1
    X, y = reference.make_dataset(n_rows, 3, n_classes)
    weights = rng.random(n_rows)
    offset = rng.standard_normal((n_rows, n_outputs))
    targets = Targets(n_classes, y, weights=weights, offset=offset, smoothing=0.1)
    problem = Problem(
        create_design(X, n_threads), targets, n_outputs, RidgePenalty(np.r_[1.0, 1, 1, 0]), True
    )
    previous_W = rng.standard_normal((4, n_outputs))
    current_W = previous_W + 0.05 * rng.standard_normal((4, n_outputs))

    dual_point = compute_dual_point(problem, current_W, compute_dual_point(problem, previous_W))

    A = np.c_[X, np.ones(n_rows)]
    T = 0.9 * reference.to_target_matrix(y) + 0.1 / n_classes
    previous_Z, Z = (
        np.c_[np.zeros((n_rows, n_classes - n_outputs)), A @ W + offset]
        for W in (previous_W, current_W)
    )

    def compute_logit_errors(Q):
        return Z - np.log(Q) - (Q * (Z - np.log(Q))).sum(axis=1, keepdims=True)

    P = special.softmax(previous_Z, axis=1)
    Q = P * (1 + compute_logit_errors(P))
    assert_allclose(
        dual_point.problem.compute_row_outputs("probability", 0 * previous_W), Q, rtol=1e-12
    )
    gradient = (A.T * weights) @ (Q * (1 + compute_logit_errors(Q)) - T)
    assert_allclose(dual_point.gradient, gradient[:, -n_outputs:], rtol=1e-10)
    divergence = weights @ special.rel_entr(Q, special.softmax(Z, axis=1)).sum(axis=1)
    assert dual_point.divergence == pytest.approx(divergence, rel=0.05)


def test_conjugate_gradients_need_one_step_per_distinct_eigenvalue():
    rng = np.random.default_rng(0)
    B = rng.standard_normal((30, 3))
    diagonal = 1 + rng.random((30, 1))
    b = rng.random((30, 1))
    A = np.diagflat(diagonal) + B @ B.T
    V = np.zeros((30, 1))

    steps = iterate_conjugate_gradients(lambda v: A @ v, lambda r: r / diagonal, V, b.copy(), 1)
    squared_norms = [next(steps) for _ in range(5)]

    assert squared_norms[0] == pytest.approx((b * b / diagonal).sum())
    assert_allclose(V, np.linalg.solve(A, b), rtol=1e-9)


def test_classes_with_high_affinity_are_clustered():
    cluster_labels = np.array([0, 1, 0, 2, 1, 2])
    memberships = cluster_classes(
        1e-3 + (cluster_labels[:, None] == cluster_labels) * (1.0 + cluster_labels)
    )
    assert memberships.shape == (6, 9)
    assert {tuple(np.flatnonzero(column)) for column in memberships.T[6:]} == {
        (0, 2),
        (1, 4),
        (3, 5),
    }


def test_estimated_variances_match_inverse_hessian():
    X, y = make_nearly_separated(4000, 10, 2)
    A = np.c_[X, np.ones(4000)]
    logits = A @ np.random.default_rng(0).standard_normal((11, 1)) / 50
    targets = Targets(2, y, offset=logits)
    p = special.expit(logits)
    problem = Problem(create_design(X, 1), targets, 1, RidgePenalty(np.r_[np.ones(10), 0]), True)
    H = A.T @ (p * (1 - p) * A) + np.diag(problem.ridge)
    expected_variances = (A @ np.linalg.inv(H) * A).sum(axis=1)

    preconditioner = ClusterBlockPreconditioner(problem, np.zeros(problem.shape))

    ratios = preconditioner.variances[:, 0] / expected_variances
    assert 0.6 < np.median(ratios) < 1.7


def test_later_fits_of_path_start_with_primal_dual(fallback_trace):
    X, y = make_nearly_separated(400, 12, 4)
    Cs = [1, 10, 100]

    path = sl.regularization_path(X, y, Cs=Cs, l1_ratio=0, solver="quasi-newton")

    assert fallback_trace.list_names("solver") == ["L-BFGS", "primal-dual"]
    assert list_fallbacks(fallback_trace) == ["primal-dual"] * 3
    for C, coef, intercept in zip(Cs, path.coefs, path.intercepts, strict=True):
        model = SimpleNamespace(coef_=coef, intercept_=intercept)
        assert reference.compute_duality_gap(X, reference.to_target_matrix(y), C, model) < 1e-6


def test_fit_stopped_at_max_iter_returns_its_best_point(fallback_trace):
    X, y = make_nearly_separated(300, 12, 4)

    with pytest.warns(match="max_iter"):
        model = sl.LogisticRegression(100, max_iter=9).fit(X, y)

    values = model.result_.history.objective
    assert list_fallbacks(fallback_trace) == ["primal-dual"]
    assert (np.diff(values) <= 1e-5 * values[1:]).all()
    assert values[-1] == pytest.approx(Objective(X, y, 100).compute_value(model))


@pytest.mark.parametrize(
    ("cause", "expected_fallbacks"),
    [
        ("stall", ["primal-dual", "damped Hessian"]),
        ("memory limit", ["damped Hessian"]),
        ("Dask input", ["damped Hessian"]),
    ],
)
def test_damped_hessian_replaces_primal_dual(
    cause, expected_fallbacks, fallback_trace, monkeypatch
):
    X, y = make_nearly_separated(200, 6, 3)
    X_input = da.from_array(X, (100, 6)) if cause == "Dask input" else X
    if cause == "stall":
        monkeypatch.setattr(
            PrimalDualLinearSolver, "compute_newton_step", lambda _, __, gradient: gradient * np.nan
        )
    if cause == "memory limit":
        monkeypatch.setattr(limits, "get_max_dual_entries", lambda: 0)

    model = sl.LogisticRegression().fit(X_input, y)

    assert list_fallbacks(fallback_trace) == expected_fallbacks
    assert model.result_.status == "converged"
    assert Objective(X, y).compute_gap(model) <= 1e-6
