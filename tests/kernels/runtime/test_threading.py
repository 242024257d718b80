"""Tests of fits in threads, worker processes and forks, and of the default thread count."""

import multiprocessing
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import reference
from joblib import Parallel, delayed
from numpy.testing import assert_array_equal
from subprocess_runner import run_program
from threadpoolctl import threadpool_info, threadpool_limits

import softlogit as sl

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
requires_threads = pytest.mark.skipif(
    sl.build_info()["n_threads"] < 2, reason="Only one thread is available."
)
requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="It uses Linux interfaces.")

MODELS = [
    sl.LogisticRegression(n_threads=2),
    sl.LogisticRegression(0.01, l1_ratio=1, n_threads=2),
    sl.LogisticRegression(np.inf, n_threads=2),
    sl.GroupSparseLogisticRegression(5, n_threads=2),
]


def fit_coefficients(model_index=0):
    model = type(MODELS[model_index])(**MODELS[model_index].get_params())
    return model.fit(*reference.make_dataset(4000 * (model_index + 1), 140, 4, model_index)).coef_


@pytest.fixture(scope="module")
def expected_coefficients():
    return [fit_coefficients(model_index) for model_index in range(len(MODELS))]


@pytest.mark.parametrize("backend", ["loky", "threading", "multiprocessing"])
def test_fits_in_joblib_workers_match_serial_fits(backend, expected_coefficients):
    original_pools = threadpool_info()
    actual = Parallel(2, backend, timeout=120)(
        delayed(fit_coefficients)(index) for index in range(len(MODELS))
    )
    assert_array_equal(actual, expected_coefficients)
    assert threadpool_info() == original_pools


def test_concurrent_fits_match_serial_fits_and_restore_thread_pools(expected_coefficients):
    original_pools = threadpool_info()
    with ThreadPoolExecutor(4) as executor:
        assert_array_equal(
            list(executor.map(fit_coefficients, [0, 1, 2, 3] * 2)), expected_coefficients * 2
        )
    assert threadpool_info() == original_pools


def get_blas_thread_counts():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


class PausedFit(threading.Thread):
    """A thread whose fit blocks in its first callback until `finish` is called."""

    def __init__(self):
        super().__init__()
        self.pause_event = threading.Event()
        self.resume_event = threading.Event()
        self.start()
        assert self.pause_event.wait(60)

    def run(self):
        def wait_for_resume(_):
            self.pause_event.set()
            return self.resume_event.wait(60)

        # A smaller problem would not set a BLAS thread limit.
        X, y = reference.make_dataset(2000)
        sl.gradient_descent(X, y, C=1, callback=wait_for_resume)

    def finish(self):
        self.resume_event.set()
        self.join()


@requires_threads
def test_blas_limit_is_restored_after_last_concurrent_fit():
    original_counts = get_blas_thread_counts()
    first_fit = PausedFit()
    second_fit = PausedFit()

    first_fit.finish()
    counts_during_second_fit = get_blas_thread_counts()
    second_fit.finish()

    assert (counts_during_second_fit, get_blas_thread_counts()) == ({1}, original_counts)


def fit_and_count_threads():
    # On busy cores, the parent process may have reduced its thread count. The child process
    # inherits that reduction for up to a second.
    time.sleep(1)
    return fit_coefficients(), get_blas_thread_counts(), len(os.listdir("/proc/self/task"))


@requires_linux
@requires_threads
def test_child_forked_during_fit_is_multithreaded_and_matches_parent(expected_coefficients):
    original_counts = get_blas_thread_counts()
    paused_fit = PausedFit()
    fit_coefficients()

    with multiprocessing.get_context("fork").Pool(1) as pool:
        coef, child_counts, n_threads = pool.apply_async(fit_and_count_threads).get(60)
    paused_fit.finish()

    assert_array_equal([coef, fit_coefficients()], [expected_coefficients[0]] * 2)
    assert child_counts == original_counts
    assert n_threads > 1


PRINT_THREAD_COUNT = "import softlogit; print(softlogit.build_info()['n_threads'])\n"
RESTRICT_TO_ONE_CPU = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])\n"


@requires_linux
@requires_threads
@pytest.mark.parametrize(
    ("program", "variables", "n_threads"),
    [
        (RESTRICT_TO_ONE_CPU + PRINT_THREAD_COUNT, {}, "1"),
        (PRINT_THREAD_COUNT + RESTRICT_TO_ONE_CPU + PRINT_THREAD_COUNT, {}, "1"),
        (PRINT_THREAD_COUNT, {"OMP_NUM_THREADS": "1"}, "1"),
        (RESTRICT_TO_ONE_CPU + PRINT_THREAD_COUNT, {"OMP_NUM_THREADS": "3"}, "3"),
        (
            "import os; print(len(os.sched_getaffinity(0)))\n" + PRINT_THREAD_COUNT,
            {"OMP_PROC_BIND": "true"},
            None,
        ),
    ],
    ids=["affinity", "later affinity", "variable", "variable over affinity", "bound"],
)
def test_default_thread_count_follows_affinity_and_environment(program, variables, n_threads):
    output = run_program(program, **variables)
    assert output[-1] == (n_threads or output[0])


@requires_threads
def test_threadpoolctl_sets_default_thread_count():
    with threadpool_limits(1, "openmp"):
        assert sl.build_info()["n_threads"] == 1


@requires_linux
@requires_threads
def test_n_threads_overrides_dynamic_teams_and_leaves_them_enabled():
    # A dynamic OpenMP team has at most OMP_NUM_THREADS threads, regardless of the load average.
    program = """
        import ctypes, os, numpy as np, softlogit as sl, threadpoolctl
        X = np.random.default_rng(0).standard_normal((4000, 140))
        model = sl.LogisticRegression(n_threads=1).fit(X, X[:, 0] > X[:, 1])
        initial_thread_count = len(os.listdir("/proc/self/task"))
        model.set_params(n_threads=2).fit(X, X[:, 0] > X[:, 1])
        print(len(os.listdir("/proc/self/task")) - initial_thread_count)
        pools = threadpoolctl.ThreadpoolController().select(user_api="openmp").info()
        print(*{ctypes.CDLL(pool["filepath"]).omp_get_dynamic() for pool in pools})
    """
    assert run_program(program, OMP_DYNAMIC="true", OMP_NUM_THREADS="1") == ["1", "1"]
