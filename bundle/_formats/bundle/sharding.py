"""Writes a source as a bundle: in one shard, or in parts that other workers may write."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

from bundle._core import dtypes, region
from bundle._core.batching import ElementStream
from bundle._core.region import Box, Spelling
from bundle._core.reporting import listed, notify
from bundle._core.tasks import run_tasks, task_size
from bundle._core.tensors import TensorInfo, Tensors
from bundle._formats.bundle import entries, slicing
from bundle._formats.bundle.part import Written
from bundle._formats.bundle.transaction import Ticket, Transaction
from bundle._storage import Location

if TYPE_CHECKING:
    from concurrent.futures import Executor

_SMALL_SHARD = 8 << 20


class Item(NamedTuple):
    key: str
    box: Box | None  # None for the whole tensor.
    nbytes: int
    spelling: Spelling | None = None  # Of a slice that the tensor had already.


ShardItems = list[Item]


def plan_shards(
    tensors: Tensors, twins: Mapping[str, str], limit: int | None, split_any_dtype: bool
) -> list[ShardItems]:
    """With no `limit`, shards of whole tensors, each about one task's work."""
    keys = [key for key in tensors.keys() if key not in twins]
    infos = dict(zip(keys, tensors.infos(keys), strict=True))
    room = limit or task_size(sum(info.nbytes for info in infos.values()))
    # First by an estimate, since listing so many slices would take minutes.
    split = (
        info for info in infos.values() if info.nbytes > room and (split_any_dtype or tensorflow_joins(info))
    )
    _check_count(sum(math.prod(i.shape) // max(1, room // _itemsize(i)) for i in split), room)
    shards: list[ShardItems] = [[]]
    used, kept_whole = 0, []
    for key, info in infos.items():
        items = [Item(key, None, info.nbytes)]
        if limit and info.nbytes > limit and info.shape:
            may_split, stored_slices = split_any_dtype or tensorflow_joins(info), _own_slices(key, info)
            if stored_slices and not (may_split and max(item.nbytes for item in stored_slices) > limit):
                items = stored_slices
            elif may_split:
                items = _split(key, info, limit)
            else:
                kept_whole.append(key)
        for item in items:
            if shards[-1] and used + item.nbytes > room:
                shards.append([])
                used = 0
            shards[-1].append(item)
            used += item.nbytes
    _check_count(len(shards), room)
    if kept_whole:
        notify(
            f"kept whole, above the shard size, because TensorFlow could not join their slices: "
            f"{listed(kept_whole)}; split_any_dtype (--split-any-dtype) splits them"
        )
    return shards


def _check_count(shards: int, limit: int) -> None:
    if shards >= entries.MAX_SHARDS:
        raise ValueError(
            f"a shard size of {limit} bytes gives {shards:,} shards or more, which is past the limit of "
            f"{entries.MAX_SHARDS:,}; give a larger size, such as 2GB"
        )


def tensorflow_joins(info: TensorInfo) -> bool:
    return (
        info.dtype_name in entries.TENSORFLOW_JOINS and len(info.shape) <= entries.TENSORFLOW_JOINS_UP_TO_RANK
    )


def _itemsize(info: TensorInfo) -> int:
    """The bytes of one element. For strings, that is their mean size."""
    return -(-info.nbytes // max(1, math.prod(info.shape)))


def _own_slices(key: str, info: TensorInfo) -> list[Item]:
    """The tensor's stored slices, if they are runs of rows in order. Otherwise none."""
    boxes = [region.box_of(spelling, info.shape) for spelling in info.slices]
    items = (
        Item(key, box, region.volume(box) * _itemsize(info), spelling)
        for box, spelling in zip(boxes, info.slices, strict=True)
    )
    return list(items) if region.are_rows_in_order(boxes, info.shape) else []


def _split(key: str, info: TensorInfo, limit: int) -> list[Item]:
    whole, itemsize = region.whole(info.shape), _itemsize(info)
    return [
        Item(key, box, region.volume(box) * itemsize)
        for box in region.chunks(whole, max(1, limit // itemsize))
    ]


def write(
    transaction: Transaction,
    tensors: Tensors,
    twins: Mapping[str, str],
    shards: list[ShardItems] | None = None,
    executor: "Executor | None" = None,
    meanwhile: Callable[[], object] | None = None,
) -> None:
    """Writes the tensors, in one shard unless `shards` says otherwise. `Part.finish` runs `meanwhile`."""
    if shards is None:
        part = transaction.sole_part()
        part.add_tensors(tensors, [key for key in tensors.keys() if key not in twins])
        part.add_twins(twins)
        transaction.commit_sole(part, tensors.context, meanwhile)
        return
    # Shards that share a tensor go to one task, which then reads and verifies that tensor once.
    groups: list[list[ShardItems]] = []
    for shard in filter(None, shards):
        if not groups or groups[-1][-1][-1].key != shard[0].key:
            groups.append([])
        groups[-1].append(shard)
    write_group = partial(_write_group, transaction.ticket(), transaction.prefix, twins)
    sizes = [sum(item.nbytes for shard in group for item in shard) for group in groups]
    # Uploads of small shards wait on the network, and take little memory, so they go side by side.
    is_small = max(sizes, default=0) <= _SMALL_SHARD and tensors.traits.suits_any_thread
    threads = transaction.prefix.storage.min_threads if is_small else 1
    written = run_tasks([partial(write_group, group) for group in groups], tensors, sizes, executor, threads)
    transaction.commit_parts([part for parts in written for part in parts], tensors.context)


def _write_group(
    ticket: Ticket, prefix: Location, twins: Mapping[str, str], shards: Sequence[ShardItems], tensors: Tensors
) -> list[Written]:
    written = []
    streams: dict[str, ElementStream] = {}
    for shard in shards:
        with ticket.part(prefix) as part:
            for is_whole, run in groupby(shard, lambda item: item.box is None):
                if is_whole:
                    part.add_tensors(tensors, [item.key for item in run])
                    continue
                for key, box, _, spelling in run:
                    assert box is not None
                    if key not in streams:
                        streams = {key: ElementStream.of(tensors, key)}
                    info, chunks = tensors.info(key), streams[key].take(region.volume(box))
                    where = (
                        slicing.of_region(key, info.shape, spelling)
                        if spelling
                        else slicing.of_box(info.shape, box)
                    )
                    part.add_slice(key, dtypes.BY_NAME[info.dtype_name], where, chunks)
                    part.appender.settle()  # The next slice draws on the same stream.
            held = {item.key for item in shard}
            part.add_twins({key: first for key, first in twins.items() if first in held})
            written.append(part.finish())
    return written
