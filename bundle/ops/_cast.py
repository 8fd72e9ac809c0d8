from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from bundle._checkpoint.load import Input, as_tensors
from bundle._core import dtypes
from bundle._core.derived import Chunk, Derived, Operand, Recipe
from bundle._core.dtypes import Array, DType
from bundle._core.errors import BundleError
from bundle._core.reporting import listed, notify
from bundle._core.source import Source
from bundle._core.tensors import TensorInfo, Tensors
from bundle._state import tree as trees
from bundle._storage import Options
from bundle.ops import _roles as roles
from bundle.ops._rounding import rounded

FLOATS = [name for name, dtype in dtypes.BY_NAME.items() if dtype.family == "float"]
_FLOAT4_MAX = 6  # It has neither infinity nor NaN, so it saturates.
_FEW = 1000  # Any weights have a value or two so small. One in this many is worth a notice.


def cast(source: Input, dtype: Any, *, storage_options: Options = None) -> Source:
    """Give every real floating-point tensor but a step counter this dtype.

    A notice names each that suffers.
    """
    target = float_named(dtype)
    return Source(converted(as_tensors(source, storage_options), target))


def float_named(dtype: Any) -> DType:
    name = dtype if isinstance(dtype, str) else np.dtype(dtype).name
    if name not in FLOATS:
        raise ValueError(f"cannot cast to {name!r}; choose from {', '.join(FLOATS)}")
    return dtypes.BY_NAME[name]


def converted(tensors: Tensors, dtype: DType) -> Tensors:
    keys, context = tensors.keys(), tensors.context
    with suppress(BundleError, OSError):  # Damage is for whatever reads the result to report.
        if quantized := roles.quantized(dict(zip(keys, tensors.infos(keys), strict=True))):
            notify(
                f"these weights are quantized, and a cast does not apply their scales: {listed(quantized)}"
            )
    if dtype.itemsize > 1:
        context = replace(context, config={**context.config, "dtype": dtype.name})
    edit = _Cast(dtype, frozenset(trees.python_numbers(tensors)))
    return Derived([tensors], {key: (tensors, key) for key in keys}, context, edit)


@dataclass(frozen=True)
class _Cast:
    dtype: DType
    plain: frozenset[str]

    def __call__(self, key: str, origin: Operand, info: TensorInfo) -> Recipe | None:
        if info.dtype_name not in FLOATS or info.dtype_name == self.dtype.name:
            return None
        if key in self.plain or roles.is_counter(key, info):
            return None
        changed = replace(info, dtype_name=self.dtype.name, nbytes=prod(info.shape) * self.dtype.itemsize)
        return Recipe(changed, [origin], _Conversion(key, self.dtype))


class _Conversion:
    def __init__(self, key: str, dtype: DType) -> None:
        self._key, self._dtype, self.identity = key, dtype, dtype

    def __call__(self, chunks: Iterable[Chunk]) -> Iterator[Array]:
        dtype, overflows, flushed, total = self._dtype, 0, 0, 0
        for _, (values,), is_last in chunks:
            result = rounded(values, dtype)
            with np.errstate(invalid="ignore"):
                lost = abs(values) > _FLOAT4_MAX if dtype.name == "float4_e2m1fn" else ~np.isfinite(result)
                overflows += int(np.count_nonzero(lost & np.isfinite(values))) if lost.any() else 0
                if dtype.itemsize <= values.itemsize and (zeros := _zeros(result)).any():
                    flushed += int(np.count_nonzero(zeros & (values != 0)))
            total += values.size
            if is_last and overflows:
                beyond = rounded(np.array(np.inf), dtype)
                notify(f"tensor {self._key!r}: {overflows} values overflow {dtype.name} to {beyond}")
            if is_last and flushed * _FEW > total:
                notify(
                    f"tensor {self._key!r}: {flushed} of {total} values are too small for {dtype.name}, "
                    f"and become 0"
                )
            yield result


def _zeros(values: Array) -> Array:
    """By their bits where that is the same, since NumPy compares half floats slowly."""
    zeros: Array = values.view(np.uint16) << 1 == 0 if values.itemsize == 2 else values == 0
    return zeros
