import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import compress, islice

import numpy as np

from bundle._checkpoint.load import Input
from bundle._checkpoint.run.names import numbers_in
from bundle._core import dtypes, region
from bundle._core.derived import Bulk, Chunk, Operand, Recipe
from bundle._core.dtypes import Array, DType
from bundle._core.finite import runs_not_finite
from bundle._core.floats import add_weighted, convert_into
from bundle._core.source import Source
from bundle._core.tensors import TensorInfo, Tensors
from bundle._storage import Options
from bundle.ops._lora.means import mean_of_adapters
from bundle.ops._merging import halves
from bundle.ops._merging.blending import blended, in_shell_order, open_each

_WIDE = {"float64": np.longdouble, "complex64": np.complex128, "complex128": np.clongdouble}
_AT_ONCE, _MAX_GROUPED = 4, 1 << 21  # Inputs whose arrays are held together, if they are no longer than this.
_STEP = 1 << 16  # Elements added at a time, which keeps the wide temporaries in the processor's cache.


def average(
    sources: Iterable[Input],
    *,
    weights: Sequence[float] | None = None,
    ema: float | None = None,
    storage_options: Options = None,
) -> Source:
    """The mean of each floating-point tensor; everything else comes from the last input.

    `weights` are relative. `ema` is a decay: starting from the first input, each later one `x`
    makes the mean `ema * mean + (1 - ema) * x`.
    """
    return Source(averaged(open_each(sources, storage_options), weights, ema))


def averaged(
    inputs: Sequence[Tensors], weights: Sequence[float] | None, ema: float | None, widened: bool = False
) -> Tensors:
    shares, risks = _shares(len(inputs), weights, ema), in_shell_order(inputs)
    if risks and len(set(shares)) == 1:  # Then the order only says which is the newest.
        inputs, risks = sorted(inputs, key=lambda tensors: numbers_in(tensors.name)), []

    def mean(tensors: Sequence[Tensors]) -> Tensors:
        return blended(tensors, partial(_Means, shares=shares), "averaged", widened, risks=risks)

    return mean_of_adapters(inputs, shares, mean) or mean(inputs)


def _shares(count: int, weights: Sequence[float] | None, ema: float | None) -> list[float]:
    if not count:
        raise ValueError("there is nothing to average")
    if ema is not None:
        if weights is not None:
            raise ValueError("give weights or ema, not both")
        if not 0 <= ema <= 1:
            raise ValueError(f"ema must be from 0 to 1, not {ema}")
        return [ema ** (count - 1 - at) * (1 - ema if at else 1) for at in range(count)]
    shares = [1.0] * count if weights is None else [float(weight) for weight in weights]
    if len(shares) != count:
        raise ValueError(f"there are {len(shares)} weights for {count} inputs")
    if not all(0 <= share < math.inf for share in shares) or not any(shares):
        raise ValueError(f"weights must be finite, not negative, and not all zero: {shares}")
    # Scaled by a power of two, which is exact, so that a large weight cannot overflow the sums.
    scale = 1 - math.frexp(max(shares))[1]
    return [math.ldexp(share, scale) for share in shares]


class _Means:
    def __init__(self, inputs: Sequence[Tensors], shares: list[float]) -> None:
        # An input of weight zero is left out, or an infinity in it would make a NaN.
        inputs, shares = list(compress(inputs, shares)), list(filter(None, shares))
        self._means = {name: _Mean(inputs, shares, dtype) for name, dtype in dtypes.BY_NAME.items()}

    def __call__(self, key: str, info: TensorInfo) -> Bulk:
        return self._means[info.dtype_name]


class _Mean(Bulk):
    def __init__(self, inputs: Sequence[Tensors], shares: list[float], dtype: DType) -> None:
        self.inputs, self._shares, self.dtype = inputs, shares, dtype

    def recipe(self, key: str, origin: Operand, info: TensorInfo) -> Recipe:
        return Recipe(
            info, [(tensors, key) for tensors in self.inputs], self, stays_finite=True, is_elementwise=True
        )

    def compute(self, arrays: Sequence[Array], starts: Array) -> tuple[Array, Array]:
        (result,) = self([Chunk(((0, len(arrays[0])),), iter(arrays), True)])
        return result, runs_not_finite(result, starts)

    def __call__(self, chunks: Iterable[Chunk]) -> Iterator[Array]:
        """Takes a few inputs' arrays at a time, so memory does not grow with the number of inputs."""
        sums: Array | None = None
        for box, arrays, _ in chunks:
            result = np.empty(region.shape_of(box), self.dtype.numpy)
            if self.dtype.name in halves.PRECISION and halves.suits(self._shares):
                halves.mean_into([array.reshape(-1) for array in arrays], self._shares, result.reshape(-1))
                yield result
                continue
            flat, terms = result.reshape(-1), zip(arrays, self._shares, strict=True)
            group = _AT_ONCE if len(flat) <= _MAX_GROUPED else 1
            is_one_group = len(self._shares) <= group
            for first in range(0, len(self._shares), group):
                held = [(array.reshape(-1), share) for array, share in islice(terms, group)]
                if sums is None:
                    wide = _WIDE.get(held[0][0].dtype.name, np.float64)
                    sums = np.empty(min(len(flat), _STEP) if is_one_group else len(flat), wide)
                is_last = first + group >= len(self._shares)
                for start in range(0, len(flat), _STEP):
                    out = flat[start : start + _STEP]
                    total = sums[: len(out)] if is_one_group else sums[start : start + len(out)]
                    with np.errstate(all="ignore"):
                        add_weighted(
                            [(values[start : start + _STEP], share) for values, share in held],
                            total,
                            goes_on=first > 0,
                        )
                        if is_last:
                            self._divide(total, out)
            sums = sums if sums is not None and len(sums) >= _STEP and is_one_group else None
            yield result

    def _divide(self, total: Array, out: Array) -> None:
        count = np.sum(self._shares, dtype=total.real.dtype)
        if math.frexp(count)[0] == 0.5 and self.dtype.itemsize >= 4:  # Exact, and several times as fast.
            np.multiply(total, 1 / count, out=out, casting="same_kind")
        else:
            total /= count
            convert_into(total, out)
