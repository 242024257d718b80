"""Tests of the BLAS thread limit and NumPy's error state under interrupts and concurrent limits."""

import contextlib
import gc
import itertools
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import ThreadpoolController

from softlogit.kernels.runtime.blas_threads import run_blas_task, single_threaded_blas
from softlogit.kernels.runtime.resources import get_default_thread_count

BLAS = ThreadpoolController().select(user_api="blas")
pytestmark = pytest.mark.skipif(not BLAS.lib_controllers, reason="No BLAS has a thread limit.")


def get_thread_counts():
    return {library.get_num_threads() for library in BLAS.lib_controllers}


def get_global_state():
    return get_thread_counts(), np.geterr()


def get_limited_thread_counts():
    with single_threaded_blas():
        return get_thread_counts()


@pytest.fixture(autouse=True)
def three_thread_limit():
    with BLAS.limit(limits=3):
        yield


def interrupt_python_call(call_index):
    """Raise KeyboardInterrupt at the start of the Python call number `call_index`, like Ctrl-C."""
    call_indices = itertools.count()

    def raise_at_index(frame, event, argument):
        if next(call_indices) == call_index:
            raise KeyboardInterrupt

    sys.settrace(raise_at_index)


def test_interrupt_in_any_python_call_restores_state():
    get_limited_thread_counts()  # The first use searches for the libraries.
    expected, original_tracer = get_global_state(), sys.gettrace()

    for call_index in itertools.count():
        try:
            interrupt_python_call(call_index)
            with single_threaded_blas():
                pass
            break
        except KeyboardInterrupt:
            assert get_global_state() == expected
        finally:
            sys.settrace(original_tracer)

    assert call_index > 0
    assert get_limited_thread_counts() == {1}
    assert get_global_state() == expected


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no interval timer.")
@pytest.mark.parametrize("is_below_threshold", [False, True])
def test_signals_at_random_times_restore_state(is_below_threshold):
    get_limited_thread_counts()
    expected = get_global_state()
    original_handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    gc.disable()  # A KeyboardInterrupt in a finalizer is discarded, and the loop would never end.

    try:
        for delay_seconds in np.random.default_rng(0).uniform(1e-5, 2e-4, 2000):
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, delay_seconds)
                while True:
                    with single_threaded_blas(is_below_threshold):
                        pass
            assert get_global_state() == expected
    finally:
        gc.enable()
        signal.signal(signal.SIGALRM, original_handler)


def test_worker_sets_limit_while_main_thread_holds_threadpoolctl_limit():
    with ThreadPoolExecutor(1) as worker:
        counts_during_fit = worker.submit(get_limited_thread_counts).result()

    assert counts_during_fit == {1}
    assert get_thread_counts() == {3}


def test_threadpoolctl_limit_that_ends_during_fit_is_not_reinstated():
    with ThreadPoolExecutor(1) as worker:
        context = worker.submit(single_threaded_blas).result()
        with BLAS.limit(limits=2):
            worker.submit(context.__enter__).result()
        worker.submit(context.__exit__, None, None, None).result()

    assert get_thread_counts() == {3}


def test_long_task_in_worker_is_multithreaded_and_restores_limit():
    def get_counts_during_and_after():
        with single_threaded_blas():
            return run_blas_task(np.inf, 2, get_thread_counts), get_thread_counts()

    with ThreadPoolExecutor(1) as worker:
        actual = worker.submit(get_counts_during_and_after).result()
        expected = {min(2, worker.submit(get_default_thread_count).result())}, {1}

    assert actual == expected
    assert get_thread_counts() == {3}


def test_long_task_uses_one_thread_while_another_fit_runs():
    with single_threaded_blas(), ThreadPoolExecutor(1) as worker:
        actual = worker.submit(run_blas_task, np.inf, 2, get_thread_counts).result()

    assert actual == {1}


def test_float_errors_are_ignored_only_inside_context():
    with np.errstate(all="raise"):
        with single_threaded_blas(is_below_blas_threshold=True):
            assert np.float64(1) / 0 == np.inf
        with pytest.raises(FloatingPointError):
            np.float64(1) / 0
