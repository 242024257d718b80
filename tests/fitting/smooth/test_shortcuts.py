"""The special paths for tall X, wide X and X with empty columns reach the optimum."""

from types import SimpleNamespace

import numpy as np
import pytest
import reference
from cases import compute_objective, generate_dataset
from numpy.testing import assert_allclose, assert_array_equal
from reference import Objective
from scipy import linalg, sparse
from sklearn.exceptions import ConvergenceWarning

import softlogit as sl
from softlogit import cost_model
from softlogit.fitting.smooth import certificate, ridge_fitter
from softlogit.fitting.smooth.policy import override_policy
from softlogit.fitting.smooth.preconditioner_schedule import PreconditionerSchedule
from softlogit.kernels.linalg.batched_cholesky import factorize_batch
from softlogit.kernels.runtime.tracing import capture_trace


@pytest.fixture(autouse=True)
def large_problem_policy():
    """Treat every problem as large, so that it starts in float32 and is not polished."""
    with override_policy(use_small_problem_path=False):
        yield


def count_row_bases(trace):
    return trace.phases.count(("shortcut", "row basis"))


def make_tall_problem(seed):
    """Return X, y and C, with a rare column, rare class or period that a stride of 13 misses."""
    rng = np.random.default_rng(seed)
    N = rng.choice([9000, 32_000])
    D = rng.integers(2, 6)
    K = rng.integers(2, 5)
    X, y = reference.make_dataset(N, D, K, seed, signal=rng.choice([0.3, 3]))
    unsampled_rows = np.flatnonzero(np.arange(N) % 13)
    if seed % 5 == 1:
        X[:, 0] = 0
        X[rng.choice(unsampled_rows, 60), 0] = 1
    elif seed % 5 == 2:
        y[rng.choice(unsampled_rows, 12)] = K
    elif seed % 5 == 3:
        X[::13, 0] = X[::13, 1]
    elif seed % 5 == 4:
        X[::13] *= rng.choice([1e-3, 30])
    return X * 10.0 ** rng.uniform(-2, 2, D), y, rng.choice([1e-3, 1, np.inf])


@pytest.mark.parametrize("seed", range(40))
def test_subsample_certificate_bounds_the_gap(seed):
    X, y, C = make_tall_problem(seed)
    X_input = [X, np.asfortranarray(X), sparse.csr_array(X)][seed % 3]

    model = sl.LogisticRegression(C, tol=[1e-2, 1e-4, 1e-6, 1e-6][seed % 4]).fit(X_input, y)

    assert Objective(X, y, C).compute_gap(model) <= model.result_.gap + 1e-12 <= model.tol + 1e-12


def test_tall_path_builds_its_preconditioners_on_the_subsample(monkeypatch):
    X, y = generate_dataset(100_000, 60, 3)
    Cs = np.logspace(-2, 1, 3)
    row_counts, original_build = [], PreconditionerSchedule._build

    def record_row_count(schedule, *arguments):
        row_counts.append(schedule.problem.design.n_rows)
        original_build(schedule, *arguments)

    monkeypatch.setattr(PreconditionerSchedule, "_build", record_row_count)

    path = sl.regularization_path(X, y, Cs, l1_ratio=0)

    assert 0 < max(row_counts) < len(y) / 10
    for C in Cs:
        models = path.to_estimator(C), sl.LogisticRegression(C, tol=1e-10).fit(X, y)
        actual, expected = (compute_objective(X, y, C, m.coef_, m.intercept_) for m in models)
        assert_allclose(actual, expected, rtol=1e-6)


@pytest.mark.parametrize("C", [1, np.inf])
def test_tall_data_is_certified_on_a_subsample(C, monkeypatch):
    X, y = reference.make_dataset(100_000, 5, 3)
    row_counts = set()
    compute_gap_bound = certificate.compute_gap_bound

    def record_row_count(problem, *arguments):
        row_counts.add(problem.design.n_rows)
        return compute_gap_bound(problem, *arguments)

    monkeypatch.setattr(certificate, "compute_gap_bound", record_row_count)

    model = sl.LogisticRegression(C).fit(X, y)

    assert Objective(X, y, C).compute_gap(model) < 1e-6
    assert 0 < max(row_counts) < 10_000


def make_wide_problem(seed):
    rng = np.random.default_rng(seed)
    N = rng.integers(8, 30)
    D = rng.integers(120, 170)
    K = rng.integers(2, 4)
    X, y = reference.make_dataset(N, D, K, seed, signal=3)
    if rng.random() < 1 / 3:
        # Duplicate rows lower the rank and prevent separation.
        X[N // 2 :] = X[: N - N // 2]
    X = (X + rng.choice([0, 100])) * 10.0 ** (rng.choice([0, 1, 3]) * rng.uniform(-1, 1, D))
    return X, y, {
        "C": 10.0 ** rng.uniform(-3, 2),
        "weights": rng.integers(0, 3, N) + (np.arange(N) < K) if rng.random() < 0.5 else None,
        "offset": rng.standard_normal((N, K)) if rng.random() < 0.2 else 0.0,
        "penalty_factors": rng.uniform(0.1, 9, D) if rng.random() < 0.3 else 1.0,
        "intercept": rng.random() < 0.85,
    }  # fmt: skip


@pytest.mark.parametrize("seed", range(30))
def test_fit_on_row_basis_converges_to_the_optimum(seed):
    X, y, options = make_wide_problem(seed)
    model = sl.LogisticRegression(
        options["C"], penalty_factor=options["penalty_factors"], fit_intercept=options["intercept"]
    )
    offset = options["offset"] if np.ndim(options["offset"]) else None

    with capture_trace() as trace:
        model.fit(X, y, options["weights"], offset)

    objective = Objective(X, y, **options)
    assert count_row_bases(trace) == 1
    assert objective.compute_gap(model) < 1e-6
    assert model.result_.objective == pytest.approx(objective.compute_value(model))
    assert model.result_.history.objective[-1] == model.result_.objective


def test_row_basis_fit_converges_with_one_dominant_column():
    X, y = reference.make_dataset(20, 150, 3, signal=3)
    X[:, 0] *= 1e9
    assert Objective(X, y).compute_gap(sl.LogisticRegression().fit(X, y)) < 1e-6


def test_constant_wide_data_predicts_class_frequencies():
    model = sl.LogisticRegression().fit(np.full((4, 200), 7.0), [0, 0, 0, 1])
    assert_allclose(model.predict_proba(np.zeros((1, 200))), [[0.75, 0.25]])


def test_expensive_row_basis_is_built_only_for_a_slow_fit(monkeypatch):
    monkeypatch.setattr(
        cost_model.CostModel, "estimate_row_basis_cycles", lambda self: 12 * self.iteration_cycles
    )
    monkeypatch.setattr(ridge_fitter, "MAX_BASIS_COST_ITERATIONS", 0)
    X, y = reference.make_dataset(40, 140, 3)
    X += 3 * X[:, :4] @ X[:4]

    for C, expected_basis_count in [(1e-7, 0), (10, 1)]:
        with capture_trace() as trace:
            model = sl.LogisticRegression(C, warm_start=True).fit(X, y)
        assert count_row_bases(trace) == expected_basis_count
        assert Objective(X, y, C).compute_gap(model) < 1e-6
    assert model.fit(X, y).n_iter_ < 3
    with pytest.warns(ConvergenceWarning, match="max_iter=8"):
        assert sl.LogisticRegression(10, max_iter=8).fit(X, y).n_iter_ == 8


def test_wide_ridge_path_converges_to_every_optimum():
    X, y = reference.make_dataset(25, 140, 3, signal=3)

    path = sl.regularization_path(X + 50, y, 6, l1_ratio=0)

    for C, coef, intercept in zip(path.Cs, path.coefs, path.intercepts, strict=True):
        model = SimpleNamespace(coef_=coef, intercept_=intercept)
        assert Objective(X + 50, y, C).compute_gap(model) < 1e-6


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("l1_ratio", [0, 0.5])
def test_empty_columns_do_not_change_the_fit(n_classes, l1_ratio):
    X, y = reference.make_dataset(300, 8, n_classes)
    nonempty_columns = np.arange(8) * 700 + 5
    X_padded = sparse.lil_array((300, 6000))
    X_padded[:, nonempty_columns] = X
    factors = np.ones(6000)
    factors[[2, nonempty_columns[3]]] = 0

    padded_result, compact_result = (
        sl.LogisticRegression(l1_ratio=l1_ratio, penalty_factor=penalty_factor, tol=1e-12)
        .fit(matrix, y)
        .result_
        for matrix, penalty_factor in [(X_padded, factors), (X, factors[nonempty_columns])]
    )

    assert_allclose(padded_result.coef[:, nonempty_columns], compact_result.coef, atol=1e-5)
    assert not np.delete(padded_result.coef, nonempty_columns, axis=1).any()
    assert_array_equal(padded_result.ridge, factors * compact_result.ridge[0])
    assert_array_equal(padded_result.lasso, factors / 2 if l1_ratio else None)
    assert padded_result.existence.aliased.tolist() == [2]


@pytest.mark.parametrize("n_threads", [1, 2, 7])
@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 1e-5), ("f8", 1e-13)])
@pytest.mark.parametrize(("size", "rank"), [(385, 900), (513, 900), (700, 450)])
def test_blocked_cholesky_reproduces_large_matrix(size, rank, dtype, tolerance, n_threads):
    B = np.random.default_rng(size).standard_normal((size, rank))
    matrices = (B @ B.T / rank).astype(dtype)[None]

    factorize_batch(matrices, 0.0, n_threads)

    L = np.tril(matrices[0].T).astype(float)
    assert_allclose(L @ L.T, B @ B.T / rank, atol=tolerance if rank > size else 100 * tolerance)
    if rank > size:
        assert_allclose(L, linalg.cholesky(B @ B.T / rank, lower=True), atol=tolerance)


@pytest.mark.parametrize("seed", range(8))
def test_shared_factors_save_passes_and_converge_to_the_optimum(seed):
    X, y = generate_dataset(1500, 700, 4 + seed % 2, seed=seed)
    X[:, :40] = [0, 7][seed % 2]
    X = (X + [0, 50][seed // 4]).astype(["f8", "f4"][seed // 2 % 2])

    with override_policy(use_class_blocks=False, use_full_hessian=False):
        model = sl.LogisticRegression().fit(X, y)
        with override_policy(use_shared_factors=False):
            diagonal_model = sl.LogisticRegression().fit(X, y)

    targets = reference.to_target_matrix(y)
    assert reference.compute_duality_gap(X.astype(float), targets, 1, model) < 1e-6
    assert model.result_.n_passes < diagonal_model.result_.n_passes / 2
