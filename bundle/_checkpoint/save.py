"""Plans a save from metadata, and then carries it out."""

from collections import deque
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from numbers import Integral
from typing import TYPE_CHECKING, Any

from bundle._checkpoint.compressing import compression_for, expect_no_base
from bundle._checkpoint.destination import Destination, destination
from bundle._checkpoint.fitting import fitted
from bundle._checkpoint.load import as_base, as_tensors
from bundle._core.batching import collector_paused
from bundle._core.derived import Derived
from bundle._core.errors import BundleError, RiskError
from bundle._core.reporting import bullets, listening, notify, on_risk, risk
from bundle._core.tensors import Tensors
from bundle._formats.base import SaveOptions, SavePlan
from bundle._models.model_folder import is_model
from bundle._models.pretrained import exported, is_sharded, on_first_rank, pretrained_in
from bundle._state.opening import is_stored, of_state
from bundle._state.record import OBJECT_GRAPH_KEY
from bundle._storage import Location, Options, PathLike, resolve
from bundle._storage.commit.leases import no_more_readable_than
from bundle._transfer.appender import in_batches

if TYPE_CHECKING:
    from concurrent.futures import Executor


def save(
    path: PathLike,
    state: Any,
    *,
    format: str | None = None,
    durable: bool = True,
    max_shard_size: int | None = None,
    split_any_dtype: bool = False,
    allow_loss: bool = False,
    object_graph: bool | None = None,
    block_checksums: bool | None = None,
    compress: bool = False,
    against: Any = None,
    executor: "Executor | None" = None,
    storage_options: Options = None,
) -> None:
    """Save a mapping of arrays, nested state or a source, replacing any old checkpoint atomically.

    Without `format`, a path ending in .pt, .pth, .bin or .safetensors picks that format, and an existing
    file keeps its own. A model's folder, or a path ending in "/", gets a model's weights. Any other path
    is a bundle's prefix. With `compress`, the bundle is smaller, but TensorFlow cannot read it. `against`
    makes it a compressed delta, which needs that base to be read.
    """
    location = resolve(path, storage_options)
    options = SaveOptions(
        durable, max_shard_size, split_any_dtype, allow_loss, block_checksums, executor, compress
    )
    if against is not None:
        options = options._replace(against=as_base(against, storage_options))
    model = pretrained_in(state)
    is_export = model is not None and (not location.name or is_model(location))

    def write(state_dict: Any = None) -> None:
        with (
            exported(model, state_dict, as_tensors)
            if is_export
            else nullcontext(of_state(state, object_graph)) as tensors
        ):
            target = destination(location, tensors.context, format)
            has_idle_graph = not target.writer.keeps_graph and OBJECT_GRAPH_KEY in tensors
            if object_graph is None and has_idle_graph and not is_stored(state):
                tensors = of_state(state)
            if object_graph and not target.writer.keeps_graph:
                raise ValueError(f"only a bundle can hold an object graph, and {target.location} is not one")
            plan_save(target, tensors, options).write(target.location)

    if is_export and is_sharded(model):
        on_first_rank(model, write)
    else:
        write()


def plan_save(target: Destination, tensors: Tensors, options: SaveOptions) -> SavePlan:
    size = options.max_shard_size
    if size is not None and not (isinstance(size, Integral) and size > 0):
        raise ValueError(f"max_shard_size must be a positive number of bytes, not {size!r}")
    options = options._replace(max_shard_size=size and int(size))
    reasons: list[str] = []
    with listening(on_risk, reasons.append), collector_paused(len(tensors.keys())):
        tensors = fitted(tensors, target.location, target.writer)
        expect_no_base(target, tensors)
        if options.compress or options.against is not None:
            options = options._replace(compression=compression_for(target, tensors, options.against))
        tensors = target.folder.fitted(tensors) if target.folder else tensors
        tensors.check(tensors.keys())
        plan = target.writer.plan(tensors, target.location, options)
        plan = target.folder.around(plan, options) if target.folder else plan
    if not options.allow_loss:
        risk(*dict.fromkeys([*reasons, *(risks_of_reading(tensors) if reasons else ())]))
    elif reasons:
        notify(bullets("accepted by allow_loss:", reasons))

    base_files = () if options.against is None else options.against.traits.locations

    def write(location: Location) -> None:
        try:
            with (
                listening(on_risk, notify if options.allow_loss else None),
                no_more_readable_than([*tensors.traits.locations, *base_files]),
            ):
                plan.write(location)
        except RiskError:
            risk(*risks_of_reading(tensors))
            raise

    return plan._replace(write=write)


def risks_of_reading(tensors: Tensors, keys: list[str] | None = None) -> list[str]:
    """Some risks show only in the values. A write stops at the first, and this finds them all."""
    reasons: list[str] = []
    if isinstance(tensors, Derived):
        with listening(on_risk, reasons.append), suppress(BundleError, OSError):
            for batch in in_batches(tensors, tensors.computed_keys() if keys is None else keys):
                for values in batch.values():
                    deque(values if isinstance(values, Iterator) else (), maxlen=0)
    return reasons
