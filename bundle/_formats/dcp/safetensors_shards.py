"""Shards that are safetensors files, whose headers say where each part of a tensor starts."""

import errno
import json
from collections import defaultdict
from collections.abc import Callable

from bundle._core import region
from bundle._core.errors import CorruptError, UnsupportedError
from bundle._core.region import Box
from bundle._formats.dcp import RANK_SHARD
from bundle._formats.dcp.metadata import ItemLocation, Metadata, TensorItem
from bundle._formats.safetensors.layout import read_header
from bundle._storage import Location, ReadFile

Parts = dict[str, tuple[str, Box, int]]  # Each tensor's dtype, its box and the offset of its values.


def parts_in(file: ReadFile) -> Parts:
    header, parts = read_header(file), {}
    for key, what in header.omitted.items():
        raise UnsupportedError(f"{file.name}: {key!r} is {what}, which cannot be read")
    try:
        starts = json.loads(header.metadata["DCP_SHARDING_INFO"])
        for key, (info, offset) in zip(header.rows, map(header.entry, header.rows), strict=True):
            if not region.is_valid_shape(start := starts[key]["saved_offsets"]):
                raise ValueError
            box = tuple((at, at + size) for at, size in zip(start, info.shape, strict=True))
            parts[key] = info.dtype_name, box, offset
    except (LookupError, TypeError, ValueError, RecursionError):
        raise file.damaged("its header does not say which parts of tensors it holds") from None
    return parts


def names_in(folder: Location) -> list[str]:
    """Nothing records the number of ranks, so only a gap in their numbers shows."""
    matches = [match for match in map(RANK_SHARD.fullmatch, sorted(folder.names())) if match]
    ranks, files, counts = ({int(match[group]) for match in matches} for group in (1, 2, 3))
    if len(counts) > 1:
        raise CorruptError(f"{folder} holds the shards of several saves")
    for present, count, what in (
        (ranks, max(ranks, default=1), "of rank"),
        (files, max(counts, default=1), "number"),
    ):
        if absent := sorted({*range(1, count + 1)} - present):
            raise FileNotFoundError(
                errno.ENOENT, f"The shard {what} {absent[0]} is missing from", str(folder)
            )
    return [match[0] for match in matches]


def described(names: list[str], parts_of: Callable[[ItemLocation], Parts]) -> Metadata:
    """What `.metadata` would say. Each tensor ends where the last of its parts does."""
    dtype_names: dict[str, str] = {}
    shards: dict[str, dict[Box, ItemLocation]] = defaultdict(dict)
    for place in (ItemLocation(name, 0, 0) for name in names):
        for key, (dtype_name, box, _) in parts_of(place).items():
            dtype_names.setdefault(key, dtype_name)
            shards[key].setdefault(box, place)
    items: dict[str, TensorItem | ItemLocation] = {}
    for key, places in shards.items():
        held = {box: place for box, place in places.items() if region.volume(box)}
        shape = tuple(max(stop for _, stop in spans) for spans in zip(*places, strict=False))
        if any(len(box) != len(shape) for box in places):
            raise CorruptError(f"the shards {names[0]} and others disagree about the rank of tensor {key!r}")
        items[key] = TensorItem(dtype_names[key], shape, list(held.items()))
    return Metadata(items, {key: (key,) for key in items})
