import sys
from typing import Any

import torch

from bundle._core import dtypes
from bundle._core.dtypes import Array, DType
from bundle._core.errors import UnsupportedTypeError
from bundle._core.region import Box, Shape, volume, whole
from bundle._frameworks.base import Adapter, ReadBox, Shard

# torch's quantized and sub-byte integer types share these names, but not their meaning.
_FALSE_FRIENDS = {"qint8", "quint8", "qint32", "int2", "uint2", "int4", "uint4"}
_TO_TORCH = {
    name: getattr(torch, name)
    for name in dtypes.BY_NAME
    if hasattr(torch, name) and name not in _FALSE_FRIENDS
}
_FROM_TORCH = {dtype: dtypes.BY_NAME[name] for name, dtype in _TO_TORCH.items()}


def torch_dtype(name: str) -> Any:
    return _TO_TORCH.get(name)


def _bits(dtype: DType) -> str | None:
    """The integer type in which a dtype that NumPy lacks crosses over."""
    return f"int{8 * dtype.itemsize}" if dtype.from_ml_dtypes or dtype.carrier else None


def _is_distributed(tensor: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


class _Torch(Adapter):
    def owns(self, value: object) -> bool:
        return isinstance(value, torch.Tensor)

    def kind(self, tensor: Any) -> str:
        return "torch"

    def describe(self, tensor: Any) -> tuple[DType, Shape]:
        if type(tensor).__name__ == "ShardedTensor":
            raise UnsupportedTypeError("a ShardedTensor can be saved only through bundle.dcp")
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
            raise UnsupportedTypeError("a sparse, nested or meta tensor has no dense values")
        if tensor.dtype not in _FROM_TORCH:
            raise UnsupportedTypeError(f"dtype {tensor.dtype} is not supported")
        if _is_distributed(tensor) and any(placement.is_partial() for placement in tensor.placements):
            raise UnsupportedTypeError("a DTensor with a Partial placement must be reduced first")
        return _FROM_TORCH[tensor.dtype], tuple(tensor.shape)

    def to_numpy(self, tensor: Any) -> Array:
        dtype = _FROM_TORCH[tensor.dtype]
        tensor = tensor.detach().resolve_conj().resolve_neg().cpu()
        bits = _bits(dtype)
        array: Array = tensor.view(_TO_TORCH[bits]).numpy().view(dtype.numpy) if bits else tensor.numpy()
        return array

    def from_numpy(self, array: Array, detail: str) -> Any:
        dtype = dtypes.from_numpy(array.dtype)
        if dtype.name not in _TO_TORCH:
            return array
        bits = _bits(dtype)
        return (
            torch.from_numpy(array.view(bits)).view(_TO_TORCH[dtype.name])
            if bits
            else torch.from_numpy(array)
        )

    def is_fillable(self, template: Any) -> bool:
        expanded = any(
            size > 1 and not step for size, step in zip(template.shape, template.stride(), strict=True)
        )
        return not (expanded and template.numel())

    def fill(self, template: Any, read: ReadBox) -> Any:
        for box in self.local_boxes(template):
            local = (template.to_local() if _is_distributed(template) else template).detach()
            if local.device.type == "cpu" and not (local.is_conj() or local.is_neg()):
                read(box, self.to_numpy(local))
            else:
                local.copy_(self.from_numpy(read(box, None), ""))
        return template

    def local_boxes(self, tensor: Any) -> list[Box]:
        if not _is_distributed(tensor):
            return [whole(tuple(tensor.shape))]
        if tensor.device_mesh.get_coordinate() is None:
            return []
        (chunk,) = tensor.__create_chunk_list__()
        box = tuple((start, start + size) for start, size in zip(chunk.offsets, chunk.sizes, strict=True))
        return [box] if volume(box) else []

    def own_shards(self, tensor: Any) -> list[Shard] | None:
        if not _is_distributed(tensor):
            return None
        places = zip(tensor.placements, tensor.device_mesh.get_coordinate() or (), strict=False)
        if any(placement.is_replicate() and position for placement, position in places):
            return []
        return [Shard(box, tensor.to_local()) for box in self.local_boxes(tensor)]


ADAPTER = _Torch()
