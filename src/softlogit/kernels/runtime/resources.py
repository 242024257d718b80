"""The default thread count and the memory limit.

All Python code that depends on the operating system is here. Such C code is in `simd/platform.h`.
"""

import math
import mmap
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps

from softlogit.kernels.runtime.memory_budget import MemoryBudget, get_active_budget
from softlogit.kernels.runtime.parallel import (
    get_environment_variable,
    get_openmp_thread_counts,
    release_openmp_threads,
)

BYTES_PER_GIB = 2**30
MEMORY_VARIABLE = "SOFTLOGIT_MEMORY_LIMIT"
ENCODED_MEMORY_VARIABLE = MEMORY_VARIABLE.encode()
# The default limit is this fraction of the physical memory, or of the smallest limit on the
# process's cgroup and its ancestors.
DEFAULT_MEMORY_FRACTION = 0.8
# The maximum size of an allocation that is not checked against the memory limit.
MEMORY_CHECK_THRESHOLD_BYTES = 2**20
# The fraction of the available memory that an optional copy may take.
MAX_COPY_FRACTION = 0.25


class MemoryLimitError(MemoryError, ValueError):
    """A call would hold more memory simultaneously than `SOFTLOGIT_MEMORY_LIMIT` allows.

    It is both a `MemoryError` and a `ValueError`.
    """


if sys.platform == "win32":
    import psutil

    def register_fork_hooks(**hooks: object) -> None:
        """Do nothing, because Windows has no fork."""

    def _get_cpu_quota() -> float:
        return math.inf

    @cache
    def _get_memory_size() -> float:
        return psutil.virtual_memory().total

    def _map_private_pages(n_bytes: int) -> mmap.mmap:
        return mmap.mmap(-1, n_bytes, access=mmap.ACCESS_COPY)

else:
    import proclimits

    register_fork_hooks = os.register_at_fork

    @cache
    def _get_cpu_quota() -> float:
        quota = proclimits.get_cpu_limit()
        return math.ceil(quota) if quota else math.inf

    @cache
    def _get_memory_size() -> float:
        budget = proclimits.get_memory_budget()
        return budget.limit if budget else proclimits.get_machine_memory_bytes() or math.inf

    def _map_private_pages(n_bytes: int) -> mmap.mmap:
        flags = mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0)
        pages = mmap.mmap(-1, n_bytes, flags)
        # A single write would commit a whole huge page. Only Linux has this advice, and a kernel
        # without huge pages rejects it.
        with suppress(AttributeError, OSError):
            pages.madvise(mmap.MADV_NOHUGEPAGE)
        return pages


# A forked child would deadlock on threads that it does not inherit, so the OpenMP threads are
# stopped before a fork. Both processes then start new ones.
register_fork_hooks(before=release_openmp_threads)


def get_default_thread_count() -> int:
    """Return OMP_NUM_THREADS if set, else OpenMP's count limited by affinity and cgroup quota."""
    n_threads, n_cpus = get_openmp_thread_counts()
    if get_environment_variable(b"OMP_NUM_THREADS"):
        return n_threads
    return int(min(n_threads, n_cpus, _get_cpu_quota()))


def get_memory_limit() -> float:
    """Return the memory limit in bytes, which is fixed for the duration of a call."""
    if (budget := get_active_budget()) is not None:
        return budget.max_bytes
    setting = get_environment_variable(ENCODED_MEMORY_VARIABLE)
    if not setting:
        return DEFAULT_MEMORY_FRACTION * _get_memory_size()
    try:
        if float(setting) > 0:
            return float(setting) * BYTES_PER_GIB
    except ValueError:
        pass
    raise ValueError(f"{MEMORY_VARIABLE} must be a positive number of GiB; got {setting!r}.")


def enforce_memory_limit[**Parameters, Result](
    function: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """Decorate a public function, so that its live arrays cannot exceed the memory limit.

    Nested calls share the outermost call's budget, and only that call converts NumPy's MemoryError:
    an `except ValueError` clause in an intermediate caller would catch a MemoryLimitError. A budget
    adds overhead to each call, so predictions and single passes do not have one.
    """

    @wraps(function)
    def call_with_budget(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if get_active_budget() is not None:
            return function(*args, **kwargs)
        budget = MemoryBudget(get_memory_limit())
        try:
            return budget.run(function, args, kwargs)
        except MemoryError as error:
            if isinstance(error, MemoryLimitError) or not budget.rejected_total_bytes:
                raise
            size = f"at least {_format_gib(budget.rejected_total_bytes)}"
            hint = "Pass fewer rows, features or classes"
            function_name = getattr(function, "__qualname__", type(function).__name__)
            raise _create_limit_error(f"The call to {function_name}", size, hint) from error

    return call_with_budget


def get_available_memory() -> float:
    """Return the memory limit minus the size of the current call's live arrays, in bytes."""
    budget = get_active_budget()
    return get_memory_limit() - (0 if budget is None else budget.live_bytes)


def is_copy_within_budget(n_bytes: float) -> bool:
    """Return whether there is enough memory for an optional copy of `n_bytes` that saves time."""
    return (
        n_bytes <= MEMORY_CHECK_THRESHOLD_BYTES
        or n_bytes <= MAX_COPY_FRACTION * get_available_memory()
    )


def require_memory(n_bytes: float, operation: str, hint: str) -> None:
    """Raise MemoryLimitError if `operation` needs `n_bytes` and fewer bytes are available.

    The budget checks each array, so an estimate is needed only where long computation would
    precede the failing allocation, or where NumPy does not allocate the memory. `hint` is the
    advice at the end of the error message.
    """
    if n_bytes > MEMORY_CHECK_THRESHOLD_BYTES:
        available_bytes = get_available_memory()
        if n_bytes > available_bytes:
            total_bytes = n_bytes + get_memory_limit() - available_bytes
            raise _create_limit_error(operation, _format_gib(total_bytes), hint)


def map_zero_pages(n_bytes: int, used_bytes: float, operation: str) -> mmap.mmap:
    """Return a writable buffer of `n_bytes` zeros, in which a page takes memory once it is written.

    Raise MemoryLimitError unless `used_bytes`, the size of the pages that `operation` will write,
    are available.
    """
    require_memory(used_bytes, operation, "Pass fewer features or classes")
    try:
        return _map_private_pages(n_bytes)
    except OSError as error:
        raise MemoryLimitError(
            f"{operation} would take {_format_gib(n_bytes)} of address space, which the operating "
            f"system refused: {error}. Drop the empty columns of X."
        ) from None


def _create_limit_error(operation: str, size: str, hint: str) -> MemoryLimitError:
    return MemoryLimitError(
        f"{operation} would take {size}, and the limit is {_format_gib(get_memory_limit())}. "
        f"{hint}, or increase the environment variable {MEMORY_VARIABLE} (in GiB)."
    )


def _format_gib(n_bytes: float) -> str:
    size_gib = n_bytes / BYTES_PER_GIB
    return f"{size_gib:,.0f} GiB" if size_gib >= 100 else f"{size_gib:.3g} GiB"
