"""A rules file, checked. docs/translating.md describes it."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from bundle._core.reporting import unknown
from bundle._storage import Options
from bundle.ops._yaml import read_yaml

Rules = str | os.PathLike[str] | Sequence[Mapping[str, Any]]
_FIELDS = ("from", "to", "transpose", "axis", "sizes")
_BLANK = re.compile(r"\{(\w+)\}", re.ASCII)
_MAX_BLANKS = 6  # Each multiplies the time that a failing match takes.


class Rule(NamedTuple):
    label: str
    sources: list[str]
    targets: list[str]  # Empty to drop the tensor.
    transpose: bool | list[int]
    axis: int  # Of the tensors on the side of `to`, like `sizes`.
    sizes: list[int] | None

    def error(self, problem: str) -> ValueError:
        return ValueError(f"{self.label}: {problem}")

    def match(self, key: str) -> tuple[int, dict[str, str]] | None:
        """Which of the sources the key is, and what each blank stands for."""
        for at, template in enumerate(self.sources):
            if found := _pattern(template).fullmatch(key):
                return at, {name[1:]: text for name, text in found.groupdict().items()}
        return None

    @property
    def takes_anything(self) -> bool:
        return bool(_BLANK.fullmatch(self.sources[0]))


class Finder:
    """Finds the first rule that takes a name. It tries only those whose fixed start or end the name has."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules, self._by_text = rules, defaultdict[tuple[int, str], list[int]](list)
        for number, rule in enumerate(rules):
            for parts in map(_BLANK.split, rule.sources):
                start, end = parts[0], parts[-1]
                self._by_text[(len(start), start) if len(start) >= len(end) else (-len(end), end)].append(
                    number
                )
        self._sizes = {size for size, _ in self._by_text}

    def first(self, spellings: Collection[str]) -> tuple[int, tuple[int, dict[str, str]]] | None:
        """The rule's number, and its match."""
        labels = (
            (size, text[:size] if size >= 0 else text[size:]) for text in spellings for size in self._sizes
        )
        for number in sorted({number for label in labels for number in self._by_text.get(label, ())}):
            if found := next(filter(None, map(self._rules[number].match, spellings)), None):
                return number, found
        return None


def filled(template: str, blanks: Mapping[str, str]) -> str:
    return _BLANK.sub(lambda blank: blanks[blank[1]], template)


@cache
def _pattern(template: str) -> re.Pattern[str]:
    parts = _BLANK.split(template)
    names = parts[1::2]
    groups = [f"(?P=_{name})" if name in names[:at] else f"(?P<_{name}>.*?)" for at, name in enumerate(names)]
    return re.compile(
        "".join(re.escape(a) + b for a, b in zip(parts[::2], [*groups, ""], strict=True)), re.DOTALL
    )


def read_rules(rules: Rules, storage_options: Options) -> list[Rule]:
    name = "the rules"
    if isinstance(rules, str | os.PathLike):
        name, rules = os.fspath(rules), read_yaml(rules, storage_options)[0]
    if not isinstance(rules, list | tuple) or not rules:
        raise ValueError(f"{name} must be a list of rules, each like `- {{from: OLD, to: NEW}}`")
    return [_rule(f"{name}, rule {number}", fields) for number, fields in enumerate(rules, 1)]


def _rule(label: str, fields: Any) -> Rule:
    if not isinstance(fields, Mapping):
        raise ValueError(f"{label}: it must be like `{{from: OLD, to: NEW}}`")
    sides: list[Any] = [
        side if isinstance(side, list | tuple) else [side] for side in (fields.get("from"), fields.get("to"))
    ]
    sources, targets = list(sides[0]), [] if fields.get("to") is None else list(sides[1])
    rule = Rule(
        label, sources, targets, fields.get("transpose", False), fields.get("axis", 0), fields.get("sizes")
    )
    if problem := _problem(rule, fields):
        raise rule.error(problem)
    return rule


def _are_integers(values: Any) -> bool:
    return isinstance(values, list | tuple) and all(type(value) is int and value >= 0 for value in values)


def _problem(rule: Rule, fields: Mapping[str, Any]) -> str | None:
    _, sources, targets, transpose, axis, sizes = rule
    names, parts = [*sources, *targets], max(len(sources), len(targets)) if targets else 1
    if strange := [name for name in fields if name not in _FIELDS]:
        return unknown("field", strange[0], _FIELDS)
    if not fields.get("from") or "to" not in fields or fields["to"] == []:
        return "it needs both `from` and `to`; `to: null` drops a tensor"
    if not all(isinstance(name, str) and name for name in names):
        return "`from` and `to` take a name or a list; put a name in quotes if it has braces or is a number"
    if transpose and not targets:
        return "it drops its tensor, so there is nothing to transpose"
    if targets == ["None"]:
        return "write `to: null` to drop a tensor"
    if odd := [name for name in names if {"{", "}"} & set(_BLANK.sub("", name))]:
        return f"in {odd[0]!r}, braces must hold a word, as in {{n}}"
    blanks = [sorted(set(_BLANK.findall(name))) for name in names]
    if targets and any(names != blanks[0] for names in blanks):
        return (
            f"every name must have the same blanks, so that the rule can be reversed, but they have {blanks}"
        )
    if max(map(len, blanks)) > _MAX_BLANKS:
        return f"a name may have at most {_MAX_BLANKS} blanks"
    if min(len(sources), len(targets)) > 1 or len(set(sources)) < len(sources):
        return "it may join several different tensors or split one, but not both"
    if not (
        isinstance(transpose, bool)
        or (_are_integers(transpose) and sorted(transpose) == [*range(len(transpose))])
    ):
        return f"`transpose` is true, or an order of axes such as [1, 0, 2], not {transpose!r}"
    if parts == 1:
        return (
            "`axis` and `sizes` are only for a rule with a list of names"
            if {"axis", "sizes"} & {*fields}
            else None
        )
    if "axis" not in fields or type(axis) is not int:
        return "it needs `axis`, the number of the axis to join or split"
    if sizes is not None and not (_are_integers(sizes) and len(sizes) == parts):
        return f"`sizes` must be a list of {parts} numbers, one for each part"
    return None
