"""A Keras model as a template for a flat checkpoint: one of Keras' own files, or keys such as head/kernel."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import reduce
from typing import Any

import keras

from bundle._core.keras_names import (
    LEGACY_LAYERS,
    LEGACY_OPTIMIZER,
    OPTIMIZER_PLACES,
    TRAINING_PLACES,
    keys_in_layer,
    place_of,
)
from bundle._core.reporting import notify
from bundle._frameworks import private
from bundle._frameworks.base import ANY, KEEP, Live, Misfit


def template_for(model: Any, places: Mapping[str, str]) -> dict[str, Any]:
    """By place if the checkpoint has places, as Keras itself loads it; and otherwise by name."""
    if not (model.built and model.weights):
        raise Misfit("is not built, so it has no variables to fill; call it once, or give it an Input")
    if not places:
        return _with_counters(dict(by_name(model)))
    is_legacy = any(place.startswith(LEGACY_LAYERS) for place in places)
    variables = dict(_by_legacy_place(model)) if is_legacy else _by_place(model)
    template = {
        places.get(place, place): v for place, v in variables.items() if not place.startswith(TRAINING_PLACES)
    }
    if any(not isinstance(variable, keras.Variable) for variable in template.values()):
        raise Misfit("has a layer that converts its weights as they load; use its load_weights")
    template |= {key: KEEP for place, key in places.items() if place.startswith(TRAINING_PLACES)}
    saved, wanted = ({p for p in held if p.startswith(OPTIMIZER_PLACES)} for held in (places, variables))
    if saved == wanted:
        template |= {places[place]: variables[place] for place in saved}
    elif saved and wanted:
        notify(f"the optimizer has {len(wanted)} variables, but {len(saved)} were saved, so it starts afresh")
    return _with_counters(template)


def _with_lora(model: Any) -> list[Any]:
    return [
        layer
        for layer in private.attribute("keras", model, "_flatten_layers")()
        if getattr(layer, "lora_enabled", False)
    ]


def clear_lora(model: Any) -> None:
    """Keras' files hold each kernel with its update added, so the update starts again from nothing."""
    for variable in (variable for layer in _with_lora(model) for variable in layer.weights):
        if variable.name in ("lora_kernel_b", "lora_embeddings_b"):
            variable.assign(keras.ops.zeros_like(variable))


def _with_counters(template: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _Counter(v) if v is not KEEP and not v.ndim and "int" in v.dtype else v
        for key, v in template.items()
    }


class _Counter(Live):
    """A counter, to which each backend gives an integer type of its own."""

    def take(self) -> Any:
        return self.value

    def template(self, saved: Callable[[], Any]) -> Any:
        if getattr(saved(), "shape", None) != () or "int" not in saved().dtype_name:
            raise Misfit("is a counter, but something else was saved")
        return ANY

    def put(self, state: Any) -> Any:
        self.value.assign(int(state))
        return self.value


def by_name(model: Any, is_whole: bool = False) -> Iterator[tuple[str, Any]]:
    """With `is_whole`, a variable keeps every step below its layer, such as an LSTM's cell."""
    owners = [(layer.name, layer.weights) for layer in getattr(model, "layers", ())]
    taken = {id(variable) for _, variables in owners for variable in variables}
    for name, variables in (*owners, (model.name, [v for v in model.weights if id(v) not in taken])):
        paths = [getattr(variable, "path", variable.name) for variable in variables]  # Keras 2 has no path.
        yield from zip(keys_in_layer(name, paths, is_whole), variables, strict=True)


def _by_legacy_place(model: Any) -> Iterator[tuple[str, Any]]:
    layers = [layer for layer in model.layers if layer.weights]
    groups = {
        f"{LEGACY_LAYERS}/{at}": layer.trainable_weights + layer.non_trainable_weights
        for at, layer in enumerate(layers)
    }
    taken = {id(variable) for variables in groups.values() for variable in variables}
    groups[f"{LEGACY_LAYERS}/top"] = [variable for variable in model.weights if id(variable) not in taken]
    groups[LEGACY_OPTIMIZER] = getattr(getattr(model, "optimizer", None), "variables", [])
    return ((f"{place}/{at}", v) for place, variables in groups.items() for at, v in enumerate(variables))


def _by_place(model: Any) -> dict[str, Any]:
    """Keras' own walk decides the places, so it is run with a store that only takes note of them."""
    walk, store = (
        private.imported("keras.src.saving.saving_lib", name) for name in ("_save_state", "H5IOStore")
    )
    groups: dict[str, dict[str, Any]] = {}

    def make(_: Any, path: str, **__: Any) -> dict[str, Any]:
        return groups.setdefault(path, {})

    members = {"__init__": lambda _: None, "__bool__": lambda _: True, "make": make}
    with ExitStack() as undoing:
        for layer in _with_lora(model):  # It would store a sum, and not its own kernel.
            undoing.callback(vars(layer).update, lora_enabled=True)
            vars(layer)["lora_enabled"] = False
        walk(model, type("Noting", (store,), members)(), None, "", set())
    for path in groups:  # An optimizer stores copies of its variables.
        if isinstance(
            owner := reduce(lambda parent, name: getattr(parent, name, None), path.split("/"), model),
            keras.Optimizer,
        ):
            groups[path] = {str(at): variable for at, variable in enumerate(owner.variables)}
    return {
        place_of(f"{path}/vars/{name}".lstrip("/")): v
        for path, variables in groups.items()
        for name, v in variables.items()
    }
