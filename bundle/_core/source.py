"""What users hold of a reader or an edit."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np

from bundle._core import region as regions
from bundle._core.dtypes import Array
from bundle._core.errors import SliceError
from bundle._core.notebook import MAX_ROWS, html_table
from bundle._core.read_ahead import ReadAhead
from bundle._core.region import Region, Shape
from bundle._core.reporting import in_natural_order, risk
from bundle._core.tensors import TensorInfo, Tensors


class Source(Mapping[str, Array]):
    """A read-only mapping of key to tensor, which reads only what it is asked for."""

    # A Mapping's equality would read every tensor.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors
        self._ahead = ReadAhead(tensors)

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors.keys())

    def __len__(self) -> int:
        return len(self._tensors.keys())

    def info(self, key: str) -> TensorInfo:
        """The tensor's dtype, shape, size and stored slices. Reads no tensor data."""
        if not isinstance(key, str):
            raise self._tensors.absent(key)
        return self._tensors.info(key)

    def lookup(self, key: str, out: Array | None = None) -> Array:
        """The whole tensor, in `out` if that is given."""
        if out is None and type(key) is str and not self._tensors.traits.risks:
            array = self._ahead.ready.pop(key, None)
            if array is None:
                array = self._tensors.lookup(key)
                if self._tensors.suits_reading_ahead:
                    self._ahead.follow(key)
            return array
        info = self.info(key)
        _check_out(key, out, info, info.shape)
        risk(*self._tensors.traits.risks)
        return self._tensors.read([(key, None, out)], as_opened=True)[0]

    def lookup_slice(self, key: str, region: Region, out: Array | None = None) -> Array:
        """A region of the tensor, such as `np.s_[0:4, :]`, however the tensor was sliced."""
        info = self.info(key)
        box, shape = regions.resolve(region, info.shape, key)
        _check_out(key, out, info, shape)
        risk(*self._tensors.traits.risks)
        target = None if out is None else out.reshape(regions.shape_of(box))  # Axes of size 1 never copy.
        (values,) = self._tensors.read([(key, box, target)], as_opened=True)
        return values.reshape(shape) if out is None else out

    def take(self, key: str, rows: Any) -> Array:
        """Gives `source[key][rows]` for an array of row numbers, reading each needed part only once."""
        info, numbers = self.info(key), np.asarray(rows)
        if numbers.size and numbers.dtype.kind not in "iu":
            raise TypeError(f"tensor {key!r}: rows must be integers, not {numbers.dtype}")
        if not info.shape:
            raise SliceError(f"tensor {key!r} is a scalar, and has no rows")
        shape, count = (*numbers.shape, *info.shape[1:]), info.shape[0]
        if not numbers.size:
            return np.empty(shape, info.dtype)
        for row in (int(numbers.min()), int(numbers.max())):
            if not -count <= row < count:
                raise SliceError(f"tensor {key!r}: the row {row} is outside its shape {info.shape}")
        risk(*self._tensors.traits.risks)
        distinct, places = np.unique(numbers.astype(np.int64).reshape(-1) % count, return_inverse=True)
        return self._tensors.take(key, distinct).take(places, axis=0).reshape(shape)

    __getitem__ = lookup

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and key in self._tensors

    def get(self, key: str, default: Any = None) -> Any:
        return self.lookup(key) if key in self else default

    def close(self) -> None:
        """Release the files. Arrays that were read stay valid."""
        self._ahead.ready = {}
        self._tensors.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _repr_html_(self) -> str:
        keys = in_natural_order(self)
        shown = zip(keys, self._tensors.infos(keys[:MAX_ROWS]), strict=False)
        rows = ((key, info.dtype_name, list(info.shape), f"{info.nbytes:,}") for key, info in shown)
        return html_table(self._tensors.name, ("key", "dtype", "shape", "bytes"), rows, len(keys))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._tensors.name!r}>"


def inside(source: Source) -> Tensors:
    return source._tensors


def _check_out(key: str, out: Array | None, info: TensorInfo, shape: Shape) -> None:
    if out is None:
        return
    if not isinstance(out, np.ndarray):
        raise TypeError(f"tensor {key!r}: out must be a NumPy array, not {type(out).__name__}")
    if out.shape != shape or out.dtype != info.dtype:
        raise ValueError(f"tensor {key!r}: out must be {info.dtype} {shape}, not {out.dtype} {out.shape}")
    if not out.flags.writeable:
        raise ValueError(f"tensor {key!r}: out is read-only")
