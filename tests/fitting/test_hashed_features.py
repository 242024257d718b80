"""With mostly empty columns, results equal those on the used columns, and memory follows them."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from scipy import sparse
from sklearn.base import clone
from timing import measure_max_allocated_bytes

import softlogit as sl
from softlogit.fitting.best_subset.criteria import compute_ebic_penalty
from softlogit.fitting.compact_array import CompactArray

pytestmark = pytest.mark.filterwarnings("ignore:The search ended at the edge")

N_FEATURES = 2**16
COLUMNS = np.sort(np.random.default_rng(0).choice(N_FEATURES, 60, replace=False))


def make_data(n_classes):
    """Return X on `COLUMNS` alone, X with all N_FEATURES columns, and the labels."""
    rng = np.random.default_rng(0)
    y = np.arange(240) % n_classes
    used = 1.0 * (rng.random((240, 60)) < 0.08)
    used[np.arange(240), y] += rng.random(240) < 0.7
    used = sparse.csr_array(used)
    arrays = used.data, COLUMNS[used.indices], used.indptr
    return used, sparse.csr_array(arrays, shape=(240, N_FEATURES)), y


def assert_is_expansion(actual, expected, atol=1e-6):
    """Assert that `actual` is `expected` in `COLUMNS` and after N_FEATURES, and otherwise 0."""
    indices = np.append(COLUMNS, np.arange(N_FEATURES, actual.shape[-1]))
    assert_allclose(actual[..., indices], expected, atol=atol)
    assert np.count_nonzero(actual) == np.count_nonzero(actual[..., indices])


def round_trip(value):
    return pickle.loads(pickle.dumps(value))


def make_search(**options):
    return sl.LogisticRegressionCV([0.3, 3.0], cv=2, random_state=0, **options)


MODELS = {
    "ridge": sl.LogisticRegression(),
    "lasso": sl.LogisticRegression(l1_ratio=1, standardize=True),
    "bounded": sl.LogisticRegression(lower_bounds=0),
    "search": make_search(l1_ratios=[0, 1]),
    "search_scorer": make_search(scoring="accuracy", fit_intercept=False, standardize=True),
    "search_mean": make_search(refit=False),
    "subset": sl.GroupSparseLogisticRegression(3),
    "subset_cv": sl.GroupSparseLogisticRegressionCV(3, cv=2, random_state=0),
    "subset_bic": sl.GroupSparseLogisticRegressionCV(3, criterion="bic"),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("n_classes", [2, 4])
def test_model_matches_fit_on_used_columns(name, n_classes):
    X_used, X, y = make_data(n_classes)
    expected = clone(MODELS[name]).fit(X_used, y)

    model = round_trip(clone(MODELS[name]).fit(X, y))

    for attribute in ("coef_", "coefs_paths_", "support_", "selection_frequency_"):
        if hasattr(expected, attribute):
            assert_is_expansion(getattr(model, attribute), getattr(expected, attribute))
    assert_allclose(getattr(model, "scores_", 0), getattr(expected, "scores_", 0), atol=1e-6)
    assert_allclose(model.predict_proba(X), expected.predict_proba(X_used), atol=1e-6)
    if hasattr(expected, "result_"):
        assert_is_expansion(model.result_.coef, expected.result_.coef)
        assert_allclose(model.result_.ridge[COLUMNS], expected.result_.ridge)


@pytest.mark.parametrize("name", MODELS)
def test_memory_and_pickle_are_a_fraction_of_dense_coefficients(name, monkeypatch):
    _, X, y = make_data(60)
    dense_bytes = 8 * 60 * N_FEATURES
    monkeypatch.setenv("SOFTLOGIT_MEMORY_LIMIT", str(dense_bytes / 2 / 2**30))

    model = clone(MODELS[name]).fit(X, y)

    assert len(pickle.dumps(model)) < dense_bytes / 50


def test_methods_of_fitted_model_need_no_dense_copy():
    _, X, y = make_data(60)
    model = sl.LogisticRegression(l1_ratio=0.5, warm_start=True).fit(X, y)
    expected = model.predict_proba(X)

    def call_methods():
        assert np.flatnonzero(model.coef_norms_).size <= len(COLUMNS)
        assert len(pickle.dumps(model.result_)) < 100_000
        assert_allclose(model.to_sklearn().predict_proba(X), expected)
        assert_allclose(copy.deepcopy(model).sparsify().densify().predict_proba(X), expected)
        assert model.fit(X, y).n_iter_[0] <= 1

    assert measure_max_allocated_bytes(call_methods) < model.coef_.nbytes / 4


def test_assignment_to_empty_column_affects_predictions_and_pickles():
    _, X, y = make_data(4)
    model = sl.LogisticRegression().fit(X, y)
    assert 0 not in COLUMNS
    model.coef_[2, 0] = 50
    row = sparse.eye_array(1, N_FEATURES)
    assert model.predict(row) == round_trip(model).predict(row) == [2]


def test_legacy_paths_are_keyed_by_class():
    X_used, X, y = make_data(3)
    expected = make_search(use_legacy_attributes=True).fit(X_used, y).coefs_paths_
    model = round_trip(make_search(use_legacy_attributes=True).fit(X, y))
    for label in range(3):
        assert_is_expansion(model.coefs_paths_[label], expected[label])


def test_compact_paths_are_read_only_but_can_be_deleted():
    model = make_search().fit(*make_data(3)[1:])
    with pytest.raises(ValueError, match="read-only"):
        model.coefs_paths_[..., 0] = 1
    del model.coefs_paths_
    assert not hasattr(round_trip(model), "coefs_paths_")


@pytest.mark.parametrize("n_classes", [2, 30])
def test_path_matches_path_on_used_columns(n_classes, monkeypatch):
    X_used, X, y = make_data(n_classes)
    expected = sl.regularization_path(X_used, y, 4)
    monkeypatch.setenv("SOFTLOGIT_MEMORY_LIMIT", str(12 / 1024))

    pickle_bytes = pickle.dumps(sl.regularization_path(X, y, 4))
    path = pickle.loads(pickle_bytes)

    assert len(pickle_bytes) < 100_000
    assert_allclose(path.Cs, expected.Cs)
    assert_is_expansion(path.rows, expected.rows)
    model, expected_model = (p.to_estimator(p.Cs[2]) for p in (path, expected))
    assert_is_expansion(model.coef_, expected_model.coef_)
    assert_allclose(model.result_.lasso[COLUMNS], expected_model.result_.lasso)


def test_size_path_and_sqr_report_original_columns():
    X_used, X, y = make_data(4)
    expected = sl.group_sparse_path(X_used, y, 3)
    assert_is_expansion(round_trip(sl.group_sparse_path(X, y, 3)).coefs, expected.coefs)

    result = sl.sqr(X, y, 2, keep=[0])
    assert_array_equal(result.support, [0, *COLUMNS[sl.sqr(X_used, y, 2).support]])
    assert_array_equal(result.history.support[-1], result.support)


@pytest.mark.parametrize("sizes", [[2], [1, 32]])
def test_search_drops_the_empty_columns_of_groups(sizes, monkeypatch):
    monkeypatch.setenv("SOFTLOGIT_MEMORY_LIMIT", "0.1")
    X_used, X, y = make_data(4)
    groups = np.arange(N_FEATURES) // 2048
    path = sl.group_sparse_path(X, y, sizes, feature_groups=groups)
    expected = sl.group_sparse_path(X_used, y, sizes[:1], feature_groups=groups[COLUMNS])

    assert_is_expansion(path.coefs[0], expected.coefs[0])
    assert_array_equal(path.supports[0], np.isin(groups, groups[COLUMNS][expected.supports[0]]))
    assert path.supports[-1].sum() == 2048 * sizes[-1]


def test_bic_and_frequencies_count_the_empty_columns_of_groups():
    X_used, X, y = make_data(4)
    groups = np.arange(N_FEATURES) // 8
    model = sl.GroupSparseLogisticRegressionCV([2], criterion="bic", feature_groups=groups)
    expected = clone(model).set_params(feature_groups=groups[COLUMNS]).fit(X_used, y)

    model.fit(X, y)

    n_empty = 16 - expected.support_.sum()
    assert expected.scores_.item() - model.scores_.item() == pytest.approx(
        3 * n_empty * np.log(240)
    )
    assert_array_equal(model.selection_frequency_, model.support_)


def test_extended_bic_counts_empty_columns():
    _, X, y = make_data(4)
    bic, extended_bic = (
        sl.GroupSparseLogisticRegressionCV([1], criterion=criterion).fit(X, y).scores_.item()
        for criterion in ("bic", "ebic")
    )
    penalty = compute_ebic_penalty(np.array([1]), N_FEATURES).item()
    assert bic - extended_bic == pytest.approx(penalty)


@pytest.mark.parametrize("use_legacy_attributes", [False, True])
def test_sparsified_search_pickles_only_nonzeros(use_legacy_attributes):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(90, 1000)), np.arange(90) % 3
    X[:, :3] += 2 * np.eye(3)[y]
    model = sl.LogisticRegressionCV(
        [0.05, 0.1, 0.2], l1_ratios=1, use_legacy_attributes=use_legacy_attributes
    ).fit(X, y)
    dense_bytes, expected = model.coef_.nbytes, model.coefs_paths_

    pickle_bytes = pickle.dumps(model.sparsify())

    assert len(pickle_bytes) < dense_bytes
    assert_equal(pickle.loads(pickle_bytes).coefs_paths_, expected)


def test_stored_form_of_compact_array_is_unchanged():
    array = np.array([[0, 2, 0, np.nan], [0, 0, 0, 3]])
    compact = CompactArray.from_dense(array)
    assert_equal(compact.__getstate__(), (4, [1, 3], (2, 2), [0b11010000], [2, np.nan, 3]))
    assert b"compact_array" not in pickle.dumps(compact)
    assert_array_equal(round_trip(compact).to_dense(), array)
