"""The forest plot of a table's odds ratios."""

from typing import Any

import numpy as np
lazy from matplotlib import ticker
lazy from matplotlib.axes import Axes

from softlogit.array_types import FloatArray
from softlogit.inference.result import Inference
from softlogit.inputs.data.labels import to_label_list
from softlogit.plot.axes import (
    add_outside_legend,
    check_plot_argument,
    find_class_indices,
    format_labels,
    get_or_create_axes,
    get_series_style,
)

# Log odds ratios are clipped to this magnitude, so that the axis limits are finite.
MAX_ABS_LOG_ODDS = 400
# This maps a number of decades to the tick positions within each decade of a log axis that spans
# more than that number.
TICK_MULTIPLES_BY_MIN_DECADES = {0.6: (1, 1.5, 2, 3, 5, 7), 1.4: (1, 2, 5), 3: (1, 3), 4.5: (1,)}
# The fraction of the estimates' range that is added on each side, without and with infinite values.
MARGIN_FRACTION = 0.05
INFINITY_MARGIN_FRACTION = 0.25
# The marker, the text, and the text's offset in points and alignment, by coefficient status.
INFINITY_STYLES = {"+inf": (">", "∞", 6, "left"), "-inf": ("<", "0", -6, "right")}


def odds_ratios(
    inference: Inference,
    ax: Axes | None = None,
    *,
    level: float = 0.95,
    classes: Any = None,
    method: str = "auto",
) -> Axes:
    """Draw a forest plot of `inference`, by feature and class, for all classes or for `classes`.

    `level` and `method` are as in `Inference.conf_int`. An infinite or zero odds ratio is an arrow
    at the edge. Any other estimate without an interval is annotated with its status.
    """
    check_plot_argument("inference", inference, "odds_ratios", "the result of infer or multinom")
    labels = to_label_list(inference.classes)
    first_feature = int(inference.fit_intercept)
    class_indices = find_class_indices(labels, classes)
    class_labels = format_labels([*labels, inference.reference])
    terms = inference.terms[first_feature:]
    bounds = inference.conf_int(level, method)
    if not len(terms):
        raise ValueError("inference must have at least one feature; got an intercept-only model.")
    entries = np.ix_(class_indices, range(first_feature, len(inference.terms)))
    coef, bounds, status = inference.coef[entries], bounds[entries], inference.status[entries]
    infinity_positions, x_limits = _compute_log_limits(np.append(coef, bounds))
    ratios, intervals = (np.exp(values.clip(*infinity_positions)) for values in (coef, bounds))

    n_series = len(class_indices)
    legend_height = 0.22 * n_series + 1
    plot_height = 1.2 + len(terms) * (0.2 + 0.11 * n_series)
    ax = get_or_create_axes(ax, 8.5, max(3, legend_height, plot_height))
    for series, k in enumerate(class_indices):
        y = np.arange(len(terms)) + 0.8 * ((series + 0.5) / n_series - 0.5)
        color, marker, _ = get_series_style(series)
        ax.hlines(y, *intervals[series].T, linewidth=1.2, color=color)
        finite_ratios = np.where(np.isfinite(coef[series]), ratios[series], np.nan)
        ax.plot(finite_ratios, y, marker, markersize=4, label=class_labels[k], color=color)
        for j in np.flatnonzero(status[series] != "finite").tolist():
            _annotate_status(ax, status[series, j], ratios[series, j], y[j], x_limits, color)
    for j in range(1, len(terms), 2):
        ax.axhspan(j - 0.5, j + 0.5, color="0.95", zorder=0)
    ax.axvline(1, color="0.4", linewidth=0.8)
    ax.set_yticks(range(len(terms)), format_labels(terms))
    xlabel = f"odds ratio against class {class_labels[-1]}, with {100 * level:g}% interval"
    ax.set(xscale="log", xlabel=xlabel, xlim=np.exp(x_limits), ylim=(len(terms) - 0.5, -0.5))
    _set_odds_ratio_ticks(ax)
    add_outside_legend(ax, "class")
    return ax


def _compute_log_limits(log_ratios: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the positions of -inf and +inf, and the limits of the axis, as log odds ratios.

    The positions lie beyond 0 and every finite entry of `log_ratios`.
    """
    finite_values = log_ratios[np.isfinite(log_ratios)].clip(-MAX_ABS_LOG_ODDS, MAX_ABS_LOG_ODDS)
    extremes = np.array([finite_values.min(initial=0), finite_values.max(initial=0)])
    if extremes[0] == extremes[1]:
        extremes = np.array([-1.0, 1.0])
    outward_spans = np.array([-1, 1]) * (extremes[1] - extremes[0])
    has_infinity = np.array([np.isneginf(log_ratios).any(), np.isposinf(log_ratios).any()])
    positions = extremes + INFINITY_MARGIN_FRACTION * outward_spans * has_infinity
    return positions, positions + MARGIN_FRACTION * outward_spans * (1 + has_infinity / 2)


def _annotate_status(
    ax: Axes, status: str, ratio: float, y: float, x_limits: FloatArray, color: str
) -> None:
    """Write `status` beside `ratio`, or beside the line at 1 if `ratio` is NaN."""
    x = 1 if np.isnan(ratio) else ratio
    if status in INFINITY_STYLES:
        marker, text, offset, alignment = INFINITY_STYLES[status]
        ax.plot(x, y, marker, markersize=6, color=color)
    else:
        is_on_left_half = np.log(x) <= x_limits.mean()
        text, offset, alignment = (status, 6, "left") if is_on_left_half else (status, -6, "right")
    style: dict[str, Any] = {"ha": alignment, "va": "center", "size": 9, "color": color}
    ax.annotate(text, (x, y), (offset, 0), textcoords="offset points", **style)


def _set_odds_ratio_ticks(ax: Axes) -> None:
    """Set about 5 to 10 ticks at round values, for any range of the logarithmic x axis."""
    low, high = np.log10(ax.get_xlim())
    locator: ticker.Locator = ticker.MaxNLocator(7, steps=[1, 2, 5, 10])
    for min_decades, multiples in TICK_MULTIPLES_BY_MIN_DECADES.items():
        if high - low > min_decades:
            locator = ticker.LogLocator(subs=multiples, numticks=10)
    ax.xaxis.set(major_locator=locator, minor_locator=ticker.NullLocator())
    ax.xaxis.set_major_formatter("{x:.12g}")
