"""A TorchScript file's methods: their source, and the bytecode of lite-interpreter files."""

from dataclasses import dataclass, replace
from typing import Any

from bundle._core.errors import UnsupportedError
from bundle._core.tensors import expect_affordable
from bundle._formats.torch.unpickle import Call, Parsed
from bundle._formats.torch.values import Unpacker
from bundle._formats.torch.views import View, read_view
from bundle._formats.torch.zip_reader import Archive, parse_record
from bundle._frameworks.base import Named
from bundle._state import tree as trees
from bundle._storage import Options
from bundle.pytorch._signatures import ArgumentDef, methods_in
from bundle.pytorch._stream_reader import PathOrFile, open_file

_BYTECODE_VERSIONS = range(4, 9)


@dataclass(frozen=True, eq=False)
class Code:
    """One method. The fields from `instructions` on are None unless the file holds its bytecode."""

    name: str
    source: str
    arguments: tuple[ArgumentDef, ...]
    returns: str
    instructions: tuple[tuple[str, int, int], ...] | None = None
    operators: tuple[str, ...] | None = None
    constant_table: tuple[Any, ...] | None = None
    type_table: tuple[str, ...] | None = None
    register_size: int | None = None
    op_to_num_specified_args: dict[str, int] | None = None

    @property
    def num_inputs(self) -> int:
        """`self` counts."""
        return len(self.arguments)

    @property
    def num_outputs(self) -> int:
        """A saved method returns one value, which may be a tuple or None."""
        return 1 if self.returns else 0


def methods(path: PathOrFile, *, storage_options: Options = None) -> dict[str, Code]:
    """The root module's methods by name, followed by those of other classes by qualified name."""
    archive = Archive(open_file(path, storage_options))
    if archive.find("constants.pkl") is None:
        raise UnsupportedError(f"{archive.file.name} is not a TorchScript file, so it holds no code")
    found: dict[str, Code] = {}
    try:
        values = _unpacked(archive, parse_record(archive, "constants.pkl"), "constants/")
        constants = {f"CONSTANTS.c{number}": value for number, value in enumerate(values)}
        for record in archive.records.values():
            if record.name.startswith("code/") and record.name.endswith(".py"):
                module = record.name.removeprefix("code/").removesuffix(".py").replace("/", ".")
                for defined in methods_in(archive.read(record).decode(), constants):
                    name = f"{module}.{defined.name}"
                    found[name] = Code(*defined._replace(name=name))
        for method in _bytecode(archive):
            match method:
                case (str(name), tuple(table), *_) if name in found:
                    found[name] = _with_bytecode(found[name], table)
                case _:
                    raise ValueError("its bytecode holds a method that its source lacks")
        root = parse_record(archive, "data.pkl").value
    except ValueError as error:
        raise archive.file.damaged(f"its code cannot be read: {error}") from None
    prefix = f"{root.name}." if isinstance(root, Call) else "."
    sources = {name.removeprefix(prefix): code for name, code in found.items() if name.startswith(prefix)}
    return sources | {name: code for name, code in found.items() if not name.startswith(prefix)}


def _bytecode(archive: Archive) -> Any:
    if archive.find("bytecode.pkl") is None:
        return ()
    parsed = parse_record(archive, "bytecode.pkl")
    if not (isinstance(parsed.value, tuple) and parsed.value and type(parsed.value[0]) is int):
        raise ValueError("its bytecode has no version")
    if parsed.value[0] not in _BYTECODE_VERSIONS:
        raise UnsupportedError(f"{archive.file.name}: only bytecode of versions 4 to 8 is read")
    return _unpacked(archive, parsed, "bytecode/" if parsed.value[0] == 4 else "constants/")[1:]


def _unpacked(archive: Archive, parsed: Parsed, folder: str) -> Any:
    """A pickled tuple, with its tensors as arrays."""
    if not isinstance(parsed.value, tuple):
        raise ValueError("its constants are not a tuple")
    unpacker = Unpacker(".")
    root = unpacker.unpack(parsed, folder)
    total = sum(tensor.nbytes for tensor in unpacker.tensors.values())
    expect_affordable(archive.file.name, total, archive.file.size)

    def values(leaf: Any) -> Any:
        if not isinstance(leaf, trees.Leaf):
            return leaf.value if isinstance(leaf, Named) else leaf
        tensor = unpacker.tensors[leaf.key]
        return (
            read_view(archive, tensor, leaf.key, archive.is_big_endian())
            if isinstance(tensor, View)
            else tensor
        )

    return trees.map_terminals(root, values)


def _with_bytecode(code: Code, table: tuple[Any, ...]) -> Code:
    try:
        fields = dict(table)
        names = tuple(
            f"{name}.{overload}" if overload else f"{name}" for name, overload, *_ in fields["operators"]
        )
        counts: dict[str, int] = {}
        for name, (_, _, *count) in zip(names, fields["operators"], strict=True):
            if count:  # Bytecode before version 6 has none.
                counts[name] = max(counts.get(name, -1), int(count[0]))
        return replace(
            code,
            instructions=tuple((str(opcode), int(x), int(n)) for opcode, x, n in fields["instructions"]),
            operators=names,
            constant_table=tuple(fields["constants"]),
            type_table=tuple(map(str, fields["types"])),
            register_size=int(fields["register_size"]),
            op_to_num_specified_args=counts if counts or not names else None,
        )
    except (TypeError, KeyError, OverflowError):
        raise ValueError(f"the bytecode of {code.name} is malformed") from None
