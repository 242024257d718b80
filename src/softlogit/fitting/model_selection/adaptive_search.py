"""The adaptive search for C: all folds weaken the penalty until the score stops improving.

A C is represented by its exponent, log10(C). Exponents are multiples of half a step, which are
exact in binary, so the searches of different penalties evaluate identical Cs.
"""

import math
from itertools import chain, pairwise

import numpy as np

from softlogit.array_types import FloatArray
from softlogit.fitting.model_selection.entry_estimate import MAX_C_EXPONENT, EntryEstimate
from softlogit.fitting.model_selection.fold_paths import FoldPaths
from softlogit.fitting.model_selection.folds import MIN_RELATIVE_IMPROVEMENT, compute_null_loss
from softlogit.fitting.model_selection.score_test import run_score_test

# The step sizes in log10(C). The best C scales quadratically with the units of X for a ridge, and
# linearly for a lasso.
RIDGE_EXPONENT_STEP = 1.0
LASSO_EXPONENT_STEP = 0.5
# The step is halved once the loss decreases at less than this fraction of its maximum rate.
STEP_HALVING_RATE_FRACTION = 0.5
# Both tolerances are fractions of the null loss. A loss change below PLATEAU_TOLERANCE may indicate
# a plateau, and a decrease below IMPROVEMENT_TOLERANCE counts as no improvement.
PLATEAU_TOLERANCE = 1e-3
IMPROVEMENT_TOLERANCE = 1e-5
# The number of additional Cs that the progress bar expects until the best C is bracketed.
N_EXPECTED_EXTRA_EXPONENTS = 2


def convert_exponents_to_Cs(exponents: list[float]) -> list[float]:
    return [10.0**exponent for exponent in exponents]


class AdaptiveSearch:
    """The search for the best C of one penalty.

    `exponents` holds the fitted values of log10(C) in ascending order.
    """

    def __init__(self, paths: FoldPaths, n_fits: int) -> None:
        """Bracket the best C of `paths` and refine around it, expecting about `n_fits` fits."""
        paths.cache_solvers(n_fits)
        self.paths = paths
        self.null_loss = compute_null_loss(paths.problem)
        self.exponent_step = get_exponent_step(paths)
        entry_estimate = EntryEstimate(*paths.get_training_fit())
        first_exponent = entry_estimate.find_entry_exponent(self.exponent_step)
        self.exponents = [first_exponent, first_exponent + self.exponent_step]
        self.is_bracketed = self._is_past_optimum()
        while not self.is_bracketed and self.exponents[-1] < entry_estimate.compute_max_exponent():
            self.exponents.append(self._choose_next_exponent())
            paths.expect_Cs(len(self.exponents) + N_EXPECTED_EXTRA_EXPONENTS)
            self.is_bracketed = self._is_past_optimum()
        while self._needs_stronger_penalty():
            self.exponents.insert(0, self.exponents[0] - self.exponent_step)
        self._refine_near_best()

    def _compute_mean_losses(self) -> FloatArray:
        means: FloatArray = self.paths.compute_losses(convert_exponents_to_Cs(self.exponents)).mean(
            axis=0
        )
        return means

    def _compute_mean_scores(self) -> FloatArray:
        means: FloatArray = self.paths.compute_scores(convert_exponents_to_Cs(self.exponents)).mean(
            axis=0
        )
        return means

    def _find_best_index(self) -> int:
        return self.paths.evaluate(convert_exponents_to_Cs(self.exponents)).find_best_C_index()

    def _is_past_optimum(self) -> bool:
        """Return whether the last step did not improve the score, and no later step is likely to.

        A score such as accuracy can be constant over many orders of magnitude of C, so the log loss
        is checked with every scorer.
        """
        scores = self._compute_mean_scores()
        losses = self._compute_mean_losses()
        if losses[-1] < losses[-2] - IMPROVEMENT_TOLERANCE * self.null_loss:
            return False
        # One test outlier can temporarily increase its fold's loss, so the median is used too.
        fold_losses = self.paths.compute_losses(convert_exponents_to_Cs(self.exponents))
        fold_increases = fold_losses[:, -1] - fold_losses[:, losses.argmin()]
        loss_increase = float(np.clip(np.median(fold_increases), 0, fold_increases.mean()))
        if self.paths.scorer is not None:
            best_score = scores[:-1].max()
            if scores[-1] > best_score + IMPROVEMENT_TOLERANCE * abs(best_score):
                return False
            # A scorer that ignores overconfidence may still improve after a large loss increase.
            loss_increase = min(loss_increase, MIN_RELATIVE_IMPROVEMENT * self.null_loss)
        # Test each fold: an outlier or a large weight can mask a column in most of them.
        score_tests = self.paths.map_training_fits(run_score_test, 10.0 ** self.exponents[-1])
        min_decrease = loss_increase + IMPROVEMENT_TOLERANCE * self.null_loss
        return not any(
            score_test.has_significant_column or score_test.loss_decrease > min_decrease
            for score_test in score_tests
        )

    def _choose_next_exponent(self) -> float:
        """Return the next exponent to fit.

        The step is halved near the minimum, because weak penalties are expensive to fit. On a
        plateau, the search skips to the exponent at which more columns enter.
        """
        last_exponent = self.exponents[-1]
        decrease_rates = -np.diff(self._compute_mean_losses()) / np.diff(self.exponents)
        is_flattening = len(decrease_rates) > 1 and decrease_rates[-1] < min(
            decrease_rates[-2], STEP_HALVING_RATE_FRACTION * decrease_rates.max()
        )
        is_loss_changing = (
            abs(decrease_rates[-1]) * self.exponent_step > IMPROVEMENT_TOLERANCE * self.null_loss
        )
        next_exponent = last_exponent + (
            self.exponent_step / 2 if is_flattening and is_loss_changing else self.exponent_step
        )
        if abs(decrease_rates[-1]) * self.exponent_step > PLATEAU_TOLERANCE * self.null_loss:
            return next_exponent
        entry_estimate = EntryEstimate(*self.paths.get_training_fit(10.0**last_exponent))
        return max(next_exponent, entry_estimate.find_entry_exponent(self.exponent_step))

    def _needs_stronger_penalty(self) -> bool:
        """Return whether the smallest C is the best, and its model is not yet the null model."""
        losses = self._compute_mean_losses()
        is_loss_changing = abs(losses[1] - losses[0]) > IMPROVEMENT_TOLERANCE * self.null_loss
        return (
            is_loss_changing
            and self._find_best_index() == 0
            and self.exponents[0] > -MAX_C_EXPONENT
        )

    def _refine_near_best(self) -> None:
        """Fit the midpoint of each full step adjacent to the best exponent."""
        best_index = self._find_best_index()
        intervals = pairwise(self.exponents[max(best_index - 1, 0) : best_index + 2])
        midpoints = [
            (lower_exponent + upper_exponent) / 2
            for lower_exponent, upper_exponent in intervals
            if upper_exponent - lower_exponent == self.exponent_step
        ]
        self.paths.fit(convert_exponents_to_Cs(midpoints))
        self.exponents = sorted(self.exponents + midpoints)


def get_exponent_step(paths: FoldPaths) -> float:
    return LASSO_EXPONENT_STEP if paths.problem.penalty.has_lasso else RIDGE_EXPONENT_STEP


def make_exponent_grid(
    fitted_exponents: list[float], best_index: int, selected_index: int, count: int, eps: float
) -> list[float]:
    """Return `count` exponents in ascending order, based on `fitted_exponents`.

    If at least `count` exponents were fitted, those nearest to `best_index` and `selected_index`
    are returned. Otherwise new exponents are spaced evenly between the fitted ones, from just above
    the best C down to `eps` times that C.
    """
    if count <= len(fitted_exponents):
        indices_by_distance = sorted(
            range(len(fitted_exponents)),
            key=lambda index: min(abs(index - selected_index), abs(index - best_index) + 0.5),
        )
        return [fitted_exponents[index] for index in sorted(indices_by_distance[:count])]
    upper_index = min(best_index + 2, len(fitted_exponents) - 1)
    lower_index = min(
        int(np.searchsorted(fitted_exponents, fitted_exponents[upper_index] + math.log10(eps))),
        max(best_index - 1, 0),
    )
    intervals = list(pairwise(fitted_exponents[lower_index : upper_index + 1]))
    # Each new exponent goes to the interval with the widest subintervals. Ties go to the interval
    # nearest to the best exponent.
    intervals.sort(key=lambda interval: abs(sum(interval) / 2 - fitted_exponents[best_index]))
    widths = np.diff(intervals)[:, 0]
    subinterval_counts = np.ones(len(intervals), int)
    for _ in range(count - len(fitted_exponents)):
        subinterval_counts[np.argmax(widths / subinterval_counts)] += 1
    new_exponents = (
        np.linspace(*interval, n + 1)[1:-1].tolist()
        for interval, n in zip(intervals, subinterval_counts, strict=True)
    )
    return sorted(chain(fitted_exponents, *new_exponents))
