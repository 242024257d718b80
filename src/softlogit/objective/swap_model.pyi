from softlogit.objective.subset_objective import Subset, SubsetObjective

class QuadraticModel:
    n_models: int
    def find_best_swaps(
        self, groups: list[int], candidates: list[int], n_swaps: int, fixed_position: int = -1
    ) -> list[tuple[int, int, float, float]]: ...
    def take_newton_step(self, groups: list[int], damping: float = 0.0) -> Subset: ...

def get_quadratic_model(
    objective: SubsetObjective, subset: Subset, candidates: list[int]
) -> QuadraticModel: ...
def add_entering_groups(
    objective: SubsetObjective, subset: Subset, entering_groups: list[int]
) -> Subset: ...
