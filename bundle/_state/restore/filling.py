"""Fills a template: compares, then verifies, and only then changes anything."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise, repeat
from operator import attrgetter
from typing import Any

from bundle._core.batching import collector_paused, host_groups
from bundle._core.dtypes import Array
from bundle._core.errors import BundleError
from bundle._core.region import Box
from bundle._core.reporting import bullets, listed, notify
from bundle._core.tensors import Request, Tensors
from bundle._state.restore.matching import Match, Targets
from bundle._state.restore.sharing import clashes
from bundle._state.tree import where

_HELD_SIZE = 32 << 20  # Up to this much is kept from its verification, and so is read only once.


class MismatchError(BundleError, ValueError):
    """The template does not fit the checkpoint."""


def fill(tensors: Tensors, template: Any, strict: bool, verify_first: bool) -> Any:
    with collector_paused(len(tensors.keys())):
        return _fill(tensors, template, strict, verify_first)


def _fill(tensors: Tensors, template: Any, strict: bool, verify_first: bool) -> Any:
    match = Match(tensors, template)
    _judge(tensors, match, strict)
    boxes = [
        adapter.local_boxes(own)
        for own, adapter in zip(match.targets.templates, match.targets.adapters, strict=True)
    ]
    sizes, held = list(map(attrgetter("nbytes"), match.infos)), None
    if not verify_first:
        tensors.check(match.keys)
    elif sum(sizes) <= _HELD_SIZE:
        held = tensors.read(_requests(match.keys, boxes, repeat(None)))
    else:
        tensors.verify(_requests(match.keys, boxes, repeat(None)))
    for key, array in zip(list(match.fresh), tensors.read_whole(list(match.fresh)), strict=True):
        match.fresh[key] = array.copy() if tensors.traits.is_resident else array
    for group in host_groups(sizes) if held is None else [slice(None)]:
        leaves, templates, adapters, _ = Targets._make(column[group] for column in match.targets)
        if (arrays := held) is None:
            outs = (
                out
                for own, adapter in zip(templates, adapters, strict=True)
                for out in adapter.destinations(own)
            )
            arrays = tensors.read(_requests(match.keys[group], boxes[group], outs))
        edges = pairwise(accumulate(map(len, boxes[group]), initial=0))
        match.filled += [
            adapter.filled(own, arrays[start:stop], leaf[1], held is None)
            for leaf, own, adapter, (start, stop) in zip(leaves, templates, adapters, edges, strict=True)
        ]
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
    if match.lacks_tensors and not (match.keys or match.fresh):
        raise MismatchError(f"{tensors.name} has none of the template's tensors")
    for notice in match.notices:
        notify(notice)
    if match.missing:
        left = listed([where(path) for path in match.missing], 20, str)
        notify(f"{tensors.name} has nothing for these, which stay as they were: {left}")


def _requests(
    keys: Sequence[str], boxes: Sequence[Sequence[Box | None]], outs: Iterator[Array | None]
) -> list[Request]:
    """One for each box of a tensor that this process holds."""
    return [(key, box, next(outs)) for key, own in zip(keys, boxes, strict=True) for box in own]
