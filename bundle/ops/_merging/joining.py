"""Checkpoints side by side: with keys of their own, or as the ranks of a tensor-parallel model."""

import operator
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from bundle._checkpoint.load import Input
from bundle._core.derived import Derived, Operand, Recipe
from bundle._core.errors import BundleError
from bundle._core.recipes import Recipes, concatenation
from bundle._core.reporting import bullets, listed
from bundle._core.source import Source
from bundle._core.tensors import Context, Tensors, Tree
from bundle._formats.bundle.joined import joined
from bundle._formats.bundle.reader import BundleTensors
from bundle._frameworks.base import UNTRACKED_KEY
from bundle._models.companions import origin
from bundle._state import record
from bundle._state import tree as trees
from bundle._state.graph import object_graph
from bundle._state.graph.completion import with_nodes
from bundle._state.record import OBJECT_GRAPH_KEY, SAVE_COUNTER_KEY
from bundle._storage import Options
from bundle.ops._diff import unequal
from bundle.ops._merging.blending import in_shell_order, open_each
from bundle.ops._select import matching


def union(sources: Iterable[Input], *, storage_options: Options = None) -> Source:
    """Every key of every source.

    One that several hold must be equal in them, or be slices that fit together.
    """
    return Source(joined_by_key(open_each(sources, storage_options), {}))


def concat(sources: Iterable[Input], axes: Mapping[str, int], *, storage_options: Options = None) -> Source:
    """Join the tensors that match each pattern along its axis, in the order given.

    The rest are as in `union`.
    """
    return Source(joined_by_key(open_each(sources, storage_options), axes))


def with_slices_joined(inputs: Sequence[Tensors], prefer_last: bool = False) -> list[Tensors]:
    """Gives each bundle that holds only slices of a tensor, as workers write them, the whole tensor."""
    sliced = {t: keys for t in inputs if isinstance(t, BundleTensors) and (keys := t.sliced_with_gaps())}
    if len(sliced) < 2:
        return list(inputs)
    whole = joined([tensors.location for tensors in sliced], set().union(*sliced.values()), prefer_last)

    def completed(tensors: Tensors, gaps: set[str]) -> Tensors:
        origins = {key: (whole if key in gaps else tensors, key) for key in tensors.keys()}
        return _Completed([whole, tensors], origins, tensors.context)

    return [completed(t, sliced[t]) if isinstance(t, BundleTensors) and t in sliced else t for t in inputs]


def joined_by_key(inputs: Sequence[Tensors], axes: Mapping[str, int], prefer_last: bool = False) -> Tensors:
    if not inputs:
        raise ValueError("there is nothing to join")
    inputs = with_slices_joined(inputs, prefer_last)
    graphs = {tensors: graph for tensors in inputs if (graph := object_graph.read_if_sound(tensors))}
    origins: dict[str, Operand] = {}
    repeated: dict[tuple[Tensors, Tensors], list[str]] = defaultdict(list)
    for tensors in inputs:
        for key in tensors.keys():
            first = origins.setdefault(key, (tensors, key))[0]
            if prefer_last or (tensors in graphs and key in (OBJECT_GRAPH_KEY, SAVE_COUNTER_KEY)):
                origins[key] = tensors, key
            elif _copied_from(first, key) != _copied_from(tensors, key):
                repeated[first, tensors].append(key)
    along: dict[str, int] = {}
    for pattern, axis in axes.items():
        for key in matching([pattern], origins, inputs[-1]):
            if along.setdefault(key, operator.index(axis)) != axis:
                raise ValueError(f"the patterns give {key!r} both axis {along[key]} and axis {axis}")
    problems: list[str] = []
    recipes = {
        key: recipe for key in sorted(along) if (recipe := concatenated(inputs, key, along[key], problems))
    }
    for (first, other), keys in repeated.items():
        if differing := unequal(first, other, [key for key in keys if key not in along]):
            problems.append(
                f"differ between {first.name} and {other.name}, and have no axis to join: {listed(differing)}"
            )
    if problems:
        raise BundleError(bullets("the inputs cannot be joined:", problems))
    result = Derived(
        inputs,
        origins,
        _context(inputs, list(origins)),
        Recipes(recipes) if recipes else None,
        risks=in_shell_order(inputs) if axes else (),
    )
    if not graphs:
        return result
    distinct = {graph.SerializeToString(): graph for graph in graphs.values()}
    added = (
        key
        for tensors in inputs
        if tensors not in graphs
        for key in tensors.keys()
        if UNTRACKED_KEY not in key
    )
    return with_nodes(result, list(distinct.values()), added)


def _copied_from(tensors: Tensors, key: str) -> Operand:
    """Every worker that held a slice of a tensor has been given the same whole one."""
    return tensors.origin_of(key) if isinstance(tensors, _Completed) else (tensors, key)


class _Completed(Derived):
    """A worker's bundle, with whole tensors in place of its slices."""


def concatenated(inputs: Sequence[Tensors], key: str, axis: int, problems: list[str]) -> Recipe | None:
    if lacking := [tensors.name for tensors in inputs if key not in tensors]:
        problems.append(f"{key!r} is not in {listed(lacking)}")
        return None
    infos = [tensors.info(key) for tensors in inputs]
    first = infos[0]
    if not -len(first.shape) <= axis < len(first.shape):
        problems.append(f"{key!r} of shape {first.shape} has no axis {axis}")
        return None
    axis %= len(first.shape)
    if not (recipe := concatenation([(tensors, key) for tensors in inputs], axis)):
        forms = [
            f"{info.dtype_name} {info.shape} in {tensors.name}"
            for info, tensors in zip(infos, inputs, strict=True)
        ]
        problems.append(f"{key!r} differs apart from axis {axis}: {listed(forms, spell=str)}")
    return recipe


def _context(inputs: Sequence[Tensors], keys: list[str]) -> Context:
    contexts = [tensors.context for tensors in inputs]
    context = replace(
        next((context for context in reversed(contexts) if origin(context)), contexts[-1]),
        tree=None,
        metadata={name: text for context in contexts for name, text in context.metadata.items()},
        metrics=record.common_metrics(context.metrics for context in contexts),
        folded=tuple(dict.fromkeys(mark for context in contexts for mark in context.folded)),
        variables={key: label for context in contexts for key, label in context.variables.items()},
        earlier_graph=next((context.earlier_graph for context in contexts if context.earlier_graph), b""),
        has_code=any(context.has_code for context in contexts),
        carried={path: found for context in contexts for path, found in context.carried.items()},
    )
    nested = [tensors for tensors in inputs if tensors.context.tree]
    if not nested:
        return context
    root = trees.root_of(nested[0])
    for tensors in nested[1:]:

        def conflict(path: trees.Path, name: str = tensors.name) -> None:
            raise BundleError(f"{trees.where(path)} differs between {name} and an earlier input; exclude it")

        root = trees.union(root, trees.root_of(tensors), conflict)
    return replace(context, tree=Tree(record.reconcile(root, keys, "the joined checkpoint").root))
