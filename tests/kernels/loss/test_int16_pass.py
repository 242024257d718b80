"""Tests of the int16 pass against NumPy.

test_instruction_sets.py repeats these tests on each instruction set.
"""

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose

from softlogit.designs.dense import DenseDesign
from softlogit.designs.targets import Targets
from softlogit.kernels.loss.int16_pass import Int16Pass
from softlogit.kernels.runtime.parallel import HAS_INT16_KERNELS


def compute_expected_loss_and_gradient(design, targets, W):
    X = np.c_[design.to_array(), np.ones(design.n_rows)]
    coef = W.T.astype(float)
    offset = 0.0 if targets.offset is None else targets.offset
    if len(coef) == 1:
        coef = np.vstack([0 * coef, coef])
        offset = offset * np.array([0, 1])
    value, gradient = reference.compute_loss_and_gradient(
        X, targets.to_matrix(), coef, targets.weights, offset
    )
    return value, gradient[-W.shape[1] :].T


def create_int16_pass(design, targets, n_outputs):
    return Int16Pass(design.view, design.array, targets.float32_view, n_outputs, design.n_threads)


def test_int16_pass_raises_on_float_input():
    with pytest.raises(TypeError, match="int16"):
        create_int16_pass(DenseDesign(np.ones((4, 64)), 1), Targets(2, np.arange(4) % 2), 1)


@pytest.mark.skipif(not HAS_INT16_KERNELS, reason="The CPU has neither AVX2 nor VNNI.")
class TestInt16Pass:
    @pytest.mark.parametrize("seed", range(40))
    def test_error_is_proportional_to_step_size(self, seed):
        rng = np.random.default_rng(seed)
        N = rng.choice([1, 3, 63, 129, 700])
        K = rng.choice([2, 3, 4, 6, 11, 13, 26])
        D = rng.choice([1, 15, 64, 97, 1024, 1025, 2100])
        n_outputs = K if K > 2 else 1
        scales = 2.0 ** rng.integers(-20, 20, D)
        base_design = DenseDesign(
            (rng.standard_normal((2 * N, D)) + 1) * scales, rng.integers(1, 4)
        )
        base_design.to_quantized()  # This cached copy has different centers than its views.
        rows = rng.permutation(2 * N)[:N] if seed % 2 else np.arange(N)
        design = base_design.take_rows(rows).center_and_scale(rng.random(D) * scales, 1 / scales)
        design = design.to_quantized()
        is_soft = rng.random() < 0.5
        targets = Targets(
            K,
            None if is_soft else rng.integers(K, size=N),
            rng.dirichlet(np.ones(K), N) if is_soft else None,
            rng.random(N) if rng.random() < 0.5 else None,
            rng.standard_normal((N, n_outputs)) if rng.random() < 0.3 else None,
        )
        loss = create_int16_pass(design, targets, n_outputs)
        W = np.zeros((D + 1, n_outputs), np.float32)

        for step_size in (1, 0, 0.1, 0.01, 1e-3, 0):
            W = W + (step_size * rng.standard_normal(W.shape) / np.sqrt(D)).astype(np.float32)
            value, gradient = loss.compute_loss_and_gradient(W)

            expected_value, expected_gradient = compute_expected_loss_and_gradient(
                design, targets, W
            )
            tolerance = 3e-3 * step_size + 1e-5
            assert value == pytest.approx(expected_value, abs=N * tolerance)
            assert_allclose(gradient, expected_gradient, rtol=0, atol=3 * np.sqrt(N) * tolerance)

    @pytest.mark.parametrize("sign", [1, -1])
    @pytest.mark.parametrize("D", [1, 64, 1024, 3000])
    def test_sums_do_not_overflow_at_maximum_magnitude(self, D, sign):
        design = DenseDesign(np.full((300, D), sign * (1 - 1e-9)), 2).to_quantized()
        assert abs(design.array.astype(int)).min() >= 2**15 - 1
        targets = Targets(2, np.zeros(300, int))
        W = np.full((D + 1, 1), 1 / D, np.float32)

        value, gradient = create_int16_pass(design, targets, 1).compute_loss_and_gradient(W)

        expected_value, expected_gradient = compute_expected_loss_and_gradient(design, targets, W)
        assert value == pytest.approx(expected_value, rel=1e-5)
        assert_allclose(gradient, expected_gradient, rtol=2e-3)
