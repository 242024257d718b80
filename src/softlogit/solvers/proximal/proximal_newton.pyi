from softlogit.kernels.working_set.base import WorkingSetMatrix
from softlogit.solvers.proximal.proximal_line_search import ProximalLineSearch

class ProximalNewton(ProximalLineSearch):
    def __init__(
        self, X: WorkingSetMatrix, max_entries: float, prefers_full_hessian: bool
    ) -> None: ...
