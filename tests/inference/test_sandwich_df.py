"""Degrees of freedom and statuses under a sandwich covariance."""

import error_rates
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats
from separation import make_random_problem

import softlogit as sl
from softlogit.inference import unit_moments


def make_clustered_frame(n_clusters, cluster_size, n_classes=2, seed=0):
    rng = np.random.default_rng(seed)
    cluster = np.repeat(np.arange(n_clusters), cluster_size)
    x, weight = rng.normal(size=len(cluster)), rng.uniform(0.5, 2, len(cluster))
    y = rng.integers(n_classes, size=len(cluster))
    return pd.DataFrame({"cluster": cluster, "x": x, "weight": weight, "y": y})


def compute_exact_quantiles(table, X, units, strata):
    """Return each coefficient's 97.5% critical value, from the whole covariance of the scores."""
    design = np.c_[np.ones(len(X)), X]
    P = special.softmax(np.c_[np.zeros(len(X)), design @ table.coef.T], axis=1)[:, 1:]
    row_matrices = [
        np.kron(np.diag(p) - np.outer(p, p), np.outer(x, x)) for p, x in zip(P, design, strict=True)
    ]
    unit_matrices = np.array(
        [np.sum(np.array(row_matrices)[units == g], axis=0) for g in np.unique(units)]
    )
    bread, n_units = np.linalg.inv(unit_matrices.sum(axis=0)), len(unit_matrices)
    if strata is None:
        form = np.eye(n_units) * n_units / (n_units - 1) * (len(X) - 1) / (len(X) - len(bread))
    else:
        is_same = strata[:, None] == strata
        sizes = is_same.sum(axis=1)
        form = (np.eye(n_units) - is_same / sizes) * sizes / (sizes - 1)
    quantiles = []
    for direction in bread:
        loadings = unit_matrices @ direction
        covariance = np.diag(loadings @ direction) - loadings @ bread @ loadings.T
        mean, half_variance = (
            np.trace(form @ covariance),
            np.trace((form @ covariance) @ (form @ covariance)),
        )
        bias = mean / (loadings @ direction).sum()
        quantiles.append(stats.t.ppf(0.975, mean**2 / half_variance) / np.sqrt(bias))
    return np.reshape(quantiles, table.coef.shape)


@pytest.mark.parametrize("is_stratified", [False, True])
@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize("seed", range(3))
def test_critical_values_match_exact_satterthwaite_moments(seed, n_classes, is_stratified):
    rng = np.random.default_rng(seed)
    units = np.repeat(np.arange(24), rng.integers(5, 30, 24))
    X = np.c_[rng.normal(size=len(units)), rng.normal(size=24)[units]]
    y = rng.integers(n_classes, size=len(units))
    unit_strata = np.arange(24) // 4 if is_stratified else None

    table = sl.infer(
        sl.LogisticRegression(np.inf).fit(X, y),
        X,
        y,
        clusters=units,
        strata=unit_strata[units] if is_stratified else None,
    )

    critical_values = (table.conf_int()[..., 1] - table.coef) / table.se
    # The table shrinks all units' variances alike, which is conservative under high leverage.
    ratios = critical_values / compute_exact_quantiles(table, X, units, unit_strata)
    assert 0.995 < ratios.min() <= ratios.max() < 1.07
    assert_allclose(table.pvalues, 2 * stats.t.sf(abs(table.coef / table.se), table.df))


@pytest.mark.parametrize(("n_strata", "expected_df"), [(1, 11), (3, 9), (6, 6)])
def test_mean_of_equal_clusters_has_design_df(n_strata, expected_df):
    frame = make_clustered_frame(12, 20, n_classes=3)
    table = sl.multinom("y ~ 1", frame, clusters="cluster", strata=frame.cluster % n_strata)
    assert_allclose(table.df, expected_df, rtol=1e-5)
    assert table.contrast([1]).test.df == (2, pytest.approx(expected_df - 1))


def test_moments_do_not_depend_on_batching_units_or_row_order(monkeypatch):
    frame = make_clustered_frame(12, 30, n_classes=3)[7:]
    options = {"clusters": "cluster", "weights": "weight", "strata": "stratum"}
    frame["stratum"] = frame.cluster % 3
    expected = sl.multinom("y ~ x", frame, **options)
    monkeypatch.setattr(unit_moments, "MIN_ROWS_FOR_GRAM_KERNEL", 1)
    monkeypatch.setattr(unit_moments, "BATCH_SIZE", 1)

    actual = sl.multinom("y ~ I(1e6 * x)", frame.sample(frac=1, random_state=0), **options)

    assert_allclose(actual.df, expected.df, rtol=1e-6)


def test_single_coefficient_has_one_pvalue_in_table_wald_test_and_contrast():
    table = sl.multinom("y ~ x", make_clustered_frame(8, 30), clusters="cluster")
    pvalues = (
        table.wald_test("x").pvalue,
        table.contrast({"x": 1}).pvalues[0, 0],
        table.anova().p["x"],
    )
    assert_allclose(pvalues, table.pvalues[0, 1])
    assert f"{table.df[0, 1]:.3g}" in table.summary()


@pytest.mark.parametrize("draw", [error_rates.draw_unequal_clusters, error_rates.draw_survey])
def test_default_tests_and_intervals_hold_their_level_with_few_clusters(draw):
    """With 100 samples, the standard error of one rate is 0.022."""
    rates = error_rates.simulate_error_rates(draw, n_classes=3, n_clusters=12, n_samples=100)
    assert rates.pop("tests").mean() < 0.08
    assert min(rate.mean() for rate in rates.values()) > 0.92


@pytest.mark.parametrize("df_method", ["satterthwaite", "residual"])
@pytest.mark.parametrize(
    "options",
    [
        {"clusters": "cluster"},
        {"clusters": "cluster", "weights": "weight"},
        {"clusters": "cluster", "strata": np.arange(1200) // 120},
    ],
)
def test_effect_of_single_treated_cluster_is_unreplicated(options, df_method):
    frame = make_clustered_frame(30, 40).eval("treated = 1 * (cluster == 0)")

    table = sl.multinom("y ~ x + treated", frame, df_method=df_method, **options)

    assert table.status.tolist() == [["finite", "finite", "unreplicated"]]
    assert np.isfinite(table.coef).all()
    assert np.isnan([table.se[0, 2], table.pvalues[0, 2], *table.conf_int()[0, 2]]).all()
    assert "depends on a single cluster" in table.summary()
    assert table.anova().p.isna().tolist() == [False, True]
    assert table.marginal_effects().status[0].tolist() == ["finite", "unreplicated"]
    assert table.margins({"treated": [0, 1]}).status[0].tolist() == ["finite", "unreplicated"]
    assert table.predict(frame[39:41]).status[0].tolist() == ["unreplicated", "finite"]
    with pytest.raises(ValueError, match="single cluster"):
        table.wald_test(["x", "treated"])


def test_coefficient_of_single_row_of_counts_is_unreplicated():
    events = np.random.default_rng(0).binomial(40, 0.3, 12)
    data = {"yes": events, "no": 40 - events, "dose": ["a"] * 11 + ["b"]}
    table = sl.multinom("no + yes ~ dose", data, cov_type="HC0")
    assert table.status.tolist() == [["finite", "unreplicated"]]


def test_contrast_of_replicated_levels_is_finite_if_base_level_is_one_cluster():
    frame = make_clustered_frame(21, 30)
    frame["arm"] = np.array(["a"] + ["b", "c"] * 10)[frame.cluster]
    table = sl.multinom("y ~ arm", frame, clusters="cluster")
    expected = sl.multinom("y ~ C(arm, Treatment('b'))", frame, clusters="cluster")

    assert expected.status[0].tolist() == ["finite", "unreplicated", "finite"]
    assert expected.df[0, 2] == pytest.approx(18, rel=0.3)
    assert table.contrast({"arm[T.c]": 1, "arm[T.b]": -1}).se == pytest.approx(expected.se[0, 2])


def test_cluster_fixed_effects_keep_errors_of_other_terms():
    frame = make_clustered_frame(30, 60)
    design = np.c_[frame.x, np.eye(30)[frame.cluster]]
    expected = sm.Logit(frame.y.to_numpy(), design).fit(
        disp=False, cov_type="cluster", cov_kwds={"groups": frame.cluster}
    )

    table = sl.multinom("y ~ x + C(cluster)", frame, clusters="cluster")

    assert table.se[0, 1] == pytest.approx(expected.bse[0], rel=1e-6)
    assert_array_equal(table.status[0] == "finite", table.terms == "x")
    assert table.df[0, 1] == pytest.approx(29, rel=0.1)
    assert table.margins({"x": 1}).status[0, 0] == table.marginal_effects().status[0, 0] == "finite"


def test_design_with_more_terms_than_df_rejects_only_tests_that_lack_rank():
    frame = make_clustered_frame(30, 40).eval("stratum = cluster // 2")
    frame["level"] = np.random.default_rng(1).integers(18, size=len(frame))

    table = sl.multinom(
        "y ~ x + C(level)", frame, weights="weight", clusters="cluster", strata="stratum"
    )

    assert np.isfinite(table.pvalues).all()
    assert table.anova().p.isna().tolist() == [False, True]
    with pytest.raises(ValueError, match="outnumber the clusters"):
        table.wald_test("level")


@pytest.mark.parametrize("options", [{"clusters": "cluster"}, {"weights": "weight"}])
def test_class_in_single_unit_is_unreplicated(options):
    frame = make_clustered_frame(15, 20)
    frame.loc[: 5 if "clusters" in options else 0, "y"] = 2
    table = sl.multinom("y ~ x", frame, **options)
    assert table.status.tolist() == [["finite"] * 2, ["unreplicated"] * 2]


@pytest.mark.parametrize(("n_events", "n_event_clusters"), [(2, 15), (3, 15), (5, 15), (8, 2)])
def test_slope_of_rare_class_rejects_at_most_at_nominal_rate(n_events, n_event_clusters):
    """Without the event concentration correction, the rejection rate is up to 30%."""
    clusters, rng, rejections = np.arange(300) % 15, np.random.default_rng(0), []
    for _ in range(100):
        X, y = rng.normal(size=(300, 1)), rng.integers(2, size=300)
        y[rng.choice(np.flatnonzero(clusters < n_event_clusters), n_events, replace=False)] = 2
        table = sl.infer(sl.LogisticRegression(np.inf).fit(X, y), X, y, clusters=clusters)
        rejections.append(table.pvalues[1, 1] < 0.05)
    assert np.mean(rejections) <= 0.08


@pytest.mark.filterwarnings("ignore::softlogit.SeparationWarning")
@pytest.mark.parametrize("seed", range(25))
def test_clusters_do_not_change_statuses_under_separation(seed):
    X, T, fit_intercept = make_random_problem(seed, 40)
    X, T = np.tile(X, (3, 1)), np.tile(T, (3, 1))
    model = sl.LogisticRegression(np.inf, fit_intercept=fit_intercept).fit(X, T)
    expected = sl.infer(model, X, T, cov_type="model").status

    table = sl.infer(model, X, T, clusters=np.arange(len(X)), strata=np.zeros(len(X)))

    assert_array_equal(np.where(table.status == "unreplicated", "finite", table.status), expected)
    assert_array_equal(np.isfinite(table.pvalues), table.status == "finite")
    assert "design-based" in table.summary()
    assert table.margins().coef.shape == (T.shape[1], 1)


@pytest.mark.filterwarnings("ignore::softlogit.SeparationWarning")
def test_complete_separation_with_clusters_gives_no_finite_coefficient():
    data = {"x": np.arange(20), "y": np.arange(20) > 9, "cluster": np.arange(20) % 5}
    table = sl.multinom("y ~ x", data, clusters="cluster")
    assert table.status.tolist() == [["-inf", "+inf"]]
    assert table.marginal_effects().status[0, 0] == "separated"
