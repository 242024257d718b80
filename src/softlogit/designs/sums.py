"""Values whose `+` merges the results of disjoint sets of rows."""

from typing import Any


def add_optional(left: Any, right: Any) -> Any:
    """Return `left + right`, treating None as 0. Neither operand is modified."""
    if left is None or right is None:
        return right if left is None else left
    return left + right


class Sums(tuple[Any, ...]):
    """A tuple whose `+` adds element by element. An element that is None counts as 0."""

    __slots__ = ()

    def __add__(self, other: tuple[Any, ...]) -> Sums:
        return Sums(map(add_optional, self, other, strict=True))
