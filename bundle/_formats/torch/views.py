"""A stored tensor is a view of a storage: an offset, a shape and strides, counted in elements."""

import math
from typing import Any, NamedTuple

import numpy as np

from bundle._core import dtypes, region
from bundle._core.dtypes import Array, DType
from bundle._core.errors import CorruptError
from bundle._core.region import Shape
from bundle._formats.records import DATA_ALLOWANCE, ArchiveRecord, Container
from bundle._formats.torch.dtypes import ELEMENTS, STORAGES
from bundle._formats.torch.unpickle import PERSISTENT, Call, Global
from bundle._transfer.pieces import Piece

REBUILDERS = {f"torch._utils._rebuild_tensor{version}" for version in ("", "_v2", "_v3")}


class UnknownDType(Exception):
    pass


class TorchStorage(NamedTuple):
    key: str
    dtype: DType
    elements: int
    start: int  # Old files hold views of storages.


def parse_storage(persistent_id: Any) -> TorchStorage | None:
    """None for the other persistent ids of legacy files, which hold a module's source."""
    match persistent_id:
        case ("storage", Global(cls), str(key), _, int(count), *rest) if 0 <= count < 1 << 63:
            name = ELEMENTS.get(cls.rpartition(".")[2])
            if name is None:
                raise UnknownDType(cls)
            match rest:
                case [] | [None]:
                    return TorchStorage(key, dtypes.BY_NAME[name], count, 0)
                case [(_, int(start), int())] if 0 <= start <= count:
                    return TorchStorage(key, dtypes.BY_NAME[name], count, start)
        case ("module", *_):
            return None
    raise ValueError("a reference to a storage is malformed")


class View(NamedTuple):
    record: str
    dtype: DType
    offset: int
    shape: Shape
    strides: Shape
    conjugated: bool = False
    negated: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def span(self) -> tuple[int, int]:
        """The offset and size, in bytes, of the part of the storage that it touches."""
        if 0 in self.shape:
            return 0, 0
        reach = 1 + sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        return self.offset * self.dtype.itemsize, reach * self.dtype.itemsize

    @property
    def is_plain(self) -> bool:
        """Whether its span is its values, in row-major order."""
        axes = zip(self.shape, self.strides, row_major_strides(self.shape), strict=True)
        in_order = 0 in self.shape or all(size == 1 or step == usual for size, step, usual in axes)
        return in_order and not (self.conjugated or self.negated)


def row_major_strides(shape: Shape) -> Shape:
    return tuple([math.prod(size or 1 for size in shape[axis + 1 :]) for axis in range(len(shape))])


def parse_view(call: Call, folder: str) -> View:
    match call.arguments:
        case (Call(name=name, arguments=(reference,)), int(offset), [*shape], [*strides], *rest) if (
            name == PERSISTENT
            and 0 <= offset < 1 << 63
            and region.is_valid_shape(shape)
            and len(strides) == len(shape)
            and all(type(step) is int and 0 <= step < 1 << 63 for step in strides)
            and (storage := parse_storage(reference))
        ):
            dtype, extras = storage.dtype, rest[2:]
        case _:
            raise ValueError("its storage, offset, shape or strides are malformed")
    if call.name.endswith("_v3"):
        if not extras or not isinstance(extras[0], Global):
            raise ValueError("its dtype is malformed")
        if extras[0].name.removeprefix("torch.") not in STORAGES:
            raise UnknownDType(extras[0].name)
        dtype, extras = dtypes.BY_NAME[extras[0].name.removeprefix("torch.")], extras[1:]
    items = extras[0].items if extras and isinstance(extras[0], Call) else []
    flags = [key for key, value in zip(items[::2], items[1::2], strict=False) if value is True]
    place = storage.start + offset, tuple(shape), tuple(strides)
    return View(folder + storage.key, dtype, *place, "conj" in flags, "neg" in flags)


def locate(container: Container, view: View, key: str) -> ArchiveRecord:
    record = container.require(view.record, f"tensor {key!r}: ")
    if sum(view.span) > record.size:
        raise container.file.damaged(
            f"tensor {key!r} reaches byte {sum(view.span)} of a storage of {record.size}"
        )
    return record


def in_place(container: Container, view: View, piece: Piece, origin: int = 0) -> Piece | None:
    """The piece with its place in the file, or None unless the view's values lie there as they are."""
    record = locate(container, view, piece.key)
    try:
        offset = origin + container.offset(record)
    except CorruptError as error:
        raise CorruptError(f"{error} (tensor {piece.key!r})") from None
    if record.deflated or not view.is_plain:
        return None
    start, size = view.span
    return piece._replace(offset=offset + start, size=size, crc=record.crc if size == record.size else None)


def read_view(container: Container, view: View, key: str, big_endian: bool, verified: bool = False) -> Array:
    """The view's values, in a new row-major array. `verified` says that its storage has been checked."""
    record, (start, size), dtype = locate(container, view, key), view.span, view.dtype
    if not size:
        return np.empty(view.shape, dtype.numpy)
    if verified and not record.deflated:
        data, start = bytearray(container.file.read(container.offset(record) + start, size)), 0
    else:
        data = container.read(record, DATA_ALLOWANCE, f"tensor {key!r}: ")
    strides = [
        step * dtype.itemsize if n > 1 else 0 for n, step in zip(view.shape, view.strides, strict=True)
    ]
    values: Array = np.ndarray(view.shape, dtype.numpy, data, start, strides).copy()
    if big_endian == np.little_endian:
        dtypes.swap_bytes(values, dtype)
    if dtype.name == "complex32":  # NumPy sees two halves in one integer, so their sign bits are flipped.
        values ^= np.uint32(view.negated << 15 | (view.negated != view.conjugated) << 31)
    elif dtype.family != "bool":
        if view.conjugated and dtype.family == "complex":
            np.conjugate(values, out=values)
        if view.negated:
            np.negative(values, out=values)
    return values
