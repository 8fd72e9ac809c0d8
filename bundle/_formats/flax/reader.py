"""Walks a msgpack file without reading its arrays, since every length comes before its data."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from bundle._core import dtypes, region
from bundle._core.errors import CorruptError
from bundle._core.region import Shape
from bundle._core.tensors import Tree
from bundle._core.tiling import Layout
from bundle._formats.extras import library
from bundle._formats.listed import ListedTensors, whole_at
from bundle._formats.weight_maps import ShardIndex, is_json
from bundle._state import tree as trees
from bundle._state.kinds import Unread
from bundle._state.record import RECORD_KEY
from bundle._state.tree import MAX_DEPTH, SCALAR, KeyMaker, Leaf, Path
from bundle._storage import Location, ReadFile
from bundle._storage.stream import Stream

_ARRAY, _COMPLEX, _SCALAR = 1, 2, 3  # Flax's extensions.
_WIDTHS = {0xC4: 1, 0xC5: 2, 0xC6: 4, 0xC7: 1, 0xC8: 2, 0xC9: 4}  # Of the lengths of bytes and of extensions.
_CHUNKED = "__msgpack_chunked_array__"  # Marks a large array that is kept as flat parts.
_LIST_MARKS = (*range(0x90, 0xA0), 0xDC, 0xDD)
_MAP_MARKS = (*range(0x80, 0x90), 0xDE, 0xDF)


class _Array(NamedTuple):
    dtype_name: str
    shape: Shape
    file: int
    runs: list[tuple[int, int]]  # The offset and the number of elements of each.
    kind: str = "numpy"


class _Walker:
    def __init__(self, file: ReadFile, number: int) -> None:
        self._msgpack, self._stream = library("msgpack", "flax", file.name), Stream(file, 4096)
        self._file, self._number = file, number

    def document(self) -> Any:
        try:
            root = self._value(0)
        except (self._msgpack.UnpackException, ValueError, TypeError, LookupError) as error:
            raise self._file.damaged(f"its msgpack is malformed or cut short ({error!r})") from None
        if self._stream.tell() != self._file.size:
            raise self._file.damaged(f"its msgpack ends at byte {self._stream.tell()} of {self._file.size}")
        return root

    def _parsed(self, method: str = "unpack") -> Any:
        start = self._stream.tell()
        unpacker = self._msgpack.Unpacker(self._stream, read_size=64)
        value = getattr(unpacker, method)()
        self._stream.seek(start + unpacker.tell())
        return value

    def _length(self, mark: int) -> int:
        return int.from_bytes(self._stream.read(_WIDTHS[mark])) if mark in _WIDTHS else 1 << (mark - 0xD4)

    def _value(self, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise ValueError(f"it nests deeper than {MAX_DEPTH} levels")
        mark = self._stream.read(1)[0]
        if 0xC7 <= mark <= 0xC9 or 0xD4 <= mark <= 0xD8:
            return self._extension(self._length(mark), self._stream.read(1)[0])
        self._stream.seek(-1, 1)
        if mark in _LIST_MARKS:
            return [self._value(depth + 1) for _ in range(self._parsed("read_array_header"))]
        if mark not in _MAP_MARKS:
            return self._parsed()
        items = {self._parsed(): self._value(depth + 1) for _ in range(self._parsed("read_map_header"))}
        if _CHUNKED not in items:
            return items
        shape, parts = (
            [items[name][str(at)] for at in range(len(items[name]))] for name in ("shape", "chunks")
        )
        if {(type(part), part[0]) for part in parts} != {(_Array, parts[0][0])}:
            raise ValueError("an array's chunks differ")
        return _Array(
            parts[0].dtype_name, tuple(shape), self._number, [run for part in parts for run in part.runs]
        )

    def _extension(self, size: int, code: int) -> Any:
        end = self._stream.tell() + size
        self._file.require(end - size, size)
        if code == _COMPLEX:
            value: Any = complex(*self._parsed())
        elif code in (_ARRAY, _SCALAR) and self._parsed("read_array_header") == 3:
            shape, name, nbytes = tuple(self._parsed()), self._parsed(), self._length(self._stream.read(1)[0])
            name = name.decode() if isinstance(name, bytes) else name
            itemsize = dtypes.BY_NAME[name].itemsize if name in dtypes.BY_NAME else 0
            if self._stream.tell() + nbytes != end or (itemsize and nbytes % itemsize):
                raise ValueError("an array's length is wrong")
            runs = [(end - nbytes, nbytes // (itemsize or 1))]
            value = _Array(name, shape, self._number, runs, SCALAR if code == _SCALAR else "numpy")
            value = value if itemsize else Unread(f"an array of dtype {name}")
        else:
            value = Unread(f"a msgpack extension of type {code}")
        self._stream.seek(end)
        return value


class FlaxTensors(ListedTensors):
    def __init__(self, location: Location) -> None:
        super().__init__(location, file := location.open())
        if is_json(file.read(0, min(file.size, 64))):
            index = ShardIndex(location, file)
            self._files = [index.opened((location.folder / name).open) for name in index.shards]
        self._make_key, root = KeyMaker(reserved=[RECORD_KEY]), dict[Any, Any]()
        for number, shard in enumerate(self._files or ()):
            root = trees.union(root, self._tree(_Walker(shard, number).document(), ()), self._refuse_twice)
        self._context = replace(self._context, tree=Tree(root))
        self._caveats = ["msgpack has no checksums: only its structure and size could be checked"]

    def _refuse_twice(self, path: Path) -> None:
        raise CorruptError(f"{self.name}: two of its shards hold {trees.label(path)!r}")

    def _tree(self, node: Any, path: Path) -> Any:
        if isinstance(node, dict):
            return {key: self._tree(child, (*path, key)) for key, child in node.items()}
        if isinstance(node, list):
            return [self._tree(child, (*path, at)) for at, child in enumerate(node)]
        if isinstance(node, Unread):
            self._omitted[trees.label(path)] = node.what
        if not isinstance(node, _Array):
            return node
        key, dtype, shape = self._make_key(path), dtypes.BY_NAME[node.dtype_name], node.shape
        if not region.is_valid_shape(shape) or math.prod(shape) != sum(count for _, count in node.runs):
            raise self._file(node.file).damaged(
                f"the bytes of tensor {key!r} cannot hold {dtype.name} {shape}"
            )
        stored, pieces, at = whole_at(key, dtype, shape, node.runs[0][0], node.file), [], 0
        if len(node.runs) > 1:
            for offset, count in node.runs:
                for first, box in region.spanning(shape, at, at + count):
                    part = whole_at(
                        key, dtype, region.shape_of(box), offset + (first - at) * dtype.itemsize, node.file
                    )
                    pieces.append(part.pieces[0]._replace(box=box))
                at += count
        layout = Layout(shape, [piece.box for piece in pieces])
        self._stored[key] = stored._replace(pieces=pieces, layout=layout) if pieces else stored
        return Leaf(key, node.kind)
