"""The plot of a table's predictive margins along one variable."""

from itertools import product
from typing import Any

import numpy as np
lazy from matplotlib.axes import Axes

from softlogit.array_types import Array
from softlogit.inference import formatting
from softlogit.inference.arguments import read_margins_grid
from softlogit.inference.estimates import Estimates
from softlogit.inference.result import Inference
from softlogit.inputs.data.labels import to_label_list
from softlogit.inputs.messages import format_values
from softlogit.plot.axes import (
    LINE_STYLES,
    ROTATED_LABEL_STYLE,
    add_outside_legend,
    check_plot_argument,
    find_drawn_classes,
    format_labels,
    get_or_create_axes,
    get_series_style,
)

N_CURVE_POINTS = 60


def probabilities(
    inference: Inference,
    variable: Any,
    ax: Axes | None = None,
    *,
    at: Any = None,
    by: Any = None,
    level: float = 0.95,
    classes: Any = None,
) -> Axes:
    """Plot each class's probability under `inference` along `variable`, averaged over the rows.

    `at` and `by` are as in `Inference.margins`. There is a line for each subgroup, and for each
    combination of the values of the other variables in `at`, which may also list the values of
    `variable`. `level` is the confidence level of the bands, and `classes` selects the classes.
    """
    check_plot_argument("inference", inference, "margins", "the result of infer or multinom")
    variables = inference._variables
    if at is not None:
        read_margins_grid(at, variables.names)
    at = dict(at or {})
    if variable not in variables.names:
        raise ValueError(
            f"variable must be one of the model's variables, which are "
            f"{format_values(variables.names)}; got {variable!r}."
        )
    values, are_levels = variables.get_levels_or_range(variable)
    values = at.pop(
        variable, values if are_levels else np.linspace(values[0], values[1], N_CURVE_POINTS)
    )
    values = [point[variable] for point in read_margins_grid({variable: values}, variables.names)]
    values = values if are_levels else sorted(values)
    class_indices = find_drawn_classes(inference, classes)
    margins = inference.margins({variable: values, **at}, by)
    if np.isnan(margins.coef).all():
        raise ValueError(
            f"variable={variable!r} must have an estimable probability; got none, and all are "
            f"{margins.status[0, 0]!r}. Pass other values in `at` or, under separation, use "
            "Firth's estimate."
        )
    # The axes are the class, the value of `variable`, and the line within the class.
    shape = len(inference.all_classes), len(values), -1
    P, status = margins.coef.reshape(shape), margins.status.reshape(shape)
    bounds = margins.conf_int(level).reshape(*P.shape, 2)
    title, line_labels = _describe_lines(margins, variable, P.shape[2])
    class_labels = format_labels(to_label_list(inference.all_classes))
    # With one class, the colors distinguish its lines, and the axis names the class.
    colors_by_line = len(class_indices) == 1 and len(line_labels) > 1
    if not colors_by_line and len(line_labels) > len(LINE_STYLES):
        raise ValueError(
            f"classes must select one class if at and by give more than {len(LINE_STYLES)} lines; "
            f"got {len(class_indices)} classes and {len(line_labels)} lines."
        )
    are_levels = are_levels or len(values) == 1  # One value has no curve.

    series = list(product(enumerate(class_indices), enumerate(line_labels)))
    width = max(7.5, min(20, 3 + 0.2 * len(values))) if are_levels else 7.5
    ax = get_or_create_axes(ax, width, max(4.4, 0.22 * len(series) + 0.6))
    for series_index, ((class_rank, k), (line, line_label)) in enumerate(series):
        style = get_series_style(line) if colors_by_line else get_series_style(class_rank, line)
        label = (
            line_label if colors_by_line else ", ".join(filter(None, [class_labels[k], line_label]))
        )
        options: dict[str, Any] = {"label": label, "color": style.color}
        low, high = bounds[k, :, line].T
        if are_levels:
            x = np.arange(len(values)) + 0.5 * ((series_index + 0.5) / len(series) - 0.5)
            ax.vlines(x, low, high, linewidth=1.2, color=style.color)
            # Lines that are not parallel show an interaction.
            options["linestyle"] = style.line_style if len(line_labels) > 1 else "none"
            ax.plot(x, P[k, :, line], marker=style.marker, markersize=5, linewidth=0.8, **options)
        else:
            alpha = 0.2 if len(line_labels) == 1 or colors_by_line else 0.1
            ax.fill_between(values, low, high, color=style.color, alpha=alpha, linewidth=0)
            ax.plot(values, P[k, :, line], linestyle=style.line_style, **options)
    if are_levels:
        _label_levels(ax, values, status[class_indices])
    subject = f" of class {class_labels[class_indices[0]]}" if colors_by_line else ""
    ylabel = f"probability{subject}, with {100 * level:g}% interval"
    ax.set(xlabel=format_labels([variable])[0], ylabel=ylabel)
    ax.set_ylim(0, min(1, ax.get_ylim()[1]))
    ax.set_title(title, size="medium")
    add_outside_legend(ax, None if colors_by_line else "class")
    return ax


def _describe_lines(margins: Estimates, variable: Any, n_lines: int) -> tuple[str, list[str]]:
    """Return a title with the settings that all lines share, and each line's other settings."""
    assert margins._averages is not None
    settings = [term.get_settings() for term in margins._averages.terms[:n_lines]]
    title_parts, label_columns = [], []
    for name in settings[0]:
        texts = format_labels(formatting.format_assignment((name, s[name])) for s in settings)
        if len(set(texts)) > 1:
            label_columns.append(texts)
        elif name != variable:
            title_parts.append(texts[0])
    labels = [", ".join(column[line] for column in label_columns) for line in range(n_lines)]
    return ", ".join(title_parts), labels


def _label_levels(ax: Axes, levels: list[Any], status: Array) -> None:
    """Set a tick for each of `levels`, and write its status if no series has an interval there."""
    names = format_labels(levels)
    tick_style = ROTATED_LABEL_STYLE if sum(map(len, names)) > 50 else {}
    ax.set_xticks(range(len(names)), names, **tick_style)
    ax.set_xlim(-0.5, len(names) - 0.5)
    text_style: dict[str, Any] = {"ha": "center", "va": "center", "rotation": 90, "c": "0.4"}
    for j in np.flatnonzero((status != "finite").all(axis=(0, 2))).tolist():
        # In this transform, x is in data coordinates and y is a fraction of the height.
        ax.text(j, 0.5, status[0, j, 0], transform=ax.get_xaxis_transform(), **text_style)
