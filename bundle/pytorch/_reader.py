"""Reads the tensors and nested state of torch.save files, OutputArchives and TorchScript modules."""

import io
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from bundle._archive import unpickle, views
from bundle._archive.legacy import LegacyFile
from bundle._archive.records import Container
from bundle._archive.values import Unpacker
from bundle._archive.views import View
from bundle._archive.zip_reader import Archive
from bundle._core import dtypes, region
from bundle._core.checksum import CRC32
from bundle._core.dtypes import Array
from bundle._core.errors import CorruptError, UnsupportedError
from bundle._core.source import Context, TensorInfo, Tree
from bundle._state import record
from bundle._state import tree as trees
from bundle._state.tree import Leaf
from bundle._storage import Location, ReadFile
from bundle._transfer.fetcher import Piece
from bundle._transfer.stored import Stored, StoredSource

STATE_RECORD = "tensorbundle.json"


def parse_record(archive: Archive, name: str) -> unpickle.Parsed:
    return unpickle.parse(io.BytesIO(archive.read(archive.require(name))))


class TorchReader(StoredSource):
    _pieces_may_share_bytes = True

    def __init__(self, location: Location) -> None:
        file = location.open()
        super().__init__(location, file.version, CRC32)
        self._opened: Container | None
        self._verified: set[str] = set()
        self._has_code = False
        try:
            if file.read(0, 1) == b"\x80":
                self._opened, unpacker = LegacyFile(file), Unpacker("/")
                root = unpacker.unpack(self._opened.pickle, "")
            else:
                self._opened = Archive(file)
                unpacker, root = self._unpack(self._opened)
        except ValueError as error:
            raise file.damaged(f"its pickle cannot be read: {error}") from None
        self._tensors = unpacker.tensors
        context = self._own_context(root) or _foreign_context(root, unpacker.omitted)
        self._context = replace(context, has_code=self._has_code)
        unpacker.check_size(file)

    def _unpack(self, archive: Archive) -> tuple[Unpacker, Any]:
        if archive.find("data.pkl") is None and archive.find(".data/version"):
            raise UnsupportedError(
                f"{self._name} is a torch.export or torch.package archive, which is not read"
            )
        self._big_endian = archive.is_big_endian()
        is_script = archive.find("constants.pkl") is not None
        unpacker = Unpacker("." if is_script else "/")
        root = unpacker.unpack(parse_record(archive, "data.pkl"), "data/")
        if is_script:
            sources = (found for name, found in archive.records.items() if name.endswith(".py"))
            self._has_code = any(b"\n  def " in archive.read(found) for found in sources)
            # A frozen or traced module keeps weights here; its source calls them CONSTANTS.c0 and so on.
            parsed = parse_record(archive, "constants.pkl")
            if isinstance(parsed.value, tuple) and parsed.value:
                named = [part for at, value in enumerate(parsed.value) for part in (f"c{at}", value)]
                parsed = parsed._replace(value=unpickle.Call("builtins.dict", items=named))
                constants = unpacker.unpack(parsed, "constants/", ("CONSTANTS",))
                root = {**(root if isinstance(root, Mapping) else {"state": root}), "CONSTANTS": constants}
        return unpacker, root

    def _own_context(self, pickled: Any) -> Context | None:
        """Our record has what the pickle cannot say: keys, each leaf's framework, named tuples."""
        found = self._container.find(STATE_RECORD)
        if found is None:
            return None
        root = record.decode(bytes(self._container.read(found)), self._name).root
        ours, theirs = trees.leaves(root), trees.leaves(pickled)
        if len(ours) != len(theirs):
            raise CorruptError(f"{self._name}: the record {STATE_RECORD!r} does not describe its pickle")
        self._tensors = {leaf.key: self._tensors[other.key] for leaf, other in zip(ours, theirs, strict=True)}
        return Context() if type(root) is dict and _is_flat(root, "numpy") else Context(Tree(root))

    @property
    def _container(self) -> Container:
        return self._while_open(self._opened)

    def close(self) -> None:
        self._opened = None

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def _file(self, file_id: Any) -> ReadFile:
        return self._container.file

    def _find(self, key: str) -> TensorInfo | None:
        tensor = self._tensors.get(key)
        return None if tensor is None else TensorInfo(tensor.dtype.name, tensor.shape, tensor.nbytes)

    def _stored(self, key: str) -> Stored:
        tensor, info = self._tensors[key], self.info(key)
        piece = Piece(
            0, 0, 0, None, key, dtypes.BY_NAME[info.dtype_name], region.whole(info.shape), info.shape
        )
        if isinstance(tensor, View):
            storage = views.locate(self._container, tensor, key)
            try:
                offset = self._container.offset(storage)
            except CorruptError as error:
                raise CorruptError(f"{error} (tensor {key!r})") from None
            if tensor.is_plain and not storage.deflated:
                start, size = tensor.span
                crc = storage.crc if size == storage.size else None
                return Stored(info, [piece._replace(offset=offset + start, size=size, crc=crc)])
        return Stored(info, [piece], encoded=True)

    def _before_reading(self, key: str) -> None:
        """A CRC covers a whole storage, so one that the tensor only views is checked apart, once."""
        view = self._tensors[key]
        if isinstance(view, View) and view.record not in self._verified:
            storage = views.locate(self._container, view, key)
            is_whole = view.is_plain and view.nbytes == storage.size
            if storage.crc is not None and not (is_whole or storage.deflated):
                self._container.verify(storage, f"tensor {key!r}: ")
                self._verified.add(view.record)

    def _decode(self, piece: Piece) -> Array:
        tensor = self._tensors[piece.key]
        if not isinstance(tensor, View):
            return tensor.copy()
        return views.read_view(self._container, tensor, piece.key, self._big_endian, verified=True)

    def _salvage(self) -> tuple[list[str], list[str]]:
        """Also checks the records that no tensor reads, such as source code."""
        container, problems = self._container, []
        used = {tensor.record for tensor in self._tensors.values() if isinstance(tensor, View)}
        for found in container.records.values() if isinstance(container, Archive) else ():
            try:
                if found.name not in used:
                    container.verify(found)
            except CorruptError as error:
                problems.append(str(error))
        return list(self), problems

    def _caveats(self) -> list[str]:
        container = self._container
        if not isinstance(container, Archive):
            return ["torch's legacy format has no checksums: only its structure and size could be checked"]
        count = sum(found.crc is None for found in container.records.values())
        return (
            [f"{count} records were saved with no checksum: only their sizes could be checked"]
            if count
            else []
        )


def _is_flat(root: Mapping[Any, Any], kind: str) -> bool:
    return all(value == Leaf(key, kind) for key, value in root.items())


def _foreign_context(root: Any, omitted: dict[str, str]) -> Context:
    # load_state_dict takes a module that has no recorded version for one of version 1 or older.
    versions = getattr(root, "_metadata", None) or {}
    needs_versions = not isinstance(versions, Mapping) or any(v != {"version": 1} for v in versions.values())
    if isinstance(root, Mapping) and _is_flat(root, "torch") and not needs_versions:
        return Context(kind="torch")
    return Context(Tree(root), omitted=omitted)
