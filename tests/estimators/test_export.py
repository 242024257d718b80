"""Test `to_sklearn`, and the conversion of its result by skops and skl2onnx."""

import datetime
import json
import os
import pickle
import subprocess

import numpy as np
import pandas as pd
import polars as pl
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import config_context, linear_model
from sklearn.base import clone

import softlogit as sl

X, y = reference.make_dataset(120, 4, 3)
X = X * [1, 10, 0.1, 1] + [0, 5, 0, 0]
NUMERIC_FRAME = pd.DataFrame(X, columns=list("abcd"))
rng = np.random.default_rng(0)
MIXED_FRAME = pd.DataFrame(
    {
        "area": rng.choice(["town", "city", "rural"], len(y)),
        "age": X[:, 0],
        "ward": pd.Categorical(rng.choice([3, 1, 2], len(y)), [3, 1, 2]),
        "income": X[:, 1],
    }
)
MODELS = [
    sl.LogisticRegression(0.1, standardize=True),
    sl.LogisticRegression(np.inf, fit_intercept=False),
    sl.LogisticRegression(penalty="l1", alpha=3),
    sl.LogisticRegressionCV(2, 2, use_legacy_attributes=True),
    sl.LogisticRegressionCV(2, 2, refit=False),
    sl.GroupSparseLogisticRegression(2),
    sl.GroupSparseLogisticRegressionCV(4, criterion="bic"),
    sl.FirthLogisticRegression(),
]


def assert_same_predictions(model, X):
    pickle_bytes = pickle.dumps(model.to_sklearn())
    assert b"softlogit" not in pickle_bytes
    exported_model = pickle.loads(pickle_bytes)
    for method in ("decision_function", "predict_proba"):
        assert_allclose(getattr(exported_model, method)(X), getattr(model, method)(X), atol=1e-12)
    assert_array_equal(exported_model.predict(X), model.predict(X), strict=True)
    return exported_model


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("labels", [y, y == 0])
def test_export_of_every_estimator_preserves_predictions(model, labels):
    exported_model = assert_same_predictions(clone(model).fit(NUMERIC_FRAME, labels), NUMERIC_FRAME)
    assert type(exported_model) is linear_model.LogisticRegression
    assert exported_model.feature_names_in_.tolist() == list("abcd")
    pipeline = assert_same_predictions(clone(model).fit(MIXED_FRAME, labels), MIXED_FRAME)
    assert pipeline.feature_names_in_.tolist() == list(MIXED_FRAME)


@pytest.mark.parametrize(
    "labels",
    [
        np.array(list("zyx"))[y],
        pd.Categorical.from_codes(y, ["low", "mid", "high"]),
        y * 2.0 - 1,
        np.datetime64("2020-01-01") + y.astype("m8[D]"),
        pd.DataFrame(np.eye(3)[y], columns=list("zxy")),
    ],
)
@pytest.mark.filterwarnings("ignore:y is a 0/1 frame")
def test_export_supports_label_types(labels):
    assert_same_predictions(sl.LogisticRegression().fit(X, labels), X)


@pytest.mark.parametrize(
    "levels",
    [
        [2.5, -1.0, 0.0],
        [True, False],
        [3, "three", 1],
        pd.interval_range(0, 3),
        pd.date_range("2020-01-01", periods=3)[::-1],
        [datetime.date(2020, 1, day) for day in (3, 1, 2)],
    ],
)
def test_export_supports_level_types(levels):
    column = pd.Categorical.from_codes(y % len(levels), levels)
    frame = pd.DataFrame({"a__b": column, "flag": X[:, 0] > 0, "count": np.arange(len(y))})
    assert_same_predictions(sl.LogisticRegression().fit(frame, y), frame)


def test_export_supports_frame_variants():
    polars_frame = pl.DataFrame({name: MIXED_FRAME[name].tolist() for name in MIXED_FRAME})
    many_levels_frame = MIXED_FRAME.assign(area=[f"area {index % 50}" for index in range(len(y))])
    for frame in (
        polars_frame,
        MIXED_FRAME.set_axis([5, 4, 1, 0], axis=1),
        MIXED_FRAME[["area"]],
        many_levels_frame,
    ):
        assert_same_predictions(sl.LogisticRegression().fit(frame, y), frame)
    with config_context(transform_output="pandas"):
        assert_same_predictions(sl.LogisticRegression().fit(MIXED_FRAME, y), MIXED_FRAME)


def test_exported_pipeline_matches_columns_by_name_and_handles_unseen_levels():
    model, unseen_frame = (
        sl.LogisticRegression().fit(MIXED_FRAME, y),
        MIXED_FRAME.assign(area="sea"),
    )
    pipeline = assert_same_predictions(model, unseen_frame)
    assert_allclose(
        pipeline.predict_proba(MIXED_FRAME.iloc[:, ::-1]), model.predict_proba(MIXED_FRAME)
    )
    assert "factor_0__area_city" in pipeline[0].get_feature_names_out()
    with pytest.raises(ValueError, match="unknown categories"):
        sl.LogisticRegression(np.inf).fit(MIXED_FRAME, y).to_sklearn().predict(unseen_frame)


def test_export_is_dense_copy_that_refits_to_same_model():
    model = sl.LogisticRegression(alpha=4, class_weight="balanced").fit(X, y)
    exported_model = model.to_sklearn()
    assert not np.shares_memory(exported_model.coef_, model.coef_)
    assert_allclose(
        exported_model.set_params(tol=1e-10, max_iter=999).fit(X, y).coef_, model.coef_, 1e-4
    )
    exported_model = assert_same_predictions(model.sparsify(), sparse.csr_array(X))
    assert isinstance(exported_model.coef_, np.ndarray)


def test_export_raises_for_offset_or_unfitted_model():
    with pytest.raises(ValueError, match="fitted with an offset"):
        sl.LogisticRegression().fit(X, y, offset=X[:, :3]).to_sklearn()
    with pytest.raises(ValueError, match="not fitted"):
        sl.LogisticRegression().to_sklearn()


@pytest.mark.parametrize("data", [NUMERIC_FRAME, MIXED_FRAME])
def test_skops_loads_export_without_trusted_types(data):
    skops = pytest.importorskip("skops.io")
    model = sl.LogisticRegression().fit(data, np.array(list("abc"))[y])
    restored_model = skops.loads(skops.dumps(model.to_sklearn()))
    assert_allclose(restored_model.predict_proba(data), model.predict_proba(data))


ONNX_SCRIPT = """
import json, numpy, onnxruntime
outputs = onnxruntime.InferenceSession("model.onnx").run(None, dict(numpy.load("inputs.npz")))
print(json.dumps([output.tolist() for output in outputs]))
"""


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.skipif(
    "ONNX_PYTHON" not in os.environ, reason="ONNX_PYTHON must name a Python with onnxruntime."
)
@pytest.mark.parametrize("labels", [np.array(list("abc"))[y], (y == 0) * 5])
@pytest.mark.parametrize("has_categoricals", [False, True])
def test_onnx_conversion_preserves_predictions(labels, has_categoricals, tmp_path):
    skl2onnx = pytest.importorskip("skl2onnx")
    if has_categoricals:
        data = MIXED_FRAME
        inputs = {name: np.array(MIXED_FRAME[name].tolist())[:, None] for name in MIXED_FRAME}
        inputs |= {name: inputs[name].astype(np.float32) for name in ("age", "income")}
    else:
        data, inputs = X, {"X": X.astype(np.float32)}
    types = skl2onnx.common.data_types
    tensor_types = {
        "f": types.FloatTensorType,
        "i": types.Int64TensorType,
        "U": types.StringTensorType,
    }
    initial_types = [
        (name, tensor_types[array.dtype.kind]([None, array.shape[1]]))
        for name, array in inputs.items()
    ]
    model = sl.LogisticRegression(l1_ratio=0.5, standardize=True).fit(data, labels)

    graph = skl2onnx.to_onnx(
        model.to_sklearn(), initial_types=initial_types, options={"zipmap": False}
    )
    (tmp_path / "model.onnx").write_bytes(graph.SerializeToString())
    np.savez(tmp_path / "inputs.npz", **inputs)
    command = [os.environ["ONNX_PYTHON"], "-c", ONNX_SCRIPT]
    predicted_labels, P = json.loads(subprocess.check_output(command, cwd=tmp_path))

    assert_allclose(P, model.predict_proba(data), atol=1e-5)
    assert_array_equal(predicted_labels, model.predict(data))
