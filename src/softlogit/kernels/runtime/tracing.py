"""A record of the phases of fits and of their work, for tests and benchmarks."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

type PhaseKind = Literal["solver", "preconditioner", "number format", "shortcut"]


@dataclass(eq=False)
class Trace:
    """A record of the (kind, name) of each phase in start order, and of work counts by name."""

    phases: list[tuple[PhaseKind, str]] = field(default_factory=list)
    work_counts: Counter[str] = field(default_factory=Counter)

    def list_names(self, kind: PhaseKind) -> list[str]:
        """Return the names of the phases of `kind` in order, without consecutive repeats."""
        names = [name for phase_kind, name in self.phases if phase_kind == kind]
        return [name for index, name in enumerate(names) if index == 0 or name != names[index - 1]]


# This is process-wide, so that a trace includes the folds that run in other threads.
_active_traces: list[Trace] = []


@contextmanager
def capture_trace() -> Iterator[Trace]:
    """Yield a trace of all fits that run in this process until the context ends."""
    trace = Trace()
    _active_traces.append(trace)
    try:
        yield trace
    finally:
        _active_traces.remove(trace)


def record_phase(kind: PhaseKind, name: str) -> None:
    """Append a phase to each active trace."""
    for trace in _active_traces:
        trace.phases.append((kind, name))


def record_work(name: str, count: int) -> None:
    """Add `count` to the counter `name` of each active trace."""
    for trace in _active_traces:
        trace.work_counts[name] += count
