"""Compare randomly generated formulas and frames with design matrices computed in NumPy.

SOFTLOGIT_FORMULA_EXAMPLES sets the number of examples.
"""

import os
import pickle
from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import softlogit as sl
from softlogit.inference.formula_variables import FormulaVariables
from softlogit.inputs.formula.design import Formula

EXAMPLE_COUNT = int(os.environ.get("SOFTLOGIT_FORMULA_EXAMPLES", "30"))
COLUMN_NAMES = [
    "x",
    "C",
    "I",
    "Q",
    "1",
    "0",
    "class",
    "CD4+",
    "CD4-",
    "net pay",
    "a:b",
    "a.b",
    "scale",
]
COLUMN_NAMES += [
    "log",
    "µg",
    "it's",
    "x~y",
    "f0",
    "_column_0",
    "(%)",
    ".",
    "Größe",
    "in",
    "None",
    "2019",
]
INTEGER_TYPES = ["int8", "uint8", "int16", "int32", "uint32", "int64", "uint64"]
TEXT_LEVELS = ["north", "east side", "it's", "Zürich"]


class Column(NamedTuple):
    name: str
    kind: str
    values: np.ndarray
    is_missing: np.ndarray
    dtype: str


class Factor(NamedTuple):
    """A formula factor, with its source `code` and a reference implementation in NumPy.

    `compute(is_complete)` returns labels or a numeric vector for the complete rows.
    """

    code: str
    is_missing: np.ndarray
    compute: Callable
    is_categorical: bool = False
    depends_on_other_rows: bool = False


def make_column(rng, name, row_count):
    kind = str(rng.choice(["float", "float", "integer", "identifier", "boolean", "text", "date"]))
    if kind == "float":
        dtype = str(rng.choice(["float32", "float64"]))
        values = rng.normal(1, 1, row_count).astype(dtype).astype(float)
        values = np.sort(values) if rng.random() < 0.3 else values
    elif kind == "integer":
        dtype = str(rng.choice(INTEGER_TYPES))
        values = rng.integers(1, min(np.iinfo(dtype).max, 10**11), row_count)
    elif kind == "identifier":
        dtype, values = "int64", 10**17 + rng.integers(3, size=row_count)
    elif kind == "boolean":
        dtype, values = "bool", rng.random(row_count) < 0.5
    elif kind == "text":
        dtype = str(rng.choice(["str", "category"]))
        values = rng.choice(TEXT_LEVELS, row_count)
    else:
        dtype = "datetime64[us]"
        values = np.datetime64("2020-01-01", "us") + rng.integers(900, size=row_count).astype(
            "m8[D]"
        )
    return Column(name, kind, values, rng.random(row_count) < rng.choice([0, 0.1]), dtype)


def make_frame(rng, columns):
    arrays = {}
    for name, kind, values, is_missing, dtype in columns:
        array = pa.array(values if kind == "text" else values.astype(dtype), mask=is_missing)
        arrays[name] = array.dictionary_encode() if dtype == "category" else array
    table = pa.table(arrays)
    library = rng.choice(["pyarrow", "polars", "arrow dtypes", "objects", "nullable", "numpy"])
    if library in ("pyarrow", "polars"):
        return table if library == "pyarrow" else pl.from_arrow(table)
    frame = table.to_pandas(types_mapper=pd.ArrowDtype)
    for name, kind, values, is_missing, dtype in columns if library != "arrow dtypes" else ():
        if library == "objects":
            frame[name] = pd.Series(table[name].to_pylist(), dtype=object)
        elif dtype == "category":
            frame[name] = pd.Categorical(table[name].to_pylist(), sorted(TEXT_LEVELS))
        elif kind == "identifier" or (kind == "integer" and library == "nullable"):
            frame[name] = pd.arrays.IntegerArray(values.astype(dtype), is_missing)
        elif library == "nullable" and kind != "date":
            frame[name] = frame[name].convert_dtypes(dtype_backend="numpy_nullable")
        else:
            frame[name] = table[name].to_pandas()
    return frame.set_axis(rng.permutation(len(frame)) // rng.choice([1, 2]))


def list_factors(rng, column):
    """Return factors that read `column`, with their definitions in NumPy."""
    name, kind, x, is_missing, _ = column
    quoted_name = f"`{name}`"
    v = f"Q({name!r})" if name.isalnum() and rng.random() < 0.2 else quoted_name
    no_rows = np.zeros(len(x), bool)

    def define_term(code, function, is_missing=is_missing, **options):
        return Factor(code, is_missing, lambda is_complete: function(x[is_complete]), **options)

    def define_filled(code, values, **options):
        return Factor(code, no_rows, lambda is_complete: values[is_complete], **options)

    factors = [define_filled(f"I({v}.isna())", is_missing)]
    if kind in ("float", "integer"):
        factors += [
            define_term(quoted_name, lambda x: x),
            define_term(f"I({v}**2)", lambda x: x.astype(float) ** 2),
            define_term(f"I(1 - {v} * {v})", lambda x: 1 - x.astype(float) ** 2),
            define_term(f"np.square({v})", lambda x: x.astype(float) ** 2),
            define_term(f"np.log({v})", np.log, is_missing | (x < 0)),
            define_term(
                f"center(np.sqrt({v}))", lambda x: x**0.5 - np.mean(x**0.5), is_missing | (x < 0)
            ),
            define_term(f"scale({v})", lambda x: (x - x.mean()) / x.std(ddof=1)),
            define_term(f"I({v} - {v}.mean())", lambda x: x - x.mean()),
            define_term(f"C({v} > {v}.median())", lambda x: x > np.median(x), is_categorical=True),
            define_term(f"np.where({v} > 1, 2, 5)", lambda x: np.where(x > 1, 2, 5)),
            define_term(f"halve_values({v})", lambda x: x / 2),
            define_term(f"subtract_mean({v})", lambda x: x - x.mean(), depends_on_other_rows=True),
            define_term(f"I(({v} / 1).cumsum())", np.cumsum, depends_on_other_rows=True),
            define_term(
                f"I({v}.rank(method='min'))",
                lambda x: 1 + (x[:, None] > x).sum(axis=1),
                depends_on_other_rows=True,
            ),
            define_filled(f"I({v}.fillna(0))", np.where(is_missing, 0, x)),
            define_filled(f"I({v}.notna() & ({v} > 1))", ~is_missing & (x > 1)),
        ]
    elif kind == "identifier":
        factors += [
            define_term(f"C({v})", lambda x: x, is_categorical=True),
            define_term(f"I({v} % 10)", lambda x: x % 10),
            define_term(f"I({v} - 10**17)", lambda x: x - 10**17),
            define_filled(f"I({v}.fillna(7) % 10)", np.where(is_missing, 7, x % 10)),
        ]
    elif kind == "boolean":
        factors += [
            define_term(quoted_name, lambda x: x),
            define_term(f"C({v})", lambda x: x, is_categorical=True),
            define_term(f"I(~{v})", lambda x: ~x),
            define_term(f"I({v} + {v})", lambda x: 2 * x),
        ]
    elif kind == "text":
        factors += [
            define_term(quoted_name, lambda x: x, is_categorical=True),
            define_term(f"C({v})", lambda x: x, is_categorical=True),
            define_term(f"I({v} == 'north')", lambda x: x == "north"),
            define_term(f"I({v}.str.len())", np.strings.str_len),
        ]
    else:
        factors += [
            define_term(
                f"I(pd.to_datetime({v}).dt.year)", lambda x: 1970 + x.astype("M8[Y]").astype(int)
            )
        ]
    return factors


def encode_factor(factor, is_complete):
    """Return the columns of `factor`, with treatment coding if it is categorical."""
    values = factor.compute(is_complete)
    if factor.is_categorical:
        return [(values == level).astype(float) for level in np.unique(values)[1:]]
    return [values.astype(float)]


def take_rows(frame, rows):
    if isinstance(frame, pd.DataFrame):
        return frame.iloc[rows]
    return frame.take(rows) if isinstance(frame, pa.Table) else frame[rows]


def make_example(seed):
    """Return a formula, its frame, its factors, the complete rows and the design matrix."""
    rng = np.random.default_rng(seed)
    row_count = int(rng.integers(80, 160))
    names = rng.choice(COLUMN_NAMES, rng.integers(2, 4), replace=False).tolist()
    columns = [make_column(rng, name, row_count) for name in names]
    candidate_factors = [list_factors(rng, column) for column in columns]
    factors = [entry[rng.integers(len(entry))] for entry in candidate_factors]
    y = Column(
        "y", "integer", rng.integers(2, size=row_count), rng.random(row_count) < 0.03, "int8"
    )
    is_complete = ~np.any([entry.is_missing for entry in [y, *factors]], axis=0)

    columns_by_factor = [encode_factor(entry, is_complete) for entry in factors]
    expected = [column for entry in columns_by_factor for column in entry]
    codes = [entry.code for entry in factors]
    if rng.random() < 0.5:
        codes.append(f"{codes[0]}:{codes[1]}")
        expected += [
            first_column * second_column
            for second_column, first_column in product(columns_by_factor[1], columns_by_factor[0])
        ]
    frame = make_frame(rng, [*columns, y])
    return f"y ~ {' + '.join(codes)}", frame, factors, is_complete, np.column_stack(expected)


def halve_values(values):
    return values / 2


def subtract_mean(values):
    return values - values.mean()


@pytest.mark.filterwarnings("ignore::softlogit.SeparationWarning")
@pytest.mark.parametrize("seed", range(EXAMPLE_COUNT))
def test_design_matrix_equals_numpy_and_predictions_are_row_wise(seed):
    text, frame, factors, is_complete, expected = make_example(seed)

    table = sl.multinom(text, frame)

    assert table.n_dropped == np.count_nonzero(~is_complete), text
    tolerance = 1e-11 * abs(expected).max(axis=0)
    actual = table._formula.matrix.toarray()[:, 1:]
    assert actual.shape == expected.shape, text
    assert (abs(actual - expected) <= tolerance).all(), text

    rng = np.random.default_rng(seed)
    rows = rng.choice(len(expected), rng.choice([1, 2, 20]))
    complete_rows = take_rows(frame, np.flatnonzero(is_complete))
    batch = take_rows(complete_rows, rows)
    state = pickle.loads(pickle.dumps(table._formula.to_state(store_data=False)))
    restored_variables = FormulaVariables(None, Formula.from_state(state), None)
    if any(factor.depends_on_other_rows for factor in factors):
        for predict in (table.predict, restored_variables.build_design):
            with pytest.raises(ValueError, match="depends on the others"):
                predict(batch)
        return
    design, is_missing = restored_variables.build_design(batch)
    assert not is_missing.any(), text
    assert (abs(design.to_array() - expected[rows]) <= tolerance).all(), text
    batch_prediction, full_prediction = table.predict(batch), table.predict(complete_rows)
    assert_array_equal(batch_prediction.status, full_prediction.status[:, rows], text)
    assert_allclose(batch_prediction.coef, full_prediction.coef[:, rows], atol=1e-7, err_msg=text)
