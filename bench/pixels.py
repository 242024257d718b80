"""Time of one fit on image data, in each common dtype and memory layout."""

from functools import partial

import numpy as np
from cases import load_dataset
from timing import format_duration, measure_seconds_after_idle, print_header, print_row

import softlogit as sl


def iter_input_formats(pixels):
    """Yield (name, X, C). The uint8 X is not divided by 255, so its C is rescaled to match."""
    import pandas as pd

    yield "float32", (pixels / 255).astype(np.float32), 1.0
    yield "float64", pixels / 255, 1.0
    yield "uint8", pixels.astype(np.uint8), 255.0**-2
    for dtype in ("float64", "float32"):
        column_major = np.asfortranarray(pixels / 255, dtype)
        yield f"a Fortran-order frame of {dtype}", pd.DataFrame(column_major, copy=False), 1.0


def print_table(name="fashion_mnist"):
    print_header(f"Input formats of {name}", "X", "softlogit", "passes", "over float32's time")
    pixels, y = load_dataset(name)
    timings = []
    for format_name, X, C in iter_input_formats(pixels):
        model = sl.LogisticRegression(C)
        timings.append(measure_seconds_after_idle(partial(model.fit, X, y), 3.0))
        print_row(
            format_name,
            format_duration(timings[-1]),
            model.result_.n_passes,
            f"{timings[-1] / timings[0]:.2f}",
        )
