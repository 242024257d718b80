"""The public result of a multilabel fit."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from softlogit.array_types import Array, FloatArray, IndexArray


@dataclass(frozen=True, eq=False)
class MultilabelResult:
    """The status, objective and gap of each label. Every attribute has shape (n_labels,).

    Attributes
    ----------
    status : ndarray of str
        One of the statuses of `FitResult`, or "constant" if the label is never or always present
        in the rows that have weight.
    objective : ndarray
        F: the label's summed cross-entropy plus its penalty.
    gap : ndarray
        An upper bound on ``(F - F*) / min(F*, F0 - F*)``, where F0 is the intercept-only fit.
        Infinite if there is none.
    solver : ndarray of str
        "shared" if the label was fitted in passes that it shared with others, "none" for a constant
        label, and otherwise the `FitResult.solver` of the two-class fit that finished it.
    n_iter, n_passes : ndarray of int
        The number of iterations, and of passes over the rows that computed the label.
    """

    status: Array
    objective: FloatArray
    gap: FloatArray
    solver: Array
    n_iter: IndexArray
    n_passes: IndexArray

    def __repr__(self) -> str:
        return (
            f"MultilabelResult(statuses={dict(Counter(self.status.tolist()))}, "
            f"max_gap={self.gap.max():.2g}, max_n_iter={self.n_iter.max()})"
        )


def allocate_result(n_labels: int) -> MultilabelResult:
    """Return the result of `n_labels` constant labels, whose entries the fits then overwrite."""
    return MultilabelResult(
        status=np.full(n_labels, "constant", "U10"),
        objective=np.zeros(n_labels),
        gap=np.zeros(n_labels),
        solver=np.full(n_labels, "none", "U16"),
        n_iter=np.zeros(n_labels, np.intp),
        n_passes=np.zeros(n_labels, np.intp),
    )
