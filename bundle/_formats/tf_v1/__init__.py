"""TensorFlow's format from before the bundle. It is only read."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping

from bundle._formats.base import Format
from bundle._formats.bundle.table import has_magic
from bundle._storage import Location

V1_SHARD = re.compile(r"(?P<prefix>.+)(?<!\.data)-(?:\d{5}|\?{5})-of-(?P<count>\d{5})", re.DOTALL)


def _among(_: Location, names: list[str]) -> Mapping[str, Collection[str]]:
    shards = defaultdict[tuple[str, ...], list[str]](list)
    for match in filter(None, map(V1_SHARD.fullmatch, sorted(names))):
        shards[match.groups()].append(match[0])
    return {names[0]: names for names in shards.values()}


FORMAT = Format("V1", f"{__name__}.reader:V1Tensors", lambda probe: has_magic(probe.file), _among)
