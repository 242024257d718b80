"""The limit on the threads of BLAS, whose idle threads would spin on the cores that kernels need.

This module is compiled so that Ctrl-C cannot leave a limit in place: Python raises a signal
handler's exception only in bytecode or in a blocking call. An update that reaches either, as in
threadpoolctl's methods, is idempotent and is repeated before the exception propagates.
"""
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextvars import Context, copy_context
from functools import cache

import numpy as np
from threadpoolctl import ThreadpoolController

from softlogit.kernels.runtime.parallel import cancellation_event
from softlogit.kernels.runtime.resources import get_default_thread_count, register_fork_hooks

# The minimum flop count of a multithreaded BLAS task. Such a task takes longer than the spin-wait
# of the BLAS threads that it wakes.
MIN_THREADED_FLOPS = 1.5e10
# The maximum multiply-add count of X'X, and the maximum order of a factorization, for which
# OpenBLAS uses one thread.
MAX_SERIAL_MULTIPLY_ADDS = 50_000
MAX_SERIAL_MATRIX_ORDER = 32
# On Windows, Ctrl-C does not interrupt a wait without a timeout.
POLL_INTERVAL_SECONDS = 0.1


def _capture_silent_error_state():
    """Return the context variable that holds NumPy's error state, and its value for "ignore"."""
    context = Context()
    context.run(np.seterr, all="ignore")
    [(variable, value)] = context.items()
    return variable, value


cdef object error_state, silent_error_state
error_state, silent_error_state = _capture_silent_error_state()


def _find_shared_setter(library):
    """Return the function that sets the thread count of `library`, which has a process-wide pool.

    threadpoolctl ignores calls to OpenBLAS's setter while another thread holds one of its limits,
    so the C function is called directly.
    """
    if library.internal_api != "openblas":
        return library.set_num_threads
    getter_name = next(name for name in library.check_symbols if hasattr(library.dynlib, name))
    return getattr(library.dynlib, getter_name.replace("_get_", "_set_"))


@cache
def _find_libraries(is_shared):
    """Return a (getter, setter) pair for the thread count of each selected BLAS library.

    If `is_shared` is true, the loaded libraries with a process-wide thread pool are selected.
    Otherwise those with a per-thread limit are selected.
    """
    libraries = ThreadpoolController().select(user_api="blas").lib_controllers
    return [
        (library.get_num_threads,
         _find_shared_setter(library) if is_shared else library.set_num_threads)
        for library in libraries
        if (getattr(library, "threading_layer", None) == "pthreads") == is_shared
    ]


cdef class ThreadCountOverride:
    """An override of the thread count of some BLAS libraries, with their original counts."""
    cdef list libraries
    cdef list original_counts  # One count per library, or None if no override is active.
    cdef int override_count  # The overriding thread count, or 0 until all libraries have it.

    def __init__(self, libraries):
        self.libraries = libraries

    cdef int set_thread_count(self, int thread_count) except -1:
        """Set the thread count of every library to `thread_count`. This is idempotent."""
        if thread_count == self.override_count:
            return 0
        current_counts = [get_count() or 1 for get_count, _ in self.libraries]
        if self.original_counts is None:
            self.original_counts = current_counts
        self.override_count = 0
        for (_, set_count), current_count in zip(self.libraries, current_counts):
            if current_count != thread_count:
                set_count(thread_count)
        self.override_count = thread_count
        return 0

    cdef int restore(self) except -1:
        """Restore `original_counts`, except in libraries whose count other code has changed.

        That happens when a threadpoolctl limit in another thread ends during a fit, and the
        original count is then that expired limit. This is idempotent.
        """
        if self.original_counts is None:
            return 0
        for (get_count, set_count), original_count in zip(self.libraries, self.original_counts):
            if original_count != self.override_count and self.override_count in (0, get_count()):
                set_count(original_count)
        self.original_counts = None
        self.override_count = 0
        return 0


# `shared_lock` guards `active_limits` and `shared_override`. `active_limits` is ordered by the time
# at which each context was entered.
cdef object shared_lock = threading.RLock()
cdef list active_limits = []
cdef ThreadCountOverride shared_override = None


cdef int update_shared_pools() except -1:
    """Set the thread count of the process-wide BLAS pools according to `active_limits`.

    If all limits belong to one thread, the innermost limit applies. If they belong to several
    threads, the count is 1. If there are no limits, the original counts are restored.
    """
    global shared_override
    cdef ThreadLimit limit, innermost
    if not active_limits:
        return 0 if shared_override is None else shared_override.restore()
    if shared_override is None:
        shared_override = ThreadCountOverride(_find_libraries(True))
    innermost = active_limits[len(active_limits) - 1]
    for limit in active_limits:
        if limit.thread_id != innermost.thread_id:
            return shared_override.set_thread_count(1)
    return shared_override.set_thread_count(innermost.thread_count)


cdef class ThreadLimit:
    """A context manager that limits BLAS to `thread_count` threads.

    While another thread also holds a `ThreadLimit`, the process-wide pools have one thread.
    """
    cdef int thread_count
    cdef object thread_id
    cdef ThreadCountOverride local_override

    def __init__(self, int thread_count):
        self.thread_count = thread_count
        self.thread_id = threading.get_ident()
        self.local_override = ThreadCountOverride(_find_libraries(False))

    def __enter__(self):
        try:
            with shared_lock:
                active_limits.append(self)
                update_shared_pools()
            self.local_override.set_thread_count(self.thread_count)
        except BaseException:
            self.release()
            raise

    def __exit__(self, exception_type, exception, traceback):
        try:
            self.release()
        except BaseException:
            self.release()
            raise

    cdef int release(self) except -1:
        """Revert the effects of a complete or partial `__enter__`. This is idempotent."""
        self.local_override.restore()
        with shared_lock:
            if self in active_limits:
                active_limits.remove(self)
            return update_shared_pools()


def _drop_limits_of_other_threads():
    """Release the limits of the threads that do not exist in a forked child."""
    thread_id = threading.get_ident()
    active_limits[:] = [
        limit for limit in active_limits if (<ThreadLimit>limit).thread_id == thread_id
    ]
    update_shared_pools()
    shared_lock.release()


register_fork_hooks(
    before=shared_lock.acquire,
    after_in_parent=shared_lock.release,
    after_in_child=_drop_limits_of_other_threads,
)


def is_below_blas_threshold(n_rows, n_terms, n_outputs):
    """Return True if BLAS would use one thread for all products and factorizations of a problem."""
    return (
        n_rows * n_terms**2 <= MAX_SERIAL_MULTIPLY_ADDS
        and n_terms * n_outputs <= MAX_SERIAL_MATRIX_ORDER
    )


cdef class ignore_float_errors:
    """The equivalent of `np.errstate(all="ignore")`, which Ctrl-C cannot leave in effect."""
    cdef object token

    def __enter__(self):
        self.token = error_state.set(silent_error_state)

    def __exit__(self, exception_type, exception, traceback):
        error_state.reset(self.token)


cdef class single_threaded_blas(ignore_float_errors):
    """A context in which BLAS has one thread, and NumPy ignores floating-point errors.

    The errors can be ignored because the solvers check their results, and reject a trial step that
    overflows. If `is_below_blas_threshold` is true, no thread limit is set.
    """
    cdef ThreadLimit limit

    def __init__(self, bint is_below_blas_threshold=False):
        self.limit = None if is_below_blas_threshold else ThreadLimit(1)

    def __enter__(self):
        if self.limit is not None:
            self.limit.__enter__()
        ignore_float_errors.__enter__(self)

    def __exit__(self, exception_type, exception, traceback):
        ignore_float_errors.__exit__(self, exception_type, exception, traceback)
        if self.limit is not None:
            self.limit.__exit__(exception_type, exception, traceback)


def _run_in_background(task, int thread_count):
    """Return `task()` from a new thread, whose per-thread BLAS limit is `thread_count`.

    The thread inherits the caller's context variables, such as NumPy's memory handler. Ctrl-C
    interrupts the caller immediately. `task` is then cancelled at its next job, and is not awaited.
    """
    is_cancelled = threading.Event()

    def run_task():
        cancellation_event.set(is_cancelled)
        error_state.set(silent_error_state)
        ThreadCountOverride(_find_libraries(False)).set_thread_count(thread_count)
        return task()

    pool = ThreadPoolExecutor(1)
    try:
        future = pool.submit(copy_context().run, run_task)
        while not future.done():
            wait([future], POLL_INTERVAL_SECONDS)
        return future.result()
    except BaseException:
        is_cancelled.set()
        raise
    finally:
        pool.shutdown(wait=not is_cancelled.is_set())


def run_blas_task(flops, n_threads, task):
    """Return `task()`, which performs about `flops` floating-point operations in BLAS.

    A task of at least MIN_THREADED_FLOPS runs in a background thread, so it does not delay Ctrl-C.
    It uses up to `n_threads` BLAS threads, or one if other fits run concurrently.
    """
    if flops < MIN_THREADED_FLOPS or cancellation_event.get() is not None:
        return task()
    cdef ThreadLimit limit = ThreadLimit(min(n_threads, get_default_thread_count()))
    with limit:
        return _run_in_background(task, shared_override.override_count or 1)
