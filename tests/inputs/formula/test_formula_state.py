"""The stored form of a formula, with and without its training rows."""

import pickle

import cloudpickle
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import softlogit as sl
from softlogit.inference.formula_variables import FormulaVariables
from softlogit.inputs.formula.design import Formula
from softlogit.inputs.formula.model_frame import read_formula, reread_formula


def make_frame():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "a": rng.normal(size=200),
            "group": rng.choice(["p", "q", "r"], 200),
            "email": [f"user{index}@example.org" for index in range(200)],
            "y": rng.integers(2, size=200),
        }
    )


def copy_formula(formula, store_data):
    return Formula.from_state(pickle.loads(pickle.dumps(formula.to_state(store_data))))


def make_scope(frame):
    shifts = pd.Series({"p": 0.0, "q": 1.0, "r": 3.0})
    return {"frame": frame, "shifts": shifts, "base": "q", "subtract": lambda v: v - frame.a.mean()}


@pytest.mark.parametrize("store_data", [False, True])
@pytest.mark.parametrize(
    "terms",
    [
        "bs(a, df=4) * C(group, Treatment(base))",
        "I(a - frame.a.mean()) + I(a * group.map(shifts))",
        "C(a > a.median()) + email.str.len()",
    ],
)
def test_restored_formula_gives_the_same_design(terms, store_data):
    frame = make_frame()
    formula = read_formula(f"y ~ {terms}", frame, make_scope(frame), "drop").formula
    expected = formula.matrix.toarray()

    restored_formula = copy_formula(copy_formula(formula, store_data), store_data)

    assert restored_formula.has_rows == store_data
    design, _ = FormulaVariables(None, restored_formula, None).build_design(frame[:5])
    assert_allclose(design.to_array(), expected[:5, 1:])
    assert_allclose(
        reread_formula(restored_formula, frame, "drop").formula.matrix.toarray(), expected
    )


@pytest.mark.parametrize(
    "terms", ["I(a - frame.a.mean())", "subtract(a)", "frame['a']", "a + email.str.len()"]
)
def test_state_without_data_holds_no_rows(terms):
    frame = make_frame()
    formula = read_formula(f"y ~ {terms}", frame, make_scope(frame), "drop").formula
    pickled_state = pickle.dumps(formula.to_state(store_data=False))
    assert frame.a.to_numpy()[7].tobytes() not in pickled_state
    assert b"@example.org" not in pickled_state


def test_function_that_references_rows_requires_store_data():
    frame = make_frame()
    formula = read_formula("y ~ subtract(a)", frame, make_scope(frame), "drop").formula
    with pytest.raises(ValueError, match="store_data=True"):
        FormulaVariables(None, copy_formula(formula, False), None).build_design(frame)
    design, _ = FormulaVariables(None, copy_formula(formula, True), None).build_design(frame)
    assert_allclose(design.to_array()[:, 0], frame.a - frame.a.mean())


def test_terms_are_available_without_rows():
    formula = read_formula("y ~ C(group) * a + I(a**2)", make_frame(), {}, "drop").formula
    variables = FormulaVariables(None, copy_formula(formula, False), None)
    assert variables.find_terms("a") == ["a", "I(a ** 2)"]
    assert variables.find_interactions("C(group)") == ["C(group):a"]
    assert variables.terms["C(group)"].tolist() == [0, 1]


def test_rereading_other_data_is_rejected():
    frame = make_frame()
    restored_formula = copy_formula(read_formula("y ~ center(a)", frame, {}, "drop").formula, False)
    with pytest.raises(ValueError, match="must be the training data"):
        reread_formula(restored_formula, frame.assign(a=frame.a + 1), "drop")


def test_mutation_of_caller_objects_after_fit_is_ignored_or_raises():
    frame, shifts = make_frame(), pd.Series({"p": 0.0, "q": 1.0, "r": 2.0})

    def add_shifts(a, group):
        return a + group.map(shifts)

    direct_table = sl.multinom("y ~ I(a + group.map(shifts))", frame)
    indirect_table, expected = (
        sl.multinom("y ~ add_shifts(a, group)", frame),
        direct_table.predict(frame).coef,
    )
    shifts[:] = [5.0, -3.0, 0.0]
    assert_allclose(pickle.loads(pickle.dumps(direct_table)).predict(frame).coef, expected)
    for table in (indirect_table, pickle.loads(pickle.dumps(indirect_table))):
        with pytest.raises(ValueError, match="changed after the fit"):
            table.predict(frame)


def make_format_4_state(text, columns, context):
    """Return the dict that storage format 4 holds for a formula."""
    return {
        "text": text,
        "available": ["y", *columns],
        "n_rows": 200,
        "columns": {name: (values, None, False) for name, values in columns.items()},
        "context": cloudpickle.dumps(context),
    }


def test_format_4_loads_with_its_rows():
    frame = make_frame()
    columns = {"a": frame.a.to_numpy(), "group": frame.group.to_numpy(object)}
    state = make_format_4_state("y ~ . - a + I(a - shift)", columns, {"shift": 2})
    expected = np.c_[np.ones(200), frame.group == "q", frame.group == "r", frame.a - 2]
    assert_allclose(Formula.from_state(state).matrix.toarray(), expected)


@pytest.mark.parametrize("terms", ["`1`", "C(C)", "scale(`a+`) + scale(`a-`)", "C(k):I(k**2)"])
def test_format_4_with_mismatched_design_raises(terms):
    a = make_frame().a.to_numpy()
    columns = {"1": a, "a+": a, "a-": a**2, "k": np.where(a > 0, 10**10, 10**11)}
    with pytest.raises(ValueError, match="earlier release"):
        Formula.from_state(make_format_4_state(f"y ~ {terms}", columns, {}))
