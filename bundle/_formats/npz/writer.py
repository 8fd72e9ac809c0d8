"""Writes a source as an uncompressed .npz file."""

import io

from numpy.lib import format as npy

from bundle._core import dtypes
from bundle._core.tensors import TensorInfo, Tensors
from bundle._formats.base import SaveOptions, SavePlan, Writer
from bundle._formats.npz import MEMBER_SUFFIX
from bundle._formats.zip_writer import ZipWriter
from bundle._storage import Location
from bundle._storage.commit import replacing


def _header(info: TensorInfo) -> bytes:
    header, code = io.BytesIO(), info.dtype.newbyteorder("<").str
    npy.write_array_header_1_0(header, {"descr": code, "fortran_order": False, "shape": info.shape})
    return header.getvalue()


def _plan(tensors: Tensors, target: Location, options: SaveOptions) -> SavePlan:
    if options.max_shard_size:
        raise ValueError(f"{target} is a single file, so it cannot take a shard size")
    keys = tensors.keys()
    for key in keys:
        if "\0" in key or key.encode(errors="replace").decode() != key or len(key.encode()) > 65_000:
            raise ValueError(f"an .npz file cannot hold the key {key[:200]!r}; rename it")

    def write(location: Location) -> None:
        with replacing(location, options.durable) as file:
            archive = ZipWriter(file)
            archive.add_tensors(
                tensors, keys, (key + MEMBER_SUFFIX for key in keys), map(_header, tensors.infos(keys))
            )
            archive.finish()

    return SavePlan(tensors, 1, write)


WRITER = Writer(
    {"void8", "void16", *(dtype.name for dtype in dtypes.BUILT_IN.values())},
    _plan,
    lambda value: f"a value of type {type(value).__name__}",
)
