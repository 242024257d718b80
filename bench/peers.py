"""Adapters that fit a peer library at a tolerance, and return its coefficients and intercepts.

As a script, this module times one peer for `fits.py`. It does not require softlogit.
"""

import sys
import time
import warnings
from functools import partial
from multiprocessing.connection import Connection

import numpy as np
from cases import compute_objective
from threadpoolctl import threadpool_limits

SERVER_SCRIPT_PATH = __file__
MAX_ITER = 100_000


def fit_scikit_learn(solver, X, y, C, tol, n_threads):
    from sklearn.linear_model import LogisticRegression

    model = LogisticRegression(alpha=1 / C, solver=solver, tol=tol, max_iter=MAX_ITER)
    return model.fit(X, y).coef_, model.intercept_


def fit_intelex(solver, X, y, C, tol, n_threads):
    from daal4py import daalinit
    from sklearnex.linear_model import LogisticRegression

    daalinit(n_threads)
    model = LogisticRegression(C=C, solver=solver, tol=tol, max_iter=MAX_ITER).fit(X, y)
    return model.coef_, model.intercept_


def fit_cyanure(solver, X, y, C, tol, n_threads):
    from cyanure.estimators import Classifier

    is_binary = y.max() == 1
    model = Classifier(
        loss="logistic" if is_binary else "multiclass-logistic",
        lambda_1=1 / (C * len(y)),
        solver=solver,
        tol=tol,
        max_iter=MAX_ITER,
        n_threads=n_threads,
        verbose=False,
    ).fit(X, y)
    return np.reshape(model.coef_, (X.shape[1], -1)).T, np.ravel(model.intercept_)


PEERS = {
    "newton-cg": partial(fit_scikit_learn, "newton-cg"),
    "newton-cholesky": partial(fit_scikit_learn, "newton-cholesky"),
    "cyanure": partial(fit_cyanure, "auto"),
    "lbfgs": partial(fit_scikit_learn, "lbfgs"),
    "newton-cd": partial(fit_scikit_learn, "newton-cd"),
    "newton-cd-gram": partial(fit_scikit_learn, "newton-cd-gram"),
    "intelex lbfgs": partial(fit_intelex, "lbfgs"),
    "intelex newton-cg": partial(fit_intelex, "newton-cg"),
}


def select_peers(n_unknowns, requested_names):
    """Return those of `requested_names` that can fit `n_unknowns` coefficients.

    The likely fastest peers come first, because the best time so far sets the next timeout.
    """
    names = list(PEERS)
    if n_unknowns > 10_000:
        names.remove("newton-cholesky")
        names.remove("newton-cd-gram")
    elif n_unknowns < 500:
        names.insert(0, names.pop(1))
    return [name for name in names if name in requested_names]


def serve_fit_requests(connection):
    """Receive the data, then answer each (tol, n_threads) with a fit's seconds and objective."""
    warnings.simplefilter("ignore")
    name, X, y, C = connection.recv()
    # This warm-up fit keeps the imports out of the timings.
    PEERS[name](X[:48, :50].copy(), y[:48] * 0 + [0, 1, 2] * 16, 1e-3, 0.1, 1)
    connection.send(None)
    while True:
        tol, n_threads = connection.recv()
        with threadpool_limits(n_threads):
            start = time.perf_counter()
            coef, intercept = PEERS[name](X, y, C, tol, n_threads)
            connection.send(time.perf_counter() - start)
        connection.send(compute_objective(X, y, C, coef, intercept))


if __name__ == "__main__":
    serve_fit_requests(Connection(int(sys.argv[1])))
