"""The largest outputs of each row, computed one block of rows at a time."""

from collections.abc import Callable

from softlogit import limits
from softlogit.array_types import FloatArray
from softlogit.designs.protocol import InMemoryDesign, OutputKind
from softlogit.kernels.data.top_k import select_top_k
from softlogit.objective.prediction import allocate_row_outputs, predict_rows

# The number of outputs in a block, for each thread. They are read back from the cache.
BLOCK_ENTRIES_PER_THREAD = 2**17
# A pass reads all of W and may transpose it, which this many rows for each thread amortize.
MIN_BLOCK_ROWS_PER_THREAD = 512


def predict_top_k_rows(
    design: InMemoryDesign,
    W: FloatArray,
    output_kind: OutputKind,
    offset: FloatArray | None,
    k: int,
    transform: Callable[[FloatArray, FloatArray], None] | None = None,
) -> FloatArray | None:
    """Return the `k` largest values in each row of `predict_rows`, or None if it returns None.

    The result has shape (n_rows, 2 * k). A row holds the values in descending order, and then their
    column indices. Of equal values, the one with the smaller index comes first. If `transform` is
    set, it receives the outputs of a block of rows and the `k` largest, and overwrites the latter.
    """
    n_rows, n_outputs = design.n_rows, W.shape[1]
    rows_per_thread = max(MIN_BLOCK_ROWS_PER_THREAD, BLOCK_ENTRIES_PER_THREAD // n_outputs)
    max_block_rows = max(1, limits.get_max_block_entries() // n_outputs)
    block_rows = min(rows_per_thread * design.n_threads, max_block_rows)
    table = allocate_row_outputs(n_rows, 2 * k)
    for start in range(0, n_rows, block_rows):
        rows = slice(start, start + block_rows)
        block = design if n_rows <= block_rows else design.take_rows(rows)
        outputs = predict_rows(block, W, output_kind, None if offset is None else offset[rows])
        if outputs is None:
            return None
        select_top_k(outputs, table[rows], design.n_threads)
        if transform is not None:
            transform(outputs, table[rows, :k])
        del outputs  # The next block then reuses its memory.
    return table
