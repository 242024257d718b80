"""Time to a relative gap of 1e-6, compared with each peer at its best tolerance and threads."""

import math
import multiprocessing
import subprocess

from cases import compute_objective
from peers import SERVER_SCRIPT_PATH, select_peers
from timing import (
    format_duration,
    measure_seconds_after_idle,
    print_header,
    print_row,
    print_speedup_summary,
)

import softlogit as sl

TARGET_GAP = 1e-6
# The time that is reported if no peer reaches the target gap. It also sets the first timeout.
MAX_PEER_SECONDS = 120.0
MAX_TOLERANCE_TRIALS = 14


class PeerProcess:
    """A peer in a subprocess, so that it can be killed on timeout and leaves no threads running."""

    def __init__(self, name, python_path, X, y, C, optimal_objective):
        self.arguments = name, X, y, C
        self.python_path = python_path
        self.optimal_objective = optimal_objective
        self.process = None

    def start(self):
        self.connection, child_connection = multiprocessing.Pipe()
        with child_connection:
            descriptor = child_connection.fileno()
            command = [self.python_path, SERVER_SCRIPT_PATH, str(descriptor)]
            self.process = subprocess.Popen(command, pass_fds=[descriptor])
        self.connection.send(self.arguments)
        self.connection.recv()

    def close(self):
        if self.process is not None:
            self.process.kill()
            self.process.wait()
        self.process = None

    def measure_fit(self, tol, n_threads, timeout):
        """Return the seconds and relative gap of one fit. Both are infinite after `timeout`."""
        if self.process is None:
            self.start()
        self.connection.send((tol, n_threads))
        if not self.connection.poll(timeout + 0.5):
            self.close()
            return math.inf, math.inf
        seconds = self.connection.recv()
        objective = self.connection.recv()
        return seconds, objective / self.optimal_objective - 1

    def measure_best_fit(self, thread_counts, timeout):
        """Return the minimum seconds and its gap, at the largest `tol` that reaches TARGET_GAP."""
        tol = 1e-3
        trials = {}
        for n_threads in reversed(thread_counts):
            trial_timeout = min([timeout, *(2 * seconds for seconds, _ in trials.values())])
            trials[n_threads] = self.measure_fit(tol, n_threads, trial_timeout)
        n_threads = min(trials, key=trials.get)
        seconds, gap = trials[n_threads]

        # The search brackets the tolerance, and then bisects it on a log scale.
        failing_tol = None
        passing_tol = None
        best_seconds_and_gap = math.inf, math.inf
        for _ in range(MAX_TOLERANCE_TRIALS):
            if gap <= TARGET_GAP:
                passing_tol = tol
                best_seconds_and_gap = min(best_seconds_and_gap, (seconds, gap))
            elif seconds > timeout or tol < 1e-14:
                break
            else:
                failing_tol = tol
            if passing_tol and failing_tol:
                if failing_tol / passing_tol < (1.5 if best_seconds_and_gap[0] < 2 else 3.2):
                    break
                tol = math.sqrt(failing_tol * passing_tol)
            elif passing_tol:
                tol *= 3
            else:
                tol *= min(max((TARGET_GAP / gap) ** 0.5, 0.03), 0.33)
            seconds, gap = self.measure_fit(tol, n_threads, timeout)

        n_repeats = min(10, int(3 / best_seconds_and_gap[0]))
        for _ in range(n_repeats):
            for n_threads in thread_counts:
                seconds, gap = self.measure_fit(passing_tol, n_threads, 2 * best_seconds_and_gap[0])
                if gap <= TARGET_GAP:
                    best_seconds_and_gap = min(best_seconds_and_gap, (seconds, gap))
        self.close()
        return best_seconds_and_gap


def find_fastest_peer(X, y, C, python_by_peer, thread_counts):
    """Return the name, seconds and gap of the fastest peer.

    `python_by_peer` maps each peer to its interpreter. Raise RuntimeError if softlogit's default
    fit does not reach `TARGET_GAP`.
    """
    reference_model = sl.LogisticRegression(C, tol=1e-11).fit(X, y)
    default_model = sl.LogisticRegression(C, tol=TARGET_GAP).fit(X, y)
    optimum = compute_objective(X, y, C, reference_model.coef_, reference_model.intercept_)
    objective = compute_objective(X, y, C, default_model.coef_, default_model.intercept_)
    if objective > optimum * (1 + TARGET_GAP):
        raise RuntimeError(
            f"softlogit's gap must be at most {TARGET_GAP}; got {objective / optimum - 1}."
        )
    seconds_and_gap_by_peer = {"none": (MAX_PEER_SECONDS, math.nan)}
    for name in select_peers(reference_model.coef_.size, python_by_peer):
        timeout = 1.2 * min(seconds for seconds, _ in seconds_and_gap_by_peer.values())
        peer = PeerProcess(name, python_by_peer[name], X, y, C, optimum)
        seconds, gap = peer.measure_best_fit(thread_counts, timeout)
        if gap < -1e-10:
            raise RuntimeError(f"The relative gap of {name} must be at least -1e-10; got {gap}.")
        seconds_and_gap_by_peer[name] = seconds, gap
    fastest_name = min(seconds_and_gap_by_peer, key=seconds_and_gap_by_peer.get)
    return fastest_name, *seconds_and_gap_by_peer[fastest_name]


def format_speedup(peer_name, peer_seconds, seconds):
    prefix = "over " if peer_name == "none" else ""
    return f"{prefix}{peer_seconds / seconds:.1f}x"


def compare_fit(label, X, y, C, python_by_peer, thread_counts):
    """Print the table row for one data set, and return softlogit's speedup."""
    model = sl.LogisticRegression(C)
    seconds = measure_seconds_after_idle(lambda: model.fit(X, y), 3.0)
    peer_name, peer_seconds, peer_gap = find_fastest_peer(X, y, C, python_by_peer, thread_counts)
    cells = format_duration(seconds), model.result_.n_passes, f"{model.result_.gap:.0e}"
    peer_cells = peer_name, format_duration(peer_seconds), f"{peer_gap:.0e}"
    print_row(label, *cells, *peer_cells, format_speedup(peer_name, peer_seconds, seconds))
    return peer_seconds / seconds


def print_table(cases, python_by_peer, thread_counts):
    """Print a row for each (label, X, y, C) in `cases`."""
    print_header(
        "Real data", "data", "softlogit", "passes", "gap", "fastest peer", "time", "gap", "ratio"
    )
    print_speedup_summary([compare_fit(*case, python_by_peer, thread_counts) for case in cases])
