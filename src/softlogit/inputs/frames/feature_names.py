"""Store the column names of X on a model, and check them at prediction."""

from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted, validate_data

from softlogit.designs.dense import DenseDesign
from softlogit.designs.sparse import SparseDesign
from softlogit.inputs.data.features import read_features
from softlogit.inputs.distributed.partitions import get_meta
from softlogit.inputs.frames.dataframes import get_column_names, wrap_frame
from softlogit.inputs.frames.one_hot_encoding import Encoding
from softlogit.inputs.problem_builder import TrainingData


def get_feature_names(X: Any) -> list[str] | None:
    """Return the column names of X if they are all strings, or None if none is.

    A mix of strings and other types raises a TypeError, as in scikit-learn.
    """
    names = None if isinstance(X, np.ndarray) else get_column_names(X, "X")
    if names is None or str not in (types := set(map(type, names))):
        return None
    if len(types) > 1:
        non_string_name = next(name for name in names if type(name) is not str)
        raise TypeError(
            "Feature names are only supported if all input features have string names, but X has "
            f"the column {non_string_name!r} among them. Use X.columns = X.columns.map(str)."
        )
    return names


def store_feature_metadata(model: Any, X: Any, data: TrainingData) -> None:
    """Set or delete `n_features_in_`, `feature_names_in_` and `_encoding` on `model`."""
    if data.encoding is None:
        vars(model).pop("_encoding", None)
        model.n_features_in_ = data.problem.design.n_features
    else:
        model._encoding = data.encoding
        model.n_features_in_ = len(data.encoding.names)
    if (names := get_feature_names(X)) is None:
        vars(model).pop("feature_names_in_", None)
    else:
        model.feature_names_in_ = np.array(names, object)


def check_fitted(model: Any, attribute: str) -> None:
    """Call scikit-learn's slower `check_is_fitted` only if `model` lacks `attribute`."""
    if not hasattr(model, attribute):
        check_is_fitted(model, attribute)


def check_columns(model: Any, X: Any, n_features: int | None = None) -> None:
    """Call scikit-learn's slower `validate_data` only if the columns of X differ from `model`'s."""
    fitted_names = getattr(model, "feature_names_in_", None)
    has_same_names = get_feature_names(X) == (None if fitted_names is None else list(fitted_names))
    if not (has_same_names and n_features == getattr(model, "n_features_in_", n_features)):
        validate_data(model, wrap_frame(get_meta(X), "X"), reset=False, skip_check_array=True)


def read_prediction_design(
    model: Any, X: Any, n_threads: int, for_logits: bool = False
) -> DenseDesign | SparseDesign:
    """Return the design for X, after checking its columns and applying the encoding of `model`."""
    encoding: Encoding | None = model._encoding
    if encoding is None:
        design = read_features(X, n_threads, for_logits)
        check_columns(model, X, design.n_features)
        return design
    if (names := get_column_names(X, "X")) is not None:
        check_columns(model, X, len(names))
    return encoding.build_design(X, n_threads, for_logits=for_logits)
