"""Detection of a search whose grid probably excludes a much better model."""

import math
from typing import Literal, NamedTuple

import numpy as np

from softlogit.array_types import FloatArray, IndexArray
from softlogit.fitting.model_selection.adaptive_search import (
    convert_exponents_to_Cs,
    get_exponent_step,
)
from softlogit.fitting.model_selection.entry_estimate import EntryEstimate
from softlogit.fitting.model_selection.fold_paths import FoldPaths
from softlogit.fitting.model_selection.folds import (
    MIN_RELATIVE_IMPROVEMENT,
    compute_null_loss,
    find_best_index,
)
from softlogit.fitting.model_selection.score_test import run_score_test
from softlogit.fitting.preprocessing.prepared_problem import PreparedProblem
from softlogit.kernels.runtime.blas_threads import single_threaded_blas
from softlogit.objective.problem import Problem

# An endpoint is a candidate if its score is within this fraction of the best, because noise
# determines the best C on a plateau.
NEAR_BEST_TOLERANCE = 0.01
# The trend at an endpoint is measured over this fraction of the sizes, since one feature changes
# the score little.
TREND_FRACTION = 0.25
# The minimum increase of the total log likelihood that is significant, at any sample size.
MIN_LOG_LIKELIHOOD_INCREASE = 4


class GridBoundary(NamedTuple):
    """An endpoint of a grid, and the side on which to extend the grid."""

    side: Literal["below", "above"]
    value: float


def find_C_boundary(paths: FoldPaths, Cs: list[float]) -> GridBoundary | None:
    """Return the endpoint of the ascending `Cs` beyond which a better model is likely, or None.

    Values of C below the grid are fitted. Values above it are expensive to fit, so their loss is
    estimated.
    """
    if len(Cs) < 2:
        return None
    scores = paths.compute_scores(Cs).mean(axis=0)
    losses = paths.compute_losses(Cs).mean(axis=0)
    is_near_best = scores >= scores.max() - NEAR_BEST_TOLERANCE * abs(scores.max())
    min_loss = float(losses.min())
    min_decrease = _compute_min_decrease(paths.problem)
    may_be_overfitted = is_near_best[0] or min_loss > compute_null_loss(paths.problem)
    if may_be_overfitted and _has_lower_loss_below(paths, Cs[0], min_loss - min_decrease):
        return GridBoundary("below", Cs[0])
    if Cs[-1] == math.inf:
        return None
    # Half a step shows only part of the decrease, so the threshold is halved.
    extrapolated_loss = paths.extrapolate_loss(Cs[-2], Cs[-1], 10 ** (get_exponent_step(paths) / 2))
    if is_near_best[-1] and extrapolated_loss < min_loss - min_decrease / 2:
        return GridBoundary("above", Cs[-1])
    # Columns on a small scale may enter at a larger C, even after the score has peaked.
    score_test = run_score_test(*paths.get_training_fit(Cs[-1]))
    is_grid_too_narrow = (
        score_test.is_significant
        and losses[-1] - score_test.loss_decrease < min_loss - min_decrease
    )
    return GridBoundary("above", Cs[-1]) if is_grid_too_narrow else None


def _compute_min_decrease(problem: Problem) -> float:
    """Return the minimum decrease of the mean log loss that justifies a warning."""
    targets = problem.targets
    n_observations = (
        float(targets.unsmoothed_class_totals.sum())
        if targets.are_counts
        else problem.design.n_rows
    )
    return max(
        MIN_RELATIVE_IMPROVEMENT * compute_null_loss(problem),
        MIN_LOG_LIKELIHOOD_INCREASE / n_observations,
    )


def _has_lower_loss_below(paths: FoldPaths, C: float, max_loss: float) -> bool:
    """Return whether the mean test loss is under `max_loss` on a grid of values below `C`.

    A smaller C has a higher training loss, so it can remove only the difference between the test
    loss and the training loss. If that is too small, as on tall data, nothing is fitted.
    """
    if not paths.problem.targets.smoothing:  # Smoothing adds a term to the training loss.
        test_loss = paths.compute_losses([C]).mean()
        if test_loss - abs(test_loss - paths.compute_training_loss(C)) > max_loss:
            return False
    exponent_step = get_exponent_step(paths)
    entry_estimate = EntryEstimate(*paths.get_training_fit())
    exponent_range = (
        entry_estimate.find_entry_exponent(exponent_step),
        min(math.log10(C), entry_estimate.compute_max_exponent()),
    )
    smaller_Cs = convert_exponents_to_Cs(np.arange(*exponent_range, exponent_step).tolist())
    return bool((paths.compute_losses(smaller_Cs).mean(axis=0) < max_loss).any())


def find_size_boundary(
    problem: Problem, sizes: IndexArray, scores: FloatArray, model: FloatArray, n_groups: int
) -> GridBoundary | None:
    """Return the endpoint of `sizes` beyond which a better model is likely, or None.

    `scores` are negative mean log losses, and `model` is the fit at the best size.
    """
    if len(sizes) < 2:
        return None
    best_index = find_best_index(scores)
    trend_length = math.ceil(TREND_FRACTION * (len(sizes) - 1))
    score_threshold = scores[best_index] - _compute_min_decrease(problem)
    if best_index == 0 and sizes[best_index] > 0 and scores[trend_length] < score_threshold:
        return GridBoundary("below", int(sizes[best_index]))
    if (
        best_index == len(sizes) - 1
        and sizes[best_index] < n_groups
        and scores[best_index - trend_length] < score_threshold
    ):
        with single_threaded_blas():
            prepared_problem = PreparedProblem(problem)
            if run_score_test(
                prepared_problem.problem, prepared_problem.to_solver(model)
            ).has_significant_column:
                return GridBoundary("above", int(sizes[best_index]))
    return None
