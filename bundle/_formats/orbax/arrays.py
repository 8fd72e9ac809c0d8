"""The zarr arrays of one orbax tree, read through tensorstore a stored chunk at a time."""

import math
import os
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import product
from operator import gt
from typing import Any

import numpy as np

from bundle._core import dtypes, region
from bundle._core.batching import ElementStream
from bundle._core.dtypes import Array
from bundle._core.errors import CorruptError, OverwrittenError, UnsupportedError
from bundle._core.parallel import run_all
from bundle._core.region import Box
from bundle._core.tensors import Audit, Context, Request, TensorInfo, Tensors, Traits
from bundle._formats.extras import library
from bundle._formats.orbax import MANIFEST
from bundle._storage import Location

_TRUSTED_SIZE = 64 << 20
_SLAB_SIZE = 4 << 20


class ZarrArrays(Tensors):
    def __init__(self, anchor: Location, names: Sequence[str], has_every_chunk: bool) -> None:
        """The keys are the arrays' `names`. The arrays lie beside `anchor`, and share its version."""
        self._library, folder = library("tensorstore", "orbax", anchor.folder), anchor.folder
        self.name, self._anchor, self._version = str(folder), anchor, anchor.version()
        self.traits = Traits(is_portable=True, versions=frozenset([self._version]), locations=(anchor,))
        self._has_every_chunk, self._threads = has_every_chunk, folder.storage.threads
        for name in names:
            if ".." in re.split(r"[/\\]", name) or name.startswith(("/", "\\")):
                raise CorruptError(f"{folder}: the array {name!r} would lie outside the folder")
        store = _store_of(folder)
        store = {"driver": "ocdbt", "base": store} if (folder / MANIFEST).exists() else store
        with self._reporting("its store"):
            # The cache is for the store's index, and is too small for a large chunk.
            context = self._library.Context({"cache_pool": {"total_bytes_limit": 4 << 20}})
            root = self._library.KvStore.open(store, context=context).result()
            is_new = {name: root.read(f"{name}/zarr.json") for name in names}
            opening = {
                name: self._library.open(
                    {
                        "driver": "zarr3" if found.result().state == "value" else "zarr",
                        "fill_missing_data_reads": not has_every_chunk,
                        "cache_pool": {},
                    },
                    kvstore=root / f"{name}/",
                    read=True,
                    context=context,
                )
                for name, found in is_new.items()
            }
        self._arrays: dict[str, Any] | None = {}
        self._plausible: set[str] = set()
        self._infos: dict[str, TensorInfo] = {}
        for name, future in opening.items():
            with self._reporting(f"tensor {name!r}"):
                array = self._arrays[name] = future.result()
            dtype = dtypes.from_numpy(array.dtype.numpy_dtype)
            self._infos[name] = TensorInfo(dtype.name, tuple(array.shape), array.size * dtype.itemsize)

    @contextmanager
    def _reporting(self, subject: str) -> Iterator[None]:
        """tensorstore raises ValueError for everything, with a status at the start."""
        try:
            yield
        except ValueError as error:
            if self._anchor.version() != self._version:
                raise OverwrittenError.at(self.name) from None
            text = str(error).partition(" [")[0]
            is_ours = text.startswith(("PERMISSION_DENIED", "UNAVAILABLE", "UNAUTHENTICATED", "RESOURCE_EXH"))
            kind = OSError if is_ours else CorruptError
            raise kind(f"{self.name}: {subject} cannot be read: {text}") from None

    def _array(self, key: str) -> Any:
        if self._arrays is None:
            raise ValueError(f"{self.name} is closed")
        if key not in self._plausible:
            self._expect_plausible(key, self._arrays[key])
            self._plausible.add(key)
        return self._arrays[key]

    def _expect_plausible(self, key: str, array: Any) -> None:
        """The shapes have no checksum, and a damaged one must not decide how much is allocated."""
        info, chunk = self._infos[key], array.chunk_layout.read_chunk.shape or ()
        if math.prod(chunk) > _TRUSTED_SIZE and any(map(gt, chunk, info.shape)):
            raise CorruptError(
                f"{self.name}: tensor {key!r} has the shape {info.shape}, but chunks of {chunk}"
            )
        if info.nbytes > _TRUSTED_SIZE and self._has_every_chunk:
            with self._reporting(f"tensor {key!r} of shape {info.shape}"):
                corner = array[tuple(size - 1 for size in info.shape)]
                if not corner.storage_statistics(query_fully_stored=True).result().fully_stored:
                    raise ValueError("its last chunk is missing")

    def _parts(self, key: str, box: Box | None) -> Iterator[Box]:
        """The box, cut along the edges of the stored chunks."""
        box = region.whole(self._infos[key].shape) if box is None else box
        spans = (
            [(max(at, start), min(at + step, stop)) for at in range(start - start % step, stop, step)]
            for (start, stop), step in zip(box, self._chunk_shape(key), strict=True)
        )
        return product(*spans) if region.volume(box) else iter(())

    def _chunk_shape(self, key: str) -> list[int]:
        return [max(size, 1) for size in self._array(key).chunk_layout.read_chunk.shape or ()]

    def _fetch(self, key: str, part: Box, out: Array | None) -> None:
        stored = self._array(key)[region.index(part)]
        with self._reporting(f"tensor {key!r}"):
            if out is None:
                stored.read().result()
            else:
                self._library.array(out, copy=False, write=True).write(stored).result()

    def read(self, requests: Sequence[Request], as_opened: bool = False) -> list[Array]:
        return self._read(requests, 2 * self._threads)  # Some threads wait for the disk while others inflate.

    def _read(self, requests: Sequence[Request], threads: int) -> list[Array]:
        arrays, jobs = [], []
        self.check([key for key, _, _ in requests])
        for key, box, out in requests:
            info = self._infos[key]
            arrays.append(
                np.empty(info.shape if box is None else region.shape_of(box), info.dtype)
                if out is None
                else out
            )
            jobs += [
                partial(self._fetch, key, part, arrays[-1][region.index(part, box)])
                for part in self._parts(key, box)
            ]
        run_all(jobs, threads)
        if self._anchor.version() != self._version:
            raise OverwrittenError.at(self.name)
        return arrays

    def stream(self, key: str, count: int) -> Iterator[Array]:
        """In slabs as large as whole chunks, so that chunks of whole rows are inflated only once."""
        info, chunk = self._infos[key], math.prod(self._chunk_shape(key))
        size = chunk * max(1, _SLAB_SIZE // (chunk * info.dtype.itemsize))
        whole = region.whole(info.shape)
        slabs = (self._read([(key, box, None)], 1)[0] for box in region.chunks(whole, size))
        return map(ElementStream(slabs).shaped, region.chunks(whole, count)) if info.nbytes else slabs

    def verify(self, requests: Sequence[Request]) -> None:
        jobs = [
            partial(self._fetch, key, part, None)
            for key, box, _ in requests
            for part in self._parts(key, box)
        ]
        run_all(jobs, self._threads)

    def audit(self) -> Audit:
        caveats = ["orbax has no checksums for large chunks: each was found and inflated, but may be damaged"]
        if not self._has_every_chunk:
            caveats.append("this version of orbax leaves out chunks of zeros, so a lost chunk reads as zeros")
        return Audit(self.keys(), (), caveats)

    @property
    def context(self) -> Context:
        return Context()

    @property
    def omitted(self) -> Mapping[str, str]:
        return {}

    def keys(self) -> list[str]:
        return list(self._infos)

    def find(self, keys: Sequence[str]) -> list[TensorInfo | None]:
        return list(map(self._infos.get, keys))

    def check(self, keys: Sequence[str]) -> None:
        for key in keys:
            self._array(key)

    def identities(self, keys: Sequence[str]) -> list[Hashable]:
        return [None] * len(keys)

    def close(self) -> None:
        self._arrays = None


def _store_of(folder: Location) -> Any:
    """tensorstore reaches a store by its own drivers, which find their own credentials."""
    if not folder.storage.is_store:
        return {"driver": "file", "path": f"{os.path.realpath(folder.path)}/"}
    scheme, _, path = str(folder).partition("://")
    bucket, _, path = path.partition("/")
    options = dict(getattr(getattr(folder.storage, "filesystem", None), "storage_options", {}))
    options = (options.get("client_kwargs") or {}) | options
    endpoint = (
        {"endpoint": options.pop("endpoint_url")} if scheme == "s3" and "endpoint_url" in options else {}
    )
    if (
        scheme not in ("s3", "gs", "gcs")
        or {"key", "secret", "token", "profile", "endpoint_url", "aws_access_key_id"} & options.keys()
    ):
        raise UnsupportedError(
            f"{folder} is an orbax folder, which is read from a disk, or from S3 or GCS with the "
            "environment's credentials; copy it to a disk"
        )
    return {"driver": "s3" if scheme == "s3" else "gcs", "bucket": bucket, "path": f"{path}/", **endpoint}
