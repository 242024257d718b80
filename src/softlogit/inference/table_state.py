"""The pickled state of an `Inference`, whose keys are independent of its attribute names."""

import math
from typing import Any

from softlogit.inference.fit_state import Estimate
from softlogit.inference.row_labels import RowLabels
lazy from softlogit.inputs.formula.design import Formula

# The keys of the attributes that were renamed after a release stored them.
STORED_KEYS = {"_estimate": "_found", "_has_soft_labels": "_is_soft", "_weighted_rows": "_rows"}


def to_state(attributes: dict[str, Any], store_data: bool) -> dict[str, Any]:
    """Return the state of a table with `attributes`. It holds rows only if `store_data` is True."""
    state = {STORED_KEYS.get(name, name): value for name, value in attributes.items()}
    state.pop("_variables", None)
    state.pop("_n_threads", None)
    if (row_labels := state.pop("_row_labels", None)) is not None and store_data:
        state["_row_labels"] = row_labels.to_state()
    state["_found"] = attributes["_estimate"].to_state(store_data)
    formula = attributes.get("_formula")
    has_rows = attributes["_estimate"].training_rows is not None
    if isinstance(formula, dict) and has_rows and not store_data:
        formula = Formula.from_state(formula)
    if formula is not None and not isinstance(formula, dict):
        state["_formula"] = formula.to_state(store_data)
    if not store_data:
        state.pop("_rows", None)
    return state


def from_state(state: dict[str, Any]) -> dict[str, Any]:
    """Return the attributes of a table, given its state in any released format."""
    names = {key: name for name, key in STORED_KEYS.items()}
    attributes = {names.get(key, key): value for key, value in state.items()}
    # Format 2 stored an instance, whose attributes are the keys of the later formats.
    stored_estimate = state["_found"]
    estimate = Estimate.from_state(
        stored_estimate if isinstance(stored_estimate, dict) else vars(stored_estimate)
    )
    attributes["_estimate"] = estimate
    if "_row_labels" in state:
        attributes["_row_labels"] = RowLabels(**state["_row_labels"])
    if "store_data" not in state:
        _migrate_from_format_4(attributes, estimate)
    return attributes


def _migrate_from_format_4(attributes: dict[str, Any], estimate: Estimate) -> None:
    offset_column = attributes.pop("_offset_column", None)
    attributes["_column_arguments"] = {} if offset_column is None else {"offset": offset_column}
    attributes["_profile_results"] = {}
    attributes["store_data"] = True
    attributes["_design_df"] = attributes.get("df_residual", math.inf) + len(estimate.W) - 1
    del attributes["z"], attributes["pvalues"]
