"""The interfaces that the storage layouts of X implement."""

from typing import Any, ClassVar, Literal, NamedTuple, Protocol, TypeIs

import numpy as np

from softlogit.array_types import FloatArray, IndexArray, Mask, RowIndexer
from softlogit.cost_model import DesignSize
from softlogit.designs.column_transform import ColumnTransform
from softlogit.designs.targets import Targets
lazy from softlogit.designs.dense import DenseDesign

# The value that a pass computes for each row and output. `OutputKind` in kernels/simd/primitives.h
# has the formulas.
type OutputKind = Literal[
    "logit",
    "argmax",
    "probability",
    "log_probability",
    "residual",
    "curvature",
    "leverage",
    "hessian_product",
    "sigmoid",
    "sigmoid_residual",
    "sigmoid_curvature",
]


class PassRequest(NamedTuple):
    """The arguments and output buffers of one pass over the rows, at the coefficients W.

    The pass computes a matrix R of `output_kind`, with one row for each row of X. It stores either
    R in `row_outputs`, or X' R in `sums` and (X * X)' R in `squares`. `W`, `V`, `sums` and
    `squares` have shape (n_features + 1, n_outputs), with the intercept last. Their dtype is the
    precision of the pass.
    """

    output_kind: OutputKind
    W: FloatArray
    V: FloatArray | None = None
    row_outputs: FloatArray | None = None
    sums: FloatArray | None = None
    squares: FloatArray | None = None


class Design(Protocol):
    """A design matrix X that supports sums over its rows. Every layout implements this."""

    n_rows: int
    n_features: int
    n_threads: int
    dtype: np.dtype[Any]

    @property
    def column_max_abs(self) -> FloatArray:
        """The maximum absolute value of each column. It is non-finite if any entry is."""

    def run_pass(self, request: PassRequest, targets: Targets) -> tuple[float, float]:
        """Fill the buffers of `request`, and return the loss and the minimum of u - p'u.

        For a row x with probabilities p, u = V'x, so u - p'u is the relative change of p along V.
        """

    def take_columns(self, columns: IndexArray) -> Design:
        """Return X[:, columns]. `columns` must not be empty."""

    def estimate_centers(self) -> FloatArray:
        """Return the value to subtract from each column, as `estimate_column_centers` does."""

    def center_and_scale(self, center: FloatArray, scale: FloatArray) -> Design:
        """Return (X - center) * scale."""

    def transform_columns(self, column_transform: ColumnTransform) -> Design:
        """Return a float64 copy of X after `column_transform`."""

    def get_size(self) -> DesignSize:
        """Return the size of X for the cost model."""


class InMemoryDesign(Design, Protocol):
    """A design whose rows are in the memory of this process: dense or sparse, but not sharded."""

    has_row_views: ClassVar[bool]
    """Whether `take_rows` returns a view for any indices, rather than a copy."""

    def compute_gram_matrices(
        self,
        weights: FloatArray,
        row_weights: FloatArray | None = None,
        *,
        use_column_pairs: bool = False,
        group_starts: IndexArray | None = None,
    ) -> FloatArray:
        """Return a stack of matrices [X 1]' diag(row_weights * w) [X 1], in `weights.dtype`.

        w is each column of `weights` or, with `use_column_pairs`, each product of two different
        columns, in the order of `np.tril_indices`. With `group_starts`, the result concatenates
        one stack for each range of rows between two consecutive indices.
        """

    def take_rows(self, rows: RowIndexer) -> InMemoryDesign:
        """Return X[rows]."""

    def take_columns(self, columns: IndexArray) -> InMemoryDesign:
        """Return X[:, columns]. `columns` must not be empty."""

    def prepare_column_subsets(self) -> None:
        """Prepare for many calls of `take_columns`, for example by caching a CSC copy."""

    def center_and_scale(self, center: FloatArray, scale: FloatArray) -> InMemoryDesign:
        """Return (X - center) * scale."""

    def transform_columns(self, column_transform: ColumnTransform) -> InMemoryDesign:
        """Return a float64 copy of X after `column_transform`."""

    def to_array(self) -> FloatArray:
        """Return a dense float64 copy."""

    def to_compact(self) -> InMemoryDesign:
        """Return X in a layout for repeated passes, copying a view of non-contiguous entries."""

    def to_stored_matrix(self) -> Any:
        """Return the exact values as an array or a CSR matrix, which `create_design` accepts."""

    def with_zeroed_columns(self, column_mask: Mask) -> InMemoryDesign:
        """Return a copy with zeros in the columns where `column_mask` is True."""


class Quantizable(Protocol):
    """A design that can make lower-precision copies on request. Only the dense layout does."""

    def cache_float32_copy(self) -> None:
        """Prepare for many float32 passes, by caching a float32 copy if that speeds them up."""

    def estimate_quantization_break_even(self, n_outputs: int) -> float:
        """Return the iteration count that amortizes `to_quantized`, or infinity to forbid it."""

    def to_quantized(self) -> DenseDesign | None:
        """Return a view of an int16 copy, or None if its scaling would overflow float32."""


def is_quantizable(design: object) -> TypeIs[Quantizable]:
    """Return whether `design` is `Quantizable`, faster than `isinstance` does for a protocol."""
    return hasattr(design, "to_quantized")
