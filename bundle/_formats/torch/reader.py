"""Reads the tensors and nested state of torch.save files, OutputArchives and TorchScript modules."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from bundle._core import dtypes, region
from bundle._core.batching import collector_paused
from bundle._core.checksum import CRC32
from bundle._core.dtypes import Array
from bundle._core.errors import CorruptError, UnsupportedError
from bundle._core.region import Shape
from bundle._core.tensors import Audit, Context, TensorInfo, Tree, info_of
from bundle._formats.records import Container
from bundle._formats.torch import unpickle, views
from bundle._formats.torch.legacy import LegacyFile
from bundle._formats.torch.values import Unpacker
from bundle._formats.torch.views import View
from bundle._formats.torch.zip_reader import Archive, parse_record
from bundle._state import record
from bundle._state import tree as trees
from bundle._state.tree import Leaf
from bundle._storage import Location, ReadFile
from bundle._transfer.fetcher import Fetcher
from bundle._transfer.pieces import Piece
from bundle._transfer.stored import Stored, StoredTensors

STATE_RECORD = "tensorbundle.json"


class TorchTensors(StoredTensors):
    def __init__(self, location: Location, file: ReadFile | None = None, opens_parts: bool = False) -> None:
        """With `opens_parts`, a DTensor reads as this rank's part of it, which `parts` then describes."""
        file, self._opens_parts = file or location.open(), opens_parts
        super().__init__(location, file.version, CRC32)
        self._opened: Container | None
        self._has_code = False
        try:
            with collector_paused(file.size // 1000):
                if file.read(0, 1) == b"\x80":
                    self._opened, unpacker = LegacyFile(file), Unpacker("/")
                    root = unpacker.unpack(self._opened.pickle, "")
                else:
                    self._opened = Archive(file)
                    unpacker, root = self._unpack(self._opened)
        except ValueError as error:
            raise file.damaged(f"its pickle cannot be read: {error}") from None
        self._tensors, self.parts = unpacker.tensors, unpacker.parts
        recorded = self._own_context(root)
        self._omitted = {} if recorded else unpacker.omitted
        self._context = replace(
            recorded or _foreign_context(root, unpacker), has_code=self._has_code, home=location
        )

    def _unpack(self, archive: Archive) -> tuple[Unpacker, Any]:
        if archive.find("data.pkl") is None and archive.find(".data/version"):
            raise UnsupportedError(
                f"{self.name} is a torch.export or torch.package archive, which is not read"
            )
        self._big_endian = archive.is_big_endian()
        is_script = archive.find("constants.pkl") is not None
        unpacker = Unpacker("." if is_script else "/", self._opens_parts)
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
        root, metrics, _, folded, _ = record.decode(bytes(self._container.read(found)), self.name)
        ours, theirs = trees.leaves(root), trees.leaves(pickled)
        if len(ours) != len(theirs):
            raise CorruptError(f"{self.name}: the record {STATE_RECORD!r} does not describe its pickle")
        self._tensors = {leaf.key: self._tensors[other.key] for leaf, other in zip(ours, theirs, strict=True)}
        is_flat = type(root) is dict and _is_flat(root, "numpy") and not metrics
        return Context(None if is_flat else Tree(root), metrics=metrics, folded=folded)

    @property
    def _container(self) -> Container:
        return self._while_open(self._opened)

    def close(self) -> None:
        self._opened = None

    def keys(self) -> list[str]:
        return list(self._tensors)

    @property
    def context(self) -> Context:
        return self._context

    @property
    def omitted(self) -> Mapping[str, str]:
        return self._omitted

    def _file(self, file_id: Any) -> ReadFile:
        return self._container.file

    def find(self, keys: Sequence[str]) -> list[TensorInfo | None]:
        tensors = map(self._tensors.get, keys)
        return [
            None
            if t is None
            else info_of(t.dtype, t.shape)
            if type(t) is View
            else TensorInfo(t.dtype.name, t.shape, t.nbytes)
            for t in tensors
        ]

    def _locate(self, keys: Sequence[str]) -> list[Stored]:
        return list(map(self._stored, keys, self.infos(keys)))

    def _stored(self, key: str, info: TensorInfo) -> Stored:
        tensor = self._tensors[key]
        if isinstance(tensor, View) and (placed := views.in_place(self._container, tensor, key)):
            return Stored(info, [placed])
        dtype, whole = dtypes.BY_NAME[info.dtype_name], region.whole(info.shape)
        return Stored(info, [Piece(0, 0, 0, None, key, dtype, whole, info.shape)], encoded=True)

    def _before_reading(self, pieces: Sequence[Piece]) -> None:
        """A CRC covers a whole storage, so one that a tensor only views is checked apart, once."""
        container, runs = self._container, []
        for piece in pieces:
            if piece.crc is None and isinstance(view := self._tensors[piece.key], View):
                storage = views.locate(container, view, piece.key)
                if storage.crc is not None and not storage.deflated:
                    runs.append(
                        piece._replace(offset=container.offset(storage), size=storage.size, crc=storage.crc)
                    )
        if runs:
            self._verify_once(runs)

    def add_run(self, key: str, start: int, shape: Shape, label: str) -> str:
        """Makes a tensor of consecutive elements of a flat one. Returns its key, which shows `label`."""
        view, new = self._tensors[key], f"{label} (in {key} at {start})"
        if not (
            isinstance(view, View) and view.is_plain and start + math.prod(shape) <= math.prod(view.shape)
        ):
            raise CorruptError(f"{self.name}: {key!r} does not hold its part of {label!r}")
        self._tensors[new] = view._replace(
            offset=view.offset + start, shape=shape, strides=views.row_major_strides(shape)
        )
        return new

    def identities(self, keys: Sequence[str]) -> list[Hashable]:
        return [(id(self), view) if isinstance(view := self._tensors[key], View) else None for key in keys]

    def _decode(self, piece: Piece, fetcher: Fetcher) -> Array:
        tensor = self._tensors[piece.key]
        if not isinstance(tensor, View):
            return tensor.copy()
        return views.read_view(self._container, tensor, piece.key, self._big_endian, verified=True)

    def audit(self) -> Audit:
        """Also checks the records that no tensor reads, such as source code."""
        container, problems = self._container, []
        used = {tensor.record for tensor in self._tensors.values() if isinstance(tensor, View)}
        if isinstance(container, Archive):
            for found in container.records.values():
                try:
                    if found.name not in used:
                        container.verify(found)
                except CorruptError as error:
                    problems.append(str(error))
        if isinstance(container, LegacyFile) and container.size > container.file.size:
            problems.append(
                f"{self.name}: it is cut short, at byte {container.file.size} of {container.size}"
            )
        return Audit(self.keys(), problems, self._caveats())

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


def _foreign_context(root: Any, unpacker: Unpacker) -> Context:
    # load_state_dict takes a module that has no recorded version for one of version 1 or older.
    versions = getattr(root, "_metadata", None) or {}
    needs_versions = not isinstance(versions, Mapping) or any(v != {"version": 1} for v in versions.values())
    if isinstance(root, Mapping) and _is_flat(root, "torch") and not (needs_versions or unpacker.carried):
        return Context(kind="torch")
    transient = frozenset(unpacker.transient)
    return Context(Tree(root), separator=unpacker.separator, carried=unpacker.carried, transient=transient)
