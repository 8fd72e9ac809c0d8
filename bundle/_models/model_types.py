"""What transformers knows of each model type, from the table that tools/generate_model_types.py writes."""

import json
import re
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import Any

Config = Mapping[str, Any]
_ROUTING_BIASES = ("e_score_correction_bias", "expert_bias")
_CONVERSIONS = ("renamed", "split", "rearranged")


@cache
def _table() -> dict[str, dict[str, Any]]:
    return dict(json.loads(files("bundle._models").joinpath("model_types.json").read_bytes()))


def _facts(name: object) -> dict[str, Any]:
    return _table().get(str(name), {})


def _types_of_parts(config: Config) -> list[object]:
    return [part.get("model_type") for part in config.values() if isinstance(part, dict)]


def asks_for_tying(config: Config) -> bool | None:
    """Whether the head is to share the embedding. None if neither the config nor its type says."""
    setting = config.get("tie_word_embeddings")
    if setting is None and isinstance(text := config.get("text_config"), dict):
        setting = text.get("tie_word_embeddings") or None
    if setting is None and config:
        setting = _facts(config.get("model_type")).get("ties")
    return None if setting is None else bool(setting)


def float32_pattern(config: Config, dtype_name: str) -> re.Pattern[str]:
    """Matches the keys that transformers loads as float32 into a model of that narrower dtype."""
    fields = ["float32"] if dtype_name == "bfloat16" else ["float32", "not_float16"]
    types = [config.get("model_type"), *_types_of_parts(config)]
    modules = [name for kind in types for field in fields for name in _facts(kind).get(field, ())]
    return re.compile(rf"(^|\.)({'|'.join(map(re.escape, [*_ROUTING_BIASES, *modules]))})($|\.)")


class Conversions:
    """What transformers does to the weights of a file as it loads them."""

    def __init__(self, config: Config) -> None:
        of_type = _facts(config.get("model_type"))
        of_class = _facts(next(iter(config.get("architectures") or ()), None))
        # The rules of the whole model come first, and then those of its body, which is one step down.
        self._scopes = [(of_class or of_type, ""), (of_type, "body_")]
        self._parts = [(_facts(kind), scope) for kind in _types_of_parts(config) for scope in ("", "body_")]
        self.exist = any(
            scope + field in facts for facts, scope in (*self._scopes, *self._parts) for field in _CONVERSIONS
        )

    def loaded_names(self, key: str, with_parts: bool) -> list[str]:
        """The names of the tensors that the key becomes: one, or several for even parts of its rows.

        The table does not say where a model's parts lie, so their rules may be applied to another's keys.
        """
        scopes = [*self._scopes, *self._parts] if with_parts else self._scopes
        for facts, scope in scopes:
            for old, new in facts.get(f"{scope}renamed", ()):
                key = _renamed(key, old, new, is_inner=bool(scope))
        for facts, scope in scopes:
            for old, parts in facts.get(f"{scope}split", ()):
                if re.search(old, key):
                    return [_renamed(key, old, new, is_inner=False) for new in parts]
        return [key]

    def rearranges(self, key: str) -> bool:
        """Whether its values are permuted, joined or cut in a way that the table cannot describe."""
        names = {key, *self.loaded_names(key, with_parts=True)}
        return any(
            re.search(pattern, name)
            for facts, scope in (*self._scopes, *self._parts)
            for pattern in facts.get(f"{scope}rearranged", ())
            for name in names
        )


def _renamed(key: str, old: str, new: str, is_inner: bool) -> str:
    for start in (0, key.find(".") + 1) if is_inner else (0,):
        if match := re.search(old, inner := key[start:]):
            replacement = new.replace(r"\1", match[1]) if r"\1" in new else new
            return key[:start] + inner.replace(match[0], replacement, 1)
    return key
