"""Reference implementations of the objective in NumPy, which share no code with softlogit."""

import numpy as np
from scipy import linalg, sparse, special
from threadpoolctl import ThreadpoolController

MAX_NEWTON_ITERATIONS = 300


def make_dataset(n_rows=200, n_features=6, n_classes=3, seed=0, signal=1.0):
    """Return Gaussian features X, and labels y from a softmax model in which all classes occur."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n_rows, n_features))
    logits = signal * X @ rng.standard_normal((n_features, n_classes)) / np.sqrt(n_features)
    y = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    y[:n_classes] = np.arange(n_classes)
    return X, y


def to_dense(X):
    return np.asarray(X.toarray() if sparse.issparse(X) else X, float)


def to_target_matrix(y):
    y = np.asarray(y)
    return y if y.ndim == 2 else (y[:, None] == np.unique(y)).astype(float)


def compute_loss_and_gradient(X, T, W, weights=None, offset=0.0):
    weights = np.ones(len(T)) if weights is None else weights
    log_P = special.log_softmax(X @ W.T + offset, axis=1)
    return -weights @ (T * log_P).sum(axis=1), ((np.exp(log_P) - T).T * weights) @ X


def compute_hessian(X, W, weights=None, offset=0.0):
    weights = np.ones(len(X)) if weights is None else weights
    P = special.softmax(X @ W.T + offset, axis=1)
    K = len(W)
    return np.block(
        [
            [(X.T * (weights * P[:, k] * ((k == j) - P[:, j]))) @ X for j in range(K)]
            for k in range(K)
        ]
    )


def get_class_coefficients(model):
    """Return the coefficients and intercepts of `model`, with one row for each class."""
    W, b = model.coef_, model.intercept_
    return (np.vstack([-W, W]) / 2, np.hstack([-b, b]) / 2) if len(W) == 1 else (W, b)


class Objective:
    """scikit-learn's objective divided by C, with an exact Newton solver on scaled columns."""

    def __init__(self, X, y, C=1.0, weights=None, offset=0.0, penalty_factors=1.0, intercept=True):
        self.X = to_dense(X)
        self.T = to_target_matrix(y)
        self.intercept = intercept
        self.weights = weights
        self.offset = offset
        # A binary model's row w is equivalent to the rows (-w/2, w/2) with twice the ridge penalty.
        self.ridge = (
            np.ones(self.X.shape[1]) * penalty_factors / C * (2 if self.T.shape[1] == 2 else 1)
        )

    def compute_value(self, model):
        W, b = get_class_coefficients(model)
        loss = compute_loss_and_gradient(self.X, self.T, W, self.weights, self.offset + b)[0]
        return loss + (self.ridge * W**2).sum() / 2

    # BLAS threads make these small products a hundred times slower when the cores are busy.
    @ThreadpoolController().wrap(limits=1, user_api="blas")
    def compute_minimum(self, use_features=True):
        X, ridge = self.X, self.ridge
        if not use_features:
            X, ridge = X[:, :1] * 0, ridge[:1] * 0
        if self.intercept:
            X, ridge = np.c_[X - np.median(X, axis=0), np.ones(len(X))], np.r_[ridge, 0]
        K = self.T.shape[1]
        basis = np.kron(linalg.helmert(K).T, np.eye(X.shape[1]))

        def compute_value_and_gradient(W):
            loss, gradient = compute_loss_and_gradient(X, self.T, W, self.weights, self.offset)
            return loss + (ridge * W**2).sum() / 2, gradient + ridge * W

        W = np.zeros((K, X.shape[1]))
        value, gradient = compute_value_and_gradient(W)
        for _ in range(MAX_NEWTON_ITERATIONS):
            H = compute_hessian(X, W, self.weights, self.offset) + np.diag(np.tile(ridge, K))
            H = basis.T @ H @ basis
            scales = np.sqrt(np.diag(H)) + 1e-150
            inverse_hessian = linalg.pinvh(H / scales / scales[:, None], rtol=1e-14)
            step = basis @ (inverse_hessian @ (basis.T @ gradient.ravel() / scales) / scales)
            # A step whose predicted decrease is below the roundoff of `value` cannot improve it.
            step_sizes = 0.5 ** np.arange(40)
            predicted_decreases = step_sizes * (gradient.ravel() @ step)
            for step_size in step_sizes[predicted_decreases > 1e-16 * value]:
                W_trial = W - step_size * step.reshape(W.shape)
                if compute_value_and_gradient(W_trial)[0] < value:
                    break
            else:
                return value
            W = W_trial
            value, gradient = compute_value_and_gradient(W)
        raise AssertionError(
            f"Newton's method did not converge in {MAX_NEWTON_ITERATIONS} iterations."
        )

    def compute_gap(self, model):
        """Return the relative optimality gap (F - F*) / min(F*, F0 - F*) of `model`."""
        minimum = self.compute_minimum()
        null_objective = self.compute_minimum(use_features=False)
        return (self.compute_value(model) - minimum) / min(minimum, null_objective - minimum)


def compute_duality_gap(X, T, C, model):
    """Return the relative duality gap (F - D) / D of `model`, with objective F and dual value D.

    No Hessian is formed, so X may have many columns.
    """
    W, b = get_class_coefficients(model)
    C = C / 2 if len(W) == 2 else C
    logits = X @ W.T + b
    value = -(T * special.log_softmax(logits, axis=1)).sum() + (W**2).sum() / (2 * C)
    for _ in range(5):  # Dual feasibility requires the residuals of each class to sum to 0.
        P = special.softmax(logits, axis=1)
        H = np.diag(P.sum(axis=0)) - P.T @ P
        logits = logits - np.linalg.lstsq(H, (P - T).sum(axis=0), rcond=1e-13)[0]
    P = special.softmax(logits, axis=1)
    dual = special.entr(P).sum() - C / 2 * ((X.T @ (P - T)) ** 2).sum()
    return (value - dual) / abs(dual)


def compute_lasso_primal_and_dual(X, T, C, grouped, W, b):
    """Return the objective F, and the dual value at the residual scaled to be dual feasible."""
    log_P = special.log_softmax(X @ W.T + b, axis=1)
    gradient = (X.T @ (np.exp(log_P) - T)).T
    coef_norms, gradient_norms = (
        np.linalg.norm(A, axis=0) if grouped else abs(A) for A in (W, gradient)
    )
    dual_P = T + (np.exp(log_P) - T) / max(1, C * gradient_norms.max())
    return coef_norms.sum() / C - (T * log_P).sum(), special.entr(dual_P).sum()
