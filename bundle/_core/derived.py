"""The one view behind every edit.

An edit says which input each key comes from, and gives a `Recipe` for any tensor that it changes.
Checking, verifying, streaming, closing and pickling follow from that, so no edit can leave one out.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, chain, islice
from typing import Any, NamedTuple, TypeVar

import numpy as np

from bundle._core import region
from bundle._core.batching import ElementStream, batches, collector_paused
from bundle._core.dtypes import Array
from bundle._core.finite import level_of
from bundle._core.region import Box
from bundle._core.reporting import listed, risk
from bundle._core.tensors import Audit, Context, Request, TensorInfo, Tensors, Traits, delivered
from bundle._core.window import Window

_HEAP_KEPT = 16 << 20
_COMPARED = 1 << 16
_RECIPES_HELD = 1 << 13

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


class Pointwise:
    """Marks a function whose every element depends only on the same one of each operand.

    Many small tensors then go through it as one, so each of its operands must always be of the same input.
    """


# Takes a key, where it comes from, and what it is there. None leaves it as it is. It must pickle.
Edit = Callable[[str, Operand, TensorInfo], Recipe | None]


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
        self._inputs, self._origins, self._context, self._edit = inputs, origins, context, edit
        self._omitted = {p: d for i in inputs for p, d in i.omitted.items()} if omitted is None else omitted
        self.name = name or inputs[-1].name
        traits = [tensors.traits for tensors in inputs]
        self.traits = Traits(
            max(t.chunk_bytes for t in traits),
            all(t.is_portable for t in traits),
            all(t.is_resident for t in traits) and edit is None,
            frozenset().union(*(t.versions for t in traits)),
            tuple({id(own): own for t in traits for own in t.locations}.values()),
            tuple(dict.fromkeys([*(reason for t in traits for reason in t.risks), *risks])),
            all(t.suits_any_thread for t in traits),
            max(t.device_stream_bytes for t in traits),
        )

    @classmethod
    def of(cls, tensors: Tensors, edit: Edit, others: Sequence[Tensors] = ()) -> "Derived":
        """The same keys and context, with some tensors changed."""
        return cls([*others, tensors], {key: (tensors, key) for key in tensors.keys()}, tensors.context, edit)

    @property
    def context(self) -> Context:
        return self._context

    @property
    def omitted(self) -> Mapping[str, str]:
        return self._omitted

    def keys(self) -> list[str]:
        return list(self._origins)

    def origin_of(self, key: str) -> Operand:
        return self._origins[key]

    def stored_key(self, key: str) -> str:
        """What the tensor was called before any renaming."""
        tensors, name = self._origins[key]
        return stored_key(tensors, name)

    def stored_keys(self, key: str) -> list[str]:
        """The same for each tensor that goes into it."""
        operands = self._recipes([key])[0].operands
        inner = (own.stored_keys(name) if isinstance(own, Derived) else [name] for own, name in operands)
        return list(dict.fromkeys(chain.from_iterable(inner)))

    def computed_keys(self) -> list[str]:
        """The keys of the tensors that are not mere copies of stored ones."""
        inner: dict[Tensors, set[str]] = {
            own: set(own.computed_keys()) for own in self._inputs if isinstance(own, Derived)
        }
        return [
            key
            for key, recipe in zip(self._origins, self._recipes(self.keys()), strict=True)
            if recipe.function or any(name in inner.get(own, ()) for own, name in recipe.operands)
        ]

    def _each(self, operands: Sequence[Operand], ask: Callable[[Tensors, list[int]], Sequence[T]]) -> list[T]:
        """Ask each input once, about its positions among `operands`. Return the answers in their order."""
        if len(asked := {operand[0] for operand in operands}) == 1:
            return list(ask(asked.pop(), list(range(len(operands)))))
        positions: dict[Tensors, list[int]] = {tensors: [] for tensors in self._inputs}
        for at, (tensors, _) in enumerate(operands):
            positions[tensors].append(at)
        answers: list[Any] = [None] * len(operands)
        for tensors, own in positions.items():
            if own:
                for at, answer in zip(own, ask(tensors, own), strict=False):
                    answers[at] = answer
        return answers

    def _recipes(self, keys: Sequence[str]) -> list[Recipe]:
        origins, edit = [self._origins[key] for key in keys], self._edit
        with collector_paused(len(keys)):
            infos = self._each(origins, lambda tensors, own: tensors.infos([origins[at][1] for at in own]))
            return [
                (None if edit is None else edit(key, origin, info)) or Recipe(info, (origin,))
                for key, origin, info in zip(keys, origins, infos, strict=True)
            ]

    def _recipes_in_turn(self, keys: Sequence[str]) -> Iterator[Recipe]:
        for start in range(0, len(keys), _RECIPES_HELD):
            yield from self._recipes(keys[start : start + _RECIPES_HELD])

    def find(self, keys: Sequence[str]) -> list[TensorInfo | None]:
        recipes = self._recipes_in_turn([key for key in keys if key in self._origins])
        return [next(recipes).info if key in self._origins else None for key in keys]

    def check(self, keys: Sequence[str]) -> None:
        operands = [
            own for recipe in self._recipes_in_turn(keys) for own in (*recipe.operands, *recipe.consulted)
        ]
        self._each(operands, lambda tensors, own: tensors.check([operands[at][1] for at in own]) or ())

    def verify(self, requests: Sequence[Request]) -> None:
        needs: list[tuple[Operand, Box | None]] = []
        for recipe, (_, box, _) in zip(
            self._recipes([request[0] for request in requests]), requests, strict=True
        ):
            needs += [*recipe.needs(box), *((operand, None) for operand in recipe.consulted)]
        needs = list(dict.fromkeys(needs))
        needed: list[Request] = [(key, box, None) for (_, key), box in needs]
        self._each(
            [operand for operand, _ in needs], lambda t, own: t.verify([needed[at] for at in own]) or ()
        )

    def read(self, requests: Sequence[Request], as_opened: bool = False) -> list[Array]:
        with collector_paused(len(requests)):
            return self._read(requests, as_opened)

    def _read(self, requests: Sequence[Request], as_opened: bool) -> list[Array]:
        recipes = self._recipes([request[0] for request in requests])
        results: list[Any] = [None] * len(requests)
        copied = [at for at, recipe in enumerate(recipes) if recipe.function is None]
        computed = [at for at, recipe in enumerate(recipes) if recipe.function is not None]
        # Computed ones go a few at a time, or every input's copy of them all would be held at once.
        groups = batches([recipes[at].info for at in computed], self.traits.chunk_bytes)
        for group in (copied, *(computed[run] for run in groups)):
            own = [requests[at] for at in group], [recipes[at] for at in group]
            arrays = self._copy(*own, as_opened) if group is copied else self._compute(*own, as_opened)
            for at, array in zip(group, arrays, strict=True):
                results[at] = array
        return results

    def _fetch(self, operands: list[Operand], needed: list[Request], as_opened: bool) -> list[Array]:
        return self._each(operands, lambda tensors, own: tensors.read([needed[at] for at in own], as_opened))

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
        alike: dict[Pointwise | None, list[int]] = defaultdict(list)
        for at, (request, recipe) in enumerate(zip(requests, recipes, strict=True)):
            function = recipe.function
            alike[function if isinstance(function, Pointwise) and request[1] is None else None].append(at)
        results: list[Any] = [None] * len(recipes)
        for shared, members in alike.items():
            own = [requests[at] for at in members], [recipes[at] for at in members]
            found = (shared and _end_to_end(*own)) or self._one_by_one(*own, as_opened)
            for at, array in zip(members, found, strict=True):
                results[at] = array
        return results

    def _one_by_one(self, requests: list[Request], recipes: list[Recipe], as_opened: bool) -> list[Array]:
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
        # glibc keeps twice the largest block that it has freed. With less, it would give each chunk's
        # arrays back to the system, and faulting them in again costs as much as the arithmetic.
        np.empty(_HEAP_KEPT // 2, np.uint8)
        chunks = (Chunk(box, map(next, streams), tuple(stop for _, stop in box) == shape) for box in boxes)
        return _computed(key, recipe, chunks)

    def audit(self) -> Audit:
        audits = [tensors.audit() for tensors in self._inputs]
        problems = dict.fromkeys(chain.from_iterable(audit.problems for audit in audits))
        caveats = dict.fromkeys(chain.from_iterable(audit.caveats for audit in audits))
        return Audit(self.keys(), list(problems), list(caveats))

    def identities(self, keys: Sequence[str]) -> list[Hashable]:
        recipes = self._recipes(keys)
        operands = [operand for recipe in recipes for operand in (*recipe.operands, *recipe.consulted)]
        found = iter(self._each(operands, lambda t, own: t.identities([operands[at][1] for at in own])))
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


def _end_to_end(requests: list[Request], recipes: list[Recipe]) -> list[Array] | None:
    """None if one input has these tensors in several dtypes, or if each needs a closer look."""
    columns = [
        (own[0][0], [key for _, key in own]) for own in zip(*[r.operands for r in recipes], strict=True)
    ]
    if any(len({info.dtype_name for info in tensors.infos(keys)}) > 1 for tensors, keys in columns):
        return None
    shapes = [recipe.info.shape for recipe in recipes]
    edges = list(accumulate(map(math.prod, shapes), initial=0))
    drawn = (tensors.end_to_end(keys) for tensors, keys in columns)
    joined = _result(
        (requests[0][0], ((0, edges[-1]),), None), recipes[0]._replace(stays_finite=False), drawn
    )
    if recipes[0].stays_finite and level_of(joined):
        return None
    parts = map(np.ndarray.reshape, map(joined.__getitem__, map(slice, edges, edges[1:])), shapes)
    return list(map(delivered, parts, [request[2] for request in requests]))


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
        if is_doubted and level_of(result):
            is_doubted = False
            _explain_nonfinite(key, recipe)
        yield np.asarray(result)


def _explain_nonfinite(key: str, recipe: Recipe) -> None:
    """It is no risk if every operand is not finite at the same places, as a mask is."""
    is_in_operands = False
    for arrays in zip(*(tensors.stream(name, _COMPARED) for tensors, name in recipe.operands), strict=True):
        finite = [np.isfinite(array) for array in arrays]
        if not all(np.array_equal(finite[0], other) for other in finite):
            names = [t.name for (t, _), own in zip(recipe.operands, finite, strict=True) if not own.all()]
            risk(
                f"tensor {key!r} has diverged to NaN or infinity in {listed(names)}, "
                "but not alike in every input"
            )
            return
        is_in_operands = is_in_operands or not finite[0].all()
    if not is_in_operands:
        risk(f"tensor {key!r} is finite in the inputs, but not in the result, as {recipe.info.dtype_name}")
