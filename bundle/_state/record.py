"""The stored form of a tree: versioned JSON. docs/format.md describes it."""

import base64
import json
import math
import struct
from collections import Counter, OrderedDict
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from bundle._core.errors import CorruptError, UnsupportedError
from bundle._core.reporting import some
from bundle._core.source import Tree
from bundle._state import tree as trees
from bundle._state.tree import MAX_DEPTH, Leaf

RECORD_KEY = "_TENSORBUNDLE_STATE"
OBJECT_GRAPH_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"
ATTRIBUTES, VARIABLE = "/.ATTRIBUTES/", "VARIABLE_VALUE"  # Together they end a variable's key in that graph.

_VERSION = 1
MAX_FIELDS = 1000  # Python compiles a constructor for each named tuple class.
_MAPPINGS: dict[str, Any] = {"dict": dict, "ordered_dict": OrderedDict, "counter": Counter}


class Record(NamedTuple):
    root: Any
    metrics: Mapping[str, float] | None = None  # Present, if only empty, when a manager wrote the step.


def encode(record: Record) -> bytes:
    document = {"version": _VERSION, "tree": _encode(record.root)}
    if record.metrics is not None:
        document["metrics"] = _encode(dict(record.metrics))
    return json.dumps(document, ensure_ascii=False, separators=(",", ":")).encode(errors="surrogatepass")


def decode(data: bytes, where: str) -> Record:
    try:
        document = json.loads(data.decode(errors="surrogatepass"))
        if document["version"] != _VERSION:
            raise UnsupportedError(
                f"{where}: its nested state has format version {document['version']!r}; upgrade tensorbundle"
            )
        metrics = None
        if "metrics" in document:
            metrics = {name: float(value) for name, value in _decode(document["metrics"], 0).items()}
        return Record(_decode(document["tree"], 0), metrics)
    except (
        ValueError,
        TypeError,
        KeyError,
        AttributeError,
        OverflowError,
        RecursionError,
        SyntaxError,
    ) as error:
        raise CorruptError(f"{where}: the nested-state record {RECORD_KEY!r} is malformed: {error}") from None


def reconcile(root: Any, keys: Collection[str], where: str) -> Tree:
    """The tree of a file with these tensors. Ones that it does not mention join it at the top."""
    mentioned = {leaf.key for leaf in trees.leaves(root)}
    if missing := sorted(mentioned.difference(keys)):
        raise CorruptError(f"{where}: its nested state names tensors that it lacks: {some(missing)}")
    if extra := [key for key in keys if key not in mentioned and key != OBJECT_GRAPH_KEY]:
        if not isinstance(root, Mapping) or any(key in root for key in extra):
            raise CorruptError(f"{where}: its nested state has no place for the tensors {some(extra)}")
        root = trees.rebuild(root, [*root.items(), *((key, Leaf(key)) for key in extra)])
    return Tree(root)


def _encode(node: Any) -> Any:
    if isinstance(node, Leaf):
        return {"tensor": [node.key, node.kind]}
    if isinstance(node, int) and node.bit_length() > 53:
        return {"int": hex(node)}
    if isinstance(node, float) and not math.isfinite(node):
        return {"float": struct.pack(">d", node).hex()}
    if isinstance(node, complex):
        return {"complex": [_encode(node.real), _encode(node.imag)]}
    if isinstance(node, bytes):
        return {"bytes": base64.b64encode(node).decode()}
    if isinstance(node, Mapping):
        pairs = [[_encode(key), _encode(value)] for key, value in node.items()]
        if metadata := getattr(node, "_metadata", None):
            return {"state_dict": [pairs, _encode(metadata)]}
        return {next(tag for tag, cls in reversed(_MAPPINGS.items()) if isinstance(node, cls)): pairs}
    if isinstance(node, list | tuple):
        values = [_encode(value) for value in node]
        if trees.is_named_tuple(node):
            fields = [field for field, _ in trees.children(node) or ()]
            return {"named_tuple": [trees.origin(node), type(node).__name__, fields, values]}
        return values if isinstance(node, list) else {"tuple": values}
    return node


def _decode(node: Any, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise ValueError(f"it nests deeper than {MAX_DEPTH} levels")
    if isinstance(node, list):
        return [_decode(value, depth + 1) for value in node]
    if not isinstance(node, dict):
        return node
    ((tag, body),) = node.items()
    match tag, body:
        case "tensor", [str(key), str(kind)]:
            return Leaf(key, kind)
        case "int", str():
            return int(body, 16)
        case "float", str() if len(packed := bytes.fromhex(body)) == 8:
            return struct.unpack(">d", packed)[0]
        case "complex", [real, imaginary]:
            return complex(_decode(real, depth), _decode(imaginary, depth))
        case "bytes", str():
            return base64.b64decode(body, validate=True)
        case "tuple", list():
            return tuple(_decode(body, depth))
        case "named_tuple", [str(module), str(name), list(fields), list(values)] if len(fields) <= MAX_FIELDS:
            return trees.stand_in(module, name, tuple(fields), _decode(values, depth))
        case "state_dict", [pairs, metadata]:
            ordered = _decode({"ordered_dict": pairs}, depth)
            ordered._metadata = _decode(metadata, depth + 1)
            return ordered
        case _, list() if tag in _MAPPINGS:
            return _MAPPINGS[tag]({_decode(key, depth + 1): _decode(value, depth + 1) for key, value in body})
    raise ValueError(f"it holds an unknown or misshapen {tag!r} node")
