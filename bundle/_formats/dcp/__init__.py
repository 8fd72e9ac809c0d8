"""The folders that torch.distributed.checkpoint writes with its own storage. They are only read.

`.metadata` is a pickle that says, for each shard of a tensor and each other value, where it lies in the
`*.distcp` files. Each lies there as a whole torch.save archive.
"""

from collections.abc import Collection, Mapping

from bundle._formats.base import Format, Probe
from bundle._storage import Location

METADATA, SHARD_SUFFIX = ".metadata", ".distcp"


def _claims(probe: Probe) -> bool:
    is_metadata = probe.start.startswith(b"\x80") and b"torch.distributed.checkpoint" in probe.start
    return is_metadata or probe.name.endswith(SHARD_SUFFIX)


def _among(_: Location, names: list[str]) -> Mapping[str, Collection[str]]:
    shards = sorted(name for name in names if name.endswith(SHARD_SUFFIX))
    return {METADATA if METADATA in names else shards[0]: shards} if shards or METADATA in names else {}


FORMAT = Format("DCP", f"{__name__}.reader:DistcpTensors", _claims, _among)
