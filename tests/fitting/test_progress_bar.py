"""Each verbose call shows one bar, whose position follows the work that is done."""

from types import SimpleNamespace

import numpy as np
import pytest
import reference
from numpy.testing import assert_array_equal

import softlogit as sl
from softlogit.fitting import progress_bar


@pytest.fixture
def bars(monkeypatch):
    """Return a list with the percentages and texts of every update of each bar."""
    records = []

    class RecordingDisplay(progress_bar.tqdm):
        def __init__(self, **options):
            super().__init__(**options)
            self.record = SimpleNamespace(percentages=[], texts=[])
            records.append(self.record)

        def update(self, increment):
            super().update(increment)
            self.record.percentages.append(self.n)
            self.record.texts.append(self.postfix or "")

    monkeypatch.setattr(progress_bar, "tqdm", RecordingDisplay)
    return records


def assert_one_steady_bar(bars, max_deviation):
    """Assert that the only bar is within `max_deviation` percentage points of linear progress."""
    [bar] = bars
    *percentages, last_percentage = bar.percentages
    assert percentages == sorted(percentages)
    assert max(percentages) < last_percentage == 100
    uniform_percentages = np.linspace(0, 100, len(percentages) + 1)[1:]
    assert abs(percentages - uniform_percentages).max() <= max_deviation


@pytest.mark.parametrize("options", [{"l1_ratio": 1}, {"l1_ratio": 1, "grouped": True}, {}])
def test_bar_of_single_fit_follows_iterations(bars, options):
    X, y = reference.make_dataset(700, 600, 3, signal=3)

    sl.LogisticRegression(10, verbose=1, **options).fit(X, y)

    assert_one_steady_bar(bars, max_deviation=40)
    assert "objective" in bars[0].texts[-1]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("signal", [1, 100])
def test_unpenalized_fit_has_one_bar_and_matches_quiet_fit(bars, signal):
    X, y = reference.make_dataset(60, 4, 3, signal=signal)

    model = sl.LogisticRegression(np.inf, verbose=1).fit(X, y)

    assert [bar.percentages[-1] for bar in bars] == [100]
    assert_array_equal(model.coef_, sl.LogisticRegression(np.inf).fit(X, y).coef_)


@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_path_bar_counts_fits_and_matches_quiet_path(bars, l1_ratio):
    X, y = reference.make_dataset()
    options = {"Cs": [1, 0.01, 10, 0.1], "l1_ratio": l1_ratio}

    path = sl.regularization_path(X, y, verbose=1, **options)

    assert_one_steady_bar(bars, max_deviation=2)
    assert bars[0].texts[:2] == ["fit 1/4, C=0.01", "fit 2/4, C=0.1"]
    quiet_path = sl.regularization_path(X, y, **options)
    for name in ("rows", "statuses", "objectives", "gaps", "n_iter"):
        assert_array_equal(getattr(path, name), getattr(quiet_path, name), strict=True)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"Cs": 3, "l1_ratios": [0, 1]},
        {"Cs": [0.01, 0.1, 1, 100], "scoring": "neg_brier_score"},
    ],
)
def test_cross_validation_has_one_bar_with_best_C_and_score(bars, options):
    X, y = reference.make_dataset(n_classes=2, signal=2)

    model = sl.LogisticRegressionCV(verbose=1, **options).fit(X, y)

    assert_one_steady_bar(bars, max_deviation=25)
    best_score = model.scores_.mean(axis=0).max()
    expected_text = f"refit at C={model.C_:.3g}, best score {best_score:.4g} at C={model.C_:.3g}"
    assert bars[0].texts[-1] == expected_text
    assert_array_equal(model.scores_, sl.LogisticRegressionCV(**options).fit(X, y).scores_)


def test_size_cross_validation_has_one_bar_with_best_size(bars):
    X, y = reference.make_dataset(signal=3)

    model = sl.GroupSparseLogisticRegressionCV(6, verbose=1).fit(X, y)

    assert_one_steady_bar(bars, max_deviation=5)
    assert bars[0].texts[-1].endswith(f"at size {model.n_features_}")


def test_size_selection_by_criterion_has_one_bar(bars):
    X, y = reference.make_dataset(signal=3)

    sl.GroupSparseLogisticRegressionCV(6, criterion="bic", verbose=1).fit(X, y)

    assert_one_steady_bar(bars, max_deviation=2)
    assert "size 6, objective" in bars[0].texts[-1]


def test_subset_search_shows_steps_without_percentage(capsys):
    sl.GroupSparseLogisticRegression(3, verbose=1).fit(*reference.make_dataset())

    output = capsys.readouterr().err
    assert output.count("\n") == 1
    assert "objective" in output
    assert "%" not in output


def test_bar_of_failed_call_is_not_completed(bars):
    def raise_error(model, X, y):
        raise KeyboardInterrupt

    model = sl.LogisticRegressionCV(scoring=raise_error, verbose=1)

    with pytest.raises(KeyboardInterrupt):
        model.fit(*reference.make_dataset())

    assert 0 < bars[0].percentages[-1] < 50
