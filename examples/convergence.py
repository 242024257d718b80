"""Plot Nwaigwe and Rychlik's Figure 1, and gradient descent's predicted and observed convergence.

Usage: python examples/convergence.py output.png
"""

import sys
import warnings

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_iris
from sklearn.exceptions import ConvergenceWarning
from sklearn.preprocessing import scale

import softlogit as sl


def sample_min_eigenvalue_ratios(n_classes, rng):
    """Return lambda_min / p_min in the paper's basis, for 2000 random probability vectors p.

    The data is a single row x = 1, whose Hessian is diag(p) - p p'.
    """
    P = rng.random((2000, n_classes))
    P /= P.sum(axis=1, keepdims=True)
    return [
        sl.hessian_extremes([[1]], np.log(p)[:, None], basis="deviation")[0] / p.min() for p in P
    ]


def plot_figure_1(axes):
    rng = np.random.default_rng(0)
    for n_classes in range(3, 19, 3):
        ratios = sample_min_eigenvalue_ratios(n_classes, rng)
        label = f"K = {n_classes}, median {np.median(ratios):.2f}"
        axes.hist(ratios, np.linspace(1, 3, 61), histtype="step", label=label)
        print(label)
    axes.set(title="The paper's Figure 1", xlabel="λ_min / p_min", ylabel="draws, of 2000")
    axes.legend()


def plot_descent(axes, label_smoothing):
    X, y = load_iris(return_X_y=True)
    for step in ("safe", "optimal"):
        result = sl.gradient_descent(
            scale(X),
            y,
            step=step,
            fit_intercept=True,
            label_smoothing=label_smoothing,
            max_iter=4000,
        )
        norms = result.history.gradient_norm
        (line,) = axes.semilogy(norms, label=f"{step} step: {result.status}")
        if result.predicted_rate is not None:
            remaining_iterations = np.arange(len(norms))[::-1]
            predicted_norms = norms[-1] / result.predicted_rate**remaining_iterations
            label = (
                f"rate {result.predicted_rate:.4f} predicted, {result.observed_rate:.4f} observed"
            )
            axes.semilogy(predicted_norms, ":", color=line.get_color(), linewidth=3, label=label)
    title = f"Iris, label smoothing {label_smoothing}"
    axes.set(title=title, xlabel="iteration", ylabel="gradient norm", ylim=(1e-6, 1e4))
    axes.legend()


if __name__ == "__main__":
    # Without label smoothing, the iris data is separated, so gradient descent cannot converge.
    warnings.simplefilter("ignore", ConvergenceWarning)
    figure = Figure((15, 4.5), layout="constrained")
    histogram_axes, smoothed_axes, unsmoothed_axes = figure.subplots(1, 3)
    plot_figure_1(histogram_axes)
    plot_descent(smoothed_axes, 0.1)
    plot_descent(unsmoothed_axes, 0.0)
    figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "convergence.png")
