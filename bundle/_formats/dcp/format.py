from collections.abc import Collection, Mapping

from bundle._core.errors import UnsupportedError
from bundle._core.tensors import Tensors
from bundle._formats.base import Format
from bundle._storage import Location, ReadFile

_METADATA, _SHARD_SUFFIX = ".metadata", ".distcp"


def _recognises(file: ReadFile, start: bytes) -> bool:
    if file.name.endswith(_SHARD_SUFFIX):
        raise UnsupportedError(
            f"{file.name} is one rank's share of a torch.distributed.checkpoint (DCP); open its folder, "
            f"which must hold {_METADATA}"
        )
    return start.startswith(b"\x80") and b"torch.distributed.checkpoint" in start


def _open(location: Location) -> Tensors:
    from bundle._formats.dcp.reader import DistcpTensors

    return DistcpTensors(location)


def _among(_: Location, names: list[str]) -> Mapping[str, Collection[str]]:
    shards = sorted(name for name in names if name.endswith(_SHARD_SUFFIX))
    return {_METADATA if _METADATA in names else shards[0]: shards} if shards or _METADATA in names else {}


FORMAT = Format("DCP", _open, _recognises, _among)
