"""What `.metadata` says, taken from its parsed pickle. Anything misshapen raises ValueError."""

import io
from collections import defaultdict
from typing import Any, NamedTuple

from bundle._core import region
from bundle._core.errors import UnsupportedError
from bundle._core.region import Box, Shape
from bundle._formats.torch import unpickle
from bundle._formats.torch.unpickle import Call, Global
from bundle._formats.weight_maps import is_plain_name
from bundle._state.tree import MAX_DEPTH, Path
from bundle._storage import ReadFile

_MAX_SIZE = 1 << 30


class ItemLocation(NamedTuple):
    file: str
    offset: int
    size: int


class TensorItem(NamedTuple):
    dtype: str
    shape: Shape
    shards: list[tuple[Box, ItemLocation]]


class Metadata(NamedTuple):
    items: dict[str, TensorItem | ItemLocation]  # A value that is no tensor has only a place.
    paths: dict[str, Path]


def read(file: ReadFile) -> Metadata:
    if file.size > _MAX_SIZE:
        raise UnsupportedError(f"{file.name}: its {file.size} bytes are past the limit of {_MAX_SIZE}")
    parsed = unpickle.parse(io.BytesIO(file.read(0, file.size)))
    top, budget = _fields(parsed.value), _Budget(parsed.size)
    places: dict[str, dict[Shape | None, ItemLocation]] = defaultdict(dict)
    for index, info in _pairs(top.get("storage_data")):
        index, info = budget.fields(index), budget.fields(info)
        if info.get("transform_descriptors"):
            raise UnsupportedError(f"{file.name}: its shards are compressed or otherwise transformed")
        match index.get("fqn"), info.get("relative_path"), info.get("offset"), info.get("length"):
            case str(name), str(path), int(offset), int(size) if (
                is_plain_name(path) and offset >= 0 and size >= 0
            ):
                start = index.get("offset")
                places[name][None if start is None else _shape(start)] = ItemLocation(path, offset, size)
            case _:
                raise ValueError("the place of an item is malformed, or is not a file beside it")
    items: dict[str, TensorItem | ItemLocation] = {}
    for name, item in _pairs(top.get("state_dict_metadata")):
        if not (type(name) is str and isinstance(item, Call)):
            raise ValueError("an item is malformed")
        if item.name.endswith("TensorStorageMetadata"):
            items[name] = _tensor(name, item, places[name], budget)
        elif None in places[name]:
            items[name] = places[name][None]
        else:
            raise ValueError(f"the value {name!r} has no place")
    return Metadata(items, _paths(top.get("planner_data"), items, budget))


class _Budget:
    """A pickle may refer to one value many times, and so describe far more than it holds."""

    def __init__(self, size: int) -> None:
        self._left = 1000 + 4 * size

    def spend(self, count: int) -> None:
        self._left -= count
        if self._left < 0:
            raise ValueError("it describes more than a file of its size can")

    def fields(self, node: Any) -> dict[str, Any]:
        found = _fields(node)
        self.spend(1 + len(node.state.items))
        return found


def _pairs(node: Any) -> list[tuple[Any, Any]]:
    if not isinstance(node, Call) or len(node.items) % 2:
        raise ValueError("it lacks one of its tables")
    return list(zip(node.items[::2], node.items[1::2], strict=True))


def _fields(node: Any) -> dict[str, Any]:
    return {key: value for key, value in _pairs(getattr(node, "state", None)) if type(key) is str}


def _shape(node: Any) -> Shape:
    sizes = node.arguments[0] if isinstance(node, Call) and node.arguments else node
    if not (
        isinstance(sizes, list | tuple) and len(sizes) <= region.MAX_RANK and region.is_valid_shape(sizes)
    ):
        raise ValueError("a shape or an offset is malformed")
    return tuple(sizes)


def _tensor(name: str, item: Call, places: dict[Shape | None, ItemLocation], budget: _Budget) -> TensorItem:
    fields = budget.fields(item)
    state, shape, chunks = (
        getattr(fields.get("properties"), "state", None),
        _shape(fields.get("size")),
        fields.get("chunks"),
    )
    if not (isinstance(state, tuple) and state and isinstance(state[0], Global) and isinstance(chunks, list)):
        raise ValueError(f"tensor {name!r} is malformed")
    shards = []
    for chunk in map(budget.fields, chunks):
        start, sizes = _shape(chunk.get("offsets")), _shape(chunk.get("sizes"))
        box = tuple((at, at + size) for at, size in zip(start, sizes, strict=True))
        if region.volume(box):
            if start not in places or region.intersect(box, region.whole(shape)) != box:
                raise ValueError(f"the shard {region.describe(box)} of tensor {name!r} has no place")
            shards.append((box, places[start]))
    return TensorItem(state[0].name.removeprefix("torch."), shape, shards)


def _paths(node: Any, items: dict[str, Any], budget: _Budget) -> dict[str, Path]:
    """The planner's own data, which for the default planner maps each name to its place in the state."""
    flat = {name: (name,) for name in items}
    paths = {name: path for name, path in _pairs(node) if type(name) is str} if isinstance(node, Call) else {}
    for path in map(paths.get, items):
        if not (type(path) is tuple and 0 < len(path) < MAX_DEPTH and {*map(type, path)} <= {str, int}):
            return flat
        budget.spend(len(path))
    return {name: paths[name] for name in [*paths] if name in items}
