"""Simulate the size of 5% tests and the coverage of 95% intervals under each default covariance."""

from collections import defaultdict
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from scipy import special
from timing import print_header, print_row

import softlogit as sl

N_SAMPLES = 2000
MEAN_CLUSTER_SIZE = 40
INTRACLUSTER_CORRELATION = 0.1
# TRUE_COEF has one row per class. Its columns are the intercept, a feature with half of its
# variance between clusters, a feature that is constant within each cluster, and two features that
# are independent across rows.
TRUE_COEF = np.array(
    [[0, 0, 0, 0, 0], [-0.3, 0.7, 0, 0, 0], [0.2, -0.4, 0, 0, 0], [-0.2, 0.3, 0, 0, 0]]
)
JOINT_HYPOTHESES = ([1], [2], [2, 3], [1, 2])


class Sample(NamedTuple):
    X: Any
    y: Any
    weights: Any
    options: dict[str, Any]


def compute_probabilities(X, coef):
    return special.softmax(coef[:, 0] + X @ coef[:, 1:].T, axis=1)


def draw_clustered(rng, coef, n_clusters, size_spread=0.0):
    """Return rows whose features and outcomes are correlated within clusters."""
    sizes = MEAN_CLUSTER_SIZE * rng.lognormal(-(size_spread**2) / 2, size_spread, n_clusters)
    clusters = np.repeat(np.arange(n_clusters), np.ceil(sizes).astype(int))
    X = rng.standard_normal((len(clusters), 4))
    X[:, 0] = (X[:, 0] + rng.standard_normal(n_clusters)[clusters]) / np.sqrt(2)
    X[:, 1] = rng.standard_normal(n_clusters)[clusters]
    # A Gaussian copula correlates the outcomes, and leaves each row's probabilities unchanged.
    latent_values = np.sqrt(INTRACLUSTER_CORRELATION) * rng.standard_normal(n_clusters)[clusters]
    latent_values += np.sqrt(1 - INTRACLUSTER_CORRELATION) * rng.standard_normal(len(clusters))
    thresholds = compute_probabilities(X, coef).cumsum(axis=1)[:, :-1]
    y = (special.ndtr(latent_values)[:, None] > thresholds).sum(axis=1)
    return Sample(X, y, None, {"clusters": clusters})


def draw_unequal_clusters(rng, coef, n_clusters):
    return draw_clustered(rng, coef, n_clusters, size_spread=0.7)


def draw_survey(rng, coef, n_clusters):
    """Return a survey sample with two clusters per stratum and weights from 250 to 3000."""
    X, y, _, options = draw_clustered(rng, coef, n_clusters)
    strata = options["clusters"] // 2
    weights = np.linspace(500, 2000, n_clusters // 2)[strata] * rng.uniform(0.5, 1.5, len(y))
    return Sample(X, y, weights, options | {"strata": strata})


def draw_independent(rng, coef, n_clusters):
    X = rng.standard_normal((n_clusters * MEAN_CLUSTER_SIZE, 4))
    y = rng.multinomial(1, compute_probabilities(X, coef)).argmax(axis=1)
    return Sample(X, y, None, {})


def draw_weighted(rng, coef, n_clusters):
    """Return independent rows with lognormal sampling weights."""
    X, y, _, _ = draw_independent(rng, coef, n_clusters)
    return Sample(X, y, rng.lognormal(0, 0.7, len(y)), {})


def draw_soft_labels(rng, coef, n_clusters):
    """Return a sample of 5 * `n_clusters` rows whose targets are Dirichlet proportions."""
    X = rng.standard_normal((5 * n_clusters, 4))
    gammas = rng.gamma(5 * compute_probabilities(X, coef))
    return Sample(X, gammas / gammas.sum(axis=1, keepdims=True), None, {})


DESIGNS = {
    "equal clusters": draw_clustered,
    "unequal clusters": draw_unequal_clusters,
    "stratified survey": draw_survey,
    "sampling weights": draw_weighted,
    "soft labels": draw_soft_labels,
    "independent labels": draw_independent,
}


def compute_true_averages(coef, first_feature, weights):
    """Return the true predictive margins and average marginal effects, with one row per class.

    The two columns of the margins are for the observed features and for x1 = 1. Only the first
    feature affects the probabilities, so the averages are over `first_feature`, with `weights`.
    """
    X = np.zeros((len(first_feature), 4))
    X[:, 0] = first_feature
    P = compute_probabilities(X, coef)
    effects = np.zeros((len(coef), 4))
    effects[:, 0] = weights @ (P * (coef[:, 1] - P @ coef[:, [1]]))
    return np.column_stack([weights @ P, weights @ P]), effects


def is_covered(intervals, true_values):
    """Return True where an interval contains `true_values`. A missing interval does not."""
    return (intervals[..., 0] <= true_values) & (true_values <= intervals[..., 1])


def evaluate_sample(sample, coef, df_method):
    """Return the test rejection and interval coverage indicators of `sample`, keyed by kind."""
    X, y, weights, options = sample
    model = sl.LogisticRegression(np.inf).fit(X, y, weights)
    inference = sl.infer(model, X, y, weights, df_method=df_method, **options)
    if inference.cov_type in ("cluster", "design"):
        nodes, node_weights = np.polynomial.hermite_e.hermegauss(40)
        margins, effects = compute_true_averages(coef, nodes, node_weights / node_weights.sum())
    else:
        margins, effects = compute_true_averages(coef, X[:, 0], np.full(len(X), 1 / len(X)))
    max_constraints = (inference.n_clusters or len(X)) - (inference.n_strata or 1)
    margin_intervals = [inference.margins(at).conf_int() for at in (None, {"x1": 1})]
    return {
        "tests": [
            inference.wald_test(features).pvalue < 0.05
            for features in JOINT_HYPOTHESES
            if len(features) * len(inference.classes) <= max_constraints
        ],
        "coefficients": is_covered(inference.conf_int(), coef[1:]),
        "margins": is_covered(np.concatenate(margin_intervals, axis=1), margins),
        "effects": is_covered(inference.marginal_effects().conf_int(), effects),
    }


def simulate_error_rates(draw_sample, n_classes, n_clusters, n_samples, df_method="satterthwaite"):
    """Return the rejection or coverage rate of each test or interval over `n_samples` samples."""
    rng = np.random.default_rng(0)
    coef = TRUE_COEF[:n_classes]
    indicators_by_kind = defaultdict(list)
    for _ in range(n_samples):
        for kind, values in evaluate_sample(
            draw_sample(rng, coef, n_clusters), coef, df_method
        ).items():
            indicators_by_kind[kind].append(values)
    return {kind: np.mean(values, axis=0) for kind, values in indicators_by_kind.items()}


def print_tables():
    columns = "tests reject", "coefficients", "margins", "effects"
    print_header("Default errors", "sample", "classes", "size", *columns)
    for (name, draw_sample), n_classes, n_clusters in product(
        DESIGNS.items(), (2, 4), (10, 20, 50)
    ):
        rates = simulate_error_rates(draw_sample, n_classes, n_clusters, N_SAMPLES)
        ranges = [f"{rate.min():.1%} to {rate.max():.1%}" for rate in rates.values()]
        print_row(name, n_classes, n_clusters, *ranges)
