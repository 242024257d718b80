from softlogit.objective.subset_objective import Subset, SubsetObjective

MIN_RELATIVE_IMPROVEMENT: float
DAMPING_FACTOR: float

def refit_subset(
    objective: SubsetObjective,
    subset: Subset,
    incumbent_objective: float = ...,
    to_optimum: bool = False,
) -> list[Subset]: ...
