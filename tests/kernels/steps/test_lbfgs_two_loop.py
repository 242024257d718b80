"""Tests of the L-BFGS directions against the BFGS update of a dense matrix."""

from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from softlogit.kernels.steps.lbfgs_two_loop import LbfgsHistory
from softlogit.solvers.line_search import Step


@pytest.mark.parametrize("size", [1, 3, 16])
def test_direction_matches_dense_bfgs_update_of_last_pairs(size):
    rng = np.random.default_rng(size)
    n_unknowns = 30
    factor = rng.normal(size=(n_unknowns, 2 * n_unknowns))
    H = factor @ factor.T / n_unknowns
    diagonal = rng.uniform(0.5, 2, n_unknowns)
    gradient = rng.normal(size=n_unknowns)
    history = LbfgsHistory(size, 1)
    pairs = []

    for _ in range(20):
        H_inverse = history.scale * np.diag(1 / diagonal)
        for s, y in pairs[-size:]:
            V = np.eye(n_unknowns) - np.outer(y, s) / (s @ y)
            H_inverse = V.T @ H_inverse @ V + np.outer(s, s) / (s @ y)
        direction = history.compute_direction(gradient, lambda vector: vector / diagonal)
        assert_allclose(direction, -H_inverse @ gradient, rtol=1e-7, atol=1e-12)

        length = rng.uniform(0.1, 0.5)
        new_gradient = gradient + length * H @ direction
        point = SimpleNamespace(gradient=new_gradient)
        step = Step(point, direction, length, direction @ gradient, direction @ new_gradient)
        history.add_pair(step, gradient)
        pairs.append((length * direction, new_gradient - gradient))
        gradient = new_gradient
