from collections.abc import Iterable
from fnmatch import fnmatchcase

from bundle._core.reporting import some
from bundle._core.source import Source
from bundle._state import tree as trees
from bundle._state.record import OBJECT_GRAPH_KEY
from bundle._tf import object_graph
from bundle.ops._inputs import Input, as_source


def select(source: Input, *, include: str | Iterable[str] = (), exclude: str | Iterable[str] = ()) -> Source:
    """Keep what matches any of `include`, or everything if that is empty, less what matches `exclude`.

    A pattern is a key, or a shell-style pattern for a whole key, in which `*` also crosses "/".
    The object graph stays, true to what is left, unless `exclude` gives its exact key.
    """
    source = as_source(source)
    included, excluded = ([given] if isinstance(given, str) else list(given) for given in (include, exclude))
    keys = source._tensor_keys()
    names = {*keys, *trees.plain_values(source), *source._context.omitted}
    for pattern in (*included, *excluded):
        if not any(_matches(name, pattern, names) for name in names):
            raise ValueError(
                f"the pattern {pattern!r} matches nothing in {source._name}; "
                f"a pattern must match a whole key, such as {some(keys, 3)}"
            )

    def keeps(name: str) -> bool:
        if name == OBJECT_GRAPH_KEY:
            return name not in excluded
        is_included = not included or any(_matches(name, pattern, names) for pattern in included)
        return is_included and not any(_matches(name, pattern, names) for pattern in excluded)

    return object_graph.edited(source, {key: key for key in keys if keeps(key)}, keeps)


def _matches(name: str, pattern: str, names: set[str]) -> bool:
    """A key such as `x[0]` stands for itself, and not for `x0`."""
    return name == pattern if pattern in names else fnmatchcase(name, pattern)
