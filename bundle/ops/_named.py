"""Opens the models that a recipe names: PATH[@REVISION][+ADAPTER[@REVISION]]."""

import errno
import os
import re
from functools import partial
from importlib.util import find_spec

from bundle._checkpoint.load import as_tensors
from bundle._core.tensors import Tensors
from bundle._formats.extras import library
from bundle._models.adapters import open_adapter
from bundle._storage import Options
from bundle.ops._lora.folding import folded
from bundle.ops._yaml import unknown

_HUB_NAME = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(.+))?")
_BESIDE_WEIGHTS = ["*.json", "*.jinja", "*.model", "*.txt", "*.tiktoken", "*.py"]


def open_model(name: str, folder: str, storage_options: Options) -> Tensors:
    """A relative path is taken from the working folder, or else from the recipe's own `folder`."""
    model, *adapters = [name] if _on_disk(name, folder) else name.split("+")
    tensors = as_tensors(place_of(model, folder), storage_options)
    for adapter in adapters:
        tensors = folded(tensors, open_adapter(place_of(adapter, folder), storage_options))
    return tensors


def located(name: str) -> str:
    """A path; or where a hub's model, such as org/model, is cached, if nothing here is called org."""
    owner, slash, _ = name.partition("/")
    is_hubs = slash and _HUB_NAME.fullmatch(name) and not os.path.exists(owner)
    return place_of(name, "") if is_hubs and find_spec("huggingface_hub") else name


def open_named(name: str, storage_options: Options) -> Tensors:
    return as_tensors(located(name), storage_options)


def identity_of(name: str, folder: str) -> str:
    """The same for every spelling of one model."""
    paths = (
        (_on_disk(part, folder), part) for part in ([name] if _on_disk(name, folder) else name.split("+"))
    )
    return "+".join(os.path.realpath(path) if path else part.removesuffix("@main") for path, part in paths)


def _on_disk(name: str, folder: str) -> str | None:
    paths = (os.path.join(place, os.path.expanduser(name)) for place in ("", folder))
    return next((path for path in paths if os.path.exists(path) or os.path.exists(f"{path}.index")), None)


def place_of(name: str, folder: str, with_weights: bool = True) -> str:
    """A hub's model is downloaded to its usual cache, since a merge may read it several times."""
    if (path := _on_disk(name, folder)) or not (match := _HUB_NAME.fullmatch(name)):
        return path or name
    if parent := _on_disk(os.path.dirname(name) or name, folder):
        raise FileNotFoundError(
            errno.ENOENT, unknown("model", os.path.basename(name), os.listdir(parent)), name
        )
    hub = library("huggingface_hub", "hub", name)
    download = partial(
        hub.snapshot_download,
        match[1],
        revision=match[2],
        ignore_patterns=["*/*/*", "original/*", "onnx/*", "consolidated*"],
    )
    try:
        for weights in ("*.safetensors", "*model*.bin"):
            path = str(download(allow_patterns=[*_BESIDE_WEIGHTS, *[weights] * with_weights]))
            if not with_weights or any(own.endswith((".safetensors", ".bin")) for own in os.listdir(path)):
                break
    except Exception as error:  # Its errors have no common class.
        problem = (
            f"There is no such folder, and the hub does not give it ({str(error).strip().splitlines()[0]})"
        )
        raise FileNotFoundError(errno.ENOENT, problem, name) from None
    return path or name
