from collections.abc import Callable

class RebuildPolicy:
    def __init__(
        self,
        *,
        min_age: float = 0,
        max_age: float = ...,
        max_decrease: float = ...,
        max_objective_ratio: float = ...,
        break_even_age: float = 0,
        min_remaining_iterations: float = 0,
    ) -> None: ...
    def is_stale(
        self,
        age: float = 0,
        decrease: float = 0,
        value: float = 0,
        value_at_build: float = 0,
        estimate_remaining_iterations: Callable[[], float] | None = None,
    ) -> bool: ...
