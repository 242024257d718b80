"""The quadratic model of a subset search, compared with a dense NumPy implementation."""

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose
from scipy.linalg import block_diag
from scipy.special import softmax

from softlogit.inputs.problem_builder import read_problem
from softlogit.objective.moments import compute_column_moments
from softlogit.objective.subset_objective import SubsetObjective, find_largest_indices
from softlogit.objective.swap_model import get_quadratic_model

# There are five groups, and one column (-1) that is always selected.
GROUP_INDICES = np.array([0, 1, 2, 1, -1, 3, 4, 4])
SELECTED_GROUPS = [3, 1]
CANDIDATE_GROUPS = [0, 2, 4]


class QuadraticModelCase:
    """The `model` at a random point W on SELECTED_GROUPS, with a reference gradient and Hessian."""

    def __init__(self, n_classes, has_intercept):
        X, y = reference.make_dataset(200, len(GROUP_INDICES), n_classes)
        problem = read_problem(X + 1, y, C=0.5, fit_intercept=has_intercept)[1]
        self.objective = SubsetObjective(
            problem, compute_column_moments(problem), GROUP_INDICES, problem.ridge, np.ones(8)
        )
        self.has_intercept = has_intercept
        self.n_outputs = problem.n_outputs
        self.W = np.random.default_rng(0).normal(0, 0.3, problem.shape)
        self.W *= self.make_row_mask(SELECTED_GROUPS)[:, None]
        if self.n_outputs > 1:
            self.W -= self.W.mean(axis=1, keepdims=True)
        rows = np.append(self.objective.get_columns(SELECTED_GROUPS, True), -1)
        subset = self.objective.evaluate_subset(SELECTED_GROUPS, self.W[rows])
        self.model = get_quadratic_model(self.objective, subset, CANDIDATE_GROUPS)

        X = np.c_[X + 1, np.ones(len(X))]
        P = softmax(np.c_[np.zeros((len(X), n_classes - self.n_outputs)), X @ self.W], axis=1)
        residuals = (P - np.eye(n_classes)[y])[:, -self.n_outputs :]
        P = P[:, -self.n_outputs :]
        self.gradient = (X.T @ residuals + problem.ridge[:, None] * self.W).T.ravel()
        if self.model.n_models > 1:
            self.hessian = block_diag(*(X.T * (p * (1 - p)) @ X for p in P.T))
        else:
            self.hessian = sum(
                np.kron(np.diag(p) - np.outer(p, p), np.outer(x, x))
                for p, x in zip(P, X, strict=True)
            )
        self.hessian += np.diag(np.tile(problem.ridge, self.n_outputs))

    def make_row_mask(self, groups):
        """Return the mask of the rows of W that may be nonzero if `groups` are selected."""
        return np.append(np.isin(GROUP_INDICES, [*groups, -1]), self.has_intercept)

    def minimize_on_groups(self, groups):
        """Return the minimum change of the reference model on `groups`, and the minimizer W."""
        is_active = np.tile(self.make_row_mask(groups), self.n_outputs)
        step = -self.W.T.flatten()
        step[is_active] = 0
        active_gradient = (self.gradient + self.hessian @ step)[is_active]
        active_hessian = self.hessian[np.ix_(is_active, is_active)]
        step[is_active] = -np.linalg.lstsq(active_hessian, active_gradient, rcond=1e-12)[0]
        change = step @ (self.gradient + self.hessian @ step / 2)
        return change, self.W + step.reshape(self.n_outputs, -1).T


@pytest.fixture(params=[(2, True), (2, False), (4, True), (4, False), (9, True)], ids=str)
def case(request):
    return QuadraticModelCase(*request.param)


def test_swap_decrease_and_increase_match_reference_model(case):
    swaps = case.model.find_best_swaps(SELECTED_GROUPS, CANDIDATE_GROUPS, 99)

    assert len(swaps) == len(SELECTED_GROUPS) * len(CANDIDATE_GROUPS)
    assert swaps == sorted(swaps, key=lambda swap: swap[3] - swap[2])
    initial_minimum, _ = case.minimize_on_groups(SELECTED_GROUPS)
    for entering_group, position, decrease, increase in swaps:
        retained_group = SELECTED_GROUPS[1 - position]
        enlarged_minimum, _ = case.minimize_on_groups([*SELECTED_GROUPS, entering_group])
        swapped_minimum, _ = case.minimize_on_groups([entering_group, retained_group])
        assert decrease == pytest.approx(initial_minimum - enlarged_minimum, rel=1e-7)
        assert increase == pytest.approx(swapped_minimum - enlarged_minimum, rel=1e-7)


def test_newton_step_minimizes_reference_model(case):
    _, expected_W = case.minimize_on_groups([4, 3])
    if case.n_outputs > 1:
        expected_W -= expected_W.mean(axis=1, keepdims=True)

    subset = case.model.take_newton_step([4, 3])

    assert_allclose(case.objective.expand_coefficients(subset), expected_W, atol=1e-9)


@pytest.mark.parametrize(("size", "count"), [(1, 1), (5, 0), (5, 9), (60, 7), (900, 40)])
def test_find_largest_indices_sorts_descending_and_breaks_near_ties_by_index(size, count):
    rng = np.random.default_rng(size)
    scores = rng.integers(-20, 20, size) * 1.0
    perturbed_scores = scores * (1 + 1e-12 * rng.normal(size=size))

    indices = find_largest_indices(perturbed_scores, count)

    assert indices == np.argsort(-scores, kind="stable")[:count].tolist()
