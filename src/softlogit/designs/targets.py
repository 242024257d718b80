"""The labels or class probabilities of the rows, with their weights and offsets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from softlogit.array_types import FloatArray, IndexArray, Mask, RowIndexer
from softlogit.kernels.data.dense_scan import sum_weights_by_label
from softlogit.kernels.loss.row_pass import TargetsView

PER_ROW_FIELDS = ("labels", "probabilities", "weights", "offset")


@dataclass(eq=False)
class Targets:
    """A target matrix T of shape (n_rows, K), stored as `labels` or as `probabilities`.

    The loss uses the smoothed targets (1 - smoothing) T + smoothing / K, for K = `n_classes`.
    """

    n_classes: int
    labels: IndexArray | None = None
    probabilities: FloatArray | None = None
    weights: FloatArray | None = None
    offset: FloatArray | None = None
    smoothing: float = 0.0
    are_counts: bool = False

    @staticmethod
    def concatenate(blocks: Sequence[Targets]) -> Targets:
        """Return the rows of all `blocks`, with the scalar fields of the first."""
        names = [name for name in PER_ROW_FIELDS if getattr(blocks[0], name) is not None]
        fields: Any = {
            name: np.concatenate([getattr(block, name) for block in blocks]) for name in names
        }
        return replace(blocks[0], **fields)

    def take_rows(self, rows: RowIndexer) -> Targets:
        arrays: Any = self.labels, self.probabilities, self.weights, self.offset
        labels, T, weights, offset = [None if array is None else array[rows] for array in arrays]
        return Targets(self.n_classes, labels, T, weights, offset, self.smoothing, self.are_counts)

    @cached_property
    def unsmoothed_class_totals(self) -> FloatArray:
        """The total weight of each class before smoothing, `weights @ T`."""
        totals: FloatArray
        if self.labels is not None:
            totals = sum_weights_by_label(self.labels, self.weights, self.n_classes)
        else:
            assert self.probabilities is not None
            T = self.probabilities
            totals = T.sum(axis=0) if self.weights is None else np.einsum("n,nk", self.weights, T)
        return totals

    def compute_class_totals(self) -> FloatArray:
        """Return the total weight of each class after smoothing."""
        totals = self.unsmoothed_class_totals
        if not self.smoothing:
            return totals
        return (1 - self.smoothing) * totals + self.smoothing * float(totals.mean())

    @cached_property
    def total_weight(self) -> float:
        return float(sum(self.unsmoothed_class_totals.tolist()))

    @cached_property
    def positive_weight_classes(self) -> IndexArray:
        """The indices of the classes that have a positive total weight."""
        # Smoothing applies to every column of `probabilities`, but not to a label without rows.
        if self.labels is None:
            return self.compute_class_totals().nonzero()[0]
        return self.unsmoothed_class_totals.nonzero()[0]

    def apply_transform(self, function: Callable[[Targets], Targets]) -> Targets:
        """Return `function(self)`. `function` must be row-wise, so that it applies to shards."""
        return function(self)

    def get_max_weight(self) -> float:
        return 1.0 if self.weights is None else float(self.weights.max())

    def get_row_weights(self, n_rows: int) -> FloatArray:
        return np.ones(n_rows) if self.weights is None else self.weights

    def to_matrix(self) -> FloatArray:
        """Return T before smoothing."""
        if self.probabilities is None:
            return self.compute_support_mask().astype(np.float64)
        return self.probabilities

    def to_smoothed_matrix(self) -> FloatArray:
        """Return T after smoothing."""
        return (1 - self.smoothing) * self.to_matrix() + self.smoothing / self.n_classes

    def compute_support_mask(self) -> Mask:
        """Return the mask T > 0 before smoothing, with shape (n_rows, n_classes)."""
        if self.labels is not None:
            return np.eye(self.n_classes, dtype=bool)[self.labels]
        assert self.probabilities is not None
        return np.ascontiguousarray(self.probabilities > 0)

    def get_view(self, dtype: np.dtype[Any]) -> TargetsView:
        """Return the view that the kernels read, with `probabilities` cast to `dtype`."""
        return self.float32_view if dtype.itemsize == 4 else self.float64_view

    @cached_property
    def float32_view(self) -> TargetsView:
        return self._create_view(np.float32)

    @cached_property
    def float64_view(self) -> TargetsView:
        return self._create_view(np.float64)

    def _create_view(self, dtype: type[np.floating[Any]]) -> TargetsView:
        T = None if self.probabilities is None else np.asarray(self.probabilities, dtype, order="F")
        return TargetsView(
            self.n_classes, self.labels, T, self.weights, self.offset, self.smoothing
        )
