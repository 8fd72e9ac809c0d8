"""torch's optimizers as live objects. Each parameter gets back its own state, as it was saved."""

import math
import sys
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

import torch

from bundle._core.errors import UnsupportedTypeError
from bundle._core.tensors import TensorInfo
from bundle._frameworks import private
from bundle._frameworks.base import ANY, KEEP, Live, Misfit

_NAMES = "parameter_names"  # In the state's `_metadata`, which no optimizer reads.
_GROUPS = "named_groups.v1"  # The only key in the state of a pipeline's optimizer.
_known_names: WeakKeyDictionary[Any, tuple[object, list[str] | None]] = WeakKeyDictionary()


def plain_name(name: str) -> str:
    return name.replace("_orig_mod.", "")


def expect_same_class(optimizer: Any, saved_settings: Mapping[str, Any]) -> None:
    """A scheduler or a new version of torch adds settings on one side. Another class has some on both."""
    lacking = optimizer.defaults.keys() - saved_settings.keys()
    if lacking and (foreign := saved_settings.keys() - optimizer.param_groups[0].keys() - {"initial_lr"}):
        raise Misfit(f"has the settings {sorted(lacking)}, but one with {sorted(foreign)} was saved")


class Optimizer(Live):
    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self._parameters = [parameter for group in value.param_groups for parameter in group["params"]]
        self._numbers: dict[str, int] = {}  # Each saved parameter's place among this optimizer's.
        self._labels: dict[str, str] = {}  # Each saved parameter's name, if they are paired by name.
        self._sources: list[int | None] = []  # For each group, the saved one whose settings it takes.
        self._added: set[str] = set()
        self._regrouped: list[int] = []
        self._held: dict[int, dict[Any, Any]] = {}  # The tensors that it has now, by their parameter's id.
        # A ZeroRedundancyOptimizer keeps this rank's part of the state in an inner one.
        self._zero = getattr(value, "optim", None) if hasattr(value, "consolidate_state_dict") else None

    def _names(self) -> list[str] | None:
        """What the modules of the same state call its parameters, if they hold them all."""
        modules = list(_modules(self.surroundings, ""))
        places = list(map(id, self._parameters))
        layout = places, [(path, id(module)) for path, module in modules]
        if (known := _known_names.get(self.value)) is None or known[0] != layout or known[1] is None:
            names = {
                id(parameter): path + plain_name(name).removeprefix("module.")
                for path, module in modules
                for name, parameter in module.named_parameters()
            }
            found = [names[place] for place in places] if names.keys() >= set(places) else None
            known = _known_names[self.value] = layout, found
        return known[1]

    def stage_mark(self) -> Hashable:
        return tuple(self._names() or ())

    def take(self) -> Any:
        if _has_flattened(self._parameters):
            raise UnsupportedTypeError(
                "FullyShardedDataParallel flattens its optimizer's state; use fully_shard, or bundle.dcp"
            )
        if self._zero and (self.is_joint or self.value.world_size == 1):
            local = self._zero.state
            state = torch.optim.Optimizer.state_dict(self.value)
            state["state"] = {
                at: local[parameter] for at, parameter in enumerate(self._parameters) if parameter in local
            }
        else:
            state = self.value.state_dict()
        if type(state) is dict and "state" in state:
            state["state"] = {number: _dense(values) for number, values in state["state"].items()}
        if type(state) is dict and (names := self._names()):
            if self.is_staged and state.keys() == {"state", "param_groups"}:
                return _by_name(state, names)
            state = OrderedDict(state)
            vars(state)["_metadata"] = {_NAMES: "\n".join(names)}
        return state

    def template(self, saved: Callable[[], Any]) -> Any:
        """Made from what was saved, since an optimizer has no state until it has stepped."""
        stored = saved()
        if is_by_name := isinstance(stored, Mapping) and stored.keys() == {_GROUPS}:
            stored = _numbered(stored)
            if not self._names():
                raise Misfit("was saved by a pipeline's stages, so its model must be in the template too")
        if not (isinstance(stored, Mapping) and {"state", "param_groups"} <= stored.keys()):
            raise Misfit("is an optimizer, but something else was saved")
        groups = stored["param_groups"]
        expect_same_class(self.value, groups[0])
        self._pair(stored, is_by_name)
        self._held = _separate_tensors((self._zero or self.value).state)
        state = {number: self._state_for(number, moments) for number, moments in stored["state"].items()}
        if not is_by_name:
            return dict.fromkeys(stored, ANY) | {"state": state}
        return {
            _GROUPS: [
                dict.fromkeys(group, ANY)
                | {"params": {name: state.get(name, KEEP) for name in group["params"]}}
                for group in groups
            ]
        }

    def _pair(self, stored: Any, is_by_name: bool) -> None:
        """Finds where each saved parameter is now: by name if the sides share any, and else by position."""
        saved_groups, groups = stored["param_groups"], self.value.param_groups
        numbers = [str(number) for group in saved_groups for number in group["params"]]
        recorded = str(getattr(stored, "_metadata", {}).get(_NAMES, "")).split("\n")
        given = _given_names(saved_groups), _given_names(groups)
        has_recorded = len(recorded) == len(numbers) and not set(recorded).isdisjoint(self._names() or ())
        theirs, ours = (
            given if all(given) and not (has_recorded or is_by_name) else (recorded, self._names() or [])
        )
        places = dict(zip(ours, count()))
        is_named = len(set(theirs)) == len(numbers) and len(places) == len(self._parameters)
        if not is_by_name and (not is_named or places.keys().isdisjoint(theirs)):
            sizes, own_sizes = ([len(group["params"]) for group in side] for side in (saved_groups, groups))
            if sizes != own_sizes:
                raise Misfit(f"has groups of {own_sizes} parameters, but groups of {sizes} were saved")
            self._numbers, self._sources = dict(zip(numbers, count())), list(range(len(groups)))
            return
        self._labels = dict(zip(numbers, theirs, strict=True))
        self._numbers = {number: places[name] for number, name in self._labels.items() if name in places}
        self._added = places.keys() - set(theirs)
        self._pair_groups(saved_groups)

    def _pair_groups(self, saved_groups: Any) -> None:
        """A group takes the settings of the saved one with the same parameters, of those on both sides."""
        shared = set(self._numbers.values())
        saved_members = [
            {self._numbers.get(str(number), -1) for number in group["params"]} & shared
            for group in saved_groups
        ]
        place_of = dict(zip(map(id, self._parameters), count()))
        self._sources = []
        for at, group in enumerate(self.value.param_groups):
            members = {place_of[id(parameter)] for parameter in group["params"]} & shared
            if members and members in saved_members:
                self._sources.append(saved_members.index(members))
            elif not group["params"] and at < len(saved_members) and not saved_members[at]:
                self._sources.append(at)
            else:
                self._sources.append(None)
                if members:
                    self._regrouped.append(at)

    def lacking(self, path: tuple[Any, ...]) -> list[tuple[Any, ...]]:
        return [
            *((name,) for name in sorted(self._added)),
            *((*path, "param_groups", at) for at in self._regrouped),
        ]

    def _state_for(self, number: Any, saved: Any) -> Any:
        label = self._labels.get(str(number))
        if label and (str(number) not in self._numbers or self.skips((label,))):
            return KEEP
        if str(number) not in self._numbers or not isinstance(saved, Mapping):
            return ANY
        parameter = self._parameters[self._numbers[str(number)]]
        if (
            self._zero
            and private.attribute("torch", self.value, "_param_to_rank")[parameter] != self.value.rank
        ):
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
            if label and self.may_stay((label,)):
                return KEEP
            raise Misfit(
                f"has parameter {label or number} of shape {shape}, but state of shape {shapes[0]} was saved"
            )
        held = self._held.get(id(parameter), {})
        return {name: _template_for(name, value, held.get(name), parameter) for name, value in saved.items()}

    def put(self, state: Any) -> Any:
        state = _numbered(state) if _GROUPS in state else state
        states = {
            self._numbers.get(str(at), at): moments
            for at, moments in state["state"].items()
            if moments is not KEEP
        }
        settings, numbers = list(map(dict, self.value.param_groups)), count()
        saved_settings = [
            group_settings if source is None else state["param_groups"][source]
            for source, group_settings in zip(self._sources, settings, strict=True)
        ]
        groups = [
            {
                name: value
                for name, value in group.items()
                if name != "param_names" or (name not in group_settings and not self._added)
            }
            | {"params": [next(numbers) for _ in group_settings["params"]]}
            for group, group_settings in zip(saved_settings, settings, strict=True)
        ]
        holder = self._zero or self.value
        devices = {
            id(p): {k: v.device for k, v in moments.items() if torch.is_tensor(v)}
            for p, moments in holder.state.items()
        }
        self.value.load_state_dict({**state, "state": dict(states), "param_groups": groups})
        # torch casts state to its parameter's dtype, and moves it to its device.
        for at in set(self._numbers.values()) & states.keys():
            loaded, homes = (
                holder.state.get(parameter := self._parameters[at], {}),
                devices.get(id(parameter), {}),
            )
            if isinstance(states[at], Mapping):
                for name, value in states[at].items():
                    if torch.is_tensor(value) and torch.is_tensor(now := loaded.get(name)):
                        device = homes.get(name, now.device)
                        if value is self._held.get(id(parameter), {}).get(name):
                            loaded[name] = value
                        elif (now.dtype, now.device) != (value.dtype, device):
                            loaded[name] = value.to(device)
        for group, group_settings in zip(self.value.param_groups, settings, strict=True):
            group.update(
                {
                    name: _kept_in_place(group_settings[name], group[name])
                    for name in group_settings.keys() & group.keys()
                }
            )
        return self.value


def _has_flattened(parameters: list[Any]) -> bool:
    """Whether FullyShardedDataParallel manages any of them."""
    if "torch.distributed.fsdp" not in sys.modules:
        return False
    flat = private.imported("torch.distributed.fsdp._flat_param", "FlatParameter")
    mark = private.imported("torch.distributed.fsdp._common_utils", "FSDP_FLATTENED")
    return any(isinstance(parameter, flat) or getattr(parameter, mark, False) for parameter in parameters)


def _by_name(state: Mapping[str, Any], names: list[str]) -> dict[str, Any]:
    """Each stage counts its parameters from 0, so their states can be joined only by name."""
    name_of = dict(
        zip((number for group in state["param_groups"] for number in group["params"]), names, strict=True)
    )
    return {
        _GROUPS: [
            {setting: value for setting, value in group.items() if setting != "param_names"}
            | {"params": {name_of[number]: state["state"].get(number, {}) for number in group["params"]}}
            for group in state["param_groups"]
        ]
    }


def _numbered(by_name: Mapping[str, Any]) -> Any:
    """In torch's own layout, with each parameter's name for its number."""
    states = {name: moments for group in by_name[_GROUPS] for name, moments in group["params"].items()}
    groups = [{**group, "params": list(group["params"])} for group in by_name[_GROUPS]]
    state = OrderedDict(
        state={name: moments for name, moments in states.items() if moments}, param_groups=groups
    )
    vars(state)["_metadata"] = {_NAMES: "\n".join(states)}
    return state


def _separate_tensors(states: Mapping[Any, Any]) -> dict[int, dict[Any, Any]]:
    """Of each parameter's state, the dense tensors that no other entry holds too."""
    tensors = {
        id(parameter): {name: value for name, value in state.items() if _is_fillable(value)}
        for parameter, state in states.items()
        if isinstance(state, Mapping)
    }
    uses = Counter(id(tensor) for state in tensors.values() for tensor in state.values())
    return {
        place: {name: tensor for name, tensor in state.items() if uses[id(tensor)] == 1}
        for place, state in tensors.items()
    }


def _is_fillable(value: Any) -> bool:
    is_plain = type(value) is torch.Tensor or type(value).__name__ == "DTensor"
    return is_plain and value.layout is torch.strided and not value.is_meta and all(value.stride())


def _template_for(name: Any, saved: Any, held: Any, parameter: Any) -> Any:
    """A tensor that the optimizer has is filled in place, since a captured CUDA graph holds its address."""
    if not isinstance(saved, TensorInfo):
        return ANY
    dtype = getattr(torch, saved.dtype_name, None)
    if held is not None and (held.shape, held.dtype) == (saved.shape, dtype):
        return held
    if saved.shape == parameter.shape and name != "step":  # Like its parameter, so that it is sharded alike.
        return torch.empty_like(parameter.detach(), dtype=dtype)
    return ANY


def _dense(state: Any) -> Any:
    """A sparse gradient gives SGD a sparse momentum. The dense one steps alike."""
    if type(state) is not dict or not any(getattr(value, "is_sparse", False) for value in state.values()):
        return state
    return {
        name: value.to_dense() if getattr(value, "is_sparse", False) else value
        for name, value in state.items()
    }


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


def _modules(node: Any, path: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    if isinstance(node, torch.nn.Module):
        yield path, node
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
            yield from _modules(child, f"{path}{key}/", depth + 1)


def _suits(saved: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """Factored state spans some of a parameter's axes, and quantized state may be flat."""
    return (
        set(saved) <= {1, *shape}
        and (len(saved) != len(shape) or all(a in (1, b) for a, b in zip(saved, shape, strict=True)))
    ) or saved == (math.prod(shape),)
