"""Problems that together cover every branch of the solver selection."""

import warnings

import numpy as np
from cases import generate_dataset, generate_pixels
from scipy import sparse
from sklearn.base import clone

import softlogit as sl


def append_conflicting_rows(X, y):
    """Repeat the first 40 rows under other labels, so that no model separates the classes."""
    rows = np.r_[: len(y), :40]
    return X[rows], np.r_[y, (y[:40] + 1) % (y.max() + 1)]


def make_separable(X, y):
    """Return X with the labels of a random linear model."""
    W = np.random.default_rng(1).normal(size=(X.shape[1], y.max() + 1))
    return X, np.asarray(X @ W).argmax(axis=1)


TRANSFORMS = {
    "units": lambda X, y: (X * np.geomspace(1e-8, 1e8, X.shape[1]), y),
    "far": lambda X, y: (X + 1e6, y),
    "times": lambda X, y: (np.c_[1e10 * X[:, 0], 1e10 * X[:, 0] + X[:, 1], X[:, 2:]], y),
    "sorted": lambda X, y: (X[np.argsort(y, kind="stable")], np.sort(y)),
    "rare": lambda X, y: (np.c_[X, (np.arange(len(y)) % 13 == 5) & (np.arange(len(y)) < 500)], y),
    "flagged": lambda X, y: (np.c_[X, (y == 0) & (X[:, 0] > 1)], y),
    "hashed": lambda X, y: (sparse.csr_array((X.data, 50 * X.indices, X.indptr)), y),
    "pixels": lambda X, y: generate_pixels(*X.shape, y.max() + 1),
    "conflicts": append_conflicting_rows,
    "separable": make_separable,
}
Logistic = sl.LogisticRegression
BestSubset = sl.GroupSparseLogisticRegression

# Each name maps to a model, the arguments of `generate_dataset`, and keys of TRANSFORMS to apply.
PROBLEMS = {
    "small": (Logistic(), (150, 4, 3)),
    "small, two classes": (Logistic(), (400, 10, 2)),
    "small, many classes": (Logistic(), (300, 60, 12)),
    "small, no penalty": (Logistic(np.inf), (500, 6, 4)),
    "small, by quasi-Newton": (Logistic(solver="quasi-newton"), (500, 6, 4)),
    "medium": (Logistic(), (6000, 30, 8)),
    "medium, by Newton": (Logistic(solver="newton"), (6000, 30, 8)),
    "medium, odd units": (Logistic(), (6000, 30, 8), "units"),
    "medium, far from 0": (Logistic(), (6000, 30, 8), "far"),
    "medium, start and end": (Logistic(), (6000, 30, 8), "times"),
    "medium, no intercept": (Logistic(fit_intercept=False), (6000, 30, 8)),
    "medium, free features": (Logistic(penalty_factor=np.arange(30) > 3), (6000, 30, 8)),
    "many classes": (Logistic(), (4000, 40, 40)),
    "many rows and classes": (Logistic(100), (25_000, 25, 14), "separable"),
    "many features": (Logistic(), (8000, 300, 6)),
    "many correlated features": (Logistic(0.1), (2000, 900, 10)),
    "tall": (Logistic(), (100_000, 10, 3)),
    "tall, two classes": (Logistic(), (500_000, 8, 2)),
    "tall, no penalty": (Logistic(np.inf), (100_000, 10, 3)),
    "tall, sorted": (Logistic(), (60_000, 20, 5), "sorted"),
    "tall, rare column": (Logistic(1e3), (60_000, 10, 3), "rare"),
    "weak ridge": (Logistic(1e6), (2500, 60, 6), "separable"),
    "weak ridge, conflicts": (Logistic(1e6), (2500, 60, 6), "separable", "conflicts"),
    "weak ridge, pixels": (Logistic(10), (2500, 200, 9), "pixels"),
    "wide": (Logistic(), (100, 3000, 4)),
    "wide, expensive basis": (Logistic(1e-4), (1200, 3000, 2)),
    "wide, expensive basis, weak ridge": (Logistic(1e6), (1200, 3000, 2), "conflicts"),
    "text": (Logistic(10), (4000, 8000, 8, 0.004)),
    "text, two classes": (Logistic(10), (20_000, 2000, 2, 0.01)),
    "text, hashed": (Logistic(), (2000, 2000, 3, 0.01), "hashed"),
    "text, weak ridge": (Logistic(1e7), (1500, 6000, 4, 0.004), "conflicts"),
    "text, label smoothing": (Logistic(1e4, label_smoothing=0.05), (1500, 3000, 3, 0.01)),
    "separated": (Logistic(np.inf), (400, 6, 3), "flagged"),
    "completely separated": (Logistic(np.inf), (400, 6, 3), "separable"),
    "gradient descent": (Logistic(solver="gd"), (1000, 10, 3)),
    "backtracking": (
        Logistic(solver="gd", solver_options={"step": "backtracking", "precondition": False}),
        (1000, 10, 3),
    ),
    "lasso": (Logistic(0.1, l1_ratio=1), (500, 40, 3)),
    "lasso, many classes": (Logistic(0.3, l1_ratio=1), (2000, 150, 12)),
    "lasso, text": (Logistic(3, l1_ratio=1), (3000, 4000, 4, 0.005)),
    "group lasso": (Logistic(0.1, l1_ratio=1, grouped=True), (500, 40, 3)),
    "group lasso, many classes": (Logistic(0.1, l1_ratio=0.9, grouped=True), (1500, 200, 20)),
    "subset": (BestSubset(5), (300, 80, 3)),
    "subset, many classes": (BestSubset(12), (2000, 100, 20)),
    "Firth": (sl.FirthLogisticRegression(), (300, 6, 3), "flagged"),
}


def fit_problem(name):
    """Return the model of `PROBLEMS[name]`, fitted to its data on two threads."""
    model, shape, *transform_names = PROBLEMS[name]
    X, y = generate_dataset(*shape)
    for transform_name in transform_names:
        X, y = TRANSFORMS[transform_name](X, y)
    with warnings.catch_warnings(action="ignore", category=sl.SeparationWarning):
        return clone(model).set_params(n_threads=2).fit(X, y)
