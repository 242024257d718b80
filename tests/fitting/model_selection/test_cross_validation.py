import tracemalloc

import numpy as np
import pandas as pd
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import linear_model
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, ShuffleSplit, StratifiedKFold
from sklearn.utils.estimator_checks import parametrize_with_checks

import softlogit as sl
from softlogit.designs.sparse import SparseDesign
from softlogit.fitting.model_selection.fold_paths import FoldPaths

CV = sl.LogisticRegressionCV


@pytest.mark.filterwarnings("ignore:Some training folds", "ignore:The least populated class")
@pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning")
@parametrize_with_checks(
    [
        CV(4, 3),
        CV([0.1, 1, 10], 3, l1_ratios=[0.5, 1], grouped=True),
        sl.LogisticRegression(l1_ratio=0.5),
        sl.LogisticRegression(l1_ratio=1, grouped=True),
    ]
)
def test_estimator_passes_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("scoring", [None, "accuracy", "roc_auc_ovr"])
@pytest.mark.parametrize("cv", [3, KFold(2), ShuffleSplit(2, random_state=0)])
@pytest.mark.parametrize("n_classes", [2, 3])
def test_cv_matches_grid_search(n_classes, cv, scoring):
    X, y = reference.make_dataset(150, 20, n_classes, signal=2)
    X = pd.DataFrame(X).add_prefix("x")
    y = np.array(["a", "b", "c"])[y]
    grid = {"C": [3.0, 0.1, 0.4], "l1_ratio": [0.0, 1.0]}

    model = CV(grid["C"], cv, l1_ratios=grid["l1_ratio"], scoring=scoring).fit(X, y)
    search = GridSearchCV(
        sl.LogisticRegression(), grid, scoring=scoring or "neg_log_loss", cv=cv
    ).fit(X, y)

    assert_allclose(
        model.scores_.mean(axis=0).T.ravel(), search.cv_results_["mean_test_score"], atol=1e-5
    )
    assert model.scores_.mean(axis=0).max() == pytest.approx(search.best_score_, abs=1e-5)
    assert_array_equal(
        model.coef_, sl.LogisticRegression(model.C_, l1_ratio=model.l1_ratio_).fit(X, y).coef_
    )


def fit_scikit_learn_search(X, y):
    """Return a fitted scikit-learn search, with the attribute layout of scikit-learn 1.8."""
    # In 1.7.0, newton-cholesky misses the multinomial optimum from a warm start.
    model = linear_model.LogisticRegressionCV(
        Cs=4, scoring="neg_log_loss", solver="newton-cg", tol=1e-12
    )
    if "use_legacy_attributes" in model.get_params():
        return model.set_params(l1_ratios=(0,), use_legacy_attributes=False).fit(X, y)
    model.fit(X, y)
    model.C_ = model.C_[0]
    model.l1_ratio_ = 0
    model.l1_ratios_ = [0]
    model.scores_ = model.scores_[1][:, None]
    model.n_iter_ = model.n_iter_[0][:, None]
    model.coefs_paths_ = np.stack(list(model.coefs_paths_.values()), axis=2)[:, None]
    return model


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.filterwarnings("ignore:The parameter .use_legacy_attributes:FutureWarning")
def test_attributes_match_scikit_learn(n_classes):
    X, y = reference.make_dataset(200, 5, n_classes)
    expected = fit_scikit_learn_search(X, y)
    actual = CV(expected.Cs_).fit(X, y)
    for name in ("C_", "Cs_", "l1_ratio_", "l1_ratios_", "scores_", "coefs_paths_", "coef_"):
        assert np.shape(getattr(actual, name)) == np.shape(getattr(expected, name))
        assert_allclose(getattr(actual, name), getattr(expected, name), atol=1e-5)
    assert actual.n_iter_.shape == expected.n_iter_.shape


def test_scores_match_manual_folds_with_soft_labels_weights_offsets_and_groups():
    X, y = reference.make_dataset(120, 6, signal=2)
    rng = np.random.default_rng(0)
    T = 0.7 * np.eye(3)[y] + 0.3 * rng.dirichlet(np.ones(3), 120)
    weights = rng.uniform(0, 3, 120)
    offset = rng.standard_normal((120, 3))
    groups = np.arange(120) // 7

    for cv, splitter, fold_groups in (
        (3, StratifiedKFold(3), None),
        (GroupKFold(3), GroupKFold(3), groups),
    ):
        model = CV([0.5], cv, label_smoothing=0.1).fit(X, T, weights, offset, fold_groups)
        scorer_model = CV([0.5], cv, label_smoothing=0.1, scoring=sl.neg_log_loss_scorer)
        assert_allclose(scorer_model.fit(X, T, weights, offset, fold_groups).scores_, model.scores_)
        for score, (train_rows, test_rows) in zip(
            model.scores_.ravel(), splitter.split(X, y, fold_groups), strict=True
        ):
            fold_model = sl.LogisticRegression(0.5, label_smoothing=0.1).fit(
                X[train_rows], T[train_rows], weights[train_rows], offset[train_rows]
            )
            P = fold_model.predict_proba(X[test_rows], offset[test_rows])
            assert score == pytest.approx(
                np.average((T[test_rows] * np.log(P)).sum(axis=1), weights=weights[test_rows])
            )


def test_default_splitter_does_not_split_groups():
    X, y = reference.make_dataset(100, 2, 2)
    scored_groups = []
    X[:, 0] = np.arange(100) % 20

    def record_and_score(model, X, y):
        scored_groups.extend(np.unique(X[:, 0]))
        return roc_auc_score(y, model.decision_function(X))

    CV([1.0], scoring=record_and_score).fit(X, y, groups=X[:, 0])
    assert sorted(scored_groups) == list(range(20))


@pytest.mark.parametrize("has_soft_labels", [False, True])
@pytest.mark.parametrize("n_classes", [1, 3])
def test_class_missing_from_training_fold_warns_and_is_not_scored(n_classes, has_soft_labels):
    X, y = reference.make_dataset(90, 4, n_classes, signal=3)
    labels = np.array(["a", "b", "c", "rare"])[np.r_[3, y[1:]]]
    targets = pd.get_dummies(labels, dtype=float) if has_soft_labels else labels

    with pytest.warns(UserWarning, match="'rare'"):
        model = CV(5, KFold(3)).fit(X, targets)

    assert np.isfinite(model.scores_).all()
    if n_classes > 1:
        reduced_model = CV(5, [(np.arange(29, 89), np.arange(29))]).fit(X[1:], labels[1:])
        assert_allclose(model.scores_[0], reduced_model.scores_[0])


def test_one_standard_error_rule_selects_smallest_C_within_error(capsys):
    X, y = reference.make_dataset(200, 30, signal=2)
    best_model, one_se_model = (
        CV(20, l1_ratios=1, one_standard_error=one_standard_error, verbose=1).fit(X, y)
        for one_standard_error in (False, True)
    )

    scores = best_model.scores_[:, 0]
    means = scores.mean(axis=0)
    standard_error = scores[:, list(best_model.Cs_).index(best_model.C_)].std(ddof=1) / 5**0.5

    assert (
        best_model.C_
        > one_se_model.C_
        == best_model.Cs_[means >= means.max() - standard_error].min()
    )
    assert "best score" in capsys.readouterr().err


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_folds_do_not_copy_dense_X(dtype):
    X, y = reference.make_dataset(12_000, 400, 2, signal=3)
    X = X.astype(dtype)
    quantized_bytes = 2 * X.size if dtype == np.float64 else 0  # All folds use one int16 copy.

    tracemalloc.start()
    CV([0.01, 1]).fit(X, y)
    max_traced_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert max_traced_bytes - quantized_bytes < 0.3 * 4 * X.size


def test_folds_do_not_copy_sparse_X(monkeypatch):
    X, y = reference.make_dataset(20_000, 40, 2, signal=3)
    matrices = []
    original_init = SparseDesign.__init__

    def record_init(self, matrix, n_threads):
        matrices.append(matrix)
        original_init(self, matrix, n_threads)

    monkeypatch.setattr(SparseDesign, "__init__", record_init)
    CV([0.01, 1]).fit(sparse.csr_array(X * (abs(X) > 1.5)), y)
    assert len({id(matrix) for matrix in matrices if matrix.shape[0] > 10_000}) == 1


@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_scores_do_not_depend_on_thread_count(l1_ratio):
    X, y = reference.make_dataset(8000, 20, 3, signal=3)
    serial_model, parallel_model = (
        CV(4, l1_ratios=l1_ratio, n_threads=n_threads).fit(X, y) for n_threads in (1, 3)
    )

    assert_allclose(parallel_model.scores_, serial_model.scores_, 1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"Cs": 0},
        {"l1_ratios": [2]},
        {"l1_ratios": []},
        {"cv": [([0, 1, 500], [2])]},
        {"eps": 0},
        {"scoring": "x"},
    ],
)
def test_invalid_option_raises_value_error(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        CV(**options).fit(*reference.make_dataset())


def test_grid_check_fits_no_smaller_C_if_the_model_is_not_overfitted(monkeypatch):
    fitted_Cs, original_fit = set(), FoldPaths.fit

    def record_Cs(paths, Cs):
        fitted_Cs.update(Cs)
        original_fit(paths, Cs)

    monkeypatch.setattr(FoldPaths, "fit", record_Cs)

    sl.LogisticRegressionCV([0.1, 1.0], cv=3).fit(*reference.make_dataset(5000, 5, 3))

    assert fitted_Cs == {0.1, 1.0}
