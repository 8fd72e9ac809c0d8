"""The stored form of a tree: versioned JSON. docs/format.md describes it."""

import json
import struct
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from bundle._core.batching import collector_paused
from bundle._core.errors import CorruptError, UnsupportedError
from bundle._core.reporting import listed
from bundle._core.roles import Role
from bundle._core.tensors import Context, Tree
from bundle._state import tree as trees
from bundle._state.kinds import BY_TAG, kind_of
from bundle._state.tree import BYTES, MAX_DEPTH, Leaf

RECORD_KEY = "_TENSORBUNDLE_STATE"
RANKS_KEY = "_TENSORBUNDLE_RANKS"  # At the top of a tree: what differed between ranks.
OBJECT_GRAPH_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"
ATTRIBUTES, VARIABLE = "/.ATTRIBUTES/", "VARIABLE_VALUE"  # Together they end a variable's key in that graph.

SAVE_COUNTER_KEY = "save_counter" + ATTRIBUTES + VARIABLE  # A step that has a graph gives its number here.
LATEST_VERSION = 2
_VARIABLES = "variables.v1"
_KINDS_OF_VERSION_2 = (BYTES, "jax:weak")
_MALFORMED = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    OverflowError,
    RecursionError,
    SyntaxError,
    struct.error,
)


class Record(NamedTuple):
    root: Any
    metrics: Mapping[str, float] = {}
    is_step: bool = False  # Whether a manager wrote it, and so may delete it.
    folded: tuple[str, ...] = ()
    variables: Mapping[str, tuple[str, str]] = {}


def of_context(context: Context, has_ties: bool = False, is_step: bool = False) -> bytes:
    assert context.tree is not None
    return encode(Record(context.tree.root, context.metrics, is_step, context.folded), has_ties)


def encode(record: Record, has_ties: bool = False) -> bytes:
    """Uses the lowest version that can hold it, so that older releases read whatever they can."""
    version = 2 if has_ties else 1  # A reader of version 1 takes entries that share their bytes for damage.

    def encoded(node: Any) -> Any:
        nonlocal version
        if type(node) is str:
            return node
        if type(node) is Leaf and node[1] not in _KINDS_OF_VERSION_2:
            return {"tensor": node}
        kind = kind_of(node)
        assert kind is not None
        if kind.tag == "ordered_dict" and getattr(node, "_metadata", None):
            kind = BY_TAG["state_dict"]
        if kind.version > 1 or type(node) is Leaf:
            version = 2
        body = kind.encode(node, encoded)
        return body if kind.is_bare(node) else {kind.tag: body}

    document = {"tree": encoded(record.root)}
    if record.is_step or record.metrics:
        document["metrics" if record.is_step else "copied_metrics"] = encoded(dict(record.metrics))
    if record.folded:
        document["folded"] = list(record.folded)
    if record.variables:
        document[_VARIABLES] = record.variables
    text = json.dumps({"version": version, **document}, ensure_ascii=False, separators=(",", ":"))
    return text.encode(errors="surrogatepass")


def decode(data: bytes, where: str) -> Record:
    try:
        with collector_paused(len(data) // 100):
            document = json.loads(data.decode(errors="surrogatepass"))
            if document["version"] not in range(1, LATEST_VERSION + 1):
                raise UnsupportedError(
                    f"{where}: its nested state has format version {document['version']!r}; upgrade "
                    f"tensorbundle"
                )
            stored = _DECODERS[0](document.get("metrics") or document.get("copied_metrics", {"dict": []}))
            metrics = {name: float(value) for name, value in stored.items()}
            return Record(
                _DECODERS[0](document["tree"]),
                metrics,
                "metrics" in document,
                tuple(map(str, document.get("folded", ()))),
                {
                    key: (str(name), role and Role(role))
                    for key, (name, role) in document.get(_VARIABLES, {}).items()
                },
            )
    except _MALFORMED as error:
        raise CorruptError(f"{where}: the nested-state record {RECORD_KEY!r} is malformed: {error}") from None


def reconcile(root: Any, keys: Collection[str], where: str) -> Tree:
    """The tree of a file with these tensors. Ones that it does not mention join it at the top."""
    mentioned = {leaf.key for leaf in trees.leaves(root)}
    if missing := sorted(mentioned.difference(keys)):
        raise CorruptError(f"{where}: its nested state names tensors that it lacks: {listed(missing)}")
    if extra := [
        key for key in keys if key not in mentioned and key not in (OBJECT_GRAPH_KEY, SAVE_COUNTER_KEY)
    ]:
        if not isinstance(root, Mapping) or any(key in root for key in extra):
            raise CorruptError(f"{where}: its nested state has no place for the tensors {listed(extra)}")
        root = trees.rebuild(root, [*root.items(), *((key, Leaf(key)) for key in extra)])
    return Tree(root)


def common_metrics(inputs: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """A result of several inputs keeps each metric on which all the inputs that have it agree."""
    pairs = {(name, repr(value)): value for metrics in inputs for name, value in metrics.items()}
    counts = Counter(name for name, _ in pairs)
    return {name: value for (name, _), value in pairs.items() if counts[name] == 1}


def _decoder(depth: int) -> Any:
    def decoded(node: Any) -> Any:
        if depth > MAX_DEPTH:
            raise ValueError(f"it nests deeper than {MAX_DEPTH} levels")
        if type(node) is list:
            return list(map(_DECODERS[depth + 1], node))
        if type(node) is not dict:
            return node
        ((tag, body),) = node.items()
        if tag not in BY_TAG:
            raise ValueError(f"it holds an unknown {tag!r} node")
        # The parts of a complex number are not a level of the state.
        return BY_TAG[tag].decode(body, _DECODERS[depth + (tag != "complex")])

    return decoded


_DECODERS = [_decoder(depth) for depth in range(MAX_DEPTH + 2)]
