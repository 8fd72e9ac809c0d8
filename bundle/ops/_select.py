from collections.abc import Iterable
from fnmatch import fnmatchcase

from bundle._core.reporting import some
from bundle._core.source import Source
from bundle._state import tree as trees
from bundle._state.record import OBJECT_GRAPH_KEY
from bundle._state.tree import Leaf
from bundle._storage import Options
from bundle._tensorflow import object_graph
from bundle.ops._inputs import Input, as_source


def select(
    source: Input,
    *,
    include: str | Iterable[str] = (),
    exclude: str | Iterable[str] = (),
    storage_options: Options = None,
) -> Source:
    """Keep what matches any of `include`, or everything if that is empty, less what matches `exclude`.

    A pattern is a key, or a shell-style pattern for a whole key, in which `*` also crosses "/".
    The object graph stays, true to what is left, unless `exclude` gives its exact key.
    """
    source = as_source(source, storage_options)
    included, excluded = ([given] if isinstance(given, str) else list(given) for given in (include, exclude))
    keys = source._tensor_keys()
    terminals = trees.terminals(source._context.tree.root) if source._context.tree else ()
    paths = [trees.label(path) for path, value in terminals if not isinstance(value, Leaf)]
    names = {*keys, *paths, *source._context.omitted}
    wanted, unwanted = _matching(included, names, source), _matching(excluded, names, source)

    def keeps(name: str) -> bool:
        if name == OBJECT_GRAPH_KEY:
            return name not in excluded
        return name not in unwanted and (not included or name in wanted)

    return object_graph.edited(source, {key: key for key in keys if keeps(key)}, keeps)


def _matching(patterns: list[str], names: set[str], source: Source) -> set[str]:
    found: set[str] = set()
    for pattern in patterns:
        # A key such as `x[0]` stands for itself, and not for `x0`.
        matches = [pattern] if pattern in names else [name for name in names if fnmatchcase(name, pattern)]
        if not matches:
            raise ValueError(
                f"the pattern {pattern!r} matches nothing in {source._name}; "
                f"a pattern must match a whole key, such as {some(sorted(names), 3)}"
            )
        found.update(matches)
    return found
