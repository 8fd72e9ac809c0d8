"""The data files of an open checkpoint, all of one version, within a small number of descriptors."""

import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from bundle._core.errors import OverwrittenError
from bundle._storage import Location, ReadFile

MAX_OPEN = 8


class OpenFiles:
    """A commit never touches a data file that the live index names. So a file that is opened while
    our index is still the live one belongs to it, and stays so for as long as it is held open.
    """

    def __init__(self, index: Location, index_file: ReadFile, locate: Callable[[Any], Location]) -> None:
        self._index, self._index_file, self.locate = index, index_file, locate
        self._open: dict[Any, ReadFile] = {}
        self._opening = threading.Lock()

    def pin(self, ids: Iterable[Any]) -> None:
        """Open the first few now, so that an overwrite goes unnoticed. On a store that would not help."""
        if not self._index.storage.is_store:
            for _, file_id in zip(range(MAX_OPEN), ids, strict=False):
                with suppress(OSError):  # Reported by the read that needs the file.
                    self[file_id]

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
        with self._opening:
            self._open[file_id] = file
            if len(self._open) > MAX_OPEN:  # It closes once no thread is reading it.
                del self._open[next(iter(self._open))]
