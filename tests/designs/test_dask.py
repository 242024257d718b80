"""Test fits on Dask data, with no client and on a loopback cluster of two worker processes."""

from contextlib import nullcontext

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import reference
from dask_cluster import kill_worker_in_round, record_message_sizes
from distributed import Client
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import softlogit as sl
from softlogit import limits
from softlogit.designs import dask_reduction

FEATURES = ["a", "b", "c"]


def make_table(X, y):
    """Return a frame with the three columns of X, y, and a shuffle key with duplicates."""
    return pd.DataFrame(X, columns=FEATURES).assign(y=y, key=np.arange(len(y)) % 17)


def make_dask_data(n_rows):
    """Return a random X with 20 features and y with 3 classes, as Dask arrays of 20 chunks."""
    chunks = (n_rows // 20, -1)
    X = da.random.default_rng(0).standard_normal((n_rows, 20), chunks=chunks)
    noise = da.random.default_rng(1).gumbel(size=(n_rows, 3), chunks=chunks)
    return X, (X[:, :3] + noise).argmax(axis=1)


def assert_matches_in_memory_fit(model, X, y, sample_weight=None, offset=None):
    expected = sl.LogisticRegression(**{**model.get_params(), "tol": 1e-10})
    expected.fit(X, y, sample_weight, offset)
    assert model.result_.status == "converged"
    assert model.result_.objective == pytest.approx(expected.result_.objective, rel=1e-6)
    assert_array_equal(model.classes_, expected.classes_)
    assert_allclose(model.predict_proba(X, offset), expected.predict_proba(X, offset), atol=2e-3)


def test_fit_without_a_client_converges_to_the_optimum():
    X, y = reference.make_dataset(600)
    model = sl.LogisticRegression().fit(da.from_array(X, (50, 4)), da.from_array(y, 70))
    assert reference.Objective(X, y).compute_gap(model) < 1e-6


@pytest.mark.parametrize("operation", ["set_index", "shuffle", "sort_values"])
@pytest.mark.parametrize("has_client", [False, True])
def test_rows_stay_paired_through_a_shuffle(operation, has_client):
    """After a disk shuffle, the row order of a partition depends on thread scheduling."""
    X, y = reference.make_dataset(600, 3, 2, signal=3)
    table = make_table(X, y).assign(weight=1 + 5.0 * (X[:, 0] > 0), offset=X[:, 1] ** 2)

    def get_fit_arguments(frame):
        return frame[FEATURES], frame["y"], frame["weight"], frame["offset"]

    def compute_log_loss(model, X, y, weights, offset):
        return sl.log_loss(y, model.predict_proba(X, offset), sample_weight=weights)

    options = {"n_workers": 1, "threads_per_worker": 4, "protocol": "tcp", "host": "127.0.0.1"}
    with (
        Client(processes=False, dashboard_address="127.0.0.1:0", **options)
        if has_client
        else nullcontext(),
        dask.config.set({"dataframe.shuffle.method": "disk"}),
    ):
        dask_arguments = get_fit_arguments(getattr(dd.from_pandas(table, 6), operation)("key"))
        pandas_arguments = get_fit_arguments(table)
        model = sl.LogisticRegression().fit(*dask_arguments)

        assert_matches_in_memory_fit(model, *pandas_arguments)
        assert model.score(*dask_arguments) == pytest.approx(model.score(*pandas_arguments))
        expected_loss = compute_log_loss(model, *pandas_arguments)
        assert compute_log_loss(model, *dask_arguments) == pytest.approx(expected_loss)


def test_x_and_y_must_come_from_the_same_disk_shuffle():
    X, y = reference.make_dataset(200, 3)
    model = sl.LogisticRegression()
    with dask.config.set({"dataframe.shuffle.method": "disk"}):
        frame = dd.from_pandas(make_table(X, y), 4).set_index("key")
        for arguments in (
            (frame[FEATURES], frame["y"].to_dask_array(lengths=True)),
            (frame[FEATURES].values, frame["y"].to_dask_array(lengths=True)),
            (frame[["a"]], frame["y"].compute()),
            (frame[["a"]].persist(), frame["y"]),
        ):
            with pytest.raises(ValueError, match="the same shuffle"):
                model.fit(*arguments)

        persisted_frame = frame.persist()
        array = frame.values
        for arguments in (
            (persisted_frame[FEATURES].values, persisted_frame["y"].values),
            (array[:, :3], array[:, 3].astype(int)),
            dask.compute(frame[FEATURES], frame["y"]),
        ):
            assert reference.Objective(X, y).compute_gap(model.fit(*arguments)) < 1e-6


def test_cv_estimator_scores_a_frame_by_accuracy():
    table = make_table(*reference.make_dataset(200, 3))
    model = sl.LogisticRegressionCV([1.0], scoring="accuracy").fit(table[FEATURES], table["y"])
    frame = dd.from_pandas(table, 3)
    expected = np.mean(model.predict(table[FEATURES]) == table["y"])
    assert model.score(frame[FEATURES], frame["y"]) == expected


def test_fit_on_filtered_parquet_columns_matches_in_memory_fit(tmp_path):
    table = make_table(*reference.make_dataset(300, 3)).astype({"a": "Float64"})
    table["y"] = pd.Categorical.from_codes(table["y"], ["x", "y", "z"])
    dd.from_pandas(table, 3).to_parquet(tmp_path)
    frame, table = (source[source.key > 3] for source in (dd.read_parquet(tmp_path), table))
    model = sl.LogisticRegression().fit(frame[["a", "b"]], frame[["y"]])
    assert_matches_in_memory_fit(model, table[["a", "b"]], table["y"])


def test_invalid_input_raises_the_same_errors_as_in_memory():
    X, y = reference.make_dataset(200, 3)
    table = make_table(X, y)
    features = table[FEATURES]
    reversed_y = table["y"][::-1]
    frame = dd.from_pandas(features, 3)
    array = da.from_array(X, 70)
    frame_with_nan = dd.from_pandas(features.assign(b=np.where(y, 1, np.nan)), 3)
    model = sl.LogisticRegression().fit(features, y)
    fit = sl.LogisticRegression().fit
    call_by_message = {
        "index of y": lambda: fit(frame, reversed_y),
        "index of sample_weight": lambda: model.score(
            frame, y, dd.from_pandas(reversed_y, 2, sort=False)
        ),
        "index of offset": lambda: model.predict(frame, features[::-1]),
        "y has masked": lambda: fit(array, np.ma.masked_equal(y, 1)),
        "sample_weight has masked": lambda: fit(array, y, np.ma.masked_equal(y, 1)),
        "missing": lambda: fit(array, pa.array([None, *y[1:].astype(str)]).dictionary_encode()),
        "NaN, in column 'b'": lambda: fit(frame_with_nan, y),
        "in column 'b'": lambda: model.predict(frame_with_nan).compute(),
        "column 'c' has type datetime": lambda: model.predict(frame.assign(c=pd.Timestamp(0))),
        "column 0 looks like IDs": lambda: fit(array, da.from_array(np.c_[:200, y], 30)),
        "X is in memory": lambda: fit(X, dd.from_pandas(table["y"], 2)),
    }
    for message, call in call_by_message.items():
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("index_start", [0, 1])
def test_pandas_y_is_paired_by_position(index_start):
    X, y = reference.make_dataset(200, 3)
    frame = dd.from_pandas(pd.DataFrame(X, columns=FEATURES), 3)
    model = sl.LogisticRegression().fit(frame, pd.Series(y, index_start + np.arange(200)))
    assert reference.Objective(X, y).compute_gap(model) < 1e-6


def test_infinite_penalty_factor_drops_the_feature():
    X, y = reference.make_dataset(200, 3)
    model = sl.LogisticRegression(penalty_factor=[1, np.inf, 1]).fit(da.from_array(X, 70), y)
    assert not model.coef_[:, 1].any()
    assert_matches_in_memory_fit(model, X, y)


def test_fit_is_bitwise_independent_of_chunk_placement(client):
    X, y = reference.make_dataset(1100, 5)
    workers = list(client.nthreads())
    coefs = []
    for worker_indices in ([0] * 11, [0, 1] * 5 + [0], [1, 1, 1, 0, 0, 1, 0, 0, 0, 0, 1]):
        futures = [
            client.submit(np.array, rows, workers=workers[worker_index], pure=False)
            for rows, worker_index in zip(np.split(X, 11), worker_indices, strict=True)
        ]
        X_dask = da.concatenate([da.from_delayed(future, (100, 5), float) for future in futures])
        coefs.append(sl.LogisticRegression().fit(X_dask, y).coef_)
    assert_array_equal(coefs[1], coefs[0])
    assert_array_equal(coefs[2], coefs[0])


def test_fits_that_occupy_every_worker_thread_do_not_deadlock(client):
    def fit_model(X, y):
        return sl.LogisticRegression().fit(da.from_array(X, 70), y)

    X, y = reference.make_dataset()
    futures = [
        client.submit(fit_model, X, y, workers=worker, pure=False) for worker in client.nthreads()
    ]
    for future in futures:
        assert reference.Objective(X, y).compute_gap(future.result(timeout=120)) < 1e-6


@pytest.mark.parametrize("C", [1.0, np.inf])
@pytest.mark.parametrize("solver", ["newton", "quasi-newton"])
@pytest.mark.parametrize(("n_rows", "n_classes"), [(900, 2), (60_000, 4)])
def test_fit_converges_on_sorted_and_uneven_chunks(client, n_rows, n_classes, solver, C):
    X, y = reference.make_dataset(n_rows, 8, n_classes, signal=2)
    X = X[np.argsort(y)] * np.logspace(-2, 2, 8) + np.eye(8)[5] * 1e6
    y = np.sort(y)
    chunk_lengths = (0, 1, n_rows // 3, 0, n_rows - 1 - n_rows // 3 - 50, 50)

    model = sl.LogisticRegression(C, solver=solver)
    model.fit(da.from_array(X, (chunk_lengths, 8)), da.from_array(y, 377))

    assert reference.Objective(X, y, C).compute_gap(model) < 1e-6
    assert model.result_.status == "converged"


@pytest.mark.parametrize("class_weight", [None, "balanced", {0: 0.0, 1: 3.0}])
@pytest.mark.parametrize("target_kind", ["labels", "counts", "probabilities"])
def test_weights_offsets_and_soft_labels_match_in_memory_fit(client, target_kind, class_weight):
    X, labels = reference.make_dataset(400, 5, 4)
    rng = np.random.default_rng(0)
    counts = np.eye(4)[labels] + (np.arange(400) > 200)[:, None] * rng.poisson(1, (400, 4))
    probabilities = counts / counts.sum(axis=1, keepdims=True)
    y = {"labels": labels, "counts": counts, "probabilities": probabilities}[target_kind]
    weights = rng.integers(0, 9, 400) * (np.arange(400) >= 100)
    offset = rng.random((400, 4))
    X_dask = da.from_array(X, 100)
    dask_arguments = X_dask, da.from_array(y, 90), weights, da.from_array(offset, 150)

    model = sl.LogisticRegression(class_weight=class_weight, label_smoothing=0.1)
    model.fit(*dask_arguments)

    assert_matches_in_memory_fit(model, X, y, weights, offset)
    assert_allclose(model.predict_proba(X_dask, offset).compute(), model.predict_proba(X, offset))
    assert model.score(*dask_arguments) == pytest.approx(model.score(X, y, weights, offset))


def test_sparse_chunks_match_in_memory_fit(client):
    X = sparse.random_array((40_000, 300), density=0.02, format="csr", rng=np.random.default_rng(0))
    logits = X @ np.random.default_rng(0).standard_normal((300, 3))
    y = (logits + np.random.default_rng(1).gumbel(size=(40_000, 3))).argmax(axis=1)
    chunks = [dask.delayed(X[start : start + 10_000]) for start in range(0, 40_000, 10_000)]
    X_dask = da.concatenate(
        [da.from_delayed(chunk, (10_000, 300), meta=sparse.csr_matrix((0, 0))) for chunk in chunks]
    )

    model = sl.LogisticRegression().fit(X_dask, y)

    assert_matches_in_memory_fit(model, X, y)
    assert_array_equal(model.predict(X_dask).compute(), model.predict(X))


def test_fit_and_predict_accept_a_frame_of_unknown_length(client):
    X, y = reference.make_dataset(900, 3)
    table = make_table(X, np.array(["x", "y", "z"])[y]).assign(id=np.arange(900))
    frame, table = (source[source.id > 200] for source in (dd.from_pandas(table, 6), table))

    model = sl.LogisticRegression().fit(frame[FEATURES], frame.y)

    assert list(model.feature_names_in_) == FEATURES
    assert_matches_in_memory_fit(model, table[FEATURES], table.y)
    for method in ("predict", "predict_proba", "predict_log_proba", "decision_function"):
        actual = getattr(model, method)(frame[FEATURES])
        assert isinstance(actual, dd.Series if method == "predict" else dd.DataFrame)
        assert_matches = assert_array_equal if method == "predict" else assert_allclose
        assert_matches(actual.compute(), getattr(model, method)(table[FEATURES]))
    with pytest.raises(ValueError, match="feature names"):
        model.predict(frame[["b", "a", "c"]])


@pytest.mark.parametrize("n_classes", [2, 3])
def test_loss_spectrum_and_gradient_descent_accept_dask_arrays(client, n_classes):
    X, y = reference.make_dataset(500, 4, n_classes)
    X = np.c_[X, X[:, 0]]
    X_dask = da.from_array(X, 120)
    weights = np.arange(500) % 3
    W = np.random.default_rng(0).standard_normal((n_classes, 5))
    value, gradient = reference.compute_loss_and_gradient(
        X, reference.to_target_matrix(y), W, weights
    )
    hessian = reference.compute_hessian(X, W, weights)

    loss = sl.CrossEntropy(X_dask, y, weights)
    assert loss.value(W) == pytest.approx(value)
    assert_allclose(loss.value_and_gradient(W)[1], gradient)
    assert_allclose(loss.hessian(W), hessian, atol=1e-10)
    assert_allclose(loss.hessian_product(W, W).ravel(), hessian @ W.ravel())

    actual, expected = (sl.spectral_bounds(data, W, weights) for data in (X_dask, X))
    assert_allclose(
        actual.lambda_min + actual.lambda_max, expected.lambda_min + expected.lambda_max
    )

    actual, expected = (
        sl.gradient_descent(data, y, step="optimal", tol=1e-6) for data in (X_dask, X)
    )
    assert_allclose(actual.coef, expected.coef, atol=1e-5)


def test_separation_is_detected_in_rows_outside_the_sample(client):
    X, y = reference.make_dataset(30_000, 3)
    rare_rows = [7001, 7002, 22_223]
    X[:, 2] = 0
    X[rare_rows, 2] = 1
    y[rare_rows] = [0, 1, 2]
    model = sl.LogisticRegression(np.inf).fit(da.from_array(X, 8000), y)
    assert (model.existence_.exists, model.existence_.rank) == (True, 4)

    y[rare_rows] = 0
    with pytest.raises(ValueError, match="separated"):
        model.fit(da.from_array(X, 8000), y)


def test_unsupported_calls_and_invalid_arrays_raise(client):
    X, y = reference.make_dataset()
    for function in (
        sl.FirthLogisticRegression().fit,
        sl.check_existence,
    ):
        with pytest.raises(ValueError, match="does not support Dask"):
            function(da.from_array(X), y)
    X[150, 1] = np.nan
    with pytest.raises(ValueError, match="NaN, in column 1"):
        sl.LogisticRegression().fit(da.from_array(X, 60), y)
    with pytest.raises(ValueError, match="inconsistent"):
        sl.LogisticRegression().fit(da.from_array(X, 60), y[1:])


def test_message_size_does_not_grow_with_the_row_count(client, monkeypatch):
    message_sizes, message_sizes_by_fit = record_message_sizes(monkeypatch), []
    monkeypatch.setattr(dask_reduction, "FAN_IN", 2)
    monkeypatch.setattr(limits, "MAX_SUBSAMPLE_COPY_ENTRIES", 50_000)
    for n_rows in (50_000, 500_000):
        assert sl.LogisticRegression().fit(*make_dask_data(n_rows)).result_.status == "converged"
        message_sizes_by_fit.append(message_sizes.copy())
        message_sizes.clear()

    small_fit_sizes, large_fit_sizes = message_sizes_by_fit
    assert max(large_fit_sizes) < 1.1 * max(small_fit_sizes) < 50_000 * 10
    assert np.median(large_fit_sizes) < 1.1 * np.median(small_fit_sizes) < 10_000


def test_fit_recovers_from_a_killed_worker(client):
    X, y = make_dask_data(100_000)
    with kill_worker_in_round(client, 4):
        model = sl.LogisticRegression().fit(X, y)
    assert reference.Objective(*dask.compute(X, y)).compute_gap(model) < 1e-6


@pytest.mark.parametrize("classes", [["a", "b", "c"], [0, 1, 2], [False, True]])
@pytest.mark.parametrize("is_dask_frame", [False, True])
def test_columns_that_name_the_classes_are_matched_by_name(client, classes, is_dask_frame):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((300, 4))
    offset = 2 * rng.standard_normal((300, len(classes)))
    codes = (offset + X[:, : len(classes)] + rng.gumbel(size=offset.shape)).argmax(axis=1)
    y = np.array(classes)[codes]
    X_dask = da.from_array(X, 70)

    def make_rotated_frame(matrix):
        frame = pd.DataFrame(np.roll(matrix, 1, axis=1), columns=np.roll(classes, 1).tolist())
        return dd.from_pandas(frame, npartitions=3) if is_dask_frame else frame

    offset_frame = make_rotated_frame(offset)
    indicator_frame = make_rotated_frame(np.eye(len(classes))[codes])
    model = sl.LogisticRegression().fit(X_dask, y, offset=offset_frame)

    assert_matches_in_memory_fit(model, X, y, None, offset)
    actual = model.predict_proba(X_dask, offset_frame).compute()
    assert_allclose(actual, model.predict_proba(X, offset))
    accuracy = np.mean(model.predict(X, offset) == y)
    assert model.score(X_dask, indicator_frame, offset=offset_frame) == pytest.approx(accuracy)


def test_score_rejects_columns_that_are_not_the_classes(client):
    X, y = reference.make_dataset(200, n_classes=3)
    model = sl.LogisticRegression().fit(X, np.array(["a", "b", "c"])[y])
    with pytest.raises(ValueError, match="y has the columns"):
        model.score(da.from_array(X, 70), pd.DataFrame(np.eye(3)[y], columns=["c", "b", "x"]))
