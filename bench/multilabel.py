"""Time of multilabel ridge fits, compared with scikit-learn, LIBLINEAR and two-class fits.

Every side fits all labels. softlogit proves a gap of 1e-6 for each.
"""

import statistics
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from cases import (
    PREPROCESSORS,
    compute_objective,
    generate_dataset,
    get_data_directory,
    load_dataset,
)
from lasso import TOLERANCES
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier
from timing import (
    format_duration,
    measure_seconds,
    measure_seconds_after_idle,
    print_header,
    print_row,
)

import softlogit as sl

C = 10
DATASETS = ("bibtex", "delicious", "goemotions", "banking77", "banking77_minilm")
# The arguments of `generate_dataset`, and the label counts, for the table of few labels.
SHAPES = [(50, 4), (1000, 20), (50_000, 20), (5000, 200), (100, 3000), (5000, 20_000, 0.002)]
LABEL_COUNTS = (2, 4, 16)


def load_labels(name):
    """Return X, as tf-idf if it holds counts, and a sparse 0/1 matrix Y."""
    with np.load(get_data_directory() / f"{name}.npz") as file:
        if "label_indices" in file:
            arrays = file["data"].astype(float), file["indices"], file["indptr"]
            X = PREPROCESSORS["tf-idf"](sparse.csr_matrix(arrays, tuple(file["shape"])))
            indices = file["label_indices"]
            arrays = np.ones(len(indices), int), indices, file["label_indptr"]
            return X, sparse.csr_array(arrays, tuple(file["label_shape"]))
        preparation = "raw" if "X" in file else "tf-idf"
    X, y = load_dataset(name, preparation)
    return X, sparse.csr_array((np.ones(len(y), int), (np.arange(len(y)), y)))


def measure_best_seconds(fit_labels, thread_counts):
    """Return the minimum time of `fit_labels(n_threads)` over `thread_counts`."""
    return min(measure_seconds_after_idle(partial(fit_labels, n), 0.3) for n in thread_counts)


def prepare_scikit_learn(X, Y):
    estimator = LogisticRegression(alpha=1 / C)
    return lambda n_jobs: OneVsRestClassifier(estimator, n_jobs=n_jobs).fit(X, Y)


def prepare_loop(X, Y):
    columns = Y.T.copy()
    return lambda n_threads: [
        sl.LogisticRegression(C, n_threads=n_threads).fit(X, y) for y in columns
    ]


def train_liblinear(problem, tol):
    from liblinear import liblinearutil as liblinear

    return liblinear.train(problem, liblinear.parameter(f"-s 0 -c {C} -e {tol} -B 1 -R -m 1 -q"))


def make_liblinear_problem(X, y):
    from liblinear import liblinearutil as liblinear

    problem = liblinear.problem(2.0 * y - 1, sparse.csr_matrix(X))
    problem.set_bias(1)
    return problem


def find_liblinear_tolerance(X, y):
    """Return the largest tolerance at which LIBLINEAR is within 1e-6 of the minimum for y."""
    minimum = sl.LogisticRegression(C, tol=1e-10).fit(X, y).result_.objective
    problem = make_liblinear_problem(X, y)
    for tol in TOLERANCES:
        model = train_liblinear(problem, tol)
        coef = np.ctypeslib.as_array(model.w, (X.shape[1] + 1,)) * model.get_labels()[0]
        if compute_objective(X, y, C, coef[None, :-1], coef[-1]) <= (1 + 1e-6) * minimum:
            return tol
    return TOLERANCES[-1]


def prepare_liblinear(X, Y, max_threads):
    """Return a function that fits the labels concurrently. Each thread reuses one copy of X."""
    tol = find_liblinear_tolerance(X, Y[:, 0])
    problems = [make_liblinear_problem(X, Y[:, 0]) for _ in range(max_threads)]

    def fit_columns(problem, columns):
        for y in columns:
            np.ctypeslib.as_array(problem.y, y.shape)[:] = 2.0 * y - 1
            train_liblinear(problem, tol)

    def fit_labels(n_threads):
        with ThreadPoolExecutor(n_threads) as pool:
            list(pool.map(fit_columns, problems, [Y.T[i::n_threads] for i in range(n_threads)]))

    return fit_labels


def print_peer_table(thread_counts, names=None):
    columns = "labels", "softlogit", "passes", "scikit-learn", "LIBLINEAR", "loop"
    print_header(f"Many labels, C = {C}", "data", *columns, "ratio to peers")
    peer_ratios, loop_ratios = [], []
    for name in names or DATASETS:
        X, Y = load_labels(name)
        n_labels = Y.shape[1]
        model = sl.MultilabelLogisticRegression(C, n_threads=thread_counts[-1])
        seconds = measure_seconds_after_idle(partial(model.fit, X, Y), 1.5)
        assert model.result_.gap.max() <= 1e-6
        Y = Y.toarray()
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            prepare_scikit_learn(X, Y[:, :2])(thread_counts[-1])  # This starts the workers.
            timings = [
                measure_best_seconds(prepare_scikit_learn(X, Y), thread_counts),
                measure_best_seconds(prepare_liblinear(X, Y, thread_counts[-1]), thread_counts),
                measure_best_seconds(prepare_loop(X, Y), thread_counts),
            ]
        peer_ratios.append(min(timings[:2]) / seconds)
        loop_ratios.append(timings[2] / seconds)
        print_row(
            name,
            n_labels,
            format_duration(seconds),
            f"{model.result_.n_passes.mean():.0f}",
            *map(format_duration, timings[:2]),
            f"{format_duration(timings[2])} ({loop_ratios[-1]:.1f}x)",
            f"{peer_ratios[-1]:.1f}x",
        )
    for title, ratios in [("peers", peer_ratios), ("the loop", loop_ratios)]:
        mean_ratio = statistics.geometric_mean(ratios)
        print(f"\nAgainst {title}: geometric mean {mean_ratio:.1f}x, minimum {min(ratios):.1f}x.")


def generate_labels(n_rows, n_features, density=None):
    """Return X, and labels that are present in 7% to 50% of its rows."""
    X, _ = generate_dataset(n_rows, n_features, 2, density)
    rng, n_labels = np.random.default_rng(1), max(LABEL_COUNTS)
    logits = X @ rng.normal(size=(n_features, n_labels))
    logits = 2 * (logits - logits.mean(axis=0)) / logits.std(axis=0)
    return X, logits + rng.logistic(size=logits.shape) > rng.uniform(0, 4, n_labels)


def print_few_labels_table(n_threads):
    columns = [f"{n_labels} labels" for n_labels in LABEL_COUNTS]
    print_header("Few labels: the speedup over a loop of two-class fits", "data", *columns)
    for name in [*SHAPES, *(DATASETS if get_data_directory() else ())]:
        if name in DATASETS:
            X, Y = load_labels(name)
            Y = Y[:, : max(LABEL_COUNTS)].toarray()
        else:
            X, Y = generate_labels(*name)
            name = f"{'sparse ' * sparse.issparse(X)}{X.shape[0]} x {X.shape[1]}"
        model, cells = sl.MultilabelLogisticRegression(C, n_threads=n_threads), []
        for n_labels in LABEL_COUNTS:
            Y_sample = Y[:, :n_labels].copy()
            seconds = measure_seconds(partial(model.fit, X, Y_sample), 0.2)
            loop_seconds = measure_seconds(partial(prepare_loop(X, Y_sample), n_threads), 0.2)
            cells.append(f"{loop_seconds / seconds:.2f}x")
        print_row(name, *cells)


def print_tables(thread_counts, names=None):
    if get_data_directory() is not None:
        print_peer_table(thread_counts, names)
    print_few_labels_table(thread_counts[-1])
