"""The checkpoints that a folder holds."""

import errno
import re
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from bundle._formats import formats
from bundle._formats.base import Format
from bundle._formats.weight_maps import INDEX_SUFFIX, SHARD, whole_name
from bundle._models.files import ADAPTER_CONFIG, CONFIG, GRAPH, SIDE_FILE
from bundle._storage import Location
from bundle._storage.commit.folder_swap import swaps_in_progress
from bundle._storage.commit.leases import is_staged

ROLES = ("actor", "critic")  # The folders of a verl step that each hold a model.
# What an evaluator keeps in a manager's folder: scores for a step, and its place in the run.
RUN_FILE = re.compile(r"(ckpt-(?P<step>\d+)\.scores-(?P<owner>[0-9A-Za-z]+)|follower)-[0-9a-f]+\.json")


class Entry(NamedTuple):
    format: Format  # Going by its name.
    files: Collection[str]  # Besides the one that opens it.


def checkpoints_in(folder: Location, names: list[str]) -> dict[str, Entry]:
    """Every checkpoint among these files of the folder, by the name that opens it."""
    names = [name for name in names if not is_staged(name)]
    if swaps_in_progress(names):
        names = [name for name in names if (folder / name).exists()]
    found = ((form, form.among(folder, names)) for form in reversed(formats()))
    entries = {
        name: Entry(form, files) for form, entries_of_form in found for name, files in entries_of_form.items()
    }
    parts = {file for name, entry in entries.items() for file in entry.files if file != name}
    return {name: entries[name] for name in sorted(entries) if name not in parts}


def holds_checkpoint(folder: Location) -> bool:
    """Whether the folder has any tool's checkpoint, readable or not."""
    names = folder.names()
    return GRAPH in names or bool(checkpoints_in(folder, names))


def folders_of_checkpoints(folder: Location, names: list[str]) -> list[str]:
    """Looks into no more than the last fifty."""
    searched = sorted(name for name in names if not name.startswith("."))[-50:]
    return [name for name in searched if holds_checkpoint(folder / name)]


def gaps(folder: Location, names: list[str], found: Collection[str]) -> list[str]:
    """Describes what the folder has lost: a model's weights, or the index file of a set of shards."""
    is_left_over = bool(found) and all(map(SIDE_FILE.fullmatch, found))
    if is_left_over and {CONFIG, ADAPTER_CONFIG} & {*names} and not folders_of_checkpoints(folder, names):
        return [f"{folder} has a config and a trainer's state, but the model's weights are missing"]
    if is_left_over and any("_world_size_" in name for name in found):
        return [f"{folder} has the ranks' training state, but the files of the model are missing"]
    sets = Counter((whole_name(m[0]), int(m["count"])) for m in map(SHARD.fullmatch, found) if m)
    wholes = {whole_name(name) for name in found if not SHARD.fullmatch(name)}
    return [
        f"{folder} holds {present} of {count} shards of {name}, and {name}{INDEX_SUFFIX} is missing"
        for (name, count), present in sets.items()
        if count > 1 and name not in wholes
    ]


def not_found(path: Location) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, "No checkpoint at", str(path))
