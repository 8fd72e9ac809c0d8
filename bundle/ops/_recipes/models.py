"""Opens the models that a recipe names: PATH[@REVISION][+ADAPTER[@REVISION]]."""

import os

from bundle._checkpoint.load import as_tensors
from bundle._core.reporting import notify
from bundle._core.tensors import Tensors
from bundle._models.files import ADAPTER_WEIGHTS
from bundle._storage import Options
from bundle.ops._hub import on_disk, open_adapter, place_of
from bundle.ops._lora.folding import folded


def open_model(name: str, folder: str, storage_options: Options) -> Tensors:
    """A relative path is taken from the working folder, or else from the recipe's own `folder`."""
    model, *adapters = [name] if on_disk(name, folder) else name.split("+")
    tensors = as_tensors(place_of(model, folder), storage_options)
    if (home := tensors.context.home) and home.name in ADAPTER_WEIGHTS and not adapters:
        notify(f"{name} is an adapter; to merge the model that it makes, write BASE+{name}")
    for adapter in adapters:
        tensors = folded(tensors, open_adapter(place_of(adapter, folder), storage_options))
    return tensors


def identity_of(name: str, folder: str) -> str:
    """The same for every spelling of one model."""
    paths = ((on_disk(part, folder), part) for part in ([name] if on_disk(name, folder) else name.split("+")))
    return "+".join(os.path.realpath(path) if path else part.removesuffix("@main") for path, part in paths)
