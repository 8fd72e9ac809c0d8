"""Builds a table with TensorFlow's parameters, which makes it the same byte for byte."""

import os
from collections.abc import Mapping

import numpy as np

from bundle._core.checksum import crc32c, mask
from bundle._core.dtypes import Array
from bundle._core.ragged import MAX_WIDTH, Ragged
from bundle._formats.bundle.table import block, footer
from bundle._formats.bundle.table.block import RESTART_INTERVAL
from bundle._formats.bundle.table.footer import Handle
from bundle._formats.bundle.table.records import Records

_BLOCK_SIZE = 262144


def build_table(records: Records | Mapping[bytes, bytes], block_size: int = _BLOCK_SIZE) -> bytes:
    """`Records` must be sorted."""
    records = records if isinstance(records, Records) else Records.of(records).sorted()
    keys, shared = records.keys, _shared_prefixes(records.keys)
    edges, table, top = _block_edges(records, shared, block_size), bytearray(), {}
    for data, stop in zip(block.encode_all(records, shared, edges), edges[1:], strict=True):
        last = keys.item(stop - 1)
        separator = _between(last, keys.item(stop), int(shared[stop])) if stop < len(keys) else _after(last)
        top[separator] = _append(table, data).encode()
    metaindex = _append(table, block.encode_unshared({}))
    table += footer.encode(metaindex, _append(table, block.encode_unshared(top)))
    return bytes(table)


def _append(table: bytearray, data: bytes) -> Handle:
    handle = Handle(len(table), len(data))
    table += data
    table += b"\0" + mask(crc32c(b"\0", crc32c(data))).to_bytes(4, "little")
    return handle


def _block_edges(records: Records, shared: Array, limit: int) -> list[int]:
    """A block closes with the record that brings it to the limit, its restarts and their count included."""
    keys, values = records.keys.lengths, records.values.lengths
    if keys.sum() + values.sum() + block.MAX_OVERHEAD * len(keys) + 4 < limit:
        return [0, len(keys)] if len(keys) else [0]
    usual = block.record_sizes(shared, keys - shared, values)
    as_restart = block.record_sizes(np.zeros_like(shared), keys, values) + 4
    ends, edges = usual.cumsum(), [0]
    while (start := edges[-1]) < len(keys):
        most = int(ends.searchsorted(ends[start] + limit)) + 1
        sizes = usual[start:most].copy()
        sizes[::RESTART_INTERVAL] = as_restart[start:most:RESTART_INTERVAL]
        edges.append(min(start + int(sizes.cumsum().searchsorted(limit - 4)) + 1, len(keys)))
    return edges


def _shared_prefixes(keys: Ragged) -> Array:
    """For each key, how many leading bytes it shares with the one before."""
    rows = keys.padded(min(int(keys.lengths.max(initial=0)) // 8 * 8 + 8, MAX_WIDTH)).view(np.uint8)
    differs = rows[1:] != rows[:-1]
    firsts, shared = differs.argmax(axis=1), np.zeros(len(keys), np.int64)
    # Rows are padded with zeros, so a match may run past the end of the shorter, earlier key.
    shared[1:] = np.minimum(firsts, keys.lengths[:-1])
    for at in np.flatnonzero((firsts == 0) & ~differs[:, 0]).tolist():
        shared[at + 1] = len(os.path.commonprefix([keys.item(at), keys.item(at + 1)]))  # noqa: RUF071
    return shared


def _between(last: bytes, following: bytes, shared: int) -> bytes:
    if shared < len(last) and last[shared] + 1 < following[shared]:
        return last[:shared] + bytes([last[shared] + 1])
    return last


def _after(last: bytes) -> bytes:
    at = len(last) - len(last.lstrip(b"\xff"))
    return last if at == len(last) else last[:at] + bytes([last[at] + 1])
