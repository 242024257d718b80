"""Test the storage of coefficients: shared with the result, sparse, or assigned by the user."""

import copy
import gc
import io
import pickle
import tracemalloc

import joblib
import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, special

import softlogit as sl
from softlogit.estimators import base

N_HASHED_FEATURES = 2**16


def make_hashed_dataset(K):
    X, y = reference.make_dataset(100, 6, K)
    X = sparse.csr_array(X)
    return sparse.csr_array(
        (X.data, X.indices * 9973 + 5, X.indptr), shape=(100, N_HASHED_FEATURES)
    ), y


@pytest.mark.parametrize("K", [2, 3])
@pytest.mark.parametrize("options", [{}, {"l1_ratio": 0.5, "standardize": True}])
def test_wide_model_pickles_coefficients_once_and_restores_result(K, options, monkeypatch):
    X, y = make_hashed_dataset(K)
    model = sl.LogisticRegression(**options).fit(X, y)
    with monkeypatch.context() as patch:
        patch.setattr(base, "MIN_PACKED_COEF_COUNT", np.inf)
        unpacked_model = sl.LogisticRegression(**options).fit(X, y)
    format_3_model = sl.LogisticRegression()
    format_3_model.__setstate__({**vars(unpacked_model), "_format_version": 3})
    coef_bytes = model.coef_.nbytes

    for convert, max_coef_bytes in (
        (copy.copy, coef_bytes),
        (type(model).sparsify, 0),
        (type(model).densify, coef_bytes),
    ):
        for converted_model in (convert(model), convert(format_3_model)):
            file = io.BytesIO()
            joblib.dump(converted_model, file)
            pickle_bytes = pickle.dumps(converted_model)
            assert max(len(pickle_bytes), file.tell()) < max_coef_bytes + 5000
            results = (
                converted_model.result_,
                pickle.loads(pickle_bytes).result_,
                copy.deepcopy(converted_model.result_),
            )
            for result in results:
                for name in ("coef", "intercept", "ridge", "lasso", "status"):
                    assert np.array_equal(
                        getattr(result, name), getattr(unpacked_model.result_, name)
                    )
    assert not hasattr(model.result_, "coefs")


def count_traced_array_bytes():
    """Count only arrays, because imports and other threads allocate Python objects at any time."""
    traces = tracemalloc.take_snapshot().traces
    return sum(trace.size for trace in traces if trace.domain == np.lib.tracemalloc_domain)


@pytest.mark.parametrize("K", [2, 3])
def test_model_holds_one_copy_of_coefficients_and_sparsify_frees_it(K):
    X, y = make_hashed_dataset(K)
    sl.LogisticRegression(l1_ratio=1).fit(X, y)
    tracemalloc.start()
    try:
        model = sl.LogisticRegression(l1_ratio=1).fit(X, y)
        gc.collect()
        assert count_traced_array_bytes() < 1.2 * model.coef_.nbytes
        model.sparsify()
        assert count_traced_array_bytes() < N_HASHED_FEATURES
    finally:
        tracemalloc.stop()


def test_assigning_coef_does_not_change_result():
    model = sl.LogisticRegression().fit(*make_hashed_dataset(3))
    fitted_coef = model.coef_.copy()

    model.coef_ = 2 * model.coef_
    restored_model = pickle.loads(pickle.dumps(model.sparsify()))

    assert_array_equal(restored_model.result_.coef, fitted_coef)
    assert_array_equal(restored_model.coef_.toarray(), 2 * fitted_coef)


@pytest.mark.parametrize("K", [2, 3])
@pytest.mark.parametrize("coef_type", [np.array, sparse.csr_array, sparse.csr_matrix])
@pytest.mark.parametrize("container", [np.array, sparse.csr_array])
def test_prediction_on_few_rows_does_not_copy_assigned_coef(K, coef_type, container):
    rng, n_outputs = np.random.default_rng(K), K if K > 2 else 1
    coef = rng.normal(size=(n_outputs, N_HASHED_FEATURES)) * (
        rng.random((n_outputs, N_HASHED_FEATURES)) < 0.01
    )
    coef[1:2] = 0
    coef[:, :2] = 0
    coef[0, -1] = 1
    X = rng.normal(size=(2, N_HASHED_FEATURES)) * (rng.random((2, N_HASHED_FEATURES)) < 0.01)
    X[0, -1], X[1] = 1, 0
    model, offset = sl.LogisticRegression(), rng.normal(size=(2, n_outputs))
    model.coef_, model.intercept_, model.classes_ = (
        coef_type(coef),
        [0.5] * n_outputs,
        list("abc")[:K],
    )
    logits = X @ coef.T + 0.5 + offset
    logits = logits if K > 2 else np.hstack([0 * logits, logits])
    rows = container(X)

    assert_allclose(model.predict_proba(rows, offset), special.softmax(logits, axis=1))
    assert model.predict(rows, offset).tolist() == ["abc"[k] for k in logits.argmax(axis=1)]
    assert_allclose(model.decision_function(rows[1:]), 0.5)

    row = rows[:1]
    tracemalloc.start()
    model.predict_proba(row)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < coef.nbytes / 2

    X[0, 1] = np.nan
    with pytest.raises(ValueError, match="NaN, in column 1"):
        model.predict(container(X))


@pytest.mark.parametrize("K", [2, 3])
@pytest.mark.parametrize("coef_type", [np.ndarray.tolist, sparse.csr_array, np.squeeze])
def test_assigned_coefficients_support_prediction_and_warm_start(K, coef_type):
    X, y = reference.make_dataset(n_classes=K)
    reference_model, model = (
        sl.LogisticRegression().fit(X, y),
        sl.LogisticRegression(warm_start=True),
    )
    model.coef_, model.intercept_ = (
        coef_type(reference_model.coef_),
        reference_model.intercept_.tolist(),
    )
    restored_model = pickle.loads(pickle.dumps(model))

    assert model.fit(X, y).result_.history.objective[0] == pytest.approx(
        reference_model.result_.objective
    )
    restored_model.classes_ = list(range(K))
    assert restored_model.score(X, y) == reference_model.score(X, y)
    assert_allclose(restored_model.to_sklearn().predict_proba(X), reference_model.predict_proba(X))


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"coef_": np.ones((4, 6))}, "4 rows for 3 classes"),
        ({"coef_": np.full((3, 6), np.nan)}, "NaN"),
        ({"coef_": np.ones((3, 6)), "intercept_": [1, 2]}, "intercept_ has shape"),
        ({"coef_": "ones"}, "matrix of real numbers"),
    ],
)
def test_invalid_warm_start_raises(attributes, message):
    model = sl.LogisticRegression(warm_start=True)
    vars(model).update(attributes)
    with pytest.raises(ValueError, match=message):
        model.fit(*reference.make_dataset())
