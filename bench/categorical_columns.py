"""Time to encode and fit a frame with categorical columns, compared with glum and scikit-learn."""

import warnings
from functools import partial

import numpy as np
from timing import format_duration, measure_seconds_after_idle, print_header, print_row

import softlogit as sl

N_ROWS = 1_000_000
N_NUMERIC_COLUMNS = 6
LEVEL_COUNTS = (3, 5, 8, 12, 25, 50, 100, 300, 1000)
CATEGORICAL_NAMES = [f"factor{n_levels}" for n_levels in LEVEL_COUNTS]
FORMATS = ("pandas categories", "pandas text", "pandas objects", "polars categories", "polars text")


def generate_frame(n_classes, n_rows=N_ROWS):
    """Return a pandas frame whose level frequencies follow Zipf's law, and its labels."""
    import pandas as pd

    rng = np.random.default_rng(0)
    numeric_values = rng.normal(size=(n_rows, N_NUMERIC_COLUMNS))
    logits = numeric_values @ rng.normal(0, 0.4, (N_NUMERIC_COLUMNS, n_classes))
    frame = pd.DataFrame(numeric_values).add_prefix("number")
    for name, n_levels in zip(CATEGORICAL_NAMES, LEVEL_COUNTS, strict=True):
        frequencies = 1 / np.arange(1, n_levels + 1)
        codes = rng.choice(n_levels, n_rows, p=frequencies / frequencies.sum())
        frame[name] = pd.Categorical.from_codes(codes, [f"level {j}" for j in range(n_levels)])
        logits += rng.normal(0, 0.4, (n_levels, n_classes))[codes]
    return frame, (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)


def convert_to_formats(frame):
    """Return `frame` in each of `FORMATS`, by name."""
    import polars as pl

    text_frame = frame.astype(dict.fromkeys(CATEGORICAL_NAMES, "string[pyarrow]"))
    return {
        "pandas categories": frame,
        "pandas text": text_frame,
        "pandas objects": frame.astype(dict.fromkeys(CATEGORICAL_NAMES, object)),
        "polars categories": pl.from_pandas(frame),
        "polars text": pl.from_pandas(text_frame),
    }


def fit_softlogit(X, y):
    return sl.LogisticRegression().fit(X, y)


def fit_glum(X, y):
    """Fit glum, after casting text columns to the categorical dtype that it requires."""
    import narwhals.stable.v2 as nw
    from glum import GeneralizedLinearRegressor

    X = nw.from_native(X).with_columns(nw.col(CATEGORICAL_NAMES).cast(nw.Categorical)).to_native()
    model = GeneralizedLinearRegressor(family="binomial", alpha=1 / len(y), l1_ratio=0)
    return model.fit(X, y)


def fit_scikit_learn(X, y):
    """Fit scikit-learn with its defaults, which stop after 100 iterations even if unconverged."""
    from sklearn.compose import make_column_transformer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    encoder = make_column_transformer((OneHotEncoder(), CATEGORICAL_NAMES), remainder="passthrough")
    with warnings.catch_warnings(action="ignore"):
        return make_pipeline(encoder, LogisticRegression()).fit(X, y)


def print_comparison_rows(n_classes, peer_name, fit_peer, format_names):
    frame, y = generate_frame(n_classes)
    # This warm-up call keeps the peer's imports out of the timings.
    fit_peer(frame[:20_000], y[:20_000])
    frames = convert_to_formats(frame)
    for name in format_names:
        X = frames[name]
        assert fit_softlogit(X, y).result_.status == "converged"
        seconds = measure_seconds_after_idle(partial(fit_softlogit, X, y))
        peer_seconds = measure_seconds_after_idle(partial(fit_peer, X, y))
        peer_cells = peer_name, format_duration(peer_seconds), f"{peer_seconds / seconds:.1f}x"
        print_row(n_classes, name, format_duration(seconds), *peer_cells)


def print_table():
    columns = "classes", "frame", "softlogit", "peer", "its time", "ratio"
    print_header("A frame with categorical columns", *columns)
    print_comparison_rows(2, "glum", fit_glum, FORMATS)
    print_comparison_rows(6, "scikit-learn", fit_scikit_learn, FORMATS[:2])
