"""Flax's msgpack files: nested maps, in which an array is an extension with its shape, dtype and bytes."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress

from bundle._formats.base import Format, Probe
from bundle._formats.weight_maps import indexed_suffix, models_among
from bundle._storage import Location

SUFFIX = ".msgpack"
# A map whose first key is a short string.
_START = re.compile(rb"(?:[\x81-\x8f]|\xde..|\xdf\0...)(?:[\xa1-\xbf]|\xd9.)[ -~]", re.DOTALL)
_UNSUFFIXED = re.compile(r"(checkpoint|ckpt)_\d+|.*\.flax")


def _claims(probe: Probe) -> bool:
    return bool(_START.match(probe.start)) or indexed_suffix(probe) == SUFFIX


def is_msgpack(location: Location) -> bool:
    with suppress(OSError):
        return location.exists() and bool(_START.match(Probe(location).start))
    return False


def _among(folder: Location, names: list[str]) -> Mapping[str, Collection[str]]:
    others = [name for name in names if _UNSUFFIXED.fullmatch(name)]
    return models_among(folder, names, (SUFFIX,)) | {name: [] for name in others if is_msgpack(folder / name)}


FORMAT = Format("Flax", f"{__name__}.reader:FlaxTensors", _claims, _among, (SUFFIX,))
