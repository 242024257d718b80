"""Type aliases for the arrays that every layer uses."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]
type FloatArray = NDArray[np.floating[Any]]
type IndexArray = NDArray[np.integer[Any]]
type Mask = NDArray[np.bool_]
type RowIndexer = slice | IndexArray
# A function that takes g and returns the solution v of M v = g. It may overwrite g.
type SolveFunction = Callable[[FloatArray], FloatArray]
