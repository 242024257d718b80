"""Apply the `transform` and `inverse_transform` of a feature selector to Dask data, lazily."""

from functools import partial
from typing import Any

import numpy as np
from scipy.sparse import eye_array, issparse
lazy import dask.dataframe as dd

from softlogit.array_types import IndexArray, Mask
from softlogit.inputs.distributed.partition_schema import apply_aligned
from softlogit.inputs.distributed.partitions import (
    SELECT_TOKEN,
    get_meta,
    get_token,
    take_dask_columns,
    to_row_chunked_array,
)
from softlogit.inputs.frames.dataframes import is_dask_frame_or_series


def select_dask_columns(selector: Any, X: Any, output_format: str) -> Any:
    """Return the columns of X that `selector` selects, in the `output_format` of `set_output`."""
    if output_format not in ("default", "pandas"):
        raise ValueError(
            'set_output(transform=...) must be "default" or "pandas" for a Dask X, whose '
            f"partitions are pandas frames; got {output_format!r}."
        )
    indices = selector.get_support(indices=True)
    if is_dask_frame_or_series(X):
        # Dask's optimizer reads only the columns that `iloc` selects.
        X_selected = take_dask_columns(X.iloc[:, indices.tolist()], list(range(len(indices))), "X")
        names = selector.get_feature_names_out().tolist()
        if output_format == "pandas" and list(X_selected.columns) != names:
            X_selected = X_selected.rename(
                columns=dict(zip(X_selected.columns, names, strict=True))
            )
        return X_selected
    X_selected = _map_row_blocks(
        partial(_take_columns, indices), to_row_chunked_array(X), len(indices)
    )
    if output_format == "pandas":
        return dd.from_dask_array(X_selected, selector.get_feature_names_out().tolist())
    return X_selected


def is_selector_output(X: Any) -> bool:
    """Return True if X is a Dask frame that `select_dask_columns` returned."""
    return is_dask_frame_or_series(X) and get_token(X.expr) == SELECT_TOKEN


def restore_dask_columns(selector: Any, X: Any) -> Any:
    """Return X with a column of zeros for each feature that `selector` did not select."""
    support = selector.get_support()
    shape = get_meta(X).shape
    if shape[1:] != (support.sum(),):
        raise ValueError(
            f"X must have one column for each of the {support.sum()} selected features; got shape "
            f"{('n_samples', *shape[1:])}."
        )
    if not is_dask_frame_or_series(X):
        return _map_row_blocks(
            partial(_insert_zero_columns, support), to_row_chunked_array(X), len(support)
        )
    default_names = [f"x{index}" for index in range(len(support))]
    names = np.array(getattr(selector, "feature_names_in_", default_names), object)
    selected_names = names[support].tolist()
    has_selected_names = set(X.columns) == set(selected_names)
    meta = X._meta[selected_names] if has_selected_names else X._meta

    def reindex_partition(partition: Any) -> Any:
        return partition.set_axis(selected_names, axis=1).reindex(columns=names, fill_value=0)

    return X.map_partitions(
        partial(apply_aligned, reindex_partition, meta, "X"),
        meta=reindex_partition(meta),
        enforce_metadata=False,
    )


def _map_row_blocks(function: Any, X: Any, n_columns: int) -> Any:
    """Apply `function`, which returns `n_columns` columns, to each row block of the array X."""
    return X.map_blocks(function, chunks=(X.chunks[0], (n_columns,)), meta=X._meta)


def _take_columns(indices: IndexArray, block: Any) -> Any:
    """Return the columns `indices` of a dense or sparse block."""
    return (block.tocsr() if issparse(block) else block)[:, indices]


def _insert_zero_columns(support: Mask, block: Any) -> Any:
    """Return a block with the columns of `block` where `support` is True, and zeros elsewhere."""
    if issparse(block):
        return block @ eye_array(len(support), dtype=block.dtype, format="csr")[support]
    padded_block = np.zeros((len(block), len(support)), block.dtype)
    padded_block[:, support] = block
    return padded_block
