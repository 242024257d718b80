"""`Existence`, the public result of `check_existence`."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from softlogit.analysis.existence.detection import SeparationKind
from softlogit.array_types import Array, FloatArray, IndexArray, Mask
from softlogit.records import replace_fields


class AxisLabels(NamedTuple):
    """The user's labels for classes, features and rows. None means integer indices."""

    classes: Array
    features: Array | None = None
    rows: Any = None


@dataclass(frozen=True, eq=False)
class Existence:
    """Whether the unpenalized estimate exists, with the evidence.

    Rows, classes and features are identified by label if the data has labels, otherwise by index.

    Attributes
    ----------
    kind : str
        The kind of separation: "none", "quasi-complete", "complete" or "undecided".
    evidence : str
        The proof of `kind`, or the reason why it is undecided.
    fit_intercept : bool
        Whether the model has an intercept.
    rank : int or None
        The rank of the unpenalized columns, including the intercept. None if X exceeds the size
        limit for computing it.
    aliased : ndarray
        The features that are combinations of the intercept and of features before them.
    direction : ndarray of shape (n_classes, n_features + fit_intercept), or None
        A direction along which the loss decreases indefinitely. It separates all of `cells`. The
        intercept is the last column.
    cells : bool ndarray of shape (n_samples, n_classes), or None
        True where the probability tends to 0. None if undecided, and in a fitted model, which
        holds no training data.
    n_cells : int
        The number of probabilities that tend to 0.
    rows, classes : ndarray
        The rows that have such cells, and the classes on either side of them. A pickled model
        holds no index labels, so there `rows` is None if they differ from `row_indices`.
    row_indices : ndarray
        The positions of `rows`. None in a pickle of format 4 or earlier.
    features : ndarray
        The features with a nonzero coefficient in `direction`.
    """

    kind: SeparationKind
    evidence: str
    fit_intercept: bool
    rank: int | None
    aliased: Array
    direction: FloatArray | None
    cells: Mask | None
    n_cells: int
    rows: Any
    classes: Array
    features: Array
    row_indices: IndexArray | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Omit the index labels of a fitted model's training rows, which can identify people."""
        indices = self.row_indices
        if self.cells is None and indices is not None and not np.array_equal(self.rows, indices):
            return vars(self) | {"rows": None}
        return vars(self)

    @property
    def exists(self) -> bool | None:
        """Whether the estimate exists, or None if that is undecided."""
        return None if self.kind == "undecided" else self.kind == "none"

    def __repr__(self) -> str:
        conclusion = {"none": "exists", "undecided": "is undecided"}.get(
            self.kind, f"does not exist: {self.kind} separation"
        )
        lines = {"evidence": self.evidence}
        if self.n_cells:
            lines["cells"] = f"{self.n_cells:,} probabilities tend to 0"
            row_key = "row_indices" if self.rows is None else "rows"
            lines |= {
                key: format_names(getattr(self, key)) for key in (row_key, "classes", "features")
            }
        if self.rank is not None:
            lines["rank"] = f"{self.rank}, {'with' if self.fit_intercept else 'without'} intercept"
        if self.aliased.size:
            lines["aliased"] = format_names(self.aliased)
        details = "".join(f"\n  {key:<9} {text}" for key, text in lines.items())
        return f"The unpenalized estimate {conclusion}.{details}"


def format_names(names: Array, max_count: int = 8) -> str:
    """Return the first `max_count` of `names` separated by commas, and the number omitted."""
    suffix = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return (", ".join(map(repr, names[:max_count].tolist())) or "none") + suffix


def label_existence(existence: Existence, names: AxisLabels, keep_cells: bool = True) -> Existence:
    """Return `existence` with its indices replaced by the labels in `names`."""

    def get_labels(labels: Any, indices: Array) -> Array:
        return indices if labels is None else np.asarray(labels[indices])

    return replace_fields(
        existence,
        aliased=get_labels(names.features, existence.aliased),
        features=get_labels(names.features, existence.features),
        rows=get_labels(names.rows, existence.rows),
        classes=names.classes[existence.classes],
        cells=existence.cells if keep_cells else None,
    )
