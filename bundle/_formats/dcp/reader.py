"""Reads the tensors and nested state of a DCP folder."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from bundle._core import dtypes, region
from bundle._core.checksum import CRC32
from bundle._core.dtypes import Array
from bundle._core.errors import BundleError, CorruptError, UnsupportedError
from bundle._core.region import Box
from bundle._core.tensors import Audit, Context, TensorInfo, Tensors, Tree
from bundle._core.tiling import Layout
from bundle._formats.composite import Composite
from bundle._formats.dcp import COMMON, METADATA, RANK_SHARDS, SHARD_SUFFIX, metadata, safetensors_shards
from bundle._formats.dcp.metadata import ItemLocation, TensorItem
from bundle._formats.dcp.safetensors_shards import Parts
from bundle._formats.safetensors import has_header
from bundle._formats.torch import views
from bundle._formats.torch.dtypes import STORAGES
from bundle._formats.torch.reader import TorchTensors
from bundle._formats.torch.values import Unpacker
from bundle._formats.torch.views import View
from bundle._formats.torch.zip_reader import Archive, parse_record
from bundle._state import tree as trees
from bundle._state.kinds import Unread
from bundle._state.tree import Leaf
from bundle._storage import Location, ReadFile
from bundle._storage.stream import Section
from bundle._transfer.fetcher import Fetcher
from bundle._transfer.open_files import OpenFiles
from bundle._transfer.pieces import Piece
from bundle._transfer.stored import Stored, StoredTensors


class DistcpTensors(StoredTensors):
    def __init__(self, location: Location) -> None:
        if location.name.endswith(SHARD_SUFFIX):
            raise UnsupportedError(
                f"{location} is one rank's share of a torch.distributed.checkpoint (DCP); open its folder, "
                f"which must hold {METADATA}"
            )
        of_ranks = safetensors_shards.names_in(location.folder) if location.name == RANK_SHARDS else []
        anchor = location.folder / of_ranks[0] if of_ranks else location
        file = anchor.open()
        super().__init__(location, file.version, CRC32)
        self.name = str(location.folder)
        self._files: OpenFiles | None = OpenFiles(anchor, file, location.folder.__truediv__)
        self._headers: dict[tuple[str, int], Parts] = {}
        try:
            self._metadata = (
                safetensors_shards.described(of_ranks, self._parts_at) if of_ranks else metadata.read(file)
            )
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
        return Archive(Section(self._file(place.file), place.offset, place.size))

    def _parts_at(self, place: ItemLocation) -> Parts:
        """Of the safetensors file that starts there, or nothing if none does."""
        if place[:2] not in self._headers:
            file = self._file(place.file)
            if not (place.file.endswith(".safetensors") or has_header(file.read(place.offset, 10))):
                return {}
            window = Section(file, place.offset, file.size - place.offset)
            self._headers[place[:2]] = safetensors_shards.parts_in(window)
        return self._headers[place[:2]]

    def _unpacked(self, name: str, place: ItemLocation) -> tuple[Archive, Unpacker, Any]:
        unpacker = Unpacker(".")
        try:
            archive = self._archive(place)
            value = unpacker.unpack(parse_record(archive, "data.pkl"), "data/", (name,))
        except ValueError as error:
            raise self._file(place.file).damaged(f"the pickle of {name!r} cannot be read: {error}") from None
        except CorruptError as error:
            raise type(error)(f"{error} (in {name!r})") from None
        return archive, unpacker, value

    def _value(self, name: str, place: ItemLocation) -> Any:
        """A pickled value, which may hold tensors of its own, such as those of a tuple."""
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
        """A piece that needs decoding is given the size 0."""
        piece = Piece(place.file, 0, 0, None, key, dtypes.BY_NAME[item.dtype], box, region.shape_of(box))
        if (key, box) in self._views and self._metadata.items.get(key) is not item:
            return piece
        if parts := self._parts_at(place):
            if parts.get(key, ())[:2] != (item.dtype, box):
                raise self._file(place.file).damaged(
                    f"it lacks {item.dtype} {region.describe(box)} of tensor {key!r}"
                )
            return piece._replace(
                offset=place.offset + parts[key][2], size=region.volume(box) * piece.dtype.itemsize
            )
        archive, unpacker, value = self._unpacked(key, place)
        view = unpacker.tensors[value.key] if isinstance(value, Leaf) else None
        if not isinstance(view, View) or view.shape != piece.shape:
            raise archive.file.damaged(
                f"the shard {region.describe(box)} of tensor {key!r} is not what its metadata says"
            )
        self._views[key, box] = place, view
        # Nothing else would check a storage of which the view is only a part.
        is_whole = view.nbytes == views.locate(archive, view, key).size
        is_as_stored = is_whole and view.dtype == piece.dtype and not archive.is_big_endian()
        if is_as_stored and (inner := views.in_place(archive, view, key)):
            return piece._replace(offset=place.offset + inner.offset, size=inner.size, crc=inner.crc)
        return piece

    def _decode(self, piece: Piece, fetcher: Fetcher) -> Array:
        place, tensor = self._views[piece.key, piece.box]
        if not isinstance(tensor, View):
            return tensor.copy()
        archive = self._archive(place)
        values = views.read_view(archive, tensor, piece.key, archive.is_big_endian())
        self._afford(piece.key, values.nbytes * (values.dtype != piece.dtype.numpy), [place.file])
        return values.astype(piece.dtype.numpy, copy=False)  # A planner may have cast what it stored.

    @property
    def omitted(self) -> Mapping[str, str]:
        return self._omitted

    @cached_property
    def context(self) -> Context:
        root = trees.nested({self._metadata.paths[name]: self._values[name] for name in self._metadata.paths})
        return Context(Tree(self._values if root is None else root), separator=".", home=self.location)

    def audit(self) -> Audit:
        if not self._headers:
            for item in self._items.values():
                with suppress(BundleError, OSError):  # Reported for the tensor.
                    if item.shards:
                        self._parts_at(item.shards[0][1])
                        break
        caveats = ["safetensors has no checksums: only the headers and the files' sizes could be checked"]
        if self.location.name == RANK_SHARDS:
            caveats += [
                "the number of ranks is not recorded: if the last ranks' files are lost, tensors are short"
            ]
        return Audit(self.keys(), (), caveats if self._headers else ())


def _info(item: TensorItem) -> TensorInfo:
    nbytes = region.volume(region.whole(item.shape)) * dtypes.BY_NAME[item.dtype].itemsize
    slices = (
        tuple(tuple(slice(*span) for span in box) for box, _ in item.shards) if len(item.shards) > 1 else ()
    )
    return TensorInfo(item.dtype, item.shape, nbytes, slices)


def open_dcp(location: Location) -> Tensors:
    sharded = DistcpTensors(location)
    if not (location.folder / COMMON).exists():
        return sharded
    common = TorchTensors(location.folder / COMMON)

    def conflict(path: trees.Path) -> None:
        raise CorruptError(f"{sharded.name}: {COMMON} and the shards both hold {trees.label(path)!r}")

    root = trees.union(trees.root_of(sharded), trees.root_of(common), conflict)
    tensors = {key: (source, key) for source in (sharded, common) for key in source.keys()}
    carried = {
        path: carried._replace(label=carried.label.replace("/", "."))
        for path, carried in common.context.carried.items()
    }
    context = replace(sharded.context, tree=Tree(root), carried=carried)
    omitted = {**sharded.omitted, **{path.replace("/", "."): what for path, what in common.omitted.items()}}
    return Composite(open_dcp, location, [common, sharded], tensors, context, omitted)
