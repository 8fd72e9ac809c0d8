"""Finds where a model lies in a checkpoint, though wrappers on either side have changed its names."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping

from bundle._core.errors import MismatchError
from bundle._core.region import Shape
from bundle._core.reporting import listed
from bundle._state.names import GRAPH_ENDING

Steps = tuple[str, ...]
_WRAPPERS = {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}  # torch's.
_WRAPPERS |= {"base_layer", "original_module", "modules_to_save"}  # peft's.
_SYNONYMS = {("LayerNorm", "gamma"): "weight", ("LayerNorm", "beta"): "bias"}
# Under these names a checkpoint holds a whole model, and not one of its parts.
_WHOLE = re.compile(
    r"(model_?)?(state_?dict|state|weights|params)?|models?|net(work)?|transformer|accelerator|\d+"
)
_MAX_DEPTH = 5


def steps_of(key: str, adapter: str | None = None) -> Steps:
    """A key's path, less whatever only wrappers add. `adapter` is the name of a peft model's own."""
    steps = [step for step in re.split(r"[./]", key.removesuffix(GRAPH_ENDING)) if step not in _WRAPPERS]
    steps = ["mlp" if step == "block_sparse_moe" else step for step in steps if step != adapter]
    if steps == ["prompt_encoder", "embedding", "weight"]:
        return ("prompt_embeddings",)
    if len(steps) > 1 and (steps[-1] in ("value", "raw_value") or steps[-2] == "lora_magnitude_vector"):
        steps.pop()
    if synonym := _SYNONYMS.get(tuple(steps[-2:])):  # type: ignore[arg-type]
        steps[-1] = synonym
    at = next((at for at in range(len(steps)) if steps[at : at + 2] == ["base_model", "model"]), None)
    return tuple(steps if at is None else steps[:at] + steps[at + 2 :])


def aligned(
    wanted: Mapping[str, tuple[Steps, Shape]],
    saved: Mapping[str, Shape],
    searched: Collection[str],
    adapter: str | None,
) -> dict[str, str]:
    """The saved key for each of the model's keys that has one. The model is looked for among `searched`."""
    keys: dict[Steps, list[str]] = defaultdict(list)
    prefixes: dict[Steps, list[tuple[Steps, str]]] = defaultdict(list)
    wholes = prefixes.copy()  # Those prefixes that name a whole model.
    for key in saved:
        keys[steps := steps_of(key, adapter)].append(key)
        for depth in range(min(len(steps), _MAX_DEPTH + 1) if key in searched else 0):
            prefixes[steps[depth:]].append((steps[:depth], key))
            if all(map(_WHOLE.fullmatch, steps[:depth])):
                wholes[steps[depth:]].append((steps[:depth], key))
    fits, names = Counter[tuple[Steps, Steps]](), Counter[tuple[Steps, Steps]]()
    for steps, shape in wanted.values():
        for depth in range(min(len(steps), 3)):
            if any(map(str.isdigit, steps[:depth])):
                break
            for outer, key in (wholes if depth else prefixes).get(steps[depth:], ()):
                names[outer, steps[:depth]] += 1
                fits[outer, steps[:depth]] += saved[key] == shape
    most, fitting = max(((count, fits[way]) for way, count in names.items()), default=(0, 0))
    ways = [way for way, count in names.items() if count == most and 2 * fits[way] >= fitting]

    def pairing(outer: Steps, inner: Steps) -> dict[str, str]:
        pairs: dict[str, str] = {}
        for model_key, (steps, _) in wanted.items():
            found = keys.get((*outer, *steps[len(inner) if steps[: len(inner)] == inner else 0 :]), [])
            if len(found) > 1:  # They differ only in a wrapper's name, so that name counts after all.
                found = [
                    key
                    for key in found
                    if re.split(r"[./]", key)[-model_key.count(".") - 1 :] == model_key.split(".")
                ][:1] or found
            if len(found) > 1:
                raise ValueError(
                    f"{listed(found)} could each be the model's {model_key!r}; rename all but one"
                )
            pairs |= dict.fromkeys([model_key], found[0]) if found else {}
        return pairs

    pairings = [pairing(*way) for way in ([((), ())] if ((), ()) in ways else ways)]
    if any(other != pairings[0] for other in pairings):
        places = [
            f"{'/'.join(outer) or 'the top'} for {'/'.join(inner) or 'the model'}" for outer, inner in ways
        ]
        rule = {
            "^" + "".join(f"{step}[./]" for step in ways[0][0]): "".join(f"{step}." for step in ways[0][1])
        }
        raise MismatchError(
            f"there are several ways to fill the model: {listed(places, 6, str)}; choose with rename={rule}"
        )
    return pairings[0] if pairings else {}
