"""Tests that SIGINT (Ctrl-C) or a callback stops a fit."""

import numpy as np
import pytest
import reference
from subprocess_runner import run_program

import softlogit as sl


@pytest.mark.parametrize(
    "statement",
    [
        # Without an interrupt, each statement would exceed the subprocess timeout. The first two
        # would exceed it within a single kernel call.
        "sl.CrossEntropy(make_ones(10**7, 3000), make_labels(10**7, 2))"
        ".hessian(np.zeros((2, 3000)))",
        "sl.CrossEntropy(make_ones(10**7, 2000), make_labels(10**7, 9000))"
        ".value(np.ones((9000, 2000)))",
        "sl.LogisticRegressionCV(20_000, n_threads=2)"
        ".fit(make_noise(3000, 100), make_labels(3000, 20))",
        "sl.FirthLogisticRegression().fit(make_noise(30_000, 50), make_labels(30_000, 60))",
    ],
    ids=["Hessian", "pass", "folds", "Firth"],
)
def test_sigint_stops_long_computation_and_restores_thread_pools(statement):
    program = f"""
        import signal, threading
        import numpy as np, softlogit as sl
        from threadpoolctl import threadpool_info

        make_ones = lambda *shape: np.broadcast_to(np.ones(shape[1], np.uint8), shape)
        make_noise = lambda *shape: np.random.default_rng(0).standard_normal(shape)
        make_labels = lambda n_rows, n_classes: np.arange(n_rows) % n_classes
        signal.signal(signal.SIGINT, signal.default_int_handler)
        original_pools = threadpool_info()
        threading.Timer(2, signal.raise_signal, [signal.SIGINT]).start()
        try:
            {statement}
        except KeyboardInterrupt:
            for thread in set(threading.enumerate()) - {{threading.main_thread()}}:
                if not thread.daemon:
                    thread.join()
            model = sl.LogisticRegression().fit(make_noise(9000, 30), make_labels(9000, 3))
            print(model.result_.status, threadpool_info() == original_pools)
    """
    assert run_program(program) == ["converged", "True"]


@pytest.mark.parametrize(("return_value", "status"), [(np.True_, "stopped"), ([1], "converged")])
def test_callback_stops_solver_only_by_returning_true(return_value, status):
    X, y = reference.make_dataset()
    assert sl.gradient_descent(X, y, C=1, callback=lambda _: return_value).status == status
    assert sl.sqr(X, y, 2, callback=lambda _: return_value).status == status
