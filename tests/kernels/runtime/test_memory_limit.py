"""The memory limit bounds the live arrays of a call, as tracemalloc measures them."""

import contextvars
import inspect
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import softlogit as sl
from softlogit.kernels.runtime.blas_threads import run_blas_task
from softlogit.kernels.runtime.resources import (
    enforce_memory_limit,
    get_available_memory,
    require_memory,
)

MIB = 2**20


@pytest.fixture
def set_limit(monkeypatch):
    def set_limit_mib(limit_mib):
        monkeypatch.setenv("SOFTLOGIT_MEMORY_LIMIT", str(limit_mib / 1024))

    return set_limit_mib


@contextmanager
def trace_max_memory():
    trace = SimpleNamespace()
    tracemalloc.start()
    try:
        yield trace
        trace.max_mib = tracemalloc.get_traced_memory()[1] / MIB
    finally:
        tracemalloc.stop()


def call_with_budget(function):
    return enforce_memory_limit(function)()


def allocate_by_resizing(n_bytes, dtype):
    array = np.empty(1, dtype)
    array.resize(n_bytes, refcheck=False)
    return array


@pytest.mark.parametrize("allocate", [np.empty, np.zeros, allocate_by_resizing])
def test_budget_counts_live_arrays_together(allocate, set_limit):
    set_limit(8)

    def allocate_sequentially():
        for _ in range(5):
            array = allocate(3 * MIB, np.uint8)
            assert get_available_memory() == 8 * MIB - array.nbytes
        del array
        return get_available_memory()

    assert call_with_budget(allocate_sequentially) == 8 * MIB
    with pytest.raises(sl.MemoryLimitError, match=r"0\.00879 GiB, and the limit is 0\.00781 GiB"):
        call_with_budget(lambda: [allocate(3 * MIB, np.uint8) for _ in range(3)])


def test_arrays_remain_valid_after_call():
    zeros, values = call_with_budget(lambda: (np.zeros(50_000), np.arange(100.0)))
    values.resize(100_000, refcheck=False)
    assert not zeros.any()
    assert_array_equal(values[:101], [*range(100), 0])


def test_estimate_includes_live_arrays(set_limit):
    set_limit(8)

    def require_memory_with_live_array():
        array = np.empty(5 * MIB, np.uint8)
        require_memory(array.nbytes, "A copy", "Do not copy")

    with pytest.raises(sl.MemoryLimitError, match=r"A copy would take 0\.00977 GiB"):
        call_with_budget(require_memory_with_live_array)


def test_nested_calls_and_background_tasks_use_outer_budget(set_limit):
    set_limit(8)

    def allocate_array():
        return np.empty(5 * MIB, np.uint8)

    with pytest.raises(sl.MemoryLimitError):
        call_with_budget(lambda: [allocate_array(), call_with_budget(allocate_array)])
    with pytest.raises(sl.MemoryLimitError):
        call_with_budget(lambda: [allocate_array(), run_blas_task(np.inf, 1, allocate_array)])


def test_budget_applies_only_to_its_own_call(set_limit):
    set_limit(8)

    def allocate_above_limit():
        return np.empty(9 * MIB, np.uint8).nbytes

    def raise_interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        call_with_budget(raise_interrupt)
    assert allocate_above_limit() == 9 * MIB
    assert call_with_budget(contextvars.copy_context).run(allocate_above_limit) == 9 * MIB
    with ThreadPoolExecutor(1) as pool:
        assert call_with_budget(lambda: pool.submit(allocate_above_limit).result()) == 9 * MIB


def test_other_memory_errors_are_not_converted():
    def raise_memory_error():
        raise MemoryError("from a callback")

    with pytest.raises(MemoryError, match="from a callback") as error_info:
        call_with_budget(raise_memory_error)
    assert not isinstance(error_info.value, sl.MemoryLimitError)


def test_every_public_function_and_fit_has_a_budget():
    """The exempt functions read no data, or only call a model's prediction and sum its output."""
    exempt_names = {"build_info", "neg_log_loss_scorer", "restore", "steps_for_rate"}
    public_objects = {name: getattr(sl, name) for name in sl.__all__}
    calls = {name: getattr(value, "fit", value) for name, value in public_objects.items()}
    wrapper_code = enforce_memory_limit(len).__code__
    names_without_budget = {
        name
        for name, call in calls.items()
        if inspect.isfunction(call) and call.__code__ is not wrapper_code
    }
    assert names_without_budget == exempt_names


@pytest.mark.parametrize(
    "estimator",
    [
        sl.LogisticRegression(l1_ratio=1),
        sl.LogisticRegression(l1_ratio=1, grouped=True),
        sl.LogisticRegressionCV(l1_ratios=[1]),
        sl.FirthLogisticRegression(),
    ],
    ids=["lasso", "group_lasso", "lasso_cv", "firth"],
)
def test_fit_with_oversized_row_outputs_raises_within_limit(estimator, set_limit):
    X, y = reference.make_dataset(20_000, 4, 50)
    set_limit(8)
    with trace_max_memory() as trace, pytest.raises(sl.MemoryLimitError):
        estimator.fit(X, y)
    assert trace.max_mib < 8 + 1  # tracemalloc also counts Python objects.


@pytest.mark.parametrize(
    ("estimator", "shape", "is_sparse"),
    [
        (sl.LogisticRegression(0.002, l1_ratio=1), (20_000, 150, 3), False),
        (sl.LogisticRegression(n_threads=16), (300, 2000, 20), False),
        (sl.LogisticRegression(l1_ratio=1, n_threads=16), (3000, 150, 8), False),
        (sl.LogisticRegression(l1_ratio=1, n_threads=16), (3000, 100, 8), True),
        (sl.LogisticRegression(np.inf), (20_000, 100, 3), False),
        (sl.LogisticRegressionCV(3, l1_ratios=[1]), (10_000, 10, 5), False),
        (sl.GroupSparseLogisticRegression(10), (40_000, 30, 3), False),
    ],
    ids=["columns", "threads", "lasso_threads", "sparse_threads", "existence", "folds", "subsets"],
)
def test_fit_under_limit_converges_to_same_objective(estimator, shape, is_sparse, set_limit):
    X, y = reference.make_dataset(*shape)
    X = sparse.csr_array(X * (abs(X) > 1.5)) if is_sparse else X
    expected = estimator.fit(X, y).result_.objective  # The first fit also imports modules.
    with trace_max_memory() as unlimited_trace:
        estimator.fit(X, y)
    limit_mib = 0.6 * unlimited_trace.max_mib
    set_limit(limit_mib)

    with trace_max_memory() as limited_trace:
        result = estimator.fit(X, y).result_

    assert limited_trace.max_mib < limit_mib
    assert result.status == "converged"
    assert_allclose(result.objective, expected, rtol=1e-6)
