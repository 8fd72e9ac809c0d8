"""Finds each parameter in the ranks' flat partitions."""

import errno
import math
import re
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from bundle._core import dtypes, region
from bundle._core.derived import Chunk, Operand, Recipe
from bundle._core.dtypes import Array
from bundle._core.errors import CorruptError, UnsupportedError
from bundle._core.region import Shape
from bundle._core.reporting import listed
from bundle._core.tensors import Context, TensorInfo, Tensors, Tree
from bundle._formats.composite import Composite, pooled
from bundle._formats.torch.reader import TorchTensors
from bundle._formats.zero import MODEL_FILE, OPTIMIZER_FILE
from bundle._state import tree as trees
from bundle._state.tree import Leaf
from bundle._storage import Location

_JOIN_FIRST = "join it with DeepSpeed's ds_to_universal.py first"

Run = tuple[TorchTensors, str, int, int]  # A flat tensor of a file, and the start and length of a run in it.
Found = dict[str, Operand | Recipe]


def open_zero(location: Location) -> Tensors:
    folder = location.folder
    names = [name for name in folder.names() if name.endswith("_states.pt")]
    matches = {name: OPTIMIZER_FILE.fullmatch(name) or MODEL_FILE.fullmatch(name) for name in names}
    if others := sorted(name for name, match in matches.items() if not match or int(match[2])):
        raise UnsupportedError(
            f"{folder} is split by tensor, pipeline or expert parallelism, as {listed(others, 3)} show; "
            + _JOIN_FIRST
        )
    ranked = [_in_rank_order(folder, names, form) for form in (OPTIMIZER_FILE, MODEL_FILE)]
    names = [*ranked[0], *ranked[1]]
    files = [
        TorchTensors(folder / name, file) for name, file in zip(names, pooled(folder, names), strict=True)
    ]
    try:
        return _Zero(folder, files[: len(ranked[0])], files[len(ranked[0]) :]).opened(location)
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise CorruptError(f"{folder}: its files do not hold what ZeRO saves ({error!r})") from None


def _in_rank_order(folder: Location, names: list[str], form: re.Pattern[str]) -> list[str]:
    ranks = sorted((int(match[1] or 0), match[0]) for match in map(form.fullmatch, names) if match)
    if len(dict(ranks)) < len(ranks):
        raise CorruptError(
            f"{folder} holds the files of several saves: {listed([name for _, name in ranks])}"
        )
    if not ranks or ranks[-1][0] >= len(ranks):
        raise _missing(folder, min({*range(len(ranks) + 1)} - dict(ranks).keys()), form)
    return [name for _, name in ranks]


def _missing(folder: Location, rank: int, form: re.Pattern[str]) -> FileNotFoundError:
    kind = "model" if form is MODEL_FILE else "optim"
    return FileNotFoundError(
        errno.ENOENT, f"The {kind}_states file of rank {rank} is missing from", str(folder)
    )


def _shape(saved: Any) -> Shape:
    if not region.is_valid_shape(shape := tuple(getattr(saved, "value", saved))):
        raise ValueError("a shape is malformed")
    return shape


def _step_of(rank: Tensors) -> Any:
    """The most steps that the rank's optimizer has counted, if it counts them."""
    counts = [terminal for path, terminal in trees.terminals(trees.root_of(rank)) if path[-1:] == ("step",)]
    values = [rank.read_whole([count.key])[0].max() if type(count) is Leaf else count for count in counts]
    return max(values, default=None)


class _Zero:
    def __init__(self, folder: Location, ranks: list[TorchTensors], models: list[TorchTensors]) -> None:
        self._folder, self._ranks, self._models = folder, ranks, models
        self._states = [trees.root_of(rank)["optimizer_state_dict"] for rank in ranks]
        self._model = trees.root_of(models[0])
        experts = self._model.get("ds_autoep_layers") or self._model.get("autoep_layers") or ()
        if any(layer.get("checkpoint_format") == "zero3_partitioned" for layer in experts):
            raise UnsupportedError(f"{folder} is split by expert parallelism; {_JOIN_FIRST}")
        self._is_stage_3 = "fp32_flat_groups" in self._states[0]
        count = max(int(np.max(state["partition_count"])) for state in self._states)
        if len(ranks) < count:
            raise _missing(folder, len(ranks), OPTIMIZER_FILE)
        if self._is_stage_3 and len(models) < count:
            raise _missing(folder, len(models), MODEL_FILE)
        steps = {trees.root_of(model).get("global_steps") for model in models}
        if (
            any(np.max(state["partition_count"]) != len(ranks) for state in self._states)
            or len(steps) > 1
            or len({*map(_step_of, ranks)} - {None}) > 1
        ):
            raise CorruptError(f"{folder} holds the files of several saves")

    def opened(self, location: Location) -> Tensors:
        module, first = self._model["module"], self._models[0]
        groups = self._model["param_shapes"]
        groups = [groups] if isinstance(groups, Mapping) else groups  # Old versions kept them together.
        shapes = [{name: _shape(size) for name, size in group.items()} for group in groups]
        # A weight that was trained and then frozen is saved both ways, and the optimizer's is the exact one.
        found = self._frozen() | self._of_stage_3(shapes) if self._is_stage_3 else self._of_groups(shapes)
        aliases = dict(self._model.get("shared_params") or {})
        leaves = {name: leaf.key for name, leaf in module.items() if type(leaf) is Leaf}
        identities = dict(zip(leaves, first.identities(list(leaves.values())), strict=True))
        trained = {identities[name]: name for name in found if identities.get(name)}
        buffers, omitted, root = set(self._model["buffer_names"]), {}, OrderedDict[str, Any]()
        for name, key in leaves.items():
            info = first.info(key)
            is_placeholder = self._is_stage_3 and info.shape == (0,) and name not in buffers
            source = aliases.get(name) or (None if is_placeholder else trained.get(identities[name]))
            if name in found or source in found:
                found.setdefault(name, found.get(source or name, (first, key)))
            elif is_placeholder:
                omitted[name] = "a parameter whose values DeepSpeed did not save"
            elif name in buffers and dtypes.BY_NAME[info.dtype_name].family == "float":
                found[name] = _widened(first, key)
            else:  # At stage 1, frozen weights are nowhere else.
                found[name] = first, key
        for name in (*module, *found):
            if name in found or not (name in omitted or trees.leaves(module[name])):
                root[name] = Leaf(name, "torch") if name in found else module[name]
            elif name not in omitted:
                omitted[name] = "a module's extra state"
        root._metadata = getattr(module, "_metadata", {})  # type: ignore[attr-defined]
        omitted |= {path[7:]: what for path, what in first.omitted.items() if path.startswith("module/")}
        context = Context(Tree(root), separator=".", home=location)
        tensors = {name: found[name] for name in root if name in found}
        return Composite(open_zero, location, [*self._ranks, *self._models], tensors, context, omitted)

    def _partitions(self, field: str) -> list[list[Run]]:
        """For each rank, its flat tensors."""
        return [
            [(rank, leaf.key, 0, math.prod(rank.info(leaf.key).shape)) for leaf in state[field]]
            for rank, state in zip(self._ranks, self._states, strict=True)
        ]

    def _of_groups(self, groups: list[dict[str, Shape]]) -> Found:
        """At stages 1 and 2, a group's parameters lie end to end, and that whole is cut among the ranks."""
        found: Found = {}
        paddings = self._states[0].get("param_alignment_paddings") or [[0] * len(group) for group in groups]
        flat = list(zip(*self._partitions("single_partition_of_fp32_groups"), strict=True))
        if len(groups) < len(flat):
            flat = [tuple(run for runs in flat for run in runs)]
        for group, gaps, runs in zip(groups, paddings, flat, strict=True):
            cursor = _Cursor(runs, self._folder)
            for (name, shape), gap in zip(group.items(), gaps, strict=True):
                found[name] = _joined(name, shape, cursor.take(math.prod(shape)))
                cursor.take(min(gap, cursor.left))
            cursor.expect_end(slack=2 * len(self._ranks) - 1)
        return found

    def _of_stage_3(self, groups: list[dict[str, Shape]]) -> Found:
        """Each parameter is cut among the ranks, and its last part is padded."""
        found: Found = {}
        cursors = [_Cursor(runs, self._folder) for runs in self._partitions("fp32_flat_groups")]
        for name, shape in (item for group in groups for item in group.items()):
            share = -(-math.prod(shape) // len(cursors))
            found[name] = _joined(name, shape, [run for cursor in cursors for run in cursor.take(share)])
        for cursor in cursors:
            cursor.expect_end(slack=0)
        return found

    def _frozen(self) -> Found:
        found: Found = {}
        for name, size in (self._model.get("frozen_param_shapes") or {}).items():
            keys = [
                (model, trees.root_of(model)["frozen_param_fragments"][name].key) for model in self._models
            ]
            runs = [(model, key, 0, math.prod(model.info(key).shape)) for model, key in keys]
            found[name] = _joined(
                name, _shape(size), _Cursor(runs, self._folder).take(math.prod(_shape(size)))
            )
        return found


class _Cursor:
    """Walks some runs as if they were one."""

    def __init__(self, runs: Sequence[Run], folder: Location) -> None:
        self._runs, self._folder, self.left = list(reversed(runs)), folder, sum(run[3] for run in runs)

    def take(self, count: int) -> list[Run]:
        self.left -= count
        if self.left < 0:
            self.expect_end(slack=0)
        taken: list[Run] = []
        while count or not taken:
            file, key, start, length = self._runs[-1]
            taken.append((file, key, start, size := min(count, length)))
            self._runs[-1], count = (file, key, start + size, length - size), count - size
            if count:
                self._runs.pop()
        return taken

    def expect_end(self, slack: int) -> None:
        if not 0 <= self.left <= slack:
            raise CorruptError(
                f"{self._folder}: the ranks' partitions do not add up to the model's parameters"
            )


def _joined(name: str, shape: Shape, runs: list[Run]) -> Operand | Recipe:
    """Whatever lies past the tensor's end is padding."""
    operands, places, at, total = [], [], 0, math.prod(shape)
    for file, key, start, length in runs:
        for first, box in region.spanning(shape, at, min(at + length, total)):
            operands.append((file, file.add_run(key, start + first - at, region.shape_of(box), name)))
            places.append(box)
        at += length
    file, key = runs[0][:2]
    if len(operands) < 2:
        return operands[0] if operands else (file, file.add_run(key, 0, shape, name))
    dtype = dtypes.BY_NAME[file.info(key).dtype_name]
    return Recipe(TensorInfo(dtype.name, shape, total * dtype.itemsize), operands, places=places)


def _widened(file: Tensors, key: str) -> Operand | Recipe:
    if (info := file.info(key)).dtype.itemsize >= 4:
        return file, key
    return Recipe(TensorInfo("float32", info.shape, 4 * math.prod(info.shape)), [(file, key)], _as_float32)


def _as_float32(chunks: Iterable[Chunk]) -> Iterator[Array]:
    return (next(chunk.arrays).astype(np.float32) for chunk in chunks)
