"""Test `at`, `by`, `cov` and `compare` against numerical derivatives of an explicit model."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax
from scipy.stats import norm

import softlogit as sl
from softlogit import limits

FORMULA = "y ~ x * g + np.log(z) + I(x**2) + t"


def make_frame(n_classes=3, n_rows=240):
    rng = np.random.default_rng(n_classes)
    frame = pd.DataFrame(
        {
            "x": rng.normal(size=n_rows),
            "z": rng.uniform(1, 5, n_rows),
            "g": rng.choice(list("abc"), n_rows),
            "t": rng.integers(0, 2, n_rows),
            "site": rng.choice(["north", "south"], n_rows),
            "w": rng.integers(1, 4, n_rows),
            "unit": np.arange(n_rows) % 30,
        },
        rng.permutation(n_rows) + 1000,
    )
    logits = np.outer(frame.x + frame.t - 0.5, np.linspace(-0.6, 0.6, n_classes))
    return frame.assign(y=(logits + rng.gumbel(size=logits.shape)).argmax(axis=1))


def fit_table(source, frame, **options):
    if source == "formula":
        return sl.multinom(FORMULA, frame, weights="w", weight_type="frequency", **options)
    X = frame[["x", "g", "z", "t"]]
    model = sl.LogisticRegression(np.inf).fit(X, frame.y, frame.w)
    return sl.infer(model, X, frame.y, frame.w, weight_type="frequency", **options)


def make_predictor(table, frame):
    columns = {"intercept": np.ones(len(frame)), "np.log(z)": np.log(frame.z)}
    columns |= {"x": frame.x, "z": frame.z, "t": frame.t, "I(x ** 2)": frame.x**2}
    for level in "bc":
        columns[f"g[T.{level}]"] = columns[f"g[{level}]"] = frame.g == level
        columns[f"x:g[T.{level}]"] = frame.x * (frame.g == level)
    X = np.array([columns[term] for term in table.terms], float).T
    return lambda coef: softmax(np.c_[np.zeros(len(X)), X @ coef.T], axis=1)


def make_average(table, rows, effect=None):
    """Return the weighted mean of a margin or an effect over `rows`, as a function of coef."""
    if effect is None:
        parts = [(1, rows)]
    elif effect in ("x", "z"):
        stencil = {-2e-3: 1 / 12e-3, -1e-3: -8 / 12e-3, 1e-3: 8 / 12e-3, 2e-3: -1 / 12e-3}
        parts = [(k, rows.assign(**{effect: rows[effect] + h})) for h, k in stencil.items()]
    elif effect == "t":
        parts = [(1, rows.assign(t=1)), (-1, rows.assign(t=0))]
    else:
        parts = [(1, rows.assign(g=effect[2])), (-1, rows.assign(g="a"))]
    predictors = [(k, make_predictor(table, part)) for k, part in parts]
    weights = rows.w.to_numpy() / rows.w.sum()
    return lambda coef: weights @ sum(k * predict(coef) for k, predict in predictors)


def apply_delta_method(table, function):
    steps = 1e-4 * np.eye(table.coef.size).reshape(-1, *table.coef.shape)
    changes = [function(table.coef + step) - function(table.coef - step) for step in steps]
    jacobian = np.reshape(changes, (len(steps), -1)).T / 2e-4
    return function(table.coef), jacobian @ table.cov @ jacobian.T


def assert_matches_delta_method(result, table, averages):
    values, covariance = apply_delta_method(
        table, lambda coef: np.array([average(coef) for average in averages]).T
    )
    assert_allclose(result.coef, values, rtol=1e-6, atol=1e-9)
    assert_allclose(result.cov, covariance, rtol=1e-5, atol=1e-9)
    assert_allclose(result.se.ravel() ** 2, result.cov.diagonal())


SOURCES = pytest.mark.parametrize("source", ["formula", "matrix"])
CLASS_COUNTS = pytest.mark.parametrize("n_classes", [2, 3])


@SOURCES
@CLASS_COUNTS
def test_margins_by_subgroup_match_delta_method(source, n_classes):
    frame = make_frame(n_classes)
    table = fit_table(source, frame)

    margins = table.margins({"x": [-1, 0.5]}, ["g", frame.site])

    groups = [rows for _, rows in frame.groupby(["g", "site"])]
    averages = [make_average(table, rows.assign(x=x)) for x in (-1, 0.5) for rows in groups]
    assert_matches_delta_method(margins, table, averages)
    assert margins.terms[1] == "x=-1 | g=a, site=south"
    assert margins.settings.iloc[-1].tolist() == [0.5, "c", "south"]


@SOURCES
@CLASS_COUNTS
@pytest.mark.parametrize("at", [{}, {"g": "b", "z": 7}, {"x": 0.3}])
def test_effects_by_subgroup_match_delta_method(source, n_classes, at):
    """z=7 is outside the observed range, where a formula's derivative is one-sided."""
    frame = make_frame(n_classes)
    table = fit_table(source, frame)

    effects = table.marginal_effects(at, "t")

    groups = [rows.assign(**at) for _, rows in frame.groupby("t")]
    names = ["x", "g[b]", "g[c]", "z", "t"]
    averages = [make_average(table, rows, name) for name in names for rows in groups]
    assert_matches_delta_method(effects, table, averages)
    assert effects.settings.index.tolist() == np.repeat(names, 2).tolist()


@pytest.mark.parametrize(
    ("kind", "transform"),
    [("difference", np.asarray), ("ratio", np.log), ("odds_ratio", lambda p: np.log(p / (1 - p)))],
)
def test_comparisons_match_delta_method(kind, transform):
    frame = make_frame()
    table = fit_table("formula", frame)

    comparisons = table.margins({"g": list("abc")}, "t").compare("g", reference="b", kind=kind)

    pairs = [
        [make_average(table, rows.assign(g=g)) for g in (level, "b")]
        for level in "ac"
        for _, rows in frame.groupby("t")
    ]
    values, covariance = apply_delta_method(
        table, lambda coef: np.array([transform(f(coef)) - transform(g(coef)) for f, g in pairs]).T
    )
    errors = np.sqrt(covariance.diagonal()).reshape(values.shape)
    bounds = values[..., None] + errors[..., None] * norm.ppf([0.025, 0.975])
    to_result_scale = np.asarray if kind == "difference" else np.exp
    assert_allclose(comparisons.coef, to_result_scale(values))
    assert_allclose(comparisons.conf_int(), to_result_scale(bounds), rtol=1e-6)
    assert_allclose(comparisons.pvalues, 2 * norm.sf(abs(values / errors)), rtol=1e-5)
    assert comparisons.terms[-1] == "g=c vs b | t=1"
    assert comparisons.to_frame().columns[0] == kind


@SOURCES
@pytest.mark.parametrize("df_method", ["satterthwaite", "residual"])
def test_clustered_difference_of_margins_equals_effect(source, df_method):
    frame = make_frame()
    table = fit_table(source, frame, clusters=frame.unit, df_method=df_method)

    differences = table.margins({"t": [0, 1]}, frame.site).compare("t")
    effects = table.marginal_effects(by=frame.site)

    assert_allclose(differences.conf_int(), effects.conf_int()[:, -2:])
    assert_allclose(differences.compare().pvalues, effects.compare().pvalues[:, -1:])


def test_clustered_covariance_of_saturated_model_is_that_of_subgroup_means():
    frame = make_frame(2)
    table = sl.multinom("y ~ g", frame, weights="w", weight_type="sampling", clusters="unit")

    margins = table.margins(by="g")

    weights = pd.get_dummies(frame.g).mul(frame.w, axis=0)
    weights /= weights.sum()
    means = frame.y @ weights
    totals = (weights.mul(frame.y, axis=0) - weights * means).groupby(frame.unit).sum()
    assert_allclose(margins.coef[1], means)
    assert_allclose(margins.cov[3:, 3:], 30 * totals.cov())


def test_clustered_covariance_includes_sampling_of_covariates():
    """With an intercept for each site, its margin is its observed proportion."""
    frame = make_frame(2)
    table = sl.multinom("y ~ site + x", frame, weight_type="sampling", clusters="unit")
    deviations = frame.y - frame.groupby("site").y.transform("mean")
    totals = deviations.groupby([frame.unit, frame.site]).sum().unstack(fill_value=0)
    expected_covariance = 30 * (totals / frame.site.value_counts()).cov()
    assert_allclose(table.margins(by="site").cov[2:, 2:], expected_covariance)


def test_variable_in_at_and_by_gives_effect_on_treated():
    frame = make_frame(2)
    table = fit_table("formula", frame)
    differences = table.margins({"t": [0, 1]}, "t").compare("t")
    expected_effect = make_average(table, frame[frame.t == 1], "t")(table.coef)
    assert_allclose(differences.coef[:, 1], expected_effect)
    assert differences.settings.columns.tolist() == ["t", "observed t"]


@SOURCES
def test_labels_of_by_skip_rows_that_were_not_fitted(source):
    frame = make_frame()
    frame.loc[frame.index[:20], ["w", "site"]] = 0, None
    table, complete_table = fit_table(source, frame), fit_table(source, frame[20:])
    expected_margins = complete_table.margins(by=frame.site[20:])
    for by in (frame.site, frame.site.to_numpy(), {"site": list(frame.site)}, frame[["site"]]):
        assert_allclose(table.margins(by=by).coef, expected_margins.coef)


@SOURCES
def test_by_numeric_variable_has_exact_levels(source):
    frame = make_frame()
    frame["z"] = np.resize([1 / 3, 0.1, 2020], len(frame))
    margins = fit_table(source, frame).margins(by="z")
    assert_allclose(margins.settings.z, [0.1, 1 / 3, 2020], rtol=1e-6)
    assert margins.terms[0] == "z=0.1"


def test_derivative_is_accurate_with_many_rows_at_ends_of_range():
    frame = make_frame(2).assign(z=np.resize([1.0, 2.0, 9.0], 240))
    table = sl.multinom("y ~ np.log(z)", frame)
    row_slopes = table.predict(frame).coef.prod(axis=0) * table.coef[0, 1] / frame.z
    assert_allclose(table.marginal_effects().coef[1, 0], row_slopes.mean(), rtol=1e-8)


def test_hinge_has_zero_effect_below_knot_and_step_has_none():
    table = sl.multinom("y ~ np.maximum(z - 3, 0) + np.floor(x)", make_frame())
    effects = table.marginal_effects({"z": [2, 4]})
    assert effects.status[0].tolist() == ["finite"] * 2 + ["undetermined"] * 2
    assert not effects.coef[:, 0].any()
    assert effects.coef[:, 1].all()


def test_separated_subgroup_has_no_interval():
    counts = {"area": ["city", "town", "farm"], "no": [5, 9, 3], "yes": [4, 0, 3]}
    with pytest.warns(sl.SeparationWarning):
        margins = sl.multinom("no + yes ~ area", counts).margins(by="area")
    assert margins.status[1].tolist() == ["finite", "finite", "separated"]
    assert margins.compare(kind="ratio").status[1].tolist() == ["finite", "separated"]
    assert np.isnan(margins.cov.diagonal()).tolist() == [False, False, True] * 2


@pytest.mark.parametrize("clusters", [None, "unit"])
def test_pickled_margins_keep_covariance_without_units(clusters):
    table = fit_table("formula", make_frame(), clusters=clusters)
    margins = table.margins(by="t")

    restored_margins = pickle.loads(pickle.dumps(margins))

    assert_allclose(restored_margins.cov, margins.cov)
    ratios = pickle.loads(pickle.dumps(restored_margins.compare(kind="ratio")))
    assert ratios.summary() == margins.compare(kind="ratio").summary()
    unit_totals = restored_margins._averages.covariance.unit_totals
    assert unit_totals is None or unit_totals.shape == (3, 2, 6)


def test_margins_above_size_limit_have_errors_but_no_covariance(monkeypatch):
    table = fit_table("formula", make_frame(), clusters="unit")
    expected_errors = table.margins(by="g").se
    monkeypatch.setattr(limits, "get_max_matrix_entries", lambda: 200)
    margins = table.margins(by="g")
    assert_allclose(margins.se, expected_errors)
    with pytest.raises(ValueError, match="size limit"):
        margins.compare()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda table, _: table.margins(by="site"), "variables are"),
        (lambda table, _: table.margins(by=["g", "g"]), "distinct names"),
        (lambda table, frame: table.margins(by=frame.site[1:]), "240 rows"),
        (lambda table, frame: table.margins(by=frame.site.sort_index()), "another order"),
        (lambda table, frame: table.margins(by=frame.site.where(frame.x > 0)), "missing"),
        (lambda table, _: table.margins({"z": range(1, 99)}, "x"), "Bin a continuous"),
        (lambda table, _: table.margins(by=["g", "t"]).compare(), r"\['g', 't'\]; got None"),
        (lambda table, _: table.margins(by="g").compare(reference="d"), "reference must be"),
        (lambda table, _: table.margins(by=["g", "x"]).compare("g"), "no subgroup"),
        (lambda table, _: table.marginal_effects(by="g").compare(kind="ratio"), "kind must be"),
        (lambda table, _: table.compare(), "use contrast"),
    ],
)
def test_invalid_subgroups_and_comparisons_raise(call, message):
    frame = make_frame()
    with pytest.raises(ValueError, match=message):
        call(fit_table("formula", frame), frame)


@pytest.mark.parametrize(
    ("scale", "expected_cells"),
    [(1, ["2.0000", "0.6273", "6.3769"]), (1e6, ["1.00000069", "0.99999953", "1.00000185"])],
)
def test_summary_distinguishes_odds_ratio_from_one(scale, expected_cells):
    """The log odds ratio is log(2) / scale, with a standard error of sqrt(0.35) / scale."""
    table = sl.multinom("no + yes ~ x", {"x": [0, scale], "no": [20, 10], "yes": [10, 10]})
    assert table.summary().split()[-3:] == expected_cells


@pytest.mark.parametrize("scale", [1e-3, 1, 1e4])
@pytest.mark.parametrize(
    ("terms", "slopes_at_zero"),
    [
        ("dose + I(dose**2)", [1, 0]),
        ("dose + I(dose**2) + I(dose**3)", [1, 0, 0]),
        ("np.log(dose + 1)", [1]),
        ("center(dose)", [1]),
    ],
)
@pytest.mark.parametrize("min_dose", [0, -0.5])
def test_slope_at_zero_matches_the_closed_form(terms, slopes_at_zero, min_dose, scale):
    rng = np.random.default_rng(0)
    units = rng.integers(0, 5, 500)
    frame = pd.DataFrame({"dose": scale * units * 1.0, "y": rng.logistic(size=500) < units - 2})
    frame.loc[0, "dose"] = min_dose * min(scale, 1)
    table = sl.multinom(f"y ~ {terms}", frame)
    variance = table.predict(pd.DataFrame({"dose": [0.0]})).coef.prod()

    effects = table.marginal_effects({"dose": 0})

    assert effects.status[1, 0] == "finite"
    assert_allclose(effects.coef[1, 0], variance * table.coef[0, 1:] @ slopes_at_zero, rtol=1e-7)


@pytest.mark.parametrize("term", ["np.sqrt(dose)", "I(1.0 * (dose > 0))"])
def test_slope_at_a_singularity_is_undetermined(term):
    frame = make_frame(2).assign(dose=lambda frame: frame.w - 1.0)
    effects = sl.multinom(f"y ~ {term}", frame).marginal_effects({"dose": 0})
    assert effects.status[1, 0] == "undetermined"


def test_vector_column_can_be_set_and_compared_but_defines_no_subgroups():
    rng = np.random.default_rng(0)
    X, y = pd.DataFrame({"vector": list(rng.normal(size=(200, 2)))}), rng.random(200) < 0.5
    model = sl.LogisticRegression(np.inf).fit(X, y)
    table = sl.infer(model, X, y)
    vectors = [[0.0, 0.0], [1.0, 2.0]]

    difference = table.margins({"vector": vectors}).compare()

    expected = np.diff(model.predict_proba(pd.DataFrame({"vector": vectors})), axis=0).T
    assert_allclose(difference.coef, expected)
    with pytest.raises(ValueError, match="got the vector column 'vector'"):
        table.margins(by="vector")
