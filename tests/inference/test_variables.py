"""Compare formula fits, marginal effects and term tests with refits and finite differences."""

import pickle

import formulaic
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from scipy import special

import softlogit as sl

pytestmark = pytest.mark.filterwarnings("ignore::softlogit.SeparationWarning")


def make_survey_frame(n_rows=400, seed=0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(
        {
            "age": rng.integers(20, 70, n_rows),
            "pay": rng.lognormal(3, 1, n_rows),
            "area": rng.choice(list("abc"), n_rows),
            "grade": rng.integers(1, 4, n_rows),
            "owns": rng.random(n_rows) < 0.4,
        }
    )
    logits = np.c_[np.zeros(n_rows), (data.age - 45) / 20, (data.area == "b") - 0.5 * data.owns]
    return data.assign(y=(logits + rng.gumbel(size=logits.shape)).argmax(axis=1))


DATA = make_survey_frame()


def fit_table(X, y, **options):
    return sl.infer(sl.LogisticRegression(np.inf).fit(X, y), X, y, **options)


def apply_delta_method(table, function):
    """Return the value and standard errors of a function of the coefficients."""
    coef, steps = table.coef.ravel(), 1e-4 * np.diag(table.se.ravel())
    jacobian = np.array([function(coef + h) - function(coef - h) for h in steps]).T / (
        2 * steps.diagonal()
    )
    return function(coef), np.sqrt(np.diag(jacobian @ table.cov @ jacobian.T))


def make_margin_function(spec, rows, weights=None):
    X = spec.get_model_matrix(rows).to_numpy(float)

    def compute_margin(coef):
        logits = np.c_[np.zeros(len(X)), X @ coef.reshape(2, -1).T]
        return np.average(special.softmax(logits, axis=1), 0, weights)

    return compute_margin


@pytest.mark.parametrize(
    "terms",
    [
        "area * np.log(pay) + age + I(age**2) + owns:age",
        "0 + C(area, contr.sum) * C(grade) + poly(pay, 2) + I(age * pay) + cr(age, df=3):owns",
    ],
)
def test_effects_and_margins_equal_finite_differences(terms):
    weights = np.arange(400) % 3
    table = sl.multinom(f"y ~ {terms}", DATA, weights=weights, weight_type="frequency")
    spec = formulaic.model_matrix(terms, DATA[weights > 0]).model_spec
    effects = table.marginal_effects()
    for name, lower_value, upper_value, step in [
        ("pay", {"pay": DATA.pay - 1e-4}, {"pay": DATA.pay + 1e-4}, 2e-4),
        ("age", {"age": DATA.age - 1e-4}, {"age": DATA.age + 1e-4}, 2e-4),
        ("area[c]", {"area": "a"}, {"area": "c"}, 1),
        ("owns", {"owns": False}, {"owns": True}, 1),
    ]:
        lower_probabilities, upper_probabilities = (
            make_margin_function(spec, DATA.assign(**at), weights)
            for at in (lower_value, upper_value)
        )
        expected = apply_delta_method(
            table, lambda b, f=lower_probabilities, g=upper_probabilities, h=step: (g(b) - f(b)) / h
        )
        j = effects.terms.tolist().index(name)
        assert_allclose((effects.coef[:, j], effects.se[:, j]), expected, rtol=1e-3)
    margins = table.margins({"area": ["a", "b"], "age": [30, 50]})
    assert margins.terms[2] == "area=b, age=30"
    expected = apply_delta_method(
        table, make_margin_function(spec, DATA.assign(area="b", age=30), weights)
    )
    assert_allclose((margins.coef[:, 2], margins.se[:, 2]), expected, rtol=1e-5)
    predictions, expected = (
        table.predict(DATA[7:9]),
        apply_delta_method(table, make_margin_function(spec, DATA[8:9])),
    )
    assert_allclose((predictions.coef[:, 1], predictions.se[:, 1]), expected, rtol=1e-5)


def test_formula_frame_and_matrix_give_same_results():
    frame = DATA[["age", "area", "owns"]].assign(grade=pd.Categorical(DATA.grade, [3, 1, 2]))
    formula = sl.multinom("y ~ age + area + owns + grade", frame.assign(y=DATA.y))
    dummies = pd.get_dummies(frame, drop_first=True).iloc[:, [0, 2, 3, 1, 4, 5]]
    frame_table, matrix_table, effects = (
        fit_table(frame, DATA.y),
        fit_table(dummies, DATA.y),
        formula.marginal_effects(),
    )
    assert frame_table.marginal_effects().terms.tolist() == effects.terms.tolist()
    for table, rows, at in (
        (frame_table, frame, {"area": "c"}),
        (matrix_table, dummies, {"area_c": 1}),
    ):
        assert_allclose(table.marginal_effects().se, effects.se, rtol=1e-7)
        assert_allclose(table.marginal_effects().coef, effects.coef, rtol=1e-7)
        assert_allclose(table.margins(at).conf_int(), formula.margins({"area": "c"}).conf_int())
        assert_allclose(table.predict_intervals(rows[:3]), formula.predict_intervals(frame[:3]))
    restored_table = pickle.loads(pickle.dumps(frame_table)).attach_data(frame, DATA.y)
    assert_allclose(restored_table.anova(), formula.anova())
    assert_allclose(restored_table.wald_test("area"), matrix_table.wald_test(["area_b", "area_c"]))
    assert "'area_b', 'area_c' are taken as the levels" in matrix_table.marginal_effects().summary()
    all_level_effects = fit_table(pd.get_dummies(frame[["area"]]), DATA.y).marginal_effects().coef
    proportions = pd.crosstab(DATA.y, DATA.area, normalize="columns").to_numpy()
    assert_allclose(all_level_effects[:, :2], proportions[:, :2] - proportions[:, 2:])


@pytest.mark.parametrize(
    "derived_column",
    [
        DATA.age**2,
        (DATA.age - 45.0) ** 2 / 7 + 3,
        (DATA.pay**3).astype(np.float32),
        np.sqrt(DATA.pay),
        np.log(DATA.pay),
        DATA.age * DATA.pay,
        DATA.age * DATA.owns,
        DATA.owns & (DATA.grade == 1),
    ],
)
def test_effects_raise_on_matrix_with_derived_column(derived_column):
    X = DATA[["age", "pay", "owns"]].assign(first=DATA.grade == 1, derived=derived_column)
    with pytest.raises(ValueError, match=r"'derived'.*formula"):
        fit_table(X, DATA.y).marginal_effects()


@pytest.mark.parametrize("seed", range(10))
def test_unrelated_columns_are_not_detected_as_derived(seed):
    rng, n_rows = np.random.default_rng(seed), 40 * (1 + seed)
    narrow_column, flags = rng.normal(50, 1, n_rows), rng.random((n_rows, 4)) < [0.1, 0.2, 0.5, 0.9]
    X = np.c_[
        narrow_column,
        narrow_column + rng.normal(0, 0.01, n_rows),
        flags,
        rng.poisson(0.3, (n_rows, 3)),
    ]
    y = rng.integers(0, 2, n_rows)
    table = sl.infer(sl.FirthLogisticRegression().fit(X, y), X, y)
    assert np.isfinite(table.marginal_effects().se).all()


@pytest.mark.parametrize("term", ["age + I(age > 40)", "C(age > 40.5)", "np.sqrt(age - 20)"])
def test_effect_of_nondifferentiable_term_is_undetermined(term):
    table = sl.multinom(f"y ~ {term} + bs(pay, df=4)", DATA)
    assert table.marginal_effects().status[0].tolist() == ["undetermined", "finite"]
    assert np.isfinite(table.margins({"age": [30, 50]}).se).all()


def test_effects_with_separated_level_equal_limit_model():
    """One class is absent from the rare level, so the reference fit excludes it by an offset."""
    is_rare = (DATA.index < 40) & (DATA.y < 2)
    data = DATA.assign(area=DATA.area.mask(is_rare, "z"))
    table = sl.multinom("y ~ age + area", data)
    effects = table.marginal_effects()
    assert effects.status[0].tolist() == ["finite", "finite", "finite", "separated"]
    X = pd.get_dummies(data[["age", "area"]], drop_first=True).to_numpy(float)
    soft_labels = np.eye(3)[data.y] + 1e-9 * np.outer(is_rare, [-1, -1, 2]) * (
        np.eye(3)[data.y] + [0, 0, 1]
    )
    limit = fit_table(X, soft_labels, cov_type="model")
    assert_allclose(effects.coef[:, :3], limit.marginal_effects().coef[:, :3], rtol=1e-6)
    assert_allclose(effects.se[:, :3], limit.marginal_effects().se[:, :3], rtol=1e-6)
    predictions = table.predict(data)
    assert (predictions.status[0] == np.where(is_rare, "separated", "finite")).all()
    assert_allclose(predictions.se[:, ~is_rare], limit.predict(X[~is_rare]).se, rtol=1e-6)
    assert table.contrast({"area[T.z]": 1, "area[T.b]": -1}).status.ravel().tolist() == [
        "finite",
        "separated",
    ]


def test_rows_with_zero_weight_or_missing_level_are_ignored():
    formula, is_included = "y ~ area + I(pay**2) + pd.cut(age, [25, 40, 70])", DATA.area != "a"
    table = sl.multinom(formula, DATA, weights=1 * is_included)
    other_rows = sl.multinom(formula, DATA[is_included & (DATA.age > 25)])
    assert_allclose(table.marginal_effects().se, other_rows.marginal_effects().se, rtol=1e-6)
    assert_allclose(table.wald_test("I(pay**2)"), other_rows.wald_test("I(pay ** 2)"))
    assert table.predict({"area": "b", "pay": 1, "age": 20}).status[0, 0] == "missing"


def test_empty_interaction_cell_gives_aliased_effects():
    data = DATA[(DATA.area != "c") | (DATA.grade != 3)]
    table = sl.multinom("y ~ area * C(grade)", data)
    assert table.marginal_effects().status[0].tolist() == ["finite", "aliased"] * 2
    assert table.anova().df.tolist() == [4, 4, 6]


@pytest.mark.parametrize("is_separated", [False, True])
def test_type_2_tests_equal_refits(is_separated):
    data = DATA.assign(half=DATA.area == "a")
    data = data[(data.area != "c") | (data.y > 0)] if is_separated else data
    tests = sl.multinom("y ~ age * area + half + owns", data).anova()
    for term, full_terms, reduced_terms in [
        ("age", "age + area + owns", "area + owns"),
        ("area", "age + area + owns", "age + half + owns"),
        ("age:area", "age * area + owns", "age + area + owns"),
    ]:
        expected = sl.multinom(f"y ~ {full_terms}", data).lr_test(
            sl.multinom(f"y ~ {reduced_terms}", data)
        )
        assert_allclose(tests.loc[term], expected, rtol=1e-7)
    assert tests.df["half"] == 0


@pytest.mark.parametrize(("df_method", "rtol"), [("residual", 1e-7), ("satterthwaite", 0.01)])
def test_type_2_wald_statistics_do_not_depend_on_the_coding(df_method, rtol):
    """Satterthwaite's df are pooled over the coefficients, so they vary with the coding."""
    options = {"clusters": np.arange(400) % 80, "df_method": df_method}
    tests = [
        sl.multinom(f"y ~ {terms}", DATA, **options).anova()[["statistic", "df"]]
        for terms in ("age * area", "center(age) * C(area, contr.sum)")
    ]
    assert_allclose(*tests, rtol=rtol)


def test_contrasts_equal_linear_combinations_of_coefficients():
    table, releveled_table = (
        sl.multinom(f"y ~ age + {area}", DATA) for area in ("area", "C(area, Treatment('b'))")
    )
    weights_by_name = pd.Series([1, -1, 0, 0], table.terms[::-1])
    for weights in (
        {"area[T.c]": 1, "area[T.b]": -1},
        [0, 0, -1, 1],
        weights_by_name,
        pd.DataFrame([weights_by_name]),
    ):
        actual = table.contrast(weights)
        assert_allclose(actual.conf_int()[:, 0], releveled_table.conf_int()[:, 3])
    assert actual.terms[0] == "- area[T.b] + area[T.c]"
    assert_allclose(table.contrast(np.eye(4)[2:]).test, table.wald_test("area"))
    cross_class_contrast = table.contrast({(2, "age"): 1, (1, "age"): -1})
    assert_allclose(
        cross_class_contrast.se[0], sl.multinom("y ~ age + area", DATA, reference=1).se[1, 1]
    )
    for invalid_argument in (
        {"nothing": 1},
        [1, -1],
        [0, 0, 0, 0],
        {"age": 1, (1, "age"): 1},
        "age",
    ):
        with pytest.raises(ValueError, match="contrast"):
            table.contrast(invalid_argument)
    for invalid_argument in ([0, 0, 1, -1], [0, 1, -1], np.eye(4)[2:], [0.0, 1.0], {"age": 1}):
        with pytest.raises(ValueError, match="contrast"):
            table.wald_test(invalid_argument)
    with pytest.raises(ValueError, match="flat list"):
        fit_table(np.eye(3)[DATA.grade - 1, 1:], DATA.y).marginal_effects(factors=[0, 1])


@pytest.mark.parametrize(
    "convert",
    [
        lambda data: data.set_axis([0] * len(data)),
        lambda data: data.convert_dtypes(),
        lambda data: data.convert_dtypes(dtype_backend="pyarrow"),
        lambda data: data.astype(object),
        lambda data: data.astype({"age": np.int8, "area": "category"}),
        pl.from_pandas,
        lambda data: pl.from_pandas(data).cast({"area": pl.Categorical}),
        lambda data: pa.table(data.astype({"area": "category"})),
    ],
)
def test_incomplete_rows_are_dropped_from_every_frame_type(convert):
    data = DATA.assign(unused=np.nan, w=1.0 + DATA.index % 3, owns=DATA.owns.astype(object))
    data.loc[0, "area"], data.loc[[0, 1], "grade"], data.loc[2, "y"] = "lost", np.nan, np.nan
    data.loc[3, "w"], data.loc[4, "pay"], data.loc[5, "area"], data.loc[6, "owns"] = (
        np.nan,
        -1,
        None,
        None,
    )
    formula = "y ~ I(age**2) + area + C(grade) + np.log(pay) + owns"
    table = sl.multinom(formula, convert(data), weights="w", weight_type="frequency")
    assert table.terms.tolist()[2:6] == ["area[T.b]", "area[T.c]", "C(grade)[T.2]", "C(grade)[T.3]"]
    X = formulaic.model_matrix(formula[3:], DATA[7:]).to_numpy(float)[:, 1:]
    model = sl.LogisticRegression(np.inf).fit(X, DATA.y[7:], data.w[7:])
    assert_allclose(
        table.se, sl.infer(model, X, DATA.y[7:], data.w[7:], weight_type="frequency").se
    )
    assert "(7 incomplete rows dropped)" in table.summary()
    predictions = table.predict(convert(data[4:9]))
    assert predictions.status[0].tolist() == ["missing"] * 3 + ["finite"] * 2
    assert_allclose(predictions.coef[:, 3:].T, model.predict_proba(X[:2]))


def test_formula_with_caller_objects_survives_pickling():
    C, knots, noise = 1.0, [35, 50], np.cos(np.arange(400))

    def halve_values(values):
        return values / 2 * C

    data = DATA.rename(columns={"pay": "net pay"}).assign(shift=0.1 * DATA.grade)
    formula = "I(y > 0) ~ bs(age, knots=knots) + {halve_values(`net pay`).abs()} + C(area) + noise"
    table = sl.multinom(formula, data, offset="shift")
    knots.clear()
    new_data = data[:3].assign(noise=noise[:3])
    assert table.marginal_effects().terms.tolist() == [
        "age",
        "net pay",
        "area[b]",
        "area[c]",
        "noise",
    ]
    restored_table = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(table))))
    restored_table.attach_data(data.assign(noise=noise))
    for get_result in (
        repr,
        lambda t: repr(t.marginal_effects()),
        lambda t: repr(t.predict(new_data)),
    ):
        assert get_result(restored_table) == get_result(table)
    assert_allclose(
        table.predict(new_data).coef,
        table.predict(new_data.drop(columns="shift"), new_data["shift"]).coef,
    )


def test_dot_expands_to_other_columns_and_intercept_only_model_fits():
    data = DATA[["y", "age", "area"]].assign(w=2)
    table, null = (
        sl.multinom(formula, data, weights="w", weight_type="frequency")
        for formula in ("y ~ .", "y ~ 1")
    )
    assert table.anova().index.tolist() == ["age", "area"]
    assert f"χ²(6) = {table.lr_test(null).statistic:.2f}" in table.summary()
    assert_allclose(null.predict(data[:2]).coef[:, 1], np.bincount(data.y) / 400)
    assert (null.terms.tolist(), null.anova().size, null.marginal_effects().coef.size) == (
        ["intercept"],
        0,
        0,
    )


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda: sl.multinom("age + area", DATA), "outcome ~ terms"),
        (lambda: sl.multinom("y ~ age + (1 | area)", DATA), "formula"),
        (lambda: sl.multinom("y ~ height", DATA), "height"),
        (lambda: sl.multinom("y + area ~ age", DATA), "one outcome"),
        (lambda: sl.multinom("y ~ age", DATA.to_numpy()), "must be a frame"),
        (lambda: sl.multinom("y ~ age", DATA, weights="w"), "names the column 'w'"),
        (lambda: sl.multinom("y ~ age", DATA, weights=DATA.pay[::-1]), "another order"),
        (
            lambda: sl.multinom("y ~ age", DATA.mask(DATA.eq(30)), missing="raise"),
            "'age' is missing",
        ),
        (lambda: sl.multinom("y ~ np.log(age - 20)", DATA), "infinite"),
        (
            lambda: sl.multinom("y ~ id", DATA.assign(id=DATA.index.map(hex))),
            "distinct, in column 'id'",
        ),
        (lambda: sl.multinom("y ~ age", DATA[:0]), "no row"),
        (lambda: sl.multinom("y ~ DATA['age']", DATA).marginal_effects(), "another frame"),
        (lambda: sl.multinom("y ~ lag(pay)", DATA), "depends on the others"),
        (
            lambda: sl.multinom("y ~ age.rank()", DATA).predict(DATA),
            "depends on the others",
        ),
        (lambda: sl.multinom("y ~ area", DATA).predict({"area": "d"}), "'d' in column 'area'"),
        (lambda: sl.multinom("y ~ C(grade)", DATA).margins({"grade": 7}), "7.* in column 'grade'"),
        (lambda: sl.multinom("y ~ age", DATA).predict({"age": "old"}), "must hold numbers"),
        (lambda: sl.multinom("y ~ age", DATA).predict(DATA[["pay"]]), "missing columns"),
    ],
)
def test_error_message_names_invalid_input(call, reason):
    with pytest.raises(ValueError, match=reason):
        call()


@pytest.mark.parametrize(
    ("formula", "advice"),
    [
        ("grade / age ~ pay", "events out of trials"),
        ("y ~ age + age**2", r"I\(age\*\*2\)"),
        ("y ~ np.log(pay)^2", r"I\(np.log\(pay\)\*\*2\)"),
    ],
)
def test_arithmetic_operator_outside_identity_call_raises(formula, advice):
    with pytest.raises(ValueError, match=advice):
        sl.multinom(formula, DATA)


def test_power_of_sum_expands_to_interactions():
    assert sl.multinom("y ~ (age + pay)**2", DATA).terms[-1] == "age:pay"


def test_base_level_of_coded_outcome_is_reference():
    table = sl.multinom("C(y, Treatment(2)) ~ age", DATA)
    assert_allclose(table.coef, sl.multinom("y ~ age", DATA, reference=2).coef)
