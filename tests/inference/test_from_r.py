"""Compare with R's results for public tables, which are in the directory SOFTLOGIT_DATA."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from cases import get_data_directory
from numpy.testing import assert_allclose

import softlogit as sl

pytestmark = pytest.mark.skipif(get_data_directory() is None, reason="SOFTLOGIT_DATA is not set")
DESIGNS = [{}, {"clusters": "unit"}, {"clusters": "SDMVPSU", "strata": "SDMVSTRA"}]


def load_r_results(name):
    results = json.loads((get_data_directory() / "from_r.json").read_text())[name]
    return results, pd.read_csv(get_data_directory() / f"{name}.csv")


def convert_to_r_names(names):
    """Return `names` as R spells them, without spaces or brackets around levels."""
    changes = {"intercept": "(Intercept)", " ": "", "**": "^", "np.": "", "C(": "factor("}
    names = pd.Series(names).str.replace(r"\[(?:T\.)?(.*?\]?)\]", r"\1", regex=True)
    for our_name, reference in changes.items():
        names = names.str.replace(our_name, reference, regex=False)
    return names.tolist()


def test_coefficients_tests_and_effects_equal_r():
    """The reference fits from R's nnet are accurate to about 1e-6 standard errors."""
    R, data = load_r_results("chile")
    formula = "vote ~ sex * age + I(age**2) + education + region + np.log(income)"
    table = sl.multinom(formula, data, reference="N")
    assert (table.n_observations, table.n_dropped) == (R["n"], len(data) - R["n"])
    assert [table.reference, *table.classes] == R["classes"]
    assert convert_to_r_names(table.terms) == R["terms"]
    assert_allclose((table.coef - R["coef"]) / R["se"], 0, atol=1e-5)
    assert_allclose(table.se, R["se"], rtol=1e-5)
    assert table.loglik == pytest.approx(R["loglik"], abs=1e-8)

    tests, reference = table.anova(), pd.DataFrame(R["type2"]).set_index("term")
    assert convert_to_r_names(tests.index) == reference.index.tolist()
    assert_allclose(tests, reference, rtol=1e-5)

    effects = table.marginal_effects()
    rows = [effects.classes.tolist().index(label) for label in R["classes"]]
    for name, reference in R["ame"].items():
        column = convert_to_r_names(effects.terms).index(name)
        assert_allclose(
            (effects.coef[rows, column] - reference["estimate"]) / reference["se"], 0, atol=1e-5
        )
        assert_allclose(effects.se[rows, column], reference["se"], rtol=1e-5)


@pytest.mark.parametrize("design", range(3))
def test_survey_results_equal_svyglm(design):
    R, data = load_r_results("nhanes")
    # The survey design in R was built from the complete rows only.
    R, data = R["fits"][design], data.dropna().eval("unit = 10 * SDMVSTRA + SDMVPSU")
    formula = "HI_CHOL ~ C(race) + agecat + C(RIAGENDR)"
    table = sl.multinom(formula, data, weights="WTMEC2YR", df_method="residual", **DESIGNS[design])
    assert (convert_to_r_names(table.terms), table.df_residual) == (R["terms"], R["df_residual"])
    assert_allclose(table.coef[0], R["coef"], rtol=1e-7)
    assert_allclose(table.se[0], R["se"], rtol=1e-5)
    assert_allclose(np.log(table.pvalues[0]), np.log(R["p"]), rtol=1e-5)
    F, df, p = table.wald_test("C(race)")
    expected = [R["race_wald_F"][key] for key in ("F", "df", "ddf", "p")]
    assert_allclose([F, *df, p], expected, rtol=1e-5)
    assert_allclose(
        table.anova().loc["C(race)", ["statistic", "df", "df_residual", "p"]], expected, 1e-5
    )


@pytest.mark.parametrize(("design", "errors"), [(0, "se_weights_only"), (2, "se")])
def test_four_class_survey_errors_equal_r(design, errors):
    R, data = load_r_results("nhanes")
    R, formula = R["multinomial"], "race ~ agecat + C(RIAGENDR)"
    table = sl.multinom(formula, data.dropna(), weights="WTMEC2YR", **DESIGNS[design])
    assert (convert_to_r_names(table.terms), list(map(str, table.all_classes))) == (
        R["terms"],
        R["classes"],
    )
    assert_allclose(table.coef, R["coef"], atol=1e-6)
    assert_allclose(table.se, R[errors], rtol=1e-5)


@pytest.mark.parametrize(("cov_type", "errors"), [("auto", "se"), ("HC0", "se_HC0")])
def test_proportions_and_counts_equal_binomial_glm_in_r(cov_type, errors):
    R, data = load_r_results("menarche")
    for table in (
        sl.multinom("I(Menarche / Total) ~ Age", data, weights="Total", cov_type=cov_type),
        sl.multinom("I(Total - Menarche) + Menarche ~ Age", data, cov_type=cov_type),
    ):
        assert_allclose(table.coef[0], R["coef"], rtol=1e-8)
        assert_allclose(table.se[0], R[errors], rtol=1e-5)


def test_firth_profile_intervals_equal_logistf():
    R, data = load_r_results("endometrial")
    table = sl.multinom("HG ~ NV + PI + EH", data, firth=True)
    frame = table.to_frame(method="profile")
    assert convert_to_r_names(table.terms) == R["terms"]
    names = {"coef": "coef", "low": "profile_low", "high": "profile_high", "p": "penalised_lr_p"}
    for our_name, reference in names.items():
        assert_allclose(frame[our_name], R[reference], rtol=1e-6)
    assert_allclose(table.anova().p, R["penalised_lr_p"][1:], rtol=1e-6)
    assert f"{R['profile_high'][1]:.4f}" in table.summary()


@pytest.fixture(scope="module")
def chile():
    """R's diagnostics and effects, with the tables of the same binary and multinomial models."""
    expected = json.loads((Path(__file__).parents[1] / "stored" / "r_effects.json").read_text())
    data = pd.read_csv(get_data_directory() / "chile.csv").dropna()
    data = data.assign(yes=data.vote == "Y", scaled_age=(data.age - 40) / 15)
    binary_table = sl.multinom("yes ~ sex * age + education + region + np.log(income)", data)
    return expected, binary_table, sl.multinom("vote ~ sex * scaled_age + education", data)


def test_diagnostics_equal_glm_and_car(chile):
    expected, table, multinomial_table = chile
    row_values = table.get_influence().assign(
        **{kind: table.get_residuals(kind) for kind in ("response", "pearson", "deviance")}
    )
    for name, values in row_values.items():
        assert_allclose(values.iloc[::300], expected[name], rtol=1e-6)
    assert_allclose(table.get_vif().gvif, expected["vif"], rtol=1e-6)
    assert_allclose(multinomial_table.get_vif().gvif, expected["multinomial_vif"], rtol=1e-6)


def test_subgroup_effects_equal_marginaleffects(chile):
    """R gives only the second of two classes, and gives ratios as their logarithms."""
    expected, table, multinomial_table = chile
    sex_margins = table.margins({"sex": ["F", "M"]}, "region")
    results = {
        "margins": table.margins({"age": [30, 60]}, "sex"),
        "slopes": table.marginal_effects(by="sex"),
        "multinomial_margins": multinomial_table.margins({"education": ["P", "PS", "S"]}, "sex"),
        "multinomial_slopes": multinomial_table.marginal_effects(by="sex"),
    }
    for kind in ("difference", "ratio", "odds_ratio"):
        results[kind] = sex_margins.compare("sex", kind=kind)

    for name, result in results.items():
        actual = np.array([result.coef, result.se])[:, 0 if "multinomial" in name else 1 :]
        if "slopes" in name:
            actual = actual[..., ["age |" in term for term in result.terms]]
        if "ratio" in name:
            actual = np.array([np.log(actual[0]), actual[1] / actual[0]])
        assert_allclose(actual.reshape(2, -1), expected[name], rtol=1e-6, err_msg=name)
