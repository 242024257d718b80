"""Lasso fits that are large enough for the parallel passes, loops and sweeps."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse, special

import softlogit as sl
from softlogit.kernels.runtime.tracing import capture_trace

THREAD_COUNTS = [1, 3, 7, 64]


def draw_labels(X, class_count, rng):
    logits = X @ rng.standard_normal((X.shape[1], class_count))
    return (2 * logits / logits.std() + rng.gumbel(size=logits.shape)).argmax(axis=1)


@cache
def make_sparse_problem(class_count, copy_count=1):
    """Return a sparse X that has `copy_count` noisy copies of each column, and its labels."""
    rng = np.random.default_rng(class_count)
    shape = (4001, 2400 // (class_count - 1) // copy_count)
    X = sparse.random_array(shape, density=0.04, format="csc", rng=rng)
    X = X[:, np.arange(shape[1]).repeat(copy_count)]
    X.data *= rng.uniform(0.8, 1.2, X.nnz)
    return X, draw_labels(X, class_count, rng)


def compute_relative_gap(X, y, coef, intercept, C, l1_ratio=1.0, grouped=False, group_starts=None):
    """Return the duality gap over the objective, with the scaled residuals as the dual point."""
    logits = X @ coef.T + intercept
    if len(coef) == 1:
        logits = np.c_[np.zeros(len(y)), logits]
    targets = np.eye(logits.shape[1])[y]
    residuals = special.softmax(logits, axis=1) - targets
    assert abs(residuals.mean(axis=0)).max() < 1e-6
    gradient = (X.T @ residuals).T[-len(coef) :]

    def compute_group_norms(A):
        squared_norms = (A**2).sum(axis=0) if grouped else A**2
        return np.sqrt(
            squared_norms if group_starts is None else np.add.reduceat(squared_norms, group_starts)
        )

    l1_weight, l2_weight = l1_ratio / C, (1 - l1_ratio) / C
    objective = -(targets * special.log_softmax(logits, axis=1)).sum()
    objective += l1_weight * compute_group_norms(coef).sum() + l2_weight * (coef**2).sum() / 2
    gradient_norms = compute_group_norms(gradient)
    if l2_weight:
        conjugate = (np.maximum(gradient_norms - l1_weight, 0) ** 2).sum() / (2 * l2_weight)
    else:
        conjugate = 0
        residuals *= min(1, l1_weight / gradient_norms.max())
    return 1 - (special.entr(targets + residuals).sum() - conjugate) / objective


def fit_and_check(X, y, n_threads, C, **options):
    """Assert that a fit is optimal, and return the model and its work counts."""
    with capture_trace() as trace:
        model = sl.LogisticRegression(C, **options, n_threads=n_threads).fit(X, y)
    assert model.result_.status == "converged"
    assert abs(compute_relative_gap(X, y, model.coef_, model.intercept_, C, **options)) < 2e-6
    return model, trace.work_counts


@pytest.mark.parametrize("n_threads", THREAD_COUNTS)
@pytest.mark.parametrize(
    ("class_count", "grouped", "min_batched_threads"), [(2, False, 2), (3, False, 6), (3, True, 2)]
)
def test_sparse_fit_is_optimal(class_count, grouped, min_batched_threads, n_threads):
    X, y = make_sparse_problem(class_count)

    _, work_counts = fit_and_check(X, y, n_threads, C=1, l1_ratio=1, grouped=grouped)

    assert (work_counts["batched sweeps"] > 0) == (n_threads >= min_batched_threads)


def test_batched_fit_repeats_exactly_and_takes_about_as_many_steps_as_a_serial_fit():
    X, y = make_sparse_problem(2)

    serial_model, first_model, second_model = (
        sl.LogisticRegression(l1_ratio=1, n_threads=n_threads).fit(X, y) for n_threads in [1, 7, 7]
    )

    assert_array_equal(first_model.coef_, second_model.coef_)
    assert first_model.n_iter_[0] <= 1.5 * serial_model.n_iter_[0]


def test_batches_that_overshoot_on_correlated_columns_are_rejected():
    X, y = make_sparse_problem(2, copy_count=300)

    _, work_counts = fit_and_check(X, y, 3, C=0.01, l1_ratio=0.01)

    assert work_counts["rejected batched sweeps"] > 0


@pytest.mark.parametrize("n_threads", [3, 64])
def test_batches_keep_the_levels_of_a_categorical_column_together(n_threads):
    rng = np.random.default_rng(0)
    row_count, factor_count, level_count = 3000, 50, 37
    codes = rng.integers(level_count, size=(row_count, factor_count))
    frame = pd.DataFrame({f"factor{j}": pd.Categorical(codes[:, j]) for j in range(factor_count)})
    X = sparse.csr_array(pd.get_dummies(frame).to_numpy(float))
    y = draw_labels(X[:, : 30 * level_count], 3, rng)
    model = sl.LogisticRegression(0.03, l1_ratio=1, grouped=True, n_threads=n_threads)

    with capture_trace() as trace:
        model.fit(frame, y)

    group_starts = level_count * np.arange(factor_count)
    gap = compute_relative_gap(X, y, model.coef_, model.intercept_, 0.03, 1, True, group_starts)
    assert abs(gap) < 2e-6
    assert trace.work_counts["batched sweeps"] > 0


@pytest.mark.parametrize("n_threads", THREAD_COUNTS)
def test_dense_path_is_optimal(n_threads):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((903, 250))
    y = draw_labels(X, 9, rng)
    Cs = [0.03, 0.06, 0.12, 0.24]

    path = sl.regularization_path(X, y, Cs=Cs, n_threads=n_threads)

    for C, coef, intercept in zip(Cs, path.coefs, path.intercepts, strict=True):
        assert abs(compute_relative_gap(X, y, coef, intercept, C)) < 2e-6
