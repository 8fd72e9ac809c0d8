import math
import string
import sys
from typing import Any

import click
import numpy as np

from bundle._checkpoint import load as opening
from bundle._cli import options, output, tables
from bundle._cli.bases import give_bases
from bundle._cli.ls import described, with_readable_names
from bundle._cli.statistics import summarise
from bundle._core import dtypes, region
from bundle._core.dtypes import Array
from bundle._core.tensors import TensorInfo, Tensors
from bundle._state.names import plain_values
from bundle._state.record import ATTRIBUTES, VARIABLE
from bundle._storage import Options

_MAX_SHOWN = 120
_PIPED_WIDTH = 110
_MAP_SIZE = (12, 48)
_MARKS = string.digits + string.ascii_letters


@click.command()
@click.argument("path", type=options.PATH)
@click.argument("key")
@options.bases
@options.readable_names
@options.as_json
@options.storage_options
def show(
    path: str, key: str, bases: tuple[str, ...], readable_names: bool, as_json: bool, storage_options: Options
) -> None:
    """Show one tensor's values, statistics, histogram and slices; or a plain value."""
    with opening.as_tensors(path, storage_options) as opened:
        give_bases([opened], bases, storage_options)
        tensors = with_readable_names(opened) if readable_names else opened
        if key not in tensors and key + ATTRIBUTES + VARIABLE in tensors:
            key += ATTRIBUTES + VARIABLE
        if key not in tensors and key not in tensors.omitted and (plain := _plain_values(tensors, key)):
            if as_json:
                output.say_json(
                    {"key": key, "value": plain[key]} if key in plain else {"key": key, "values": plain}
                )
            else:
                output.say(*(f"{name} = {output.brief(value, 10_000)}" for name, value in plain.items()))
            return
        info = tensors.info(key)
        if not as_json:  # First, since the layout explains a read that fails for a gap.
            output.say(f"{key}: {info.dtype_name} {list(info.shape)}, {output.size(info.nbytes)}")
            _draw_slices(key, info)
        is_numeric = dtypes.BY_NAME[info.dtype_name].family not in ("bytes", "packed")
        summary, values = summarise(tensors, key) if is_numeric else {}, _corner(tensors, key, info)
    if as_json:
        output.say_json({"key": key, **described(info), "values": values, **summary})
        return
    part = "" if values.shape == info.shape else f" {region.describe(region.whole(values.shape))}"
    text = np.array2string(
        values, max_line_width=_line_width(), precision=4, formatter={"object": output.brief}
    )
    output.say("", f"values{part}:", *text.split("\n"))
    if summary and (info.shape or not sys.stdout.isatty()):  # A scalar's value says it all.
        _draw_summary(summary)


def _line_width() -> int:
    return tables.terminal_width() or _PIPED_WIDTH


def _plain_values(tensors: Tensors, path: str) -> dict[str, Any]:
    """The one at that path, or those under it."""
    values = plain_values(tensors)
    return {
        name: value
        for name, value in values.items()
        if name == path or name.startswith((f"{path}/", f"{path}."))
    }


def _corner(tensors: Tensors, key: str, info: TensorInfo) -> Array:
    sizes, room = [], _MAX_SHOWN
    for size in reversed(info.shape):
        sizes.append(
            size if math.prod(info.shape) <= _MAX_SHOWN else min(size, 8 if len(info.shape) > 1 else 32, room)
        )
        room = max(1, room // max(1, sizes[-1]))
    (values,) = tensors.read([(key, region.whole(tuple(reversed(sizes))), None)])
    dtype = dtypes.BY_NAME[info.dtype_name]
    return (
        values.astype(np.float32 if dtype.family == "float" else np.int8) if dtype.from_ml_dtypes else values
    )


def _draw_summary(summary: dict[str, Any]) -> None:
    figures = [f"{name} {summary[name]:.6g}" for name in ("min", "max", "mean", "std") if name in summary]
    counts = [f"zeros {summary['zeros']:,}", f"NaN {summary['nan']:,}", f"inf {summary['inf']:,}"]
    if len(line := "  ".join([*figures, *counts])) <= _line_width():
        output.say("", line)
    else:
        output.say("", "  ".join(figures), "  ".join(counts))
    if bins := summary.get("histogram"):
        most = max(row["count"] for row in bins)
        rows = [
            (f"{row['from']:.4g}", f"{row['count']:,}", output.bar(row["count"] / most, 40)) for row in bins
        ]
        tables.table([("FROM", "COUNT", ""), *rows], right=(0, 1))


def _draw_slices(key: str, info: TensorInfo) -> None:
    if not info.slices or 0 in info.shape or not info.shape:
        return
    boxes = [region.resolve(part, info.shape, key)[0] for part in info.slices]
    is_cut = [any(box[axis] != (0, size) for box in boxes) for axis, size in enumerate(info.shape)]
    axes = sorted(sorted(range(len(info.shape)), key=lambda axis: not is_cut[axis])[:2])
    cells = [min(info.shape[axis], most) for axis, most in zip(axes, _MAP_SIZE[-len(axes) :], strict=True)]
    grid = np.full(cells, ".")
    for number, box in enumerate(boxes):
        if all(span[0] == 0 for axis, span in enumerate(box) if axis not in axes):
            spans = [
                slice(*(-(-edge * n // info.shape[axis]) for edge in box[axis]))
                for axis, n in zip(axes, cells, strict=True)
            ]
            grid[tuple(spans)] = _MARKS[number % len(_MARKS)]
    along = f"axis {axes[0]} across" if len(axes) == 1 else f"axis {axes[0]} down, axis {axes[1]} across"
    output.say("", f"{output.counted(len(boxes), 'slice')} ({along}; '.' is a gap):")
    output.say(*("  " + "".join(row) for row in np.atleast_2d(grid)))
    output.say(
        *(f"  {mark} = {output.spelt(part)}" for mark, part in zip(_MARKS[:16], info.slices, strict=False))
    )
    if len(boxes) > 16:
        output.say(f"  and {len(boxes) - 16:,} more; --json lists them all")
