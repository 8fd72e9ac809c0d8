"""Applies rules to a checkpoint, forwards or backwards."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from bundle._checkpoint.load import Input, as_tensors
from bundle._core import region
from bundle._core.derived import Derived, Operand, Recipe
from bundle._core.errors import MismatchError
from bundle._core.keras_names import TRAINING_PLACES
from bundle._core.recipes import concatenation
from bundle._core.region import Shape
from bundle._core.reporting import bullets, listed, notify
from bundle._core.source import Source
from bundle._core.tensors import TensorInfo, Tensors, Tree
from bundle._core.window import Window
from bundle._models import companions
from bundle._state import tree as trees
from bundle._state.names import GRAPH_ENDING, plain_values
from bundle._state.record import OBJECT_GRAPH_KEY, RECORD_KEY
from bundle._state.remap import rekeyed, remap
from bundle._state.tree import Leaf
from bundle._storage import Options
from bundle.ops._translation.rules import Finder, Rule, Rules, filled, read_rules


class _Planned(NamedTuple):
    recipes: Mapping[str, Recipe]

    def edit(self, key: str, *_: object) -> Recipe:
        return self.recipes[key]

    def derived(self, tensors: Tensors, **more: Any) -> Derived:
        origins = {key: recipe.operands[0] for key, recipe in self.recipes.items()}
        return Derived([tensors], origins, edit=self.edit, **{"context": tensors.context, **more})


def translate(
    source: Input, rules: Rules, *, reverse: bool = False, storage_options: Options = None
) -> Source:
    """Rename, transpose, join and split tensors by a rules file, or by a list of such rules."""
    parsed = read_rules(rules, storage_options)
    return Source(translated(as_tensors(source, storage_options), parsed, reverse))


def translated(tensors: Tensors, rules: list[Rule], reverse: bool) -> Tensors:
    rules = (
        [r._replace(sources=r.targets, targets=r.sources) for r in rules if r.targets] if reverse else rules
    )
    values, keys = plain_values(tensors), [key for key in tensors.keys() if key != OBJECT_GRAPH_KEY]
    parts: dict[str, Recipe] = {}  # Every transposed or cut tensor, under a number.
    made: dict[str, tuple[Rule, list[str]]] = {}
    root: dict[str, Any] = {}
    omitted: dict[str, str] = {}
    kinds = {leaf.key: leaf.kind for leaf in trees.leaves(trees.root_of(tensors))}
    for rule, olds, news in _uses(rules, [*keys, *values, *tensors.omitted], tensors.name):
        if taken := [
            new for new in news if new in root or new in omitted or new in (RECORD_KEY, OBJECT_GRAPH_KEY, "")
        ]:
            raise rule.error(f"it makes {taken[0]!r} of {olds[0]!r}, but that name is taken")
        if all(old in kinds for old in olds):
            for new, cuts in zip(news, _cut(tensors, rule, olds, reverse), strict=True):
                made[new] = rule, [str(len(parts) + at) for at in range(len(cuts))]
                parts |= zip(made[new][1], cuts, strict=True)
                root[new] = Leaf(new, kinds[olds[0]])
        elif news and (len(olds) + len(news) > 2 or rule.transpose):
            raise rule.error(
                f"{listed(olds)} is not a tensor that can be read, so it can only be renamed or dropped"
            )
        elif news and olds[0] in values:
            root[news[0]] = values[olds[0]]
        elif news:
            omitted[news[0]] = tensors.omitted[olds[0]]
    cut = _Planned(parts).derived(tensors)
    joined = {key: _joined(cut, rule, numbers, key, reverse) for key, (rule, numbers) in made.items()}
    frameworks = {leaf.kind for leaf in trees.leaves(root)}
    is_flat = len(root) == len(joined) and len(frameworks) == 1 and ":" not in "".join(frameworks)
    context = replace(
        tensors.context,
        tree=None if is_flat else Tree(root),
        kind=min(frameworks) if is_flat else "numpy",
        carried={},
        places={},
        variables={},
        main_item=None,
    )
    return _Planned(joined).derived(cut, context=context, omitted=omitted)


def _uses(rules: list[Rule], names: list[str], subject: str) -> Iterator[tuple[Rule, list[str], list[str]]]:
    """Each use of a rule, with the names that go in and those that come out."""
    groups: dict[tuple[int, tuple[tuple[str, str], ...]], dict[int, str]] = {}
    untaken, finder = [], Finder(rules)
    for name in names:
        # A variable in TensorFlow's object graph goes by its path too.
        spellings = dict.fromkeys([name.removesuffix(GRAPH_ENDING), name])
        if (first := finder.first(spellings)) is None:
            untaken.append(name)
            continue
        number, (at, blanks) = first
        use = tuple(sorted(blanks.items())) if rules[number].targets else (("", name),)
        groups.setdefault((number, use), {})[at] = name
    used = {number for number, _ in groups}
    idle = [number for number, rule in enumerate(rules) if number not in used and rule.targets]
    if untaken:
        hints = [f"{rules[number].label} matches nothing" for number in idle]
        raise ValueError(
            bullets(
                f"no rule takes {listed(untaken)} of {subject}; `to: null` drops a key",
                hints,
            )
        )
    last_catch_all = max((number for number in used if rules[number].takes_anything), default=-1)
    for number in idle:
        if number < last_catch_all:
            raise rules[number].error(
                "it matches nothing, so a later rule may have taken what it was meant for"
            )
        notify(f"{rules[number].label} matches nothing in {subject}")
    for (number, pairs), members in groups.items():
        rule = rules[number]
        if rule.targets and (
            lacking := [source for at, source in enumerate(rule.sources) if at not in members]
        ):
            wanted = filled(lacking[0], dict(pairs))
            why = "an earlier rule takes" if wanted in names else f"{subject} lacks"
            raise rule.error(f"it joins {listed(list(members.values()))} with {wanted!r}, which {why}")
        yield (
            rule,
            [members[at] for at in sorted(members)],
            [filled(target, dict(pairs)) for target in rule.targets],
        )


def _axes(rule: Rule, key: str, rank: int, reverse: bool) -> tuple[int, ...]:
    if isinstance(rule.transpose, bool):
        return tuple(range(rank))[:: -1 if rule.transpose else 1]
    if len(rule.transpose) != rank:
        raise rule.error(f"`transpose` orders {len(rule.transpose)} axes, but {key!r} has {rank}")
    return tuple(map(rule.transpose.index, range(rank)) if reverse else rule.transpose)


def _axis(rule: Rule, key: str, rank: int, reverse: bool) -> int:
    """The rule's axis in the result. A rule counts axes on its side of `to`."""
    if not -rank <= rule.axis < rank:
        raise rule.error(f"{key!r} has {rank} axes, so it has no axis {rule.axis}")
    return _axes(rule, key, rank, False)[rule.axis] if reverse else rule.axis % rank


def _resized(info: TensorInfo, shape: Shape) -> TensorInfo:
    return TensorInfo(info.dtype_name, shape, info.nbytes * math.prod(shape) // (math.prod(info.shape) or 1))


def _cut(tensors: Tensors, rule: Rule, olds: list[str], reverse: bool) -> list[list[Recipe]]:
    """For each tensor that the rule makes, the transposed parts that go into it."""
    results: list[list[Recipe]] = [[] for _ in rule.targets]
    if results:
        for old, info in zip(olds, tensors.infos(olds), strict=True):
            axes = _axes(rule, old, len(info.shape), reverse)
            boxes = [whole := region.whole(tuple(info.shape[axis] for axis in axes))]
            if len(results) > 1:
                length = whole[axis := _axis(rule, old, len(axes), reverse)][1]
                if sum(sizes := rule.sizes or [length // len(results)] * len(results)) != length:
                    wanted = (
                        f"parts of {sizes}" if rule.sizes else f"{len(results)} equal parts; give `sizes`"
                    )
                    raise rule.error(f"{old!r} has {length} along that axis, which does not make {wanted}")
                boxes = [
                    (*whole[:axis], span, *whole[axis + 1 :]) for span in pairwise([0, *accumulate(sizes)])
                ]
            for parts, box in zip(results, boxes, strict=True):
                window = None if box == whole and list(axes) == sorted(axes) else Window(axes, box)
                parts.append(Recipe(_resized(info, region.shape_of(box)), [(tensors, old)], window=window))
    return results


def _joined(parts: Tensors, rule: Rule, numbers: list[str], key: str, reverse: bool) -> Recipe:
    infos, operands = parts.infos(numbers), list[Operand]((parts, number) for number in numbers)
    if len(infos) == 1:
        return Recipe(infos[0], operands)
    axis = _axis(rule, key, len(infos[0].shape), reverse)
    if not (recipe := concatenation(operands, axis)):
        raise rule.error(
            f"the parts of {key!r} do not fit together: {[(i.dtype_name, i.shape) for i in infos]}"
        )
    sizes = [info.shape[axis] for info in infos]
    if rule.sizes and list(rule.sizes) != sizes:
        raise rule.error(f"the parts of {key!r} have the sizes {sizes}, not {rule.sizes}")
    if not rule.sizes and len(set(sizes)) > 1:
        notify(f"{rule.label} joins unequal parts; running it the other way needs `sizes: {sizes}`")
    return recipe


def shaped_like(tensors: Tensors, target: Tensors) -> Tensors:
    """Raises unless their keys and shapes are the same. The result takes the config beside the target."""
    ours, theirs = (
        {
            key: info.shape
            for key, info in zip(side.keys(), side.infos(side.keys()), strict=True)
            if key != OBJECT_GRAPH_KEY
        }
        for side in (tensors, target)
    )
    # A file for inference lacks these, and so may the result.
    training = {key for place, key in target.context.places.items() if place.startswith(TRAINING_PLACES)}
    missing = [key for key in theirs if key not in ours and key not in training]
    # transformers leaves a tied tensor out of its files.
    identities = dict(zip(ours, tensors.identities(list(ours)), strict=True))
    held = {identities[key] for key in ours if key in theirs} - {None}
    tied = {key for key in ours if key not in theirs and identities[key] in held}
    extra = [key for key in ours if key not in theirs and key not in tied]
    unlike = [key for key in ours if theirs.get(key, ours[key]) != ours[key]]
    if missing or extra or unlike:
        lines = [
            *(f"missing: {key} {list(theirs[key])}" for key in missing[:13]),
            *(f"unexpected: {key} {list(ours[key])}" for key in extra[:13]),
            *(f"mismatched: {key} is {list(ours[key])}, not {list(theirs[key])}" for key in unlike[:13]),
        ]
        heading = f"the result differs from {target.name} in {len(missing + extra + unlike)} tensors:"
        raise MismatchError(
            bullets(heading, lines), *([(key,) for key in keys] for keys in (missing, extra, unlike))
        )
    tensors = remap(tensors, lambda name: None if name in tied else name) if tied else tensors
    if not companions.origin(target.context):
        return tensors
    result = rekeyed(
        tensors, {key: key for key in tensors.keys()}, replace(tensors.context, home=target.context.home)
    )
    result.traits = result.traits._replace(versions=result.traits.versions | target.traits.versions)
    return result
