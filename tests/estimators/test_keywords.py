"""Test the constructor keywords that exist for compatibility with scikit-learn."""

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special
from sklearn import linear_model
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, StratifiedKFold

import softlogit as sl
from softlogit.inputs import sklearn_compat

Logistic, LogisticCV = sl.LogisticRegression, sl.LogisticRegressionCV
X, y = reference.make_dataset(120, 4, 3)
pytestmark = pytest.mark.filterwarnings("ignore:.*Widen Cs:UserWarning")


@pytest.mark.parametrize(
    ("estimator_class", "sklearn_options", "native_options"),
    [
        (Logistic, {"alpha": 4}, {"C": 0.25}),
        (Logistic, {"alpha": 0}, {"C": np.inf}),
        (Logistic, {"alpha": 4, "C": 0.25}, {"C": 0.25}),
        (Logistic, {"alpha": 1.0, "C": 0.25}, {"C": 0.25}),
        (Logistic, {"penalty": "l1", "solver": "liblinear"}, {"l1_ratio": 1}),
        (Logistic, {"penalty": "l2", "l1_ratio": None, "dual": True, "intercept_scaling": 9}, {}),
        (Logistic, {"penalty": "elasticnet", "l1_ratio": 0.3}, {"l1_ratio": 0.3}),
        (Logistic, {"penalty": None}, {"C": np.inf}),
        (Logistic, {"penalty": "none", "C": np.inf}, {"C": np.inf}),
        (Logistic, {"multi_class": "multinomial", "n_jobs": -2, "solver": "newton-cd-gram"}, {}),
        (Logistic, {"C": "deprecated", "penalty": "deprecated", "dual": "deprecated"}, {}),
        (LogisticCV, {"alphas": [8, 2, 0]}, {"Cs": [0.125, 0.5, np.inf]}),
        (LogisticCV, {"alphas": 3, "Cs": "deprecated", "scoring": "warn"}, {"Cs": 3}),
        (LogisticCV, {"alphas": 10, "Cs": 3, "l1_ratios": "warn", "n_jobs": 2}, {"Cs": 3}),
        (LogisticCV, {"Cs": 3, "penalty": "l1", "solver": "saga"}, {"Cs": 3, "l1_ratios": 1}),
    ],
)
def test_sklearn_keywords_match_native_options_and_are_stored_unchanged(
    estimator_class, sklearn_options, native_options
):
    model, expected = (
        clone(estimator_class(**sklearn_options)).fit(X, y),
        estimator_class(**native_options).fit(X, y),
    )
    assert_allclose(model.coef_, expected.coef_, atol=1e-10)
    assert model.score(X, y) == expected.score(X, y)
    assert model.get_params() == estimator_class(**sklearn_options).get_params()


@pytest.mark.parametrize("estimator_class", [Logistic, LogisticCV])
def test_all_scikit_learn_default_parameters_are_accepted(estimator_class):
    parameters = getattr(linear_model, estimator_class.__name__)().get_params()
    assert_allclose(
        estimator_class(**parameters).fit(X, y).coef_, estimator_class(tol=1e-4).fit(X, y).coef_
    )


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Logistic(alpha=2, C=2), "alpha=2 contradicts C=2"),
        (Logistic(alpha=-1), "'alpha'"),
        (Logistic(alpha=np.inf), "'alpha'"),
        (Logistic(penalty=None, C=4), "penalty=None contradicts C=4"),
        (Logistic(penalty=None, alpha=4), "penalty=None contradicts alpha=4"),
        (Logistic(penalty="l2", l1_ratio=1), "contradicts l1_ratio=1"),
        (Logistic(penalty="l1", l1_ratio=0.5), "contradicts l1_ratio=0.5"),
        (Logistic(penalty="elasticnet", l1_ratio=None), "must be specified"),
        (Logistic(penalty="lasso"), "'penalty'"),
        (Logistic("l1"), "Pass penalty='l1' by name"),
        (Logistic(multi_class="ovr"), "OneVsRestClassifier"),
        (Logistic(n_jobs=1, n_threads=2), "n_jobs=1 contradicts n_threads=2"),
        (Logistic(n_jobs=0), "'n_jobs'"),
        (Logistic(dual="yes"), "'dual'"),
        (Logistic(intercept_scaling=0), "'intercept_scaling'"),
        (LogisticCV(alphas=[1, 2], Cs=[1, 2]), "contradicts Cs"),
        (LogisticCV(alphas=3, Cs=4), "contradicts Cs"),
        (LogisticCV(alphas=[-1]), "'alphas'"),
        (LogisticCV(alphas=0), "'alphas'"),
        (LogisticCV(penalty=None), "requires a penalty"),
        (LogisticCV(penalty="l1", l1_ratios=[0.5, 1]), "contradicts l1_ratios=0.5, 1"),
        (LogisticCV(multi_class="ovr"), "OneVsRestClassifier"),
        (LogisticCV(refit=False, one_standard_error=True), "refit=False contradicts"),
    ],
)
def test_invalid_or_conflicting_keywords_raise(model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(X, y)


def test_n_jobs_follows_joblib_and_is_capped_at_core_count(monkeypatch):
    monkeypatch.setattr(sklearn_compat, "get_default_thread_count", lambda: 8)
    counts = [sklearn_compat.resolve_n_jobs(None, n_jobs) for n_jobs in (3, 64, -1, -2, -64)]
    assert counts == [3, 8, 8, 7, 1]


def test_grid_search_sets_penalty_and_alpha():
    grid = {"penalty": ["l1", "l2"], "alpha": [0.1, 30.0]}
    actual = GridSearchCV(Logistic(), grid, cv=2, scoring="neg_log_loss").fit(X, y).cv_results_
    grid = {"l1_ratio": [1, 0], "C": [10, 1 / 30]}
    expected = GridSearchCV(Logistic(), grid, cv=2, scoring="neg_log_loss").fit(X, y).cv_results_
    assert_allclose(actual["mean_test_score"], expected["mean_test_score"])


@pytest.mark.parametrize("l1_ratio", [0, 0.4])
def test_binary_multinomial_penalizes_two_rows(l1_ratio):
    labels = (y == 0).astype(int)

    def compute_objective(split_coef):
        """Return the objective, where `split_coef` holds the positive and negative parts of W."""
        W = (split_coef[:10] - split_coef[10:]).reshape(2, 5)
        log_P = special.log_softmax(X @ W[:, :4].T + W[:, 4], axis=1)
        lasso_penalty, ridge_penalty = (
            split_coef.reshape(4, 5)[:, :4].sum(),
            (W[:, :4] ** 2).sum() / 2,
        )
        return (
            -0.1 * log_P[np.arange(len(X)), labels].sum()
            + l1_ratio * lasso_penalty
            + (1 - l1_ratio) * ridge_penalty
        )

    split_coef = optimize.minimize(
        compute_objective, np.zeros(20), bounds=[(0, None)] * 20, tol=1e-13
    ).x
    W = (split_coef[:10] - split_coef[10:]).reshape(2, 5)
    for model in (
        Logistic(0.1, l1_ratio=l1_ratio, multi_class="multinomial"),
        LogisticCV([0.1], l1_ratios=l1_ratio, multi_class="multinomial"),
    ):
        assert_allclose(model.fit(X, labels).coef_[0], (W[1] - W[0])[:4], atol=1e-4)
    assert_array_equal(
        Logistic(multi_class="ovr").fit(X, labels).coef_, Logistic().fit(X, labels).coef_
    )


def test_alphas_are_reported_without_roundoff():
    model = LogisticCV(alphas=[49.0]).fit(X, y)
    assert (model.alpha_, model.alphas_.tolist(), model.C_) == (49, [49], 1 / 49)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("labels", [y, np.where(y == 0, "a", "b")])
@pytest.mark.parametrize("refit", [True, False])
def test_legacy_attributes_and_refit_match_scikit_learn(labels, refit):
    parameters = {"Cs": [0.01, 0.1, 1, 10], "cv": StratifiedKFold(3), "scoring": "neg_log_loss"}
    parameters |= {"refit": refit, "use_legacy_attributes": True, "l1_ratios": (0,), "tol": 1e-10}
    model = LogisticCV(**parameters).fit(X, labels)
    sklearn_model = linear_model.LogisticRegressionCV(solver="newton-cg", **parameters).fit(
        X, labels
    )

    for name in ("coef_", "intercept_", "C_", "l1_ratio_"):
        assert_allclose(
            getattr(model, name), getattr(sklearn_model, name) * 1.0, atol=1e-6, strict=True
        )
    for name in ("scores_", "coefs_paths_"):
        assert getattr(model, name).keys() == getattr(sklearn_model, name).keys()
        for label, expected_values in getattr(sklearn_model, name).items():
            assert_allclose(getattr(model, name)[label], expected_values, atol=1e-6, strict=True)
    assert model.n_iter_.shape == sklearn_model.n_iter_.shape
    assert model.score(X, labels) == pytest.approx(sklearn_model.score(X, labels))
    assert hasattr(model, "result_") == refit


def test_refit_false_excludes_fold_with_absent_class():
    rows = np.arange(len(y))
    folds = [(rows[:80], rows[80:]), (rows[y != 2], rows[:40])]
    with pytest.warns(UserWarning, match="no row of the classes"):
        model = LogisticCV([1.0], folds, refit=False).fit(X, y)
    assert_allclose(model.intercept_, Logistic().fit(X[:80], y[:80]).intercept_, atol=1e-3)
