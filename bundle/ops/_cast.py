from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from bundle._checkpoint.load import Input, as_tensors
from bundle._core import dtypes
from bundle._core.derived import Bulk, Chunk, Derived, Operand, Origins, Recipe
from bundle._core.dtypes import Array, DType
from bundle._core.errors import BundleError
from bundle._core.finite import is_finite, runs_not_finite
from bundle._core.reporting import listed, risk
from bundle._core.source import Source
from bundle._core.tensors import TensorInfo, Tensors, info_of
from bundle._models.model import Model
from bundle._state import tree as trees
from bundle._storage import Options
from bundle.ops import _roles as roles
from bundle.ops._rounding import Rounded, rounded

FLOATS = [name for name, dtype in dtypes.BY_NAME.items() if dtype.family == "float"]
_FLOAT4_MAX = 6  # It has neither infinity nor NaN, so it saturates.
# A tensor is wiped out if nearly all of it becomes 0, or much of it that is not negligible beside the rest.
_NEARLY_ALL, _MUCH, _NEGLIGIBLE = 0.9, 0.1, 1e-3


def cast(source: Input, dtype: Any, *, storage_options: Options = None) -> Source:
    """Give this dtype to every real floating-point tensor but those that need their precision."""
    target = float_named(dtype)
    return Source(converted(as_tensors(source, storage_options), target))


def float_named(dtype: Any) -> DType:
    name = dtypes.SHORT_NAMES.get(dtype, dtype) if isinstance(dtype, str) else np.dtype(dtype).name
    if name not in FLOATS:
        raise ValueError(f"cannot cast to {name!r}; choose from {', '.join(FLOATS)}")
    return dtypes.BY_NAME[name]


def converted(tensors: Tensors, dtype: DType) -> Tensors:
    tensors = tensors.unrounded() if isinstance(tensors, Rounded) else tensors
    keys, context, risks = tensors.keys(), tensors.context, []
    with suppress(BundleError, OSError):  # Damage is for whatever reads the result to report.
        if quantized := roles.quantized(dict(zip(keys, tensors.infos(keys), strict=True))):
            risks.append(
                f"these weights are quantized, and a cast does not apply their scales: {listed(quantized)}"
            )
    if dtype.itemsize > 1:
        context = replace(context, config={**context.config, "dtype": dtype.name})
    plain = trees.python_numbers(tensors, (trees.NUMBER, trees.SCALAR))
    edit = _Cast(dtype, frozenset(plain), kept_in_float32(tensors, dtype))
    return Derived([tensors], Origins.same(tensors), context, edit, risks=risks)


def kept_in_float32(tensors: Tensors, dtype: DType) -> frozenset[str]:
    """The keys that transformers would load as float32, in a model of that dtype."""
    return Model(tensors).kept_in_float32(dtype.name) if dtype.itemsize < 4 else frozenset()


class _Cast:
    def __init__(self, dtype: DType, plain: frozenset[str], precise: frozenset[str]) -> None:
        self._plain, self._precise = plain, precise
        self._usual = {name: _Conversions(dtype) for name in FLOATS if name != dtype.name}
        self._for_precise = {"float64": _Conversions(dtypes.BY_NAME["float32"])}

    def __call__(self, key: str, origin: Operand, info: TensorInfo) -> Recipe | Bulk | None:
        bulk = (self._for_precise if key in self._precise else self._usual).get(info.dtype_name)
        if bulk is None or key in self._plain or (not info.shape and roles.is_counter(key, info)):
            return None
        if info.slices:
            return bulk.recipe(key, origin, replace(info_of(bulk.dtype, info.shape), slices=info.slices))
        return bulk


class _Conversions(Bulk):
    def __init__(self, dtype: DType) -> None:
        self.dtype = self.identity = dtype

    def recipe(self, key: str, origin: Operand, info: TensorInfo) -> Recipe:
        return Recipe(info, [origin], Conversion(key, self.dtype), is_elementwise=True)

    def compute(self, arrays: Sequence[Array], starts: Array) -> tuple[Array, Array]:
        (values,), result = arrays, rounded(arrays[0], self.dtype)
        is_doubted = runs_not_finite(result, starts)
        with np.errstate(invalid="ignore"):
            if self.dtype.name == "float4_e2m1fn":
                is_doubted |= np.logical_or.reduceat(abs(values) > _FLOAT4_MAX, starts)
            if (zeros := _zeros(result)).any():
                flushed, nonzero = (
                    np.add.reduceat(mask, starts, dtype=int) for mask in (zeros, ~_zeros(values))
                )
                flushed -= np.diff(starts, append=len(values)) - nonzero
                is_doubted |= flushed > nonzero * _MUCH
        return result, is_doubted


class Conversion:
    def __init__(self, key: str, dtype: DType) -> None:
        self._key, self._dtype, self.identity = key, dtype, dtype

    def __call__(self, chunks: Iterable[Chunk]) -> Iterator[Array]:
        dtype, overflows, flushed, nonzero, is_faint = self._dtype, 0, 0, 0, True
        for _, (values,), is_last in chunks:
            result = rounded(values, dtype)
            with np.errstate(invalid="ignore"):
                if dtype.name == "float4_e2m1fn" or not is_finite(result):
                    lost = (
                        abs(values) > _FLOAT4_MAX if dtype.name == "float4_e2m1fn" else ~np.isfinite(result)
                    )
                    if "mask" in self._key:  # There, minus infinity means what any huge negative number does.
                        lost &= ~(result == -np.inf)
                    overflows += int(np.count_nonzero(lost & np.isfinite(values)))
                nonzero += values.size
                if dtype.itemsize <= values.itemsize and (zeros := _zeros(result)).any():
                    tiny = abs(values.reshape(-1)[np.flatnonzero(zeros)])
                    flushed += (count := int(np.count_nonzero(tiny)))
                    nonzero -= tiny.size - count
                    is_faint = is_faint and not (
                        count and float(tiny.max()) < _NEGLIGIBLE * float(abs(values).max())
                    )
            if is_last and overflows:
                beyond = rounded(np.array(np.inf), dtype)
                risk(f"tensor {self._key!r}: {overflows} values overflow {dtype.name} to {beyond}")
            if is_last and flushed > nonzero * (_MUCH if is_faint else _NEARLY_ALL):
                risk(
                    f"tensor {self._key!r}: {flushed} of {nonzero} values are too small for {dtype.name}, "
                    "and become 0"
                )
            yield result


def _zeros(values: Array) -> Array:
    """By their bits where that is the same, since NumPy compares half floats slowly."""
    zeros: Array = values.view(np.uint16) << 1 == 0 if values.itemsize == 2 else values == 0
    return zeros
