"""What a manager remembers of its last steps, so that an incremental one can build on their files.

Steps that share files form a family. A new step never joins the family of the newest other step that is
kept, so one damaged file cannot cost every kept step.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from itertools import accumulate
from typing import Any, NamedTuple

from bundle._checkpoint.run.names import OWN_SERIES
from bundle._checkpoint.run.scan import ledger_at
from bundle._core import region
from bundle._core.batching import is_streamed
from bundle._core.dtypes import Array
from bundle._core.errors import BundleError
from bundle._core.finite import Finiteness
from bundle._core.region import Box, Shape
from bundle._core.tensors import TensorInfo, Tensors
from bundle._formats.bundle import entries, slice_key, slicing
from bundle._formats.bundle.index import Index
from bundle._formats.bundle.reader import BundleTensors
from bundle._protos import bundle_pb as pb
from bundle._state.hashing import digest, digests, run_length
from bundle._state.memory import identity, to_array
from bundle._storage import Location
from bundle._storage.base import Version
from bundle._storage.commit.staging import run_requests

_ALWAYS_COPIED = 32 << 20  # Bytes of the smallest tensors, which take longer to hash than to copy.
_MAX_SEARCHED = 8  # Steps, for the last one of the other family.

PieceId = tuple[str, Shape, Box]  # A tensor's key and shape, and a box of it.


class Fingerprint(NamedTuple):
    dtype_name: str
    digest: bytes
    finiteness: Finiteness
    sample: bytes | None = None  # A hash of a few elements, if the piece was in memory.


class Kept(NamedTuple):
    fingerprint: Fingerprint
    path: str  # The data file that holds the piece; or its full copy, if the step has it as a delta.
    entry: bytes
    last_delta: int = 0  # The size of that delta.
    spent: int = 0  # The size of all the deltas that have been written against that copy.


class File(NamedTuple):
    version: Version
    writer: Location  # The index of the step that first held it.


class StepFingerprints(NamedTuple):
    """Where one committed step has this process's pieces."""

    prefix: Location | None = None
    pieces: Mapping[PieceId, Kept] = {}
    files: Mapping[str, File] = {}
    unchecked: int = 0  # How many steps have built on its files since they were written or read.


class UncopiedPiece(NamedTuple):
    """A piece of which there is no copy in memory. Tied pieces have the same one."""

    info: TensorInfo
    runs: Callable[[], Iterator[Array]]  # Its values, in the runs that are hashed.
    fingerprint: Fingerprint | None = None


def in_source(tensors: Tensors, key: str, info: TensorInfo) -> UncopiedPiece:
    if is_streamed(info):
        return UncopiedPiece(info, partial(tensors.stream, key, run_length(info)))
    return UncopiedPiece(info, lambda: iter(tensors.read_whole([key])))


class Families:
    """The last step of each of the two families that a manager's steps take turns in."""

    def __init__(self, compresses: bool) -> None:
        self.compresses = compresses
        self.last = [StepFingerprints(), StepFingerprints()]
        self.moving: set[PieceId] = set()  # Those that the next save will copy without comparing them.
        self._family_of: dict[int, int] = {}
        self._latest = 0

    def apart_from(self, step: int | None, folder: Location) -> int:
        if step is not None and step not in self._family_of and folder.storage.has_links:
            files = versions_of(folder / f"{OWN_SERIES}{step}")
            for family, last in enumerate(self.last):
                if any(file.version in files for file in last.files.values()):
                    return 1 - family
        return 1 - self._family_of[step] if step in self._family_of else self._latest

    def add(self, step: int, family: int, fingerprints: StepFingerprints) -> None:
        self._family_of[step], self._latest, self.last[family] = family, family, fingerprints

    def _forget(self, family: int) -> None:
        self.last[family] = StepFingerprints(self.last[family].prefix)

    def forget_files(self) -> None:
        for family in range(len(self.last)):
            self._forget(family)

    def note_changes(self, changed: set[PieceId], infos: Mapping[PieceId, TensorInfo]) -> None:
        small = sorted(
            (piece for piece in infos if not is_streamed(infos[piece])), key=lambda piece: infos[piece].nbytes
        )
        totals = accumulate(infos[piece].nbytes for piece in small)
        self.moving = changed | {
            piece for piece, total in zip(small, totals, strict=True) if total <= _ALWAYS_COPIED
        }

    def recall(
        self,
        folder: Location,
        fingerprints: Callable[[PieceId], Fingerprint],
        infos: Mapping[PieceId, TensorInfo],
    ) -> None:
        """After a restart, reads the last step of each family, and notes the pieces that have not changed."""
        taken = set[Version]()
        for step in ledger_at(folder, naming=None).alive[:_MAX_SEARCHED]:
            files = versions_of(prefix := folder / step.name)
            if len(self._family_of) < len(self.last) and not (files & taken and folder.storage.has_links):
                taken |= files
                with suppress(BundleError, OSError), BundleTensors(prefix) as tensors:
                    family = len(self._family_of)
                    self.last[family] = _useful_pieces(prefix, tensors, fingerprints, infos, self.compresses)
                    self._family_of[step.number] = family

    def unchanged(
        self, pieces: Mapping[PieceId, Any], infos: Mapping[PieceId, TensorInfo]
    ) -> dict[PieceId, UncopiedPiece]:
        """Those that the last step holds as they are now, which therefore need no copy."""
        prefix, kept, files, _ = self.last[self._latest]
        steady = {
            piece: source for piece, source in pieces.items() if piece in kept and piece not in self.moving
        }
        if not (prefix and steady):
            return {}
        versions = run_requests(prefix, [Location(prefix.storage, path).version for path in files])
        if versions != [file.version for file in files.values()]:
            return {}
        opened, found = cache(partial(BundleTensors, prefix)), dict[Any, UncopiedPiece]()
        forget = partial(self._forget, self._latest)
        for piece, hashed in digests(steady, infos).items():
            if (old := kept[piece].fingerprint)[:2] == (infos[piece].dtype_name, hashed):
                runs = partial(_runs_again, opened, forget, piece, infos[piece], pieces[piece], hashed)
                found[_place(piece, pieces, infos)] = UncopiedPiece(infos[piece], runs, old)
        places = {piece: _place(piece, pieces, infos) for piece in pieces}
        return {piece: found[place] for piece, place in places.items() if place in found}


def _place(piece: PieceId, pieces: Mapping[PieceId, Any], infos: Mapping[PieceId, TensorInfo]) -> Any:
    return identity(pieces[piece], infos[piece]) or piece


def versions_of(prefix: Location) -> set[Version]:
    with suppress(BundleError, OSError):
        files = [file.version for file in Index(prefix).data_files()]
        return set(filter(None, run_requests(prefix, files)))
    return set()


def boxes_of(piece: PieceId, info: TensorInfo) -> Iterator[Box]:
    return region.chunks(piece[2], run_length(info)) if is_streamed(info) else iter([piece[2]])


def _runs_again(
    opened: Callable[[], Tensors],
    on_damage: Callable[[], None],
    piece: PieceId,
    info: TensorInfo,
    tensor: Any,
    hashed: bytes,
) -> Iterator[Array]:
    """From the last step; or, if that is damaged, from the caller's tensor, which seldom changes."""
    for at, box in enumerate(boxes_of(piece, info)):
        run = None
        with suppress(BundleError, OSError):
            (run,) = opened().read([(piece[0], box, None)])
        if run is None or not hashed.startswith(digest([run]), 16 * at):
            on_damage()
            tensor = to_array(piece[0], tensor)[1]
            run = tensor[region.index(box, piece[2])].copy()
            if not hashed.startswith(digest([run]), 16 * at):
                raise BundleError(
                    f"tensor {piece[0]!r} has changed since `save` was called, and its copy in the last step "
                    "is damaged; save again"
                )
        yield run


def _useful_pieces(
    prefix: Location,
    tensors: BundleTensors,
    fingerprints: Callable[[PieceId], Fingerprint],
    infos: Mapping[PieceId, TensorInfo],
    compresses: bool,
) -> StepFingerprints:
    """Those that the step has unchanged, and those of which it has a full copy for a delta to refer to."""
    index, pieces, files, seen = tensors.index, {}, {}, set()
    table = index.table.records() if index.step_note and not index.big_endian else {}
    for (piece, info), stored in zip(infos.items(), tensors.find([key for key, _, _ in infos]), strict=True):
        where, name = slicing.of_box(*piece[1:]), entries.encode_key(piece[0])
        entry = table.get(name if where.is_whole else slice_key.head(name) + where.key_tail)
        if (
            not (entry and stored)
            or entry in seen
            or (stored.dtype_name, stored.shape) != (info.dtype_name, piece[1])
        ):
            continue
        expected, message = fingerprints(piece), pb.Entry.FromString(entry)
        base_key = pb.Coding.FromString(message.coding).base_key
        full_copy = table.get(base_key) if base_key else entry
        if message.slices or (message.coding and not compresses) or tensors.is_delta or not full_copy:
            continue
        runs = (tensors.read([(piece[0], box, None)]) for box in boxes_of(piece, info))
        is_equal = all(expected.digest.startswith(digest(run), 16 * at) for at, run in enumerate(runs))
        if is_equal or message.coding:
            file = index.data_file(pb.Entry.FromString(full_copy).shard_id)
            if file.path not in files:
                files[file.path] = File(file.version() or (), index.location)
            fingerprint, delta = (
                expected if is_equal else expected._replace(digest=b""),
                message.size if base_key else 0,
            )
            pieces[piece] = Kept(fingerprint, file.path, full_copy, delta, delta)
            seen.add(entry)
    index.location.expect(index.file.version)
    return StepFingerprints(prefix, pieces, files)
