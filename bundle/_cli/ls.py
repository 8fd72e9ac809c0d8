import math
import sys
from collections.abc import Mapping
from contextlib import suppress
from itertools import repeat
from typing import TYPE_CHECKING, Any

import click

from bundle._checkpoint import load as opening
from bundle._cli import options, output, tables
from bundle._cli.outline import lines_of, tree_of
from bundle._core.batching import collector_paused
from bundle._core.errors import BundleError
from bundle._core.reporting import in_natural_order, notify
from bundle._core.source import inside
from bundle._core.tensors import TensorInfo, Tensors, distinct
from bundle._formats.bundle.index import stored_size
from bundle._formats.bundle.reader import BundleTensors
from bundle._formats.weight_maps import read_json
from bundle._models.files import CONFIG
from bundle._state.names import plain_values
from bundle._storage import Location, Options, resolve

if TYPE_CHECKING:
    from bundle._cli.magnitudes import Magnitudes


@click.command()
@click.argument("path", type=options.PATH)
@click.option(
    "--stats", is_flag=True, help="Read each tensor for its RMS, largest magnitude and non-finite count."
)
@click.option("--depth", type=click.IntRange(1), metavar="N", help="Show a tree of the keys' first N parts.")
@options.readable_names
@options.include
@options.exclude
@options.as_json
@options.storage_options
def ls(
    path: str,
    stats: bool,
    depth: int | None,
    readable_names: bool,
    include: tuple[str, ...],
    exclude: tuple[str, ...],
    as_json: bool,
    storage_options: Options,
) -> None:
    """List names, dtypes, shapes, sizes, slices and plain values."""
    if depth and (stats or as_json):
        raise click.UsageError("--depth draws a tree, so it goes with neither --stats nor --json")
    with opening.open(path, storage_options=storage_options) as source, collector_paused(len(source)):
        tensors, keys = inside(source), list(source)
        if readable_names:
            tensors = with_readable_names(tensors)
            keys = tensors.keys()
        values, omitted = _plain_values(tensors), tensors.omitted
        if include or exclude:
            from bundle.ops._select import is_picked

            shown = set(filter(is_picked(tensors, include, exclude), [*keys, *values, *omitted]))
            keys = [key for key in keys if key in shown]
            values, omitted = (
                {name: entries[name] for name in entries if name in shown} for entries in (values, omitted)
            )
        infos = dict(zip(keys, tensors.infos(keys), strict=True))
        elements, nbytes = (
            sum(math.prod(i.shape) for i in infos.values()),
            sum(i.nbytes for i in infos.values()),
        )
        figures = _measured(tensors, keys) if stats else {}
        if as_json:
            rows = {key: described(info) for key, info in infos.items()}
            for key, measured in figures.items():
                rows[key] |= measured._asdict()
            output.say_json(
                {
                    "tensors": rows,
                    "values": values,
                    "unreadable": omitted,
                    "elements": elements,
                    "nbytes": nbytes,
                }
            )
            return
        if depth:
            _outline(infos, depth)
            if any("optimizer/_trainable_variables/" in key for key in infos):
                notify(
                    "Keras keeps this model's weights under its optimizer; --readable-names shows the layers"
                )
        else:
            slices = {key: str(len(info.slices)) for key, info in infos.items() if info.slices}
            in_order = {key: infos[key] for key in in_natural_order(infos)}
            _table(in_order, ({"SLICES": slices} if slices else {}) | _columns(figures))
            output.say(*(f"{name} = {output.brief(value)}" for name, value in values.items()))
        output.say(*(f"{key}: {what}, which cannot be read" for key, what in omitted.items()))
        totals = (
            output.counted(len(infos), "tensor"),
            output.counted(elements, "element"),
            output.size(nbytes),
        )
        is_for_people = depth or sys.stdout.isatty()  # A script may be reading the totals.
        kind = f" ({_kind(resolve(path, storage_options))})" if is_for_people else ""
        output.say(", ".join(totals) + kind)


def with_readable_names(tensors: Tensors) -> Tensors:
    from bundle.ops._rename import rename_each

    return rename_each([tensors], (), True)[0]


def _kind(path: Location) -> str:
    """The checkpoint's format, and its architecture if a config gives one."""
    found, words = opening.find(path), []
    if found.format:
        words.append(found.format.name)
    if isinstance(found.opened, BundleTensors) and (packed := found.opened.index.compression) is not None:
        words.append(f"compressed to {output.size(stored_size(found.location))}")
        if packed.base_name:
            words.append(f"a delta against {packed.base_path or packed.base_name}")
    with suppress(BundleError, OSError):
        home = found.opened.context.home if found.opened else found.location
        if home.name.startswith(("model", "pytorch_model")) and (home.folder / CONFIG).exists():
            architectures = read_json((home.folder / CONFIG).open()).get("architectures")
            words += map(str, architectures[:1]) if isinstance(architectures, list) else ()
    return ", ".join(words)


def _outline(infos: Mapping[str, TensorInfo], depth: int) -> None:
    """A folded line gives the total of its layers, and the lines below it are those of one layer."""
    rows = [("NAME", "PARAMETERS", "SIZE", "")]
    for level, label, branch, count in lines_of(tree_of(infos, depth), depth):
        form = f"{branch.info.dtype_name} {list(branch.info.shape)}" if branch.info else ""
        rows.append(
            ("  " * level + label, f"{count * branch.elements:,}", output.size(count * branch.nbytes), form)
        )
    tables.table(rows, right=(1, 2))


def _measured(tensors: Tensors, keys: list[str]) -> dict[str, "Magnitudes"]:
    from bundle._cli.magnitudes import magnitudes

    return magnitudes(tensors, keys)


def _columns(figures: dict[str, "Magnitudes"]) -> dict[str, dict[str, str]]:
    if not figures:
        return {}
    return {
        "RMS": {key: f"{rms:.4g}" for key, (rms, _, _) in figures.items() if rms is not None},
        "MAX ABS": {key: f"{largest:.4g}" for key, (_, largest, _) in figures.items() if largest is not None},
        "NOT FINITE": {key: f"{count:,}" for key, (_, _, count) in figures.items()},
    }


def _plain_values(tensors: Tensors) -> dict[str, Any]:
    """They are kept among the data, and a listing must work without that."""
    try:
        return plain_values(tensors)
    except (BundleError, FileNotFoundError) as error:
        notify(f"its plain values cannot be listed: {output.describe(error)}")
        return {}


def described(info: TensorInfo) -> dict[str, Any]:
    slices = [
        [axis.indices(size)[:2] for axis, size in zip(part, info.shape, strict=True)] for part in info.slices
    ]
    return {"dtype": info.dtype_name, "shape": info.shape, "nbytes": info.nbytes, "slices": slices}


def list_tensors(tensors: Tensors) -> None:
    """If any key has changed, each old one is shown beside its new one."""
    keys = tensors.keys()
    olds = (
        {key: " + ".join(tensors.stored_keys(key)) for key in keys} if hasattr(tensors, "stored_keys") else {}
    )
    is_renamed = any(old != key for key, old in olds.items())
    _table(dict(zip(keys, tensors.infos(keys), strict=True)), {"FROM": olds} if is_renamed else {})


def _table(infos: dict[str, TensorInfo], more: Mapping[str, Mapping[str, str]]) -> None:
    """`more` gives further columns, by heading and by key."""
    forms, numbers = distinct(list(infos.values()))
    cells = [(info.dtype_name, str(list(info.shape)), output.size(info.nbytes)) for info in forms]
    columns = [*zip(*map(cells.__getitem__, numbers.tolist()), strict=True)]
    columns += [tuple(map(column.get, infos, repeat(""))) for column in more.values()]
    headings = "KEY", "DTYPE", "SHAPE", "SIZE", *more
    right = [at for at, heading in enumerate(headings) if at > 2 and heading != "FROM"]
    tables.table_of_keys([headings, *zip(infos, *columns, strict=True)], right)
