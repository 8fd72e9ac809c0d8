import re
from collections.abc import Collection, Iterable, Sequence
from fnmatch import translate

from bundle._checkpoint.load import Input, as_tensors
from bundle._core.reporting import listed
from bundle._core.source import Source
from bundle._core.tensors import Tensors
from bundle._state.names import GRAPH_ENDING, all_names
from bundle._state.record import OBJECT_GRAPH_KEY
from bundle._state.remap import remap
from bundle._storage import Options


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
    return Source(select_each([as_tensors(source, storage_options)], include, exclude)[0])


def select_each(
    inputs: Sequence[Tensors], include: str | Iterable[str], exclude: str | Iterable[str]
) -> list[Tensors]:
    """A pattern need match in only one of them."""
    included, excluded = ([given] if isinstance(given, str) else list(given) for given in (include, exclude))
    names = {name for tensors in inputs for name in all_names(tensors)}
    wanted, unwanted = (matching(patterns, names, inputs[-1]) for patterns in (included, excluded))

    def keeps(name: str) -> bool:
        if name == OBJECT_GRAPH_KEY:
            return name not in excluded
        return name not in unwanted and (not included or name in wanted)

    return [remap(tensors, lambda name: name if keeps(name) else None) for tensors in inputs]


def matching(patterns: Iterable[str], names: Collection[str], tensors: Tensors) -> set[str]:
    found: set[str] = set()
    for pattern in patterns:
        fits = re.compile(translate(pattern)).match
        # A key such as `x[0]` stands for itself, and not for `x0`.
        matches = [name for name in (pattern, pattern + GRAPH_ENDING) if name in names] or [
            name for name in names if fits(name) or fits(name.removesuffix(GRAPH_ENDING))
        ]
        if not matches:
            raise ValueError(
                f"the pattern {pattern!r} matches nothing in {tensors.name}; "
                f"a pattern must match a whole key, such as {listed(sorted(names), 3)}"
            )
        found.update(matches)
    return found
