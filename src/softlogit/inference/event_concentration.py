"""Measure the fraction of a variance that is due to a class that occurs in few sampling units.

The working model distributes a rare class's information over all units. The sandwich estimator,
however, observes class k only in the G_k units where it occurred, and fitting centers their scores.
The sandwich therefore underestimates that variance component by a fraction of about 1 / G_k, and
has about G_k - 1 degrees of freedom for it.
"""

import numpy as np

from softlogit.array_types import FloatArray, IndexArray
from softlogit.inference.sample import Groups
from softlogit.inference.sandwich import sum_by_group
from softlogit.objective.class_bases import get_class_basis
from softlogit.objective.hessian import assemble_hessian_in_basis, get_class_pairs
from softlogit.objective.problem import Problem

# Sampling noise and within-unit correlation concentrate the events of any class. Only the excess
# over this multiple of the working model's expected concentration is counted.
MAX_ORDINARY_CONCENTRATION_RATIO = 2


def sum_unit_events(problem: Problem, probabilities: FloatArray, units: IndexArray) -> FloatArray:
    """Return the expected and observed variance of each class in each unit: (n_units, 2, K).

    The weights of `problem` are the rows' score variances.
    """
    weights = problem.targets.get_row_weights(len(units))
    # An event that the model predicts with certainty adds no variance.
    totals = [
        sum_by_group(events * (1 - probabilities), units, weights)
        for events in (probabilities, problem.targets.to_matrix())
    ]
    return np.stack(totals, axis=1)


def sum_event_moments(totals: FloatArray, units: Groups) -> FloatArray:
    """Return the sums over `units` of the result of `sum_unit_events`, and of its squares."""
    return np.array([totals.sum(axis=0), np.tensordot(units.weights, np.square(totals), 1)])


def compute_class_concentrations(event_moments: FloatArray) -> FloatArray:
    """Return about 1 / G_k for each class that is in few units, and 0 for the other classes.

    `event_moments` is the result of `sum_event_moments` for all units.
    """
    totals, squares = event_moments
    expected_concentration, concentration = squares / np.square(totals).clip(1e-300)
    max_ordinary_concentration = MAX_ORDINARY_CONCENTRATION_RATIO * expected_concentration
    excess = concentration - max_ordinary_concentration
    # The denominator normalizes the result to 1 for a class that occurs in a single unit.
    return np.asarray(excess.clip(0) / (1 - max_ordinary_concentration).clip(1e-3))


def compute_concentrated_covariance(
    problem: Problem, probabilities: FloatArray, concentrations: FloatArray
) -> FloatArray:
    """Return the score's covariance, with class k's part multiplied by c_k = `concentrations[k]`.

    In row n, the block of classes k != j is -p_k p_j (c_k + c_j - p'c) x x', times the weight.
    """
    weights = problem.targets.get_row_weights(len(probabilities))

    def compute_pair_grams(row_weights: FloatArray) -> FloatArray:
        grams = problem.design.compute_gram_matrices(
            probabilities, row_weights, use_column_pairs=True
        )
        return grams[:, :-1, :-1]

    first_classes, second_classes = get_class_pairs(len(concentrations))
    pair_sums = (concentrations[first_classes] + concentrations[second_classes])[:, None, None]
    grams = pair_sums * compute_pair_grams(weights)
    grams -= compute_pair_grams(weights * (probabilities @ concentrations))
    blocks = assemble_hessian_in_basis(grams, get_class_basis("orthonormal", len(concentrations)))
    return blocks.reshape(len(blocks) * blocks.shape[1], -1)
