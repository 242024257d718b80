"""The targets of independent binary labels, stored as the positions of the ones."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.sparse import csc_array

from softlogit.array_types import FloatArray, IndexArray, RowIndexer
from softlogit.designs.targets import Targets
from softlogit.kernels.loss.row_pass import LabelsView, TargetsView

# The weight of a label's zeros is the total minus that of its ones, unless it is below this
# fraction of the total. The subtraction would then cancel too many digits.
MIN_SUBTRACTED_FRACTION = 1e-3


@dataclass(eq=False)
class MultilabelTargets(Targets):
    """The rows [`first_row`, `first_row` + `n_rows`) of a 0/1 matrix, and their weights.

    Label k is 1 in the increasing rows `rows[starts[k]:starts[k + 1]]`, as in the CSC format.
    `n_classes` is 2. A pass reads the labels of `selection`, which `select_labels` sets.
    """

    n_rows: int = field(kw_only=True)
    starts: IndexArray = field(kw_only=True)
    rows: IndexArray = field(kw_only=True)
    first_row: int = 0
    selection: tuple[IndexArray, FloatArray] | None = None

    @staticmethod
    def from_pattern(matrix: csc_array, weights: FloatArray | None = None) -> MultilabelTargets:
        """Return the targets whose ones are the stored entries of the canonical `matrix`."""
        return MultilabelTargets(
            2,
            weights=weights,
            n_rows=matrix.shape[0],
            starts=np.ascontiguousarray(matrix.indptr, np.int64),
            rows=np.ascontiguousarray(matrix.indices, np.int32),
        )

    @property
    def n_labels(self) -> int:
        return len(self.starts) - 1

    def to_pattern(self) -> csc_array:
        """Return the matrix, with dtype bool."""
        arrays: Any = np.ones(len(self.rows), bool), self.rows, self.starts
        end_row = self.first_row + self.n_rows
        n_stored_rows = max(end_row, int(self.rows.max(initial=-1)) + 1)
        matrix = csc_array(arrays, shape=(n_stored_rows, self.n_labels))
        return matrix if n_stored_rows == self.n_rows else matrix[self.first_row : end_row]

    def take_rows(self, rows: RowIndexer) -> MultilabelTargets:
        weights = None if self.weights is None else self.weights[rows]
        if isinstance(rows, slice) and rows.step in (None, 1):
            start, stop, _ = rows.indices(self.n_rows)
            first_row = self.first_row + start
            return replace(self, weights=weights, n_rows=max(stop - start, 0), first_row=first_row)
        targets = self.from_pattern(csc_array(self.to_pattern()[rows]).sorted_indices(), weights)
        return replace(targets, selection=self.selection)

    def select_labels(self, labels: IndexArray, class_weights: FloatArray) -> MultilabelTargets:
        """Return the targets of a pass over `labels`, each with a row of `class_weights`."""
        return replace(self, selection=(labels, class_weights))

    def get_label_values(self, label: int) -> IndexArray:
        """Return the column of zeros and ones of `label`."""
        rows = self.rows[self.starts[label] : self.starts[label + 1]]
        end_row = self.first_row + self.n_rows
        values = np.zeros(end_row, np.int32)
        values[rows[: rows.searchsorted(end_row)]] = 1
        return values[self.first_row :]

    def to_binary_targets(self, label: int, class_weights: FloatArray) -> Targets:
        """Return the two-class targets of `label`, with its pair of `class_weights`."""
        values = self.get_label_values(label)
        weights = self.weights
        if class_weights.tolist() != [1, 1]:
            weights = class_weights[values] * (1.0 if weights is None else weights)
        return Targets(2, values, weights=weights)

    @cached_property
    def label_totals(self) -> FloatArray:
        """The weights of the zeros and of the ones of each label, with shape (n_labels, 2)."""
        if self.weights is None and not self.first_row and self.rows.max(initial=0) < self.n_rows:
            n_ones = self.starts[1:] - self.starts[:-1]
            return np.array([self.n_rows - n_ones, n_ones], np.float64).T.copy()
        weights = self.get_row_weights(self.n_rows)
        total_weight = weights.sum()
        ones = weights @ self.to_pattern()
        totals = np.stack([total_weight - ones, ones], axis=1)
        for label in np.flatnonzero(totals[:, 0] < MIN_SUBTRACTED_FRACTION * total_weight).tolist():
            totals[label, 0] = weights[self.get_label_values(label) == 0].sum()
        return totals

    @cached_property
    def unsmoothed_class_totals(self) -> FloatArray:
        """Half of the total weight for each class. `label_totals` has the totals by label."""
        return np.full(2, (self.n_rows if self.weights is None else self.weights.sum()) / 2)

    def _create_view(self, dtype: type[np.floating[Any]]) -> TargetsView:
        if self.selection is None:
            return super()._create_view(dtype)
        return LabelsView(self.starts, self.rows, *self.selection, self.weights, self.first_row)
