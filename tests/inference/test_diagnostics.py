"""Test residuals, influence and variance inflation against statsmodels and their definitions."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import reference
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy.special import softmax
from statsmodels.stats.outliers_influence import variance_inflation_factor

import softlogit as sl


def make_counts(n_classes, n_rows=110, n_trials=6):
    """Return a frame of features with a string index, and a matrix of counts."""
    rng = np.random.default_rng(n_classes)
    X = rng.normal(size=(n_rows, 3)) @ np.triu(np.ones((3, 3)))
    P = softmax(0.3 * X @ rng.normal(size=(3, n_classes)), axis=1)
    frame = pd.DataFrame(X, [f"row{index}" for index in range(n_rows)], ["a", "b", "c"])
    return frame, rng.multinomial(rng.integers(1, n_trials + 1, n_rows), P)


def fit_counts(X, counts, **options):
    y = counts.argmax(axis=1) if counts.max() == 1 else counts
    model = sl.LogisticRegression(np.inf, targets="auto" if y.ndim == 1 else "counts")
    return sl.infer(model.fit(X, y), X, y, **options)


@pytest.mark.parametrize("n_trials", [1, 6])
@pytest.mark.parametrize("reference_class", [0, 1])
def test_two_class_diagnostics_match_binomial_glm(n_trials, reference_class):
    X, counts = make_counts(2, n_trials=n_trials)
    table = fit_counts(X, counts, reference=reference_class)

    events_first = counts[:, [1 - reference_class, reference_class]]
    glm = sm.GLM(events_first, sm.add_constant(X), sm.families.Binomial()).fit(tol=1e-12)
    influence = glm.get_influence()
    assert_allclose(table.get_residuals(), glm.resid_pearson)
    assert_allclose(table.get_residuals("deviance"), glm.resid_deviance)
    assert_allclose(table.get_residuals("response"), glm.resid_response / counts.sum(axis=1))
    assert_allclose(table.get_influence().leverage, influence.hat_matrix_diag)
    assert_allclose(table.get_influence().cooks_distance, influence.cooks_distance[0])


@pytest.mark.parametrize("n_trials", [1, 6])
def test_multinomial_residuals_match_poisson_family(n_trials):
    """Given the totals of its rows, a Poisson model of the cells is the multinomial model."""
    X, counts = make_counts(4, n_trials=n_trials)
    table = fit_counts(X, counts)
    P, totals = table.predict(X).coef.T, counts.sum(axis=1, keepdims=True)

    deviance_residuals = table.get_residuals("deviance")

    assert_allclose(deviance_residuals, sm.families.Poisson().resid_dev(counts, totals * P))
    assert_allclose(np.square(deviance_residuals).to_numpy().sum(), table.deviance)
    assert_allclose(table.get_residuals(), (counts - totals * P) / np.sqrt(totals * P))
    assert_allclose(table.get_residuals("response"), counts / totals - P)
    assert deviance_residuals.columns.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(("n_classes", "n_trials"), [(3, 1), (4, 6), (9, 6)])
def test_influence_matches_newton_step_without_row(n_classes, n_trials):
    X, counts = make_counts(n_classes, n_trials=n_trials)
    table = fit_counts(X, counts, cov_type="HC0")
    P, totals = table.predict(X).coef.T[:, 1:], counts.sum(axis=1)
    rows = list(zip(sm.add_constant(X).to_numpy(), P, totals, counts[:, 1:], strict=True))
    hessians = [n * np.kron(np.diag(p) - np.outer(p, p), np.outer(x, x)) for x, p, n, _ in rows]
    scores = np.array([np.kron(y - n * p, x) for x, p, n, y in rows])
    H = sum(hessians)
    steps = np.linalg.solve(H - hessians, scores[:, :, None])[:, :, 0]

    influence = table.get_influence()

    assert_allclose(influence.leverage, np.trace(np.linalg.solve(H, hessians), axis1=1, axis2=2))
    assert_allclose(influence.cooks_distance, np.einsum("ni,ij,nj->n", steps, H, steps) / len(H))


def test_influence_does_not_depend_on_thread_count():
    X, y = reference.make_dataset(20_000, 4, 3)
    models = (sl.LogisticRegression(np.inf, n_threads=count).fit(X, y) for count in (1, 2))
    serial_influence, parallel_influence = (sl.infer(m, X, y).get_influence() for m in models)
    assert_allclose(parallel_influence, serial_influence, rtol=1e-6)
    assert_allclose(parallel_influence.leverage.sum(), 10)


def test_saturated_model_has_zero_residuals_and_undefined_distances():
    counts = {"area": list("abc"), "no": [5, 9, 3], "maybe": [1, 2, 7], "yes": [4, 2, 3]}
    table = sl.multinom("no + maybe + yes ~ area", counts)
    assert_allclose(table.get_residuals("deviance"), 0, atol=1e-9)
    assert_allclose(table.get_influence(), [[2, np.nan]] * 3)


def test_separated_rows_have_no_residual_or_influence():
    X, counts = make_counts(2, n_trials=1)
    frame = X.assign(y=counts[:, 1], rare=1 * (X.a > 1) * counts[:, 1])
    with pytest.warns(sl.SeparationWarning):
        table = sl.multinom("y ~ a + rare", frame)
    limit_table = sl.multinom("y ~ a", frame[frame.rare == 0])

    for kind in ("pearson", "deviance"):
        expected_residuals = limit_table.get_residuals(kind).reindex(frame.index, fill_value=0)
        assert_allclose(table.get_residuals(kind), expected_residuals, atol=1e-100)
    expected_leverages = limit_table.get_influence().leverage.reindex(frame.index, fill_value=0)
    assert_allclose(table.get_influence().leverage, expected_leverages, atol=1e-12)
    with pytest.raises(ValueError, match="Firth"):
        table.get_vif()


def test_residual_of_nearly_certain_row_has_full_precision():
    X, counts = make_counts(2, n_trials=1)
    frame = X.assign(y=1 * (X.a + 2 * counts[:, 1] > 1))
    frame.loc["row0", ["a", "y"]] = 40, 1
    table = sl.multinom("y ~ a", frame)
    odds = np.exp(table.coef[0] @ [1, 40])
    assert odds > 1e20
    assert_allclose(table.get_residuals().iloc[0], odds**-0.5)
    assert_allclose(table.get_residuals("deviance").iloc[0], np.sqrt(2 / odds))


def test_scale_of_sampling_weights_has_no_effect():
    X, counts = make_counts(3, n_trials=1)
    frame = X.assign(y=counts.argmax(axis=1), w=np.exp(X.c / 4))
    tables = [sl.multinom("y ~ a + b", frame, weights=scale * frame.w) for scale in (1, 1000)]
    assert_allclose(*(table.get_residuals() for table in tables))
    assert_allclose(*(table.get_influence() for table in tables))


@pytest.mark.parametrize("uses_multi_index", [False, True])
def test_diagnostics_have_index_of_fitted_rows(uses_multi_index):
    X, counts = make_counts(3, n_trials=1)
    frame = X.assign(y=counts.argmax(axis=1), w=np.arange(110) % 7 > 0).rename_axis("person")
    if uses_multi_index:
        frame = frame.set_index(pd.date_range("2020", periods=110, name="day"), append=True)
    model = sl.LogisticRegression(np.inf).fit(frame[["a"]], frame.y, frame.w)
    matrix_table = sl.infer(model, frame[["a"]], frame.y, frame.w, store_data=True)
    frame["b"] = frame.b.where(frame.c < 1)
    formula_table = sl.multinom("y ~ b", frame, weights="w", store_data=True)

    for table, rows in [(matrix_table, frame), (formula_table, frame.dropna())]:
        restored_table = pickle.loads(pickle.dumps(table))
        for result in (table.get_influence(), restored_table.get_residuals()):
            pd.testing.assert_index_equal(result.index, rows.index[rows.w])


def test_diagnostics_of_polars_frame_have_row_positions():
    data = {"x": [0.5, None, 1, 2, 3, None, 4], "y": [0, 1, 1, 0, 1, 0, 1]}
    residuals = sl.multinom("y ~ x", pl.DataFrame(data)).get_residuals()
    assert residuals.index.tolist() == [0, 2, 3, 4, 6]


def test_restored_table_needs_rows_for_residuals_but_not_for_vif():
    X, counts = make_counts(3)
    table = fit_counts(X, counts)
    restored_table = pickle.loads(pickle.dumps(table))

    assert_allclose(restored_table.get_vif(), table.get_vif())
    with pytest.raises(ValueError, match="attach_data"):
        restored_table.get_residuals()
    residuals = restored_table.attach_data(X[::-1], counts[::-1]).get_residuals()
    pd.testing.assert_frame_equal(residuals, table.get_residuals()[::-1])


@pytest.mark.parametrize(
    "path",
    sorted(Path(__file__).parents[1].glob("stored/inference_?.pickle")),
    ids=lambda p: p.stem,
)
def test_table_of_earlier_format_has_diagnostics_or_raises(path):
    table = pickle.loads(path.read_bytes())
    assert_allclose(table.get_vif().gvif, 1 / (1 - compute_correlations(table.cov)[1, 2] ** 2))
    if path.stem in ("inference_2", "inference_3"):
        with pytest.raises(ValueError, match="attach_data"):
            table.get_influence()
    else:
        assert_allclose(table.get_influence().leverage.sum(), table.n_parameters)


def compute_correlations(covariance):
    errors = np.sqrt(covariance.diagonal())
    return covariance / errors / errors[:, None]


def test_vif_at_constant_probabilities_is_that_of_linear_regression():
    X = make_counts(2)[0]
    expected_factors = [variance_inflation_factor(sm.add_constant(X), j) for j in (1, 2, 3)]
    vif = fit_counts(X, np.tile([2, 3, 5], (len(X), 1))).get_vif()
    assert_allclose(vif.se_inflation**2, expected_factors)


@pytest.mark.parametrize("options", [{}, {"reference": 2}, {"cov_type": "HC0"}])
def test_gvif_matches_ratio_of_determinants(options):
    X, counts = make_counts(3, n_rows=300, n_trials=1)
    frame = X.assign(y=counts.argmax(axis=1), g=pd.cut(X.c, [-9, -1, 1, 9], labels=list("uvw")))
    table = sl.multinom("y ~ a + g + a:b", frame, cov_type=options.get("cov_type", "model"))
    R, terms = compute_correlations(table.cov), np.tile(table.terms, 2)

    def compute_determinant(mask):
        return np.linalg.det(R[np.ix_(mask, mask)])

    vif = sl.multinom("y ~ a + g + a:b", frame, **options).get_vif()

    for term in ("a", "g", "a:b"):
        is_term = np.array([name.partition("[")[0] == term for name in terms])
        is_slope = terms != "intercept"
        product = compute_determinant(is_term) * compute_determinant(is_slope & ~is_term)
        assert_allclose(vif.gvif[term], product / compute_determinant(is_slope))
        assert vif.df[term] == is_term.sum()


def test_vif_is_accurate_for_nearly_collinear_columns():
    """Replacing b by a + 1e-7 b keeps the fit, and multiplies the variance of b by 1e14."""
    X, counts = make_counts(2)
    close_X = X.assign(b=X.a + 1e-7 * X.b)
    table = fit_counts(X, counts)
    weights = table.predict(X).coef.prod(axis=0) * counts.sum(axis=1)
    variance = np.cov(close_X.b, aweights=weights, ddof=0) * weights.sum()
    expected_factor = 1e14 * table.se[0, 2] ** 2 * variance
    assert_allclose(fit_counts(close_X, counts).get_vif().gvif["b"], expected_factor, rtol=1e-6)


def test_vif_of_linearly_dependent_terms_is_infinite():
    X, counts = make_counts(3)
    vif = fit_counts(X.assign(total=X.a + X.b), counts).get_vif()
    assert_allclose(vif.gvif, [np.inf, np.inf, fit_counts(X, counts).get_vif().gvif["c"], np.inf])


def test_vif_of_intercept_only_model_is_empty():
    assert sl.multinom("y ~ 1", {"y": [0, 1, 1]}).get_vif().empty


def test_singular_covariance_and_unknown_kind_raise():
    table = fit_counts(*make_counts(4), clusters=np.arange(110) % 6)
    with pytest.raises(ValueError, match="nonsingular covariance"):
        table.get_vif()
    with pytest.raises(ValueError, match="kind"):
        table.get_residuals("working")
