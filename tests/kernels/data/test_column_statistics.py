"""Tests of the kernels for the setup of a fit, against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from softlogit.kernels.data import column_statistics
from softlogit.kernels.data.dense_scan import (
    estimate_column_centers,
    factorize_small_integers,
    select_evenly_spaced_rows,
    sum_weights_by_label,
)
from softlogit.kernels.linalg.vector_ops import center_rows
from softlogit.kernels.runtime.matrix_view import DenseView, find_common_base


@pytest.mark.parametrize("seed", range(20))
def test_column_center_is_median_only_if_far_from_zero(seed):
    rng = np.random.default_rng(seed)
    n_rows = rng.integers(1, 16)
    n_columns = rng.choice([1, 7, 500])
    X = rng.normal(size=(n_rows, n_columns)) * rng.choice([0, 1, 20], n_columns) + rng.normal(
        0, 20, n_columns
    )
    X = X.astype(rng.choice(["f8", "f4", "i2"]), order=rng.choice(["C", "F"]))
    sorted_columns = np.sort(X, axis=0).astype(float)
    n_trimmed = n_rows // 8
    median = sorted_columns[n_rows // 2]
    spread = sorted_columns[-1 - n_trimmed] - sorted_columns[n_trimmed]
    assert_array_equal(
        estimate_column_centers(DenseView(X)), np.where(abs(median) > 2 * spread, median, 0)
    )


@pytest.mark.parametrize(
    ("n_rows", "max_count"), [(0, 15), (4, 15), (15, 15), (1000, 7), (2**40, 900)]
)
def test_selected_rows_are_evenly_spaced(n_rows, max_count):
    n_selected_rows = min(n_rows, max_count)
    assert select_evenly_spaced_rows(n_rows, max_count).tolist() == [
        i * n_rows // n_selected_rows for i in range(n_selected_rows)
    ]


@pytest.mark.parametrize("dtype", ["?", "u1", ">i4", "i8", "u8", "f2", "f8"])
def test_factorize_small_integers_matches_numpy_unique(dtype):
    labels = np.random.default_rng(0).choice([0, 3, 4, 200], 80).astype(dtype)[::2]
    classes, codes = factorize_small_integers(labels)
    assert_array_equal(classes, np.unique(labels))
    assert_array_equal(classes[codes], labels)


def test_sum_weights_by_label_matches_bincount():
    rng = np.random.default_rng(0)
    labels = rng.integers(4, size=100)[::2]
    for weights in None, rng.random(100)[::2]:
        assert_array_equal(
            sum_weights_by_label(labels, weights, 5), np.bincount(labels, weights, 5)
        )
    with pytest.raises(ValueError, match=r"labels must be in \[0, 3\); got 3"):
        sum_weights_by_label(labels, None, 3)


@pytest.mark.parametrize("label", [-1, 0.5, 256, 1e300, np.inf, np.nan])
def test_factorize_small_integers_returns_none_for_other_labels(label):
    assert factorize_small_integers(np.array([0, 1, label])) is None


def test_only_extreme_columns_are_rescaled():
    column_max_abs = np.array([0, 1e-5, 1e5, 3e-30, 3e200, 1e-30])
    ridge = np.array([0, 0, 0, 0, 0, 16, 0.0])
    scales, is_identity = column_statistics.compute_power_of_two_scales(column_max_abs, ridge, 4.0)
    assert not is_identity
    # The ridge of column 5 dominates its magnitude, so that column is not scaled.
    assert_array_equal(scales[[0, 1, 2, 5]], 1)
    assert_array_equal(column_max_abs[3:5] * scales[3:5], np.frexp(column_max_abs[3:5])[0])


@pytest.mark.parametrize("degree", [1, 2])
def test_rescaled_penalty_factors_preserve_penalty(degree):
    factors = np.array([3.0, 0, 5, 0])
    scales = np.array([2.0**-40, 8, 1])
    expected = np.append(factors[:-1] * scales**degree / 4, 0)
    assert_allclose(
        column_statistics.rescale_penalty_factors(factors, scales, 4.0, degree),
        expected,
        rtol=1e-15,
    )
    assert column_statistics.rescale_penalty_factors(factors, np.ones(3), 1.0, degree) is factors


def test_rescaled_penalty_factor_does_not_underflow_to_zero():
    factors = np.array([1e-200, 0])
    rescaled_factors = column_statistics.rescale_penalty_factors(
        factors, np.array([1e-200]), 1.0, 2
    )
    assert rescaled_factors[0] > 0


def test_find_common_base_accepts_only_coef_and_intercept_views():
    W = np.arange(12.0).reshape(4, 3).copy()
    assert find_common_base(W[:-1].T, W[-1]) is W
    unrelated_pairs = [
        (W[:-1], W[-1]),
        (W[1:].T, W[-1]),
        (W[:-1].T, W[0]),
        (W[:-1].T, W[-1, ::-1]),
        (W[:-1].T, W[-1].copy()),
        (W[:-1].T.view(np.int64), W[-1]),
        (W[:-1].T, W[-1].tolist()),
    ]
    assert [find_common_base(*pair) for pair in unrelated_pairs] == [None] * len(unrelated_pairs)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("view", [np.s_[:], np.s_[::-2, 1:], np.s_[-1:]])
@pytest.mark.parametrize("order", "CF")
def test_center_rows_subtracts_means_in_place(order, view, dtype):
    W = np.random.default_rng(0).normal(size=(7, 5)).astype(dtype, order=order)
    expected = W.copy()
    expected[view] -= W[view].mean(axis=1, keepdims=True)
    center_rows(W[view])
    assert_allclose(W, expected, atol=4 * np.finfo(dtype).eps)
