"""`predict_top_k` and hashed features in `MultilabelLogisticRegression`."""

import pickle

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from softlogit.estimators.multilabel import MultilabelLogisticRegression

X, CLASSES = reference.make_dataset(200, 4, 5)
LABELS = np.c_[X > 0.5, CLASSES == 0]


@pytest.mark.parametrize("Y", [LABELS, CLASSES, CLASSES > 1], ids=["labels", "classes", "binary"])
def test_top_k_matches_predict_proba(Y):
    model = MultilabelLogisticRegression().fit(X, Y)
    probabilities = model.predict_proba(X)
    order = np.argsort(-probabilities, axis=1)[:, :2]

    labels, top_probabilities = model.predict_top_k(X, 2)

    assert_array_equal(labels, model.classes_[order])
    assert_allclose(top_probabilities, np.take_along_axis(probabilities, order, axis=1))


def test_memory_excludes_empty_columns(monkeypatch):
    Y = np.tile(LABELS, 10)
    used = sparse.csr_array(X)
    hashed = sparse.csr_array((used.data, 1000 * used.indices, used.indptr), shape=(200, 2**16))
    expected = MultilabelLogisticRegression(tol=1e-10).fit(X, Y)
    monkeypatch.setenv("SOFTLOGIT_MEMORY_LIMIT", str(12 / 1024))

    model = MultilabelLogisticRegression(tol=1e-10).fit(hashed, Y)

    assert len(pickle.dumps(model)) < 20_000
    assert_allclose(model.predict_proba(hashed), expected.predict_proba(X), atol=1e-4)
