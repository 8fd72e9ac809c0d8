import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import keras

from bundle._core.dtypes import Array, DType
from bundle._core.region import Shape
from bundle._core.roles import Role
from bundle._frameworks import adapter, private
from bundle._frameworks.base import ANY, LEARNED_KEY, Adapter, Links, Live, LocalShard
from bundle._frameworks.keras_files import clear_lora, template_for
from bundle._frameworks.keras_roles import training_roles


def _build_optimizer(model: Any) -> None:
    """Keras puts that off until the first step, and until then the optimizer has nothing to restore."""
    optimizer = getattr(model, "optimizer", None)
    if optimizer is not None and model.built and not optimizer.built:
        strategy = getattr(
            model, "_distribute_strategy", None
        )  # Its slots must be mirrored as the weights are.
        with strategy.scope() if strategy else nullcontext():
            optimizer.build(model.trainable_variables)


class _Variables(Live):
    """With no TensorFlow under it, an object is its variables, in Keras' own order."""

    def take(self) -> Any:
        _build_optimizer(self.value)
        optimizer = getattr(self.value, "optimizer", None)
        return {"variables": list(self.value.variables), **({"optimizer": optimizer} if optimizer else {})}

    def put(self, state: Any) -> Any:
        optimizer = getattr(self.value, "optimizer", None)
        if keras.backend.backend() == "torch" and optimizer is not None and int(optimizer.iterations):
            private.attribute("keras", self.value, "_symbolic_build")
            vars(self.value)["_symbolic_build"] = partial(_build_again, self.value)
        return self.value


def _build_again(model: Any, *arguments: Any, **options: Any) -> None:
    """A first `fit` draws a batch to build the loss. The saved run had done so, so the draw is undone."""
    del vars(model)["_symbolic_build"]
    with sys.modules["torch"].random.fork_rng(devices=[]):
        model._symbolic_build(*arguments, **options)


def _tracked(value: Any) -> Live:
    from bundle._frameworks.trackables import Trackable

    _build_optimizer(value)
    # TensorFlow does not track the state of a layer's random generator, on which dropout depends.
    seeds = [v for v in getattr(value, "variables", ()) if v.name == "seed_generator_state"]
    return Trackable(value, seeds)


class _Object(Live):
    """Adds what `adapt` learns beyond the layers' variables, and the layouts of other tools' files."""

    def __init__(self, inner: Live, layers: list[Any]) -> None:
        super().__init__(inner.value)
        self._inner, self._layers, self._is_from_file = inner, layers, False
        self._learners = [
            layer for layer in layers if hasattr(layer, "lookup_table") or hasattr(layer, "bin_boundaries")
        ]

    def take(self) -> Any:
        learned = {str(at): _learned(layer) for at, layer in enumerate(self._learners)}
        return self._inner.take() | ({LEARNED_KEY: learned} if learned else {})

    def template(self, saved: Callable[[], Any]) -> Any:
        """TensorFlow and release 0.1 saved none of this, which is no loss to an adapted layer."""
        if self.places is not None and isinstance(self.value, keras.Layer) and not _is_ours(saved()):
            _build_optimizer(self.value)
            self._inner = _Variables(self.value)
            self._is_from_file = bool(self.places)
            return template_for(self.value, self.places)
        is_saved = isinstance(saved(), Mapping) and LEARNED_KEY in saved()
        wanted = {str(at): ANY for at, layer in enumerate(self._learners) if is_saved or not _learned(layer)}
        return self._inner.template(saved) | ({LEARNED_KEY: wanted} if wanted else {})

    def put(self, state: Any) -> Any:
        self._inner.put(state)
        if self._is_from_file:
            clear_lora(self.value)
        for at, learned in state.get(LEARNED_KEY, {}).items():
            layer = self._learners[int(at)]
            if learned is ANY or not learned:
                continue
            if "bin_boundaries" in learned:
                layer.bin_boundaries = learned["bin_boundaries"]
            elif learned != _learned(layer):
                layer.set_vocabulary(**learned)
        for layer in self._layers:
            if isinstance(layer, keras.layers.Normalization):
                layer.finalize_state()
        if self._layers and isinstance(
            self.value, keras.Model
        ):  # Their traces hold the old statistics as constants.
            self.value.train_function = self.value.test_function = self.value.predict_function = None
        return self.value

    def roles(self) -> Mapping[int, Role]:
        model = self.value
        of_model = {id(variable): _role_of(variable) for variable in model.variables}
        return of_model | training_roles(
            [model, getattr(model, "optimizer", None), *getattr(model, "metrics", ())]
        )

    def links(self) -> Links | None:
        return self._inner.links()


def _role_of(variable: Any) -> Role:
    if variable.name == "seed_generator_state":
        return Role.SEED
    return Role.STATISTIC if variable.name.startswith("moving_") else Role.WEIGHT


def _is_ours(saved: Any) -> bool:
    """Whether it has the keys under which a model is saved here, though it has lost its nesting."""
    return isinstance(saved, Mapping) and not {
        "variables",
        "_functional",
        "_operations",
        "_layers",
    }.isdisjoint(saved)


def _learned(layer: Any) -> dict[str, Any]:
    if hasattr(layer, "bin_boundaries"):
        return (
            {} if layer.bin_boundaries is None else {"bin_boundaries": list(map(float, layer.bin_boundaries))}
        )
    if not layer.get_vocabulary(include_special_tokens=False):
        return {}
    learned = {
        "vocabulary": [word.item() if hasattr(word, "item") else word for word in layer.get_vocabulary()]
    }
    return learned | (
        {"idf_weights": layer.idf_weights_const.numpy().tolist()} if layer.output_mode == "tf_idf" else {}
    )


class _Keras(Adapter):
    """A Keras 3 variable is saved as the backend's tensor inside it."""

    @property
    def _backend(self) -> Adapter:
        return adapter(keras.backend.backend())

    def owns(self, value: object) -> bool:
        return isinstance(value, getattr(keras, "Variable", ()))

    def kind(self, tensor: Any) -> str:
        return self._backend.kind(tensor.value)

    def describe(self, tensor: Any) -> tuple[DType, Shape]:
        return self._backend.describe(tensor.value)

    def label(self, tensor: Any) -> tuple[str, str] | None:
        return tensor.path, _role_of(tensor)

    def to_numpy(self, tensor: Any) -> Array:
        return self._backend.to_numpy(tensor.value)

    def from_numpy(self, array: Array, detail: str) -> Any:
        return self._backend.from_numpy(array, detail)

    def filled(self, template: Any, arrays: Sequence[Array], kind: str, are_in_place: bool) -> Any:
        template.assign(self.from_numpy(arrays[0], ""))
        return template

    def changes_in_place(self, template: Any) -> bool:
        return True

    def live(self, value: object) -> Live | None:
        if not (
            hasattr(keras, "Variable") and isinstance(value, keras.Layer | keras.Optimizer | keras.Metric)
        ):
            return None
        if keras.backend.backend() == "jax" and isinstance(value, keras.Model):
            private.attribute("keras", value, "state_sync")()  # While it trains, its variables are elsewhere.
        inner = _tracked(value) if keras.backend.backend() == "tensorflow" else _Variables(value)
        members = (
            private.attribute("keras", value, "_flatten_layers")() if isinstance(value, keras.Layer) else ()
        )
        layers = [layer for layer in members if hasattr(layer, "finalize_state")]
        return _Object(inner, layers)

    def own_shards(self, tensor: Any) -> list[LocalShard] | None:
        return self._backend.own_shards(tensor.value)


ADAPTER = _Keras()
