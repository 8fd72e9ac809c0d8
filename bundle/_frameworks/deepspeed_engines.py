"""A DeepSpeed engine as a live object. Its state goes by parameter name, whatever the stage and the ranks.

ZeRO keeps each group's master weights in flat tensors, and its optimizer's state in tensors like those. A
rank saves and fills views of its own, so nothing is gathered.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch

from bundle._core.errors import UnsupportedTypeError
from bundle._core.region import Shape
from bundle._core.tensors import TensorInfo
from bundle._frameworks import private
from bundle._frameworks.base import ANY, KEEP, Live, Misfit, when_all_are_restored
from bundle._frameworks.torch_objects import unwrapped
from bundle._frameworks.torch_optimizers import expect_same_class, plain_name

_get = partial(private.attribute, "deepspeed")
_FLOATS = {torch.float16, torch.bfloat16, torch.float32}
_COUNTERS = ("global_steps", "global_samples", "skipped_steps")
_LOSS_SCALE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")
# For each class of optimizer that can be served: its groups of working weights, and its flat master weights.
_LAYOUTS = {
    "DeepSpeedZeroOptimizer": ("bit16_groups", "single_partition_of_fp32_groups"),
    "BF16_Optimizer": ("bf16_groups", "fp32_groups_flat_partition"),
    "DeepSpeedZeroOptimizer_Stage3": ("fp16_groups", "fp32_partitioned_groups_flat"),
}


@dataclass(frozen=True, eq=False)
class Share:
    """A run of a tensor's elements, in row-major order."""

    shape: Shape
    start: int
    values: Any


class _Place(NamedTuple):
    """Where this rank keeps its part of a trained parameter."""

    parameter: Any
    group: int
    flat: Any
    offset: int  # In the flat tensor.
    start: int  # In the parameter.
    length: int

    def share_of(self, flat: Any) -> Share:
        shape = tuple(getattr(self.parameter, "ds_shape", self.parameter.shape))
        return Share(shape, self.start, flat.detach().narrow(0, self.offset, self.length))


def _partition_of(parameter: Any) -> tuple[int, int]:
    """At stage 3: the start and the length of this rank's part, less its padding."""
    size, total = _get(parameter, "ds_tensor").numel(), _get(parameter, "ds_numel")
    start = min(size * torch.distributed.get_rank(), total)
    return start, min(size, total - start)


def _places(zero: Any) -> Iterator[_Place]:
    groups, flats = (_get(zero, name) for name in _LAYOUTS[type(zero).__name__])
    for number, (parameters, flat) in enumerate(zip(groups, flats, strict=True)):
        for parameter in parameters:
            if hasattr(parameter, "ds_id"):
                offset = _get(zero, "grad_position")[_get(zero, "get_param_id")(parameter)][1]
                group = _get(zero, "sub_group_to_group_id")[number]
                yield _Place(parameter, group, flat, offset, *_partition_of(parameter))
            elif (mapping := _get(parameter, "_hp_mapping")) is None:
                yield _Place(parameter, number, flat, 0, 0, 0)
            else:
                inside, in_parameter = (
                    _get(mapping, "hp_fragment_address"),
                    _get(mapping, "lp_fragment_address"),
                )
                yield _Place(parameter, number, flat, inside.start, in_parameter.start, in_parameter.numel)


def _obstacle(engine: Any) -> str | None:
    zero = engine.optimizer
    is_zero = type(zero).__name__ in _LAYOUTS
    if zero is not None and not is_zero and type(zero).__module__.startswith("deepspeed.runtime."):
        return f"a {type(zero).__name__}"
    options = engine.config.get("zero_optimization")
    options = options if isinstance(options, Mapping) else {}
    offloads = [options.get(name) or {} for name in ("offload_optimizer", "offload_param")]
    features = {
        "pipeline, tensor or sequence parallelism": engine.pipeline_parallelism
        or engine.dp_world_size != torch.distributed.get_world_size(),
        "expert parallelism": engine.has_moe_layers,
        "offloading to NVMe": any(offload.get("device") == "nvme" for offload in offloads),
        "offloading of only a part": offloads[0].get("ratio", 1) < 1,
        "quantized or replicated partitions": any(
            options.get(name)
            for name in ("zero_quantized_nontrainable_weights", "mics_hierarchical_params_gather")
        )
        or options.get("mics_shard_size", 0) > 0,
        "its own data efficiency features": engine.random_ltd_enabled()
        or engine.curriculum_learning_enabled(),
        "Muon": is_zero and any(group.get("use_muon") for group in zero.optimizer.param_groups),
    }
    return next(filter(features.get, features), None)


class Engine(Live):
    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self._zero = value.optimizer if type(value.optimizer).__name__ in _LAYOUTS else None

    def _parts(self) -> dict[str, Any]:
        engine, zero = self.value, self._zero
        if obstacle := _obstacle(engine):
            raise UnsupportedTypeError(f"the engine uses {obstacle}; call its own save_checkpoint instead")
        module = unwrapped(engine.module)
        names = {id(parameter): plain_name(name) for name, parameter in module.named_parameters()}
        places = list(_places(zero)) if zero else []
        if any(id(place.parameter) not in names for place in places):
            raise UnsupportedTypeError("the engine trains parameters that are not its module's")
        trained = {names[id(place.parameter)]: place for place in places}
        scalers = (
            getattr(zero, "torch_autocast_gradscaler", None),
            getattr(engine, "torch_autocast_z0_gradscaler", None),
        )
        parts = {
            "module": _Weights(module, trained, zero),
            "optimizer": _Moments(zero.optimizer, trained) if zero else engine.optimizer,
            "scheduler": engine.lr_scheduler,
            "scaler": next(filter(None, scalers), None),
        }
        return {name: part for name, part in parts.items() if part is not None}

    def _loss_scaler(self) -> Any:
        return _get(self._zero, "loss_scaler") if self._zero and self.value.fp16_enabled() else None

    def take(self) -> Any:
        engine, parts = self.value, self._parts()
        is_managed = _get(engine, "_is_gradient_accumulation_boundary") is None
        if is_managed and engine.micro_steps % engine.gradient_accumulation_steps():
            raise UnsupportedTypeError(
                "the engine is inside a gradient accumulation, whose gradients it hides; save when "
                "engine.micro_steps is a multiple of engine.gradient_accumulation_steps()"
            )
        scale = {
            name: value for name, value in vars(self._loss_scaler() or self).items() if name in _LOSS_SCALE
        }
        return parts | {name: _get(engine, name) for name in _COUNTERS} | {"loss_scale": scale}

    def template(self, saved: Callable[[], Any]) -> Any:
        if not (isinstance(stored := saved(), Mapping) and "global_steps" in stored):
            raise Misfit("is a DeepSpeed engine, but something else was saved")
        return self._parts() | dict.fromkeys((*_COUNTERS, "loss_scale"), ANY)

    def put(self, state: Any) -> Any:
        engine = self.value
        for name in _COUNTERS:
            if state[name] is not ANY:
                setattr(engine, name, state[name])
        engine.micro_steps = engine.global_steps * engine.gradient_accumulation_steps()
        scaler = self._loss_scaler()
        if scaler and scaler.dynamic and state["loss_scale"] is not ANY:
            vars(scaler).update(state["loss_scale"])
        return engine


class _Weights(Live):
    """The module's state, with master weights in place of the working ones. A tied weight has one name."""

    def __init__(self, value: Any, trained: Mapping[str, _Place], zero: Any) -> None:
        super().__init__(value)
        self._trained, self._zero = trained, zero
        self._others: dict[str, str] = {}  # The module's key for each entry that is no parameter.
        self._converted: list[tuple[Any, Any]] = []  # A weight, and the tensor that is filled in its place.

    def buffers(self) -> Collection[Any]:
        return {plain_name(name) for name, _ in self.value.named_buffers()}

    def take(self) -> Any:
        state, firsts = {}, {name for name, _ in self.value.named_parameters()}
        for key, value in self.value.state_dict(keep_vars=True).items():
            name = plain_name(key)
            if not isinstance(value, torch.nn.Parameter):
                state[name], self._others[name] = value, key
            elif place := self._trained.get(name):
                state[name] = place.share_of(place.flat)
            elif key in firsts and hasattr(value, "ds_id"):
                start, length = _partition_of(value)
                state[name] = Share(tuple(value.ds_shape), start, value.ds_tensor.detach().view(-1)[:length])
            elif key in firsts:
                state[name] = value.detach()
        return state

    def template(self, saved: Callable[[], Any]) -> Any:
        """A weight that has been frozen or unfrozen since has changed its dtype, so it is converted."""
        state, stored = self.take(), saved()
        if isinstance(stored, Mapping):
            for name, weight in state.items():
                values, info = weight.values if isinstance(weight, Share) else weight, stored.get(name)
                if name in self._others or self.skips((*self.path, name)) or not isinstance(info, TensorInfo):
                    continue
                dtype = getattr(torch, info.dtype_name, None)
                if (
                    dtype != values.dtype
                    and {dtype, values.dtype} <= _FLOATS
                    and info.shape == tuple(weight.shape)
                ):
                    self._converted.append((values, as_saved := torch.empty_like(values, dtype=dtype)))
                    state[name] = replace(weight, values=as_saved) if isinstance(weight, Share) else as_saved
        return state

    def put(self, state: Any) -> Any:
        for values, as_saved in self._converted:
            values.copy_(as_saved)
        self.value.load_state_dict({key: state[name] for name, key in self._others.items()}, strict=False)
        if self._zero:
            when_all_are_restored(self._refresh_working_weights)
        return self

    def _refresh_working_weights(self) -> None:
        if hasattr(self._zero, "bit16_groups") or hasattr(self._zero, "bf16_groups"):
            _get(self._zero, "update_lp_params")()
            return
        _get(self._zero, "checkpoint_event_prologue")()
        for place in self._trained.values():
            place.parameter.ds_tensor.detach().view(-1)[: place.length].copy_(
                place.share_of(place.flat).values
            )
        _get(self._zero, "checkpoint_event_epilogue")()


class _Moments(Live):
    """The state of the optimizer that steps the flat tensors. A count of steps belongs to a whole group."""

    def __init__(self, value: Any, trained: Mapping[str, _Place]) -> None:
        super().__init__(value)
        self._trained = trained
        self._flats: dict[int, _Place] = {id(place.flat): place for place in trained.values()}
        self._moments = defaultdict[int, dict[str, Any]](dict)  # Those to fill, by the flat tensor's id.
        self._new: list[_Place] = []  # The parameters whose moments start from zero.

    def _kinds(self, flat: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """The flat tensor's moments, and its scalars."""
        state = self.value.state.get(flat, {})
        moments = {
            name: value for name, value in state.items() if getattr(value, "shape", None) == flat.shape
        }
        scalars = {name: value for name, value in state.items() if name not in moments}
        if odd := [name for name, value in scalars.items() if getattr(value, "ndim", 0)]:
            raise UnsupportedTypeError(f"its state {odd} has no value for each weight; call save_checkpoint")
        return moments, scalars

    def take(self) -> Any:
        kinds = {number: self._kinds(place.flat) for number, place in self._flats.items()}
        groups = [
            {"settings": {name: value for name, value in group.items() if name != "params"}, "params": []}
            for group in self.value.param_groups
        ]
        state = {}
        for name, place in self._trained.items():
            moments, scalars = kinds[id(place.flat)]
            groups[place.group]["params"].append(name)  # type: ignore[attr-defined]
            groups[place.group].setdefault("scalars", scalars)
            state[name] = {kind: place.share_of(flat) for kind, flat in moments.items()}
        return {"state": state, "groups": groups}

    def template(self, saved: Callable[[], Any]) -> Any:
        stored = saved()
        if not (isinstance(stored, Mapping) and stored.keys() == {"state", "groups"}):
            raise Misfit("is ZeRO's optimizer, but another was saved")
        group_of = {name: at for at, group in enumerate(stored["groups"]) for name in group["params"]}
        if len(stored["groups"]) != len(self.value.param_groups) or any(
            group_of.get(name, place.group) != place.group for name, place in self._trained.items()
        ):
            raise Misfit("has other groups of parameters than were saved")
        expect_same_class(self.value, stored["groups"][0]["settings"])
        kinds = {group_of[name]: moments for name, moments in stored["state"].items()}
        for number, place in self._flats.items():
            held = self._kinds(place.flat)[0]
            for kind, info in kinds.get(place.group, {}).items():
                dtype = getattr(torch, info.dtype_name)
                self._moments[number][kind] = (
                    held[kind] if kind in held else torch.zeros_like(place.flat, dtype=dtype)
                )
        # The module's own template reports any weight that has been added, removed or resized.
        state: dict[str, Any] = dict.fromkeys(stored["state"], KEEP)
        for name, place in self._trained.items():
            shares = {kind: place.share_of(flat) for kind, flat in self._moments[id(place.flat)].items()}
            shapes = {info.shape for info in stored["state"].get(name, {}).values()}
            is_skipped = self.skips((*self.path[:-1], "module", name))
            if name in state and shapes <= {place.share_of(place.flat).shape} and not is_skipped:
                state[name] = shares
            else:
                self._new.append(place)
        return {"state": state, "groups": ANY}

    def put(self, state: Any) -> Any:
        if state["groups"] is ANY:
            raise Misfit("cannot be restored without its groups")
        for group, saved in zip(self.value.param_groups, state["groups"], strict=True):
            group.update(saved["settings"])
        for place in self._new:
            for flat in self._moments[id(place.flat)].values():
                place.share_of(flat).values.zero_()
        for number, place in self._flats.items():
            group, held = self.value.param_groups[place.group], self.value.state[place.flat]
            device = place.flat.device if group.get("fused") or group.get("capturable") else "cpu"
            scalars = {
                name: value.to(device, copy=True) if torch.is_tensor(value) else value
                for name, value in state["groups"][place.group].get("scalars", {}).items()
            }
            held.clear()
            held.update(self._moments[number] | scalars)
        return self
