"""Convert a fitted model to scikit-learn objects that do not depend on softlogit."""

from collections.abc import Sequence
from copy import copy
from numbers import Real
from types import SimpleNamespace
from typing import Any

import numpy as np
from sklearn import clone, config_context
lazy from sklearn.compose import ColumnTransformer
lazy from sklearn.linear_model import LogisticRegression
lazy from sklearn.multiclass import OneVsRestClassifier
lazy from sklearn.pipeline import Pipeline
lazy from sklearn.preprocessing import FunctionTransformer, LabelBinarizer, OneHotEncoder

from softlogit.array_types import Array, FloatArray
from softlogit.inputs.coefficients import copy_feature_major
from softlogit.inputs.frames.name_alignment import find_sorting_order
from softlogit.inputs.frames.one_hot_encoding import CategoricalColumn, Encoding


def export_to_sklearn(model: Any, W: FloatArray, C: float, l1_ratio: float) -> Any:
    """Return a scikit-learn classifier or pipeline that shares no array with `model`.

    W holds the coefficients of `model` and then its intercept, with shape (n_coefs + 1, n_outputs).
    """
    # These parameters do not affect predictions. They record the penalty for a refit.
    sklearn_model = LogisticRegression(
        alpha=1 / C,
        l1_ratio=l1_ratio,
        solver="saga" if l1_ratio else "lbfgs",
        fit_intercept=model.fit_intercept,
        class_weight=getattr(model, "class_weight", None),
    )
    sklearn_model.classes_ = np.array(model.classes_)
    if (class_order := find_sorting_order(sklearn_model.classes_.tolist())) is not None:
        # scikit-learn's metrics assume sorted classes. Two classes share one column of log odds.
        sklearn_model.classes_ = sklearn_model.classes_[class_order]
        W = copy_feature_major(W, class_order) if W.shape[1] > 1 else -W
    sklearn_model.intercept_ = W[-1].copy()
    n_iter = model.result_.n_iter if hasattr(model, "result_") else 0
    sklearn_model.n_iter_ = np.array([n_iter], np.int32)
    names = getattr(model, "feature_names_in_", None)
    if model._encoding is None:
        # SciPy's sparse product copies coef_.T at every call unless it is C-contiguous.
        sklearn_model.coef_ = copy_feature_major(W[:-1]).T
        sklearn_model.n_features_in_ = len(W) - 1
        if names is not None:
            sklearn_model.feature_names_in_ = np.array(names, object)
        return sklearn_model
    encoder, terms = _build_column_transformer(model._encoding, names)
    coef_by_term = dict(zip(model._encoding.list_terms(), W[:-1], strict=True))
    reference_coef = np.zeros(W.shape[1])
    sklearn_model.coef_ = np.array([coef_by_term.get(term, reference_coef) for term in terms]).T
    sklearn_model.n_features_in_ = len(terms)
    return Pipeline([("encoder", encoder), ("model", sklearn_model)])


def export_labels_to_sklearn(model: Any, W: FloatArray) -> Any:
    """Return a `OneVsRestClassifier` for the multilabel `model`, or a pipeline that ends in one."""
    attributes = {"classes_": np.arange(W.shape[1]), "class_weight": None}
    for name in ("fit_intercept", "_encoding", "feature_names_in_"):
        attributes[name] = getattr(model, name, None)
    exported = export_to_sklearn(SimpleNamespace(**attributes), W, model.C, model.l1_ratio)
    joint_model = exported if model._encoding is None else exported["model"]
    if not isinstance(model.class_weight, Sequence) or isinstance(model.class_weight, str):
        joint_model.class_weight = copy(model.class_weight)
    classifier = OneVsRestClassifier(clone(joint_model))
    classifier.classes_ = np.array(model.classes_)
    classifier.label_binarizer_ = LabelBinarizer(sparse_output=True)
    if model.multilabel_:
        classifier.label_binarizer_.fit(np.eye(2, dtype=int)).classes_ = classifier.classes_
    else:
        classifier.label_binarizer_.fit(classifier.classes_)
    classifier.estimators_ = []
    for label in range(W.shape[1]):
        estimator = copy(joint_model)
        estimator.classes_ = np.arange(2)
        estimator.coef_ = joint_model.coef_[label : label + 1].copy()
        estimator.intercept_ = joint_model.intercept_[label : label + 1].copy()
        classifier.estimators_.append(estimator)
    for name in vars(joint_model).keys() & {"n_features_in_", "feature_names_in_"}:
        setattr(classifier, name, getattr(joint_model, name))
    if model._encoding is None:
        return classifier
    return Pipeline([("encoder", exported["encoder"]), ("model", classifier)])


def _build_column_transformer(encoding: Encoding, names: Array | None) -> tuple[Any, list[Any]]:
    """Return a fitted `ColumnTransformer` for `encoding`, and the term of each output column.

    The numeric columns come first, then the entries of the vectors, and then an indicator for every
    level.
    """
    encoded_indices = encoding.categoricals.keys() | encoding.vector_lengths.keys()
    numeric_indices = [j for j in range(len(encoding.names)) if j not in encoded_indices]
    # "passthrough" rejects a pyarrow table, which is the usual container of vectors.
    identity = FunctionTransformer(np.asarray) if encoding.vector_lengths else "passthrough"
    transformers: list[Any] = [("numbers", identity, numeric_indices)] if numeric_indices else []
    terms: list[Any] = [(j,) for j in numeric_indices]
    sample_row = np.zeros((1, len(encoding.names)), object if encoding.vector_lengths else float)
    for j, length in encoding.vector_lengths.items():
        # `np.asarray` converts a series of any library to arrays, which `np.stack` then joins.
        steps = [
            ("array", FunctionTransformer(np.asarray)),
            ("stack", FunctionTransformer(np.stack)),
        ]
        transformers.append((f"vector_{j}", Pipeline(steps), j))
        terms += [(j, entry) for entry in range(length)]
        sample_row[0, j] = np.zeros(length)
    n_numeric_transformers = len(transformers)
    for j, categorical_column in encoding.categoricals.items():
        codes = np.arange(len(categorical_column.levels))
        handle_unknown = "error" if categorical_column.is_unpenalized else "ignore"
        one_hot_encoder = OneHotEncoder(categories=[codes], handle_unknown=handle_unknown)
        transformers.append((f"factor_{j}", one_hot_encoder, [j]))
    # The training frame is not stored, so the encoder is fitted to integer codes. The levels and
    # the column names are assigned afterward.
    with config_context(transform_output="default"):
        encoder = ColumnTransformer(transformers).set_output(transform="default")
        encoder.fit(sample_row)
    for name, unfitted_encoder, (j,) in transformers[n_numeric_transformers:]:
        fitted_encoder = encoder.named_transformers_[name]
        levels = _to_category_array(encoding.categoricals[j])
        categories = [levels]
        unfitted_encoder.categories = categories
        fitted_encoder.categories = categories
        fitted_encoder.categories_ = categories
        terms += [(j, level) for level in levels.tolist()]
    if names is not None:
        encoder.feature_names_in_ = np.array(names, object)
        for name, _, column_indices in transformers:
            if isinstance(column_indices, list):  # A vector column is passed as a series.
                fitted_encoder = encoder.named_transformers_[name]
                fitted_encoder.feature_names_in_ = encoder.feature_names_in_[column_indices]
    return encoder, terms


def _to_category_array(categorical_column: CategoricalColumn) -> Array:
    """Return the levels of `categorical_column` as an array for `OneHotEncoder.categories_`.

    Numeric levels are sorted, because scikit-learn looks them up by binary search.
    """
    if all(isinstance(level, Real) for level in categorical_column.levels):
        return np.sort(np.array(categorical_column.levels))
    return np.fromiter(categorical_column.levels, object, len(categorical_column.levels))
