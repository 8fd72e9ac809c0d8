"""What the files beside models' weights say of them, and whether several models agree in that."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from bundle._core.reporting import listed
from bundle._core.tensors import Tensors
from bundle._models.companions import origin, text_of
from bundle._models.files import GRAPH
from bundle._models.model import Model
from bundle._storage import Location
from bundle._transfer.measuring import measured

# These settings do not change what a model computes from its input.
_HARMLESS = re.compile(
    r"_.*|.*(version|dtype|dropout.*|pdrop|drop_?path.*|layerdrop|_token_id|name_or_path|loss.*)|use_cache|architectures"
    r"|initializer_.*|gradient_checkpointing|max_(position_embeddings|length|window_layers)|unsloth.*|problem_type"
    r"|output_.*|return_dict|transformers_weights|auto_map|task_specific_params|label2id|pretraining_tp"
)
_TOKEN_FILES = (
    "tokenizer.json",
    "vocab.json",
    "vocab.txt",
    "added_tokens.json",
    "tokenizer.model",
    "spiece.model",
)


def _settings(config: dict[str, Any], path: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in config.items():
        if name in ("rope_scaling", "rope_parameters"):  # Versions of transformers spell these differently.
            rope = {"rope_type" if key == "type" else key: setting for key, setting in (value or {}).items()}
            yield from _settings({"rope_type": "default"} | rope, path)
        elif isinstance(value, dict) and name.endswith("_config"):
            yield from _settings(value, f"{path}{name}.")
        elif not _HARMLESS.fullmatch(name):
            yield path + name, value


class Disagreement(NamedTuple):
    field: str
    description: str

    @property
    def is_in_labels(self) -> bool:
        """A label says what a row means, so these matter even where one model supplies the config."""
        return self.field.rpartition(".")[2] == "id2label"


def disagreements(inputs: Sequence[Tensors]) -> list[Disagreement]:
    """A setting that only one has is most likely a default, which its version of transformers spelt out."""
    settings = [(tensors.name, dict(_settings(Model(tensors).config))) for tensors in inputs]
    firsts: dict[str, tuple[str, Any]] = {}
    return [
        Disagreement(field, f"the config's {field} is {first[1]!r} for {first[0]}, but {value!r} for {name}")
        for name, fields in settings
        for field, value in fields.items()
        if (first := firsts.setdefault(field, (name, value)))[1] != value
    ]


def tokenizer_risks(inputs: Sequence[Tensors]) -> list[str]:
    homes = [folder for tensors in inputs if (folder := origin(tensors.context))]
    files = [(folder, {*_TOKEN_FILES} & {*folder.names()}) for folder in homes]
    files = [pair for pair in files if pair[1]]
    risks = []
    for other, theirs in files[1:]:
        first, ours = files[0]
        if ours == theirs and all(_are_equal(first / name, other / name) for name in ours):
            continue
        tokens, their_tokens = tokens_in(first, ours), tokens_in(other, theirs)
        clashing = [token for number, token in tokens.items() if their_tokens.get(number, token) != token]
        pieces = [
            name
            for name in ours & theirs
            if name.endswith(".model") and "tokenizer.json" not in ours & theirs
        ]
        clashing += [name for name in pieces if not _are_equal(first / name, other / name)]
        if clashing:
            risks.append(
                f"the tokenizers of {first} and {other} give the same ids to different tokens, so their rows "
                f"cannot be merged by position: {listed(clashing)}; a recipe's tokenizer_source aligns them"
            )
    return risks


def _are_equal(first: Location, second: Location) -> bool:
    ours, theirs = first.open(), second.open()
    return ours.size == theirs.size and ours.read(0, ours.size) == theirs.read(0, theirs.size)


def tokens_in(folder: Location, names: Collection[str]) -> dict[int, str]:
    tokens: dict[int, str] = {}
    with suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError):
        if "tokenizer.json" in names:
            text = text_of(folder / "tokenizer.json")
            vocabulary, added = _member(text, "vocab") or {}, _member(text, "added_tokens") or []
            pairs = (
                vocabulary.items()
                if isinstance(vocabulary, dict)
                else ((entry[0], at) for at, entry in enumerate(vocabulary))
            )
            return {number: token for token, number in pairs} | {
                entry["id"]: entry["content"] for entry in added
            }
        if "vocab.txt" in names:
            tokens |= dict(enumerate(text_of(folder / "vocab.txt").replace("\r\n", "\n").split("\n")[:-1]))
        for name in [name for name in ("vocab.json", "added_tokens.json") if name in names]:
            tokens |= {number: token for token, number in json.loads(text_of(folder / name)).items()}
    return tokens


def _member(text: str, name: str) -> Any:
    """Parses only that member, since the whole of a large tokenizer takes hundreds of megabytes."""
    match = re.search(rf'"{name}":\s*(?=[\[{{])', text)
    return match and json.JSONDecoder().raw_decode(text, match.end())[0]


def asset_risks(inputs: Sequence[Tensors]) -> list[str]:
    """A SavedModel's vocabulary files say what its rows mean."""
    folders = [home for tensors in inputs if (home := origin(tensors.context)) and (home / GRAPH).exists()]
    assets = [
        {name: measured(folder / "assets" / name) for name in (folder / "assets").names()}
        for folder in folders
        if folders[1:]
    ]
    return [
        f"the assets {listed(names)} differ between {folders[0]} and {folder}, so their rows may too"
        for folder, their_assets in zip(folders[1:], assets[1:], strict=True)
        if (
            names := sorted(
                name
                for name in their_assets.keys() | assets[0].keys()
                if their_assets.get(name) != assets[0].get(name)
            )
        )
    ]
