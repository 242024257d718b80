"""Build an instance of each public result class on iris, as in stored/<name>_<format>.pickle."""

import numpy as np
from sklearn.datasets import load_iris

import softlogit as sl


def make_formula_table():
    X, y = load_iris(return_X_y=True)
    data = {"y": y, "length": X[:, 0], "sepal": np.where(X[:, 1] > 3, "wide", "thin")}
    return sl.multinom("y ~ center(length) + sepal", data, firth=True)


def make_clustered_table():
    """Return an Inference with a cluster-robust covariance, and its unstored training data."""
    X, y = load_iris(return_X_y=True)
    data = {"y": y[50:], "length": X[50:, 0], "plot": np.arange(100) % 12}
    return sl.multinom("y ~ center(length)", data, clusters="plot"), data


def make_public_results():
    X, y = load_iris(return_X_y=True, as_frame=True)
    sepals = X.iloc[50:, :2]
    iterates = []
    model = sl.LogisticRegression(np.inf).fit(sepals, y[50:])
    table = sl.infer(model, sepals, y[50:], store_data=True)
    survey = sl.infer(model, sepals, y[50:], weight_type="sampling", df_method="residual")
    bounds = sl.spectral_bounds(X, sl.LogisticRegression().fit(X, y))
    search = sl.sqr(X, y, 2, callback=iterates.append)
    return {
        "chi_square": table.wald_test([0]),
        "contrasts": table.contrast([0, 1, -1]),
        "estimates": table.marginal_effects(),
        "existence": sl.check_existence(X, y),
        "f_test": survey.wald_test([0]),
        "fit_result": search,
        "history": search.history,
        "inference": table,
        "iterate": iterates[0],
        "probabilities": table.predict(sepals[:3]),
        "regularization_path": sl.regularization_path(X, y, 3, grouped=True, tol=1e-10),
        "size_path": sl.group_sparse_path(X, y, 2),
        "spectral_bounds": bounds,
        "step_range": sl.steps_for_rate(0.5, 1.0, 2.0),
        "summary": table.summary(),
    }
