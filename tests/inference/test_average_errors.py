"""Test margins and effects with sampled covariates, and with offsets that are predictors."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy.special import expit, softmax

import softlogit as sl


def make_survey(n_classes):
    rng = np.random.default_rng(0)
    cluster = np.repeat(np.arange(12), 25)
    x = rng.normal(size=12)[cluster] + 0.5 * rng.normal(size=300)
    logits = np.outer(x, np.arange(n_classes)) + rng.gumbel(size=(300, n_classes))
    columns = {"cluster": cluster, "stratum": cluster // 3, "x": x, "y": logits.argmax(axis=1)}
    return pd.DataFrame(columns).assign(arm=rng.integers(2, size=300), w=rng.uniform(1, 3, 300))


def compute_averages(frame):
    """Return the margin at x = 1, the slope in x and the effect of arm, from a new fit."""
    coef = sl.multinom("y ~ x + arm", frame, weights="w", weight_type="frequency").coef

    def compute_mean_probabilities(x, arm):
        logits = np.c_[np.ones(300), x + np.zeros(300), arm + np.zeros(300)] @ coef.T
        return np.average(softmax(np.c_[np.zeros(300), logits], axis=1), 0, frame.w)

    slope = (
        compute_mean_probabilities(frame.x + 1e-4, frame.arm)
        - compute_mean_probabilities(frame.x - 1e-4, frame.arm)
    ) / 2e-4
    return np.c_[
        compute_mean_probabilities(1, frame.arm),
        slope,
        compute_mean_probabilities(frame.x, 1) - compute_mean_probabilities(frame.x, 0),
    ]


@pytest.mark.parametrize("n_classes", [2, 3])
def test_survey_errors_of_averages_equal_infinitesimal_jackknife(n_classes):
    frame = make_survey(n_classes)
    frame.loc[frame.cluster == 4, "w"] = 0  # A cluster outside the subpopulation.
    baseline = compute_averages(frame)
    influences = [
        (compute_averages(frame.assign(w=frame.w * (1 + 1e-4 * (frame.cluster == g)))) - baseline)
        / 1e-4
        for g in range(12)
    ]
    influences_by_stratum = np.reshape(influences, (4, 3, *baseline.shape))
    expected = np.sqrt(3 * influences_by_stratum.var(axis=1, ddof=1).sum(axis=0))
    options = {"clusters": frame.cluster, "strata": frame.stratum}
    X = frame[["x", "arm"]]
    model = sl.LogisticRegression(np.inf).fit(X, frame.y, frame.w)

    for table in (
        sl.multinom("y ~ x + arm", frame, weights="w", **options),
        sl.infer(model, X, frame.y, frame.w, **options),
    ):
        actual = np.c_[table.margins({"x": 1}).se, table.marginal_effects().se]
        assert_allclose(actual, expected, rtol=1e-3)


@pytest.mark.parametrize("clusters", [None, "cluster"])
def test_margin_as_observed_has_error_of_survey_mean(clusters):
    frame = make_survey(2)
    mean = np.average(frame.y, weights=frame.w)
    deviations = frame.w * (frame.y - mean) / frame.w.sum()
    totals = deviations if clusters is None else deviations.groupby(frame.cluster).sum()

    margins = sl.multinom("y ~ x", frame, weights="w", clusters=clusters).margins()

    assert margins.coef[1, 0] == pytest.approx(mean)
    assert margins.se[1, 0] == pytest.approx(np.sqrt(len(totals) * totals.var()))


@pytest.mark.parametrize("route", ["name", "array", "reference", "infer"])
def test_offset_that_is_a_predictor_moves_with_it(route):
    frame = make_survey(2)
    X = frame[["x", "arm"]]
    fit = sm.Logit(frame.y, sm.add_constant(X), offset=frame.x).fit(disp=0)
    intercept, slope, arm_slope = fit.params
    fitted_probabilities = fit.predict()
    tables = {
        "name": lambda: sl.multinom("y ~ x + arm", frame, offset="x"),
        "array": lambda: sl.multinom("y ~ x + arm", frame, offset=frame.x.to_numpy()),
        "reference": lambda: sl.multinom("y ~ x + arm", frame, offset="x", reference=1),
        "infer": lambda: sl.infer(
            sl.LogisticRegression(np.inf).fit(X, frame.y, offset=frame.x),
            X,
            frame.y,
            offset=frame.x,
        ),
    }

    table = tables[route]()

    expected_margin = expit(intercept + (slope + 1) * 2 + arm_slope * frame.arm).mean()
    assert table.margins({"x": 2}).coef[1, 0] == pytest.approx(expected_margin)
    effects = table.marginal_effects()
    assert effects.coef[1, 0] == pytest.approx(
        (slope + 1) * (fitted_probabilities * (1 - fitted_probabilities)).mean()
    )
    assert_allclose(effects.se, sl.multinom("y ~ x + arm", frame).marginal_effects().se, rtol=1e-6)
