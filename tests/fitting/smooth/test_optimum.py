"""The status "converged" implies the reported gap, and any other status gives a warning."""

import numpy as np
import pytest
import reference
from reference import Objective
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning

import softlogit as sl
from softlogit import limits
from softlogit.fitting.smooth.policy import override_policy


def make_random_problem(seed):
    rng = np.random.default_rng(seed)
    N = rng.choice([150, 400, 1500])
    D = rng.integers(1, 14)
    K = rng.integers(2, 6)
    X, y = reference.make_dataset(N, D, K, seed, signal=rng.choice([0.1, 1, 3]))
    X = X @ (np.eye(D) + rng.choice([0, 5]) * np.ones((D, D)))
    X = (X + rng.choice([0, 30]) * rng.random(D)) * 10.0 ** rng.uniform(-3, 3, D)
    if rng.random() < 0.3:
        X = sparse.csr_array(X * (rng.random(X.shape) < 0.25))
    has_soft_labels = rng.random() < 0.3
    if has_soft_labels:
        y = 0.7 * reference.to_target_matrix(y) + 0.3 * rng.dirichlet(np.ones(K), N)
    weights = rng.exponential(size=N) * 10.0 ** rng.integers(-2, 3)
    factors = rng.random(D) * (not has_soft_labels or rng.random(D) < 0.7)
    return X, y, {
        "C": np.inf if has_soft_labels and rng.random() < 0.5 else 10.0 ** rng.uniform(-4, 4),
        "weights": weights if rng.random() < 0.5 else None,
        "offset": rng.standard_normal((N, K)) if rng.random() < 0.3 else 0.0,
        "penalty_factors": factors if rng.random() < 0.3 else 1.0,
        "intercept": rng.random() < 0.8,
    }  # fmt: skip


@pytest.mark.parametrize("seed", range(120))
@override_policy(use_small_problem_path=False)
def test_converged_status_implies_reported_gap(seed):
    X, y, options = make_random_problem(seed)
    rng = np.random.default_rng([seed, 1])
    tol = rng.choice([1e-2, 1e-4, 1e-6])
    solver = "auto" if rng.random() < 0.9 else "newton"

    model = sl.LogisticRegression(
        options["C"],
        penalty_factor=options["penalty_factors"],
        fit_intercept=options["intercept"],
        tol=tol,
        solver=solver,
    ).fit(X, y, options["weights"], options["offset"] if np.ndim(options["offset"]) else None)

    objective = Objective(X, y, **options)
    assert model.result_.status == "converged"
    assert model.result_.objective == pytest.approx(objective.compute_value(model), rel=1e-10)
    assert model.result_.gap <= tol
    value = objective.compute_value(model)
    roundoff = 1e-13 * value / (model.result_.history.objective[0] - value)
    assert objective.compute_gap(model) <= model.result_.gap + abs(roundoff) + 1e-12


def test_status_is_unverified_when_hessian_exceeds_size_limit(monkeypatch):
    monkeypatch.setattr(limits, "get_max_matrix_entries", lambda: 10)
    X, y = reference.make_dataset()

    with pytest.warns(ConvergenceWarning, match="could not be verified"):
        model = sl.LogisticRegression(np.inf).fit(X, y)

    assert model.result_.status == "unverified"
    assert Objective(X, y, np.inf).compute_gap(model) < 1e-6
    with pytest.raises(ValueError, match="solver='newton' needs"):
        sl.LogisticRegression(solver="newton").fit(X, y)


def test_history_is_complete_and_progress_bar_requires_verbose(capsys):
    X, y = reference.make_dataset()
    result = sl.LogisticRegression(verbose=1).fit(X, y).result_

    assert "objective" in capsys.readouterr().err
    assert len(result.history.objective) == len(result.history.gradient_norm) == result.n_iter + 1
    assert result.history.objective[0] == pytest.approx(Objective(X, y).compute_minimum(False))
    assert result.history.objective[-1] == result.objective
    assert result.history.gradient_norm[-1] < 1e-8
    sl.LogisticRegression().fit(X, y)
    assert capsys.readouterr() == ("", "")
