"""Test the objects that pickle format 6 added, against samples that must never change."""

import pickle
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import softlogit as sl

pytestmark = pytest.mark.filterwarnings("ignore:.*Cs:UserWarning")

ROWS = np.arange(60)
LABELS = ROWS % 3
HASHED_X = sparse.csr_array(
    (np.ones(120), (ROWS.repeat(2), 1000 * np.c_[LABELS, 3 + ROWS % 7].ravel())), shape=(60, 2**16)
)
FRAME = pd.DataFrame({"x": np.cos(ROWS), "z": np.sin(3 * ROWS), "area": list("ab") * 30})
VECTOR_FRAME = FRAME.assign(vector=list(np.cos(np.outer(ROWS, [2, 4, 5]))))
TAGS = pd.DataFrame({"odd": ROWS % 2 == 1, "high": np.cos(ROWS) > 0.3, "never": ROWS < 0})
BOUNDS = {"lower_bounds": {"x": 0.25}, "upper_bounds": {"z": 0}}


def fit_path_estimator(path):
    return path.to_estimator(path.Cs[-1])


def compute_margins():
    table = sl.multinom("y ~ x + area", FRAME.assign(y=LABELS))
    return table.margins(at={"x": [0, 1]}, by="area")


# Each entry has the function that created the sample, and the X of its predictions.
MODELS = {
    "hashed_cv_6": (
        partial(sl.LogisticRegressionCV([0.5, 2.0], cv=2, random_state=0).fit, HASHED_X, LABELS),
        HASHED_X,
    ),
    "hashed_path_6": (partial(sl.regularization_path, HASHED_X, LABELS, 3), HASHED_X),
    "vectors_6": (partial(sl.LogisticRegression().fit, VECTOR_FRAME, LABELS), VECTOR_FRAME),
    "bounded_6": (partial(sl.LogisticRegression(**BOUNDS).fit, FRAME, LABELS), FRAME),
    "bounded_path_6": (partial(sl.regularization_path, FRAME, LABELS, [1, 5], **BOUNDS), FRAME),
    "multilabel_6": (partial(sl.MultilabelLogisticRegression().fit, FRAME, TAGS), FRAME),
}


def load_sample(name):
    return pickle.loads((Path(__file__).parent / "stored" / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize("name", MODELS)
def test_stored_model_predicts_like_new_fit(name):
    fit_model, X = MODELS[name]
    stored_model, expected = load_sample(name), fit_model()
    if isinstance(expected, sl.RegularizationPath):
        assert_allclose(stored_model.coefs, expected.coefs, atol=1e-2)
        stored_model, expected = fit_path_estimator(stored_model), fit_path_estimator(expected)

    assert vars(stored_model).keys() == vars(expected).keys()
    assert_array_equal(stored_model.classes_, expected.classes_)
    assert_allclose(stored_model.result_.objective, expected.result_.objective, rtol=1e-6)
    assert_allclose(stored_model.predict_proba(X), expected.predict_proba(X), atol=1e-3)


def test_stored_margins_keep_covariance_and_settings():
    stored_margins, expected = load_sample("margins_6"), compute_margins()

    assert repr(stored_margins) == repr(expected)
    assert_allclose(stored_margins.cov, expected.cov, rtol=1e-5, atol=1e-12)
    assert repr(stored_margins.compare("x")) == repr(expected.compare("x"))
