"""Tests of SOFTLOGIT_MEMORY_LIMIT, and of the errors of calls that would exceed it."""

import tracemalloc

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose
from scipy import sparse

import softlogit as sl

# Some inputs deliberately have one class per row.
pytestmark = pytest.mark.filterwarnings("ignore:The number of unique classes")


def make_wide_dataset(n_rows, n_features=10**6):
    return sparse.eye_array(n_rows, n_features, format="csr"), np.arange(n_rows)


def make_covering_dataset(n_rows, n_features=10**6):
    """Return a sparse X with one entry in every column, so that no fit can drop a column."""
    columns = np.arange(n_features)
    return sparse.csr_array((np.ones(n_features), (columns % n_rows, columns))), np.arange(n_rows)


def predict_oversized_input():
    model = sl.LogisticRegression().fit(*reference.make_dataset(n_classes=4))
    model.predict_proba(np.broadcast_to(0.0, (10**10, model.n_features_in_)))


# Each key is a part of the expected error message.
OVERSIZED_CALLS = {
    "A Hessian of 2,000,000 rows": lambda: sl.CrossEntropy(*make_wide_dataset(2)).hessian(
        np.zeros((2, 10**6))
    ),
    "A Hessian block of": lambda: sl.CrossEntropy(*make_wide_dataset(2)).hessian_block(
        np.zeros((2, 10**6)), 0, 1
    ),
    "A Gram matrix": lambda: sl.bohning_bound(make_wide_dataset(2)[0]),
    "1,000,000 features and 1,000 classes": lambda: sl.LogisticRegression().fit(
        *make_covering_dataset(1000)
    ),
    "100,000 features and 1,000 classes": lambda: sl.LogisticRegression().fit(
        np.broadcast_to(np.uint8(1), (1000, 10**5)), np.arange(1000)
    ),
    "100,000 classes": lambda: sl.LogisticRegression().fit(*make_wide_dataset(10**5, 3)),
    "The call to check_existence would take at least": lambda: sl.check_existence(
        *make_wide_dataset(10**5, 3)
    ),
    "X of shape": lambda: sl.LogisticRegression().fit(*make_wide_dataset(2, 2**31 - 1)),
    "A dense copy": lambda: sl.log_loss(make_wide_dataset(10**5, 10**5)[0], np.full(10**5, 0.5)),
    "100,000 models": lambda: sl.regularization_path(*make_covering_dataset(3, 10**4), 10**5),
    "500,000 models": lambda: sl.LogisticRegressionCV(10**5).fit(
        make_covering_dataset(30, 10**4)[0], np.arange(30) % 3
    ),
    "50,000 models": lambda: sl.group_sparse_path(*make_covering_dataset(3, 50_000), 50_000),
    "An output array of shape": predict_oversized_input,
}


@pytest.mark.parametrize("message", OVERSIZED_CALLS)
def test_oversized_call_raises_before_allocating(message, monkeypatch):
    monkeypatch.setenv("SOFTLOGIT_MEMORY_LIMIT", "4")
    tracemalloc.start()
    try:
        with pytest.raises(sl.MemoryLimitError, match=f"{message}.* GiB, and the limit is 4 GiB"):
            OVERSIZED_CALLS[message]()
        assert tracemalloc.get_traced_memory()[1] < 2**27
    finally:
        tracemalloc.stop()


def test_environment_variable_sets_memory_limit(monkeypatch):
    X, y = reference.make_dataset(100, 300, 3)
    loss = sl.CrossEntropy(X, y)
    W = np.zeros((3, 300))

    monkeypatch.setenv("SOFTLOGIT_MEMORY_LIMIT", "0.005")
    with pytest.raises(MemoryError, match=r"900 rows would take 0\.009\d* GiB"):
        loss.hessian(W)

    monkeypatch.setenv("SOFTLOGIT_MEMORY_LIMIT", "0.01")
    assert loss.hessian(W).shape == (900, 900)
    assert sl.build_info()["memory_limit"] == 0.01


@pytest.mark.parametrize("setting", ["0", "-1", "nan", "4GB"])
def test_invalid_memory_limit_raises(setting, monkeypatch):
    monkeypatch.setenv("SOFTLOGIT_MEMORY_LIMIT", setting)
    with pytest.raises(ValueError, match="SOFTLOGIT_MEMORY_LIMIT must be"):
        sl.build_info()


@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_fit_stays_within_low_memory_limit(l1_ratio, monkeypatch):
    X, y = reference.make_dataset(3000, 150, 8)
    model = sl.LogisticRegression(100, l1_ratio=l1_ratio)
    objective = model.fit(X, y).result_.objective
    monkeypatch.setenv("SOFTLOGIT_MEMORY_LIMIT", "0.008")

    tracemalloc.start()
    try:
        assert_allclose(model.fit(X, y).result_.objective, objective, rtol=1e-6)
        assert tracemalloc.get_traced_memory()[1] < 0.008 * 2**30
    finally:
        tracemalloc.stop()
