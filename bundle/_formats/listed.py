"""A reader that knows, once it is open, where every tensor lies."""

from collections.abc import Mapping, Sequence
from typing import Any

from bundle._core import region
from bundle._core.checksum import Crc
from bundle._core.dtypes import DType
from bundle._core.region import Shape
from bundle._core.tensors import Audit, Context, TensorInfo
from bundle._storage import Location, ReadFile
from bundle._transfer.pieces import Piece
from bundle._transfer.stored import Stored, StoredTensors


class ListedTensors(StoredTensors):
    def __init__(self, location: Location, file: ReadFile, crc: Crc | None = None) -> None:
        super().__init__(location, file.version, crc)
        self._files: list[ReadFile] | None = [file]  # A piece names its file by its number here.
        self._stored: dict[str, Stored] = {}
        self._omitted: dict[str, str] = {}
        self._caveats: list[str] = []
        self._context = Context(home=location)

    @property
    def context(self) -> Context:
        return self._context

    @property
    def omitted(self) -> Mapping[str, str]:
        return self._omitted

    def keys(self) -> list[str]:
        return list(self._stored)

    def find(self, keys: Sequence[str]) -> list[TensorInfo | None]:
        return [stored and stored.info for stored in map(self._stored.get, keys)]

    def _locate(self, keys: Sequence[str]) -> list[Stored]:
        return [self._stored[key] for key in keys]

    def _file(self, file_id: Any) -> ReadFile:
        file: ReadFile = self._while_open(self._files)[file_id]
        return file

    def audit(self) -> Audit:
        return Audit(self.keys(), (), self._caveats)

    def close(self) -> None:
        self._files = None


def whole_at(
    key: str, dtype: DType, shape: Shape, offset: int | None, file: int = 0, crc: int | None = None
) -> Stored:
    """A tensor in one piece. With no offset, it needs decoding."""
    box = region.whole(shape)
    nbytes = region.volume(box) * dtype.itemsize
    piece = Piece(file, offset or 0, 0 if offset is None else nbytes, crc, key, dtype, box, shape)
    return Stored(TensorInfo(dtype.name, shape, nbytes), [piece], encoded=offset is None)
