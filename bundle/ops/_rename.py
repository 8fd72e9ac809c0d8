import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cache

from bundle._checkpoint.load import Input, as_tensors
from bundle._core.batching import collector_paused
from bundle._core.reporting import notify
from bundle._core.source import Source
from bundle._core.tensors import Tensors
from bundle._state.graph import object_graph
from bundle._state.graph.variables import Variables
from bundle._state.names import GRAPH_ENDING
from bundle._state.record import ATTRIBUTES, OBJECT_GRAPH_KEY, RECORD_KEY
from bundle._state.remap import remap
from bundle._storage import Options
from bundle.ops._modules import as_state_dicts


def rename(
    source: Input,
    rules: Mapping[str, str] | Iterable[tuple[str, str]] = (),
    *,
    readable: bool = False,
    storage_options: Options = None,
) -> Source:
    """Apply each (regular expression, replacement) rule to every key, in order, as `re.sub` does.

    With `readable`, an object checkpoint's keys first become its variables' names, and a pickled
    torch module's those of its state dict.
    """
    return Source(rename_each([as_tensors(source, storage_options)], rules, readable)[0])


def rename_each(
    inputs: Sequence[Tensors], rules: Mapping[str, str] | Iterable[tuple[str, str]], readable: bool
) -> list[Tensors]:
    """A pattern need match in only one of them."""
    pairs = list(rules.items() if isinstance(rules, Mapping) else rules)
    unused, compiled = dict.fromkeys(old for old, _ in pairs), cache(re.compile)

    def apply(given: str) -> str:
        name = given
        if name != OBJECT_GRAPH_KEY:
            for old, new in pairs:
                try:
                    name, count = compiled(old).subn(new, name)
                    if not count and name.endswith(
                        GRAPH_ENDING
                    ):  # So that "$" also means the end of its path.
                        name, count = compiled(old).subn(new, name.removesuffix(GRAPH_ENDING))
                        name += GRAPH_ENDING
                except (re.error, IndexError) as error:
                    raise ValueError(
                        f"the rule {old!r} -> {new!r} is not a valid substitution: {error}"
                    ) from None
                if count:
                    unused.pop(old, None)
        if name != given and name in ("", OBJECT_GRAPH_KEY, RECORD_KEY):
            raise ValueError(f"{given!r} would be renamed to {name!r}, which is reserved")
        return name

    def with_paths(tensors: Tensors) -> Tensors:
        variables = Variables(tensors)
        paths = (
            [path for key in variables.known() for path in variables.paths(key)] if variables.graph else []
        )
        return remap(tensors, apply, new_paths=[(old, new) for old in paths if (new := apply(old)) != old])

    with collector_paused(sum(len(tensors.keys()) for tensors in inputs)):
        renamed = [
            remap(_readable(tensors), apply) if readable else with_paths(tensors) for tensors in inputs
        ]
    if unused:
        raise ValueError(f"the pattern {next(iter(unused))!r} matches nothing in {inputs[-1].name}")
    return list(renamed)


def _readable(tensors: Tensors) -> Tensors:
    if unpacked := as_state_dicts(tensors):
        return unpacked
    names = _readable_names(tensors)
    return remap(tensors, lambda name: names.get(name, name), moves=False)


def _readable_names(tensors: Tensors) -> dict[str, str]:
    """A variable's own name if that tells it apart, and otherwise its path."""
    object_graph.read(tensors)
    variables = Variables(tensors)
    if not (variables.graph or tensors.context.variables):
        notify(f"{tensors.name} has no object graph and no pickled module, so its names stay as they are")
        return {}
    paths = {key: _plain_path(key) for key in variables.known()}
    owners, uses = {path: key for key, path in paths.items()}, Counter(map(variables.name, paths))
    names = {key: variables.name(key) for key in paths}
    return {
        key: name if name and uses[name] == 1 and owners.get(name, key) == key else paths[key]
        for key, name in names.items()
    }


def _plain_path(key: str) -> str:
    path = key.removesuffix(GRAPH_ENDING).replace(ATTRIBUTES, "/").replace("/.OPTIMIZER_SLOT/", "/")
    return object_graph.unescape(path).lstrip("/") or "value"
