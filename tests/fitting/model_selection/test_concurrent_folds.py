"""The scheduler of searches, and searches whose folds and penalties run concurrently."""

import signal
import threading
import time
from concurrent.futures import CancelledError

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import softlogit as sl
from softlogit import limits
from softlogit.designs import dense
from softlogit.fitting.model_selection import fold_paths, scheduler, thread_plan
from softlogit.fitting.model_selection.scheduler import Scheduler
from softlogit.kernels.runtime.memory_budget import get_active_budget
from softlogit.kernels.runtime.parallel import raise_if_interrupted

TIMEOUT_SECONDS = 30


@pytest.fixture(autouse=True)
def allow_small_concurrent_fits(monkeypatch):
    """Run small problems concurrently, and assert that no worker outlives the test."""
    monkeypatch.setattr(thread_plan, "MIN_PASS_CYCLES", 0)
    monkeypatch.setattr(thread_plan, "EFFICIENT_PASS_CYCLES", np.inf)
    yield
    assert not [thread for thread in threading.enumerate() if thread.name == "softlogit"]


@pytest.fixture
def fold_fits(monkeypatch):
    """Return a list with the Python thread, thread count and memory budget of each fold's fit."""
    records = []
    fit_fold = fold_paths.FoldPaths._fit_fold

    def record_and_fit(paths, *arguments):
        records.append((threading.current_thread(), paths.problem.n_threads, get_active_budget()))
        fit_fold(paths, *arguments)

    monkeypatch.setattr(fold_paths.FoldPaths, "_fit_fold", record_and_fit)
    return records


def poll_until_cancelled():
    while True:
        raise_if_interrupted()


def test_remainder_shares_slots_without_exceeding_them(monkeypatch):
    monkeypatch.setattr(scheduler, "MIN_TIME_SLICE_SECONDS", 0)
    started_items, running_items, running_counts = set(), set(), []

    def run_task(item):
        started_items.add(item)
        for _ in range(5):
            running_items.add(item)
            time.sleep(0.002)
            running_counts.append(len(running_items))
            running_items.remove(item)
            raise_if_interrupted()
        while len(started_items) < 3:  # Only a preemption lets the third task start.
            raise_if_interrupted()
        return item**2

    assert Scheduler(2, 4).map_tasks(run_task, range(5)) == [0, 1, 4, 9, 16]
    assert max(running_counts) <= 2


def test_error_in_one_task_cancels_the_others():
    barrier = threading.Barrier(3, timeout=TIMEOUT_SECONDS)
    cancelled_items = []

    def run_task(item):
        barrier.wait()
        if item == 1:
            raise ZeroDivisionError
        try:
            poll_until_cancelled()
        except CancelledError:
            cancelled_items.append(item)
            raise

    with pytest.raises(ZeroDivisionError):
        Scheduler(3).map_tasks(run_task, range(9))

    assert sorted(cancelled_items) == [0, 2]


def test_ctrl_c_stops_nested_tasks():
    barrier = threading.Barrier(4, lambda: signal.raise_signal(signal.SIGINT), TIMEOUT_SECONDS)

    def run_task(_):
        barrier.wait()
        poll_until_cancelled()

    with pytest.raises(KeyboardInterrupt):
        Scheduler(2).map_tasks(lambda _: Scheduler(2).map_tasks(run_task, range(4)), range(2))


ESTIMATORS = {
    "ridge": lambda **options: sl.LogisticRegressionCV(4, **options),
    "penalties": lambda **options: sl.LogisticRegressionCV(4, 3, l1_ratios=[0, 1], **options),
    "grid": lambda **options: sl.LogisticRegressionCV([0.3, 3], 3, l1_ratios=[0.5, 1], **options),
    "subset": lambda **options: sl.GroupSparseLogisticRegressionCV(3, **options),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("name", ESTIMATORS)
def test_search_is_reproducible_and_agrees_across_thread_counts(name, is_sparse):
    X, y = reference.make_dataset(150, 8, 3, signal=3)
    if is_sparse:
        X = sparse.csr_array(np.where(abs(X) > 1.2, X, 0))
    expected = ESTIMATORS[name](n_threads=1, tol=1e-9).fit(X, y)

    for n_threads in (3, 7, 64):
        model, repeated_model = (ESTIMATORS[name](n_threads=n_threads, tol=1e-9) for _ in range(2))
        assert_array_equal(model.fit(X, y).scores_, repeated_model.fit(X, y).scores_)
        assert_array_equal(model.coef_, repeated_model.coef_)
        assert_allclose(model.scores_, expected.scores_, atol=1e-5)
        assert_allclose(model.coef_, expected.coef_, atol=1e-5)


@pytest.mark.parametrize(("n_threads", "n_fit_threads"), [(3, 1), (7, 1), (64, 12)])
def test_folds_divide_threads_and_share_memory_budget(fold_fits, n_threads, n_fit_threads):
    X, y = reference.make_dataset()
    is_test = np.arange(len(y)) % 5 == np.arange(5)[:, None]
    splits = [(np.flatnonzero(~mask), np.flatnonzero(mask)) for mask in is_test]

    model = sl.LogisticRegressionCV([2.0], splits, n_threads=n_threads, tol=1e-9).fit(X, y)

    threads, thread_counts, budgets = map(set, zip(*fold_fits, strict=True))
    assert len(threads) == 5
    assert thread_counts == {n_fit_threads}
    assert len(budgets) == 1
    assert None not in budgets
    for (train_rows, _), rows in zip(splits, model.coefs_paths_[:, 0, 0], strict=True):
        residuals = np.exp(X[train_rows] @ rows[:, :-1].T + rows[:, -1])
        residuals = residuals / residuals.sum(axis=1, keepdims=True) - np.eye(3)[y[train_rows]]
        assert_allclose(residuals.T @ X[train_rows] + rows[:, :-1] / 2, 0, atol=1e-3)


@pytest.mark.parametrize(("n_threads", "n_fit_threads"), [(2, 2), (10, 2)])
def test_folds_run_in_sequence_if_one_fit_fills_threads(
    fold_fits, monkeypatch, n_threads, n_fit_threads
):
    monkeypatch.setattr(thread_plan, "EFFICIENT_PASS_CYCLES", 1000)
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(500, 10)), rng.integers(3, size=500)

    sl.LogisticRegressionCV([1.0], cv=5, n_threads=n_threads).fit(X, y)

    assert {thread_count for _, thread_count, _ in fold_fits} == {n_fit_threads}
    assert (fold_fits[0][0] is threading.current_thread()) == (n_threads == n_fit_threads)


def test_scorer_runs_in_callers_thread():
    scorer_threads = set()

    def compute_accuracy(model, X, y):
        scorer_threads.add(threading.current_thread())
        return model.score(X, y)

    model = sl.LogisticRegressionCV(3, l1_ratios=[0, 1], scoring=compute_accuracy, n_threads=64)
    model.fit(*reference.make_dataset())

    assert scorer_threads == {threading.current_thread()}


def test_folds_run_in_sequence_if_estimated_memory_is_large(fold_fits, monkeypatch):
    monkeypatch.setenv("SOFTLOGIT_MEMORY_LIMIT", str(2**-10))

    sl.LogisticRegressionCV([1.0], n_threads=7).fit(*reference.make_dataset(2000))

    assert {record[:2] for record in fold_fits} == {(threading.current_thread(), 7)}


def test_folds_that_exceed_memory_limit_together_are_refitted_alone(monkeypatch):
    X, y = reference.make_dataset()
    expected = sl.LogisticRegressionCV(n_threads=1).fit(X, y)
    monkeypatch.setenv("SOFTLOGIT_MEMORY_LIMIT", str(2**-4))
    barrier = threading.Barrier(5, timeout=TIMEOUT_SECONDS)
    fit_fold = fold_paths.FoldPaths._fit_fold
    worker_errors = []

    def fit_with_large_array(paths, *arguments):
        try:
            _large_array = np.empty(40 * 2**20, np.uint8)
        except MemoryError as error:
            worker_errors.append(error)
            raise
        finally:
            if threading.current_thread().name == "softlogit":
                barrier.wait()
        fit_fold(paths, *arguments)

    monkeypatch.setattr(fold_paths.FoldPaths, "_fit_fold", fit_with_large_array)
    model = sl.LogisticRegressionCV(n_threads=5).fit(X, y)

    assert len(worker_errors) == 4
    assert_allclose(model.scores_, expected.scores_, atol=1e-5)


def test_concurrent_folds_share_one_quantized_copy_made_in_advance(monkeypatch):
    monkeypatch.setattr(limits, "MAX_FLOAT32_COPY_ENTRIES", 0)
    creating_threads = []

    def create_copy(*arguments, copy_class=dense.QuantizedCopy):
        creating_threads.append(threading.current_thread())
        return copy_class(*arguments)

    monkeypatch.setattr(dense, "QuantizedCopy", create_copy)
    X, y = reference.make_dataset(3000, 130, 3, signal=3)

    sl.LogisticRegressionCV([100.0], refit=False, n_threads=5).fit(X, y)

    assert creating_threads == [threading.current_thread()]


def test_ctrl_c_during_thread_start_leaves_no_worker(monkeypatch):
    def raise_interrupt(event):
        raise KeyboardInterrupt

    monkeypatch.setattr(
        "softlogit.fitting.model_selection.scheduler.START_TIMEOUT_SECONDS", TIMEOUT_SECONDS
    )
    thread_count = threading.active_count()

    # `Thread.start` waits for an event that the new thread sets.
    with monkeypatch.context() as patch:
        patch.setattr(threading.Event, "wait", raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            Scheduler(2).map_tasks(lambda _: poll_until_cancelled(), range(2))

    assert threading.active_count() <= thread_count
