"""What transformers, peft and Keras add to the question of which saved tensor is which of a model's."""

import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from bundle._core.errors import MismatchError
from bundle._core.tensors import Tensors
from bundle._formats.weight_maps import read_json
from bundle._frameworks import private
from bundle._models.files import ADAPTER_CONFIG
from bundle._models.model import Model
from bundle._models.names import EMBEDDING, HEAD

_SCALING = ("lora_alpha", "r", "use_rslora", "use_dora", "alpha_pattern", "rank_pattern")


def _parts(model: Any) -> list[Any]:
    return list(model.modules()) if hasattr(model, "named_modules") else []


def namings(model: Any, tensors: Mapping[str, Any]) -> Iterator[dict[str, str]]:
    """Each set of names under which the model's tensors may have been saved, by their own keys."""
    yield {key: key for key in tensors}
    inner = next((part for part in _parts(model) if hasattr(part, "base_model_prefix")), None)
    if (
        inner is not None
        and inner.state_dict().keys() == tensors.keys()
        and (renamed := names_in_files(inner))
    ):
        yield {key: renamed.get(key, key) for key in tensors}
    if names_in_keras := keras_names(model, tensors):
        yield names_in_keras


def names_in_files(model: Any) -> dict[str, str] | None:
    """The name under which transformers saves each tensor that it does not join, split or permute."""
    if getattr(sys.modules.get("transformers"), "__version__", "4").startswith("4"):  # It renames nothing.
        return None
    revert = private.imported("transformers.core_model_loading", "revert_weight_conversion")
    # A tensor that is only renamed comes back as the same object.
    stand_ins = {
        key: tensor.new_empty(tensor.shape, device="meta") for key, tensor in model.state_dict().items()
    }
    names = {id(tensor): name for name, tensor in revert(model, dict(stand_ins)).items()}
    return {key: names[id(tensor)] for key, tensor in stand_ins.items() if id(tensor) in names}


def keras_names(model: Any, tensors: Mapping[str, Any], is_whole: bool = False) -> dict[str, str]:
    """Such as head/kernel, by the keys of a Keras model's weights, which give only their order."""
    generations = filter(None, map(sys.modules.get, ("keras", "tf_keras")))
    if not any(isinstance(model, keras.layers.Layer) for keras in generations):
        return {}
    from bundle._frameworks.keras_files import by_name

    names = {id(variable): name for name, variable in by_name(model, is_whole)}
    return {key: names[id(tensor)] for key, tensor in tensors.items() if id(tensor) in names}


def contradicts(
    model: Any, labels: Mapping[str, str], by_name: Mapping[str, str], by_order: Mapping[str, str]
) -> bool:
    """Whether the two disagree on any layer that the user named. Keras' own names only count layers."""
    given = {
        layer.name
        for layer in getattr(model, "layers", ())
        if re.sub(r"_\d+$|_", "", layer.name) != type(layer).__name__.lower()
    }
    named = [key for key, label in labels.items() if label.partition("/")[0] in given]
    # If no such name was saved at all, the model has only been given new ones.
    return any(key in by_name for key in named) and any(
        by_order.get(key) != by_name.get(key) for key in named
    )


def tied_head(source: Tensors, keys: Iterable[str], pairs: Mapping[str, str]) -> dict[str, str]:
    """The saved embedding, for the head of a model that does not tie the two as the source's did."""
    saved, embeddings = Model(source), set(filter(EMBEDDING.fullmatch, pairs.values()))
    if not (saved.is_causal and len(embeddings) == 1 and saved.head is None and saved.is_tied):
        return {}
    return dict.fromkeys(filter(HEAD.fullmatch, keys), *embeddings)


def active_adapter(model: Any) -> tuple[str | None, Any]:
    """The name and the config of a peft model's."""
    holder = next(
        (part for part in _parts(model) if vars(part).get("peft_config") or vars(part).get("_peft_config")),
        None,
    )
    if holder is None:
        return None, None
    active = holder.active_adapters() if callable(holder.active_adapters) else holder.active_adapters
    return active[0], holder.peft_config[active[0]]


def is_adapter(source: Tensors, config: Any) -> bool:
    """Raises if it is one, but would not act in the model as it did in its own."""
    home = source.context.home
    if not (home and home.name.startswith("adapter_model") and (home.folder / ADAPTER_CONFIG).exists()):
        return False
    if config is None:
        raise MismatchError(
            f"{source.name} is a peft adapter, and the model has none; wrap it with get_peft_model, "
            "or start it from ops.fold_lora(base, adapter)"
        )
    saved = read_json((home.folder / ADAPTER_CONFIG).open())
    if unlike := {
        n: saved.get(n) for n in _SCALING if (saved.get(n) or None) != (getattr(config, n, None) or None)
    }:
        raise MismatchError(f"{source.name} was trained with {unlike}; give the model's adapter the same")
    return True
