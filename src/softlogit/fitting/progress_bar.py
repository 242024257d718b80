"""The progress bar of a call, which all of its fits share."""

import math
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

from tqdm.auto import tqdm

BAR_FORMAT = "{l_bar}{bar}| {elapsed}{postfix}"
FORMAT_WITHOUT_PERCENTAGE = "{desc}: {elapsed}{postfix}"


class ProgressBar:
    """A bar that never moves backward, and that reaches 100% only when its call succeeds.

    A single fit calls `advance_to`. A sequence of fits calls `add_expected_fits`, and then
    `record_fit` after each. Any thread may call these methods.
    """

    def __init__(self, title: str, shows_percentage: bool) -> None:
        bar_format = BAR_FORMAT if shows_percentage else FORMAT_WITHOUT_PERCENTAGE
        self.display = tqdm(desc=title, total=100, miniters=0, bar_format=bar_format)
        self.fraction_done = 0.0
        self.n_completed_fits = 0
        self.n_remaining_fits = 0
        self.best_score = -math.inf
        self.best_score_text = ""
        self._lock = threading.RLock()

    def advance_to(self, fraction_done: float, description: str) -> None:
        with self._lock:
            self.fraction_done = max(self.fraction_done, min(fraction_done, 1.0))
            text = ", ".join(filter(None, (description, self.best_score_text)))
            self.display.set_postfix_str(text, refresh=False)
            self.display.update(int(99 * self.fraction_done) - self.display.n)

    def add_expected_fits(self, n_fits: int) -> None:
        with self._lock:
            self.n_remaining_fits += n_fits

    def show_description(self, description: str) -> None:
        """Show `description` immediately, because the next update may be much later."""
        self.advance_to(0.0, description)
        self.display.refresh()

    def record_score(self, score: float, parameter_text: str) -> None:
        """Show `score` and `parameter_text` from now on, unless an earlier score was higher."""
        with self._lock:
            if score > self.best_score:
                self.best_score = score
                self.best_score_text = f"best score {score:.4g} at {parameter_text}"

    def record_fit(self, description: str) -> None:
        """Count a completed fit, advance the bar and show `description`.

        The unfilled part of the bar is divided equally among the remaining fits.
        """
        with self._lock:
            increment = (1 - self.fraction_done) / max(self.n_remaining_fits, 1)
            self.n_completed_fits += 1
            self.n_remaining_fits = max(self.n_remaining_fits - 1, 0)
            n_fits = self.n_completed_fits + self.n_remaining_fits
            self.advance_to(
                self.fraction_done + increment,
                f"fit {self.n_completed_fits}/{n_fits}, {description}",
            )


_active_bar: ContextVar[ProgressBar | None] = ContextVar("progress_bar", default=None)
_NO_BAR = nullcontext(None)


def open_progress_bar(
    title: str, verbose: bool, shows_percentage: bool = True
) -> AbstractContextManager[ProgressBar | None]:
    """Return a context manager that yields a new bar if `verbose`, and None otherwise."""
    return _show_bar(title, shows_percentage) if verbose else _NO_BAR


def join_progress_bar(title: str) -> AbstractContextManager[ProgressBar | None]:
    """Return a context manager that yields the innermost open bar, or else a new bar."""
    bar = _active_bar.get()
    return _show_bar(title) if bar is None else nullcontext(bar)


@contextmanager
def _show_bar(title: str, shows_percentage: bool = True) -> Iterator[ProgressBar]:
    bar = ProgressBar(title, shows_percentage)
    token = _active_bar.set(bar)
    try:
        yield bar
        bar.display.update(100 - bar.display.n)
    finally:
        _active_bar.reset(token)
        bar.display.close()
