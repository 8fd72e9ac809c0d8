from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from bundle._core import dtypes
from bundle._core.dtypes import Array, DType
from bundle._core.region import Box
from bundle._core.reporting import notify
from bundle._core.source import Source, TensorInfo, delivered
from bundle._state import tree as trees
from bundle._state.view import Rekeyed
from bundle._storage import Options
from bundle.ops._inputs import Input, as_source
from bundle.ops._rounding import rounded

FLOATS = [name for name, dtype in dtypes.BY_NAME.items() if dtype.family == "float"]
_FLOAT4_MAX = 6  # It has neither infinity nor NaN, so it saturates.


def cast(source: Input, dtype: Any, *, storage_options: Options = None) -> Source:
    """Give every real floating-point tensor this dtype. A notice names each tensor that overflows."""
    name = dtype if isinstance(dtype, str) else np.dtype(dtype).name
    if name not in FLOATS:
        raise ValueError(f"cannot cast to {name!r}; choose from {', '.join(FLOATS)}")
    return _Cast(as_source(source, storage_options), dtypes.BY_NAME[name])


class _Cast(Rekeyed):
    def __init__(self, source: Source, dtype: DType) -> None:
        super().__init__(source, {key: key for key in source._tensor_keys()}, source._context)
        self._dtype, self._plain = dtype, trees.python_numbers(source)

    def _changes(self, key: str, info: TensorInfo) -> bool:
        return info.dtype_name in FLOATS and info.dtype_name != self._dtype.name and key not in self._plain

    def _find(self, key: str) -> TensorInfo | None:
        info = super()._find(key)
        if info is None or not self._changes(key, info):
            return info
        return replace(info, dtype_name=self._dtype.name, nbytes=prod(info.shape) * self._dtype.itemsize)

    def _convert(self, key: str, chunks: Iterator[Array], elements: int) -> Iterator[Array]:
        overflows = 0
        for chunk in chunks:
            result = rounded(chunk, self._dtype)
            with np.errstate(invalid="ignore"):
                lost = (
                    abs(chunk) > _FLOAT4_MAX if self._dtype.name == "float4_e2m1fn" else ~np.isfinite(result)
                )
                overflows += int(np.count_nonzero(lost & np.isfinite(chunk))) if lost.any() else 0
            elements -= chunk.size
            if overflows and not elements:
                notify(f"tensor {key!r}: {overflows} values overflow {self._dtype.name} to {self._beyond}")
            yield result

    @property
    def _beyond(self) -> str:
        return str(rounded(np.array(np.inf), self._dtype))

    def _converted(self, key: str, values: Array) -> Array:
        return next(self._convert(key, iter([values]), values.size))

    def _read(self, key: str, box: Box, out: Array | None) -> Array:
        if not self._changes(key, self._source.info(key)):
            return super()._read(key, box, out)
        return delivered(self._converted(key, super()._read(key, box, None)), out)

    def _read_all(self, keys: Sequence[str]) -> dict[str, Array]:
        return {
            key: self._converted(key, values) if self._changes(key, self._source.info(key)) else values
            for key, values in super()._read_all(keys).items()
        }

    def _chunks(self, key: str, count: int) -> Iterator[Array]:
        chunks, info = super()._chunks(key, count), self._source.info(key)
        return self._convert(key, chunks, prod(info.shape)) if self._changes(key, info) else chunks
