"""A caller's own tensors, behind the interface of every reader."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from operator import attrgetter, countOf, eq
from typing import Any

import numpy as np

from bundle._core import dtypes, region
from bundle._core.batching import SMALL
from bundle._core.dtypes import Array, DType
from bundle._core.errors import BundleError, UnsupportedTypeError
from bundle._core.region import Shape
from bundle._core.tensors import (
    Audit,
    Context,
    Request,
    TensorInfo,
    Tensors,
    Traits,
    Tree,
    delivered,
    info_of,
)
from bundle._frameworks import Adapter, adapter, adapter_for, adapters_for
from bundle._state import record
from bundle._state.capture import Captured
from bundle._state.record import RECORD_KEY

_JOINED = 1 << 12
_BUILT_IN_NAMES = {address: dtype.name for address, dtype in dtypes.BUILT_IN.items()}


def _adapt(tensor: Any) -> tuple[Adapter, Any]:
    found = adapter_for(tensor)
    if found is None:
        array = np.asarray(tensor)
        # NumPy's own string types would drop trailing zero bytes.
        return adapter("numpy"), np.array(tensor, object) if array.dtype.kind in "SU" else array
    if (shards := found.own_shards(tensor)) is None:
        return found, tensor
    if [shard.box for shard in shards] != [region.whole(found.describe(tensor)[1])]:
        raise UnsupportedTypeError(
            "it is spread over several processes, which must all save it, through CheckpointManager or "
            "bundle.dcp"
        )
    return found, shards[0].tensor


def local_parts(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Each tensor itself; or, of one that could span processes but lies whole in this one, its only shard."""
    parts = dict(tensors)
    samples = dict(zip(map(type, parts.values()), parts.values(), strict=True)).values()
    if all((found := adapter_for(sample)) and found.is_always_local(type(sample)) for sample in samples):
        return parts
    for (key, tensor), found in zip(tensors.items(), adapters_for(list(tensors.values())), strict=True):
        try:
            if found is None or found.own_shards(tensor) is not None:
                parts[key] = _adapt(tensor)[1]
        except UnsupportedTypeError as error:
            raise UnsupportedTypeError(f"tensor {key!r}: {error}") from None
    return parts


def to_array(key: str, tensor: Any) -> tuple[DType, Array]:
    """Converts any framework's tensor, or anything that NumPy accepts. Strings become an array of bytes."""
    if type(tensor) is np.ndarray and (dtype := dtypes.BUILT_IN.get(id(tensor.dtype))):
        return dtype, tensor
    try:
        found, tensor = _adapt(tensor)
        dtype, _ = found.describe(tensor)
        array = found.to_numpy(tensor)
        if dtype.family == "bytes" and not (
            array.dtype is dtype.numpy and countOf(map(type, array.flat), bytes) == array.size
        ):
            array = np.array(dtypes.byte_strings(array), dtype.numpy).reshape(array.shape)
    except UnsupportedTypeError as error:
        raise UnsupportedTypeError(f"tensor {key!r}: {error}") from None
    return dtype, array


def device_of(tensor: Any) -> Adapter | None:
    """The adapter of a tensor that is on an accelerator."""
    return found if (found := adapter_for(tensor)) and found.is_on_device(tensor) else None


def chunks_of(key: str, tensor: Any, count: int) -> Iterator[Array]:
    """Call it on the caller's thread, which has the accelerator's stream. Any thread may draw them."""
    if found := device_of(tensor):
        return found.chunks(tensor, region.chunks(region.whole(found.describe(tensor)[1]), count))
    array = to_array(key, tensor)[1]
    return (array[region.index(box)] for box in region.chunks(region.whole(array.shape), count))


def describe(key: str, tensor: Any) -> TensorInfo:
    try:
        found, tensor = _adapt(tensor)
        return _sized(key, tensor, info_of(*found.describe(tensor)))
    except UnsupportedTypeError as error:
        raise UnsupportedTypeError(f"tensor {key!r}: {error}") from None


def _usual(tensors: list[Any]) -> list[TensorInfo] | None:
    """What `describe` would give, a column at a time; None unless all are arrays of NumPy's own numbers."""
    columns = adapter("numpy").describe_all(tensors)
    return list(map(info_of, *columns[1:])) if columns else None


def _are_as_described(arrays: list[Any], infos: list[TensorInfo]) -> bool:
    """Whether they are arrays of NumPy's own numbers, and have not changed."""
    if set(map(type, arrays)) != {np.ndarray}:
        return False
    names = map(_BUILT_IN_NAMES.get, map(id, map(attrgetter("dtype"), arrays)))
    are_shaped = map(eq, map(attrgetter("shape"), arrays), map(attrgetter("shape"), infos))
    return list(names) == list(map(attrgetter("dtype_name"), infos)) and all(are_shaped)


def _sized(key: str, tensor: Any, info: TensorInfo) -> TensorInfo:
    if info.nbytes or dtypes.BY_NAME[info.dtype_name].itemsize:
        return info
    if type(tensor) is np.ndarray and tensor.dtype == object:
        flat = tensor.reshape(-1)
        with suppress(TypeError):  # Joining is the quickest way to add the sizes up, if all are bytes.
            runs = (flat[at : at + _JOINED].tolist() for at in range(0, len(flat), _JOINED))
            return replace(info, nbytes=sum(map(len, map(b"".join, runs))))
    return replace(info, nbytes=sum(map(len, to_array(key, tensor)[1].ravel().tolist())))


class MemoryTensors(Tensors):
    """Converts a tensor only when it is read, so tensors leave an accelerator one at a time."""

    name = "the state"
    traits = Traits(is_resident=True)

    def __init__(
        self,
        tensors: Mapping[str, Any],
        tree: Tree | None = None,
        infos: Mapping[str, TensorInfo] | None = None,
    ) -> None:
        self.tensors, self._context = tensors, Context(tree)
        if isinstance(tensors, dict) and not set(map(type, tensors.values())) <= {np.ndarray}:
            values = list(tensors.values())
            held = (
                a.stream_bytes
                for a, t in zip(adapters_for(values), values, strict=True)
                if a and a.is_on_device(t)
            )
            self.traits = self.traits._replace(
                suits_any_thread=False, device_stream_bytes=max(held, default=0)
            )
        self._infos = (
            {key: describe(key, tensor) for key, tensor in tensors.items()} if infos is None else infos
        )

    @classmethod
    def flat(cls, state: Any) -> "MemoryTensors | None":
        """If `state` maps strings to NumPy arrays, and so needs no record.

        A lazy mapping is not kept whole.
        """
        if not isinstance(state, Mapping):
            return None
        if type(state) is dict and set(map(type, state)) == {str} and (usual := _usual([*state.values()])):
            infos = dict(zip(state, usual, strict=True))
        else:
            infos = {}
            for key, tensor in state.items():
                if not (isinstance(key, str) and isinstance(tensor, np.ndarray | np.generic)):
                    return None
                infos[key] = describe(key, tensor)
        if infos.pop(RECORD_KEY, None) is None:
            return cls(state, None, infos)
        try:  # A dict made from a reader's items, which may since have lost some of them.
            data = b"".join(dtypes.byte_strings(np.asarray(state[RECORD_KEY])))
            return cls(state, record.reconcile(record.decode(data, cls.name).root, infos, cls.name), infos)
        except BundleError as error:
            raise ValueError(f"{error}; leave out the key {RECORD_KEY!r}, or edit with bundle.ops") from None

    @classmethod
    def nested(cls, state: Captured, tensors: Mapping[str, Any] | None = None) -> "MemoryTensors":
        """The tensors of a nested state. If `tensors` is given, those copies stand for the state's own."""
        tensors = state.tensors if tensors is None else tensors
        infos = {
            key: info if info.nbytes else _sized(key, tensors[key], info) for key, info in state.infos.items()
        }
        made = cls(tensors, Tree(state.root), infos)
        made._context = replace(made.context, variables=state.variables)
        return made

    @property
    def context(self) -> Context:
        return self._context

    @property
    def omitted(self) -> Mapping[str, str]:
        return {}

    def keys(self) -> list[str]:
        return list(self._infos)

    def find(self, keys: Sequence[str]) -> list[TensorInfo | None]:
        return list(map(self._infos.get, keys))

    def check(self, keys: Sequence[str]) -> None:
        """There is nothing to check, since each tensor was described when it was taken."""

    def _array(self, key: str) -> Array:
        dtype, array = to_array(key, self.tensors[key])
        self._expect_unchanged(key, dtype, array.shape)
        return array

    def _expect_unchanged(self, key: str, dtype: DType, shape: Shape) -> None:
        if shape != (info := self._infos[key]).shape or dtype.name != info.dtype_name:
            raise ValueError(f"tensor {key!r} was {info.dtype_name} {info.shape}, and has changed since")

    def read(self, requests: Sequence[Request], as_opened: bool = False) -> list[Array]:
        return [
            self._array(key)
            if box is None and out is None
            else delivered(self._array(key)[... if box is None else region.index(box)], out)
            for key, box, out in requests
        ]

    def read_whole(self, keys: Sequence[str]) -> list[Array]:
        if type(self.tensors) is dict:
            arrays = list(map(self.tensors.__getitem__, keys))
            if _are_as_described(arrays, self.infos(keys)):
                return arrays
            if (
                len(keys) > 1
                and (found := adapter_for(arrays[0]))
                and (columns := found.describe_all(arrays))
            ):
                infos = list(map(info_of, *columns[1:]))
                if (
                    infos == self.find(keys)
                    and max(map(attrgetter("nbytes"), infos)) <= SMALL
                    and not self.traits.device_stream_bytes
                ):
                    return found.small_arrays(arrays)
        if not self.traits.device_stream_bytes:
            return super().read_whole(keys)
        started = [
            found.start_copy(self.tensors[key])
            if self._infos[key].nbytes <= SMALL and (found := self._device(key))
            else partial(self._array, key)
            for key in keys
        ]
        return [finish() for finish in started]

    def _device(self, key: str) -> Adapter | None:
        if found := device_of(tensor := self.tensors[key]) if self.traits.device_stream_bytes else None:
            self._expect_unchanged(key, *found.describe(tensor))
        return found

    def stream(self, key: str, count: int) -> Iterator[Array]:
        return chunks_of(key, self.tensors[key] if self._device(key) else self._array(key), count)

    def verify(self, requests: Sequence[Request]) -> None:
        """Memory has no checksums."""

    def audit(self) -> Audit:
        return Audit(self.keys())

    def identities(self, keys: Sequence[str]) -> list[Hashable]:
        if not isinstance(self.tensors, dict):  # What a lazy mapping makes may lie where an earlier one did.
            return [None] * len(keys)
        return [identity(self.tensors[key], self._infos[key]) for key in keys]

    def close(self) -> None:
        pass


def identity(tensor: Any, info: TensorInfo) -> Hashable:
    found = adapter_for(tensor)
    footprint = found.footprint(tensor) if found else None
    return None if footprint is None else (*footprint, info.dtype_name, info.shape)
