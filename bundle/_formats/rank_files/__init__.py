"""One torch.save file for each rank, whose DTensors say which part of each tensor they hold."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress

from bundle._formats.base import Format
from bundle._storage import Location

RANK = re.compile(r"(?i)(?<=rank)([-_]?)(\d+)(?=.*\.(?:pt|pth|bin)$)")
_SEARCHED = 1 << 20


def sets_among(names: list[str]) -> dict[str, dict[int, str]]:
    """Files that differ only in their rank, under their name with a star in its place."""
    sets: dict[str, dict[int, str]] = defaultdict(dict)
    for name in names:
        if match := RANK.search(name):
            sets[RANK.sub(r"\1*", name, 1)][int(match[2])] = name
    return sets


def _among(folder: Location, names: list[str]) -> Mapping[str, Collection[str]]:
    found = {}
    for pattern, files in sets_among([name for name in names if "zero_pp_" not in name]).items():
        with suppress(FileNotFoundError, IsADirectoryError):
            file = (folder / files[min(files)]).open()
            if b"DTensor" in file.read(0, min(file.size, _SEARCHED)):  # The pickle comes first.
                found[pattern] = list(files.values())
    return found


FORMAT = Format("rank files", f"{__name__}.reader:open_rank_files", among=_among)
