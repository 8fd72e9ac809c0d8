"""Bundles that no writer here would make: other byte orders, snappy blocks, and lies."""

from pathlib import Path

import cramjam

from bundle._core.checksum import crc32c, mask
from bundle._formats.bundle import entries
from bundle._formats.bundle.table import Table, block, build_table, footer
from bundle._protos import bundle_pb as pb
from bundle._storage import resolve


def records(prefix):
    return Table(resolve(f"{prefix}.index").open()).records()


def write_index(prefix, table, **options):
    Path(f"{prefix}.index").write_bytes(build_table(table, **options))


def entry(dtype, shape, **fields):
    return pb.Entry(
        dtype=entries.CODES[dtype], shape=entries.encode_shape(shape), **fields
    ).SerializeToString()


def edit_entry(prefix, key, **fields):
    table = records(prefix)
    message = (pb.Entry if key else pb.Header).FromString(table[key])
    for name, value in fields.items():
        message.ClearField(name)
        message.MergeFrom(type(message)(**{name: value}))
    write_index(prefix, table | {key: message.SerializeToString()})


def snappy_table(table, compress=lambda data: bytes(cramjam.snappy.compress_raw(data))):
    output = bytearray()

    def append(keys, values):
        data = compress(block.encode_unshared(dict(zip(keys, values, strict=True)))) + b"\1"
        handle = footer.Handle(len(output), len(data) - 1)
        output.extend(data + mask(crc32c(data)).to_bytes(4, "little"))
        return handle

    keys = sorted(table)
    data = append(keys, [table[key] for key in keys])
    ending = footer.encode(append([], []), append(keys[-1:], [data.encode()]))
    return bytes(output) + ending
