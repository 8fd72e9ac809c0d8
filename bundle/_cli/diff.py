import math
import re
import sys
from collections import Counter, defaultdict
from typing import Any

import click
import numpy as np

from bundle import ops
from bundle._checkpoint import load as opening
from bundle._cli import options, output, tables
from bundle._cli.bases import give_bases
from bundle._cli.ls import described, with_readable_names
from bundle._core.source import Source
from bundle._state.names import GRAPH_ENDING
from bundle._storage import Options
from bundle.ops._diff import Diff, TensorDiff, cosine_of, distance_of
from bundle.ops._select import select_each


@click.command()
@click.argument("a", type=options.PATH)
@click.argument("b", type=options.PATH)
@click.option("--atol", type=float, default=0.0, help="Absolute tolerance.")
@click.option("--rtol", type=float, default=0.0, help="Tolerance relative to the larger magnitude.")
@click.option("--depth", type=click.IntRange(1), metavar="N", help="Group the keys by their first N parts.")
@click.option("--sort", "sorts", is_flag=True, help="Put the largest distance first.")
@options.bases
@options.readable_names
@options.include
@options.exclude
@options.as_json
@options.storage_options
def diff(
    a: str,
    b: str,
    atol: float,
    rtol: float,
    depth: int | None,
    sorts: bool,
    bases: tuple[str, ...],
    readable_names: bool,
    include: tuple[str, ...],
    exclude: tuple[str, ...],
    as_json: bool,
    storage_options: Options,
) -> None:
    """Compare two checkpoints. Exits with 1 if they differ, and with 2 if it fails."""
    sides = [opening.as_tensors(path, storage_options) for path in (a, b)]
    give_bases(sides, bases, storage_options)
    sides = list(map(with_readable_names, sides)) if readable_names else sides
    first, second = map(Source, select_each(sides, include, exclude) if include or exclude else sides)
    with first, second, output.progress("comparing", None):
        result = ops.diff(first, second, atol=atol, rtol=rtol)
    rows = _rows(result, depth, sorts)
    if as_json:
        tensors = {
            key: {"a": described(t.a), "b": described(t.b), **_figures([t]), "equal": t.equal}
            for key, t in result.tensors.items()
        }
        output.say_json(
            {"equal": result.equal, **vars(result), "tensors": tensors, **({"groups": rows} if depth else {})}
        )
    else:
        _print(result, rows, a, b, depth)
    if not result.equal:
        raise SystemExit(1)


def _figures(tensors: list[TensorDiff]) -> dict[str, Any]:
    """The figures of several tensors as one. A counter would dwarf a layer, so it counts only alone."""
    measured = [t for t in tensors if t.squares and "float" in t.a.dtype_name] or [
        t for t in tensors if t.squares
    ]
    squares = np.sum([t.squares or () for t in measured], axis=0).tolist()
    largest = {
        name: float(np.max([getattr(t, name) for t in measured])) if measured else None
        for name in ("max_abs", "max_rel")
    }
    is_sound = measured and math.isfinite(largest["max_abs"] or 0)
    return {
        "differing": sum(t.differing or 0 for t in tensors)
        if any(t.differing is not None for t in tensors)
        else None,
        **largest,
        "distance": distance_of(squares) if is_sound else largest["max_abs"],
        "cosine": cosine_of(squares) if is_sound else math.nan if measured else None,
    }


def _group_of(key: str, depth: int | None) -> str:
    return "".join(re.split(r"([./])", key.removesuffix(GRAPH_ENDING))[: 2 * depth - 1]) if depth else key


def _rows(result: Diff, depth: int | None, sorts: bool) -> dict[str, dict[str, Any]]:
    """A row for each tensor that differs."""
    groups = defaultdict[str, list[TensorDiff]](list)
    for key, tensor in result.tensors.items():
        groups[_group_of(key, depth)].append(tensor)
    rows = {
        name: _figures(members)
        for name, members in groups.items()
        if any(tensor.differing for tensor in members)
    }
    distances = {
        name: np.nan_to_num(row["distance"] or 0, nan=np.inf, posinf=np.inf) for name, row in rows.items()
    }
    return (
        {name: rows[name] for name in sorted(rows, key=distances.__getitem__, reverse=True)}
        if sorts
        else rows
    )


def _print(result: Diff, rows: dict[str, dict[str, Any]], a: str, b: str, depth: int | None) -> None:
    for side, keys in ((a, result.only_in_a), (b, result.only_in_b)):
        output.say(*dict.fromkeys(f"only in {side}: {_group_of(key, depth)}" for key in keys))
    casts, folds_casts = Counter[str](), depth or sys.stdout.isatty()
    for key, tensor in result.tensors.items():
        before, after = (f"{info.dtype_name} {list(info.shape)}" for info in (tensor.a, tensor.b))
        if before != after and folds_casts and tensor.a.shape == tensor.b.shape:
            casts[f"{tensor.a.dtype_name} -> {tensor.b.dtype_name}"] += 1
        elif before != after:
            output.say(f"{key}: {before} -> {after}")
    output.say(*(f"{output.counted(count, 'tensor')}: {cast}" for cast, count in casts.items()))
    output.say(*(f"{path}: {output.brief(x)} -> {output.brief(y)}" for path, (x, y) in result.values.items()))
    not_only_counters = {
        _group_of(key, depth) for key, tensor in result.tensors.items() if "int" not in tensor.a.dtype_name
    }
    drawn = {
        name: row["distance"] for name, row in rows.items() if row["distance"] and name in not_only_counters
    }
    scale = max(filter(math.isfinite, drawn.values()), default=1.0)
    bars = {
        name: output.bar(figure / scale, 30) if math.isfinite(figure) else "!" * 30
        for name, figure in drawn.items()
    }
    formats = {"differing": ",", "max_abs": ".3g", "max_rel": ".3g", "distance": ".3g", "cosine": ".6g"}
    lines = [
        (
            name,
            *("" if row[field] is None else format(row[field], spec) for field, spec in formats.items()),
            bars.get(name, ""),
        )
        for name, row in rows.items()
    ]
    if lines:
        tables.table_of_keys(
            [("KEY", *(field.replace("_", " ").upper() for field in formats), ""), *lines], right=range(1, 6)
        )
    output.say(*(f"{path}: not compared, as it cannot be read" for path in result.unread))
    unequal = sum(not tensor.equal for tensor in result.tensors.values())
    output.say(f"{unequal:,} of {output.counted(len(result.tensors), 'common tensor')} differ")
