"""Store the wide, mostly zero attributes of a fitted model by their nonzeros in a pickle."""

from typing import Any

import numpy as np
from scipy.sparse import issparse

from softlogit.fitting.compact_array import MIN_COMPACT_COLUMNS, CompactArray, should_compact
from softlogit.inputs.coefficients import to_feature_major

# The attributes that can have an entry for each feature.
WIDE_ATTRIBUTES = ("coef_", "coefs_paths_", "selection_frequency_", "support_")


def compact_fitted_arrays(state: dict[str, Any], coef: Any) -> None:
    """Replace the arrays in `state` that are worth it by a `CompactArray`, and list their names.

    `coef` is the model's `coef_`. If it is sparse, narrow arrays are replaced too.
    """
    is_array = isinstance(coef, np.ndarray)
    is_sparsified = not is_array and issparse(coef)
    if not (is_sparsified or (is_array and coef.size >= MIN_COMPACT_COLUMNS)):
        return
    names = []
    for name in WIDE_ATTRIBUTES:
        value: Any = state.get(name)
        # With use_legacy_attributes, coefs_paths_ has an array for each class.
        arrays = value if isinstance(value, dict) else {None: value}
        if arrays and all(should_compact(array, is_sparsified) for array in arrays.values()):
            compact_arrays = {key: CompactArray.from_dense(array) for key, array in arrays.items()}
            state[name] = compact_arrays if arrays is value else compact_arrays[None]
            names.append(name)
    if names:
        state["_compact_names"] = names


def expand_fitted_arrays(state: dict[str, Any]) -> None:
    """Undo `compact_fitted_arrays` in `state`."""
    for name in state.pop("_compact_names"):
        if isinstance(value := state[name], dict):
            state[name] = {key: array.to_dense() for key, array in value.items()}
        elif name == "coef_" and "n_iter_" in state and value.values.ndim == 2:
            W = to_feature_major(value, state.get("intercept_", 0.0))
            state["coef_"], state["intercept_"] = W[:-1].T, W[-1]
        else:
            state[name] = value.to_dense()
