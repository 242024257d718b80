"""Compact storage for the `FitResult` of a model with many features.

A packed result refers to the model's `coef_`, dense or sparse, and stores each penalty vector as a
fill value plus the entries that differ from it. Full arrays are built on attribute access.
"""

from typing import Any

import numpy as np

from softlogit.array_types import FloatArray
from softlogit.fitting.compact_array import CompactArray, should_compact, to_dense
from softlogit.fitting.preprocessing.class_mapping import to_class_rows

# Below this coefficient count, the memory saved does not justify the time spent packing.
MIN_PACKED_COEF_COUNT = 1000
PENALTY_FIELDS = ("ridge", "lasso")
PACKED_FIELDS = ("coef", *PENALTY_FIELDS)


def is_packable(result: Any, coef: Any) -> bool:
    """Return whether `coef`, in the layout of a model's `coef_`, can replace `result.coef`."""
    if "_packed" in vars(result):
        return result._packed["coef"] is coef
    is_wide = result.coef.size >= MIN_PACKED_COEF_COUNT and isinstance(coef, np.ndarray)
    return is_wide and coef.ndim == 2 and np.array_equal(to_class_rows(coef), result.coef)


def pack_result[Result](result: Result, coef: Any) -> Result:
    """Return a packed copy of `result` that refers to `coef` instead of its own coefficients."""
    packed_result = object.__new__(type(result))
    fields = vars(packed_result)
    fields.update(vars(result))
    if "_packed" not in fields:
        del fields["coef"]
        # A view would prevent the coefficient array from being freed.
        fields["intercept"] = fields["intercept"].copy()
        fields["_packed"] = compress_penalties(fields)
        for name in fields["_packed"]:
            del fields[name]
    fields["_packed"] = {**fields["_packed"], "coef": coef}
    return packed_result


def get_result_state(result: Any) -> dict[str, Any]:
    """Return the pickled state of `result`, with wide coefficients as a `CompactArray`."""
    state: dict[str, Any] = vars(result)
    coef = state["_packed"]["coef"] if "_packed" in state else state["coef"]
    if not should_compact(coef):
        return state
    return dict(vars(pack_result(result, CompactArray.from_dense(coef))))


def set_result_state(result: Any, state: dict[str, Any]) -> None:
    vars(result).update(state)
    if "_packed" in state:
        vars(result)["_packed"] = state["_packed"] | {"coef": to_dense(state["_packed"]["coef"])}


def compress_penalties(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the penalty vectors among `fields` that can be compressed, in compressed form."""
    return {
        name: compressed_vector
        for name in PENALTY_FIELDS
        if fields.get(name) is not None and (compressed_vector := _compress_vector(fields[name]))
    }


def expand_penalty(vector: Any) -> Any:
    """Return the array of a compressed `vector`. An array or None is returned unchanged."""
    if not isinstance(vector, tuple):
        return vector
    length, fill_value, indices, other_values = vector
    values = np.full(length, fill_value)
    values[indices] = other_values
    return values


def _compress_vector(values: FloatArray) -> tuple[Any, ...] | None:
    """Return (length, fill value, indices of other entries, their values) for `values`.

    Return None if at least half of the entries differ from the fill value.
    """
    sample = np.sort(values[:: 1 + len(values) // 100])
    fill_value = float(sample[len(sample) // 2])
    indices = np.flatnonzero(values != fill_value)
    if 2 * len(indices) >= len(values):
        return None
    return len(values), fill_value, indices, values[indices]


class PackedField:
    """A non-data descriptor that unpacks a field missing from the instance's `__dict__`."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, result: Any, owner: type) -> FloatArray | None:
        if (packed_value := getattr(result, "_packed", {}).get(self.name)) is None:
            return None  # Results pickled before the `lasso` field existed lack it.
        if self.name == "coef":
            return to_class_rows(
                packed_value if isinstance(packed_value, np.ndarray) else packed_value.toarray()
            )
        return np.asarray(expand_penalty(packed_value))
