"""torch's modules, optimizers and generators as live objects."""

import math
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from bundle._core.errors import UnsupportedTypeError
from bundle._core.tensors import TensorInfo
from bundle._frameworks.base import ANY, Live, Misfit
from bundle._frameworks.stateful import Stateful


def live_object(value: Any) -> Live | None:
    if isinstance(value, torch.nn.Module):
        return _Module(value)
    if isinstance(value, torch.optim.Optimizer):
        return _Optimizer(value)
    if isinstance(value, torch.utils.data.DataLoader) and hasattr(value, "load_state_dict"):
        return _Loader(value)
    return _Generator(value) if isinstance(value, torch.Generator) else None


class _Module(Live):
    """Without the wrappers that only change how it runs, so that it restores under any of them."""

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        compiled = getattr(sys.modules.get("torch._dynamo.eval_frame"), "OptimizedModule", ())
        wrappers = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)
        self._inner = value
        while isinstance(self._inner, (compiled, wrappers)):
            self._inner = self._inner.module if isinstance(self._inner, wrappers) else self._inner._orig_mod

    def take(self) -> Any:
        return self._inner.state_dict()

    def template(self, saved: Callable[[], Any]) -> Any:
        """The tensors are the module's own, so loading them back copies nothing."""
        state = self.take()
        resizing = {
            name
            for name, part in self._inner.named_modules()
            if type(part).__module__.startswith("torch.ao.")
        }
        for key in state:  # An observer's buffers take their size from the first batch.
            if (
                not torch.is_tensor(state[key])
                or key.endswith("_extra_state")
                or key.rpartition(".")[0] in resizing
            ):
                state[key] = ANY
        return state

    def put(self, state: Any) -> Any:
        own = self.take() if any(value is ANY for value in state.values()) else {}
        state.update({key: own[key] for key, value in state.items() if value is ANY})
        self._inner.load_state_dict(state)
        return self.value


class _Optimizer(Live):
    def _parameters(self) -> list[Any]:
        return [parameter for group in self.value.param_groups for parameter in group["params"]]

    def take(self) -> Any:
        if any(
            getattr(p, "_fsdp_flattened", False) or type(p).__name__ == "FlatParameter"
            for p in self._parameters()
        ):
            raise UnsupportedTypeError(
                "FullyShardedDataParallel flattens its optimizer's state; use fully_shard, or bundle.dcp"
            )
        return self.value.state_dict()

    def template(self, saved: Callable[[], Any]) -> Any:
        """Made from what was saved, since an optimizer has no state until it has stepped."""
        stored = saved()
        if not (isinstance(stored, Mapping) and {"state", "param_groups"} <= stored.keys()):
            raise Misfit("is an optimizer, but something else was saved")
        groups, own = stored["param_groups"], self.value.param_groups
        sizes, own_sizes = ([len(group["params"]) for group in each] for each in (groups, own))
        if sizes != own_sizes:
            raise Misfit(f"has groups of {own_sizes} parameters, but groups of {sizes} were saved")
        # Settings on one side only come from a scheduler or a new version of torch; on both, from
        # another class.
        if (lacking := self.value.defaults.keys() - groups[0].keys()) and (
            foreign := groups[0].keys() - own[0].keys() - {"initial_lr"}
        ):
            raise Misfit(f"has the settings {sorted(lacking)}, but one with {sorted(foreign)} was saved")
        numbers = [str(number) for group in groups for number in group["params"]]
        parameters = dict(zip(numbers, self._parameters(), strict=True))
        state = {
            number: self._state_for(number, parameters[str(number)], own)
            if str(number) in parameters
            else ANY
            for number, own in stored["state"].items()
        }
        return dict.fromkeys(stored, ANY) | {"state": state}

    def _state_for(self, number: Any, parameter: Any, saved: Any) -> Any:
        if not isinstance(saved, Mapping):
            return ANY
        shape = tuple(parameter.shape)
        shapes = [value.shape for value in saved.values() if isinstance(value, TensorInfo) and value.shape]
        if (
            shapes
            and not isinstance(self.value, torch.optim.LBFGS)
            and not any(_suits(s, shape) for s in shapes)
        ):
            raise Misfit(f"has parameter {number} of shape {shape}, but state of shape {shapes[0]} was saved")
        # Like its parameter, so that it is sharded in the same way.
        return {
            name: torch.empty_like(parameter.detach(), dtype=getattr(torch, value.dtype_name))
            if isinstance(value, TensorInfo) and value.shape == shape and name != "step"
            else ANY
            for name, value in saved.items()
        }

    def put(self, state: Any) -> Any:
        self.value.load_state_dict(state)
        return self.value


def _suits(saved: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """Factored state spans some of a parameter's axes, and quantized state may be flat."""
    return (
        set(saved) <= {1, *shape}
        and (len(saved) != len(shape) or all(a in (1, b) for a, b in zip(saved, shape, strict=True)))
    ) or saved == (math.prod(shape),)


class _Loader(Stateful):
    """Asking a loader for its state starts it, which draws from torch's global generator."""

    def template(self, saved: Callable[[], Any]) -> Any:
        stored = saved()
        if not isinstance(stored, Mapping) or "_iterator_finished" not in stored:
            return super().template(saved)
        workers = stored.get("_snapshot", {}).get("_main_snapshot", {}).get("_num_workers", 0)
        if workers != self.value.num_workers:
            raise Misfit(f"has {self.value.num_workers} workers, but a loader with {workers} was saved")
        return ANY

    def take(self) -> Any:
        if not getattr(self.value, "use_stateful_dataloader", True):
            raise UnsupportedTypeError(
                "accelerate's loader has a state only with use_stateful_dataloader=True"
            )
        return super().take()

    def put(self, state: Any) -> Any:
        self.value.load_state_dict(state)
        loader = getattr(self.value, "base_dataloader", self.value)  # accelerate wraps torchdata's.
        if hasattr(loader, "_get_iterator"):
            loader._get_iterator = partial(_resumed_iterator, loader)
        return self.value


def _resumed_iterator(loader: Any) -> Any:
    """The run that was saved had drawn this iterator's seed already, so the draw is undone.

    It cannot be made at the restore, since the caller may yet set the sampler's epoch.
    """
    del loader._get_iterator
    with torch.random.fork_rng(devices=[]):
        return loader._get_iterator()


class _Generator(Live):
    def take(self) -> Any:
        return self.value.get_state()

    def put(self, state: Any) -> Any:
        self.value.set_state(state)
        return self.value
