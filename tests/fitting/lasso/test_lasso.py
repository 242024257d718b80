"""Fits and regularization paths of the lasso, the group lasso and the elastic net."""

import warnings

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, special
from sklearn import datasets, linear_model
from sklearn.exceptions import ConvergenceWarning

import softlogit as sl
from softlogit.fitting.lasso import lasso_fitter
from softlogit.fitting.smooth.policy import override_policy
from softlogit.kernels.runtime.tracing import capture_trace


def assert_optimal(
    X, T, W, C, l1_ratio, grouped, weights=None, offset=0.0, penalty_factor=1.0, intercept=True
):
    """Assert the KKT conditions at `W`, and return its objective.

    `W` has shape (n_classes, n_features + 1), with the intercept last.
    """
    X = np.c_[reference.to_dense(X), np.ones(len(T))]
    loss, gradient = reference.compute_loss_and_gradient(X, T, W, weights, offset)
    if len(W) == 2:
        W = W[1:] - W[:1]
        gradient = gradient[1:]
    strengths = np.r_[np.ones(X.shape[1] - 1) * penalty_factor / C, 0]
    l1_weights = l1_ratio * strengths
    l2_weights = (1 - l1_ratio) * strengths
    gradient += l2_weights * W

    def compute_group_norms(A):
        return np.broadcast_to(np.linalg.norm(A, axis=0), A.shape) if grouped else abs(A)

    coef_norms = compute_group_norms(W)
    violations = np.where(
        coef_norms > 0,
        abs(gradient + l1_weights * W / np.where(coef_norms, coef_norms, 1)),
        compute_group_norms(gradient) - l1_weights,
    )
    mean_weight = 1 if weights is None else weights.mean()
    gradient_scales = np.sqrt((X**2).sum(axis=0) * len(X)) * mean_weight
    is_satisfied = violations <= 1e-3 * strengths + 1e-6 * gradient_scales
    assert (is_satisfied if intercept else is_satisfied[:, :-1]).all()

    l1_penalties = l1_weights * (coef_norms[:1] if grouped else coef_norms)
    return loss + l1_penalties.sum() + (l2_weights * W**2).sum() / 2


def check_random_problem(seed, solver):
    """Fit a problem with random shape, scaling and options, and assert that the fit is optimal."""
    rng = np.random.default_rng(seed)
    N = rng.choice([15, 80, 600])
    D = rng.choice([1, 8, 120])
    K = rng.choice([2, 3, 4, 9])
    X, y = reference.make_dataset(N, D, K, seed, signal=rng.choice([0, 3, 30]))
    X = (X + rng.choice([0, 2]) * X[:, :1]) * 10 ** (rng.uniform(-1, 1, D) * rng.choice([0, 3]))
    if rng.random() < 1 / 3:
        X = np.c_[X * (rng.random(X.shape) < 0.2), X[:, :1], X[:, :1], np.zeros(N), np.ones(N)]
    T = reference.to_target_matrix(y)
    if rng.random() >= 0.75:
        T = 0.9 * T + 0.1 * rng.dirichlet(np.ones(K), N)
    inputs = {
        "weights": rng.uniform(0.1, 5, N) if rng.random() < 0.2 else None,
        "offset": rng.standard_normal((N, K)) * (rng.random() < 0.15),
        "penalty_factor": np.r_[rng.random() > 0.15, rng.uniform(0.5, 2, X.shape[1] - 1)],
        "intercept": rng.random() < 0.85,
    }
    C = 10 ** rng.uniform(-2, 3)
    l1_ratio = rng.choice([1, 1, 0.5, 0.01])
    grouped = rng.random() < 0.5
    input_X = sparse.csr_array(X) if rng.random() < 0.5 else X
    model = sl.LogisticRegression(
        C,
        l1_ratio=l1_ratio,
        grouped=grouped,
        penalty_factor=inputs["penalty_factor"],
        fit_intercept=inputs["intercept"],
        solver=solver,
        n_threads=2,
    )

    model.fit(input_X, T, inputs["weights"], inputs["offset"])

    objective = assert_optimal(X, T, model.result_.rows, C, l1_ratio, grouped, **inputs)
    assert model.result_.objective == pytest.approx(objective, rel=1e-9)


@pytest.mark.filterwarnings(
    "ignore::softlogit.SeparationWarning"
)  # Unpenalized features can separate.
@pytest.mark.parametrize("seed", [*range(240), 493])
def test_fit_is_optimal_on_random_problems(seed):
    check_random_problem(seed, ["auto", "newton"][seed % 11 % 2])


@pytest.mark.filterwarnings("ignore::softlogit.SeparationWarning")
@pytest.mark.parametrize("seed", [*range(10, 50), 129, 547])
def test_fit_is_optimal_when_hessian_exceeds_memory_limit(seed, monkeypatch):
    working_set_class = lasso_fitter.WorkingSet

    def make_working_set_without_hessian(*arguments, **options):
        return working_set_class(*arguments, **options | {"max_entries": 0})

    monkeypatch.setattr(lasso_fitter, "WorkingSet", make_working_set_without_hessian)
    check_random_problem(seed, "auto")


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("l1_ratio", [1.0, 0.3])
@pytest.mark.parametrize("seed", range(8))
def test_gap_bounds_relative_suboptimality(seed, l1_ratio, grouped):
    X, y = reference.make_dataset(200, 30, 2 + seed % 3, seed, signal=3)
    options = {
        "l1_ratio": l1_ratio,
        "grouped": grouped,
        "penalty_factor": np.arange(30) >= seed // 6,
    }
    offset = X[:, : y.max() + 1] * (seed % 2)
    min_objective = sl.LogisticRegression(0.3, **options).fit(X, y, offset=offset).result_.objective
    null_objective = reference.Objective(X, y, offset=offset).compute_minimum(use_features=False)
    denominator = min(min_objective, null_objective - min_objective)

    for max_iter in range(12):
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            model = sl.LogisticRegression(0.3, max_iter=max_iter, **options)
            result = model.fit(X, y, offset=offset).result_

        assert (result.objective - min_objective) / denominator <= result.gap + 1e-13
        assert result.status == ("converged" if result.gap <= 1e-6 else "max_iter")


@pytest.mark.parametrize("l1_ratio", [1.0, 0.5])
@pytest.mark.parametrize("n_classes", [2, 3, 4])
def test_fit_matches_scikit_learn_saga(n_classes, l1_ratio):
    X, y = reference.make_dataset(150, 12, n_classes, signal=2)
    saga_model = linear_model.LogisticRegression(
        C=0.2, l1_ratio=l1_ratio, solver="saga", tol=1e-12, max_iter=10**5, random_state=0
    )
    # "l2" is the default before scikit-learn 1.8.
    if saga_model.get_params().get("penalty") == "l2":
        saga_model.set_params(penalty="elasticnet")
    saga_model.fit(X, y)

    model = sl.LogisticRegression(0.2, l1_ratio=l1_ratio).fit(X, y)

    assert_allclose(model.predict_proba(X), saga_model.predict_proba(X), atol=1e-7)
    saga_W = np.column_stack(reference.get_class_coefficients(saga_model))
    objective = assert_optimal(X, reference.to_target_matrix(y), saga_W, 0.2, l1_ratio, False)
    assert model.result_.objective == pytest.approx(objective, rel=1e-11)
    assert (model.coef_ == 0).any()
    # With an even number of classes above 2, the lasso's support need not be unique.
    if n_classes % 2 or n_classes == 2:
        assert_array_equal(model.coef_ == 0, saga_model.coef_ == 0)


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("C", [1e-4, 1, 1e4, 1e8])
@pytest.mark.parametrize("name", ["iris", "wine", "breast_cancer", "digits"])
def test_fit_is_optimal_on_unscaled_datasets(name, C, grouped):
    X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    model = sl.LogisticRegression(C, l1_ratio=1.0, grouped=grouped).fit(X, y)
    assert_optimal(X, reference.to_target_matrix(y), model.result_.rows, C, 1.0, grouped)


@pytest.mark.parametrize("grouped", [False, True])
def test_fit_is_invariant_to_column_shift_and_scale(grouped):
    X, y = reference.make_dataset(300, 5, signal=3)
    column_scales = np.array([1e-40, 1e-9, 1, 1e9, 1e40])
    transformed_X = (X + 1e6) * column_scales
    model = sl.LogisticRegression(0.1, l1_ratio=1, grouped=grouped)
    expected = model.fit(X, y).predict_proba(X)

    model.set_params(penalty_factor=column_scales).fit(transformed_X, y)

    assert_allclose(model.predict_proba(transformed_X), expected, atol=1e-7)


@pytest.mark.parametrize("grouped", [False, True])
def test_fit_converges_with_timestamp_column(grouped):
    X, y = reference.make_dataset(300, 5, signal=3)
    X[:, 0] = 1.7e9 + 1e8 * X[:, 0]  # At this scale, the column's penalty is negligible.

    model = sl.LogisticRegression(1e3, l1_ratio=1, grouped=grouped).fit(X, y)

    assert model.result_.status == "converged"


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("n_classes", [2, 3])
def test_separating_unpenalized_feature_matches_fit_without_separated_rows(n_classes, grouped):
    X, y = reference.make_dataset(200, 5, n_classes, signal=3)
    is_separated = (y == 1) & (np.arange(200) < 40)
    X[:, 0] = is_separated
    options = {"C": 0.1, "l1_ratio": 0.8, "grouped": grouped}
    expected = sl.LogisticRegression(**options).fit(X[~is_separated], y[~is_separated])

    with pytest.warns(sl.SeparationWarning, match=r"estimate\.$"):
        model = sl.LogisticRegression(penalty_factor=[0, 1, 1, 1, 1], **options).fit(X, y)

    assert_allclose(model.coef_[:, 1:], expected.coef_[:, 1:], atol=1e-6)
    assert model.result_.objective == pytest.approx(expected.result_.objective, abs=1e-3)


def test_verbose_warm_start_matches_cold_start(capsys):
    X, y = reference.make_dataset(200, 20, 3, signal=3)
    warm_model = sl.LogisticRegression(l1_ratio=1, warm_start=True, verbose=1)

    for C in (1, 100, 0.1, 1e-4, 1):
        cold_model = sl.LogisticRegression(C, l1_ratio=1).fit(X, y)
        assert_allclose(warm_model.set_params(C=C).fit(X, y).coef_, cold_model.coef_, atol=1e-7)

    assert warm_model.fit(X, y).n_iter_[0] <= 1
    assert "objective" in capsys.readouterr().err


def test_zero_weight_class_matches_dropped_rows():
    X, y = reference.make_dataset(200, 20, 3, signal=3)
    expected = sl.LogisticRegression(l1_ratio=1).fit(X[y < 2], y[y < 2])

    model = sl.LogisticRegression(l1_ratio=1).fit(X, y, 1.0 * (y < 2))

    assert_allclose(model.predict_proba(X)[:, :2], expected.predict_proba(X), atol=1e-7)


def test_gradient_descent_rejects_l1_penalty():
    X, y = reference.make_dataset(200, 20, 3, signal=3)
    with pytest.raises(ValueError, match="solver='gd'"):
        sl.LogisticRegression(l1_ratio=1, solver="gd").fit(X, y)


@pytest.mark.parametrize("penalty_factor", [1.0, np.arange(40) // 2])
@pytest.mark.parametrize(("l1_ratio", "grouped"), [(1, False), (1, True), (0.5, True), (0, False)])
@pytest.mark.parametrize("n_classes", [2, 5])
def test_path_points_match_independent_fits(n_classes, l1_ratio, grouped, penalty_factor):
    X, y = reference.make_dataset(100, 40, n_classes, signal=3)
    X = X + 20 * (np.arange(40) % 2)
    T = reference.to_target_matrix(y)
    options = {"l1_ratio": l1_ratio, "grouped": grouped, "penalty_factor": penalty_factor}

    default_path = sl.regularization_path(X, y, 25, tol=1e-10, **options)
    Cs = default_path.Cs
    shuffled_Cs = np.random.default_rng(0).permutation([*Cs[::3], Cs[3], 1e5, 1e-9])
    shuffled_path = sl.regularization_path(X, y, shuffled_Cs, tol=1e-10, **options)

    assert default_path.coefs.shape == (25, n_classes, 40)
    assert default_path.intercepts.shape == (25, n_classes)
    if l1_ratio:
        model_above_min_C = sl.LogisticRegression(Cs[0] * (1 + 1e-5), **options).fit(X, y)
        assert not (default_path.coefs[0] * penalty_factor).any()
        assert (model_above_min_C.coef_ * penalty_factor).any()
        assert Cs[-1] == pytest.approx(100 * Cs[0])
    else:
        assert_allclose(Cs, np.logspace(-4, 4, 25))
    for path in (default_path, shuffled_path):
        for C, W, objective in zip(path.Cs, path.rows, path.objectives, strict=True):
            expected = assert_optimal(X, T, W, C, l1_ratio, grouped, penalty_factor=penalty_factor)
            single_fit = sl.LogisticRegression(C, **options).fit(X, y).result_
            assert objective == pytest.approx(expected, rel=1e-8)
            assert expected == pytest.approx(single_fit.objective, rel=1e-6)


def test_fine_ridge_path_takes_few_iterations_per_point():
    X, y = reference.make_dataset(20_000, 30, 4, signal=3)
    path = sl.regularization_path(X, y, np.geomspace(1e-4, 1e-2, 30), l1_ratio=0)
    assert path.n_iter.mean() < 4
    assert path.objectives[20] == pytest.approx(
        reference.Objective(X, y, path.Cs[20]).compute_minimum(), rel=1e-6
    )


def test_path_reports_separation_at_infinite_C():
    X, y = datasets.load_iris(return_X_y=True)
    with pytest.warns(sl.SeparationWarning):
        path = sl.regularization_path(X, y, [np.inf, 1])
    assert list(path.statuses) == ["separated", "converged"]


def test_path_rejects_invalid_Cs():
    X, y = datasets.load_iris(return_X_y=True)
    for Cs in (0, [], [1, -1], [np.nan], 2.5):
        with pytest.raises(ValueError, match="Cs"):
            sl.regularization_path(X, y, Cs)


@pytest.mark.parametrize("seed", range(30))
def test_fit_is_optimal_on_sparse_text_like_data(seed):
    rng = np.random.default_rng(seed)
    K = rng.choice([2, 3, 7])
    X, y = reference.make_dataset(400, 900, K, seed, signal=9)
    X = abs(X) * (rng.random(X.shape) < np.geomspace(0.5, 0.004, 900))
    X[:, 1] = X[:, 0]
    X *= 10 ** (rng.uniform(-1, 1, 900) * rng.integers(4))
    inputs = {
        "weights": rng.uniform(0.1, 5, 400) if rng.random() < 0.2 else None,
        "offset": rng.standard_normal((400, K)) * (rng.random() < 0.15),
        "penalty_factor": np.r_[rng.random() > 0.15, np.ones(899)],
        "intercept": rng.random() < 0.9,
    }
    l1_ratio = rng.choice([1, 0.5])

    model = sl.LogisticRegression(
        3,
        l1_ratio=l1_ratio,
        tol=1e-9,
        penalty_factor=inputs["penalty_factor"],
        fit_intercept=inputs["intercept"],
    ).fit(sparse.csc_array(X), y, inputs["weights"], inputs["offset"])

    T = reference.to_target_matrix(y)
    objective = assert_optimal(X, T, model.result_.rows, 3, l1_ratio, False, **inputs)
    assert model.result_.objective == pytest.approx(objective, rel=1e-9)


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_large_support_converges_in_few_passes(is_sparse, grouped):
    X, y = reference.make_dataset(2500, 600 if is_sparse else 120, 12, signal=9)
    if is_sparse:
        column_densities = np.geomspace(0.2, 0.003, 600)
        X = sparse.csr_array(X * (np.random.default_rng(0).random(X.shape) < column_densities))

    result = sl.LogisticRegression(1, l1_ratio=1, grouped=grouped).fit(X, y).result_

    T = reference.to_target_matrix(y)
    objective, dual_objective = reference.compute_lasso_primal_and_dual(
        X, T, 1, grouped, result.coef, result.intercept
    )
    assert np.count_nonzero(result.coef) > 1000
    assert result.objective == pytest.approx(objective, rel=1e-11)
    assert objective - dual_objective < 1e-6 * objective
    assert result.n_passes < 200


@pytest.mark.parametrize("seed", range(4))
def test_gap_after_dual_correction_bounds_relative_suboptimality(seed):
    """A dense group lasso path stops while the uncorrected duality gap still exceeds tol."""
    rng = np.random.default_rng(seed)
    K = [3, 12][seed % 2]
    X, y = reference.make_dataset(1500, 40, K, seed, signal=6)
    X += 0.5 * X[:, :1]
    T = reference.to_target_matrix(y)
    if seed == 2:
        T = T * 0.9 + 0.1 / K
    l1_ratio = 0.8 if seed == 3 else 1
    options = {"grouped": True, "l1_ratio": l1_ratio}
    weights = rng.uniform(0.2, 3, len(X)) if seed > 1 else None

    path = sl.regularization_path(X, T, 30, sample_weight=weights, **options)

    assert (path.statuses == "converged").all()
    relative_errors = []
    for C, W, gap in zip(path.Cs[9::4], path.rows[9::4], path.gaps[9::4], strict=True):
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            optimum = sl.LogisticRegression(C, tol=1e-12, **options).fit(X, T, weights).result_
        min_objective = assert_optimal(X, T, optimum.rows, C, l1_ratio, True, weights)
        norms = np.linalg.norm(W[:, :-1], axis=0)
        loss = reference.compute_loss_and_gradient(np.c_[X, np.ones(len(X))], T, W, weights)[0]
        objective = loss + (l1_ratio * (norms - norms**2 / 2) + norms**2 / 2).sum() / C
        denominator = min(min_objective, path.objectives[0] - min_objective)
        relative_errors.append((objective - min_objective) / denominator)
        assert relative_errors[-1] <= gap + 1e-12
    assert max(relative_errors) > 1e-10


def test_interpolated_soft_labels_converge_to_entropy_bound():
    X, y = reference.make_dataset(40, 300, 4, signal=3)
    model = sl.LogisticRegression(1e9, l1_ratio=1, grouped=True, label_smoothing=0.1).fit(X, y)
    T = 0.9 * reference.to_target_matrix(y) + 0.025
    assert model.result_.objective == pytest.approx(special.entr(T).sum(), rel=1e-6)
    assert model.result_.n_iter < 400


def test_wide_uncentered_elastic_net_converges_in_few_steps():
    X, y = reference.make_dataset(40, 1500, 3, signal=3)
    X = 0.3 * X + 3
    model = sl.LogisticRegression(100, l1_ratio=0.05, grouped=True, fit_intercept=False).fit(X, y)
    T = reference.to_target_matrix(y)
    assert_optimal(X, T, model.result_.rows, 100, 0.05, True, intercept=False)
    assert model.result_.n_iter < 150


def test_fit_with_outliers_converges_in_few_passes():
    X, y = reference.make_dataset(20_000, 5, 4, signal=3)
    X[[10, 500, 7000], [0, 1, 2]] = 999_999
    result = sl.LogisticRegression(l1_ratio=1).fit(X, y).result_
    assert_optimal(X, reference.to_target_matrix(y), result.rows, 1, 1, False)
    assert result.n_passes < 100


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("max_iter", range(1, 30, 2))
def test_fit_returns_best_iterate_at_max_iter(max_iter):
    X, y = datasets.load_digits(return_X_y=True)
    result = sl.LogisticRegression(100, l1_ratio=1, max_iter=max_iter).fit(X, y).result_
    T = reference.to_target_matrix(y)
    objective, _ = reference.compute_lasso_primal_and_dual(
        X, T, 100, False, result.coef, result.intercept
    )
    assert result.objective == pytest.approx(objective, rel=1e-11)
    assert result.objective <= result.history.objective.min()


@pytest.mark.parametrize("n_classes", [2, 3])
def test_warm_start_with_full_support_resumes_at_optimum(n_classes):
    X, y = reference.make_dataset(500, 3, n_classes, signal=3)
    model = sl.LogisticRegression(100, l1_ratio=0.5, grouped=True, warm_start=True).fit(X, y)
    assert model.coef_.all()
    cold_result = model.result_

    warm_result = model.fit(X, y).result_

    assert warm_result.history.objective[0] == pytest.approx(cold_result.objective, rel=1e-12)
    assert warm_result.n_iter <= 1


@pytest.mark.parametrize("n_classes", [2, 4])
def test_verbose_path_matches_quiet_path(n_classes):
    X, y = reference.make_dataset(150, 60, n_classes, signal=3)
    options = {"Cs": [3, 0.01, 0.3, 0.2], "sample_weight": np.full(150, 5.0)}

    quiet_path = sl.regularization_path(X, y, verbose=0, **options)
    verbose_path = sl.regularization_path(X, y, verbose=1, **options)

    assert_allclose(quiet_path.rows, verbose_path.rows, atol=1e-13)
    for name in ("objectives", "gaps", "n_iter", "statuses"):
        assert_array_equal(getattr(quiet_path, name), getattr(verbose_path, name))


def test_weak_group_lasso_has_sparse_support_on_wide_data():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(10, 300))
    T = special.softmax(8 * rng.normal(size=(10, 4)), axis=1)
    model = sl.LogisticRegression(1e7, l1_ratio=1, grouped=True, max_iter=600).fit(X, T)
    assert model.result_.status == "converged"
    assert np.count_nonzero(model.coef_.any(axis=0)) <= 10 * 3
    assert_allclose(model.predict_proba(X), T, atol=1e-6)


def test_negligible_l1_ratio_matches_ridge_fit():
    X, y = datasets.load_wine(return_X_y=True)
    model = sl.LogisticRegression(l1_ratio=1e-100, grouped=True, max_iter=2**70).fit(X, y)
    assert_allclose(model.coef_, sl.LogisticRegression().fit(X, y).coef_, atol=1e-5)


@pytest.mark.parametrize("seed", range(8))
def test_tall_fit_from_a_subsample_is_optimal(seed):
    """The rows are sorted by class, and the last column is 0 in all rows of the subsample."""
    rng = np.random.default_rng(seed)
    X, y = reference.make_dataset(40_000, 12, rng.choice([2, 3, 5]), seed, signal=3)
    order = np.argsort(y, kind="stable")
    X, y = X[order], y[order]
    X[:, -1] = (np.arange(len(y)) % 17 == 1) & (y == 1)
    weights = rng.uniform(0.1, 5, len(y)) if seed % 3 == 0 else None
    C, l1_ratio, grouped = 10 ** rng.uniform(-3, 0), rng.choice([1, 0.5]), seed % 2 == 1
    model = sl.LogisticRegression(C, l1_ratio=l1_ratio, grouped=grouped, tol=1e-9)

    with override_policy(use_small_problem_path=False), capture_trace() as trace:
        model.fit(sparse.csr_array(X) if seed % 4 == 2 else X, y, sample_weight=weights)

    assert ("shortcut", "subsample start") in trace.phases
    assert model.result_.status == "converged"
    T = reference.to_target_matrix(y)
    objective = assert_optimal(X, T, model.result_.rows, C, l1_ratio, grouped, weights)
    assert_allclose(model.result_.objective, objective, rtol=1e-10)


def test_subsample_start_saves_passes():
    X, y = reference.make_dataset(60_000, 30, 4, signal=5)
    model = sl.LogisticRegression(l1_ratio=1)
    with override_policy(use_subsample_warm_start=False):
        cold_result = model.fit(X, y).result_

    warm_result = model.fit(X, y).result_

    assert warm_result.n_passes < cold_result.n_passes
    assert_allclose(warm_result.objective, cold_result.objective, rtol=1e-6)


def test_tall_fit_starts_from_the_null_model_if_the_subsample_lacks_a_class():
    X, y = reference.make_dataset(40_000, 12, 2)
    y[[1, 2, 3]] = 2

    with override_policy(use_small_problem_path=False), capture_trace() as trace:
        result = sl.LogisticRegression(l1_ratio=1).fit(X, y).result_

    assert ("shortcut", "subsample start") not in trace.phases
    assert_optimal(X, reference.to_target_matrix(y), result.rows, 1, 1, False)
