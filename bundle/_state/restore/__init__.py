"""From stored tensors back to state: new objects, or a caller's template."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from bundle._core.batching import collector_paused
from bundle._core.reporting import bullets, notify, risk
from bundle._core.tensors import Tensors, Tree
from bundle._frameworks import FRAMEWORKS, convert, is_installed
from bundle._state import tree as trees
from bundle._state.record import RANKS_KEY
from bundle._state.restore.building import built
from bundle._state.restore.leeway import Leeway


def restore(
    tensors: Tensors,
    framework: str | None,
    into: Any,
    strict: bool,
    verify_first: bool,
    is_resuming: bool = False,
    leeway: Leeway = Leeway(),  # noqa: B008
) -> Any:
    """A manager is always resuming, and anything else is if it has a template."""
    if framework is not None:
        if framework not in FRAMEWORKS:
            raise ValueError(f"framework must be one of {', '.join(FRAMEWORKS)}, not {framework!r}")
        if into is not None:
            raise ValueError(
                "give framework or into, not both: a template's tensors keep their own framework"
            )
        if not is_installed(framework):
            raise ModuleNotFoundError(f"framework={framework!r} needs {framework}, which is not installed")
    if into is None and any(leeway):
        raise ValueError("fresh and skip name parts of a template, so they need into")
    risk(*tensors.traits.risks)
    if (tree := tensors.context.tree) and isinstance(tree.root, Mapping) and RANKS_KEY in tree.root:
        from bundle._state.differences import for_this_rank

        tensors = for_this_rank(tensors, strict, into is not None or is_resuming, leeway.may_stay)
    if into is not None:
        tensors = _item_for(into, tensors)
        from bundle._state.restore.filling import fill

        return fill(tensors, into, strict, verify_first, leeway)
    if tensors.omitted:
        lines = [f"{path}: {what}" for path, what in tensors.omitted.items()]
        notify(bullets(f"{tensors.name} holds values that cannot be read:", lines))
    context = tensors.context
    keys = (
        list({leaf.key: None for leaf in trees.leaves(context.tree.root)}) if context.tree else tensors.keys()
    )
    values = tensors.read_whole(keys)
    if tensors.traits.is_resident:  # They are a caller's own.
        values = [array.copy() for array in values]
    with collector_paused(len(keys)):
        arrays = dict(zip(keys, values, strict=True))
        if context.tree:
            return built(context.tree.root, arrays, framework)
        kind = framework or context.kind
        return arrays if kind == "numpy" else {key: convert(array, kind) for key, array in arrays.items()}


def _item_for(template: Any, tensors: Tensors) -> Tensors:
    """A template may be that of the only item of an orbax step that has tensors."""
    context, name = tensors.context, tensors.context.main_item
    if not (name and context.tree and name in context.tree.root) or (
        isinstance(template, Mapping) and name in template
    ):
        return tensors
    from bundle._state.remap import rekeyed

    if others := [other for other in context.tree.root if other != name]:
        notify(f"only the item {name!r} of {tensors.name} is loaded; to get {others}, name each item")
    return rekeyed(
        tensors, {key: key for key in tensors.keys()}, replace(context, tree=Tree(context.tree.root[name]))
    )
