from typing import Any

from softlogit.kernels.runtime.matrix_view import SparseView
from softlogit.kernels.working_set.sparse_columns import SparseColumnMatrix

class SparseWorkingSetMatrix(SparseColumnMatrix):
    def __init__(
        self,
        X: SparseView,
        n_rows: int,
        targets: Any,
        n_outputs: int,
        has_intercept: bool,
        is_grouped: bool,
        n_threads: int,
    ) -> None: ...
