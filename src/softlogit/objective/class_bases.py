"""Coordinate systems for the coefficients of K classes.

Adding the same vector to every class leaves the loss unchanged, so only K - 1 coordinates per
feature are identifiable.
"""

from functools import cache, lru_cache

import numpy as np
from scipy.linalg import helmert

from softlogit.array_types import FloatArray

BASIS_NAMES = ("orthonormal", "deviation")
COORDINATE_NAMES = ("sum-to-zero", *BASIS_NAMES, "reference")


@cache
def get_class_basis(name: str, n_classes: int) -> FloatArray:
    """Return a basis of shape (K, K - 1) whose columns sum to zero.

    `name` is "orthonormal" for the Helmert basis, or "deviation" for the identity matrix above a
    row of -1.
    """
    if name == "orthonormal":
        return np.asarray(helmert(n_classes).T)
    return np.vstack([np.eye(n_classes - 1), -np.ones(n_classes - 1)])


@lru_cache(16)
def get_reference_transform(n_classes: int, reference: int) -> FloatArray:
    """Return the map from orthonormal coordinates to differences from the class `reference`."""
    basis = get_class_basis("orthonormal", n_classes)
    return np.asarray(np.delete(basis, reference, axis=0) - basis[reference])


def to_sum_to_zero(coef: FloatArray, coordinates: str, reference: int) -> FloatArray:
    """Convert `coef` from `coordinates` to one row per class, with columns that sum to zero."""
    if coordinates in BASIS_NAMES:
        return np.asarray(get_class_basis(coordinates, len(coef) + 1) @ coef)
    if coordinates == "reference":
        coef = np.insert(coef, reference, 0.0, axis=0)
    centered_coef: FloatArray = coef - coef.mean(axis=0)
    return centered_coef


def from_sum_to_zero(coef: FloatArray, coordinates: str, reference: int) -> FloatArray:
    """Convert `coef`, with one row per class and columns that sum to zero, to `coordinates`."""
    if coordinates == "orthonormal":
        return np.asarray(get_class_basis(coordinates, len(coef)).T @ coef)
    if coordinates == "reference":
        return np.asarray(np.delete(coef - coef[reference], reference, axis=0))
    return coef[:-1] if coordinates == "deviation" else coef


def flatten_coefficients(W: FloatArray) -> FloatArray:
    """Return W, of shape (n_terms, K), as K - 1 concatenated vectors in the orthonormal basis."""
    return np.asarray(W.dot(get_class_basis("orthonormal", W.shape[1])).T.ravel())


def unflatten_coefficients(flat_coef: FloatArray, n_classes: int) -> FloatArray:
    """Return the sum-to-zero W for which `flatten_coefficients(W)` is `flat_coef`."""
    basis = get_class_basis("orthonormal", n_classes)
    return np.asarray((basis @ flat_coef.reshape(n_classes - 1, -1)).T)


def unflatten_covariance(covariance: FloatArray, n_classes: int) -> FloatArray:
    """Convert the `covariance` of the flattened W to an array indexed by class and term.

    Element [k, i, j, l] of the result is cov(W[i, k], W[l, j]).
    """
    basis = get_class_basis("orthonormal", n_classes)
    n_terms = len(covariance) // (n_classes - 1)
    M = basis @ covariance.reshape(n_classes - 1, -1)
    M = basis @ M.reshape(-1, n_classes - 1, n_terms)
    return np.reshape(M, (n_classes, n_terms, n_classes, n_terms))
