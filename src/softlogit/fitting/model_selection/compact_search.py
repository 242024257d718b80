"""Cross-validation on the required columns of X, with results that refer to all columns."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from softlogit.array_types import FloatArray, IndexArray
from softlogit.fitting.compact_array import CompactArray
from softlogit.fitting.model_selection.cross_validation import (
    CrossValidationResult,
    cross_validate_penalties,
)
from softlogit.fitting.model_selection.fold_paths import Scorer
from softlogit.fitting.model_selection.folds import Fold
from softlogit.fitting.required_columns import find_required_columns
from softlogit.objective.problem import Problem


def cross_validate_required_columns(
    problems: list[Problem], scorers: Sequence[Scorer | None], *arguments: Any
) -> CrossValidationResult:
    """Return `cross_validate_penalties(problems, scorers, *arguments)`.

    If all-zero columns were dropped, the field `models` of the result is a `CompactArray`.
    """
    first_problem = problems[0]
    if not first_problem.in_memory or (columns := find_required_columns(first_problem)) is None:
        return cross_validate_penalties(problems, scorers, *arguments)
    n_features = first_problem.design.n_features
    subproblem = first_problem.take_columns(columns)
    result = cross_validate_penalties(
        [replace(subproblem, penalty=problem.penalty.take(columns)) for problem in problems],
        [scorer and partial(_score_expanded, scorer, columns, n_features) for scorer in scorers],
        *arguments,
    )
    models: Any = CompactArray.from_models(result.models, columns, n_features)
    return result._replace(models=models)


def _score_expanded(
    scorer: Scorer,
    columns: IndexArray,
    n_features: int,
    fold: Fold,
    Cs: list[float],
    models: list[FloatArray],
) -> list[float]:
    """Call `scorer` on `models` of the `columns`, expanding one at a time to `n_features`."""
    scores = []
    for C, model in zip(Cs, models, strict=True):
        scores += scorer(
            fold, [C], [CompactArray.from_models(model, columns, n_features).to_dense()]
        )
    return scores
