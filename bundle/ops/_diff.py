import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from bundle._core import dtypes
from bundle._core.dtypes import Array
from bundle._core.parallel import run_all, stop_if_cancelled, thread_count
from bundle._core.reporting import advance, notify, some
from bundle._core.source import Source, TensorInfo
from bundle._state import tree as trees
from bundle._storage import Options
from bundle.ops._inputs import Input, as_source

_CHUNK_ELEMENTS = 1 << 18


@dataclass(frozen=True)
class TensorDiff:
    """The figures are None if the two cannot be compared, and NaN if only one side has a NaN somewhere."""

    a: TensorInfo
    b: TensorInfo
    differing: int | None = None  # Elements beyond the tolerance.
    max_abs: float | None = None
    max_rel: float | None = None

    @property
    def equal(self) -> bool:
        return self.differing == 0 and self.a.dtype_name == self.b.dtype_name


@dataclass(frozen=True)
class Diff:
    only_in_a: list[str]
    only_in_b: list[str]
    tensors: dict[str, TensorDiff]  # Every key that both sides have.
    values: dict[str, tuple[Any, Any]]  # The plain values that differ.

    @property
    def equal(self) -> bool:
        alike = not (self.only_in_a or self.only_in_b or self.values)
        return alike and all(tensor.equal for tensor in self.tensors.values())


def diff(
    a: Input, b: Input, *, atol: float = 0.0, rtol: float = 0.0, storage_options: Options = None
) -> Diff:
    """Compare two checkpoints. Values agree if `|a - b| <= atol + rtol * max(|a|, |b|)`, or both are NaN."""
    if not (atol >= 0 and rtol >= 0):
        raise ValueError(f"atol and rtol must not be negative: {atol}, {rtol}")
    first, second = as_source(a, storage_options), as_source(b, storage_options)
    for source in (first, second):
        if source._context.omitted:
            notify(
                f"{source._name}: not compared, as they cannot be read: {some(list(source._context.omitted))}"
            )
    ours, theirs = set(first._tensor_keys()), set(second._tensor_keys())
    common = sorted(ours & theirs)
    for source in (first, second):
        source._check(common)
    results = run_all([partial(_compare, first, second, key, atol, rtol) for key in common], thread_count())
    left, right = trees.plain_values(first), trees.plain_values(second)
    return Diff(
        sorted((ours - theirs) | (left.keys() - right.keys())),
        sorted((theirs - ours) | (right.keys() - left.keys())),
        dict(zip(common, results, strict=True)),
        {
            path: (v, right[path])
            for path, v in left.items()
            if path in right and not trees.is_same(v, right[path])
        },
    )


def _compare(first: Source, second: Source, key: str, atol: float, rtol: float) -> TensorDiff:
    a, b = first.info(key), second.info(key)
    families = {dtypes.BY_NAME[info.dtype_name].family for info in (a, b)}
    is_opaque = not families.isdisjoint({"bytes", "packed"})
    if a.shape != b.shape or (is_opaque and a.dtype_name != b.dtype_name):
        return TensorDiff(a, b)
    # float64 cannot tell large 64-bit integers apart.
    is_long = not {a.dtype_name, b.dtype_name}.isdisjoint({"int64", "uint64"})
    wide = np.complex128 if "complex" in families else np.longdouble if is_long else np.float64
    differing, largest = 0, np.zeros(2)
    for x, y in zip(first._chunks(key, _CHUNK_ELEMENTS), second._chunks(key, _CHUNK_ELEMENTS), strict=True):
        stop_if_cancelled()
        x, y = x.reshape(-1), y.reshape(-1)
        if is_opaque:
            differing += int(np.count_nonzero(x != y))
        elif x.dtype != y.dtype or x.tobytes() != y.tobytes():
            with np.errstate(all="ignore"):
                count, figures = _measure(x.astype(wide), y.astype(wide), atol, rtol)
            differing, largest = differing + count, np.maximum(largest, figures)
        advance(a.nbytes * x.size // max(1, math.prod(a.shape)))
    return TensorDiff(a, b, differing) if is_opaque else TensorDiff(a, b, differing, *map(float, largest))


def _measure(x: Array, y: Array, atol: float, rtol: float) -> tuple[int, tuple[float, float]]:
    unequal = (x != y) & ~(np.isnan(x) & np.isnan(y))
    x, y = x[unequal], y[unequal]
    distance, scale = abs(x - y), np.maximum(abs(x), abs(y))
    close = np.isfinite(distance) & (distance <= atol + rtol * scale)
    relative = np.where(np.isinf(distance), np.inf, distance / scale)
    return len(x) - int(np.count_nonzero(close)), (
        float(distance.max(initial=0)),
        float(relative.max(initial=0)),
    )
