"""Compares a template with what was saved, and plans its filling. Nothing here changes the template."""

import copy
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, MutableMapping
from contextlib import suppress
from functools import cache, partial
from itertools import compress, count
from operator import attrgetter, itemgetter, not_
from typing import Any, NamedTuple

from bundle._core.errors import UnsupportedTypeError
from bundle._core.tensors import TensorInfo, Tensors
from bundle._frameworks import Adapter, adapter_for, adapters_for
from bundle._frameworks.base import ANY, KEEP, Live, Misfit, Unrestorable
from bundle._state import tree as trees
from bundle._state.capture import named_value
from bundle._state.kinds import Unread, kind_of
from bundle._state.live import live_for
from bundle._state.restore.building import built
from bundle._state.restore.leeway import Leeway
from bundle._state.restore.saved import Folder, Saved
from bundle._state.tree import BYTES, MAX_DEPTH, NUMBER, PLAIN, Leaf, Path, where

Filler = Callable[[], Any]  # Once the tensors are read, gives the restored value.
_MAX_UNDONE = 16 << 20  # A larger state is a model's or an optimizer's, and goes in the template's order.


class Targets(NamedTuple):
    """The template's tensors that are to be filled, a column at a time."""

    leaves: list[Leaf]
    templates: list[Any]
    adapters: list[Adapter]
    paths: list[Path]


class FirstStep(NamedTuple):
    """An object that may reject its state. It is restored before anything else, and can be put back."""

    live: Live
    targets: range
    run: Filler


class Match:
    def __init__(self, tensors: Tensors, template: Any, leeway: Leeway) -> None:
        self._leeway = leeway
        self.resized: list[Path] = []  # Those of the mismatched that are tensors of another shape.
        self._tensors, self._saved = tensors, Saved(tensors)
        self._template = template
        self.mismatched: list[tuple[Path, str]] = []
        self.unrestorable: list[tuple[Path, str]] = []
        self.first_steps: list[FirstStep] = []
        self._absent: list[tuple[Path, Any]] = []
        self.unexpected: list[Path] = []
        self.notices: list[str] = []
        self.targets = Targets([], [], [], [])
        self.fresh: dict[str, Any] = {}  # The tensors to read into new arrays.
        self.last_steps: list[Filler] = []
        self._passed_over: set[str] = set()
        self.result = self._plan(template, self._saved.root, ())
        if tensors.context.places:  # A layer would keep its own vocabulary, say, under the saved weights.
            self.unrestorable += [
                ((name,), f"is {what}, which cannot be read") for name, what in tensors.omitted.items()
            ]
        self.keys = list(map(itemgetter(0), self.targets.leaves))
        self.infos = tensors.infos(self.keys)
        self.filled: list[Any] = [None] * len(self.keys)  # What each target has become.
        self.are_ordinary = self._are_ordinary()
        if not self.are_ordinary:
            self._compare_each()
        # A tensor that is tied to a target is filled through that, as a Hugging Face model's head is.
        filled = (
            set(map(_place, self.targets.templates)) - {None} if self._absent and not self.mismatched else ()
        )
        absent = [(path, child) for path, child in self._absent if _place(child) not in filled]
        absent = [(path, child) for path, child in absent if not leeway.may_stay(path)]
        self.missing = [path for path, _ in absent]
        self.lacks_tensors = any(_holds_tensors(child) for _, child in absent)
        if self._saved.is_flat:
            used = {*self.fresh, *self._passed_over, *self.keys}
            self.unexpected += [(label,) for label in self._saved.unused(used)]
        self.unexpected = [path for path in self.unexpected if not leeway.skips(path)]
        self.unrestorable = [(path, why) for path, why in self.unrestorable if not leeway.may_stay(path)]

    def _are_ordinary(self) -> bool:
        """Whether the targets are all one framework's plain tensors, which fit and share no memory."""
        _, templates, adapters, _ = self.targets
        if len(set(adapters)) != 1 or not (columns := adapters[0].describe_all(templates)):
            return False
        return (
            list(map(attrgetter("name"), columns[1])) == list(map(attrgetter("dtype_name"), self.infos))
            and columns[2] == list(map(attrgetter("shape"), self.infos))
            and adapters[0].can_fill_all(templates)
        )

    def _compare_each(self) -> None:
        for tensor, adapter, path, info in zip(*self.targets[1:], self.infos, strict=True):
            try:
                dtype, shape = adapter.describe(tensor)
            except UnsupportedTypeError as error:
                self._mismatch(path, f"cannot be filled: {error}")
                continue
            if dtype.name != info.dtype_name or shape != info.shape:
                self._mismatch(path, f"is {dtype.name} {shape}, but {info.dtype_name} {info.shape} was saved")
                self.resized += [path] if shape != info.shape else []
            elif not adapter.is_fillable(tensor):
                self._mismatch(path, "is read-only")

    def _mismatch(self, path: Path, problem: str) -> Filler:
        self.mismatched.append((path, problem))
        return lambda: None

    def _aim(self, *columns: Iterable[Any]) -> slice:
        start = len(self.targets.leaves)
        column: Any
        for column, values in zip(self.targets, columns, strict=True):
            column.extend(values)
        return slice(start, len(self.targets.leaves))

    def _plan(self, template: Any, saved: Any, path: Path) -> Filler:
        if len(path) > MAX_DEPTH:
            raise ValueError(f"the template contains itself, or nests deeper than {MAX_DEPTH} levels")
        if _is_abstract_number(template, saved):
            return self._new(saved, path)
        if type(saved) is Leaf and (adapter := adapter_for(template)):
            span = self._aim([saved], [template], [adapter], [path])
            return lambda: self.filled[span.start]
        if type(saved) is Unread and template is not KEEP:
            self.unrestorable.append((path, f"was saved as {saved.what}, which cannot be read"))
            return lambda: template
        if template is ANY:
            return self._new(saved, path)
        if template is KEEP:
            self._passed_over.update(leaf.key for leaf in trees.leaves(self._saved.as_tree(saved)))
            return lambda: KEEP
        if live := (
            adapter.composite(template) if (adapter := adapter_for(template)) else live_for(template)
        ):
            return self._live(live, saved, path)
        if _are_alike_and_plain(template, saved):
            return partial(_assigned, template, saved)
        wanted, stored = trees.children(template), trees.children(saved)
        if (
            saved is None and isinstance(template, tuple) and not template
        ):  # orbax keeps optax's empty states so.
            return lambda: template
        if wanted is not None and (stored is not None or isinstance(saved, Folder)):
            is_sequence = type(template) in (list, tuple) and type(saved) in (list, tuple)
            if (
                is_sequence
                and len(template) != len(saved)
                and _is_plain(saved)
                and not _holds_tensors(template)
            ):
                return self._resized(template, saved, path)
            grows = isinstance(template, Counter | defaultdict) or (
                isinstance(template, dict) and not template
            )
            if grows and isinstance(saved, Mapping) and _is_plain(saved) and not _holds_tensors(template):
                return self._resized(template, saved, path)
            return self._container(template, wanted, saved, path)
        is_value = named_value(template) is not None or (wanted is None and kind_of(template) is not None)
        if is_value and not isinstance(saved, Folder) and _is_plain(saved):
            return (
                self._resized(template, saved, path)
                if isinstance(template, set | frozenset)
                else self._new(saved, path)
            )
        if type(saved) is not Leaf:
            what = "dict" if isinstance(saved, Folder) else type(saved).__name__
            if isinstance(saved, Mapping) and "is_coalesced" in saved:
                what = "sparse tensor"
            return self._mismatch(path, f"is a {type(template).__name__}, but a {what} was saved")
        info = self._tensors.info(saved.key)
        if type(template) in (bool, int, float) and not info.shape and info.dtype != object:
            return self._new(Leaf(saved.key, NUMBER), path)
        stored_as = f"{info.dtype_name} {info.shape}"
        return self._mismatch(path, f"is a {type(template).__name__}, but a {stored_as} tensor was saved")

    def _new(self, saved: Any, path: Path) -> Filler:
        tree = self._saved.as_tree(saved)
        if self._tensors.omitted and (unread := [v for _, v in trees.terminals(tree) if type(v) is Unread]):
            self._mismatch(path, f"was saved with {unread[0].what} in it, which cannot be read")
        self.fresh.update(dict.fromkeys(leaf.key for leaf in trees.leaves(tree)))
        return partial(built, tree, self.fresh)

    def _resized(self, template: Any, saved: Any, path: Path) -> Filler:
        """A history, set or tally takes the saved members, as the class that all its own share, if any."""
        alike = next(iter(template)) if len(set(map(type, template))) == 1 else None
        is_classed = (
            isinstance(saved, list | tuple | set | frozenset) and alike is not None and not kind_of(alike)
        )
        if is_classed and live_for(alike):
            fillers = [self._plan(copy.deepcopy(alike), member, ()) for member in saved]
            new: Filler = lambda: type(saved)(filler() for filler in fillers)  # noqa: E731
        else:
            new = self._new(saved, path)

        def apply() -> Any:
            values = new()
            if not any(isinstance(template, kind) and isinstance(values, kind) for kind in (list, set, dict)):
                return values
            template.clear()
            (template.extend if isinstance(template, list) else template.update)(values)
            return template

        return apply

    def _live(self, live: Live, saved: Any, path: Path) -> Filler:
        @cache
        def described() -> Any:
            tree = self._saved.as_tree(saved)
            keys = [leaf.key for leaf in trees.leaves(tree)]
            infos = dict(zip(keys, self._tensors.infos(keys), strict=True))
            return trees.map_leaves(
                tree, lambda leaf: self._number(leaf) if leaf.kind == NUMBER else infos[leaf.key]
            )

        live.surroundings, start = self._template, len(self.targets.leaves)
        live.places = self._tensors.context.places if self._saved.is_bare else None
        live.path = path
        live.skips, live.may_stay = self._leeway.skips, self._leeway.may_stay
        try:
            inner = self._plan(live.template(described), saved, path)
        except Unrestorable as error:
            self.unrestorable.append((path, str(error)))
            self._plan(KEEP, saved, path)
            return lambda: live.value
        except Misfit as error:
            return self._mismatch(path, str(error))
        except UnsupportedTypeError as error:
            return self._mismatch(path, f"cannot be filled: {error}")
        self._absent += [(lacking, None) for lacking in live.lacking(path)]
        if live.may_reject and _size(described()) <= _MAX_UNDONE:
            step = cache(lambda: live.put(inner()))
            self.first_steps.append(FirstStep(live, range(start, len(self.targets.leaves)), step))
            return step
        if not live.is_last:
            return lambda: live.put(inner())
        self.last_steps.append(lambda: live.put(inner()))
        return lambda: live.value

    def _holds_nothing(self, template: Any) -> bool:
        """Whether it is empty, and such that the checkpoint may have left it out."""
        return (self._saved.is_flat or isinstance(template, tuple)) and trees.children(template) == []

    def _number(self, leaf: Leaf) -> Any:
        return self._tensors.read_whole([leaf.key])[0].item()

    def _spares(self, template: Any, saved: Any, path: Path) -> bool:
        """Whether that part of the template is left as it is, whatever was saved for it."""
        if self._leeway.skips(path):
            return True
        if not (type(saved) is Leaf and (adapter := adapter_for(template)) and self._leeway.may_stay(path)):
            return False
        # Values of another dtype are still trained values, which `fresh` must not throw away.
        return adapter.describe(template)[1] != self._tensors.info(saved.key).shape

    def _container(self, template: Any, wanted: trees.Items, saved: Any, path: Path) -> Filler:
        keys, children = list(map(itemgetter(0), wanted)), list(map(itemgetter(1), wanted))
        pairs, unexpected = self._saved.pair(keys, saved, path)
        # An nnx module's own bookkeeping holds nothing, and its `nnx.state` lacks it.
        self.unexpected += [(*path, key) for key in unexpected if not str(key).startswith("_pytree__")]
        if not wanted and trees.leaves(saved):
            self.notices.append(
                f"{where(path)} is empty in the template, so the tensors saved there are not loaded"
            )
        found, adapters = list(map(pairs.get, keys)), adapters_for(children)
        paths = [path + (key,) for key in keys]  # noqa: RUF005
        spared: set[int] = set()
        if self._leeway.fresh or self._leeway.skip:
            spared = {at for at, child in enumerate(children) if self._spares(child, found[at], paths[at])}
        for at in spared:
            self._plan(KEEP, found[at], paths[at])
        are_targets = [
            type(stored) is Leaf
            and adapter is not None
            and not (stored.kind == NUMBER and _is_abstract_number(child, stored))
            for stored, adapter, child in zip(found, adapters, children, strict=True)
        ]
        for at in spared:
            are_targets[at] = False
        span = self._aim(*(compress(column, are_targets) for column in (found, children, adapters, paths)))
        fillers: dict[int, Filler] = {}
        for at in compress(count(), map(not_, are_targets)):
            key, child = wanted[at]
            if at in spared:
                continue
            if key in pairs:
                fillers[at] = self._plan(child, found[at], paths[at])
            elif not (self._holds_nothing(child) or self._saved.may_lack(key)):
                self._absent.append((paths[at], child))

        def apply() -> Any:
            values = children.copy()
            for at, tensor in zip(compress(count(), are_targets), self.filled[span], strict=True):
                values[at] = tensor
            for at, filler in fillers.items():
                values[at] = filler()
            items = list(zip(keys, values, strict=True))
            kind = kind_of(template)
            assert kind is not None
            if kind.assign and not (
                isinstance(template, Mapping) and not isinstance(template, MutableMapping)
            ):
                kind.assign(template, items)
                metadata = getattr(saved, "_metadata", None)
                if metadata and hasattr(
                    template, "_metadata"
                ):  # So that an older module's state is upgraded.
                    template._metadata = metadata
                return template
            if trees.is_named_tuple(template):
                return kind.rebuild(template, items)
            return type(template)(dict(items) if isinstance(template, Mapping) else values)

        return apply


def _are_alike_and_plain(template: Any, saved: Any) -> bool:
    """Such containers need no plan for each value, which would take ten times as long as loading it."""
    if type(template) is type(saved) is dict and template.keys() == saved.keys():
        return {*map(type, template.values()), *map(type, saved.values())} <= {*PLAIN}
    return type(template) is type(saved) is list and {*map(type, template), *map(type, saved)} <= {*PLAIN}


def _is_abstract_number(template: Any, saved: Any) -> bool:
    """`jax.eval_shape` describes a Python number as a scalar of a weak type."""
    is_number = type(saved) in (bool, int, float) or (type(saved) is Leaf and saved.kind == NUMBER)
    return is_number and getattr(template, "weak_type", False) is True and not template.shape


def _assigned(template: Any, saved: Any) -> Any:
    if type(template) is dict:
        template.update(saved)
    else:
        template[:] = saved
    return template


def _place(node: Any) -> Hashable:
    """Equal for tensors that are one and the same, and change in place."""
    adapter = adapter_for(node)
    with suppress(UnsupportedTypeError):
        if adapter and adapter.changes_in_place(node):
            (dtype, shape), place = adapter.describe(node), adapter.place(node)
            return (place, dtype, shape) if place and 0 not in shape else None
    return None


def _size(described: Any) -> int:
    return sum(value.nbytes for _, value in trees.terminals(described) if isinstance(value, TensorInfo))


def _is_plain(saved: Any) -> bool:
    return all(leaf.kind in (NUMBER, BYTES) for leaf in trees.leaves(saved))


def _holds_tensors(node: Any, depth: int = 0) -> bool:
    if depth > MAX_DEPTH:
        raise ValueError(f"the template contains itself, or nests deeper than {MAX_DEPTH} levels")
    if adapter_for(node):
        return True
    if live := live_for(node):
        return _holds_tensors(live.take(), depth + 1)
    return any(_holds_tensors(child, depth + 1) for _, child in trees.children(node) or ())
