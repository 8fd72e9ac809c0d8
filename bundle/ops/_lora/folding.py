"""Folds a LoRA adapter into its base."""

import json
import math
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from bundle._core import dtypes
from bundle._core.derived import Derived, Operand, Recipe
from bundle._core.errors import BundleError, UnsupportedError
from bundle._core.recipes import Recipes, WeightedSum
from bundle._core.reporting import listed
from bundle._core.tensors import Context, TensorInfo, Tensors, info_of
from bundle._formats.weight_maps import read_json
from bundle._models import companions
from bundle._models.adapter_experts import Experts
from bundle._models.adapters import TASK_CLASSES, USE_PEFT, Factors, LoraAdapter, adapter_folder
from bundle._models.agreement import tokens_in
from bundle._models.companions import GENERATION
from bundle._models.diffusion import DiffusionAdapter
from bundle._models.files import CONFIG
from bundle._models.fused import joined_again, with_parts_apart
from bundle._models.loaded_names import places_in_file
from bundle._models.model import Model, is_named_as_conv1d
from bundle._models.model_types import asks_for_tying
from bundle._models.names import EMBEDDING, HEAD, HEAD_BIAS, OF_LANGUAGE_HEAD, TASK_HEAD
from bundle._state import record
from bundle._storage import Location
from bundle.ops import _roles as roles
from bundle.ops._diff import unequal
from bundle.ops._lora.rows import OneExpert, WithTrainedRows
from bundle.ops._lora.updates import FactorReader, Update
from bundle.ops._rounding import Rounded

_HEAD = "lm_head.weight"
_LABEL_HEAD = re.compile(r"(score|classifier|qa_outputs|logits_proj)\.weight|\w+\.out_proj\.weight")
_TIED_BIAS = re.compile(r"(cls\.predictions|lm_head)\.decoder\.bias")  # Files have it under its other name.
_IN_A_LAYER = re.compile(r"\.\d+\.")
# The causal models of transformers that tie their embedding to something other than `_HEAD` alone.
# fmt: off
_OTHERWISE_TIED = {
    "bert", "bert-generation", "big_bird", "biogpt", "camembert", "data2vec-text", "electra", "ernie", "git",
    "gpt_neox_japanese", "megatron-bert", "modernbert-decoder", "prophetnet", "roberta",
    "roberta-prelayernorm", "roc_bert", "roformer", "rwkv", "trocr", "whisper", "xlm", "xlm-roberta",
    "xlm-roberta-xl", "xlnet", "xmod",
}
# Their sequence classifiers read a pooler, which a masked model does not have.
_POOLED_MODELS = {"albert", "bert", "deberta", "deberta-v2", "ernie", "layoutlm", "megatron-bert"}
# fmt: on


def folded(base: Tensors, adapter: Tensors, widened: bool = False) -> Rounded:
    """If `widened`, the tensors that change are in float64, for a cast to round once."""
    is_peft = adapter.context.home is None or adapter_folder(adapter)
    opened = LoraAdapter(adapter) if is_peft else DiffusionAdapter(adapter, base)
    weights = [f"{module}.weight" for module, factors in opened.modules.items() if not factors.experts]
    experts = [path for module in opened.modules for path in opened.parameter_paths(module)]
    in_file, fused = places_in_file(Model(base), [*weights, *opened.whole], experts)
    result = _Folding(with_parts_apart(base, fused), opened, widened, in_file).result()
    if fused:
        origins, recipes = joined_again(result, fused)
        result = Rounded([result], origins, result.context, recipes)
    result.unrounded = partial(folded, base, adapter, True)
    return result


class _Folding:
    def __init__(
        self, base: Tensors, adapter: LoraAdapter, widened: bool, in_file: Mapping[str, str]
    ) -> None:
        self._base, self._adapter, self._widened = base, adapter, widened
        self._infos = dict(zip(base.keys(), base.infos(base.keys()), strict=True))
        self._model, self._risks = Model(base), list[str]()
        self._config, self._embedding = self._model.config, self._model.embedding
        self._changes: dict[str, Any] = {}
        self._read = FactorReader(adapter.tensors)
        self._in_file = in_file
        self._head, self._experts = self._key(_HEAD), Experts(adapter, self._infos, self._key)
        self._origins: dict[str, Operand] = {key: (base, key) for key in self._infos}
        self._whole = {self._key(name): key for name, key in adapter.whole.items()}
        self._copies = {self._key(name) for name in adapter.whole if adapter.is_copy(name)}
        self._fused = {
            key: places
            for name, key in adapter.whole.items()
            if self._key(name) not in self._infos and (places := self._experts.apart(name, key))
        }
        self._whole = {name: key for name, key in self._whole.items() if key not in self._fused}
        self._modules: dict[str, Factors] = {}
        for module, module_factors in adapter.modules.items():
            for key, factors in (
                self._experts.targets(module, module_factors)
                if module_factors.experts
                else [(self._key(f"{module}.weight"), module_factors)]
            ):
                if self._modules.setdefault(key, factors) is not factors:
                    raise BundleError(
                        f"the adapter's {self._modules[key].down!r} and {module_factors.down!r} both change "
                        f"{key!r}; it is for a larger model, so select the part that is for this one"
                    )
        for key in [key for key in self._whole if _TIED_BIAS.fullmatch(key) and key not in self._infos]:
            self._whole.setdefault(key.replace(".decoder.", "."), self._whole.pop(key))

    def _key(self, name: str) -> str:
        """A model without its head lacks the first segment of the names. Either may be that one."""
        shorter = name.partition(".")[2]
        found = self._model.key_of(self._in_file.get(name, name)) or self._model.key_of(name)
        return found or (shorter if shorter in self._infos else name)

    def _is_copy(self, key: str) -> bool:
        """The adapter's config goes by the module's name, which the file may spell in another way."""
        return key in self._copies or self._adapter.is_copy(key)

    def result(self) -> Rounded:
        if twice := sorted(self._copies & self._modules.keys()):
            raise BundleError(f"the adapter has both factors and a whole copy for {listed(twice)}")
        is_tied = self._untie()
        for key, adapter_key in self._whole.items():
            self._replace(key, adapter_key)
        recipes = Recipes({key: recipe for key in self._origins if (recipe := self._rounded(key))})
        quantized = set(roles.quantized(self._infos))
        transposed = self._orientations()
        for key, factors in self._modules.items():
            if key in quantized or dtypes.BY_NAME[self._info(key).dtype_name].family != "float":
                raise UnsupportedError(
                    f"{self._base.name}: {key!r} is quantized, so an adapter cannot be folded into it"
                )
            recipes.update(self._folded(key, factors, transposed[key]))
        recipes.update(self._trained_whole(is_tied))
        if is_tied and self._embedding:
            self._tie_if_equal(recipes, self._embedding)
        if "architectures" in self._changes:
            for key in list(filter(OF_LANGUAGE_HEAD.match, self._origins)):
                del self._origins[key]
                recipes.pop(key, None)
        context = self._context()
        return Rounded(
            [self._adapter.tensors, self._base], self._origins, context, recipes, risks=self._risks
        )

    def _trained_whole(self, is_untied: bool) -> Iterator[tuple[str, Recipe]]:
        adapter = self._adapter.tensors
        for fused, places in self._fused.items():
            for key, expert, first_row in places:
                cut = OneExpert(self._info(key), (adapter, fused), expert or 0, first_row)
                yield key, Recipe(self._info(key), (), cut, [(adapter, fused)])
        for module, (rows, tokens) in self._adapter.token_rows.items():
            key = self._key(f"{module}.weight")
            shape = self._info(key).shape if key in self._origins else (0,)
            if shape[1:] != adapter.info(rows).shape[1:] or not all(
                0 <= token < shape[0] for token in tokens
            ):
                raise BundleError(f"the adapter's {rows!r} has rows that {self._base.name} does not")
            if key in self._modules or (is_untied and key == self._embedding):
                raise UnsupportedError(f"the adapter changes {key!r} in two ways; {USE_PEFT}")
            is_head_too = key == self._embedding and self._model.is_spare_head(self._head)
            for name in (key, self._head) if is_head_too and self._head in self._origins else (key,):
                trained = WithTrainedRows(self._info(name), (adapter, rows), tokens)
                yield name, Recipe(self._info(name), [self._origins[name]], trained, [(adapter, rows)])

    def _context(self) -> Context:
        context, mark = self._base.context, self._adapter.fingerprint()
        if mark in context.folded:
            self._risks.append(f"{self._adapter.tensors.name} has been folded into {self._base.name} already")
        tree = context.tree and record.reconcile(context.tree.root, self._origins, self._base.name)
        # An adapter that was saved with a tokenizer was trained with it. A chat template alone adds to the
        # base's.
        tokenizer = companions.tokenizer_files(folder) if (folder := self._adapter.folder) else {}
        if folder:
            self._fit_tokenizer(folder, tokenizer)
        if (source := companions.origin(context)) and all("chat_template" in name for name in tokenizer):
            names = filter(companions.TOKENIZER.fullmatch, companions.found_in(source)) if tokenizer else ()
            tokenizer = {name: source / name for name in names if "chat_template" not in name} | tokenizer
        changes, files = (
            {**context.config, **self._changes},
            {**context.files, **tokenizer, **self._stopping(folder, tokenizer)},
        )
        return replace(context, tree=tree, config=changes, files=files, folded=(*context.folded, mark))

    def _fit_tokenizer(self, folder: Location, files: Collection[str]) -> None:
        tokens = tokens_in(folder, files)
        rows = self._info(self._embedding).shape[0] if self._embedding in self._origins else math.inf
        source = companions.origin(self._base.context)
        highest = max(tokens, default=0)
        if highest >= rows and not (source and highest in tokens_in(source, source.names())):
            self._risks.append(
                f"the adapter's tokenizer has ids up to {highest}, and the embedding has only {rows} rows; "
                "save the adapter with save_embedding_layers=True"
            )
        # A causal classifier finds each text's last token by the padding's id.
        is_needed = "architectures" in self._changes and self._config.get("pad_token_id") is None
        if is_needed and "tokenizer_config.json" in files:
            padding = read_json((folder / "tokenizer_config.json").open()).get("pad_token")
            self._changes["pad_token_id"] = next(
                (at for at, token in tokens.items() if token == padding), None
            )

    def _stopping(self, folder: Location | None, files: Collection[str]) -> dict[str, bytes]:
        """A generation config that also stops at the token with which the adapter's tokenizer ends a turn."""
        source = companions.origin(self._base.context)
        if not (folder and source and "tokenizer_config.json" in files and (source / GENERATION).exists()):
            return {}
        end = read_json((folder / "tokenizer_config.json").open()).get("eos_token")
        end = end.get("content") if isinstance(end, dict) else end
        generation = read_json((source / GENERATION).open())
        stops = generation.get("eos_token_id")
        stops = stops if isinstance(stops, list) else [] if stops is None else [stops]
        added = [
            number
            for number, token in tokens_in(folder, files).items()
            if token == end and number not in stops
        ]
        text = json.dumps(generation | {"eos_token_id": [*stops, *added]}, indent=2) + "\n"
        return {GENERATION: text.encode()} if added else {}

    def _info(self, key: str) -> TensorInfo:
        """The result's info: the shape that the adapter leaves, and the base's dtype."""
        tensors, name = self._origins[key]
        info = tensors.info(name)
        like = self._infos.get(key) or (self._infos.get(self._embedding or "") if key == self._head else None)
        wanted = dtypes.BY_NAME[(like or info).dtype_name]
        wanted = dtypes.BY_NAME["float64"] if self._widened and wanted.family == "float" else wanted
        return (
            info_of(wanted, info.shape)
            if wanted.family == dtypes.BY_NAME[info.dtype_name].family == "float"
            else info
        )

    def _rounded(self, key: str) -> Recipe | None:
        origin = self._origins[key]
        if (
            origin[0] is self._base
            or (info := self._info(key)).dtype_name == origin[0].info(origin[1]).dtype_name
        ):
            return None
        return Recipe(info, [origin], WeightedSum(info, (1,)))

    def _untie(self) -> bool:
        """Gives the head a tensor of its own, if it shares the embedding's and the adapter changes either."""
        changed, embedding = self._whole.keys() | self._modules.keys(), self._embedding
        if embedding is None or asks_for_tying(self._config) is False:
            return False
        touched = {key for key in changed if key in (self._head, embedding) or EMBEDDING.fullmatch(key)}
        tensors = self._adapter.tensors
        touched |= {
            key
            for key, adapter_key in self._whole.items()
            if self._model.spans_vocabulary(key, tensors.info(adapter_key).shape)
        }
        if (
            touched == {embedding}
            and self._head not in self._infos
            and embedding not in self._modules
            and not self._is_copy(embedding)
        ):
            return False  # Whatever is tied to it takes the same new values.
        kinds = self._model.architectures
        is_causal = self._model.is_causal or self._adapter.config.get("task_type") == "CAUSAL_LM"
        is_causal = is_causal or self._head in changed
        has_head = is_causal or any(kind.endswith("ConditionalGeneration") for kind in kinds)
        if touched and (
            self._config.get("is_encoder_decoder")
            or any(kind.endswith("MaskedLM") for kind in kinds)
            or (has_head and str(self._config.get("model_type")) in _OTHERWISE_TIED)
        ):
            raise UnsupportedError(
                f"the adapter changes {listed(sorted(touched))}, which this kind of model ties to weights "
                f"that cannot be told from its file; {USE_PEFT}"
            )
        if not (touched and has_head and self._model.is_tied):
            return False
        self._origins.setdefault(self._head, self._origins[embedding])
        for one, other in (
            (embedding, self._head),
            (self._head, embedding),
        ):  # Loading either of them wrote to both.
            if one in self._whole and not self._is_copy(one):
                self._whole.setdefault(other, self._whole[one])
        return True

    def _differs_from_head(self, embedding: str, recipes: Recipes) -> bool:
        def alone(key: str) -> Tensors:
            recipe = Recipes({self._head: recipes[key]} if key in recipes else {})
            return Derived(
                [self._adapter.tensors, self._base], {self._head: self._origins[key]}, Context(), recipe
            )

        return bool(unequal(alone(embedding), alone(self._head), [self._head]))

    def _tie_if_equal(self, recipes: Recipes, embedding: str) -> None:
        if self._differs_from_head(embedding, recipes):
            self._changes["tie_word_embeddings"] = False
        elif self._head not in self._infos:
            del self._origins[self._head]

    def _replace(self, key: str, adapter_key: str) -> None:
        shape = self._adapter.tensors.info(adapter_key).shape
        if key in self._origins and (old := self._info(key).shape) != shape:
            is_vocabulary = key == self._embedding or any(kind.fullmatch(key) for kind in (HEAD, HEAD_BIAS))
            is_vocabulary = is_vocabulary or key.startswith("lm_head.")
            if not (is_vocabulary and old[1:] == shape[1:]) and not self._is_copy(key):
                raise BundleError(
                    f"the adapter's {adapter_key!r} has shape {shape}, but the base's has {old}"
                )
            if key == self._embedding:
                self._changes["vocab_size"] = shape[0]
        elif key not in self._origins and not (self._may_be_new(key) or key == self._head):
            raise BundleError(f"the adapter's {adapter_key!r} matches nothing in {self._base.name}")
        is_new = key not in self._origins or self._info(key).shape != shape
        if is_new and key.endswith("weight") and key not in (self._head, self._embedding):
            self._describe_head(key, shape)
        if _LABEL_HEAD.fullmatch(key) and (labels := self._adapter.labels(shape[0])):
            self._name_outputs(labels)
        self._origins[key] = self._adapter.tensors, adapter_key

    def _name_outputs(self, labels: list[str]) -> None:
        self._changes["id2label"] = {str(at): label for at, label in enumerate(labels)}
        self._changes["label2id"] = {label: at for at, label in enumerate(labels)}

    def _may_be_new(self, key: str) -> bool:
        """A head may be. A weight inside a layer is one that the base stores in another way."""
        return self._is_copy(key) and (not _IN_A_LAYER.search(key) or bool(TASK_HEAD.match(key)))

    def _describe_head(self, key: str, shape: tuple[int, ...]) -> None:
        task = TASK_CLASSES.get(str(self._adapter.config.get("task_type")))
        stems = [re.sub(r"(For[A-Z]\w*|LMHeadModel|Model)$", "", name) for name in self._model.architectures]
        if task and stems:
            self._changes["architectures"] = [stems[0] + task]
            is_pooled = task == TASK_CLASSES["SEQ_CLS"] and self._config.get("model_type") in _POOLED_MODELS
            if is_pooled and not any("pooler" in name for name in (*self._infos, *self._whole)):
                self._risks.append(
                    "the head was trained on a random pooler, which neither the base nor the adapter holds; "
                    "train it with modules_to_save=['pooler']"
                )
            if _LABEL_HEAD.fullmatch(key) and shape[0] != len(self._config.get("id2label") or ()):
                self._name_outputs([f"LABEL_{number}" for number in range(shape[0])])
        elif self._config:
            self._risks.append(
                f"the adapter brings {key!r} of shape {shape}, which the base's config cannot describe"
            )

    def _orientations(self) -> dict[str, bool]:
        """Whether each weight takes the transposed product. Its shape tells, unless it is square."""
        found, square = dict[str, bool](), []
        matrices = {
            key: module_factors for key, module_factors in self._modules.items() if not module_factors.experts
        }
        for key, factors in matrices.items():
            if key not in self._origins:
                module = key.removesuffix("weight")
                is_attention = any(
                    name.endswith(f"{module}in_proj_weight".partition(".")[2]) for name in self._infos
                )
                what = (
                    "is a MultiheadAttention, which is not folded"
                    if is_attention
                    else f"matches nothing in {self._base.name}; ops.rename can align their names"
                )
                raise (UnsupportedError if is_attention else BundleError)(
                    f"the adapter's {factors.down!r} {what}"
                )
            shape = self._info(key).shape
            down, up = (self._adapter.tensors.info(name).shape for name in factors[:2])
            product = (*up[:1], *down[1:]) if len(up) > 1 and math.prod(up[1:]) == down[0] else None
            fits = product == shape and not factors.is_embedding, len(shape) == 2 and product == shape[::-1]
            if not any(fits):
                grouped = "; grouped convolutions are not folded" if len(shape) > 2 else ""
                raise BundleError(
                    f"the adapter's factors {up} and {down} do not make {key!r}, which is {shape}{grouped}"
                )
            found[key] = fits[1]
            if all(fits):
                square.append(key)
        flag = bool(self._adapter.config.get("fan_in_fan_out"))
        told = {
            found[key]
            for key, module_factors in matrices.items()
            if key not in square and not module_factors.is_embedding and len(self._info(key).shape) == 2
        }
        for key in square:
            if self._model.has_conv1d:
                found[key] = is_named_as_conv1d(key)
            elif self._model.type and (told == {False} or not (told or is_named_as_conv1d(key))):
                found[key] = False  # peft goes by the layer, whatever the flag says.
            elif told <= {flag}:
                found[key] = flag
            else:
                raise UnsupportedError(
                    f"{key!r} is square, and fan_in_fan_out disagrees with other weights, so its "
                    f"orientation is unknown; put the base's {CONFIG} beside it"
                )
        return found | self._experts.orientations(self._model)

    def _folded(self, key: str, factors: Factors, transposed: bool) -> dict[str, Recipe]:
        adapter, info = self._adapter.tensors, self._info(key)
        consulted: list[Operand] = [(adapter, name) for name in (*factors[:2], factors.magnitude) if name]
        if factors.magnitude:
            consulted.append(self._origins[key])
            if math.prod(adapter.info(factors.magnitude).shape) != info.shape[transposed]:
                raise BundleError(
                    f"the adapter's {factors.magnitude!r} does not have one value for each output of {key!r}"
                )
        update = Update(info, self._origins[key], self._read, factors, transposed)
        recipes = {key: Recipe(info, [self._origins[key]], update, consulted, stays_finite=True)}
        if factors.bias:
            bias = key.removesuffix("weight") + "bias"
            if bias not in self._origins or self._info(bias).shape != adapter.info(factors.bias).shape:
                raise UnsupportedError(
                    f"the adapter has lora_bias, but {self._base.name} has no such {bias!r} to add it to"
                )
            operands = [self._origins[bias], (adapter, factors.bias)]
            recipes[bias] = Recipe(
                self._info(bias), operands, WeightedSum(self._info(bias), (1, factors.scale))
            )
        return recipes
