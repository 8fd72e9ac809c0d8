"""Writes one step. Each way returns once it has taken the state, giving the rest of the work."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from bundle._checkpoint.fitting import fitted
from bundle._checkpoint.save import of_state
from bundle._core import dtypes, region
from bundle._core.checksum import crc32c
from bundle._core.errors import BundleError
from bundle._core.reporting import listed, notify
from bundle._core.source import Source
from bundle._core.tensors import Tensors
from bundle._formats.bundle import entries, sharding
from bundle._formats.bundle.part import Written
from bundle._formats.bundle.saving import WRITER, contents
from bundle._formats.bundle.transaction import Ticket, Transaction
from bundle._frameworks import LocalShard, adapter_for
from bundle._state import record
from bundle._state import tree as trees
from bundle._state.capture import Captured, info_of
from bundle._state.graph.graphing import with_object_graph
from bundle._state.graph.object_graph import restorable
from bundle._state.memory import MemoryTensors, local_parts
from bundle._state.record import RECORD_KEY, Record
from bundle._storage import Location
from bundle._storage.base import Version
from bundle._storage.commit.staging import run_requests
from bundle._training.divergence import any_nan
from bundle._training.incremental import PieceId, Share, StepFingerprints
from bundle._training.ranks import Ranks
from bundle._training.snapshot import Snapshot
from bundle._transfer.appender import small_bytes

Placed = dict[str, tuple[str, Version]]


class Step(NamedTuple):
    prefix: Location
    snapshot: Snapshot | None  # None to write from the caller's own tensors.
    lines: Sequence[StepFingerprints] | None  # For an incremental step.
    finds_nan: bool
    # These two run on rank 0: before the commit, and once it is durable. The flag says if the step has
    # no NaN.
    metrics: Callable[[Transaction], Mapping[str, float]]
    committed: Callable[[Transaction, Mapping[str, float], bool | None], None]


def is_stored(state: Any) -> bool:
    """A source, or a dict of a reader's items. It may be lazy, so it is written before `save` returns."""
    return isinstance(state, Source) or (
        isinstance(state, Mapping) and RECORD_KEY in state and bool(MemoryTensors.flat(state))
    )


def write_alone(step: Step, state: Any, object_graph: bool) -> Callable[[], StepFingerprints | None]:
    if is_stored(state):
        return partial(
            _finish_alone, step._replace(lines=None, finds_nan=False), of_state(state, object_graph)
        )
    captured = Captured(state, numbers_as_tensors=object_graph)
    _check_dtypes(captured)
    local = local_parts(captured.tensors)
    tensors: Tensors = MemoryTensors.nested(
        captured, step.snapshot.take(local, captured.infos) if step.snapshot else local
    )
    return partial(
        _finish_alone, step, with_object_graph(tensors, captured.links) if object_graph else tensors
    )


def _check_dtypes(state: Captured) -> None:
    for key, info in state.infos.items():
        if info.dtype_name not in entries.CODES:
            entries.code_of(key, dtypes.BY_NAME[info.dtype_name])


def _finish_alone(step: Step, tensors: Tensors) -> StepFingerprints | None:
    tensors = restorable(fitted(tensors, step.prefix, WRITER, allow_loss=False))
    keys, found = tensors.keys(), list[bool]()
    tensors.check(keys)

    def scan() -> None:
        found.append(not any_nan(tensors.read_whole([key])[0] for key in keys))

    meanwhile = scan if step.finds_nan else None
    with Transaction(step.prefix, durable=True, blocks=True) as transaction:
        metrics, line = step.metrics(transaction), None
        if step.lines is None:
            sharding.write(transaction, tensors, *contents(tensors, metrics), meanwhile=meanwhile)
        else:
            arrays = zip(keys, tensors.read_whole(keys), strict=True)
            share = Share(
                {(key, a.shape, region.whole(a.shape)): a for key, a in arrays}, step.prefix, step.lines
            )
            written = share.write(transaction.ticket(), meanwhile or (lambda: None))
            transaction.commit_parts(written, Record(trees.root_of(tensors), metrics))
            line = share.line(_placed(transaction))
    step.committed(transaction, metrics, found[0] if found else None)
    return line


def _placed(transaction: Transaction) -> Placed:
    files = transaction.placed if transaction.version else {}
    versions = run_requests(transaction.prefix, [file.version for file in files.values()])
    return {
        path: (file.path, version)
        for (path, file), version in zip(files.items(), versions, strict=True)
        if version
    }


class _Report(NamedTuple):
    name: str
    tree: bytes
    whole: dict[str, int]  # The tensors that are not sharded, with a CRC of a sample of each.


class JointWrite:
    """Each rank writes its own shards, and the lowest rank that has it writes any other tensor."""

    def __init__(self, step: Step, ranks: Ranks) -> None:
        self._step, self._ranks = step, ranks
        self._state: Captured | None = None
        self._shards: dict[str, list[LocalShard]] = {}
        self._cleanup = ExitStack()
        self._planned: tuple[Transaction, Any] | None = None  # On rank 0, with the tree.

    def begin(self, state: Any) -> Callable[[], StepFingerprints | None]:
        with self._cleanup as cleanup:
            ticket, owners = self._ranks.gather_and_broadcast(partial(self._report, state), self._plan)
            pieces = self._own_pieces(owners)
            if snapshot := self._step.snapshot:
                self._ranks.gather_and_broadcast(
                    lambda: pieces.update(snapshot.take(pieces, self._infos(pieces))), lambda _: None
                )
            self._state, self._shards, self._cleanup = None, {}, cleanup.pop_all()
        return partial(self._finish, ticket, pieces)

    def _report(self, state: Any) -> _Report:
        captured = self._state = Captured(state)
        _check_dtypes(captured)
        whole = {}
        for key, tensor in captured.tensors.items():
            adapter, info = adapter_for(tensor), captured.infos[key]
            assert adapter is not None
            if not math.prod(info.shape):  # Empty slices would store nothing.
                captured.tensors[key], whole[key] = np.empty(info.shape, info.dtype), 0
            elif (shards := adapter.own_shards(tensor)) is not None:
                self._shards[key] = shards
            else:
                sample = adapter.sample(tensor)
                data = small_bytes(sample) if info.nbytes else b"".join(dtypes.byte_strings(sample))
                whole[key] = crc32c(data, crc32c(repr(info).encode()))
        return _Report(self._step.prefix.name, record.encode(Record(captured.root)), whole)

    def _plan(self, reports: list[_Report]) -> tuple[Ticket, dict[str, int]]:
        if len(names := sorted({report.name for report in reports})) > 1:
            raise BundleError(f"the ranks are saving different steps: {listed(names)}")
        root, *others = (
            record.decode(tree, names[0]).root for tree in dict.fromkeys(r.tree for r in reports)
        )
        differing: dict[str, None] = {}
        for other in others:
            root = trees.union(root, other, lambda path: differing.setdefault(trees.where(path)))
        owners: dict[str, int] = {}
        for rank, report in enumerate(reports):
            for key, crc in report.whole.items():
                if reports[owners.setdefault(key, rank)].whole[key] != crc:
                    differing.setdefault(key)
        if differing:
            notify(
                f"{listed(list(differing))} differ between ranks, and only the lowest rank's are saved; "
                "wrap what each rank has for itself in bundle.PerRank"
            )
        transaction = self._cleanup.enter_context(Transaction(self._step.prefix, durable=True, blocks=True))
        self._planned = transaction, root
        return transaction.ticket(), owners

    def _own_pieces(self, owners: Mapping[str, int]) -> dict[PieceId, Any]:
        assert self._state is not None
        pieces = {}
        for key, tensor in self._state.tensors.items():
            shape = self._state.infos[key].shape
            own = [LocalShard(region.whole(shape), tensor)] if owners.get(key) == self._ranks.rank else []
            pieces.update({(key, shape, box): local for box, local in self._shards.get(key, own)})
        return pieces

    def _infos(self, pieces: Mapping[PieceId, Any]) -> dict[PieceId, Any]:
        assert self._state is not None
        infos = self._state.infos
        return {
            piece: info_of(dtypes.BY_NAME[infos[piece[0]].dtype_name], region.shape_of(piece[2]))
            for piece in pieces
        }

    def _finish(self, ticket: Ticket, pieces: dict[PieceId, Any]) -> StepFingerprints | None:
        step = self._step
        share = Share(pieces, step.prefix, step.lines)

        def write() -> tuple[list[Written], bool]:
            found: list[bool] = []
            written = share.write(ticket, lambda: found.append(step.finds_nan and any_nan(share.arrays())))
            return written, found[0]

        def commit(reports: list[tuple[list[Written], bool]]) -> Placed:
            assert self._planned is not None
            transaction, root = self._planned
            with transaction:
                metrics = step.metrics(transaction)
                transaction.commit_parts([part for own, _ in reports for part in own], Record(root, metrics))
            placed = _placed(transaction) if step.lines is not None else {}
            step.committed(
                transaction, metrics, not any(nan for _, nan in reports) if step.finds_nan else None
            )
            return placed

        with self._cleanup:
            placed = self._ranks.gather_and_broadcast(write, commit)
        return None if step.lines is None else share.line(placed)
