"""The names and places that a Keras model's variables have in common with a file's."""

import re
from collections.abc import Sequence

LEGACY_LAYERS, LEGACY_OPTIMIZER = "model_weights", "optimizer_weights"
OPTIMIZER_PLACES = ("optimizer/", f"{LEGACY_OPTIMIZER}/")
TRAINING_PLACES = (*OPTIMIZER_PLACES, "metrics/", "compile_metrics/")


def keys_in_layer(layer: str, paths: Sequence[str], is_whole: bool = False) -> list[str]:
    """LAYER/VARIABLE for a simple layer. In one with several parts, each keeps its path below the layer."""
    steps = [path.removesuffix(":0").split("/") for path in paths]
    is_simple = (
        len({step[-1] for step in steps}) == len(steps) and len({tuple(step[:-1]) for step in steps}) == 1
    )
    if is_simple and not is_whole:
        return [f"{layer}/{step[-1]}" for step in steps]
    return ["/".join([layer, *step[step.index(layer) + 1 if layer in step[:-1] else 0 :]]) for step in steps]


def place_of(path: str) -> str:
    """Keras 2 put an underscore before some attributes, and 2.13 had another name for the list of layers.

    On Windows, 2.15 wrote backslashes.
    """
    return "/".join(
        step.lstrip("_")
        for step in re.split(r"[/\\]", path.replace("_layer_checkpoint_dependencies", "layers"))
    )
