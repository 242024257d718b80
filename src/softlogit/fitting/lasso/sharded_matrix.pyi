from collections.abc import Callable

from softlogit.kernels.working_set.base import WorkingSetMatrix
from softlogit.objective.problem import Problem

class ShardedWorkingSetMatrix(WorkingSetMatrix):
    def __init__(
        self, problem: Problem, make_shard_matrix: Callable[[Problem], WorkingSetMatrix]
    ) -> None: ...
