"""A model's tensors as transformers holds them. peft goes by those names, and not by the file's."""

import importlib
from collections.abc import Mapping
from typing import Any

from bundle._core.errors import UnsupportedError
from bundle._core.reporting import listed
from bundle._core.tensors import Tensors
from bundle._formats.extras import library
from bundle._models.config_edits import is_recomputed
from bundle._models.experts import with_experts_joined
from bundle._models.fused import fused_in, with_parts_apart
from bundle._models.libraries import names_in_files, namings
from bundle._models.names import Spellings
from bundle._state.remap import rekeyed

# Common models whose files have their modules' names, so that transformers need not be asked.
SAME_NAMES = {"llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "phi3", "gpt2", "t5"}


def empty_model(config: Mapping[str, Any], name: str) -> Any:
    """One with no values. None if the file's names will do, as they do for a model with its own code."""
    kind, classes = config.get("model_type"), config.get("architectures")
    if kind in SAME_NAMES or not (kind and classes) or "auto_map" in config:
        return None
    transformers = library("transformers", "extract", name)
    if not (
        isinstance(cls := getattr(transformers, str(classes[0]), None), type)
        and issubclass(cls, transformers.PreTrainedModel)
    ):
        return None
    # These two may name code on the hub.
    plain = {field: own for field, own in config.items() if not field.endswith("_implementation")}
    model_class: Any = cls
    with importlib.import_module("torch").device("meta"):
        return model_class(model_class.config_class.from_dict(plain))


def as_loaded(tensors: Tensors, model: Any) -> Tensors:
    state = model.state_dict()
    if any(key.endswith("experts.gate_up_proj") for key in state):
        tensors = with_experts_joined(tensors)
    tensors = with_parts_apart(tensors, fused_in(tensors, model))
    spellings, keys = Spellings(tensors.keys(), model.config.model_type), dict[str, str]()
    for names in namings(model, state):
        keys |= {key: found for key, name in names.items() if (found := spellings.find(name))}
    used = set(keys.values())
    keys |= {
        key: key for key in tensors.keys() if key not in used and not is_recomputed(key, tensors.info(key))
    }
    renamed = names_in_files(model) or state
    if converted := [key for key in state if key not in keys and key not in renamed]:
        raise UnsupportedError(
            f"transformers rearranges {listed(converted)} as it loads {tensors.name}, in an unknown way"
        )
    return rekeyed(tensors, keys, tensors.context)


def linear_weights(model: Any) -> set[str]:
    kinds = {name: {cls.__name__ for cls in type(module).__mro__} for name, module in model.named_modules()}
    return {f"{name}.weight" for name, own in kinds.items() if own & {"Linear", "Conv1D"}}
