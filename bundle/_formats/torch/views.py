"""A stored tensor is a view of a storage: an offset, a shape and strides, counted in elements."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from bundle._core import dtypes, region
from bundle._core.dtypes import Array, DType
from bundle._core.errors import CorruptError
from bundle._core.region import Box, Shape
from bundle._core.tensors import expect_affordable
from bundle._formats.records import DATA_ALLOWANCE, ArchiveRecord, Container
from bundle._formats.torch.dtypes import ELEMENTS, STORAGES
from bundle._formats.torch.unpickle import PERSISTENT, Call, Global, fields_of
from bundle._transfer.pieces import Piece

_MALFORMED = "its storage, offset, shape or strides are malformed"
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
        case ("storage", cls, key, _, count, *rest) if (type(cls), type(key), type(count)) == (
            Global,
            str,
            int,
        ) and 0 <= count < 1 << 63:
            name = ELEMENTS.get(cls.name.rpartition(".")[2])
            if name is None:
                raise UnknownDType(cls.name)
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
        reach = _geometry(self.shape, self.strides)[0]
        return reach and self.offset * self.dtype.itemsize, reach * self.dtype.itemsize

    @property
    def is_plain(self) -> bool:
        """Whether its span is its values, in row-major order."""
        return _geometry(self.shape, self.strides)[1] and not (self.conjugated or self.negated)


@lru_cache(maxsize=4096)
def _geometry(shape: Shape, strides: Shape) -> tuple[int, bool, Box]:
    """How many elements it reaches over, whether they are in row-major order, and its box."""
    if (
        not region.is_valid_shape(shape)
        or len(strides) != len(shape)
        or not all(0 <= step < 1 << 63 for step in strides)
    ):
        raise ValueError(_MALFORMED)
    if 0 in shape:
        return 0, True, region.whole(shape)
    axes = list(zip(shape, strides, row_major_strides(shape), strict=True))
    in_order = all(size == 1 or step == usual for size, step, usual in axes)
    return 1 + sum((size - 1) * step for size, step, _ in axes), in_order, region.whole(shape)


@lru_cache(maxsize=4096)
def _checked(shape: Shape, strides: Shape) -> tuple[Shape, Shape]:
    """Equal views share the result, so the pickle's own tuples can be freed."""
    _geometry(shape, strides)
    return shape, strides


def row_major_strides(shape: Shape) -> Shape:
    return tuple([math.prod(size or 1 for size in shape[axis + 1 :]) for axis in range(len(shape))])


def parse_view(call: Call, folder: str) -> View:
    match call.arguments:
        case (stored, offset, [*shape], [*strides], *rest) if (
            type(stored) is Call
            and stored.name == PERSISTENT
            and {*map(type, (offset, *shape, *strides))} == {int}
            and 0 <= offset < 1 << 63
            and (storage := parse_storage(stored.arguments[0]))
        ):
            dtype, extras, axes = storage.dtype, rest[2:], _checked(tuple(shape), tuple(strides))
        case _:
            raise ValueError(_MALFORMED)
    if call.name.endswith("_v3"):
        if not extras or not isinstance(extras[0], Global):
            raise ValueError("its dtype is malformed")
        if extras[0].name.removeprefix("torch.") not in STORAGES:
            raise UnknownDType(extras[0].name)
        dtype, extras = dtypes.BY_NAME[extras[0].name.removeprefix("torch.")], extras[1:]
    view = View(folder + storage.key, dtype, storage.start + offset, *axes)
    if not (extras and isinstance(extras[0], Call)):
        return view
    flags = [key for key, value in fields_of(extras[0]).items() if value is True]
    return view._replace(conjugated="conj" in flags, negated="neg" in flags)


def locate(container: Container, view: View, key: str) -> ArchiveRecord:
    record = container.find(view.record) or container.require(view.record, f"tensor {key!r}: ")
    if sum(view.span) > record.size:
        raise container.file.damaged(
            f"tensor {key!r} reaches byte {sum(view.span)} of a storage of {record.size}"
        )
    return record


def in_place(container: Container, view: View, key: str) -> Piece | None:
    """The view's place in the file, or None unless its values lie there as they are."""
    record = locate(container, view, key)
    try:
        offset = container.offset(record)
    except CorruptError as error:
        raise CorruptError(f"{error} (tensor {key!r})") from None
    if record.deflated or not view.is_plain:
        return None
    (start, size), box = view.span, _geometry(view.shape, view.strides)[2]
    return Piece(
        0, offset + start, size, record.crc if size == record.size else None, key, view.dtype, box, view.shape
    )


def read_view(container: Container, view: View, key: str, big_endian: bool, verified: bool = False) -> Array:
    """The view's values, in new memory, which an expanded axis repeats and is read-only for.

    `verified` says that its storage has been checked.
    """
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
    shape = [n if step else 1 for n, step in zip(view.shape, strides, strict=True)]
    expect_affordable(
        f"{container.file.name}: tensor {key!r}", math.prod(shape) * dtype.itemsize, container.file.size
    )
    values: Array = np.ndarray(shape, dtype.numpy, data, start, strides).copy()
    if big_endian == np.little_endian:
        dtypes.swap_bytes(values, dtype)
    if dtype.name == "complex32":  # NumPy sees two halves in one integer, so their sign bits are flipped.
        values ^= np.uint32(view.negated << 15 | (view.negated != view.conjugated) << 31)
    elif dtype.family != "bool":
        if view.conjugated and dtype.family == "complex":
            np.conjugate(values, out=values)
        if view.negated:
            np.negative(values, out=values)
    return values if values.shape == view.shape else np.broadcast_to(values, view.shape)
