"""Tests of each label's objective, gap and status against Newton's method in NumPy."""

import signal
import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import expit
from sklearn.exceptions import ConvergenceWarning
from threadpoolctl import threadpool_limits

import softlogit as sl
from softlogit import limits
from softlogit.fitting.multilabel import plan
from softlogit.objective.label_objective import LabelObjective


@pytest.fixture(autouse=True)
def force_shared_passes(monkeypatch):
    monkeypatch.setattr(plan, "MIN_BREAK_EVEN_STEPS", {"dense": 0, "sparse": 0})
    monkeypatch.setattr(plan, "MAX_FACTOR_COST_STEPS", 100)


def make_labels(rng, n_rows, n_features, n_labels, density=1.0):
    """Return correlated features, and labels whose frequencies range from rare to common."""
    X = rng.normal(size=(n_rows, n_features)) + 0.5 * rng.normal(size=(n_rows, 1))
    X *= rng.random(X.shape) < density
    logits = 2 * X @ rng.normal(size=(n_features, n_labels)) / np.sqrt(n_features * density)
    Y = logits + rng.logistic(size=logits.shape) > rng.uniform(-3, 5, n_labels)
    Y[:2] = [[True], [False]]
    return X, Y


def compute_objective(X, y, weights, ridge, coef):
    logits = X @ coef
    return weights @ np.logaddexp(0, np.where(y, -logits, logits)) + ridge @ coef**2 / 2


def minimize_objective(X, y, weights, ridge):
    coef = np.zeros(X.shape[1])
    value = compute_objective(X, y, weights, ridge, coef)
    for _ in range(200):
        p = expit(X @ coef)
        gradient = X.T @ (weights * (p - y)) + ridge * coef
        step = np.linalg.solve((X.T * (weights * p * (1 - p))) @ X + np.diag(ridge), gradient)
        if gradient @ step <= 1e-14 * value:
            return value
        while compute_objective(X, y, weights, ridge, coef - step) > value * (1 + 1e-14):
            step /= 2
        coef -= step
        value = compute_objective(X, y, weights, ridge, coef)
    raise AssertionError("The reference did not converge.")


@threadpool_limits.wrap(1, "blas")
def assert_gaps_are_bounds(model, X, Y, sample_weight=None):
    """Check each label's reported objective, and that its true gap is at most the reported one."""
    result = model.result_
    n_terms = X.shape[1] + model.fit_intercept
    terms = np.c_[X, np.ones(len(X))][:, :n_terms]
    for label, y in enumerate(Y.T):
        weights = np.ones(len(X)) if sample_weight is None else sample_weight
        if model.class_weight == "balanced":
            weights = weights * weights.sum() / 2 / np.where(y, weights @ y, weights @ ~y)
        elif model.class_weight is not None:
            pair = model.class_weight[label]
            weights = weights * np.where(y, pair[1], pair[0])
        variances = np.cov(X.T, aweights=weights, bias=True).diagonal()
        ridge = np.append(variances if model.standardize else np.ones(X.shape[1]), 0) / model.C
        coef = np.append(model.coef_[label], model.intercept_[label])[:n_terms]
        value = compute_objective(terms, y, weights, ridge[:n_terms], coef)
        minimum = minimize_objective(terms, y, weights, ridge[:n_terms])
        constant = np.full((len(X), 1), float(model.fit_intercept))
        null_value = minimize_objective(constant, y, weights, 1 - constant[0])

        assert result.objective[label] == pytest.approx(value, rel=1e-10)
        max_difference = result.gap[label] * min(minimum, null_value - minimum)
        assert value - minimum <= max_difference + 1e-12 * minimum


@pytest.mark.parametrize("seed", range(36))
def test_every_label_is_within_its_proved_gap(seed):
    rng = np.random.default_rng(seed)
    n_rows, n_features = rng.choice([37, 150, 411]), rng.choice([3, 12, 45])
    n_labels, is_sparse = rng.choice([2, 3, 9, 17, 35]), seed % 2
    X, Y = make_labels(rng, n_rows, n_features, n_labels, 0.25 if is_sparse else 1.0)
    X *= 10.0 ** rng.integers(-1, 2, n_features)
    if not is_sparse:
        X = (X + rng.choice([0, 30])).astype(rng.choice(["f4", "f8"]), order=rng.choice(["C", "F"]))
    sample_weight = [None, rng.exponential(7, n_rows) * (np.arange(n_rows) % 5 < 4)][seed // 2 % 2]
    listed_weights = [{0: rng.uniform(0.5, 2), 1: rng.uniform(1, 9)} for _ in range(n_labels)]
    model = sl.MultilabelLogisticRegression(
        10.0 ** rng.integers(-3, 3),
        class_weight=[None, "balanced", listed_weights][seed % 3],
        standardize=seed % 5 == 0,
        fit_intercept=seed % 7 > 0,
        tol=rng.choice([1e-3, 1e-6, 1e-11]),
        n_threads=rng.choice([1, 3]),
    )

    model.fit(sparse.csr_array(X) if is_sparse else X, Y, sample_weight)

    assert set(model.result_.status) == {"converged"}
    assert model.result_.gap.max() <= model.tol
    assert_gaps_are_bounds(model, X.astype(float), Y, sample_weight)


@pytest.mark.parametrize(
    ("n_threads", "max_block_entries"), [(1, 64 * 700), (2, 2**22), (5, 64 * 700)]
)
def test_blocks_of_labels_and_panels_of_rows(n_threads, max_block_entries, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BLOCK_ENTRIES", max_block_entries)
    X, Y = make_labels(np.random.default_rng(0), 2000, 30, 53, 0.2)
    model = sl.MultilabelLogisticRegression(n_threads=n_threads)

    model.fit(sparse.csr_array(X), sparse.csr_array(Y))

    assert set(model.result_.solver) == {"shared"}
    assert model.result_.n_passes.mean() < 20
    assert_gaps_are_bounds(model, X, Y)


def test_finished_labels_leave_the_passes():
    X, Y = make_labels(np.random.default_rng(0), 300, 20, 40)
    Y[:, 0] = X[:, 0] > 0  # This label is separable, and so converges slowly.

    n_passes = sl.MultilabelLogisticRegression(1000).fit(X, Y).result_.n_passes

    assert np.median(n_passes) < 0.7 * n_passes[0]


def test_shared_factors_reduce_steps_on_correlated_features(monkeypatch):
    rng = np.random.default_rng(0)
    X, Y = make_labels(rng, 1000, 60, 8)
    X += 5 * rng.normal(size=(1000, 6)) @ rng.normal(size=(6, 60))
    n_steps = sl.MultilabelLogisticRegression().fit(X, Y).n_iter_.mean()
    monkeypatch.setattr(plan, "MAX_FACTOR_COST_STEPS", 0)
    assert n_steps < 0.6 * sl.MultilabelLogisticRegression().fit(X, Y).n_iter_.mean()


def test_hard_labels_are_finished_by_two_class_fits(monkeypatch):
    monkeypatch.setattr(plan, "MAX_COST_RATIO", 0)
    monkeypatch.setattr(plan, "MIN_STEP_LIMIT", 22)
    X, Y = make_labels(np.random.default_rng(0), 300, 20, 12)
    Y[:, 0] = X[:, 0] > 0

    model = sl.MultilabelLogisticRegression(1000).fit(X, Y)

    assert model.result_.solver[0] == "newton"
    assert "shared" in model.result_.solver
    assert set(model.result_.status) == {"converged"}
    assert_gaps_are_bounds(model, X, Y)


@pytest.mark.parametrize("max_iter", [0, 2])
def test_max_iter_warns_with_label_names_and_valid_gaps(max_iter):
    X, Y = make_labels(np.random.default_rng(0), 100, 5, 3)

    with pytest.warns(ConvergenceWarning, match=r"labels .*0, 1, 2.* 'max_iter'.*Raise max_iter"):
        model = sl.MultilabelLogisticRegression(max_iter=max_iter).fit(X, Y)

    assert_array_equal(model.n_iter_, max_iter)
    assert_gaps_are_bounds(model, X, Y)


@pytest.mark.parametrize(
    ("options", "transform"),
    [
        ({"l1_ratio": 1.0}, None),
        ({"l1_ratio": 0.5, "standardize": True, "class_weight": "balanced"}, None),
        ({"C": np.inf}, None),
        ({"penalty_factor": [0, 1, 2, np.inf]}, None),
        ({"penalty_factor": [0.5, 1, 2, np.inf]}, None),
        ({}, lambda X: X + 1e9),
        ({}, lambda X: X * [1e-30, 1, 1e30, 1]),
        ({"C": 1e12}, lambda X: np.c_[X, X[:, 0] + 1e-5 * X[:, 1] ** 2]),
        ({"standardize": True}, lambda X: np.c_[X, (X[:, 0] + 1) - X[:, 0]]),
    ],
)
def test_labels_match_two_class_fits(options, transform):
    X, Y = make_labels(np.random.default_rng(1), 400, 4, 3)
    X = X if transform is None else transform(X)

    model = sl.MultilabelLogisticRegression(**options, tol=1e-8).fit(X, Y)

    for label, y in enumerate(Y.T):
        expected = sl.LogisticRegression(**options, tol=1e-8).fit(X, y)
        assert model.result_.objective[label] == pytest.approx(expected.result_.objective, 2e-8)
        assert_allclose(
            model.predict_proba(X)[:, label], expected.predict_proba(X)[:, 1], atol=1e-3
        )


def test_separated_label_is_named():
    X, Y = make_labels(np.random.default_rng(0), 300, 2, 3)
    Y[:, 1] = X[:, 0] > 0
    with pytest.warns(sl.SeparationWarning, match=r"labels \W*1\W* have the status 'separated'"):
        model = sl.MultilabelLogisticRegression(np.inf).fit(X, Y)
    assert model.result_.status.tolist() == ["converged", "separated", "converged"]


def test_batches_fit_within_the_memory_limit(monkeypatch):
    X, Y = make_labels(np.random.default_rng(0), 100, 2000, 70, 0.01)
    X = sparse.csr_array(X)
    expected = sl.MultilabelLogisticRegression().fit(X, Y).result_.objective
    monkeypatch.setenv("SOFTLOGIT_MEMORY_LIMIT", str(4 / 1024))
    assert_allclose(sl.MultilabelLogisticRegression().fit(X, Y).result_.objective, expected, 1e-6)
    monkeypatch.setenv("SOFTLOGIT_MEMORY_LIMIT", str(1 / 1024))
    with pytest.raises(sl.MemoryLimitError, match="2,000 features and 70 labels"):
        sl.MultilabelLogisticRegression().fit(X, Y)


def test_interrupt_leaves_the_model_unfitted(monkeypatch):
    X, Y = make_labels(np.random.default_rng(0), 300, 20, 40, 0.2)
    run_pass = LabelObjective.run_pass

    def interrupt_fifth_pass(self, *arguments):
        if self.pass_counts.max() == 5:
            signal.raise_signal(signal.SIGINT)
        return run_pass(self, *arguments)

    monkeypatch.setattr(LabelObjective, "run_pass", interrupt_fifth_pass)
    model, n_threads = sl.MultilabelLogisticRegression(), threading.active_count()
    with pytest.raises(KeyboardInterrupt):
        model.fit(sparse.csr_array(X), Y)
    assert not [name for name in vars(model) if name.endswith("_")]
    assert threading.active_count() == n_threads
