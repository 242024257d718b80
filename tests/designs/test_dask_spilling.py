"""Test rounds on chunks that are spilled or read again, and their interruption."""

import time

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import reference
from dask_cluster import TIMEOUT_SECONDS, interrupt_in_round, record_rounds, wait_until
from numpy.testing import assert_array_equal

import softlogit as sl
from softlogit.designs import dask_reduction
from softlogit.inputs.problem_builder import read_problem


def spill_all_data(dask_worker):
    """Move all of a worker's data to its disk, and return the number of spilled keys."""
    while dask_worker.data.fast:
        dask_worker.data.evict()
    return len(dask_worker.data.slow)


def test_spilled_chunks_are_read_in_batches_with_the_same_result(client, monkeypatch):
    X, y = reference.make_dataset(400, 3)
    X_dask = da.from_array(X, (80, 3))
    expected = sl.LogisticRegression().fit(X_dask, y)

    original_submit = client.submit
    argument_counts, spill_counts = [], []

    def record_task(function, *arguments, **options):
        if function is not dask_reduction._merge_sums:
            argument_counts.append(len(arguments))
        return original_submit(function, *arguments, **options)

    def spill_before_round(round_number):
        spill_counts.append(sum(client.run(spill_all_data).values()))

    monkeypatch.setattr(dask_reduction, "MAX_SINGLE_TASK_MEMORY_FRACTION", 0)
    monkeypatch.setattr(dask_reduction, "MAX_BATCH_MEMORY_FRACTION", 0)
    monkeypatch.setattr(dask_reduction, "MAX_GATHERED_BYTES", 0)
    monkeypatch.setattr(client, "submit", record_task)
    with record_rounds(spill_before_round) as rounds:
        actual = sl.LogisticRegression().fit(X_dask, y)

    assert min(spill_counts[1:]) >= 5
    # The arguments of a task are the previous sums, the leaf indices and one shard.
    assert argument_counts == [3] * (5 * len(rounds))
    assert_array_equal(actual.coef_, expected.coef_)


def test_configured_scheduler_reads_parquet_again_despite_a_client(client, tmp_path):
    X, y = reference.make_dataset(200, 2)
    for index, rows in enumerate(np.split(np.arange(200), 2)):
        table = pd.DataFrame(X[rows], columns=["a", "b"]).assign(y=y[rows])
        table.to_parquet(tmp_path / f"{index}.parquet")
    n_tasks = client.cluster.scheduler.n_tasks
    with dask.config.set(scheduler="threads"):
        frame = dd.read_parquet(tmp_path)
        model = sl.LogisticRegression().fit(frame[["a", "b"]], frame["y"])
    assert reference.Objective(X, y).compute_gap(model) < 1e-6
    assert client.cluster.scheduler.n_tasks == n_tasks


def test_error_in_a_chunk_is_raised_and_preserves_persisted_data(client):
    X, y = reference.make_dataset(200, 2)
    X_dask = da.from_array(X, (50, 2)).persist()
    with pytest.raises(ValueError, match="sample_weight"):
        sl.LogisticRegression().fit(X_dask, y, da.from_array(100 - np.arange(200.0), 50))
    assert_array_equal(X_dask.compute(), X)


def test_interrupt_stops_the_kernels_of_running_tasks(client):
    X, y = reference.make_dataset(200, 2)
    problem = read_problem(da.from_array(X, (50, 2)), y, allow_dask=True)[1]

    def run_passes_until_timeout(shard):
        deadline = time.monotonic() + 2 * TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            shard.compute_loss(np.zeros(shard.shape))

    def count_running_tasks():
        return sum(client.run(lambda dask_worker: len(dask_worker.active_keys)).values())

    with interrupt_in_round(client, 1, is_ready=count_running_tasks):
        problem.sum_over_shards(run_passes_until_timeout)
    wait_until(lambda: not count_running_tasks())
