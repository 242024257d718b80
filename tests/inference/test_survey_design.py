"""Test covariances with weights, clusters and strata."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import reference
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import special, stats

import softlogit as sl

X, Y = reference.make_dataset(240, 2, 3)
ROWS = np.arange(240)
WEIGHTS = np.random.default_rng(0).uniform(0.2, 5, 240)


def fit_table(X, y, weights=None, model=None, **options):
    model = (model or sl.LogisticRegression(np.inf)).fit(X, y, weights)
    return sl.infer(model, X, y, weights, **options)


def compute_linearized_covariance(table, weights, units, strata):
    """Return the Taylor-linearized covariance, from each row's influence function."""
    rows = np.c_[np.ones(len(X)), X]
    P = special.softmax(np.c_[np.zeros(len(X)), rows @ table.coef.T], axis=1)[:, 1:]
    H = sum(
        w * np.kron(np.diag(p) - np.outer(p, p), np.outer(x, x))
        for w, p, x in zip(weights, P, rows, strict=True)
    )
    scores = (weights[:, None] * (np.eye(3)[Y, 1:] - P))[:, :, None] * rows[:, None]
    totals = (
        pd.DataFrame(np.linalg.solve(H, scores.reshape(len(X), -1).T).T)
        .groupby([strata, units])
        .sum()
    )
    return sum(
        len(stratum_totals) * np.cov(stratum_totals.T)
        for _, stratum_totals in totals.groupby(level=0)
    )


@pytest.mark.parametrize("scale", [1e-7, 1e6])
@pytest.mark.parametrize("strata", [None, ROWS % 4])
@pytest.mark.parametrize("clusters", [None, ROWS % 9])
def test_design_covariance_equals_linearized_covariance(clusters, strata, scale):
    weights = WEIGHTS * (ROWS % 36 != 5)  # With clusters and strata, this empties one cluster.
    table = fit_table(X, Y, scale * weights, clusters=clusters, strata=strata, df_method="residual")
    units, stratum_labels = (
        ROWS if clusters is None else clusters,
        0 * ROWS if strata is None else strata,
    )
    assert_allclose(
        table.cov, compute_linearized_covariance(table, weights, units, stratum_labels), rtol=1e-7
    )
    df = len(set(zip(units[weights > 0], stratum_labels[weights > 0], strict=True))) - len(
        set(stratum_labels)
    )
    assert (table.df_residual, table.n_observations) == (df - 2, np.count_nonzero(weights))
    assert_allclose(table.conf_int()[..., 1], table.coef + stats.t.ppf(0.975, df - 2) * table.se)
    b, V = table.coef[:, 1], table.cov[1::3, 1::3]
    F = b @ np.linalg.solve(V, b) * (df - 1) / (2 * df)
    assert_allclose(table.wald_test(0)[::2], (F, stats.f.sf(F, 2, df - 1)))
    assert table.loglik == pytest.approx(fit_table(X, Y, weights).loglik)


def test_weight_type_is_resolved_and_reported():
    integer_weights = WEIGHTS.round() + 1
    for weights, requested_weight_type, expected_weight_type, phrase in [
        (1.0 * (ROWS > 9), "auto", "frequency", "as frequencies"),
        (integer_weights, "frequency", "frequency", "as frequencies"),
        (integer_weights, "sampling", "sampling", "as sampling weights"),
        (WEIGHTS, "auto", "sampling", "as sampling weights"),
        (WEIGHTS, "frequency", "frequency", "as frequencies"),
    ]:
        table = fit_table(X, Y, weights, weight_type=requested_weight_type)
        assert table.weight_type == expected_weight_type
        assert phrase in table.summary()
        assert (
            ("AIC" in table.summary())
            == (expected_weight_type == "frequency")
            == np.isfinite(table.aic)
        )
    assert fit_table(X, Y, integer_weights, strata=ROWS % 2).weight_type == "sampling"


def test_counts_and_proportions_equal_a_binomial_glm():
    rng = np.random.default_rng(0)
    trials = rng.integers(5, 60, 240)
    events = rng.binomial(trials, special.expit(X[:, 0] + rng.standard_normal(240)))
    counts = np.c_[trials - events, events]
    proportions, glm = (
        counts / trials[:, None],
        sm.GLM(counts[:, ::-1], sm.add_constant(X), sm.families.Binomial()),
    )
    for kind, statsmodels_type in [("auto", "nonrobust"), ("HC0", "HC0")]:
        errors = glm.fit(cov_type=statsmodels_type, tol=1e-12).bse
        assert_allclose(fit_table(X, counts, cov_type=kind).se[0], errors, rtol=1e-6)
        assert_allclose(fit_table(X, proportions, trials, cov_type=kind).se[0], errors, rtol=1e-6)
    assert fit_table(X, proportions, trials).aic == pytest.approx(fit_table(X, counts).aic)
    rounded_table = fit_table(X, proportions.round(3), trials, weight_type="trials")
    assert_allclose(rounded_table.se, fit_table(X, counts).se, rtol=0.01)


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (
            lambda: fit_table(X, Y, WEIGHTS).lr_test(fit_table(X[:, :1], Y, WEIGHTS)),
            "sampling weights",
        ),
        (lambda: fit_table(X, Y, WEIGHTS).conf_int(method="profile"), "sampling weights"),
        (lambda: fit_table(X, Y, WEIGHTS, cov_type="model"), "frequency"),
        (lambda: fit_table(X, Y, WEIGHTS, sl.FirthLogisticRegression()), "Firth"),
        (lambda: fit_table(X, Y, None, sl.FirthLogisticRegression(), clusters=ROWS), "Firth"),
        (lambda: fit_table(X, Y, strata=ROWS > 0), "2 rows.*1 in strata False.*subpopulation"),
        (lambda: fit_table(X, Y, strata=ROWS % 2, clusters=ROWS % 4).wald_test([0, 1]), "singular"),
        (lambda: fit_table(X, Y, WEIGHTS.round()), "weight_type is required"),
        (lambda: fit_table(X, np.eye(3)[Y] * 0.7 + 0.1, ROWS + 1), 'weight_type="trials"'),
        (lambda: fit_table(X, np.eye(3)[Y] * 0.7 + 0.1, ROWS + 10**7), "weight_type is required"),
        (lambda: fit_table(X, Y, strata=ROWS % 2, cov_type="HC0"), "strata"),
        (lambda: fit_table(X, Y, strata=ROWS[1:]), "strata must have shape"),
        (lambda: fit_table(X, Y, WEIGHTS, strata=ROWS % 2, weight_type="frequency"), "sampling"),
        (
            lambda: fit_table([[0], [1]], [[3, 4], [5, 2]], cov_type="HC0"),
            "requires more rows.*got 2 rows",
        ),
    ],
)
def test_invalid_sampling_options_raise(call, reason):
    with pytest.raises(ValueError, match=reason):
        call()


@pytest.mark.parametrize(
    "convert",
    [
        lambda y: y,
        pd.Series,
        lambda y: pl.Series(list(y), dtype=pl.Enum(list(y.categories))),
        lambda y: pa.array(y.as_ordered()),
    ],
)
def test_the_first_level_of_a_categorical_outcome_is_the_reference(convert):
    y = pd.Categorical.from_codes(1 + (Y > 0), ["unused", "control", "case"])
    table = fit_table(X, convert(y))
    assert (table.reference, table.all_classes.tolist()) == ("control", ["case", "control"])
    assert_allclose(table.coef, fit_table(X, Y > 0).coef)


@pytest.mark.parametrize("units", [ROWS, ROWS // 10])
def test_incomplete_rows_stay_in_the_design(units):
    # The complete rows cover one cluster of the first stratum, and parts of other clusters.
    strata, is_complete = ROWS // 40, (ROWS >= 30) & (ROWS % 7 > 0)
    data = {"y": Y, "a": np.where(is_complete, X[:, 0], np.nan), "b": X[:, 1]}
    clusters = None if units is ROWS else units
    table = sl.multinom("y ~ a + b", data, weights=WEIGHTS, clusters=clusters, strata=strata)
    assert_allclose(
        table.cov, compute_linearized_covariance(table, WEIGHTS * is_complete, units, strata), 1e-7
    )
    assert table.n_dropped == np.count_nonzero(~is_complete)


def test_row_with_missing_cluster_is_excluded_from_design():
    data = pd.DataFrame({"y": Y, "a": X[:, 0], "w": WEIGHTS, "unit": ROWS // 10})
    incomplete_data = data.assign(unit=data.unit.where(ROWS >= 10))
    tables = (
        sl.multinom("y ~ a", d, weights="w", clusters="unit") for d in (incomplete_data, data[10:])
    )
    assert_allclose(*(table.cov for table in tables))


def test_base_level_comes_from_rows_with_weight():
    data = pd.DataFrame({"y": Y, "area": np.resize(["city", "rural", "town"], 240)})
    table = sl.multinom("y ~ area", data, weights=WEIGHTS * (data.area != "city"))
    assert (table.terms.tolist(), table.n_dropped) == (["intercept", "area[T.town]"], 0)
    totals = np.log(pd.crosstab(data.area, Y, WEIGHTS, aggfunc="sum").to_numpy())
    assert_allclose(table.coef[:, 1], totals[2, 1:] - totals[2, 0] - totals[1, 1:] + totals[1, 0])
    with pytest.raises(ValueError, match="all zero"):
        sl.multinom("y ~ area", data, weights=0 * WEIGHTS)


def test_level_with_zero_counts_is_not_base_level():
    counts = {"area": ["city", "rural", "town"], "no": [0, 10, 5], "yes": [0, 2, 4]}
    table = sl.multinom("no + yes ~ area", counts, missing="raise")
    assert (table.terms.tolist(), table.n_dropped) == (["intercept", "area[T.town]"], 0)
    assert_allclose(table.odds_ratios, [[0.2, 4]])
