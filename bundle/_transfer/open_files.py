"""The data files of an open checkpoint, all of one version, within a small number of descriptors."""

import os
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from bundle._core.errors import OverwrittenError
from bundle._core.parallel import run_all
from bundle._storage import Location, ReadFile

_FEW_READERS = 4
_local: "weakref.WeakSet[OpenFiles]" = weakref.WeakSet()


class OpenFiles:
    """A commit never touches a data file that the live index names. So a file that is opened while
    our index is still the live one belongs to it, and stays so for as long as it is held open.
    """

    def __init__(self, index: Location, index_file: ReadFile, locate: Callable[[Any], Location]) -> None:
        self._index, self._index_file, self.locate = index, index_file, locate
        self._open: dict[Any, ReadFile] = {}
        if not index.storage.is_store:
            _local.add(self)
            if self._room < index.storage.max_open:
                for other in list(_local):
                    other._trim()

    @property
    def _room(self) -> int:
        """Readers share half of the process's descriptors, and each keeps one for its index."""
        storage = self._index.storage
        if storage.is_store or len(_local) < _FEW_READERS or not hasattr(os, "sysconf"):
            return storage.max_open
        return max(1, min(storage.max_open, os.sysconf("SC_OPEN_MAX") // 2 // len(_local) - 1))

    def pin(self, ids: Iterable[Any]) -> None:
        """Open the first few now, so that an overwrite goes unnoticed where the storage allows that."""
        if self._index.storage.keeps_open_files:
            self.prepare(ids)

    def prepare(self, ids: Iterable[Any]) -> None:
        """Open as many of these as may stay open, side by side, with one look at the index for all."""
        storage = self._index.storage
        absent = [file_id for file_id in islice(ids, self._room) if file_id not in self._open]
        if not absent:
            return
        files = run_all([partial(self._try, file_id) for file_id in absent], storage.min_threads)
        self.confirm()
        for file_id, file in zip(absent, files, strict=True):
            if file:
                self.hold(file_id, file)

    def _try(self, file_id: Any) -> ReadFile | None:
        with suppress(OSError):  # Reported by the read that needs the file.
            return self.locate(file_id).open()
        return None

    def confirm(self) -> None:
        if self._index.version() != self._index_file.version:
            raise OverwrittenError.at(self._index)

    def __getitem__(self, file_id: Any) -> ReadFile:
        file = self._open.get(file_id)
        if file is None:
            try:
                file = self.locate(file_id).open()
            finally:
                self.confirm()
            self.hold(file_id, file)
        return file

    def hold(self, file_id: Any, file: ReadFile) -> None:
        """Takes no lock, which a fork could inherit held. A file closes once no thread is reading it."""
        self._open[file_id] = file
        self._trim()

    def _trim(self) -> None:
        if len(self._open) > 1:
            for oldest in list(self._open)[: -self._room]:
                self._open.pop(oldest, None)
