"""Compresses tensors into a data file. Threads code one batch of chunks while the last one is written."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from bundle._core import region
from bundle._core.batching import keep_freed_memory
from bundle._core.checksum import CRC32C, crc32c, mask
from bundle._core.dtypes import Array, DType, stored_form
from bundle._core.parallel import run_all
from bundle._core.reporting import advance
from bundle._formats.bundle.compression import Reference, chunks
from bundle._formats.bundle.compression.chunks import Mode, Word
from bundle._protos import bundle_pb as pb
from bundle._transfer.appender import Appender, Values

CHUNK_BITS = 19
CHUNK_SIZE = 1 << CHUNK_BITS
_BATCH_PER_THREAD = 16 * CHUNK_SIZE
_MAX_BATCH = 32 << 20
_WORTH_A_THREAD = 64 << 10


@dataclass
class _Tensor:
    word: Word
    size: int
    reference: Reference | None
    done: Callable[[pb.Entry], None]
    entry: pb.Entry = field(default_factory=pb.Entry)
    coding: pb.Coding = field(default_factory=lambda: pb.Coding(chunk_bits=CHUNK_BITS))
    runs: list[tuple[int, int]] = field(default_factory=list)


class _Coded(NamedTuple):
    tensor: _Tensor
    start: int
    size: int
    crc: int
    stored: bytes
    stored_crc: int


class Coder:
    def __init__(self, appender: Appender, threads: int) -> None:
        keep_freed_memory()
        self._appender, self._threads = appender, threads
        self._jobs: list[Callable[[], _Coded]] = []
        self._unwritten: list[_Coded] = []
        self._held = 0
        self._is_inside_tensor = False  # Whether the file ends with only a part of one.

    def add(
        self,
        dtype: DType,
        size: int,
        values: Values,
        reference: Reference | None,
        done: Callable[[pb.Entry], None],
    ) -> None:
        """An array is in use until `drain`, but a stream is used up at once. `done` gets the entry."""
        tensor, start = _Tensor(Word.of(dtype), size, reference, done), 0
        if not size:
            tensor.entry.coding, tensor.entry.crc32c = tensor.coding.SerializeToString(), mask(0)
            done(tensor.entry)
        for chunk in chunks_of(values):
            self._jobs.append(partial(_code, tensor, start, chunk))
            start, self._held = start + len(chunk), self._held + len(chunk)
            if self._held >= min(_BATCH_PER_THREAD * self._threads, _MAX_BATCH):
                self._run()
        if start != size:
            raise ValueError(f"a tensor that was to have {size} bytes had {start}")

    def pause(self) -> None:
        """Lets the caller write to the file."""
        if self._is_inside_tensor:
            self.drain()

    def drain(self) -> None:
        while self._jobs or self._unwritten:
            self._run()

    def _run(self) -> None:
        # Small chunks cost interpreter time, for which threads would only compete.
        threads = self._threads if self._held >= _WORTH_A_THREAD * len(self._jobs) else 1
        jobs, self._jobs, self._held = self._jobs, [], 0
        write: Callable[[], Any] = partial(self._write, self._unwritten)
        self._unwritten = run_all([write, *jobs], threads)[1:]

    def _write(self, batch: list[_Coded]) -> None:
        for tensor, start, size, crc, stored, stored_crc in batch:
            entry, coding = tensor.entry, tensor.coding
            if not start:
                entry.offset = self._appender.offset
            self._appender.write(stored)
            advance(size - len(stored))
            tensor.runs.append((crc, size))
            coding.sizes.append(len(stored))
            coding.stored_crcs.append(stored_crc)
            coding.crcs.append(crc)
            if tensor.reference and stored[0] != Mode.ALONE:
                coding.base_key = tensor.reference.key
            self._is_inside_tensor = start + size < tensor.size
            if not self._is_inside_tensor:
                entry.size, entry.crc32c = (
                    self._appender.offset - entry.offset,
                    mask(CRC32C.join(tensor.runs)),
                )
                entry.coding = coding.SerializeToString()
                tensor.done(entry)


def _code(tensor: _Tensor, start: int, chunk: Array) -> _Coded:
    base = None
    if reference := tensor.reference:
        try:
            reference.read(start, (base := np.empty_like(chunk)).data)
        except Exception as error:
            if not reference.on_failure:
                raise
            reference.on_failure(error)
            base = None
    stored = chunks.encode(chunk, tensor.word, base)
    return _Coded(tensor, start, len(chunk), crc32c(chunk.data), stored, crc32c(stored))


def chunks_of(values: Values) -> Iterator[Array]:
    """The stored bytes. Those of a stream are copied, since it may use its arrays again."""
    if not isinstance(values, Iterator) and values.flags.c_contiguous:
        data = _bytes_of(values)
        return (data[start : start + CHUNK_SIZE] for start in range(0, len(data), CHUNK_SIZE))
    if not isinstance(values, Iterator):
        boxes = region.chunks(region.whole(values.shape), CHUNK_SIZE // values.itemsize)
        return _recut(values[region.index(box)] for box in boxes)
    return _recut(values)


def _bytes_of(array: Array) -> Array:
    return stored_form(array).reshape(-1).view(np.uint8)


def _recut(arrays: Iterable[Array]) -> Iterator[Array]:
    chunk, filled = np.empty(CHUNK_SIZE, np.uint8), 0
    for data in map(_bytes_of, arrays):
        while len(data):
            count = min(len(data), CHUNK_SIZE - filled)
            chunk[filled : filled + count], data, filled = data[:count], data[count:], filled + count
            if filled == CHUNK_SIZE:
                yield chunk
                chunk, filled = np.empty(CHUNK_SIZE, np.uint8), 0
    if filled:
        yield chunk[:filled].copy()
