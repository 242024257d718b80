"""The history of a solver run, and the updates of its progress bar.

The bar position is logarithmic in the remaining decrease of the objective.
"""
import math

from libc.math cimport sqrt

from softlogit.kernels.linalg.vector_ops cimport compute_inner_product

from softlogit.fitting.progress_bar import join_progress_bar


def compute_gradient_norm(point, int n_threads=1):
    return sqrt(compute_inner_product(point.gradient, point.gradient, n_threads))


class Progress:
    """The objective and the gradient norm at each iterate. A `title` enables the progress bar."""

    def __init__(self, title=None, norm=compute_gradient_norm):
        self.bar_context = join_progress_bar(title) if title else None
        self.bar = None
        self.norm = norm
        self.objectives = []
        self.gradient_norms = []

    @property
    def n_iter(self):
        return len(self.objectives) - 1

    def record_iterate(self, point, value=None):
        self.objectives.append(point.value if value is None else value)
        self.gradient_norms.append(self.norm(point))

    def update_bar(self, remaining_decrease, absolute_tolerance):
        """Advance the bar as the estimate `remaining_decrease` nears `absolute_tolerance`.

        The logarithmic scale starts at the initial objective. If `absolute_tolerance` is 0, it is
        never reached, so the bar does not advance.
        """
        if self.bar is None:
            return
        initial_value = self.objectives[0]
        fraction_done = 0.0
        if 0 < absolute_tolerance < initial_value and remaining_decrease < initial_value:
            log_decrease = math.log(initial_value / max(remaining_decrease, absolute_tolerance))
            fraction_done = log_decrease / math.log(initial_value / absolute_tolerance)
        value = self.objectives[self.n_iter]
        self.bar.advance_to(fraction_done, f"iteration {self.n_iter}, objective {value:.9g}")

    def __enter__(self):
        if self.bar_context is not None:
            self.bar = self.bar_context.__enter__()
        return self

    def __exit__(self, exception_type, exception, traceback):
        if self.bar_context is not None:
            self.bar_context.__exit__(exception_type, exception, traceback)
