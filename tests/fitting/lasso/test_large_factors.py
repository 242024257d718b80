"""The operation count of a group lasso on a categorical feature with many levels."""

import numpy as np
import pandas as pd
import pytest
import reference

import softlogit as sl
from softlogit.kernels.runtime.tracing import capture_trace


def make_frame(level_count, class_count):
    """Return three numeric columns that y depends on, and an unrelated categorical column."""
    numeric_X, y = reference.make_dataset(5 * level_count, 3, class_count)
    codes = np.random.default_rng(1).permutation(len(y)) % level_count
    return pd.DataFrame(numeric_X, columns=list("abc")).assign(factor=pd.Categorical(codes)), y


def compute_entry_C(X, y):
    """Estimate the C at which the categorical column enters, from the gradient without it."""
    numeric_X = X[list("abc")]
    residuals = sl.LogisticRegression().fit(numeric_X, y).predict_proba(numeric_X)
    residuals -= reference.to_target_matrix(y)
    if residuals.shape[1] == 2:
        residuals = residuals[:, 1:]
    gradient = pd.DataFrame(residuals).groupby(X["factor"].cat.codes).sum()
    return 1 / np.linalg.norm(gradient)


@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize(("solver", "level_count"), [("auto", 3000), ("newton", 200)])
def test_inactive_categorical_is_read_a_bounded_number_of_times_per_step(
    solver, level_count, class_count
):
    X, y = make_frame(level_count, class_count)
    model = sl.LogisticRegression(
        0.8 * compute_entry_C(X, y), l1_ratio=1, grouped=True, solver=solver, n_threads=1
    )

    with capture_trace() as trace:
        result = model.fit(X, y).result_

    categorical_coef_count = level_count * len(model.coef_)
    reads_per_coef = trace.work_counts["group entries read"] / categorical_coef_count
    assert result.status == "converged"
    assert not model.coef_[:, 3:].any()
    assert 1 <= reads_per_coef <= 10 * result.n_iter
