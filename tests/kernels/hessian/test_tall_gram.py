"""Tests of the Gram matrices of a tall sparse X against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.sparse import csr_array

from softlogit.designs.sparse import SparseDesign
from softlogit.kernels.hessian.sparse_gram import compute_tall_sparse_gram


@pytest.mark.parametrize(("n_matrices", "n_threads"), [(1, 1), (1, 3), (4, 2)])
def test_tall_gram_matches_numpy_with_unsorted_and_empty_rows(n_matrices, n_threads):
    rng = np.random.default_rng(n_matrices)
    X = rng.normal(size=(20_000, 30)) * (rng.random((20_000, 30)) < 0.15)
    permutation = rng.permutation(30)
    weights = rng.random((len(X), n_matrices))
    design = SparseDesign(csr_array(X)[:, permutation], n_threads)
    assert not design.matrix.has_sorted_indices
    X_augmented = np.c_[X[:, permutation], np.ones(len(X))]
    grams = compute_tall_sparse_gram(design.get_csr_view(X.dtype), 30, weights, n_threads)
    assert_allclose(grams, [X_augmented.T * w @ X_augmented for w in weights.T], atol=1e-9)
