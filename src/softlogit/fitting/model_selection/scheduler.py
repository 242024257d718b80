"""The scheduler that runs the independent fits of a search concurrently, in Python threads."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextvars import copy_context
from functools import partial
from itertools import batched
from time import monotonic, sleep

from softlogit.designs.dask_worker import release_worker_thread
from softlogit.designs.shared_rounds import POLL_INTERVAL_SECONDS, RoundBarrier
from softlogit.kernels.runtime.blas_threads import single_threaded_blas
from softlogit.kernels.runtime.parallel import cancellation_event, raise_if_interrupted

# A time slice is this fraction of the time since the tasks started, so long tasks switch rarely.
TIME_SLICE_FRACTION = 1 / 16
MIN_TIME_SLICE_SECONDS = 0.002
# The maximum wait for a thread whose `start` was interrupted, and which may never run.
START_TIMEOUT_SECONDS = 0.5
# The maximum number of tasks that share a round. Each holds a thread and a solver on the client.
MAX_TASKS_PER_ROUND = 20


class Scheduler:
    """Run at most `n_slots` tasks at any instant, with at most `max_started_tasks` in progress.

    If `n_slots` does not divide the task count, the remainder starts with the first tasks and
    shares their slots in time slices. Five equal tasks on two slots then take 2.5 units, not 3.
    """

    def __init__(self, n_slots: int = 1, max_started_tasks: int = 1) -> None:
        self.n_slots = n_slots
        self.max_started_tasks = max(max_started_tasks, n_slots)

    def map_tasks[Item, Result](
        self, run_task: Callable[[Item], Result], items: Sequence[Item]
    ) -> list[Result]:
        """Return `run_task(item)` for each of `items`. No thread outlives the call.

        A result must not depend on the order of the tasks. A task that runs out of memory while
        others are in progress is run again alone, and so are all later tasks.
        """
        n_slots = min(self.n_slots, len(items))
        if n_slots <= 1:
            return [run_task(item) for item in items]
        n_workers = min(n_slots + len(items) % n_slots, self.max_started_tasks)
        results = _TaskGroup(run_task, items, n_slots).run_workers(n_workers)
        if len(results) < len(items):
            self.n_slots = 1
        return [
            results[index] if index in results else run_task(item)
            for index, item in enumerate(items)
        ]


class SharedRoundScheduler(Scheduler):
    """Run up to `n_slots` tasks on one Dask X in lockstep, so that they share each round."""

    def map_tasks[Item, Result](
        self, run_task: Callable[[Item], Result], items: Sequence[Item]
    ) -> list[Result]:
        def run_with_barrier(barrier: RoundBarrier, item: Item) -> Result:
            with barrier.join_rounds():
                return run_task(item)

        results = []
        with release_worker_thread():
            for batch in batched(items, min(self.n_slots, MAX_TASKS_PER_ROUND), strict=False):
                run_batch_task = partial(run_with_barrier, RoundBarrier(len(batch)))
                results += Scheduler(len(batch)).map_tasks(run_batch_task, batch)
        return results


def _join_thread(thread: threading.Thread) -> None:
    """Wait for `thread` to end, even if Ctrl-C prevented or interrupted `thread.start()`."""
    deadline = monotonic() + START_TIMEOUT_SECONDS
    # `enumerate` also lists a thread that is starting, which `join` rejects.
    while not thread.is_alive() and thread in threading.enumerate() and monotonic() < deadline:
        sleep(0.001)
    if thread.is_alive():
        thread.join()


class _FairSemaphore:
    """A semaphore that is acquired in order of request, unlike `threading.Semaphore`."""

    def __init__(self, n_permits: int) -> None:
        self.n_permits = n_permits
        self.lock = threading.Lock()
        self.waiters: deque[threading.Lock] = deque()

    def acquire(self) -> None:
        with self.lock:
            if self.n_permits:
                self.n_permits -= 1
                return
            waiter = threading.Lock()
            waiter.acquire()
            self.waiters.append(waiter)
        waiter.acquire()

    def release(self) -> None:
        with self.lock:
            if self.waiters:
                self.waiters.popleft().release()
            else:
                self.n_permits += 1


class _TaskGroup[Item, Result]:
    """The workers of one call of `Scheduler.map_tasks`, and their shared state."""

    def __init__(
        self, run_task: Callable[[Item], Result], items: Sequence[Item], n_slots: int
    ) -> None:
        self.run_task = run_task
        self.pending_items = deque(enumerate(items))
        self.n_slots = n_slots
        self.slots = _FairSemaphore(n_slots)
        self.start_time = monotonic()
        self.results: dict[int, Result] = {}
        self.errors: list[BaseException] = []
        self.is_cancelled = False

    def run_workers(self, n_workers: int) -> dict[int, Result]:
        """Run the tasks on `n_workers` threads, and return their results by item index.

        Tasks that raised MemoryError, or that did not start because of one, have no entry.
        """
        workers = [
            threading.Thread(
                target=self._run_worker,
                name="softlogit",
                args=(self.pending_items.popleft(), index < self.n_slots),
                context=copy_context(),  # It has the call's memory budget.
            )
            for index in range(n_workers)
        ]
        try:
            for worker in workers:
                worker.start()
            for worker in workers:
                while worker.is_alive():
                    worker.join(POLL_INTERVAL_SECONDS)
                    raise_if_interrupted()
        finally:
            self.is_cancelled = True
            for worker in workers:
                _join_thread(worker)
        if self.errors:
            raise self.errors[0]
        return self.results

    def _run_worker(self, first_task: tuple[int, Item], takes_pending_items: bool) -> None:
        self.slots.acquire()
        try:
            cancellation_event.set(_PreemptionPoint(self))
            task: tuple[int, Item] | None = first_task
            with single_threaded_blas():
                while task is not None and not self.is_cancelled:
                    index, item = task
                    self.results[index] = self.run_task(item)
                    task = self._pop_pending_item() if takes_pending_items else None
        except MemoryError:
            self.pending_items.clear()
        except BaseException as error:
            self.errors.append(error)
            self.is_cancelled = True
        finally:
            self.slots.release()

    def _pop_pending_item(self) -> tuple[int, Item] | None:
        try:
            return self.pending_items.popleft()
        except IndexError:
            return None


class _PreemptionPoint[Item, Result](threading.Event):
    """A worker's `cancellation_event`. Every kernel polls it, so it also ends time slices."""

    def __init__(self, group: _TaskGroup[Item, Result]) -> None:
        super().__init__()
        self.group = group
        self._start_time_slice()

    def _start_time_slice(self) -> None:
        current_time = monotonic()
        duration = TIME_SLICE_FRACTION * (current_time - self.group.start_time)
        self.end_time = current_time + max(duration, MIN_TIME_SLICE_SECONDS)

    def is_set(self) -> bool:
        group = self.group
        if group.slots.waiters and monotonic() > self.end_time:
            group.slots.release()
            group.slots.acquire()
            self._start_time_slice()
        return group.is_cancelled
