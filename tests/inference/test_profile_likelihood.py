"""Compare profile likelihoods with SciPy's minimizer on a NumPy objective."""

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import softlogit as sl
from softlogit import limits

pytestmark = pytest.mark.filterwarnings("ignore::softlogit.SeparationWarning")


def fit_table(X, y, is_firth, *row_arguments):
    model = sl.FirthLogisticRegression() if is_firth else sl.LogisticRegression(np.inf)
    weights, offset = row_arguments or (None, None)
    return sl.infer(
        model.fit(X, y, weights, offset), X, y, weights, offset=offset, weight_type="frequency"
    )


@pytest.mark.parametrize("is_separated", [False, True])
@pytest.mark.parametrize("is_firth", [False, True])
def test_profile_bounds_and_tests_equal_constrained_refits(is_firth, is_separated):
    X, y = reference.make_dataset(40, 1, 3)
    X = np.c_[X, (np.arange(40) % 3 == 0) & ((y != 1) | (not is_separated))]
    weights, offset = 1 + np.arange(40) % 2, np.outer(np.cos(np.arange(40)), [0, 0.3, -0.2])
    table, rows = fit_table(X, y, is_firth, weights, offset), np.c_[np.ones(40), X]
    frame = table.to_frame(0.9, "profile")

    def compute_objective(coef):
        logs = special.log_softmax(
            np.c_[np.zeros(40), rows @ coef.reshape(2, 3).T] + offset, axis=1
        )
        loss, P = -weights @ logs[np.arange(40), y], np.exp(logs[:, 1:])
        if not is_firth:
            return loss
        Q = P[:, :, None] * (np.eye(2) - P[:, None])
        H = np.einsum("n,nab,ni,nj->aibj", weights, Q, rows, rows).reshape(6, 6)
        return loss - np.linalg.slogdet(H)[1] / 2

    optimal_coef = np.nan_to_num(table.coef.ravel(), neginf=-40)

    def compute_ratio(index, value):
        solution = optimize.minimize(
            lambda b: compute_objective(np.insert(b, index, value)), np.delete(optimal_coef, index)
        )
        return 2 * (solution.fun - compute_objective(optimal_coef))

    assert (frame.low.iloc[2] == -np.inf) == (is_separated and not is_firth)
    for index, bound in [(2, "high"), (4, "low")]:
        assert compute_ratio(index, frame[bound].iloc[index]) == pytest.approx(
            stats.chi2.ppf(0.9, 1), abs=1e-5
        )
        assert_allclose(frame.p.iloc[index], stats.chi2.sf(compute_ratio(index, 0), 1), rtol=1e-4)


def test_firth_summary_uses_profile_below_size_limit(monkeypatch):
    data = reference.make_dataset(60, 2, 2)
    table = fit_table(*data, True)
    assert table.summary() == table.summary(method="profile") != table.summary(method="wald")
    monkeypatch.setattr(limits, "MAX_DEFAULT_PROFILE_COEFFICIENTS", 2)
    table = fit_table(*data, True)
    assert table.summary() == table.summary(method="wald")
    monkeypatch.setattr(limits, "MAX_PROFILE_FLOPS", 1000)
    with pytest.raises(ValueError, match="<= 1,000"):
        table.conf_int(method="profile")


def test_profile_intervals_are_invariant_to_scaling():
    X, y = reference.make_dataset(80, 2, 2)
    expected, rescaled_intervals = (
        fit_table(features, y, True).conf_int(method="profile") for features in (X, X * 1e-6 + 1e-3)
    )
    assert_allclose(rescaled_intervals[:, 1:] * 1e-6, expected[:, 1:], rtol=1e-6)
