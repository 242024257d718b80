"""Axes, labels, legends and argument checks that the plots share."""

from collections.abc import Iterable
from itertools import takewhile
from typing import Any, NamedTuple

lazy from matplotlib import pyplot
lazy from matplotlib.axes import Axes

from softlogit.inference import formatting
from softlogit.inference.result import Inference
from softlogit.inputs.data.labels import to_label_list

MAX_LABEL_LENGTH = 32
ROTATED_LABEL_STYLE: dict[str, Any] = {"rotation": 60, "ha": "right", "rotation_mode": "anchor"}
LINE_STYLES = ("-", "--", ":", "-.", (0, (5, 1, 1, 1, 1, 1)), (0, (8, 2)))
MARKERS = "os^DvP"
N_COLORS = 10


class SeriesStyle(NamedTuple):
    color: str
    marker: str
    line_style: Any


def get_series_style(color_index: int, shape_index: int = 0) -> SeriesStyle:
    """Return the style of a series. The shape also changes each time that the colors repeat."""
    shape_index = (shape_index + color_index // N_COLORS) % len(MARKERS)
    return SeriesStyle(f"C{color_index % N_COLORS}", MARKERS[shape_index], LINE_STYLES[shape_index])


def check_plot_argument(name: str, value: Any, attribute: str, expected: str) -> None:
    """Raise if the argument `name` lacks `attribute`. `expected` describes a valid `value`."""
    if not hasattr(value, attribute):
        raise ValueError(f"{name} must be {expected}; got a {type(value).__name__}.")


def find_class_indices(labels: list[Any], classes: Any) -> list[int]:
    """Return the indices in `labels` of one class or several, or all if `classes` is None."""
    if isinstance(classes, str | bytes) or not isinstance(classes, Iterable | None):
        classes = [classes]
    classes = labels if classes is None else list(classes)
    if not classes:
        raise ValueError(f"classes must have at least one of {labels}; got none.")
    if unknown_classes := [label for label in classes if label not in labels]:
        raise ValueError(f"classes must be among {labels}; got {unknown_classes}.")
    return [k for k, label in enumerate(labels) if label in classes]


def find_drawn_classes(inference: Inference, classes: Any) -> list[int]:
    """Return the indices of `classes` in `all_classes`, for a plot of probabilities.

    By default a two-class plot omits the reference class, whose probability is the complement.
    """
    labels = to_label_list(inference.all_classes)
    if classes is None and len(labels) == 2:
        classes = to_label_list(inference.classes)
    return find_class_indices(labels, classes)


def get_or_create_axes(ax: Axes | None, width: float = 6.4, height: float = 4.4) -> Axes:
    return ax or pyplot.subplots(figsize=(width, min(height, 100)), layout="constrained")[1]


def format_labels(labels: Any) -> list[str]:
    """Return `labels` as strings, shortened to MAX_LABEL_LENGTH if they remain distinct.

    The strings are escaped, because matplotlib treats "$" as math and hides labels that start with
    "_".
    """
    full_texts = [formatting.format_label(label) for label in labels]
    # A common prefix does not distinguish the labels, so it is the first part to be dropped.
    character_columns = zip(*full_texts, strict=False)
    common_columns = takewhile(lambda column: len(set(column)) == 1, character_columns)
    prefix = "".join(column[0] for column in common_columns)
    for n_dropped in (0, len(prefix.rpartition(" ")[0]), len(prefix)):
        texts = [f"…{text[n_dropped:]}" for text in full_texts] if n_dropped else full_texts
        texts = [_truncate_middle(text) for text in texts]
        if len(set(texts)) == len(set(full_texts)):
            break
    else:
        texts = full_texts
    texts = [f" {text}" if text.startswith("_") else text for text in texts]
    return [text.replace("$", r"\$") for text in texts]


def _truncate_middle(text: str) -> str:
    """Return `text` with its middle replaced by an ellipsis if it exceeds MAX_LABEL_LENGTH."""
    if len(text) <= MAX_LABEL_LENGTH:
        return text
    half_length = MAX_LABEL_LENGTH // 2
    return f"{text[: half_length - 1]}…{text[-half_length:]}"


def add_outside_legend(ax: Axes, title: str | None = None) -> None:
    if ax.get_legend_handles_labels()[0]:
        ax.legend(
            loc="upper left",
            bbox_to_anchor=(1.01, 1),
            fontsize="small",
            frameon=False,
            title=title,
            title_fontsize="small",
            alignment="left",
        )
