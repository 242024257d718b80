"""Merge the reductions of concurrent threads into one round, which reads each shard once."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

from softlogit.designs.sums import Sums
from softlogit.kernels.runtime.parallel import raise_if_interrupted

# A waiting thread checks for its cancellation at this interval.
POLL_INTERVAL_SECONDS = 0.05

# A function of a shard and a thread count, whose results support `+`.
type TermFunction = Callable[[Any, int], Any]

current_barrier: ContextVar[RoundBarrier | None] = ContextVar("round_barrier", default=None)


@dataclass
class _Request:
    compute_term: TermFunction
    is_done: bool = False
    total: Any = None
    error: BaseException | None = None


class RoundBarrier:
    """Delay the reductions of `n_threads` threads until each has requested one or has finished.

    All reductions must be over the same shards. Their totals do not depend on which of them share
    a round.
    """

    def __init__(self, n_threads: int) -> None:
        self.n_active_threads = n_threads
        self.pending_requests: list[_Request] = []
        self.condition = threading.Condition()

    @contextmanager
    def join_rounds(self) -> Iterator[None]:
        """Return a context in which the reductions of this thread wait at the barrier."""
        token = current_barrier.set(self)
        try:
            yield
        finally:
            current_barrier.reset(token)
            with self.condition:
                self.n_active_threads -= 1
                self.condition.notify_all()

    def sum_terms(
        self, run_round: Callable[[TermFunction], Any], compute_term: TermFunction
    ) -> Any:
        """Return `run_round(compute_term)`. The last thread to arrive runs the round for all."""
        request = _Request(compute_term)
        with self.condition:
            self.pending_requests.append(request)
        while not request.is_done:
            raise_if_interrupted()
            if requests := self._wait_for_requests(request):
                self._serve_requests(run_round, requests)
        if request.error is not None:
            raise request.error
        return request.total

    def _wait_for_requests(self, request: _Request) -> list[_Request]:
        """Remove and return the requests of a complete round, or wait briefly and return []."""
        with self.condition:
            requests = self.pending_requests
            if requests and len(requests) >= self.n_active_threads:
                self.pending_requests = []
                return requests
            if not request.is_done:
                self.condition.wait(POLL_INTERVAL_SECONDS)
            return []

    def _serve_requests(
        self, run_round: Callable[[TermFunction], Any], requests: list[_Request]
    ) -> None:
        try:
            totals = run_round(
                partial(_compute_terms, [request.compute_term for request in requests])
            )
            for request, total in zip(requests, totals, strict=True):
                request.total = total
        except BaseException as error:
            for request in requests:
                request.error = error
        with self.condition:
            for request in requests:
                request.is_done = True
            self.condition.notify_all()


def _compute_terms(term_functions: list[TermFunction], shard: Any, n_threads: int) -> Sums:
    return Sums(compute_term(shard, n_threads) for compute_term in term_functions)
