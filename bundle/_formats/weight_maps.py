"""Hugging Face's sharded form of a file: NAME.index.json, whose "weight_map" gives each key's shard."""

import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import Any, TypeVar

from bundle._core.errors import BundleError, CorruptError
from bundle._core.reporting import listed, notify
from bundle._formats.base import Probe
from bundle._storage import Location, ReadFile

INDEX_SUFFIX = ".index.json"
MAX_JSON_SIZE = 100_000_000  # The safetensors library's own limit.
SHARD = re.compile(
    r"(?P<stem>.+)-(?P<number>\d{5,9})-of-(?P<count>\d{5,9})(?P<spare>\.spare\d+)?(?P<suffix>\.\w+)",
    re.DOTALL,
)
# With a variant, transformers writes model.safetensors.index.fp16.json.
INDEX = re.compile(r"(?P<stem>.+)(?P<suffix>\.\w+)\.index(?P<variant>\.[\w-]+)?\.json", re.DOTALL)

T = TypeVar("T")


def unique(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} is repeated")
    return found


def read_json(
    file: ReadFile, offset: int = 0, size: int | None = None, in_pairs: bool = False
) -> dict[str, Any]:
    """With `in_pairs`, each object below the top is a tuple of its items, which is quicker to make."""
    size = file.size if size is None else size
    if size > MAX_JSON_SIZE:
        raise file.damaged(f"{size} bytes of JSON is past the limit of {MAX_JSON_SIZE}")
    try:
        document = json.loads(file.read(offset, size), object_pairs_hook=tuple if in_pairs else unique)
        document = unique(document) if type(document) is tuple else document
    except (ValueError, RecursionError) as error:
        raise file.damaged(f"malformed JSON: {error}") from None
    if not isinstance(document, dict):
        raise file.damaged("its JSON is not an object")
    return document


def is_json(start: bytes) -> bool:
    return start.decode(json.detect_encoding(start), "ignore").lstrip().startswith("{")


def is_plain_name(name: Any) -> bool:
    """Whether it can only be a file beside the one that names it, on any system."""
    return (
        isinstance(name, str) and name.strip(". ") != "" and not re.search(r"[/\\\0\ud800-\udfff]|^\w:", name)
    )


def read_weight_map(file: ReadFile) -> dict[str, str]:
    weights = read_json(file).get("weight_map")
    if not isinstance(weights, dict):
        raise file.damaged("not a checkpoint: its JSON has no weight_map")
    for name in weights.values():
        if not is_plain_name(name):
            raise file.damaged(f"the shard {name!r} is not the name of a file beside the index")
    return weights


def indexed_suffix(probe: Probe) -> str | None:
    """For an index file, the suffix of its shards."""
    if match := INDEX.fullmatch(probe.name):
        return match["suffix"]
    if not (is_json(probe.start) and b"weight_map" in probe.start):
        return None
    if probe.name.endswith(".weights.json") or b'.weights.h5"' in probe.start:  # Keras' own sort.
        return ".h5"
    return next((PurePath(name).suffix for name in read_weight_map(probe.file).values()), None)


def whole_name(name: str) -> str:
    """The name of the single file that an index file or a shard stands in for."""
    if match := INDEX.fullmatch(name):
        return match["stem"] + (match["variant"] or "") + match["suffix"]
    return match["stem"] + match["suffix"] if (match := SHARD.fullmatch(name)) else name


class ShardIndex:
    def __init__(self, location: Location, file: ReadFile) -> None:
        self._location, self._map = location, read_weight_map(file)
        self.shards = sorted(set(self._map.values()))
        sets = Counter(filter(None, map(_set_of, self.shards)))
        if self.shards and all(int(spelling[1]) == present for spelling, present in sets.items()):
            return
        # The map may omit a whole shard of its set.
        others = [name for name in location.folder.names() if _set_of(name) and name not in self.shards]
        if not self.shards and whole_name(location.name) in map(whole_name, others):
            raise CorruptError(f"{location} names no tensor, but there are shards beside it")
        self.shards = sorted([*self.shards, *(name for name in others if _set_of(name) in sets)])

    def opened(self, open_shard: Callable[[], T]) -> T:
        try:
            return open_shard()
        except FileNotFoundError as error:
            problem = f"A shard of the {len(self.shards)} that {self._location.name} names is missing"
            raise FileNotFoundError(error.errno, problem, error.filename) from None

    def homes(self, held: Mapping[str, Iterable[str]]) -> dict[str, str]:
        """Each tensor's shard. Tensors that the map omits count too, since transformers loads them."""
        homes, copies = dict(self._map), []
        for shard, keys in held.items():
            copies += [f"{key} in {shard}" for key in keys if homes.setdefault(key, shard) != shard]
        if unlisted := sorted(homes.keys() - self._map.keys()):
            notify(
                f"{self._location} omits tensors that its shards hold, so they are added: {listed(unlisted)}"
            )
        if copies:
            notify(f"{self._location} takes these tensors from other shards: {listed(copies)}")
        return homes


def _set_of(shard: str) -> tuple[str, ...] | None:
    return match.group("stem", "count", "spare", "suffix") if (match := SHARD.fullmatch(shard)) else None


def models_among(folder: Location, names: Collection[str], suffixes: tuple[str, ...]) -> dict[str, list[str]]:
    """The files with such a suffix. A sharded one appears as its index file, with its shards."""
    found: dict[str, list[str]] = {}
    for name in sorted(name for name in names if name.endswith(".json")):
        if (match := INDEX.fullmatch(name)) and match["suffix"] in suffixes:
            try:
                found[name] = ShardIndex(folder / name, (folder / name).open()).shards
            except (BundleError, OSError):
                found[name] = []  # Opening it will say what is wrong.
    shards = {shard for names in found.values() for shard in names}
    return found | {
        name: [] for name in sorted(n for n in names if n.endswith(suffixes)) if name not in shards
    }
