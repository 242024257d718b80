"""The calibration plot of a table."""

from numbers import Integral
from typing import Any

lazy from matplotlib.axes import Axes

from softlogit.inference import diagnostics
from softlogit.inference.calibration import compute_calibration_curve
from softlogit.inference.marginal_effects import compute_fitted_probabilities
from softlogit.inference.result import Inference
from softlogit.inference.sampling_design import SamplingDesign
from softlogit.inputs import options
from softlogit.inputs.data.labels import to_label_list
from softlogit.kernels.runtime.resources import enforce_memory_limit
from softlogit.plot.axes import (
    add_outside_legend,
    check_plot_argument,
    find_drawn_classes,
    format_labels,
    get_or_create_axes,
    get_series_style,
)


@enforce_memory_limit
def calibration(
    inference: Inference,
    ax: Axes | None = None,
    *,
    n_bins: int = 10,
    level: float = 0.95,
    classes: Any = None,
) -> Axes:
    """Plot each class's observed proportion against its probability under `inference`.

    The training rows are divided into at most `n_bins` bins of equal weight, by that probability.
    `level` is the confidence level of the intervals, and `classes` selects the classes to draw.
    """
    check_plot_argument("inference", inference, "margins", "the result of infer or multinom")
    if not (isinstance(n_bins, Integral) and n_bins >= 1):
        raise options.make_parameter_error("n_bins", n_bins, "a positive integer")
    class_indices = find_drawn_classes(inference, classes)
    estimate = inference._estimate
    T, P = (
        diagnostics.compute_observed_proportions(estimate),
        compute_fitted_probabilities(estimate),
    )
    rows = estimate.rows
    has_binomial_rows = inference.cov_type == "model" or (
        inference.weight_type != "sampling"
        and rows.outcomes is not None
        and rows.outcomes.ndim == 1
    )
    sampling = rows.sampling or (None if has_binomial_rows else SamplingDesign(inference.cov_type))
    curves = [
        compute_calibration_curve(
            P[k], T[k], rows.weights, min(n_bins, len(rows.X)), level, sampling, rows.frequencies
        )
        for k in class_indices
    ]

    class_labels = format_labels(to_label_list(inference.all_classes))
    ax = get_or_create_axes(ax, 6.4, max(5, 0.22 * len(curves) + 0.6))
    for series, (k, curve) in enumerate(zip(class_indices, curves, strict=True)):
        color, marker, _ = get_series_style(series)
        ax.vlines(curve.predicted, curve.low, curve.high, linewidth=1, color=color, alpha=0.6)
        style: dict[str, Any] = {"marker": marker, "markersize": 4, "linewidth": 1, "color": color}
        ax.plot(curve.predicted, curve.observed, label=class_labels[k], **style)
    limit = 1.04 * max(max(curve.high.max(), curve.predicted.max()) for curve in curves)
    ax.plot([0, 1], [0, 1], "--", color="0.4", linewidth=0.8, zorder=1)
    ax.set(xlim=(-0.02 * limit, limit), ylim=(-0.02 * limit, limit), xlabel="fitted probability")
    ax.set_ylabel(f"observed proportion, with {100 * level:g}% interval")
    add_outside_legend(ax, "class")
    return ax
