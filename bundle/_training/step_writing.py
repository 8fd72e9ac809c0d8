"""Writes one step. Each function returns once it has taken the state, giving the rest of the work."""

import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from bundle._bundle import entries
from bundle._bundle.index import stage
from bundle._bundle.merge import commit_parts
from bundle._bundle.part import staged_part
from bundle._bundle.sharding import write_bundle
from bundle._core import region
from bundle._core.checksum import crc32c
from bundle._core.dtypes import stored_form
from bundle._core.errors import BundleError, UnsupportedTypeError
from bundle._core.region import Box, Shape
from bundle._core.reporting import notify, some
from bundle._core.source import Source, Tree
from bundle._frameworks import Shard, adapter_for
from bundle._state import record
from bundle._state import tree as trees
from bundle._state.flatten import flatten, where
from bundle._state.memory import MemorySource, to_array
from bundle._state.record import Record
from bundle._storage import Location
from bundle._storage.staging import Staging
from bundle._tensorflow.object_graph import with_object_graph
from bundle._training.ranks import Ranks
from bundle._training.snapshot import Snapshot

_MAX_COMPARED_ELEMENTS = 1 << 14  # Enough for any random state.


class Step(NamedTuple):
    prefix: Location
    metrics: Mapping[str, float]
    snapshot: Snapshot | None  # None to write from the caller's own tensors.
    committed: Callable[[], None]


class _Held(NamedTuple):
    tensor: Any
    shape: Shape
    shards: list[Shard] | None  # None if this process holds all of it.


def _hold(key: str, tensor: Any) -> _Held:
    adapter = adapter_for(tensor)
    assert adapter is not None
    (dtype, shape), shards = adapter.describe(tensor), adapter.own_shards(tensor)
    entries.code_of(key, dtype)
    if shards is not None and not math.prod(shape):  # Empty slices would store nothing.
        return _Held(np.empty(shape, dtype.numpy), shape, None)
    return _Held(tensor, shape, shards)


def write_alone(step: Step, state: Any, object_graph: bool) -> Callable[[], None]:
    root, tensors = flatten(state, numbers_as_tensors=object_graph)
    for key, tensor in tensors.items():
        held = _hold(key, tensor)
        if held.shards is not None and [shard.box for shard in held.shards] != [region.whole(held.shape)]:
            raise UnsupportedTypeError(
                f"tensor {key!r} is spread over several processes, which must all save it"
            )
        tensors[key] = held.shards[0].tensor if held.shards else held.tensor
    source: Source = MemorySource(step.snapshot.take(tensors) if step.snapshot else tensors, Tree(root))
    if object_graph:
        source = with_object_graph(source)

    def finish() -> None:
        write_bundle(source, step.prefix, True, Record(trees.root_of(source), step.metrics))
        step.committed()

    return finish


class _Report(NamedTuple):
    name: str
    tree: bytes
    whole: dict[str, int | None]  # The tensors that are not sharded, with a CRC of the small ones.


class JointWrite:
    """Each rank writes its own shards, and the lowest rank that has it writes any other tensor."""

    def __init__(self, step: Step, ranks: Ranks) -> None:
        self._step, self._ranks = step, ranks
        self._held: dict[str, _Held] = {}
        self._cleanup = ExitStack()
        self._planned: tuple[Staging, Record] | None = None  # On rank 0.

    def begin(self, state: Any) -> Callable[[], None]:
        with self._cleanup as cleanup:
            lease, owners = self._ranks.consult(partial(self._report, state), self._plan)
            pieces: dict[tuple[str, Shape, Box], Any] = {}
            for key, (tensor, shape, shards) in self._held.items():
                if shards is None:
                    shards = (
                        [Shard(region.whole(shape), tensor)] if owners.get(key) == self._ranks.rank else []
                    )
                pieces.update({(key, shape, shard.box): shard.tensor for shard in shards})
            self._held = {}
            if snapshot := self._step.snapshot:
                self._ranks.consult(lambda: pieces.update(snapshot.take(pieces)), lambda _: None)
            self._cleanup = cleanup.pop_all()
        return partial(self._finish, Location(self._step.prefix.storage, lease), pieces)

    def _report(self, state: Any) -> _Report:
        root, tensors = flatten(state)
        self._held = {key: _hold(key, tensor) for key, tensor in tensors.items()}
        whole = {key: _fingerprint(key, held) for key, held in self._held.items() if held.shards is None}
        return _Report(self._step.prefix.name, record.encode(Record(root)), whole)

    def _plan(self, reports: list[_Report]) -> tuple[str, dict[str, int]]:
        if len(names := sorted({report.name for report in reports})) > 1:
            raise BundleError(f"the ranks are saving different steps: {some(names)}")
        root, *others = (
            record.decode(tree, names[0]).root for tree in dict.fromkeys(r.tree for r in reports)
        )
        differing: dict[str, None] = {}
        for other in others:
            root = trees.union(root, other, lambda path: differing.setdefault(where(path)))
        owners: dict[str, int] = {}
        for rank, report in enumerate(reports):
            for key, crc in report.whole.items():
                if reports[owners.setdefault(key, rank)].whole[key] != crc:
                    differing.setdefault(key)
        if differing:
            notify(
                f"{some(list(differing))} differ between ranks, and only the lowest rank's are saved; "
                "give a per-rank value a key that holds the rank"
            )
        staging = self._cleanup.enter_context(stage(self._step.prefix, durable=True))
        self._planned = staging, Record(root, self._step.metrics)
        return staging.lease.path, owners

    def _finish(self, lease: Location, pieces: dict[tuple[str, Shape, Box], Any]) -> None:
        def write() -> str:
            with staged_part(lease, durable=True) as (part, prefix):
                for (key, shape, box), tensor in pieces.items():
                    part.add_box(key, shape, box, tensor)
            return prefix.path

        def commit(paths: list[str]) -> None:
            assert self._planned is not None
            staging, state = self._planned
            with staging:
                commit_parts(staging, [Location(lease.storage, path) for path in paths], state)
            self._step.committed()

        with self._cleanup:
            self._ranks.consult(write, commit)


def _fingerprint(key: str, held: _Held) -> int | None:
    if math.prod(held.shape) > _MAX_COMPARED_ELEMENTS:
        return None
    dtype, array = to_array(key, held.tensor)
    return crc32c(stored_form(array).tobytes() if dtype.itemsize else b"".join(array.flat))
