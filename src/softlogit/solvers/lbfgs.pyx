"""L-BFGS (Nocedal, 1980), whose initial matrix is a preconditioner that may be rebuilt."""
from softlogit.kernels.steps.lbfgs_two_loop import LbfgsHistory
from softlogit.preconditioners.rebuild_policy import RebuildPolicy
from softlogit.solvers.line_search import make_ray, run_line_search


class RebuildOnLargeDecrease:
    """A `PreconditionerUpdater` that rebuilds after each decrease of F above `max_decrease`.

    `build_preconditioner(W)` returns a function that applies the inverse preconditioner at W.
    """

    def __init__(self, build_preconditioner, max_decrease):
        self.build_preconditioner = build_preconditioner
        self.rebuild_policy = RebuildPolicy(max_decrease=max_decrease)

    def update_preconditioner(self, point, step):
        needs_rebuild = step is None or self.rebuild_policy.is_stale(decrease=step.decrease)
        if needs_rebuild:
            self.solve = self.build_preconditioner(point.W)
        return needs_rebuild


def iterate_lbfgs(objective, updater, point, n_pairs=10, revise_point=None):
    """Yield steps on `objective` from `point`, until the line search fails with an empty history.

    `updater` is a `PreconditionerUpdater`, and the history has at most `n_pairs` correction pairs.
    For an objective that changes slightly between steps, `revise_point(step)` returns the point
    from which to continue.
    """
    history = LbfgsHistory(n_pairs, objective.n_threads)
    return iterate_with_history(objective, updater, point, history, search_ray, revise_point)


def search_ray(objective, start, direction):
    return run_line_search(objective, start, make_ray(start, direction, objective.n_threads))


def iterate_with_history(objective, updater, point, history, find_step, revise_point):
    """Yield the steps of `iterate_lbfgs`, by the line search `find_step` and with `history`.

    For independent columns, both take their scalars by column.
    """
    step = None
    while True:
        if updater.update_preconditioner(point, step):
            history.clear()
        direction = history.compute_direction(point.gradient, updater.solve)
        step = find_step(objective, point, direction)
        if step is None:
            if history.is_empty:
                return
            history.clear()
            continue
        history.add_pair(step, point.gradient)
        point = step.point
        yield step
        if revise_point is not None:
            point = revise_point(step)
            if point is not step.point:
                history.resume_from(point.gradient)
