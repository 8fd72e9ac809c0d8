"""Opens a model that is named by its path, or by its name on the Hugging Face hub."""

import errno
import os
import re
from collections.abc import Mapping
from functools import partial
from importlib.util import find_spec

from bundle._checkpoint.load import Input, as_tensors
from bundle._core.reporting import unknown
from bundle._core.tensors import Tensors
from bundle._formats.extras import library
from bundle._models.files import ADAPTER_WEIGHTS
from bundle._storage import Options, resolve

_HUB_NAME = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(.+))?")
_BESIDE_WEIGHTS = ["*.json", "*.jinja", "*.model", "*.txt", "*.tiktoken", "*.py"]


def located(name: str) -> str:
    """A path; or where a hub's model, such as org/model, is cached, if nothing here is called org."""
    owner, slash, _ = name.partition("/")
    is_hubs = slash and _HUB_NAME.fullmatch(name) and not os.path.exists(owner)
    return place_of(name, "") if is_hubs and find_spec("huggingface_hub") else name


def open_named(given: Input, storage_options: Options) -> Tensors:
    """Only a string can be the name of a hub's model."""
    return as_tensors(located(given) if isinstance(given, str) else given, storage_options)


def open_adapter(given: Input, storage_options: Options) -> Tensors:
    """Its folder may hold a whole model too, which would otherwise be the one to open."""
    if isinstance(given, Mapping):
        return as_tensors(given)
    path = resolve(located(given) if isinstance(given, str) else given, storage_options)
    files = (path / name for name in ADAPTER_WEIGHTS)
    return as_tensors(next((file for file in files if file.exists()), path))


def on_disk(name: str, folder: str) -> str | None:
    paths = (os.path.join(place, os.path.expanduser(name)) for place in ("", folder))
    return next((path for path in paths if os.path.exists(path) or os.path.exists(f"{path}.index")), None)


def place_of(name: str, folder: str, with_weights: bool = True) -> str:
    """A hub's model is downloaded to its usual cache, since a merge may read it several times."""
    if (path := on_disk(name, folder)) or not (match := _HUB_NAME.fullmatch(name)):
        return path or name
    if parent := on_disk(os.path.dirname(name) or name, folder):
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
            path = str(download(allow_patterns=[*_BESIDE_WEIGHTS, *([weights] if with_weights else [])]))
            if not with_weights or any(file.endswith((".safetensors", ".bin")) for file in os.listdir(path)):
                break
    except Exception as error:  # Its errors have no common class.
        problem = (
            f"There is no such folder, and the hub does not give it ({str(error).strip().splitlines()[0]})"
        )
        raise FileNotFoundError(errno.ENOENT, problem, name) from None
    return path or name
