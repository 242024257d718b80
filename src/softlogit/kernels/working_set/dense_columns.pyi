from typing import Any

from softlogit.kernels.runtime.matrix_view import DenseView
from softlogit.kernels.working_set.base import WorkingSetMatrix

class DenseColumnMatrix(WorkingSetMatrix):
    def __init__(
        self,
        X: DenseView,
        targets: Any,
        n_outputs: int,
        has_intercept: bool,
        is_grouped: bool,
        n_threads: int,
    ) -> None: ...
