"""The fitted state that inference uses, with the training rows stored separately."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any, cast

import numpy as np

from softlogit.array_types import Array, FloatArray, IndexArray, Mask, RowIndexer
from softlogit.designs.targets import Targets
from softlogit.inference.sample import Sample, SampledRows
from softlogit.inference.sampling_design import SamplingDesign
from softlogit.inference.sharded_sample import ShardedSample
from softlogit.inference.small_sample import SandwichMoments

MISSING_ROWS_MESSAGE = (
    "This call requires the training rows, which a pickled table omits by default. Pass them to "
    "attach_data, or fit with store_data=True."
)


@dataclass(frozen=True, eq=False)
class TrainingRows:
    """The rows with positive weight. The field names are keys of the pickle format."""

    X: FloatArray
    """The design matrix, in well-conditioned coordinates."""
    weights: FloatArray
    offset: FloatArray | float
    """Shape (n_rows, n_classes), or 0.0 if the model has no offset."""
    indicators: dict[int, Mask]
    """Maps the index of each user column whose values are exactly {0, 1} to the mask of its 1s."""
    outcomes: Array | None = None
    """Each row's label, or its proportion of each class. None in formats 2 and 3."""
    cells: Mask | None = None
    """The separated (row, class) pairs, which the limit model excludes."""
    sampling: SamplingDesign | None = None
    """The sampling units, if averages must include their variation. None before format 5."""
    frequencies: FloatArray | None = None
    """The number of identical rows that each row represents, if not 1. None before format 6."""

    @staticmethod
    def from_sample(rows: SampledRows, targets: Targets, cells: Mask | None = None) -> TrainingRows:
        """Return `rows` with `targets`, which have no masked logits for the separated `cells`."""
        return TrainingRows(
            X=rows.X,
            weights=targets.get_row_weights(len(rows.X)),
            offset=0.0 if targets.offset is None else targets.offset,
            indicators=rows.indicators,
            outcomes=targets.probabilities if targets.labels is None else targets.labels,
            cells=cells,
            sampling=rows.sampling if rows.sampling.samples_covariates else None,
            frequencies=rows.sampling.frequencies,
        )


@dataclass(frozen=True, eq=False)
class Estimate:
    """An optimum in well-conditioned coordinates. The field names are keys of the pickle format."""

    W: FloatArray
    covariance: FloatArray
    to_user: FloatArray
    """Maps W to the user's coefficients. It has a row for each feature, then the intercept's."""
    aliases: FloatArray
    """Combinations of the user's columns that are 0 in every row."""
    contrasts: FloatArray
    """A row for each table coefficient: by class, then by term with the intercept first."""
    kinds: Array
    """The status of each table coefficient."""
    separation: str
    loglik: float
    null_loglik: float
    has_offset: bool
    training_rows: TrainingRows | None
    drift: FloatArray | None = None
    """A random change of the user's coefficients in the null space of the limit model's Hessian.
    A quantity that it changes has no finite estimate. None if every coefficient is finite."""
    bread: FloatArray | None = None
    """The inverse Hessian, if `covariance` is a sandwich."""
    moments: SandwichMoments | None = None
    """The moments of `covariance`, if it is a nonzero sandwich. None before format 5."""
    unreplicated_direction: FloatArray | None = None
    """A random change of the user's coefficients whose parts each affect one sampling unit."""
    sharded_rows: ShardedSample[SampledRows] | None = None
    """The training rows of a Dask X, for which `training_rows` is None. They are never stored."""

    def require_rows_in_memory(self, call: str) -> None:
        """Raise ValueError, naming `call`, if the training rows are on a Dask cluster."""
        if self.sharded_rows is not None:
            raise ValueError(
                f"{call} does not support a table from Dask data, which offers summary, Wald tests "
                "and intervals, contrasts, margins, marginal_effects and predict. If X fits in "
                "memory, pass dask.compute(X, y) to infer."
            )

    def get_shard_estimates(self) -> Sample[Estimate]:
        """Return the sample whose state is this estimate with some of `sharded_rows` in memory.

        Those estimates omit the matrices of the order of the Hessian, which would be slow to send.
        """
        assert self.sharded_rows is not None
        empty = np.zeros((0, 0))
        omitted_fields: Any = {"bread": None, "moments": None, "sharded_rows": None}
        template = replace(self, covariance=empty, contrasts=empty, **omitted_fields)

        def bind_rows(rows: SampledRows) -> Estimate:
            targets = rows.problem.targets
            targets = targets if template.has_offset else replace(targets, offset=None)
            return replace(template, training_rows=TrainingRows.from_sample(rows, targets))

        return cast("Sample[Estimate]", self.sharded_rows.with_state(bind_rows))

    def sum_over_rows[Sum](self, compute_term: Callable[[Estimate], Sum]) -> Sum:
        """Return the sum of `compute_term` over estimates whose `rows` partition the rows."""
        if self.sharded_rows is None:
            return compute_term(self)
        return self.get_shard_estimates().sum_over_rows(compute_term)

    @property
    def n_rows(self) -> int:
        return len(self.X) if self.sharded_rows is None else self.sharded_rows.n_rows

    @property
    def rows(self) -> TrainingRows:
        if self.training_rows is None:
            self.require_rows_in_memory("A call that reads single training rows")
            raise ValueError(MISSING_ROWS_MESSAGE)
        return self.training_rows

    @property
    def X(self) -> FloatArray:
        return self.rows.X

    @property
    def indicators(self) -> dict[int, Mask]:
        return self.rows.indicators

    @property
    def n_features(self) -> int:
        return len(self.to_user) - 1

    def compute_column_map(self) -> FloatArray:
        """Return M such that X @ M is the user's columns, then the intercept's (0 if absent)."""
        # The user's columns times [to_user, aliases] equal [X, 0].
        n_columns = len(self.to_user) - (not self.to_user[-1].any())
        square_transform = np.hstack([self.to_user, self.aliases])[:n_columns]
        scales = abs(square_transform).max(axis=1)
        inverse = np.zeros(self.to_user.shape[::-1])
        inverse[:, :n_columns] = (
            np.linalg.inv(square_transform / scales[:, None])[: len(inverse)] / scales
        )
        return inverse

    def compute_columns(
        self, indices: IndexArray, rows: RowIndexer = slice(None)
    ) -> tuple[FloatArray, FloatArray]:
        """Return the user's columns at `indices`, with exact zeros, and their roundoff bounds."""
        X_whitened = self.X[rows]
        transform = self.compute_column_map()[:, indices]
        values = X_whitened @ transform
        roundoff = 1e-12 * abs(X_whitened).max() * abs(transform).sum(axis=0)
        values[abs(values) <= roundoff] = 0
        return values, roundoff

    def to_state(self, store_data: bool) -> dict[str, Any]:
        """Return the fields as NumPy and built-in types, with the rows only if `store_data`."""
        state = dict(vars(self))
        rows = state.pop("training_rows")
        del state["sharded_rows"]
        state["moments"] = self.moments and vars(self.moments)
        if store_data and rows is not None:
            state |= vars(rows)
            state["sampling"] = rows.sampling and rows.sampling.to_state()
        return state

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Estimate:
        """Return the estimate from the result of `to_state`, in any released format."""
        state = dict(state)
        row_state = {
            field.name: state.pop(field.name)
            for field in fields(TrainingRows)
            if field.name in state
        }
        if row_state.get("sampling") is not None:
            row_state["sampling"] = SamplingDesign(**row_state["sampling"])
        if state.get("moments") is not None:
            state["moments"] = SandwichMoments(**state["moments"])
        state.setdefault("has_offset", isinstance(row_state.get("offset"), np.ndarray))
        return cls(**state, training_rows=TrainingRows(**row_state) if row_state else None)
