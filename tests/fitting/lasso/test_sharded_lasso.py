"""Test the lasso, the elastic net, the group lasso and bounded fits on Dask data."""

from dataclasses import replace

import dask.array as da
import numpy as np
import pytest
import reference
from bounded_problems import generate_problem
from dask_cluster import (
    interrupt_in_round,
    kill_worker_in_round,
    record_message_sizes,
    record_rounds,
    to_uneven_chunks,
)
from dask_layouts import LAYOUTS, make_layout
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import softlogit as sl
from softlogit import limits
from softlogit.fitting.lasso.sharded_hessian import compute_hessian_blocks
from softlogit.inputs.problem_builder import read_data

RNG = np.random.default_rng(0)
X, Y = reference.make_dataset(300, 5, signal=2.0)


def assert_same_fit(actual, expected):
    assert actual.result_.status == expected.result_.status == "converged"
    assert actual.result_.gap <= actual.tol
    assert_allclose(actual.result_.objective, expected.result_.objective, rtol=actual.tol)
    assert_allclose(actual.coef_, expected.coef_, atol=1e-3)
    assert_array_equal(actual.coef_ != 0, expected.coef_ != 0)


def assert_fit_matches_memory(X, X_dask, y, options, **fit_arguments):
    actual, expected = (
        sl.LogisticRegression(**{"C": 0.1, "l1_ratio": 1, **options}).fit(data, y, **fit_arguments)
        for data in (X_dask, X)
    )
    assert_same_fit(actual, expected)
    return actual


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("uneven", {}),
        ("class_sorted", {"l1_ratio": 0.5}),
        ("sparse", {"C": 0.3, "lower_bounds": -0.1}),
        ("factors", {"grouped": True}),
    ],
)
def test_fit_matches_memory_on_a_cluster(client, layout, options):
    with record_rounds() as rounds:
        assert_fit_matches_memory(*make_layout(layout), options)
    assert len(rounds) <= 20


@pytest.mark.parametrize("layout", LAYOUTS)
def test_path_matches_memory(local_shards, layout):
    X, X_dask, y = make_layout(layout)
    grouped = layout in ("sparse", "factors")
    actual, expected = (
        sl.regularization_path(data, y, 3, l1_ratio=1, grouped=grouped) for data in (X_dask, X)
    )
    assert set(actual.statuses) == {"converged"}
    assert_allclose(actual.Cs, expected.Cs)
    assert_allclose(actual.objectives, expected.objectives, rtol=1e-6)
    assert_allclose(actual.rows, expected.rows, atol=3e-3)


@pytest.mark.parametrize(
    ("y", "options", "fit_arguments"),
    [
        (Y == 0, {}, {}),
        (Y, {"C": 1e-4}, {}),
        (Y, {"fit_intercept": False}, {}),
        (Y, {"solver": "newton", "standardize": True}, {}),
        (Y, {"penalty_factor": [0, 1, 2, np.inf, 1]}, {}),
        (Y, {"label_smoothing": 0.1, "class_weight": "balanced"}, {}),
        (Y, {}, {"sample_weight": RNG.integers(3, size=300)}),
        (Y, {"grouped": True}, {"offset": 3 * RNG.standard_normal((300, 3))}),
        (RNG.multinomial(3, 0.6 * np.eye(3)[Y] + 0.4 / 3), {"targets": "counts"}, {}),
        (Y, {"l1_ratio": 0, "lower_bounds": 0}, {}),
        (Y == 0, {"lower_bounds": [0.2, -1, -1, -1, -1], "upper_bounds": 0.3}, {}),
        (Y == 0, {"l1_ratio": 0, "C": np.inf, "upper_bounds": 0.1}, {}),
    ],
)
def test_options_match_memory(local_shards, y, options, fit_arguments):
    assert_fit_matches_memory(X, da.from_array(X, (200, 5)), y, options, **fit_arguments)


@pytest.mark.parametrize("seed", range(15))
def test_random_bounded_problem_matches_memory(local_shards, seed):
    problem = generate_problem(seed)
    actual = replace(problem, X=to_uneven_chunks(problem.X)).fit().result_
    assert actual.status == "converged"
    assert_allclose(actual.objective, problem.fit().result_.objective, rtol=1e-6)


@pytest.mark.parametrize("grouped", [False, True])
def test_reported_gap_is_confirmed_by_an_independent_dual(local_shards, grouped):
    X, y = reference.make_dataset(1500, 40, 5, signal=3.0)
    model = sl.LogisticRegression(0.02, l1_ratio=1, grouped=grouped)
    model.fit(da.from_array(X, (800, 40)), y)

    primal, dual = reference.compute_lasso_primal_and_dual(
        X, np.eye(5)[y], 0.02, grouped, model.coef_, model.intercept_
    )
    assert 0 < np.count_nonzero(model.coef_) < model.coef_.size
    assert_allclose(model.result_.objective, primal, rtol=1e-12)
    assert primal - dual <= model.tol * primal


def test_wide_passes_read_only_the_working_set(local_shards, monkeypatch):
    columns = np.arange(200_000)
    X = sparse.csr_array((np.full(len(columns), 0.01), (columns % 400, columns)))
    X_dense, y = reference.make_dataset(400, 3, signal=3.0)
    X = sparse.hstack([X[:, :1000], X_dense, X[:, 1000:]], format="csr")
    message_sizes = record_message_sizes(monkeypatch)

    assert_fit_matches_memory(X, to_uneven_chunks(X), y, {})

    assert np.median(message_sizes) < 8 * X.shape[1] * 3


@pytest.mark.parametrize("couples_classes", [False, True])
@pytest.mark.parametrize(("n_sampled_rows", "tolerance"), [(np.inf, 1e-12), (1500, 0.1)])
def test_gram_blocks_match_the_reference_hessian(
    local_shards, couples_classes, n_sampled_rows, tolerance
):
    rng = np.random.default_rng(2)
    X, y = reference.make_dataset(6000, 4)
    X[5:, 3] = 0  # A uniform sample would miss this column.
    weights = rng.random(6000)
    W = rng.standard_normal((5, 3)) / 2
    class_features = [np.array(features, np.intp) for features in ([0, 3], [], [1, 2, 3])]
    data = read_data(to_uneven_chunks(X), y, weights, fit_intercept=True, allow_dask=True)

    blocks = compute_hessian_blocks(
        data.problem, W, class_features, couples_classes, n_sampled_rows
    )

    H = reference.compute_hessian(np.c_[X, np.ones(6000)], W.T, weights)
    scales = np.sqrt(H.diagonal())
    indices = [5 * k + np.append(features, 4) for k, features in enumerate(class_features)]
    assert len(blocks) == (6 if couples_classes else 3)
    for (k, j), block in blocks.items():
        errors = block - H[np.ix_(indices[k], indices[j])]
        assert (abs(errors) <= tolerance * np.outer(scales[indices[k]], scales[indices[j]])).all()


def test_oversized_working_set_is_refused_with_its_size(local_shards, monkeypatch):
    monkeypatch.setattr(limits, "MAX_FACTORIZATION_ORDER", 10)
    with pytest.raises(ValueError, match="at most 50 entries; got 108, for 18 coefficients of 5 f"):
        sl.LogisticRegression(l1_ratio=1).fit(da.from_array(X, (200, 5)), Y)


def test_message_size_does_not_depend_on_the_row_count(local_shards, monkeypatch):
    message_sizes = record_message_sizes(monkeypatch)
    monkeypatch.setattr(limits, "MAX_SUBSAMPLE_COPY_ENTRIES", 20_000)
    max_sizes = []
    for n_rows in (70_000, 280_000):
        X, y = reference.make_dataset(n_rows, 5)
        message_sizes.clear()
        sl.LogisticRegression(l1_ratio=1).fit(da.from_array(X, (n_rows // 2, 5)), y)
        max_sizes.append(sorted(message_sizes)[-2:])  # The largest message is the row sample.
    assert_allclose(*max_sizes, rtol=0.1)


def test_cross_validation_matches_memory(client):
    groups = np.arange(300) % 2
    actual, expected = (
        sl.LogisticRegressionCV(Cs=[0.03, 0.3], l1_ratios=[1], cv=2, scoring="neg_log_loss").fit(
            data, Y, groups=groups
        )
        for data in (to_uneven_chunks(X), X)
    )
    assert_same_fit(actual, expected)


def test_fit_recovers_from_a_killed_worker(client):
    with kill_worker_in_round(client, 7):
        assert_fit_matches_memory(X, to_uneven_chunks(X), Y, {})


def test_interrupted_fit_leaves_no_task(client):
    with interrupt_in_round(client, 6):
        sl.LogisticRegression(l1_ratio=1).fit(to_uneven_chunks(X), Y)


def test_bound_that_blocks_separation_gives_the_optimum_of_memory(local_shards):
    X_dask, y = to_uneven_chunks(X), X[:, 0] > 0
    options = {"penalty_factor": [0, 1, 1, 1, 1], "upper_bounds": [1, *[np.inf] * 4]}
    expected = sl.regularization_path(X, y, [1.0], **options)

    actual = sl.regularization_path(X_dask, y, [1.0], **options)

    assert actual.statuses.tolist() == ["converged"]
    assert_allclose(actual.objectives, expected.objectives, rtol=1e-6)
    with pytest.raises(ValueError, match="does not exist"):
        sl.regularization_path(X_dask, ~y, [1.0], **options)


def test_small_support_is_fitted_if_the_complete_hessian_is_too_large(local_shards, monkeypatch):
    """All features are correlated with y, so all violate the optimality conditions at first."""
    monkeypatch.setattr(limits, "MAX_FACTORIZATION_ORDER", 100)
    rng = np.random.default_rng(0)
    signal = rng.normal(size=3000)
    X = np.c_[signal, 0.5 * signal[:, None] + rng.normal(size=(3000, 99))]
    y = signal + rng.logistic(size=3000) > 0
    model = sl.LogisticRegression(0.01, l1_ratio=1)

    actual = model.fit(da.from_array(X, (1500, 100)), y).result_

    assert_allclose(actual.objective, model.fit(X, y).result_.objective, rtol=1e-6)


def test_bounded_cross_validation_respects_bounds_and_matches_refit(local_shards):
    bounds = {"lower_bounds": 0, "upper_bounds": 0.3}

    search = sl.LogisticRegressionCV(Cs=[0.01, 0.1, 1], cv=2, tol=1e-10, **bounds)
    search.fit(da.from_array(X, (200, 5)), Y)

    expected = sl.LogisticRegression(np.ravel(search.C_)[0], tol=1e-10, **bounds).fit(X, Y)
    assert (search.coef_.min(), search.coef_.max()) == (0, 0.3)
    assert_allclose(search.coef_, expected.coef_, atol=1e-4)
