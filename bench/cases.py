"""Data sets for the benchmarks, and a NumPy implementation of the objective."""

import os
from pathlib import Path

import numpy as np
from scipy import sparse
from scipy.signal import lfilter
from scipy.special import log_softmax
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.preprocessing import StandardScaler

PREPROCESSORS = {
    "raw": lambda X: X,
    "standardized": lambda X: StandardScaler(with_mean=not sparse.issparse(X)).fit_transform(X),
    "/ 255": lambda X: X / 255,
    "tf-idf": lambda X: TfidfTransformer().fit_transform(X),
}

# Each data set maps to its key in PREPROCESSORS and its value of C.
FIT_CASES = {
    "letter": ("raw", 1.0),
    "shuttle": ("raw", 1.0),
    "covtype93k": ("standardized", 1.0),
    "dna": ("raw", 1.0),
    "isolet1560": ("raw", 1.0),
    "banking77_minilm": ("raw", 10.0),
    "fashion_mnist": ("/ 255", 1.0),
    "r8": ("tf-idf", 10.0),
    "news20": ("tf-idf", 10.0),
}


def get_data_directory():
    """Return the path in SOFTLOGIT_DATA, or None if that is not set."""
    directory = os.environ.get("SOFTLOGIT_DATA")
    return Path(directory) if directory else None


def load_dataset(name, preparation="raw", soft=False):
    """Return X in float64 and the label indices or, if `soft`, the class probabilities."""
    with np.load(get_data_directory() / f"{name}.npz") as file:
        if "X" in file:
            X = np.ascontiguousarray(file["X"], np.float64)
        else:
            csr_arrays = file["data"].astype(np.float64), file["indices"], file["indptr"]
            X = sparse.csr_matrix(csr_arrays, shape=tuple(file["shape"]))
        y = file["T"] if soft else np.unique(file["y"], return_inverse=True)[1]
    return PREPROCESSORS[preparation](X), y


def generate_dataset(n_rows, n_features, n_classes, density=None, seed=0):
    """Return generated features X and sampled labels y.

    X has dense correlated columns if `density` is None, and is a sparse tf-idf matrix otherwise.
    """
    rng = np.random.default_rng(seed)
    if density is None:
        X = rng.standard_normal((n_rows, n_features))
        X += 0.5 * rng.standard_normal((n_rows, 3)) @ rng.standard_normal((3, n_features))
    else:
        n_entries = round(n_rows * n_features * density)
        columns = (n_features ** rng.random(n_entries)).astype(np.int32) - 1
        rows = rng.integers(n_rows, size=n_entries, dtype=np.int32)
        X = sparse.csr_matrix((np.ones(n_entries), (rows, columns)), shape=(n_rows, n_features))
        X = TfidfTransformer().fit_transform(X)
    logits = X @ rng.standard_normal((n_features, n_classes))
    logits *= 2 / logits.std()
    y = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    return X, np.unique(y, return_inverse=True)[1]


def generate_pixels(n_rows, n_features, n_classes, seed=0):
    """Return pixel features X in [0, 255], and labels y.

    X is dense with many zeros. The classes form groups of three that have similar means.
    """
    rng = np.random.default_rng(seed)
    y = rng.integers(n_classes, size=n_rows)
    triple_means, class_means = rng.standard_normal((2, n_classes, n_features)) / np.sqrt(
        n_features
    )
    X = (6 * triple_means[y // 3] + 2 * class_means[y]) + rng.standard_normal((n_rows, n_features))
    return (80 * (X - np.linspace(-1, 3, n_features))).clip(0, 255).round(), y


def format_shape_label(n_rows, n_features, n_classes, density=None):
    prefix = "sparse " if density else ""
    return f"{prefix}{n_rows} x {n_features}, K = {n_classes}"


def compute_objective(X, y, C, coef, intercept):
    """Return the cross-entropy of (`coef`, `intercept`) plus |coef|^2 / (2 C), in float64."""
    coef = np.asarray(coef, np.float64)
    logits = X @ coef.T + intercept
    if len(coef) == 1:
        logits = np.hstack([np.zeros_like(logits), logits])
    return -log_softmax(logits, axis=1)[np.arange(len(y)), y].sum() + (coef**2).sum() / (2 * C)


def generate_sparse_signal(
    n_rows, n_features, n_classes, size, correlation, seed=0, signal_scale=1.0
):
    """Return X, labels that depend on `size` features, and the indices of those features.

    The correlation of features i and j is `correlation` ** abs(i - j).
    """
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n_rows, n_features))
    X[:, 1:] *= np.sqrt(1 - correlation**2)
    X = np.ascontiguousarray(lfilter([1], [1, -correlation], X))
    true_support = np.sort(rng.choice(n_features, size, replace=False))
    logits = signal_scale * X[:, true_support] @ rng.standard_normal((size, n_classes))
    return X, (logits + rng.gumbel(size=logits.shape)).argmax(axis=1), true_support
