"""The folders that torch.distributed.checkpoint writes with its own storage. They are only read.

`.metadata` is a pickle that says, for each shard of a tensor and each other value, where it lies in the
`*.distcp` files. Each lies there as a whole torch.save archive, or in a safetensors file that ends the
shard file. torch's writer for Hugging Face leaves safetensors files alone, whose headers say the same.
"""

import re
from collections.abc import Collection, Mapping

from bundle._formats.base import Format, Probe
from bundle._storage import Location

METADATA, SHARD_SUFFIX = ".metadata", ".distcp"
COMMON = "common.pt"  # Megatron's values that are not sharded.
RANK_SHARD = re.compile(r"shard-(\d{5})-model-(\d{5})-of-(\d{5})\.safetensors")
RANK_SHARDS = "shard-*.safetensors"


def _claims(probe: Probe) -> bool:
    is_metadata = probe.start.startswith(b"\x80") and b"torch.distributed.checkpoint" in probe.start
    return is_metadata or probe.name.endswith(SHARD_SUFFIX)


def _among(_: Location, names: list[str]) -> Mapping[str, Collection[str]]:
    shards = sorted(name for name in names if name.endswith(SHARD_SUFFIX))
    of_ranks = [name for name in names if name.startswith("shard-") and RANK_SHARD.fullmatch(name)]
    if METADATA in names:
        return {METADATA: [*shards, *of_ranks, *{COMMON, "metadata.json"}.intersection(names)]}
    return {shards[0]: shards} if shards else {RANK_SHARDS: of_ranks} if of_ranks else {}


FORMAT = Format("DCP", f"{__name__}.reader:open_dcp", _claims, _among)
