"""Count rows by a label of any type across shards, in a table of bounded size."""

import hashlib
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from softlogit.array_types import Array, IndexArray
from softlogit.inputs.data.labels import read_labels, to_label_list

# The maximum number of entries of a table, which is sent to the client.
MAX_TABLE_ENTRIES = 2**18


@dataclass(frozen=True)
class GroupTable:
    """A count for each distinct pair of a group label and an integer key, sorted by both.

    `+` merges the tables of two sets of rows.
    """

    groups: Array
    keys: IndexArray
    counts: IndexArray
    is_truncated: bool = False
    """Whether there are more than `MAX_TABLE_ENTRIES` pairs, in which case none is stored."""

    @staticmethod
    def from_rows(groups: Array, keys: IndexArray, counts: Array | None = None) -> GroupTable:
        """Return the total of `counts`, by default the number of rows, for each pair."""
        labels, group_indices = read_group_labels(groups)
        n_keys = int(keys.max()) + 1
        pairs, pair_indices = np.unique(group_indices * n_keys + keys, return_inverse=True)
        totals = np.bincount(pair_indices, counts).astype(np.intp)
        return GroupTable(labels[pairs // n_keys], pairs % n_keys, totals)

    def limit_size(self) -> GroupTable:
        """Return this table, or a truncated one if it is too large to send."""
        if len(self.keys) <= MAX_TABLE_ENTRIES:
            return self
        return GroupTable(self.groups[:0], self.keys[:0], self.counts[:0], True)

    def take_entries(self, indices: Array) -> GroupTable:
        return GroupTable(self.groups[indices], self.keys[indices], self.counts[indices])

    def __add__(self, other: GroupTable) -> GroupTable:
        if self.is_truncated or other.is_truncated:
            return self if self.is_truncated else other
        return GroupTable.from_rows(
            np.concatenate([self.groups, other.groups]),
            np.concatenate([self.keys, other.keys]),
            np.concatenate([self.counts, other.counts]),
        ).limit_size()


def read_group_labels(groups: Array, name: str = "groups") -> tuple[Array, IndexArray]:
    """Return the sorted labels of the parameter `name`, and the index of each row's label."""
    labels, indices = read_labels(groups, name, allow_fractions=True)
    return labels, indices.astype(np.intp)


def hash_labels(labels: Array, n_buckets: int, seed: int = 0) -> IndexArray:
    """Return a bucket index for each of `labels`, which is the same in every process."""

    def hash_label(label: Any) -> int:
        # Equal numbers of different types have the same `hash`, but not the same text.
        text = f"{seed} {hash(label) if isinstance(label, Real) else label}"
        return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())

    return np.array([hash_label(label) % n_buckets for label in to_label_list(labels)], np.intp)
