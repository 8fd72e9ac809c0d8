"""Parsing of headers, and the names of shards."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from bundle._core import dtypes, region
from bundle._core.tensors import TensorInfo
from bundle._formats.safetensors import SUFFIX
from bundle._formats.weight_maps import INDEX_SUFFIX, SHARD, read_json, read_weight_map
from bundle._storage import Location, ReadFile
from bundle._storage.commit.staging import FileSet

METADATA_KEY = "__metadata__"
FOLDED_FIELD = "tensorbundle.folded.v1"
RECORD_FIELD = "tensorbundle"

# fmt: off
CODES = {
    "bool": "BOOL", "uint8": "U8", "int8": "I8", "uint16": "U16", "int16": "I16", "uint32": "U32",
    "int32": "I32", "uint64": "U64", "int64": "I64", "float16": "F16", "bfloat16": "BF16", "float32": "F32",
    "float64": "F64", "complex64": "C64", "float8_e5m2": "F8_E5M2", "float8_e4m3fn": "F8_E4M3",
    "float8_e8m0fnu": "F8_E8M0", "float8_e4m3fnuz": "F8_E4M3FNUZ", "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float4_e2m1fn_x2": "F4",
}
# fmt: on
_NAMES = {code: name for name, code in CODES.items()}


class Header(NamedTuple):
    tensors: dict[str, tuple[TensorInfo, int]]  # With each one's offset in the file.
    omitted: dict[str, str]
    metadata: dict[str, str]


def read_header(file: ReadFile) -> Header:
    size = int.from_bytes(file.read(0, 8), "little")
    document = read_json(file, 8, size)
    header, spans = Header({}, {}, document.pop(METADATA_KEY, None) or {}), []
    if not isinstance(header.metadata, dict) or not all(isinstance(v, str) for v in header.metadata.values()):
        raise file.damaged("its metadata is not a map of strings")
    for key, fields in document.items():
        match fields:
            case {"dtype": str(code), "shape": list(shape), "data_offsets": [int(start), int(stop)]} if (
                region.is_valid_shape(shape) and start <= stop
            ):
                spans.append((start, stop))
            case {"shape": list(shape)} if len(shape) > region.MAX_RANK:
                raise file.damaged(
                    f"tensor {key!r} has {len(shape)} axes, past the limit of {region.MAX_RANK}"
                )
            case _:
                raise file.damaged(f"the header of tensor {key!r} is malformed")
        if code not in _NAMES or (code == "F4" and (not shape or shape[-1] % 2)):
            header.omitted[key] = f"a tensor of dtype {code}"
            continue
        if code == "F4":  # The file counts values; torch and we count pairs.
            shape[-1] //= 2
        dtype = dtypes.BY_NAME[_NAMES[code]]
        if stop - start != math.prod(shape) * dtype.itemsize:
            raise file.damaged(
                f"tensor {key!r}: {stop - start} bytes cannot hold {dtype.name} {tuple(shape)}"
            )
        header.tensors[key] = TensorInfo(dtype.name, tuple(shape), stop - start), 8 + size + start
    end = 0
    for start, stop in sorted(spans):
        if start != end:
            raise file.damaged(f"its tensors overlap or leave a gap at byte {8 + size + start}")
        end = stop
    if 8 + size + end < file.size:  # A file that is too short still has readable tensors.
        raise file.damaged(f"{file.size - 8 - size - end} bytes follow the last tensor")
    return header


class ShardFiles(FileSet):
    def __init__(self, single: Location) -> None:
        self.index, self._name = single + INDEX_SUFFIX, single.name.removesuffix(SUFFIX)

    def among(self, names: Iterable[str]) -> set[str]:
        matches = filter(None, map(SHARD.fullmatch, names))
        return {match[0] for match in matches if (match["stem"], match["suffix"]) == (self._name, SUFFIX)}

    def live(self) -> set[str]:
        return set(read_weight_map(self.index.open()).values())

    def data_names(self, count: int, attempt: int) -> list[str]:
        spare = f".spare{attempt}" if attempt else ""
        return [f"{self._name}-{number:05d}-of-{count:05d}{spare}{SUFFIX}" for number in range(1, count + 1)]
