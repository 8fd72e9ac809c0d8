"""What one process writes of a step: its pieces, less any that an earlier step's files already hold.

Steps alternate between two lines, each building on the step before last. So the two newest steps
never share a file, and one damaged file costs at most the newest.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from bundle._core import dtypes, region
from bundle._core.dtypes import Array, as_bytes, stored_form
from bundle._core.parallel import run_all, thread_count
from bundle._core.region import Box, Shape
from bundle._formats.bundle import slicing
from bundle._formats.bundle.part import Borrowed, Part, Written
from bundle._formats.bundle.saving import MIN_TIED_SIZE
from bundle._formats.bundle.transaction import Ticket
from bundle._state.memory import describe, identity, to_array
from bundle._storage import Location
from bundle._storage.base import Version

_HASHED_AT_ONCE = 4 << 20
_GLANCE = 256  # Elements, from all over a piece.
_MAX_LINKED = 32
_MIN_LIVE_FRACTION = 1 / 3

PieceId = tuple[str, Shape, Box]  # A tensor's key and shape, and a box of it.


class _Kept(NamedTuple):
    glance: bytes
    digest: bytes
    path: str  # The data file that holds the piece.
    entry: bytes
    size: int


class _File(NamedTuple):
    version: Version
    writer: Location  # The index of the step that first held it.


class StepFingerprints(NamedTuple):
    """Where one committed step has this process's pieces."""

    pieces: Mapping[PieceId, _Kept] = {}
    files: Mapping[str, _File] = {}


class Share:
    def __init__(
        self, pieces: Mapping[PieceId, object], prefix: Location, lines: Sequence[StepFingerprints] | None
    ) -> None:
        """`lines` is the step to build on and then the last one; None for a step that is to stand alone."""
        self._pieces, self._prefix, self._lines = pieces, prefix, lines
        self._digests: dict[PieceId, bytes] = {}
        self._glances: dict[PieceId, bytes] = {}
        self._places: dict[PieceId, tuple[str, bytes]] = {}

    def _array(self, piece: PieceId) -> Array:
        return to_array(piece[0], self._pieces[piece])[1]

    def arrays(self) -> Iterator[Array]:
        return map(self._array, self._pieces)

    def write(self, ticket: Ticket, meanwhile: Callable[[], object]) -> list[Written]:
        """`meanwhile` runs while the disk is busy with the sync."""
        twins = self._twins()
        pieces = [piece for piece in self._pieces if piece not in twins]
        borrowed, steady = self._sort(pieces) if self._lines is not None else ({}, set())
        written = []
        # What has stopped changing gets a file of its own, which later steps can use without waste.
        fresh = [piece for piece in pieces if piece not in borrowed]
        groups = [
            group
            for group in ([p for p in fresh if p in steady], [p for p in fresh if p not in steady])
            if group
        ]
        for group in groups or [[]]:
            with ticket.part(self._prefix) as part:
                names = {piece: self._add(part, piece) for piece in group}
                is_last = not groups or group is groups[-1]
                for piece, kept in borrowed.items() if is_last else ():
                    file = Borrowed(kept.path, self._lines[0].files[kept.path].version)  # type: ignore[index]
                    where = slicing.of_box(*piece[1:])
                    names[piece] = part.borrow(piece[0], self._dtype(piece), where, file, kept.entry)
                part.add_twins({key: first[0] for (key, _, _), first in twins.items() if first in names})
                written.append(
                    part.finish(partial(self._while_syncing, pieces, meanwhile) if is_last else None)
                )
            for piece, name in names.items() if self._lines is not None else ():
                path = borrowed[piece].path if piece in borrowed else written[-1].path
                self._places[piece] = path, written[-1].entries[name]
        return written

    def _dtype(self, piece: PieceId) -> dtypes.DType:
        return dtypes.BY_NAME[describe(piece[0], self._pieces[piece]).dtype_name]

    def _add(self, part: Part, piece: PieceId) -> bytes:
        dtype, array = to_array(piece[0], self._pieces[piece])
        return part.add_slice(piece[0], dtype, slicing.of_box(*piece[1:]), array)

    def _twins(self) -> dict[PieceId, PieceId]:
        """Only for tensors of which this process has one piece."""
        counts = defaultdict[str, int](int)
        for key, _, _ in self._pieces:
            counts[key] += 1
        firsts: dict[Hashable, PieceId] = {}
        twins = {}
        for piece, tensor in self._pieces.items():
            info = describe(piece[0], tensor)
            same = identity(tensor, info) if info.nbytes >= MIN_TIED_SIZE and counts[piece[0]] == 1 else None
            if same and (first := firsts.setdefault((same, *piece[1:]), piece)) != piece:
                twins[piece] = first
        return twins

    def _sort(self, pieces: list[PieceId]) -> tuple[dict[PieceId, _Kept], set[PieceId]]:
        """The pieces that the base's files hold, and those that are as they were in an earlier step."""
        assert self._lines is not None
        base = self._lines[0]
        self._glances = {piece: sample_hash(self._array(piece)) for piece in pieces}

        def matches(line: StepFingerprints, piece: PieceId, is_exact: bool) -> bool:
            kept = line.pieces.get(piece)
            return bool(
                kept
                and kept.glance == self._glances[piece]
                and (not is_exact or kept.digest == self._digests[piece])
            )

        # A glance shows most changes, and the hashes of those pieces can wait until they are written.
        candidates = [piece for piece in pieces if any(matches(line, piece, False) for line in self._lines)]
        self._hash(candidates)
        steady = {piece for piece in candidates if any(matches(line, piece, True) for line in self._lines)}
        by_file: dict[str, list[PieceId]] = defaultdict(list)
        for piece in candidates:
            if matches(base, piece, True):
                by_file[base.pieces[piece].path].append(piece)
        live = {path: sum(base.pieces[piece].size for piece in own) for path, own in by_file.items()}
        paths = sorted(live, key=live.__getitem__, reverse=True)[:_MAX_LINKED]
        checks = [partial(self._is_worth_linking, path, base.files[path], live[path]) for path in paths]
        linked = [
            path
            for path, is_worth in zip(paths, run_all(checks, self._prefix.storage.min_threads), strict=True)
            if is_worth
        ]
        return {piece: base.pieces[piece] for path in linked for piece in by_file[path]}, steady

    def _is_worth_linking(self, path: str, file: _File, live: int) -> bool:
        """Dead bytes take no more room for as long as the step that wrote them is kept."""
        if Location(self._prefix.storage, path).version() != file.version:
            return False
        return live >= _MIN_LIVE_FRACTION * file.version[0] or (
            self._prefix.storage.has_links and file.writer.exists()
        )

    def _hash(self, pieces: list[PieceId]) -> None:
        from xxhash import xxh3_128_digest

        def digest(run: Array) -> bytes:
            return xxh3_128_digest(_bytes_of(run))

        for start in range(0, len(pieces), 64):  # A few at a time, which bounds an accelerator's host copies.
            runs = {piece: _runs(self._array(piece)) for piece in pieces[start : start + 64]}
            every = [run for own in runs.values() for run in own]
            threads = thread_count() if sum(run.nbytes for run in every) > _HASHED_AT_ONCE else 1
            found = iter(run_all([partial(digest, run) for run in every], threads))
            self._digests |= {piece: b"".join([next(found) for _ in own]) for piece, own in runs.items()}

    def _while_syncing(self, pieces: list[PieceId], meanwhile: Callable[[], object]) -> None:
        if self._lines is not None:
            self._hash([piece for piece in pieces if piece not in self._digests])
        meanwhile()

    def line(self, placed: Mapping[str, tuple[str, Version]]) -> StepFingerprints:
        """`placed` gives the name and version under which each file was committed."""
        assert self._lines is not None
        pieces, files, old = {}, {}, self._lines[0].files
        for piece, (path, entry) in self._places.items():
            if path in placed:
                final, version = placed[path]
                files[final] = _File(version, old[path].writer if path in old else self._prefix + ".index")
                size = describe(piece[0], self._pieces[piece]).nbytes
                pieces[piece] = _Kept(self._glances[piece], self._digests[piece], final, entry, size)
        return StepFingerprints(pieces, files)


def _runs(array: Array) -> list[Array]:
    boxes = region.chunks(region.whole(array.shape), _HASHED_AT_ONCE // array.itemsize)
    return [array[region.index(box)] for box in boxes]


def _bytes_of(array: Array) -> bytes | memoryview:
    if array.dtype == object:
        return b"".join([b"%d:%b" % (len(element), element) for element in array.flat])
    return as_bytes(stored_form(array))


def sample_hash(array: Array) -> bytes:
    """With the dtype, which equal bytes do not imply."""
    from xxhash import xxh3_64_digest

    sample = array if array.size <= _GLANCE else array.flat[:: array.size // _GLANCE | 1]
    return dtypes.from_numpy(array.dtype).name.encode() + xxh3_64_digest(_bytes_of(sample))
