"""The closed-form optimum for positive targets and linearly independent rows.

At this optimum, the predicted probabilities equal the target matrix T.
"""

import numpy as np
from scipy.linalg import qr, solve_triangular

from softlogit.analysis.existence.row_space import SIZE_LIMIT_MESSAGE, compute_row_space
from softlogit.array_types import FloatArray
from softlogit.objective.problem import Problem


def compute_closed_form(problem: Problem) -> FloatArray:
    """Return the minimum-norm optimal coefficients of `problem`, of shape (n_classes, n_features).

    They are (pinv(X) Z)', where Z is the logarithm of the targets with each row centered.
    """
    targets = problem.targets
    n_rows, n_features = (problem.design.n_rows, problem.shape[0] - 1)
    T = targets.to_smoothed_matrix()
    if not T.all():
        raise ValueError(
            "The closed form requires every target in y to be positive; got "
            f"{np.count_nonzero(T == 0):,} targets equal to 0. Set label_smoothing above 0."
        )
    space = compute_row_space(problem) if n_rows <= n_features else None
    if space is None and n_rows <= n_features:
        raise ValueError(
            f"{SIZE_LIMIT_MESSAGE} of the closed form; got shape {(n_rows, n_features)}."
        )
    if space is None or space.rank < n_rows:
        rank_text = f"at most {n_features:,}" if space is None else f"{space.rank:,}"
        raise ValueError(
            f"The closed form requires linearly independent rows in X; got {n_rows:,} rows and "
            f"rank {rank_text}. Fit LogisticRegression(C=np.inf) instead."
        )
    logits = np.log(T) - np.log(T).mean(axis=1, keepdims=True)
    # Pivoted QR of the features in decreasing magnitude is accurate relative to each feature's
    # scale.
    order = np.argsort(-problem.design.column_max_abs, kind="stable")
    Q, R, pivots = qr(problem.design.to_array().T[order], mode="economic", pivoting=True)
    W = np.empty((targets.n_classes, n_features))
    W[:, order] = (Q @ solve_triangular(R, logits[pivots], trans="T")).T
    return W
