"""Writes one step. One process is a job of one rank, which has no other to share its tensors with."""

import math
from collections.abc import Collection, Hashable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from bundle._checkpoint.destination import Destination
from bundle._checkpoint.run.note import note_of
from bundle._checkpoint.run.step import Step
from bundle._checkpoint.save import plan_save
from bundle._core import dtypes, region
from bundle._core.derived import Derived
from bundle._core.errors import BundleError, OverwrittenError
from bundle._core.finite import Finiteness
from bundle._core.reporting import listed
from bundle._core.tensors import Context, TensorInfo, Tensors, Tree, info_of
from bundle._formats.base import SaveOptions
from bundle._formats.bundle import FORMAT as BUNDLE
from bundle._formats.bundle import entries, sharding
from bundle._formats.bundle.compression import Compression
from bundle._formats.bundle.part import Written
from bundle._formats.bundle.reader import BundleTensors
from bundle._formats.bundle.transaction import Ticket, Transaction
from bundle._frameworks import LocalShard, adapter_for
from bundle._state import differences, record
from bundle._state.capture import Captured
from bundle._state.graph.graphing import with_object_graph
from bundle._state.hashing import digests
from bundle._state.memory import MemoryTensors, identity, local_parts
from bundle._state.opening import is_stored, of_state
from bundle._state.record import Record
from bundle._state.ties import find_ties
from bundle._state.tree import Path
from bundle._storage import Location
from bundle._training.changes import Change, change_of, changed_keys
from bundle._training.families import Families, PieceId, in_source
from bundle._training.incremental import Placed, Share, placed_by
from bundle._training.new_step import Keeper, NewStep
from bundle._training.ranks import Ranks
from bundle._training.snapshot import Snapshot
from bundle._transfer.divergence import nonfinite_in

Nonfinite = Mapping[str, Finiteness]


class SaveJob(NamedTuple):
    step: int
    prefix: Location
    metrics: Mapping[str, float]
    snapshot: Snapshot | None  # None to write from the caller's own tensors.
    families: Families | None  # For an incremental step.
    finds_nonfinite: bool
    object_graph: bool | None  # None for one if the state holds TensorFlow's objects.
    compress: bool


def mean_metrics(reports: Collection[Mapping[str, float]]) -> dict[str, float]:
    """Each metric's mean over the ranks that give it."""
    names = dict.fromkeys(name for report in reports for name in report)
    given = {name: [report[name] for report in reports if name in report] for name in names}
    return {name: each[0] if len(set(each)) == 1 else sum(each) / len(each) for name, each in given.items()}


@dataclass
class _Taken:
    """A rank's share of a state. Only the first rank's has the context, the metrics and `ranked`."""

    again: Step | None  # The step that is being saved again, if one is.
    pieces: dict[PieceId, Any] = field(default_factory=dict)
    whole: Tensors | None = None  # In place of pieces, if one process writes everything to one file.
    context: Context = field(default_factory=Context)
    metrics: Mapping[str, float] = field(default_factory=dict)
    ranked: Collection[Path] = ()


class _Report(NamedTuple):
    step: int
    metrics: Mapping[str, float]
    tree: bytes
    holding: differences.Holding


class StepWrite:
    """Making it takes the state, and `finish` does the rest. Only the first rank uses the keeper."""

    def __init__(self, job: SaveJob, ranks: Ranks, keeper: Keeper, state: Any) -> None:
        self._job, self._ranks, self._keeper = job, ranks, keeper
        self._heir_of: Step | None = None
        self._cleanup = ExitStack()
        self._begun: tuple[Transaction, NewStep] = NotImplemented  # On the first rank, during `finish`.
        self._taken = self._take_alone(state) if ranks.size == 1 else self._take_share(state)

    def _take_alone(self, state: Any) -> _Taken:
        job, taken = self._job, _Taken(self._keeper.admit(self._job.step))
        if is_stored(state):
            self._job, tensors = (
                job._replace(finds_nonfinite=False),
                of_state(state, job.object_graph, job.step),
            )
        else:
            captured = Captured(state, numbers_as_tensors=bool(job.object_graph))
            _check_dtypes(captured)
            local, taken.ranked = local_parts(captured.tensors), captured.ranked
            is_copied = job.snapshot and not job.families
            tensors = MemoryTensors.nested(
                captured, _copied(job, local, captured.infos) if is_copied else local
            )
            if job.object_graph or (job.object_graph is None and captured.suits_graph):
                tensors = with_object_graph(tensors, captured.links, job.step)
        taken.context, taken.metrics = tensors.context, job.metrics or tensors.context.metrics
        if not job.families:
            taken.whole = tensors
            return taken
        tensors, _, _, twins = plan_save(Destination(job.prefix, BUNDLE), tensors, SaveOptions())
        taken.pieces, taken.context = _copied(job, *_pieces_of(tensors, twins)), tensors.context
        return taken

    def _take_share(self, state: Any) -> _Taken:
        """Each rank writes its own shards. They share out the tensors that several of them hold whole."""
        job, taken, shards, states = self._job, _Taken(None), dict[str, list[LocalShard]](), list[Captured]()

        def capture() -> Mapping[Path, Hashable]:
            states[:] = [Captured(state, is_staged=bool(self._ranks.are_stages))]
            return states[0].stage_marks

        if self._ranks.are_stages is None:
            self._ranks.are_stages = self._ranks.gather_and_broadcast(capture, _are_stages)
            states = [] if self._ranks.are_stages else states

        def report() -> _Report:
            if not states:
                capture()
            holding = _holding_of(states[0], shards)
            return _Report(job.step, job.metrics, record.encode(Record(states[0].root)), holding)

        def share_out(reports: list[_Report]) -> tuple[Step | None, list[dict[str, str]]]:
            if len(steps := sorted({report.step for report in reports})) > 1:
                raise BundleError(f"the ranks are saving different steps: {listed(steps)}")
            again = self._keeper.admit(job.step)
            roots = {tree: record.decode(tree, "the state").root for tree in {r.tree for r in reports}}
            root, tasks = differences.joined([roots[r.tree] for r in reports], [r.holding for r in reports])
            taken.context, taken.metrics = (
                Context(Tree(root), variables=states[0].variables),
                mean_metrics([r.metrics for r in reports]),
            )
            taken.ranked = {path for report in reports for path in report.holding.ranked}
            return again, tasks

        taken.again, tasks = self._ranks.gather_and_broadcast(report, share_out)
        taken.pieces, infos = _own_pieces(states[0], shards, tasks[self._ranks.rank])
        if job.snapshot:
            self._ranks.gather_and_broadcast(
                lambda: taken.pieces.update(_copied(job, taken.pieces, infos)), lambda _: None
            )
        return taken

    def finish(self) -> None:
        job, taken, ranks = self._job, self._taken, self._ranks
        try:
            if taken.again and ranks.gather_and_broadcast(self._compare, self._only_adds_metrics):
                return
            if taken.whole:
                self._write_whole(taken.whole)
            else:
                self._write_in_pieces()
        finally:
            self._cleanup.close()
            taken.pieces.clear()  # So that the copies which are not kept are freed now.
            taken.whole = None
        if job.families and job.snapshot:
            job.snapshot.trim(job.families.moving)

    def _write_in_pieces(self) -> None:
        def write() -> None:
            self._write_pieces(self._ranks.on_first(lambda: self._begin().ticket()))

        try:
            write()
        except (FileNotFoundError, OverwrittenError):
            if not self._job.families:
                raise
            # The step that it was building on has been deleted meanwhile, by `prune`, say.
            self._cleanup.close()
            self._job.families.forget_files()
            write()

    def _compare(self) -> tuple[set[str], set[str]]:
        pieces = _pieces_of(self._taken.whole, {})[0] if self._taken.whole else self._taken.pieces
        return {key for key, _, _ in pieces}, changed_keys(self._job.prefix, pieces)

    def _only_adds_metrics(self, reports: list[tuple[set[str], set[str]]]) -> bool:
        taken, (keys, changed) = (
            self._taken,
            (set[str]().union(*column) for column in zip(*reports, strict=True)),
        )
        assert taken.again is not None
        change = change_of(self._job.prefix, taken.context, keys, changed, taken.ranked)
        self._heir_of, head = taken.again if change < Change.WEIGHTS else None, self._keeper.ledger.head
        # The run goes on from its newest step, so that one must have the random states as they are now.
        allowed = Change.NONE if head and head.id == taken.again.id else Change.INCIDENTAL
        return change <= allowed and self._keeper.add_metrics(taken.again, taken.metrics)

    def _begin(self) -> Transaction:
        job = self._job
        compression = Compression() if job.compress else None
        transaction = self._cleanup.enter_context(
            Transaction(job.prefix, durable=True, blocks=True, compression=compression)
        )
        self._begun = (
            transaction,
            NewStep(self._keeper, job.step, self._taken.metrics, transaction, self._heir_of),
        )
        return transaction

    def _end(self) -> None:
        self._cleanup.close()
        self._begun[1].finish()

    def _write_whole(self, tensors: Tensors) -> None:
        tensors, _, _, twins = plan_save(Destination(self._job.prefix, BUNDLE), tensors, SaveOptions())
        transaction, new = self._begin(), self._begun[1]
        if isinstance(tensors, BundleTensors) and (note := note_of(tensors.index)):
            new.nonfinite = note.nonfinite

        def scan() -> None:
            new.nonfinite = nonfinite_in(tensors)

        sharding.write(transaction, tensors, twins, meanwhile=scan if self._job.finds_nonfinite else None)
        self._end()

    def _write_pieces(self, ticket: Ticket) -> None:
        """Every rank writes its pieces, and the first commits them."""
        job, pieces, shares = self._job, self._taken.pieces, list[Share]()

        def note_nonfinite(reports: list[Nonfinite]) -> NewStep:
            new, pairs = self._begun[1], (pair for nonfinite in reports for pair in nonfinite.items())
            if job.finds_nonfinite or job.families:
                new.nonfinite = dict(sorted(pairs, key=lambda pair: pair[1]))
            return new

        def compare() -> Nonfinite:
            shares.append(Share(pieces, job.prefix, job.families))
            return shares[0].nonfinite()

        def write() -> tuple[list[Written], Nonfinite]:
            if outlook:
                shares[0].choose_base(*outlook)
            share, nonfinite = (
                shares[0] if shares else Share(pieces, job.prefix, None),
                dict[str, Finiteness](),
            )

            def scan() -> None:
                if job.finds_nonfinite or outlook:
                    nonfinite.update(share.nonfinite())

            return share.write(ticket, scan), nonfinite

        def commit(reports: list[tuple[list[Written], Nonfinite]]) -> Placed:
            transaction = self._begun[0]
            note_nonfinite([nonfinite for _, nonfinite in reports])
            transaction.commit_parts([part for parts, _ in reports for part in parts], self._taken.context)
            placed = placed_by(transaction) if outlook else {}
            self._end()
            return placed

        # An incremental step builds on the steps that will be kept, which depend on whether it is finite.
        gather = self._ranks.gather_and_broadcast
        outlook = job.families and gather(compare, lambda reports: note_nonfinite(reports).outlook())
        placed = gather(write, commit)
        if outlook:
            shares[0].remember(job.step, placed)


def _are_stages(marks: list[Mapping[Path, Hashable]]) -> bool | None:
    """Whether the ranks are a pipeline's stages. None while nothing in the state tells."""
    return any(mark != marks[0] for mark in marks) if any(marks) else None


def _pieces_of(
    tensors: Tensors, twins: Mapping[str, str]
) -> tuple[dict[PieceId, Any], dict[PieceId, TensorInfo]]:
    infos = dict(zip(keys := tensors.keys(), tensors.infos(keys), strict=True))
    values = {key: _value_of(tensors, key, info) for key, info in infos.items() if key not in twins}
    forms = {(key, info.shape, region.whole(info.shape)): info for key, info in infos.items()}
    return {piece: values[twins.get(piece[0], piece[0])] for piece in forms}, forms


def _value_of(tensors: Tensors, key: str, info: TensorInfo) -> Any:
    """The caller's own tensor, if it is one."""
    while isinstance(tensors, Derived) and tensors.traits.is_resident:
        tensors, key = tensors.origin_of(key)
    is_given = isinstance(tensors, MemoryTensors) and isinstance(tensors.tensors, dict)
    return tensors.tensors[key] if is_given else in_source(tensors, key, info)  # type: ignore[attr-defined]


def _copied(job: SaveJob, tensors: dict[Any, Any], infos: Mapping[Any, TensorInfo]) -> dict[Any, Any]:
    """What stands for each tensor once `save` has returned."""
    if not job.snapshot:
        return tensors
    if not (unchanged := job.families and job.families.unchanged(tensors, infos)):
        return job.snapshot.take(tensors, infos)
    changed = {piece: tensor for piece, tensor in tensors.items() if piece not in unchanged}
    return tensors | unchanged | job.snapshot.take(changed, infos)


def _check_dtypes(state: Captured) -> None:
    for key, info in state.infos.items():
        if info.dtype_name not in entries.CODES:
            entries.code_of(key, dtypes.BY_NAME[info.dtype_name])


def _holding_of(captured: Captured, shards: dict[str, list[LocalShard]]) -> differences.Holding:
    """What this rank holds whole. Its shards of the other tensors are added to `shards`."""
    _check_dtypes(captured)
    whole, infos = {}, captured.infos
    for key, tensor in captured.tensors.items():
        adapter = adapter_for(tensor)
        assert adapter is not None
        if not math.prod(infos[key].shape):  # Empty slices would store nothing.
            whole[key] = captured.tensors[key] = np.empty(infos[key].shape, infos[key].dtype)
        elif (local := adapter.own_shards(tensor)) is not None:
            shards[key] = local
        else:
            whole[key] = tensor
    ties = find_ties(
        {key: infos[key] for key in whole}, lambda keys: [identity(whole[k], infos[k]) for k in keys]
    )
    hashes = digests({key: tensor for key, tensor in whole.items() if key not in ties}, infos)
    contents = {key: (infos[key], hashes.get(ties.get(key, key), b"")) for key in whole}
    return differences.Holding(contents, ties, captured.buffers(), captured.ranked)


def _own_pieces(
    state: Captured, shards: Mapping[str, list[LocalShard]], task: Mapping[str, str]
) -> tuple[dict[PieceId, Any], dict[PieceId, TensorInfo]]:
    """`task` maps each key that this rank is to write whole to the key of that tensor in its state."""
    tensors, infos = state.tensors, state.infos
    parts = [
        (new, key, LocalShard(region.whole(infos[key].shape), tensors[key])) for new, key in task.items()
    ]
    parts += [(key, key, shard) for key, local in shards.items() for shard in local]
    pieces, forms = {}, {}
    for new, key, (box, values) in parts:
        piece = new, infos[key].shape, box
        pieces[piece] = values
        forms[piece] = info_of(dtypes.BY_NAME[infos[key].dtype_name], region.shape_of(box))
    return pieces, forms
