"""Find the levels of a Dask X's unpenalized factors that occur only in rows of weight 0."""

from dataclasses import replace
from typing import Any

import numpy as np

from softlogit.array_types import FloatArray
from softlogit.inputs.frames.one_hot_encoding import Encoding
from softlogit.objective.problem import Problem


def drop_zero_weight_levels(encoding: Encoding, problem: Problem) -> Encoding:
    """Return `encoding` without the unpenalized levels that have no weight in `problem`.

    Such levels are not identifiable. If there are none, the result is `encoding` itself.
    """
    if not any(column.is_unpenalized for column in encoding.categoricals.values()):
        return encoding
    totals = problem.sum_over_blocks(_sum_rows, problem.design.n_features)
    replacements = {}
    for index, column in encoding.categoricals.items():
        row_counts = totals[encoding.starts[index] : encoding.starts[index + 1]]
        if column.base is not None:
            row_counts = np.insert(row_counts, column.base, totals[-1] - row_counts.sum())
        if column.is_unpenalized and not row_counts.all():
            levels = tuple(column.levels[code] for code in np.flatnonzero(row_counts))
            base = column.base if len(levels) > 1 else None
            replacements[index] = column._replace(levels=levels, base=base)
    if not replacements:
        return encoding
    return replace(encoding, categoricals=encoding.categoricals | replacements)


def _sum_rows(block: Problem) -> FloatArray:
    """Return the sum of the rows of `block`, which all have weight, followed by their count."""
    design: Any = block.design
    return np.append(design.to_stored_matrix().T @ np.ones(design.n_rows), design.n_rows)
