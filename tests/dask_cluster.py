"""Loopback clusters, chunk layouts and fault injection for the tests of Dask input."""

import logging
import os
import signal
import threading
import time
from contextlib import contextmanager
from itertools import pairwise
from unittest.mock import patch

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import LocalCluster
from distributed.protocol.pickle import dumps
from scipy import sparse

from softlogit.designs.dask_reduction import ShardCluster
from softlogit.kernels.runtime.parallel import raise_if_interrupted

TIMEOUT_SECONDS = 120
RESEND_INTERVAL_SECONDS = 30


def start_cluster(**options):
    """Return a cluster of two one-thread worker processes, on free loopback ports."""
    return LocalCluster(
        **{"n_workers": 2, "threads_per_worker": 1, **options},
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
        silence_logs=logging.CRITICAL,
    )


def to_uneven_chunks(X):
    """Return a dense or sparse X as a Dask array with uneven, empty and one-row chunks."""
    n_rows = X.shape[0]
    boundaries = [0, 0, 1, n_rows // 3, n_rows // 3, n_rows - n_rows // 10, n_rows]
    if not sparse.issparse(X):
        return da.from_array(X, (tuple(np.diff(boundaries).tolist()), *X.shape[1:]))
    X = sparse.csr_matrix(X)
    return da.concatenate(
        [
            da.from_delayed(dask.delayed(X[start:end]), (end - start, X.shape[1]), meta=X[:0, :0])
            for start, end in pairwise(boundaries)
        ]
    )


def wait_until(is_done):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not is_done():
        assert time.monotonic() < deadline, f"Timed out after {TIMEOUT_SECONDS} s."
        time.sleep(0.01)


@contextmanager
def record_rounds(before_round=lambda round_number: None):
    """Yield a list that receives the term function of each round. Rounds are numbered from 1."""
    original_sum_terms = ShardCluster.sum_terms
    rounds = []

    def record_round(self, compute_term):
        rounds.append(compute_term)
        before_round(len(rounds))
        return original_sum_terms(self, compute_term)

    with patch.object(ShardCluster, "sum_terms", record_round):
        yield rounds


def record_message_sizes(monkeypatch):
    """Return a list that receives the pickled size of the request and the result of each round."""
    original_sum_terms = ShardCluster.sum_terms
    message_sizes = []

    def record_message_size(self, compute_term):
        total = original_sum_terms(self, compute_term)
        message_sizes.append(len(dumps(compute_term)) + len(dumps(total)))
        return total

    monkeypatch.setattr(ShardCluster, "sum_terms", record_message_size)
    return message_sizes


@contextmanager
def kill_worker_in_round(client, round_number):
    """Kill the worker with the most data during a round, and wait for its replacement on exit."""
    killed_workers = []

    def kill_worker(current_round_number):
        if current_round_number == round_number:
            keys_by_worker = client.has_what()
            worker = max(keys_by_worker, key=lambda address: len(keys_by_worker[address]))
            pid = client.run(os.getpid, workers=[worker])[worker]
            threading.Timer(0.002, os.kill, (pid, 9)).start()
            killed_workers.append(worker)

    with record_rounds(kill_worker) as rounds:
        yield
    assert len(rounds) > round_number
    wait_until(lambda: len(client.nthreads().keys() - killed_workers) == 2)


@contextmanager
def interrupt_in_round(client, round_number, is_ready=lambda: True):
    """Send Ctrl-C in a round once `is_ready()`, and check that no task or thread remains."""

    has_stopped = threading.Event()

    def send_signals():
        wait_until(is_ready)
        # Python discards a KeyboardInterrupt that is raised in a finalizer.
        signal.raise_signal(signal.SIGINT)
        while not has_stopped.wait(RESEND_INTERVAL_SECONDS):
            signal.raise_signal(signal.SIGINT)

    def send_interrupt(current_round_number):
        if current_round_number == round_number:
            threading.Timer(0.002, send_signals).start()
        elif current_round_number > round_number:  # The call must not end before the signal.
            wait_until(raise_if_interrupted)

    try:
        with record_rounds(send_interrupt), pytest.raises(KeyboardInterrupt) as exception_info:
            yield
    finally:
        has_stopped.set()
    # An interactive session keeps the traceback, and so every future in its frames.
    tasks = client.cluster.scheduler.tasks
    wait_until(lambda: all(task.state in ("memory", "released") for task in list(tasks.values())))
    assert exception_info.tb is not None
    assert not [thread for thread in threading.enumerate() if thread.name == "softlogit"]
