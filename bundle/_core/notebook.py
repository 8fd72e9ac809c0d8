"""Tables for a notebook. Every cell is escaped, since keys and messages come from files."""

from collections.abc import Iterable, Sequence
from html import escape

MAX_ROWS = 200


def html_table(caption: str, headings: Sequence[str], rows: Iterable[Sequence[object]], count: int) -> str:
    """Shows the first `MAX_ROWS` of `count` rows."""

    def line(cells: Iterable[object], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>"

    lines = [line(row, "td") for row, _ in zip(rows, range(MAX_ROWS), strict=False)]
    if count > MAX_ROWS:
        lines.append(line([f"and {count - MAX_ROWS:,} more"], "td"))
    return f"<table><caption>{escape(caption)}</caption>{line(headings, 'th')}{''.join(lines)}</table>"
