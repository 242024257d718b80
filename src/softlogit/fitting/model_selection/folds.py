"""Cross-validation on views of one X."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import entr

from softlogit.array_types import FloatArray, IndexArray, Mask
from softlogit.designs.targets import Targets
from softlogit.fitting.preprocessing.class_mapping import to_stored_rows
from softlogit.objective.problem import PassCounter, Problem
from softlogit.records import replace_fields

# The minimum practically significant decrease of the log loss, as a fraction of the null loss.
MIN_RELATIVE_IMPROVEMENT = 0.02
# The minimum fraction of training rows at which a fold gives its test rows zero weight, instead of
# copying its training rows.
MIN_TRAIN_FRACTION_FOR_MASKING = 0.6
# The maximum relative difference at which two scores or losses are tied.
TIE_TOLERANCE = 1e-9
EMPTY_TEST_SET_REASON = "the test set has no row that has weight and a class present in training"


class Fold(NamedTuple):
    """The training rows and the test rows of one split.

    For a Dask X, `train` and `test` are `ShardedRows`, which support only `len` and `take_rows`.
    """

    train: IndexArray
    test: IndexArray
    test_targets: Targets
    """The targets of the test rows, without `missing_classes`."""
    missing_classes: IndexArray
    """The indices of the classes that have no weight in the training rows."""
    skip_reason: str | None
    """The reason why the fold cannot be scored, or None."""
    test_fractions: FloatArray | None = None
    """If counts are split, the held-out fraction of each count, of shape (n_rows, n_classes)."""


def make_fold(
    problem: Problem, scoring_targets: Targets, train: IndexArray, test: IndexArray
) -> Fold:
    """Return the fold with the row indices `train` and `test`, scored on `scoring_targets`."""
    return _build_fold(problem, problem.targets.take_rows(train), scoring_targets, train, test)


def make_count_fold(problem: Problem, scoring_targets: Targets, test_fractions: FloatArray) -> Fold:
    """Return a fold that holds out `test_fractions` of the counts; a row may be in both sets."""
    training_targets = scale_cell_weights(problem.targets, 1 - test_fractions)
    scoring_targets = scale_cell_weights(scoring_targets, test_fractions)
    train_rows, test_rows = (
        np.flatnonzero(targets.get_row_weights(len(test_fractions)))
        for targets in (training_targets, scoring_targets)
    )
    return _build_fold(problem, training_targets, scoring_targets, train_rows, test_rows)._replace(
        test_fractions=test_fractions
    )


def scale_cell_weights(targets: Targets, fractions: FloatArray) -> Targets:
    """Return `targets` with the weight of each (row, class) multiplied by `fractions`.

    A row whose weight becomes 0 keeps its probabilities.
    """
    T = targets.to_matrix()
    row_fractions = np.einsum("nk,nk->n", T, fractions)
    T = np.divide(
        T * fractions, row_fractions[:, None], out=T.copy("F"), where=row_fractions[:, None] > 0
    )
    return replace(
        targets, probabilities=T, weights=row_fractions * targets.get_row_weights(len(T))
    )


def _build_fold(
    problem: Problem,
    training_targets: Targets,
    scoring_targets: Targets,
    train_rows: IndexArray,
    test_rows: IndexArray,
) -> Fold:
    """Return a fold whose test targets exclude the classes that `training_targets` lacks."""
    scoring_targets = scoring_targets.take_rows(test_rows)
    if (
        scoring_targets.weights is None
        and np.count_nonzero(training_targets.unsmoothed_class_totals) == scoring_targets.n_classes
    ):
        return Fold(
            train_rows,
            test_rows,
            scoring_targets,
            test_rows[:0],
            None if len(test_rows) else EMPTY_TEST_SET_REASON,
        )
    has_weight = training_targets.unsmoothed_class_totals > 0
    scoring_targets = keep_classes(scoring_targets, has_weight)
    scored_rows = np.flatnonzero(scoring_targets.get_row_weights(len(test_rows)))
    return Fold(
        train_rows,
        test_rows[scored_rows],
        scoring_targets.take_rows(scored_rows),
        find_missing_classes(problem, has_weight),
        find_skip_reason(has_weight, scored_rows.size),
    )


def keep_classes(targets: Targets, has_weight: Mask) -> Targets:
    """Return `targets` with no weight on the classes outside the mask `has_weight`."""
    if has_weight.all():
        return targets
    if targets.probabilities is None:
        weights = has_weight[targets.labels].astype(np.float64)
    else:
        weights = targets.probabilities @ has_weight
        T = targets.probabilities * has_weight / np.where(weights > 0, weights, 1)[:, None]
        targets = replace(targets, probabilities=T)
    if targets.weights is None and (weights == 1).all():
        return targets
    return replace(targets, weights=weights * targets.get_row_weights(len(weights)))


def find_missing_classes(problem: Problem, has_weight: Mask) -> IndexArray:
    """Return the classes of `problem` outside `has_weight`, the mask of the training classes."""
    return np.flatnonzero(~has_weight & (problem.targets.unsmoothed_class_totals > 0))


def find_skip_reason(has_weight: Mask, n_scored_rows: int) -> str | None:
    """Return why a fold with the training classes `has_weight` cannot be scored, or None."""
    if has_weight.sum() < 2:
        return (
            "the training set must have at least 2 classes with positive weight; "
            f"got {has_weight.sum()}"
        )
    return None if n_scored_rows else EMPTY_TEST_SET_REASON


def get_usable_fold_indices(folds: list[Fold]) -> list[int]:
    """Return the indices of the `folds` that can be scored. Raise ValueError if there is none."""
    if indices := [index for index, fold in enumerate(folds) if fold.skip_reason is None]:
        return indices
    reason = (
        f"In the first fold, {folds[0].skip_reason}"
        if folds
        else "cv must yield at least 1 split; got 0"
    )
    raise ValueError(f"No fold can be scored. {reason}.")


def take_training_rows(problem: Problem, fold: Fold) -> Problem:
    if fold.test_fractions is not None:
        problem = replace(
            problem, targets=scale_cell_weights(problem.targets, 1 - fold.test_fractions)
        )
    return problem.take_rows(fold.train)


def make_training_problem(problem: Problem, fold: Fold) -> Problem:
    """Return the training problem of `fold`.

    If selecting most of the rows would copy X, the test rows get weight 0 instead.
    """
    n_rows = problem.design.n_rows
    targets = problem.targets
    if problem.design.has_row_views or len(fold.train) < MIN_TRAIN_FRACTION_FOR_MASKING * n_rows:
        return take_training_rows(problem, fold)
    if fold.test_fractions is None:
        row_counts = np.bincount(fold.train, minlength=n_rows)
        targets = replace(targets, weights=row_counts * targets.get_row_weights(n_rows))
    else:
        targets = scale_cell_weights(targets, 1 - fold.test_fractions)
    return replace(problem, targets=targets, pass_counter=PassCounter())


def make_test_problem(problem: Problem, fold: Fold) -> Problem:
    return replace_fields(
        problem, design=problem.design.take_rows(fold.test), targets=fold.test_targets
    )


def compute_mean_loss(test_problem: Problem, model: FloatArray) -> float:
    """Return the mean log loss of `model`, of shape (n_classes, n_features + 1)."""
    loss = test_problem.compute_loss(np.ascontiguousarray(to_stored_rows(model).T))
    return loss / test_problem.targets.total_weight


def compute_null_loss(problem: Problem) -> float:
    """Return the entropy of the class proportions, which is the scale for changes in the loss."""
    class_totals = problem.targets.unsmoothed_class_totals
    return float(entr(class_totals / class_totals.sum()).sum())


def fill_skipped_folds(folds: list[Fold], scores: FloatArray) -> FloatArray:
    """Expand `scores` from the usable folds to all `folds`. Skipped folds get the mean."""
    table = np.array([scores.mean(axis=0)] * len(folds))
    table[get_usable_fold_indices(folds)] = scores
    return table


def are_tied(scores: FloatArray, reference: float) -> Mask:
    """Return the mask of the `scores` that equal `reference` up to rounding."""
    return abs(scores - reference) <= TIE_TOLERANCE * abs(reference)


def find_best_index(scores: FloatArray, losses: FloatArray | None = None) -> int:
    """Return the index of the highest score. Ties go to the lowest loss, then the lowest index."""
    is_best = scores >= scores.max() - TIE_TOLERANCE * abs(scores.max())
    if losses is not None:
        min_loss = losses[is_best].min()
        is_best &= losses <= min_loss + TIE_TOLERANCE * abs(min_loss)
    return int(is_best.argmax())
