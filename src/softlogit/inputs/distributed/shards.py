"""Read Dask data as a sharded design and targets. Each worker validates its own blocks."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
lazy import dask

from softlogit.array_types import Array, FloatArray, Mask
from softlogit.designs.dask_reduction import ShardCluster, release_on_error
from softlogit.designs.protocol import InMemoryDesign
from softlogit.designs.shard import LazyValue, Shard, create_shard_design, get_shard_targets
from softlogit.designs.sharded import DesignStatistics, ShardedDesign, ShardedTargets
from softlogit.designs.sums import Sums
from softlogit.designs.targets import Targets
from softlogit.inputs import options
from softlogit.inputs.data.features import check_finite_features, read_features
from softlogit.inputs.data.label_matrix import read_label_matrix
from softlogit.inputs.data.labels import (
    find_label_indices,
    get_class_names,
    read_labels,
    to_label_list,
)
from softlogit.inputs.data.numeric_arrays import read_finite_array
from softlogit.inputs.data.target_kind import MAX_INSPECTED_ROWS, infer_target_kind
from softlogit.inputs.data.targets import (
    MISSING_TARGET_MESSAGE,
    ZERO_WEIGHTS_MESSAGE,
    apply_class_weights,
    compute_balanced_class_weights,
    read_offset,
    read_target_matrix,
    read_weights,
    reorder_offset_columns,
)
from softlogit.inputs.distributed.partitions import (
    PersistedArrays,
    align_row_chunks,
    to_delayed_row_blocks,
)
from softlogit.inputs.frames.one_hot_encoding import Encoding
from softlogit.kernels.data.dense_scan import select_evenly_spaced_rows


@dataclass(frozen=True)
class ParseOptions:
    """The options with which every block parses its X and y."""

    classes: Array
    target_kind: str | None = None
    """A value of the `targets` parameter, "labels", "multilabel", or None if there is no y."""
    class_weight: Any = None
    label_smoothing: float = 0.0
    dropped_columns: Mask | None = None
    encoding: Encoding | None = None
    row_label_names: tuple[str, ...] | None = None
    """The names of the extra labels of each row, or None if shards keep no `row_data`."""


def read_shards(
    X: Any,
    y: Any,
    sample_weight: Any,
    offset: Any,
    parse_options: ParseOptions,
    n_threads: Any,
    row_labels: dict[str, Any] | None = None,
) -> tuple[Array, ShardedDesign, ShardedTargets]:
    """Distribute the rows of a Dask X, and return the classes, the design and the targets.

    `parse_options.classes` is used only if `parse_options.target_kind` is None. Otherwise the
    classes come from y.

    `row_labels` maps parameter names, such as "groups", to None or to a label for each row. Unless
    it is None, the `row_data` of each shard has those labels, "sample_weight", and "y" as class
    indices or as a matrix.
    """
    if y is None and parse_options.target_kind is not None:
        raise ValueError(MISSING_TARGET_MESSAGE)
    n_client_threads = options.read_thread_count(n_threads)
    n_worker_threads = None if n_threads in (None, -1) else n_client_threads
    encode = None if parse_options.encoding is None else parse_options.encoding.encode_partition
    labels_by_name = {
        name: value for name, value in (row_labels or {}).items() if value is not None
    }
    if row_labels is not None:
        parse_options = replace(parse_options, row_label_names=tuple(labels_by_name))
    persistence = PersistedArrays()
    with release_on_error(persistence.futures):
        X, y_array, weights, offset_array, *label_arrays = align_row_chunks(
            X,
            persistence,
            encode,
            y=y,
            sample_weight=sample_weight,
            offset=offset,
            **labels_by_name,
        )
        if not all(X.shape):
            raise ValueError(f"X must have at least one row and one feature; got shape {X.shape}.")
        for name, array in zip(labels_by_name, label_arrays, strict=True):
            if (shape := np.shape(array)) not in (X.shape[:1], (X.shape[0], 1)):
                raise ValueError(
                    f"{name} must have one label for each of {X.shape[0]} rows; got shape {shape}."
                )
        if parse_options.target_kind is not None:
            classes, target_kind = read_classes(
                y_array,
                weights,
                parse_options.target_kind,
                get_class_names(y, "y"),
                detect_labels=True,
            )
            parse_options = replace(parse_options, classes=classes, target_kind=target_kind)
        classes = parse_options.classes
        offset_array = reorder_offset_columns(offset_array, offset, classes)
        blocks = to_delayed_row_blocks(X, y_array, weights, offset_array, *label_arrays)
        create_shards = partial(_create_shards, blocks, n_worker_threads, persistence)
        if parse_options.class_weight == "balanced":
            class_totals = create_shards(replace(parse_options, class_weight=None))[2]
            class_weights = compute_balanced_class_weights(class_totals)
            class_weight = dict(zip(to_label_list(classes), class_weights, strict=True))
            parse_options = replace(parse_options, class_weight=class_weight)
        cluster, statistics, class_totals, max_weight = create_shards(parse_options)
    design = ShardedDesign.from_statistics(
        cluster, statistics, LazyValue(create_shard_design), n_client_threads
    )
    targets = _make_summary_targets(class_totals, max_weight, parse_options, offset is not None)
    return classes, design, targets


def _create_shards(
    blocks: list[tuple[Any, ...]],
    n_threads: int | None,
    persistence: PersistedArrays,
    parse_options: ParseOptions,
) -> tuple[ShardCluster, DesignStatistics, FloatArray, float]:
    """Parse each tuple of delayed `blocks` as a shard.

    Return the cluster, the statistics of X, the class totals and the maximum weight of a row.
    """
    shards = [dask.delayed(partial(_parse_block, parse_options))(*block) for block in blocks]
    cluster = ShardCluster(shards, n_threads, persistence.has_stable_row_order)
    if cluster.client is not None:
        persistence.futures += cluster.shards
    lazy_values = LazyValue(create_shard_design), LazyValue(get_shard_targets)
    if (summary := cluster.sum_values(_summarize_shard, *lazy_values)) is None:
        raise ValueError(ZERO_WEIGHTS_MESSAGE)
    statistics, class_totals, max_weights = summary
    return cluster, statistics, class_totals, max(max_weights)


def _make_summary_targets(
    class_totals: FloatArray, max_weight: float, parse_options: ParseOptions, has_offset: bool
) -> ShardedTargets:
    """Return targets with one row for each class, weighted by the total of that class."""
    n_classes = len(class_totals)
    targets = ShardedTargets(
        n_classes,
        weights=class_totals,
        offset=np.zeros((n_classes, n_classes if n_classes > 2 else 1)) if has_offset else None,
        smoothing=parse_options.label_smoothing,
        are_counts=parse_options.target_kind == "counts",
        max_weight=max_weight,
    )
    if parse_options.target_kind == "labels":
        return replace(targets, labels=np.arange(n_classes))
    return replace(targets, probabilities=np.eye(n_classes))


def read_classes(
    y: Any,
    weights: Any,
    target_kind: str,
    column_names: Array | None,
    *,
    detect_labels: bool = False,
) -> tuple[Array, str]:
    """Return the classes of y, and the target kind with which to parse all of its blocks.

    y and `weights` come from `align_row_chunks`. `column_names` is None unless y was a frame.
    `detect_labels` is passed to `infer_target_kind`. It is True for a fit and False for a score.
    """
    blocks = to_delayed_row_blocks(y, weights)
    if target_kind != "multilabel" and (y.ndim == 1 or y.shape[1] == 1):
        tasks = [dask.delayed(_find_block_classes)(labels) for labels, _ in blocks]
        return read_labels(np.concatenate(dask.compute(*tasks)))[0], "labels"
    if target_kind == "auto":
        fraction = MAX_INSPECTED_ROWS / y.shape[0]
        tasks = [dask.delayed(_sample_target_rows)(*block, fraction) for block in blocks]
        sample = np.concatenate(dask.compute(*tasks))
        target_kind = infer_target_kind(sample, sample.sum(axis=1), column_names, detect_labels)
    return np.arange(y.shape[1]) if column_names is None else column_names, target_kind


def _find_block_classes(y: Any) -> Array:
    """Return the sorted distinct labels of one block."""
    return read_labels(y.ravel())[0]


def _sample_target_rows(y: Any, sample_weight: Any, fraction: float) -> Array:
    """Return the rows of one block of a matrix y from which the target kind is inferred.

    They are an evenly spaced `fraction` of the rows with positive weight, and the rows with the
    maximum sum, the minimum sum, the maximum value and the maximum distance from an integer.
    """
    matrix = read_finite_array(y, "y", non_negative=True)
    if (weights := read_weights(sample_weight, len(matrix))) is not None:
        matrix = matrix[weights > 0]
    if not len(matrix):
        return matrix
    row_sums = matrix.sum(axis=1)
    extreme_rows = [
        row_sums.argmax(),
        row_sums.argmin(),
        matrix.max(axis=1).argmax(),
        abs(np.round(matrix) - matrix).max(axis=1).argmax(),
    ]
    sampled_rows = select_evenly_spaced_rows(len(matrix), math.ceil(fraction * len(matrix)))
    return matrix.take(np.union1d(extreme_rows, sampled_rows), axis=0)


def _parse_block(
    parse_options: ParseOptions, X: Any, y: Any, sample_weight: Any, offset: Any, *row_labels: Any
) -> Shard:
    """Return one block as a shard."""
    design: InMemoryDesign = read_features(X, 1)
    classes = parse_options.classes
    if parse_options.dropped_columns is not None:
        check_finite_features(design)
        design = design.with_zeroed_columns(parse_options.dropped_columns)
    weights = read_weights(sample_weight, design.n_rows)
    if parse_options.target_kind is None:
        targets = Targets(len(classes), weights=weights)
    elif parse_options.target_kind == "labels":
        block_classes, codes = read_labels(y.ravel())
        y = find_label_indices(classes, block_classes).astype(np.int32)[codes]
        targets = Targets(len(classes), y, weights=weights)
    elif parse_options.target_kind == "multilabel":
        targets = replace(read_label_matrix(y, classes, is_block=True), weights=weights)
    else:
        y = read_finite_array(y, "y", non_negative=True)
        targets = read_target_matrix(y, weights, parse_options.target_kind)
    targets = replace(
        apply_class_weights(targets, classes, parse_options.class_weight),
        offset=read_offset(offset, design.n_rows, classes),
        smoothing=parse_options.label_smoothing,
    )
    row_data = {}
    if parse_options.row_label_names is not None:
        row_data = {"y": y, "sample_weight": weights}
        for name, labels in zip(parse_options.row_label_names, row_labels, strict=True):
            row_data[name] = labels.ravel()
    stored_X = design.to_stored_matrix()
    if targets.weights is None or targets.weights.all():
        return Shard(stored_X, None, targets, row_data)
    row_indices = np.flatnonzero(targets.weights)
    if not row_indices.size:
        stored_X = np.empty((0, design.n_features))
    return Shard(stored_X, row_indices, targets.take_rows(row_indices), row_data)


def _summarize_shard(design: InMemoryDesign, targets: Targets) -> Sums:
    """Check that `design` is finite, and return its statistics, class totals and maximum weight."""
    check_finite_features(design)
    has_y = targets.labels is not None or targets.probabilities is not None
    class_totals = targets.unsmoothed_class_totals if has_y else np.ones(targets.n_classes)
    return Sums([DesignStatistics.from_design(design), class_totals, [targets.get_max_weight()]])
