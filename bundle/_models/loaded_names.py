"""A model's tensors as transformers holds them. peft goes by those names, and not by the file's."""

import importlib
import re
from collections.abc import Collection, Mapping
from importlib.util import find_spec
from typing import Any

from bundle._core.errors import UnsupportedError
from bundle._core.reporting import listed
from bundle._core.tensors import Tensors
from bundle._formats.extras import library
from bundle._models.adapters import USE_PEFT
from bundle._models.experts import with_experts_joined
from bundle._models.fused import Fused, fused_in, with_parts_apart
from bundle._models.libraries import names_in_files, namings
from bundle._models.model import Model, align
from bundle._models.model_types import Conversions
from bundle._models.names import Spellings, is_recomputed
from bundle._state.remap import rekeyed

# Common models whose files have their modules' names, so that transformers need not be asked.
SAME_NAMES = {"llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "phi3", "gpt2", "t5"}
_MAMBAS = ("falcon_h1", "mamba", "mamba2", "falcon_mamba", "nemotron_h")


def empty_model(stored: Model) -> Any:
    """The model with no values. None if the file's names will do, as for a model with its own code."""
    config, classes = stored.config, stored.architectures
    if stored.type in SAME_NAMES or not (stored.type and classes) or "auto_map" in config:
        return None
    transformers = library("transformers", "extract", stored.name)
    if not (
        isinstance(cls := getattr(transformers, classes[0], None), type)
        and issubclass(cls, transformers.PreTrainedModel)
    ):
        return None
    # These two may name code on the hub.
    plain = {field: value for field, value in config.items() if not field.endswith("_implementation")}
    model_class: Any = cls
    with importlib.import_module("torch").device("meta"):
        return model_class(model_class.config_class.from_dict(plain))


def places_in_file(
    stored: Model, names: Collection[str], experts: Collection[str]
) -> tuple[Mapping[str, str], Fused]:
    """For these names of a loaded model's tensors: their names in its file, and what that holds end to end.

    transformers takes seconds to import, so it is asked only if the table of its conversions adds anything.
    The file may lack the names of fused `experts`, and hold each expert apart.
    """
    conversions = Conversions({} if "auto_map" in stored.config else stored.config)
    in_file, fused = _by_table(stored, [*names, *experts], conversions)
    keys = {name: in_file.get(name) or stored.key_of(name) for name in names}
    rearranged = [name for name, key in keys.items() if key and conversions.rearranges(key)]
    if not rearranged and all(key and key == stored.key_of(name) for name, key in keys.items()):
        return {name: in_file[name] for name in experts if name in in_file}, {}
    if find_spec("transformers") and (model := empty_model(stored)) and (renamed := names_in_files(model)):
        in_file, fused = renamed, fused_in(stored.tensors, model)
        followed = {*renamed, *(part for parts in fused.values() for part in parts)}
        rearranged = [name for name in rearranged if name not in followed]
    if rearranged:
        raise UnsupportedError(
            f"transformers rearranges {listed(rearranged)} as it loads {stored.name}, so an adapter for them "
            f"cannot be folded into the file; {USE_PEFT}"
        )
    return in_file, fused


def _by_table(
    stored: Model, names: Collection[str], conversions: Conversions
) -> tuple[dict[str, str], Fused]:
    in_file, fused = dict[str, str](), dict[str, dict[str, int]]()
    if conversions.exist:
        for with_parts in (False, True):
            loaded = {key: conversions.loaded_names(key, with_parts) for key in stored.tensors.keys()}
            key_of = {name: key for key, parts in loaded.items() for name in parts}
            spellings = Spellings(key_of, stored.type)
            for name in [name for name in names if name not in in_file]:
                if found := spellings.find(name):
                    key, parts = key_of[found], loaded[key_of[found]]
                    in_file[name] = key if len(parts) == 1 else found
                    if len(parts) > 1:
                        fused[key] = dict.fromkeys(parts, stored.tensors.info(key).shape[0] // len(parts))
    return in_file, fused


def as_loaded(tensors: Tensors, model: Any) -> Tensors:
    state = model.state_dict()
    if any(key.endswith("experts.gate_up_proj") for key in state):
        tensors = with_experts_joined(tensors)
    tensors = with_parts_apart(tensors, fused_in(tensors, model))
    stored, keys = Model(tensors, {"model_type": model.config.model_type}), dict[str, str]()
    for names in namings(model, state):
        found = align(names.values(), stored)
        keys |= {key: found[name] for key, name in names.items() if name in found}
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
    """The weights that peft can adapt. A router returns more than its product, and Mamba bypasses one."""
    found = set()
    for name, module in model.named_modules():
        is_linear = any(cls.__name__ in ("Linear", "Conv1D") for cls in type(module).__mro__)
        is_bypassed = model.config.model_type in _MAMBAS and name.endswith(".out_proj")
        if is_linear and not is_bypassed and not re.search("Router|Gate", type(module).__name__):
            found.add(f"{name}.weight")
    return found


def misfits(stored: Model) -> set[str] | None:
    """The tensors that transformers would miss, find no place for, or find in another shape.

    Every layer's number is a star in their names. None if transformers cannot or need not be asked.
    """
    if not (find_spec("transformers") and (model := empty_model(stored))):
        return None
    loaded = as_loaded(stored.tensors, model)
    shapes = {key: loaded.info(key).shape for key in loaded.keys()}
    wanted = {key: tuple(value.shape) for key, value in model.state_dict().items()}
    return {re.sub(r"\.\d+\.", ".*.", key) for key, _ in shapes.items() ^ wanted.items()}
