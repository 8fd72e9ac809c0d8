"""accelerate's Accelerator, as everything that it has prepared."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from bundle._core.errors import UnsupportedTypeError
from bundle._frameworks import private
from bundle._frameworks.base import ANY, Live, Misfit

_get = partial(private.attribute, "accelerate")


def _outside_engines(prepared: list[Any]) -> dict[int, Any]:
    """A DeepSpeed engine saves its own optimizer and scheduler, for which accelerate has only wrappers."""
    return {
        at: wrapper
        for at, wrapper in enumerate(prepared)
        if type(wrapper).__module__ != "accelerate.utils.deepspeed"
    }


class Accelerator(Live):
    def __init__(self, value: Any, per_rank: Callable[[Any], Any], random_states: Any) -> None:
        super().__init__(value)
        self._per_rank, self._random_states = per_rank, random_states

    def members(self) -> list[Any]:
        return [
            loader
            for loader in _get(self.value, "_dataloaders")
            if getattr(loader, "use_stateful_dataloader", False)
        ]

    def _prepared(self) -> dict[str, Any]:
        value, stateful = self.value, self.members()
        if (kind := value.distributed_type.value) == "MEGATRON_LM":
            raise UnsupportedTypeError(f"{kind} keeps a state of its own; use the accelerator's save_state")
        if _get(value, "_save_model_state_pre_hook"):
            raise UnsupportedTypeError(
                "its save_state hooks write files of their own; remove them, and give the objects that "
                "they save to register_for_checkpointing"
            )
        return {
            "models": dict(enumerate(_get(value, "_models"))),
            "optimizers": _outside_engines(_get(value, "_optimizers")),
            "schedulers": _outside_engines(_get(value, "_schedulers")),
            "loaders": {
                at: self._per_rank(loader) if loader in stateful else _Epoch(loader)
                for at, loader in enumerate(_get(value, "_dataloaders"))
            },
            "registered": dict(enumerate(_get(value, "_custom_objects"))),
            **({"scaler": value.scaler} if value.scaler else {}),
            "random": self._random_states,
            "step": value.step,
            "sync_gradients": value.sync_gradients,
        }

    def _parameters(self) -> dict[str, Any]:
        models = enumerate(_get(self.value, "_models"))
        return {
            f"{at}.{number}": parameter
            for at, model in models
            for number, parameter in enumerate(model.parameters())
        }

    def take(self) -> Any:
        state = self._prepared()
        if self.value.sync_gradients:
            return state
        # Inside an accumulation window, each rank has the sum of its own gradients so far.
        if (kind := self.value.distributed_type.value) in ("FSDP", "DEEPSPEED"):
            raise UnsupportedTypeError(
                f"{kind} hides the gradients of an accumulation; save when sync_gradients is true"
            )
        gradients = {
            name: parameter.grad
            for name, parameter in self._parameters().items()
            if parameter.grad is not None
        }
        return state | {"gradients": self._per_rank(gradients)}

    def template(self, saved: Callable[[], Any]) -> Any:
        if not (isinstance(stored := saved(), Mapping) and "models" in stored):
            raise Misfit("is an Accelerator, but something else was saved")
        return self._prepared() | ({"gradients": self._per_rank(ANY)} if "gradients" in stored else {})

    def put(self, state: Any) -> Any:
        self.value.step, self.value.sync_gradients = state["step"], state["sync_gradients"]
        gradients = state["gradients"].value if "gradients" in state else ANY
        for name, parameter in self._parameters().items():
            gradient = None if gradients is ANY else gradients.get(name)
            parameter.grad = None if gradient is None else gradient.to(parameter.device)
        return self.value


class _Epoch(Live):
    """A loader that has no state still has what decides the order of its next epoch."""

    def take(self) -> Any:
        return epoch_of(self.value)

    def template(self, saved: Callable[[], Any]) -> Any:
        return ANY

    def put(self, state: Any) -> Any:
        set_epoch(self.value, state)
        return self


def is_running(loader: Any) -> bool:
    return loader in loader.gradient_state.dataloader_references


def samplers_of(loader: Any) -> tuple[Any, Any]:
    """The two places where a loader's sampler may be, inside accelerate's wrappers or not."""
    batches = getattr(loader.batch_sampler, "batch_sampler", loader.batch_sampler)
    return getattr(batches, "sampler", None), getattr(loader.sampler, "sampler", loader.sampler)


def _seeded_sampler(loader: Any) -> Any:
    """With `use_seedable_sampler`, the order comes from a seed that the sampler took as it was made."""
    return next((sampler for sampler in samplers_of(loader) if hasattr(sampler, "initial_seed")), None)


def epoch_of(loader: Any) -> dict[str, Any]:
    """A loader of accelerate's shuffles by its epoch's number, or by a generator that its ranks share."""
    generator = getattr(loader, "synchronized_generator", None)
    epoch = {"number": loader.iteration + (loader.end_of_dataloader and is_running(loader))}
    if (sampler := _seeded_sampler(loader)) is not None:
        epoch["seed"] = sampler.initial_seed
    return epoch | ({} if generator is None else {"generator": generator.get_state()})


def set_epoch(loader: Any, epoch: Mapping[str, Any]) -> None:
    loader.iteration = epoch.get("number", loader.iteration)
    if "seed" in epoch and (sampler := _seeded_sampler(loader)) is not None:
        sampler.initial_seed = epoch["seed"]
    if "generator" in epoch and (generator := getattr(loader, "synchronized_generator", None)) is not None:
        generator.set_state(epoch["generator"])
