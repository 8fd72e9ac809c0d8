"""The safetensors format, and Hugging Face's sharded form of it.

    u64 header size | JSON: key -> dtype, shape, data_offsets; "__metadata__" -> strings | tensors

A sharded checkpoint adds NAME.safetensors.index.json, whose "weight_map" gives each key's file.
There are no checksums.
"""

from bundle._formats.base import Format, Probe
from bundle._formats.weight_maps import INDEX_SUFFIX, indexed_suffix, models_among

SUFFIX = ".safetensors"


def has_header(start: bytes) -> bool:
    return start[8:9] == b"{" and start[7] == 0 and start[9:10] != b"\0"


def _claims(probe: Probe) -> bool:
    return (has_header(probe.start) and not probe.name.endswith(".distcp")) or indexed_suffix(probe) == SUFFIX


FORMAT = Format(
    "safetensors",
    f"{__name__}.reader:SafetensorsTensors",
    _claims,
    lambda folder, names: models_among(folder, names, (SUFFIX,)),
    (SUFFIX, SUFFIX + INDEX_SUFFIX),
    f"{__name__}.writer:WRITER",
)
