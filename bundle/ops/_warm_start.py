"""Decides what becomes of each of a model's tensors, and then fills it as any template is filled."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import filterfalse
from typing import Any

from bundle._checkpoint.load import Input
from bundle._checkpoint.save import risks_of_reading
from bundle._core import dtypes, region
from bundle._core.batching import collector_paused
from bundle._core.derived import Chunk, Derived, Operand, Recipe
from bundle._core.dtypes import Array
from bundle._core.errors import MismatchError, RiskError
from bundle._core.reporting import bullets, listed, listening, on_notice
from bundle._core.roles import OF_MODEL
from bundle._core.tensors import Context, TensorInfo, Tensors, Tree
from bundle._frameworks import Adapter, adapter_for
from bundle._models import libraries
from bundle._models.experts import with_experts_joined
from bundle._models.fused import fused_in, with_parts_apart
from bundle._models.wrappers import aligned, steps_of
from bundle._state import tree as trees
from bundle._state.capture import Captured
from bundle._state.graph.variables import Variables, is_seed
from bundle._state.names import GRAPH_ENDING
from bundle._state.record import ATTRIBUTES, OBJECT_GRAPH_KEY, RANKS_KEY
from bundle._state.restore import restore
from bundle._state.restore.leeway import Patterns
from bundle._state.tree import Leaf, Path
from bundle._storage import Options
from bundle.ops import _roles as roles
from bundle.ops._cast import FLOATS, Conversion
from bundle.ops._hub import open_named
from bundle.ops._learned import learned_in, saved_lists
from bundle.ops._rename import rename_each
from bundle.ops._select import matching
from bundle.ops._strip import stripped

Rules = list[tuple[str, str]]
_WIDE = ("bfloat16", "float32", "float64")


@dataclass(frozen=True)
class WarmStart:
    filled: list[str]
    fresh: list[str]
    grown: list[str]
    unused: list[str]  # The source's keys. The other lists have the model's.
    state: Any


class _Model(Captured):
    """Only its names and shapes are wanted, so a tensor need not have values."""

    name = "the model"

    def _leaf(self, path: Path, tensor: Any, found: Adapter, kind: str | None = None) -> Leaf:
        return super()._leaf(path, tensor, found, "numpy")

    def keep_weights(self) -> None:
        """An optimizer's state, the metrics, the seeds and the tables are the new run's own."""
        others = [key for key, (_, role) in self.variables.items() if role and role not in OF_MODEL]
        if self.links:
            others += [key for key in self.tensors if is_seed(key) or ATTRIBUTES in key]
        for key in set(others):
            del self.tensors[key], self.infos[key]


def warm_start(
    source: Input,
    model: Any,
    *,
    rename: Mapping[str, str] | Iterable[tuple[str, str]] = (),
    fresh: Patterns = (),
    grow: Patterns = (),
    storage_options: Options = None,
) -> WarmStart:
    """Fill a model from any checkpoint, whatever wrappers or floating-point types either side has.

    `fresh` names what may stay as it is, and `grow` what may have another size than was saved.
    """
    with ExitStack() as closing:
        tensors = open_named(source, storage_options)
        if not isinstance(source, Mapping):
            closing.enter_context(tensors)
        closing.enter_context(collector_paused(len(tensors.keys())))
        with listening(on_notice, lambda _: None):  # Whatever stays unfilled here has been judged already.
            rules = list(rename.items() if isinstance(rename, Mapping) else rename)
            name_rules = _rules_for_names(tensors, rules)
            rules = [rule for rule in rules if rule not in name_rules]
            plan = _Plan(rename_each([tensors], rules, False)[0] if rules else tensors, model, name_rules)
            plan.judge(
                *([patterns] if isinstance(patterns, str) else list(patterns) for patterns in (fresh, grow))
            )
            state = restore(plan.checkpoint(), None, model, strict=False, verify_first=True)
    return WarmStart(plan.listed("filled"), plan.listed("fresh"), plan.listed("grown"), plan.unused(), state)


def _expect_same_words(source: Tensors, root: Any) -> None:
    """A vocabulary may grow at its end. Any other change gives the saved rows to other words."""
    saved = saved_lists(source)
    if saved:
        for values in learned_in(root):
            if not any(all(a == b for a, b in zip(values, old, strict=False)) for old in saved):
                raise MismatchError(
                    f"the model's vocabulary or bins {listed(list(values), 4)} are not those of "
                    f"{source.name}; put the rows in the new order with ops.update, and drop the old "
                    "list with ops.select(source, exclude='*LEARNED*')"
                )


def _rules_for_names(source: Tensors, rules: Rules) -> Rules:
    """The rules that match no key, but a variable's own name."""
    idle = [rule for rule in rules if not any(re.search(rule[0], key) for key in source.keys())]
    variables = Variables(source)
    names = list(map(variables.name, variables.known())) if idle else []
    return [rule for rule in idle if any(_renamed(name, [rule]) != name for name in names)]


def _renamed(name: str, rules: Rules) -> str:
    """A saved name may start with its model's, which a rule need not spell."""
    for old, new in rules:
        model, slash, rest = name.partition("/")
        name = re.sub(old, new, name) if re.search(old, name) else model + slash + re.sub(old, new, rest)
    return name


class _Plan:
    def __init__(self, source: Tensors, model: Any, name_rules: Rules) -> None:
        if any(getattr(parameter, "is_meta", False) for parameter in getattr(model, "parameters", list)()):
            raise ValueError("the model is on the meta device, so it has no memory; call its to_empty first")
        self._model = _Model(model)
        self._model.keep_weights()
        _expect_same_words(source, self._model.root)
        if any(key.endswith("experts.gate_up_proj") for key in self._model.infos):
            source = with_experts_joined(source)
        source = with_parts_apart(source, fused_in(source, model))
        self._source, self._labels = source, libraries.keras_names(model, self._model.tensors)
        self._keys = [
            key for key in source.keys() if key != OBJECT_GRAPH_KEY and not key.startswith(RANKS_KEY)
        ]
        self._saved = dict(zip(self._keys, source.infos(self._keys), strict=True))
        infos, (adapter, config) = self._model.infos, libraries.active_adapter(model)
        self._is_adapter = libraries.is_adapter(source, config)
        variables = Variables(source)
        described = {key: variables[key] for key in variables.known()}
        weights = {key for key in self._keys if key in described and described[key].role in OF_MODEL}
        if len(described) < len(self._keys):
            weights |= set(stripped(source).keys()).intersection(self._keys).difference(described)

        def paired(names: Mapping[str, str], keys: Mapping[str, str]) -> dict[str, str]:
            """`names` gives the model's tensors a name each, and `keys` gives the source's key for a name."""
            wanted = {key: (steps_of(name, adapter), infos[key].shape) for key, name in names.items()}
            shapes = {name: self._saved[key].shape for name, key in keys.items()}
            found = aligned(wanted, shapes, {name for name, key in keys.items() if key in weights}, adapter)
            return {key: keys[name] for key, name in found.items()}

        taken = [key for key in self._keys if key in weights or key not in described]
        keys, homes = {key: key for key in taken}, {variables.home(key): key for key in taken}
        own_keys, *namings = libraries.namings(model, self._model.tensors)
        by_key, others = paired(own_keys, homes), [paired(names, keys) for names in namings]
        uses = Counter(described[key].name for key in taken if key in described)
        named = {
            _renamed(name, name_rules): key
            for key in taken
            if key in described and (name := described[key].name) and uses[name] == 1
        }
        if self._labels and named:
            others.append(paired(libraries.keras_names(model, self._model.tensors, True), named))
            if self._differs_in_layers(by_key, weights) or libraries.contradicts(
                model, self._labels, others[-1], by_key
            ):
                by_key = {}
        self._pairs = max((*others[::-1], by_key), key=len)
        if self._labels and self._pairs is by_key and self._differs_in_layers(by_key, weights):
            raise MismatchError(
                f"{source.name} has a Keras model's weights by their order alone, and this model has other "
                "layers; restore it into the model that saved it, save again, and start from that step"
            )
        self._pairs = libraries.tied_head(source, infos, self._pairs) | self._pairs
        # An adapter leaves the base, and any other adapter, as they are.
        self._base = {key for key in infos if self._is_adapter and adapter not in key.split(".")}
        self._pairs = {
            k: v for k, v in self._pairs.items() if not (k in self._base and ".original_module." in k)
        }
        self._fates: dict[str, str] = {}

    def _differs_in_layers(self, pairs: Mapping[str, str], weights: set[str]) -> bool:
        """By their order alone, one layer more or less would shift all the others."""
        used = {pairs[key] for key in self._labels if key in pairs}
        starts = (saved.removesuffix(GRAPH_ENDING).removesuffix(key) for key, saved in pairs.items())
        model = min(starts, default="", key=len)
        spare = [
            key
            for key in weights - {*pairs.values()}
            if key.startswith(model) and self._saved[key].dtype_name in FLOATS and self._saved[key].shape
        ]
        return bool(used and (spare or not self._labels.keys() <= pairs.keys()))

    def _misfit(self, key: str, may_grow: bool) -> str | None:
        if key not in self._pairs:
            return "was not saved"
        present, saved = self._model.infos[key], self._saved[self._pairs[key]]
        if present.dtype_name != saved.dtype_name and not {present.dtype_name, saved.dtype_name} <= {*FLOATS}:
            return f"is {present.dtype_name}, but {saved.dtype_name} was saved"
        if present.shape != saved.shape and not (may_grow and len(present.shape) == len(saved.shape)):
            return f"has the shape {present.shape}, but {saved.shape} was saved"
        return None

    def judge(self, fresh: list[str], grow: list[str]) -> None:
        infos, ties = self._model.infos, defaultdict[Hashable, list[str]](list)
        named = {self._label(key): key for key in infos}
        may_stay, may_grow = (
            {named[label] for label in matching(patterns, named, self._model)}  # type: ignore[arg-type]
            for patterns in (fresh, grow)
        )
        for key, tensor in self._model.tensors.items():
            adapter = adapter_for(tensor)
            place = (
                adapter.place(tensor)
                if adapter and adapter.changes_in_place(tensor) and infos[key].nbytes
                else None
            )
            ties[(place, infos[key].dtype_name, infos[key].shape) if place else key].append(key)
        problems, candidates, found = dict[str, str](), self.unused(), dict(self._pairs)
        for keys in ties.values():  # What is said of one tied tensor holds for all.
            misfits = {key: self._misfit(key, not may_grow.isdisjoint(keys)) for key in keys}
            fitting = [key for key in keys if not misfits[key]]
            for key in filter(misfits.get, keys):
                self._pairs.pop(key, None)
            if fitting:
                is_grown = infos[fitting[0]].shape != self._saved[self._pairs[fitting[0]]].shape
                self._fates |= dict.fromkeys(keys, "grown" if is_grown else "filled")
            elif may_stay.isdisjoint(keys) and not (keys[0] in self._base and keys[0] not in found):
                problems |= {key: misfits[key] or "" for key in keys}
            else:
                self._fates |= dict.fromkeys(keys, "fresh")
        lost = self.unused() if self._is_adapter and not problems else []
        if lost := [key for key in lost if "lora_" in key]:
            raise MismatchError(
                f"the model has no place for {listed(lost)}; give its adapter the same target_modules"
            )
        if problems or not self._pairs:
            raise self._refusal(problems, found, candidates)
        infos, saved = self._model.infos, self._saved
        cast = {
            saved_key
            for key, saved_key in self._pairs.items()
            if infos[key].dtype_name != saved[saved_key].dtype_name
        }
        if codes := [key for key in roles.quantized(saved) if key in cast]:
            raise MismatchError(f"{listed(codes)} are quantized, and mean nothing without their scales")

    def _label(self, key: str) -> str:
        return self._labels.get(key, key)

    def _refusal(
        self, misfits: Mapping[str, str], pairs: Mapping[str, str], unused: list[str]
    ) -> MismatchError:
        problems, infos = {self._label(key): why for key, why in misfits.items()}, self._model.infos
        absent = [self._label(key) for key in misfits if key not in pairs]
        resized = [
            self._label(key)
            for key in misfits
            if key in pairs and infos[key].shape != self._saved[pairs[key]].shape
        ]
        advice = []
        if self._pairs:
            advice.append(f"to leave them as initialised, pass fresh={self._patterns(list(problems))}")
        if resized:
            advice.append(f"to copy what overlaps, pass grow={resized[:8]}")
        if unused and (absent or not problems):
            advice.append(f"to use the saved {listed(unused, 6)}, pass rename=")
        heading = f"{self._source.name} does not fill {'these' if problems else 'any'} tensors of the model:"
        message = "\n  ".join([bullets(heading, [f"{key} {why}" for key, why in problems.items()]), *advice])
        paths = (
            [(key,) for key in keys]
            for keys in (absent, unused, list(filterfalse(set(absent).__contains__, problems)))
        )
        return MismatchError(message, *paths)

    def _patterns(self, keys: list[str]) -> list[str]:
        """Few, and true of no other key."""
        others, found = {*map(self._label, self._model.infos)} - {*keys}, dict[str, None]()
        for key in keys:
            if len(found) < 8 and not any(fnmatchcase(key, pattern) for pattern in found):
                wider = ["*lora_*", *(f"{key[: at + 1]}*" for at, mark in enumerate(key) if mark in "./")]
                fitting = (
                    p
                    for p in wider
                    if fnmatchcase(key, p) and not any(fnmatchcase(other, p) for other in others)
                )
                found[next(fitting, key)] = None
        return list(found)

    def listed(self, fate: str) -> list[str]:
        return [self._label(key) for key in self._model.infos if self._fates[key] == fate]

    def unused(self) -> list[str]:
        used = set(self._pairs.values())
        return [key for key in self._keys if key not in used]

    def checkpoint(self) -> Tensors:
        """What the model itself would have saved, had it held these weights."""
        root: dict[Any, Any] = {}
        for path, leaf in trees.terminals(self._model.root):
            if type(leaf) is Leaf and leaf.key in self._pairs:
                branch = root
                for step in path[:-1]:
                    branch = branch.setdefault(step, {})
                branch[path[-1]] = leaf
        origins = {key: (self._source, saved) for key, saved in self._pairs.items()}
        cast = Derived([self._source], origins, Context(Tree(root)), self._cast, omitted={})
        # Only the values show an overflow, and it must be found before anything changes.
        narrowed = [key for key in cast.computed_keys() if self._model.infos[key].dtype_name not in _WIDE]
        if reasons := risks_of_reading(cast, narrowed):
            raise RiskError(bullets("the model's dtype cannot hold these weights:", reasons))
        return Derived.of(cast, self._grow)

    def _cast(self, key: str, origin: Operand, info: TensorInfo) -> Recipe | None:
        if (dtype := dtypes.BY_NAME[self._model.infos[key].dtype_name]).name == info.dtype_name:
            return None
        return Recipe(
            TensorInfo(dtype.name, info.shape, math.prod(info.shape) * dtype.itemsize),
            [origin],
            Conversion(key, dtype),
        )

    def _grow(self, key: str, origin: Operand, info: TensorInfo) -> Recipe | None:
        if self._fates[key] != "grown":
            return None
        return Recipe(
            self._model.infos[key],
            (),
            _Overlay(origin, self._model.tensors[key], self._model.infos[key]),
            [origin],
        )


@dataclass(eq=False)
class _Overlay:
    """The saved values where there are any, and the tensor's own elsewhere."""

    saved: Operand
    tensor: Any
    identity: TensorInfo

    def __call__(self, chunks: Iterable[Chunk]) -> Iterator[Array]:
        (source, key), adapter = self.saved, adapter_for(self.tensor)
        assert adapter is not None
        for box, _, _ in chunks:
            values = adapter.values_in(self.tensor, box).copy()
            if common := region.intersect(box, region.whole(source.info(key).shape)):
                source.read([(key, common, values[region.index(common, box)])])
            yield values
