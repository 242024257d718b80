"""The correspondence between the fitted rows and the rows of the user's data."""

from typing import Any, NamedTuple

import numpy as np
lazy import pandas as pd

from softlogit.array_types import FloatArray, Mask
from softlogit.inputs.frames.dataframes import get_row_index


class RowLabels(NamedTuple):
    """The index of the user's data, and which of its rows were fitted."""

    data_index: Any = None
    """A pandas index or its stored form, or None if the rows are identified by position."""
    is_fitted: Mask | None = None
    """A mask over the user's rows, or None if all of them were fitted."""

    def drop_zero_weights(self, weights: FloatArray) -> RowLabels:
        """Return the labels without the fitted rows whose entry of `weights` is 0."""
        if self.is_fitted is None:
            return RowLabels(self.data_index, weights > 0)
        is_fitted = self.is_fitted.copy()
        is_fitted[self.is_fitted] = weights > 0
        return RowLabels(self.data_index, is_fitted)

    def count_data_rows(self, n_fitted_rows: int) -> int:
        return n_fitted_rows if self.is_fitted is None else len(self.is_fitted)

    def make_data_index(self, n_fitted_rows: int) -> Any:
        """Return the pandas index of all of the user's rows."""
        index = self.data_index
        if index is None:
            return pd.RangeIndex(self.count_data_rows(n_fitted_rows))
        if not isinstance(index, dict):
            return index
        if len(index["names"]) == 1:
            return pd.Index(index["levels"][0], name=index["names"][0], tupleize_cols=False)
        return pd.MultiIndex.from_arrays(index["levels"], names=index["names"])

    def make_fitted_index(self, n_fitted_rows: int) -> Any:
        """Return the pandas index of the fitted rows."""
        index = self.make_data_index(n_fitted_rows)
        is_complete = self.is_fitted is None or self.is_fitted.all()
        return index.copy() if is_complete else index[self.is_fitted]

    def to_state(self) -> dict[str, Any]:
        """Return the fields, with the index as NumPy arrays."""
        index = self.data_index
        if not (index is None or isinstance(index, dict)):
            levels = [np.asarray(index.get_level_values(level)) for level in range(index.nlevels)]
            index = {"levels": levels, "names": list(index.names)}
        return {"data_index": index, "is_fitted": self.is_fitted}


UNLABELED_ROWS = RowLabels()


def read_row_labels(X: Any, y: Any) -> RowLabels:
    """Return the labels of the pandas index of `X`, or else of `y`."""
    index = get_row_index(X)
    return RowLabels(get_row_index(y) if index is None else index)
