"""Plots of a fit's convergence, paths, scores and selected features."""

from typing import Any

import numpy as np
lazy from matplotlib.axes import Axes

from softlogit.array_types import FloatArray, IndexArray
from softlogit.fitting.compact_array import CompactArray, drop_intercept_column
from softlogit.fitting.multilabel.result import MultilabelResult
from softlogit.fitting.regularization_path import RegularizationPath
from softlogit.inputs.data.labels import to_label_list
from softlogit.plot.axes import (
    ROTATED_LABEL_STYLE,
    add_outside_legend,
    check_plot_argument,
    format_labels,
    get_or_create_axes,
)

MAX_LEGEND_FEATURES = 10
MIN_POINTS_WITHOUT_MARKERS = 60


def convergence(fit: Any, ax: Axes | None = None) -> Axes:
    """Plot the gradient's norm at each iteration of `fit`, with any predicted rate.

    `fit` is a fitted model or a `FitResult`.
    """
    result = getattr(fit, "result_", fit)
    check_plot_argument("fit", result, "history", "a fitted model or a FitResult")
    ax = get_or_create_axes(ax)
    history = result.history
    norms = history.gradient_norm if history.residual is None else history.residual
    norms = np.where(norms > 0, norms, np.nan)
    marker = "." if len(norms) < MIN_POINTS_WITHOUT_MARKERS else ""
    (line,) = ax.plot(norms, marker=marker, label=f"{result.solver}: {result.status}")
    if np.isfinite(norms).any():
        ax.set_yscale("log")
    if result.predicted_rate and np.isfinite(norms[-1]):
        log_norms = np.log(norms[-1]) - np.log(result.predicted_rate) * np.arange(len(norms))[::-1]
        predicted_norms = np.exp(np.where(log_norms <= np.log(np.nanmax(norms)), log_norms, np.nan))
        label = f"predicted rate {result.predicted_rate:.5g}"
        ax.plot(predicted_norms, ":", color=line.get_color(), linewidth=3, label=label)
    ax.set(xlabel="iteration", ylabel="gradient norm")
    _set_integer_ticks(ax)
    ax.legend()
    return ax


def coefficient_paths(
    path: RegularizationPath, ax: Axes | None = None, *, of_class: Any = None, most: int = 200
) -> Axes:
    """Plot each feature's coefficient norm over the classes, or one class's coefficient, against C.

    `path` is a `RegularizationPath`, and `of_class` is the label of that class. `most` is the
    maximum number of features to draw, largest first. The legend lists the 10 largest.
    """
    check_plot_argument("path", path, "Cs", "the result of regularization_path")
    ax = get_or_create_axes(ax, 8)
    order = np.argsort(path.Cs)
    classes = to_label_list(path.classes)
    coefs = drop_intercept_column(vars(path)["rows"])
    # Arithmetic on all columns of hashed features would allocate their zeros.
    coefs = coefs if isinstance(coefs, CompactArray) else CompactArray.from_dense(coefs)
    if of_class is None:
        curves = np.linalg.norm(coefs.values, axis=1)
        label = "norm of the coefficients"
    elif of_class in classes:
        curves = coefs.values[:, classes.index(of_class)]
        label = f"coefficient for {format_labels([of_class])[0]}"
    else:
        raise ValueError(f"of_class must be one of {classes}; got {of_class!r}.")
    positions = _find_largest_nonzero(abs(curves).max(axis=0), most)
    legend_features = coefs.columns[positions[:MAX_LEGEND_FEATURES]]
    names = _format_feature_labels(path.feature_names, legend_features)
    for rank, j in enumerate(positions):
        if rank < MAX_LEGEND_FEATURES:
            ax.plot(path.Cs[order], curves[order, j], label=names[rank])
        else:
            ax.plot(path.Cs[order], curves[order, j], color="0.8", linewidth=0.6, zorder=1)
    ax.set(xscale="log", xlabel="C", ylabel=label)
    add_outside_legend(ax)
    return ax


def cv_curve(model: Any, ax: Axes | None = None) -> Axes:
    """Plot the mean score of the CV estimator `model`, its standard error and the chosen value."""
    check_plot_argument("model", model, "scores_", "a fitted CV estimator")
    if isinstance(model.scores_, dict):
        raise ValueError("model must be fitted with use_legacy_attributes=False; got True.")
    ax = get_or_create_axes(ax)
    is_size_search = hasattr(model, "sizes_")
    grid, selected_value = (
        (model.sizes_, model.n_features_) if is_size_search else (model.Cs_, model.C_)
    )
    scores = model.scores_.reshape(len(model.scores_), -1, len(grid))
    order = np.argsort(grid)
    for ratio_index, fold_scores in enumerate(scores[:, :, order].swapaxes(0, 1)):
        standard_errors = None
        if len(fold_scores) > 1:
            standard_errors = fold_scores.std(axis=0, ddof=1) / np.sqrt(len(fold_scores))
        label = f"l1_ratio {model.l1_ratios_[ratio_index]:g}" if scores.shape[1] > 1 else None
        ax.errorbar(
            grid[order],
            fold_scores.mean(axis=0),
            standard_errors,
            marker=".",
            capsize=2,
            label=label,
        )
    ratio_suffix = f", l1_ratio {model.l1_ratio_:g}" if scores.shape[1] > 1 else ""
    chosen_label = f"chosen: {selected_value:.3g}{ratio_suffix}"
    ax.axvline(selected_value, color="0.4", linestyle="--", label=chosen_label)
    scoring = getattr(model, "scoring", None) or "negative log loss"
    ax.set(
        xscale="linear" if is_size_search else "log", xlabel="features" if is_size_search else "C"
    )
    if is_size_search:
        _set_integer_ticks(ax)  # Setting the scale resets the ticks, so this must follow it.
        scoring = scoring if model.criterion == "cv" else f"negative {model.criterion.upper()}"
    ax.set_ylabel(scoring if isinstance(scoring, str) else "score")
    ax.legend()
    return ax


def selected_features(model: Any, ax: Axes | None = None, *, most: int = 50) -> Axes:
    """Draw a heat map of the nonzero coefficients of `model`, by feature and class.

    `most` is the maximum number of features to draw, in decreasing order of coefficient norm.
    """
    check_plot_argument("model", model, "result_", "a fitted model")
    is_multilabel = isinstance(model.result_, MultilabelResult)
    used_coef = CompactArray.from_dense(
        model._get_coefficient_matrix()[:-1].T if is_multilabel else model.result_.coef
    )
    coef = used_coef.values
    positions = _find_largest_nonzero(np.linalg.norm(coef, axis=0), most)
    feature_indices = used_coef.columns[positions]
    if not feature_indices.size:
        raise ValueError(f"model must have a nonzero coefficient to draw; got 0 with most={most}.")
    names = model.coef_names_
    max_abs_coef = float(abs(coef).max())
    labels = format_labels(model.classes_[-len(coef) :])
    max_label_length = max(map(len, labels))
    width = 4.5 + 0.25 * len(labels)
    height = 1.2 + 0.22 * len(feature_indices) + 0.06 * max_label_length
    ax = get_or_create_axes(ax, max(6, width), max(3, height))
    image = ax.imshow(
        coef[:, positions].T,
        cmap="RdBu_r",
        vmin=-max_abs_coef,
        vmax=max_abs_coef,
        aspect="auto",
    )
    ax.set_xticks(
        range(len(labels)), labels, **(ROTATED_LABEL_STYLE if max_label_length > 2 else {})
    )
    ax.set_yticks(range(len(feature_indices)), _format_feature_labels(names, feature_indices))
    ax.set_xlabel("label" if is_multilabel else "class")
    ax.figure.colorbar(image, ax=ax, label="coefficient")
    if (n_used := len(used_coef.columns)) > len(feature_indices):
        ax.set_title(f"The largest {len(feature_indices)} of {n_used} features")
    return ax


def _set_integer_ticks(ax: Axes) -> None:
    ax.locator_params("x", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1)


def _find_largest_nonzero(magnitudes: FloatArray, max_count: int) -> IndexArray:
    """Return the indices of up to `max_count` nonzero `magnitudes`, largest first."""
    return np.argsort(-magnitudes, kind="stable")[
        : min(max_count, int(np.count_nonzero(magnitudes)))
    ]


def _format_feature_labels(names: Any, feature_indices: IndexArray) -> list[str]:
    return format_labels(f"x{j}" if names is None else names[j] for j in feature_indices)
