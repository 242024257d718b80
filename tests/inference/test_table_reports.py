"""Test the statistics and notes that a table reports in addition to its coefficients."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import softlogit as sl


def test_firth_attributes_and_exports_agree_with_summary():
    exposure = 1 * (np.arange(60) < 5)
    y = np.maximum(exposure, np.random.default_rng(0).random(60) < 0.35)
    table = sl.multinom("y ~ exposed", {"exposed": exposure, "y": y}, firth=True)
    expected = table.to_frame(method="profile")

    pd.testing.assert_frame_equal(table.to_frame(), expected)
    assert_allclose(
        np.c_[table.z[0], table.pvalues[0], table.conf_int()[0]],
        expected[["z", "p", "low", "high"]],
    )
    assert f"{table.pvalues[0, 1]:.4f}" in table.summary()
    assert table.pvalues[0, 1] < 0.05 < table.to_frame(method="wald").p.iloc[1]


@pytest.mark.parametrize("is_overdispersed", [False, True])
@pytest.mark.parametrize("outcome", ["no + yes", "I(yes / 200)"])
def test_deviance_and_dispersion_of_counts_equal_binomial_glm(outcome, is_overdispersed):
    rng = np.random.default_rng(0)
    events = rng.binomial(200, rng.beta(2, 2, 30) if is_overdispersed else np.full(30, 0.4))
    data = pd.DataFrame({"x": rng.normal(size=30), "yes": events, "no": 200 - events, "n": 200})
    expected = sm.GLM(data[["yes", "no"]], sm.add_constant(data.x), sm.families.Binomial()).fit()

    table = sl.multinom(f"{outcome} ~ x", data, weights=None if "+" in outcome else "n")

    assert table.deviance == pytest.approx(expected.deviance)
    assert table.dispersion == pytest.approx(expected.pearson_chi2 / expected.df_resid)
    assert f"Deviance {expected.deviance:.4f} on 28 degrees" in table.summary()
    assert ("overdispersed" in table.summary()) == is_overdispersed


@pytest.mark.parametrize("clusters", [None, np.arange(200) % 40 / 10])
def test_wald_test_names_the_terms_that_it_covers(clusters):
    rng = np.random.default_rng(0)
    data = {
        "x": rng.normal(size=200),
        "g": rng.integers(3, size=200),
        "y": rng.integers(2, size=200),
    }
    table = sl.multinom("y ~ x * C(g) + I(x**2)", data, clusters=clusters)

    test = pickle.loads(pickle.dumps(table.wald_test(["x", "g"])))

    assert test.terms == ("x", "C(g)[T.1]", "C(g)[T.2]")
    assert "terms=('x', " in repr(test)
    assert test == (test.statistic, test.df, test.pvalue)


@pytest.mark.parametrize("derived_column", ["age**2 / 1000", "log(age)", "age * dose / 10"])
def test_effects_reject_derived_column_that_was_rounded(derived_column):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"age": rng.uniform(18, 80, 300), "dose": rng.uniform(1, 5, 300)})
    data = data.assign(y=rng.integers(2, size=300), extra=data.eval(derived_column).round(2))
    with pytest.raises(ValueError, match="power, product or logarithm"):
        sl.multinom("y ~ age + dose + extra", data).marginal_effects()
    data["extra"] = data.age + rng.normal(0, 0.1, 300)
    assert np.isfinite(sl.multinom("y ~ age + dose + extra", data).marginal_effects().se).all()


def test_contrast_rejects_name_shared_with_intercept():
    table = sl.multinom("y ~ intercept", {"intercept": [1, 2, 3, 4], "y": [0, 1, 0, 1]})
    with pytest.raises(ValueError, match="ambiguous"):
        table.contrast({"intercept": 1})
