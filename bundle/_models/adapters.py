"""A peft adapter: its config, and what its tensors are for. What cannot be folded is refused here."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from xxhash import xxh3_128

from bundle._core.derived import stored_key
from bundle._core.errors import BundleError, UnsupportedError
from bundle._core.tensors import Tensors
from bundle._formats.weight_maps import read_json
from bundle._models.files import ADAPTER_CONFIG
from bundle._storage import Location

_PART = re.compile(
    r"(?P<module>.+)\.lora_(?P<part>[AB]\.weight|B\.bias|embedding_[AB]|magnitude_vector(?:\.weight)?)",
    re.DOTALL,
)
_ADAPTER_NAME = re.compile(r"(\.(?:lora_\w+|modules_to_save|trainable_tokens_delta))\.default\b")
_WRAPPER = re.compile(r"\.(base_layer|token_adapter)(?=\.)")
_TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"
_VARIANTS = ("alora_invocation_tokens", "layer_replication")
# Any other switch or table that is set asks for a variant whose forward pass is not plain LoRA's.
_HARMLESS = ("use_dora", "use_rslora", "eva_config", "megatron_config", "runtime_config", "velora_config")
USE_PEFT = "use peft's merge_and_unload for it"
TASK_CLASSES = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}
LABELS = "id2label"  # In the metadata of an adapter's weights, since its config has no place for them.
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal", "nora", "mica")


class Factors(NamedTuple):
    """The keys of one module's tensors in the adapter."""

    down: str
    up: str
    is_embedding: bool
    magnitude: str | None
    bias: str | None
    scale: float
    experts: int = 0  # How many experts' factors are stacked in those tensors, if any are.
    expert: int | None = None  # Which one's they are, for a model that stores each expert apart.
    first_row: int = 0  # Where its weight starts in the product, which may hold two side by side.


def _saved_name(key: str) -> str:
    """A training state's keys also hold the adapter's name, which peft takes out as it saves."""
    return _ADAPTER_NAME.sub(r"\1", key.removeprefix("base_model.model."))


def adapter_folder(tensors: Tensors) -> Location | None:
    """Where its adapter_config.json lies. A Trainer keeps that above DeepSpeed's files."""
    home: Location | None = tensors.context.home
    places = [home.folder] if home else []
    if home and home.name.endswith("_states.pt"):
        places.append(home.folder.folder)
    return next((place for place in places if (place / ADAPTER_CONFIG).exists()), None)


class LoraAdapter:
    token_rows: Mapping[
        str, tuple[str, list[int]]
    ] = {}  # By module: the key of its trained rows, and their tokens.

    def __init__(self, tensors: Tensors) -> None:
        self.tensors = tensors
        if (folder := adapter_folder(tensors)) is None:
            raise BundleError(f"{tensors.name} is not a peft adapter: there is no {ADAPTER_CONFIG} beside it")
        self._name = str(folder / ADAPTER_CONFIG)
        self.config = read_json((folder / ADAPTER_CONFIG).open()) | dict(tensors.context.config)
        self._refuse_variants()
        self.whole: dict[str, str] = {}  # The adapter's key, by the model's.
        parts: dict[str, dict[str, str]] = defaultdict(dict)
        for key in tensors.keys():
            name = _saved_name(key)
            if module := name.endswith(_TOKEN_ROWS) and name.removesuffix(_TOKEN_ROWS):
                self.token_rows = {**self.token_rows, module: (key, self._tokens_of(module, key))}
            elif match := _PART.fullmatch(name):
                parts[match["module"]][match["part"].removesuffix(".weight")] = key
            elif ".lora_" in name:
                raise UnsupportedError(
                    f"{tensors.name}: tensor {key!r} is no part of a LoRA that can be folded"
                )
            elif ".modules_to_save." in name:  # With a grown vocabulary, peft stores a module three times.
                self.whole.setdefault(name.replace(".modules_to_save.", "."), key)
            elif ".original_module." not in name:
                self.whole[_WRAPPER.sub("", name)] = key
        self.modules = {module: self._factors(module, module_parts) for module, module_parts in parts.items()}
        if tensors.omitted or not self.modules:
            raise UnsupportedError(f"{tensors.name} holds no LoRA factors, or values that cannot be read")

    def _tokens_of(self, module: str, key: str) -> list[int]:
        tokens = self.config.get("trainable_token_indices")
        if isinstance(tokens, dict):
            tokens = next((rows for name, rows in tokens.items() if module.endswith(name)), None)
        if not (isinstance(tokens, list) and self.tensors.info(key).shape[:1] == (len(tokens),)):
            raise BundleError(f"{self._name}: trainable_token_indices does not list the rows of {key!r}")
        return tokens

    def _refuse_variants(self) -> None:
        config = self.config
        if config.get("peft_type") != "LORA":
            raise UnsupportedError(
                f"{self._name}: peft_type {config.get('peft_type')!r} is not folded; only LORA is"
            )
        if (start := config.get("init_lora_weights")) not in _PLAIN_STARTS:
            raise UnsupportedError(
                f"{self._name}: init_lora_weights {start!r} changes the base, so the adapter does not "
                "fold into the original; save it with path_initial_model_for_weight_conversion"
            )
        for name, value in config.items():
            is_variant = name in _VARIANTS or name.startswith("use_") or name.endswith("_config")
            if value and is_variant and name not in _HARMLESS:
                raise UnsupportedError(f"{self._name}: an adapter with {name} is not folded; {USE_PEFT}")

    def _factors(self, module: str, parts: dict[str, str]) -> Factors:
        is_embedding = "embedding_A" in parts or "embedding_B" in parts
        names = ("embedding_A", "embedding_B") if is_embedding else ("A", "B")
        if set(parts) - {"magnitude_vector", "B.bias"} != set(names):
            raise BundleError(
                f"{self.tensors.name}: {module!r} needs one pair of factors, but has {sorted(parts.values())}"
            )
        if ("magnitude_vector" in parts) != bool(self.config.get("use_dora")):
            raise BundleError(f"{self._name}: use_dora disagrees with the tensors of {module!r}")
        # The config's patterns go by the name that the module had before any renaming.
        named = _PART.fullmatch(_saved_name(stored_key(self.tensors, parts[names[0]])))
        names_in_config = self.parameter_paths(module)
        rank, scale = min(
            map(self._rank_and_scale, names_in_config or [named["module"] if named else module])
        )
        shape, is_fused = self.tensors.info(parts[names[0]]).shape, bool(names_in_config)
        if not (rank and shape and (shape[0] == rank or (is_fused and shape[0] % rank == 0))):
            raise BundleError(
                f"{self._name} gives {module!r} rank {rank}, but {parts[names[0]]!r} has shape {shape}"
            )
        return Factors(
            parts[names[0]],
            parts[names[1]],
            is_embedding,
            parts.get("magnitude_vector"),
            parts.get("B.bias"),
            scale,
            int(shape[0] // rank) if shape[0] > rank else 0,
        )

    def _rank_and_scale(self, name: str) -> tuple[float, float]:
        rank, alpha = (
            self._setting(name, "r", "rank_pattern"),
            self._setting(name, "lora_alpha", "alpha_pattern"),
        )
        return rank, rank and alpha / (math.sqrt(abs(rank)) if self.config.get("use_rslora") else rank)

    @staticmethod
    def _path(module: str, parameter: str) -> str:
        return f"{module.replace('.base_layer', '')}.{parameter}"

    def of_parameter(self, module: str, parameter: str) -> Factors:
        """The module's factors, if they are that parameter's, which may have a rank of its own."""
        factors, (rank, scale) = self.modules[module], self._rank_and_scale(self._path(module, parameter))
        return factors._replace(scale=scale, experts=int(self.tensors.info(factors.down).shape[0] // rank))

    def parameter_paths(self, module: str) -> list[str]:
        return [self._path(module, parameter) for parameter in self.parameters_of(module)]

    def parameters_of(self, module: str) -> list[str]:
        """The module's bare parameters that `target_parameters` names, such as a layer's fused experts."""
        owner = "." + module.replace(".base_layer", "")
        targets = (str(name).rpartition(".") for name in self.config.get("target_parameters") or ())
        return list(
            dict.fromkeys(
                name
                for path, _, name in targets
                if owner.endswith(f".{path}") or (not path and "expert" in owner)
            )
        )

    def _setting(self, module: str, name: str, table: str) -> float:
        try:
            patterns = (self.config.get(table) or {}).items()
            found = (value for pattern, value in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
            value: Any = next(found, self.config.get(name))
        except (re.error, AttributeError) as error:
            raise BundleError(f"{self._name}: {table} is malformed: {error}") from None
        if type(value) not in (int, float) or not math.isfinite(value):
            raise BundleError(f"{self._name}: {name} must be a number, not {value!r}")
        return float(value)

    def fingerprint(self) -> str:
        """A hash of its updates, which its keys do not affect."""
        hashes = []
        for factors in self.modules.values():
            hashed = xxh3_128(repr(factors.scale).encode())
            for key in factors[:2]:
                for chunk in self.tensors.stream(key, 1 << 18):
                    hashed.update(chunk.astype("<f4").tobytes())
            hashes.append(hashed.digest())
        return xxh3_128(b"".join(sorted(hashes))).hexdigest()

    @property
    def folder(self) -> Location | None:
        """Where a tokenizer that was saved with it lies."""
        return adapter_folder(self.tensors)

    def labels(self, count: int) -> list[str]:
        """The names of a classifier's outputs, if it has recorded that many."""
        with suppress(ValueError, KeyError, TypeError):
            recorded = json.loads(self.tensors.context.metadata[LABELS])
            return [str(recorded[str(number)]) for number in range(count)]
        return []

    def is_copy(self, key: str) -> bool:
        """Whether that whole tensor belongs to a module that peft trained as a copy, and so untied."""
        return any(f"{name}." in key for name in self.config.get("modules_to_save") or ())
