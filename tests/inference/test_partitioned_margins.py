"""Margins on a grid, which are computed level by level if the variable interacts with factors."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import softlogit as sl
from softlogit.inference import formula_averages
from softlogit.inference.marginal_effects import RowAverager

AT = {"x": np.linspace(-2, 2, 9).tolist()}


def make_frame():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({name: rng.normal(size=300) for name in "xz"})
    frame = frame.assign(g=rng.choice(list("abc"), 300), h=rng.choice(list("uv"), 300))
    logits = np.outer(frame.x + frame.z, [0, 0.5, 1]) + rng.gumbel(size=(300, 3))
    return frame.assign(y=logits.argmax(axis=1), w=rng.uniform(1, 3, 300), unit=np.arange(300) % 30)


@pytest.mark.filterwarnings("ignore::softlogit.SeparationWarning")
@pytest.mark.parametrize(
    ("formula", "options", "by", "n_softmaxes"),
    [
        ("y ~ x * g + z", {"weights": "w", "clusters": "unit"}, None, 3),
        ("y ~ x * g + z", {}, "g", 3),
        ("y ~ (x + I(x**2)) * C(g, Sum) + x:h", {}, "h", 6),
        ("y ~ x * g + x:z", {}, None, 9),
        ("y ~ x * g + I(x * (g == 'a'))", {}, None, 9),
        ("y ~ x * k", {}, None, None),
        ("y ~ x * m", {}, None, None),
    ],
)
def test_partitions_match_separate_settings(formula, options, by, n_softmaxes, monkeypatch):
    frame = make_frame()
    # One level of k is separated, and one level of m has no estimable slope.
    frame["k"] = frame.g.mask((frame.y == 0) & (frame.z > 0), "only0")
    frame["m"] = frame.g.mask(frame.index < 30, "fixed")
    frame.loc[:29, "x"] = 0.0
    table = sl.multinom(formula, frame, **options)
    expected = table.margins(AT, by)
    monkeypatch.setattr(formula_averages, "MIN_ROWS_PER_PARTITION", 1)
    calls, evaluate = [], RowAverager.evaluate
    monkeypatch.setattr(RowAverager, "evaluate", lambda *args: calls.append(1) or evaluate(*args))

    margins = table.margins(AT, by)

    assert margins.status.tolist() == expected.status.tolist()
    assert_allclose(margins.coef, expected.coef, rtol=1e-10)
    assert_allclose(margins.conf_int(), expected.conf_int(), rtol=1e-9)
    assert_allclose(margins.cov, expected.cov, atol=1e-13)
    assert n_softmaxes in (None, len(calls))
