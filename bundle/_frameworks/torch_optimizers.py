"""torch's optimizers as live objects. Each parameter gets back its own state, as it was saved."""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

import torch

from bundle._core.errors import UnsupportedTypeError
from bundle._core.tensors import TensorInfo
from bundle._frameworks.base import ANY, KEEP, Live, Misfit

_NAMES = "parameter_names"  # In the state's `_metadata`, which no optimizer reads.
_known_names: WeakKeyDictionary[Any, tuple[list[int], list[str] | None]] = WeakKeyDictionary()


def plain_name(name: str) -> str:
    return name.replace("_orig_mod.", "")


class Optimizer(Live):
    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self._parameters = [parameter for group in value.param_groups for parameter in group["params"]]
        self._numbers: dict[str, int] = {}  # Each saved parameter's place among this optimizer's.
        # A ZeroRedundancyOptimizer keeps this rank's part of the state in an inner one.
        self._zero = getattr(value, "optim", None) if hasattr(value, "consolidate_state_dict") else None

    def _names(self) -> list[str] | None:
        """What the modules of the same state call its parameters, if they hold them all."""
        places = list(map(id, self._parameters))
        if (known := _known_names.get(self.value)) is None or known[0] != places or known[1] is None:
            names = {id(own): name for name, own in _named_parameters(self.surroundings, "")}
            found = [names[place] for place in places] if names.keys() >= set(places) else None
            known = _known_names[self.value] = places, found
        return known[1]

    def take(self) -> Any:
        if any(
            getattr(p, "_fsdp_flattened", False) or type(p).__name__ == "FlatParameter"
            for p in self._parameters
        ):
            raise UnsupportedTypeError(
                "FullyShardedDataParallel flattens its optimizer's state; use fully_shard, or bundle.dcp"
            )
        if self._zero and (self.is_joint or self.value.world_size == 1):
            local = self._zero.state
            state = torch.optim.Optimizer.state_dict(self.value)
            state["state"] = {at: local[own] for at, own in enumerate(self._parameters) if own in local}
        else:
            state = self.value.state_dict()
        if type(state) is dict and (names := self._names()):
            state = OrderedDict(state)
            vars(state)["_metadata"] = {_NAMES: "\n".join(names)}
        return state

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
        self._numbers = dict(zip(numbers, self._places(stored), strict=True))
        state = {number: self._state_for(number, own) for number, own in stored["state"].items()}
        return dict.fromkeys(stored, ANY) | {"state": state}

    def _places(self, stored: Any) -> list[int]:
        """Where each saved parameter is now: by name if both sides have names, and else by position."""
        given = [_given_names(groups) for groups in (stored["param_groups"], self.value.param_groups)]
        recorded = str(getattr(stored, "_metadata", {}).get(_NAMES, "")).split("\n")
        theirs, ours = given if all(given) else (recorded, self._names() or [])
        places = dict(zip(ours, count()))
        if not len(theirs) == len(set(theirs)) == len(places) == len(self._parameters):
            return list(range(len(self._parameters)))
        if places.keys() >= set(theirs):
            return [places[name] for name in theirs]
        if any(places.get(name, at) != at for at, name in enumerate(theirs)):
            lacking = sorted(set(theirs) - places.keys())
            raise Misfit(f"has its parameters in another order, and lacks the saved {lacking[:8]}")
        return list(range(len(theirs)))

    def _state_for(self, number: Any, saved: Any) -> Any:
        if str(number) not in self._numbers or not isinstance(saved, Mapping):
            return ANY
        parameter = self._parameters[self._numbers[str(number)]]
        if self._zero and self.value._param_to_rank[parameter] != self.value.rank:
            return KEEP
        if torch.nn.parameter.is_lazy(parameter):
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
        states = {
            self._numbers.get(str(at), at): own for at, own in state["state"].items() if own is not KEEP
        }
        settings, numbers = list(map(dict, self.value.param_groups)), count()
        groups = [
            {name: value for name, value in group.items() if name != "param_names" or name not in own}
            | {"params": [next(numbers) for _ in group["params"]]}
            for group, own in zip(state["param_groups"], settings, strict=True)
        ]
        holder = self._zero or self.value
        devices = {
            id(p): {k: v.device for k, v in own.items() if torch.is_tensor(v)}
            for p, own in holder.state.items()
        }
        self.value.load_state_dict({**state, "state": dict(states), "param_groups": groups})
        # torch casts state to its parameter's dtype, and moves it to its device.
        for at in set(self._numbers.values()) & states.keys():
            loaded, homes = (
                holder.state.get(parameter := self._parameters[at], {}),
                devices.get(id(parameter), {}),
            )
            for name, value in states[at].items() if isinstance(states[at], Mapping) else ():
                if torch.is_tensor(value) and torch.is_tensor(now := loaded.get(name)):
                    device = homes.get(name, now.device)
                    if (now.dtype, now.device) != (value.dtype, device):
                        loaded[name] = value.to(device)
        for group, own in zip(self.value.param_groups, settings, strict=True):
            group.update({name: _kept_in_place(own[name], group[name]) for name in own.keys() & group.keys()})
        return self.value


def _kept_in_place(old: Any, new: Any) -> Any:
    """A setting that is a tensor stays that very tensor, which a compiled step may hold."""
    if type(old) is type(new) is tuple and len(old) == len(new):
        return tuple(map(_kept_in_place, old, new))
    if not (torch.is_tensor(old) and torch.is_tensor(new)):
        return new
    if (old.shape, old.dtype) != (new.shape, new.dtype):
        return new.to(old.device)
    with torch.no_grad():
        return old.copy_(new)


def _given_names(groups: Any) -> list[str]:
    names = (name for group in groups for name in group.get("param_names", ()))
    return [plain_name(name).removeprefix("module.") for name in names]


def _named_parameters(node: Any, path: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    if isinstance(node, torch.nn.Module):
        yield from ((path + plain_name(n).removeprefix("module."), own) for n, own in node.named_parameters())
    elif depth < 3 and not torch.is_tensor(node):
        node = vars(node) if hasattr(node, "__dataclass_fields__") and hasattr(node, "__dict__") else node
        items = (
            node.items()
            if type(node) in (dict, OrderedDict)
            else enumerate(node)
            if type(node) in (list, tuple)
            else ()
        )
        for key, child in items:
            yield from _named_parameters(child, f"{path}{key}/", depth + 1)


def _suits(saved: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """Factored state spans some of a parameter's axes, and quantized state may be flat."""
    return (
        set(saved) <= {1, *shape}
        and (len(saved) != len(shape) or all(a in (1, b) for a, b in zip(saved, shape, strict=True)))
    ) or saved == (math.prod(shape),)
