"""Draw docs/speed.svg from the tables of docs/benchmarks.md: python bench/chart.py"""

import re
from pathlib import Path
from statistics import geometric_mean

from matplotlib import pyplot

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
# Each entry has a bar's label, the text that precedes its table, the number of table rows to use
# (None for all), and the name of the peer.
SUMMARY_BARS = [
    ("Small tables", "## Small tables", None, "seven calls, each against its peer"),
    ("Ridge, two classes of text", "### Two classes of text", None, "liblinear-multicore"),
    ("Lasso, two classes of text", "## The lasso on two classes", None, "liblinear-multicore"),
    ("Many labels", "## Many labels", None, "scikit-learn or LIBLINEAR"),
    ("Fits with bounds", "## Fits with bounds", None, "glmnet or glum"),
    ("Lasso paths", "The lasso:", 5, "glmnet"),
    ("Group lasso paths", "The group lasso:", 5, "adelie or glmnet"),
]


def read_table_rows(preceding_text):
    """Return the body rows of the first Markdown table after `preceding_text`."""
    section_text = (DOCS_DIRECTORY / "benchmarks.md").read_text().partition(preceding_text)[2]
    return re.search(r"(^\|.*\n)+", section_text, re.MULTILINE).group().splitlines()[2:]


def draw_bars(axes, title, bars):
    """Draw a horizontal bar for each (name, speedup, note) in `bars`."""
    names, speedups, notes = zip(*sorted(bars, key=lambda bar: bar[1]), strict=True)
    labels = [f"{speedup:.1f}x: {note}" for speedup, note in zip(speedups, notes, strict=True)]
    axes.bar_label(axes.barh(names, speedups, color="#2b6cb0"), labels, padding=4, size=8.5)
    axes.set_xlim(0, 2.2 * max(speedups))
    axes.set_title(title, loc="left", size=10, weight="bold")
    axes.spines[["top", "right"]].set_visible(False)


def main():
    ridge_bars = []
    for line in read_table_rows("### Real data"):
        name, duration, _, _, peer, peer_duration, *_, speedup = line.strip("| ").split(" | ")
        note = f"{duration} against {peer_duration} ({peer})"
        ridge_bars.append((name, float(speedup.removesuffix("x")), note))
    summary_bars = []
    for name, preceding_text, n_rows, peer in SUMMARY_BARS:
        rows = read_table_rows(preceding_text)[:n_rows]
        speedups = re.findall(r"([\d.]+)x \|", "\n".join(rows))
        summary_bars.append((name, geometric_mean(map(float, speedups)), peer))
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "speed", "font.size": 10})
    figure, (top_axes, bottom_axes) = pyplot.subplots(
        2,
        figsize=(8, 5.4),
        height_ratios=[len(ridge_bars), len(summary_bars)],
        layout="constrained",
    )
    draw_bars(top_axes, "Multiclass ridge fits, to a gap of 1e-6", ridge_bars)
    draw_bars(bottom_axes, "Other calls, in geometric mean", summary_bars)
    bottom_axes.set_xlabel("times faster than the fastest peer, on two cores")
    figure.savefig(DOCS_DIRECTORY / "speed.svg", metadata={"Date": None, "Creator": None})
    return figure


if __name__ == "__main__":
    main()
