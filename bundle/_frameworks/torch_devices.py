"""Copies between torch's accelerator and pinned memory. They run on the caller's stream and do not block.

A copy's host memory may be read or used again only after its event has been waited for.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch

from bundle._core import region
from bundle._core.batching import HOST_COPIES
from bundle._core.errors import UnsupportedError

_ALIGNMENT = 16
_REARRANGED_AT_ONCE = 32 << 20
_LARGEST_SLAB = 1 << 30  # Unless the tensors are so large that few would fit.
# These take plain, blocking copies. On a Mac, torch up to 2.13 answers a request for pinned memory with
# memory on the device (pytorch#181374).
_WITHOUT_PINNING = ("xla", "mps")


def is_on_accelerator(tensor: Any) -> bool:
    if tensor.is_cpu or not hasattr(torch.Stream, "__enter__"):  # That came with torch 2.7.
        return False
    kind = tensor.device.type
    return kind not in _WITHOUT_PINNING and kind == getattr(
        torch.accelerator.current_accelerator(), "type", ""
    )


def stream_of(tensor: Any) -> Any:
    return torch.accelerator.current_stream(tensor.device)


def expect_on_host(tensor: Any) -> Any:
    """NumPy would take any other tensor's address for that of its values."""
    if not tensor.is_cpu:
        raise UnsupportedError(
            f"torch {torch.__version__} was asked for host memory, and gave memory on {tensor.device}; "
            "move the state to the CPU first"
        )
    return tensor


def host_memory(shape: Sequence[int], dtype: Any) -> Any:
    """Pinned, unless that is refused. torch keeps such memory once it is freed, and hands it out again."""
    with torch.inference_mode(False):
        with suppress(RuntimeError):
            if (pinned := torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)).is_cpu:
                return pinned
        return expect_on_host(torch.empty(shape, dtype=dtype, device="cpu"))


def release_host_memory() -> None:
    """Unlocks the pinned memory that torch has kept for reuse."""
    with suppress(AttributeError, RuntimeError):  # Not every accelerator can.
        # In torch 2.11 and earlier, only CUDA can, and by a private name.
        (getattr(torch.accelerator, "empty_host_cache", None) or torch._C._host_emptyCache)()


def _selected(device: Any) -> AbstractContextManager[Any]:
    """A new thread's device is 0. Streams and events switch back to it, which would make a context there."""
    return torch.get_device_module(device.type).device(device.index) if device.index else nullcontext()


def copy(target: Any, source: Any, non_blocking: bool = False) -> None:
    """torch makes a strided tensor contiguous on its device, which may have no room for a second one."""
    if target.nbytes <= _REARRANGED_AT_ONCE or (target.is_contiguous() and source.is_contiguous()):
        target.copy_(source, non_blocking=non_blocking)
        return
    for box in region.chunks(region.whole(tuple(target.shape)), _REARRANGED_AT_ONCE // target.element_size()):
        target[region.index(box)].copy_(source[region.index(box)], non_blocking=non_blocking)


class Copies:
    def __init__(self) -> None:
        self._events: dict[tuple[Any, Any], Any] = {}  # The last one on each device's stream.

    def start(self, targets: Sequence[Any], sources: Sequence[Any], stream: Any = None) -> None:
        """Starts the copies on that stream, or on each device's current one."""
        by_device = defaultdict(list)
        for target, source in zip(targets, sources, strict=True):
            by_device[(source if target.is_cpu else target).device].append((target, source))
        for device, pairs in by_device.items():
            used = stream or torch.accelerator.current_stream(device)
            with _selected(device):
                try:
                    with used, torch.no_grad():
                        for target, source in pairs:
                            copy(target, source, non_blocking=True)
                finally:
                    self._events[device, used] = used.record_event()

    def wait(self) -> None:
        for device, stream in list(self._events):
            with _selected(device):
                self._events.pop((device, stream)).synchronize()


def start_download(tensor: Any, stream: Any) -> Callable[[], Any]:
    """Returns a call that waits, and gives the copy."""
    copies, buffer = Copies(), host_memory(tensor.shape, tensor.dtype)
    copies.start([buffer], [tensor], stream)

    def finish() -> Any:
        copies.wait()
        return buffer

    return finish


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


class Slab:
    """Pinned memory, of which tensors take parts until it is cleared."""

    def __init__(self, size: int | None = None) -> None:
        self.copies, self._used, self._size = Copies(), 0, size or HOST_COPIES
        self._memory: Any = None

    def part_like(self, tensor: Any) -> Any:
        """Returns None if there is no room."""
        if (start := self._used) + tensor.nbytes > self._size:
            return None
        if self._memory is None:
            self._memory = host_memory((self._size,), torch.uint8)
        self._used += _aligned(tensor.nbytes)
        with torch.inference_mode(False):
            return self._memory[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)

    def clear(self) -> None:
        self.copies.wait()
        self._used = 0


def buffers_like(tensors: Sequence[Any]) -> list[Any]:
    """torch rounds each pinned allocation up to a power of two, so the buffers share slabs of such sizes."""
    buffers: list[Any] = [None] * len(tensors)
    slabs: list[Slab] = []
    left = sum(_aligned(tensor.nbytes) for tensor in tensors)
    for at in sorted(range(len(tensors)), key=lambda at: -tensors[at].nbytes):
        size = _aligned(tensors[at].nbytes)
        parts = (slab.part_like(tensors[at]) for slab in slabs)
        if (part := next((part for part in parts if part is not None), None)) is None:
            fitting = 1 << max(size - 1, 1).bit_length()
            filled = 1 << max(min(left, max(_LARGEST_SLAB, 8 * fitting)), 1).bit_length() - 1
            slabs.append(Slab(max(fitting, filled)))
            part = slabs[-1].part_like(tensors[at])
        buffers[at], left = part, left - size
    return buffers
