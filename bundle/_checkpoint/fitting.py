"""Finds what a save would lose or get wrong, before anything is written."""

from operator import attrgetter

from bundle import _formats as formats
from bundle._core.reporting import listed, notify, risk
from bundle._core.tensors import Tensors
from bundle._formats.base import Writer
from bundle._formats.weight_maps import SHARD
from bundle._state import tree as trees
from bundle._state.names import plain_values
from bundle._state.record import OBJECT_GRAPH_KEY, SAVE_COUNTER_KEY
from bundle._state.remap import remap
from bundle._state.tree import Leaf
from bundle._storage import Location


def fitted(tensors: Tensors, target: Location, writer: Writer) -> Tensors:
    """The tensors, less whatever the writer cannot hold."""
    context, keys = tensors.context, tensors.keys()
    drops_graph = not writer.keeps_graph and OBJECT_GRAPH_KEY in tensors
    only_for_graph = [OBJECT_GRAPH_KEY] if drops_graph else []
    if (
        drops_graph
        and context.tree
        and Leaf(SAVE_COUNTER_KEY, "tensorflow") not in trees.leaves(context.tree.root)
    ):
        only_for_graph.append(SAVE_COUNTER_KEY)
    keys = [key for key in keys if key not in only_for_graph] if drops_graph else keys
    names = list(map(attrgetter("dtype_name"), tensors.infos(keys)))
    named = () if set(names).issubset(writer.dtypes) else zip(keys, names, strict=True)
    unheld = {key: f"a tensor of dtype {name}" for key, name in named if name not in writer.dtypes}
    plain = plain_values(tensors) if writer.refuses else {}
    values = {
        path: what for path, value in plain.items() if writer.refuses and (what := writer.refuses(value))
    }
    carried = set(writer.carries(tensors))
    omitted = {path: what for path, what in tensors.omitted.items() if path not in carried}
    pickled = set(formats.named("torch").writing().carries(tensors)) if omitted else set()
    losses = [
        f"{target} cannot hold {path!r}, which is {what}"
        + ("; --format torch keeps it" if path in pickled else "")
        for path, what in {**unheld, **values, **omitted}.items()
    ]
    risk(*tensors.traits.risks, *_partial_inputs(tensors, target), *losses)
    if drops_graph:
        notify(f"dropped {OBJECT_GRAPH_KEY}, which has a meaning only in a bundle")
    if context.has_code and target.version() in tensors.traits.versions:
        risk(f"the TorchScript code in {tensors.name} would be lost; write to another name")
    elif context.has_code:
        notify(f"the TorchScript code in {tensors.name} is not copied")
    if not writer.keeps_metadata and (fields := sorted(set(context.metadata) - {"format"})):
        notify(f"the safetensors metadata {listed(fields)} is not copied")
    if not (losses or drops_graph):
        return tensors
    dropped = {*unheld, *values, *omitted, *only_for_graph}
    return remap(tensors, lambda name: None if name in dropped else name)


def _partial_inputs(tensors: Tensors, target: Location) -> list[str]:
    """Describes each sign that the input is only a part of a model."""
    inputs, problems = tensors.traits.locations, []
    if not SHARD.fullmatch(target.name):
        for location in inputs:
            if (shard := SHARD.fullmatch(location.name)) and int(shard["count"]) > 1:
                numbers = {m["number"] for source in inputs if (m := SHARD.fullmatch(source.name))}
                if len(numbers) < int(shard["count"]):
                    problems.append(
                        f"{location} is only one shard of {int(shard['count'])}; its folder opens the whole"
                    )
    weights = [key for key in tensors.keys() if key.endswith(".weight")] if inputs else []
    empty = [key for key, info in zip(weights, tensors.infos(weights), strict=True) if info.shape == (0,)]
    if 2 * len(empty) > len(weights):
        problems.append(
            f"{listed(empty, 3)} are empty, as DeepSpeed's ZeRO leaves them; open the ranks' folder"
        )
    return problems
