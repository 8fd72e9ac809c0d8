"""Reads the tensors and nested state of a DCP folder."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from bundle._core import dtypes, region
from bundle._core.checksum import CRC32
from bundle._core.dtypes import Array
from bundle._core.errors import CorruptError, UnsupportedError
from bundle._core.region import Box
from bundle._core.tensors import Audit, Context, TensorInfo, Tree
from bundle._core.tiling import Layout
from bundle._formats.dcp import METADATA, SHARD_SUFFIX, metadata
from bundle._formats.dcp.metadata import ItemLocation, TensorItem
from bundle._formats.torch import views
from bundle._formats.torch.dtypes import STORAGES
from bundle._formats.torch.values import Unpacker
from bundle._formats.torch.views import View
from bundle._formats.torch.zip_reader import Archive, parse_record
from bundle._state import tree as trees
from bundle._state.kinds import Unread
from bundle._state.tree import Leaf
from bundle._storage import Location, ReadFile
from bundle._transfer.fetcher import Fetcher
from bundle._transfer.open_files import OpenFiles
from bundle._transfer.pieces import Piece
from bundle._transfer.stored import Stored, StoredTensors

_EDGE = 4096  # An archive's small records lie at its two ends.


class _Window(ReadFile):
    """One archive inside a shard file, whose ends are read once."""

    def __init__(self, file: ReadFile, place: ItemLocation) -> None:
        file.require(place.offset, place.size)
        self._file, self._start = file, place.offset
        self.name, self.size, self.version = file.name, place.size, file.version
        edge = min(_EDGE, place.size)
        self._ends = {at: file.read(place.offset + at, edge) for at in {0, place.size - edge}}

    def _fill(self, offset: int, buffer: memoryview) -> int:
        buffer = buffer[: max(0, self.size - offset)]
        for start, data in self._ends.items():
            if start <= offset and offset + len(buffer) <= start + len(data):
                buffer[:] = data[offset - start : offset - start + len(buffer)]
                return len(buffer)
        self._file.read_into(self._start + offset, buffer)
        return len(buffer)


class DistcpTensors(StoredTensors):
    def __init__(self, location: Location) -> None:
        if location.name.endswith(SHARD_SUFFIX):
            raise UnsupportedError(
                f"{location} is one rank's share of a torch.distributed.checkpoint (DCP); open its folder, "
                f"which must hold {METADATA}"
            )
        file = location.open()
        super().__init__(location, file.version, CRC32)
        self.name = str(location.folder)
        self._files: OpenFiles | None = OpenFiles(location, file, location.folder.__truediv__)
        try:
            self._metadata = metadata.read(file)
        except ValueError as error:
            raise file.damaged(f"not a DCP's metadata: {error}") from None
        self._items: dict[str, TensorItem] = {}
        self._omitted: dict[str, str] = {}
        self._values: dict[str, Any] = {}
        self._views: dict[tuple[str, Box], tuple[ItemLocation, View | Array]] = {}
        self._located: dict[str, Stored] = {}
        for name, item in self._metadata.items.items():
            if isinstance(item, ItemLocation):
                self._values[name] = self._value(name, item)
            elif item.dtype in STORAGES:
                self._items[name], self._values[name] = item, Leaf(name, "torch")
            else:
                self._omitted[name] = what = f"a tensor of dtype {item.dtype}"
                self._values[name] = Unread(what)

    def close(self) -> None:
        self._files = None

    def _file(self, file_id: Any) -> ReadFile:
        try:
            return self._while_open(self._files)[file_id]
        except FileNotFoundError as error:
            raise FileNotFoundError(
                error.errno, "A rank's shard of the DCP is missing", error.filename
            ) from None

    def _archive(self, place: ItemLocation) -> Archive:
        if place.file.endswith(".safetensors"):
            raise UnsupportedError(f"{self.name}: a DCP whose shards are safetensors is not read")
        return Archive(_Window(self._file(place.file), place))

    def _unpacked(self, name: str, place: ItemLocation) -> tuple[Archive, Unpacker, Any]:
        unpacker = Unpacker(".")
        try:
            archive = self._archive(place)
            value = unpacker.unpack(parse_record(archive, "data.pkl"), "data/", (name,))
        except ValueError as error:
            raise self._file(place.file).damaged(f"the pickle of {name!r} cannot be read: {error}") from None
        except CorruptError as error:
            raise type(error)(f"{error} (in {name!r})") from None
        unpacker.check_size(archive.file)
        return archive, unpacker, value

    def _value(self, name: str, place: ItemLocation) -> Any:
        """It may hold tensors of its own, such as those of a tuple."""
        _, unpacker, value = self._unpacked(name, place)
        self._omitted |= unpacker.omitted
        for key, tensor in unpacker.tensors.items():
            if key != name and key in self._metadata.items:
                raise CorruptError(f"{self.name}: two of its values have the name {key!r}")
            box = region.whole(tensor.shape)
            self._items[key] = TensorItem(tensor.dtype.name, tensor.shape, [(box, place)])
            self._views[key, box] = place, tensor
        return value

    def keys(self) -> list[str]:
        return list(self._items)

    def find(self, keys: Sequence[str]) -> list[TensorInfo | None]:
        return [_info(self._items[key]) if key in self._items else None for key in keys]

    def _locate(self, keys: Sequence[str]) -> list[Stored]:
        for key in keys:
            if key not in self._located:
                self._located[key] = self._stored(key, self._items[key])
        return [self._located[key] for key in keys]

    def _stored(self, key: str, item: TensorItem) -> Stored:
        pieces = [self._piece(key, item, box, place) for box, place in item.shards]
        is_whole = [piece.box for piece in pieces] == [region.whole(item.shape)]
        layout = None if is_whole else Layout(item.shape, [piece.box for piece in pieces])
        return Stored(_info(item), pieces, layout, not (pieces and all(piece.size for piece in pieces)))

    def _piece(self, key: str, item: TensorItem, box: Box, place: ItemLocation) -> Piece:
        """Its size is 0 if it needs decoding."""
        piece = Piece(place.file, 0, 0, None, key, dtypes.BY_NAME[item.dtype], box, region.shape_of(box))
        if (key, box) in self._views and self._metadata.items.get(key) is not item:
            return piece
        archive, unpacker, value = self._unpacked(key, place)
        view = unpacker.tensors[value.key] if isinstance(value, Leaf) else None
        if not isinstance(view, View) or view.shape != piece.shape:
            raise archive.file.damaged(
                f"the shard {region.describe(box)} of tensor {key!r} is not what its metadata says"
            )
        self._views[key, box] = place, view
        # Nothing else would check a storage of which the view is only a part.
        is_whole = view.nbytes == views.locate(archive, view, key).size
        if is_whole and view.dtype == piece.dtype and not archive.is_big_endian():
            return views.in_place(archive, view, piece, place.offset) or piece
        return piece

    def _decode(self, piece: Piece, fetcher: Fetcher) -> Array:
        place, tensor = self._views[piece.key, piece.box]
        if not isinstance(tensor, View):
            return tensor.copy()
        archive = self._archive(place)
        values = views.read_view(archive, tensor, piece.key, archive.is_big_endian())
        return values.astype(piece.dtype.numpy, copy=False)  # A planner may have cast what it stored.

    @property
    def omitted(self) -> Mapping[str, str]:
        return self._omitted

    @cached_property
    def context(self) -> Context:
        root = trees.nested({self._metadata.paths[name]: self._values[name] for name in self._metadata.paths})
        return Context(Tree(self._values if root is None else root), separator=".", home=self.location)

    def audit(self) -> Audit:
        return Audit(self.keys())


def _info(item: TensorItem) -> TensorInfo:
    nbytes = region.volume(region.whole(item.shape)) * dtypes.BY_NAME[item.dtype].itemsize
    slices = (
        tuple(tuple(slice(*span) for span in box) for box, _ in item.shards) if len(item.shards) > 1 else ()
    )
    return TensorInfo(item.dtype, item.shape, nbytes, slices)
