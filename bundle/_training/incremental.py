"""What one process writes of a step: its pieces, less any that an earlier step's files already hold.

Steps that share files form a family. A new step never joins the family of the newest other step that is
kept, so one damaged file cannot cost every kept step.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from itertools import compress
from typing import NamedTuple

from bundle._core import dtypes
from bundle._core.dtypes import Array
from bundle._core.errors import BundleError
from bundle._core.finite import level_of
from bundle._core.parallel import run_all
from bundle._core.region import Box, Shape
from bundle._core.reporting import notify
from bundle._formats.bundle import slicing
from bundle._formats.bundle.part import Borrowed, Part, Written
from bundle._formats.bundle.reader import BundleTensors
from bundle._formats.bundle.transaction import Ticket
from bundle._state.hashing import digests, sample_hash
from bundle._state.memory import describe, identity, to_array
from bundle._state.ties import find_ties
from bundle._storage import Location
from bundle._storage.base import Version

_MAX_LINKED = 32
_MAX_UNCHECKED = 8  # Steps that may build on a file before it is read again.
_MIN_LIVE_FRACTION = 1 / 3

PieceId = tuple[str, Shape, Box]  # A tensor's key and shape, and a box of it.


class _Kept(NamedTuple):
    sample: bytes
    digest: bytes
    level: int
    path: str  # The data file that holds the piece.
    entry: bytes
    size: int


class _File(NamedTuple):
    version: Version
    writer: Location  # The index of the step that first held it.


class StepFingerprints(NamedTuple):
    """Where one committed step has this process's pieces."""

    prefix: Location | None = None
    pieces: Mapping[PieceId, _Kept] = {}
    files: Mapping[str, _File] = {}
    unchecked: int = 0  # How many steps have built on its files since they were written or read.


class Families:
    """The last step of each of the two families that a manager's steps take turns in."""

    def __init__(self) -> None:
        self.last = [StepFingerprints(), StepFingerprints()]
        self._family_of: dict[int, int] = {}
        self._latest = 0

    def apart_from(self, step: int | None) -> int:
        return 1 - self._family_of[step] if step in self._family_of else self._latest

    def add(self, step: int, family: int, fingerprints: StepFingerprints) -> None:
        self._family_of[step], self._latest, self.last[family] = family, family, fingerprints


class Share:
    def __init__(self, pieces: Mapping[PieceId, object], prefix: Location, families: Families | None) -> None:
        """With no `families`, the step stands alone."""
        self._pieces, self._prefix, self._families = pieces, prefix, families
        self._infos = {piece: describe(piece[0], tensor) for piece, tensor in pieces.items()}
        self._twins = self._find_twins()
        self._own = [piece for piece in pieces if piece not in self._twins]
        self._digests: dict[PieceId, bytes] = {}
        self._samples: dict[PieceId, bytes] = {}
        self._levels: dict[PieceId, int] = {}
        self._steady: set[PieceId] = set()  # Those that are as they were in an earlier step.
        self._borrowed: dict[PieceId, _Kept] = {}
        self._base, self._family = StepFingerprints(), 0
        self._places: dict[PieceId, tuple[str, bytes]] = {}
        if families:
            self._compare(families.last)

    def _array(self, piece: PieceId) -> Array:
        return to_array(piece[0], self._pieces[piece])[1]

    def _compare(self, earlier: Sequence[StepFingerprints]) -> None:
        self._samples = {piece: sample_hash(self._array(piece)) for piece in self._own}
        alike = [
            (piece, kept)
            for step in earlier
            for piece, sample in self._samples.items()
            if (kept := step.pieces.get(piece)) and kept.sample == sample
        ]
        # A sample shows most changes, and the hashes of those pieces can wait until they are written.
        self._hash([piece for piece, _ in alike])
        self._levels = {piece: kept.level for piece, kept in alike if kept.digest == self._digests[piece]}
        self._steady = set(self._levels)

    def levels(self) -> dict[str, int]:
        """How far from finite this process's part of each tensor is, if it is not finite."""
        self._levels |= {p: level_of(self._array(p)) for p in self._own if p not in self._levels}
        return {
            piece[0]: level
            for piece, level in sorted(self._levels.items(), key=lambda pair: pair[1])
            if level
        }

    def choose_base(self, newest_kept: int | None, is_for_good: bool) -> None:
        assert self._families is not None
        self._family = self._families.apart_from(newest_kept)
        base = self._base = self._families.last[self._family]
        by_file: dict[str, list[PieceId]] = defaultdict(list)
        for piece in self._own:
            kept = base.pieces.get(piece) if piece in self._steady else None
            if kept and (kept.sample, kept.digest) == (self._samples[piece], self._digests[piece]):
                by_file[kept.path].append(piece)
        live = {path: sum(base.pieces[piece].size for piece in own) for path, own in by_file.items()}
        paths = sorted(live, key=live.__getitem__, reverse=True)[:_MAX_LINKED]
        checks = [partial(self._is_worth_linking, path, base.files[path], live[path]) for path in paths]
        linked = list(compress(paths, run_all(checks, self._prefix.storage.min_threads)))
        self._borrowed = {piece: base.pieces[piece] for path in linked for piece in by_file[path]}
        if self._borrowed and (is_for_good or base.unchecked >= _MAX_UNCHECKED):
            self._base = base._replace(unchecked=0)
            self._drop_damaged(linked)

    def _drop_damaged(self, paths: list[str]) -> None:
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
        written, borrowed, steady = [], self._borrowed, self._steady
        # What has stopped changing gets a file of its own, which later steps can use without waste.
        fresh = [piece for piece in self._own if piece not in borrowed]
        groups = list(
            filter(None, ([p for p in fresh if p in steady], [p for p in fresh if p not in steady]))
        )
        for group in groups or [[]]:
            with ticket.part(self._prefix) as part:
                names = {piece: self._add(part, piece) for piece in group}
                is_last = not groups or group is groups[-1]
                for piece, kept in borrowed.items() if is_last else ():
                    file = Borrowed(kept.path, self._base.files[kept.path].version)
                    dtype = dtypes.BY_NAME[self._infos[piece].dtype_name]
                    names[piece] = part.borrow(piece[0], dtype, slicing.of_box(*piece[1:]), file, kept.entry)
                part.add_twins(
                    {key: first[0] for (key, _, _), first in self._twins.items() if first in names}
                )
                written.append(part.finish(partial(self._while_syncing, meanwhile) if is_last else None))
            for piece, name in names.items() if self._families else ():
                path = borrowed[piece].path if piece in borrowed else written[-1].path
                self._places[piece] = path, written[-1].entries[name]
        return written

    def _add(self, part: Part, piece: PieceId) -> bytes:
        dtype, array = to_array(piece[0], self._pieces[piece])
        return part.add_slice(piece[0], dtype, slicing.of_box(*piece[1:]), array)

    def _find_twins(self) -> dict[PieceId, PieceId]:
        """Only among the tensors of which this process has one piece."""
        counts = Counter(key for key, _, _ in self._pieces)

        def identities(pieces: list[PieceId]) -> list[Hashable]:
            found = (identity(self._pieces[piece], self._infos[piece]) for piece in pieces)
            return [same and (same, *piece[1:]) for same, piece in zip(found, pieces, strict=True)]

        return find_ties({p: info for p, info in self._infos.items() if counts[p[0]] == 1}, identities)

    def _is_worth_linking(self, path: str, file: _File, live: int) -> bool:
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

    def remember(self, step: int, placed: Mapping[str, tuple[str, Version]]) -> None:
        """`placed` gives the name and version under which each file was committed."""
        assert self._families is not None
        pieces, files, old = {}, {}, self._base.files
        for piece, (path, entry) in self._places.items():
            if path in placed:
                final, version = placed[path]
                files[final] = _File(version, old[path].writer if path in old else self._prefix + ".index")
                hashes = self._samples[piece], self._digests[piece], self._levels[piece]
                pieces[piece] = _Kept(*hashes, final, entry, self._infos[piece].nbytes)
        unchecked = self._base.unchecked + 1 if self._borrowed else 0
        self._families.add(step, self._family, StepFingerprints(self._prefix, pieces, files, unchecked))
