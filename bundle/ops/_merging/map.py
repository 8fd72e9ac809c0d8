import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from bundle._checkpoint.load import Input
from bundle._core import dtypes, region
from bundle._core.derived import Chunk, Derived, Operand, Recipe
from bundle._core.dtypes import Array
from bundle._core.errors import BundleError
from bundle._core.reporting import bullets, listed
from bundle._core.source import Source
from bundle._core.tensors import TensorInfo, Tensors, info_of
from bundle._state import tree as trees
from bundle._state.memory import to_array
from bundle._state.record import OBJECT_GRAPH_KEY
from bundle._storage import Options
from bundle.ops import _roles as roles
from bundle.ops._merging.blending import open_each
from bundle.ops._rounding import rounded
from bundle.ops._select import matching


def map(
    fn: Callable[..., Any],
    *sources: Input,
    include: str | Iterable[str] = (),
    elementwise: bool = False,
    info: Callable[..., Any] | None = None,
    storage_options: Options = None,
) -> Source:
    """Each tensor that matches `include`, or each one, becomes `fn(key, *arrays)`; the rest are the last's.

    With `elementwise`, `fn` gets matching chunks in place of whole tensors. The result has the last
    source's dtype and shape, unless `info(key, *infos)` returns another (dtype, shape).
    """
    if not (callable(fn) and sources):
        raise TypeError("map takes a function, and then at least one checkpoint")
    inputs = open_each(sources, storage_options)
    last, patterns = inputs[-1], [include] if isinstance(include, str) else list(include)
    keys = [key for key in last.keys() if key != OBJECT_GRAPH_KEY]
    wanted = matching(patterns, set(keys), last) if patterns else set(keys) - trees.python_numbers(last)
    keys = [key for key in keys if key in wanted]
    found = [tensors.find(keys) for tensors in inputs]
    problems = [
        f"{tensors.name} lacks {listed(absent)}"
        for tensors, infos in zip(inputs, found, strict=True)
        if (absent := [key for key, info in zip(keys, infos, strict=True) if info is None])
    ]
    results: dict[str, TensorInfo] = {}
    if not problems:
        for key, *infos in zip(keys, *found, strict=True):
            results[key] = _result(key, infos, info)
            if elementwise and len(shapes := {info.shape for info in (*infos, results[key])}) > 1:
                problems.append(f"{key!r} has the shapes {sorted(shapes)}, but elementwise needs one")
    if problems:
        raise BundleError(bullets("the inputs cannot be mapped:", problems))
    everything = dict(zip(last.keys(), last.infos(last.keys()), strict=True))
    quantized = [key for key in roles.quantized(everything) if key in wanted] if len(inputs) > 1 else []
    risks = [
        f"these weights are quantized, and the function gets them without their scales: {listed(quantized)}"
    ]
    origins, edit = {key: (last, key) for key in everything}, _Mapping(fn, inputs, results, elementwise)
    return Source(Derived(inputs, origins, last.context, edit, risks=risks if quantized else ()))


def _result(key: str, infos: Sequence[TensorInfo], describe: Callable[..., Any] | None) -> TensorInfo:
    given = describe(key, *infos) if describe else None
    if given is None:
        return infos[-1]
    dtype, shape = (given.dtype, given.shape) if hasattr(given, "shape") else given
    dtype = (
        dtypes.BY_NAME[dtype]
        if isinstance(dtype, str) and dtype in dtypes.BY_NAME
        else dtypes.from_numpy(np.dtype(dtype))
    )
    if not region.is_valid_shape(shape := tuple(int(size) for size in shape)):
        raise ValueError(f"tensor {key!r}: info gave the impossible shape {shape}")
    return replace(info_of(dtype, shape), slices=infos[-1].slices if shape == infos[-1].shape else ())


class _Mapping:
    def __init__(
        self,
        fn: Callable[..., Any],
        inputs: Sequence[Tensors],
        results: dict[str, TensorInfo],
        elementwise: bool,
    ) -> None:
        self._fn, self._inputs, self._results, self._elementwise = fn, inputs, results, elementwise

    def __call__(self, key: str, _: Operand, __: TensorInfo) -> Recipe | None:
        if (info := self._results.get(key)) is None:
            return None
        operands = [(tensors, key) for tensors in self._inputs]
        return Recipe(info, operands, partial(self._apply, key, info), is_whole=not self._elementwise)

    def _apply(self, key: str, info: TensorInfo, chunks: Iterable[Chunk]) -> Iterator[Array]:
        wanted = dtypes.BY_NAME[info.dtype_name]
        for _, arrays, _ in chunks:
            # Copies of what is the caller's own, so that a function may work in place.
            given = [
                a if t.traits.is_portable and a.flags.writeable else a.copy()
                for a, t in zip(arrays, self._inputs, strict=True)
            ]
            if (returned := self._fn(key, *given)) is None:
                raise TypeError(f"tensor {key!r}: the function returned None, not an array")
            dtype, result = to_array(key, returned)
            if dtype is not wanted:
                result = _fitted(key, result, dtype, wanted)
            yield result

    def __getstate__(self) -> Any:
        """Dask's own pickler takes a lambda, which the standard one does not."""
        try:
            from cloudpickle import dumps
        except ImportError:
            dumps = pickle.dumps
        return vars(self) | {"_fn": dumps(self._fn)}

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state, _fn=pickle.loads(state["_fn"]))


def _fitted(key: str, values: Array, dtype: dtypes.DType, wanted: dtypes.DType) -> Array:
    """Floating point is rounded. Any other conversion must lose nothing."""
    if wanted.family == "float" and dtype.family in ("bool", "integer", "float"):
        return rounded(values, wanted)
    if dtype.itemsize and wanted.itemsize and (dtype.family != "complex" or wanted.family == "complex"):
        with np.errstate(all="ignore"):
            result = values.astype(wanted.numpy)
        if wanted.family == "complex" or np.array_equal(result, values):
            return result
    raise ValueError(
        f"tensor {key!r}: the function returned {dtype.name} values that {wanted.name} cannot hold; "
        "pass include= to leave it out, or info= to change its dtype"
    )
