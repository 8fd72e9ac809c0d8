"""Copies steps as an incremental, compressing manager would have written them."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from bundle._checkpoint.run.ledger import Ledger
from bundle._checkpoint.run.step import Step
from bundle._core import region
from bundle._core.batching import is_streamed
from bundle._core.dtypes import BY_NAME, Array, as_bytes
from bundle._core.errors import OverwrittenError
from bundle._core.tensors import TensorInfo, Tensors, info_of
from bundle._formats.bundle import slicing
from bundle._formats.bundle.compression import Compression
from bundle._formats.bundle.index import Index
from bundle._formats.bundle.reader import BundleTensors
from bundle._formats.bundle.transaction import AsStep, Transaction
from bundle._protos import bundle_pb as pb
from bundle._state.ties import ties_among
from bundle._storage import Location
from bundle._storage.base import Version
from bundle._training.families import Families, PieceId, UncopiedPiece, boxes_of, in_source
from bundle._training.incremental import Share, placed_by
from bundle._training.place import Place
from bundle._training.transfer import Transfer


class Archive(Transfer):
    def __init__(self, source: Place, target: Place) -> None:
        super().__init__(source, target)
        self._families = Families(compresses=True)
        self._last: int | None = None

    def recall(self, ledger: Ledger, most: int | None = None) -> None:
        """The families are recalled by their values, since no file is a copy."""

    def _forget_copies(self) -> None:
        self._families.forget_files()

    def _write(
        self,
        ledger: Ledger,
        step: Step,
        index: Index,
        target: Location,
        make_way: Callable[[], Version | None],
    ) -> Version | None:
        # A step with no note is known by a hash of its entries, which compressing changes.
        header = pb.Compression(archived_step="" if step.branch else f"{step.number} {step.id}")
        compression = Compression(header.SerializeToString())
        with (
            BundleTensors(index.prefix) as tensors,
            Transaction(target, True, True, compression=compression) as transaction,
        ):
            if tensors.version != index.file.version:
                raise OverwrittenError.at(index.location)
            watched = [(index.location, index.file.version), (target + ".index", make_way())]
            if tensors.record and tensors.record.is_step:
                transaction.as_step = AsStep(tensors.record.metrics, lambda: index.step_note)
            pieces, slices = _pieces_of(tensors)
            share, there = Share(pieces, target, self._families, slices), self.target.holding_in(ledger)
            newest = next((other.number for other in ledger.alive if there.has_sound(other)), None)
            share.choose_base(newest if self._last is None else self._last, is_for_good=False)
            transaction.commit_parts(share.write(transaction.ticket()), tensors.context, watched)
        share.remember(step.number, placed_by(transaction))
        self._last = step.number
        return transaction.version


def _pieces_of(tensors: Tensors) -> tuple[dict[PieceId, UncopiedPiece], dict[PieceId, slicing.Slice]]:
    """Each slice stays one, spelt as it was, since TensorFlow asks for some by their spelling."""
    pieces, slices, twins, whole = {}, {}, ties_among(tensors), dict[str, UncopiedPiece]()
    for key, info in zip(keys := tensors.keys(), tensors.infos(keys), strict=True):
        if not info.slices:
            whole.setdefault(first := twins.get(key, key), in_source(tensors, first, info))
            pieces[key, info.shape, region.whole(info.shape)] = whole[first]
            continue
        tensors.verify([(key, None, None)])
        for where in (slicing.of_region(key, info.shape, spelling) for spelling in info.slices):
            piece, piece_info = (key, info.shape, where.box), info_of(BY_NAME[info.dtype_name], where.shape)
            pieces[piece], slices[piece] = (
                UncopiedPiece(piece_info, partial(_runs_of_slice, tensors, piece, piece_info)),
                where,
            )
    return pieces, slices


def _runs_of_slice(tensors: Tensors, piece: PieceId, info: TensorInfo) -> Iterator[Array]:
    """Reads a verified slice. Without block checksums, each run would verify the whole slice again."""
    key, _, box = piece
    if not is_streamed(info):
        yield tensors.read([(key, box, None)])[0]
        return
    read, offset = tensors.byte_reader(key, box), 0
    for run in boxes_of(piece, info):
        values = np.empty(region.shape_of(run), info.dtype)
        read(offset, as_bytes(values))
        offset += values.nbytes
        yield values
