"""The records of an archive, as PyTorch's class of the same name gives them."""

import os
from collections.abc import Callable
from typing import IO, Any, Self, overload

import numpy as np

from bundle._core.dtypes import as_bytes
from bundle._core.errors import TensorNotFoundError
from bundle._formats.records import DATA_ALLOWANCE, ArchiveRecord, Cursor
from bundle._formats.torch.zip_reader import Archive
from bundle._storage import Options, ReadFile, resolve
from bundle._storage.stream import StreamReadFile

PathOrFile = str | os.PathLike[str] | IO[bytes]


def open_file(source: PathOrFile, storage_options: Options) -> ReadFile:
    if isinstance(source, str | os.PathLike):
        return resolve(source, storage_options).open()
    return StreamReadFile(source)


class PyTorchStreamReader:
    """Reads a PyTorch zip archive from a path or a seekable binary file, checking each record's CRC."""

    def __init__(self, source: PathOrFile, *, storage_options: Options = None) -> None:
        self._opened: Archive | None = Archive(open_file(source, storage_options))
        self._shows_debug_records = True

    @property
    def _archive(self) -> Archive:
        if self._opened is None:
            raise ValueError("the reader is closed")
        return self._opened

    def _hides(self, name: str) -> bool:
        return not self._shows_debug_records and name.lower().endswith(".debug_pkl")

    def _record(self, name: str) -> ArchiveRecord:
        record = self._archive.find(name)
        if record is None:
            raise TensorNotFoundError(f"{self._archive.file.name} has no record {name!r}")
        return record._replace(size=0, crc=None) if self._hides(name) else record

    def get_all_records(self) -> list[str]:
        """The records' names, without the top folder."""
        return [record.name for record in self._archive.records.values() if not self._hides(record.name)]

    def has_record(self, name: str) -> bool:
        return self._archive.find(name) is not None and not self._hides(name)

    @overload
    def get_record(self, name: str) -> bytes: ...
    @overload
    def get_record(self, name: str, out: Any) -> int: ...
    @overload
    def get_record(self, name: str, *, callback: Callable[[bytes], object], chunk_size: int = ...) -> int: ...

    def get_record(
        self,
        name: str,
        out: Any = None,
        *,
        callback: Callable[[bytes], object] | None = None,
        chunk_size: int = 1 << 20,
    ) -> bytes | int:
        """The record's bytes; or its size, once they are in `out` or have gone to `callback`.

        Damage raises before the callback gets the last chunk.
        """
        record = self._record(name)
        if out is None and callback is None:
            return bytes(self._archive.read(record, DATA_ALLOWANCE))
        cursor = Cursor(self._archive, record)
        if callback is None:
            cursor.read_into(_writable(out, record))
            return record.size
        if out is not None or chunk_size < 1:
            raise ValueError("a callback needs a positive chunk_size, and no `out`")
        buffer = memoryview(bytearray(min(chunk_size, record.size, DATA_ALLOWANCE)))
        while chunk := buffer[: cursor.left]:
            cursor.read_into(chunk)
            callback(bytes(chunk))
        return record.size

    def get_record_size(self, name: str) -> int:
        return self._record(name).size

    def get_record_offset(self, name: str) -> int:
        """Where the record's bytes start in the file."""
        return self._archive.offset(self._record(name))

    def version(self) -> int:
        return self._archive.version

    def serialization_id(self) -> str:
        """The archive's id, or an empty string if it has none."""
        record = self._archive.find(".data/serialization_id")
        return self._archive.read(record).decode(errors="replace") if record else ""

    def set_should_load_debug_symbol(self, should_load: bool) -> None:
        """If false, `*.debug_pkl` records are not listed, and read as empty."""
        self._shows_debug_records = should_load

    def close(self) -> None:
        """A file object that the caller gave stays open."""
        self._opened = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _writable(out: Any, record: ArchiveRecord) -> memoryview:
    view = as_bytes(out) if isinstance(out, np.ndarray) and out.flags.c_contiguous else memoryview(out)
    if view.nbytes != record.size or view.readonly or not view.c_contiguous:
        raise ValueError(
            f"the record {record.name!r} needs a writable, contiguous buffer of {record.size} bytes"
        )
    return view.cast("B") if record.size else memoryview(bytearray())
