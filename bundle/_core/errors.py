"""The exceptions. I/O failures stay OSError; bad arguments are ValueError or TypeError."""

from collections.abc import Sequence
from typing import Any


class BundleError(Exception):
    """A checkpoint cannot be read or written as asked."""


class CorruptError(BundleError):
    """A file is damaged, cut short, or not what its name says."""


class UnsupportedError(BundleError):
    """The data is sound, but this version or the chosen format cannot represent it."""


class SliceError(BundleError, ValueError):
    """Slices are out of bounds, overlap, leave a gap, or disagree about their tensor."""


class TensorNotFoundError(BundleError, KeyError):
    """No tensor has that key."""

    def __str__(self) -> str:
        # KeyError would print the message in quotes.
        return Exception.__str__(self)


class UnsupportedTypeError(UnsupportedError, TypeError):
    """An argument holds a value or dtype that cannot be saved."""


class ChecksumError(CorruptError):
    """The bytes are there, but are not the ones that were written."""


class ShortFileError(CorruptError):
    """The file ends before the bytes that it should hold."""


class ConflictError(BundleError):
    """Another writer of the same checkpoint came first."""


class MissingBaseError(FileNotFoundError):
    """A delta's base is not where the delta says."""


class OverwrittenError(BundleError):
    """The checkpoint was replaced under an open reader."""

    @classmethod
    def at(cls, path: object) -> "OverwrittenError":
        return cls(f"{path} was overwritten or removed while it was open; open it again")


class MismatchError(BundleError, ValueError):
    """The template does not fit the checkpoint. Each list has the path of every such value."""

    def __init__(
        self,
        message: str,
        missing: Sequence[tuple[Any, ...]] = (),
        unexpected: Sequence[tuple[Any, ...]] = (),
        mismatched: Sequence[tuple[Any, ...]] = (),
    ) -> None:
        super().__init__(message)
        self.missing, self.unexpected, self.mismatched = list(missing), list(unexpected), list(mismatched)


class RiskError(UnsupportedError):
    """The result would lose something, or may be wrong. `allow_loss` accepts it."""
