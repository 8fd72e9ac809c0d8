"""A model's tensors, with what its config and their names say of them."""

import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from bundle._core.errors import BundleError
from bundle._core.floats import converted
from bundle._core.tensors import Tensors
from bundle._formats.weight_maps import read_json
from bundle._models.companions import origin
from bundle._models.files import CONFIG
from bundle._models.layers import IN_STACK, Layout
from bundle._models.model_types import asks_for_tying, float32_pattern
from bundle._models.names import EMBEDDING, HEAD, HEAD_BIAS, Spellings

# The layers of these types are transformers' Conv1D, which stores (in, out).
_CONV1D_TYPES = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp")
_CONV1D_LAYERS = ("c_attn", "q_attn", "c_proj", "c_fc")
_TRANSPOSED_EXPERTS = ("gpt_oss", "aria", "aria_text", "ergo", "openai_privacy_filter")
_COMPARED_AT_ONCE = 1 << 18


class Model:
    """A checkpoint seen as a model. Unless it came from a model's folder, its config is empty."""

    def __init__(self, tensors: Tensors, config: Mapping[str, Any] | None = None) -> None:
        self.tensors, self.name, self.folder = tensors, tensors.name, origin(tensors.context)
        if config is None and self.folder and (self.folder / CONFIG).exists():
            config = read_json((self.folder / CONFIG).open()) | dict(tensors.context.config)
        self.config = dict(config or {})  # As edits have left it.
        self.type = self.config.get("model_type")
        self.architectures = [str(name) for name in self.config.get("architectures") or ()]

    @cached_property
    def _spellings(self) -> Spellings:
        return Spellings(self.tensors.keys(), self.type)

    def key_of(self, name: str) -> str | None:
        """The model's key for a weight, under any of the names that transformers has given it."""
        return self._spellings.find(name)

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.tensors.keys(), self.config)

    @cached_property
    def head(self) -> str | None:
        """The key of the matrix that scores each token. A file often leaves it out if it is tied."""
        return min(filter(HEAD.fullmatch, self.tensors.keys()), key=len, default=None)

    @cached_property
    def embedding(self) -> str | None:
        keys = self.tensors.keys()
        found = [key for key in keys if EMBEDDING.fullmatch(key)] or [
            key
            for key in (keys if "vocab_size" in self.config else ())
            if not HEAD.fullmatch(key) and self.spans_vocabulary(key, self.tensors.info(key).shape)
        ]
        return min(found, key=len, default=None)

    def spans_vocabulary(self, key: str, shape: tuple[int, ...]) -> bool:
        return len(shape) == 2 and shape[0] == self.config.get("vocab_size") and not IN_STACK.fullmatch(key)

    def has_token_rows(self, key: str) -> bool:
        """Judges a tensor with as many rows as the embedding. Another size in the config may explain them."""
        if any(pattern.fullmatch(key) for pattern in (EMBEDDING, HEAD, HEAD_BIAS)):
            return True
        rows = self.tensors.info(key).shape[0]
        sizes = [value for field, value in self.config.items() if not re.search("vocab|token", field)]
        widths = [info.shape[1] for info in self.tensors.infos(self.tensors.keys()) if len(info.shape) > 1]
        return not IN_STACK.fullmatch(key) and rows not in sizes and rows not in widths

    @cached_property
    def is_tied(self) -> bool:
        """Whether a head would share the embedding's values. transformers never ties one that differs."""
        if self.embedding is None or asks_for_tying(self.config) is False:
            return False
        return self.head is None or _are_equal(self.tensors, self.head, self.embedding)

    def is_spare_head(self, key: str | None) -> bool:
        """Whether the model would load the same without that tensor, by tying its head."""
        return bool(key == self.head and asks_for_tying(self.config) and self.is_tied)

    @property
    def is_causal(self) -> bool:
        return any(name.endswith(("CausalLM", "LMHeadModel")) for name in self.architectures)

    @property
    def has_conv1d(self) -> bool:
        return self.type in _CONV1D_TYPES

    @property
    def has_transposed_experts(self) -> bool:
        return self.type in _TRANSPOSED_EXPERTS

    def kept_in_float32(self, dtype_name: str) -> frozenset[str]:
        """The keys that transformers would load as float32, into a model of that narrower dtype."""
        if not self.config:
            return frozenset()
        return frozenset(filter(float32_pattern(self.config, dtype_name).search, self.tensors.keys()))


def is_named_as_conv1d(key: str) -> bool:
    return key.removesuffix(".weight").rpartition(".")[2] in _CONV1D_LAYERS


def align(names: Iterable[str], model: Model) -> dict[str, str]:
    """The model's key for each of these names that has one. No two names get the same key."""
    names = list(names)
    name_by_key = {name: name for name in names if name in model.tensors}
    for name in [name for name in names if name not in name_by_key]:
        if (key := model.key_of(name)) and (rival := name_by_key.setdefault(key, name)) not in (name, key):
            raise BundleError(f"{rival!r} and {name!r} could each be {key!r} of {model.name}; rename one")
    key_by_name = {name: key for key, name in name_by_key.items()}
    return {name: key_by_name[name] for name in names if name in key_by_name}


def _are_equal(tensors: Tensors, first: str, second: str) -> bool:
    if tensors.info(first).shape != tensors.info(second).shape:
        return False
    chunks = zip(*(tensors.stream(key, _COMPARED_AT_ONCE) for key in (first, second)), strict=True)
    return all(
        np.array_equal(converted(one, np.float64), converted(other, np.float64), equal_nan=True)
        for one, other in chunks
    )
