"""Keras' files: HDF5, alone, in shards that a JSON file lists, or in the zip that a .keras file is."""

from collections.abc import Collection, Mapping
from contextlib import suppress

from bundle._core.errors import BundleError
from bundle._formats.base import Format, Probe
from bundle._formats.weight_maps import indexed_suffix, is_plain_name, models_among, read_json
from bundle._storage import Location, ReadFile

MAGIC = b"\x89HDF\r\n\x1a\n"
WEIGHTS, SHARD_LIST = "model.weights.h5", ".weights.json"
_SUFFIXES = (".h5", ".hdf5", ".keras")


def shards_of(file: ReadFile) -> dict[str, list[str]]:
    """The files of each group, or of each tensor."""
    listing = read_json(file).get("weight_map")
    if not isinstance(listing, dict):
        raise file.damaged("not a checkpoint: its JSON has no weight_map")
    shards = {group: names if isinstance(names, list) else [names] for group, names in listing.items()}
    if not all(is_plain_name(name) for names in shards.values() for name in names):
        raise file.damaged("a shard is not the name of a file beside it")
    return shards


def _claims(probe: Probe) -> bool:
    if probe.first_member is not None:
        return WEIGHTS in probe.members
    return probe.start.startswith(MAGIC) or indexed_suffix(probe) == ".h5"


def _among(folder: Location, names: list[str]) -> Mapping[str, Collection[str]]:
    found = models_among(folder, names, _SUFFIXES)
    for name in (name for name in names if name.endswith(SHARD_LIST)):
        found[name] = []
        with suppress(BundleError, OSError):  # Opening it will say what is wrong.
            found[name] = [shard for names in shards_of((folder / name).open()).values() for shard in names]
    return found


FORMAT = Format("Keras", f"{__name__}.reader:KerasTensors", _claims, _among, _SUFFIXES)
