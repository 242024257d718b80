"""Tests of the residual term of the duality gap against manually computed values."""

from types import SimpleNamespace

import numpy as np
import pytest

from softlogit.kernels.loss.duality_gap import compute_gap_bound_from_step


def compute_gap_bound(residual, ridge, dtype):
    """Return the gap bound for two features and an intercept.

    The step V is nonzero in the last two rows, whose curvature is 4. V'H V is 0, and F is so large
    that the roundoff error of a sum is 1e-6.
    """
    V = np.array([[0.0], [3.0], [-3.0]])
    product = np.full((3, 1), 0.5, dtype)
    point = SimpleNamespace(value=1e14, gradient=np.array(residual)[:, None] - 0.5)
    hessian = SimpleNamespace(terms=np.array([1, 2]), reference=0, diagonal=np.full((1, 2), 4.0))
    return compute_gap_bound_from_step(point, V, product, np.array(ridge), hessian)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("residual", "ridge", "expected"),
    [
        ([2, 3, 0], [4.0, 0.5, 0], 2**2 / 8 + 3**2 / 1),
        ([2, 3, 1e-6], [4.0, 0.5, 0], 9.5),  # The intercept's residual is within roundoff error.
        ([2, 3, 3e-6], [4.0, 0.5, 0], np.inf),  # The intercept's residual exceeds roundoff error.
        ([2, 3, np.nan], [4.0, 0.5, 0], np.inf),
        # The residual is within roundoff error, and the ridge is negligible.
        ([0, 1e-6, 0], [4.0, 1e-20, 0], 1e-20 * 3**2 / 2),
        ([0, 0.5, 0], [4.0, 1e-20, 0], 0.5**2 / 2e-20),
    ],
)
def test_gap_bound_matches_manual_computation(residual, ridge, expected, dtype):
    assert compute_gap_bound(residual, ridge, dtype) == pytest.approx(expected, rel=1e-12, abs=0)
