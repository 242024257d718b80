"""Build cross-validation folds from any value of `cv` that scikit-learn accepts."""

import reprlib
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.model_selection import check_cv

from softlogit.fitting.model_selection.folds import Fold, make_count_fold, make_fold
from softlogit.inputs.cv.sharded_folds import read_sharded_folds
from softlogit.inputs.cv.stratified_folds import read_random_state, split_counts, split_rows
from softlogit.inputs.data.numeric_arrays import read_finite_array
from softlogit.inputs.data.row_alignment import check_row_order
from softlogit.inputs.data.targets import read_targets
from softlogit.objective.problem import Problem
from softlogit.objective.sharded_problem import ShardedProblem

DEFAULT_FOLD_COUNT = 5


def read_folds(
    model: Any, problem: Problem, X: Any, y: Any, sample_weight: Any, metadata: dict[str, Any]
) -> list[Fold]:
    """Return the folds of `model.cv`. `metadata` is passed to the splitter, and includes "groups".

    Test rows are scored with the sample and class weights, but without label smoothing.
    Stratification ignores the class weights.
    """
    cv = model.cv
    groups = metadata["groups"]
    if isinstance(problem, ShardedProblem):
        return _read_sharded_folds(model, problem, groups is not None)
    rows = np.arange(problem.design.n_rows)
    check_row_order(X, **metadata)
    test_targets = replace(problem.targets, smoothing=0.0)
    unweighted_targets = test_targets
    if model.class_weight is not None:
        _, unweighted_targets = read_targets(y, len(rows), sample_weight, model.targets)
    labels = test_targets.labels
    if labels is None:
        labels = unweighted_targets.to_matrix().argmax(axis=1)

    if cv is None or isinstance(cv, Integral):
        n_folds = _read_fold_count(cv)
        random_state = read_random_state(model.random_state)
        if unweighted_targets.are_counts and groups is None:
            test_fractions = split_counts(n_folds, read_finite_array(y, "y"), random_state)
            return [make_count_fold(problem, test_targets, values) for values in test_fractions]
        splits = split_rows(n_folds, labels, groups, random_state)
        return [make_fold(problem, test_targets, train, test) for train, test in splits]

    split_params = {name: value for name, value in metadata.items() if name != "groups"}
    folds = []
    for split in check_cv(cv).split(X, labels, groups, **split_params):
        try:
            train, test = (rows[np.asarray(index)] if len(index) else rows[:0] for index in split)
        except IndexError as error:
            raise ValueError(
                f"cv must yield indices into the {len(rows)} rows of X; got a split with an "
                f"invalid index: {error}"
            ) from None
        folds.append(make_fold(problem, test_targets, train, test))
    return folds


def check_dask_cv(cv: Any) -> None:
    """Raise ValueError unless `cv` can define folds within the chunks of a Dask X."""
    if not (cv is None or isinstance(cv, Integral)):
        raise ValueError(
            "On Dask data, cv must be None or a number of folds, because a splitter lists the "
            f"index of every row; got {reprlib.repr(cv)}. Set random_state to shuffle the rows, "
            "and pass groups to fit to keep rows together. If groups has cv distinct labels, each "
            "is one fold."
        )


def _read_sharded_folds(model: Any, problem: ShardedProblem, has_groups: bool) -> list[Fold]:
    check_dask_cv(model.cv)
    test_targets = problem.targets.apply_transform(lambda targets: replace(targets, smoothing=0.0))
    n_folds, random_state = _read_fold_count(model.cv), read_random_state(model.random_state)
    return read_sharded_folds(problem, test_targets, n_folds, has_groups, random_state)


def _read_fold_count(cv: Any) -> int:
    if cv is not None and cv < 2:
        raise ValueError(f"cv must be at least 2 folds; got {cv}.")
    return DEFAULT_FOLD_COUNT if cv is None else int(cv)
