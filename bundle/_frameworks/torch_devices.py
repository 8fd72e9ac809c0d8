"""Copies between torch's accelerator and pinned memory. They run on the caller's stream and do not block.

A copy's host memory may be read or used again only after its event has been waited for.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from bundle._core.batching import HOST_COPIES

_ALIGNMENT = 16


def is_on_accelerator(tensor: Any) -> bool:
    if tensor.is_cpu or not hasattr(torch.Stream, "__enter__"):  # That came with torch 2.7.
        return False
    return bool(tensor.device.type == getattr(torch.accelerator.current_accelerator(), "type", None) != "xla")


def stream_of(tensor: Any) -> Any:
    return torch.accelerator.current_stream(tensor.device)


def host_memory(shape: Sequence[int], dtype: Any) -> Any:
    """Pinned, unless that is refused. torch keeps such memory once it is freed, and hands it out again."""
    with torch.inference_mode(False):
        try:
            return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)
        except RuntimeError:
            return torch.empty(shape, dtype=dtype, device="cpu")


class Copies:
    def __init__(self) -> None:
        self._events: dict[Any, Any] = {}  # The last one on each stream.

    def start(self, target: Any, source: Any, stream: Any) -> None:
        with stream, torch.no_grad():
            target.copy_(source, non_blocking=(target if target.is_cpu else source).is_pinned())
        self._events[stream] = stream.record_event()

    def wait(self) -> None:
        for event in self._events.values():
            event.synchronize()
        self._events = {}


def start_download(tensor: Any, stream: Any) -> Callable[[], Any]:
    """Returns a call that waits, and gives the copy."""
    copies, buffer = Copies(), host_memory(tensor.shape, tensor.dtype)
    copies.start(buffer, tensor, stream)

    def finish() -> Any:
        copies.wait()
        return buffer

    return finish


class Slab:
    """Pinned memory, of which tensors take parts until it is cleared."""

    def __init__(self) -> None:
        self.copies, self._used = Copies(), 0
        self._memory: Any = None

    def part_like(self, tensor: Any) -> Any:
        """None if there is no room."""
        if (start := self._used) + tensor.nbytes > HOST_COPIES:
            return None
        if self._memory is None:
            self._memory = host_memory((HOST_COPIES,), torch.uint8)
        self._used += -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
        return self._memory[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)

    def clear(self) -> None:
        self.copies.wait()
        self._used = 0
