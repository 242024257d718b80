"""Functions that measure time and memory, and print Markdown tables."""

import statistics
import time
import tracemalloc

from threadpoolctl import threadpool_limits

MAX_REPEATS = 200


def measure_seconds(call, budget_seconds=1.0):
    """Return the minimum time of `call`, repeated for `budget_seconds` and at least once."""
    timings = []
    while sum(timings) < budget_seconds and len(timings) < MAX_REPEATS:
        start = time.perf_counter()
        call()
        timings.append(time.perf_counter() - start)
    return min(timings)


def measure_seconds_after_idle(call, budget_seconds=1.0):
    """Call `measure_seconds` after the threads of earlier calls have stopped spin-waiting."""
    time.sleep(0.2)
    return measure_seconds(call, budget_seconds)


def measure_best_over_threads(call, thread_counts, budget_seconds=1.0):
    """Return the minimum time of `call` over the BLAS and OpenMP limits in `thread_counts`."""
    timings = []
    for n_threads in thread_counts:
        with threadpool_limits(n_threads):
            timings.append(measure_seconds_after_idle(call, budget_seconds))
    return min(timings)


def measure_max_allocated_bytes(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def format_duration(seconds):
    if seconds >= 1:
        return f"{seconds:.3g} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} µs"


def print_header(title, *columns):
    print(f"\n### {title}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_speedup_summary(speedups):
    mean_speedup = statistics.geometric_mean(speedups)
    print(f"\nGeometric mean {mean_speedup:.1f}x, minimum {min(speedups):.1f}x.")
