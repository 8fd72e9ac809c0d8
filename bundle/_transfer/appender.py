"""Writes a file front to back, with large tensors spread over threads."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import repeat
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from bundle._core import region
from bundle._core.batching import HOST_COPIES, SMALL, batches, is_streamed
from bundle._core.checksum import Crc
from bundle._core.dtypes import BY_NAME, Array, as_bytes, is_little_endian, stored_form
from bundle._core.parallel import run_all, stop_if_cancelled
from bundle._core.reporting import advance
from bundle._core.tensors import TensorInfo, Tensors
from bundle._storage import WriteFile
from bundle._transfer.pieces import block_size_for

_BATCH_SIZE = 1 << 20
_CHUNK_SIZE = 512 << 10  # Written while its checksum has left it in the processor's cache.
_JOB_SIZE = 2 << 20

_Runs = list[tuple[int, int]]  # The CRC and the size of each run of bytes, in order.
Values = Array | Iterator[Array]  # A tensor whole, or in row-major chunks.
# Takes a tensor's CRC and its blocks' CRCs, and returns any bytes that follow the tensor.
Done = Callable[[int, Sequence[int]], bytes | None]


class _Deferred(NamedTuple):
    jobs: list[Callable[[], _Runs]]
    done: Done
    size: int
    end: int


class Appender:
    def __init__(self, file: WriteFile, crc: Crc | None, threads: int, in_blocks: bool = False) -> None:
        self._file, self._crc, self._in_blocks = file, crc, in_blocks
        self._threads = threads if file.positional else 1
        self._batch: list[bytes | memoryview] = []
        self._batch_start = 0
        self._deferred: list[_Deferred] = []
        self._held = 0
        self.offset = 0

    def write(self, data: bytes | memoryview) -> None:
        self._batch.append(data)
        self.offset += len(data)
        if self.offset - self._batch_start >= _BATCH_SIZE:
            self._write_batch()

    def write_tensor(self, size: int, values: Values, done: Done, trailer: int = 0, held: int = 0) -> None:
        """Write by the end of the next `flush`, so that threads span tensors.

        `done` returns `trailer` bytes. `held` is the memory that a stream takes until then.
        """
        if not isinstance(values, Iterator) and size <= SMALL:
            data = small_bytes(values)
            self.write(data)
            self.write(done(self._crc.update(data, 0) if self._crc else 0, ()) or b"")
            return
        offset = self._reserve(size + trailer)
        write = partial(self._write_chunks, offset, size)
        if isinstance(values, Iterator):
            jobs: list[Callable[[], _Runs]] = [partial(write, 0, values, size)]
        else:
            jobs, held = [partial(write, at, [run], run.nbytes) for at, run in _runs_of(values)], size
        self._deferred.append(_Deferred(jobs, done, size, offset + size))
        self._held += held
        if self._threads == 1 or self._held > HOST_COPIES:
            self.settle()

    def settle(self) -> None:
        """Write the deferred tensors, after which their arrays are no longer needed."""
        if not self._deferred:
            return
        deferred, self._deferred, self._held = self._deferred, [], 0
        # A stream is one job, so the longest goes first, or the other threads would end up waiting for it.
        longest = sorted(deferred, key=lambda tensor: -tensor.size if len(tensor.jobs) == 1 else 0)
        ordered = [job for tensor in longest for job in tensor.jobs]
        results = dict(zip(ordered, run_all(ordered, self._threads), strict=True))
        for jobs, done, size, end in deferred:
            runs = [run for job in jobs for run in results[job]]
            if self._in_blocks:
                runs = self._as_blocks(runs, block_size_for(size))
            blocks = [crc for crc, _ in runs] if self._in_blocks and size > SMALL else ()
            if trailer := done(self._crc.join(runs) if self._crc else 0, blocks):
                self._file.write_at(end, memoryview(trailer))

    def flush(self) -> None:
        self._write_batch()
        self.settle()

    def _as_blocks(self, runs: _Runs, step: int) -> _Runs:
        """No run crosses a block's edge, but a block may take several."""
        assert self._crc is not None
        blocks = runs[:1]
        for run in runs[1:]:
            if blocks[-1][1] < step:
                blocks[-1] = self._crc.join((blocks[-1], run)), blocks[-1][1] + run[1]
            else:
                blocks.append(run)
        return blocks

    def _reserve(self, size: int) -> int:
        self._write_batch()
        start = self.offset
        self._file.reserve(start, size)
        self.offset = self._batch_start = start + size
        return start

    def _write_batch(self) -> None:
        data, self._batch = self._batch[0] if len(self._batch) == 1 else b"".join(self._batch), []
        if data:
            self._file.write_at(self._batch_start, memoryview(data))
        self._batch_start = self.offset
        advance(len(data))

    def _write_chunks(self, origin: int, size: int, start: int, chunks: Iterable[Array], count: int) -> _Runs:
        """Write `count` bytes, from `start` on, of the tensor of `size` bytes that lies at `origin`."""
        step = block_size_for(size) if self._in_blocks else size
        runs: _Runs = []
        crc, position, run_start, stop = 0, start, start, start + count
        for chunk in chunks:
            stop_if_cancelled()
            data = as_bytes(stored_form(chunk))
            for at in range(0, len(data), _CHUNK_SIZE):
                rest = part = data[at : at + _CHUNK_SIZE]
                offset = origin + position
                while rest:
                    run, rest = rest[: step - position % step], rest[step - position % step :]
                    crc, position = self._crc.update(run, crc) if self._crc else 0, position + len(run)
                    if position == stop or not position % step:
                        runs.append((crc, position - run_start))
                        crc, run_start = 0, position
                self._file.write_at(offset, part)
            advance(len(data))
        if position != stop:
            raise ValueError(f"a tensor that was to have {count} bytes had {position - start}")
        return runs


def small_bytes(array: Array) -> bytes:
    return (array if is_little_endian(array.dtype) else stored_form(array)).tobytes()


def _runs_of(array: Array) -> Iterator[tuple[int, Array]]:
    if array.flags.c_contiguous:
        array = array.reshape(-1)
    start = 0
    for box in region.chunks(region.whole(array.shape), _JOB_SIZE // array.itemsize):
        run = array[region.index(box)]
        yield start, run
        start += run.nbytes


class Batch(NamedTuple):
    """Small tensors, or one large one. They are read when they are asked for."""

    tensors: Tensors
    keys: Sequence[str]
    infos: Sequence[TensorInfo]
    stream: Iterator[Array] | None = None
    held: int = 0

    def values(self) -> Sequence[Values]:
        return [self.stream] if self.stream else self.tensors.read_whole(self.keys)

    @property
    def is_packable(self) -> bool:
        """Whether `packed` gives their bytes as every format stores them."""
        names = set(map(attrgetter("dtype_name"), self.infos))
        return len(self.keys) > 1 and np.little_endian and all(BY_NAME[name].itemsize for name in names)

    def packed(self) -> Array:
        return self.tensors.packed(self.keys)


def in_batches(tensors: Tensors, keys: Sequence[str]) -> Iterator[Batch]:
    """What a writer takes from a source. Copies from an accelerator start here, on the caller's stream."""
    infos, traits = tensors.infos(keys), tensors.traits
    for run in batches(infos, traits):
        key, info = keys[run.start], infos[run.start]
        if is_streamed(info) and (traits.device_stream_bytes or not traits.is_resident):
            chunks = tensors.stream(key, tensors.chunk_count(info))
            held = 0 if traits.is_portable else min(info.nbytes, traits.device_stream_bytes or info.nbytes)
            yield Batch(tensors, [key], [info], chunks, held)
        else:
            yield Batch(tensors, keys[run], infos[run])


def one_by_one(tensors: Tensors, keys: Sequence[str]) -> Iterator[tuple[TensorInfo, Values, int]]:
    for batch in in_batches(tensors, keys):
        yield from zip(batch.infos, batch.values(), repeat(batch.held))
