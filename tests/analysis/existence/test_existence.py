from collections import Counter

import numpy as np
import pandas as pd
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, special
from separation import add_intercept_column, find_separated_cells, make_random_problem
from sklearn import datasets, linear_model
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_extraction.text import TfidfTransformer

import softlogit as sl
from softlogit import limits


def assert_separates(existence, X, T):
    X = add_intercept_column(X, existence.fit_intercept)
    logits = X @ existence.direction.T
    margins = logits.max(axis=1, keepdims=True) - logits
    assert_array_equal(margins > 1e-9 * margins.max(), existence.cells)
    assert not (existence.cells & (T > 0)).any()


@pytest.mark.parametrize(("n_problems", "max_rows"), [(600, 60), (100, 3000)])
def test_check_existence_matches_linear_program(n_problems, max_rows):
    kind_counts = Counter()
    for seed in range(n_problems):
        X, T, intercept = make_random_problem(seed, max_rows)
        rng = np.random.default_rng(seed)
        X_scaled = X * 10 ** rng.uniform(-6, 6, X.shape[1])
        X_input = sparse.csr_array(X_scaled) if rng.random() < 0.25 else X_scaled
        weights = 10 ** rng.uniform(-8, 8, len(X)) if rng.random() < 0.3 else None

        existence = sl.check_existence(X_input, T, weights, intercept)

        cells = find_separated_cells(add_intercept_column(X, intercept), T)
        assert_array_equal(existence.cells, cells, f"seed {seed}")
        kind = "complete" if (cells == (T == 0)).all() else "quasi-complete"
        assert existence.kind == (kind if cells.any() else "none")
        assert existence.rank == np.linalg.matrix_rank(add_intercept_column(X, intercept))
        if cells.any():
            assert_separates(existence, X_scaled, T)
        kind_counts[existence.kind] += 1
    assert len(kind_counts) == 3
    assert min(kind_counts.values()) >= n_problems / 10


@pytest.mark.parametrize(
    ("name", "kind", "n_cells", "rank"),
    [("iris", "quasi-complete", 200, 5), ("digits", "complete", 9 * 1797, 62)],
)
def test_iris_and_digits_are_separated(name, kind, n_cells, rank):
    X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    existence = sl.check_existence(X, y)
    assert (existence.exists, existence.kind, existence.n_cells, existence.rank) == (
        False,
        kind,
        n_cells,
        rank,
    )
    assert_separates(existence, X, reference.to_target_matrix(y))


@pytest.mark.parametrize("size", [2, 3, 12])
def test_identity_design_is_completely_separated(size):
    assert sl.check_existence(np.eye(size), np.eye(size), fit_intercept=False).kind == "complete"


@pytest.mark.parametrize("origin", [0, 1.7e9])
@pytest.mark.parametrize(("class_size", "n_classes"), [(5, 2), (100, 4), (2000, 3)])
def test_swapping_boundary_labels_removes_separation(class_size, n_classes, origin):
    x = origin + np.arange(class_size * n_classes)[:, None]
    y = np.repeat(np.arange(n_classes), class_size)
    assert sl.check_existence(x, y).kind == "complete"
    for boundary in range(class_size, len(y), class_size):
        y[[boundary - 1, boundary]] = y[[boundary, boundary - 1]]
    assert sl.check_existence(x, y).exists


def test_extreme_outlier_does_not_cause_separation():
    X, y = reference.make_dataset(100, 2, 2)
    X[0, 0] = 1e14
    assert sl.check_existence(X, y).exists


def test_existence_reports_frame_and_class_labels():
    X, y = reference.make_dataset(3000, 2)
    frame = pd.DataFrame(X, [f"r{n}" for n in range(3000)], ["a", "b"])
    frame = frame.assign(total=frame.a + frame.b, unit=1.0)
    labels = np.array(["x", "y", "z"])[y]
    existence = sl.check_existence(frame, labels)
    assert (existence.exists, existence.rank, list(existence.aliased)) == (
        True,
        3,
        ["total", "unit"],
    )
    assert "exists" in repr(existence)

    rows = np.flatnonzero(y == 1)[[5, 400]]
    existence = sl.check_existence(frame.assign(rare=np.isin(np.arange(3000), rows)), labels)
    assert (existence.kind, existence.n_cells, list(existence.features)) == (
        "quasi-complete",
        4,
        ["rare"],
    )
    assert list(existence.rows) == [f"r{n}" for n in rows]
    assert all(
        substring in repr(existence) for substring in ("quasi-complete", "'rare'", "'z'", "'total'")
    )


def test_existence_accounts_for_soft_targets_and_zero_weights():
    X = np.arange(4.0)[:, None]
    y = [0, 1, 0, 1]
    assert "positive" in sl.check_existence(X, 0.1 + 0.8 * np.eye(2)[[0, 0, 1, 1]]).evidence
    assert sl.check_existence(X, y).exists
    existence = sl.check_existence(X, y, [1, 0, 1, 1])
    assert (existence.kind, list(existence.rows)) == ("complete", [0, 2, 3])
    assert sl.check_existence(X * 0, y, fit_intercept=False).exists


def test_existence_is_undecided_above_size_limits(monkeypatch):
    X, y = reference.make_dataset()
    monkeypatch.setattr(limits, "MAX_FACTORIZATION_ORDER", 5)
    existence = sl.check_existence(X, y)
    assert (existence.exists, existence.kind, existence.cells) == (None, "undecided", None)
    with pytest.warns(ConvergenceWarning, match="undecided: 14 unknowns"):
        assert sl.LogisticRegression(np.inf).fit(X, y).result_.status == "unverified"

    monkeypatch.setattr(limits, "MAX_DENSE_ENTRIES", 5)
    y = X[:, :3].argmax(axis=1)
    assert sl.check_existence(X, y).exists is None
    with pytest.warns(sl.SeparationWarning):
        assert sl.LogisticRegression(np.inf).fit(X, y).existence_.kind == "complete"


def compute_limit_probabilities(X, T, cells, weights, offset, penalty_factors, intercept):
    """Return the limiting probabilities, by Newton's method with the separated `cells` masked."""
    X = add_intercept_column(X, intercept)
    ridge = np.r_[penalty_factors, [0] * intercept] * (2 if T.shape[1] == 2 else 1)
    W = np.zeros((T.shape[1], X.shape[1]))
    offset = offset - 1e9 * cells

    def evaluate_objective(W):
        loss, gradient = reference.compute_loss_and_gradient(X, T, W, weights, offset)
        return loss + (ridge * W**2).sum() / 2, gradient + ridge * W

    for _ in range(60):
        value, gradient = evaluate_objective(W)
        H = reference.compute_hessian(X, W, weights, offset) + np.diag(np.tile(ridge, len(W)))
        step = np.linalg.lstsq(H + 1e-11 * np.eye(len(H)), gradient.ravel())[0].reshape(W.shape)
        while evaluate_objective(W - step)[0] > value + 1e-12:
            step /= 2
        W -= step
    return special.softmax(X @ W.T + offset, axis=1)


@pytest.mark.parametrize("seed", range(120))
def test_separated_fit_matches_limit_probabilities(seed):
    X, T, intercept = make_random_problem(seed, 3000 if seed % 20 == 0 else 60)
    T = T[:, T.any(axis=0)]
    rng = np.random.default_rng(seed)
    if T.shape[1] < 2:
        T = np.eye(2)[np.arange(len(X)) % 2]
    weights = rng.uniform(0.5, 3, len(X))
    offset = rng.standard_normal(T.shape) * rng.integers(2)
    penalty_factors = 1.0 * (np.arange(X.shape[1]) > 1) * (rng.random() < 0.3)
    cells = find_separated_cells(add_intercept_column(X[:, penalty_factors == 0], intercept), T)
    model = sl.LogisticRegression(penalty_factor=penalty_factors, fit_intercept=intercept)

    if cells.any():
        with pytest.warns(
            sl.SeparationWarning, match=r"finite C.*label_smoothing.*Firth.*\.$"
        ) as warning_records:
            model.fit(X, T, weights, offset)
        assert "may not have converged" not in str(warning_records[0].message)
    else:
        model.fit(X, T, weights, offset)

    assert model.result_.status == ("separated" if cells.any() else "converged")
    assert model.existence_.n_cells == cells.sum()
    expected_probabilities = compute_limit_probabilities(
        X, T, cells, weights, offset, penalty_factors, intercept
    )
    assert_allclose(model.predict_proba(X, offset), expected_probabilities, atol=1e-4)


@pytest.mark.filterwarnings("ignore::softlogit.SeparationWarning")
def test_separated_fit_is_invariant_to_solver_and_feature_scale():
    X, y = datasets.load_iris(return_X_y=True)
    model = sl.LogisticRegression(np.inf).fit(X, y)
    assert model.result_.n_iter < 30
    assert model.existence_.cells is None
    for solver in ("newton", "quasi-newton", "gd"):
        rescaled_model = sl.LogisticRegression(np.inf, solver=solver).fit(
            sparse.csr_array(X * 2.0**40), y
        )
        assert_allclose(rescaled_model.coef_ * 2.0**40, model.coef_, rtol=1e-5)


def test_ridge_and_label_smoothing_prevent_separation():
    X, y = datasets.load_iris(return_X_y=True)
    assert sl.LogisticRegression().fit(X, y).existence_ is None
    model = sl.LogisticRegression(np.inf, label_smoothing=0.01).fit(X, y)
    assert (model.existence_.exists, model.result_.status) == (True, "converged")


def test_closed_form_matches_pseudoinverse_and_fit():
    rng = np.random.default_rng(0)
    for X in (rng.standard_normal((5, 5)), rng.standard_normal((5, 9))):
        T = rng.dirichlet(np.ones(3), 5)
        W = sl.closed_form_estimate(X, T)
        assert_allclose(W.T, np.linalg.pinv(X) @ (np.log(T) - np.log(T).mean(axis=1)[:, None]))
        fit = sl.LogisticRegression(np.inf, fit_intercept=False).fit(X, T)
        assert_allclose(fit.coef_, W, atol=1e-7)
        X = X * np.logspace(-8, 8, X.shape[1])
        assert_allclose(special.softmax(X @ sl.closed_form_estimate(X, T).T, axis=1), T)

    with pytest.raises(ValueError, match="positive"):
        sl.closed_form_estimate(np.eye(3), [0, 1, 2])
    with pytest.raises(ValueError, match="independent rows"):
        sl.closed_form_estimate(np.ones((3, 3)), [0, 1, 2], label_smoothing=0.1)


def test_convert_coefficients_maps_between_all_bases():
    W = np.random.default_rng(0).standard_normal((4, 3))
    W -= W.mean(axis=0)
    coefficients = {"sum-to-zero": W, "deviation": W[:3], "reference": (W - W[2])[[0, 1, 3]]}
    coefficients["orthonormal"] = sl.convert_coefficients(W + 5, "sum-to-zero", "orthonormal")
    assert np.linalg.norm(coefficients["orthonormal"]) == pytest.approx(np.linalg.norm(W))
    for source, source_coefficients in coefficients.items():
        for target, expected in coefficients.items():
            assert_allclose(
                sl.convert_coefficients(source_coefficients, source, target, reference=2), expected
            )
    with pytest.raises(ValueError, match="2 or more classes"):
        sl.convert_coefficients(W[:1], "sum-to-zero", "reference")


def test_converged_wide_fit_reports_rank_and_has_minimum_norm(monkeypatch):
    monkeypatch.setattr(limits, "MAX_RANK_FLOPS", 1)
    X, y = reference.make_dataset(40, 2)
    X = np.tile(X, 30)
    assert sl.check_existence(X, y).exists is None
    model = sl.LogisticRegression(np.inf).fit(X, y)
    assert (model.result_.status, model.existence_.rank) == ("converged", 3)
    assert_allclose(model.coef_[:, :2], model.coef_[:, -2:], atol=1e-9)


def make_tfidf_dataset(n_conflicts):
    """Return X_train, y_train, X_test and y_test for tf-idf data with four classes.

    Only the common words are informative. The first `n_conflicts` training rows are duplicated with
    different labels.
    """
    rng = np.random.default_rng(0)
    y = rng.integers(4, size=1200)
    rates = np.c_[0.3 * np.eye(4)[y].repeat(5, axis=1) + 0.05, np.full((1200, 380), 0.02)]
    X = TfidfTransformer().fit_transform(sparse.csr_array(rng.poisson(rates)))
    rows = np.r_[:200, :n_conflicts]
    return X[rows], np.r_[y[:200], (y[:n_conflicts] + 1) % 4], X[200:], y[200:]


@pytest.mark.parametrize(
    ("n_conflicts", "max_unknowns", "kind"),
    [(0, 8192, "complete"), (3, 8192, "quasi-complete"), (3, 10, "undecided")],
)
def test_separated_fit_predicts_like_weak_ridge(n_conflicts, max_unknowns, kind, monkeypatch):
    monkeypatch.setattr(limits, "MAX_FACTORIZATION_ORDER", max_unknowns)
    X, y, X_new, _ = make_tfidf_dataset(n_conflicts)
    with pytest.warns(ConvergenceWarning):
        model = sl.LogisticRegression(np.inf).fit(X, y)

    assert model.existence_.kind == kind
    assert model.result_.objective == pytest.approx(
        reference.Objective(X, y, np.inf).compute_value(model)
    )
    weak_ridge = linear_model.LogisticRegression(C=1e4, tol=1e-8, max_iter=5000).fit(X, y)
    assert model.score(X_new, weak_ridge.predict(X_new)) > 0.95
