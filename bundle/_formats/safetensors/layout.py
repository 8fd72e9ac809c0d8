"""Parsing of headers, and the names of shards."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import chain, count
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from bundle._core import dtypes, region
from bundle._core.batching import collector_paused
from bundle._core.dtypes import Array
from bundle._core.region import Shape
from bundle._core.tensors import TensorInfo, info_of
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


# Each different dtype and shape, each entry's number among those, and the starts and the stops.
_Columns = tuple[list[tuple[str, Shape]], Array, Array]


class Header(NamedTuple):
    rows: dict[str, int]  # Of each tensor that can be read, in the next two columns.
    forms: Array  # Its number in `infos`.
    offsets: Array  # In the file.
    infos: list[TensorInfo | None]
    omitted: dict[str, str]
    metadata: dict[str, str]

    def entry(self, key: str) -> tuple[TensorInfo, int]:
        """A tensor's info and its offset."""
        info: TensorInfo = self.infos[self.forms[row := self.rows[key]]]
        return info, int(self.offsets[row])


def _parsed(file: ReadFile, size: int) -> tuple[list[str], _Columns, dict[str, str]]:
    """The keys, their entries and the metadata."""
    document = read_json(file, 8, size, in_pairs=True)
    pairs = document.pop(METADATA_KEY, None) or ()
    is_map = type(pairs) is tuple and all(type(text) is str for _, text in pairs)
    if not is_map or len(dict(pairs)) < len(pairs):
        raise file.damaged("its metadata is not a map of strings")
    if (columns := _columns(list(document.values()))) is None:
        key = next(key for key, entry in document.items() if _columns([entry]) is None)
        raise file.damaged(f"the header of tensor {key!r} is malformed")
    return list(document), columns, dict(pairs)


def read_header(file: ReadFile) -> Header:
    size = int.from_bytes(file.read(0, 8), "little")
    with collector_paused(size // 100):  # The JSON's objects are gone again before the collector resumes.
        keys, (described, forms, (starts, stops)), metadata = _parsed(file, size)
    rows = dict(zip(keys, range(len(keys)), strict=True))
    examples = np.unique(forms, return_index=True)[1].tolist()
    infos = [_info_of(file, keys[at], *form) for form, at in zip(described, examples, strict=True)]
    sizes = np.array([info.nbytes if info else -1 for info in infos], np.int64)[forms]
    omitted = {keys[at]: f"a tensor of dtype {described[forms[at]][0]}" for at in np.flatnonzero(sizes < 0)}
    for at in np.flatnonzero((sizes >= 0) & (sizes != stops - starts)).tolist():
        info: Any = infos[forms[at]]
        raise file.damaged(
            f"tensor {keys[at]!r}: {stops[at] - starts[at]} bytes cannot hold {info.dtype_name} {info.shape}"
        )
    order = np.lexsort((stops, starts))
    for start in starts[order][starts[order] != np.append(0, stops[order])[:-1]].tolist():
        raise file.damaged(f"its tensors overlap or leave a gap at byte {8 + size + start}")
    # A file that is too short still has readable tensors.
    if (spare := file.size - 8 - size - int(stops.max(initial=0))) > 0:
        raise file.damaged(f"{spare} bytes follow the last tensor")
    for key in omitted:
        del rows[key]
    return Header(rows, forms, starts + 8 + size, infos, omitted, metadata)


def _columns(entries: list[Any]) -> _Columns | None:
    """Returns None if any entry is malformed."""

    def are(values: Iterable[Any], kind: type) -> bool:
        return set(map(type, values)) <= {kind}

    if not are(entries, tuple) or sum(map(len, fields := list(map(dict, entries)))) < sum(map(len, entries)):
        return None
    try:
        codes, shapes, spans = (
            list(map(itemgetter(name), fields)) for name in ("dtype", "shape", "data_offsets")
        )
        if not (are(codes, str) and are(shapes, list) and are(spans, list) and set(map(len, spans)) <= {2}):
            return None
        edges = list(chain.from_iterable(spans))
        if not (are(edges, int) and are(chain.from_iterable(shapes), int)):
            return None
        places = np.array(edges, np.int64).reshape(-1, 2).T
    except (KeyError, OverflowError):
        return None
    numbers = defaultdict[tuple[str, Shape], int](count().__next__)
    forms = np.fromiter(
        map(numbers.__getitem__, zip(codes, map(tuple, shapes), strict=True)), np.int64, len(codes)
    )
    return (
        (list(numbers), forms, places)
        if (places[0] <= places[1]).all() and (abs(places) < 1 << 62).all()
        else None
    )


def _info_of(file: ReadFile, key: str, code: str, shape: Shape) -> TensorInfo | None:
    """The tensor's info, or None for a dtype that cannot be read."""
    if len(shape) > region.MAX_RANK:
        raise file.damaged(f"tensor {key!r} has {len(shape)} axes, past the limit of {region.MAX_RANK}")
    if not region.is_valid_shape(shape):
        raise file.damaged(f"the header of tensor {key!r} is malformed")
    if code not in _NAMES or (code == "F4" and (not shape or shape[-1] % 2)):
        return None
    if code == "F4":  # The file counts values; torch and we count pairs.
        shape = (*shape[:-1], shape[-1] // 2)
    return info_of(dtypes.BY_NAME[_NAMES[code]], shape)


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
