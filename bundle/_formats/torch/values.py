"""From a parsed pickle to a tree, its tensors, and a list of what could not be read."""

from collections import Counter, OrderedDict
from pathlib import Path as NativePath
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple

from bundle._core.dtypes import Array
from bundle._formats.torch import numpy_values
from bundle._formats.torch.dtypes import DTYPE_NAMES
from bundle._formats.torch.unpickle import PERSISTENT, Call, Global, Parsed, fields_of
from bundle._formats.torch.views import REBUILDERS, UnknownDType, View, parse_view
from bundle._frameworks.base import Named
from bundle._state import tree as trees
from bundle._state.kinds import BY_TAG, Unread
from bundle._state.record import RECORD_KEY
from bundle._state.tree import DROP, MAX_DEPTH, PLAIN, KeyMaker, Leaf, Path

# A pickle may refer to one value many times, and so describe a tree far larger than itself.
_BASE_BUDGET = 8 << 20
_BUDGET_PER_BYTE = 128
_NODE_COST = 64

_MAPPINGS: dict[str, Any] = {
    "builtins.dict": dict,
    "collections.defaultdict": dict,
    "collections.OrderedDict": OrderedDict,
    "collections.Counter": Counter,
}
# These give back their first argument, as far as its values go.
_WRAPPERS = {
    "torch._utils._rebuild_parameter",
    "torch._utils._rebuild_parameter_with_state",
    "torch.nn.parameter.Parameter",
    "torch.jit._pickle.restore_type_tag",
    *(f"torch.jit._pickle.build_{kind}list" for kind in ("int", "double", "bool", "tensor")),
}
_UNREAD_TENSORS = {
    "torch._utils._rebuild_sparse_tensor": "a sparse tensor",
    "torch._utils._rebuild_sparse_csr_tensor": "a sparse tensor",
    "torch._utils._rebuild_qtensor": "a quantized tensor",
    "torch._utils._rebuild_nested_tensor": "a nested tensor",
    "torch._utils._rebuild_meta_tensor_no_storage": "a meta tensor",
    "torch._utils._rebuild_wrapper_subclass": "a tensor subclass",
    PERSISTENT: "a bare storage",
}
_PATHS: dict[str, Any] = {
    "PosixPath": NativePath,
    "PurePosixPath": PurePosixPath,
    "WindowsPath": lambda *parts: NativePath(PureWindowsPath(*parts).as_posix()),
    "PureWindowsPath": PureWindowsPath,
}
DEVICE_TEXT = "text.device"  # Loads as a string, and goes back into a pickle as a device.


class Carried(NamedTuple):
    """An object that was not opened, and can be written again as it was."""

    node: Call | Global
    label: str  # Under which it is omitted.
    tensors: list[Call]  # Those inside it, in the order of the leaves that took its place.
    items: Any = None  # For a subclass of dict, which is read: its items, as they were.

    def is_like(self, node: Any) -> bool:
        """Whether writing it again would undo no edit of its plain values."""

        def plain(root: Any) -> str:
            return repr(
                [(path, type(terminal) is Leaf or terminal) for path, terminal in trees.terminals(root)]
            )

        return self.items is None or plain(self.items) == plain(node)


class Unpacker:
    """Raises ValueError for a malformed or oversized pickle."""

    def __init__(self, separator: str, opens_parts: bool = False) -> None:
        self._opens_parts = opens_parts
        self.parts: dict[str, tuple[Any, Any]] = {}  # Each DTensor's shape and spec, as they were pickled.
        self.tensors: dict[str, View | Array] = {}
        self.omitted: dict[str, str] = {}
        self.carried: dict[Path, Carried] = {}
        self.transient: set[str] = set()
        self._calls: dict[str, Call] = {}
        self.separator, self._make_key = separator, KeyMaker(separator, reserved=[RECORD_KEY])
        self._ancestors: set[int] = set()
        self._inside_unknown = self._budget = 0
        self._folder = ""

    def unpack(self, parsed: Parsed, folder: str, path: Path = ()) -> Any:
        """`folder` holds the records of the pickle's storages."""
        self._folder, self._budget = folder, _BASE_BUDGET + _BUDGET_PER_BYTE * parsed.size
        return self._visit(parsed.value, path)

    def _spend(self, size: int) -> None:
        self._budget -= _NODE_COST + size
        if self._budget < 0:
            raise ValueError(f"it expands more than {_BUDGET_PER_BYTE} times")

    def _label(self, path: Path) -> str:
        label = self.separator.join(map(str, path)) or "value"
        self._spend(len(label))
        return label

    def _leaf(self, call: Call, tensor: View | Array, path: Path, kind: str) -> Leaf:
        key = self._make_key((self._label(path),))
        self.tensors[key], self._calls[key] = tensor, call
        return Leaf(key, kind)

    def _omit(self, path: Path, description: str, is_tensor: bool = False) -> Unread:
        if is_tensor or not self._inside_unknown:
            self.omitted[self._label(path)] = description
        return Unread(description)

    def _carry(self, node: Call | Global, path: Path, value: Any) -> None:
        if not self._inside_unknown:
            self.carried[path] = Carried(
                node, self._label(path), [self._calls[leaf.key] for leaf in trees.leaves(value)]
            )

    def _omit_attributes(self, state: Any, path: Path) -> None:
        for part in state if type(state) is tuple else (state,):
            if isinstance(part, Call):
                for name in part.items[::2]:
                    self._omit((*path, name if type(name) is str else "?"), "an attribute stored on a tensor")

    def _visit(self, node: Any, path: Path) -> Any:
        if type(node) is Call and node.name in REBUILDERS and len(path) <= MAX_DEPTH:  # It holds no others.
            return self._object(node, path)
        size = (
            node.bit_length() // 8 if type(node) is int else len(node) if isinstance(node, str | bytes) else 0
        )
        self._spend(size)
        if type(node) in PLAIN:
            return node
        if isinstance(node, Global):
            if node.name.startswith("torch.") and node.name[6:] in DTYPE_NAMES:
                return Named("torch.dtype", node.name[6:])
            self._carry(node, path, None)
            return self._omit(path, f"a reference to {node.name}")
        if len(self._ancestors) > MAX_DEPTH or len(path) > MAX_DEPTH - bool(
            isinstance(node, list | tuple) and node
        ):
            raise ValueError(f"it nests deeper than {MAX_DEPTH} levels")
        if id(node) in self._ancestors:
            return self._omit(path, "a reference to a container that holds it")
        self._ancestors.add(id(node))
        if isinstance(node, Call):
            value = self._object(node, path)
        else:
            value = type(node)([self._visit(child, (*path, at)) for at, child in enumerate(node)])
        self._ancestors.remove(id(node))
        return value

    def _object(self, call: Call, path: Path) -> Any:
        name = call.name
        if name in REBUILDERS:
            try:
                return self._leaf(call, parse_view(call, self._folder), path, "torch")
            except UnknownDType as error:
                return self._omit(path, f"a tensor of {error}", is_tensor=True)
            except ValueError as error:
                raise ValueError(f"tensor {self._label(path)!r}: {error}") from None
        if name in _UNREAD_TENSORS:
            return self._omit(path, _UNREAD_TENSORS[name], is_tensor=True)
        if name in _MAPPINGS:
            return self._mapping(call, path)
        if name in _WRAPPERS and call.arguments:
            self._omit_attributes(call.arguments[3:4] if name.endswith("_with_state") else (), path)
            return self._visit(call.arguments[0], path)
        if name.startswith("__torch__.") and not name.startswith("__torch__.torch.classes."):
            return self._visit(call.state if call.state is not None else call.arguments, path)
        if (
            name in numpy_values.SCALARS | numpy_values.ARRAYS
            and (array := numpy_values.parse(call)) is not None
        ):
            self._spend(array.nbytes)
            return self._leaf(call, array, path, "numpy:scalar" if name in numpy_values.SCALARS else "numpy")
        if (data := numpy_values.as_bytes(call)) is not None:
            return self._visit(data, path)
        match name, call.arguments:
            case "torch._tensor._rebuild_from_type_v2", (_, Global(cls), (_, _, shape, *_), state) if (
                cls.endswith(".DTensor")
            ):
                if not self._opens_parts:
                    return self._omit(
                        path, "one rank's part of a DTensor (its folder opens the whole)", is_tensor=True
                    )
                fields = fields_of(state[-1] if type(state) is tuple else state)
                part = self._visit(fields.get("_local_tensor"), path)
                if isinstance(part, Leaf):
                    self.parts[part.key] = shape, fields.get("_spec")
                return part
            case "torch._tensor._rebuild_from_type_v2" | "torch._tensor._rebuild_from_type", (
                Global(f),
                _,
                tuple(given),
                state,
            ):
                self._omit_attributes(state, path)
                value = self._visit(Call(f, given), path)
                if isinstance(value, Leaf):
                    self._calls[value.key] = call
                return value
            case "builtins.complex", (float(real), float(imaginary)):
                return complex(real, imaginary)
            case "torch.device", (str(kind), *index) if all(type(number) is int for number in index):
                return Named(DEVICE_TEXT, self._visit(":".join([kind, *map(str, index[:1])]), path))
            case "torch.Size", ([*sizes],) if all(type(size) is int for size in sizes):
                return Named(name, self._visit(tuple(sizes), path))
            case "torch.torch_version.TorchVersion", (str(text),):
                return self._visit(text, path)
            case "builtins.set" | "builtins.frozenset", () | (list(),):
                members = [*(call.arguments[0] if call.arguments else ()), *call.items]
                if all(map(_is_simple, members)):
                    return (set if name == "builtins.set" else frozenset)(self._visit(members, path))
            case "argparse.Namespace", () if (
                isinstance(call.state, Call) and call.state.name == "builtins.dict"
            ):
                return BY_TAG["namespace"].rebuild(None, list(self._visit(call.state, path).items()))
            case _, parts if name.startswith("pathlib.") and all(type(part) is str for part in parts):
                if make := _PATHS.get(name.rpartition(".")[2]):
                    return make(*self._visit(parts, path))
        is_dict = call.adder.startswith("SETITEM") if call.items else name.endswith("Dict")
        if is_dict and not call.arguments and _state_names(call) <= set(filter(_is_simple, call.items[::2])):
            mapping = self._mapping(Call("builtins.dict", items=call.items), path)
            if not self._inside_unknown:
                self._carry(call, path, mapping)
                self.carried[path] = self.carried[path]._replace(items=mapping)
            return mapping
        return self._unknown(call, path)

    def _mapping(self, call: Call, path: Path) -> Any:
        items = call.items
        match call.arguments:
            case (Call(name="builtins.dict", items=given),):
                items = [*given, *items]
            case (list(pairs),):  # Python 2's OrderedDict.
                self._spend(len(pairs))
                items = [part for pair in pairs if isinstance(pair, list | tuple) for part in pair[:2]] + [
                    *items
                ]
        if len(items) % 2:
            raise ValueError("a dict has a key without a value")
        mapping = _MAPPINGS[call.name]()
        for number, (key, value) in enumerate(zip(items[::2], items[1::2], strict=True)):
            if type(key) is str:
                self._spend(len(key))
            elif _is_simple(key):
                key = self._visit(key, path)
            else:
                key = f"<key {number}>"
                self._omit((*path, key), "a dict key that is not a plain value")
            mapping[key] = self._visit(value, (*path, key))
        match call.state:
            case Call(items=["_metadata", metadata]) if isinstance(mapping, OrderedDict):
                versions = self._visit(metadata, (*path, "_metadata"))
                if trees.leaves(versions):
                    return OrderedDict(mapping, _metadata=versions)
                setattr(mapping, "_metadata", versions)  # noqa: B010
        return mapping

    def _unknown(self, call: Call, path: Path) -> Any:
        """Of an object whose class is never run, the tensors are all that has a meaning."""
        unread = self._omit(path, f"an object of class {call.name}")
        parts: list[Any] = [part for part in (call.state, call.arguments, call.items) if part]
        if call.items and all(isinstance(key, str) for key in call.items[::2]) and not len(call.items) % 2:
            parts[-1] = Call("builtins.dict", items=call.items)
        self._inside_unknown += 1
        found = [self._visit(part, path) for part in parts]
        self._inside_unknown -= 1
        pruned = [trees.transform(part, _only_leaves) for part in found if trees.leaves(part)]
        value = pruned[0] if len(pruned) == 1 else pruned or unread
        if (
            found
            and isinstance(found[0], dict)
            and isinstance(names := found[0].get("_non_persistent_buffers_set"), set)
        ):
            buffers = trees.children(found[0].get("_buffers")) or ()
            self.transient.update(
                leaf.key for name, leaf in buffers if name in names and isinstance(leaf, Leaf)
            )
        self._carry(call, path, value)
        return value


def _state_names(call: Call) -> set[Any]:
    """An object's attributes. A dict that offers its items as attributes has them there again."""
    if not isinstance(call.state, Call):
        return {None} if call.state else set()
    return {name if _is_simple(name) else None for name in call.state.items[::2]}


def _only_leaves(_: Path, value: Any) -> Any:
    return value if isinstance(value, Leaf) else DROP


def _is_simple(key: Any) -> bool:
    return type(key) in PLAIN or (
        type(key) is tuple and len(key) < 100 and all(type(part) in PLAIN for part in key)
    )
