"""A recipe as it is written, checked for its shape and its spelling."""

import math
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

from bundle._core import dtypes
from bundle._core.reporting import unknown
from bundle.ops._merging.methods import METHODS

# Published recipes carry these, or parameters that their method does not use, to no effect.
_IDLE = {
    "int8_mask", "embed_slerp", "name", "random_seed", "seed", "lazy_unpickle", "low_cpu_memory",
    "allow_crimes", "trust_remote_code", "copy_tokenizer", "out_shard_size", "eps", "r", "alpha",
    "low_cpu_mem_usage", "rescale_factor", "tokenizer_source", "dtype", "out_dtype", "chat_template",
}  # fmt: skip
PARAMETERS = {name for method in METHODS.values() for name in (*method.each, *method.shared)}
_TOP = (
    "merge_method", "models", "slices", "modules", "base_model", "parameters", "dtype", "out_dtype",
    "chat_template", "tokenizer", "tokenizer_source",
)  # fmt: skip
_OF_RESULT = ("dtype", "out_dtype", "tokenizer_source", "chat_template")
_NESTED = ("models", "slices", "modules", "parameters")
_DTYPES = {
    **dtypes.SHORT_NAMES,
    "float16": "float16",
    "half": "float16",
    "bfloat16": "bfloat16",
    "float32": "float32",
    "float": "float32",
    "float64": "float64",
}


class Rule(NamedTuple):
    filter: str
    gradient: list[float | bool]


Parameters = Mapping[str, list[Rule]]


class Member(NamedTuple):
    model: str
    layers: range | None  # None for all of them.
    parameters: Parameters


class Slice(NamedTuple):
    label: str
    members: list[Member]
    base: str | None
    levels: list[Parameters]  # Its own, its module's and the recipe's.


class Document(NamedTuple):
    method: str
    modules: dict[str | None, list[Slice]]  # Under None, the whole model's.
    base: str | None
    dtype: str | None
    out_dtype: str | None
    tokenizer: Mapping[str, Any] | None
    chat_template: str | None

    def slices(self) -> Iterator[Slice]:
        return (layer_slice for slices in self.modules.values() for layer_slice in slices)


def fields_of(node: Any, known: Collection[str], where: str, idle: Collection[str] = ()) -> dict[str, Any]:
    if not isinstance(node, Mapping):
        raise ValueError(f"{where} must be a mapping with keys such as {next(iter(known))}, not {node!r:.80}")
    for name in node:
        if str(name).startswith(("_", ".", "x-")):  # It holds an anchor.
            continue
        if name in PARAMETERS and name not in (*known, *idle):
            raise ValueError(f"{where}: {name} has no effect here; put it under `parameters`")
        if name not in (*known, *idle):
            raise ValueError(f"{where}: {unknown('key', name, known)}")
    return {name: value for name, value in node.items() if value is not None and name in (*known, *idle)}


def _entries(node: Any, where: str) -> Iterator[tuple[Any, str]]:
    if not isinstance(node, list | tuple) or not node:
        raise ValueError(f"{where} must be a list that is not empty")
    return ((entry, f"{where} {number}") for number, entry in enumerate(node, 1))


def model_name(node: Any, where: str) -> str:
    if isinstance(node, Mapping):  # As mergekit writes a recipe back.
        if "path" in node:
            return "@".join(map(str, fields_of(node, ("path", "revision"), where).values()))
        fields = fields_of(node, ("model", "lora"), where)
        return "+".join(model_name(fields.get(name), where) for name in ("model", "lora") if name in fields)
    if not isinstance(node, str | os.PathLike) or not os.fspath(node):
        raise ValueError(f"{where} must name a folder or a model on the hub, not {node!r}")
    return os.fspath(node).rstrip("/")


def _gradient(node: Any, where: str) -> list[float | bool]:
    try:
        values = [
            value if type(value) is bool else float(value)
            for value in (node if isinstance(node, list | tuple) else [node])
        ]
    except (TypeError, ValueError):
        values = []
    if not (values and all(map(math.isfinite, values))):
        raise ValueError(
            f"{where} must be a number, true or false, or a list of numbers or of filters, not {node!r:.80}"
        )
    return values


def _parameters(node: Any, where: str) -> Parameters:
    found = {}
    for name, value in fields_of(
        {} if node is None else node, sorted(PARAMETERS), f"{where}: parameters", _IDLE
    ).items():
        if name not in PARAMETERS:
            continue
        here, value = f"{where}: {name}", [value] if isinstance(value, Mapping) else value
        if not (isinstance(value, list | tuple) and any(isinstance(entry, Mapping) for entry in value)):
            found[name] = [Rule("*", _gradient(value, here))]
            continue
        rules = [fields_of(entry, ("filter", "value"), here) for entry in value]
        found[name] = [
            Rule(str(rule.get("filter", "*")), _gradient(rule.get("value"), here)) for rule in rules
        ]
        if any(rule.filter == "*" for rule in found[name][:-1]):
            raise ValueError(f"{here}: the entry with no filter takes every tensor, so put it last")
    return found


def _member(node: Any, where: str, is_sliced: bool) -> Member:
    fields = fields_of(
        {"model": node} if isinstance(node, str) else node,
        ("model", "parameters", "layer_range"),
        where,
        _IDLE,
    )
    layers = None
    match fields.get("layer_range") if is_sliced else []:
        case [int(first), int(stop)] if 0 <= first <= stop:
            layers = range(first, stop)
        case other if is_sliced:
            raise ValueError(f"{where}: layer_range must be [first, stop], as in [0, 32], not {other!r}")
    return Member(
        model_name(fields.get("model"), f"{where}: model"),
        layers,
        _parameters(fields.get("parameters"), where),
    )


def _slices(fields: Mapping[str, Any], base: str | None, levels: list[Parameters], where: str) -> list[Slice]:
    if "models" in fields:
        members = [
            _member(entry, label, False) for entry, label in _entries(fields["models"], f"{where}: model")
        ]
        if base is not None and base not in (member.model for member in members):
            members.append(Member(base, None, {}))
        return [Slice(where, members, base, levels)]
    found = []
    for node, label in _entries(fields["slices"], f"{where}: slice"):
        slice_fields = fields_of(node, ("sources", "parameters", "base_model"), label, _IDLE)
        members = [
            _member(source, at, True)
            for source, at in _entries(slice_fields.get("sources"), f"{label}, source")
        ]
        if len({len(member.layers or ()) for member in members}) > 1:
            raise ValueError(f"{label}: its sources' ranges must have one length")
        origin = model_name(slice_fields["base_model"], label) if "base_model" in slice_fields else base
        found.append(
            Slice(label, members, origin, [_parameters(slice_fields.get("parameters"), label), *levels])
        )
    return found


def _one_of(fields: Mapping[str, Any], names: tuple[str, ...], where: str) -> None:
    if sum(name in fields for name in names) != 1:
        raise ValueError(f"{where} needs exactly one of {', '.join(names)}")


def _dtype(name: Any, where: str) -> str | None:
    if name is not None and str(name).removeprefix("torch.") not in _DTYPES:
        raise ValueError(f"{where}: {unknown('dtype', name, _DTYPES)}")
    return name and _DTYPES[name.removeprefix("torch.")]


def parse(node: Any, where: str) -> Document:
    fields = fields_of(node, _TOP, where, _IDLE | PARAMETERS)
    if (method := fields.get("merge_method")) not in list(METHODS):
        raise ValueError(f"{where}: {unknown('merge_method', method, METHODS)}")
    _one_of(fields, ("models", "slices", "modules"), where)
    base = model_name(fields["base_model"], f"{where}: base_model") if "base_model" in fields else None
    levels, modules = [_parameters(fields.get("parameters"), where)], dict[str | None, list[Slice]]()
    if "modules" not in fields:
        modules[None] = _slices(fields, base, levels, where)
    elif not isinstance(fields["modules"], Mapping) or not fields["modules"]:
        raise ValueError(f"{where}: modules must be a mapping from each tower's name to its models or slices")
    for name, module in fields.get("modules", {}).items():
        module_fields = fields_of(
            module, ("models", "slices", "parameters"), label := f"{where}: module {name}"
        )
        _one_of(module_fields, ("models", "slices"), label)
        modules[str(name)] = _slices(
            module_fields, base, [_parameters(module_fields.get("parameters"), label), *levels], label
        )
    if "tokenizer" in fields and "tokenizer_source" in fields:
        raise ValueError(f"{where} may have tokenizer or tokenizer_source, but not both")
    tokenizer = (
        {"source": fields["tokenizer_source"]} if "tokenizer_source" in fields else fields.get("tokenizer")
    )
    if tokenizer is not None:
        tokenizer = fields_of(tokenizer, ("source", "tokens", "pad_to_multiple_of"), f"{where}: tokenizer")
    template = str(fields["chat_template"]) if "chat_template" in fields else None
    dtype, out_dtype = (_dtype(fields.get(name), where) for name in ("dtype", "out_dtype"))
    _expect_in_effect(fields, fields, where)
    return Document(str(method), modules, base, dtype, out_dtype, tokenizer, template)


def with_one_name_each(document: Document, identity: Callable[[str], str]) -> Document:
    """A model that is spelt in two ways gets its first spelling, so that a base never counts twice."""
    spellings: dict[str, str] = {}

    def first(name: str) -> str:
        return spellings.setdefault(identity(name), name)

    def respelt(part: Slice) -> Slice:
        members = [member._replace(model=first(member.model)) for member in part.members]
        is_added_base = part.members[-1] == Member(part.base or "", None, {})
        if is_added_base and members[-1].model in (member.model for member in members[:-1]):
            members.pop()
        return part._replace(members=members, base=part.base and first(part.base))

    base = document.base and first(document.base)
    modules = {name: list(map(respelt, slices)) for name, slices in document.modules.items()}
    return document._replace(base=base, modules=modules)


def _expect_in_effect(node: Any, top: Mapping[str, Any], where: str, is_top: bool = True) -> None:
    """A setting at the wrong depth is harmless only if it says what holds anyway."""
    method, parameters = METHODS[top["merge_method"]], top.get("parameters") or {}
    defaults = {**method.each, **method.shared}
    for name, value in node.items() if isinstance(node, Mapping) else enumerate(node):
        if is_top and name in defaults and value not in (None, parameters.get(name, defaults[name])):
            raise ValueError(f"{where}: `{name}: {value}` has no effect here; indent it under `parameters`")
        if not is_top and name in _OF_RESULT and value not in (None, top.get(name)):
            raise ValueError(f"{where}: `{name}: {value}` has no effect here; put it at the top, unindented")
        if isinstance(value, Mapping | list | tuple) and (not is_top or name in _NESTED):
            _expect_in_effect(value, top, where, False)


def resolved(name: str, default: Any, levels: list[Parameters], key: str, place: float) -> Any:
    """A parameter's value for a tensor, at that fraction of the way through its slice."""
    rules = (rule for level in levels for rule in level.get(name, ()))
    if (rule := next((rule for rule in rules if matches(rule.filter, key)), None)) is None:
        return default
    at, share = divmod(place * (len(rule.gradient) - 1), 1)
    low, high = rule.gradient[int(at)], rule.gradient[min(int(at) + 1, len(rule.gradient) - 1)]
    value = low if type(low) is bool or not share else (1 - share) * low + share * high
    return bool(value) if type(default) is bool else float(value)


def matches(text: str, key: str) -> bool:
    """A mixture's files and its modules have different names for the part that holds the experts."""
    return text == "*" or text in key or text in key.replace(".block_sparse_moe.", ".mlp.")
