"""The files that go with a model's weights: its config, its tokenizer, its code, or a SavedModel's graph."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any

from bundle._core.derived import Derived, Recut
from bundle._core.errors import BundleError
from bundle._core.reporting import bullets, listed, risk
from bundle._core.tensors import Context, Tensors
from bundle._formats.bundle.reader import BundleTensors
from bundle._formats.weight_maps import MAX_JSON_SIZE, is_plain_name
from bundle._models.files import ADAPTER_CONFIG, CONFIG, GRAPH, VARIABLES, stem_of
from bundle._state.record import OBJECT_GRAPH_KEY, SAVE_COUNTER_KEY
from bundle._state.remap import rekeyed
from bundle._storage import Location

FINGERPRINT = "fingerprint.pb"  # A hash of the old weights.
GENERATION = "generation_config.json"
MODULES = "modules.json"  # sentence-transformers' list of a model's parts.
_TEMPLATES = "additional_chat_templates"
# transformers reads every file of a set that it finds, so an old one would alter a new model.
_CONFIGS = re.compile(
    r"((generation|quantize|quant|quantization|hf_quant|sentence_\w+)_)?config\.json|modules\.json|config_sentence_transformers\.json"
)
OF_SENTENCE_MODEL = re.compile(r"(modules|sentence_\w+_config|config_sentence_transformers)\.json")
TOKENIZER = re.compile(
    r"(tokenizer(_config|\.[\d.]+)?|special_tokens_map|added_tokens|(\w+_)?vocab(-src|-tgt)?|tekken|normalizer|emoji"
    r"|byte_maps|word_shape|word_pronunciation)\.json|(vocab|merges|dict)\.txt|prophetnet\.tokenizer|bpe\.codes"
    r"|(\w*tokenizer|\w*spiece|sentencepiece|\w*spm|tiktoken)[\w.]*\.model(\.v\d+)?|[\w-]+\.(spm|tiktoken)"
    rf"|chat_template\.json|(chat_template|{_TEMPLATES}/.+)\.jinja"
)
_PROCESSORS = re.compile(r"((video_)?pre)?processor_config\.json|audio_tokenizer_config\.json")
_SETS = (_CONFIGS, TOKENIZER, _PROCESSORS)
_CLASS_IN_FILE = re.compile(r'"(\w+)\.\w+"')
_RELATIVE_IMPORT = re.compile(r"^\s*from\s+\.(?:(\w+)|\s+import\s+(\w+))", re.MULTILINE)


def saved_model_of(prefix: Location) -> Location | None:
    """The SavedModel whose variables these are."""
    is_inside = (prefix.name, prefix.folder.name) == ("variables", "variables")
    return prefix.folder.folder if is_inside and (prefix.folder.folder / GRAPH).exists() else None


def origin(context: Context | None) -> Location | None:
    """The model folder that the tensors came from."""
    home: Location | None = context.home if context else None
    if home is None:
        return None
    if saved_model := saved_model_of(home):
        return saved_model
    if "*" in home.name:  # verl keeps the config below its ranks' files, and the Trainer above DeepSpeed's.
        places = (
            home.folder,
            home.folder / "huggingface",
            *([home.folder.folder] if home.name.endswith("_states.pt") else []),
        )
        return next((place for place in places if (place / CONFIG).exists()), None)
    return home.folder if any((home.folder / name).exists() for name in (CONFIG, ADAPTER_CONFIG)) else None


def text_of(location: Location) -> str:
    if (file := location.open()).size > MAX_JSON_SIZE:
        raise file.damaged(f"{file.size} bytes of text is past the limit of {MAX_JSON_SIZE}")
    return file.read(0, file.size).decode("utf-8-sig", "replace")


def found_in(folder: Location, is_saved_model: bool = False) -> list[str]:
    """The files that loading the model needs. Anything else beside the model may be private."""
    names = folder.names()
    if is_saved_model:
        found = [name for name in names if name.endswith(".pb") and name != FINGERPRINT]
        found += [
            f"{place}/{name}" for place in ("assets", "assets.extra") for name in (folder / place).names()
        ]
    else:
        found = [name for name in names if name == ADAPTER_CONFIG or _is_needed(name)]
        found += [f"{_TEMPLATES}/{name}" for name in (folder / _TEMPLATES).names() if name.endswith(".jinja")]
        for place in [*module_folders(folder), *(name for name in names if name.endswith("tokenizer"))]:
            found += [
                f"{place}/{name}" for name in (folder / place).names() if _is_needed(name) or stem_of(name)
            ]
        found += _code(folder, names, [name for name in found if name.endswith(("config.json", MODULES))])
    return [name for name in dict.fromkeys(found) if (folder / name).exists()]


def _is_needed(name: str) -> bool:
    return any(pattern.fullmatch(name) for pattern in _SETS)


def module_folders(folder: Location) -> list[str]:
    with suppress(FileNotFoundError, ValueError, TypeError, KeyError, RecursionError):
        return [
            module["path"]
            for module in json.loads(text_of(folder / MODULES))
            if is_plain_name(module["path"])
        ]
    return []


def _code(folder: Location, names: list[str], configs: list[str]) -> list[str]:
    """The files whose classes the configs name, and the files that those import."""
    sources = {name for name in names if name.endswith(".py")}
    named = (
        match for name in configs if sources for match in _CLASS_IN_FILE.finditer(text_of(folder / name))
    )
    found = sorted(sources & {f"{match[1]}.py" for match in named if not match[0].endswith('.py"')})
    for name in found:  # The list grows as it is walked.
        imported = {
            f"{first or second}.py" for first, second in _RELATIVE_IMPORT.findall(text_of(folder / name))
        }
        found += sorted(sources & imported - set(found))
    return found


def superseded(present: Collection[str], brought: Collection[str]) -> list[str]:
    """The files that would mix with those which are brought."""
    sets = [pattern for pattern in _SETS if any(map(pattern.fullmatch, brought))]
    return sorted(
        name for name in present if name not in brought and any(pattern.fullmatch(name) for pattern in sets)
    )


def for_saved_model(tensors: Tensors, saved_model: Location) -> Tensors:
    """A SavedModel's graphs are not edited, so it needs its variables, slices and object graph unchanged."""
    try:
        with BundleTensors(saved_model / VARIABLES) as old:
            wanted = dict(zip(keys := old.keys(), old.infos(keys), strict=True))
            graph = {key: old.read_whole([key])[0].item() for key in keys if key == OBJECT_GRAPH_KEY}
    except (BundleError, FileNotFoundError):
        return tensors  # These may be the weights that mend it.
    keys = [key for key in keys if key not in graph]
    problems = []
    for key, info, new in zip(keys, map(wanted.__getitem__, keys), tensors.find(keys), strict=True):
        may_grow = key.endswith(("-keys", "-values"))  # A lookup table's halves.
        if new is None or new.dtype_name != info.dtype_name or not (may_grow or new.shape == info.shape):
            now = f"{new.dtype_name} {new.shape}" if new else "missing"
            problems.append(f"{key!r} must be {info.dtype_name} {info.shape}, but is {now}")
    if problems:
        heading = (
            f"{saved_model / GRAPH} could not load these weights; use --into, or write to a bundle's prefix:"
        )
        raise BundleError(bullets(heading, problems))
    if extra := [
        key for key in tensors.keys() if key not in wanted and key not in (OBJECT_GRAPH_KEY, SAVE_COUNTER_KEY)
    ]:
        risk(f"{saved_model / GRAPH} has no variables for {listed(extra)}; exclude them, or use --into")
    context = replace(tensors.context, tree=None, variables={})
    kept = rekeyed(tensors, dict(zip(keys, keys, strict=True)), context, graph)
    return Derived.of(
        kept,
        Recut({key: wanted[key].slices for key in keys if wanted[key].slices != tensors.info(key).slices}),
    )


def tokenizer_files(folder: Location) -> dict[str, Any]:
    return {name: folder / name for name in found_in(folder) if TOKENIZER.fullmatch(name)}
