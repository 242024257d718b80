"""The terms of margins and marginal effects, and differences and ratios between them."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from softlogit.array_types import Array, FloatArray, IndexArray
from softlogit.inference import formatting
from softlogit.inference.average_covariance import AverageCovariance

COMPARISON_KINDS = ("difference", "ratio", "odds_ratio")
RATIO_KINDS = ("ratio", "odds_ratio")
# The comparisons that are defined for each kind of table.
VALID_COMPARISONS = {
    "probability": COMPARISON_KINDS,
    "effect": ("difference",),
    "difference": ("difference",),
    "ratio": ("difference", "ratio"),
    "odds_ratio": ("difference", "ratio"),
}


class AverageTerm(NamedTuple):
    """The meaning of one column of a table of averages."""

    effect: Any
    """The name of the marginal effect, or None for a margin."""
    at: dict[Any, Any]
    by: dict[Any, Any]

    def make_label(self) -> Any:
        """Return a label such as "age at sex=F | region=north"."""
        if not (self.at or self.by):
            return "as observed" if self.effect is None else self.effect
        at, by = (", ".join(map(formatting.format_assignment, d.items())) for d in self[1:])
        if self.effect is not None:
            at = f"{self.effect} at {at}" if at else str(self.effect)
        return " | ".join(filter(None, [at, by]))

    def get_settings(self) -> dict[Any, Any]:
        """Return `at` and `by` as one dict. A key of `by` that is in both gets a prefix."""
        return self.at | {
            f"observed {name}" if name in self.at else name: value
            for name, value in self.by.items()
        }

    def replace_setting(self, name: Any, value: Any) -> AverageTerm:
        """Return the term with `value` for the key `name` of `get_settings`."""
        if name in self.at:
            return self._replace(at=self.at | {name: value})
        by_name = list(self.by)[list(self.get_settings()).index(name) - len(self.at)]
        return self._replace(by=self.by | {by_name: value})


@dataclass(frozen=True, eq=False)
class Averages:
    """The kind, terms and covariance of a table of averages. The field names are pickle keys."""

    kind: str
    """A key of `VALID_COMPARISONS`."""
    title: str
    terms: list[AverageTerm]
    covariance: AverageCovariance
    df_method: str

    def to_state(self) -> dict[str, Any]:
        terms = list(map(tuple, self.terms))
        return vars(self) | {"terms": terms, "covariance": self.covariance.to_state()}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Averages:
        terms = list(map(AverageTerm._make, state["terms"]))
        covariance = AverageCovariance.from_state(state["covariance"])
        return replace(cls(**state), terms=terms, covariance=covariance)


def compare_averages(
    averages: Averages, values: FloatArray, status: Array, variable: Any, reference: Any, kind: str
) -> tuple[Averages, FloatArray, Array]:
    """Return the description, values and statuses of the result of `Estimates.compare`."""
    if kind not in VALID_COMPARISONS[averages.kind]:
        raise ValueError(
            f"kind must be one of {VALID_COMPARISONS[averages.kind]} for a table of kind "
            f"{averages.kind!r}; got {kind!r}."
        )
    terms, term_pairs = _pair_terms(averages.terms, variable, reference)
    pair_values, pair_status = values[:, term_pairs], status[:, term_pairs]
    # A status without a value takes precedence over "unreplicated", which has one.
    uses_second = np.isnan(pair_values[:, 1]) | (pair_status[:, 0] == "finite")
    new_status = np.where(uses_second, pair_status[:, 1], pair_status[:, 0])
    signs = np.array([[1.0], [-1.0]])
    if kind == "difference":
        new_values = pair_values[:, 0] - pair_values[:, 1]
        derivatives = np.broadcast_to(signs, pair_values.shape)
    else:
        complements: Any = 1.0
        if kind == "odds_ratio":
            complements = compute_complements(values)[:, term_pairs]
        scaled_values = pair_values / complements
        new_values = scaled_values[:, 0] / scaled_values[:, 1]
        derivatives = signs * new_values[:, None] / (pair_values * complements)
        is_degenerate = ~np.isfinite(derivatives).all(axis=1)
        new_status[is_degenerate & (new_status == "finite")] = "separated"
        derivatives = np.where(is_degenerate[:, None], 0, derivatives)
    title = f"{kind.replace('_', ' ').capitalize()}s of {averages.title.lower()}"
    covariance = averages.covariance.combine_terms(term_pairs, derivatives)
    return Averages(kind, title, terms, covariance, averages.df_method), new_values, new_status


def compute_complements(P: FloatArray) -> FloatArray:
    """Return 1 - P without cancellation, where each column of `P` sums to 1."""
    return np.asarray((1 - np.eye(len(P))) @ P)


def _pair_terms(
    terms: list[AverageTerm], variable: Any, reference: Any
) -> tuple[list[AverageTerm], IndexArray]:
    """Return the term of each comparison, and the (2, n_comparisons) indices of its operands."""
    settings = [term.get_settings() for term in terms]
    values_by_name = {
        name: list(dict.fromkeys(setting[name] for setting in settings))
        for name in (settings[0] if settings else ())
    }
    varying_names = [name for name, values in values_by_name.items() if len(values) > 1]
    if variable is None and len(varying_names) == 1:
        variable = varying_names[0]
    if variable not in varying_names:
        raise ValueError(
            "variable must be one of the keys of at or by that have several values, which are "
            f"{varying_names}; got {variable!r}."
        )
    values = values_by_name[variable]
    if reference is not None and reference not in values:
        raise ValueError(
            f"reference must be one of the values {values} of {variable!r}; got {reference!r}."
        )
    reference = values[0 if reference is None else values.index(reference)]

    keys = [
        (term.effect, *(value for name, value in setting.items() if name != variable))
        for term, setting in zip(terms, settings, strict=True)
    ]
    is_reference = [setting[variable] == reference for setting in settings]
    reference_indices = {key: index for index, key in enumerate(keys) if is_reference[index]}
    pairs = [
        (index, reference_indices[key])
        for index, key in enumerate(keys)
        if not is_reference[index] and key in reference_indices
    ]
    if not pairs:
        raise ValueError(
            f"variable={variable!r} must vary while the other keys of by are constant; got no "
            f"subgroup that has both reference={reference!r} and another value."
        )
    suffix = f" vs {formatting.format_setting(reference)}"
    new_terms = [
        terms[index].replace_setting(
            variable, formatting.format_setting(settings[index][variable]) + suffix
        )
        for index, _ in pairs
    ]
    return new_terms, np.array(pairs, np.intp).T
