"""A transformers or peft model, as the weights and files that its own `save_pretrained` gives."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from bundle._core.errors import BundleError
from bundle._core.tensors import Tensors
from bundle._models.files import stem_of
from bundle._state.memory import MemoryTensors, local_parts
from bundle._state.ranked import job
from bundle._state.remap import rekeyed
from bundle._storage import Location, resolve


def pretrained_in(state: Any) -> Any:
    """The model inside any wrappers, or None if it is not of those libraries."""
    if not hasattr(state, "named_modules"):
        return None
    from bundle._frameworks.torch_objects import unwrapped

    model = unwrapped(state)
    libraries = {cls.__module__.partition(".")[0] for cls in type(model).__mro__}
    return model if hasattr(model, "save_pretrained") and libraries & {"transformers", "peft"} else None


def is_sharded(model: Any) -> bool:
    return job()[0] == "torch" and any(hasattr(parameter, "full_tensor") for parameter in model.parameters())


def on_first_rank(model: Any, write: Callable[[Any], None]) -> None:
    """Every rank calls this. The first gathers the whole state dict on its host, and writes it."""
    distributed, whole, gathered = job()[1], dict[str, Any](), dict[int, Any]()
    is_first = distributed.get_rank() == 0
    for key, value in model.state_dict(keep_vars=True).items():
        if id(value) not in gathered:  # Tied weights stay one tensor.
            full = value.detach().full_tensor() if hasattr(value, "full_tensor") else value.detach()
            gathered[id(value)] = full.cpu() if is_first else None
        whole[key] = gathered[id(value)]
    problems: list[str | None] = [None]
    try:
        if is_first:
            write(whole)
    except Exception as error:
        problems = [f"{type(error).__name__}: {error}"]
        raise
    finally:
        distributed.broadcast_object_list(problems)
    if problems[0]:
        raise BundleError(f"rank 0 could not write the model: {problems[0]}")


@contextmanager
def exported(model: Any, state_dict: Any, open_folder: Callable[[Location], Tensors]) -> Iterator[Tensors]:
    from bundle._frameworks.torch_optimizers import plain_name
    from bundle._models.withholding import withheld

    with tempfile.TemporaryDirectory() as folder:
        with withheld(folder) as unwritten:
            model.save_pretrained(folder, **({"state_dict": state_dict} if state_dict else {}))
        written = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != "README.md")
        files: dict[str, Any] = {path.relative_to(folder).as_posix(): resolve(path) for path in written}
        weights, metadata = dict[str, Any](), dict[str, str]()
        for path, (tensors, fields, _) in unwritten.items():
            if "/" in (name := Path(path).relative_to(folder).as_posix()):  # One of several adapters.
                files[name] = MemoryTensors(local_parts(tensors))
            else:
                weights, metadata = weights | tensors, metadata | (fields or {})
        source = MemoryTensors(local_parts(weights)) if weights else open_folder(resolve(folder) / "")
        files = {name: own for name, own in files.items() if "/" in name or not stem_of(name)}
        context = replace(source.context, metadata=metadata, files=files, home=None)
        with rekeyed(source, {plain_name(key): key for key in source.keys()}, context) as result:
            yield result
