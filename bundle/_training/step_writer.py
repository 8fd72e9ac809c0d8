"""Writes one step. Each way returns once it has taken the state, giving the rest of the work."""

import math
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from bundle._checkpoint.destination import Destination
from bundle._checkpoint.save import of_state, plan_save
from bundle._checkpoint.step_note import note_of
from bundle._core import dtypes, region
from bundle._core.derived import Derived
from bundle._core.errors import BundleError
from bundle._core.reporting import listed
from bundle._core.source import Source
from bundle._core.tensors import Context, TensorInfo, Tensors, Tree
from bundle._formats.base import SaveOptions
from bundle._formats.bundle import FORMAT as BUNDLE
from bundle._formats.bundle import entries, sharding
from bundle._formats.bundle.part import Written
from bundle._formats.bundle.reader import BundleTensors
from bundle._formats.bundle.transaction import Ticket, Transaction
from bundle._frameworks import LocalShard, adapter_for
from bundle._state import differences, record
from bundle._state.capture import Captured, info_of
from bundle._state.graph.graphing import with_object_graph
from bundle._state.hashing import digests
from bundle._state.memory import MemoryTensors, identity, local_parts
from bundle._state.record import RECORD_KEY, Record
from bundle._state.ties import find_ties
from bundle._storage import Location
from bundle._storage.base import Version
from bundle._storage.commit.staging import run_requests
from bundle._training.divergence import levels_in
from bundle._training.families import Families, PieceId, in_source
from bundle._training.history import NewStep
from bundle._training.incremental import Share
from bundle._training.lineage import Origin
from bundle._training.ranks import Ranks
from bundle._training.snapshot import Snapshot

Placed = dict[str, tuple[str, Version]]
Levels = Mapping[str, int]


class SaveJob(NamedTuple):
    step: int
    prefix: Location
    metrics: Mapping[str, float]
    snapshot: Snapshot | None  # None to write from the caller's own tensors.
    families: Families | None  # For an incremental step.
    finds_levels: bool
    admit: Callable[[Collection[Any]], Origin]  # Takes the state's tensors, and may refuse the step.
    new_step: Callable[[Origin, Mapping[str, float], Transaction], NewStep]  # Called on the first rank.


def is_stored(state: Any) -> bool:
    """A source, or a dict of a reader's items. It may be lazy, so it is written before `save` returns."""
    return isinstance(state, Source) or (
        isinstance(state, Mapping) and RECORD_KEY in state and bool(MemoryTensors.flat(state))
    )


def write_alone(job: SaveJob, state: Any, object_graph: bool) -> Callable[[], None]:
    if is_stored(state):
        job, origin, tensors = job._replace(finds_levels=False), job.admit(()), of_state(state, object_graph)
    else:
        captured = Captured(state, numbers_as_tensors=object_graph)
        _check_dtypes(captured)
        local, origin = local_parts(captured.tensors), job.admit(captured.tensors.values())
        is_copied = job.snapshot and not job.families
        tensors = MemoryTensors.nested(captured, _taken(job, local, captured.infos) if is_copied else local)
        tensors = with_object_graph(tensors, captured.links) if object_graph else tensors
    if not job.families:
        return partial(_finish_alone, job, origin, tensors)
    tensors, _, _, twins = plan_save(Destination(job.prefix, BUNDLE), tensors, SaveOptions())
    infos = dict(zip(keys := tensors.keys(), tensors.infos(keys), strict=True))
    values = {key: _value_of(tensors, key, info) for key, info in infos.items() if key not in twins}
    forms = {(key, info.shape, region.whole(info.shape)): info for key, info in infos.items()}
    pieces = _taken(job, {piece: values[twins.get(piece[0], piece[0])] for piece in forms}, forms)
    return partial(_finish_incremental, job, origin, pieces, tensors.context)


def _value_of(tensors: Tensors, key: str, info: TensorInfo) -> Any:
    """The caller's own tensor, if it is one."""
    while isinstance(tensors, Derived) and tensors.traits.is_resident:
        tensors, key = tensors.origin_of(key)
    is_given = isinstance(tensors, MemoryTensors) and isinstance(tensors.tensors, dict)
    return tensors.tensors[key] if is_given else in_source(tensors, key, info)  # type: ignore[attr-defined]


def _taken(job: SaveJob, tensors: dict[Any, Any], infos: Mapping[Any, TensorInfo]) -> dict[Any, Any]:
    """What stands for each tensor once `save` has returned."""
    if not job.snapshot:
        return tensors
    if not (unchanged := job.families and job.families.unchanged(tensors, infos)):
        return job.snapshot.take(tensors, infos)
    changed = {piece: tensor for piece, tensor in tensors.items() if piece not in unchanged}
    return tensors | unchanged | job.snapshot.take(changed, infos)


def _finish_incremental(job: SaveJob, origin: Origin, pieces: dict[PieceId, Any], context: Context) -> None:
    with Transaction(job.prefix, durable=True, blocks=True) as transaction:
        new = job.new_step(origin, job.metrics or context.metrics, transaction)
        _write_shares(job, Ranks(), transaction.ticket(), pieces, lambda: (transaction, new, context))


def _check_dtypes(state: Captured) -> None:
    for key, info in state.infos.items():
        if info.dtype_name not in entries.CODES:
            entries.code_of(key, dtypes.BY_NAME[info.dtype_name])


def _finish_alone(job: SaveJob, origin: Origin, tensors: Tensors) -> None:
    tensors, _, _, twins = plan_save(Destination(job.prefix, BUNDLE), tensors, SaveOptions())
    with Transaction(job.prefix, durable=True, blocks=True) as transaction:
        new = job.new_step(origin, job.metrics or tensors.context.metrics, transaction)
        if isinstance(tensors, BundleTensors) and (note := note_of(tensors.index)):
            new.levels = note.nonfinite

        def scan() -> None:
            new.levels = levels_in(tensors)

        sharding.write(transaction, tensors, twins, meanwhile=scan if job.finds_levels else None)
    new.finish()


def _write_shares(
    job: SaveJob,
    ranks: Ranks,
    ticket: Ticket,
    pieces: dict[PieceId, Any],
    first_ranks: Callable[[], tuple[Transaction, NewStep, Context]],
) -> None:
    """Every rank writes its pieces, and the first commits them."""
    shares: list[Share] = []

    def note_levels(reports: list[Levels]) -> NewStep:
        new, pairs = first_ranks()[1], (pair for own in reports for pair in own.items())
        new.levels = (
            dict(sorted(pairs, key=lambda pair: pair[1])) if job.finds_levels or job.families else None
        )
        return new

    def compare() -> Levels:
        shares.append(Share(pieces, job.prefix, job.families))
        return shares[0].levels()

    def write() -> tuple[list[Written], Levels]:
        if outlook:
            shares[0].choose_base(*outlook)
        share, levels = shares[0] if shares else Share(pieces, job.prefix, None), dict[str, int]()
        return share.write(
            ticket, lambda: (job.finds_levels or outlook) and levels.update(share.levels())
        ), levels

    def commit(reports: list[tuple[list[Written], Levels]]) -> Placed:
        transaction, new, context = first_ranks()
        with transaction:
            note_levels([levels for _, levels in reports])
            transaction.commit_parts([part for own, _ in reports for part in own], context)
        placed = _placed(transaction) if outlook else {}
        new.finish()
        return placed

    # What an incremental step may build on depends on which steps will be kept, and so on its own levels.
    outlook = job.families and ranks.gather_and_broadcast(compare, lambda own: note_levels(own).outlook())
    placed = ranks.gather_and_broadcast(write, commit)
    if outlook:
        shares[0].remember(job.step, placed)
    if job.families and job.snapshot:
        pieces.clear()  # So that the copies which are not kept are freed now.
        job.snapshot.keep_only(job.families.moving)


def _placed(transaction: Transaction) -> Placed:
    files = transaction.placed if transaction.version else {}
    versions = run_requests(transaction.prefix, [file.version for file in files.values()])
    return {
        path: (file.path, version)
        for (path, file), version in zip(files.items(), versions, strict=True)
        if version
    }


class _Report(NamedTuple):
    step: int
    origin: Origin
    metrics: Mapping[str, float]
    tree: bytes
    holding: differences.Holding


class JointWrite:
    """Each rank writes its own shards. The ranks share out the tensors that several of them hold whole."""

    def __init__(self, job: SaveJob, ranks: Ranks) -> None:
        self._job, self._ranks = job, ranks
        self._state: Captured | None = None
        self._shards: dict[str, list[LocalShard]] = {}
        self._cleanup = ExitStack()
        self._planned: Callable[[], tuple[Transaction, NewStep, Context]] = NotImplemented  # On rank 0.

    def begin(self, state: Any) -> Callable[[], None]:
        with self._cleanup as cleanup:
            ticket, tasks = self._ranks.gather_and_broadcast(partial(self._report, state), self._plan)
            pieces, infos = self._own_pieces(tasks[self._ranks.rank])
            if self._job.snapshot:
                self._ranks.gather_and_broadcast(
                    lambda: pieces.update(_taken(self._job, pieces, infos)), lambda _: None
                )
            self._state, self._shards, self._cleanup = None, {}, cleanup.pop_all()

        def finish() -> None:
            with self._cleanup:
                _write_shares(self._job, self._ranks, ticket, pieces, self._planned)

        return finish

    def _report(self, state: Any) -> _Report:
        captured = self._state = Captured(state)
        _check_dtypes(captured)
        whole, infos = {}, captured.infos
        for key, tensor in captured.tensors.items():
            adapter = adapter_for(tensor)
            assert adapter is not None
            if not math.prod(infos[key].shape):  # Empty slices would store nothing.
                whole[key] = captured.tensors[key] = np.empty(infos[key].shape, infos[key].dtype)
            elif (shards := adapter.own_shards(tensor)) is not None:
                self._shards[key] = shards
            else:
                whole[key] = tensor
        ties = find_ties(
            {key: infos[key] for key in whole}, lambda keys: [identity(whole[k], infos[k]) for k in keys]
        )
        hashes = digests({key: tensor for key, tensor in whole.items() if key not in ties}, infos)
        contents = {key: (infos[key], hashes.get(ties.get(key, key), b"")) for key in whole}
        holding = differences.Holding(contents, ties, captured.buffers(), captured.ranked)
        origin = self._job.admit(captured.tensors.values())
        return _Report(
            self._job.step, origin, self._job.metrics, record.encode(Record(captured.root)), holding
        )

    def _plan(self, reports: list[_Report]) -> tuple[Ticket, list[dict[str, str]]]:
        if len(steps := sorted({report.step for report in reports})) > 1:
            raise BundleError(f"the ranks are saving different steps: {listed(steps)}")
        roots = {tree: record.decode(tree, "the state").root for tree in {report.tree for report in reports}}
        root, tasks = differences.joined([roots[r.tree] for r in reports], [r.holding for r in reports])
        names = dict.fromkeys(name for report in reports for name in report.metrics)
        given = {name: [r.metrics[name] for r in reports if name in r.metrics] for name in names}
        metrics = {name: own[0] if len(set(own)) == 1 else sum(own) / len(own) for name, own in given.items()}
        transaction = self._cleanup.enter_context(Transaction(self._job.prefix, durable=True, blocks=True))
        self._planned = cache(
            lambda: (
                transaction,
                self._job.new_step(reports[0].origin, metrics, transaction),
                Context(Tree(root)),
            )
        )
        return transaction.ticket(), tasks

    def _own_pieces(self, task: Mapping[str, str]) -> tuple[dict[PieceId, Any], dict[PieceId, Any]]:
        """`task` maps each key that this rank is to write whole to the key of that tensor in its state."""
        assert self._state is not None
        tensors, infos = self._state.tensors, self._state.infos
        parts = [
            (new, key, LocalShard(region.whole(infos[key].shape), tensors[key])) for new, key in task.items()
        ]
        parts += [(key, key, shard) for key, own in self._shards.items() for shard in own]
        pieces, forms = {}, {}
        for new, key, (box, local) in parts:
            piece = new, infos[key].shape, box
            pieces[piece] = local
            forms[piece] = info_of(dtypes.BY_NAME[infos[key].dtype_name], region.shape_of(box))
        return pieces, forms
