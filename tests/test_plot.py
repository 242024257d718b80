"""Test the functions of `softlogit.plot`."""

import matplotlib
import numpy as np
import pandas as pd
import pytest
import reference
from matplotlib import pyplot
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.stats import binomtest
from timing import measure_max_allocated_bytes

import softlogit as sl

matplotlib.use("agg")


@pytest.fixture
def data():
    X, y = reference.make_dataset(300, 4, 3, signal=2)
    yield pd.DataFrame(X, columns=["price $ in $^", "_hidden", "long " * 30, "d"]), y
    for number in pyplot.get_fignums():
        pyplot.figure(number).canvas.draw()
    pyplot.close("all")


def test_convergence_plots_gradient_norms_and_predicted_rate(data):
    result, ax = sl.gradient_descent(*data), pyplot.subplots()[1]
    assert sl.plot.convergence(result, ax) is ax
    observed_norms, predicted_norms = (line.get_ydata() for line in ax.lines)
    assert_allclose(observed_norms, result.history.gradient_norm)
    assert predicted_norms[-1] / predicted_norms[-2] == pytest.approx(result.predicted_rate)
    assert len(sl.plot.convergence(sl.GroupSparseLogisticRegression(2).fit(*data)).lines) == 1


def test_coefficient_paths_plots_every_feature(data):
    path = sl.regularization_path(*data, 20, grouped=True)
    ax = sl.plot.coefficient_paths(path, of_class=1)
    assert_allclose(sorted(line.get_ydata()[-1] for line in ax.lines), sorted(path.coefs[-1, 1]))
    assert len(sl.plot.coefficient_paths(path).get_legend().get_texts()) == 4


def test_cv_curve_plots_mean_scores(data):
    for model in (
        sl.LogisticRegressionCV(5, l1_ratios=[1, 0.5]),
        sl.GroupSparseLogisticRegressionCV(4, criterion="bic"),
    ):
        ax = sl.plot.cv_curve(model.fit(*data))
        assert_allclose(
            ax.lines[0].get_ydata().astype(float),
            model.scores_.mean(axis=0).ravel()[: len(ax.lines[0].get_xdata())],
        )


def test_odds_ratios_plots_finite_estimates_and_annotates_others(data):
    X, y = data
    X = X.assign(rare=(y == 1) & (X.d > 1), again=X.d)
    with pytest.warns(sl.SeparationWarning):
        inference = sl.infer(sl.LogisticRegression(np.inf).fit(X, y), X, y)
    ax = sl.plot.odds_ratios(inference)
    assert_allclose(ax.lines[0].get_xdata()[:4], inference.odds_ratios[0, 1:5])
    assert {text.get_text() for text in ax.texts} == {"∞", "undetermined", "aliased"}


@pytest.mark.parametrize(("formula", "sign"), [("no + yes ~ a + b", 1), ("yes + no ~ a + b", -1)])
def test_infinite_odds_ratio_is_marked_far_from_one(formula, sign):
    """The finite odds ratio is on the other side of 1, which puts 1 at the edge of its range."""
    counts = {"a": [0, 1, 0], "b": [0, 0, 1], "no": [30, 0, 90], "yes": [30, 8, 10]}
    with pytest.warns(sl.SeparationWarning):
        table = sl.multinom(formula, counts)

    wald_axes, profile_axes = (sl.plot.odds_ratios(table, method=m) for m in ("wald", "profile"))

    (annotation,) = wald_axes.texts
    low, high = np.log(wald_axes.get_xlim())
    assert annotation.get_text() == ("∞" if sign > 0 else "0")
    assert sign * np.log(annotation.xy[0]) > 0.15 * (high - low)
    assert low < np.log(annotation.xy[0]) < high
    finite_end, infinite_end = profile_axes.collections[0].get_segments()[0][::sign, 0]
    assert_allclose(np.log(finite_end), table.conf_int(method="profile")[0, 1, ::sign][0])
    assert infinite_end == profile_axes.texts[0].xy[0]
    pyplot.close("all")


@pytest.mark.parametrize("scale", [0.1, 0.3, 1, 30])
def test_odds_ratios_has_4_to_11_ticks(data, scale):
    X, y = data[0] * scale, data[1]
    ax = sl.plot.odds_ratios(sl.infer(sl.LogisticRegression(np.inf).fit(X, y), X, y))
    low, high = ax.get_xlim()
    assert 4 <= sum(low <= tick <= high for tick in ax.get_xticks()) <= 11


def test_cv_curve_has_integer_size_ticks():
    model = sl.GroupSparseLogisticRegressionCV(20, criterion="bic").fit(
        *reference.make_dataset(200, 20, 2)
    )
    assert not (sl.plot.cv_curve(model).get_xticks() % 1).any()


def test_probabilities_plots_mean_predictions(data):
    frame = data[0].assign(y=data[1], area=np.resize(["$a$", "b", "c"], 300))
    table = sl.multinom("y ~ d * area + _hidden", frame)

    ax = sl.plot.probabilities(table, "d", at={"area": "b"})
    d, P = ax.lines[2].get_data()
    assert (d[0], d[-1]) == (frame.d.min(), frame.d.max())
    assert_allclose(P[5], table.predict(frame.assign(d=d[5], area="b")).coef[2].mean())

    ax = sl.plot.probabilities(table, "area", classes=[1])
    assert_allclose(
        ax.lines[0].get_ydata()[2], table.predict(frame.assign(area="c")).coef[1].mean()
    )
    with pytest.raises(ValueError, match="variable must be one of the model's variables"):
        sl.plot.probabilities(table, "age")


def test_probabilities_has_line_for_each_level(data):
    frame = data[0].assign(y=data[1], area=np.resize(["a", "b"], 300))
    table = sl.multinom("y ~ d * area + _hidden", frame)

    ax = sl.plot.probabilities(table, "d", at={"area": ["a", "b"], "_hidden": 0}, classes=[2])
    d, P = ax.lines[1].get_data()
    assert [line.get_label() for line in ax.lines] == ["area=a", "area=b"]
    assert ax.get_title().strip() == "_hidden=0"
    assert_allclose(P[5], table.predict({"d": d[5], "area": "b", "_hidden": 0}).coef[2, 0])

    lines = sl.plot.probabilities(table, "d", by="area").lines
    subgroup = frame[frame.area == "b"].assign(d=d[5])
    assert [line.get_label() for line in lines[:3]] == ["0, area=a", "0, area=b", "1, area=a"]
    assert_allclose(lines[3].get_ydata()[5], table.predict(subgroup).coef[1].mean())


def test_calibration_plots_quantile_bins_with_wilson_intervals(data):
    X, y = data
    table = sl.infer(sl.LogisticRegression(np.inf).fit(X, y), X, y)

    ax = sl.plot.calibration(table, n_bins=4, classes=[1])

    rows = pd.DataFrame({"p": table.predict(X).coef[1], "event": y == 1})
    bins = rows.groupby(pd.qcut(rows.p, 4))
    assert_allclose(ax.lines[0].get_xydata(), bins.mean())
    intervals = [binomtest(count, 75).proportion_ci(method="wilson") for count in bins.event.sum()]
    assert_allclose(np.array(ax.collections[0].get_segments())[:, :, 1], intervals, atol=1e-12)
    with pytest.raises(ValueError, match="n_bins"):
        sl.plot.calibration(table, n_bins=0)


def test_calibration_of_counts_equals_that_of_expanded_rows(data):
    counts = pd.DataFrame({"x": range(6), "no": [9, 7, 9, 3, 4, 1], "yes": [1, 2, 8, 5, 9, 6]})
    cells = counts.melt("x", var_name="y")
    tables = (
        sl.multinom("no + yes ~ x", counts),
        sl.multinom("y ~ x", cells.loc[cells.index.repeat(cells.value)]),
    )
    count_axes, row_axes = (sl.plot.calibration(table, n_bins=4) for table in tables)
    assert_allclose(
        count_axes.collections[0].get_segments(), row_axes.collections[0].get_segments()
    )


def test_calibration_intervals_ignore_copies_within_clusters(data):
    frame = data[0].assign(y=data[1], unit=range(300))
    tables = (
        sl.multinom("y ~ d", frame, clusters="unit"),
        sl.multinom("y ~ d", pd.concat([frame] * 3), clusters="unit"),
    )
    row_axes, cluster_axes = (sl.plot.calibration(table, n_bins=3) for table in tables)
    assert_allclose(
        cluster_axes.collections[0].get_segments(), row_axes.collections[0].get_segments()
    )


@pytest.mark.parametrize("clusters_per_bin", [1, 2, 5])
def test_calibration_intervals_cover_the_mean_with_few_clusters_per_bin(data, clusters_per_bin):
    rng = np.random.default_rng(0)
    n_bins, covered = 20, []
    units = np.arange(n_bins * clusters_per_bin).repeat(100)
    for _ in range(4):
        # Each cluster has its own probability, with a mean of 0.5.
        y = rng.random(len(units)) < rng.uniform(0.1, 0.9, units.max() + 1)[units]
        frame = pd.DataFrame({"x": units // clusters_per_bin, "y": y, "unit": units})
        ax = sl.plot.calibration(sl.multinom("y ~ x", frame, clusters="unit"), n_bins=n_bins)
        low, high = np.array(ax.collections[0].get_segments())[:, :, 1].T
        covered.extend((low < 0.5) & (high > 0.5))
    assert np.mean(covered) > 0.85


def test_calibration_with_frequency_weights_equals_that_of_repeated_rows(data):
    rng = np.random.default_rng(0)
    X, Y, counts = data[0].to_numpy(), rng.dirichlet([2, 2], 300), rng.integers(1, 9, 300)
    segments = []
    for arguments in ((X, Y, counts), (X.repeat(counts, 0), Y.repeat(counts, 0))):
        model = sl.LogisticRegression(np.inf).fit(*arguments)
        table = sl.infer(model, *arguments, weight_type="frequency")
        segments.append(sl.plot.calibration(table, n_bins=3).collections[0].get_segments())
    assert_allclose(*segments, rtol=1e-6)


def test_plots_of_hashed_features_allocate_only_the_used_columns(data):
    y = np.arange(90) % 30
    X = sparse.csr_array((np.ones(90), (np.arange(90), 1000 * (y % 3) + 7)), shape=(90, 2**18))
    path, model = sl.regularization_path(X, y, 3, l1_ratio=0), sl.LogisticRegression().fit(X, y)
    path_axes, model_axes = pyplot.subplots(2)[1]

    def draw_plots():
        sl.plot.coefficient_paths(path, path_axes)
        sl.plot.selected_features(model, model_axes)

    assert measure_max_allocated_bytes(draw_plots) < model.coef_.nbytes / 2
    assert {line.get_label() for line in path_axes.lines} == {"x7", "x1007", "x2007"}
    assert {text.get_text() for text in model_axes.get_yticklabels()} == {"x7", "x1007", "x2007"}


def test_selected_features_plots_all_labels_of_a_multilabel_model(data):
    X, y = data
    model = sl.MultilabelLogisticRegression().fit(X, y[:, None] == np.arange(3))
    image_values = sl.plot.selected_features(model).images[0].get_array()
    assert_allclose(np.sort(image_values, axis=0), np.sort(model.coef_.T, axis=0))


def test_probabilities_draws_only_distinguishable_lines(data):
    frame = data[0].assign(y=data[1], group=np.arange(300) % 7)
    table = sl.multinom("y ~ d + C(group)", frame)
    assert sl.plot.probabilities(table, "d", at={"d": 0.5}).lines[0].get_marker() == "o"
    assert len(sl.plot.probabilities(table, "d", by="group", classes=1).lines) == 7
    with pytest.raises(ValueError, match="got 3 classes and 7 lines"):
        sl.plot.probabilities(table, "d", by="group")


def test_probabilities_annotates_inestimable_levels():
    counts = {"area": ["city", "town"], "no": [5, 9], "yes": [4, 0]}
    with pytest.warns(sl.SeparationWarning):
        table = sl.multinom("no + yes ~ area", counts)
    (annotation,) = sl.plot.probabilities(table, "area").texts
    assert (annotation.get_text(), annotation.get_position()[0]) == ("separated", 1)
    with pytest.raises(ValueError, match="all are 'separated'"):
        sl.plot.probabilities(table, "area", at={"area": ["town"]})


def test_selected_features_plots_nonzero_coefficients(data):
    model = sl.GroupSparseLogisticRegression(2).fit(*data)
    image_values = sl.plot.selected_features(model).images[0].get_array()
    assert_allclose(np.sort(image_values, axis=0), np.sort(model.coef_.T[model.support_], axis=0))


def test_truncated_labels_are_distinct(data):
    labels = np.array([f"a class whose name has {k} in the middle of it" for k in range(3)])
    ax = sl.plot.selected_features(sl.LogisticRegression().fit(data[0], labels[data[1]]))
    texts = {label.get_text() for label in ax.get_xticklabels()}
    assert len(texts) == 3
    assert max(map(len, texts)) <= 32


def test_odds_ratios_accepts_array_of_classes(data):
    table = sl.infer(sl.FirthLogisticRegression().fit(*data), *data)
    legend = sl.plot.odds_ratios(table, classes=table.classes[::-1]).get_legend()
    assert len(legend.get_texts()) == len(table.classes)


@pytest.mark.parametrize("name", sl.plot.__all__)
def test_invalid_plot_argument_raises(name):
    extra_arguments = ["x0"] if name == "probabilities" else []
    with pytest.raises(ValueError, match=r"must be .*; got a LogisticRegression"):
        getattr(sl.plot, name)(sl.LogisticRegression(), *extra_arguments)


@pytest.mark.parametrize("labels", [["bus", "car", "train"], [0, 1, 2]])
def test_classes_may_be_one_label(data, labels):
    frame = pd.DataFrame({"x": data[0].d, "y": np.array(labels)[data[1]]})
    table = sl.multinom("y ~ x", frame)

    (line,) = sl.plot.probabilities(table, "x", at={"x": [0, 1]}, classes=labels[1]).lines

    assert_allclose(line.get_ydata(), table.margins({"x": [0, 1]}).coef[1])
    with pytest.raises(ValueError, match="classes must have at least one of"):
        sl.plot.calibration(table, classes=[])
