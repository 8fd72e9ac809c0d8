"""The single files in which kohya's scripts and diffusers save a LoRA for an image model."""

import json
import math
import re
from collections import defaultdict
from typing import Any

from bundle._core.errors import BundleError, UnsupportedError
from bundle._core.reporting import listed, notify
from bundle._core.tensors import Tensors
from bundle._models.adapters import Factors, LoraAdapter
from bundle._models.model import Model

_KEY = re.compile(
    r"(?:lora_(?P<short>unet|te\d?|transformer)_|(?P<long>unet|text_encoder(?:_\d)?|transformer|diffusion_model)\.)?"
    r"(?P<module>.+?)\.(?:(?:lora_linear_layer\.|lora[._])(?P<part>down|up|A|B)\.weight|(?P<alpha>alpha))"
)
_COMPONENTS = {"te": "text_encoder", "te1": "text_encoder", "te2": "text_encoder_2", "te3": "text_encoder_3"}
# A single file holds all of a pipeline's models.
_IN_ONE_FILE = re.compile(
    r"model\.diffusion_model\.|cond_stage_model\.transformer\.|conditioner\.embedders\.0\.transformer\."
)
_BLOCK = re.compile(r"(?:(input|output)_blocks_(\d+)|middle_block)_(\d)_(.+)")
_IN_RESNET = {
    "in_layers_2": "conv1",
    "out_layers_3": "conv2",
    "emb_layers_1": "time_emb_proj",
    "skip_connection": "conv_shortcut",
}


def _flat(module: str, layers_per_block: int) -> str:
    """With underscores for dots, as kohya has it, and with diffusers' names for Stable Diffusion's own."""
    name = module.replace(".", "_").removeprefix("text_model_")
    if not (match := _BLOCK.fullmatch(name)):
        return name
    side, number, part, rest = match.groups()
    block, place = divmod(int(number or 0) - (side == "input"), layers_per_block + 1)
    owner = {"input": f"down_blocks_{block}", "output": f"up_blocks_{block}"}.get(side, "mid_block")
    if rest in ("op", "conv"):
        return f"{owner}_{'down' if side == 'input' else 'up'}samplers_0_conv"
    if rest in _IN_RESNET:
        return f"{owner}_resnets_{place if side else int(part) // 2}_{_IN_RESNET[rest]}"
    return f"{owner}_attentions_{place}_{rest}"


class DiffusionAdapter(LoraAdapter):
    """An adapter that may change several models of a pipeline. Its modules are those of `base`."""

    folder = None

    def __init__(self, tensors: Tensors, base: Tensors) -> None:
        self.tensors, self.config, self.whole, self.modules = tensors, {}, {}, {}
        parts: dict[str, dict[str, dict[str, str]]] = defaultdict(lambda: defaultdict(dict))
        for key in tensors.keys():
            if not (match := _KEY.fullmatch(key)) or key.startswith("base_model.model."):
                raise BundleError(
                    f"{tensors.name} cannot be folded: it has no adapter_config.json, and "
                    f"{key!r} is no part of a plain LoRA of kohya's or diffusers'"
                )
            component = _COMPONENTS.get(match["short"], match["short"] or match["long"] or "")
            parts[component][match["module"]][
                {"A": "down", "B": "up"}.get(match["part"], match["part"] or "alpha")
            ] = key
        depth = stated if type(stated := Model(base).config.get("layers_per_block")) is int else 2
        weights = [key.removesuffix(".weight") for key in base.keys() if key.endswith(".weight")]
        names = {_flat(_IN_ONE_FILE.sub("", module), depth): module for module in weights}
        found = {
            component: {
                names.get(_flat(module, depth)): self._pair(component, module, factors)
                for module, factors in modules.items()
            }
            for component, modules in parts.items()
        }
        present = [
            name
            for name, modules_of_part in found.items()
            if any(self._fits(base, *pair) for pair in modules_of_part.items())
        ]
        if (home := base.context.home) and home.folder.name in present:
            present = [home.folder.name]
        absent = [name for name in found if name not in present]
        if not present or (absent and any(map(_IN_ONE_FILE.match, weights))):
            raise BundleError(
                f"the adapter's part for {listed(absent)} matches nothing in {base.name}; "
                "fold it into the folder of one of a pipeline's models"
            )
        for name in present:
            if stray := found[name].get(None):
                raise BundleError(f"the adapter's {stray.down!r} matches nothing in {base.name}")
            if not self.modules.keys().isdisjoint(found[name]):
                raise BundleError(
                    f"{base.name} could be any of {listed(present)}; put it in a folder of that name"
                )
            self.modules |= {str(module): factors for module, factors in found[name].items()}
        if absent:
            notify(f"{tensors.name} also changes {listed(absent)}; fold it into each of those too")

    def _fits(self, base: Tensors, module: str | None, factors: Factors) -> bool:
        ends = self.tensors.info(factors.up).shape[0], self.tensors.info(factors.down).shape[1]
        return module is not None and base.info(f"{module}.weight").shape[:2] == ends

    def _pair(self, component: str, module: str, keys: dict[str, str]) -> Factors:
        if not {"down", "up"} <= keys.keys() or len(self.tensors.info(keys["down"]).shape) < 2:
            raise BundleError(
                f"{self.tensors.name}: {module!r} needs one pair of factors, but has {sorted(keys.values())}"
            )
        rank, settings = self.tensors.info(keys["down"]).shape[0], self._settings(component)
        if settings.get("use_dora"):
            raise UnsupportedError(f"{self.tensors.name} is a DoRA, which is folded only from peft's files")
        patterns = (settings.get("alpha_pattern") or {}).items()
        alpha = next(
            (value for text, value in patterns if re.fullmatch(rf"(.*\.)?({text})", module)),
            settings.get("lora_alpha", rank),
        )
        alpha = float(self.tensors.read_whole([keys["alpha"]])[0].item()) if "alpha" in keys else alpha
        return Factors(
            keys["down"],
            keys["up"],
            False,
            None,
            None,
            alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank),
        )

    def _settings(self, component: str) -> dict[str, Any]:
        """diffusers may keep peft's config in the file's metadata."""
        fields = json.loads(self.tensors.context.metadata.get("lora_adapter_metadata", "{}"))
        return {name.removeprefix(f"{component}."): value for name, value in fields.items()}
