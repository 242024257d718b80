"""The interfaces that solvers require, and the options of the line search."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Protocol

from softlogit.array_types import FloatArray, IndexArray, Mask, SolveFunction

type TerminationReason = Literal["done", "stalled", "max_iter"]


class EvaluatedPoint(Protocol):
    """The coefficients W, with the value and the gradient of the objective there."""

    @property
    def W(self) -> FloatArray: ...
    @property
    def value(self) -> float: ...
    @property
    def gradient(self) -> FloatArray: ...


class Objective[P: EvaluatedPoint](Protocol):
    """A differentiable function that is never negative."""

    @property
    def n_threads(self) -> int: ...

    def evaluate(self, W: FloatArray) -> P: ...


class PreconditionerUpdater(Protocol):
    """An object that rebuilds the L-BFGS preconditioner M. Its `solve` applies inv(M)."""

    solve: SolveFunction

    def update_preconditioner(self, point: Any, step: Any) -> bool:
        """Rebuild `solve` at `point` if it is stale, and return True to clear the L-BFGS history.

        `step` led to `point`. It is None at the start, and after a failed line search.
        """


# A ray maps a step length to the new W, the direction of the move, the initial slope along that
# direction, and the length of the next breakpoint, which is infinite for a straight ray.
type Ray = Callable[[float], tuple[FloatArray, FloatArray, float, float]]


class LineSearchOptions(NamedTuple):
    """The parameters of `run_line_search`. The defaults give the Wolfe conditions."""

    initial_length: float = 1.0
    sufficient_decrease: float = 1e-4
    """F must decrease by this fraction of the decrease that the initial slope predicts."""
    allows_extension: bool = True
    """Whether a step that fails the curvature condition is lengthened."""
    min_shrink_factor: float = 0.01
    safe_length: float = 0.0
    """A step of at most this length is accepted without a test."""


class ColumnPoint(Protocol):
    """An `EvaluatedPoint` of independent models, one in each column of W.

    It is a tuple of arrays whose last axis is the models, and `value` is one of them.
    """

    @property
    def W(self) -> FloatArray: ...
    @property
    def value(self) -> FloatArray: ...
    @property
    def gradient(self) -> FloatArray: ...


class ColumnObjective(Protocol):
    """A separate `Objective` for each column of W. Only the columns in `is_active` take steps."""

    is_active: Mask

    @property
    def n_threads(self) -> int: ...

    def evaluate(self, W: FloatArray, columns: IndexArray | None = None) -> ColumnPoint:
        """Return the point at W, which has the models `columns`, or by default all of them."""


class ColumnStep(NamedTuple):
    """A `Step` with a separate length and separate slopes for each column."""

    point: Any
    direction: FloatArray
    length: FloatArray
    slope_before: FloatArray
    slope_after: FloatArray
