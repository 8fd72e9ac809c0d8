"""A stand-in for an accelerator of torch's. A copy that does not block lands only when it is waited for."""

import threading

import torch

_LANDING = threading.Lock()


class Stream:
    def __init__(self, device):
        self.pending, self._device = [], device

    def __enter__(self):
        self._device.entered.stream = self

    def __exit__(self, *_):
        self._device.entered.stream = None

    def record_event(self):
        return Event(list(self.pending))


class Event:
    def __init__(self, copies):
        self._copies = copies

    def synchronize(self):
        with _LANDING, torch._C.DisableTorchFunctionSubclass(), torch.no_grad():
            for copy in filter(None, self._copies):
                torch.Tensor.copy_(*copy.pop())


class Device:
    def __init__(self, monkeypatch, can_pin=True):
        self.entered, self.stream, self.pinned = threading.local(), Stream(self), []
        self.blocking_bytes = self.started_bytes = 0
        device, caller, empty = self, threading.get_ident(), torch.empty

        class OnDevice(torch.Tensor):
            is_cpu, device = False, torch.device("cuda", 0)

            @classmethod
            def __torch_function__(cls, function, types, arguments=(), options=None):
                options = options or {}
                if function is torch.Tensor.copy_ and options.get("non_blocking"):
                    assert device.entered.stream is device.stream
                    device.stream.pending.append([arguments])
                    device.started_bytes += arguments[0].nbytes
                    return arguments[0]
                if function in (torch.Tensor.copy_, torch.Tensor.to):
                    device.blocking_bytes += arguments[0].nbytes
                    with torch._C.DisableTorchFunctionSubclass():
                        return function(*arguments, **options)
                return super().__torch_function__(function, types, arguments, options)

        def empty_here(*arguments, pin_memory=False, **options):
            if pin_memory and not can_pin:
                raise RuntimeError("cannot pin")
            made = empty(*arguments, **options)
            if pin_memory:
                self.pinned.append(made.nbytes)
                made.reshape(-1).view(torch.uint8).fill_(0x55)
            return made

        def current_stream(_):
            return self.stream if threading.get_ident() == caller else Stream(self)

        self._class = OnDevice
        monkeypatch.setattr(torch, "empty", empty_here)
        monkeypatch.setattr(torch.Tensor, "is_pinned", lambda _: can_pin)
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
        monkeypatch.setattr(torch.accelerator, "current_stream", current_stream)

    def put(self, tensor):
        return tensor.clone().as_subclass(self._class)

    def get(self, tensor):
        return tensor.as_subclass(torch.Tensor).clone()
