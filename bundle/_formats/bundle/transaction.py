"""The one way in which a bundle comes to be: stage, write parts, commit."""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple, Self

from bundle._core.errors import BundleError
from bundle._core.tensors import Context
from bundle._formats.bundle import entries
from bundle._formats.bundle.compression import Compression, is_hidden
from bundle._formats.bundle.index import BundleFiles
from bundle._formats.bundle.merge_plan import MergeInput, MergePlan
from bundle._formats.bundle.part import Part, Written
from bundle._formats.bundle.reader import BundleTensors
from bundle._formats.bundle.table import Records, build_table
from bundle._state import record
from bundle._state.record import RECORD_KEY, Record
from bundle._state.tree import Leaf
from bundle._storage import Location
from bundle._storage.base import Listing, Version
from bundle._storage.commit import stage
from bundle._storage.commit.leases import Lease
from bundle._storage.commit.staging import Data


class Ticket(NamedTuple):
    """What any process needs to write parts for a transaction. It holds no credentials."""

    lease: Lease
    blocks: bool
    compression: Compression | None

    @contextmanager
    def part(self, prefix: Location) -> Iterator[Part]:
        """Call its `finish` inside the block. `prefix` is the bundle's, as this process reaches it."""
        lease = self.lease._replace(location=Location(prefix.storage, self.lease.location.path))
        name = lease.fresh_name()
        file = lease.create(name)
        try:
            yield Part(name, file, self.blocks, compression=self.compression)
        except BaseException:
            file.discard()
            name.remove()
            raise


class AsStep(NamedTuple):
    """What makes a bundle a manager's step."""

    metrics: Mapping[str, float]
    note: Callable[[], bytes]  # Asked for last, once the tensors are written.


def _step_at(prefix: Location) -> AsStep | None:
    """A step that is edited in place stays that step."""
    with suppress(BundleError), BundleTensors(prefix) as old:
        note = old.index.step_note
        return AsStep(old.record.metrics, lambda: note) if old.record and old.record.is_step else None
    return None


class Transaction:
    """Until `commit`, an old bundle is untouched. Closing it removes whatever was not committed."""

    def __init__(
        self,
        prefix: Location,
        durable: bool,
        blocks: bool = False,
        inputs: Collection[Hashable] = (),
        compression: Compression | None = None,
    ) -> None:
        """`inputs` are the versions of the checkpoints from which the new one is made."""
        self.prefix, self._blocks, self._compression = prefix, blocks, compression
        self._files = compression.files if compression else {}
        self.as_step = _step_at(prefix) if inputs and (prefix + ".index").version() in inputs else None
        self._staging = stage(prefix, durable, BundleFiles)
        self.version: Version | None = None  # The committed index's, if that is known.
        self.placed: dict[str, Location] = {}  # If it is, where each data file has gone.

    @property
    def listing(self) -> Listing:
        """The folder when the transaction began."""
        return self._staging.listing

    def close(self) -> None:
        self._staging.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def sole_part(self, alignment: int = 1, threads: int | None = None) -> Part:
        """The part to fill before `commit_sole`."""
        return Part(*self._staging.create_sole(), self._blocks, alignment, threads, self._compression)

    def ticket(self) -> Ticket:
        lease = self._staging.share()
        lease = lease._replace(location=Location(None, lease.location.path))  # type: ignore[arg-type]
        return Ticket(lease, self._blocks, self._compression and self._compression._replace(files={}))

    def commit_sole(
        self, part: Part, context: Context, meanwhile: Callable[[], object] | None = None
    ) -> None:
        """One part's entries are the index as they are. Its slices may leave gaps, for a merge to fill."""
        if data := self._record(context, part.tensor_keys, part.has_ties):
            part.add(RECORD_KEY, data)
        part.add_files(self._files)
        path, table, _ = part.finish(meanwhile)

        def index(header: bytes) -> bytes:
            return build_table(Records.concatenated([Records.of({b"": header}), table]))

        self._publish([Data(self._at(path), True)], index)

    def commit_parts(
        self,
        parts: Sequence[Written],
        context: Context,
        watched: Sequence[tuple[Location, Version | None]] = (),
    ) -> None:
        """Check the parts that were written with this transaction's ticket, and publish them as one.

        The commit is dropped unless each `watched` file still has its version.
        """
        inputs, watched = [], list(watched)
        if self._files:
            with self.ticket().part(self.prefix) as part:
                part.add_files(self._files)
                parts = [*parts, part.finish()]
        for number, written in enumerate(parts):
            borrowed = [(self._at(path), version) for path, version in written.borrowed]
            shards = [Data(self._at(written.path), True), *(Data(file, False) for file, _ in borrowed)]
            inputs.append((MergeInput(f"part {number}", shards), written.entries))
            watched += borrowed
        plan = MergePlan.of_parts(inputs)
        plan.watched += watched
        if context.tree:
            record.reconcile(context.tree.root, self._tensor_keys(plan), f"the new {self.prefix}")
        self.commit_plan(plan, context)

    def commit_plan(self, plan: MergePlan, context: Context, then: Callable[[], None] = lambda: None) -> None:
        """`then` runs before any other writer can commit."""
        if data := self._record(context, partial(self._tensor_keys, plan), plan.has_ties):
            with self.ticket().part(self.prefix) as part:
                part.add(RECORD_KEY, data)
                written = part.finish()
                plan.add_record(Data(self._at(written.path), True), written.entries)
        self._publish(plan.data, plan.index, plan.confirm, then, plan.big_endian)

    def _tensor_keys(self, plan: MergePlan) -> list[str]:
        keys = plan.tensor_keys()
        return [key for key in keys if not is_hidden(entries.encode_key(key))] if self._compression else keys

    def _record(self, context: Context, keys: Callable[[], list[str]], has_ties: bool) -> bytes | None:
        """None if there is nothing to record, and the bundle is then TensorFlow's own."""
        metrics = self.as_step.metrics if self.as_step else context.metrics
        if not (context.tree or metrics or context.folded or self.as_step or has_ties):
            return None
        root = context.tree.root if context.tree else {key: Leaf(key, context.kind) for key in keys()}
        return record.encode(
            Record(root, metrics, self.as_step is not None, context.folded, context.variables), has_ties
        )

    def _at(self, path: str) -> Location:
        return Location(self.prefix.storage, path)

    def _publish(
        self,
        data: Sequence[Data],
        index: Callable[[bytes], bytes],
        confirm: Callable[[], None] = lambda: None,
        then: Callable[[], None] = lambda: None,
        big_endian: bool = False,
    ) -> None:
        """`index` takes the header."""

        def make_index(names: list[str]) -> bytes:
            self.placed = {
                file.location.path: self.prefix.folder / name for file, name in zip(data, names, strict=False)
            }
            note, packed = self.as_step.note() if self.as_step else b"", self._compression
            return index(
                entries.encode_header(len(names), big_endian, note, packed.header if packed else None)
            )

        def commit() -> None:
            self.version = self._staging.commit(data, make_index, confirm)
            then()

        self._staging.exclusively(commit)
