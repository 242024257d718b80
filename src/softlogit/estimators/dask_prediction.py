"""Compute the predictions and the score of a fitted model on Dask data, one block at a time."""

from collections import Counter
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from uuid import uuid4

import numpy as np
lazy import dask
lazy import pandas as pd

from softlogit.array_types import Array, FloatArray
from softlogit.inputs import options
from softlogit.inputs.data.features import read_feature_array
from softlogit.inputs.data.labels import get_class_names, to_label_list
from softlogit.inputs.data.row_alignment import check_row_count, check_row_order
from softlogit.inputs.data.scoring_targets import find_column_order, read_scoring_targets
from softlogit.inputs.data.targets import (
    MISSING_TARGET_MESSAGE,
    TARGET_KINDS,
    ZERO_WEIGHTS_MESSAGE,
    reorder_offset_columns,
)
from softlogit.inputs.distributed.partition_schema import align_columns
from softlogit.inputs.distributed.partitions import (
    PREDICT_TOKEN,
    PartitionEncoder,
    align_row_chunks,
    find_disk_shuffles,
    has_same_partitions,
    make_shuffle_error,
    to_delayed_row_blocks,
    to_row_chunked_array,
    to_single_delayed,
)
from softlogit.inputs.distributed.shards import read_classes
from softlogit.inputs.frames.dataframes import is_categorical, is_dask_frame_or_series

# It maps (model, X, y, sample_weight, offset) to the weighted sum of the rows' scores and their
# total weight.
type ScoreSum = Callable[..., tuple[float, float]]


def predict_lazily(model: Any, method: str, X: Any, offset: Any) -> Any:
    """Return `model.<method>(X, offset)` as a Dask collection with the partitions of X.

    The result is a series or frame if X is a frame, and an array if X is an array.
    """
    if is_dask_frame_or_series(X):
        return _predict_frame(model, method, X, offset)
    return predict_array(model, method, X, offset)


def predict_array(model: Any, method: str, X: Any, offset: Any, *arguments: Any) -> Any:
    """Return a Dask array with `model.<method>(block, offset, *arguments)` for each block of X."""
    if offset is None:
        X = to_row_chunked_array(X, "X", _get_encoder(model))
    else:
        X, offset = _pair_offset(model, X, offset)
    block_model = _make_block_model(model)
    empty_offset = None if offset is None else np.zeros(0)
    meta = _predict_block(np.zeros((0, X.shape[1])), empty_offset, block_model, method, *arguments)
    layout = {"drop_axis": 1} if meta.ndim == 1 else {"chunks": (X.chunks[0], meta.shape[1:])}
    keywords = {"meta": meta, "dtype": meta.dtype, **layout}
    return X.map_blocks(_predict_block, offset, block_model, method, *arguments, **keywords)


def _pair_offset(model: Any, X: Any, offset: Any) -> tuple[Any, Any]:
    """Return X and `offset` as 2-D Dask arrays with the same row chunks, in class order."""
    X, offset_array = align_row_chunks(X, None, _get_encoder(model), offset=offset)
    if np.isscalar(offset_array):
        raise ValueError(f"offset must have one row for each row of X; got {offset!r}.")
    offset_array = reorder_offset_columns(offset_array, offset, model.classes_)
    return X, offset_array[:, None] if offset_array.ndim == 1 else offset_array


def _predict_frame(model: Any, method: str, X: Any, offset: Any) -> Any:
    """Return a Dask series or frame that Dask recognizes as aligned with the frame X.

    Dask's optimizer may merge the partitions of X, so this function must not depend on the
    partition lengths.
    """
    if X.ndim != 2:
        raise ValueError(f"X must be a Dask frame or array; got {type(X).__name__}.")
    predictor = PartitionPredictor(
        _make_block_model(model), method, _get_encoder(model) or read_feature_array, X._meta
    )
    predictor.encode(X._meta)  # This validates the dtypes before anything is computed.
    if offset is None:
        arguments = []
    elif has_same_partitions(X, offset):
        predictor.offset_meta = offset._meta
        arguments = [offset]
    else:
        X_array, offset_array = _pair_offset(model, X, offset)
        if find_disk_shuffles(X_array):
            raise make_shuffle_error("offset")
        row_numbers = X.map_partitions(_make_ones, meta=(None, np.int64)).cumsum()
        arguments = [to_single_delayed(offset_array), row_numbers]
    meta = predictor.predict(X._meta, None if offset is None else np.zeros(0))
    return X.map_partitions(
        predictor, *arguments, meta=meta, enforce_metadata=False, token=PREDICT_TOKEN
    )


def _make_ones(partition: Any) -> Any:
    """Return a series of ones with the index of `partition`."""
    return pd.Series(1, partition.index, np.int64)


@dataclass
class PartitionPredictor:
    """A task that maps one partition of X to a pandas series or frame of predictions."""

    block_model: Any
    method: str
    encode: PartitionEncoder
    X_meta: Any
    offset_meta: Any = None
    """The metadata of the offset, if it has the same partitions as X."""
    token: str = field(default_factory=lambda: uuid4().hex)

    def __dask_tokenize__(self) -> str:
        return self.token

    def __call__(self, partition: Any, offset: Any = None, row_numbers: Any = None) -> Any:
        """Return the predictions for `partition`, given the matching partition of `offset`.

        If `row_numbers` is given, `offset` has the rows of all partitions, and `row_numbers` holds
        the 1-based positions of the rows of `partition` in it.
        """
        if row_numbers is not None:
            offset = offset[row_numbers.to_numpy(np.intp) - 1]
        elif offset is not None:
            check_row_count("a partition of offset", len(offset), len(partition))
            check_row_order(partition, offset=offset)
            offset = align_columns(offset, self.offset_meta, "offset")
        return self.predict(align_columns(partition, self.X_meta, "X"), offset)

    def predict(self, partition: Any, offset: Any) -> Any:
        """Return the predictions for an aligned `partition`, with its index."""
        block = self.encode(partition if len(partition) else self.X_meta)
        classes = np.asarray(self.block_model.classes_)
        if self.method == "predict":
            class_indices = _predict_block(
                block, offset, self.block_model, "_predict_class_indices"
            )
            return _to_label_series(classes).take(class_indices).set_axis(partition.index)
        values = _predict_block(block, offset, self.block_model, self.method)
        if values.ndim == 1:
            return pd.Series(values, partition.index, name="log_odds", copy=False)
        # The column names are strings, because Dask can neither write non-string names to Parquet
        # nor mix them with string names.
        columns = [str(label) for label in to_label_list(classes)]
        return pd.DataFrame(values, partition.index, columns, copy=False)


def _to_label_series(classes: Array) -> Any:
    """Return `classes` as a series whose dtype lets Dask derive a Parquet schema.

    Dask assumes that an object column holds strings, so other objects become categories.
    """
    labels = pd.Series(classes.tolist() if classes.dtype == object else classes, name="prediction")
    is_untyped = labels.dtype == object or labels.dtype.kind == "S"
    return labels.astype(object).astype("category") if is_untyped else labels


def average_over_blocks(
    sum_scores: ScoreSum, model: Any, X: Any, y: Any, sample_weight: Any, offset: Any
) -> float:
    """Return the weighted mean score of the rows of a Dask X."""
    sums = _score_blocks(sum_scores, model, X, y, sample_weight, offset)
    total_score, total_weight = np.sum(sums, axis=0)
    if not total_weight:
        raise ValueError(ZERO_WEIGHTS_MESSAGE)
    return float(total_score / total_weight)


def count_label_pairs(
    model: Any, X: Any, y: Any, sample_weight: Any, offset: Any
) -> tuple[Array, FloatArray]:
    """Return the classes of `model`, then those of y, and their weighted confusion matrix."""
    pair_weights: Counter[tuple[Any, Any]] = Counter()
    for block_weights in _score_blocks(_count_block_pairs, model, X, y, sample_weight, offset):
        pair_weights.update(block_weights)
    labels = list(dict.fromkeys([*to_label_list(model.classes_), *(y for y, _ in pair_weights)]))
    index_by_label = {label: index for index, label in enumerate(labels)}
    matrix = np.zeros((len(labels), len(labels)))
    for (true_label, predicted_index), weight in pair_weights.items():
        matrix[index_by_label[true_label], predicted_index] = weight
    return np.array(labels), matrix


def _count_block_pairs(
    model: Any, X: Any, y: Any, sample_weight: Any, offset: Any
) -> dict[tuple[Any, int], float]:
    """Return the total weight of each pair of a true label and a predicted class index."""
    predicted_indices = model._predict_class_indices(X, offset)
    classes, targets = read_scoring_targets(
        y, len(predicted_indices), sample_weight, model.targets, np.asarray(model.classes_)
    )
    if targets.labels is None:
        raise ValueError("y must hold labels for a metric of the confusion matrix on Dask data.")
    labels, n_classes = to_label_list(classes), len(classes)
    totals = np.bincount(
        n_classes * targets.labels.astype(np.intp) + predicted_indices, targets.weights
    )
    return {
        (labels[cell // n_classes], cell % n_classes): float(totals[cell])
        for cell in np.flatnonzero(totals).tolist()
    }


def _score_blocks[Score](
    compute_score: Callable[..., Score], model: Any, X: Any, y: Any, sample_weight: Any, offset: Any
) -> list[Score]:
    """Return `compute_score(model, X, y, sample_weight, offset)` for each block that has weight."""
    if y is None:
        raise ValueError(MISSING_TARGET_MESSAGE)
    block_model, y_columns = _make_block_model(model), get_class_names(y, "y")
    score_block = partial(_score_block, compute_score, is_y_categorical=is_categorical(y))
    X, y, weights, offset_array = align_row_chunks(
        X, None, _get_encoder(model), y=y, sample_weight=sample_weight, offset=offset
    )
    if y.ndim == 2 and y.shape[1] > 1:
        target_kind = options.read_choice("targets", model.targets, TARGET_KINDS)
        block_model.targets = read_classes(y, weights, target_kind, y_columns)[1]
        if y_columns is not None:
            y = y[:, find_column_order(y_columns, model.classes_, are_named=True)]
    blocks = to_delayed_row_blocks(
        X, y, weights, reorder_offset_columns(offset_array, offset, model.classes_)
    )
    delayed_model = dask.delayed(block_model)
    tasks = [dask.delayed(score_block)(delayed_model, *block) for block in blocks]
    if not (scores := [score for score in dask.compute(*tasks) if score is not None]):
        raise ValueError(ZERO_WEIGHTS_MESSAGE)
    return scores


def _get_encoder(model: Any) -> PartitionEncoder | None:
    """Return the function that one-hot encodes a partition, or None if X was all numeric."""
    return None if model._encoding is None else model._encoding.encode_partition


def _make_block_model(model: Any) -> Any:
    """Return a copy of `model` that takes encoded blocks, which have no column names.

    The copy is single-threaded, because Dask runs one block on each of its own threads.
    """
    block_model = copy(model)
    block_model.n_threads = 1
    block_model.n_jobs = None
    vars(block_model).pop("feature_names_in_", None)
    if vars(block_model).pop("_encoding", None) is not None:
        block_model.n_features_in_ = int(model._encoding.starts[-1])
    return block_model


def _predict_block(X: Any, offset: Any, model: Any, method: str, *arguments: Any) -> Array:
    """Return `model.<method>(X, offset, *arguments)` for a block X, which may have no rows."""
    predict = getattr(model, method)
    if X.shape[0]:
        return np.asarray(predict(X, offset, *arguments))
    # The model rejects an empty X, so one row of zeros provides the shape and the dtype.
    zero_offset = None if offset is None else np.zeros((1, len(model.classes_)))
    return np.asarray(predict(np.zeros((1, X.shape[1])), zero_offset, *arguments)[:0])


def _score_block[Score](
    compute_score: Callable[..., Score],
    model: Any,
    X: Any,
    y: Any,
    sample_weight: Any,
    offset: Any,
    *,
    is_y_categorical: bool,
) -> Score | None:
    """Return the result of `compute_score` for one block, or None if all its weights are 0."""
    if sample_weight is not None and not np.any(sample_weight):
        return None
    if is_y_categorical:  # The spellings of categorical labels are not checked.
        y = pd.Categorical(y.ravel())
    return compute_score(model, X, y, sample_weight, offset)
