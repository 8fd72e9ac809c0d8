"""Gives a checkpoint the keys, the graph and the other files of a template, matching values by variable."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bundle._core import dtypes
from bundle._core.derived import Derived, Operand, Recipe
from bundle._core.errors import MismatchError
from bundle._core.reporting import bullets, listed
from bundle._core.roles import OF_MODEL, Role
from bundle._core.tensors import TensorInfo, Tensors
from bundle._models.agreement import asset_risks
from bundle._state.graph.variables import Variable, Variables
from bundle.ops._cast import FLOATS, Conversion
from bundle.ops._learned import lacked_by

Pairs = dict[str, str]  # The source's key for each of the template's.
_TAKEN = {*OF_MODEL, Role.TABLE}
_NUMBERED = re.compile(r"(?P<kind>.*?)(?:_(?P<number>\d+))?")
_EXPORTED = re.compile(r"variables/\d+/\.ATTRIBUTES/\w+")  # Keras 3's export only numbers them.
_BY_POSITION = re.compile(r"^variables/\d+/|(^|/)(layer(_with_weights)?-|_operations/|_layers/)\d+/")
_MAX_PREFIX = 4  # Steps that may come before a path or a name, on either side.


class _Way(NamedTuple):
    pairs: Pairs
    rivals: list[str]  # Prefixes that would each do, as a model's and its moving average's would.


def into_template(tensors: Tensors, template: Tensors) -> Tensors:
    """Seeds, counters, metrics and an optimizer's state stay as the template has them."""
    ours, theirs = Variables(tensors), Variables(template)
    given = [variable for variable in ours.all() if variable.role in _TAKEN]
    wanted = [variable for variable in theirs.all() if variable.role in _TAKEN]
    if not any(variable.role == Role.TABLE for variable in given):
        wanted = [variable for variable in wanted if variable.role != Role.TABLE]
    pairs, rivals = _matched(wanted, theirs, given, ours, tensors)
    if any(found != key for key, found in pairs.items()) or len(pairs) < len(wanted):
        # Keras' automatic names could pair the template with layers of two models, so each is tried alone.
        groups = defaultdict[str, list[Variable]](list)
        for variable in given:
            groups[ours.home(variable.key).partition("/")[0]].append(variable)
        alone = {
            name: way
            for name, group in groups.items()
            if len(group) == len(wanted) < len(given)
            if len((way := _matched(wanted, theirs, group, ours, tensors)).pairs) == len(wanted)
            if all(tensors.info(found).shape == template.info(key).shape for key, found in way.pairs.items())
        }
        if alone:
            pairs, rivals = next(iter(alone.values())).pairs, list(alone) if len(alone) > 1 else []
    _expect_fit(pairs, wanted, tensors, template)
    if rivals:
        problem = f"{tensors.name} has the template's variables under each of {listed(rivals)}"
        raise MismatchError(f"{problem}; choose one with --include")
    origins = {key: (tensors, pairs[key]) if key in pairs else (template, key) for key in template.keys()}
    fitting = _Fitting(zip(pairs, template.infos(list(pairs)), strict=True))
    context, risks = replace(template.context, metrics={}), asset_risks([tensors, template])
    risks += _constants_that_differ(pairs, wanted, tensors, template)
    return Derived([template, tensors], origins, context, fitting, template.omitted, risks=risks)


def _matched(
    wanted: Sequence[Variable], theirs: Variables, given: Sequence[Variable], ours: Variables, source: Tensors
) -> _Way:
    by_path = _best(_by_ends(_labels(wanted, theirs.paths), _labels(given, ours.paths)))
    by_name = [_best(_by_ends(_labels(wanted, _name_of(theirs)), _labels(given, _name_of(ours))))]
    if len(wanted) == len(given):
        by_name.append(_best(_by_ends(_renumbered(wanted), _renumbered(given))))
    if not any(_BY_POSITION.search(variable.key) for variable in wanted):
        return max([by_path, *by_name], key=lambda way: len(way.pairs))
    by_position = [by_path, _Way(_by_order(wanted, given, source), [])]
    agreeing = [
        way._replace(
            pairs={a: b for a, b in way.pairs.items() if _may_be_one_layer(theirs.name(a), ours.name(b))}
        )
        for way in by_position
    ]
    return max([*by_name, *agreeing], key=lambda way: len(way.pairs))


def _may_be_one_layer(name: str, other: str) -> bool:
    """Whether two variables' names agree on their layer, apart from Keras' automatic numbers.

    In a subclassed model, TensorFlow may know only the model's name.
    """
    stems = [{re.sub(r"_\d+$", "", segment) for segment in path.split("/")[:-1]} for path in (name, other)]
    return stems[0] <= stems[1] or stems[1] <= stems[0]


def _constants_that_differ(
    pairs: Pairs, wanted: Sequence[Variable], tensors: Tensors, template: Tensors
) -> list[str]:
    """Keras 3 exports some of what a model has learnt as constants of its graph, which no edit reaches."""
    advice = "export the template from a model that has the same"
    reasons = [
        f"{template.name} does not have the vocabulary or bins {listed(list(values), 4)}; {advice}"
        for values in lacked_by(template, tensors)
    ]
    for key, name, *_ in wanted:
        if _EXPORTED.fullmatch(key) and name.endswith(("/mean", "/variance")):
            old, new = template.read_whole([key])[0], tensors.read_whole([pairs[key]])[0]
            if not np.allclose(old, new, rtol=1e-6, atol=0):
                reasons.append(f"{template.name} holds other values of {name!r} as constants; {advice}")
    return reasons


def _name_of(variables: Variables) -> Callable[[str], list[str]]:
    return lambda key: [variables.name(key) or key]


def _labels(variables: Sequence[Variable], labels_of: Callable[[str], list[str]]) -> dict[str, str]:
    """The key for each label that only one variable has."""
    pairs = [(label, variable.key) for variable in variables for label in labels_of(variable.key)]
    uses = Counter(label for label, _ in pairs)
    return {label: key for label, key in pairs if uses[label] == 1}


def _renumbered(variables: Sequence[Variable]) -> dict[str, str]:
    """Keras numbers its layers through a whole process, so `dense_7` may be another process's `dense`."""
    segments = {
        variable.key: list(map(_NUMBERED.fullmatch, variable.name.split("/"))) for variable in variables
    }
    numbers = defaultdict[str, set[int]](set)
    for segment in (segment for path in segments.values() for segment in path if segment):
        numbers[segment["kind"]].add(int(segment["number"] or 0))
    ranks = {kind: {number: at for at, number in enumerate(sorted(seen))} for kind, seen in numbers.items()}

    def label(key: str) -> list[str]:
        return [
            "/".join(f"{s['kind']}_{ranks[s['kind']][int(s['number'] or 0)]}" for s in segments[key] if s)
        ]

    return _labels([variable for variable in variables if variable.name], label)


def _by_order(wanted: Sequence[Variable], given: Sequence[Variable], source: Tensors) -> Pairs:
    """A subclassed model may give all its kernels one name. Only our own record knows their order."""
    if not all(_EXPORTED.fullmatch(variable.key) for variable in wanted):
        return {}
    by_key = {variable.key: variable for variable in given}
    ours = [by_key[key] for key in source.context.variables if key in by_key]
    theirs = sorted(wanted, key=lambda variable: int(variable.key.split("/")[1]))
    kinds = [[variable.name.rpartition("/")[2] for variable in side] for side in (ours, theirs)]
    is_one_model = len({variable.key.partition("/")[0] for variable in ours}) == 1
    return (
        {a.key: b.key for a, b in zip(theirs, ours, strict=True)}
        if is_one_model and kinds[0] == kinds[1]
        else {}
    )


def _by_ends(wanted: Mapping[str, str], given: Mapping[str, str]) -> Iterator[tuple[int, str, Pairs]]:
    """For each two prefixes: their depth, the source's, and the pairs whose labels are equal after them."""
    ends = defaultdict[str, list[tuple[str, str]]](list)
    for label, key in given.items():
        for prefix, end in _splits(label):
            ends[end].append((prefix, key))
    ways = defaultdict[tuple[str, str], Pairs](dict)
    for label, key in wanted.items():
        for start, end in _splits(label):
            # Where both have a prefix, only one segment may differ, as two names of one model do.
            if start.count("/") <= 1:
                for prefix, found in ends[end]:
                    if not (start and prefix) or (prefix.count("/") == 1 and "/" in end.partition("/.")[0]):
                        ways[start, prefix].setdefault(key, found)
    return ((start.count("/"), prefix, pairs) for (start, prefix), pairs in ways.items())


def _splits(label: str) -> Iterator[tuple[str, str]]:
    path = label.partition("/.ATTRIBUTES/")[0]
    cuts = [0, *(found.end() for found in re.finditer("/", path))][: _MAX_PREFIX + 1]
    return ((label[:at], label[at:]) for at in cuts)


def _best(ways: Iterator[tuple[int, str, Pairs]]) -> _Way:
    """The way that pairs the most."""
    sound = [way for way in ways if len(set(way[2].values())) == len(way[2])]
    most = max(((len(pairs), -depth, not prefix) for depth, prefix, pairs in sound), default=None)
    best = {prefix: pairs for depth, prefix, pairs in sound if (len(pairs), -depth, not prefix) == most}
    first = next(iter(best.values()), {})
    rivals = [prefix for prefix, pairs in best.items() if pairs != first and pairs.keys() == first.keys()]
    return _Way(first, [next(iter(best)), *rivals] if rivals else [])


def _expect_fit(pairs: Pairs, wanted: Sequence[Variable], tensors: Tensors, template: Tensors) -> None:
    missing = [variable for variable in wanted if variable.key not in pairs]
    problems = [f"nothing matches {variable.name or variable.key!r}" for variable in missing]
    mismatched = []
    for key, found in pairs.items():
        ours, theirs = tensors.info(found), template.info(key)
        are_floats = {ours.dtype_name, theirs.dtype_name} <= {*FLOATS}
        may_differ = key.endswith(("-keys", "-values"))
        if (ours.shape != theirs.shape and not may_differ) or not (
            are_floats or ours.dtype_name == theirs.dtype_name
        ):
            mismatched.append((key,))
            forms = [f"{info.dtype_name} {info.shape}" for info in (theirs, ours)]
            problems.append(f"{key!r} is {forms[0]}, but {found!r} is {forms[1]}")
    if problems or not pairs:
        heading = f"{tensors.name} does not fill the weights of {template.name}:"
        raise MismatchError(
            bullets(heading, problems or ["it has none"]), [(v.key,) for v in missing], [], mismatched
        )


class _Fitting(dict[str, TensorInfo]):
    """Gives each value the template's dtype and slices."""

    def __call__(self, key: str, origin: Operand, info: TensorInfo) -> Recipe | None:
        wanted = self.get(key, info)
        if wanted == info or wanted.shape != info.shape:
            return None
        if wanted.dtype_name == info.dtype_name:
            return Recipe(replace(info, slices=wanted.slices), [origin])
        return Recipe(
            wanted, [origin], Conversion(key, dtypes.BY_NAME[wanted.dtype_name]), is_elementwise=True
        )
