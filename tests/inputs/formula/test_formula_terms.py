"""Formula fits match scikit-learn fits on explicitly constructed design columns."""

from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

import softlogit as sl

ROW_COUNT = 300


def make_frame():
    rng = np.random.default_rng(0)
    x, z = rng.normal(size=(2, ROW_COUNT))
    return pd.DataFrame(
        {
            "x": x,
            "z": z,
            "count": rng.integers(1, 60, ROW_COUNT),
            "group": rng.choice(["p", "q", "r"], ROW_COUNT),
            "partial": np.where(rng.random(ROW_COUNT) < 0.2, np.nan, rng.normal(size=ROW_COUNT)),
            "y": (x - z + rng.logistic(size=ROW_COUNT) > 0).astype(int),
        }
    )


DATA = make_frame()
x, z, count, group, partial = (DATA[name] for name in DATA.columns[:5])


def predict_reference(columns, y=DATA.y):
    """Return the fitted probabilities of class 1, from scikit-learn on standardized columns."""
    X = np.column_stack(columns).astype(float)
    X = (X - X.mean(axis=0)) / X.std(axis=0)
    model = LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-12).fit(X, y)
    return model.predict_proba(X)[:, 1]


def fill_with_zero(values):
    return values.fillna(0)


def is_positive(values):
    return values > 0


def square_in_billions(values):
    return values**2 / 1e18


def winsorize(values):
    return values.clip(upper=values.quantile(0.99))


@pytest.mark.parametrize(
    ("terms", "extra_columns", "expected_columns"),
    [
        ("x + C(C)", {"C": group}, [x, group == "q", group == "r"]),
        ("C(`class`)", {"class": group}, [group == "q", group == "r"]),
        ("`0` + `1`", {"0": x, "1": z}, [x, z]),
        (". - x - z - count - group - partial", {2019: x}, [x]),
        ("np.exp(`2019`)", {2019: x}, [np.exp(x)]),
        ("C(v > 3e9) + I(v**2)", {"v": count * 10**8}, [count > 30, count**2]),
        ("square_in_billions(v)", {"v": count * 10**8}, [count**2]),
        ("poly(v, 2, raw=True)", {"v": count * 10**8}, [count, count**2]),
        ("I(v**-1)", {"v": count.astype("int8")}, [1 / count]),
        ("I(v % 7)", {"v": (count + 10**17).map(Decimal)}, [(count + 10**17) % 7]),
        ("I((x > 0) + (z > 0))", {}, [1 * (x > 0) + (z > 0)]),
        ("C(v.astype(str).str[-1])", {"v": 100 + count % 3}, [count % 3 == 1, count % 3 == 2]),
        ("C(group, {'linear': [-1, 0, 1]})", {}, [group.map({"p": -1, "q": 0, "r": 1})]),
        ("partial.fillna(0) + partial.isna()", {}, [partial.fillna(0), partial.isna()]),
        ("partial.fillna(partial.mean()).abs()", {}, [partial.fillna(partial.mean()).abs()]),
        ("np.where(partial.isna(), 0, partial)", {}, [partial.fillna(0)]),
        ("fill_with_zero(partial)", {}, [partial.fillna(0)]),
        ("C(x > x.median())", {}, [x > x.median()]),
        ("I(v - v.mean()):x", {"v": np.arange(ROW_COUNT) // 15}, [(x.index // 15 - 9.5) * x]),
        ("I(x - group.map(x.groupby(group).mean()))", {}, [x - x.groupby(group).transform("mean")]),
        ("x.apply(lambda x: x * x)", {}, [x**2]),
    ],
)
def test_fit_and_prediction_equal_reference(terms, extra_columns, expected_columns):
    data = pd.DataFrame(dict(DATA.items()) | extra_columns)
    expected, batch = predict_reference(expected_columns), data.nlargest(40, "x")

    table = sl.multinom(f"y ~ {terms}", data)

    assert table.n_dropped == 0
    assert_allclose(table.predict(batch).coef[1], expected[batch.index], atol=1e-7)


@pytest.mark.parametrize(
    ("term", "values"),
    [
        ("I(partial > 0)", (partial > 0).mask(partial.isna())),
        ("C(partial > 0)", (partial > 0).mask(partial.isna())),
        ("np.where(partial > 0, 1, 0)", (partial > 0).mask(partial.isna())),
        ("is_positive(partial)", (partial > 0).mask(partial.isna())),
        ("I((partial > 0) & (x > 0))", ((partial > 0) & (x > 0)).mask(partial.isna() & (x > 0))),
        ("center(np.log(z))", np.log(z.where(z > 0))),
        ("scale(np.log(z))", np.log(z.where(z > 0))),
    ],
)
def test_term_is_missing_where_its_value_is_unknown(term, values):
    is_complete = values.notna()
    expected = predict_reference([values[is_complete]], DATA.y[is_complete])

    table = sl.multinom(f"y ~ {term}", DATA)
    prediction = table.predict(DATA)

    assert table.n_dropped == (~is_complete).sum()
    assert ((prediction.status[0] == "finite") == is_complete).all()
    assert_allclose(prediction.coef[1, is_complete], expected, atol=1e-7)


def test_quoted_names_have_separate_transform_state():
    data = DATA.assign(**{"CD4+": 3 * x + 5, "CD4-": z})
    table = sl.multinom("y ~ scale(`CD4+`) + scale(`CD4-`)", data)
    X = np.column_stack([np.ones(ROW_COUNT), *((v - v.mean()) / v.std() for v in (x, z))])
    assert table.terms.tolist() == ["intercept", "scale(`CD4+`)", "scale(`CD4-`)"]
    assert_allclose(expit(X @ table.coef[0]), predict_reference([x, z]), atol=1e-7)


@pytest.mark.parametrize(
    "term",
    [
        "x.rank()",
        "x.cummax()",
        "pd.qcut(x, 3)",
        "winsorize(x)",
        "x.groupby(group).transform('max')",
    ],
)
def test_term_that_depends_on_other_rows_is_rejected_on_sorted_data(term):
    data = DATA.sort_values("x")
    table = sl.multinom(f"y ~ {term}", data)
    for call in (lambda: table.predict(data[:1]), table.marginal_effects, table.margins):
        with pytest.raises(ValueError, match="depends on the others"):
            call()


def test_row_dependence_detected_at_predict_raises():
    def fill_with_mean(values):
        return values.fillna(values.mean())

    table = sl.multinom("y ~ fill_with_mean(x)", DATA)
    with pytest.raises(ValueError, match="depends on the others"):
        table.predict(DATA.assign(x=partial))


def test_effects_use_the_training_statistic():
    actual, expected = (sl.multinom(f"y ~ {t}", DATA) for t in ("I(x - x.mean())", "x"))
    assert_allclose(actual.marginal_effects().coef, expected.marginal_effects().coef, rtol=1e-6)
    assert_allclose(actual.margins({"x": 2}).coef, expected.margins({"x": 2}).coef)


def test_cluster_labels_stay_exact():
    codes = np.arange(ROW_COUNT) // 10
    expected = sl.multinom("y ~ x", DATA[1:], clusters=codes[1:])
    accounts = pl.Series([None, *(10**17 + codes[1:]).tolist()], dtype=pl.Int64)
    for data in (
        pl.from_pandas(DATA).with_columns(unit=accounts),
        DATA.assign(unit=pd.array(accounts.to_list(), "Int64")),
        DATA.assign(unit=1 + codes / 10)[1:],
    ):
        table = sl.multinom("y ~ x", data, clusters="unit")
        assert table.n_clusters == 30
        assert_allclose(table.se, expected.se)


def test_callers_series_is_aligned_with_shuffled_data():
    shuffled_data = DATA.sort_values("count")

    def multiply_by_z(values):
        return values * shuffled_data.z

    expected = sl.multinom("y ~ I(x * z)", shuffled_data).coef
    for term in ("I(x * shuffled_data['z'])", "multiply_by_z(x)"):
        assert_allclose(sl.multinom(f"y ~ {term}", shuffled_data).coef, expected)
    with pytest.raises(ValueError, match="another order"):
        sl.multinom("y ~ I(x * DATA['z'])", shuffled_data)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ x + offset(z)", r'offset\(z\).*offset="column"'),
        ("y ~ factor(count)", r"C\(x\)"),
        ("y ~ as.factor(count)", r"C\(x\)"),
        ("y ~ relevel(group, ref='q')", "Treatment"),
        ("y ~ ns(x, 3)", r"cr\(x"),
        ("cbind(y, count) ~ x", r"failures \+ successes"),
        ("y ~ x + (1|group)", "clusters="),
        ("y ~ I(count^2)", r"x\*\*2"),
        ("y ~ I(~count)", "~ must be boolean; got integers"),
        ("y ~ x + (z", "invalid syntax"),
        ("y ~ x z", "operator is missing"),
        ("y ~ np.lg(x)", r"np\.lg\(x\) cannot be evaluated"),
        ("y ~ x.mean()", "one value for each row"),
        ("y ~ . - incme", "incme"),
        ("y ~ x + empty", "'empty' is missing in 300 of 300 rows"),
        ("y ~ x + day", "'day' holds dates"),
        ("y ~ I(timestamp - timestamp.min())", "holds dates"),
        ("y ~ spelled", "letter case.*'spelled'"),
        ("y ~ C(spelled)", "letter case.*'spelled'"),
        ("y ~ price", "numbers saved as text.*'price'"),
    ],
)
def test_error_names_the_cause(formula, message):
    timestamp = pd.Timestamp("2021-01-01") + pd.to_timedelta(count, "D")
    data = DATA.assign(
        timestamp=timestamp,
        empty=np.nan,
        day=timestamp.dt.date,
        spelled=group.replace("r", "P"),
        price=(count % 4).map("${}.50".format),
    )
    with pytest.raises(ValueError, match=message) as error:
        sl.multinom(formula, data)
    assert "\x1b" not in str(error.value)


def test_declared_factors_keep_their_levels():
    data = DATA.assign(
        spelled=pd.Categorical(group.replace("r", "P")), price=(count % 4).map("${}.50".format)
    )
    assert len(sl.multinom("y ~ spelled + C(price)", data).terms) == 6


def test_predict_raises_on_variant_spelling():
    with pytest.raises(ValueError, match="differ only by whitespace"):
        sl.multinom("y ~ group", DATA).predict({"group": "p "})
