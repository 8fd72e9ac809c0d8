"""Fills a template: compares, then verifies, and only then changes anything."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from itertools import accumulate, groupby, repeat
from operator import attrgetter
from typing import Any

from bundle._core.batching import collector_paused, host_groups
from bundle._core.dtypes import Array
from bundle._core.errors import MismatchError
from bundle._core.region import Box
from bundle._core.reporting import listed, notify
from bundle._core.tensors import Request, Tensors
from bundle._frameworks.base import Live
from bundle._state import ranked
from bundle._state import tree as trees
from bundle._state.restore.leeway import Leeway, patterns_for
from bundle._state.restore.matching import Match
from bundle._state.restore.sharing import clashes
from bundle._state.tree import Path, where

_HELD_SIZE = 32 << 20  # Up to this much is kept from its verification, and so is read only once.
_MAX_SHOWN = 15


def fill(tensors: Tensors, template: Any, strict: bool, verify_first: bool, leeway: Leeway) -> Any:
    with collector_paused(len(tensors.keys())):
        match = Match(tensors, template, leeway)
        try:
            _judge(tensors, match, strict)
            return _fill(tensors, match, verify_first)
        finally:
            # Its fillers refer back to it, and that cycle would keep the template's memory alive.
            vars(match).clear()


def _fill(tensors: Tensors, match: Match, verify_first: bool) -> Any:
    leaves, templates, usual, _ = match.targets
    fillers = {adapter: adapter.for_filling() for adapter in set(usual)}
    adapters = list(map(fillers.__getitem__, usual))
    boxes: Sequence[Sequence[Box | None]] = [(None,)] * len(templates)
    if not match.are_ordinary:
        boxes = [adapter.local_boxes(template) for template, adapter in zip(templates, adapters, strict=True)]
    sizes, held = list(map(attrgetter("nbytes"), match.infos)), None
    if not verify_first:
        tensors.check(match.keys)
    elif sum(sizes) <= _HELD_SIZE:
        held = (
            tensors.read_whole(match.keys)
            if match.are_ordinary
            else tensors.read(_requests(match.keys, boxes, repeat(None)))
        )
    else:
        tensors.verify(_requests(match.keys, boxes, repeat(None)))
    for key, array in zip(list(match.fresh), tensors.read_whole(list(match.fresh)), strict=True):
        match.fresh[key] = array.copy() if tensors.traits.is_resident else array
    edges = list(accumulate(map(len, boxes), initial=0))

    def fill_run(start: int, stop: int) -> None:
        if held is not None and match.are_ordinary:
            match.filled[start:stop] = adapters[0].filled_with_copies(templates[start:stop], held[start:stop])
            return
        if (arrays := held) is None:
            outs = (out for at in range(start, stop) for out in adapters[at].destinations(templates[at]))
            arrays = tensors.read(_requests(match.keys[start:stop], boxes[start:stop], outs))
        base = edges[start] if held is None else 0
        match.filled[start:stop] = [
            adapters[at].filled(
                templates[at], arrays[edges[at] - base : edges[at + 1] - base], leaves[at][1], held is None
            )
            for at in range(start, stop)
        ]

    def end_run(is_last: bool) -> None:
        for filler in fillers.values():
            filler.end_run(is_last)

    pending = [True] * len(leaves)

    def fill_targets(wanted: range) -> None:
        try:
            for is_pending, run in groupby(wanted, pending.copy().__getitem__):
                start, stop = (numbers := list(run))[0], numbers[-1] + 1
                pending[start:stop] = repeat(False, stop - start)
                if is_pending:
                    for group in host_groups(sizes[start:stop]):
                        fill_run(start + group.start, start + group.stop)
                        end_run(False)
        finally:
            end_run(True)

    with ExitStack() as undoing:
        for live, targets, run in match.first_steps:
            with suppress(Exception):  # Some have no state until they are started.
                undoing.callback(_put_back, live, copy.deepcopy(live.take()))
            if targets:
                fill_targets(targets)
            run()
        undoing.pop_all()
    fill_targets(range(len(leaves)))
    result = match.result()
    for step in match.last_steps:
        step()
    return result


def _put_back(live: Live, state: Any) -> None:
    with suppress(Exception):  # The failure that led here is the one to report.
        live.put(state)


def _unused_by_all(unused: list[list[Path]]) -> list[Path]:
    """Each rank gives the paths that it leaves unused, with everything below them."""
    sets, paths = list(map(set, unused)), dict.fromkeys(path for of_rank in unused for path in of_rank)
    return [
        path
        for path in paths
        if all(any(path[:n] in of_rank for n in range(len(path) + 1)) for of_rank in sets)
    ]


def _judge(tensors: Tensors, match: Match, strict: bool) -> None:
    if pool := ranked.pooling.get():
        match.unexpected = _unused_by_all(pool(match.unexpected))
    mismatched = match.mismatched
    if not (mismatched or match.are_ordinary):
        mismatched = clashes(tensors, match.targets, match.infos)
    is_unfilled = match.lacks_tensors and not (match.keys or match.fresh)
    missing, unexpected = (match.missing, match.unexpected) if strict or is_unfilled else ([], [])
    if strict:
        mismatched = [
            *mismatched,
            *((path, f"{why}; skip={trees.label(path)!r} leaves it") for path, why in match.unrestorable),
        ]
    if missing or unexpected or mismatched:
        groups = {
            "missing": list(map(where, missing)),
            "unexpected": list(map(where, unexpected)),
            "mismatched": [f"{where(path)} {problem}" for path, problem in mismatched],
        }
        # Some of each, so that a wrong prefix shows the saved names beside the missing ones.
        lines = [f"{kind}: {line}" for kind, found in groups.items() for line in found[:_MAX_SHOWN]]
        lines += [
            f"and {len(found) - _MAX_SHOWN:,} more {kind}"
            for kind, found in groups.items()
            if found[_MAX_SHOWN:]
        ]
        heading = (
            "has none of the template's tensors"
            if is_unfilled and not strict
            else "does not fit the template"
        )
        if (new := [*missing, *match.resized]) and not is_unfilled:
            lines.append(f"to leave the template's own values there, pass fresh={patterns_for(new)}")
        if unexpected and not is_unfilled:
            lines.append(f"to pass over what was saved, pass skip={patterns_for(unexpected)}")
        message = "\n  ".join([f"{tensors.name} {heading}:", *lines])
        raise MismatchError(message, missing, unexpected, [path for path, _ in mismatched])
    for notice in (
        *match.notices,
        *(f"{where(path)} {why}, so it stays as it was" for path, why in match.unrestorable),
    ):
        notify(notice)
    if match.missing:
        left = listed([where(path) for path in match.missing], 20, str)
        notify(f"{tensors.name} has nothing for these, which stay as they were: {left}")


def _requests(
    keys: Sequence[str], boxes: Sequence[Sequence[Box | None]], outs: Iterator[Array | None]
) -> list[Request]:
    """A request for each box of a tensor that this process holds."""
    return [
        (key, box, next(outs)) for key, tensor_boxes in zip(keys, boxes, strict=True) for box in tensor_boxes
    ]
