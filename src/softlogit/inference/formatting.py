"""Format tables as text for a terminal and as HTML for a notebook."""

import math
from html import escape
from typing import Any, Self

ALIGN_LEFT = 'style="text-align:left"'


class Summary(str):
    """The result of `summary`: a string, which a notebook shows as an HTML table."""

    html: str

    @classmethod
    def from_sections(
        cls,
        header_lines: list[str],
        columns: list[str],
        sections: dict[str, list[list[str]]],
        notes: list[str],
    ) -> Self:
        """Return the table of `sections`, which maps titles to rows whose first cell is a name."""
        all_rows = [columns, *(row for rows in sections.values() for row in rows)]
        widths = [max(map(len, cells)) for cells in zip(*all_rows, strict=True)]

        def format_text_row(row: list[str]) -> str:
            cells = map(str.rjust, row[1:], widths[1:], strict=False)
            return "  ".join(["", row[0].ljust(widths[0]), *cells]).rstrip()

        def format_html_row(row: list[str], tag: str) -> str:
            name = f"<th {ALIGN_LEFT}>{escape(row[0])}</th>"
            return f"<tr>{name}{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in row[1:])}</tr>"

        lines = [*header_lines, "", format_text_row(columns)]
        body = format_html_row(columns, "th")
        for title, rows in sections.items():
            lines += [title, *map(format_text_row, rows)]
            body += f'<tr><th colspan="{len(columns)}" {ALIGN_LEFT}>{escape(title)}</th></tr>'
            body += "".join(format_html_row(row, "td") for row in rows)
        summary = cls("\n".join([*lines, "", *notes] if notes else lines))
        header_html, notes_html = (
            "<br>".join(map(escape, lines)) for lines in (header_lines, notes)
        )
        summary.html = f"<div><p>{header_html}</p><table>{body}</table><p>{notes_html}</p></div>"
        return summary

    def __repr__(self) -> str:
        return str.__str__(self)

    def _repr_html_(self) -> str:
        return self.html


def format_label(label: Any) -> str:
    """Return `label` as text, with newlines and other control characters escaped."""
    return "".join(
        character if character.isprintable() else repr(character)[1:-1] for character in str(label)
    )


def format_number(value: float) -> str:
    if math.isnan(value):
        return ""
    return f"{value:.4f}" if value == 0 or 1e-3 <= abs(value) < 1e5 else f"{value:.3e}"


def count_ratio_decimals(ratios: list[float]) -> int | None:
    """Return the decimals that show two digits of each ratio's distance from 1, or None.

    It is None if four decimals tell each from 1 and show two digits of the largest distance. A
    distance that is roundoff, relative to 1 or to the largest distance, is ignored.
    """
    near_distances = [abs(ratio - 1) for ratio in ratios if 0.999 < ratio < 1.001]
    if not near_distances:
        return None
    max_distance = max(abs(ratio - 1) for ratio in ratios if not math.isnan(ratio))
    roundoff = max(1e-14, 1e-6 * min(max_distance, 1))
    distances = [distance for distance in near_distances if distance > roundoff]
    if not distances or (min(distances) >= 1e-4 and max_distance >= 1e-3):
        return None
    return 1 - math.floor(math.log10(min(distances)))


def format_pvalue(value: float) -> str:
    if math.isnan(value):
        return ""
    return "<0.0001" if value < 1e-4 else f"{value:.4f}"


def format_df(df: float) -> str:
    """Return `df` as text, with three significant digits below 100 and as an integer otherwise."""
    if math.isnan(df):
        return ""
    return f"{df:,.0f}" if df >= 100 else f"{df:.3g}"


def format_test_result(result: Any) -> str:
    """Return a ChiSquare or an FTest as one line of text."""
    statistic, df, pvalue = result
    distribution = f"F({df[0]}, {format_df(df[1])})" if isinstance(df, tuple) else f"χ²({df})"
    pvalue_text = "< 0.0001" if pvalue < 1e-4 else f"= {pvalue:.4f}"
    return f"{distribution} = {statistic:.2f}, p {pvalue_text}"


def format_setting(value: Any) -> str:
    return f"{value:.10g}" if isinstance(value, float) else str(value)


def format_assignment(pair: tuple[Any, Any]) -> str:
    name, value = pair
    return f"{name}={format_setting(value)}"


def format_linear_combination(weights: Any, names: list[str]) -> str:
    """Return the sum of `weights` times `names` as text, such as "a - 2 b"."""
    signed_terms = [
        f"{'-' if weight < 0 else '+'} {'' if abs(weight) == 1 else f'{abs(weight):g} '}{name}"
        for weight, name in zip(weights, names, strict=True)
        if weight
    ]
    return " ".join(signed_terms).removeprefix("+ ")
