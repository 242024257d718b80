"""The state of the Dask worker that runs a task: its threads, its memory and its cancellations."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

lazy import distributed

from softlogit.kernels.runtime.parallel import cancellation_event

# Above this fraction of its memory limit, a worker does not keep the values derived from a shard.
# Dask cannot spill those, and by default it pauses a worker at 0.8.
MAX_CACHING_MEMORY_FRACTION = 0.7

_is_thread_released = ContextVar("is_thread_released", default=False)


def get_current_worker() -> Any:
    """Return the worker whose task this thread runs, or None."""
    try:
        return distributed.get_worker()
    except ValueError:
        return None


def is_low_on_memory(worker: Any) -> bool:
    """Return whether the process of `worker` is too close to its memory limit to cache values."""
    memory_limit = worker.memory_manager.memory_limit
    if not memory_limit:
        return False
    return bool(worker.monitor.get_process_memory() > MAX_CACHING_MEMORY_FRACTION * memory_limit)


@contextmanager
def release_worker_thread() -> Iterator[None]:
    """Return a context in which a fit that runs as a Dask task does not occupy a worker thread.

    The fit would otherwise deadlock if its own tasks needed that thread. Contexts may be nested.
    """
    if _is_thread_released.get() or get_current_worker() is None:
        yield
        return
    token = _is_thread_released.set(True)
    try:
        with distributed.worker_client():
            yield
    finally:
        _is_thread_released.reset(token)


@contextmanager
def stop_if_cancelled(worker: Any) -> Iterator[None]:
    """Return a context whose kernels raise CancelledError once the client releases this task.

    Dask itself lets a running task finish.
    """
    token = cancellation_event.set(_TaskCancellation(worker.state.tasks[worker.get_current_task()]))
    try:
        yield
    finally:
        cancellation_event.reset(token)


class _TaskCancellation(threading.Event):
    def __init__(self, task_state: Any) -> None:
        super().__init__()
        self.task_state = task_state

    def is_set(self) -> bool:
        return bool(self.task_state.state == "cancelled")
