"""What one process writes of a step: its pieces, less any that an earlier step's files already hold."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from itertools import compress

from bundle._core import dtypes
from bundle._core.batching import is_streamed
from bundle._core.dtypes import Array
from bundle._core.errors import BundleError
from bundle._core.finite import Finiteness, finiteness_of
from bundle._core.parallel import run_all
from bundle._core.reporting import notify
from bundle._formats.bundle import entries, slice_key, slicing
from bundle._formats.bundle.compression import BASE_ENTRY, Reference
from bundle._formats.bundle.part import Borrowed, Part, Written
from bundle._formats.bundle.reader import BundleTensors
from bundle._formats.bundle.slicing import Slice
from bundle._formats.bundle.transaction import Ticket, Transaction
from bundle._protos import bundle_pb as pb
from bundle._state.hashing import digest, digests, sample_hash
from bundle._state.memory import describe, identity, to_array
from bundle._state.ties import find_ties
from bundle._storage import Location
from bundle._storage.base import Version
from bundle._storage.commit.staging import run_requests
from bundle._training.deltas import Prospect, prospect_of
from bundle._training.families import (
    Families,
    File,
    Fingerprint,
    Kept,
    PieceId,
    StepFingerprints,
    UncopiedPiece,
)

_MAX_LINKED = 32
_MAX_UNCHECKED = 8  # Steps that may build on a file before it is read again.
_MIN_LIVE_FRACTION = 1 / 3

Placed = dict[str, tuple[str, Version]]  # The name and the version under which each file was committed.


class Share:
    def __init__(
        self,
        pieces: Mapping[PieceId, object],
        prefix: Location,
        families: Families | None,
        slices: Mapping[PieceId, Slice] = {},
    ) -> None:
        """With no `families`, the step stands alone. `slices` says how any piece is to be spelt."""
        self._slices = slices
        self._pieces, self._prefix, self._families = pieces, prefix, families
        self._uncopied = {piece: source for piece, source in pieces.items() if type(source) is UncopiedPiece}
        self._infos = {
            piece: source.info if type(source) is UncopiedPiece else describe(piece[0], source)
            for piece, source in pieces.items()
        }
        self._twins = self._find_twins()
        self._own = [piece for piece in pieces if piece not in self._twins]
        self._digests: dict[PieceId, bytes] = {}
        self._samples: dict[PieceId, bytes | None] = {}
        self._finiteness: dict[PieceId, Finiteness] = {}
        self._steady: set[PieceId] = set()  # Those that are as they were in an earlier step.
        self._borrowed: dict[PieceId, Kept] = {}
        self._base, self._family = StepFingerprints(), 0
        self._prospects: dict[PieceId, Prospect] = {}
        self._deltas: set[PieceId] = set()
        self._unsound: dict[PieceId, Exception] = {}  # The deltas whose full copy turned out to be damaged.
        self._places: dict[PieceId, Kept] = {}  # With the names that their files have until the commit.
        if families:
            self._compare(families)

    def _array(self, piece: PieceId) -> Array:
        return to_array(piece[0], self._pieces[piece])[1]

    def _compare(self, families: Families) -> None:
        for piece in self._own:
            if uncopied := self._uncopied.get(piece):
                found = uncopied.fingerprint or _scanned(uncopied)
                _, self._digests[piece], self._finiteness[piece], self._samples[piece] = found
            else:
                self._samples[piece] = sample_hash(self._array(piece))
        if not any(step.prefix for step in families.last):
            self.nonfinite()
            self._hash(self._own)
            families.recall(
                self._prefix.folder, self._fingerprint, {piece: self._infos[piece] for piece in self._own}
            )
        alike = [
            (piece, old)
            for step in families.last
            for piece, sample in self._samples.items()
            if (kept := step.pieces.get(piece))
            and ((old := kept.fingerprint).sample == sample or None in (old.sample, sample))
        ]
        # A sample shows most changes, and the hashes of those pieces can wait until they are written.
        self._hash([piece for piece, _ in alike])
        steady = {piece: old.finiteness for piece, old in alike if self._is_as(piece, old)}
        self._finiteness, self._steady = self._finiteness | steady, set(steady)
        known = (piece for step in families.last for piece in step.pieces)
        families.note_changes(set(known) - self._steady, self._infos)

    def _is_as(self, piece: PieceId, old: Fingerprint) -> bool:
        return old[:2] == (self._infos[piece].dtype_name, self._digests[piece])

    def _fingerprint(self, piece: PieceId) -> Fingerprint:
        return Fingerprint(
            self._infos[piece].dtype_name, self._digests[piece], self._finiteness[piece], self._samples[piece]
        )

    def nonfinite(self) -> dict[str, Finiteness]:
        """How far from finite this process's part of each tensor is, if it is not finite."""
        self._finiteness |= {p: finiteness_of(self._array(p)) for p in self._own if p not in self._finiteness}
        return {
            piece[0]: finiteness
            for piece, finiteness in sorted(self._finiteness.items(), key=lambda pair: pair[1])
            if finiteness
        }

    def choose_base(self, newest_kept: int | None, is_for_good: bool) -> None:
        assert self._families is not None
        self._family = self._families.apart_from(newest_kept, self._prefix.folder)
        base = self._base = self._families.last[self._family]
        alike = {
            piece: kept
            for piece in self._own
            if piece in self._steady and (kept := base.pieces.get(piece))
            if not kept.spent and self._is_as(piece, kept.fingerprint)
        }
        if self._families.compresses:
            self._weigh_deltas([piece for piece in self._own if piece in base.pieces and piece not in alike])
        by_file: dict[str, list[PieceId]] = defaultdict(list)
        for piece in [*alike, *(piece for piece, prospect in self._prospects.items() if prospect.pays)]:
            by_file[base.pieces[piece].path].append(piece)
        live = {path: sum(map(self._stored_size, pieces)) for path, pieces in by_file.items()}
        paths = sorted(live, key=live.__getitem__, reverse=True)[:_MAX_LINKED]
        checks = [partial(self._is_worth_linking, path, base.files[path], live[path]) for path in paths]
        linked = list(compress(paths, run_all(checks, self._prefix.storage.min_threads)))
        served = [piece for path in linked for piece in by_file[path]]
        self._borrowed = {piece: alike[piece] for piece in served if piece in alike}
        self._deltas = {piece for piece in served if piece not in alike}
        if served and (is_for_good or newest_kept is None or base.unchecked >= _MAX_UNCHECKED):
            self._base = base._replace(unchecked=0)
            self._drop_damaged(linked)

    def _stored_size(self, piece: PieceId) -> int:
        assert self._families is not None
        if self._families.compresses:
            return pb.Entry.FromString(self._base.pieces[piece].entry).size
        return self._infos[piece].nbytes

    def _weigh_deltas(self, pieces: list[PieceId]) -> None:
        opened = cache(self._prefix.storage.open)

        def weigh(piece: PieceId) -> Prospect | None:
            kept, uncopied = self._base.pieces[piece], self._uncopied.get(piece)
            values = next(uncopied.runs()) if uncopied else self._array(piece)
            with suppress(BundleError, OSError):  # The piece then gets a new full copy.
                return prospect_of(piece[0], self._infos[piece], values, kept, opened(kept.path))
            return None

        found = run_all([partial(weigh, piece) for piece in pieces], self._prefix.storage.threads)
        self._prospects = {piece: prospect for piece, prospect in zip(pieces, found, strict=True) if prospect}

    def _drop_damaged(self, paths: list[str]) -> None:
        """A delta's full copy needs no check here, since writing the delta reads it."""
        assert self._base.prefix is not None
        for path in paths:
            self._prefix.storage.evict(path)
        try:
            with BundleTensors(self._base.prefix) as tensors:
                tensors.verify([(key, box, None) for key, _, box in self._borrowed])
        except (BundleError, OSError) as error:
            notify(
                f"{self._prefix} is written in full, since the step that it would build on is damaged: "
                f"{error}"
            )
            self._borrowed = {}

    def write(self, ticket: Ticket, meanwhile: Callable[[], object] = lambda: None) -> list[Written]:
        """`meanwhile` runs while the disk is busy with the sync."""
        written, borrowed = [], self._borrowed
        # What changes little or not at all gets a file of its own, which later steps can use without waste.
        lasting = {
            *self._steady,
            *(p for p, prospect in self._prospects.items() if prospect.is_small),
        } - self._deltas
        fresh = [piece for piece in self._own if piece not in borrowed]
        groups = list(
            filter(None, ([p for p in fresh if p in lasting], [p for p in fresh if p not in lasting]))
        )
        for group in groups or [[]]:
            with ticket.part(self._prefix) as part:
                names = {piece: self._add(part, piece) for piece in group}
                self._deltas -= {p for p in group if p in self._deltas and not part.uses_base(names[p])}
                for piece in filter(self._deltas.__contains__, group):
                    part.refer(self._name_of_full_copy(piece), *self._in_base(piece))
                is_last = not groups or group is groups[-1]
                if is_last:
                    for piece in borrowed:
                        dtype = dtypes.BY_NAME[self._infos[piece].dtype_name]
                        names[piece] = part.borrow(piece[0], dtype, self._slice(piece), *self._in_base(piece))
                part.add_twins(
                    {key: first[0] for (key, _, _), first in self._twins.items() if first in names}
                )
                written.append(part.finish(partial(self._while_syncing, meanwhile) if is_last else None))
            if self._families:
                self._note_places(written[-1], names)
        if self._unsound:
            error = next(iter(self._unsound.values()))
            notify(
                f"{self._prefix} is complete; it does not use an earlier full copy, which is damaged: {error}"
            )
        return written

    def _slice(self, piece: PieceId) -> Slice:
        return self._slices.get(piece) or slicing.of_box(*piece[1:])

    def _in_base(self, piece: PieceId) -> tuple[Borrowed, bytes]:
        kept = self._base.pieces[piece]
        return Borrowed(kept.path, self._base.files[kept.path].version), kept.entry

    def _name_of_full_copy(self, piece: PieceId) -> bytes:
        return BASE_ENTRY + slice_key.head(entries.encode_key(piece[0])) + self._slice(piece).key_tail

    def _note_places(self, written: Written, names: Mapping[PieceId, bytes]) -> None:
        table, unknown = written.entries.as_dict(), Fingerprint("", b"", Finiteness.FINITE)
        for piece, name in names.items():
            if piece in self._deltas:
                full_copy, size = self._base.pieces[piece], pb.Entry.FromString(table[name]).size
                if piece not in self._unsound:
                    self._places[piece] = full_copy._replace(last_delta=size, spent=full_copy.spent + size)
            else:
                path = self._borrowed[piece].path if piece in self._borrowed else written.path
                self._places[piece] = Kept(unknown, path, table[name])

    def _add(self, part: Part, piece: PieceId) -> bytes:
        info, against = self._infos[piece], None
        values = uncopied.runs() if (uncopied := self._uncopied.get(piece)) else self._array(piece)
        if isinstance(values, Iterator) and not is_streamed(info):
            values = next(values)
        if piece in self._deltas:
            read = self._prospects[piece].full_copy.read_into
            against = Reference(
                self._name_of_full_copy(piece), read, partial(self._unsound.__setitem__, piece)
            )
        name = part.add_slice(piece[0], dtypes.BY_NAME[info.dtype_name], self._slice(piece), values, against)
        if uncopied and not uncopied.fingerprint:  # A source's stream may hold its whole tensor.
            part.appender.settle()
        return name

    def _find_twins(self) -> dict[PieceId, PieceId]:
        """Looks only among the tensors of which this process has one piece."""
        counts = Counter(key for key, _, _ in self._pieces)

        def identities(pieces: list[PieceId]) -> list[Hashable]:
            found = (
                id(self._pieces[p]) if p in self._uncopied else identity(self._pieces[p], self._infos[p])
                for p in pieces
            )
            return [same and (same, *piece[1:]) for same, piece in zip(found, pieces, strict=True)]

        return find_ties({p: info for p, info in self._infos.items() if counts[p[0]] == 1}, identities)

    def _is_worth_linking(self, path: str, file: File, live: int) -> bool:
        """Dead bytes take no more room for as long as the step that wrote them is kept."""
        if Location(self._prefix.storage, path).version() != file.version:
            return False
        return live >= _MIN_LIVE_FRACTION * file.version[0] or (
            self._prefix.storage.has_links and file.writer.exists()
        )

    def _hash(self, pieces: list[PieceId]) -> None:
        wanted = {piece: self._pieces[piece] for piece in pieces if piece not in self._digests}
        self._digests |= digests(wanted, self._infos)

    def _while_syncing(self, meanwhile: Callable[[], object]) -> None:
        if self._families:
            self._hash(self._own)
        meanwhile()

    def remember(self, step: int, placed: Placed) -> None:
        assert self._families is not None
        pieces, files, old = {}, {}, self._base.files
        for piece, kept in self._places.items():
            if (path := kept.path) in placed:
                final, version = placed[path]
                files[final] = File(version, old[path].writer if path in old else self._prefix + ".index")
                pieces[piece] = kept._replace(fingerprint=self._fingerprint(piece), path=final)
        unchecked = self._base.unchecked + 1 if self._borrowed or self._deltas else 0
        self._families.add(step, self._family, StepFingerprints(self._prefix, pieces, files, unchecked))


def placed_by(transaction: Transaction) -> Placed:
    files = transaction.placed if transaction.version else {}
    versions = run_requests(transaction.prefix, [file.version for file in files.values()])
    return {
        path: (file.path, version)
        for (path, file), version in zip(files.items(), versions, strict=True)
        if version
    }


def _scanned(piece: UncopiedPiece) -> Fingerprint:
    hashes, findings = zip(*((digest([run]), finiteness_of(run)) for run in piece.runs()), strict=True)
    return Fingerprint(piece.info.dtype_name, b"".join(hashes), max(findings))
