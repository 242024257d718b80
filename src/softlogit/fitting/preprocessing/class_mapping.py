"""The mapping between the user's classes and the solver's.

A class with zero weight has no finite intercept, so it is excluded from the solve. Two classes are
solved, penalized and stored as one row w, which represents (-w/2, w/2).
"""

from dataclasses import replace
from functools import partial

import numpy as np

from softlogit.array_types import FloatArray, IndexArray, Mask
from softlogit.designs.targets import Targets
from softlogit.objective.coefficient_bounds import CoefficientBounds
from softlogit.objective.penalties import replace_bounds
from softlogit.objective.problem import Problem

# The probability of a zero-weight class is this factor times the geometric mean of the others.
PROBABILITY_FLOOR = 1e-15
BINARY_ROW_FACTORS = np.array([[-0.5], [0.5]])


def to_class_rows(stored: FloatArray) -> FloatArray:
    """Return one row per class from `stored`, expanding a single row w to (-w/2, w/2)."""
    return (
        stored
        if len(stored) != 1
        else stored * (BINARY_ROW_FACTORS if stored.ndim == 2 else BINARY_ROW_FACTORS[:, 0])
    )


def to_stored_rows(model: FloatArray) -> FloatArray:
    """Return `model` with two class rows reduced to their difference. More rows are unchanged."""
    return model[1:] - model[:1] if len(model) == 2 else model


def drop_zero_weights(problem: Problem, keep_rows: bool = False) -> tuple[Problem, IndexArray]:
    """Return `problem` without zero-weight rows and classes, and the remaining class indices.

    With `keep_rows`, no row is dropped if all classes have weight and all features are penalized.
    """
    if not (
        keep_rows
        and problem.targets.unsmoothed_class_totals.all()
        and not problem.find_unpenalized_features().size
    ):
        problem = problem.drop_zero_weight_rows()
    targets = problem.targets
    active_classes = targets.positive_weight_classes
    if len(active_classes) < 2:
        raise ValueError("y must have at least 2 classes with positive weight; got only one class.")
    if len(active_classes) == targets.n_classes:
        return problem, active_classes
    targets = targets.apply_transform(
        partial(_select_classes, np.isin(np.arange(targets.n_classes), active_classes))
    )
    penalty = problem.penalty
    if penalty.bounds is not None:
        penalty = replace_bounds(penalty, penalty.bounds.take_classes(active_classes))
    n_outputs = len(active_classes) if len(active_classes) > 2 else 1
    return replace(problem, targets=targets, n_outputs=n_outputs, penalty=penalty), active_classes


def _select_classes(has_weight: Mask, targets: Targets) -> Targets:
    """Return `targets` restricted to the classes in the mask `has_weight`, renumbered from 0."""
    new_indices = (np.cumsum(has_weight) - 1).clip(0)
    T = targets.probabilities
    return replace(
        targets,
        n_classes=int(has_weight.sum()),
        labels=None if targets.labels is None else new_indices[targets.labels],
        probabilities=None if T is None else T[:, has_weight],
        offset=None if targets.offset is None else to_stored_rows(targets.offset.T[has_weight]).T,
    )


def restore_zero_weight_classes(
    model: FloatArray,
    active_classes: IndexArray,
    n_classes: int,
    bounds: CoefficientBounds | None = None,
) -> FloatArray:
    """Return rows for all `n_classes`, from a centered `model` of the `active_classes`.

    The rows satisfy `bounds`, which are those of all classes.
    """
    if len(active_classes) == n_classes:
        return model
    all_class_rows = np.zeros((n_classes, model.shape[1]))
    all_class_rows[:, -1] = np.log(PROBABILITY_FLOOR)
    all_class_rows[active_classes] = model
    if bounds is None:
        return all_class_rows
    if len(active_classes) == 2:
        # The solver has bounded only the difference of the two rows.
        pair_bounds = CoefficientBounds(*(bound[:, active_classes] for bound in bounds))
        all_class_rows[active_classes] = pair_bounds.shift_to_feasible(model.T).T
    if n_classes == 2:
        all_class_rows[:, :-1] = to_class_rows(bounds.clip(0.0)[:-1].T)
        return all_class_rows
    return bounds.clip(all_class_rows.T).T
