"""Conversion of a `SeparationResult` to an `Existence` in the user's rows and units."""

import numpy as np

from softlogit.analysis.existence.detection import SeparationResult, detect_separation
from softlogit.array_types import FloatArray, IndexArray
from softlogit.fitting.existence_result import Existence
from softlogit.fitting.preprocessing.decorrelation import make_conditioning_transform
from softlogit.fitting.preprocessing.scaling import CoordinateTransform
from softlogit.objective.problem import Problem


def determine_existence(original: Problem) -> Existence:
    """Run the separation test on all features and classes of `original`."""
    coordinates = make_conditioning_transform(original.drop_zero_weight_rows())
    features = np.arange(original.shape[0] - 1)
    classes = np.arange(original.targets.n_classes)
    return build_existence(
        detect_separation(coordinates.problem), original, coordinates, features, classes
    )


def build_existence(
    separation: SeparationResult,
    original_problem: Problem,
    coordinates: CoordinateTransform,
    unpenalized_features: IndexArray,
    active_classes: IndexArray,
) -> Existence:
    """Return `separation` as an `Existence` in the indices and units of `original_problem`.

    `separation` refers to `unpenalized_features`, `active_classes` and the rows of positive weight,
    in `coordinates`.
    """
    n_rows = original_problem.design.n_rows
    n_classes = original_problem.targets.n_classes
    rank = None
    aliased_features = unpenalized_features[:0]
    if separation.is_full_rank:
        rank = len(unpenalized_features) + original_problem.intercept
    elif separation.space is not None:
        rank = separation.space.rank
    if separation.space is not None and separation.space.basis is not None:
        aliased_features = unpenalized_features[separation.space.aliased]
    has_cells = separation.kind != "undecided" and original_problem.in_memory
    cells = np.zeros((n_rows, n_classes), bool) if has_cells else None
    direction = None
    rows = unpenalized_features[:0]
    classes = unpenalized_features[:0]
    features = unpenalized_features[:0]
    if cells is not None and separation.cells is not None and separation.direction is not None:
        weights = original_problem.targets.weights
        weighted_rows = np.arange(n_rows) if weights is None else np.flatnonzero(weights)
        cell_rows, cell_classes = np.nonzero(separation.cells)
        cells[weighted_rows[cell_rows], active_classes[cell_classes]] = True
        rows = weighted_rows[np.flatnonzero(np.bincount(cell_rows))]
        classes = np.flatnonzero(
            (cells[rows] | original_problem.targets.take_rows(rows).compute_support_mask()).any(
                axis=0
            )
        )
        V: FloatArray = np.zeros((original_problem.shape[0], n_classes))
        V[np.ix_(np.append(unpenalized_features, -1), active_classes)] = separation.direction
        V = coordinates.to_user(V)
        features = np.flatnonzero(V[:-1].any(axis=1))
        direction = (V if original_problem.intercept else V[:-1]).T
    n_cells = 0 if separation.cells is None else int(np.count_nonzero(separation.cells))
    return Existence(
        separation.kind,
        separation.evidence,
        original_problem.intercept,
        rank,
        aliased_features,
        direction,
        cells,
        n_cells,
        rows,
        classes,
        features,
        rows,
    )
