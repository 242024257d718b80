"""Time of the passes in `CrossEntropy`, compared with scikit-learn's `LinearModelLoss`."""

from functools import partial

import numpy as np
from cases import generate_dataset
from sklearn._loss import HalfMultinomialLoss
from sklearn.linear_model._linear_loss import LinearModelLoss
from timing import (
    format_duration,
    measure_best_over_threads,
    measure_seconds_after_idle,
    print_header,
    print_row,
    print_speedup_summary,
)

import softlogit as sl

SHAPES = [(500_000, 54, 7), (60_000, 784, 10), (50_000, 384, 100), (1_000_000, 10, 3)]


def make_coefficients(X, y):
    """Return random coefficients of shape (n_classes, n_features) that give moderate logits."""
    scale = np.sqrt(X.shape[1]) * float(X[:1000].max())
    W = np.random.default_rng(0).standard_normal((y.max() + 1, X.shape[1])) / scale
    return W.astype(X.dtype)


def measure_scikit_learn_seconds(method_name, X, y, W, thread_counts):
    """Return the best time of a `LinearModelLoss` method over OpenMP and BLAS thread counts."""
    loss = LinearModelLoss(HalfMultinomialLoss(n_classes=len(W)), fit_intercept=False)
    call = partial(getattr(loss, method_name), np.asfortranarray(W), X, y.astype(X.dtype))
    return min(
        measure_best_over_threads(partial(call, n_threads=n_threads), thread_counts, 0.5)
        for n_threads in thread_counts
    )


def measure_gradient_seconds(X, targets, W):
    return measure_seconds_after_idle(partial(sl.CrossEntropy(X, targets).value_and_gradient, W))


def print_gradient_table(thread_counts):
    columns = "N x D, K", "type", "softlogit", "scikit-learn", "ratio", "soft labels / hard"
    print_header("Loss and gradient", *columns)
    speedups = []
    for N, D, K in SHAPES:
        X, y = generate_dataset(N, D, K)
        soft_labels = np.random.default_rng(0).dirichlet(np.ones(K), N)
        for dtype in ("float64", "float32"):
            X = X.astype(dtype)
            W = make_coefficients(X, y)
            seconds = measure_gradient_seconds(X, y, W)
            soft_label_seconds = measure_gradient_seconds(X, soft_labels, W)
            peer_seconds = measure_scikit_learn_seconds("loss_gradient", X, y, W, thread_counts)
            speedups.append(peer_seconds / seconds)
            durations = map(format_duration, (seconds, peer_seconds))
            ratios = f"{speedups[-1]:.1f}x", f"{soft_label_seconds / seconds:.2f}"
            print_row(f"{N} x {D}, {K}", dtype, *durations, *ratios)
    print_speedup_summary(speedups)


def print_hessian_table(cases, thread_counts):
    print_header("Hessian assembly", "data", "softlogit", "scikit-learn", "ratio")
    for label, X, y, _ in cases:
        W = make_coefficients(X, y)
        seconds = measure_seconds_after_idle(partial(sl.CrossEntropy(X, y).hessian, W))
        peer_seconds = measure_scikit_learn_seconds("gradient_hessian", X, y, W, thread_counts)
        durations = map(format_duration, (seconds, peer_seconds))
        print_row(label, *durations, f"{peer_seconds / seconds:.1f}x")


def measure_kernel_seconds(method_name, X, y, C, n_threads):
    method = getattr(sl.CrossEntropy(X, y, n_threads=n_threads), method_name)
    return measure_seconds_after_idle(partial(method, make_coefficients(X, y)), 0.7)


def print_thread_table(dense_case, sparse_case, narrow_case, thread_counts):
    """Print the time and speedup at each of `thread_counts`. A case is (label, X, y, C)."""
    columns = [f"{count} threads" if count > 1 else "1 thread" for count in thread_counts]
    print_header("Threads", "work", *columns)
    for task_name, measure_task, (label, *task_arguments) in [
        ("dense pass", partial(measure_kernel_seconds, "value_and_gradient"), dense_case),
        ("sparse pass", partial(measure_kernel_seconds, "value_and_gradient"), sparse_case),
        ("Hessian", partial(measure_kernel_seconds, "hessian"), narrow_case),
    ]:
        timings = [measure_task(*task_arguments, n_threads) for n_threads in thread_counts]
        cells = [f"{format_duration(seconds)} ({timings[0] / seconds:.1f}x)" for seconds in timings]
        print_row(f"{task_name}, {label}", *cells)
