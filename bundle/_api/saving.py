"""Plans a save from metadata, and then carries it out."""

from collections.abc import Callable
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple

from bundle._api.formats import fitted, format_of
from bundle._bundle import locate, sharding
from bundle._core.reporting import notify
from bundle._core.source import Source
from bundle._safetensors import writer as safetensors
from bundle._safetensors.layout import INDEX_SUFFIX
from bundle._state.memory import MemorySource
from bundle._state.record import Record
from bundle._storage import Location, Options, PathLike, resolve
from bundle._tensorflow import object_graph as graphs

if TYPE_CHECKING:
    from concurrent.futures import Executor

_OTHER_FORMATS = (".bin", ".gguf", ".h5", ".keras", ".npy", ".npz", ".onnx", ".pkl", ".tar")


class SavePlan(NamedTuple):
    source: Source  # As it will be written.
    shards: int
    write: Callable[[], None]


def save(
    path: PathLike,
    state: Any,
    *,
    durable: bool = True,
    max_shard_size: int | None = None,
    split_any_dtype: bool = False,
    allow_loss: bool = False,
    object_graph: bool = False,
    executor: "Executor | None" = None,
    storage_options: Options = None,
) -> None:
    """Save a mapping of arrays, nested state or a source, replacing any old checkpoint atomically.

    A path ending in .pt, .pth or .safetensors picks that format; any other is a bundle's prefix.
    """
    target = locate.destination(resolve(path, storage_options))
    source = state if isinstance(state, Source) else MemorySource.of(state, numbers_as_tensors=object_graph)
    if object_graph:
        if format_of(target) != "bundle":
            raise ValueError(f"only a bundle can hold an object graph, and {target} is not one")
        source = graphs.with_object_graph(source)
    plan_save(target, source, durable, max_shard_size, split_any_dtype, allow_loss, executor).write()


def plan_save(
    target: Location,
    source: Source,
    durable: bool,
    max_shard_size: int | None,
    split_any_dtype: bool,
    allow_loss: bool,
    executor: "Executor | None",
) -> SavePlan:
    form = format_of(target)
    if max_shard_size is not None and not (isinstance(max_shard_size, Integral) and max_shard_size > 0):
        raise ValueError(f"max_shard_size must be a positive number of bytes, not {max_shard_size!r}")
    if target.name.endswith(_OTHER_FORMATS):
        notify(f"{target} will be a bundle's prefix; only .pt, .pth and .safetensors pick another format")
    if max_shard_size and form == "torch":
        raise ValueError(f"{target} is a single file, so it cannot take a shard size")
    source = fitted(source, target, allow_loss)
    source._check(source._tensor_keys())
    if form == "torch":
        from bundle.pytorch._writer import write_torch

        return SavePlan(source, 1, partial(write_torch, source, target, durable))
    if form == "safetensors":
        single = Location(target.storage, target.path.removesuffix(INDEX_SUFFIX))
        files = safetensors.plan_shards(source, max_shard_size)
        write = partial(safetensors.write_safetensors, source, single, durable, files, single != target)
        return SavePlan(source, len(files), write)
    source = graphs.restorable(source)
    tree = source._context.tree
    state = Record(tree.root) if tree else None
    if max_shard_size is None and (executor is None or not source._has_location):
        return SavePlan(source, 1, partial(sharding.write_bundle, source, target, durable, state))
    shards = sharding.plan_shards(source, max_shard_size, split_any_dtype)
    write = partial(sharding.write_shards, source, target, durable, state, shards, executor)
    return SavePlan(source, len(shards) + bool(state), write)
