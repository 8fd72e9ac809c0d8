import math
import sys
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from itertools import accumulate, chain, compress, pairwise
from operator import add, attrgetter, lt, mul, not_
from typing import Any

import numpy as np
import torch

from bundle._core import dtypes
from bundle._core.dtypes import Array, DType
from bundle._core.errors import UnsupportedTypeError
from bundle._core.region import Box, Shape, index, shape_of, volume
from bundle._frameworks import torch_devices as devices
from bundle._frameworks.base import Adapter, Footprint, Live, LocalShard, Named
from bundle._frameworks.torch_objects import DeviceGenerator, live_object
from bundle._frameworks.torch_sparse import SPARSE_PARTS, SparseTensor

# torch's quantized and sub-byte integer types share these names, but not their meaning.
_FALSE_FRIENDS = {"qint8", "quint8", "qint32", "int2", "uint2", "int4", "uint4"}
_TO_TORCH = {
    name: getattr(torch, name)
    for name in dtypes.BY_NAME
    if hasattr(torch, name) and name not in _FALSE_FRIENDS
}
_FROM_TORCH = {dtype: dtypes.BY_NAME[name] for name, dtype in _TO_TORCH.items()}
_ORDINARY = (torch.Tensor, torch.nn.Parameter)
# On these, `data_ptr` is the address of the values. On others, such as MPS, it may only name a buffer.
_FLAT_DEVICES = ("cuda", "xpu")
_COPIED_BY_TORCH = 64 << 10  # Up to this size, a call costs more than the copy.


def torch_dtype(name: str) -> Any:
    return _TO_TORCH.get(name)


def _is_distributed(tensor: Any) -> bool:
    if type(tensor) in _ORDINARY:
        return False
    # Another thread may be in the middle of importing the module.
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def _is_bare(tensor: Any) -> bool:
    """Whether its memory holds its values as they are."""
    is_wrapper = type(tensor) not in _ORDINARY and torch._C._dispatch_keys(tensor).has(
        torch._C.DispatchKey.Python
    )
    return not (is_wrapper or tensor.is_conj() or tensor.is_neg())


def _has_address(tensor: Any) -> bool:
    return tensor.device.type not in ("lazy", "xla") and tensor.data_ptr() != 0


def _local_shards(tensor: Any) -> list[LocalShard]:
    if tensor.device_mesh.get_coordinate() is None:
        return []
    from torch.distributed.checkpoint.metadata import MetadataIndex

    shards = []
    with torch.no_grad():
        for number, chunk in enumerate(tensor.__create_chunk_list__()):
            box = tuple((start, start + size) for start, size in zip(chunk.offsets, chunk.sizes, strict=True))
            if volume(box):
                shards.append(
                    LocalShard(box, tensor.__get_tensor_shard__(MetadataIndex("", chunk.offsets, number)))
                )
    return shards


def _check_placements(tensor: Any) -> None:
    if any(placement.is_partial() for placement in tensor.placements):
        raise UnsupportedTypeError("a DTensor with a Partial placement must be reduced first")
    for at, placement in enumerate(tensor.placements):
        # A strided shard is one box only where later axes of the mesh make the cuts that it skips.
        later = zip(tensor.placements[at + 1 :], tensor.device_mesh.shape[at + 1 :], strict=True)
        cuts = math.prod(
            n for other, n in later if getattr(other, "dim", -1) == getattr(placement, "dim", -2)
        )
        if getattr(placement, "split_factor", cuts) != cuts and tensor.device_mesh.shape[at] > 1:
            raise UnsupportedTypeError(
                "the DTensor's local shard is not one box; redistribute it to Shard first"
            )
    for box, local in _local_shards(tensor):
        if tuple(local.shape) != shape_of(box):
            raise UnsupportedTypeError(
                f"the DTensor's local shard {tuple(local.shape)} is not its {shape_of(box)}"
            )
        _check_storage(local)


def _check_storage(tensor: Any) -> None:
    if tensor.is_contiguous():
        reach = tensor.nbytes
    else:
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        reach = tensor.element_size() * (1 + sum((size - 1) * step for size, step in steps))
    offset = tensor.storage_offset()
    if reach and tensor.untyped_storage().nbytes() < reach + (offset and offset * tensor.element_size()):
        raise UnsupportedTypeError("its storage has been freed, as sharding and offloading do between uses")


class _Memory:
    """Lends a tensor's memory to NumPy. `Tensor.numpy` would forbid resizing its storage for good."""

    __slots__ = ("__array_interface__", "_storage")

    def __init__(self, tensor: Any, itemsize: int) -> None:
        self._storage = tensor.untyped_storage()
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr(), False),
            "shape": tuple(tensor.shape),
            "strides": None
            if tensor.is_contiguous()
            else tuple([step * itemsize for step in tensor.stride()]),
            "typestr": f"|V{itemsize}",
        }


class _Torch(Adapter):
    stream_bytes = 8 << 20
    pins_buffers = True

    def owns(self, value: object) -> bool:
        return isinstance(value, torch.Tensor)

    def kind(self, tensor: Any) -> str:
        if tensor.__dict__ and _is_bare(tensor):
            # Libraries mark parameters with flags and numbers, which are no state.
            held = (
                torch.Tensor
                if isinstance(tensor, torch.nn.Parameter)
                else (torch.Tensor, np.ndarray, int, float)
            )
            names = [
                name for name, value in vars(tensor).items() if name[0] != "_" and isinstance(value, held)
            ]
            if names := [name for name in names if name != "main_grad"]:
                raise UnsupportedTypeError(
                    f"its attributes {names} would be lost; put them beside it in the state"
                )
        return "torch"

    def describe(self, tensor: Any) -> tuple[DType, Shape]:
        if is_special := type(tensor) not in _ORDINARY:
            if type(tensor).__name__ == "ShardedTensor":
                raise UnsupportedTypeError("a ShardedTensor can be saved only through bundle.dcp")
            if torch.nn.parameter.is_lazy(tensor):
                raise UnsupportedTypeError("a lazy module's parameter has no shape until the first call")
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_meta:
            raise UnsupportedTypeError("a sparse, nested or meta tensor has no dense values")
        if (dtype := _FROM_TORCH.get(tensor.dtype)) is None:
            raise UnsupportedTypeError(f"dtype {tensor.dtype} is not supported")
        (_check_placements if is_special and _is_distributed(tensor) else _check_storage)(tensor)
        return dtype, tuple(tensor.shape)

    def describe_all(self, tensors: Sequence[Any]) -> tuple[str, list[DType], list[Shape]] | None:
        def each(name: str) -> Iterator[Any]:
            return map(attrgetter(name), tensors)

        if not {*map(type, tensors)} <= {*_ORDINARY} or {*each("layout")} != {torch.strided}:
            return None
        if any(chain(each("is_nested"), each("is_meta"), each("__dict__"))) or not all(
            map(torch.Tensor.is_contiguous, tensors)
        ):
            return None
        kinds: list[Any] = list(map(_FROM_TORCH.get, each("dtype")))
        room = map(torch.UntypedStorage.nbytes, map(torch.Tensor.untyped_storage, tensors))
        starts = map(mul, map(torch.Tensor.storage_offset, tensors), map(attrgetter("itemsize"), kinds))
        if None in kinds or any(map(lt, room, map(add, starts, each("nbytes")))):
            return None
        return "torch", kinds, list(map(tuple, each("shape")))

    def small_arrays(self, tensors: Sequence[Any]) -> list[Array]:
        """One call joins them all, which is quicker than lending each one's memory."""
        if len({*map(attrgetter("dtype", "is_cpu"), tensors)}) > 1 or not tensors[0].is_cpu:
            return super().small_arrays(tensors)
        with torch.no_grad():
            joined = self.to_numpy(torch._utils._flatten_dense_tensors(tensors))
        edges = pairwise(accumulate(map(torch.Tensor.numel, tensors), initial=0))
        return [
            joined[start:stop].reshape(tensor.shape)
            for (start, stop), tensor in zip(edges, tensors, strict=True)
        ]

    def to_numpy(self, tensor: Any) -> Array:
        dtype = _FROM_TORCH[tensor.dtype]
        if not (tensor.is_cpu and _is_bare(tensor)):
            tensor = devices.expect_on_host(tensor.detach().resolve_conj().resolve_neg().to("cpu", copy=True))
            if not _is_bare(tensor):
                raise UnsupportedTypeError(f"a {type(tensor).__name__} does not give its values")
        if not tensor.numel():
            return np.empty(tensor.shape, dtype.numpy)
        return np.asarray(_Memory(tensor, dtype.itemsize)).view(dtype.numpy)

    def from_numpy(self, array: Array, detail: str) -> Any:
        dtype = dtypes.from_numpy(array.dtype)
        if dtype.name not in _TO_TORCH:
            return array
        if dtype.from_ml_dtypes or dtype.carrier:  # A dtype that NumPy lacks crosses over as integers.
            return torch.from_numpy(array.view(f"int{8 * dtype.itemsize}")).view(_TO_TORCH[dtype.name])
        return torch.from_numpy(array)

    def _parts(self, template: Any) -> list[Any]:
        return (
            [shard.tensor for shard in _local_shards(template)] if _is_distributed(template) else [template]
        )

    def local_boxes(self, template: Any) -> Sequence[Box | None]:
        return [shard.box for shard in _local_shards(template)] if _is_distributed(template) else (None,)

    def values_in(self, tensor: Any, box: Box) -> Array:
        if not _is_distributed(tensor):
            return super().values_in(tensor, box)
        return self.to_numpy(dict(_local_shards(tensor))[box])

    def destinations(self, template: Any) -> Sequence[Array | None]:
        parts = self._parts(template)
        return [
            self.to_numpy(part) if part.is_cpu and _is_bare(part) else self._staged(part) for part in parts
        ]

    def _staged(self, part: Any) -> Array | None:
        return None

    def filled(self, template: Any, arrays: Sequence[Array], kind: str, are_in_place: bool) -> Any:
        for part, array in zip(self._parts(template), arrays, strict=True):
            if not (part.is_cpu and _is_bare(part)):
                self._upload(part.detach(), array)
            elif not are_in_place:
                self.to_numpy(part)[...] = array
        if not template.is_inference():  # So that a backward pass which needs the old values fails.
            torch.autograd.graph.increment_version(template)
        return template

    def _upload(self, part: Any, array: Array) -> None:
        devices.copy(part, self.from_numpy(array, ""))

    def can_fill_all(self, templates: Sequence[Any]) -> bool:
        if not all(map(attrgetter("is_cpu"), templates)):
            return False
        starts = np.array(list(map(torch.Tensor.data_ptr, templates)), np.uint64)
        stops = starts + np.array(list(map(attrgetter("nbytes"), templates)), np.uint64)
        order = np.argsort(starts)
        return bool((stops[order][:-1] <= starts[order][1:]).all())

    def is_fillable(self, template: Any) -> bool:
        if template.is_contiguous() or not template.numel():
            return True
        return all(size == 1 or step for size, step in zip(template.shape, template.stride(), strict=True))

    def changes_in_place(self, template: Any) -> bool:
        return True

    def blank_like(self, tensor: Any) -> Any:
        return torch.empty_like(tensor.detach())

    def footprint(self, tensor: Any) -> Footprint | None:
        if not _is_bare(tensor) or not (tensor.is_cpu or _has_address(tensor)):
            return None
        strides = (
            None if tensor.is_contiguous() else tuple([s * tensor.element_size() for s in tensor.stride()])
        )
        if tensor.is_cpu or tensor.device.type in _FLAT_DEVICES:
            return "cpu" if tensor.is_cpu else tensor.device, tensor.data_ptr(), strides
        offset = tensor.storage_offset() * tensor.element_size()
        return (tensor.device, tensor.data_ptr() - offset), offset, strides

    def place(self, tensor: Any) -> Hashable:
        if not _is_distributed(tensor):
            return self.footprint(tensor)
        local = tensor._local_tensor  # By its storage, as this rank's part may be empty.
        return local.untyped_storage()._cdata, local.storage_offset()

    def own_shards(self, tensor: Any) -> list[LocalShard] | None:
        if type(tensor) in _ORDINARY or not _is_distributed(tensor):
            return None
        places = zip(tensor.placements, tensor.device_mesh.get_coordinate() or (), strict=False)
        is_copy = any(placement.is_replicate() and position for placement, position in places)
        return [] if is_copy else _local_shards(tensor)

    def is_always_local(self, cls: type) -> bool:
        return cls in _ORDINARY

    def is_on_device(self, tensor: Any) -> bool:
        return devices.is_on_accelerator(tensor) and _is_bare(tensor)

    def start_copy(self, tensor: Any) -> Callable[[], Array]:
        finish = devices.start_download(tensor, devices.stream_of(tensor))
        return lambda: self.to_numpy(finish())

    def chunks(self, tensor: Any, boxes: Iterable[Box]) -> Iterator[Array]:
        """Each chunk is on its way while the one before it is in use."""
        tensor, stream = tensor.detach(), devices.stream_of(tensor)
        started = (devices.start_download(tensor[index(box)], stream) for box in boxes)
        return (self.to_numpy(finish()) for finish, _ in pairwise(chain[Any](started, [None])))

    def for_filling(self) -> Adapter:
        return _Filling()

    def snapshot_buffer(self, tensor: Any) -> tuple[Any, Array] | None:
        if not (tensor.is_cpu and tensor.nbytes <= _COPIED_BY_TORCH and _is_bare(tensor)):
            return None
        with torch.inference_mode(False):
            buffer = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        return buffer, self.to_numpy(buffer)

    def pinned_buffers(self, tensors: Sequence[Any]) -> list[tuple[Any, Array]]:
        return [(buffer, self.to_numpy(buffer)) for buffer in devices.buffers_like(tensors)]

    def release_pinned_memory(self) -> None:
        devices.release_host_memory()

    def copy_to_buffers(self, buffers: Sequence[Any], tensors: Sequence[Any]) -> None:
        are_here, copies = list(map(attrgetter("is_cpu"), tensors)), devices.Copies()
        try:
            are_away = list(map(not_, are_here))
            copies.start([*compress(buffers, are_away)], [*compress(tensors, are_away)])
            if any(are_here):
                with torch.no_grad():
                    torch._foreach_copy_([*compress(buffers, are_here)], [*compress(tensors, are_here)])
        finally:
            copies.wait()

    def live(self, value: object) -> Live | None:
        return live_object(value)

    def composite(self, tensor: Any) -> Live | None:
        return SparseTensor(tensor) if tensor.layout in SPARSE_PARTS else None

    def global_generators(self, saved: Collection[str] | None) -> dict[str, Any]:
        generators: dict[str, Any] = {"torch": torch.default_generator}
        for name in ("cuda", "xpu", "mps", "mtia", torch._C._get_privateuse1_backend_name()):
            module: Any = getattr(torch, name, None)
            if not (
                hasattr(module, "get_rng_state")
                and (saved is None or name in saved)
                and module.is_available()
            ):
                continue
            if saved is not None or getattr(module, "is_initialized", lambda: True)():
                # Numbered from the current device, which may be another after a restart.
                current, count = getattr(module, "current_device", int)(), module.device_count()
                for offset in range(count):
                    generator = DeviceGenerator((module, torch.device(name, (current + offset) % count)))
                    generators[f"{name}+{offset}" if offset else name] = generator
        return generators

    def named(self, value: object) -> Named | None:
        if isinstance(value, torch.Size):
            return Named("torch.Size", tuple(value))
        if isinstance(value, torch.dtype | torch.device):
            return Named(f"torch.{type(value).__name__}", str(value).removeprefix("torch."))
        return None

    def revive(self, named: Named) -> Any:
        try:
            if named.kind == "torch.dtype":  # Not by getattr, which may import a module of that name.
                found = vars(torch).get(named.value)
                return found if isinstance(found, torch.dtype) else named.value
            return {"torch.Size": torch.Size, "torch.device": torch.device}[named.kind](named.value)
        except (KeyError, TypeError, ValueError, RuntimeError):
            return named.value


class _Filling(_Torch):
    """One run of tensors is read into a slab, while the run before it goes from the other to the device."""

    def __init__(self) -> None:
        self._slabs = [devices.Slab(), devices.Slab()]
        self._buffers: dict[int, tuple[Array, Any]] = {}  # Of the first slab, by the array's id.
        self._uploads: list[Any] = []  # Each part, then its buffer.

    def _staged(self, part: Any) -> Array | None:
        if not self.is_on_device(part) or (buffer := self._slabs[0].part_like(part)) is None:
            return None
        array = self.to_numpy(buffer)
        self._buffers[id(array)] = array, buffer
        return array

    def _upload(self, part: Any, array: Array) -> None:
        if id(array) in self._buffers:
            self._uploads += part, self._buffers.pop(id(array))[1]
        else:
            super()._upload(part, array)

    def end_run(self, is_last: bool) -> None:
        uploads, self._uploads = self._uploads, []
        self._slabs[0].copies.start(uploads[::2], uploads[1::2])
        self._slabs.reverse()
        for slab in self._slabs[: 1 + is_last]:
            slab.clear()


ADAPTER = _Torch()
