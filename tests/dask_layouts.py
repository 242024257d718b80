"""One seeded data set in each layout of chunks that a fit on Dask data must support."""

from contextlib import contextmanager
from functools import reduce
from unittest.mock import patch

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import reference
from dask_cluster import to_uneven_chunks
from scipy import sparse

from softlogit.designs.dask_reduction import ShardCluster
from softlogit.designs.sums import add_optional

LAYOUTS = ["uneven", "class_sorted", "sparse", "factors"]


def make_layout(layout, n_rows=450):
    """Return X in memory, the same X on Dask, and y, which has three classes."""
    X, y = reference.make_dataset(n_rows, 5, signal=2.0)
    rng = np.random.default_rng(1)
    if layout == "uneven":
        return X, to_uneven_chunks(X), y
    if layout == "class_sorted":
        X = X[y.argsort(kind="stable")]
        return X, da.from_array(X, (tuple(np.bincount(y).tolist()), -1)), np.sort(y)
    if layout == "sparse":
        X = sparse.csr_array(X * (rng.random(X.shape) < 0.25))
        return X, to_uneven_chunks(X), y
    frame = pd.DataFrame(X[:, :3], columns=list("abc")).assign(
        area=np.array(["north", "south", "west"])[np.digitize(X[:, 3], [-0.5, 0.5])],
        noise=rng.choice(["p", "q"], n_rows),
    )
    return frame, dd.from_pandas(frame, npartitions=3), y


@contextmanager
def keep_shards_in_process():
    """Run each round as a loop over shards in this process, without the overhead of a scheduler."""
    shards_by_key = {}

    def sum_terms(cluster, compute_term):
        key = cluster.shards[0].key
        if key not in shards_by_key:
            shards_by_key[key] = dask.compute(*cluster.shards)
        return reduce(add_optional, [compute_term(shard, 1) for shard in shards_by_key[key]])

    with (
        dask.config.set(scheduler="synchronous"),
        patch.object(ShardCluster, "sum_terms", sum_terms),
    ):
        yield
