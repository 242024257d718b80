"""Resolve whether row weights are frequencies, sampling weights or numbers of trials."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from softlogit.array_types import FloatArray
from softlogit.inputs import options

type WeightType = Literal["frequency", "sampling", "trials"]

WEIGHT_TYPE_OPTIONS = ("auto", "frequency", "sampling", "trials")
# A proportion stored as float32, times its number of trials, is this close to an integer.
RELATIVE_COUNT_TOLERANCE = 1e-6
# Without this cap, every product with a weight above 500,000 would pass as an integer.
MAX_COUNT_TOLERANCE = 1e-2

FREQUENCY_HINT = 'weight_type="frequency" if a row of weight w is w identical observations'
SAMPLING_HINT = 'weight_type="sampling" if it is one observation that represents w, as in a survey'
TRIALS_HINT = 'weight_type="trials" if y holds rounded proportions out of w trials'


@dataclass(frozen=True)
class WeightSummary:
    """The properties of weights that determine their type. `+` merges those of disjoint rows."""

    max_weight: float
    are_integers: bool
    has_proportions: bool
    """Whether y holds soft labels that are not counts."""
    has_integer_counts: bool
    """Whether each weight is an integer, and so is its product with each proportion of its row."""

    def __add__(self, other: WeightSummary) -> WeightSummary:
        return WeightSummary(
            max(self.max_weight, other.max_weight),
            self.are_integers and other.are_integers,
            self.has_proportions or other.has_proportions,
            self.has_integer_counts and other.has_integer_counts,
        )


def summarize_weights(weights: FloatArray, proportions: FloatArray | None) -> WeightSummary:
    """Return the summary of `weights`. The arguments are those of `resolve_weight_type`."""
    are_integers = bool((abs(weights - weights.round()) <= 1e-12 * weights).all())
    has_integer_counts = are_integers and (
        proportions is None or _has_integer_counts(weights, proportions)
    )
    max_weight = float(weights.max(initial=0))
    return WeightSummary(max_weight, are_integers, proportions is not None, has_integer_counts)


def resolve_weight_type(
    weight_type: Any, weights: FloatArray, proportions: FloatArray | None, is_survey: bool = False
) -> WeightType:
    """Return the meaning of `weights`, or raise ValueError if it is ambiguous.

    `weight_type` is the user's argument. `proportions` has shape (len(weights), n_classes) if y
    holds soft labels that are not counts, and is None otherwise. `is_survey` is True if another
    argument, such as `strata`, declares a survey design.
    """
    return classify_weights(weight_type, summarize_weights(weights, proportions), is_survey)


def classify_weights(
    weight_type: Any, summary: WeightSummary, is_survey: bool = False
) -> WeightType:
    """Return the result of `resolve_weight_type` for the weights that `summary` describes."""
    requested_type = options.read_choice("weight_type", weight_type, WEIGHT_TYPE_OPTIONS)
    if is_survey and requested_type not in ("auto", "sampling"):
        raise ValueError(
            'weight_type must be "auto" or "sampling" with strata or cov_type="design"; got '
            f"{requested_type!r}."
        )
    if is_survey or requested_type == "sampling":
        return "sampling"
    if requested_type == "trials":
        return "trials"

    are_binary = summary.are_integers and summary.max_weight < 1.5
    if summary.has_proportions and summary.has_integer_counts and not are_binary:
        return "trials"
    if requested_type == "frequency" or are_binary:
        return "frequency"
    if not summary.are_integers:
        return "sampling"
    hints = [FREQUENCY_HINT, SAMPLING_HINT]
    if summary.has_proportions:
        hints.insert(0, TRIALS_HINT)
    raise ValueError(
        "weight_type is required, because integer-valued weights (maximum "
        f"{summary.max_weight:,.0f}) are ambiguous; got {weight_type!r}. Pass "
        f"{'; or '.join(hints)}."
    )


def _has_integer_counts(weights: FloatArray, proportions: FloatArray) -> bool:
    """Return True if every entry of `proportions`, times its row's weight, is an integer."""
    counts = proportions * weights[:, None]
    tolerances = np.minimum(RELATIVE_COUNT_TOLERANCE * weights, MAX_COUNT_TOLERANCE)
    return bool((abs(counts - counts.round()) <= tolerances[:, None]).all())
