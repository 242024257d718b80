"""Test that the limit on the number of unknowns is checked before an expensive factorization."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning

import softlogit as sl
from softlogit.analysis.existence.row_space import RowSpace

LEVEL_COUNT = 4200


@pytest.fixture
def sample_sizes(monkeypatch):
    """Return a list to which each factorization appends its number of rows."""
    sizes = []
    original_init = RowSpace.__init__

    def record_size(space, problem, rows):
        sizes.append(len(rows))
        assert problem.shape[0] < LEVEL_COUNT, "The factorization would take a minute."
        original_init(space, problem, rows)

    monkeypatch.setattr(RowSpace, "__init__", record_size)
    return sizes


def make_categorical_data(container):
    """Return one categorical feature with 2 rows for each level, and 3 classes."""
    codes = np.arange(2 * LEVEL_COUNT) % LEVEL_COUNT
    y = np.random.default_rng(0).integers(3, size=len(codes))
    if container == "frame":
        return pd.DataFrame({"factor": pd.Categorical(codes)}), y
    return sparse.csr_array((np.ones(len(codes)), (np.arange(len(codes)), codes))), y


@pytest.mark.parametrize("container", ["frame", "sparse"])
def test_existence_is_undecided_without_a_factorization(container, sample_sizes):
    existence = sl.check_existence(*make_categorical_data(container))
    assert existence.kind == "undecided"
    assert "unknowns are past the limit of 8,192" in existence.evidence
    assert sample_sizes == []


@pytest.mark.parametrize(
    "options",
    [
        {"C": np.inf},
        {"C": np.inf, "label_smoothing": 0.1},
        {"penalty_factor": np.r_[1, np.zeros(LEVEL_COUNT - 1)]},
    ],
    ids=["no_penalty", "smoothing", "penalty_factor"],
)
def test_fit_is_unverified_without_a_factorization(options, sample_sizes):
    with pytest.warns(ConvergenceWarning, match="could not be verified"):
        model = sl.LogisticRegression(**options).fit(*make_categorical_data("sparse"))
    assert model.result_.status == "unverified"
    assert sample_sizes == []


def test_firth_and_infer_raise_without_a_factorization(sample_sizes):
    X, y = make_categorical_data("sparse")
    with pytest.warns(ConvergenceWarning):
        model = sl.LogisticRegression(np.inf).fit(X, y)
    with pytest.raises(ValueError, match="The limits are 8,192"):
        sl.FirthLogisticRegression().fit(X, y)
    with pytest.raises(ValueError, match="The limits are 8,192"):
        sl.infer(model, X, y)
    assert sample_sizes == []


def test_cheap_rank_is_computed_when_its_upper_bound_exceeds_limit(sample_sizes):
    """200 copies of one column and 50 classes give 98 unknowns, with an upper bound of 9,849."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((1000, 1)).repeat(200, axis=1)
    y = np.arange(1000) % 50
    existence = sl.check_existence(X, y)
    assert (existence.kind, existence.rank) == ("none", np.linalg.matrix_rank(X) + 1)
    assert sample_sizes == [1000]
