"""Effects and margins of a formula whose variables were computed before the fit."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import softlogit as sl


def make_frame():
    rng = np.random.default_rng(0)
    level, age, pay = rng.integers(3, size=500), rng.uniform(18, 70, 500), rng.lognormal(size=500)
    frame = pd.DataFrame(
        {"age": age, "pay": pay, "level": level, "area": rng.choice(["n", "s"], 500)}
    )
    frame[["a", "b", "c"]] = np.eye(3, dtype=int)[level]
    return frame.assign(y=(rng.random(500) < np.array([0.2, 0.6, 0.9])[level]) * 1)


DATA = make_frame()
RATES = DATA.groupby("level").y.mean().to_numpy()


@pytest.mark.parametrize(
    ("terms", "derived_column"),
    [
        ("age + derived", DATA.age**2),
        ("scale(age) + scale(derived)", DATA.age**3),
        ("bs(pay, df=4) + derived", np.log(DATA.pay)),
        ("age + pay + derived", DATA.age * DATA.pay),
        ("age + area + derived", DATA.age * (DATA.area == "s")),
        ("np.log(pay) + derived", np.log(DATA.pay) ** 2),
    ],
)
def test_precomputed_column_is_rejected(terms, derived_column):
    table = sl.multinom(f"y ~ {terms}", DATA.assign(derived=derived_column))
    for call in (table.marginal_effects, lambda: table.margins({"derived": 1})):
        with pytest.raises(ValueError, match=r"'(scale\()?derived"):
            call()


def test_powers_and_products_in_the_formula_are_accepted():
    table = sl.multinom("y ~ age * area + I(age**2) + pay + np.log(pay) + I(age * pay)", DATA)
    assert np.isfinite(table.marginal_effects().se).all()


@pytest.mark.parametrize("terms", ["b + c", "C(b) + C(c)"])
def test_exclusive_indicators_are_one_factor(terms):
    table = sl.multinom(f"y ~ {terms}", DATA)
    effects = table.marginal_effects()
    assert_allclose(effects.coef[1], RATES[1:] - RATES[0])
    assert "'b', 'c' are taken as the levels" in effects.summary()
    assert_allclose(table.margins({"b": 1}).coef[1], RATES[1])


def test_complete_set_of_indicators_has_a_base():
    effects = sl.multinom("y ~ 0 + a + b + c", DATA).marginal_effects()
    assert effects.status[1].tolist() == ["reference", "finite", "finite"]
    assert_allclose(effects.coef[1, 1:], RATES[1:] - RATES[0])


@pytest.mark.parametrize("options", [{"factors": [["b"], ["c"]]}, {"discrete": False}])
def test_options_act_as_on_a_bare_matrix(options):
    X = DATA[["age", "b", "c"]]
    model = sl.LogisticRegression(C=np.inf).fit(X, DATA.y)
    expected = sl.infer(model, X, DATA.y).marginal_effects(**options)
    actual = sl.multinom("y ~ age + b + c", DATA).marginal_effects(**options)
    assert_allclose((actual.coef, actual.se), (expected.coef, expected.se), rtol=1e-6)
