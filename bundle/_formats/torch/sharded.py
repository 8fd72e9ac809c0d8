"""Opens one torch file, or several through their index file."""

from collections import OrderedDict

from bundle._core.tensors import Context, Tensors, Tree
from bundle._formats.composite import Composite
from bundle._formats.torch.reader import TorchTensors
from bundle._formats.weight_maps import ShardIndex, is_json
from bundle._state.names import plain_values
from bundle._state.tree import Leaf
from bundle._storage import Location


def open_torch(location: Location) -> Tensors:
    file = location.open()
    if not is_json(file.read(0, min(file.size, 64))):
        return TorchTensors(location, file)
    index = ShardIndex(location, file)
    shards = {name: index.opened(lambda: TorchTensors(location.folder / name)) for name in index.shards}  # noqa: B023
    homes = index.homes({name: shard.keys() for name, shard in shards.items()})
    for key, name in homes.items():
        if key not in shards[name] and key not in shards[name].omitted:
            raise file.damaged(f"it puts tensor {key!r} in {name}, but it is not there")
    origins = {key: (shards[name], key) for key, name in homes.items() if key in shards[name]}
    values = {name: value for shard in shards.values() for name, value in plain_values(shard).items()}
    tree = Tree(OrderedDict({key: Leaf(key, "torch") for key in origins}, **values)) if values else None
    whole = Composite(
        open_torch, location, list(shards.values()), origins, Context(tree, "torch", home=location)
    )
    whole.traits = whole.traits._replace(versions=whole.traits.versions | {file.version})
    return whole
