"""BIC and EBIC under frequency, sampling and class weights."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import softlogit as sl


def make_data(n_rows=300, n_features=6, intercept=0.0, seed=0):
    """Return X and binary labels that depend on its first two columns."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n_rows, n_features))
    return X, (X[:, 0] - X[:, 1] + intercept + rng.logistic(size=n_rows) > 0).astype(int)


def make_model(criterion="bic", **options):
    return sl.GroupSparseLogisticRegressionCV(5, criterion=criterion, **options)


WEIGHTS = np.random.default_rng(1).integers(0, 6, 300)


@pytest.mark.parametrize("criterion", ["bic", "ebic"])
@pytest.mark.parametrize("y_kind", ["labels", "one_hot", "counts", "rounded_proportions"])
def test_integer_weights_require_weight_type(y_kind, criterion):
    X, labels = make_data()
    one_hot = np.eye(2)[labels]
    y = {
        "labels": labels,
        "one_hot": one_hot,
        "counts": 3 * one_hot + 1,
        "rounded_proportions": 0.34 * one_hot + 0.33,
    }[y_kind]
    with pytest.raises(ValueError, match="weight_type is required"):
        make_model(criterion).fit(X, y, WEIGHTS)


@pytest.mark.parametrize("class_weight", [None, {1: 3.0}], ids=str)
@pytest.mark.parametrize(
    ("weights", "weight_type"), [(WEIGHTS, "frequency"), (WEIGHTS % 2, "auto")]
)
def test_frequency_weights_match_repeated_rows(weights, weight_type, class_weight):
    X, y = make_data()
    expected = make_model(class_weight=class_weight).fit(X.repeat(weights, 0), y.repeat(weights))
    model = make_model(weight_type=weight_type, class_weight=class_weight).fit(X, y, weights)
    assert_allclose(model.scores_, expected.scores_, rtol=1e-5)


def test_proportions_with_trial_counts_match_count_targets():
    X, _ = make_data()
    n_trials = WEIGHTS + 1
    successes = np.random.default_rng(2).binomial(n_trials, expit(X[:, 0]))
    counts = np.column_stack([n_trials - successes, successes])
    expected = make_model().fit(X, counts)

    from_proportions = make_model().fit(X, counts / n_trials[:, None], n_trials)
    from_sampled_counts = make_model(weight_type="sampling").fit(X, counts, np.full(300, 50))

    assert_allclose(from_proportions.scores_, expected.scores_, rtol=1e-5)
    assert_allclose(from_sampled_counts.scores_, expected.scores_, rtol=1e-5)


@pytest.mark.parametrize("criterion", ["bic", "ebic"])
@pytest.mark.parametrize(("scale", "weight_type"), [(1000, "sampling"), (1e-5, "auto")])
def test_scale_of_sampling_weights_has_no_effect(scale, weight_type, criterion):
    X, y = make_data()
    expected = make_model(criterion, weight_type="sampling").fit(X, y, WEIGHTS)

    model = make_model(criterion, weight_type=weight_type).fit(X, y, scale * WEIGHTS)

    assert model.get_support(indices=True).tolist() == [0, 1]
    assert_allclose(model.scores_, expected.scores_, rtol=1e-6)
    assert_allclose(model.coef_, expected.coef_, rtol=1e-5)


def test_sampling_bic_divides_deviance_by_design_effect():
    X, y = make_data()
    weights = np.random.default_rng(3).lognormal(size=300)
    offset = 0.3 * X[:, 2]
    model = sl.GroupSparseLogisticRegressionCV([2], criterion="bic").fit(X, y, weights, offset)

    p = model.predict_proba(X, offset)[:, 1]
    deviance = -2 * weights @ np.log(np.where(y, p, 1 - p))
    design_effect = np.average(weights, weights=weights * (y - p) ** 2)

    assert -model.scores_.item() == pytest.approx(deviance / design_effect + 3 * np.log(300))


@pytest.mark.parametrize("design", ["skewed", "case_control", "class_weight"])
def test_unequal_weights_select_true_support(design):
    n_correct = 0
    for seed in range(10):
        X, y = make_data(3000, 10, intercept=0 if design == "skewed" else -4, seed=seed)
        rng = np.random.default_rng(seed)
        model = make_model(weight_type="sampling")
        weights = None
        if design == "skewed":
            weights = rng.lognormal(sigma=1.5, size=3000)
        elif design == "case_control":
            weights = np.where(y, 1, 20 * (np.arange(3000) % 20 == 0))
        else:
            model.set_params(class_weight="balanced")
        n_correct += model.fit(X, y, weights).get_support(indices=True).tolist() == [0, 1]
    assert n_correct >= 8


def test_invalid_weight_type_is_rejected_without_weights():
    with pytest.raises(ValueError, match="weight_type"):
        make_model(weight_type="survey").fit(*make_data())


def test_groups_with_information_criterion_warns():
    X, y = make_data()
    with pytest.warns(UserWarning, match="groups has no effect with criterion='bic'"):
        make_model().fit(X, y, groups=np.arange(300) // 10)
