"""Format user values for error messages, with a bounded length."""

import reprlib
from collections.abc import Collection
from itertools import islice
from typing import Any

import numpy as np

MAX_LISTED_VALUES = 8
MAX_VALUE_LENGTH = 80

_FORMATTER = reprlib.Repr(maxstring=MAX_VALUE_LENGTH, maxother=MAX_VALUE_LENGTH)


def format_value(value: Any) -> str:
    """Return the `repr` of `value`, shortened in the middle if it is long."""
    return _FORMATTER.repr(value.item() if isinstance(value, np.str_ | np.number) else value)


def format_values(values: Collection[Any]) -> str:
    """Return the first `MAX_LISTED_VALUES` of `values`, and the count of the others."""
    omitted_count = len(values) - MAX_LISTED_VALUES
    listed_values = ", ".join(map(format_value, islice(values, MAX_LISTED_VALUES)))
    return f"{listed_values} and {omitted_count:,} more" if omitted_count > 0 else listed_values
