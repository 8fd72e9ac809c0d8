"""torch's modules and generators as live objects."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from bundle._core.errors import UnsupportedTypeError
from bundle._frameworks import private
from bundle._frameworks.base import ANY, Live
from bundle._frameworks.torch_loaders import Loader
from bundle._frameworks.torch_optimizers import Optimizer, plain_name


def live_object(value: Any) -> Live | None:
    if isinstance(value, torch.nn.Module):
        return _Module(value)
    if isinstance(value, torch.optim.Optimizer):
        return Optimizer(value)
    if isinstance(value, torch.utils.data.DataLoader) and hasattr(value, "load_state_dict"):
        return Loader(value)
    return _Generator(value) if isinstance(value, torch.Generator) else None


def unwrapped(module: Any) -> Any:
    while True:
        if isinstance(module, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
            module = module.module
        elif type(module).__module__.startswith("torch._dynamo"):  # What torch.compile returns.
            module = private.attribute("torch", module, "_orig_mod")
        else:
            return module


class _Module(Live):
    """Without the wrappers that only change how it runs, so that it restores under any of them."""

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self._inner = unwrapped(value)
        self._own_keys: dict[str, str] = {}  # If blocks are compiled: the module's key for each saved one.

    def take(self) -> Any:
        _expect_no_engine(self._inner, is_restored=False)
        state = self._inner.state_dict()
        return _renamed(state, plain_name) if _has_compiled_blocks(state) else state

    def buffers(self) -> Collection[Any]:
        return {plain_name(name) for name, _ in self._inner.named_buffers()}

    def template(self, saved: Callable[[], Any]) -> Any:
        """The tensors are the module's own, so loading them back copies nothing."""
        _expect_no_engine(self._inner, is_restored=True)
        state, parts = self._inner.state_dict(), dict(self._inner.named_modules())
        # An observer's buffers take their size from the first batch, as a lazy module's tensors do.
        resizing = {name for name, part in parts.items() if type(part).__module__.startswith("torch.ao.")}
        for key, value in state.items():
            owner, _, name = key.rpartition(".")
            if name == "_extra_state":
                state[key] = _ExtraState(parts[owner]) if owner in parts else ANY
            elif not torch.is_tensor(value) or owner in resizing or torch.nn.parameter.is_lazy(value):
                state[key] = ANY
        if not _has_compiled_blocks(state):
            return state
        stored = saved() if isinstance(saved(), Mapping) else {}
        spelt = {plain_name(str(key)): key for key in stored}  # Release 0.1 kept the blocks' prefixes.
        self._own_keys = {spelt.get(plain_name(key), plain_name(key)): key for key in state}
        return _renamed(state, {module_key: key for key, module_key in self._own_keys.items()}.__getitem__)

    def put(self, state: Any) -> Any:
        if self._own_keys:
            versions = {
                plain_name(f"{name}."): version for name, version in getattr(state, "_metadata", {}).items()
            }
            state = OrderedDict((self._own_keys[key], value) for key, value in state.items())
            state._metadata = {
                name: versions.get(plain_name(f"{name}."), {}) for name, _ in self._inner.named_modules()
            }
        if unsaved := [key for key, value in state.items() if value is ANY or isinstance(value, Live)]:
            present = self._inner.state_dict()
            state.update({key: present[key] for key in unsaved})
        self._inner.load_state_dict(state)
        return self.value


def _expect_no_engine(module: Any, is_restored: bool) -> None:
    """An engine's optimizer steps master weights, which would overwrite the module's restored ones.

    At ZeRO's stage 3 the module's own parameters are empty, unless the caller has gathered them.
    """
    is_engine = any(cls.__module__ == "deepspeed.runtime.engine" for cls in type(module).__mro__)
    is_held = "deepspeed" in sys.modules and any(
        (hasattr(parameter, "ds_numel") and parameter.ds_numel > parameter.numel())
        or (is_restored and hasattr(parameter, "_hp_mapping"))
        for parameter in module.parameters()
    )
    if is_held or (is_engine and getattr(module, "optimizer", None) is not None):
        raise UnsupportedTypeError(
            "a DeepSpeed engine keeps master weights of its own; put the engine itself in the state"
        )


def _has_compiled_blocks(state: Any) -> bool:
    return "_orig_mod." in "".join(state)


def _renamed(state: Any, name: Callable[[str], str]) -> Any:
    renamed: Any = OrderedDict((name(key), value) for key, value in state.items())
    versions = getattr(state, "_metadata", {})
    renamed._metadata = {plain_name(f"{key}.")[:-1]: version for key, version in versions.items()}
    return renamed


class _ExtraState(Live):
    may_reject = True

    def take(self) -> Any:
        return self.value.get_extra_state()

    def template(self, saved: Callable[[], Any]) -> Any:
        return ANY

    def put(self, state: Any) -> Any:
        self.value.set_extra_state(state)
        return state


class _Generator(Live):
    def take(self) -> Any:
        return self.value.get_state()

    def put(self, state: Any) -> Any:
        self.value.set_state(state)
        return self.value


class DeviceGenerator(Live):
    """Its value is a module such as `torch.cuda`, and one of its devices."""

    def take(self) -> Any:
        return self.value[0].get_rng_state(self.value[1])

    def put(self, state: Any) -> Any:
        self.value[0].set_rng_state(state, self.value[1])
        return self
