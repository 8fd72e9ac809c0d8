"""A transformers or peft model, as the weights and files that its own `save_pretrained` gives."""

import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from bundle._core.errors import BundleError
from bundle._core.reporting import notify
from bundle._core.tensors import Tensors
from bundle._frameworks import private
from bundle._models.files import stem_of
from bundle._state.memory import MemoryTensors, local_parts
from bundle._state.ranked import job
from bundle._state.remap import rekeyed
from bundle._storage import Location, resolve

_ARRIVALS = "tensorbundle/exports"  # In the job's store, a count of the ranks' calls.
_QUIET_WAIT, _MOST_WAITED = 20, 600  # Seconds.


def pretrained_in(state: Any) -> Any:
    """The model inside any wrappers, or None if it is not of those libraries."""
    if not hasattr(state, "named_modules"):
        return None
    from bundle._frameworks.torch_objects import unwrapped

    model = unwrapped(state)
    libraries = {cls.__module__.partition(".")[0] for cls in type(model).__mro__}
    return model if hasattr(model, "save_pretrained") and libraries & {"transformers", "peft"} else None


def is_sharded(model: Any) -> bool:
    """Whether it is under FSDP2 on several ranks, or under ZeRO's stage 3."""
    marks = ["ds_id", "full_tensor"] if job()[0] == "torch" else ["ds_id"]
    return any(hasattr(parameter, mark) for parameter in model.parameters() for mark in marks)


def _wait_for_every_rank(distributed: Any) -> None:
    """A gather that only some ranks join would mix with whatever the others send next."""
    store, size = (
        private.attribute("torch", distributed.distributed_c10d, "_get_default_store")(),
        distributed.get_world_size(),
    )
    wanted, start, has_told = -(-store.add(_ARRIVALS, 1) // size) * size, time.monotonic(), False
    problem = "a sharded model is exported only if every rank calls save"
    while store.add(_ARRIVALS, 0) < wanted:
        waited = time.monotonic() - start
        if waited > _MOST_WAITED:
            store.add(_ARRIVALS, -1)
            raise BundleError(f"{problem}, and some did not within {_MOST_WAITED} seconds")
        if waited > _QUIET_WAIT and not has_told:
            notify(f"waiting for the other ranks, since {problem}")
            has_told = True
        time.sleep(0.01)


def _gathered(value: Any, is_kept: bool) -> Any:
    if hasattr(value, "ds_id"):
        with sys.modules["deepspeed"].zero.GatheredParameters([value]):
            return value.detach().to("cpu", copy=True) if is_kept else None
    whole = value.detach().full_tensor() if hasattr(value, "full_tensor") else value.detach()
    return whole.cpu() if is_kept else None


def on_first_rank(model: Any, write: Callable[[Any], None]) -> None:
    """Every rank calls this. The first gathers the whole state dict on its host, and writes it."""
    distributed, whole, gathered = sys.modules["torch.distributed"], dict[str, Any](), dict[int, Any]()
    is_first = distributed.get_rank() == 0
    _wait_for_every_rank(distributed)
    for key, value in model.state_dict(keep_vars=True).items():
        if id(value) not in gathered:  # Tied weights stay one tensor.
            gathered[id(value)] = _gathered(value, is_first)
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
def _saving_on_any_rank(model: Any) -> Iterator[None]:
    """transformers would write nothing on the ranks after the first."""
    vars(model)["should_save_on_this_rank"] = lambda _: True
    try:
        yield
    finally:
        del vars(model)["should_save_on_this_rank"]


@contextmanager
def exported(model: Any, state_dict: Any, open_folder: Callable[[Location], Tensors]) -> Iterator[Tensors]:
    from bundle._frameworks.torch_optimizers import plain_name
    from bundle._models.withholding import withheld

    with tempfile.TemporaryDirectory() as folder:
        with withheld(folder) as unwritten, _saving_on_any_rank(model):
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
        files = {name: content for name, content in files.items() if "/" in name or not stem_of(name)}
        context = replace(source.context, metadata=metadata, files=files, home=None)
        with rekeyed(source, {plain_name(key): key for key in source.keys()}, context) as result:
            yield result
