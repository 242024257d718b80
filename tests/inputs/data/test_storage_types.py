"""Uncommon dtypes give the same result as their standard equivalents."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import softlogit as sl

RNG = np.random.default_rng(0)
X = RNG.random((200, 37)) < 0.25
Y = 2 * X[:, 0] + RNG.logistic(size=200) > 1
ROW_MASK = RNG.random(200) < 0.8


def randomize_true_bytes(values):
    """Return an equal bool array whose True bytes are arbitrary. Pillow, for one, stores 255."""
    true_bytes = np.random.default_rng(1).integers(2, 256, values.shape, np.uint8)
    return np.where(values, true_bytes, 0).view(bool)


def make_sparse(values):
    matrix = sparse.csr_array(values)
    matrix.data = randomize_true_bytes(matrix.data)
    return matrix


@pytest.mark.parametrize(
    "convert",
    [
        np.asarray,
        np.asfortranarray,
        lambda X: X.repeat(2, axis=1)[:, ::2],
        pd.DataFrame,
        make_sparse,
    ],
)
@pytest.mark.parametrize(
    "options",
    [{}, {"l1_ratio": 1}, {"standardize": True}, {"penalty_factor": [1] * 36 + [np.inf]}],
    ids=lambda options: "-".join(options),
)
def test_any_nonzero_byte_of_bool_array_is_true(convert, options):
    expected = sl.LogisticRegression(tol=1e-12, **options).fit(1.0 * X, 1 * Y, 1.0 * ROW_MASK)
    features, y, weights = (
        convert(randomize_true_bytes(X)),
        *map(randomize_true_bytes, (Y, ROW_MASK)),
    )

    model = sl.LogisticRegression(tol=1e-12, **options).fit(features, y, weights)

    assert_allclose(model.coef_, expected.coef_, atol=1e-4)
    assert_allclose(model.decision_function(features), X @ model.coef_[0] + model.intercept_)
    assert model.score(features, y, weights) == pytest.approx(
        np.mean((model.predict(X) == Y)[ROW_MASK])
    )


@pytest.mark.parametrize(
    "model",
    [
        sl.FirthLogisticRegression(),
        sl.LogisticRegression(np.inf),
        sl.LogisticRegressionCV([0.1, 1.0], cv=2),
        sl.GroupSparseLogisticRegression(1, keep=randomize_true_bytes(np.arange(4) == 2)),
    ],
    ids=lambda model: type(model).__name__,
)
def test_bool_features_targets_and_masks_equal_floats(model):
    one_hot = np.column_stack([~Y, Y])
    expected = model.fit(1.0 * X[:, :4], 1.0 * one_hot).coef_.copy()
    model.fit(randomize_true_bytes(X[:, :4]), randomize_true_bytes(one_hot))
    assert_allclose(model.coef_, expected, atol=1e-6)


def test_polars_int128_is_read_as_numbers():
    int64_frame = pl.DataFrame(
        {"a": np.arange(200) % 7, "b": 1 * X[:, 0], "group": ["p", "q"] * 100}
    )
    int128_frame = int64_frame.cast({"a": pl.Int128})
    y, weights = (pl.Series(values).cast(pl.Int128) for values in (Y, ROW_MASK))
    for names in (["a"], ["a", "b"], ["a", "b", "group"]):
        model = sl.LogisticRegression().fit(int128_frame[names], y, weights)
        assert_allclose(
            model.coef_, sl.LogisticRegression().fit(int64_frame[names], Y, ROW_MASK).coef_
        )
    assert model.classes_.tolist() == [0, 1]


def test_string_view_is_read_as_text():
    labels = np.where(Y, "yes", "no").tolist()
    string_view_series = pd.Series(labels, dtype=pd.ArrowDtype(pa.string_view()))
    for y in (string_view_series, pa.array(labels, pa.string_view())):
        model = sl.LogisticRegression().fit(X, y)
        assert model.classes_.tolist() == ["no", "yes"]
        assert_array_equal(model.coef_, sl.LogisticRegression().fit(X, Y).coef_)


LONG_NAMES = [f"{index}{'x' * 500}" for index in range(200)]


@pytest.mark.parametrize(
    ("features", "y", "options"),
    [
        (pa.array([{"name": name} for name in LONG_NAMES]), Y, {}),
        (X, LONG_NAMES[:100] * 2, {"class_weight": {"unknown": 2}}),
        (pd.DataFrame(X, columns=LONG_NAMES[:37]), Y, {"penalty_factor": {"unknown": 2}}),
        (pd.DataFrame({"text": [LONG_NAMES[0], LONG_NAMES[0].upper()] * 100}), Y, {}),
    ],
    ids=["struct_column", "class_weight", "penalty_factor", "spelling"],
)
def test_error_message_length_is_bounded(features, y, options):
    with pytest.raises(ValueError, match=r"(?s)^.{1,1000}$"):
        sl.LogisticRegression(**options).fit(features, y)
