"""The minimum-norm optimum for collinear unpenalized columns.

The solver leaves an arbitrary component in the null space of X. It changes no training logit, but
it would change the prediction for a row outside the row space, such as one with an unseen category.
"""

import numpy as np
from scipy.linalg import lstsq

from softlogit import limits
from softlogit.analysis.existence.row_space import RowSpace
from softlogit.array_types import FloatArray, IndexArray
from softlogit.fitting.preprocessing.scaling import CoordinateTransform
from softlogit.objective.problem import Problem


def compute_minimum_norm_solution(
    problem: Problem,
    W: FloatArray,
    loss_tolerance: float,
    unpenalized_features: IndexArray,
    space: RowSpace,
    coordinates: CoordinateTransform,
) -> FloatArray:
    """Return the coefficients with the logits of `W` and the minimum norm in the user's units.

    `space` is the row space of `unpenalized_features`. `W` is returned unchanged if the loss would
    increase by more than `loss_tolerance`.
    """
    if space.basis is None or len(unpenalized_features) > limits.MAX_FACTORIZATION_ORDER:
        return W
    null_basis = np.zeros((len(W), len(space.basis) - space.rank))
    null_basis[np.append(unpenalized_features, -1)] = space.compute_null_vectors()
    user_null_basis = coordinates.to_user(null_basis)[:-1]
    is_involved = user_null_basis.any(axis=1)
    column_max_abs = abs(user_null_basis).max(axis=0)
    null_coefficients = lstsq(
        user_null_basis[is_involved] / column_max_abs, coordinates.to_user(W)[:-1][is_involved]
    )[0]
    W_projected = W - null_basis / column_max_abs @ null_coefficients
    # Columns that are only nearly collinear may carry signal, which the projection would remove.
    return (
        W_projected
        if problem.compute_loss(W_projected) <= problem.compute_loss(W) + loss_tolerance
        else W
    )
