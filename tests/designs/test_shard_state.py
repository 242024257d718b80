"""Test sums over shards that keep a state between rounds."""

import gc

import numpy as np
import reference
from dask_cluster import record_rounds, to_uneven_chunks
from numpy.testing import assert_array_equal

from softlogit.inputs.problem_builder import read_problem


def read_sharded_problem():
    X, y = reference.make_dataset(300, 3)
    return read_problem(to_uneven_chunks(X), y, allow_dask=True)[1]


def count_calls(shard, calls):
    calls.append(shard.design.n_rows)
    return [len(calls)]


def test_terms_are_added_in_shard_order(client):
    row_counts = read_sharded_problem().sum_over_shards(lambda shard: [shard.design.n_rows])
    assert row_counts == [1, 99, 170, 30]


def test_state_is_cached_while_its_handle_is_referenced(client):
    problem = read_sharded_problem()
    state = problem.create_shard_state(lambda shard: [])
    cache_key = state.cache_key

    def count_shards_with_state():
        problem.sum_over_shards(lambda shard: 0)
        return problem.design.cluster.sum_terms(
            lambda shard, n_threads: int(cache_key in shard.value_cache)
        )

    for n_calls in (1, 2):
        assert problem.sum_over_shards(count_calls, state) == [n_calls] * 4
    assert count_shards_with_state() == 4
    del state
    gc.collect()
    assert count_shards_with_state() == 0


def test_state_is_created_in_every_round_without_a_client():
    problem = read_sharded_problem()
    state = problem.create_shard_state(lambda shard: [])
    for _ in range(2):
        assert problem.sum_over_shards(count_calls, state) == [1] * 4


def test_row_sample_is_fetched_once_for_all_penalties():
    problem = read_sharded_problem().with_ridge(np.ones(4))
    with record_rounds() as rounds:
        samples = [problem.with_penalty_divided(C).subsample[0] for C in (1.0, 4.0)]
        column_sample = problem.take_columns(np.array([1])).subsample[0]
    assert len(rounds) == 2
    assert [sample.ridge[0] for sample in samples] == [1.0, 0.25]
    assert_array_equal(column_sample.design.to_array(), samples[0].design.to_array()[:, [1]])
