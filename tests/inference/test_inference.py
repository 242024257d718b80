import pickle

import numpy as np
import pandas as pd
import pytest
import reference
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg, optimize, sparse, special, stats
from separation import add_intercept_column, make_random_problem
from sklearn.datasets import load_digits, load_iris
from sklearn.utils.estimator_checks import parametrize_with_checks

import softlogit as sl
from softlogit.fitting.unpenalized import firth
from softlogit.inference import estimability, refinement

pytestmark = pytest.mark.filterwarnings("ignore::softlogit.SeparationWarning")


def fit_table(X, y, weights=None, *, model=None, offset=None, **options):
    model = (model or sl.LogisticRegression(np.inf)).fit(X, y, weights, offset)
    return sl.infer(model, X, y, weights, offset=offset, **options)


def make_mixed_dataset(n_classes=3, n_rows=400):
    X, y = reference.make_dataset(n_rows, 3, n_classes, signal=1.5)
    return np.c_[X[:, :2] * [1, 30] + [0, 200], X[:, 2] > 0], y


def fit_statsmodels(X, y, **options):
    return sm.MNLogit(y, sm.add_constant(X)).fit(disp=0, tol=1e-13, **options)


@pytest.mark.parametrize("n_classes", [2, 4])
def test_table_equals_statsmodels(n_classes):
    X, y = make_mixed_dataset(n_classes)
    table, reference_fit = fit_table(sparse.csr_array(X), y), fit_statsmodels(X, y)
    for actual, expected in [
        (table.coef, reference_fit.params.T),
        (table.se, reference_fit.bse.T),
        (table.pvalues, reference_fit.pvalues.T),
        (table.conf_int(0.9), reference_fit.conf_int(0.1)),
        (table.cov, reference_fit.cov_params()),
        (
            (table.loglik, table.aic, table.bic),
            (reference_fit.llf, reference_fit.aic, reference_fit.bic),
        ),
    ]:
        assert_allclose(actual, expected, rtol=1e-9)
    assert table.pseudo_r2 == pytest.approx(reference_fit.prsquared)
    selection = np.kron(np.eye(n_classes - 1), np.eye(4)[[1, 3]])
    wald = selection @ reference_fit.params.T.ravel()
    wald = wald @ np.linalg.solve(selection @ reference_fit.cov_params() @ selection.T, wald)
    assert_allclose(
        table.wald_test(["x0", 2]), (wald, len(selection), stats.chi2.sf(wald, len(selection)))
    )
    ratio = 2 * (reference_fit.llf - fit_statsmodels(X[:, :1], y).llf)
    assert_allclose(table.lr_test(fit_table(X[:, :1] * 2, y))[:2], (ratio, len(selection)))


@pytest.mark.parametrize("n_classes", [2, 4])
def test_robust_and_clustered_errors_equal_statsmodels(n_classes):
    (X, y), groups = make_mixed_dataset(n_classes), np.arange(400) % 37
    baseline = fit_statsmodels(X, y, cov_type="HC0").bse.T
    assert_allclose(fit_table(X, y, cov_type="HC0").se, baseline)
    assert_allclose(
        fit_table(X, y, cov_type="HC1").se, baseline * np.sqrt(400 / (400 - baseline.size))
    )
    clustered_se = fit_statsmodels(X, y, cov_type="cluster", cov_kwds={"groups": groups}).bse.T
    assert_allclose(fit_table(X, y, clusters=[f"g{group}" for group in groups]).se, clustered_se)
    with pytest.raises(ValueError, match="at least 2 labels"):
        fit_table(X, y, clusters=0 * groups)
    with pytest.raises(ValueError, match="singular"):
        fit_table(*make_mixed_dataset(4), clusters=groups % 5).wald_test([0, 1])


@pytest.mark.parametrize("n_classes", [2, 4])
def test_marginal_effects_equal_statsmodels_and_finite_differences(n_classes):
    X, y = make_mixed_dataset(n_classes)
    table, reference_fit = fit_table(X, y, reference=1), fit_statsmodels(X, y)
    slopes, expected = table.marginal_effects(discrete=False), reference_fit.get_margeff()
    assert_allclose(slopes.coef, expected.margeff.T)
    assert_allclose(slopes.se, expected.margeff_se.T, rtol=1e-5)

    def compute_probability_change(coef):
        W = np.c_[np.zeros(4), coef.reshape(-1, 4).T]
        logits_at_one, logits_at_zero = (
            np.c_[np.ones(400), X[:, :2], np.full(400, value)] @ W for value in (1, 0)
        )
        return (
            special.softmax(logits_at_one, axis=1) - special.softmax(logits_at_zero, axis=1)
        ).mean(axis=0)

    coef, effects = reference_fit.params.T.ravel(), table.marginal_effects()
    jacobian = optimize.approx_fprime(coef, compute_probability_change, 1e-9)
    assert_allclose(effects.coef, np.c_[slopes.coef[:, :2], compute_probability_change(coef)])
    assert_allclose(
        effects.se[:, 2] ** 2,
        np.diag(jacobian @ reference_fit.cov_params() @ jacobian.T),
        rtol=1e-4,
    )


def test_level_effects_equal_differences_of_proportions():
    level, y = np.arange(300) % 3, reference.make_dataset(300)[1]
    effects = fit_table(np.eye(3)[level][:, 1:], y).marginal_effects(factors=[[0, 1]])
    proportions = pd.crosstab(y, level, normalize="columns").to_numpy()
    assert_allclose(effects.coef, proportions[:, 1:] - proportions[:, :1], atol=1e-12)
    variances = proportions * (1 - proportions) / 100
    assert_allclose(effects.se**2, variances[:, 1:] + variances[:, :1])


@pytest.mark.parametrize(
    ("make_model", "cov_type"),
    [
        *((lambda: sl.LogisticRegression(np.inf), kind) for kind in ("model", "HC1", "cluster")),
        (sl.FirthLogisticRegression, "model"),
    ],
)
def test_weights_and_counts_are_frequencies(make_model, cov_type):
    """For a sandwich, a row of counts is one unit, and its weight is the number of such rows."""
    X, rng = make_mixed_dataset(n_rows=60)[0], np.random.default_rng(0)
    counts, weights, offset = rng.poisson(1, (60, 3)), rng.integers(0, 3, 60), rng.random((60, 3))
    rows, labels = np.divmod(np.repeat(np.arange(180), (counts * weights[:, None]).ravel()), 3)
    if cov_type != "model":
        rows = np.repeat(np.arange(60), weights)
        labels = counts[rows]
    weighted_table, expanded_table = (
        fit_table(
            X[indices],
            y,
            w,
            model=make_model(),
            offset=offset[indices],
            cov_type=cov_type,
            weight_type="frequency",
            clusters=indices % 20 if cov_type == "cluster" else None,
        )
        for indices, y, w in ((np.arange(60), counts, weights), (rows, labels, None))
    )
    for name in ("coef", "se", "df", "loglik", "bic", "pseudo_r2"):
        assert_allclose(getattr(weighted_table, name), getattr(expanded_table, name), rtol=1e-6)
    assert_allclose(
        weighted_table.marginal_effects().se, expanded_table.marginal_effects().se, rtol=1e-6
    )


@pytest.mark.parametrize("kind", ["labels", "proportions", "clusters"])
def test_intervals_have_nominal_coverage(kind):
    rng, W = np.random.default_rng(0), np.array([[0, 0, 0], [0.3, 1, 0], [-0.3, -0.5, 0.7]])
    new_row, coverage = np.array([[1.0, 0.5, -1]]), []
    for _ in range(400):
        X = np.c_[np.ones(400), rng.standard_normal((400, 2))]
        P, rows, options = special.softmax(X @ W.T, axis=1), np.arange(400), {}
        y = (
            rng.multinomial(4, P) / 4
            if kind == "proportions"
            else rng.multinomial(1, P).argmax(axis=1)
        )
        if kind == "clusters":
            rows = options["clusters"] = np.repeat(rows, 3)
        table = fit_table(X[rows, 1:], y[rows], **options)
        lower_bounds, upper_bounds = np.moveaxis(table.conf_int(), -1, 0)
        (_, lower_bound, upper_bound), true_probabilities = (
            table.predict_intervals(new_row[:, 1:]),
            special.softmax(new_row @ W.T),
        )
        coverage.append(
            [
                np.mean((lower_bounds < W[1:]) & (W[1:] < upper_bounds)),
                np.mean((lower_bound < true_probabilities) & (true_probabilities < upper_bound)),
            ]
        )
    assert table.cov_type == {"labels": "model", "proportions": "HC0", "clusters": "cluster"}[kind]
    assert_allclose(np.mean(coverage, axis=0), 0.95, atol=0.02)


def test_z_is_invariant_to_scaling_shifting_and_collinearity():
    X, y = make_mixed_dataset()
    baseline, transformed_table = (
        fit_table(X, y),
        fit_table((X + np.array([1e8, 0, 0])) * [1, 1e-30, 1e30], y),
    )
    assert_allclose(transformed_table.z[:, 1:], baseline.z[:, 1:], rtol=1e-6)
    t = np.round(4 * X[:, :1])
    assert_allclose(
        fit_table((2000 + t) ** [1, 2, 3], y).z[:, -1],
        fit_table(t ** [1, 2, 3], y).z[:, -1],
        rtol=1e-6,
    )


def test_aliased_columns_are_marked_and_omitted():
    X, y = make_mixed_dataset()
    X_aliased = np.c_[X, 1 - X[:, 2], 2 * X[:, 0]]
    baseline, table = fit_table(X, y), fit_table(X_aliased, y)
    assert (table.status[:, 4:] == "aliased").all()
    assert np.isnan(table.coef[:, 4:]).all()
    assert_allclose(table.se[:, :4], baseline.se)
    assert (table.aic, table.wald_test([2, 3])) == (
        pytest.approx(baseline.aic),
        pytest.approx(baseline.wald_test(2)),
    )
    lower_bounds = table.predict_intervals(np.r_[X_aliased[:1], [[0, 0, 1, 1, 0]]])[1]
    assert_allclose(lower_bounds, np.r_[baseline.predict_intervals(X[:1])[1], [[np.nan] * 3]])


def test_iris_is_finite_only_between_two_classes():
    X, y = load_iris(return_X_y=True)
    assert not (fit_table(X, y).status == "finite").any()
    table, limit = fit_table(X, y, reference=1), fit_statsmodels(X[y > 0], y[y > 0] - 1)
    assert_allclose(table.coef[1], limit.params[:, 0])
    assert_allclose(table.se[1], limit.bse[:, 0])
    assert table.loglik == pytest.approx(limit.llf)
    assert np.isnan(table.pvalues[0]).all()
    with pytest.raises(ValueError, match="finite coefficients"):
        table.wald_test(0)
    assert set(table.marginal_effects().status.ravel()) == {"separated"}
    assert np.isnan(table.predict_intervals(X)).all()
    assert set(fit_table(*load_digits(return_X_y=True)).status.ravel()) == {"not finite", "aliased"}


@pytest.mark.parametrize("seed", range(100))
def test_infinite_statuses_equal_linear_programs(seed):
    X, T, intercept = make_random_problem(seed, 40)
    if T.any(axis=0).sum() < 2:
        T = np.eye(2)[np.arange(len(X)) % 2]
    scales = 10 ** np.random.default_rng(seed).uniform(-4, 4, X.shape[1])
    table = fit_table(
        X * scales,
        T,
        model=sl.LogisticRegression(np.inf, fit_intercept=intercept),
        cov_type="model",
    )
    is_independent = table.status[0] != "aliased"
    X, K = (
        np.roll(add_intercept_column(X, intercept), intercept, axis=1)[:, is_independent],
        T.shape[1],
    )
    constraints = [
        np.kron((np.eye(K)[j] - np.eye(K)[k])[1:], X[n])
        for n, k in np.argwhere(T)
        for j in range(K)
    ]
    for contrast, status in zip(
        np.eye(len(constraints[0])), table.status[:, is_independent].ravel(), strict=True
    ):
        is_unbounded = [
            optimize.linprog(
                sign * contrast, constraints, np.zeros(len(constraints)), bounds=(-1, 1)
            ).fun
            < -1e-7
            for sign in (-1, 1)
        ]
        assert (
            status
            == ["finite", "+inf", "-inf", "undetermined"][is_unbounded[0] + 2 * is_unbounded[1]]
        )


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (sl.LogisticRegression(), "penalty"),
        (sl.LogisticRegressionCV(2), "penalty"),
        (sl.LogisticRegression(l1_ratio=1), "feature selection"),
        (sl.GroupSparseLogisticRegression(2, C=np.inf), "feature selection"),
        (sl.LogisticRegression(np.inf, label_smoothing=0.1), "smoothing"),
        (sl.LogisticRegression(np.inf, class_weight="balanced"), "class weights"),
    ],
)
def test_infer_raises_on_biased_model(model, reason):
    with pytest.raises(ValueError, match=f"{reason}.*Firth"):
        fit_table(*make_mixed_dataset(), model=model)


@pytest.mark.parametrize("model", [sl.LogisticRegression(np.inf), sl.FirthLogisticRegression()])
def test_infer_raises_on_other_data(model):
    X, y = make_mixed_dataset()
    table = fit_table(X, y, model=model)
    assert_allclose(sl.infer(model, X[::-1], y[::-1]).se, table.se)
    for data in (
        (X[1:], y[1:]),
        (X, np.roll(y, 1)),
        (X * 1.001, y),
        (X, y, np.full(400, 2)),
        (X, y + 1),
    ):
        with pytest.raises(ValueError, match="must be the model's training data"):
            sl.infer(model, *data, weight_type="frequency")
    with pytest.raises(ValueError, match=r"not nested|maximum-likelihood"):
        table.lr_test(fit_table(X[:, :1] ** 2, y))


def test_summary_escapes_labels_and_reports_separation():
    X, y = make_mixed_dataset()
    frame = pd.DataFrame(X, columns=["<b>dose</b>", "two\nlines", "flag"]).assign(
        rare=(y == 1) & (X[:, 0] > 1.5)
    )
    table = fit_table(frame, np.array(["a", "b&c", "<i>"])[y], reference="a")
    text, html = str(table.summary()), table.summary()._repr_html_()
    assert all(
        substring in text
        for substring in (
            "b&c against a",
            "two\\nlines",
            "+inf",
            "quasi-complete",
            f"{table.se[0, 1]:.4f}",
        )
    )
    assert "&lt;b&gt;dose" in html
    assert not any(tag in html for tag in ("<b>", "<i>"))
    assert table.to_frame().loc[("b&c", "rare"), "odds_ratio"] == np.inf
    assert repr(pickle.loads(pickle.dumps(table))) == text


@parametrize_with_checks([sl.FirthLogisticRegression()])
@pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning")
def test_firth_passes_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("n_classes", [2, 5])
def test_smoothed_start_gives_same_firth_estimate_in_fewer_iterations(n_classes, monkeypatch):
    X, y = reference.make_dataset(6000, 20, n_classes, signal=2)
    model = sl.FirthLogisticRegression().fit(X, y)
    monkeypatch.setattr(firth, "MIN_SMOOTHED_START_WORK", np.inf)
    zero_start_model = sl.FirthLogisticRegression().fit(X, y)
    assert_allclose(model.coef_, zero_start_model.coef_, atol=1e-8)
    assert model.n_iter_ < zero_start_model.n_iter_


def test_firth_adds_a_half_to_a_saturated_table():
    counts = np.array([[5, 0, 0, 0], [1, 2, 0, 0], [40, 7, 3, 0]])
    model = sl.FirthLogisticRegression().fit(np.eye(3), counts)
    assert_allclose(
        model.predict_proba(np.eye(3)), (counts + 0.5) / (counts + 0.5).sum(axis=1)[:, None]
    )
    assert_array_equal(model.coef_[:, 2], 0)


@pytest.mark.parametrize("seed", range(60))
def test_firth_is_a_minimum_of_its_objective(seed):
    X, T, intercept = make_random_problem(seed)
    model = sl.FirthLogisticRegression(fit_intercept=intercept).fit(X, T)
    independent_columns = np.r_[
        np.setdiff1d(np.arange(X.shape[1]), sl.check_existence(X, T, None, intercept).aliased),
        [-1] * intercept,
    ].astype(int)
    X, W = (
        add_intercept_column(X)[:, independent_columns],
        model.result_.rows[:, independent_columns],
    )

    def compute_objective(W):
        H = reference.compute_hessian(X, W)[len(independent_columns) :, len(independent_columns) :]
        return reference.compute_loss_and_gradient(X, T, W)[0] - np.log(linalg.det(H)) / 2

    assert model.result_.objective == pytest.approx(compute_objective(W))
    for V in 1e-4 * np.random.default_rng(seed).standard_normal((5, *W.shape)):
        assert min(compute_objective(W + V), compute_objective(W - V)) > compute_objective(W)


def compute_firth_objective(X, y, rows, weights):
    X, K = add_intercept_column(X, True), len(rows)
    sizes = np.linalg.norm(X, axis=0)
    H = reference.compute_hessian(X / sizes, rows * sizes, weights)[len(sizes) :, len(sizes) :]
    loss = reference.compute_loss_and_gradient(X, reference.to_target_matrix(y), rows, weights)[0]
    return loss - np.linalg.slogdet(H)[1] / 2 - (K - 1) * np.log(sizes).sum()


@pytest.mark.parametrize("seed", range(24))
def test_firth_finds_minimum_with_outliers_rare_columns_and_large_weights(seed):
    rng = np.random.default_rng(seed)
    X, y = reference.make_dataset(150, 4, rng.choice([2, 3, 5]), seed, signal=2)
    X[5, 0] = X[6, 1] = rng.choice([999_999, -(2.0**31), 1e12])
    X[:, 3] = np.arange(150) % 50 == 7
    weights = np.where(np.arange(150) % 11, 1.0, rng.choice([1, 1e4]))
    model = sl.FirthLogisticRegression().fit(X, y, weights)
    rows, min_objective = model.result_.rows, model.result_.objective
    assert compute_firth_objective(X, y, rows, weights) == pytest.approx(min_objective, rel=1e-8)
    for perturbation in (
        1e-2
        * rng.standard_normal((5, *rows.shape))
        / abs(add_intercept_column(X, True)).max(axis=0)
    ):
        assert compute_firth_objective(X, y, rows + perturbation, weights) > min_objective
    assert np.isfinite(sl.infer(model, X, y, weights, weight_type="frequency").se).all()


@pytest.mark.parametrize("seed", range(20))
def test_infinite_statuses_are_correct_if_nnls_terminates_early(seed, monkeypatch):
    monkeypatch.setattr(estimability, "nnls", lambda A, b, maxiter: (np.zeros(A.shape[1]), 0.0))
    test_infinite_statuses_equal_linear_programs(seed)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("intercept", [True, False])
def test_whitening_does_not_change_table(intercept, monkeypatch):
    X, y = reference.make_dataset(300, 4, 3)
    X, weights = X * [1e-9, 1, 1e4, 1] + [0, 0, 0, 50 * intercept], 1.0 + np.arange(300) % 5
    model = sl.LogisticRegression(np.inf, fit_intercept=intercept).fit(X, y, weights)
    baseline = sl.infer(model, X, y, weights, cov_type="HC1", weight_type="frequency")
    monkeypatch.setattr(refinement, "MAX_CONDITION_ESTIMATE", 0)
    whitened_table = sl.infer(model, X, y, weights, cov_type="HC1", weight_type="frequency")
    assert not np.array_equal(baseline.cov, whitened_table.cov)
    for get_result in (
        lambda table: table.conf_int(),
        lambda table: table.wald_test([0, 2]).statistic,
        lambda table: table.marginal_effects().se,
        lambda table: table.predict_intervals(X[:5]),
    ):
        assert_allclose(get_result(baseline), get_result(whitened_table), rtol=1e-9)


def test_loglik_under_separation_equals_limit_model():
    """Separated rows have zero loss in the limit, so a fit to the other rows is the reference."""
    for seed in range(40):
        X, y = reference.make_dataset(60, 3, 2, seed=seed)
        is_separated = np.isin(np.arange(60), np.flatnonzero(y)[:3])
        X_with_indicator = np.c_[X, X[:, 0] + is_separated]
        with pytest.warns(sl.SeparationWarning):
            model = sl.LogisticRegression(np.inf).fit(X_with_indicator, y)
        remaining_fit = sm.Logit(y[~is_separated], add_intercept_column(X[~is_separated])).fit(
            disp=0
        )
        assert sl.infer(model, X_with_indicator, y).loglik == pytest.approx(
            remaining_fit.llf, rel=1e-10
        )


@pytest.mark.filterwarnings("ignore:The fit could not be verified")
def test_coefficient_without_numerical_curvature_is_undetermined():
    """The curvature is near 0, so roundoff determines whether the fit certifies its gap."""
    X, y = reference.make_dataset(300, 2, 3)
    T = 0.9 * reference.to_target_matrix(y) + 0.1 / 3
    T[:2] = [0.5, 0.5, 1e-100]
    table = fit_table(np.c_[X, np.arange(300) < 2], T)
    assert table.status[:, 3].tolist() == ["finite", "undetermined"]
    assert_allclose(table.se[:, :3], fit_table(X[2:], T[2:]).se, rtol=1e-2)
    assert table.marginal_effects().status[0].tolist() == ["finite", "finite", "separated"]


def test_all_zero_count_column_has_no_finite_coefficient():
    X, y = reference.make_dataset(150, 2, 3)
    counts = np.random.default_rng(0).poisson(0.5 + 2 * reference.to_target_matrix(y))
    table, expected = fit_table(X, np.insert(counts, 1, 0, axis=1)), fit_table(X, counts)
    assert table.status[0].tolist() == ["-inf", "undetermined", "undetermined"]
    assert_allclose(table.coef[1:], expected.coef)
    assert_allclose(table.se[1:], expected.se)


def test_fitted_coefficients_resolve_undecided_separation():
    X, y = np.array([[1.0000000667329323], [0.9999999132884126], [1.6e-7], [2.0]]), [6, 3, 8, 4]
    assert "finite" not in fit_table(X, y).status
