"""Fills a template: compares, then verifies, and only then changes anything."""

from collections.abc import Iterator
from typing import Any

from bundle._core.batching import collector_paused
from bundle._core.errors import BundleError
from bundle._core.reporting import bullets, notify, some
from bundle._core.tensors import Request, Tensors
from bundle._restore.matching import Match
from bundle._restore.sharing import clashes
from bundle._state.tree import where

_GROUP_SIZE = 256 << 20  # Bounds the host copies of an accelerator's tensors that are alive at once.


class MismatchError(BundleError, ValueError):
    """The template does not fit the checkpoint."""


def fill(tensors: Tensors, template: Any, strict: bool, verify_first: bool) -> Any:
    with collector_paused(len(tensors.keys())):
        return _fill(tensors, template, strict, verify_first)


def _fill(tensors: Tensors, template: Any, strict: bool, verify_first: bool) -> Any:
    match = Match(tensors, template)
    _judge(tensors, match, strict)
    boxes = [target.adapter.local_boxes(target.template) for target in match.targets]
    if verify_first:
        tensors.verify(
            [(t.leaf.key, box, None) for t, own in zip(match.targets, boxes, strict=True) for box in own]
        )
    else:
        tensors.check([target.leaf.key for target in match.targets])
    for key, array in zip(list(match.fresh), tensors.read_whole(list(match.fresh)), strict=True):
        match.fresh[key] = array.copy() if tensors.traits.is_resident else array
    for group in _groups(match):
        requests: list[Request] = []
        for at in group:
            leaf, target, adapter, _ = match.targets[at]
            for box, out in zip(boxes[at], adapter.destinations(target), strict=True):
                requests.append((leaf.key, box, out))
        arrays, start = tensors.read(requests), 0
        for at in group:
            leaf, target, adapter, _ = match.targets[at]
            own, start = arrays[start : start + len(boxes[at])], start + len(boxes[at])
            match.filled.append(adapter.as_saved(adapter.filled(target, own), leaf.kind, target))
    result = match.result()
    for step in match.last_steps:
        step()
    return result


def _judge(tensors: Tensors, match: Match, strict: bool) -> None:
    problems = match.mismatched or clashes(tensors, match.targets, match.infos)
    if strict:
        missing = [f"missing: {where(path)}" for path in match.missing]
        problems = [*missing, *(f"unexpected: {where(path)}" for path in match.unexpected), *problems]
    if problems:
        raise MismatchError(bullets(f"{tensors.name} does not fit the template:", problems))
    if match.lacks_tensors and not (match.targets or match.fresh):
        raise MismatchError(f"{tensors.name} has none of the template's tensors")
    for notice in match.notices:
        notify(notice)
    if match.missing:
        left = some([where(path) for path in match.missing], 20, str)
        notify(f"{tensors.name} has nothing for these, which stay as they were: {left}")


def _groups(match: Match) -> Iterator[range]:
    start, size = 0, 0
    for at, info in enumerate(match.infos):
        size += info.nbytes
        if size >= _GROUP_SIZE:
            yield range(start, at + 1)
            start, size = at + 1, 0
    yield range(start, len(match.infos))
