"""The files that go with a model's weights: its config, its tokenizer, or a SavedModel's graph."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from bundle._checkpoint.folders import ADAPTER_CONFIG, CONFIG, GRAPH, VARIABLES
from bundle._core.errors import BundleError
from bundle._core.reporting import bullets
from bundle._core.tensors import Context, Tensors
from bundle._formats.bundle.reader import BundleTensors
from bundle._formats.weight_maps import INDEX_SUFFIX
from bundle._state.record import OBJECT_GRAPH_KEY
from bundle._storage import Location

FINGERPRINT = "fingerprint.pb"  # A hash of the old weights.
_DTYPE_FIELDS = ("dtype", "torch_dtype")
_SUFFIXES = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".spm", ".codes", ".py")
_TRAINERS_OWN = ("trainer_state.json", "all_results.json", "train_results.json", "eval_results.json")
_TEMPLATES = "additional_chat_templates"
# transformers reads every file of a set that it finds, so an old one would alter a new model.
_SETS = (
    re.compile(r"(generation_)?config\.json"),
    re.compile(
        r"(tokenizer(_config)?|special_tokens_map|added_tokens|vocab|chat_template)\.json|(vocab|merges)\.txt"
        rf"|(tokenizer|spiece|sentencepiece\.bpe)\.model|(chat_template|{_TEMPLATES}/.+)\.jinja"
    ),
)


def origin(context: Context | None) -> Location | None:
    """The model folder that the tensors came from."""
    home: Location | None = context.home if context else None
    if home is None:
        return None
    if (home.name, home.folder.name) == ("variables", "variables") and (home.folder.folder / GRAPH).exists():
        return home.folder.folder
    return home.folder if any((home.folder / name).exists() for name in (CONFIG, ADAPTER_CONFIG)) else None


def found_in(folder: Location, is_saved_model: bool) -> list[str]:
    if is_saved_model:
        names = [name for name in folder.names() if name.endswith(".pb") and name != FINGERPRINT]
        inner = ["assets", "assets.extra"]
    else:
        names = [name for name in folder.names() if name.endswith(_SUFFIXES) and name not in _TRAINERS_OWN]
        names, inner = [name for name in names if not name.endswith(INDEX_SUFFIX)], [_TEMPLATES]
    names += [f"{place}/{name}" for place in inner for name in (folder / place).names()]
    return [name for name in names if (folder / name).exists()]


def superseded(folder: Location, brought: Collection[str]) -> list[str]:
    """The folder's files that would mix with those which are brought."""
    sets = [own for own in _SETS if any(map(own.fullmatch, brought))]
    others = [name for name in found_in(folder, False) if name not in brought] if sets else []
    return sorted(name for name in others if any(own.fullmatch(name) for own in sets))


def changed_config(config: dict[str, Any], changes: Mapping[str, Any]) -> bytes:
    config |= {name: value for name, value in changes.items() if name != "dtype"}
    if dtype := changes.get("dtype"):
        # A composite model's parts each have a config.
        parts = [part for name, part in config.items() if name.endswith("_config") and isinstance(part, dict)]
        for section in (config, *parts):
            section.update({field: dtype for field in _DTYPE_FIELDS if field in section})
        if config.keys().isdisjoint(_DTYPE_FIELDS):
            config.update(dict.fromkeys(_DTYPE_FIELDS, dtype))
    return (json.dumps(config, indent=2) + "\n").encode()


def expect_to_fit_graph(tensors: Tensors, saved_model: Location) -> None:
    """The graph is not edited, so it needs the variables that it was saved with."""
    try:
        with BundleTensors(saved_model / VARIABLES) as old:
            wanted = dict(zip(keys := old.keys(), old.infos(keys), strict=True))
    except (BundleError, FileNotFoundError):
        return  # These may be the weights that mend it.
    problems = []
    for (key, info), new in zip(wanted.items(), tensors.find(keys), strict=True):
        may_grow = key == OBJECT_GRAPH_KEY or key.endswith(("-keys", "-values"))  # A lookup table's halves.
        if new is None or new.dtype_name != info.dtype_name or not (may_grow or new.shape == info.shape):
            now = f"{new.dtype_name} {new.shape}" if new else "missing"
            problems.append(f"{key!r} must be {info.dtype_name} {info.shape}, but is {now}")
    if problems:
        heading = f"{saved_model / GRAPH} could not load these weights; write them to a bundle's prefix:"
        raise BundleError(bullets(heading, problems))
