"""Parse the arguments of a table's `wald_test`, `contrast`, `marginal_effects` and `margins`."""

import math
import reprlib
from collections.abc import Callable, Iterable, Mapping
from itertools import product
from numbers import Real
from typing import Any

import numpy as np

from softlogit import limits
from softlogit.array_types import FloatArray, IndexArray
from softlogit.inputs.data.numeric_arrays import read_finite_array
from softlogit.inputs.feature_groups import read_columns
from softlogit.inputs.frames.dataframes import get_column_names, get_row_index


def read_tested_columns(
    features: Any,
    column_names: list[Any],
    terms: dict[Any, IndexArray],
    find_terms: Callable[[Any], list[Any]],
    n_classes: int,
) -> IndexArray:
    """Return the column indices that `features` selects by term, column name, index or mask.

    `find_terms(variable)` returns the terms of a variable that is not itself a term, such as the
    term `C(g)` of the variable `g`.
    """
    is_single = np.isscalar(features) or (isinstance(features, tuple) and features in column_names)
    selectors = [features] if is_single else list(features)
    if isinstance(features, Mapping) or _is_contrast(selectors, column_names, n_classes):
        raise ValueError(
            "features must contain feature names or indices, not contrast weights; got "
            f"{reprlib.repr(features)}. Use contrast(...) to test a contrast."
        )
    term_columns, column_selectors = [], []
    for selector in selectors:
        selector = _match_spelling(selector, [*terms, *column_names])
        if not isinstance(selector, str):
            column_selectors.append(selector)
        elif selector in terms:
            term_columns.append(terms[selector])
        elif selector not in column_names and (variable_terms := find_terms(selector)):
            term_columns.extend(terms[term] for term in variable_terms)
        else:
            column_selectors.append(selector)
    n_columns = len(column_names)
    indices = read_columns(column_selectors, column_names, n_columns, "features")
    return np.unique(np.concatenate([indices % max(n_columns, 1), *term_columns]))


def _match_spelling(name: Any, candidates: list[Any]) -> Any:
    """Return the candidate that equals `name` except for spaces and quotes, or else `name`.

    A formula's code is normalized, so that I(x**2) becomes I(x ** 2).
    """
    if not isinstance(name, str) or name in candidates or "(" not in name:
        return name
    normalized_name = name.replace(" ", "").replace('"', "'")
    matches = (
        candidate for candidate in candidates if str(candidate).replace(" ", "") == normalized_name
    )
    return next(matches, name)


def _is_contrast(values: list[Any], column_names: list[Any], n_classes: int) -> bool:
    """Return True if `values` are more plausibly contrast weights than selectors of columns."""
    if any(isinstance(value, list | np.ndarray) for value in values):
        return True
    if not all(isinstance(value, Real) and not isinstance(value, bool) for value in values):
        return False
    if len(set(values)) < len(values):
        return True
    if all(value in column_names for value in values):
        return False
    n_terms = len(column_names) + 1
    has_contrast_length = len(values) in (n_terms - 1, n_terms, n_terms * (n_classes - 1))
    has_both_signs = len(values) > 1 and min(values) < 0 < max(values)
    has_floats = any(isinstance(value, float | np.floating) for value in values)
    return (has_contrast_length and has_both_signs) or has_floats


def read_indicator_groups(factors: Any, names: list[Any]) -> list[list[int]]:
    """Return the column indices of each group in `factors`, given the columns' `names`."""
    groups = [factors] if isinstance(factors, str) else list(factors)
    if any(np.isscalar(group) or (isinstance(group, tuple) and group in names) for group in groups):
        raise ValueError(
            "factors must contain a list of columns for each factor; got the flat list "
            f"{reprlib.repr(groups)}. For one factor, pass [{groups!r}]."
        )
    return [
        (read_columns(group, names, len(names), "factors") % len(names)).tolist()
        for group in groups
    ]


def read_contrasts(weights: Any, classes: list[Any], terms: list[Any]) -> tuple[FloatArray, bool]:
    """Return `weights` as an (n_contrasts, n_classes, n_terms) array, and `is_within_classes`.

    `is_within_classes` is True if each contrast applies to every class separately. The class axis
    then has length 1.
    """
    column_names = get_column_names(weights, "A contrast")
    if column_names is not None and set(column_names) <= set(terms):
        matrix = read_finite_array(weights, "A contrast")
        weights = [dict(zip(column_names, row, strict=True)) for row in matrix]
    index = get_row_index(weights)
    if index is not None and index.dtype.kind == "O" and weights.ndim == 1:
        weights = weights.to_dict()

    if isinstance(weights, Mapping) or not isinstance(weights, Iterable):
        rows = [weights]
    else:
        rows = list(weights if isinstance(weights, list) else np.asarray(weights).flat)
    if rows and all(isinstance(row, Mapping) for row in rows):
        matrices = [_read_named_weights(row, classes, terms) for row in rows]
        if len({matrix.shape for matrix in matrices}) > 1:
            raise ValueError(
                "weights must use (class, term) keys in every contrast or in none; got both kinds."
            )
        array = np.array(matrices)
    else:
        array = np.atleast_2d(read_finite_array(weights, "A contrast"))
        if array.ndim > 2 or array.shape[1] not in (len(terms), len(classes) * len(terms)):
            raise ValueError(
                f"Each contrast in weights must have {len(terms)} entries (one per term: "
                f"{terms[:3]}...) or {len(classes) * len(terms)} (one per entry of coef.ravel()), "
                f"or be a dict from terms to weights; got shape {np.shape(weights)}."
            )
        array = array.reshape(len(array), -1, len(terms))
    is_nonzero = array.any(axis=(1, 2))
    if not is_nonzero.all():
        raise ValueError(
            "Each contrast in weights must have a nonzero entry; got all zeros in the contrast at "
            f"index {is_nonzero.argmin()}."
        )
    return array, array.shape[1] == 1


def _read_named_weights(
    contrast: Mapping[Any, Any], classes: list[Any], terms: list[Any]
) -> FloatArray:
    """Return `contrast` as an (n_classes, n_terms) array, with one row if no key has a class."""
    contrast = {_match_spelling(key, terms): weight for key, weight in contrast.items()}
    is_within_classes = all(key in terms for key in contrast)
    values = read_finite_array(list(contrast.values()), "A contrast")
    weights = np.zeros((1 if is_within_classes else len(classes), len(terms)))
    # Sort unknown keys first, so that the error reports an unknown key rather than a valid term.
    for key, weight in sorted(
        zip(contrast, values, strict=True), key=lambda pair: pair[0] in terms
    ):
        is_pair = isinstance(key, tuple) and len(key) == 2 and key[0] in classes and key[1] in terms
        if not (is_within_classes or is_pair):
            raise ValueError(
                f"The keys of a contrast in weights must all be terms in {terms}, or all be "
                f"(class, term) pairs with a class in {classes}; got {key!r}."
            )
        class_index, term = (0, key) if is_within_classes else (classes.index(key[0]), key[1])
        if terms.count(term) > 1:
            raise ValueError(
                f"Each key of a contrast in weights must identify one term; got {key!r}, which is "
                "ambiguous because it names both a feature and the intercept. Rename that "
                "feature, or pass weights as an array."
            )
        weights[class_index, terms.index(term)] = weight
    return weights


def _to_hashable(value: Any) -> Any:
    """Return the value of a vector column as a tuple, and any other value unchanged."""
    return tuple(np.ravel(value).tolist()) if isinstance(value, list | np.ndarray) else value


def read_margins_grid(at: Any, variables: list[Any]) -> list[dict[Any, Any]]:
    """Return every combination of the values in `at`, with the last variable changing fastest."""
    at = {} if at is None else at
    if not isinstance(at, Mapping):
        raise ValueError(
            "at must be a dict from variables to a value or a list of values; got "
            f"{type(at).__name__}."
        )
    unknown_variables = [name for name in at if name not in variables]
    if unknown_variables:
        raise ValueError(
            f"The keys of at must be variables of the model; got {unknown_variables}. The "
            f"variables are {variables}."
        )
    axes = [
        list(map(_to_hashable, value))
        if isinstance(value, Iterable) and not isinstance(value, str)
        else [value]
        for value in at.values()
    ]
    n_combinations = math.prod(map(len, axes))
    if not 0 < n_combinations <= limits.MAX_MARGIN_COMBINATIONS:
        raise ValueError(
            f"at must specify between 1 and {limits.MAX_MARGIN_COMBINATIONS:,} combinations of "
            f"values; got {n_combinations:,}."
        )
    return [dict(zip(at, values, strict=True)) for values in product(*axes)]
