"""Values that ought to be alike on all ranks but are not. Each rank's are stored, so it gets its own back.

The tree has the lowest rank's values, and one more entry at its top, which docs/format.md describes.
"""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from bundle._core.errors import CorruptError, MismatchError, UnsupportedError
from bundle._core.reporting import listed
from bundle._core.tensors import TensorInfo, Tensors, Tree
from bundle._state import ranked
from bundle._state import tree as trees
from bundle._state.kinds import Leaf
from bundle._state.record import RANKS_KEY
from bundle._state.remap import rekeyed
from bundle._state.tree import DROP, Path

_VERSION = 1


class Holding(NamedTuple):
    """What one rank's state holds, besides its tree."""

    whole: Mapping[str, tuple[TensorInfo, Hashable]]  # Each tensor that is not sharded, with its hash.
    ties: Mapping[str, str]
    buffers: Collection[str]  # The keys of a model's buffers.
    ranked: Collection[Path]  # The paths that are kept for each rank already.


def joined(roots: Sequence[Any], holdings: Sequence[Holding]) -> tuple[Any, list[dict[str, str]]]:
    """Returns one tree for all ranks. For each rank, it also maps the keys that it writes to its own keys."""
    root = roots[0]
    for other in {id(rank_root): rank_root for rank_root in roots if rank_root is not root}.values():
        root = trees.union(root, other, lambda _: None)
    usual = {key: value for holding in reversed(holdings) for key, value in holding.whole.items()}
    tasks, changes = [dict[str, str]() for _ in roots], list[dict[str, Any]]()
    for rank, (rank_root, holding) in enumerate(zip(roots, holdings, strict=True)):
        odd = {key for key, content in holding.whole.items() if content != usual[key]}
        if odd or rank_root is not root:
            for path, node in _differences(root, rank_root, odd, holding.ranked):
                keys = {
                    leaf.key: f"{RANKS_KEY}/{rank}/{leaf.key}"
                    for leaf in trees.leaves(node)
                    if leaf.key in holding.whole
                }
                tasks[rank] |= {new: key for key, new in keys.items()}
                change = {
                    "rank": rank,
                    "path": path,
                    "is_buffer": type(node) is Leaf and node.key in holding.buffers,
                }
                stored = trees.map_leaves(node, lambda leaf: Leaf(keys.get(leaf.key, leaf.key), leaf.kind))  # noqa: B023
                changes.append(change if node is DROP else change | {"value": stored})
    loads, owners = [0] * len(roots), dict[str, int]()
    for key in (leaf.key for leaf in trees.leaves(root) if leaf.key in usual):
        holders = [rank for rank, holding in enumerate(holdings) if holding.whole.get(key) == usual[key]]
        if (owner := owners.get(holdings[holders[0]].ties.get(key, key))) not in holders:
            owner = min(holders, key=loads.__getitem__)
            loads[owner] += usual[key][0].nbytes
        owners[key] = owner
        tasks[owner][key] = key
    if changes and not isinstance(root, Mapping):
        paths = list(dict.fromkeys(trees.where(change["path"]) for change in changes))
        raise UnsupportedError(f"{listed(paths, spell=str)} differ between ranks; make the state a dict")
    entry = RANKS_KEY, {"version": _VERSION, "size": len(roots), "changes": changes}
    return trees.rebuild(root, [*root.items(), entry]) if changes else root, tasks


def _differences(
    common: Any, of_rank: Any, odd: set[str], skipped: Collection[Path], path: Path = ()
) -> list[tuple[Path, Any]]:
    """Where a rank's tree departs from the common one, with what it has there. Tensors that it lacks stay."""
    ours, theirs = trees.children(of_rank), trees.children(common)
    if path in skipped or (of_rank is None and trees.leaves(common)):
        return []
    if ours is None or theirs is None:
        return (
            []
            if trees.is_same(common, of_rank) and not (type(of_rank) is Leaf and of_rank.key in odd)
            else [(path, of_rank)]
        )
    mine, shared = dict(ours), dict(theirs)
    if mine.keys() != shared.keys() and not (isinstance(of_rank, Mapping) and isinstance(common, Mapping)):
        return [(path, of_rank)]
    lacking = [((*path, key), DROP) for key, child in theirs if key not in mine and not trees.leaves(child)]
    return lacking + [
        found for k, child in ours for found in _differences(shared[k], child, odd, skipped, (*path, k))
    ]


def for_this_rank(
    tensors: Tensors, strict: bool, is_resuming: bool, may_differ: Callable[[Path], bool]
) -> Tensors:
    """The tensors, with this rank's own values in their places.

    On another number of ranks, buffers are the lowest rank's. A mere load there keeps any other differences
    in view, and a restore refuses them.
    """
    tree = tensors.context.tree
    assert tree is not None
    here, entry = ranked.place.get() or ranked.place_in_job(), tree.root[RANKS_KEY]
    root = trees.rebuild(tree.root, [item for item in tree.root.items() if item[0] != RANKS_KEY])
    try:
        if entry["version"] != _VERSION:
            raise UnsupportedError(
                f"{tensors.name}: {RANKS_KEY} has a later format version; upgrade tensorbundle"
            )
        changes = [change for change in entry["changes"] if change["rank"] == here.rank]
        if entry["size"] == here.size:
            for change in changes:
                root = _changed(root, change["path"], change.get("value", DROP))
        lost = [
            change["path"]
            for change in entry["changes"]
            if not change["is_buffer"]
            and "value" in change
            and entry["size"] != here.size
            and not may_differ(tuple(change["path"]))
        ]
    except (LookupError, TypeError, AttributeError):
        raise CorruptError(f"{tensors.name}: its entry {RANKS_KEY} is malformed") from None
    if lost and not is_resuming:
        return tensors
    if lost and strict:
        paths = list(dict.fromkeys(map(tuple, lost)))
        raise MismatchError(
            f"{listed(list(map(trees.where, paths)), spell=str)} differed between the {entry['size']} "
            f"ranks that saved {tensors.name}, and there are now {here.size}; "
            "name them in skip= to leave them, or pass strict=False to take the lowest rank's. A pipeline "
            "moves to another number of stages only if its layers have their names in the whole model",
            mismatched=paths,
        )
    keys = {leaf.key: leaf.key for leaf in trees.leaves(root)}
    return rekeyed(tensors, keys, replace(tensors.context, tree=Tree(root)))


def parts_of_other_ranks(tensors: Tensors) -> dict[str, str]:
    """For each key with another rank's values of a tensor, that tensor's key. Buffers do not count."""
    root = tensors.context.tree.root if tensors.context.tree else None
    entry = root.get(RANKS_KEY) if isinstance(root, Mapping) else None
    changes = entry.get("changes") or () if isinstance(entry, Mapping) else ()
    values = (
        change.get("value")
        for change in changes
        if isinstance(change, Mapping) and not change.get("is_buffer")
    )
    return {leaf.key: leaf.key.split("/", 2)[-1] for value in values for leaf in trees.leaves(value)}


def _changed(node: Any, path: Sequence[Any], value: Any) -> Any:
    if not path or (items := trees.children(node)) is None:
        return node if path else value
    changed = [(key, _changed(child, path[1:], value) if key == path[0] else child) for key, child in items]
    return trees.rebuild(node, [item for item in changed if item[1] is not DROP])
