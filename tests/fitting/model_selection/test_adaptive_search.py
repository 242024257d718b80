"""Tests of the adaptive search for C at any column scale, and of the narrow-grid warning."""

from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.metrics import log_loss
from sklearn.model_selection import KFold, StratifiedKFold

import softlogit as sl

CV = sl.LogisticRegressionCV
SizeCV = sl.GroupSparseLogisticRegressionCV


def make_two_signal_dataset(n_rows=300, n_features=8, n_classes=3, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n_rows, n_features))
    logits = 1.5 * X[:, :2] @ np.array([[1.0, -1.0, 0.0], [0.0, 1.0, -1.0]])[:, :n_classes]
    return X, (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)


def get_best_score(model):
    return model.scores_.mean(axis=0).max()


COLUMN_SCALES = {
    "large noise column": [1, 1, 1, 1, 1, 1, 1, 1e5],
    "large informative column": [1e5, 1, 1, 1, 1, 1, 1, 1],
    "small informative column": [1e-6, 1, 1, 1, 1, 1, 1, 1],
    "all informative columns small": [1e-6, 1e-6, 1, 1, 1, 1, 1, 1],
    "three scales": [1e4, 1e-4, 1, 1, 1, 1, 1, 1],
}


@pytest.mark.parametrize("l1_ratios", [0, 1, [0.1, 0.9]], ids=str)
@pytest.mark.parametrize("scales", COLUMN_SCALES)
def test_search_matches_wide_fine_grid(scales, l1_ratios):
    X, y = make_two_signal_dataset()
    X *= COLUMN_SCALES[scales]

    model = CV(cv=3, l1_ratios=l1_ratios).fit(X, y)
    grid = CV(model.C_ * np.logspace(-12, 2, 43), 3, l1_ratios=l1_ratios).fit(X, y)
    assert get_best_score(model) > get_best_score(grid) - 1e-3

    # With both informative columns, the score is near that of an unpenalized fit to unscaled X.
    assert (
        get_best_score(model)
        > get_best_score(CV([np.inf], 3).fit(X / COLUMN_SCALES[scales], y)) - 0.01
    )


@pytest.mark.parametrize("scale", [1e-20, 1e-6, 1e6, 1e20])
@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_uniform_column_scale_changes_only_C(l1_ratio, scale):
    X, y = make_two_signal_dataset()
    default_model, scaled_model = (
        CV(cv=3, l1_ratios=l1_ratio).fit(features, y) for features in (X, X * scale)
    )
    assert_allclose(scaled_model.Cs_ * scale ** (2 - l1_ratio), default_model.Cs_)
    assert_allclose(scaled_model.scores_, default_model.scores_, atol=1e-4)


@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_accuracy_ties_do_not_stop_search(l1_ratio):
    X, y = make_two_signal_dataset(n_classes=2)
    y[::3] = 0
    model = CV(cv=3, l1_ratios=l1_ratio, scoring="accuracy")
    unpenalized_model = CV([np.inf], 3, scoring="accuracy").fit(X, y)
    model.fit(X * COLUMN_SCALES["all informative columns small"], y)
    assert get_best_score(model) > get_best_score(unpenalized_model) - 0.01


def test_search_finds_small_column_after_large_columns_overfit():
    X, y = make_two_signal_dataset(200, 30, 2)
    X[:, 0] = 1e-6 * (y + 0.2 * X[:, 0])
    assert CV().fit(X, y).scores_.mean(axis=0).max() > -0.3


def test_search_finds_signal_in_difference_of_collinear_columns():
    X, y = make_two_signal_dataset()
    unpenalized_model = CV([np.inf], 3).fit(X, y)
    X[:, 0] = X[:, -1] + 1e-4 * X[:, 0]
    assert get_best_score(CV(cv=3).fit(X, y)) > get_best_score(unpenalized_model) - 0.01


@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_search_stops_near_best_C(l1_ratio):
    X, y = make_two_signal_dataset(120, 60)
    scored_Cs = []

    def record_and_score(model, X, y):
        scored_Cs.append(model.C)
        return -log_loss(y, model.predict_proba(X))

    default_model = CV(l1_ratios=l1_ratio).fit(X, y)
    assert default_model.Cs_[0] < default_model.C_ < default_model.Cs_[-1] < 40 * default_model.C_

    model = CV(l1_ratios=l1_ratio, scoring=record_and_score).fit(X, y)
    assert model.C_ < max(scored_Cs) < 200 * model.C_


@pytest.mark.parametrize("cv", [StratifiedKFold(3), KFold(12)], ids=["cached", "rebuilt"])
@pytest.mark.parametrize("count", [1, 3, 25])
@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_array])
def test_cv_attributes_match_independent_fits(layout, count, cv):
    X, y = make_two_signal_dataset(120, 5)
    X[:, -1] *= 1000

    model = CV(count, cv, l1_ratios=[0, 1], one_standard_error=count == 3).fit(layout(X), y)

    assert model.scores_.shape == model.n_iter_.shape == (cv.n_splits, 2, count)
    assert (np.diff(model.Cs_) > 0).all()
    assert model.C_ in model.Cs_
    fold, (train_rows, test_rows) = list(enumerate(cv.split(X, y)))[-1]
    for penalty, C_index in np.ndindex(2, count):
        independent_fit = sl.LogisticRegression(model.Cs_[C_index], l1_ratio=penalty).fit(
            X[train_rows], y[train_rows]
        )
        rows = np.c_[independent_fit.coef_, independent_fit.intercept_]
        assert_allclose(model.coefs_paths_[fold, penalty, C_index], rows, atol=2e-3)
        loss = log_loss(y[test_rows], independent_fit.predict_proba(X[test_rows]), labels=[0, 1, 2])
        assert model.scores_[fold, penalty, C_index] == pytest.approx(-loss, abs=1e-3)


def test_eps_bounds_range_of_additional_Cs():
    X, y = make_two_signal_dataset()
    narrow_grid_model, wide_grid_model = (CV(60, 3, eps=eps).fit(X, y) for eps in (0.1, 1e-3))
    assert np.median(narrow_grid_model.Cs_) > 3 * np.median(wide_grid_model.Cs_)


@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_constant_columns_give_null_model(l1_ratio):
    y = np.arange(60) % 3
    for Cs in (10, [0.1, 1]):
        model = CV(Cs, l1_ratios=l1_ratio).fit(np.full((60, 2), 7.0), y)
        assert_allclose(model.scores_, -np.log(3))
        assert_allclose(model.coef_, 0, atol=1e-12)


@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_search_finds_small_columns_under_skewed_weights(l1_ratio):
    X, y = make_two_signal_dataset(n_features=4)
    weights = np.exp(2 * np.random.default_rng(0).standard_normal(len(y)))
    model = CV(cv=3, l1_ratios=l1_ratio).fit(X * [1e-5, 1e-5, 1, 1], y, weights)
    assert get_best_score(model) > get_best_score(CV([np.inf], 3).fit(X, y, weights)) - 0.01


def test_path_on_balanced_design_starts_at_C_1():
    X = np.repeat(np.random.default_rng(0).uniform(size=(5, 3)), 12, axis=0)
    path = sl.regularization_path(X, np.arange(60) % 3, 5)
    assert_allclose(path.Cs, np.logspace(0, 2, 5))
    assert (path.statuses == "converged").all()
    assert not path.coefs.any()


@pytest.mark.parametrize("l1_ratio", [0, 1])
@pytest.mark.parametrize(
    ("scales", "Cs", "side"),
    [
        (1, [1e-3, 3e-3, 2e-2], "above"),
        (np.r_[1e-6, 1e-6, np.ones(28)], [1e-3, 0.1, 10], "above"),
        (1e4, [1, 10, 100], "below"),
    ],
    ids=["score-increasing", "small-columns-not-entered", "overfitted"],
)
def test_too_narrow_C_grid_warns(scales, Cs, side, l1_ratio):
    X, y = make_two_signal_dataset(400, 30)
    with pytest.warns(UserWarning, match=f"edge of its grid.* {side} the Cs"):
        model = CV(Cs, l1_ratios=l1_ratio).fit(X * scales, y)
    assert_array_equal(model.Cs_, Cs)


def test_optimal_grid_endpoint_does_not_warn():
    X, y = make_two_signal_dataset(2000, 2)
    assert CV([1e-3, 1e-2, 1]).fit(X, y).C_ == 1
    noise = np.random.default_rng(1).standard_normal((2000, 30))
    assert CV([1e-6, 1, 10]).fit(noise, y).C_ == 1e-6


@pytest.mark.parametrize("criterion", ["cv", "bic", "ebic"])
def test_size_search_on_noise_selects_no_feature(criterion):
    rng = np.random.default_rng(2)
    X = rng.standard_normal((150, 12))
    y = rng.integers(3, size=150)
    model = SizeCV(3, criterion=criterion).fit(X, y)
    assert_array_equal(model.sizes_, [0, 1, 2, 3])
    assert model.n_features_ == model.support_.sum() == 0
    assert_allclose(model.predict_proba(X[:1])[0], np.bincount(y) / 150)


@pytest.mark.parametrize("criterion", ["cv", "bic"])
@pytest.mark.parametrize(("sizes", "side"), [(1, "above"), ([10, 30], "below")])
def test_too_narrow_size_grid_warns(sizes, side, criterion):
    with pytest.warns(UserWarning, match=f"edge of its grid.* {side} the sizes"):
        SizeCV(sizes, criterion=criterion).fit(*make_two_signal_dataset(300, 30))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_path_objective_matches_returned_coefficients(l1_ratio):
    """With X near 2**52, float64 cannot represent the optimal intercept accurately."""
    X, y = make_two_signal_dataset(n_features=2, n_classes=2)
    X = np.round(8 * X) + 2.0**52
    path = sl.regularization_path(X, y, [10.0], l1_ratio=l1_ratio)

    row = [Fraction(objective) for objective in path.rows[0, 1] - path.rows[0, 0]]
    logits = np.array([float(row[0] * int(x0) + row[1] * int(x1) + row[2]) for x0, x1 in X])
    w = np.array(row[:2], float)
    penalty = abs(w).sum() if l1_ratio else w @ w / 2
    objective = (np.logaddexp(0, logits) - y * logits).sum() + penalty / 10

    assert path.objectives[0] == pytest.approx(objective)
