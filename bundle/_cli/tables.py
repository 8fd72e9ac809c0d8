"""Tables that fit a terminal's width. In a pipe or a file, nothing is cut."""

import os
import shutil
import sys
from collections.abc import Collection, Iterator, Sequence
from itertools import repeat
from unicodedata import east_asian_width

from bundle._cli.output import EIGHTHS, bar, say, write
from bundle._core.reporting import printable
from bundle._state.names import GRAPH_ENDING

_MAX_PADDED, _LEAST_CUT, _GAP = 100, 8, 2
_MIN_ROWS_TO_FOLD = 3

Columns = list[Sequence[str]]  # Each starts with its heading, if the table has headings.


def table(rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> None:
    """`right` has the numbers of the columns that are aligned to the right."""
    if rows:
        columns: Columns = list(zip(*rows, strict=True))
        write(sys.stdout, "\n".join(_lines(columns, right, terminal_width())))


def table_of_keys(rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> None:
    """Prints a table with headings, whose first column has keys. A key is the last thing to be cut."""
    room = terminal_width()
    columns: Columns = list(zip(*rows, strict=True))
    if room is None or len(rows) == 1:
        table(rows, right)
        return
    columns = [list(map(printable, column)) for column in columns]
    if _least_width(columns) > room:  # Every verb takes a key without this ending.
        columns[0] = [key.removesuffix(GRAPH_ENDING) for key in columns[0]]
    if _least_width(columns) > room and len(rows) > _MIN_ROWS_TO_FOLD:
        columns, right = _without_uniform_columns(columns, right, room)
    if _least_width(columns) > room and len(rows) > _MIN_ROWS_TO_FOLD:
        columns[0] = _without_common_start(columns[0], room)
    keys, key_room = columns[0], max(room - _least_width(columns[1:]) - _GAP, len(columns[0][0]))
    columns[0] = [key if _width(key) <= key_room else "" for key in keys]
    for key, cell, line in zip(keys, columns[0], _lines(columns, right, room), strict=True):
        if key != cell:
            say(_shortened(key, room))
        say(line)


def terminal_width() -> int | None:
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else None


def _lines(columns: Columns, right: Collection[int], room: int | None) -> Iterator[str]:
    columns = columns if room is None else _narrowed(columns, room)
    padded = [_padded(column, at in right) for at, column in enumerate(columns)]
    return map(str.rstrip, map((" " * _GAP).join, zip(*padded, strict=True)))


def _is_bars(column: Sequence[str]) -> bool:
    return not "".join(column).strip(EIGHTHS + "█#")


def _least_width(columns: Columns) -> int:
    """The width that the columns need if only their bars are narrowed."""
    widths = [max(map(_width, column)) for column in columns]
    needed = (
        min(width, _LEAST_CUT) if _is_bars(column) else width
        for column, width in zip(columns, widths, strict=True)
    )
    return sum(needed) + _GAP * (len(columns) - 1)


def _without_uniform_columns(
    columns: Columns, right: Collection[int], room: int
) -> tuple[Columns, list[int]]:
    """A column that has one value in every row is said once, above the table."""
    uniform = [
        at
        for at, (heading, *cells) in enumerate(columns)
        if at and heading and set(cells) == {cells[0]} and cells[0]
    ]
    for at in uniform:
        say(_shortened(f"{columns[at][0]} is {columns[at][1]} in every row.", room))
    kept = [at for at in range(len(columns)) if at not in uniform]
    return [columns[at] for at in kept], [new for new, old in enumerate(kept) if old in right]


def _without_common_start(column: Sequence[str], room: int) -> Sequence[str]:
    heading, *keys = column
    # Each key's last character stays out of it, so that no key is left empty.
    shared = os.path.commonprefix([key[:-1] for key in keys])  # noqa: RUF071
    start = shared[: max(shared.rfind("."), shared.rfind("/")) + 1]
    if not start:
        return column
    say(_shortened(f'Every key starts with "{start}".', room))
    return [heading, *(key.removeprefix(start) for key in keys)]


def _width(text: str) -> int:
    return len(text) if text.isascii() else sum(1 + (east_asian_width(c) in "WF") for c in text)


def _narrowed(columns: list[Sequence[str]], room: int) -> list[Sequence[str]]:
    """Takes from the widest columns. A bar is scaled, and any other text loses its middle."""
    columns = [list(map(printable, column)) for column in columns]
    widths = [max(map(_width, column)) for column in columns]
    limits, excess = widths.copy(), sum(widths) + _GAP * (len(widths) - 1) - room
    bars = [at for at, column in enumerate(columns) if _is_bars(column)]
    for at in bars:
        limits[at] = max(min(widths[at], _LEAST_CUT), widths[at] - max(excess, 0))
        excess -= widths[at] - limits[at]
    while excess > 0 and max(limits) > _LEAST_CUT:
        limits[limits.index(max(limits))] -= 1
        excess -= 1
    for at, (width, limit) in enumerate(zip(widths, limits, strict=True)):
        if limit < width and at in bars:
            columns[at] = [bar(len(cell) / width, limit) for cell in columns[at]]
        elif limit < width:
            columns[at] = [_shortened(cell, limit) for cell in columns[at]]
    return columns


def _shortened(text: str, limit: int) -> str:
    kept, short = min(len(text), limit) - 3, text
    while _width(short) > limit:
        short, kept = f"{text[: kept // 2]}...{text[len(text) - (kept + 1) // 2 :]}", kept - 1
    return short


def _padded(cells: Sequence[str], is_right: bool) -> Iterator[str]:
    pad, text = str.rjust if is_right else str.ljust, "".join(cells)
    if text.isascii() and text.isprintable():
        return map(pad, cells, repeat(min(max(map(len, cells)), _MAX_PADDED)))
    cells = list(map(printable, cells))
    width = min(max(map(_width, cells)), _MAX_PADDED)
    return (pad(cell, width + len(cell) - _width(cell)) for cell in cells)
