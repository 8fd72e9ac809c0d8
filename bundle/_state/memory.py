"""A caller's own tensors as a source."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from bundle._core import dtypes, region
from bundle._core.dtypes import Array, DType
from bundle._core.errors import BundleError, UnsupportedTypeError
from bundle._core.region import Box
from bundle._core.source import Context, Source, TensorInfo, Tree, delivered
from bundle._frameworks import Adapter, adapter, adapter_for
from bundle._state import record
from bundle._state.flatten import flatten, is_flat
from bundle._state.record import RECORD_KEY


def _adapt(tensor: Any) -> tuple[Adapter, Any]:
    found = adapter_for(tensor)
    if found is None:
        array = np.asarray(tensor)
        # NumPy's own string types would drop trailing zero bytes.
        return adapter("numpy"), np.array(tensor, object) if array.dtype.kind in "SU" else array
    if found.own_shards(tensor) is not None:
        raise UnsupportedTypeError("it is spread over several processes; use CheckpointManager or bundle.dcp")
    return found, tensor


def to_array(key: str, tensor: Any) -> tuple[DType, Array]:
    """Any framework's tensor, or anything that NumPy makes one of. Strings become an array of bytes."""
    if type(tensor) is np.ndarray and (dtype := dtypes.BUILT_IN.get(id(tensor.dtype))):
        return dtype, tensor
    try:
        found, tensor = _adapt(tensor)
        dtype, _ = found.describe(tensor)
        array = found.to_numpy(tensor)
        if dtype.family == "bytes":
            array = np.array(dtypes.byte_strings(array), dtype.numpy).reshape(array.shape)
    except UnsupportedTypeError as error:
        raise UnsupportedTypeError(f"tensor {key!r}: {error}") from None
    return dtype, array


class MemorySource(Source):
    """Converts a tensor only when it is read, so tensors leave an accelerator one at a time."""

    _name = "the state"
    _has_location = False

    def __init__(self, tensors: Mapping[str, Any], tree: Tree | None = None) -> None:
        self.tensors = tensors
        self._context = Context(tree)

    @classmethod
    def of(cls, state: Any, numbers_as_tensors: bool = False) -> "MemorySource":
        if is_flat(state):
            return cls._with_stored_record(state) if RECORD_KEY in state else cls(state)
        root, tensors = flatten(state, numbers_as_tensors)
        return cls(tensors, Tree(root))

    @classmethod
    def _with_stored_record(cls, state: Mapping[str, Any]) -> "MemorySource":
        """For a dict made from a reader's items, which may since have lost some of them."""
        tensors = {key: tensor for key, tensor in state.items() if key != RECORD_KEY}
        try:
            data = b"".join(dtypes.byte_strings(np.asarray(state[RECORD_KEY])))
            return cls(tensors, record.reconcile(record.decode(data, cls._name).root, tensors, cls._name))
        except BundleError as error:
            raise ValueError(f"{error}; leave out the key {RECORD_KEY!r}, or edit with bundle.ops") from None

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)

    def _find(self, key: str) -> TensorInfo | None:
        if key not in self.tensors:
            return None
        try:
            found, tensor = _adapt(self.tensors[key])
            dtype, shape = found.describe(tensor)
        except UnsupportedTypeError as error:
            raise UnsupportedTypeError(f"tensor {key!r}: {error}") from None
        if dtype.family == "bytes":
            return TensorInfo(dtype.name, shape, sum(map(len, to_array(key, tensor)[1].flat)))
        return TensorInfo(dtype.name, shape, region.volume(region.whole(shape)) * dtype.itemsize)

    def _dtype_names(self, keys: Sequence[str]) -> Iterable[tuple[str, str]]:
        for key in keys:
            tensor = self.tensors[key]
            dtype = dtypes.BUILT_IN.get(id(tensor.dtype)) if type(tensor) is np.ndarray else None
            yield key, dtype.name if dtype else self.info(key).dtype_name

    def __getitem__(self, key: str) -> Array:
        return to_array(key, self.tensors[key])[1]

    def _read(self, key: str, box: Box, out: Array | None) -> Array:
        return delivered(self[key][region.index(box)], out)
