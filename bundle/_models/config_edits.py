"""Keeps a model's config true to its edited weights, and says where that cannot be done."""

import copy
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from bundle._core import dtypes
from bundle._core.derived import stored_key
from bundle._core.reporting import listed, risk
from bundle._core.tensors import TensorInfo, Tensors
from bundle._models.layers import IN_STACK, Config, layer_counts, sections
from bundle._models.loaded_names import misfits
from bundle._models.model import Model
from bundle._models.names import OF_LANGUAGE_HEAD, is_recomputed

_DTYPE_FIELDS = ("dtype", "torch_dtype")
_LAYER_NUMBERS = re.compile(
    r"(mlp_only|cross_attention|moe|index|kv_source|rope_scaling|subsample|cat_hidden|look_\w+)_layers"
    r"|\w*(layers?|attn|block)_(ids|idxs?|indices|indexes)|global_attention_blocks"
)
_TOWERS = (("decoder",), ("vision", "visual"), ("audio",))


def edited_config(original: Config, tensors: Tensors, old: Tensors | None) -> Config:
    """`old` has the weights that the original describes, if those are known."""
    config, changes = copy.deepcopy(original), dict(tensors.context.config)
    config.pop("transformers_weights", None)  # The new weights have the usual name.
    infos, dtype = _infos(tensors), changes.pop("dtype", None)
    config |= changes
    if old is not None and not config.keys().isdisjoint(("model_type", "architectures", "_class_name")):
        olds = _infos(old)
        dtype = dtype or (main if (main := _main_dtype(infos)) != _main_dtype(olds) else None)
        origins = {key: old_key if (old_key := stored_key(tensors, key)) in olds else key for key in infos}
        if moved := [
            key
            for key, old_key in origins.items()
            if old_key not in infos and not _still_loads(old_key, key, config)
        ]:
            risk(
                f"the model's class does not know the new names {listed(moved)}, and would load random "
                "values in their place; write them to a file, not to a model folder"
            )
        restacked = _count_layers(config, origins, olds)
        _expect_same_tensors(config, original, infos, origins, Model(old, config), restacked)
        if restacked:
            _expect_to_load(Model(tensors, config), Model(old, original))
    if dtype:
        for _, section in sections(config):
            section.update({field: dtype for field in _DTYPE_FIELDS if field in section})
        if config.keys().isdisjoint(_DTYPE_FIELDS):
            config.update(dict.fromkeys(_DTYPE_FIELDS, dtype))
    return config


def _expect_to_load(new: Model, old: Model) -> None:
    """A model's code may treat a layer by its position, which only transformers itself can tell."""
    try:
        known = misfits(old)
    except Exception:  # A model's code may raise anything. If it rejects the old one, it can judge nothing.
        return
    try:
        found = (misfits(new) or set()) - (known or set())
    except Exception as error:
        risk(f"transformers rejects the config for the new layers: {error}")
        return
    if found:
        risk(f"with the layers in this order, these would not load: {listed(sorted(found))}")


def is_dtype_only(old: Config, new: Config) -> bool:
    """Whether two configs differ in nothing but the dtype to load in."""

    def without_dtype(config: Config) -> Config:
        return {
            k: without_dtype(v) if type(v) is dict else v for k, v in config.items() if k not in _DTYPE_FIELDS
        }

    return without_dtype(old) == without_dtype(new)


def _infos(tensors: Tensors) -> dict[str, TensorInfo]:
    return dict(zip(keys := tensors.keys(), tensors.infos(keys), strict=True))


def _main_dtype(infos: Mapping[str, TensorInfo]) -> str | None:
    sizes = Counter[str]()
    for info in infos.values():
        if (dtype := dtypes.BY_NAME[info.dtype_name]).family == "float" and dtype.itemsize > 1:
            sizes[dtype.name] += info.nbytes
    return max(sizes, key=sizes.__getitem__, default=None)


def _stacks(keys: Iterable[str]) -> dict[str, set[int]]:
    stacks = defaultdict[str, set[int]](set)
    for match in filter(None, map(IN_STACK.fullmatch, keys)):
        stacks[match["stack"]].add(int(match["number"]))
    return stacks


def _tower(name: str) -> list[bool]:
    return [any(word in name for word in words) for words in _TOWERS]


def _still_loads(old: str, new: str, config: Config) -> bool:
    """A layer may be renumbered, a wrapper's name may go, and transformers adds or drops its own prefix."""
    if old == new:
        return True
    before, after = (re.sub(r"(?<![^.])\d+(?![^.])", "0", key).split(".") for key in (old, new))
    before = [step for step in before if step not in ("module", "_orig_mod")]
    is_prefixed = after[0] in ("model", "transformer", config.get("model_type")) and after[1:] == before
    return is_prefixed or after in (before, before[1:])


def _follow_layers(section: Config, sources: list[int], count: int) -> None:
    """`sources` has the old number of each new layer."""
    if section.get("out_indices") == [count]:  # A backbone gives its last layer by default.
        for field in ("stage_names", "out_features", "out_indices"):
            section.pop(field, None)
    for field, values in section.items():
        if type(values) is list and _LAYER_NUMBERS.fullmatch(field):
            section[field] = [at for at, source in enumerate(sources) if source in values]
        elif type(values) is list and len(values) == count and re.search("layer|block|pattern", field):
            section[field] = [values[min(source, count - 1)] for source in sources]
        elif field == "first_k_dense_replace" and type(values) is int:
            section[field] = sum(source < values for source in sources)
            if any(source >= values for source in sources[: section[field]]):
                risk(f"the config's {field} needs the dense layers to come before all the others")


def _count_layers(config: Config, origins: Mapping[str, str], olds: Iterable[str]) -> dict[str, set[int]]:
    """Updates the count of each stack of layers that has changed. Returns their new numbers, by old name."""
    before, changed = _stacks(olds), {}
    matches = ((IN_STACK.fullmatch(key), IN_STACK.fullmatch(old)) for key, old in origins.items())
    pairs = [(new, old) for new, old in matches if new and old]
    counts = layer_counts(config)
    for stack, old_stack in {new["stack"]: old["stack"] for new, old in pairs}.items():
        sources = {int(new["number"]): int(old["number"]) for new, old in pairs if new["stack"] == stack}
        if old_stack not in before or sources == {number: number for number in before[old_stack]}:
            continue
        numbers = set(sources)
        changed[old_stack], count = numbers, len(before[old_stack])
        fields = [field for field in counts if field[3] == count]
        fields = [field for field in fields if len(fields) == 1 or _tower(field[0]) == _tower(old_stack)]
        if numbers != set(range(len(numbers))):
            risk(
                f"the layers of {stack!r} are numbered {listed(sorted(numbers), 20)}; "
                "rename them to count from 0"
            )
        elif len(fields) != 1:
            risk(
                f"{stack!r} now has {len(numbers)} layers, not {count}, "
                "and no one field of the config counts them"
            )
        else:
            _, section, name, _ = fields[0]
            section[name] = len(numbers)
            _follow_layers(section, [sources[at] for at in range(len(numbers))], count)
    return changed


def _expect_same_tensors(
    config: Config,
    original: Config,
    infos: Mapping[str, TensorInfo],
    origins: Mapping[str, str],
    old_model: Model,
    restacked: Mapping[str, set[int]],
) -> None:
    kept, olds = set(origins.values()), _infos(old_model.tensors)
    kept_layers = _stacks(kept)
    has_new_class = config.get("architectures") != original.get("architectures")
    missing = [
        key
        for key in olds
        if key not in kept and key not in infos and not is_recomputed(key, olds[key])
        if not old_model.is_spare_head(key)
        if not (has_new_class and OF_LANGUAGE_HEAD.match(key))
        if not (
            (m := IN_STACK.fullmatch(key))
            and m["stack"] in restacked
            and int(m["number"]) not in kept_layers[m["stack"]]
        )
    ]
    if missing:
        risk(
            f"the config describes {listed(missing)}, which would be left out, and so load as random values; "
            "keep or --rename them, or write to a file"
        )
    resized = {
        key: (old.shape, info.shape)
        for key, info in infos.items()
        if (old := olds.get(origins[key])) and old.shape != info.shape
    }
    if "id2label" in config and config["id2label"] != original.get("id2label"):
        resized = {
            key: shapes for key, shapes in resized.items() if shapes[1][:1] != (len(config["id2label"]),)
        }
    for (_, section), (_, before) in zip(sections(config), sections(original), strict=False):
        rows = {
            k: new[0]
            for k, (old, new) in resized.items()
            if old[:1] == (before.get("vocab_size"),) and new and old[1:] == new[1:]
        }
        if len(set(rows.values())) == 1:
            section["vocab_size"] = rows.popitem()[1]
            resized = {
                k: s
                for k, s in resized.items()
                if (s[0][:1], s[1][:1]) != ((before["vocab_size"],), (section["vocab_size"],))
            }
    if resized:
        risk(f"the config gives other shapes to {listed(list(resized))}")
