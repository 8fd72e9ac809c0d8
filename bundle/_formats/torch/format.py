from collections import OrderedDict
from dataclasses import replace

from bundle._core.derived import Derived
from bundle._core.tensors import Context, Tensors, Tree
from bundle._formats.base import Format, Writer
from bundle._formats.torch.reader import TorchTensors
from bundle._formats.weight_maps import is_json, models_among, read_weight_map, shards_of, with_unlisted
from bundle._state import tree as trees
from bundle._state.tree import Leaf
from bundle._storage import Location, ReadFile

_LEGACY_MAGIC = bytes.fromhex("6cfc9c46f9206aa85019")


def _recognises(_: ReadFile, start: bytes) -> bool:
    is_legacy = start.startswith(b"\x80") and _LEGACY_MAGIC in start
    return is_legacy or start.startswith(b"PK\x03\x04") or start[4:8] == b"PTMF" or is_json(start)


def _open(location: Location) -> Tensors:
    file = location.open()
    if not is_json(file.read(0, min(file.size, 64))):
        return TorchTensors(location)
    weights = read_weight_map(file)
    names = shards_of(location, weights)
    try:
        shards = {name: TorchTensors(location.folder / name) for name in names}
    except FileNotFoundError as error:
        problem = f"A shard of the {len(names)} that {location.name} names is missing"
        raise FileNotFoundError(error.errno, problem, error.filename) from None
    weights = with_unlisted(location, weights, {name: shard.keys() for name, shard in shards.items()})
    for key, name in weights.items():
        if key not in shards[name] and key not in shards[name].omitted:
            raise file.damaged(f"it puts tensor {key!r} in {name}, but it is not there")
    origins = {key: (shards[name], key) for key, name in weights.items() if key in shards[name]}
    context = Context(kind="torch", home=location)
    if values := {path: v for shard in shards.values() for path, v in trees.plain_values(shard).items()}:
        context = replace(
            context, tree=Tree(OrderedDict({key: Leaf(key, "torch") for key in origins}, **values))
        )
    return Derived(list(shards.values()), origins, context, name=str(location))


def _writer() -> Writer:
    from bundle._formats.torch.writer import WRITER

    return WRITER


FORMAT = Format(
    "torch",
    _open,
    _recognises,
    lambda folder, names: models_among(folder, names, (".bin", ".pt", ".pth", ".ckpt")),
    (".pt", ".pth"),
    _writer,
)
