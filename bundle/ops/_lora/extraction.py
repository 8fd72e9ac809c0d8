"""Makes a peft adapter from a fine-tune and its base."""

import json
import re
from collections import Counter
from collections.abc import Collection
from typing import Any

import numpy as np

from bundle._checkpoint.load import Input
from bundle._core import dtypes, region
from bundle._core.derived import Derived, Operand
from bundle._core.dtypes import Array
from bundle._core.errors import BundleError
from bundle._core.reporting import advance, listed
from bundle._core.source import Source
from bundle._core.tensors import Context, Tensors
from bundle._models import companions
from bundle._models.adapters import LABELS, TASK_CLASSES
from bundle._models.files import ADAPTER_CONFIG
from bundle._models.loaded_names import as_loaded, empty_model, linear_weights
from bundle._models.model import Model, align, is_named_as_conv1d
from bundle._models.names import EMBEDDING, HEAD, TASK_HEAD, is_recomputed
from bundle._state.memory import MemoryTensors
from bundle._storage import Options
from bundle.ops import _roles as roles
from bundle.ops._diff import unequal
from bundle.ops._hub import open_named

_PREFIX = "base_model.model."
_NOT_LINEAR = re.compile(r"(embed\w*|wte|wpe|shared|relative_attention_bias|norm\w*)\.weight$", re.IGNORECASE)
_FUSED = re.compile(r"\.experts\.(gate_up|down)_proj$")
_EXACT_SIZE, _OVERSAMPLING, _ITERATIONS = 1024, 16, 6
_CHUNK = 1 << 18


class Extracted(Source):
    """An adapter. `kept` gives the share of each update's squared norm that it holds, by the model's key."""

    kept: dict[str, float]


def extract_lora(tuned: Input, base: Input, *, rank: int, storage_options: Options = None) -> Extracted:
    """The best update of that rank for each linear layer. Any other tensor that has changed is kept whole."""
    if type(rank) is not int or rank < 1:
        raise ValueError(f"rank must be a positive whole number, not {rank!r}")
    new, old = open_named(tuned, storage_options), open_named(base, storage_options)
    stored = Model(new)
    if model := empty_model(stored):
        new, old = as_loaded(new, model), as_loaded(old, model)
    infos = dict(zip(new.keys(), new.infos(new.keys()), strict=True))
    aligned = align(infos, Model(old, stored.config))
    pairs = {
        key: base_key for key, base_key in aligned.items() if old.info(base_key).shape == infos[key].shape
    }
    if quantized := roles.quantized(infos) or roles.quantized(
        dict(zip(old.keys(), old.infos(old.keys()), strict=True))
    ):
        raise BundleError(
            f"these weights are quantized, so their differences mean nothing: {listed(quantized)}"
        )
    if 2 * len(pairs) < len(infos):
        raise BundleError(
            f"{new.name} was not tuned from {old.name}, which lacks "
            + listed([key for key in infos if key not in pairs])
        )
    before = Derived([old], {key: (old, base_key) for key, base_key in pairs.items()}, Context())
    factors, kept, is_transposed = dict[str, Array](), dict[str, float](), False
    linear = [key for key in pairs if _is_linear(key, infos[key].shape, infos[key].dtype_name)]
    is_classifier = _task_of(stored) in TASK_CLASSES
    if is_classifier:  # peft keeps such a head whole.
        linear = [key for key in linear if not TASK_HEAD.match(key)]
        pairs = {key: name for key, name in pairs.items() if not TASK_HEAD.match(key)}
    linear = sorted(linear_weights(model).intersection(linear)) if model else linear
    for key in linear:
        if (change := _change(new, before, key)).any():
            turns = stored.has_conv1d and is_named_as_conv1d(key)
            stem, is_transposed = _PREFIX + key.removesuffix("weight"), is_transposed or turns
            factors[f"{stem}lora_B.weight"], factors[f"{stem}lora_A.weight"], kept[key] = _best(
                change.T if turns else change, rank
            )
    targets = [key.removesuffix(".weight") for key in kept]
    fused = [key for key in pairs if _FUSED.search(key) and len(infos[key].shape) == 3]
    fused = fused if model and unequal(new, before, fused, ignores_dtype=True) else []
    for key in fused:
        # peft wraps a module once for each of its parameters, and the first is the innermost.
        stem = _PREFIX + key.rpartition(".")[0] + (".base_layer" if key.endswith("up_proj") else "")
        factors[f"{stem}.lora_B.weight"], factors[f"{stem}.lora_A.weight"], kept[key] = _best_of_experts(
            new, before, key, rank, stored.has_transposed_experts
        )
    others = [key for key in pairs if key not in {*linear, *fused}]
    whole = [
        key
        for key in (*unequal(new, before, others, ignores_dtype=True), *(k for k in infos if k not in pairs))
        if not is_recomputed(key, infos[key])
    ]
    if not factors:
        raise BundleError(
            f"no linear layer of {new.name} differs from the base's, so there is no LoRA to extract"
        )
    # peft wraps a module once for each adapted parameter. Its other tensors lie inside those wrappers.
    wrappers = Counter([*targets, *(key.rpartition(".")[0] for key in fused)])
    copies = _copied_modules(whole, Model(new, stored.config), wrappers)
    # A file leaves out a tied weight, so its module cannot be copied.
    unsaved = {key.rpartition(".")[0] for key in (model.state_dict() if model else ()) if key not in infos}
    copies = [name for name in copies if name not in unsaved and ".parametrizations." not in name]
    if is_classifier:
        copies = sorted({head[1] if (head := TASK_HEAD.match(f"{name}.")) else name for name in copies})
    whole += [key for key in infos if key.rpartition(".")[0] in copies and key not in whole]
    held = MemoryTensors(factors)
    origins: dict[str, Operand] = {key: (held, key) for key in factors}
    for key in whole:
        module, _, name = key.rpartition(".")
        path = f"{module}{'.base_layer' * wrappers[module]}.{name}" if module in wrappers else key
        origins[_PREFIX + path] = new, key
    settings: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": _task_of(stored),
        "base_model_name_or_path": base if isinstance(base, str) else None,
        "r": rank,
        "lora_alpha": rank,
        "target_modules": targets,
        **({"target_parameters": fused, "peft_version": "0.20.0"} if fused else {}),
        "modules_to_save": copies or None,
        "bias": "lora_only" if any(key.rpartition(".")[0] in targets for key in whole) else "none",
        "fan_in_fan_out": is_transposed,
        "inference_mode": True,
    }
    files = {ADAPTER_CONFIG: json.dumps(settings, indent=2).encode() + b"\n"}
    if folder := companions.origin(new.context):
        files |= companions.tokenizer_files(folder)
    old.close()
    labels = stored.config.get("id2label") if is_classifier else None
    context = Context(files=files, metadata={"format": "pt", LABELS: json.dumps(labels)} if labels else {})
    result = Extracted(Derived([held, new], origins, context, omitted={}))
    result.kept = kept | dict.fromkeys(whole, 1.0)
    return result


def _task_of(model: Model) -> str | None:
    if model.is_causal:
        return "CAUSAL_LM"
    names = " ".join(model.architectures)
    return next((task for task, ending in TASK_CLASSES.items() if ending in names), None)


def _is_linear(key: str, shape: tuple[int, ...], dtype_name: str) -> bool:
    is_matrix = len(shape) == 2 and key.endswith(".weight") and dtypes.BY_NAME[dtype_name].family == "float"
    return is_matrix and not (_NOT_LINEAR.search(key) or HEAD.fullmatch(key))


def _copied_modules(whole: list[str], model: Model, adapted: Collection[str]) -> list[str]:
    """The modules that peft can keep a copy of. Any other whole tensor is loaded over the base's own."""
    keys = model.tensors.keys()
    parents = {key.rsplit(".", depth)[0] for key in keys for depth in range(2, key.count(".") + 1)}
    tied = {
        key.rpartition(".")[0]
        for key in whole
        if (key == model.embedding or EMBEDDING.fullmatch(key) or HEAD.fullmatch(key)) and model.is_tied
    }
    return sorted({key.rpartition(".")[0] for key in whole} - parents - tied - {"", *adapted})


def _change(new: Tensors, old: Tensors, key: str) -> Array:
    change = np.empty((info := new.info(key)).shape, np.float32)
    for box, a, b in zip(
        region.chunks(region.whole(info.shape), _CHUNK),
        new.stream(key, _CHUNK),
        old.stream(key, _CHUNK),
        strict=True,
    ):
        change[region.index(box)] = part = a.astype(np.float64) - b.astype(np.float64)
        if not np.isfinite(part).all():
            raise BundleError(f"the update of {key!r} is not finite")
    advance(info.nbytes)
    return change


def _best_of_experts(
    new: Tensors, old: Tensors, key: str, rank: int, is_transposed: bool
) -> tuple[Array, Array, float]:
    """peft stacks the first factors by expert, and interleaves the second ones."""
    (count, *shape), found = new.info(key).shape, []
    for number in range(count):
        box = ((number, number + 1), *region.whole(tuple(shape)))
        tuned, base = (source.read([(key, box, None)])[0][0].astype(np.float32) for source in (new, old))
        change = (tuned - base).T if is_transposed else tuned - base
        found.append((*_best(change, rank), float(np.square(change, dtype=np.float64).sum())))
    ups, downs, shares, sizes = zip(*found, strict=True)
    kept = float(np.average(shares, weights=sizes)) if any(sizes) else 1.0
    return np.stack(ups, axis=2).reshape(len(ups[0]), -1), np.concatenate(downs), kept


def _best(change: Array, rank: int) -> tuple[Array, Array, float]:
    """The two factors, and the share of the squared norm that their product keeps."""
    basis = None
    if min(change.shape) > max(
        _EXACT_SIZE, 2 * (rank + _OVERSAMPLING)
    ):  # Subspace iteration finds the main directions.
        basis = change @ np.random.default_rng(0).standard_normal(
            (change.shape[1], rank + _OVERSAMPLING), np.float32
        )
        for _ in range(_ITERATIONS):
            basis = change @ np.linalg.qr(change.T @ np.linalg.qr(basis)[0])[0]
        basis = np.linalg.qr(basis)[0]
    left, values, right = np.linalg.svd(change if basis is None else basis.T @ change, full_matrices=False)
    left, values, right = (
        left[:, :rank] if basis is None else basis @ left[:, :rank],
        values[:rank],
        right[:rank],
    )
    roots, spare = np.sqrt(values), rank - len(values)
    up, down = (
        np.pad(left * roots, ((0, 0), (0, spare))),
        np.pad(roots[:, np.newaxis] * right, ((0, spare), (0, 0))),
    )
    total = np.einsum("ij,ij->i", change, change).sum(dtype=np.float64)
    return up, down, min(1.0, float(np.square(values, dtype=np.float64).sum() / total)) if total else 1.0
