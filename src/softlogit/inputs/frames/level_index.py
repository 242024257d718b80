"""Map the values of a categorical column to the fitted indicator columns."""

from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any

import numpy as np

from softlogit.inputs.frames.spellings import check_indexed_spellings, index_spellings
from softlogit.inputs.messages import format_values


class LevelIndex:
    """Hash tables over the levels of one column, built once for constant-time lookups.

    `column_by_level` gives the column of X of each level, or -1 for the base level.
    """

    def __init__(self, column_by_level: dict[Any, int], column_name: Any) -> None:
        self.column_by_level, self.column_name = column_by_level, column_name

    def match_in_float32(self, unseen_values: Sequence[Any]) -> dict[Any, int]:
        """Return the design column of each of `unseen_values` that matches a level in float32.

        This matches a fraction such as 0.1 if only one of the training and new frames uses float32.
        """
        level_by_rounded_value = self._level_by_float32
        return {
            value: self.column_by_level[level_by_rounded_value[rounded_value]]
            for value, rounded_value in _round_fractions(unseen_values).items()
            if rounded_value in level_by_rounded_value
            and (value == rounded_value or rounded_value in self.column_by_level)
        }

    def check_unseen_values(self, unseen_values: Sequence[Any], is_text: bool) -> None:
        """Raise a ValueError if a value differs from the levels in type, or only in spelling.

        Such a value, as "3" for 3 or "north " for "north", is not a new level.
        """
        if mismatched_values := [
            value for value in unseen_values if _get_value_kind(value) not in self._level_kinds
        ]:
            raise ValueError(
                "X has values of another type than the fitted levels, in column "
                f"{self.column_name!r}. The values must have the type of the levels "
                f"{format_values(self.column_by_level)}; got {format_values(mismatched_values)}."
            )
        if is_text:
            check_indexed_spellings(unseen_values, self._level_by_spelling, self.column_name)

    @cached_property
    def _level_by_float32(self) -> dict[float, float]:
        return {
            rounded_value: level
            for level, rounded_value in _round_fractions(self.column_by_level).items()
        }

    @cached_property
    def _level_by_spelling(self) -> dict[str, str]:
        return index_spellings(self.column_by_level)

    @cached_property
    def _level_kinds(self) -> set[Any]:
        return set(map(_get_value_kind, self.column_by_level))


def _round_fractions(values: Iterable[Any]) -> dict[float, float]:
    """Return the float32 rounding of each of `values` that is a float with a fractional part."""
    fractions = (
        value for value in values if isinstance(value, float) and abs(value) < 2**23 and value % 1
    )
    return {value: float(np.float32(value)) for value in fractions}


def _get_value_kind(value: Any) -> Any:
    """Return a key that is equal for values whose types can be compared, such as int and float."""
    if isinstance(value, datetime):
        return datetime, value.tzinfo is None
    base = next(
        (base_type for base_type in (str, bytes, timedelta) if isinstance(value, base_type)), None
    )
    return base or (float if np.isscalar(value) else type(value))
