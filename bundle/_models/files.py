"""The names of the files in a model's folder, and which of its weights transformers would load."""

import re
from collections.abc import Collection
from contextlib import suppress

from bundle._core.errors import BundleError
from bundle._formats.weight_maps import SHARD, is_plain_name, read_json, whole_name
from bundle._storage import Location

CONFIG, ADAPTER_CONFIG, GRAPH = "config.json", "adapter_config.json", "saved_model.pb"
VARIABLES = "variables/variables"
# The stem of a model's safetensors file, with that of its torch file, for transformers, peft and diffusers.
WEIGHT_STEMS = {
    "model": "pytorch_model",
    "adapter_model": "adapter_model",
    "diffusion_pytorch_model": "diffusion_pytorch_model",
}
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin", "pytorch_lora_weights.safetensors")
# The folders in which a Trainer under FSDP keeps its sharded state.
FSDP_MODEL, FSDP_OPTIMIZER = "pytorch_model_fsdp_0", "optimizer_0"
# What trainers keep beside a model's weights.
SIDE_FILE = re.compile(
    r"(training_args|optimizer|scheduler|scaler|rng_state|sampler)(_\d+)?\.\w+|(optim|extra_state)_world_size_.*"
)


def stem_of(name: str) -> tuple[str, str | None] | None:
    """For a file of a model's weights, its key in WEIGHT_STEMS and its variant, such as "fp16"."""
    stem, *variant, suffix = whole_name(name).split(".") if "." in name else ("", "")
    for known_stem, torch_stem in WEIGHT_STEMS.items():
        if (stem, suffix) in ((known_stem, "safetensors"), (torch_stem, "bin")) and len(variant) < 2:
            return known_stem, next(iter(variant), None)
    return None


def configured_weights(folder: Location) -> str | None:
    """The file that the config tells transformers to load in place of the usual ones."""
    with suppress(BundleError, FileNotFoundError):
        name = read_json((folder / CONFIG).open()).get("transformers_weights")
        return name if is_plain_name(name) else None
    return None


def model_weights(folder: Location, names: list[str], found: Collection[str]) -> list[str]:
    """What would be loaded of each model that the folder holds. Variants count only if there is no other."""
    if CONFIG in names and len(found) > 1 and (named := configured_weights(folder) or "") in found:
        return [named]
    preferred: dict[tuple[str, str | None], str] = {}
    for name in sorted(found, key=lambda name: (".safetensors" not in name, name.endswith(".json"))):
        if (stem := stem_of(name)) and not SHARD.fullmatch(name):
            preferred.setdefault(stem, name)
    return [name for (_, variant), name in preferred.items() if not variant] or list(preferred.values())
