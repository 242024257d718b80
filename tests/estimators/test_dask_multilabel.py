"""Tests of `MultilabelLogisticRegression` on Dask data, against its fits in memory."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from dask_cluster import interrupt_in_round, kill_worker_in_round, record_rounds, to_uneven_chunks
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import softlogit as sl

Model = sl.MultilabelLogisticRegression
RNG = np.random.default_rng(0)
X = RNG.normal(size=(300, 6)) * (RNG.random((300, 6)) < 0.25)
Y = (X @ RNG.normal(size=(6, 20)) + RNG.logistic(size=(300, 20)) > 1).astype(np.int8)
Y[:, 4] = 0
# Sorting leaves some chunks with only one value of the first label.
X, Y = X[Y[:, 0].argsort()], Y[Y[:, 0].argsort()]
WEIGHTS = RNG.integers(4, size=300).astype(float)


def assert_same_fit(actual, expected):
    assert_array_equal(actual.classes_, expected.classes_)
    assert_array_equal(actual.result_.status, expected.result_.status)
    assert_allclose(actual.result_.objective, expected.result_.objective, rtol=2e-6)
    assert_allclose(actual.coef_, expected.coef_, atol=1e-2)


@pytest.mark.parametrize("to_matrix", [np.asarray, sparse.csr_array])
def test_labels_use_common_rounds(client, to_matrix):
    X_dask, Y_dask = to_uneven_chunks(to_matrix(X)), to_uneven_chunks(to_matrix(Y))
    expected = Model(class_weight="balanced").fit(X, Y, WEIGHTS)

    with record_rounds() as rounds:
        model = Model(class_weight="balanced").fit(X_dask, Y_dask, WEIGHTS)

    assert_same_fit(model, expected)
    assert len(rounds) < 30
    assert_allclose(model.predict_proba(X_dask).compute(), model.predict_proba(X))
    assert_array_equal(model.predict(X_dask).compute(), model.predict(X), strict=True)
    assert model.score(X_dask, Y_dask, WEIGHTS) == pytest.approx(model.score(X, Y, WEIGHTS))


@pytest.mark.parametrize(
    ("options", "labels"),
    [
        ({"standardize": True}, Y),
        ({"standardize": True, "class_weight": {1: 3.0}}, Y[:, :2]),
        ({"l1_ratio": 1.0}, Y[:, :2]),
        ({}, Y[:, :1]),
        ({}, Y[:, :2].sum(axis=1)),
    ],
)
def test_options_match_fit_in_memory(options, labels):
    model = Model(**options).fit(to_uneven_chunks(X), to_uneven_chunks(labels), WEIGHTS)
    assert_same_fit(model, Model(**options).fit(X, labels, WEIGHTS))


def test_frame_with_factors():
    features, names = ["a", "b", "area"], ["urgent", "billing", "spam"]
    table = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "area": pd.Categorical(list("xyz") * 100)})
    table[names] = Y[:, :3].astype(bool)
    frame = dd.from_pandas(table, 3)

    model = Model().fit(frame[features], frame[names])

    assert_same_fit(model, Model().fit(table[features], table[names]))
    predictions = model.predict(frame[features]).compute()
    assert list(predictions) == names
    assert_array_equal(predictions, model.predict(table[features]))
    expected_score = model.score(table[features], table[names])
    assert model.score(frame[features], frame[names[::-1]]) == pytest.approx(expected_score)


def test_invalid_value_names_its_label():
    labels = Y.copy()
    labels[250, 3] = 2
    with pytest.raises(ValueError, match=r"got 2 for the label 3, in row \d+ of a chunk"):
        Model().fit(to_uneven_chunks(X), to_uneven_chunks(labels))


def test_fit_recovers_from_a_killed_worker_and_stops_at_an_interrupt(client):
    X_dask = da.from_array(X, (75, 6)).persist()
    with interrupt_in_round(client, 5):
        Model().fit(X_dask, Y)
    with kill_worker_in_round(client, 5):
        model = Model().fit(X_dask, Y)
    assert_same_fit(model, Model().fit(X, Y))
