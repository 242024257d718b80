"""`predict_top_k` agrees with a full sort of the scores, without storing them all."""

import tracemalloc

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import softmax
from sklearn.exceptions import NotFittedError

import softlogit as sl
from softlogit.kernels.data.top_k import select_top_k

X, Y = reference.make_dataset(200, 4, 5)
LABELS = np.array(list("vwxyz"))[Y]


def make_model(n_features, n_classes):
    """Return a model with random coefficients, in the layout that a fit stores."""
    model = sl.LogisticRegression(n_threads=2)
    model.classes_ = np.arange(n_classes)
    model.coef_ = np.random.default_rng(0).normal(size=(n_classes, n_features))
    model.intercept_ = np.zeros(n_classes)
    return model.densify()


def assert_matches_full_sort(top_k, classes, probabilities):
    order = np.argsort(-probabilities, axis=1, kind="stable")[:, : top_k[0].shape[1]]
    assert_array_equal(top_k[0], classes[order])
    assert_allclose(top_k[1], np.take_along_axis(probabilities, order, axis=1), rtol=1e-9)


@pytest.mark.parametrize("k", [1, 2, 3, 8, 39, 40])
def test_kernel_matches_stable_sort_with_ties(k):
    scores = np.random.default_rng(k).integers(12, size=(3000, 40)).astype(float)
    table = np.empty((3000, 2 * k))
    select_top_k(scores, table, 3)
    assert_matches_full_sort((table[:, k:], table[:, :k]), np.arange(40), scores)


@pytest.mark.parametrize(
    "model",
    [
        sl.LogisticRegression(),
        sl.LogisticRegressionCV([1.0], cv=2),
        sl.FirthLogisticRegression(),
        sl.GroupSparseLogisticRegression(2),
        sl.GroupSparseLogisticRegressionCV([2], cv=2),
    ],
    ids=lambda model: type(model).__name__,
)
@pytest.mark.parametrize("y", [LABELS, Y > 1], ids=["multiclass", "binary"])
def test_estimator_matches_predict_proba(model, y):
    classes, probabilities = model.fit(X, y).predict_top_k(X, 2)
    assert classes.shape == probabilities.shape == (200, 2)
    assert_matches_full_sort((classes, probabilities), model.classes_, model.predict_proba(X))
    assert_array_equal(classes[:, 0], model.predict(X))


@pytest.mark.parametrize("convert", [np.asarray, np.asfortranarray, sparse.csr_array])
@pytest.mark.parametrize("is_sparsified", [False, True])
@pytest.mark.parametrize("n_rows", [1, 2500])
def test_blocks_with_offset_match_numpy(convert, is_sparsified, n_rows):
    rng = np.random.default_rng(1)
    model = make_model(60, 300)
    X = rng.normal(size=(n_rows, 60)) * (rng.random((n_rows, 60)) < 0.2)
    offset = rng.normal(size=(n_rows, 300))
    expected = softmax(X @ model.coef_.T + offset, axis=1)

    top_k = (model.sparsify() if is_sparsified else model).predict_top_k(convert(X), 4, offset)

    assert_matches_full_sort(top_k, model.classes_, expected)


def test_order_is_preserved_where_probabilities_underflow():
    model = make_model(4, 6)
    classes, probabilities = model.predict_top_k(1e6 * X, 6)
    assert_array_equal(classes, np.argsort(-X @ model.coef_.T, axis=1))
    assert not probabilities[:, -1].any()


def test_memory_is_a_fraction_of_all_scores():
    model, X = make_model(4, 500), np.random.default_rng(0).normal(size=(20_000, 4))
    tracemalloc.start()
    model.predict_top_k(X, 3)
    max_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert max_bytes < 8 * 20_000 * 500 / 10


def test_dask_input_gives_lazy_arrays():
    frame = pd.DataFrame(X).add_prefix("x").assign(area=["a", "b"] * 100)
    pairs = (X, da.from_array(X, ((150, 0, 50), 4))), (frame, dd.from_pandas(frame, 3))
    for features, lazy_features in pairs:
        model = sl.LogisticRegression().fit(features, LABELS)
        top_k = model.predict_top_k(lazy_features, 3)
        assert all(isinstance(array, da.Array) for array in top_k)
        assert_matches_full_sort(
            dask.compute(*top_k), model.classes_, model.predict_proba(features)
        )


@pytest.mark.parametrize("k", [0, -1, 7, 2.5, True, None])
def test_invalid_k_raises(k):
    with pytest.raises((TypeError, ValueError), match=r"^k must"):
        make_model(4, 6).predict_top_k(X, k)


def test_nan_in_last_block_and_unfitted_model_raise():
    X = np.ones((5000, 4))
    X[-1, 2] = np.nan
    with pytest.raises(ValueError, match="NaN, in column 2"):
        make_model(4, 300).predict_top_k(X, 1)
    with pytest.raises(NotFittedError):
        sl.LogisticRegression().predict_top_k(X, 1)


def test_scorer_can_call_predict_top_k():
    def score_top_1(model, X, y):
        return np.mean(model.predict_top_k(X, 1)[0][:, 0] == y)

    actual, expected = (
        sl.LogisticRegressionCV([1.0], cv=2, scoring=scoring, random_state=0).fit(X, Y).scores_
        for scoring in (score_top_1, "accuracy")
    )
    assert_allclose(actual, expected)
