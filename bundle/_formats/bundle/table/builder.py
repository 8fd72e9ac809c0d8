"""Builds a table with TensorFlow's parameters, which makes it the same byte for byte."""

import math
import os
from collections.abc import Mapping

import numpy as np

from bundle._core.checksum import crc32c, mask
from bundle._formats.bundle.table import block, footer
from bundle._formats.bundle.table.footer import Handle

_BLOCK_SIZE = 262144
_RESTART_INTERVAL = 16
_COMPARED_WIDTH = 256
_COMPARED_AT_ONCE = 4096


def build_table(records: Mapping[bytes, bytes], block_size: int = _BLOCK_SIZE) -> bytes:
    keys = sorted(records)
    values = list(map(records.__getitem__, keys))
    shared = _shared_prefixes(keys)
    table = bytearray()
    separators, handles = [], []
    start = 0
    while start < len(keys):
        data, start = block.encode(keys, values, shared, start, _RESTART_INTERVAL, block_size)
        handles.append(_append(table, data).encode())
        last = keys[start - 1]
        separators.append(_between(last, keys[start], shared[start]) if start < len(keys) else _after(last))
    metaindex = _append(table, block.encode([], [], [], 0, 1, math.inf)[0])
    top = _append(table, block.encode(separators, handles, [0] * len(handles), 0, 1, math.inf)[0])
    table += footer.encode(metaindex, top)
    return bytes(table)


def _append(table: bytearray, data: bytes) -> Handle:
    handle = Handle(len(table), len(data))
    table += data
    table += b"\0" + mask(crc32c(b"\0", crc32c(data))).to_bytes(4, "little")
    return handle


def _shared_prefixes(keys: list[bytes]) -> list[int]:
    """For each key, how many leading bytes it shares with the one before."""
    shared = [0]
    for start in range(0, len(keys) - 1, _COMPARED_AT_ONCE):
        batch = keys[start : start + _COMPARED_AT_ONCE + 1]
        lengths = np.fromiter(map(len, batch), np.int64)
        width = min(int(lengths.max()), _COMPARED_WIDTH)
        rows = np.array(batch, f"S{width}").view(np.uint8).reshape(-1, width)
        differs = rows[1:] != rows[:-1]
        # Rows are padded with zeros, so a match may run past the end of the shorter, earlier key.
        shared += np.minimum(differs.argmax(axis=1), lengths[:-1]).tolist()
        for at in np.flatnonzero(~differs.any(axis=1)):
            shared[start + at + 1] = len(os.path.commonprefix(batch[at : at + 2]))  # noqa: RUF071
    return shared


def _between(last: bytes, following: bytes, shared: int) -> bytes:
    if shared < len(last) and last[shared] + 1 < following[shared]:
        return last[:shared] + bytes([last[shared] + 1])
    return last


def _after(last: bytes) -> bytes:
    at = len(last) - len(last.lstrip(b"\xff"))
    return last if at == len(last) else last[:at] + bytes([last[at] + 1])
