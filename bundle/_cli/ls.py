import math
from typing import Any

import click

from bundle._api import opening
from bundle._cli import options, output
from bundle._core.source import Source, TensorInfo
from bundle._storage import Options


@click.command()
@click.argument("path")
@options.as_json
@options.storage_options
def ls(path: str, as_json: bool, storage_options: Options) -> None:
    """List names, dtypes, shapes, sizes and slices."""
    with opening.open(path, storage_options=storage_options) as source:
        omitted = source._unreadable()
        infos = {key: source.info(key) for key in source if key not in omitted}
        elements, nbytes = (
            sum(math.prod(i.shape) for i in infos.values()),
            sum(i.nbytes for i in infos.values()),
        )
        if as_json:
            tensors = {key: described(info) for key, info in infos.items()}
            output.say_json(
                {"tensors": tensors, "unreadable": omitted, "elements": elements, "nbytes": nbytes}
            )
            return
        _table(infos, with_slices=True)
        output.say(*(f"{key}: {what}, which cannot be read" for key, what in omitted.items()))
        totals = (
            output.counted(len(infos), "tensor"),
            output.counted(elements, "element"),
            output.size(nbytes),
        )
        output.say(", ".join(totals))


def described(info: TensorInfo) -> dict[str, Any]:
    slices = [
        [axis.indices(size)[:2] for axis, size in zip(part, info.shape, strict=True)] for part in info.slices
    ]
    return {"dtype": info.dtype_name, "shape": info.shape, "nbytes": info.nbytes, "slices": slices}


def list_tensors(source: Source, with_slices: bool) -> None:
    _table({key: source.info(key) for key in source._tensor_keys()}, with_slices)


def _table(infos: dict[str, TensorInfo], with_slices: bool) -> None:
    rows = [("KEY", "DTYPE", "SHAPE", "SIZE", "SLICES")]
    rows += [
        (k, i.dtype_name, str(list(i.shape)), output.size(i.nbytes), str(len(i.slices) or ""))
        for k, i in infos.items()
    ]
    is_sliced = with_slices and any(info.slices for info in infos.values())
    output.table([row if is_sliced else row[:-1] for row in rows], right=(3, 4))
