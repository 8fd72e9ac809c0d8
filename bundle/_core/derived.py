"""The one view behind every edit.

An edit says which input each key comes from. For a tensor that it changes, it gives a `Recipe`, or a `Bulk`
that many tensors share. Checking, verifying, streaming, closing and pickling follow from that, so no edit can
leave one out.
"""

from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, compress, islice, repeat
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple, TypeVar

import numpy as np

from bundle._core import region
from bundle._core.batching import (
    ElementStream,
    batches,
    collector_paused,
    keep_freed_memory,
    runs_within,
    sizes_of,
)
from bundle._core.dtypes import Array, DType
from bundle._core.finite import is_finite
from bundle._core.ragged import copy_runs, starts_of
from bundle._core.region import Box, Spelling
from bundle._core.reporting import listed, risk
from bundle._core.tensors import (
    Audit,
    ByteReader,
    Context,
    Request,
    TensorInfo,
    Tensors,
    Traits,
    delivered,
    distinct,
    info_of,
    pack,
    views_of,
)
from bundle._core.window import Window

_COMPARED = 1 << 16
_RECIPES_HELD = 1 << 13
_BULK_READ, _BULK_STEP = 1 << 22, 1 << 16  # Elements that are read at once, and computed at once.
_first, _second, _dtype_name = itemgetter(0), itemgetter(1), attrgetter("dtype_name")

T = TypeVar("T")
Operand = tuple[Tensors, str]


class Chunk(NamedTuple):
    box: Box
    arrays: Iterator[Array]  # That box of each operand, read as it is drawn. They must not be changed.
    is_last: bool


class Recipe(NamedTuple):
    info: TensorInfo
    operands: Sequence[Operand]  # Each of the result's shape, unless `places` or `is_whole` says otherwise.
    # Yields one array for each chunk. With none, the result is the operands as they are.
    function: Callable[[Iterable[Chunk]], Iterator[Array]] | None = None
    consulted: Sequence[Operand] = ()  # What the function reads for itself, whatever the chunk.
    places: Sequence[Box] = ()  # Where each operand lies in the result, for one that has no function.
    is_whole: bool = False  # Whether the function needs its operands whole.
    stays_finite: bool = False  # Whether the result must be finite wherever an operand is.
    window: Window | None = None  # What the result is of its one operand, if it has no function.
    is_elementwise: bool = False  # Whether the function heeds nothing but each element's own operands.

    def needs(self, box: Box | None) -> list[tuple[Operand, Box | None]]:
        """The part of each operand that goes into a box of the result."""
        if self.window:
            return [(self.operands[0], self.window.in_source(box))]
        if box is None or self.is_whole:
            return [(operand, None) for operand in self.operands]
        if not self.places:
            return [(operand, box) for operand in self.operands]
        met = (
            (o, region.intersect(place, box), place)
            for o, place in zip(self.operands, self.places, strict=True)
        )
        return [(operand, region.relative(common, place)) for operand, common, place in met if common]


class Bulk(ABC):
    """How many tensors are computed alike, so that small ones can go through it end to end, as one.

    A result has its origin's shape. Its operands are the tensors of its origin's name in each of `inputs`.
    """

    dtype: DType  # The results'.
    inputs: Sequence[Tensors] = ()  # With none, the origin is the only operand.

    @abstractmethod
    def recipe(self, key: str, origin: Operand, info: TensorInfo) -> Recipe:
        """The recipe for one tensor, whose result `info` describes."""

    @abstractmethod
    def compute(self, arrays: Sequence[Array], starts: Array) -> tuple[Array, Array]:
        """Takes each operand's elements, and where each tensor starts among them. No tensor is empty.

        Returns the results' elements, and for each tensor whether it must go through its recipe after all.
        """


# Takes a key, where it comes from, and what it is there. None leaves it as it is. It must pickle.
Edit = Callable[[str, Operand, TensorInfo], Recipe | Bulk | None]
_BY_RECIPE = "by a recipe"
# None for a copy. A recipe takes too much memory to keep, so it is made again when it is needed.
_Way = Bulk | str | None


class Recut(dict[str, tuple[Spelling, ...]]):
    """An edit that changes nothing but slices."""

    def __call__(self, key: str, origin: Operand, info: TensorInfo) -> Recipe | None:
        return Recipe(replace(info, slices=self[key]), [origin]) if key in self else None


class _Group(NamedTuple):
    """Tensors that are made in one way, from origins in one input."""

    way: _Way
    origin: Tensors
    positions: Sequence[int]  # Among the keys that were asked for.
    keys: Sequence[str]
    names: Sequence[str]  # In the origin.


class Origins(Mapping[str, Operand]):
    """Where each key comes from. It holds no object for each key, for the collector to walk."""

    def __init__(self, usual: Tensors, names: Mapping[str, str], others: Mapping[str, Tensors] = {}) -> None:
        """Each key has its name in the `usual` input, unless `others` gives it another."""
        self.usual, self.names, self.others = usual, names, others

    @classmethod
    def same(cls, tensors: Tensors) -> "Origins":
        return cls(tensors, dict(zip(keys := tensors.keys(), keys, strict=True)))

    def __getitem__(self, key: str) -> Operand:
        return self.others.get(key, self.usual), self.names[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)

    def columns(self, keys: Sequence[str]) -> tuple[list[Tensors], list[str]]:
        inputs = (
            list(map(self.others.get, keys, repeat(self.usual))) if self.others else [self.usual] * len(keys)
        )
        return inputs, list(map(self.names.__getitem__, keys))


class Derived(Tensors):
    def __init__(
        self,
        inputs: Sequence[Tensors],
        origins: Mapping[str, Operand],
        context: Context,
        edit: Edit | None = None,
        omitted: Mapping[str, str] | None = None,
        name: str | None = None,
        risks: Sequence[str] = (),
    ) -> None:
        """By default it has the last input's name, and omits what any input does."""
        if not isinstance(origins, Origins):
            others = {key: tensors for key, (tensors, _) in origins.items() if tensors is not inputs[-1]}
            origins = Origins(inputs[-1], {key: name for key, (_, name) in origins.items()}, others)
        self._inputs, self._origins, self._context, self._edit = inputs, origins, context, edit
        self._omitted = {p: d for i in inputs for p, d in i.omitted.items()} if omitted is None else omitted
        self.name = name or inputs[-1].name
        self._known: dict[str, tuple[_Way, TensorInfo]] = {}
        traits = [tensors.traits for tensors in inputs]
        self.traits = Traits(
            max(t.chunk_bytes for t in traits),
            all(t.is_portable for t in traits),
            all(t.is_resident for t in traits) and edit is None,
            frozenset().union(*(t.versions for t in traits)),
            tuple({id(location): location for t in traits for location in t.locations}.values()),
            tuple(dict.fromkeys([*(reason for t in traits for reason in t.risks), *risks])),
            all(t.suits_any_thread for t in traits),
            max(t.device_stream_bytes for t in traits),
        )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_known": {}}

    @classmethod
    def of(cls, tensors: Tensors, edit: Edit, others: Sequence[Tensors] = ()) -> "Derived":
        """The same keys and context, with some tensors changed."""
        return cls([*others, tensors], Origins.same(tensors), tensors.context, edit)

    @property
    def context(self) -> Context:
        return self._context

    @property
    def omitted(self) -> Mapping[str, str]:
        return self._omitted

    def keys(self) -> list[str]:
        return list(self._origins.names)

    @property
    def inputs(self) -> Sequence[Tensors]:
        return self._inputs

    def byte_reader(self, key: str, box: Box) -> ByteReader:
        ((way, origin, _, _, (name,)),) = self._groups([key])
        return origin.byte_reader(name, box) if way is None else super().byte_reader(key, box)

    def origin_of(self, key: str) -> Operand:
        return self._origins[key]

    def stored_key(self, key: str) -> str:
        """What the tensor was called before any renaming."""
        tensors, name = self._origins[key]
        return stored_key(tensors, name)

    def stored_keys(self, key: str) -> list[str]:
        """The same for each tensor that goes into it."""
        operands = self._recipes([key])[0].operands
        inner = (
            source.stored_keys(name) if isinstance(source, Derived) else [name] for source, name in operands
        )
        return list(dict.fromkeys(chain.from_iterable(inner)))

    def computed_keys(self) -> list[str]:
        """The keys of the tensors that are not mere copies of stored ones."""
        inner: dict[Tensors, set[str]] = {
            source: set(source.computed_keys()) for source in self._inputs if isinstance(source, Derived)
        }
        computed = set[str]()
        for way, origin, _, keys, names in self._groups(self.keys()):
            if way is None:
                computed.update(compress(keys, map(inner.get(origin, set()).__contains__, names)))
            elif isinstance(way, Bulk):
                computed.update(keys)
            else:
                for key, recipe in zip(keys, self._recipes_in_turn(keys), strict=True):
                    if recipe.function or any(
                        name in inner.get(source, ()) for source, name in recipe.operands
                    ):
                        computed.add(key)
        return list(filter(computed.__contains__, self._origins))

    def _each(self, operands: Sequence[Operand], ask: Callable[[Tensors, list[int]], Sequence[T]]) -> list[T]:
        """Ask each input once, about its positions among `operands`. Return the answers in their order."""
        if len(asked := {operand[0] for operand in operands}) == 1:
            return list(ask(asked.pop(), list(range(len(operands)))))
        positions: dict[Tensors, list[int]] = {tensors: [] for tensors in self._inputs}
        for at, (tensors, _) in enumerate(operands):
            positions[tensors].append(at)
        answers: list[Any] = [None] * len(operands)
        for tensors, places in positions.items():
            if places:
                for at, answer in zip(places, ask(tensors, places), strict=False):
                    answers[at] = answer
        return answers

    def _origin_infos(self, keys: Sequence[str]) -> list[TensorInfo]:
        inputs, names = self._origins.columns(keys)
        if len(set(inputs)) == 1:
            return inputs[0].infos(names)
        origins = list(zip(inputs, names, strict=True))
        return self._each(origins, lambda tensors, places: tensors.infos([names[at] for at in places]))

    def _recipes(self, keys: Sequence[str]) -> list[Recipe]:
        origins, recipes = map(self._origins.__getitem__, keys), []
        with collector_paused(len(keys)):
            for key, origin, info in zip(keys, origins, self._origin_infos(keys), strict=True):
                made = None if self._edit is None else self._edit(key, origin, info)
                if isinstance(made, Bulk):
                    made = made.recipe(key, origin, info_of(made.dtype, info.shape))
                recipes.append(made or Recipe(info, (origin,)))
        return recipes

    def _learnt(self, keys: Sequence[str]) -> list[tuple[_Way, TensorInfo]]:
        """How each tensor is made, and what it is. The edit is asked only once."""
        assert self._edit is not None
        known: list[Any] = list(map(self._known.get, keys))
        if all(known):
            return known
        new, alike = (
            [key for key, answer in zip(keys, known, strict=True) if answer is None],
            dict[Any, Any](),
        )
        origins = zip(*self._origins.columns(new), strict=True)
        with collector_paused(len(new)):
            infos = self._origin_infos(new)
            for key, info, made in zip(new, infos, map(self._edit, new, origins, infos), strict=True):
                if isinstance(made, Recipe):
                    self._known[key] = _BY_RECIPE, made.info
                    continue
                if (shared := alike.get(label := (made, id(info)))) is None:
                    shared = alike[label] = made, info_of(made.dtype, info.shape) if made else info
                self._known[key] = shared
        return list(map(self._known.__getitem__, keys))

    def _groups(self, keys: Sequence[str]) -> list[_Group]:
        ways = [None] * len(keys) if self._edit is None else list(map(_first, self._learnt(keys)))
        inputs, names = self._origins.columns(keys)
        if len(set(ways)) == len(set(inputs)) == 1:
            return [_Group(ways[0], inputs[0], range(len(keys)), keys, names)]
        members = defaultdict[tuple[_Way, Tensors], list[int]](list)
        for at, label in enumerate(zip(ways, inputs, strict=True)):
            members[label].append(at)
        return [
            _Group(
                *label,
                positions,
                list(map(keys.__getitem__, positions)),
                list(map(names.__getitem__, positions)),
            )
            for label, positions in members.items()
        ]

    def _recipes_in_turn(self, keys: Sequence[str]) -> Iterator[Recipe]:
        for start in range(0, len(keys), _RECIPES_HELD):
            yield from self._recipes(keys[start : start + _RECIPES_HELD])

    def find(self, keys: Sequence[str]) -> Sequence[TensorInfo | None]:
        present = list(filter(self._origins.names.__contains__, keys))
        if self._edit is None:
            infos = self._origin_infos(present)
        else:
            infos = list(map(_second, self._learnt(present)))
        return (
            infos
            if len(present) == len(keys)
            else list(map(dict(zip(present, infos, strict=True)).get, keys))
        )

    def check(self, keys: Sequence[str]) -> None:
        needed: dict[Tensors, list[str]] = {tensors: [] for tensors in self._inputs}
        for way, origin, _, result_keys, names in self._groups(keys):
            if way is _BY_RECIPE:
                for recipe in self._recipes_in_turn(result_keys):
                    for tensors, name in (*recipe.operands, *recipe.consulted):
                        needed[tensors].append(name)
            else:
                for tensors in _inputs_of(way, origin):
                    needed[tensors] += names
        for tensors, names in needed.items():
            if names:
                tensors.check(names)

    def verify(self, requests: Sequence[Request]) -> None:
        needs: list[tuple[Operand, Box | None]] = []
        for recipe, (_, box, _) in zip(
            self._recipes([request[0] for request in requests]), requests, strict=True
        ):
            needs += [*recipe.needs(box), *((operand, None) for operand in recipe.consulted)]
        needs = list(dict.fromkeys(needs))
        needed: list[Request] = [(key, box, None) for (_, key), box in needs]
        self._each(
            [operand for operand, _ in needs], lambda t, places: t.verify([needed[at] for at in places]) or ()
        )

    def read(self, requests: Sequence[Request], as_opened: bool = False) -> list[Array]:
        with collector_paused(len(requests)):
            results: list[Any] = [None] * len(requests)
            for group in self._groups(list(map(_first, requests))):
                group_requests = list(map(requests.__getitem__, group.positions))
                deque(
                    map(
                        results.__setitem__,
                        group.positions,
                        self._read_group(group, group_requests, as_opened),
                    ),
                    0,
                )
        return results

    def _read_group(self, group: _Group, requests: list[Request], as_opened: bool) -> Sequence[Array]:
        if group.way is None:
            renamed = [(name, box, out) for name, (_, box, out) in zip(group.names, requests, strict=True)]
            return group.origin.read(renamed, as_opened)
        if group.way is _BY_RECIPE or len(requests) == 1 or any(box is not None for _, box, _ in requests):
            return self._read(requests, as_opened)
        infos, arrays = self.infos(group.keys), list[Array]()
        for run in batches(infos, self.traits):
            data = self._in_bulk(group._replace(keys=group.keys[run], names=group.names[run]))
            if data is None:
                arrays += self._read(requests[run], as_opened)
                continue
            forms, numbers = distinct(infos[run])
            views = views_of(data, starts_of(sizes_of(forms)[numbers]), forms, numbers)
            for view, (_, _, out) in zip(views, requests[run], strict=True):
                arrays.append(view.copy() if out is None else delivered(view, out))
        return arrays

    def _in_bulk(self, group: _Group) -> Array | None:
        """The results' bytes, end to end. None for one alone, and if an input has them in several dtypes."""
        bulk, names = group.way, group.names
        assert isinstance(bulk, Bulk)
        inputs = _inputs_of(bulk, group.origin)
        if len(names) == 1 or any(len(set(map(_dtype_name, tensors.infos(names)))) > 1 for tensors in inputs):
            return None
        forms, numbers = distinct(self.infos(group.keys))
        counts = sizes_of(forms)[numbers] // bulk.dtype.itemsize
        result, starts = np.empty(counts.sum(), bulk.dtype.numpy), starts_of(counts)
        filled = np.flatnonzero(counts)
        # Many inputs are read a little at a time, so that memory does not grow with their number.
        for part in runs_within(counts[filled], max(_BULK_READ // len(inputs), _BULK_STEP)):
            rows = filled[part]
            group_names = list(map(names.__getitem__, rows.tolist()))
            arrays, origin = [tensors.end_to_end(group_names) for tensors in inputs], starts[rows[0]]
            for run in runs_within(counts[rows], _BULK_STEP):
                first, stop = starts[rows[run][0]], starts[rows[run][-1]] + counts[rows[run][-1]]
                operands = [array[first - origin : stop - origin] for array in arrays]
                result[first:stop], is_doubted = bulk.compute(operands, starts[rows[run]] - first)
                doubted = rows[run][is_doubted].tolist()
                again = self._read([(group.keys[at], None, None) for at in doubted], False) if doubted else ()
                for at, values in zip(doubted, again, strict=True):
                    result[starts[at] : starts[at] + counts[at]] = values.reshape(-1)
        return result.view(np.uint8)

    def packed(self, keys: Sequence[str]) -> Array:
        groups, parts = self._groups(keys), []
        for group in groups:
            if group.way is None:
                parts.append(group.origin.packed(group.names))
            elif group.way is _BY_RECIPE or (data := self._in_bulk(group)) is None:
                parts.append(pack(self._read([(key, None, None) for key in group.keys], False)))
            else:
                parts.append(data)
        if len(parts) == 1:
            return parts[0]
        sizes = sizes_of(self.infos(keys))
        places, joined = starts_of(sizes), np.empty(sizes.sum(), np.uint8)
        for group, part in zip(groups, parts, strict=True):
            rows = np.array(group.positions)
            copy_runs(joined, places[rows], part, starts_of(sizes[rows]), sizes[rows])
        return joined

    def _read(self, requests: Sequence[Request], as_opened: bool) -> list[Array]:
        recipes = self._recipes([request[0] for request in requests])
        results: list[Any] = [None] * len(requests)
        copied = [at for at, recipe in enumerate(recipes) if recipe.function is None]
        computed = [at for at, recipe in enumerate(recipes) if recipe.function is not None]
        # Computed ones go a few at a time, or every input's copy of them all would be held at once.
        groups = batches([recipes[at].info for at in computed], self.traits)
        for group in (copied, *(computed[run] for run in groups)):
            arguments = [requests[at] for at in group], [recipes[at] for at in group]
            arrays = (
                self._copy(*arguments, as_opened) if group is copied else self._compute(*arguments, as_opened)
            )
            for at, array in zip(group, arrays, strict=True):
                results[at] = array
        return results

    def _fetch(self, operands: list[Operand], needed: list[Request], as_opened: bool) -> list[Array]:
        return self._each(
            operands, lambda tensors, places: tensors.read([needed[at] for at in places], as_opened)
        )

    def _copy(self, requests: list[Request], recipes: list[Recipe], as_opened: bool) -> list[Array]:
        operands: list[Operand] = []
        needed: list[Request] = []
        results: list[Array | int] = []  # An array that is being filled, or the number of a read.
        for (_, box, out), recipe in zip(requests, recipes, strict=True):
            if recipe.window:
                ((tensors, key), part) = recipe.needs(box)[0]
                values = tensors.read([(key, part, None)], as_opened)[0].transpose(recipe.window.axes)
                results.append(np.asarray(values, order="C") if out is None else delivered(values, out))
                continue
            if not recipe.places:
                results.append(len(needed))
                operands += recipe.operands
                needed.append((recipe.operands[0][1], box, out))
                continue
            box = region.whole(recipe.info.shape) if box is None else box
            results.append(out := np.empty(region.shape_of(box), recipe.info.dtype) if out is None else out)
            for operand, place in zip(recipe.operands, recipe.places, strict=True):
                if common := region.intersect(place, box):
                    operands.append(operand)
                    needed.append(
                        (operand[1], region.relative(common, place), out[region.index(common, box)])
                    )
        arrays = self._fetch(operands, needed, as_opened)
        return [arrays[result] if isinstance(result, int) else result for result in results]

    def _compute(self, requests: list[Request], recipes: list[Recipe], as_opened: bool) -> list[Array]:
        if len(recipes) == 1:  # One operand at a time, so that memory does not grow with their number.
            parts = recipes[0].needs(requests[0][1])
            drawn = (tensors.read([(key, box, None)], as_opened)[0] for (tensors, key), box in parts)
            return [_result(requests[0], recipes[0], drawn)]
        operands: list[Operand] = []
        needed: list[Request] = []
        for (_, box, _), recipe in zip(requests, recipes, strict=True):
            operands += recipe.operands
            needed += [(key, None if recipe.is_whole else box, None) for _, key in recipe.operands]
        arrays = iter(self._fetch(operands, needed, as_opened))
        return [
            _result(request, recipe, islice(arrays, len(recipe.operands)))
            for request, recipe in zip(requests, recipes, strict=True)
        ]

    def stream(self, key: str, count: int) -> Iterator[Array]:
        (recipe,) = self._recipes([key])
        shape = recipe.info.shape
        boxes = region.chunks(region.whole(shape), count)
        if recipe.is_whole:
            return _cut(lambda: self.read_whole([key])[0], boxes, self.traits.is_portable)
        if recipe.window:
            return recipe.window.stream(*recipe.operands[0], boxes)
        if recipe.places:
            return _joined(recipe, [ElementStream.of(*operand) for operand in recipe.operands], boxes)
        streams = [tensors.stream(name, count) for tensors, name in recipe.operands]
        if recipe.function is None:
            return streams[0]
        keep_freed_memory()
        chunks = (Chunk(box, map(next, streams), tuple(stop for _, stop in box) == shape) for box in boxes)
        return _computed(key, recipe, chunks)

    def take(self, key: str, rows: Array) -> Array:
        (recipe,) = self._recipes([key])
        shape = (len(rows), *recipe.info.shape[1:])
        if recipe.places:
            out = np.empty(shape, recipe.info.dtype)
            for (tensors, name), place in zip(recipe.operands, recipe.places, strict=True):
                if len(rows[span := slice(*rows.searchsorted(place[0]))]):
                    out[span, *region.index(place[1:])] = tensors.take(name, rows[span] - place[0][0])
            return out
        if recipe.window or (recipe.function and not recipe.is_elementwise):
            return super().take(key, rows)
        arrays = (tensors.take(name, rows) for tensors, name in recipe.operands)
        return _result((key, region.whole(shape), None), recipe, arrays) if recipe.function else next(arrays)

    def audit(self) -> Audit:
        audits = [tensors.audit() for tensors in self._inputs]
        problems = dict.fromkeys(chain.from_iterable(audit.problems for audit in audits))
        caveats = dict.fromkeys(chain.from_iterable(audit.caveats for audit in audits))
        return Audit(self.keys(), list(problems), list(caveats))

    def identities(self, keys: Sequence[str]) -> list[Hashable]:
        identities: list[Hashable] = [None] * len(keys)
        with collector_paused(len(keys)):
            for way, origin, positions, result_keys, names in self._groups(keys):
                if way is _BY_RECIPE:
                    found = self._identities_by_recipe(result_keys)
                else:
                    parts = zip(
                        *(tensors.identities(names) for tensors in _inputs_of(way, origin)), strict=True
                    )
                    maker = getattr(way, "identity", way)
                    found = [None if None in part else (maker, None, *part) for part in parts]
                deque(map(identities.__setitem__, positions, found), 0)
        return identities

    def _identities_by_recipe(self, keys: Sequence[str]) -> list[Hashable]:
        recipes = self._recipes(keys)
        operands = [operand for recipe in recipes for operand in (*recipe.operands, *recipe.consulted)]
        found = iter(self._each(operands, lambda t, places: t.identities([operands[at][1] for at in places])))
        identities: list[Hashable] = []
        for recipe in recipes:
            parts = [next(found) for _ in (*recipe.operands, *recipe.consulted)]
            maker = getattr(recipe.function, "identity", recipe.function)  # Equal if their results would be.
            identities.append(None if None in parts else (maker, recipe.window, *recipe.places, *parts))
        return identities

    def close(self) -> None:
        for tensors in self._inputs:
            tensors.close()


def stored_key(tensors: Tensors, key: str) -> str:
    return tensors.stored_key(key) if isinstance(tensors, Derived) else key


def _result(request: Request, recipe: Recipe, arrays: Iterator[Array]) -> Array:
    key, box, out = request
    computed = region.whole(recipe.info.shape) if box is None or recipe.is_whole else box
    values = next(_computed(key, recipe, [Chunk(computed, arrays, True)]))
    return delivered(values if box is None or box == computed else values[region.index(box)], out)


def _inputs_of(way: _Way, origin: Tensors) -> Sequence[Tensors]:
    return way.inputs if isinstance(way, Bulk) and way.inputs else [origin]


def _cut(read: Callable[[], Array], boxes: Iterable[Box], is_deferred: bool) -> Iterator[Array]:
    """What is in memory is read at once, on the caller's thread, as `MemoryTensors.stream` does."""
    held = [] if is_deferred else [read()]

    def chunks() -> Iterator[Array]:
        array = held.pop() if held else read()
        yield from (array[region.index(box)] for box in boxes)

    return chunks()


def _joined(recipe: Recipe, streams: list[ElementStream], boxes: Iterable[Box]) -> Iterator[Array]:
    """Walking the result in row-major order walks each operand front to back."""
    for box in boxes:
        chunk = np.empty(region.shape_of(box), recipe.info.dtype)
        for place, stream in zip(recipe.places, streams, strict=True):
            if common := region.intersect(place, box):
                chunk[region.index(common, box)] = stream.shaped(common)
        yield chunk


def _computed(key: str, recipe: Recipe, chunks: Iterable[Chunk]) -> Iterator[Array]:
    assert recipe.function is not None
    current, is_doubted = list[Chunk](), recipe.stays_finite and bool(recipe.info.shape)

    def watched() -> Iterator[Chunk]:
        for chunk in chunks:
            current.append(chunk)
            yield chunk

    for result in recipe.function(watched()):
        box, arrays, _ = current.pop()
        deque(arrays, maxlen=0)  # An operand that the function passed over is verified all the same.
        if result.shape != region.shape_of(box) or result.dtype != recipe.info.dtype:
            raise ValueError(
                f"tensor {key!r}: the edit gave {result.dtype} {result.shape} "
                f"for {recipe.info.dtype} {region.shape_of(box)}"
            )
        if is_doubted and not is_finite(result):
            is_doubted = False
            _explain_nonfinite(key, recipe)
        yield np.asarray(result)


def _explain_nonfinite(key: str, recipe: Recipe) -> None:
    """It is no risk if every operand is not finite at the same places, as a mask is."""
    is_in_operands = False
    for arrays in zip(*(tensors.stream(name, _COMPARED) for tensors, name in recipe.operands), strict=True):
        finite = [np.isfinite(array) for array in arrays]
        if not all(np.array_equal(finite[0], other) for other in finite):
            names = [
                t.name
                for (t, _), are_finite in zip(recipe.operands, finite, strict=True)
                if not are_finite.all()
            ]
            risk(
                f"tensor {key!r} has diverged to NaN or infinity in {listed(names)}, "
                "but not alike in every input"
            )
            return
        is_in_operands = is_in_operands or not finite[0].all()
    if not is_in_operands:
        risk(f"tensor {key!r} is finite in the inputs, but not in the result, as {recipe.info.dtype_name}")
