"""Compare with published tables, which are in the directory SOFTLOGIT_DATA."""

import json

import numpy as np
import pandas as pd
import pytest
from cases import get_data_directory
from numpy.testing import assert_allclose

import softlogit as sl

pytestmark = pytest.mark.skipif(get_data_directory() is None, reason="SOFTLOGIT_DATA is not set")


def load_published_case(name):
    """Return the published results for the dataset `name`, and its X, y and weights."""
    published_results = json.loads((get_data_directory() / "published.json").read_text())[name]
    table = pd.read_csv(get_data_directory() / f"{name}.csv")
    columns = pd.get_dummies(table, prefix_sep="=")
    terms = [term for term in published_results["terms"] if term != "1"]
    X = pd.DataFrame({term: columns[term.split(":")].prod(axis=1) for term in terms})
    return published_results, (
        X,
        table[published_results["response"]],
        table.get(published_results.get("weight")),
    )


def to_published_layout(model, published_results, data):
    result = sl.infer(
        model.fit(*data), *data, weight_type="frequency", reference=published_results["classes"][0]
    )
    terms = ["intercept" if term == "1" else term for term in published_results["terms"]]
    rows = result.to_frame().loc[
        pd.MultiIndex.from_product([published_results["classes"][1:], terms])
    ]
    return result, *(rows[column].to_numpy().reshape(-1, len(terms)) for column in ("coef", "se"))


@pytest.mark.parametrize(
    ("name", "precision"), [("anes96", 1e-7), ("housing", 6e-6), ("alligator", 1e-4)]
)
def test_maximum_likelihood_equals_published_table(name, precision):
    published_results, data = load_published_case(name)
    result, coef, se = to_published_layout(sl.LogisticRegression(np.inf), published_results, data)
    assert_allclose(coef, published_results["coef"], precision, precision)
    assert_allclose(se, published_results["se"], precision, precision)
    assert result.loglik == pytest.approx(published_results["loglik"], abs=max(precision, 1e-6))


def test_infinite_coefficient_matches_published_status():
    published_results, data = load_published_case("endometrial")
    with pytest.warns(sl.SeparationWarning, match="'NV'"):
        result, coef, se = to_published_layout(
            sl.LogisticRegression(np.inf), published_results, data
        )
    assert_allclose(coef[0], [value or np.inf for value in published_results["ml_coef"]], atol=1e-5)
    assert_allclose(se[0], np.array(published_results["ml_se"], float), atol=1e-5)
    assert result.loglik == pytest.approx(published_results["ml_loglik"], abs=2.5e-4)


@pytest.mark.parametrize(("name", "precision"), [("endometrial", 1e-5), ("hepatitis", 5e-3)])
def test_firth_equals_published_table(name, precision):
    published_results, data = load_published_case(name)
    result, coef, se = to_published_layout(sl.FirthLogisticRegression(), published_results, data)
    assert_allclose(coef, published_results["coef"], atol=precision)
    if "se" in published_results:
        assert_allclose(se, published_results["se"], atol=precision)
        assert result.loglik == pytest.approx(published_results["loglik"], abs=2.5e-4)


@pytest.mark.parametrize(
    ("name", "n_cells"), [("anes96", 0), ("endometrial", 13), ("hepatitis", 5)]
)
def test_separation_matches_published_kind(name, n_cells):
    result = sl.check_existence(*load_published_case(name)[1])
    assert (result.kind, result.n_cells) == ("quasi-complete" if n_cells else "none", n_cells)
