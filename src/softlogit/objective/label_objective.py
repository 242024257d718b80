"""The ridge objectives of a batch of independent labels, which share each pass over X."""

from functools import partial
from typing import NamedTuple

import numpy as np

from softlogit.array_types import FloatArray, IndexArray, Mask
from softlogit.designs.multilabel_targets import MultilabelTargets
from softlogit.designs.protocol import OutputKind, PassRequest
from softlogit.designs.sums import Sums
from softlogit.kernels.linalg.column_ops import add_column_ridge
from softlogit.objective.problem import Problem


class LabelPoint(NamedTuple):
    """The coefficients W, with a column for each label, and each label's objective and gradient."""

    W: FloatArray
    value: FloatArray
    gradient: FloatArray


class LabelObjective:
    """A `ColumnObjective` for the `labels` of `problem`, whose targets are `MultilabelTargets`.

    `class_weights` has shape (len(labels), 2). `pass_counts` has an entry for every label of
    `problem`, which counts the passes that compute it.
    """

    def __init__(
        self,
        problem: Problem,
        labels: IndexArray,
        class_weights: FloatArray,
        pass_counts: IndexArray,
    ) -> None:
        self.problem = problem
        self.labels = labels
        self.class_weights = class_weights
        self.pass_counts = pass_counts
        self.n_threads = problem.n_threads
        self.is_active: Mask = np.ones(len(labels), bool)

    def take_labels(self, columns: IndexArray) -> LabelObjective:
        """Return the objective of the labels at the indices `columns`, all of them active."""
        return LabelObjective(
            self.problem, self.labels[columns], self.class_weights[columns], self.pass_counts
        )

    def keep_labels(self, columns: IndexArray) -> None:
        """Drop the labels other than those at the indices `columns`."""
        self.labels = self.labels[columns]
        self.class_weights = self.class_weights[columns]
        self.is_active = self.is_active[columns]

    def evaluate(self, W: FloatArray, columns: IndexArray | None = None) -> LabelPoint:
        if columns is not None:
            return self.take_labels(columns).evaluate(W)
        losses, gradient = self.run_pass("sigmoid_residual", W, 1)
        penalties = add_column_ridge(self.problem.ridge, W, gradient, self.n_threads)
        return LabelPoint(W, losses + penalties, gradient)

    def run_pass(self, output_kind: OutputKind, W: FloatArray, n_sums: int) -> Sums:
        """Return the losses, X' R and, if `n_sums` is 2, (X * X)' R.

        Without an intercept, the last row of X' R is 0.
        """
        self.pass_counts[self.labels] += 1
        sums = self.problem.sum_over_shards(
            partial(_run_shard_pass, output_kind, W, n_sums, self.labels, self.class_weights)
        )
        if not self.problem.intercept:
            sums[1][-1] = 0
        return sums


def _run_shard_pass(
    output_kind: OutputKind,
    W: FloatArray,
    n_sums: int,
    labels: IndexArray,
    class_weights: FloatArray,
    shard: Problem,
) -> Sums:
    assert isinstance(shard.targets, MultilabelTargets)
    sums = [np.empty_like(W) for _ in range(n_sums)]
    losses, _ = shard.design.run_pass(
        PassRequest(output_kind, W, None, None, *sums),
        shard.targets.select_labels(labels, class_weights),
    )
    return Sums((losses, *sums))
