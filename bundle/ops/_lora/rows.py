"""Weights that an adapter stores whole, but not as the base's file does: some rows, or fused experts."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from bundle._core import dtypes
from bundle._core.derived import Chunk, Operand
from bundle._core.dtypes import Array
from bundle._core.tensors import TensorInfo
from bundle.ops._rounding import rounded


@dataclass(eq=False)
class WithTrainedRows:
    """An embedding in which the adapter's rows replace those of some tokens."""

    info: TensorInfo
    trained: Operand
    tokens: Sequence[int]

    def __call__(self, chunks: Iterable[Chunk]) -> Iterator[Array]:
        (adapter, key), tokens, dtype = (
            self.trained,
            np.array(self.tokens),
            dtypes.BY_NAME[self.info.dtype_name],
        )
        rows = rounded(adapter.read_whole([key])[0].astype(np.float64), dtype)
        for ((first, stop), columns), (values,), _ in chunks:
            result, is_inside = values.astype(dtype.numpy), (first <= tokens) & (tokens < stop)
            result[tokens[is_inside] - first] = rows[is_inside, slice(*columns)]
            yield result


@dataclass(eq=False)
class OneExpert:
    """An expert's own matrix, cut from the parameter that holds all of a layer's experts."""

    info: TensorInfo
    fused: Operand
    expert: int
    first_row: int

    def __call__(self, chunks: Iterable[Chunk]) -> Iterator[Array]:
        adapter, key = self.fused
        for ((first, stop), columns), _, _ in chunks:
            box = (self.expert, self.expert + 1), (self.first_row + first, self.first_row + stop), columns
            values = adapter.read([(key, box, None)])[0][0]
            yield rounded(values.astype(np.float64), dtypes.BY_NAME[self.info.dtype_name])
