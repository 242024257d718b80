"""An affine map that replaces some columns of X by linear combinations of them."""

from typing import NamedTuple

import numpy as np

from softlogit.array_types import FloatArray, IndexArray
from softlogit.kernels.linalg.compensated_product import multiply_compensated

# A float64 sum that is smaller than its terms by this ratio still has nine significant digits.
MAX_CANCELLATION_RATIO = 1e7
# The maximum number of rows from which the cancellation is estimated.
MAX_SAMPLE_ROWS = 100


class ColumnTransform(NamedTuple):
    """The map from `X[:, columns]` to `[X[:, columns] 1] @ weights`."""

    columns: IndexArray
    weights: FloatArray

    def apply(self, values: FloatArray) -> FloatArray:
        """Return the transformed columns, where `values` is `X[:, columns]`.

        Columns with severe cancellation are recomputed in compensated arithmetic.
        """
        X = np.c_[values, np.ones(len(values))]
        transformed_columns = X @ self.weights
        sample = slice(None, None, len(X) // MAX_SAMPLE_ROWS + 1)
        term_magnitudes = np.median(abs(X[sample]) @ abs(self.weights), axis=0)
        sum_magnitudes = np.median(abs(transformed_columns[sample]), axis=0)
        is_inaccurate = term_magnitudes >= MAX_CANCELLATION_RATIO * sum_magnitudes
        if is_inaccurate.any():
            transformed_columns[:, is_inaccurate] = multiply_compensated(
                X, self.weights[:, is_inaccurate]
            )
        return np.asarray(transformed_columns)
