"""Seeded problems with bounds on the coefficients, and their optima by SciPy's L-BFGS-B."""

from dataclasses import dataclass

import numpy as np
import reference
from scipy import optimize, sparse

import softlogit as sl


@dataclass
class BoundedProblem:
    """The arguments of a fit. The bounds have the shape of `coef_`."""

    X: object
    y: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    C: float = 1.0
    l1_ratio: float = 0.0
    standardize: bool = False
    fit_intercept: bool = True
    penalty_factor: np.ndarray | None = None
    weights: np.ndarray | None = None
    offset: np.ndarray | None = None

    def get_parameters(self):
        names = ("l1_ratio", "standardize", "fit_intercept", "penalty_factor")
        bounds = {"lower_bounds": self.lower, "upper_bounds": self.upper}
        return bounds | {name: getattr(self, name) for name in names}

    def fit(self, **options):
        model = sl.LogisticRegression(self.C, **self.get_parameters(), **options)
        return model.fit(self.X, self.y, self.weights, self.offset)

    def compute_deviations(self):
        X = reference.to_dense(self.X)
        means = np.average(X, 0, self.weights)
        deviations = np.sqrt(np.average((X - means) ** 2, 0, self.weights))
        return np.where(np.ptp(X, axis=0) > 0, deviations, 1)

    def compute_penalty_weights(self):
        """Return the L1 and L2 weights of each feature."""
        scales = self.compute_deviations() if self.standardize else np.ones(self.X.shape[1])
        factors = (1 if self.penalty_factor is None else self.penalty_factor) / self.C
        return self.l1_ratio * factors * scales, (1 - self.l1_ratio) * factors * scales**2

    def compute_loss(self, X, rows):
        """Return the loss and its gradient. X ends with a column of ones, for the intercept."""
        n_rows = len(rows)
        rows = np.vstack([np.zeros_like(rows), rows]) if n_rows == 1 else rows
        offset = 0.0 if self.offset is None else self.offset
        loss, gradient = reference.compute_loss_and_gradient(
            X, reference.to_target_matrix(self.y), rows, self.weights, offset
        )
        return loss, gradient[-n_rows:]

    def compute_objective(self, coef, intercept):
        X = np.column_stack([reference.to_dense(self.X), np.ones(len(self.y))])
        l1_weights, l2_weights = self.compute_penalty_weights()
        loss, _ = self.compute_loss(X, np.column_stack([coef, intercept]))
        return loss + np.sum(l1_weights * abs(coef) + l2_weights * coef**2 / 2)

    def minimize(self, is_null=False):
        """Return the minimum objective, of the null model if `is_null`.

        The unknowns are the positive and negative parts of the standardized coefficients.
        """
        lower, upper = self.lower, self.upper
        if is_null:
            lower = upper = np.clip(0, lower, upper)
        scales = self.compute_deviations()
        X = reference.to_dense(self.X)
        X = np.column_stack([(X - X.mean(axis=0) * self.fit_intercept) / scales, np.ones(len(X))])
        l1_weights, l2_weights = self.compute_penalty_weights()
        l1_weights = np.append(l1_weights / scales, 0)
        l2_weights = np.append(l2_weights / scales**2, 0)
        max_intercept = np.full((len(lower), 1), np.inf if self.fit_intercept else 0)
        lower = np.hstack([lower * scales, -max_intercept])
        upper = np.hstack([upper * scales, max_intercept])
        min_parts = np.maximum([lower, -upper], 0).ravel()
        max_parts = np.maximum([upper, -lower], 0).ravel()

        def evaluate(parts):
            positive, negative = parts.reshape(2, *lower.shape)
            rows = positive - negative
            loss, gradient = self.compute_loss(X, rows)
            gradient = gradient + l2_weights * rows
            penalty = np.sum(l1_weights * (positive + negative) + l2_weights * rows**2 / 2)
            return loss + penalty, np.ravel([l1_weights + gradient, l1_weights - gradient])

        if np.array_equal(min_parts, max_parts):
            return evaluate(min_parts)[0]
        return optimize.minimize(
            evaluate,
            min_parts,
            jac=True,
            method="L-BFGS-B",
            bounds=optimize.Bounds(min_parts, max_parts),
            options={"ftol": 1e-16, "gtol": 1e-10, "maxiter": 2000},
        ).fun


def check_optimum(problem, coef, intercept, tol=1e-6):
    """Check that the model is feasible, and within `tol` of the minimum by L-BFGS-B."""
    assert (problem.lower <= coef).all()
    assert (coef <= problem.upper).all()
    objective = problem.compute_objective(coef, intercept)
    minimum = problem.minimize()
    decrease = problem.minimize(is_null=True) - minimum
    assert objective - minimum <= tol * min(minimum, decrease) + 1e-12 * minimum
    return objective


def generate_bounds(rng, shape):
    """Return bounds that are absent, at 0, around 0, away from 0 or equal, in random numbers."""
    small, large = np.sort(rng.exponential(0.3, (2, *shape)), axis=0)
    zero, infinity = np.zeros(shape), np.full(shape, np.inf)
    choices = np.array(
        [
            (zero, infinity),
            (-infinity, zero),
            (-small, large),
            (-infinity, infinity),
            (-infinity, small),
            (small, infinity),
            (-large, -small),
            (small, small),
        ]
    )
    kinds = rng.integers(rng.choice([1, 3, 5, 8]), size=shape)
    lower, upper = np.take_along_axis(choices, kinds[None, None], 0)[0]
    if rng.random() < 0.2:
        lower, upper = lower.clip(-5), upper.clip(max=5)
    if rng.random() < 0.5:
        return lower[:1].repeat(shape[0], 0), upper[:1].repeat(shape[0], 0)
    return lower, upper


def generate_problem(seed, max_rows=150, max_features=8):
    """Return a problem whose options are drawn at random. Its optimum exists."""
    rng = np.random.default_rng(seed)
    n_classes = rng.choice([2, 2, 3, 4])
    n_rows, n_features = rng.integers(80, max_rows), rng.integers(1, max_features)
    X, y = reference.make_dataset(n_rows, n_features, n_classes, seed, signal=rng.choice([0.5, 2]))
    X += rng.choice([0, 0, 2]) * X[:, :1] + rng.choice([0, 0, 3])
    scales = 10 ** rng.uniform(-1, 1, n_features) if rng.random() < 0.7 else 1.0
    if rng.random() < 0.15:
        scales = 10 ** rng.uniform(-8, 8, n_features)
    X *= scales
    if rng.random() < 0.15:
        X[:, -1] = rng.choice([0, 1]) * np.ravel(scales)[-1]
    if rng.random() < 0.3:
        X = sparse.csr_array(X * (rng.random(X.shape) < 0.3))
    lower, upper = generate_bounds(rng, (n_classes if n_classes > 2 else 1, n_features))
    problem = BoundedProblem(X, y, lower / scales, upper / scales)
    problem.C = rng.choice([0.01, 0.1, 1, 100, np.inf])
    problem.l1_ratio = rng.choice([0, 0.5, 1]) if np.isfinite(problem.C) else 0
    problem.standardize = bool(rng.random() < 0.3)
    problem.fit_intercept = bool(rng.random() < 0.8)
    if rng.random() < 0.3:
        problem.penalty_factor = rng.choice([0, 0.5, 2], n_features)
    if rng.random() < 0.3:
        problem.weights = rng.choice([0.5, 1, 7], n_rows) * rng.choice([1, 100])
    if rng.random() < 0.2:
        problem.offset = rng.standard_normal((n_rows, n_classes))
    if rng.random() < 0.15 or not all(
        problem.compute_penalty_weights()[0] + problem.compute_penalty_weights()[1]
    ):
        # Positive targets rule out separation.
        problem.y = 0.98 * reference.to_target_matrix(y) + 0.02 / n_classes
    return problem
