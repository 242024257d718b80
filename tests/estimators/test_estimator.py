"""Test the options of LogisticRegression, and its compatibility with scikit-learn's tools."""

import pickle

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, special
from sklearn import linear_model
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from timing import measure_max_allocated_bytes

import softlogit as sl


def assert_same_model(actual, expected):
    assert_allclose(actual.coef_, expected.coef_, atol=1e-8)
    assert_allclose(actual.intercept_, expected.intercept_, atol=1e-8)


@parametrize_with_checks([sl.LogisticRegression()])
@pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning")
def test_estimator_passes_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("K", [2, 4])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"C": 0.05, "fit_intercept": False},
        {"C": np.inf},
        {"class_weight": "balanced"},
        {"class_weight": {0: 3.0}},
    ],
)
@pytest.mark.filterwarnings("ignore:Setting penalty=None")
def test_fit_and_predictions_match_scikit_learn(K, options):
    X, y = reference.make_dataset(n_classes=K)
    weights = np.random.default_rng(0).random(len(y))
    options = {"solver": "newton-cg", "tol": 1e-10, "max_iter": 100, "random_state": 0, **options}

    model = sl.LogisticRegression(**options).fit(X, y, weights)
    sklearn_model = linear_model.LogisticRegression(**options).fit(X, y, weights)

    assert_same_model(model, sklearn_model)
    assert model.n_iter_.shape == sklearn_model.n_iter_.shape
    for method in ("decision_function", "predict_proba", "predict_log_proba", "predict"):
        assert_allclose(getattr(model, method)(X), getattr(sklearn_model, method)(X), atol=1e-7)
    assert model.score(X, y, weights) == pytest.approx(sklearn_model.score(X, y, weights))


def test_grid_search_over_pipeline_accepts_soft_labels():
    X, y = reference.make_dataset(signal=3)
    T = 0.9 * reference.to_target_matrix(y) + 0.1 / 3
    pipeline = make_pipeline(StandardScaler(), sl.LogisticRegression())
    grid = {"logisticregression__C": [1e-4, 1.0]}
    search = GridSearchCV(pipeline, grid, scoring=sl.neg_log_loss_scorer).fit(X, T)

    assert search.best_params_ == {"logisticregression__C": 1.0}
    assert search.score(X, T) == pytest.approx(-sl.log_loss(T, search.predict_proba(X)))


@pytest.mark.parametrize("container", [np.asarray, np.asfortranarray, sparse.csr_array])
@pytest.mark.parametrize("K", [2, 3])
def test_weights_equal_repeated_and_dropped_rows(container, K):
    X, y = reference.make_dataset(n_classes=K)
    X *= X > 0.7
    counts = np.random.default_rng(0).integers(0, 4, len(y))
    X[counts == 0] *= 1e30
    weighted_model = sl.LogisticRegression().fit(container(X), y, counts)
    assert_same_model(
        weighted_model, sl.LogisticRegression().fit(X.repeat(counts, 0), y.repeat(counts))
    )


@pytest.mark.parametrize("weight_scale", [1e-60, 1e60])
def test_scaling_weights_is_equivalent_to_scaling_C(weight_scale):
    X, y = reference.make_dataset()
    scaled_model = sl.LogisticRegression(1 / weight_scale).fit(X, y, weight_scale)
    assert_same_model(scaled_model, sl.LogisticRegression().fit(X, y))


@pytest.mark.parametrize("K", [3, 4])
@pytest.mark.parametrize("options", [{}, {"fit_intercept": False}, {"label_smoothing": 0.1}])
def test_zero_weight_class_gets_negligible_probability(K, options):
    X, y = reference.make_dataset(n_classes=K)
    is_included = y != 1
    model = sl.LogisticRegression(**options).fit(X, y, is_included)
    subset_model = sl.LogisticRegression(**options).fit(X[is_included], y[is_included])
    P = model.predict_proba(10 * X)

    assert_array_equal(model.classes_, np.arange(K))
    assert_allclose(np.delete(P, 1, axis=1), subset_model.predict_proba(10 * X), atol=1e-9)
    assert P[:, 1].min() > 0
    assert P[:, 1].max() < 1e-15


@pytest.mark.parametrize("K", [2, 3])
def test_label_smoothing_equals_smoothed_targets(K):
    X, y = reference.make_dataset(n_classes=K)
    T = reference.to_target_matrix(y)
    expected = sl.LogisticRegression().fit(X, 0.8 * T + 0.2 / K)
    for targets in (y, T):
        assert_same_model(sl.LogisticRegression(label_smoothing=0.2).fit(X, targets), expected)


def test_penalty_factor_equals_rescaled_features():
    X, y = reference.make_dataset()
    factors = np.array([1, 4, 0.25, 9, 1, 0])
    scale = 1 / np.sqrt(np.maximum(factors, 1e-16))
    model = sl.LogisticRegression(0.01, penalty_factor=factors).fit(X, y)
    assert_allclose(model.coef_, sl.LogisticRegression(0.01).fit(X * scale, y).coef_ * scale, 1e-7)


@pytest.mark.parametrize("K", [2, 3])
def test_offset_is_equivalent_to_fixed_coefficient(K):
    X, y = reference.make_dataset(n_classes=K)
    full_model = sl.LogisticRegression().fit(X, y)
    offset = (X[:, :1] * full_model.coef_[:, 0]).squeeze()

    model = sl.LogisticRegression().fit(X[:, 1:], y, offset=offset)

    assert_allclose(model.coef_, full_model.coef_[:, 1:], atol=1e-8)
    assert_allclose(model.predict_proba(X[:, 1:], offset), full_model.predict_proba(X), atol=1e-8)
    assert model.score(X[:, 1:], y, offset=offset) == full_model.score(X, y)
    for method in ("predict", "predict_proba", "predict_log_proba", "decision_function"):
        with pytest.raises(ValueError, match="fitted with an offset"):
            getattr(model, method)(X[:, 1:])
    assert model.fit(X, y).predict(X).shape == y.shape


@pytest.mark.parametrize("first_classes", [(0, 1, 2, 3), (1, 2, 3), (1, 3)])
@pytest.mark.parametrize("second_classes", [(0, 1, 2, 3), (0, 2, 3), (1, 3)])
def test_warm_starts_match_classes_by_label(first_classes, second_classes):
    X, y = reference.make_dataset(600, n_classes=4, signal=3)
    first_rows, second_rows = np.isin(y, first_classes), np.isin(y, second_classes)
    model = sl.LogisticRegression(warm_start=True).fit(X[first_rows], y[first_rows])

    model.fit(X[second_rows], y[second_rows])

    cold_model = sl.LogisticRegression().fit(X[second_rows], y[second_rows])
    assert_same_model(model, cold_model)
    if set(second_classes) <= set(first_classes):
        warm_objective, cold_objective = (
            fitted_model.result_.history.objective[0] for fitted_model in (model, cold_model)
        )
        assert warm_objective - cold_model.result_.objective < 0.1 * (
            cold_objective - cold_model.result_.objective
        )


def test_warm_start_converges_at_every_C():
    X, y = reference.make_dataset(20_000, 20, 4, signal=8)
    model = sl.LogisticRegression(warm_start=True)
    for C in (1e-3, 1e3, 1e4, 0.1):
        model.set_params(C=C).fit(X, y)
        cold_model = sl.LogisticRegression(C).fit(X, y)
        assert model.result_.objective == pytest.approx(cold_model.result_.objective, rel=1e-6)


@pytest.mark.parametrize("K", [2, 3])
def test_log_probabilities_stay_finite(K):
    X, y = reference.make_dataset(n_classes=K)
    model = sl.LogisticRegression().fit(X, y)
    logits = 1e200 * X @ model.result_.coef.T
    assert_allclose(model.predict_log_proba(1e200 * X), special.log_softmax(logits, axis=1))
    assert_array_equal(model.predict_proba(1e200 * X).sum(axis=1), 1)


@pytest.mark.parametrize(("K", "intercept", "expected_class"), [(2, [0], 0), (4, [0, 1, 1, 1], 1)])
def test_predict_breaks_ties_by_lowest_class_index(K, intercept, expected_class):
    X, y = reference.make_dataset(n_classes=K)
    model = sl.LogisticRegression().fit(X, y)
    model.intercept_ = np.array(intercept, float)
    assert_array_equal(model.predict(0 * X), expected_class)


def measure_fit_peak_bytes(X, y):
    return measure_max_allocated_bytes(lambda: sl.LogisticRegression(n_threads=2).fit(X, y))


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("order", "CF")
def test_X_is_not_copied(dtype, order):
    X, y = reference.make_dataset(40_000, 200, 5)
    X = X.astype(dtype, order=order)
    assert measure_fit_peak_bytes(X, y) < X.nbytes / 2


def test_fit_with_1000_classes_does_not_allocate_probability_matrix():
    X, y = reference.make_dataset(50_000, 8, 1000)
    assert measure_fit_peak_bytes(X, y) < 50_000 * 1000 * 8 / 3


def test_fit_with_million_features_has_bounded_peak_memory():
    X = sparse.random_array(
        (5000, 10**6), density=2e-5, format="csr", random_state=np.random.default_rng(0)
    )
    assert measure_fit_peak_bytes(X, np.arange(5000) % 3) < 15 * 3 * 10**6 * 8


@pytest.mark.parametrize("K", [2, 3])
def test_predictions_use_current_coefficients_without_copying(K):
    X = sparse.random_array(
        (30, 100_000), density=1e-4, format="csr", random_state=np.random.default_rng(0)
    )
    model = pickle.loads(pickle.dumps(sl.LogisticRegression().fit(X, np.arange(30) % K)))
    assert measure_max_allocated_bytes(lambda: model.predict_proba(X[:1])) < model.coef_.nbytes / 4

    edits = [
        lambda: model.coef_.__imul__(2),
        lambda: setattr(model, "intercept_", model.intercept_ + 1),
        lambda: setattr(model, "coef_", model.coef_[::-1, ::-1]),
        model.sparsify,
        model.densify,
    ]
    for edit in edits:
        edit()
        expected = X @ reference.to_dense(model.coef_).T + model.intercept_
        assert_allclose(model.decision_function(X), expected.squeeze(), atol=1e-14)
