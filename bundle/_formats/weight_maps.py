"""Hugging Face's sharded form of a file: NAME.index.json, whose "weight_map" gives each key's shard."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from bundle._core.errors import BundleError, CorruptError
from bundle._core.reporting import listed, notify
from bundle._storage import Location, ReadFile

INDEX_SUFFIX = ".index.json"
MAX_JSON_SIZE = 100_000_000  # The safetensors library's own limit.
SHARD = re.compile(
    r"(?P<stem>.+)-(?P<number>\d{5,9})-of-(?P<count>\d{5,9})(?P<spare>\.spare\d+)?(?P<suffix>\.\w+)",
    re.DOTALL,
)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        raise ValueError("a key is repeated")
    return found


def read_json(file: ReadFile, offset: int = 0, size: int | None = None) -> dict[str, Any]:
    size = file.size if size is None else size
    if size > MAX_JSON_SIZE:
        raise file.damaged(f"{size} bytes of JSON is past the limit of {MAX_JSON_SIZE}")
    try:
        document = json.loads(file.read(offset, size), object_pairs_hook=_unique)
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


def shards_of(index: Location, weights: Mapping[str, str]) -> list[str]:
    """Those that the map names, and any of their set that it omits altogether."""
    named = set(weights.values())
    sets = Counter(filter(None, map(_set_of, named)))
    if named and all(int(own[1]) == present for own, present in sets.items()):
        return sorted(named)
    others = {name: own for name in index.folder.names() if (own := _set_of(name)) and name not in named}
    if not named and any(own[0] + own[-1] + INDEX_SUFFIX == index.name for own in others.values()):
        raise CorruptError(f"{index} names no tensor, but there are shards beside it")
    return sorted([*named, *(name for name, own in others.items() if own in sets)])


def _set_of(shard: str) -> tuple[str, ...] | None:
    return match.group("stem", "count", "spare", "suffix") if (match := SHARD.fullmatch(shard)) else None


def with_unlisted(
    index: Location, weights: dict[str, str], held: Mapping[str, Iterable[str]]
) -> dict[str, str]:
    """The map, and the tensors that shards hold but it omits. transformers loads those too."""
    joined, copies = dict(weights), []
    for shard, keys in held.items():
        copies += [f"{key} in {shard}" for key in keys if joined.setdefault(key, shard) != shard]
    if unlisted := sorted(joined.keys() - weights.keys()):
        notify(f"{index} omits tensors that its shards hold, which are read too: {listed(unlisted)}")
    if copies:
        notify(
            f"{index} takes these tensors from other shards, so these copies are not read: {listed(copies)}"
        )
    return joined


def models_among(folder: Location, names: Collection[str], suffixes: tuple[str, ...]) -> dict[str, list[str]]:
    """The files with such a suffix, where a sharded one is its index file, with the shards that it has."""
    found: dict[str, list[str]] = {}
    for name in sorted(names):
        if name.removesuffix(INDEX_SUFFIX).endswith(suffixes) and name.endswith(INDEX_SUFFIX):
            try:
                found[name] = shards_of(folder / name, read_weight_map((folder / name).open()))
            except (BundleError, OSError):
                found[name] = []  # Opening it will say what is wrong.
    shards = {shard for own in found.values() for shard in own}
    return found | {name: [] for name in sorted(names) if name.endswith(suffixes) and name not in shards}
