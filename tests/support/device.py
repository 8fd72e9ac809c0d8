"""A stand-in for an accelerator of torch's. A copy that does not block lands only when it is waited for."""

import contextlib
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
        self._device.contexts.add(getattr(self._device.entered, "index", 0))  # torch switches back to it.
        return Event(list(self.pending))


class Event:
    def __init__(self, copies):
        self._copies = copies

    def synchronize(self):
        with _LANDING, torch._C.DisableTorchFunctionSubclass(), torch.no_grad():
            for copy in filter(None, self._copies):
                torch.Tensor.copy_(*copy.pop())


class Device:
    def __init__(self, monkeypatch, can_pin=True, kind="cuda", index=0, pins_on_device=False):
        self.entered, self.stream, self.pinned = threading.local(), Stream(self), []
        self.blocking_bytes = self.started_bytes = self.releases = 0
        self.contexts, handles = set(), {}
        device, caller, empty = self, threading.get_ident(), torch.empty

        class OnDevice(torch.Tensor):
            is_cpu, device = False, torch.device(kind, index)

            def data_ptr(self):
                if kind != "mps":
                    return super().data_ptr()
                handle = handles.setdefault(self.untyped_storage()._cdata, 1024 * (1 + len(handles)))
                return handle + self.storage_offset() * self.element_size()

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
                        result = function(*arguments, **options)
                    return result.as_subclass(torch.Tensor) if function is torch.Tensor.to else result
                return super().__torch_function__(function, types, arguments, options)

        def empty_here(*arguments, pin_memory=False, **options):
            if pin_memory and not can_pin:
                raise RuntimeError("cannot pin")
            made = empty(*arguments, **options)
            if pin_memory:
                self.pinned.append(made.nbytes)
                made.reshape(-1).view(torch.uint8).fill_(0x55)
            return made.as_subclass(OnDevice) if pin_memory and pins_on_device else made

        @contextlib.contextmanager
        def selected(chosen):
            before, self.entered.index = getattr(self.entered, "index", 0), chosen
            yield
            self.entered.index = before

        def release():
            self.releases += 1

        def current_stream(_):
            return self.stream if threading.get_ident() == caller else Stream(self)

        self._class = OnDevice
        monkeypatch.setattr(torch, "empty", empty_here)
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device(kind))
        monkeypatch.setattr(torch.accelerator, "empty_host_cache", release, raising=False)
        monkeypatch.setattr(torch.cuda, "device", selected)
        monkeypatch.setattr(torch.accelerator, "current_stream", current_stream)

    def put(self, tensor):
        return tensor.clone().as_subclass(self._class)

    def get(self, tensor):
        return tensor.as_subclass(torch.Tensor).clone()
