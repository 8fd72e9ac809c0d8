"""Writes a file front to back, with large tensors spread over threads."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

from bundle._core import region
from bundle._core.checksum import Crc
from bundle._core.dtypes import Array, as_bytes, is_little_endian, stored_form
from bundle._core.parallel import run_all, stop_if_cancelled
from bundle._core.reporting import advance
from bundle._core.source import Source
from bundle._storage import WriteFile

_SMALL = 256 << 10  # Anything up to this size is copied into a batch.
_BATCH_SIZE = 1 << 20
_CHUNK_SIZE = 512 << 10  # Written while its checksum has left it in the processor's cache.
_JOB_SIZE = 2 << 20
_MAX_HELD = 128 << 20  # Bounds the host copies of an accelerator's tensors that are alive at once.

_Job = Callable[[], tuple[int, int]]  # Gives the CRC and the size of what it wrote.


class _Deferred(NamedTuple):
    jobs: list[_Job]
    done: Callable[[int], bytes | None]
    end: int


class Appender:
    def __init__(self, file: WriteFile, crc: Crc | None, threads: int) -> None:
        self._file, self._crc = file, crc
        self._threads = threads if file.positional else 1
        self._batch: list[bytes] = []
        self._batch_start = 0
        self._deferred: list[_Deferred] = []
        self._held = 0
        self.offset = 0

    def write(self, data: bytes) -> None:
        self._batch.append(data)
        self.offset += len(data)
        if self.offset - self._batch_start >= _BATCH_SIZE:
            self._write_batch()

    def write_array(self, array: Array) -> int:
        """Return the CRC. The array is no longer needed afterwards."""
        if array.nbytes <= _SMALL:
            data = (array if is_little_endian(array.dtype) else stored_form(array)).tobytes()
            self.write(data)
            return self._crc.update(data, 0) if self._crc else 0
        jobs = self._array_jobs(self._reserve(array.nbytes), array)
        return self._joined(run_all(jobs, self._threads))

    def write_stream(self, size: int, chunks: Iterable[Array]) -> int:
        """Write `size` bytes as they are produced, and return their CRC."""
        return self._write_chunks(self._reserve(size), chunks)[0]

    def write_tensor(
        self,
        source: Source,
        key: str,
        array: Array | None,
        done: Callable[[int], bytes | None],
        trailer: int = 0,
    ) -> None:
        """Write what `in_batches` gave, by the end of the next `flush`, so that threads span tensors.

        `done` gets the CRC, and returns the `trailer` bytes that follow the tensor.
        """
        size = source.info(key).nbytes if array is None else array.nbytes
        if array is not None and size <= _SMALL:
            self.write(done(self.write_array(array)) or b"")
            return
        offset = self._reserve(size + trailer)
        if array is not None:
            jobs = self._array_jobs(offset, array)
            self._held += size
        else:
            jobs = [lambda: self._write_chunks(offset, source._chunks(key, source._chunk_count(key)))]
        self._deferred.append(_Deferred(jobs, done, offset + size))
        if self._threads == 1 or self._held > _MAX_HELD:
            self.flush()

    def flush(self) -> None:
        self._write_batch()
        deferred, self._deferred, self._held = self._deferred, [], 0
        runs = iter(run_all([job for tensor in deferred for job in tensor.jobs], self._threads))
        for jobs, done, end in deferred:
            if trailer := done(self._joined(list(islice(runs, len(jobs))))):
                self._file.write_at(end, memoryview(trailer))

    def _array_jobs(self, offset: int, array: Array) -> list[_Job]:
        jobs: list[_Job] = []
        if array.flags.c_contiguous:
            array = array.reshape(-1)
        for block in region.blocks(region.whole(array.shape), _JOB_SIZE // array.itemsize):
            part = array[region.index(block)]
            jobs.append(partial(self._write_chunks, offset, [part]))
            offset += part.nbytes
        return jobs

    def _joined(self, runs: list[tuple[int, int]]) -> int:
        return self._crc.join(runs) if self._crc else 0

    def _reserve(self, size: int) -> int:
        self._write_batch()
        start = self.offset
        self._file.reserve(start, size)
        self.offset = self._batch_start = start + size
        return start

    def _write_batch(self) -> None:
        data, self._batch = b"".join(self._batch), []
        if data:
            self._file.write_at(self._batch_start, memoryview(data))
        self._batch_start = self.offset
        advance(len(data))

    def _write_chunks(self, offset: int, chunks: Iterable[Array]) -> tuple[int, int]:
        crc = size = 0
        for chunk in chunks:
            stop_if_cancelled()
            data = as_bytes(stored_form(chunk))
            for start in range(0, len(data), _CHUNK_SIZE):
                part = data[start : start + _CHUNK_SIZE]
                if self._crc:
                    crc = self._crc.update(part, crc)
                self._file.write_at(offset + size + start, part)
            size += len(data)
            advance(len(data))
        return crc, size


def in_batches(source: Source, keys: Sequence[str]) -> Iterator[tuple[str, Array | None]]:
    """Each key, with its array; or with None if it is large, and so should be streamed from storage."""
    if not source._has_location:  # Tensors leave an accelerator on the caller's thread, and so on its stream.
        yield from ((key, source[key]) for key in keys)
        return
    batch, size = [], 0
    for key in keys:
        info = source.info(key)
        streamed = info.nbytes > _SMALL and info.dtype_name not in ("string", "variant")
        if not streamed:
            batch.append(key)
            size += info.nbytes + 100  # Empty tensors take memory too.
        if streamed or size >= source._chunk_bytes:
            yield from source._read_all(batch).items()
            batch, size = [], 0
        if streamed:
            yield key, None
    yield from source._read_all(batch).items()


class ElementStream:
    """Hands out a tensor's elements in runs of any length, reading the tensor once."""

    def __init__(self, source: Source, key: str) -> None:
        self._chunks = source._chunks(key, source._chunk_count(key))
        self._rest: Array | None = None

    def take(self, count: int) -> Iterator[Array]:
        while count:
            flat = next(self._chunks).reshape(-1) if self._rest is None else self._rest
            self._rest = flat[count:] if len(flat) > count else None
            yield flat[:count]
            count -= min(count, len(flat))
