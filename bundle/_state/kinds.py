"""Every kind of node that a tree may hold: how to take it apart, record it and put it back.

docs/format.md lists the tags. A decoder raises ValueError, TypeError or the like for a misshapen body.
"""

import base64
import io
import struct
import sys
from collections import Counter, OrderedDict, namedtuple
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from math import isfinite
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple

from bundle._frameworks.base import Named

MAX_FIELDS = 1000  # Python compiles a constructor for each named tuple class.
Items = list[tuple[Any, Any]]
Coder = Callable[[Any], Any]


class Leaf(NamedTuple):
    """Stands for a tensor."""

    key: str
    kind: str = "numpy"


@dataclass(frozen=True)
class Unread:
    """In a reader's tree, a value that cannot be read."""

    what: str


@dataclass(frozen=True)
class Kind:
    tag: str
    owns: Callable[[Any], bool]  # Must depend only on the node's type.
    encode: Callable[[Any, Coder], Any]  # To the body of its tag, given the encoder of its children.
    decode: Callable[[Any, Coder], Any]
    children: Callable[[Any], Items] | None = None  # None for a value, which is kept or dropped whole.
    rebuild: Callable[[Any, Items], Any] = lambda like, _: like  # A new one like that, with these children.
    assign: Callable[[Any, Items], None] | None = None  # Changes one in place, if it can be changed.
    version: int = 1  # Of the first record that could hold it.
    is_bare: Callable[[Any], bool] = lambda _: False  # Whether JSON's own form says it all.


def _expect(body: Any, *types: type) -> Any:
    """The body, if it is of that type; or, given several, a list of such members."""
    members = body if len(types) > 1 and type(body) is list else [body]
    if tuple(map(type, members)) != types:
        raise ValueError("it holds a misshapen node")
    return body


def is_named_tuple(node: object) -> bool:
    return (
        isinstance(node, tuple)
        and hasattr(node, "_fields")
        and hasattr(node, "_make")
        and type(node) is not Leaf
    )


def origin(named_tuple: Any) -> str:
    """The module that defined its class."""
    return str(getattr(named_tuple, "_origin", type(named_tuple).__module__))


@lru_cache(maxsize=1024)
def _stand_in_class(module: str, name: str, fields: tuple[str, ...]) -> Any:
    make_class: Any = namedtuple  # It refuses any name that is not an identifier.
    cls = make_class(name, fields, rename=True)
    cls._origin = module
    cls.__reduce__ = lambda self: (stand_in, (module, name, fields, tuple(self)))
    return cls


def stand_in(module: str, name: str, fields: tuple[str, ...], values: Iterable[Any]) -> Any:
    """A named tuple like the one that was saved, whose own class is never imported."""
    return _stand_in_class(module, name, fields)._make(values)


def _decode_named_tuple(body: Any, decode: Coder) -> Any:
    module, name, fields, values = _expect(body, str, str, list, list)
    if len(fields) > MAX_FIELDS:
        raise ValueError(f"a named tuple has more than {MAX_FIELDS} fields")
    return stand_in(module, name, tuple(fields), map(decode, values))


def _ordered(like: Any, items: Items) -> Any:
    ordered: Any = OrderedDict(items)
    if metadata := getattr(like, "_metadata", None):  # torch keeps its modules' versions here.
        ordered._metadata = metadata
    return ordered


def _decode_state_dict(body: Any, decode: Coder) -> Any:
    pairs, metadata = body
    ordered: Any = OrderedDict(_decode_pairs(pairs, decode))
    ordered._metadata = decode(metadata)
    return ordered


def _encode_pairs(node: Any, encode: Coder) -> Any:
    return [[encode(key), encode(value)] for key, value in node.items()]


def _decode_pairs(body: Any, decode: Coder) -> dict[Any, Any]:
    return {key if type(key) is str else decode(key): decode(value) for key, value in _expect(body, list)}


def _set_items(node: Any, items: Items) -> None:
    for key, value in items:
        node[key] = value


def _mapping(tag: str, cls: Any, owned: Any, rebuild: Any = None) -> Kind:
    return Kind(
        tag,
        lambda node: isinstance(node, owned),
        _encode_pairs,
        lambda body, decode: cls(_decode_pairs(body, decode)),
        lambda node: list(node.items()),
        rebuild or (lambda _, items: cls(dict(items))),
        _set_items,
    )


def _sequence(tag: str, cls: Any, **more: Any) -> Kind:
    return Kind(
        tag,
        lambda node: isinstance(node, cls),
        lambda node, encode: list(map(encode, node)),
        lambda body, decode: cls(map(decode, _expect(body, list))),
        lambda node: list(enumerate(node)),
        lambda _, items: cls([value for _, value in items]),
        **more,
    )


def _set(cls: Any) -> Kind:
    return Kind(
        cls.__name__,
        lambda node: isinstance(node, cls),
        lambda node, encode: sorted(map(encode, node), key=repr),  # So that equal sets give equal bytes.
        lambda body, decode: cls(map(decode, _expect(body, list))),
        version=2,
    )


def _namespace(items: Iterable[tuple[Any, Any]]) -> Any:
    from argparse import Namespace

    made = Namespace()
    vars(made).update(items)
    return made


def _path_flavour(node: PurePath) -> str:
    return "native" if isinstance(node, Path) else "windows" if isinstance(node, PureWindowsPath) else "posix"


_PATHS = {"native": Path, "posix": PurePosixPath, "windows": PureWindowsPath}

# The first that owns a node is its kind.
KINDS = (
    Kind(
        "tensor",
        lambda n: type(n) is Leaf,
        lambda n, _: list(n),
        lambda b, _: Leaf._make(_expect(b, str, str)),
    ),
    Kind(
        "",
        lambda n: n is None or type(n) in (bool, str),
        lambda n, _: n,
        lambda b, _: b,
        is_bare=lambda _: True,
    ),
    Kind(
        "int",
        lambda n: type(n) is int,
        lambda n, _: hex(n) if n.bit_length() > 53 else n,
        lambda b, _: int(b, 16),
        is_bare=lambda n: n.bit_length() <= 53,
    ),
    Kind(
        "float",
        lambda n: type(n) is float,
        lambda n, _: n if isfinite(n) else struct.pack(">d", n).hex(),
        lambda b, _: struct.unpack(">d", bytes.fromhex(b))[0],
        is_bare=isfinite,
    ),
    Kind(
        "complex",
        lambda n: type(n) is complex,
        lambda n, e: [e(n.real), e(n.imag)],
        lambda b, d: complex(*map(d, _expect(b, list))),
    ),
    Kind(
        "bytes",
        lambda n: type(n) is bytes,
        lambda n, _: base64.b64encode(n).decode(),
        lambda b, _: base64.b64decode(b, validate=True),
    ),
    _mapping("counter", Counter, Counter),
    _mapping("ordered_dict", OrderedDict, OrderedDict, _ordered),
    # An ordered dict that has torch's `_metadata`. The record picks this tag, which no type tells.
    Kind(
        "state_dict", lambda _: False, lambda n, e: [_encode_pairs(n, e), e(n._metadata)], _decode_state_dict
    ),
    _mapping("dict", dict, Mapping),
    _sequence("list", list, assign=_set_items, is_bare=lambda _: True),
    Kind(
        "named_tuple",
        is_named_tuple,
        lambda n, e: [origin(n), type(n).__name__, list(n._fields), list(map(e, n))],
        _decode_named_tuple,
        lambda n: list(zip(n._fields, n, strict=True)),
        lambda like, items: like._make([value for _, value in items]),
    ),
    _sequence("tuple", tuple),
    _set(set),
    _set(frozenset),
    Kind(
        "path",
        lambda n: isinstance(n, PurePath),
        lambda n, _: [_path_flavour(n), n.as_posix()],
        lambda b, _: _PATHS[b[0]](_expect(b, str, str)[1]),
        version=2,
    ),
    Kind(
        "namespace",
        lambda n: isinstance(n, getattr(sys.modules.get("argparse"), "Namespace", ())),
        lambda n, e: _encode_pairs(vars(n), e),
        lambda b, d: _namespace(_decode_pairs(b, d).items()),
        lambda n: list(vars(n).items()),
        lambda _, items: _namespace(items),
        lambda n, items: vars(n).update(items),
        version=2,
    ),
    Kind(
        "stream",
        lambda n: isinstance(n, io.BytesIO),
        lambda n, _: base64.b64encode(n.getvalue()).decode(),
        lambda b, _: io.BytesIO(base64.b64decode(b, validate=True)),
        version=2,
    ),
    Kind(
        "named",
        lambda n: type(n) is Named,
        lambda n, e: [n.kind, e(n.value)],
        lambda b, d: Named(_expect(b[0], str), d(b[1])),
        version=2,
    ),
)
BY_TAG = {kind.tag: kind for kind in KINDS if kind.tag}
_by_type: dict[type, Kind | None] = {}


def kind_of(node: Any) -> Kind | None:
    try:
        return _by_type[type(node)]
    except KeyError:
        if len(_by_type) > 4096:
            _by_type.clear()
        return _by_type.setdefault(type(node), next((kind for kind in KINDS if kind.owns(node)), None))
