"""Compute `predict_top_k` on Dask data, one block at a time."""

from functools import partial
from typing import Any

import numpy as np

from softlogit.array_types import Array, FloatArray
from softlogit.estimators.dask_prediction import predict_array


def predict_top_k_lazily(model: Any, X: Any, k: int, offset: Any) -> tuple[Any, Any]:
    """Return the classes and the probabilities of `model.predict_top_k`, as two Dask arrays."""
    classes = np.asarray(model.classes_)
    table = predict_array(model, "_predict_top_k_table", X, offset, k)
    meta = np.empty((0, 0), classes.dtype)
    return table[:, k:].map_blocks(partial(_take_classes, classes), meta=meta), table[:, :k]


def _take_classes(classes: Array, class_indices: FloatArray) -> Array:
    return classes[class_indices.astype(np.intp)]
