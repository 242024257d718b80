"""Best subset selection: the search, size paths and the selection of the size."""

import itertools
import math

import numpy as np
import pandas as pd
import pytest
import reference
from cases import generate_sparse_signal
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import log_loss
from sklearn.model_selection import KFold
from sklearn.preprocessing import scale
from sklearn.utils.estimator_checks import parametrize_with_checks
from subsets import compute_subset_objectives

import softlogit as sl

Model = sl.GroupSparseLogisticRegression
ModelCV = sl.GroupSparseLogisticRegressionCV


def make_correlated_data(n_classes=3, seed=0, n_rows=120, n_features=60):
    """Return X with correlated columns, and labels that include every class."""
    X, y, _ = generate_sparse_signal(n_rows, n_features, n_classes, 5, 0.8, seed)
    y[:n_classes] = np.arange(n_classes)
    return X, y


@pytest.mark.filterwarnings("ignore:Some training folds", "ignore:The least populated class")
@pytest.mark.filterwarnings("ignore:No features were selected")
@parametrize_with_checks(
    [Model(2), Model(), ModelCV(3, cv=3), ModelCV(3, criterion="ebic", weight_type="frequency")]
)
def test_estimator_passes_scikit_learn_checks(estimator, check):
    check(estimator)


def test_search_finds_global_optimum_in_95_percent_of_problems():
    supports = list(itertools.combinations(range(15), 4))
    n_optimal = 0
    for seed in range(200):
        X, y, _ = generate_sparse_signal(60, 15, 2 + seed % 2, 4 + seed % 3, 0.8, 1000 + seed)
        objectives = compute_subset_objectives(scale(X), y, 4)

        result = Model(4).fit(X, y).result_

        support_index = supports.index(tuple(result.support))
        assert result.objective == pytest.approx(objectives[support_index])
        n_optimal += support_index == objectives.argmin()
    assert n_optimal >= 190


@pytest.mark.parametrize("seed", range(60))
def test_sqr_descends_to_stationary_point(seed):
    rng = np.random.default_rng(seed)
    K = rng.choice([2, 3, 5, 12])
    size = rng.integers(1, 12)
    fit_intercept = rng.random() < 0.7
    X, y = make_correlated_data(K, seed, 2000 if rng.random() < 0.1 else 120)
    X = X * rng.uniform(0.3, 3, 60) + rng.normal(0, 2, 60)
    T = reference.to_target_matrix(y)
    weights = rng.uniform(0, 9, len(y))
    W0 = rng.standard_normal((K, 60)) / 9 if rng.random() < 0.2 else None
    states = []

    result = sl.sqr(
        X,
        y,
        size,
        W0=W0,
        callback=states.append,
        sample_weight=weights,
        fit_intercept=fit_intercept,
    )

    history = result.history
    assert np.diff(history.objective).max() <= 1e-13 * result.objective
    assert (
        len(history.objective) == len(history.support) == len(history.residual) == result.n_iter + 1
    )
    for state in states:
        loss = reference.compute_loss_and_gradient(X, T, state.coef, weights, state.intercept)[0]
        assert state.objective == pytest.approx(loss + (result.ridge * state.coef**2).sum() / 2)
        assert_array_equal(np.flatnonzero(state.coef.any(axis=0)), state.support)
        assert len(state.support) <= size

    gradient = reference.compute_loss_and_gradient(X, T, result.coef, weights, result.intercept)[1]
    gradient += result.ridge * result.coef
    assert abs(gradient[:, result.support]).max() < 1e-5 * abs(gradient).max()
    for tau_scale, is_support_unchanged in ((0.999, True), (1.001, False)):
        column_norms = np.linalg.norm(result.coef - tau_scale * result.tau * gradient, axis=0)
        thresholded_support = set(np.argsort(column_norms)[-size:])
        assert (thresholded_support == set(result.support)) == is_support_unchanged
    X = np.c_[X, np.full(len(X), fit_intercept)]
    lipschitz_bound = np.linalg.norm(X.T * weights @ X, 2) / 2 + result.ridge.max()
    assert result.tau >= 0.9 / lipschitz_bound


@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize("seed", range(5))
def test_residual_converges_quadratically_on_final_support(seed, n_classes):
    history = sl.sqr(*make_correlated_data(n_classes, seed), 5).history

    differs_from_final = [set(support) != set(history.support[-1]) for support in history.support]
    residuals = history.residual[np.flatnonzero(differs_from_final)[-1] + 1 :]
    assert residuals[-1] < 1e-6
    assert (residuals[1:] <= np.maximum(residuals[:-1] ** 2, 1e-12)).all()


@pytest.mark.parametrize("n_classes", [2, 4, 11])
def test_support_is_invariant_to_input_format_and_column_scale(n_classes):
    X, y = make_correlated_data(n_classes, n_rows=200)
    X = np.round(X * (abs(X) > 1.2) * 8)
    rng = np.random.default_rng(0)
    column_scales = 10 ** rng.uniform(-30, 30, 60)

    model = Model(6).fit(X, y)

    assert model.result_.objective <= Model(6, exchange=False).fit(X, y).result_.objective
    selected_X = scale(X)[:, model.support_]
    refit_model = sl.LogisticRegression().fit(selected_X, y)
    assert_allclose(model.predict_proba(X), refit_model.predict_proba(selected_X), atol=1e-7)
    for variant_X, variant_y in [
        (sparse.csr_array(X), y),
        (sparse.csc_array(X.astype("f4")), np.eye(n_classes)[y]),
        (np.asfortranarray(X, "f4"), rng.permutation(n_classes)[y]),
        ((X + 1e9) * column_scales, y),
        (sparse.csr_array(X * column_scales), y),
    ]:
        variant = Model(6).fit(variant_X, variant_y)
        assert_array_equal(variant.support_, model.support_)
        assert variant.result_.objective == pytest.approx(model.result_.objective, rel=1e-6)


def test_count_targets_with_offset_match_repeated_rows():
    X, y = make_correlated_data()
    rng = np.random.default_rng(0)
    counts = np.eye(3, dtype=int)[y] * 3 + rng.poisson(0.3, (120, 3))
    offset = rng.random((120, 3))
    counts[:20] = 0
    X[:20] = 1e3
    rows, labels = np.divmod(np.repeat(np.arange(360), counts.ravel()), 3)
    expected = Model(4).fit(X[rows], labels, offset=offset[rows])

    model = Model(4).fit(X, counts, offset=offset)

    assert_allclose(model.coef_, expected.coef_, atol=1e-7)


def test_keep_and_feature_groups_constrain_support():
    X, y = make_correlated_data(n_features=12)
    frame = pd.DataFrame(scale(X), columns=list("abcdefghijkl"))
    groups = np.array(list("ppqqqrsstuup"))
    masks = [np.isin(groups, [*pair, "r"]) for pair in itertools.combinations("pqstu", 2)]
    expected_mask = min(
        masks, key=lambda mask: reference.Objective(frame.loc[:, mask], y).compute_minimum()
    )

    model = Model(2, keep=["f"], feature_groups=groups).fit(frame, y)

    assert_array_equal(model.support_, expected_mask)
    assert_array_equal(model.get_feature_names_out(), frame.columns[expected_mask])
    assert_array_equal(model.transform(frame), frame.loc[:, expected_mask])
    for forced_features in ([5], 5, groups == "r", [-7]):
        support = Model(2, keep=forced_features, feature_groups=groups).fit(X, y).support_
        assert_array_equal(support, expected_mask)
    assert list(Model(0, keep=[3, 1]).fit(X, y).result_.support) == [1, 3]
    assert not Model(0).fit(X, y).coef_.any()


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("standardize", [True, False])
@pytest.mark.parametrize("size", [1, 3, 20, 29, 30, 99])
def test_search_handles_constant_and_duplicate_columns(size, standardize, intercept):
    X, y = make_correlated_data(n_rows=12, n_features=14)
    X = np.c_[np.full(12, 0.1), X, X, np.zeros(12)]
    y = np.r_[3, 3, y[2:]]
    uninformative_columns = [0, -1] if intercept else [-1]

    model = Model(size, standardize=standardize, fit_intercept=intercept).fit(X, y)

    assert model.result_.status == "converged"
    assert model.support_.sum() == min(size, 30)
    # A tie between duplicate columns is resolved in favor of the lower index.
    assert not (model.support_[15:29] & ~model.support_[1:15]).any()
    assert not (size < 29 and model.support_[uninformative_columns].any())


def test_unpenalized_search_matches_reference_minimum():
    X, y = make_correlated_data(n_rows=400)

    model = Model(3, C=np.inf).fit(X, y)

    expected_objective = reference.Objective(X[:, model.support_], y, np.inf).compute_minimum()
    assert model.result_.objective == pytest.approx(expected_objective)
    assert model.existence_.exists


def test_unpenalized_search_reports_separating_feature():
    X, y = make_correlated_data(n_rows=400)
    X[:, 40] = y

    with pytest.warns(sl.SeparationWarning, match="complete separation"):
        model = Model(2, C=np.inf).fit(X, y)

    assert 40 in model.existence_.features
    assert_array_equal((np.c_[X, np.ones(400)] @ model.existence_.direction.T).argmax(axis=1), y)
    assert (np.diff(model.result_.history.objective) <= 1e-12).all()


def test_search_reports_max_iter_and_callback_stop():
    X, y = make_correlated_data()
    with pytest.warns(ConvergenceWarning, match="search for features was not finished"):
        assert Model(5, max_iter=1).fit(X, y).result_.status == "max_iter"
    assert sl.sqr(X, y, 5, callback=lambda _: True).status == "stopped"


def test_size_path_sorts_sizes_and_decreases_objective():
    X, y = make_correlated_data()

    path = sl.group_sparse_path(X, y, [8, 2, 4, 0, 99])

    assert list(path.sizes) == list(path.supports.sum(axis=1)) == [0, 2, 4, 8, 60]
    assert path.coefs.shape == (5, 3, 60)
    objectives = [result.objective for result in path.results]
    assert (np.diff(objectives) < 0).all()
    assert objectives[2] == pytest.approx(
        reference.Objective(scale(X)[:, path.supports[2]], y).compute_minimum()
    )


def test_cross_validation_selects_features_within_training_folds():
    X, y = make_correlated_data()
    weights = np.random.default_rng(0).uniform(0, 2, 120)

    model = ModelCV(6, cv=KFold(3)).fit(X, y, weights)

    scores = []
    supports = []
    for train_rows, test_rows in KFold(3).split(X):
        path = sl.group_sparse_path(
            X[train_rows], y[train_rows], range(7), sample_weight=weights[train_rows]
        )
        exp_logits = np.exp(X[test_rows] @ path.coefs.mT + path.intercepts[:, None])
        probabilities = exp_logits / exp_logits.sum(axis=2, keepdims=True)
        scores.append(
            [-log_loss(y[test_rows], P, sample_weight=weights[test_rows]) for P in probabilities]
        )
        supports.append(path.supports[model.n_features_])
    assert_allclose(model.scores_, scores)
    assert model.n_features_ == np.mean(scores, axis=0).argmax()
    assert_allclose(model.selection_frequency_, np.mean(supports, axis=0))
    assert_array_equal(model.coef_, Model(model.n_features_).fit(X, y, weights).coef_)


@pytest.mark.parametrize("criterion", ["bic", "ebic"])
def test_information_criterion_matches_formula_and_recovers_support(criterion):
    X, y, true_support = generate_sparse_signal(2000, 100, 3, 4, 0.3, seed=1)

    model = ModelCV(8, criterion=criterion).fit(X, y)

    assert_array_equal(model.result_.support, true_support)
    n_parameters = 2 * 5
    deviance = 2 * log_loss(y, model.predict_proba(X), normalize=False)
    expected = deviance + np.log(2000) * n_parameters
    if criterion == "ebic":
        expected += 2 * np.log(math.comb(100, 4))
    assert -model.scores_[0, 4] == pytest.approx(expected)


@pytest.mark.parametrize(
    "options",
    [{"n_features": -1}, {"n_features": 1.5}, {"keep": [60]}, {"keep": ["a"]}, {"keep": [True]},
     {"feature_groups": [0, 1]}, {"feature_groups": [np.nan] * 60}, {"exchange": "no"}],
)  # fmt: skip
def test_invalid_option_raises_value_error(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Model(**options).fit(*make_correlated_data())


def test_final_residual_excludes_ridge_added_by_search():
    X, y = reference.make_dataset(500, 30, 3, signal=3)
    result = sl.sqr(X, y, 4, C=np.inf, fit_intercept=False, tol=1e-15)
    gradient = reference.compute_loss_and_gradient(X, reference.to_target_matrix(y), result.coef)[1]
    assert np.linalg.norm(gradient[:, result.support]) < 1e-10
    assert result.history.residual[-1] < 1e-10


def test_search_converges_when_offset_saturates_intercept():
    rng = np.random.default_rng(10)
    X = rng.random((17, 45)) < 0.4
    y = np.arange(17) % 10
    weights = np.exp(5 * rng.normal(size=17))
    offset = 30 * rng.normal(size=(17, 10))

    result = sl.sqr(X, y, 10, C=100, standardize=True, sample_weight=weights, offset=offset)

    assert result.status == "converged"
    assert result.objective < 10  # Without damping of the intercept, the search stalls at 11700.


def test_cross_validation_accepts_max_iter_beyond_int64():
    X, y = reference.make_dataset(60, 4, 2)
    assert_array_equal(ModelCV(4, max_iter=2**70).fit(X, y).coef_, ModelCV(4).fit(X, y).coef_)
