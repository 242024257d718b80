import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose
from scipy import linalg, sparse, special

import softlogit as sl
from softlogit.kernels.linalg.secular_equation import compute_row_extreme_eigenvalues


def make_random_case(seed):
    """Return (X, W, weights, intercept, ridge), with X of random shape and rank."""
    rng = np.random.default_rng(seed)
    D = rng.integers(1, 9)
    K = rng.integers(2, 7)
    X = rng.standard_normal((rng.choice([D, 3, 40]), D)) * 10 ** rng.uniform(-1, 1, D)
    if rng.random() < 0.3:
        X = np.c_[X, X[:, 0] + X[:, -1], np.zeros(len(X))]
    W = rng.standard_normal((K, X.shape[1])) * rng.choice([0, 0.3, 3]) / abs(X).max()
    weights = rng.uniform(0.1, 4, len(X)) if rng.random() < 0.5 else np.ones(len(X))
    ridge = [0, 0, 0.5, rng.choice([0, 2], X.shape[1])][rng.integers(4)] * np.ones(X.shape[1])
    return X, W, weights, rng.standard_normal(K) if rng.random() < 0.5 else None, ridge


def restrict_to_row_space(X, W, weights, intercept, ridge):
    """Return [X 1] and the ridge in a basis of their joint row space, and the probabilities."""
    P = special.softmax(X @ W.T + (0 if intercept is None else intercept), axis=1)
    if intercept is not None:
        X = np.c_[X, np.ones(len(X))]
        ridge = np.r_[ridge, 0]
    Z = linalg.orth(np.r_[X, np.diag(ridge)].T, rcond=1e-11)
    return X @ Z, Z.T @ np.diag(ridge) @ Z, P


def compute_reference_extremes(X, W, weights, intercept=None, ridge=0, class_basis=None):
    X, ridge, P = restrict_to_row_space(X, W, weights, intercept, ridge * np.ones(X.shape[1]))
    B = linalg.helmert(len(W)).T if class_basis is None else class_basis
    H = np.kron(B.T @ B, ridge)
    for x, p, s in zip(X, P, weights, strict=True):
        H += s * np.kron(B.T @ (np.diag(p) - np.outer(p, p)) @ B, np.outer(x, x))
    return np.linalg.eigvalsh(H)[[0, -1]]


def compute_row_eigenvalues(P):
    B = linalg.helmert(P.shape[1]).T
    return np.array([np.linalg.eigvalsh(B.T @ (np.diag(p) - np.outer(p, p)) @ B) for p in P])


def test_bounds_contain_eigenvalues_and_are_as_tight_as_gram_bounds():
    for seed in range(500):
        case = make_random_case(seed)
        X, W, weights, intercept, ridge = case
        low, high = compute_reference_extremes(*case)
        tolerance = 1e-13 * high  # This is the rounding error of the reference.
        X_input = sparse.csr_array(X) if seed % 3 == 0 else X

        actual = sl.hessian_extremes(X_input, W, weights, intercept=intercept, ridge=ridge)

        assert_allclose(actual, (low, high), rtol=1e-8, atol=tolerance, err_msg=f"seed {seed}")
        for method in ("rows", "gram"):
            bounds = sl.spectral_bounds(
                X_input, W, weights, intercept=intercept, ridge=ridge, method=method
            )
            assert bounds.lambda_min.low - tolerance <= low <= bounds.lambda_min.high + tolerance, (
                seed
            )
            assert bounds.lambda_max.low <= high <= bounds.lambda_max.high, seed
            assert bounds.condition_number.low <= high / max(low - tolerance, 1e-300)
            assert bounds.condition_number.high >= high / (low + tolerance)
            assert high <= bounds.lipschitz

        Z, R, P = restrict_to_row_space(*case)
        K = len(W)
        rows = compute_row_eigenvalues(P)
        columns = np.c_[rows[:, [0, -1]], K / (K - 1) * P * (1 - P)]
        G = np.linalg.eigvalsh(np.einsum("n,nk,ni,nj->kij", weights, columns, Z, Z) + R)
        assert bounds.lambda_min.low >= G[0, 0] * (1 - 1e-6) - 10 * tolerance, seed
        assert bounds.lambda_min.high <= G[2:, 0].min() * (1 + 1e-6) + 10 * tolerance, seed
        assert bounds.lambda_max.low >= G[2:, -1].max() * (1 - 1e-9), seed
        assert bounds.lambda_max.high <= G[1, -1] * (1 + 1e-9), seed


@pytest.mark.parametrize("n_classes", [2, 3, 7, 40])
def test_row_extreme_eigenvalues_match_numpy(n_classes):
    logits = (
        np.random.default_rng(0).standard_normal((400, n_classes))
        * np.logspace(-16, 1, 400)[:, None]
    )
    P = special.softmax(np.r_[logits, np.round(logits)], axis=1)
    assert_allclose(
        compute_row_extreme_eigenvalues(P, 2),
        compute_row_eigenvalues(P)[:, [0, -1]],
        rtol=1e-12,
        atol=1e-15,
    )


def test_tiny_eigenvalues_retain_relative_precision():
    P = np.array([[1, 1e-40, 1e-200], [0.5, 0.5, 1e-100], [1, 0, 0]])
    expected = [[1.5e-200, 2e-40], [1.5e-100, 0.5], [0, 0]]
    assert_allclose(compute_row_extreme_eigenvalues(P, 1), expected, rtol=1e-13, atol=1e-270)
    X = np.array([[1e-6, 1e6], [1e-6, -1e6], [2e-6, 0]])
    W = np.zeros((2, 2))
    assert_allclose(sl.spectral_bounds(X, W).lambda_min, 3e-12, rtol=1e-10)
    assert_allclose(sl.hessian_extremes(X, W), (3e-12, 1e12), rtol=1e-10)


@pytest.mark.parametrize("basis", ["orthonormal", "deviation"])
@pytest.mark.parametrize("ridge", [0, 0.3])
@pytest.mark.parametrize("shape", [(300, 12), (15, 40)])
def test_dense_and_iterative_extremes_match_reference(shape, ridge, basis):
    rng = np.random.default_rng(1)
    X = rng.standard_normal(shape) * np.logspace(-1, 1, shape[1])
    X = np.c_[X, X[:, 0]]
    W = rng.normal(0, 0.03, (4, shape[1] + 1))
    intercept = np.arange(4.0)
    class_basis = np.r_[np.eye(3), -np.ones((1, 3))] if basis == "deviation" else None
    expected = compute_reference_extremes(X, W, np.ones(len(X)), intercept, ridge, class_basis)

    for method in ("dense", "iterative"):
        actual = sl.hessian_extremes(
            X, W, intercept=intercept, ridge=ridge, basis=basis, method=method
        )
        assert_allclose(actual, expected, rtol=1e-7)


def test_wide_sparse_data_is_not_made_dense():
    X = sparse.random_array(
        (3000, 50_000), density=2e-4, format="csr", random_state=np.random.default_rng(0)
    )
    model = sl.LogisticRegression().fit(X, np.arange(3000) % 3)
    bounds = sl.spectral_bounds(X, model)
    low, high = sl.hessian_extremes(X, model)

    assert bounds.method == "rows"
    assert 0 < bounds.lambda_min.low <= low <= bounds.lambda_min.high
    assert bounds.lambda_max.low <= high <= bounds.lambda_max.high
    with pytest.raises(ValueError, match="method='rows'"):
        sl.spectral_bounds(X, model, method="gram")


@pytest.mark.parametrize("n_classes", [2, 3])
def test_spectrum_uses_intercept_and_ridge_of_fitted_model(n_classes):
    X, y = reference.make_dataset(50, 3, n_classes)
    model = sl.LogisticRegression(0.5).fit(X, y)
    W, b = reference.get_class_coefficients(model)
    expected = compute_reference_extremes(X, W, np.ones(50), b, 4 if n_classes == 2 else 2)

    for model_or_result in (model, model.result_):
        assert_allclose(sl.hessian_extremes(X, model_or_result), expected)
        assert sl.spectral_bounds(X, model_or_result).fit_intercept
    with pytest.raises(ValueError, match="its own intercept"):
        sl.spectral_bounds(X, model, ridge=1)
    with pytest.raises(ValueError, match="2 or more classes"):
        sl.spectral_bounds(X, W[:1])
    with pytest.raises(ValueError, match="class weights"):
        sl.spectral_bounds(X, sl.LogisticRegression(class_weight="balanced").fit(X, y))


def test_bohning_bound_and_lipschitz_constants_bound_hessian():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((20, 3))
    weights = rng.random(20)
    M = sl.bohning_bound(X, weights)
    bounds = sl.spectral_bounds(X, np.zeros((4, 3)), weights)
    assert_allclose(M, X.T * weights @ X / 2)
    assert bounds.lipschitz == pytest.approx(np.linalg.norm(M, 2))
    for W, V in rng.standard_normal((50, 2, 4, 3)):
        H = reference.compute_hessian(X, W, weights)
        assert np.linalg.eigvalsh(np.kron(np.eye(4) - 1 / 4, M) - H)[0] > -1e-12
        hessian_change_norm = np.linalg.norm(
            reference.compute_hessian(X, W + V / 100, weights) - H, 2
        )
        assert hessian_change_norm <= bounds.hessian_lipschitz * np.linalg.norm(V / 100)


def test_step_and_rate_match_analytic_values():
    bounds = sl.spectral_bounds(np.diag([2.0, 6.0]), np.zeros((2, 2)))  # Eigenvalues: 2, 18.
    assert (bounds.step, bounds.rate) == pytest.approx((0.1, 0.8))
    assert bounds.iterations(1e-3) == 31
    assert bounds.steps_for_rate(0.9) == pytest.approx((True, 0.05, 1.9 / 18))
    assert bounds.steps_for_rate(0.79).reachable is False
    assert sl.steps_for_rate(0.5, (1, 2), (3, 4)).reachable is None
    row_bounds = sl.spectral_bounds(np.diag([2.0, 6.0]), np.zeros((2, 2)), method="rows")
    assert (row_bounds.rate, row_bounds.iterations(0.1)) == (1, np.inf)


@pytest.mark.parametrize(
    ("X", "extreme_index", "expected", "published_bound", "is_upper"),
    [
        ([[10.0]], 0, 50, 2 * 10, True),  # Corollary 3: K min |x|
        ([[10.0]], 1, 50, 2 * 10, True),  # Corollary 4: K |X|_F
        ([[0.1]], 1, 0.005, 0.5 * 0.1, False),  # Corollary 4: p |x|
        ([[1, 0], [1, 0.1]], 0, 0.0025, 0.5, False),  # Lemma 4: p_min min |x|^2
        ([[10.0], [10.0]], 0, 100, 2 * (10 + 10), True),  # Corollary 5
    ],
)
def test_published_eigenvalue_bounds_have_counterexamples(
    X, extreme_index, expected, published_bound, is_upper
):
    W = np.zeros((2, len(X[0])))
    exact_eigenvalue = sl.hessian_extremes(X, W)[extreme_index]
    bounds = sl.spectral_bounds(X, W)
    assert exact_eigenvalue == pytest.approx(expected, rel=0.01)
    assert exact_eigenvalue > published_bound if is_upper else exact_eigenvalue < published_bound
    assert_allclose((bounds.lambda_min, bounds.lambda_max)[extreme_index], exact_eigenvalue)


def test_spectral_bounds_sum_duplicate_sparse_entries():
    X = sparse.csr_array(([1.0, 2.0, 1.0], [0, 0, 1], [0, 2, 3]))  # diag(3, 1)
    assert sl.spectral_bounds(X, np.zeros((2, 2)), method="rows").lambda_max == pytest.approx(
        (4.5, 5)
    )


def test_published_condition_number_bounds_have_counterexample():
    x, p, K = 10, 0.5, 2  # Theorem 8.1
    assert_allclose(sl.spectral_bounds([[x]], np.zeros((K, 1))).condition_number, 1)
    assert K * x / (x**2 * p) < 1 < x**2 * p * x / (K * x)
