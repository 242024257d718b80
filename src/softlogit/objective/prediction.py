"""Per-row predictions from a coefficient matrix."""

import math
from functools import lru_cache

import numpy as np

from softlogit.array_types import FloatArray
from softlogit.designs.protocol import Design, OutputKind, PassRequest
from softlogit.designs.targets import Targets
from softlogit.kernels.runtime.resources import require_memory


def allocate_row_outputs(n_rows: int, n_columns: int) -> FloatArray:
    """Return an uninitialized float64 matrix, or raise MemoryLimitError if it is too large."""
    operation = f"An output array of shape ({n_rows}, {n_columns})"
    require_memory(8 * n_rows * n_columns, operation, "Pass fewer rows per call")
    return np.empty((n_rows, n_columns))


@lru_cache
def _get_empty_targets(n_classes: int) -> Targets:
    """Return shared targets with no per-row data. Creating them dominates a small prediction."""
    return Targets(n_classes)


def predict_rows(
    design: Design, W: FloatArray, output_kind: OutputKind, offset: FloatArray | None
) -> FloatArray | None:
    """Return the logits, probabilities, log probabilities, sigmoids or argmax of `output_kind`.

    Return None if any logit is non-finite.
    """
    n_classes = W.shape[1] if output_kind == "sigmoid" else max(2, W.shape[1])
    if output_kind == "logit":
        n_columns = W.shape[1]
    elif output_kind == "argmax":
        n_columns = 1
    else:
        n_columns = n_classes
    outputs = allocate_row_outputs(design.n_rows, n_columns)
    request = PassRequest(output_kind, W, row_outputs=outputs)
    targets = _get_empty_targets(n_classes) if offset is None else Targets(n_classes, offset=offset)
    checksum, _ = design.run_pass(request, targets)
    return outputs if math.isfinite(checksum) else None
