"""Writes a bundle of one shard."""

import operator
from collections.abc import Callable, Iterable
from typing import Any, Self

from bundle._checkpoint.destination import sole_destination
from bundle._core.parallel import thread_count
from bundle._core.region import Region
from bundle._core.tensors import Context
from bundle._formats.bundle.transaction import Transaction
from bundle._storage import Options, PathLike, resolve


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
        block_checksums: bool = False,
        storage_options: Options = None,
    ) -> None:
        if operator.index(alignment) < 1:
            raise ValueError(f"alignment must be at least 1, not {alignment}")
        threads = thread_count(threads)
        self._prefix = sole_destination(resolve(prefix, storage_options), "bundle")
        self._status: BaseException | None = None
        self._state = "open"
        self._transaction = Transaction(self._prefix, durable, block_checksums)
        try:
            self._part = self._transaction.sole_part(alignment, threads)
        except BaseException:
            self._transaction.close()
            raise

    @property
    def status(self) -> BaseException | None:
        """The first failure while writing, or None. A writer that has failed commits nothing."""
        return self._status

    def add(self, key: str, array: Any) -> None:
        """Write a tensor. On return the caller may change or free it."""
        self._attempt(self._part.add, key, array)

    def add_slice(self, key: str, full_shape: Iterable[int], region: Region, array: Any) -> None:
        """Write one region, such as `np.s_[0:4, :]`, of a tensor of shape `full_shape`."""
        self._attempt(self._part.add_region, key, full_shape, region, array)

    def finish(self) -> None:
        """Commit the bundle. Calling it again does nothing."""
        if self._state != "finished":
            self._attempt(self._transaction.commit_sole, self._part, Context(), always_fatal=True)
            self._state = "finished"
            self._transaction.close()

    def abort(self) -> None:
        """Discard what was written. Does nothing after `finish`."""
        if self._state == "open":
            self._state = "aborted"
        self._transaction.close()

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
            self._part.appender.settle()
        except BaseException as error:
            refused = isinstance(error, TypeError | ValueError) and self._part.appender.offset == offset
            if always_fatal or not refused:
                self._status = error
                self.abort()
            raise
