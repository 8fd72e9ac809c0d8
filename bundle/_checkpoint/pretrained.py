"""A transformers or peft model, as the weights and files that its own `save_pretrained` gives."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from bundle._checkpoint.folders import stem_of
from bundle._checkpoint.load import as_tensors
from bundle._core.tensors import Tensors
from bundle._state.memory import MemoryTensors, local_parts
from bundle._state.remap import rekeyed
from bundle._storage import resolve


def pretrained_in(state: Any) -> Any:
    """The model inside any wrappers, or None if it is not of those libraries."""
    if not hasattr(state, "named_modules"):
        return None
    from bundle._frameworks.torch_objects import unwrapped

    model = unwrapped(state)
    libraries = {cls.__module__.partition(".")[0] for cls in type(model).__mro__}
    return model if hasattr(model, "save_pretrained") and libraries & {"transformers", "peft"} else None


@contextmanager
def exported(model: Any) -> Iterator[Tensors]:
    from bundle._frameworks.torch_optimizers import plain_name
    from bundle._frameworks.torch_saving import withheld

    with tempfile.TemporaryDirectory() as folder:
        with withheld(folder) as unwritten:
            model.save_pretrained(folder)
        written = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != "README.md")
        files: dict[str, Any] = {path.relative_to(folder).as_posix(): resolve(path) for path in written}
        weights, metadata = dict[str, Any](), dict[str, str]()
        for path, (tensors, fields, _) in unwritten.items():
            if "/" in (name := Path(path).relative_to(folder).as_posix()):  # One of several adapters.
                files[name] = MemoryTensors(local_parts(tensors))
            else:
                weights, metadata = weights | tensors, metadata | (fields or {})
        source = MemoryTensors(local_parts(weights)) if weights else as_tensors(resolve(folder) / "")
        files = {name: own for name, own in files.items() if "/" in name or not stem_of(name)}
        context = replace(source.context, metadata=metadata, files=files, home=None)
        with rekeyed(source, {plain_name(key): key for key in source.keys()}, context) as result:
            yield result
