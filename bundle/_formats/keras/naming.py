"""Gives Keras' variables the keys that users know, LAYER/VARIABLE, as far as a file tells them."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from bundle._core.keras_names import TRAINING_PLACES, keys_in_layer

_RECURRENT = ("kernel", "recurrent_kernel", "bias")
# The new format only numbers a layer's variables. These are the names that Keras' own classes give them,
# for each number of variables that leaves no doubt.
_VARIABLES: dict[str, Sequence[Sequence[str]]] = {
    r"(einsum_)?dense|(depthwise_)?conv\dd(_transpose)?|(query|key|value|output)_dense": (
        ["kernel"],
        ["kernel", "bias"],
    ),
    r"separable_conv\dd": (
        ["depthwise_kernel", "pointwise_kernel"],
        ["depthwise_kernel", "pointwise_kernel", "bias"],
    ),
    "batch_normalization": (["gamma", "beta", "moving_mean", "moving_variance"],),
    "(layer|group)_normalization": (["gamma", "beta"],),
    "normalization": (["mean", "variance", "count"],),
    "embedding": (["embeddings"],),
    r"(lstm|gru|simple_rnn|(for|back)ward_layer)/cell": (_RECURRENT[:2], _RECURRENT),
}
_VARIABLE = re.compile(r"(?P<owner>.+)/vars/(?P<number>\d+)")


def names_in_config(config: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """Each layer's group, which goes by its class and its position, with its own name."""
    seen = Counter[str]()
    inner = config.get("config") if isinstance(config, dict) else None
    if isinstance(inner, dict):
        for layer in inner.get("layers") or ():
            kind = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=.)(?=[A-Z][a-z])", "_", layer["class_name"]).lower()
            group = f"{path}layers/{kind}{f'_{seen[kind]}' if seen[kind] else ''}"
            seen[kind] += 1
            yield group, layer["config"]["name"]
            yield from names_in_config(layer, f"{group}/")


def numbered_keys(is_float: Mapping[str, bool], layer_names: Mapping[str, str]) -> dict[str, str]:
    """The key of each dataset of the new format, by place. One in an unnamed layer keeps its place."""
    matches = [match for match in map(_VARIABLE.fullmatch, is_float) if match]
    counts = Counter(match["owner"] for match in matches)
    quantized = {match["owner"] for match in matches if not is_float[match[0]] and match["number"] == "0"}
    layers: dict[str, dict[str, str]] = defaultdict(dict)
    for match in matches:
        owner, steps = match["owner"], match["owner"].split("/")
        top = "/".join(steps[: 1 + (steps[0] == "layers")])
        if match[0].startswith(TRAINING_PLACES) or top not in layer_names:
            continue
        spelt = [
            layer_names.get("/".join(steps[: at + 1]), step)
            for at, step in enumerate(steps)
            if step != "layers"
        ]
        kind = "/".join(re.sub(r"^_|_\d+$", "", step) for step in steps[-1 - (steps[-1] == "cell") :])
        known = (order for form, lists in _VARIABLES.items() if re.fullmatch(form, kind) for order in lists)
        names = next((order for order in known if len(order) == counts[owner] and owner not in quantized), ())
        number = int(match["number"])
        layers[top][match[0]] = "/".join([*spelt, names[number] if number < len(names) else str(number)])
    keys = (
        zip(variables, keys_in_layer(layer_names[top], list(variables.values())), strict=True)
        for top, variables in layers.items()
    )
    return dict(chain.from_iterable(keys))


def distinct(keys: Mapping[str, str], paths: Sequence[str]) -> dict[str, str]:
    """A key that two datasets would share gives way to their paths."""
    uses = Counter(keys.get(path, path) for path in paths)
    uses.update(path for path in paths if keys.get(path, path) != path)
    return {path: keys[path] if uses[keys.get(path)] == 1 else path for path in paths}  # type: ignore[index]
