import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from fnmatch import translate
from functools import partial

from bundle._checkpoint.load import Input, as_tensors
from bundle._core.batching import collector_paused
from bundle._core.derived import Derived, Origins
from bundle._core.reporting import listed
from bundle._core.source import Source
from bundle._core.tensors import Tensors
from bundle._state.differences import parts_of_other_ranks
from bundle._state.graph.variables import Variables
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
    labels = _Labels(inputs)
    choose = _chooser(labels, include, exclude)

    def selected(tensors: Tensors, paths: Mapping[str, list[str]]) -> Tensors:
        new_name = partial(choose, paths)
        result, parts = remap(tensors, new_name, moves=False), parts_of_other_ranks(tensors)
        if halved := sorted({key for part, key in parts.items() if key in result and part not in result}):
            reason = (
                f"{listed(halved)} differed between ranks, and only the lowest rank's values are selected"
            )
            return Derived([result], Origins.same(result), result.context, risks=[reason])
        return result

    with collector_paused(len(labels.all)):
        return list(map(selected, inputs, labels.paths))


def is_picked(tensors: Tensors, include: Iterable[str], exclude: Iterable[str]) -> Callable[[str], bool]:
    """Tells which keys and plain values a selection would keep, under their present names."""
    labels = _Labels([tensors])
    choose = _chooser(labels, include, exclude, keeps_graph=False)
    return lambda name: choose(labels.paths[0], name) is not None


def _chooser(
    labels: "_Labels", include: str | Iterable[str], exclude: str | Iterable[str], keeps_graph: bool = True
) -> Callable[[Mapping[str, list[str]], str], str | None]:
    included, excluded = ([given] if isinstance(given, str) else list(given) for given in (include, exclude))
    wanted, (unwanted, dropped) = labels.wanted(included), labels.excluded(excluded)

    def new_name(paths: Mapping[str, list[str]], name: str) -> str | None:
        if name == OBJECT_GRAPH_KEY and keeps_graph:
            return None if name in excluded else name
        if name not in paths:
            return name if name not in dropped and (not included or name in wanted) else None
        if name in dropped or (included and wanted.isdisjoint(paths[name])):
            return None
        # Its key becomes one of the paths by which it was chosen.
        chosen = [path for path in paths[name] if not included or path in wanted]
        return next((path for path in chosen if path not in unwanted), chosen[0])

    return new_name


def included_keys(tensors: Tensors, pattern: str) -> list[str]:
    labels = _Labels([tensors])
    wanted, (paths,) = labels.wanted([pattern]), labels.paths
    return [key for key in tensors.keys() if not wanted.isdisjoint(paths.get(key, [key]))]


class _Labels:
    """Every label of the inputs' values. A variable's own name counts only if nothing else matches."""

    def __init__(self, inputs: Sequence[Tensors]) -> None:
        self._last, self.paths = inputs[-1], list[dict[str, list[str]]]()
        self.all = {name for tensors in inputs for name in all_names(tensors)}
        self._named = defaultdict[str, set[str]](set)
        for variables in map(Variables, inputs):
            self.paths.append({key: variables.paths(key) for key in variables.known()})
            for key, paths in self.paths[-1].items():
                self.all.update(paths)
                if name := variables.name(key):
                    self._named[name].add(key)

    def _by_name(self, pattern: str) -> set[str]:
        return {key for name in _matches(pattern, self._named) for key in self._named[name]}

    def wanted(self, patterns: Sequence[str]) -> set[str]:
        found = (
            _matches(pattern, self.all) or self._by_name(pattern) or matching([pattern], self.all, self._last)
            for pattern in patterns
        )
        return set().union(*found)

    def excluded(self, patterns: Sequence[str]) -> tuple[set[str], set[str]]:
        """The labels that match, and those that are dropped.

        A variable is dropped if all its paths match, or if a pattern is exactly one of them.
        """
        matches = {pattern: set(_matches(pattern, self.all)) for pattern in patterns}
        unwanted = set[str]().union(*matches.values())
        exact = {label for pattern in patterns for label in (pattern, pattern + GRAPH_ENDING)}
        variables = [pair for paths in self.paths for pair in paths.items()]
        gone = [paths for _, paths in variables if unwanted.issuperset(paths) or not exact.isdisjoint(paths)]
        dropped = unwanted.difference(*(paths for _, paths in variables)).union(*gone)
        for pattern in [pattern for pattern in patterns if dropped.isdisjoint(matches[pattern])]:
            if not (keys := self._by_name(pattern)):
                matching([pattern], self.all, self._last)
                key, paths = next(pair for pair in variables if not matches[pattern].isdisjoint(pair[1]))
                name = next((name for name, keys in self._named.items() if key in keys), key)
                others = [path.removesuffix(GRAPH_ENDING) for path in paths if path not in unwanted]
                raise ValueError(
                    f"the pattern {pattern!r} drops nothing, since each of its variables has other paths "
                    f"too, such as {listed(others, 3)}; exclude a variable by its own name, such as {name!r}"
                )
            dropped |= keys
        return unwanted, dropped


def _matches(pattern: str, names: Collection[str]) -> list[str]:
    """A key such as `x[0]` stands for itself, and not for `x0`."""
    if exact := [name for name in (pattern, pattern + GRAPH_ENDING) if name in names]:
        return exact
    fits = re.compile(translate(pattern)).match
    return [
        name
        for name in names
        if fits(name) or (name.endswith(GRAPH_ENDING) and fits(name[: -len(GRAPH_ENDING)]))
    ]


def matching(patterns: Iterable[str], names: Collection[str], tensors: Tensors) -> set[str]:
    found: set[str] = set()
    for pattern in patterns:
        if not (matches := _matches(pattern, names)):
            raise ValueError(
                f"the pattern {pattern!r} matches nothing in {tensors.name}; "
                f"a pattern must match a whole key, such as {listed(sorted(names), 3)}"
            )
        found.update(matches)
    return found
