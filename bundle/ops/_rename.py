import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace

from bundle._core.reporting import notify
from bundle._core.source import Source, Tree
from bundle._state.moving import moved
from bundle._state.record import ATTRIBUTES, OBJECT_GRAPH_KEY, RECORD_KEY, VARIABLE
from bundle._storage import Options
from bundle._tensorflow import object_graph
from bundle.ops._inputs import Input, as_source

_UNNAMED = re.compile(r"((.*/)?[Vv]ariable(_\d+)?)?")


def rename(
    source: Input,
    rules: Mapping[str, str] | Iterable[tuple[str, str]] = (),
    *,
    readable: bool = False,
    storage_options: Options = None,
) -> Source:
    """Apply each (regular expression, replacement) rule to every key, in order, as `re.sub` does.

    With `readable`, an object checkpoint's keys first become its variables' names.
    """
    source = as_source(source, storage_options)
    pairs = list(rules.items() if isinstance(rules, Mapping) else rules)
    unused = dict.fromkeys(old for old, _ in pairs)

    def apply(name: str) -> str:
        for old, new in pairs:
            try:
                name, count = re.subn(old, new, name)
            except (re.error, IndexError) as error:
                raise ValueError(
                    f"the rule {old!r} -> {new!r} is not a valid substitution: {error}"
                ) from None
            if count:
                unused.pop(old, None)
        return name

    names = _readable_names(source) if readable else {}
    renames = {key: apply(names.get(key, key)) for key in source._tensor_keys() if key != OBJECT_GRAPH_KEY}
    for old, new in renames.items():
        if new in ("", OBJECT_GRAPH_KEY, RECORD_KEY):
            raise ValueError(f"{old!r} would be renamed to {new!r}, which is reserved")
    graph = {OBJECT_GRAPH_KEY: OBJECT_GRAPH_KEY} if OBJECT_GRAPH_KEY in source else {}
    view = object_graph.edited(source, renames | graph)
    if tree := source._context.tree:
        view._context = replace(view._context, tree=Tree(moved(tree.root, renames, apply)))
    if unused:
        raise ValueError(f"the pattern {next(iter(unused))!r} matches nothing in {source._name}")
    return view


def _readable_names(source: Source) -> dict[str, str]:
    """A variable's own name if that tells it apart, and otherwise its path."""
    graph = object_graph.read(source)
    if graph is None:
        notify(f"{source._name} has no object graph, so its names stay as they are")
        return {}
    attributes = [attribute for node in graph.nodes for attribute in node.attributes]
    paths = {attribute.checkpoint_key: _plain_path(attribute.checkpoint_key) for attribute in attributes}
    uses = Counter(attribute.full_name for attribute in attributes if attribute.name == VARIABLE)
    owners = {path: key for key, path in paths.items()}
    tensors, names = object_graph.keys_by_attribute(graph, source._tensor_keys()), {}
    for attribute in attributes:
        prefix, name = attribute.checkpoint_key, attribute.full_name
        is_telling = uses[name] == 1 and owners.get(name, prefix) == prefix and not _UNNAMED.fullmatch(name)
        new = name if attribute.name == VARIABLE and is_telling else paths[prefix]
        names.update({key: new + key.removeprefix(prefix) for key in tensors[prefix]})
    return names


def _plain_path(key: str) -> str:
    path = key.removesuffix(ATTRIBUTES + VARIABLE).replace(ATTRIBUTES, "/").replace("/.OPTIMIZER_SLOT/", "/")
    return object_graph.unescape(path).lstrip("/") or "value"
