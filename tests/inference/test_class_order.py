"""Offsets, references and the columns of predictions follow one order of the classes."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import softlogit as sl

RNG = np.random.default_rng(0)
X, NOISE = RNG.normal(size=(2, 500))
OFFSET = X + NOISE
IS_CASE = 0.5 * X + OFFSET + RNG.logistic(size=500) > 0
LABELS = np.where(IS_CASE, "case", "control")
CATEGORIES = pd.Categorical(LABELS, ["control", "case"])
DATA = pd.DataFrame({"x": X, "o": OFFSET, "case": 1 * IS_CASE, "control": 1 * ~IS_CASE})
EXPECTED = sm.Logit(1 * IS_CASE, sm.add_constant(X), offset=OFFSET).fit(disp=0)


@pytest.mark.parametrize("firth", [False, True])
@pytest.mark.parametrize(
    ("outcome", "y", "reference"),
    [
        ("y", CATEGORIES, None),
        ("y", LABELS, "control"),
        ("y", pd.Categorical(LABELS), "control"),
        ("C(y, Treatment('control'))", LABELS, None),
        ("control + case", LABELS, None),
        ("case + control", LABELS, "control"),
    ],
)
def test_vector_offset_is_added_to_reported_log_odds(outcome, y, reference, firth):
    data = DATA.assign(y=y)

    table = sl.multinom(f"{outcome} ~ x", data, offset="o", reference=reference, firth=firth)

    tolerance = 0.02 if firth else 1e-7
    assert table.classes.tolist() == ["case"]
    assert_allclose(table.coef[0], EXPECTED.params, atol=tolerance)
    column = table.all_classes.tolist().index("case")
    restored_table = pickle.loads(pickle.dumps(table))
    assert_allclose(
        restored_table.predict_intervals(data)[0][:, column], EXPECTED.predict(), atol=tolerance
    )
    assert_allclose(restored_table.attach_data(data).margins().coef, table.margins().coef)


def test_matrix_offset_must_name_classes_if_y_declares_another_order():
    data, offset = DATA.assign(y=CATEGORIES), pd.DataFrame({"control": 0.0, "case": OFFSET})
    table = sl.multinom("y ~ x", data, offset=offset)
    assert_allclose(table.coef[0], EXPECTED.params)
    for call in (
        lambda: sl.multinom("y ~ x", data, offset=offset.to_numpy()),
        lambda: table.predict(data, offset.to_numpy()),
    ):
        with pytest.raises(ValueError, match="column names are the classes"):
            call()


def test_infer_rejects_vector_offset_on_default_reference_class():
    model = sl.LogisticRegression(np.inf).fit(X[:, None], CATEGORIES, offset=-OFFSET)
    with pytest.raises(ValueError, match="log odds of 'control'"):
        sl.infer(model, X[:, None], CATEGORIES, offset=-OFFSET)

    table = sl.infer(model, X[:, None], CATEGORIES, offset=-OFFSET, reference="control")

    assert_allclose(table.coef[0], EXPECTED.params)
    assert_allclose(table.predict_intervals(X[:, None], -OFFSET)[0][:, 0], EXPECTED.predict())


def test_first_column_of_frame_y_is_reference_of_infer():
    y = DATA[["control", "case"]]
    table = sl.infer(sl.LogisticRegression(np.inf).fit(DATA[["x"]], y), DATA[["x"]], y)
    assert table.reference == "control"
    assert_allclose(table.coef[0], sm.Logit(y.case, sm.add_constant(X)).fit(disp=0).params)


def test_class_without_weight_is_not_the_reference():
    data = DATA.assign(y=np.where(np.arange(500) < 5, "a", LABELS))
    model = sl.LogisticRegression(np.inf).fit(data[["x"]], data.y, data.y != "a")
    assert sl.infer(model, data[["x"]], data.y, data.y != "a").reference == "case"
    with pytest.raises(ValueError, match="class with positive total weight"):
        sl.infer(model, data[["x"]], data.y, data.y != "a", reference="a")
