"""Validate user-supplied coefficients, and convert them to the kernels' feature-major layout."""

from typing import Any

import numpy as np
from scipy.sparse import issparse

from softlogit.array_types import Array, FloatArray
from softlogit.fitting.compact_array import (
    MIN_COMPACT_COLUMNS,
    CompactArray,
    allocate_sparse_rows,
    map_leading_axes,
    should_compact,
    to_dense,
)
from softlogit.fitting.preprocessing.class_mapping import to_class_rows
from softlogit.fitting.required_columns import find_required_columns
from softlogit.inputs.data.labels import find_label_indices
from softlogit.inputs.data.numeric_arrays import read_finite_array, read_float_array, to_dense_array
from softlogit.inputs.data.sparse_indices import check_sparse_indices
from softlogit.inputs.frames.one_hot_encoding import Encoding
from softlogit.inputs.problem_builder import TrainingData
from softlogit.kernels.data.dense_scan import compute_column_max_abs, copy_into
from softlogit.kernels.runtime.matrix_view import DenseView, find_common_base
from softlogit.objective.problem import Problem


def read_coefficients(W: Any, problem: Problem, dtype: Any, name: str = "W") -> FloatArray:
    """Return W, of shape (n_classes, n_features), transposed and with a zero intercept row."""
    array = read_float_array(W, name)
    shape = problem.targets.n_classes, problem.design.n_features
    if array.shape != shape:
        hint = " For two classes and one row w, pass [-w/2, w/2]." if shape[0] == 2 else ""
        raise ValueError(
            f"{name} must have shape {shape}, with a row for each class and a column for each "
            f"feature; got shape {array.shape}.{hint}"
        )
    view = DenseView(array.T)
    feature_major_coef = np.empty((shape[1] + 1, shape[0]), dtype)
    if not np.isfinite(compute_column_max_abs(view, problem.n_threads)).all():
        raise ValueError(f"{name} contains NaN or infinity; all values must be finite.")
    copy_into(feature_major_coef[:-1], view, problem.n_threads)
    feature_major_coef[-1] = 0
    return feature_major_coef


def read_initial_coef(W0: Any, problem: Problem) -> FloatArray:
    """Return W0 with shape (n_classes, n_features + 1). The intercept column of W0 is optional."""
    initial_coef = read_float_array(W0, "W0")
    if not (problem.intercept and initial_coef.shape[1:] == problem.shape[:1]):
        return read_coefficients(initial_coef, problem, np.float64, "W0").T
    W = read_coefficients(initial_coef[:, :-1], problem, np.float64, "W0")
    W[-1] = read_finite_array(initial_coef[:, -1], "W0")
    return W.T


def zero_dropped_columns(initial_coef: FloatArray, problem: Problem) -> FloatArray:
    """Return `initial_coef` with 0 for the all-zero features of `problem`.

    These include the features that an infinite penalty factor dropped.
    """
    return np.where(np.append(problem.design.column_max_abs == 0, False), 0.0, initial_coef)


def get_model_coefficients(model: Any) -> tuple[Any, FloatArray]:
    """Return the 2D `coef_` and the 1D `intercept_` of `model`, which the user may have assigned.

    An array `coef_` is not copied. A missing `intercept_` defaults to 0.
    """
    coef: Any = model.coef_ if issparse(model.coef_) else np.asarray(model.coef_)
    coef = coef.reshape(1, -1) if coef.ndim == 1 else coef
    if coef.ndim != 2 or coef.dtype.kind not in "biuf":
        raise ValueError(
            "coef_ must be a matrix of real numbers, with a row for each class; got shape "
            f"{coef.shape} and dtype {coef.dtype}."
        )
    intercept = np.asarray(getattr(model, "intercept_", 0.0), np.float64)
    if intercept.shape == coef.shape[:1]:
        return coef, intercept
    if intercept.size != 1:
        raise ValueError(
            f"intercept_ has shape {intercept.shape}, but must be a scalar or have shape "
            f"{coef.shape[:1]}, with one value per row of coef_."
        )
    return coef, np.full(coef.shape[0], intercept.item())


def read_warm_start(model: Any, data: TrainingData) -> FloatArray | None:
    """Return the coefficients of `model` aligned to `data`, or None if the features differ.

    The shape is (n_classes, n_features + 1). If the user assigned `coef_`, its rows are positional
    unless `classes_` is set, and its columns are positional unless the model has been fitted.
    """
    W = to_feature_major(*get_model_coefficients(model))
    if not np.isfinite(compute_column_max_abs(DenseView(W), data.problem.n_threads)).all():
        raise ValueError(
            "coef_ and intercept_ must be finite when warm_start=True; got NaN or infinity in "
            f"{np.count_nonzero(~np.isfinite(W))} of {W.size} entries."
        )
    is_fitted = hasattr(model, "n_features_in_")
    aligned_coef = match_levels(W, model._encoding, data.encoding) if is_fitted else W
    if aligned_coef is None or len(aligned_coef) != data.problem.shape[0]:
        return None
    classes = np.asarray(getattr(model, "classes_", data.classes))
    if max(2, W.shape[1]) != len(classes):
        raise ValueError(
            f"coef_ must have one row per class when warm_start=True; got {W.shape[1]} rows for "
            f"{len(classes)} classes. Set classes_ to the labels of its rows."
        )
    if (columns := find_required_columns(data.problem)) is None:
        initial_coef = match_classes(aligned_coef, classes, data.classes)
        return zero_dropped_columns(initial_coef, data.problem)
    columns = columns[data.problem.design.column_max_abs[columns] > 0]
    rows = match_classes(aligned_coef[np.append(columns, -1)], classes, data.classes)
    return CompactArray.from_models(rows, columns, data.problem.design.n_features).to_dense()


def to_feature_major(coef: Any, intercept: Any) -> FloatArray:
    """Return `coef.T` with `intercept` as the last row.

    If both are views of one such array, that array is returned without a copy. For a sparse `coef`
    or a `CompactArray`, only the rows of the nonzero features take memory.
    """
    if (W := find_common_base(coef, intercept)) is not None:
        return W
    if type(coef) is not np.ndarray or coef.ndim != 2:
        if issparse(coef) and coef.ndim == 2 and coef.shape[1] >= MIN_COMPACT_COLUMNS:
            check_sparse_indices(coef, "coef_")
            coef = coef.tocsr()
            columns = np.unique(coef.indices[: coef.nnz])
            coef = CompactArray(coef[:, columns].toarray(), columns, coef.shape[1])
        if isinstance(coef, CompactArray):
            W = allocate_sparse_rows((coef.n_columns + 1, len(coef.values)), len(coef.columns) + 1)
            W[coef.columns], W[-1] = coef.values.T, intercept
            return W
        coef = np.atleast_2d(to_dense_array(coef))
    W = np.empty((coef.shape[1] + 1, len(coef)))
    W[:-1], W[-1] = coef.T, intercept
    return W


def copy_feature_major(W: FloatArray, outputs: list[int] | slice = slice(None)) -> FloatArray:
    """Return a C-contiguous copy of `W[:, outputs]`. If W is wide, zero rows take no memory."""
    if not should_compact(W.T):
        return np.array(W[:, outputs], order="C")
    return to_dense(map_leading_axes(lambda rows: rows[outputs], CompactArray.from_dense(W.T))).T


def match_classes(W: FloatArray, old_classes: Array, classes: Array) -> FloatArray:
    """Return one row of the feature-major W for each of `classes`, with zeros for new classes."""
    indices = find_label_indices(old_classes, classes)
    return np.where(indices[:, None] >= 0, to_class_rows(W.T)[indices], 0.0)


def match_levels(
    W: FloatArray, old_encoding: Encoding | None, new_encoding: Encoding | None
) -> FloatArray | None:
    """Return the rows of W aligned to `new_encoding`, with zeros for new levels.

    The result is None if exactly one of the encodings is None.
    """
    if old_encoding is None or new_encoding is None:
        return W if old_encoding is new_encoding else None
    index_by_term = {term: index for index, term in enumerate(old_encoding.list_terms())}
    rows = np.array(
        [*(index_by_term.get(term, -1) for term in new_encoding.list_terms()), len(W) - 1]
    )
    return np.where(rows[:, None] >= 0, W[rows], 0.0)
