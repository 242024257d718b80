"""Text and categorical columns give the same results as manually encoded indicators."""

import pickle
import tracemalloc

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from sklearn import linear_model
from sklearn.base import clone
from sklearn.feature_selection import SelectFromModel

import softlogit as sl

N = 300
rng = np.random.default_rng(0)
AREAS = ["city", "rural", "town"]
GRADES = ["low", "mid", "high"]
FRAME = pd.DataFrame(
    {
        "age": rng.normal(40, 9, N),
        "area": rng.choice(AREAS, N),
        "dose": rng.poisson(1, N),
        "grade": pd.Categorical(rng.choice(GRADES, N), ["none", *GRADES], ordered=True),
    }
)
Y = (
    np.c_[FRAME.area == "city", FRAME.dose / 2, FRAME.area == "town"] * 2 + rng.gumbel(size=(N, 3))
).argmax(1)
NAMES = ["age", *(f"area[{area}]" for area in AREAS), "dose", *(f"grade[{g}]" for g in GRADES)]
SOURCE_COLUMN_INDICES = np.array([0, 1, 1, 1, 2, 3, 3, 3])
NON_BASE_COLUMNS = [0, 2, 3, 4, 6, 7]


def encode_manually(frame):
    areas, grades = (frame[name].to_numpy(object)[:, None] for name in ("area", "grade"))
    return np.c_[frame.age, areas == AREAS, frame.dose, grades == GRADES].astype(float)


def to_polars(frame, text=pl.String):
    return pl.from_pandas(frame).cast({"area": text, "grade": pl.Enum(["none", *GRADES])})


def to_chunked_table(frame):
    """Return `frame` as a pyarrow table of two chunks with different dictionaries."""
    table_chunks = [pa.table(frame[rows]) for rows in (slice(1), slice(1, None))]
    return pa.concat_tables(
        table_chunk.set_column(1, "area", table_chunk["area"].dictionary_encode())
        for table_chunk in table_chunks
    )


X = encode_manually(FRAME)
CONVERTERS = {
    "pandas": lambda frame: frame,
    "objects": lambda frame: frame.astype({"area": object}),
    "Python's strings": lambda frame: frame.astype({"area": "string[python]"}),
    "categories": lambda frame: frame.astype({"area": "category"}),
    "sparse": lambda frame: frame.astype(dict.fromkeys(["age", "dose"], pd.SparseDtype(float, 0))),
    "pandas on Arrow": lambda frame: to_chunked_table(frame).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": to_polars,
    "polars categories": lambda frame: to_polars(frame, pl.Categorical),
    "table": pa.table,
    "chunks": to_chunked_table,
    "batch": pa.RecordBatch.from_pandas,
}
parametrize_converters = pytest.mark.parametrize("convert", CONVERTERS.values(), ids=CONVERTERS)


@parametrize_converters
def test_penalized_fit_has_one_coefficient_per_level(convert):
    model = sl.LogisticRegression().fit(convert(FRAME), Y)
    array_model = sl.LogisticRegression().fit(X, Y)

    assert model.coef_names_.tolist() == NAMES
    assert model.levels_ == {"area": AREAS, "grade": GRADES}
    assert (model.n_features_in_, model.feature_names_in_.tolist()) == (4, list(FRAME))
    assert_allclose(model.coef_, array_model.coef_, atol=1e-9)

    new_frame = FRAME[:40].assign(
        area=["town", "moon"] * 20, grade=FRAME.grade.where(Y > 0, "none")
    )
    expected = softmax(
        encode_manually(new_frame) @ array_model.coef_.T + array_model.intercept_, axis=1
    )
    assert_allclose(model.predict_proba(convert(new_frame)), expected, atol=1e-9)


@parametrize_converters
def test_unpenalized_fit_drops_first_level(convert):
    for model in (sl.LogisticRegression(np.inf), sl.FirthLogisticRegression()):
        expected = clone(model).fit(X[:, NON_BASE_COLUMNS], Y).coef_
        assert_allclose(model.fit(convert(FRAME), Y).coef_, expected, atol=1e-8)
        assert model.coef_names_.tolist() == [NAMES[j] for j in NON_BASE_COLUMNS]
        with pytest.raises(ValueError, match=r"column 'area' .* unseen levels 'moon'"):
            model.predict(convert(FRAME.assign(area="moon")))


@parametrize_converters
@pytest.mark.parametrize(
    ("column", "cause"),
    [
        ([*FRAME.area[:-1], None], "missing values, in column 'area'"),
        ([f"id{n % 280}" for n in range(N)], "nearly all distinct, in column 'area'"),
    ],
    ids=["nulls", "IDs"],
)
def test_error_names_invalid_categorical_column(convert, column, cause):
    with pytest.raises(ValueError, match=cause):
        sl.LogisticRegression().fit(convert(FRAME.assign(area=column)), Y)


def test_numeric_text_raises_unless_categorical():
    prices = pd.Series([f"{n % 60 / 4:.2f}" for n in range(N)])
    with pytest.raises(ValueError, match=r"numbers saved as text.*column 'area'"):
        sl.LogisticRegression().fit(FRAME.assign(area=prices), Y)
    with pytest.raises(ValueError, match="mixes text with values such as 2, in column 'area'"):
        sl.LogisticRegression().fit(FRAME.assign(area=[2, *FRAME.area[1:]]), Y)
    for codes in (prices.astype("category"), prices.str.replace(".", "")):
        assert len(sl.LogisticRegression().fit(FRAME.assign(area=codes), Y).levels_["area"]) == 60


def test_count_targets_allow_one_row_per_level():
    sites = pd.DataFrame({"site": [f"s{n:02}" for n in range(30)]})
    counts = rng.poisson(9, (30, 2))
    model = sl.LogisticRegression(np.inf, targets="counts").fit(sites, counts + 1)
    assert_allclose(model.predict_proba(sites)[:, 1], (counts[:, 1] + 1) / (counts.sum(1) + 2))


def test_integer_categories_are_encoded_and_matched_by_value():
    doses = FRAME[["dose"]].clip(upper=2)
    for container in (
        doses.astype("category"),
        pa.table({"dose": pa.array(doses.dose).dictionary_encode()}),
    ):
        model = sl.LogisticRegression(np.inf).fit(container, Y)
        assert model.coef_names_.tolist() == ["dose[1]", "dose[2]"]
        frequencies = pd.crosstab(doses.dose, Y, normalize="index").to_numpy()
        for new_frame in (
            pd.DataFrame({"dose": [0.0, 1.0, 2.0]}),
            pl.DataFrame({"dose": [0, 1, 2]}),
        ):
            assert_allclose(model.predict_proba(new_frame), frequencies, atol=1e-9)

    with pytest.raises(ValueError, match=r"another type.*'dose'"):
        sl.LogisticRegression().fit(container, Y).predict(doses.astype(str))
    with pytest.raises(ValueError, match="must be a data frame"):
        model.predict(doses.to_numpy())


def test_base_level_depends_on_intercept_and_weights():
    unpenalized_model = sl.LogisticRegression(np.inf)
    no_intercept_model = clone(unpenalized_model).set_params(fit_intercept=False).fit(FRAME, Y)
    assert no_intercept_model.coef_names_.tolist() == NAMES[:5] + NAMES[6:]
    assert_allclose(
        no_intercept_model.predict_proba(FRAME),
        unpenalized_model.fit(FRAME, Y).predict_proba(FRAME),
        atol=1e-9,
    )
    is_included = (FRAME.area != "city").to_numpy()
    subset_model = clone(unpenalized_model).fit(FRAME[is_included], Y[is_included])
    assert_allclose(
        unpenalized_model.fit(FRAME, Y, is_included).coef_, subset_model.coef_, atol=1e-8
    )


def test_penalty_factor_applies_to_all_levels_of_column():
    factors = {"grade": np.inf, "area": 0, "age": 2, "dose": 3}
    model = sl.LogisticRegression(0.1, penalty_factor=factors).fit(FRAME, Y)
    array_model = sl.LogisticRegression(0.1, penalty_factor=[2, 0, 0, 3]).fit(X[:, [0, 2, 3, 4]], Y)
    assert_allclose(model.coef_, np.c_[array_model.coef_, np.zeros((3, 3))], atol=1e-8)
    with pytest.raises(ValueError, match=r"must be \(4,\); got \(8,\)"):
        sl.LogisticRegression(penalty_factor=np.ones(8)).fit(FRAME, Y)


def test_warm_start_matches_coefficients_by_level():
    is_included = (FRAME.area != "city").to_numpy()
    model = sl.LogisticRegression(warm_start=True).fit(FRAME[is_included], Y[is_included])
    previous_coefficients = np.insert(model.coef_, 1, 0, axis=1), model.intercept_
    logits = X @ previous_coefficients[0].T + previous_coefficients[1]
    initial_objective = (
        -np.log(softmax(logits, axis=1)[np.arange(N), Y]).sum()
        + (previous_coefficients[0] ** 2).sum() / 2
    )
    assert model.fit(FRAME, Y).result_.history.objective[0] == pytest.approx(initial_objective)
    assert model.fit(X, Y).coef_names_.tolist() == [f"x{j}" for j in range(8)]
    assert model.levels_ == {}


@pytest.mark.parametrize("scoring", [None, "accuracy"])
def test_cross_validation_matches_manual_encoding(scoring):
    search = sl.LogisticRegressionCV([0.01, 1.0], cv=2, scoring=scoring)
    array_search = clone(search).fit(X, Y)
    assert_allclose(search.fit(FRAME, Y).scores_, array_search.scores_)
    assert_allclose(search.coefs_paths_, array_search.coefs_paths_, atol=1e-8)
    assert search.sparsify().score(FRAME, Y) == array_search.score(X, Y)


def test_function_results_include_level_names():
    path = sl.regularization_path(FRAME, Y, [0.3])
    assert path.feature_names.tolist() == sl.sqr(FRAME, Y, 1).coef_names.tolist() == NAMES
    assert_allclose(path.objectives, sl.regularization_path(X, Y, [0.3]).objectives)
    assert sl.gradient_descent(FRAME, Y, C=1e-4).coef_names.tolist() == NAMES
    assert sl.check_existence(FRAME.assign(copy=FRAME.area), Y).aliased.tolist() == [
        "copy[rural]",
        "copy[town]",
    ]
    model = sl.LogisticRegression().fit(FRAME, Y)
    assert_allclose(sl.hessian_extremes(FRAME, model), sl.hessian_extremes(X, model.result_))


def test_functions_without_encoding_raise_on_categoricals():
    frame = FRAME[["dose"]].astype("category")
    for call in (sl.CrossEntropy, sl.closed_form_estimate):
        with pytest.raises(ValueError, match="'dose' is text or categorical"):
            call(frame, Y)
    with pytest.raises(ValueError, match="'dose' is text or categorical"):
        sl.spectral_bounds(frame, np.zeros((3, 1)))


def test_selection_treats_categorical_as_one_group():
    model = sl.GroupSparseLogisticRegression(1, keep="dose").fit(FRAME, Y)
    array_model = sl.GroupSparseLogisticRegression(
        1, keep=4, feature_groups=SOURCE_COLUMN_INDICES
    ).fit(X, Y)
    assert_allclose(model.coef_, array_model.coef_, atol=1e-8)
    assert model.get_feature_names_out().tolist() == ["area", "dose"]
    pd.testing.assert_frame_equal(model.transform(FRAME), FRAME[["area", "dose"]])
    selected_frame = model.set_output(transform="pandas").transform(pa.table(FRAME))
    pd.testing.assert_frame_equal(selected_frame, FRAME[["area", "dose"]])

    grouped_model = sl.GroupSparseLogisticRegression(1, feature_groups=[0, 1, 2, 1]).fit(FRAME, Y)
    assert grouped_model.support_.tolist() == [False, True, False, True]


def test_bic_counts_levels_minus_one_per_categorical():
    model = sl.GroupSparseLogisticRegressionCV([2], criterion="bic").fit(FRAME, Y)
    assert_array_equal(model.selection_frequency_, [0, 1, 1, 0])
    loss = -np.log(model.predict_proba(FRAME)[np.arange(N), Y]).sum()
    assert -model.scores_[0, 0] == pytest.approx(2 * loss + np.log(N) * 2 * (1 + 2 + 1))


@pytest.mark.parametrize("C", [1.0, np.inf])
def test_sparse_encoding_matches_manual_encoding(C):
    """The frame is large enough for multiple threads. Zeros and base levels are not stored."""
    n_rows = 30_000
    levels = np.array([f"{n:02}" for n in range(30)])
    first_column = rng.choice(levels, n_rows)
    second_column = rng.choice(levels, n_rows)
    count = rng.poisson(1, n_rows)
    frame = pd.DataFrame({"first": first_column, "count": count, "second": second_column})

    model = sl.LogisticRegression(C).fit(frame[:3000], rng.integers(2, size=3000))

    coded_levels = levels[1:] if np.isinf(C) else levels
    one_hot = np.c_[
        first_column[:, None] == coded_levels, count, second_column[:, None] == coded_levels
    ]
    assert_allclose(model.decision_function(frame), one_hot @ model.coef_[0] + model.intercept_)


def test_ten_thousand_levels_are_not_densified():
    frame = pd.DataFrame({"shop": pd.Categorical(np.arange(30_000) % 10_000), "price": 1.5})
    y = rng.integers(2, size=len(frame))

    tracemalloc.start()
    sl.LogisticRegression(standardize=True).fit(frame, y).predict(frame)
    max_allocated_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert max_allocated_bytes < 20e6
    with pytest.raises(ValueError, match="got 10,000 in column 'shop'"):
        sl.GroupSparseLogisticRegression(1).fit(frame, y)


def test_pickle_stores_levels_as_builtin_types():
    model = sl.LogisticRegression(np.inf).fit(FRAME, Y)
    pickled_model = pickle.dumps(model)
    assert b"pandas" not in pickled_model
    assert b"softlogit." not in pickled_model
    assert_array_equal(pickle.loads(pickled_model).predict_proba(FRAME), model.predict_proba(FRAME))


def test_numeric_model_reads_categories_as_numbers():
    doses = FRAME[["dose"]]
    model = sl.LogisticRegression().fit(doses, Y)
    assert_array_equal(model.predict_proba(doses.astype("category")), model.predict_proba(doses))


@pytest.mark.parametrize("options", [{"C": np.inf}, {"C": 0.01, "standardize": True}])
def test_dask_frame_matches_in_memory_frame(options):
    table = FRAME.assign(y=Y, weight=1 + Y % 2).sort_values("area", ignore_index=True)
    dask_table = dd.from_pandas(table, 3)
    columns = list(FRAME)
    in_memory_model = sl.LogisticRegression(**options).fit(table[columns], table.y, table.weight)

    with dask.config.set(scheduler="sync"):
        model = clone(in_memory_model).fit(dask_table[columns], dask_table.y, dask_table.weight)
        assert model.coef_names_.tolist() == in_memory_model.coef_names_.tolist()
        assert_allclose(model.coef_, in_memory_model.coef_, atol=1e-7)
        assert_allclose(
            in_memory_model.predict_proba(dask_table[columns]),
            in_memory_model.predict_proba(table[columns]),
        )
        assert in_memory_model.score(dask_table[columns], dask_table.y) == in_memory_model.score(
            table[columns], table.y
        )


def test_polars_levels_absent_from_sample_are_encoded():
    shops = np.where(np.arange(60_000) % 1000 == 7, "rare", "common").astype(object)
    shops[[1, 59_999]] = "first", "last"
    model = sl.LogisticRegression().fit(
        pl.DataFrame({"shop": ["common", "last", "rare"]}), [0, 1, 1]
    )
    expected = (shops[:, None] == ["common", "last", "rare"]) @ model.coef_[0] + model.intercept_
    assert_allclose(model.decision_function(pl.DataFrame({"shop": shops.tolist()})), expected)


def assert_group_optimum(one_hot, y, source_column_indices, model, lasso, ridge):
    """Assert the KKT conditions of loss + sum_G (lasso_G |W_G| + ridge_G |W_G|^2 / 2)."""
    logits = one_hot @ model.coef_.T + model.intercept_
    n_outputs = len(model.coef_)
    logits = np.c_[np.zeros(len(y)), logits] if n_outputs == 1 else logits
    residuals = (softmax(logits, axis=1) - np.eye(logits.shape[1])[y])[:, -n_outputs:]
    gradient = residuals.T @ one_hot

    norms = []
    for group, (strength, shrinkage) in enumerate(zip(lasso, ridge, strict=True)):
        W, group_gradient = (
            model.coef_[:, source_column_indices == group],
            gradient[:, source_column_indices == group],
        )
        norm = np.linalg.norm(W)
        norms.append(norm)
        if norm:
            assert_allclose(
                group_gradient, -(strength / norm + shrinkage) * W, atol=1e-3 * strength
            )
        else:
            assert np.linalg.norm(group_gradient) <= strength
    assert 0 < np.count_nonzero(norms) < len(norms)

    result = model.result_
    group_norms = np.sqrt(np.bincount(result.groups, (result.coef**2).sum(axis=0)))
    assert group_norms @ result.lasso[
        np.unique(result.groups, return_index=True)[1]
    ] == pytest.approx(lasso @ norms)


@pytest.mark.parametrize("y", [Y, 1 * (Y == 0)], ids=["three classes", "two"])
@pytest.mark.parametrize(("ratio", "standardize"), [(1.0, False), (0.7, True)])
@pytest.mark.parametrize("n_shops", [2, 30])
def test_group_lasso_treats_categorical_as_one_group(y, ratio, standardize, n_shops):
    """One shop has at least 90% of the rows. With n_shops=30, the design is sparse."""
    shops = np.where(np.arange(N) % 10, 0, np.arange(N) // 10 % n_shops)
    one_hot = np.c_[X, shops[:, None] == np.arange(n_shops)]
    source_column_indices = np.append(SOURCE_COLUMN_INDICES, [4] * n_shops)
    model = sl.LogisticRegression(0.04, l1_ratio=ratio, grouped=True, standardize=standardize)

    model.set_params(tol=1e-10).fit(FRAME.assign(shop=pd.Categorical(shops)), y)

    variances = (
        np.bincount(source_column_indices, one_hot.var(axis=0)) if standardize else np.ones(5)
    )
    lasso, ridge = ratio * np.sqrt(variances) / 0.04, (1 - ratio) * variances / 0.04
    assert_group_optimum(one_hot, y, source_column_indices, model, lasso, ridge)


def test_group_lasso_paths_and_folds_treat_categorical_as_one_group():
    path = sl.regularization_path(FRAME, Y, 12, grouped=True)
    search = sl.LogisticRegressionCV(4, 3, l1_ratios=1, grouped=True, standardize=True)
    folds = search.fit(FRAME, Y).coefs_paths_.reshape(-1, 3, 9)
    assert not path.coefs[0].any()
    assert path.coefs[1].any()
    for is_active in (path.coefs.any(axis=1), folds.any(axis=1)):
        assert_array_equal(is_active[:, [1, 1, 5, 5]], is_active[:, [2, 3, 6, 7]])
        assert 0 < is_active[:, 5].mean() < 1


@pytest.mark.parametrize("area", AREAS[:2])
@pytest.mark.parametrize("model", [sl.LogisticRegression(np.inf), sl.FirthLogisticRegression()])
def test_unpenalized_fit_treats_zero_weight_level_as_unseen(model, area):
    rows = (FRAME.area != area).to_numpy()

    weighted_model = clone(model).fit(FRAME, Y, 1.0 * rows)
    subset_model = clone(model).fit(FRAME[rows], Y[rows])

    assert weighted_model.levels_ == subset_model.levels_
    table = sl.infer(weighted_model, FRAME, Y, 1.0 * rows)
    assert_allclose(table.se, sl.infer(subset_model, FRAME[rows], Y[rows]).se, 1e-6)
    with pytest.raises(ValueError, match=f"column 'area' .* unseen levels '{area}'"):
        weighted_model.predict(FRAME)


def test_scorer_accepts_zero_weight_levels_in_test_fold():
    rows = (FRAME.area != "city").to_numpy()
    split_indices = np.arange(N).reshape(2, -1)
    model = sl.LogisticRegressionCV([1.0], scoring="accuracy", penalty_factor=[1, 0, 1, 1])
    weighted_model = clone(model).set_params(cv=[split_indices]).fit(FRAME, Y, 1.0 * rows)
    subset_split_indices = np.split(np.arange(rows.sum()), [rows[split_indices[0]].sum()])
    assert_allclose(
        weighted_model.scores_,
        model.set_params(cv=[subset_split_indices]).fit(FRAME[rows], Y[rows]).scores_,
    )


def test_unselected_categorical_allows_unseen_levels():
    model = sl.GroupSparseLogisticRegression(2, C=np.inf).fit(FRAME, Y)
    assert_array_equal(model.predict_proba(FRAME.assign(grade="new")), model.predict_proba(FRAME))
    with pytest.raises(ValueError, match="got the unseen levels"):
        model.predict(FRAME.assign(area="new"))


def test_float_levels_match_across_float32_and_float64():
    float64_frame = FRAME.assign(area=FRAME.area.map({"city": 0.1, "rural": 0.2, "town": 2.0}))
    float32_frame = float64_frame.astype({"area": np.float32})
    expected = sl.LogisticRegression().fit(FRAME, Y).predict_proba(FRAME)
    for train_frame, test_frame in [(float64_frame, float32_frame), (float32_frame, float64_frame)]:
        model = sl.LogisticRegression().fit(train_frame.astype({"area": "category"}), Y)
        assert_allclose(model.predict_proba(test_frame), expected)
    model = sl.LogisticRegression(np.inf).fit(float64_frame.astype({"area": "category"}), Y)
    with pytest.raises(ValueError, match="got the unseen levels"):
        model.predict(float64_frame.assign(area=0.1 + 1e-12))


def test_predict_raises_on_different_temporal_type():
    times = pd.Series(pd.to_datetime(FRAME.dose.clip(0, 2), unit="D"))
    model = sl.LogisticRegression().fit(FRAME.assign(area=times.astype("category")), Y)
    for converted_times in (times.dt.date, times.dt.tz_localize("UTC"), times.dt.to_period("D")):
        with pytest.raises(ValueError, match="another type"):
            model.predict(FRAME.assign(area=converted_times))
    unseen_probabilities = model.predict_proba(FRAME.assign(area=times + pd.Timedelta(days=9)))
    assert_allclose(unseen_probabilities.sum(axis=1), 1)


def test_integer_categories_stay_categorical_in_polars_output():
    frame = FRAME.assign(area=pd.Categorical(pd.factorize(FRAME.area)[0]))
    selected_frame = (
        sl.GroupSparseLogisticRegression(2).set_output(transform="polars").fit_transform(frame, Y)
    )
    assert sl.LogisticRegression().fit(selected_frame, Y).levels_ == {"area": ["0", "1", "2"]}


def test_error_for_text_array_recommends_frame():
    with pytest.raises(ValueError, match="factor only in a data frame"):
        sl.LogisticRegression().fit(FRAME.to_numpy(), Y)


@pytest.mark.parametrize("labels", [Y, Y == 0])
def test_coef_norms_select_frame_columns(labels):
    X = encode_manually(FRAME)
    coef = linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-10).fit(X, labels).coef_
    norms = [np.linalg.norm(coef[:, j == SOURCE_COLUMN_INDICES]) for j in range(4)]
    selector = SelectFromModel(sl.LogisticRegression(), importance_getter="coef_norms_")
    selected_columns = FRAME.columns[norms >= np.mean(norms)]
    assert_array_equal(selector.fit(FRAME, labels).transform(FRAME), FRAME[selected_columns])
    assert_allclose(selector.estimator_.coef_norms_, norms, atol=1e-6)
    assert_allclose(selector.estimator_.sparsify().coef_norms_, norms, atol=1e-6)
    array_model = sl.LogisticRegression().fit(X, labels)
    assert_allclose(array_model.coef_norms_, np.linalg.norm(coef, axis=0), atol=1e-6)
