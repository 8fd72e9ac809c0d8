"""Writing goes by suffix. What a format cannot hold is found here, before anything is written."""

from collections.abc import Collection
from dataclasses import replace
from typing import Literal

from bundle._bundle import entries
from bundle._core.errors import UnsupportedError
from bundle._core.reporting import bullets, notify, some
from bundle._core.source import Source
from bundle._safetensors import layout
from bundle._state import tree as trees
from bundle._state.record import OBJECT_GRAPH_KEY
from bundle._state.view import edited
from bundle._storage import Location

Format = Literal["bundle", "torch", "safetensors"]


def format_of(target: Location) -> Format:
    name = target.name.lower()
    if name.endswith((".pt", ".pth")):
        return "torch"
    return "safetensors" if name.removesuffix(layout.INDEX_SUFFIX).endswith(layout.SUFFIX) else "bundle"


def _dtypes_of(form: Format) -> Collection[str]:
    if form == "torch":
        from bundle._archive.dtypes import STORAGES

        return STORAGES
    return entries.CODES if form == "bundle" else layout.CODES


def _lost_values(source: Source, form: Format) -> dict[str, str]:
    if form == "bundle":
        return {}
    values = trees.plain_values(source)
    if form == "safetensors":
        return {path: f"a value of type {type(value).__name__}" for path, value in values.items()}
    from bundle._archive.emit import MAX_INT_BITS

    huge = [
        path for path, value in values.items() if isinstance(value, int) and value.bit_length() > MAX_INT_BITS
    ]
    return dict.fromkeys(huge, "an integer too long for torch's safe loader")


def fitted(source: Source, target: Location, allow_loss: bool) -> Source:
    """The source, less whatever the target's format cannot hold."""
    form, context = format_of(target), source._context
    keys = source._tensor_keys()
    drops_graph = form != "bundle" and OBJECT_GRAPH_KEY in source
    if drops_graph:
        keys.remove(OBJECT_GRAPH_KEY)
    held = _dtypes_of(form)
    tensors = {
        key: f"a tensor of dtype {name}" for key, name in source._dtype_names(keys) if name not in held
    }
    values = _lost_values(source, form)
    if losses := [f"{path!r} is {what}" for path, what in {**tensors, **values, **context.omitted}.items()]:
        if not allow_loss:
            heading = (
                f"{target} cannot hold all of {source._name}; allow_loss (--allow-loss) leaves these out:"
            )
            raise UnsupportedError(bullets(heading, losses))
        notify(bullets(f"left out of {target}:", losses))
    if drops_graph:
        notify(f"dropped {OBJECT_GRAPH_KEY}, which has a meaning only in a bundle")
    if context.has_code:
        notify(f"the TorchScript code in {source._name} is not copied")
    if form != "safetensors" and (fields := sorted(set(context.metadata) - {"format"})):
        notify(f"the safetensors metadata {some(fields)} is not copied")
    if not (losses or drops_graph):
        return source
    view = edited(source, {key: key for key in keys if key not in tensors}, lambda path: path not in values)
    view._context = replace(view._context, omitted={})
    return view
