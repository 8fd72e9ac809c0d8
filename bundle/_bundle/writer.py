"""Writes a bundle of one shard."""

import operator
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, Self

from bundle._bundle.index import BundleFiles, stage
from bundle._bundle.part import Part
from bundle._core.errors import BundleError
from bundle._core.parallel import thread_count
from bundle._core.region import Region
from bundle._storage import Options, PathLike, resolve
from bundle._storage.commit import Data, commit
from bundle._storage.staging import fresh_name, locked


class BundleWriter:
    """Streams tensors into a new bundle, which replaces any old one only at `finish`.

    As a context manager it finishes on success and aborts on an exception. One thread at a time.
    """

    def __init__(
        self,
        prefix: PathLike,
        *,
        alignment: int = 1,
        durable: bool = True,
        threads: int | None = None,
        storage_options: Options = None,
    ) -> None:
        if operator.index(alignment) < 1:
            raise ValueError(f"alignment must be at least 1, not {alignment}")
        threads = thread_count(threads)
        self._prefix = resolve(prefix, storage_options)
        self._files = BundleFiles(self._prefix)
        self._status: BaseException | None = None
        self._state = "open"
        folder = self._prefix.folder
        with ExitStack() as cleanup:
            self._staging = cleanup.enter_context(stage(self._prefix, durable))
            # A store cannot rename, so there the data goes straight to the name it is committed under.
            is_store = folder.storage.is_store
            self._data = folder / self._files.plan(1)[0][0] if is_store else fresh_name(self._staging.lease)
            self._file = folder.storage.create(self._data.path, durable)
            cleanup.callback(self._file.discard)
            self._part = Part(self._file, alignment, threads)
            self._cleanup = cleanup.pop_all()

    @property
    def status(self) -> BaseException | None:
        """The first failure while writing, or None. A writer that has failed commits nothing."""
        return self._status

    def add(self, key: str, array: Any) -> None:
        """Write a tensor. On return the caller may change or free it."""
        self._attempt(self._part.add, key, array)

    def add_slice(self, key: str, full_shape: Iterable[int], region: Region, array: Any) -> None:
        """Write one region, such as `np.s_[0:4, :]`, of a tensor of shape `full_shape`."""
        self._attempt(self._part.add_slice, key, full_shape, region, array)

    def finish(self) -> None:
        """Commit the bundle. Calling it again does nothing."""
        if self._state != "finished":
            self._attempt(self._commit, always_fatal=True)
            self._state = "finished"
            self._cleanup.close()

    def abort(self) -> None:
        """Discard what was written. Does nothing after `finish`."""
        if self._state == "open":
            self._state = "aborted"
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is None and (self._state == "open" or self._status is not None):
            self.finish()
        else:
            self.abort()

    def _attempt(self, action: Callable[..., None], *arguments: Any, always_fatal: bool = False) -> None:
        if self._status is not None:
            raise self._status
        if self._state != "open":
            raise ValueError(f"the writer of {self._prefix} is already {self._state}")
        offset = self._part.appender.offset
        try:
            action(*arguments)
        except BaseException as error:
            refused = isinstance(error, TypeError | ValueError) and self._part.appender.offset == offset
            if always_fatal or not refused:
                self._status = error
                self.abort()
            raise

    def _commit(self) -> None:
        index = self._part.index()
        if self._data.storage.is_store and self._data.name in self._files.live():
            raise BundleError(f"another writer committed {self._prefix} while this one was uploading")
        self._file.finish()
        with locked(self._prefix):
            commit(
                self._staging,
                self._files,
                [Data(self._data, disposable=True)],
                lambda names: index if len(names) == 1 else self._part.index(len(names)),
            )
