"""libtorch's OutputArchive: a TorchScript module that has attributes and no methods."""

import os
import re
from collections.abc import Callable, Mapping
from typing import IO, Any, NamedTuple

from bundle._checkpoint.destination import sole_destination
from bundle._core.errors import UnsupportedTypeError
from bundle._formats.torch import emit as pickles
from bundle._formats.torch.dtypes import STORAGES
from bundle._formats.torch.emit import Pickled
from bundle._formats.zip_writer import ZipWriter
from bundle._frameworks import adapter_for
from bundle._state.memory import MemoryTensors, describe
from bundle._state.tree import MAX_DEPTH
from bundle._storage import Options, WriteFile, resolve
from bundle._storage.commit import replacing
from bundle._storage.stream import CallbackWriteFile

_SCALARS = {type(None): "NoneType", bool: "bool", int: "int", float: "float", complex: "complex", str: "str"}


class _Entry(NamedTuple):
    value: Any
    kind: str


class OutputArchive:
    """Collects values for a file that libtorch's InputArchive and `torch.jit.load` open.

    It keeps references, so tensors and nested archives are saved as they are at `save_to`.
    """

    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}

    def write(self, key: str, value: Any, is_buffer: bool = False) -> None:
        """Add a tensor, a plain value or another archive. A tensor is a parameter unless `is_buffer`."""
        if not isinstance(key, str):
            raise TypeError(f"a key must be a str, not {key!r}")
        if isinstance(value, OutputArchive):
            kind = "nested archive"
        else:
            kind = _Module().add_value(key, value)[0]
            if kind == "Tensor":
                kind = "buffer" if is_buffer else "parameter"
        if is_buffer and kind != "buffer":
            raise ValueError(f"the key {key!r}: only a tensor can be a buffer")
        if key in self._entries and self._entries[key].kind != kind:
            raise ValueError(
                f"the key {key!r} was written as {self._entries[key].kind}, and cannot become {kind}"
            )
        self._entries[key] = _Entry(value, kind)

    def compilation_unit(self) -> dict[str, str]:
        """The source of each class that `save_to` would write, by qualified name, the root first."""
        module = _Module()
        module.add_archive(self)
        return module.classes

    def save_to(
        self,
        target: str | os.PathLike[str] | IO[bytes] | Callable[[bytes], Any],
        *,
        durable: bool = True,
        storage_options: Options = None,
    ) -> None:
        """Write to a path, atomically; to a binary stream; or to a function that takes bytes."""
        module = _Module()
        pickled = module.add_archive(self)[1]
        if isinstance(target, str | os.PathLike):
            with replacing(sole_destination(resolve(target, storage_options), "torch"), durable) as file:
                module.write(file, pickled)
        else:
            module.write(CallbackWriteFile(target if callable(target) else target.write), pickled)


class _Module:
    """The classes and tensors of one file. Adding a value gives its TorchScript type and its pickle."""

    def __init__(self) -> None:
        self.classes: dict[str, str] = {}
        self._tensors: dict[str, Any] = {}

    def add_archive(self, archive: OutputArchive, depth: int = 0) -> tuple[str, Pickled]:
        if depth > MAX_DEPTH:
            raise ValueError(f"an archive contains itself, or nests deeper than {MAX_DEPTH} levels")
        name = f"__torch__.___torch_mangle_{len(self.classes) - 1}.Module" if depth else "__torch__.Module"
        self.classes[name] = ""
        lines, attributes = ["class Module(Module):"], {}
        for kind in ("parameter", "buffer"):
            keys = "".join(
                f"{_quoted(key)}, " for key, entry in archive._entries.items() if entry.kind == kind
            )
            lines.append(f"  __{kind}s__ = [{keys}]")
        lines.append("  __annotations__ = []")
        for key, (value, _) in archive._entries.items():
            nested = isinstance(value, OutputArchive)
            annotation, attributes[key] = (
                self.add_archive(value, depth + 1) if nested else self.add_value(key, value)
            )
            # Always quoted: as a bare name, a key such as `class` makes a file that libtorch cannot reopen.
            lines.append(f"  __annotations__[{_quoted(key)}] = {annotation}")
        self.classes[name] = "\n".join(lines) + "\n"
        return name, pickles.instance(name, attributes)

    def add_value(self, key: str, value: Any, depth: int = 0) -> tuple[str, Pickled]:
        if depth > MAX_DEPTH:
            raise ValueError(
                f"the key {key!r}: its value contains itself, or nests deeper than {MAX_DEPTH} levels"
            )
        if type(value) in _SCALARS:
            if isinstance(value, int) and not -(1 << 63) <= value < 1 << 63:
                raise UnsupportedTypeError(f"the key {key!r}: TorchScript's integers have 64 bits")
            return _SCALARS[type(value)], pickles.emit(value)
        if adapter_for(value):
            info, number = describe(key, value), len(self._tensors)
            if info.dtype_name not in STORAGES:
                raise UnsupportedTypeError(f"the key {key!r}: torch has no dtype {info.dtype_name}")
            self._tensors[str(number)] = value
            return "Tensor", pickles.tensor(info, number, True, bool(getattr(value, "requires_grad", False)))
        if not isinstance(value, tuple | list | Mapping):
            raise UnsupportedTypeError(
                f"the key {key!r}: TorchScript cannot hold a {type(value).__name__} here"
            )
        members = [
            self.add_value(key, v, depth + 1)
            for v in (value.values() if isinstance(value, Mapping) else value)
        ]
        types, values = [annotation for annotation, _ in members], [pickled for _, pickled in members]
        if isinstance(value, tuple):
            return f"Tuple[{', '.join(types) or '()'}]", pickles.emit(tuple(values))
        annotation, container = f"List[{_common(key, types)}]", pickles.emit(values)
        if isinstance(value, Mapping):
            key_type = _common(key, [self.add_value(key, name, depth + 1)[0] for name in value] or ["str"])
            if key_type not in ("str", "int", "float", "bool"):
                raise UnsupportedTypeError(f"the key {key!r}: a TorchScript dict cannot have {key_type} keys")
            annotation = f"Dict[{key_type}, {_common(key, types)}]"
            container = pickles.emit(dict(zip(value, values, strict=True)))
        return annotation, pickles.call("torch.jit._pickle.restore_type_tag", container, annotation)

    def write(self, file: WriteFile, pickled: Pickled) -> None:
        archive = ZipWriter(file, "archive/")
        archive.add_tensors(
            MemoryTensors(self._tensors),
            list(self._tensors),
            map("data/{}".format, range(len(self._tensors))),
        )
        archive.add("data.pkl", pickles.document(pickled))
        for name, source in self.classes.items():
            archive.add("code/" + name.removesuffix(".Module").replace(".", "/") + ".py", source.encode())
        archive.add("constants.pkl", pickles.document(pickles.emit(())))
        archive.add("version", b"3\n")
        archive.add("byteorder", b"little")
        archive.add(".data/serialization_id", archive.serialization_id())
        archive.finish()


def _common(key: str, types: list[str]) -> str:
    distinct = set(types) - {"NoneType"}
    if len(distinct) > 1:
        raise UnsupportedTypeError(f"the key {key!r}: a list or dict holds one type, not {sorted(distinct)}")
    common = distinct.pop() if distinct else "Tensor"
    return f"Optional[{common}]" if "NoneType" in types else common


def _quoted(key: str) -> str:
    """TorchScript's string literals take octal escapes, but not hexadecimal ones."""
    return '"' + re.sub(rb"[^\w ./-]", lambda match: b"\\%03o" % match[0][0], key.encode()).decode() + '"'
