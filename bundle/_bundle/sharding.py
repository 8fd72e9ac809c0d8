"""Writes a source as a bundle: in one shard, or in parts that other workers may write."""

from collections.abc import Sequence
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

from bundle._bundle import entries
from bundle._bundle.index import stage
from bundle._bundle.merge import commit_parts
from bundle._bundle.part import staged_part
from bundle._bundle.writer import BundleWriter
from bundle._core import dtypes, region
from bundle._core.region import Box
from bundle._core.reporting import notify, some
from bundle._core.source import Source, TensorInfo
from bundle._core.tasks import run_tasks, task_size
from bundle._state import record
from bundle._state.record import RECORD_KEY, Record
from bundle._storage import Location
from bundle._transfer.appender import ElementStream

if TYPE_CHECKING:
    from concurrent.futures import Executor


class Item(NamedTuple):
    key: str
    box: Box | None  # None for the whole tensor.
    nbytes: int


Shard = list[Item]


def write_bundle(source: Source, prefix: Location, durable: bool, state: Record | None) -> None:
    with BundleWriter(prefix, durable=durable) as writer:
        writer._attempt(writer._part.add_source, source, source._tensor_keys())
        if state:
            writer.add(RECORD_KEY, record.encode(state))


def plan_shards(source: Source, limit: int | None, split_any_dtype: bool) -> list[Shard]:
    """With no `limit`, shards of whole tensors, each about one task's work."""
    infos = {key: source.info(key) for key in source._tensor_keys()}
    room = limit or task_size(sum(info.nbytes for info in infos.values()))
    shards: list[Shard] = [[]]
    used, kept_whole = 0, []
    for key, info in infos.items():
        items = [Item(key, None, info.nbytes)]
        if limit and info.nbytes > limit and info.shape:
            if split_any_dtype or _tensorflow_joins(info):
                items = _split(key, info, limit)
            else:
                kept_whole.append(key)
        for item in items:
            if shards[-1] and used + item.nbytes > room:
                shards.append([])
                used = 0
            shards[-1].append(item)
            used += item.nbytes
    if kept_whole:
        notify(
            f"kept whole, above the shard size, because TensorFlow could not join their slices: "
            f"{some(kept_whole)}; split_any_dtype (--split-any-dtype) splits them"
        )
    return shards


def _tensorflow_joins(info: TensorInfo) -> bool:
    return (
        info.dtype_name in entries.TENSORFLOW_JOINS and len(info.shape) <= entries.TENSORFLOW_JOINS_UP_TO_RANK
    )


def _split(key: str, info: TensorInfo, limit: int) -> list[Item]:
    whole = region.whole(info.shape)
    itemsize = -(-info.nbytes // max(1, region.volume(whole)))  # For strings, the mean.
    return [
        Item(key, box, region.volume(box) * itemsize)
        for box in region.blocks(whole, max(1, limit // itemsize))
    ]


def write_shards(
    source: Source,
    prefix: Location,
    durable: bool,
    state: Record | None,
    shards: list[Shard],
    executor: "Executor | None",
) -> None:
    # Shards that share a tensor go to one task, which then reads and verifies that tensor once.
    groups: list[list[Shard]] = []
    for shard in filter(None, shards):
        if not groups or groups[-1][-1][-1].key != shard[0].key:
            groups.append([])
        groups[-1].append(shard)
    with stage(prefix, durable) as staging:
        tasks = [partial(_write_group, group, staging.lease, durable) for group in groups]
        sizes = [sum(item.nbytes for shard in group for item in shard) for group in groups]
        parts = [part for written in run_tasks(tasks, source, sizes, executor) for part in written]
        commit_parts(staging, [Location(prefix.storage, part.path) for part in parts], state)


def _write_group(shards: Sequence[Shard], lease: Location, durable: bool, source: Source) -> list[Location]:
    prefixes = []
    streams: dict[str, ElementStream] = {}
    for shard in shards:
        with staged_part(lease, durable) as (part, prefix):
            for is_whole, items in groupby(shard, lambda item: item.box is None):
                if is_whole:
                    part.add_source(source, [item.key for item in items])
                    continue
                for key, box, _ in items:
                    assert box is not None
                    info = source.info(key)
                    dtype = dtypes.BY_NAME[info.dtype_name]
                    if not dtype.itemsize:
                        part.add_box(key, info.shape, box, source._read(key, box, None))
                        continue
                    if key not in streams:
                        streams = {key: ElementStream(source, key)}
                    part.add_stream(key, dtype, info.shape, box, streams[key].take(region.volume(box)))
        prefixes.append(prefix)
    return prefixes
