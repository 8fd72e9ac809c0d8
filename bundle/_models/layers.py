"""Finds a model's layers from its keys and its config, and where each of its other tensors stands."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import takewhile
from typing import Any, NamedTuple

from bundle._core.reporting import listed
from bundle._models.names import HEAD

Config = dict[str, Any]

IN_STACK = re.compile(r"(?P<stack>.*?\w)\.(?P<number>\d+)\..+")
_LAYER_COUNT = re.compile(r"(num_|n_)?(hidden_|encoder_|decoder_)?(layers?|blocks)|depth")
_USUAL_STACK = re.compile(r"(.*\.)?(layers?|h|(res)?blocks?|stages)")
_OF_WHOLE_STACK = "relative_attention_bias"  # T5 keeps it in its first layer, for all of them.
_LEADING = re.compile(
    r"embed|emb_|wte|wpe|shared|cls_token|pos_|patch|rotary|pre_|conv|norm_in|feature_|relative_|vision|audio|project"
)
_TRAILING = re.compile(r"(final|post)_\w*norm|norm(_f)?\.|ln_f|head|pooler|classifier|score|cls\.|output")
_SENSES = {"vision": "vision|visual|image", "audio": "audio|speech", "project": "project|merger|connector"}


def sections(config: Config, path: str = "") -> Iterator[tuple[str, Config]]:
    """A composite model's parts each have a config."""
    yield path, config
    for name, part in config.items():
        if name.endswith("_config") and name != "quantization_config" and type(part) is dict:
            yield from sections(part, f"{path}{name}.")


def layer_counts(config: Config) -> list[tuple[str, Config, str, Any]]:
    """The path, the section, the name and the value of each field that counts layers."""
    return [
        (path + n, part, n, part[n])
        for path, part in sections(config)
        for n in part
        if _LAYER_COUNT.fullmatch(n)
    ]


class Layer(NamedTuple):
    stack: str
    number: int
    rest: str

    def key(self, number: int) -> str:
        return f"{self.stack}.{number}{self.rest}"


class Layout:
    def __init__(self, keys: Iterable[str], config: Mapping[str, Any]) -> None:
        found = {
            key: match for key in keys if (match := IN_STACK.fullmatch(key)) and _OF_WHOLE_STACK not in key
        }
        sizes = defaultdict[str, int](int)
        for match in found.values():
            sizes[match["stack"]] = max(sizes[match["stack"]], int(match["number"]) + 1)
        counts = [field[3] for field in layer_counts(dict(config))]
        usual = {stack: size for stack, size in sizes.items() if _USUAL_STACK.fullmatch(stack)}
        # Whatever else is numbered, such as a projector's parts, is a stack only if the config counts it.
        self.stacks = usual or {stack: size for stack, size in sizes.items() if size in counts} or dict(sizes)
        self.layers = {
            key: Layer(match["stack"], int(match["number"]), key[match.end("number") :])
            for key, match in found.items()
            if match["stack"] in self.stacks
        }

    def stack_of(self, key: str) -> str | None:
        """That of a layer; or for another tensor, the one that it lies nearest to."""
        if key in self.layers:
            return self.layers[key].stack
        nearness = {
            stack: (
                _sense(stack) == _sense(key),
                len(shared_segments([stack, key])),
                ("decoder" in stack) == bool(HEAD.fullmatch(key)),
            )
            for stack in self.stacks
        }
        return max(nearness, key=nearness.__getitem__, default=None)

    def module_of(self, key: str, names: list[str]) -> str:
        """mergekit calls a language model "text_decoder", and any other part much as its keys do."""
        stack = self.stack_of(key) or ""
        for fits in (
            lambda name: name in key.split("."),
            lambda name: _sense(name) is not None and _sense(name) == _sense(key),
            lambda name: name in stack.split("."),
            lambda name: _sense(key) is None and re.search("text|language|default", name),
        ):
            if found := list(filter(fits, names)):
                return found[0]
        raise ValueError(
            f"none of the modules {listed(names)} holds {key!r}; add a module for it, such as "
            f"{key.removeprefix('model.').partition('.')[0]!r}. "
            f"The model's towers are {listed([*self.stacks])}"
        )


def _sense(name: str) -> str | None:
    start = ".".join(name.split(".")[:2])
    return next((sense for sense, words in reversed(_SENSES.items()) if re.search(words, start)), None)


def is_leading(key: str) -> bool | None:
    """Whether a tensor that is in no layer comes before them all. None if its name does not tell."""
    if HEAD.fullmatch(key) or re.search("embedding.*norm|norm.*embedding", key.lower()):
        return not HEAD.fullmatch(key)
    if _TRAILING.search(key) and "pre_" not in key:
        return False
    return True if _LEADING.search(key) else None


def shared_segments(keys: Iterable[str]) -> str:
    """The start that all those keys have, up to a dot."""
    columns = zip(*(key.split(".") for key in keys), strict=False)
    return ".".join(segments[0] for segments in takewhile(lambda segments: len(set(segments)) == 1, columns))
