"""The part of a tensor that ZeRO gives one rank, as a sharded tensor. Its pieces are torch's tensors."""

import sys
from collections.abc import Sequence
from typing import Any

from bundle._core import region
from bundle._core.dtypes import Array, DType
from bundle._core.errors import UnsupportedTypeError
from bundle._core.region import Box, Shape
from bundle._frameworks import for_torch
from bundle._frameworks.base import Adapter, Live, LocalShard
from bundle._frameworks.deepspeed_engines import Engine, Share


def _shards(share: Share) -> list[LocalShard]:
    runs = region.spanning(share.shape, share.start, share.start + share.values.numel())
    return [
        LocalShard(
            box, share.values.narrow(0, start - share.start, region.volume(box)).view(region.shape_of(box))
        )
        for start, box in runs
    ]


class _DeepSpeed(Adapter):
    def __init__(self, torch: Adapter) -> None:
        self._torch = torch

    def owns(self, value: object) -> bool:
        return isinstance(value, Share)

    def kind(self, tensor: Any) -> str:
        return "torch"

    def describe(self, tensor: Any) -> tuple[DType, Shape]:
        return self._torch.describe(tensor.values)[0], tensor.shape

    def to_numpy(self, tensor: Any) -> Array:
        raise UnsupportedTypeError("a rank holds only its own part of it")

    def from_numpy(self, array: Array, detail: str) -> Any:
        return self._torch.from_numpy(array, detail)

    def own_shards(self, tensor: Any) -> list[LocalShard]:
        return _shards(tensor)

    def local_boxes(self, template: Any) -> Sequence[Box | None]:
        return [shard.box for shard in _shards(template)]

    def destinations(self, template: Any) -> Sequence[Array | None]:
        return [self._torch.destinations(shard.tensor)[0] for shard in _shards(template)]

    def filled(self, template: Any, arrays: Sequence[Array], kind: str, are_in_place: bool) -> Any:
        for shard, array in zip(_shards(template), arrays, strict=True):
            self._torch.filled(shard.tensor, [array], kind, are_in_place)
        return template

    def footprint(self, tensor: Any) -> None:
        return None

    def for_filling(self) -> Adapter:
        return _DeepSpeed(self._torch.for_filling())

    def end_run(self, is_last: bool) -> None:
        self._torch.end_run(is_last)

    def live(self, value: object) -> Live | None:
        if type(value).__module__.startswith("deepspeed.") and hasattr(value, "refresh_fp32_params"):
            raise UnsupportedTypeError(
                "DeepSpeed's optimizer is saved with its engine; put only that in the state"
            )
        return (
            Engine(value)
            if isinstance(value, getattr(sys.modules["deepspeed"], "DeepSpeedEngine", ()))
            else None
        )


ADAPTER = _DeepSpeed(for_torch.ADAPTER)
