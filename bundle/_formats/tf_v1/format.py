from collections import defaultdict
from collections.abc import Collection, Mapping

from bundle._checkpoint.identify import V1_SHARD
from bundle._formats.base import Format
from bundle._formats.bundle.table import MAGIC
from bundle._formats.tf_v1.reader import V1Tensors
from bundle._storage import Location, ReadFile


def _recognises(file: ReadFile, _: bytes) -> bool:
    return file.size >= len(MAGIC) and file.read(file.size - len(MAGIC), len(MAGIC)) == MAGIC


def _among(_: Location, names: list[str]) -> Mapping[str, Collection[str]]:
    shards = defaultdict[tuple[str, ...], list[str]](list)
    for match in filter(None, map(V1_SHARD.fullmatch, sorted(names))):
        shards[match.groups()].append(match[0])
    return {own[0]: own for own in shards.values()}


FORMAT = Format("V1", V1Tensors, _recognises, _among)
